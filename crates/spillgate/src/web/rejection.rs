//! The answer to a request that may not go ahead.

use std::borrow::Cow;
use std::fmt::Write;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use http::{Response, StatusCode};

use super::headers::label;
use super::{RateLimitHeaders, grpc};
use crate::{Decision, Error, Limit};

const TRY_LATER: &str = "The rate limit is used up. Retry-After says when to try again.";
const NEVER: &str = "The request costs more than the rate limit ever allows.";

/// Why a request may not go ahead, as an HTTP answer.
#[derive(Clone, Debug)]
pub struct Rejection {
    status: StatusCode,
    detail: Cow<'static, str>,
    body: Bytes,
    headers: RateLimitHeaders,
}

impl Rejection {
    /// The 429 for a decision of the limiter that has this `name` and `limit`, as the layer would
    /// send it. `None` if the request is allowed.
    pub fn from_decision(decision: &Decision, name: &str, limit: Limit) -> Option<Self> {
        (!decision.is_allowed()).then(|| {
            let headers = RateLimitHeaders::from_decision(decision, name, limit);
            let body = quota_body(&[&label(name)], headers.retry_after.is_some());
            Self::over_quota(body, headers)
        })
    }

    pub(crate) fn over_quota(body: Bytes, headers: RateLimitHeaders) -> Self {
        Self {
            status: StatusCode::TOO_MANY_REQUESTS,
            detail: quota_detail(headers.retry_after.is_some()).into(),
            body,
            headers,
        }
    }

    pub(crate) fn other(status: StatusCode, detail: String) -> Self {
        Self {
            status,
            body: problem_body(status, &detail),
            detail: detail.into(),
            headers: RateLimitHeaders::default(),
        }
    }

    /// 429 for a limit; 400 for a missing key or a bad cost; 500 for a fault in the set-up; 503 if
    /// the store failed.
    pub fn status(&self) -> StatusCode {
        self.status
    }

    /// The cause, in words that are fit for the client.
    pub fn detail(&self) -> &str {
        &self.detail
    }

    /// How soon the same request can pass. `None` if waiting does not help.
    pub fn retry_after(&self) -> Option<Duration> {
        self.headers.retry_after
    }

    /// The rate-limit headers, `Retry-After` among them.
    pub fn headers(&self) -> RateLimitHeaders {
        self.headers.clone()
    }

    /// The whole answer, with an `application/problem+json` body.
    pub fn into_response(self) -> Response<Bytes> {
        self.into_response_over(HeaderMap::new())
    }

    /// The answer that a request with these headers understands: a gRPC status for a gRPC call,
    /// and otherwise that of [`into_response`](Self::into_response).
    pub fn into_response_to(self, request: &HeaderMap) -> Response<Bytes> {
        match grpc::content_type(request) {
            Some(content_type) => {
                let mut response = grpc::response(&self, content_type);
                self.headers.apply(response.headers_mut());
                response
            }
            None => self.into_response(),
        }
    }

    /// As [`into_response_to`](Self::into_response_to), in the room of the request's headers.
    #[doc(hidden)]
    pub fn into_response_over(self, mut request: HeaderMap) -> Response<Bytes> {
        if grpc::content_type(&request).is_some() {
            return self.into_response_to(&request);
        }
        request.clear();
        let mut response = problem_response(self.status, request, self.body);
        self.headers.apply(response.headers_mut());
        response
    }
}

impl From<Error> for Rejection {
    /// The error's own words are left out: they name the store, which is not the client's business.
    fn from(error: Error) -> Self {
        if error.is_store() {
            let detail = "The rate limiter cannot reach its store.";
            let mut rejection = Self::other(StatusCode::SERVICE_UNAVAILABLE, detail.to_owned());
            rejection.headers.retry_after = Some(Duration::from_secs(1));
            rejection
        } else {
            let detail = "The rate limiter's rules cannot decide this request. Its log says why.";
            Self::other(StatusCode::INTERNAL_SERVER_ERROR, detail.to_owned())
        }
    }
}

/// An `application/problem+json` answer (RFC 9457) that gives `detail` as the cause.
pub fn problem(status: StatusCode, detail: &str) -> Response<Bytes> {
    problem_response(status, HeaderMap::new(), problem_body(status, detail))
}

fn problem_response(status: StatusCode, headers: HeaderMap, body: Bytes) -> Response<Bytes> {
    const PROBLEM_JSON: HeaderValue = HeaderValue::from_static("application/problem+json");
    let mut response = Response::new(body);
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    response.headers_mut().insert(CONTENT_TYPE, PROBLEM_JSON);
    response
}

fn problem_body(status: StatusCode, detail: &str) -> Bytes {
    let title = status.canonical_reason().unwrap_or("Error");
    let status = status.as_u16();
    let mut body =
        format!(r#"{{"type":"about:blank","title":"{title}","status":{status},"detail":""#);
    for c in detail.chars() {
        match c {
            '"' | '\\' => body.extend(['\\', c]),
            '\0'..' ' => write!(body, "\\u{:04x}", u32::from(c)).expect("a string can grow"),
            _ => body.push(c),
        }
    }
    body.push_str("\"}\n");
    body.into()
}

/// The body of a 429. Each of `labels` is already a JSON string.
pub(crate) fn quota_body(labels: &[&str], can_retry: bool) -> Bytes {
    const TYPE: &str = "https://iana.org/assignments/http-problem-types#quota-exceeded";
    let (detail, labels) = (quota_detail(can_retry), labels.join(","));
    let body = format!(
        r#"{{"type":"{TYPE}","title":"Too Many Requests","status":429,"detail":"{detail}","violated-policies":[{labels}]}}"#
    );
    (body + "\n").into()
}

fn quota_detail(can_retry: bool) -> &'static str {
    if can_retry { TRY_LATER } else { NEVER }
}
