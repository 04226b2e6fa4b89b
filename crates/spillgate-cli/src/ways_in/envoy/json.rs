//! The call and its answer in protobuf's JSON form, for `POST /json`.

use http::StatusCode;
use serde_json::{Value, json};

use super::Service;
use super::messages::{Code, Request, Status, Unit};
use crate::monitor::Way;
use crate::runtime::problem::Problem;

impl Service {
    /// Decides the call in `body`, and returns the status and body of the answer.
    pub async fn decide_json(&self, body: &[u8]) -> Result<(StatusCode, Vec<u8>), Problem> {
        let request: Request = serde_json::from_slice(body).map_err(|cause| {
            Problem::invalid(format!("this is not a RateLimitRequest: {cause}"))
        })?;
        let response = self.decide(&request, Way::EnvoyJson).await?;
        let status = match response.overall_code() {
            Code::OverLimit => StatusCode::TOO_MANY_REQUESTS,
            _ => StatusCode::OK,
        };
        let headers = response.response_headers_to_add.iter();
        let headers = headers.map(|it| json!({"key": it.key, "value": it.value}));
        let body = without_defaults(json!({
            "overallCode": Code::NAMES[response.overall_code() as usize],
            "statuses": Value::from_iter(response.statuses.iter().map(status_json)),
            "responseHeadersToAdd": Value::from_iter(headers),
        }));
        Ok((status, body.to_string().into_bytes()))
    }
}

fn status_json(status: &Status) -> Value {
    let limit = status.current_limit.as_ref().map(|limit| {
        without_defaults(json!({
            "name": limit.name,
            "requestsPerUnit": limit.requests_per_unit,
            "unit": (limit.unit != 0).then_some(Unit::NAMES[limit.unit() as usize]),
        }))
    });
    without_defaults(json!({
        "code": Code::NAMES[status.code() as usize],
        "currentLimit": limit,
        "limitRemaining": status.limit_remaining,
        "durationUntilReset": status.duration_until_reset.map(|it| it.to_string()),
    }))
}

/// Protobuf's JSON leaves out a field that is zero or empty.
fn without_defaults(mut message: Value) -> Value {
    if let Some(fields) = message.as_object_mut() {
        fields.retain(|_, it| !(it.is_null() || *it == 0 || *it == "" || *it == json!([])));
    }
    message
}
