//! The two calls that middleware for any framework makes: one before the handler, and one after.

use http::{HeaderMap, StatusCode};

use super::Verdict;
use crate::Decision;
use crate::policy::settle::Pending;
use crate::web::RateLimitHeaders;

/// A request that [`Gate::admit`](super::Gate::admit) has let through.
///
/// Dropping it, as when the client leaves, frees its concurrency slots and leaves it charged.
#[derive(Debug)]
#[must_use = "call `finish` with the response"]
pub struct Admitted {
    decision: Option<Decision>,
    headers: RateLimitHeaders,
    pending: Option<Pending>,
}

impl Admitted {
    pub(super) fn by(mut verdict: Verdict<'_>) -> Self {
        Self {
            decision: verdict.decision(),
            headers: verdict.headers(),
            pending: verdict.take_pending(),
        }
    }

    /// The decisions of all its limits as one. `None` if nothing limits the request.
    pub fn decision(&self) -> Option<Decision> {
        self.decision
    }

    /// Adds the rate-limit headers to the response's `headers`. It also applies the rules' `count`,
    /// `settle` and `pause`, and frees the request's concurrency slots.
    pub async fn finish(self, status: StatusCode, headers: &mut HeaderMap) {
        match self.pending {
            Some(pending) => drop(pending.answered(status, headers, false).await),
            None => self.headers.apply(headers),
        }
    }
}
