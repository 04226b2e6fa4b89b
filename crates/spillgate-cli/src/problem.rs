//! Errors as clients see them: `application/problem+json` (RFC 9457).

use std::borrow::Cow;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Response, StatusCode};
use http_body_util::Full;

const MEDIA_TYPE: &str = "application/problem+json";

/// A status and its cause in words.
#[derive(Debug)]
pub struct Problem {
    status: StatusCode,
    detail: Cow<'static, str>,
}

impl Problem {
    /// `detail` names the cause and, where there is one, the remedy.
    pub fn new(status: StatusCode, detail: impl Into<Cow<'static, str>>) -> Self {
        Self {
            status,
            detail: detail.into(),
        }
    }

    /// The problem as a response.
    pub fn response(&self) -> Response<Full<Bytes>> {
        let mut response = Response::new(Full::from(self.json()));
        *response.status_mut() = self.status;
        let media_type = HeaderValue::from_static(MEDIA_TYPE);
        response.headers_mut().insert(CONTENT_TYPE, media_type);
        response
    }

    /// A whole HTTP/1.1 response, for a connection that is dropped before it has made a request.
    pub fn on_the_wire(&self) -> Vec<u8> {
        let json = self.json();
        format!(
            "HTTP/1.1 {}\r\ncontent-type: {MEDIA_TYPE}\r\ncontent-length: {}\r\n\
             connection: close\r\n\r\n{json}",
            self.status,
            json.len(),
        )
        .into_bytes()
    }

    fn json(&self) -> String {
        let problem = serde_json::json!({
            "title": self.status.canonical_reason(),
            "status": self.status.as_u16(),
            "detail": self.detail,
        });
        format!("{problem}\n")
    }
}
