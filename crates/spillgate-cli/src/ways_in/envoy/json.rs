//! The call and its answer in protobuf's JSON form, for `POST /json`.

use http::StatusCode;
use serde::Deserialize;
use serde::de::{self, Deserializer};
use serde_json::{Value, json};

use super::Service;
use super::messages::{self, Code, Status, Unit};
use crate::monitor::Way;
use crate::runtime::problem::Problem;

impl Service {
    /// Decides the call in `body`, and returns the status and body of the answer.
    pub async fn decide_json(&self, body: &[u8]) -> Result<(StatusCode, Vec<u8>), Problem> {
        let request: Request = serde_json::from_slice(body).map_err(|cause| {
            Problem::invalid(format!("this is not a RateLimitRequest: {cause}"))
        })?;
        let response = self.decide(&request.into(), Way::EnvoyJson).await?;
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

// Any field may be absent or null, and may have either of its two spellings.

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
struct Request {
    domain: Option<String>,
    descriptors: Option<Vec<Descriptor>>,
    #[serde(alias = "hitsAddend")]
    hits_addend: Option<Count<u32>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
struct Descriptor {
    entries: Option<Vec<Entry>>,
    limit: Option<Override>,
    #[serde(alias = "hitsAddend")]
    hits_addend: Option<Count<u64>>,
    #[serde(alias = "isNegativeHits")]
    is_negative_hits: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
struct Entry {
    key: Option<String>,
    value: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
struct Override {
    #[serde(alias = "requestsPerUnit")]
    requests_per_unit: Option<Count<u32>>,
    /// A name or a number.
    #[serde(default)]
    unit: Value,
}

/// A whole number, bare or in quotes.
struct Count<T>(T);

impl<'de, T: TryFrom<u64>> Deserialize<'de> for Count<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let number = match Value::deserialize(deserializer)? {
            Value::String(text) => text.parse().ok(),
            other => other.as_u64().or_else(|| {
                let whole = other.as_f64().filter(|it| *it == f64::from(*it as u32));
                whole.map(|it| it as u64)
            }),
        };
        let count = number.and_then(|number| number.try_into().ok()).map(Self);
        let bits = 8 * size_of::<T>();
        count.ok_or_else(|| de::Error::custom(format!("expected an unsigned {bits}-bit integer")))
    }
}

impl From<Request> for messages::Request {
    fn from(request: Request) -> Self {
        Self {
            domain: request.domain.unwrap_or_default(),
            descriptors: (request.descriptors.into_iter().flatten().map(Into::into)).collect(),
            hits_addend: request.hits_addend.map_or(0, |count| count.0),
        }
    }
}

impl From<Descriptor> for messages::Descriptor {
    fn from(descriptor: Descriptor) -> Self {
        let entry = |entry: Entry| messages::Entry {
            key: entry.key.unwrap_or_default().into(),
            value: entry.value.unwrap_or_default().into(),
        };
        let limit = |limit: Override| {
            let unit = match &limit.unit {
                Value::String(name) => Unit::named(name).map(i32::from),
                number => number.as_i64().and_then(|it| it.try_into().ok()),
            };
            messages::Override {
                requests_per_unit: limit.requests_per_unit.map_or(0, |count| count.0),
                unit: unit.unwrap_or_default(),
            }
        };
        Self {
            entries: descriptor
                .entries
                .into_iter()
                .flatten()
                .map(entry)
                .collect(),
            limit: descriptor.limit.map(limit),
            hits_addend: descriptor.hits_addend.map(|count| count.0),
            is_negative_hits: descriptor.is_negative_hits.unwrap_or_default(),
        }
    }
}
