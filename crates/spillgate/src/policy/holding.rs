//! Holding requests for their turn, but no more than `max_held` at once.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use super::Enforcer;
use super::bound::shares_usage;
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

    /// Has the requests that this policy holds follow the limits of `next`, so that they move up
    /// where one is raised.
    pub(super) fn hand_waiters_to(&self, next: &Self) {
        for (rule, bound) in self.policy.rules.iter().zip(&self.rules) {
            let Some(&at) = next.policy.position_by_name.get(&rule.name) else {
                continue;
            };
            for (before, after) in rule.tiers_that_become(&next.policy.rules[at]) {
                let successors = &next.rules[at].tiers[after].limits;
                for old in &bound.tiers[before].limits {
                    if let Some(new) = successors
                        .iter()
                        .find(|new| shares_usage(&old.limit, &new.limit))
                    {
                        old.limiter.hand_waiters_to(&new.limiter);
                    }
                }
            }
        }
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
