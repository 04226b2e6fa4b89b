//! Bringing a node's own copy of a key's usage into line with a shared store's answer.
//!
//! An answer says how much is used, but not when each hit of the other nodes expires. The copy takes
//! them to expire as early as the answer allows, so it never rejects what the store would admit.

use super::{Ask, MAX_USED, Machine};
use crate::{Limit, Receipt, Refill};

/// What a shared store said of one key. Times are on this node's clock.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Seen {
    /// This many units count until `first_expiry`.
    pub used: u64,
    pub first_expiry: u64,
    /// The key is full, and the answer does not say how far past that it is in debt or booked.
    pub may_be_more: bool,
    /// If the request was rejected, when it will fit. Otherwise 0.
    pub fits_at: u64,
    /// What the request was charged.
    pub charged: u64,
    /// When the hit expires that it charged or refunded.
    pub expiry: u64,
    /// False while this node has admitted requests that the store has not heard of. The copy has
    /// those too, so it is then only raised.
    pub is_complete: bool,
}

impl Seen {
    /// `ask` is the request that the store answered, at `now`.
    #[inline]
    pub(super) fn apply_to<M: Machine>(&self, state: &mut M, ask: &Ask, now: u64) {
        let (limit, at) = (&ask.limit, now.max(state.time()));
        if limit.algorithm.is_bucket() {
            return self.set_level(state, limit, now, at);
        }
        let add = |state: &mut M, units, until| {
            state.backdate(limit, at, units, Receipt::new(until, 0, units));
        };
        if self.is_complete {
            add(state, self.charged, self.expiry);
            let used = state.used(limit, at);
            if used == self.used && self.fits_at == 0 {
                return;
            }
            if !self.may_be_more {
                // Where it is not known which hits have gone, the newest are the safe guess.
                let gone = used.saturating_sub(self.used).min(ask.cost);
                state.refund(limit, at, gone, Receipt::new(self.expiry, 0, 0), false);
                state.refund_newest(limit, at, state.used(limit, at).saturating_sub(self.used));
            }
        }
        let most = state.used(limit, at).max(self.used);
        let too_many = (limit.capacity + 1).saturating_sub(ask.cost);
        for (units, until) in [(too_many, self.fits_at), (self.used, self.first_expiry)] {
            if until > at {
                let counted = state.used(limit, until - 1);
                add(state, units.saturating_sub(counted), until);
            }
        }
        // Units that have turned out to last longer were counted among the oldest.
        let used = state.used(limit, at);
        if used > most {
            let oldest = Receipt::new(at + state.wait_for(limit, at, used - 1), 0, 0);
            state.refund(limit, at, used - most, oldest, false);
        }
    }

    /// The lowest level at which the next unit comes free no sooner than the store said.
    fn set_level<M: Machine>(&self, state: &mut M, limit: &Limit, now: u64, at: u64) {
        let mut seen = M::default();
        if self.used > 0 && self.first_expiry > now {
            let mut draining = self.first_expiry - now - 1;
            if limit.refill == Refill::Interval {
                draining -= draining % limit.rate.period;
            }
            let level = u128::from(self.used - 1) * u128::from(limit.rate.period)
                + u128::from(draining) * u128::from(limit.rate.count.max(1));
            seen.backdate(limit, at, MAX_USED, Receipt::new(now, level + 1, 0));
        }
        if self.is_complete || seen.wait_for(limit, at, 0) > state.wait_for(limit, at, 0) {
            *state = seen;
        }
    }
}
