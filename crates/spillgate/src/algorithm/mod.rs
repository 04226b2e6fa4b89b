//! The five algorithms, as pure functions of (limit, state, time, cost). No clock, no I/O.
//!
//! The window algorithms keep a [`Ledger`] and the buckets a [`Meter`]. [`step`] turns either into
//! a decision, and a store only has to make that step atomic. Times are whole microseconds since
//! the Unix epoch.

mod entries;
mod ledger;
mod marks;
mod meter;
#[cfg(feature = "_shared")]
mod recall;

#[cfg(feature = "_shared")]
pub(crate) use entries::Many;
pub(crate) use entries::{Entries, Entry, One};
pub(crate) use ledger::Ledger;
pub(crate) use marks::{Mark, Marks};
pub(crate) use meter::{Held, Meter};
#[cfg(feature = "_shared")]
pub(crate) use recall::Seen;

use crate::decision::{DecisionList, NEVER};
use crate::rate::DAY;
pub(crate) use crate::rate::{LATEST, MAX_WAIT};
use crate::{Algorithm, Decision, Limit, Receipt};

// Like the bounds in `rate`, these keep every time and count below 2^53.
/// The furthest ahead under a calendar quota, whose windows a shared store must be sent.
pub(crate) const CALENDAR_WAIT: u64 = 366 * DAY;
/// Waits are reported as this, about 142 years, when a debt would take longer to clear.
const HORIZON: u64 = 1 << 52;
/// Usage, with debt and bookings, stops here.
pub(crate) const MAX_USED: u64 = 1000 * Limit::MAX_COUNT;

/// One key's usage. The default is a key that has none. `at` is never before [`Machine::time`].
pub(crate) trait Machine: Default {
    /// When it was last charged.
    fn time(&self) -> u64;

    /// Units that count at `at`, rounded up.
    fn used(&self, limit: &Limit, at: u64) -> u64;

    /// How long after `at` no more than `units` count.
    fn wait_for(&self, limit: &Limit, at: u64, units: u64) -> u64;

    /// Records `cost` units that go ahead `lead` after `at`. They count from now on. Returns the
    /// time and level for a [`Receipt`].
    fn charge(&mut self, limit: &Limit, at: u64, lead: u64, cost: u64) -> (u64, u128);

    /// Records up to `cost` units that went ahead earlier, as far as they still count. `receipt`
    /// is that of their charge to a key with no other usage.
    fn backdate(&mut self, limit: &Limit, at: u64, cost: u64, receipt: Receipt);

    /// Makes the key wait at least `delay`, after which a bucket has room for just one unit. A
    /// ledger must be a sliding one that is kept for nothing else. The capacity is not 0.
    fn pause(&mut self, limit: &Limit, at: u64, delay: u64);

    /// Gives back up to `cost` of the newest usage.
    fn refund_newest(&mut self, limit: &Limit, at: u64, cost: u64);

    /// Gives back up to `cost` of what still counts of a charge. With `only_last`, does nothing if
    /// a newcomer could then get ahead of another charge that has queued behind it.
    fn refund(&mut self, limit: &Limit, at: u64, cost: u64, receipt: Receipt, only_last: bool);
}

/// What a request wants of one limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Ask {
    pub limit: Limit,
    pub cost: u64,
    pub patience: Patience,
}

/// How long a request will wait, in microseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Patience {
    /// For the limit to have room for it; at most [`MAX_WAIT`].
    pub room: u64,
    /// For its turn to leave a leaky bucket.
    pub turn: u64,
    /// How many requests in it will also wait to be settled, for which a token bucket keeps
    /// [`Marks`]. It is 0 or 1, unless a set names one key twice.
    pub estimates: u8,
}

impl Patience {
    /// A plain check: there must be room now, and any place in a leaky bucket will do.
    pub const NONE: Self = Self {
        room: 0,
        turn: HORIZON,
        estimates: 0,
    };

    pub fn within(self, deadline: u64) -> Self {
        Self {
            room: self.room.min(deadline),
            turn: self.turn.min(deadline),
            ..self
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Op {
    /// Decide, and charge if admitted.
    Check,
    /// Decide only.
    Peek,
    /// Charge without deciding: a forced charge, or the second half of an all-or-nothing set.
    Charge {
        delay: u64,
    },
    Refund(Option<Receipt>),
    /// Refund a booking whose waiter has left, unless that would let a newcomer jump the queue.
    /// The decision has a receipt if it was refunded.
    Cancel(Receipt),
    /// Refund a charge and make it anew, in one step: a concurrency slot lives on.
    Renew(Receipt),
    /// Charge what a node admitted while its store was away; see [`Machine::backdate`].
    #[cfg_attr(not(feature = "_shared"), allow(dead_code))]
    Backdate(Receipt),
    /// Take in a shared store's answer. Only a node's own copy of the usage gets this.
    #[cfg(feature = "_shared")]
    Recall(Seen),
    /// See [`Machine::pause`].
    Pause {
        delay: u64,
    },
    /// Forget the key. The decision describes it as it was.
    Reset,
}

impl Op {
    /// The operation that gives back what still counts of a charge.
    #[inline(always)]
    pub fn refunding(mut receipt: Receipt, limit: &Limit) -> Self {
        // What lay under these tokens may have been given back since, so count them as the first
        // to drain. Otherwise one refill could be credited twice.
        if limit.algorithm == Algorithm::TokenBucket {
            receipt.level = receipt
                .level
                .min(u128::from(receipt.cost) * u128::from(limit.rate.period));
        }
        Self::Refund(Some(receipt))
    }

    /// Whether it settles or cancels an estimate that has one of a token bucket's [`Marks`].
    #[cfg(feature = "_shared")]
    pub fn closes_mark(self) -> bool {
        matches!(self, Self::Refund(Some(receipt)) | Self::Cancel(receipt) if receipt.is_marked)
    }
}

/// What the store must do with the state after a step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Effect {
    Unchanged,
    Written,
    Emptied,
}

/// Applies `op` to one key. `now` is the clock, which may be behind the key's own time.
#[inline(always)]
pub(crate) fn step<M: Machine>(state: &mut M, op: Op, ask: &Ask, now: u64) -> (Decision, Effect) {
    let limit = &ask.limit;
    // A key's time never goes back, so a clock that does grants nothing.
    let at = now.max(state.time());
    let behind = at - now;
    let mut decision = Decision::default();
    let mut effect = Effect::Unchanged;

    let to_charge = match op {
        Op::Check | Op::Peek => {
            (decision.retry_after, decision.delay) = assess(state, ask, at, behind);
            // Not `==`, which is too large to be inlined, and would cost a tenth of a check.
            if matches!(op, Op::Check) && decision.is_allowed() {
                ask.cost
            } else {
                0
            }
        }
        Op::Charge { delay } => {
            decision.delay = delay;
            ask.cost.min(MAX_USED.saturating_sub(state.used(limit, at)))
        }
        Op::Refund(_) => {
            effect = give_back(state, op, ask, at);
            0
        }
        Op::Cancel(receipt) => {
            let before = state.used(limit, at);
            effect = give_back(state, op, ask, at);
            decision.receipt = (state.used(limit, at) < before).then_some(receipt);
            0
        }
        Op::Backdate(receipt) => {
            let cost = ask.cost.min(MAX_USED.saturating_sub(state.used(limit, at)));
            state.backdate(limit, at, cost, receipt);
            effect = match state.used(limit, at) {
                0 => Effect::Emptied,
                _ => Effect::Written,
            };
            0
        }
        #[cfg(feature = "_shared")]
        Op::Recall(seen) => {
            seen.apply_to(state, ask, now);
            return match state.used(limit, at) {
                0 => (decision, Effect::Emptied),
                _ => (decision, Effect::Written),
            };
        }
        Op::Renew(receipt) => {
            state.refund(limit, at, ask.cost, receipt, false);
            ask.cost
        }
        Op::Pause { delay } => {
            state.pause(limit, at, delay);
            effect = Effect::Written;
            0
        }
        Op::Reset => {
            effect = Effect::Emptied;
            0
        }
    };
    if to_charge > 0 && limit.capacity > 0 {
        let lead = match (limit.is_leaky(), op) {
            // Its own turn is just the end of the queue, and any other is a length of queue too.
            (true, Op::Check) => 0,
            (true, _) => decision.delay,
            (false, _) => decision.delay.saturating_sub(behind),
        };
        let skipped = match limit.is_leaky() && lead > 0 {
            true => units_in(limit, lead.saturating_sub(state.wait_for(limit, at, 0))),
            false => 0,
        };
        let (time, level) = state.charge(limit, at, lead, to_charge);
        decision.receipt = Some(Receipt {
            is_marked: ask.patience.estimates > 0,
            skipped,
            ..Receipt::new(time, level, ask.cost.min(MAX_USED))
        });
        effect = Effect::Written;
    }

    let used = state.used(limit, at);
    decision.remaining = limit.capacity.saturating_sub(used);
    if used > 0 {
        let one_more = used.min(limit.capacity).saturating_sub(1);
        decision.reset_after = state.wait_for(limit, at, 0) + behind;
        decision.next_unit_after = state.wait_for(limit, at, one_more) + behind;
    }
    (decision, effect)
}

/// The whole units that drain from a bucket in `time`.
fn units_in(limit: &Limit, time: u64) -> u64 {
    let units = u128::from(time) * u128::from(limit.rate.count) / u128::from(limit.rate.period);
    units.min(MAX_USED.into()) as u64
}

/// Decides an all-or-nothing set, given a function that applies one operation to every member.
/// Those admitted go ahead together, after the longest of their delays and at least `min_delay`.
#[inline]
pub(crate) fn all_or_nothing(
    op: Op,
    min_delay: u64,
    mut apply_to_each: impl FnMut(Op) -> DecisionList,
) -> DecisionList {
    let peeks = apply_to_each(Op::Peek);
    if !matches!(op, Op::Check) || !peeks.iter().all(Decision::is_allowed) {
        return peeks;
    }
    let delay = peeks
        .iter()
        .fold(min_delay, |longest, peek| longest.max(peek.delay));
    apply_to_each(Op::Charge { delay })
}

/// Returns the retry time, which is 0 if the request is admitted, and its delay.
#[inline(always)]
fn assess<M: Machine>(state: &M, ask: &Ask, at: u64, behind: u64) -> (u64, u64) {
    let Ask {
        limit,
        cost,
        patience,
    } = ask;
    if *cost > limit.capacity || limit.capacity == 0 {
        return (NEVER, 0);
    }
    let on_the_clock = |wait: u64| if wait == 0 { 0 } else { wait + behind };

    let mut delay = on_the_clock(state.wait_for(limit, at, limit.capacity - cost));
    let mut retry = delay.saturating_sub(patience.room);
    if delay > 0 && patience.room > 0 {
        retry = retry.max(on_the_clock(state.wait_for(limit, at, MAX_USED - cost)));
    }
    if limit.is_leaky() {
        delay = state.wait_for(limit, at, 0);
        retry = retry.max(on_the_clock(delay.saturating_sub(patience.turn)));
    }
    (retry, if retry == 0 { delay } else { 0 })
}

#[inline(always)]
fn give_back<M: Machine>(state: &mut M, op: Op, ask: &Ask, at: u64) -> Effect {
    let limit = &ask.limit;
    let cost = ask.cost.min(MAX_USED);
    match op {
        Op::Cancel(receipt) => {
            // A turn booked on top of a bucket's level relies on all that lies under it.
            let has_queue = limit.algorithm.is_bucket() || state.used(limit, at) >= limit.capacity;
            state.refund(limit, at, cost, receipt, has_queue);
        }
        Op::Refund(Some(receipt)) => state.refund(limit, at, cost, receipt, limit.is_leaky()),
        _ => state.refund_newest(limit, at, cost),
    }
    if state.used(limit, at) == 0 {
        Effect::Emptied
    } else {
        Effect::Written
    }
}
