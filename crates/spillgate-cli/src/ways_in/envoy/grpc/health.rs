//! `grpc.health.v1.Health`.

use std::time::Duration;

use super::call::{Call, Failure, NOT_FOUND};
use super::schema::RATE_LIMIT_SERVICE;
use crate::ways_in::envoy::Service;

/// The whole server, upstream's name for itself, and the service's own.
const NAMES: [&str; 3] = ["", "ratelimit", RATE_LIMIT_SERVICE];
const LOOK_EVERY: Duration = Duration::from_millis(100);

// Each message has one field, numbered 1, which is how prost encodes a bare string or integer.
const SERVING: i32 = 1;
const NOT_SERVING: i32 = 2;
const SERVICE_UNKNOWN: i32 = 3;

fn status(service: &Service, name: &str) -> i32 {
    match NAMES.contains(&name) {
        true if service.is_serving() => SERVING,
        true => NOT_SERVING,
        false => SERVICE_UNKNOWN,
    }
}

pub async fn check(service: &Service, call: &mut Call<'_>) -> Result<(), Failure> {
    match status(service, &call.only_message::<String>().await?) {
        SERVICE_UNKNOWN => Err(Failure::new(NOT_FOUND, "there is no such service")),
        status => call.send(&status),
    }
}

/// Ends when shutdown begins, or it would hold up the drain.
pub async fn watch(service: &Service, call: &mut Call<'_>) -> Result<(), Failure> {
    let name: String = call.only_message().await?;
    let mut reported = None;
    loop {
        let is_last = service.shutdown.has_begun();
        let status = status(service, &name);
        if reported.replace(status) != Some(status) {
            call.send(&status)?;
        }
        if is_last
            || tokio::time::timeout(LOOK_EVERY, call.departure())
                .await
                .is_ok()
        {
            return Ok(());
        }
    }
}
