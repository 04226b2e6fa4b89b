//! Reads request bodies, within limits of size, time and total memory.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use tokio::sync::Semaphore;

use crate::problem::Problem;

/// The limit for every call but a batch.
pub const MAX_CALL_BYTES: usize = 128 * 1024;
/// The limit for a batch.
pub const MAX_BATCH_BYTES: usize = 4 * 1024 * 1024;
/// What all unfinished bodies together may hold beyond [`MAX_CALL_BYTES`] each.
const SHARED_BYTES: usize = 256 * 1024 * 1024;

#[derive(Clone)]
pub struct Bodies {
    timeout: Duration,
    shared_bytes: Arc<Semaphore>,
}

impl Bodies {
    pub fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            shared_bytes: Arc::new(Semaphore::new(SHARED_BYTES)),
        }
    }

    pub async fn read(&self, body: &mut Incoming, max_bytes: usize) -> Result<Bytes, Problem> {
        if body.size_hint().lower() > max_bytes as u64 {
            return Err(too_large(max_bytes));
        }
        let read = tokio::time::timeout(self.timeout, self.collect(body, max_bytes)).await;
        read.unwrap_or_else(|_| {
            let detail = "the request's body did not arrive within --client-timeout";
            Err(Problem::new(StatusCode::REQUEST_TIMEOUT, detail))
        })
    }

    async fn collect(&self, body: &mut Incoming, max_bytes: usize) -> Result<Bytes, Problem> {
        let mut all = Vec::new();
        let mut borrowed = None;
        while let Some(frame) = body.frame().await {
            let frame =
                frame.map_err(|_| Problem::invalid("the body is cut short or misframed"))?;
            let Ok(data) = frame.into_data() else {
                continue;
            };
            if all.len() + data.len() > max_bytes {
                return Err(too_large(max_bytes));
            }
            if all.is_empty() && body.is_end_stream() {
                return Ok(data);
            }
            if all.len() + data.len() > MAX_CALL_BYTES {
                let more = self.shared_bytes.try_acquire_many(data.len() as u32);
                let more = more.map_err(|_| {
                    Problem::unavailable("too many large batches are arriving at once")
                })?;
                match &mut borrowed {
                    None => borrowed = Some(more),
                    Some(so_far) => so_far.merge(more),
                }
            }
            all.extend_from_slice(&data);
        }
        Ok(all.into())
    }
}

fn too_large(max_bytes: usize) -> Problem {
    let detail = format!("the body is larger than {} KiB", max_bytes / 1024);
    Problem::new(StatusCode::PAYLOAD_TOO_LARGE, detail)
}
