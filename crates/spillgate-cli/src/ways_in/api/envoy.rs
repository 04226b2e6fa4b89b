//! The two paths that envoyproxy/ratelimit has on its HTTP port.

use http::StatusCode;

use super::body::Kind;
use super::{Api, Caller, Request, Response, answer, monitoring};
use crate::runtime::problem::Problem;

impl Api {
    /// `POST /json`.
    pub(super) async fn envoy_call(
        &self,
        request: &mut Request,
        caller: &Caller,
    ) -> Result<Response, Problem> {
        self.access.admit_caller(request.headers())?;
        let read = (self.bodies).read(request.body_mut(), Kind::Envoy, &caller.account);
        let (body, _held) = read.await?;
        let (status, body) = self.envoy.decide_json(&body).await?;
        let mut response = answer::json(std::mem::take(request.headers_mut()), body);
        *response.status_mut() = status;
        Ok(response)
    }

    /// `/healthcheck`, which upstream answers for any method.
    pub(super) fn envoy_health(&self) -> Response {
        if self.envoy.is_serving() {
            return monitoring::document("text/plain; charset=utf-8", "OK".into());
        }
        let mut response = Response::default();
        *response.status_mut() = StatusCode::INTERNAL_SERVER_ERROR;
        response
    }
}
