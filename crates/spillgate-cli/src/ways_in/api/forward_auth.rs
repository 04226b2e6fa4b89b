//! `/v1/auth`: the policy applied to a request that a proxy describes.

use std::net::IpAddr;

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use spillgate::http::Rejection;
use spillgate::policy::{HttpRequest, Mode};

use super::{Api, Request, Response, error_response};
use crate::monitor::{Stopwatch, Way};
use crate::runtime::problem::Problem;

static DESCRIPTION: [HeaderName; 4] = [
    HeaderName::from_static("x-forwarded-uri"),
    HeaderName::from_static("x-forwarded-for"),
    HeaderName::from_static("x-forwarded-method"),
    HeaderName::from_static("x-forwarded-host"),
];

impl Api {
    pub(super) async fn forward_auth(
        &self,
        request: &mut Request,
        peer: IpAddr,
    ) -> Result<Response, Problem> {
        // Other queries are not errors: Caddy passes on its client's unless it is told not to.
        let for_nginx = request.uri().query() == Some("for=nginx");
        let response = match self.judge(request.headers_mut(), peer).await {
            Ok(response) if response.status().is_success() => return Ok(response),
            answer if !for_nginx => return answer,
            answer => answer.unwrap_or_else(error_response),
        };
        Ok(wrap_for_nginx(response))
    }

    async fn judge(&self, headers: &mut HeaderMap, peer: IpAddr) -> Result<Response, Problem> {
        self.access.admit_proxy(headers)?;
        // Any web page can send us a plain GET, but not one with these headers.
        if !DESCRIPTION.iter().any(|name| headers.contains_key(name)) {
            return Err(Problem::invalid(
                "describe the client's request in X-Forwarded-For, -Method, -Host and -Uri",
            ));
        }
        let active = self.gate.current();
        let request = HttpRequest::forwarded(headers, peer)?;
        let stopwatch = Stopwatch::start();
        let verdict = match self
            .hold(active.decide_request(&request, Mode::Wait))
            .await?
        {
            Ok(verdict) => verdict,
            // This answer reaches the public, so it must not name the store.
            Err(error) => return Ok(Rejection::from(error).into_response().map(Vec::from)),
        };
        stopwatch.stop_unless_held(Way::ForwardAuth, &verdict);
        if let Some(rejection) = verdict.rejection() {
            return Ok(rejection.into_response().map(Vec::from));
        }
        headers.clear();
        verdict.headers().apply(headers);
        let mut response = Response::new(Vec::new());
        *response.headers_mut() = std::mem::take(headers);
        Ok(response)
    }
}

/// nginx's `auth_request` understands no refusal but 401 and 403, and drops its body. So the real
/// status and body travel in headers, from which the shipped configuration rebuilds the answer.
fn wrap_for_nginx(mut response: Response) -> Response {
    let status = std::mem::replace(response.status_mut(), StatusCode::FORBIDDEN);
    // An unread body would also cost nginx its connection to us.
    let body = std::mem::take(response.body_mut());
    let headers = response.headers_mut();
    headers.insert("spillgate-status", status.as_u16().into());
    if let Ok(problem) = HeaderValue::from_bytes(body.trim_ascii()) {
        headers.insert("spillgate-problem", problem);
    }
    response
}
