//! Callers that cannot wait as long as the store may take.

use std::time::Instant;

tokio::task_local! {
    static DEADLINE: Instant;
}

pub(in crate::store) fn scope<F: Future>(
    deadline: Instant,
    work: F,
) -> impl Future<Output = F::Output> {
    DEADLINE.scope(deadline, work)
}

/// The deadline of the call that is being polled.
#[inline]
pub(super) fn current() -> Option<Instant> {
    DEADLINE.try_with(|deadline| *deadline).ok()
}
