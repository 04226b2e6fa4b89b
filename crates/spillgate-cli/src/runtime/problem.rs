//! Errors as clients see them: `application/problem+json`.

use std::borrow::Cow;

use bytes::Bytes;
use http::{Response, StatusCode};

/// A status and its cause in words.
#[derive(Debug)]
pub struct Problem {
    pub status: StatusCode,
    pub detail: Cow<'static, str>,
}

impl Problem {
    /// `detail` names the cause and, where there is one, the remedy.
    pub fn new(status: StatusCode, detail: impl Into<Cow<'static, str>>) -> Self {
        Self {
            status,
            detail: detail.into(),
        }
    }

    /// The caller's mistake.
    pub fn invalid(detail: impl Into<Cow<'static, str>>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, detail)
    }

    /// Our trouble, which may pass.
    pub fn unavailable(detail: impl Into<Cow<'static, str>>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, detail)
    }

    /// The problem as a response.
    pub fn response(&self) -> Response<Bytes> {
        spillgate::http::problem(self.status, &self.detail)
    }

    /// A whole HTTP/1.1 response, for a connection that is dropped before it has made a request.
    pub fn on_the_wire(&self) -> Vec<u8> {
        let body = self.response().into_body();
        let head = format!(
            "HTTP/1.1 {}\r\ncontent-type: application/problem+json\r\ncontent-length: {}\r\n\
             connection: close\r\n\r\n",
            self.status,
            body.len(),
        );
        [head.as_bytes(), &body].concat()
    }
}

impl From<spillgate::Error> for Problem {
    fn from(error: spillgate::Error) -> Self {
        if error.is_invalid() {
            Self::invalid(error.to_string())
        } else {
            Self::unavailable(error.to_string())
        }
    }
}
