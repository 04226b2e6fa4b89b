//! What is there to be read: metrics, status, the dashboard and the API's description.

use std::sync::Arc;

use http::HeaderValue;
use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};

use super::{Api, Caller, Request, Response};
use crate::monitor::Report;
use crate::monitor::dashboard::{self, Asset};
use crate::runtime::problem::Problem;

pub const OPENAPI: Asset = Asset {
    media_type: "application/json",
    text: include_str!("openapi.json"),
};

/// A guess, for a thousand rules. Once a report is written, its real size counts.
const REPORT_BYTES: usize = 1 << 20;

impl Api {
    pub(super) async fn report(
        &self,
        report: Report,
        request: &Request,
        caller: &Caller,
    ) -> Result<Response, Problem> {
        self.access.admit_caller(request.headers())?;
        let media_type = match report {
            Report::Metrics => "text/plain; version=0.0.4; charset=utf-8",
            Report::Status => "application/json",
        };
        let _held = self.bodies.claim(&caller.account, REPORT_BYTES).await?;
        let body = Arc::clone(&self.monitor).report(report).await;
        Ok(document(media_type, body))
    }

    pub(super) async fn asset(&self, asset: Asset, caller: &Caller) -> Result<Response, Problem> {
        let _held = self.bodies.claim(&caller.account, asset.text.len()).await?;
        Ok(document(asset.media_type, asset.text.into()))
    }
}

pub fn document(media_type: &'static str, body: Vec<u8>) -> Response {
    let mut response = Response::new(body);
    let headers = [
        (CONTENT_TYPE, media_type),
        (CACHE_CONTROL, "no-store"),
        (CONTENT_SECURITY_POLICY, dashboard::CONTENT_SECURITY_POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    (response.headers_mut())
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
