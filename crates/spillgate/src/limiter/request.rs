use std::fmt;
use std::time::Duration;

use crate::algorithm::{CALENDAR_WAIT, MAX_WAIT, Op, Patience};
use crate::rate::micros;
use crate::store::memory::{Item, Terms};
use crate::{Algorithm, Limit, Limiter, Receipt};

/// One key under one limiter, with a cost and how long it will wait. Run it by itself, or pass
/// several to `check_all` or `check_batch`. It holds only a digest of the key.
///
/// ```
/// # use std::time::Duration;
/// # use spillgate::{Limit, Limiter, Rate};
/// let limiter = Limiter::new(Limit::token_bucket(Rate::per_second(100)));
/// let request = limiter.request("alice").cost(5).max_wait(Duration::from_secs(2));
/// assert!(request.wait_blocking().is_allowed());
/// ```
#[must_use = "a request does nothing until it is checked"]
pub struct Request<'a, L = Limiter> {
    pub(crate) limiter: &'a L,
    pub(crate) key: u128,
    pub(crate) cost: u64,
    wait: Wait,
    /// The microseconds of `wait`.
    longest: u64,
    pub(super) is_estimate: bool,
}

#[derive(Clone, Copy, Debug)]
enum Wait {
    /// A check will not wait for room, and a waiting call will wait for any time.
    Unstated,
    AtMost,
    /// As `AtMost`, but not for a place in a leaky bucket.
    InQueueAtMost,
}

impl<'a, L> Request<'a, L> {
    #[inline(always)]
    pub(crate) fn new(limiter: &'a L, key: u128) -> Self {
        Self {
            limiter,
            key,
            cost: 1,
            wait: Wait::Unstated,
            longest: 0,
            is_estimate: false,
        }
    }

    /// Sets how many units the request takes, 1 by default.
    #[inline(always)]
    pub fn cost(self, cost: u64) -> Self {
        Self { cost, ..self }
    }

    /// Sets the deadline: the request books the earliest turn that is at most this far ahead, or
    /// is rejected at once, uncharged. `check` then reports the turn as a delay, and `wait` sleeps
    /// until it. In a set, the earliest deadline holds for all.
    #[inline]
    pub fn max_wait(self, max_wait: Duration) -> Self {
        Self {
            wait: Wait::AtMost,
            longest: micros(max_wait).min(MAX_WAIT),
            ..self
        }
    }

    /// As [`max_wait`](Self::max_wait), except that a leaky bucket whose `burst` places are taken
    /// rejects the request. This suits a server, which must shed what its queue cannot hold.
    #[inline]
    pub fn max_delay(self, max_delay: Duration) -> Self {
        Self {
            wait: Wait::InQueueAtMost,
            longest: micros(max_delay).min(MAX_WAIT),
            ..self
        }
    }

    /// The earliest deadline among these requests, which holds for them all as a set.
    pub(super) fn deadline_of(requests: &[Self]) -> u64 {
        let deadline = |request: &Self| match request.wait {
            Wait::AtMost => request.longest,
            _ => u64::MAX,
        };
        requests.iter().map(deadline).min().unwrap_or(u64::MAX)
    }

    /// The request as a waiting call makes it.
    pub(super) fn waiting(self) -> Self {
        match self.wait {
            Wait::Unstated => Self {
                wait: Wait::AtMost,
                longest: MAX_WAIT,
                ..self
            },
            _ => self,
        }
    }

    /// The same request, with this much less time to wait.
    pub(super) fn having_waited(self, time: u64) -> Self {
        let longest = self.longest.saturating_sub(time);
        Self { longest, ..self }
    }

    /// Says whether its charge is to be settled.
    #[inline(always)]
    pub(crate) fn estimate(self, is_estimate: bool) -> Self {
        Self {
            is_estimate,
            ..self
        }
    }

    /// What gives back up to this request's cost from the charge that `receipt` names.
    pub(super) fn refunding(self, receipt: Receipt, limit: &Limit) -> (Self, Op) {
        (
            self.cost(self.cost.min(receipt.cost)),
            receipt.refund(limit),
        )
    }

    #[inline(always)]
    pub(super) fn patience(&self, limit: &Limit) -> Patience {
        let none = Patience {
            // A ledger finds any charge by its receipt alone.
            estimates: (self.is_estimate && limit.algorithm == Algorithm::TokenBucket).into(),
            ..Patience::NONE
        };
        let wait = self.longest;
        match self.wait {
            Wait::Unstated => none,
            // Nobody knows when a slot will be free.
            _ if limit.is_concurrency() => none,
            Wait::InQueueAtMost if limit.is_leaky() => Patience { turn: wait, ..none },
            Wait::AtMost | Wait::InQueueAtMost => {
                let wait = limit.calendar.map_or(wait, |_| wait.min(CALENDAR_WAIT));
                Patience {
                    room: wait,
                    turn: wait,
                    ..none
                }
            }
        }
    }

    #[inline(always)]
    pub(super) fn item_under(&self, terms: Terms) -> Item {
        Item {
            digest: terms.digest(self.key as u64),
            cost: self.cost,
            patience: self.patience(&terms.limit),
            terms,
        }
    }

    /// Calls `rare` with a request that it puts together anew. One that is passed whole lives in
    /// memory, on the common path too, which costs a tenth of a check.
    #[inline(always)]
    pub(super) fn out_of_line<R>(self, rare: impl FnOnce(Self) -> R) -> R {
        #[cold]
        #[inline(never)]
        fn call<'a, L, R>(
            limiter: &'a L,
            key: u128,
            cost: u64,
            (wait, is_estimate): (Wait, bool),
            longest: u64,
            rare: impl FnOnce(Request<'a, L>) -> R,
        ) -> R {
            let request = Request::new(limiter, key).cost(cost);
            rare(Request {
                wait,
                longest,
                is_estimate,
                ..request
            })
        }
        call(
            self.limiter,
            self.key,
            self.cost,
            (self.wait, self.is_estimate),
            self.longest,
            rare,
        )
    }

    /// The same request, of another limiter on the same store.
    #[inline(always)]
    pub(crate) fn of<M>(self, limiter: &M) -> Request<'_, M> {
        Request {
            limiter,
            key: self.key,
            cost: self.cost,
            wait: self.wait,
            longest: self.longest,
            is_estimate: self.is_estimate,
        }
    }
}

impl<L> Clone for Request<'_, L> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<L> Copy for Request<'_, L> {}

impl<L: fmt::Debug> fmt::Debug for Request<'_, L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Request").field("limiter", self.limiter))
            .field("cost", &self.cost)
            .field("wait", &(self.wait, self.longest))
            .finish_non_exhaustive()
    }
}
