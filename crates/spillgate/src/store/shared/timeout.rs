//! Giving up on a server.

use std::pin::pin;
use std::time::Duration;

use tokio::time;

use super::Failure;
use crate::Error;

pub(super) fn no_answer_within(timeout: Duration) -> Error {
    Error::store(format!("no answer within {timeout:?}"))
}

pub(super) fn runtime_stopped() -> Failure {
    Failure::Unavailable(Error::store("the store's runtime has stopped"))
}

/// A timeout that counts only time in which this process was able to read a reply. It runs in
/// steps, and a stall of our own, however long, uses up just one. So load is not taken for an outage.
pub(in crate::store) async fn within<T>(
    timeout: Duration,
    work: impl Future<Output = T>,
) -> Option<T> {
    const STEPS: u32 = 8;
    let mut work = pin!(work);
    for _ in 0..STEPS {
        if let Ok(output) = time::timeout(timeout / STEPS, &mut work).await {
            return Some(output);
        }
    }
    None
}
