//! Holding requests for their turn, but no more than `max_held` at once.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use super::Enforcer;
use crate::limiter::{Admission, Manner, admit};
use crate::{AsyncLimiter, Error, Request};

impl Enforcer {
    pub(super) async fn hold(
        &self,
        requests: &[Request<'_, AsyncLimiter>],
        manner: Manner,
    ) -> Result<Admission, Error> {
        let most = self.policy.settings.max_held;
        if let Some(_place) = HeldPlace::take(&self.lasting.held, most) {
            return admit(requests, manner).await;
        }
        self.lasting.warnings.queue_is_full(most);
        let impatient = requests
            .iter()
            .map(|request| request.max_wait(Duration::ZERO));
        let manner = Manner {
            may_ban: false,
            ..manner
        };
        admit(&impatient.collect::<Vec<_>>(), manner).await
    }
}

/// One of the `max_held` places for a waiting request, freed however the wait ends.
struct HeldPlace<'a>(&'a AtomicUsize);

impl<'a> HeldPlace<'a> {
    fn take(held: &'a AtomicUsize, most: usize) -> Option<Self> {
        let one_more = |count| (count < most).then_some(count + 1);
        let taken = held.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more);
        taken.is_ok().then(|| Self(held))
    }
}

impl Drop for HeldPlace<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
