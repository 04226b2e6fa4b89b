//! The state of both buckets: a level that drains.

use super::{Ask, HORIZON, MAX_USED, Machine, Op, step};
use crate::{Decision, Limit, Receipt, Refill};

/// What a key has used of a bucket, as of `time`.
///
/// One unit of cost raises the level by the period in microseconds, and each microsecond lowers it
/// by the rate's count. So nothing is ever rounded, and the level keeps its meaning when the count
/// changes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Meter {
    pub time: u64,
    pub level: u128,
    pub held: Held,
}

/// Units booked for a turn that another limit chose. They count now, but join the level, and start
/// to drain, only at their release. Queueing them instead would stall every other user of a shared
/// bucket behind one user's wait.
///
/// The first release is never put off, or overlapping bookings would pile up for ever. Bookings
/// that come after it share the second.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Held {
    /// All of them.
    pub units: u64,
    pub release: u64,
    /// Those that wait for the second release.
    pub later: u64,
    pub later_release: u64,
}

impl Held {
    fn add(&mut self, units: u64, go: u64) {
        if self.units == 0 {
            self.release = go;
        } else if go > self.release {
            self.later_release = if self.later > 0 {
                self.later_release.max(go)
            } else {
                go
            };
            self.later += units;
        }
        self.units += units;
    }

    /// Only a booking that set a release can be found: others may since have joined the level.
    fn remove(&mut self, units: u64, go: u64) {
        if self.later > 0 && go == self.later_release {
            self.remove_newest(units.min(self.later));
        } else if go == self.release {
            self.units -= units.min(self.units - self.later);
        }
    }

    /// Returns how many there were to remove.
    fn remove_newest(&mut self, units: u64) -> u64 {
        let removed = units.min(self.units);
        self.units -= removed;
        self.later = self.later.saturating_sub(removed);
        removed
    }
}

impl Meter {
    /// The decision of a step that has left the meter as it is now.
    pub fn standing(mut self, ask: &Ask, now: u64) -> Decision {
        let nothing = Ask { cost: 0, ..*ask };
        step(&mut self, Op::Charge { delay: 0 }, &nothing, now).0
    }

    #[inline(always)]
    pub(super) fn advanced(&self, limit: &Limit, to: u64) -> Self {
        let mut meter = *self;
        while meter.held.units > 0 && meter.held.release <= to {
            meter = meter.released(limit);
        }
        meter.level = meter.level.saturating_sub(drained(limit, meter.time, to));
        meter.time = to;
        meter
    }

    /// The meter just after its next release.
    #[inline(always)]
    fn released(&self, limit: &Limit) -> Self {
        let Held {
            units,
            release,
            later,
            later_release,
        } = self.held;
        let left = self
            .level
            .saturating_sub(drained(limit, self.time, release));
        Self {
            time: release,
            level: left + scaled(limit, units - later),
            held: Held {
                units: later,
                release: later_release,
                ..Held::default()
            },
        }
    }

    /// Charges a turn so far ahead that the level would run dry before it.
    fn book(mut self, limit: &Limit, lead: u64, cost: u64) -> (Self, (u64, u128)) {
        let go = self.time + lead;
        let until_then = drained(limit, self.time, go);
        let own_wait = |units| self.wait_for(limit, self.time, units);
        if limit.is_leaky() {
            // Its own turn is rounded up to a microsecond; padding for that would make it drift.
            if lead > own_wait(0) {
                self.level = until_then.min(scaled(limit, MAX_USED - cost));
            }
        } else if lead <= own_wait(limit.capacity.saturating_sub(cost)) {
            let then = self.advanced(limit, go);
            (self.level, self.held) = (then.level + until_then, then.held);
        } else {
            self.held.add(cost, go);
            return (self, (go, scaled(limit, cost)));
        }
        let receipt = self.raise(limit, cost);
        (self, receipt)
    }

    #[inline(always)]
    fn raise(&mut self, limit: &Limit, cost: u64) -> (u64, u128) {
        self.level += scaled(limit, cost);
        (self.time, self.level)
    }
}

impl Machine for Meter {
    #[inline(always)]
    fn time(&self) -> u64 {
        self.time
    }

    #[inline(always)]
    fn used(&self, limit: &Limit, at: u64) -> u64 {
        let meter = self.advanced(limit, at);
        div_ceil(meter.level, limit.rate.period) + meter.held.units
    }

    #[inline(always)]
    fn wait_for(&self, limit: &Limit, at: u64, units: u64) -> u64 {
        let mut meter = self.advanced(limit, at);
        // Held units that must drain too cannot start to before their release.
        while meter.held.units > units {
            meter = meter.released(limit);
        }
        match meter
            .level
            .saturating_sub(scaled(limit, units - meter.held.units))
        {
            0 => 0,
            excess => (meter.time - at + time_to_drain(limit, meter.time, excess)).min(HORIZON),
        }
    }

    #[inline(always)]
    fn charge(&mut self, limit: &Limit, at: u64, lead: u64, cost: u64) -> (u64, u128) {
        *self = self.advanced(limit, at);
        if lead == 0 || self.level >= drained(limit, at, at + lead) {
            return self.raise(limit, cost);
        }
        let receipt;
        (*self, receipt) = self.book(limit, lead, cost);
        receipt
    }

    fn backdate(&mut self, limit: &Limit, at: u64, cost: u64, receipt: Receipt) {
        *self = self.advanced(limit, at);
        let left = (receipt.level).saturating_sub(drained(limit, receipt.time.min(at), at));
        self.level += left.min(scaled(limit, cost));
    }

    fn pause(&mut self, limit: &Limit, at: u64, delay: u64) {
        *self = self.advanced(limit, at);
        let until_then = drained(limit, at, at + delay).min(scaled(limit, MAX_USED / 2));
        let but_one = if limit.is_leaky() {
            0
        } else {
            limit.capacity - 1
        };
        self.level = self.level.max(until_then + scaled(limit, but_one));
    }

    fn refund_newest(&mut self, limit: &Limit, at: u64, cost: u64) {
        *self = self.advanced(limit, at);
        let from_held = self.held.remove_newest(cost);
        self.level = self.level.saturating_sub(scaled(limit, cost - from_held));
    }

    #[inline(always)]
    fn refund(&mut self, limit: &Limit, at: u64, cost: u64, receipt: Receipt, only_last: bool) {
        // What has drained since the last charge has let nobody in, so it takes nothing from a refund.
        let is_plain = !only_last && self.held.units == 0 && receipt.time <= self.time;
        let at = if is_plain { self.time } else { at };
        *self = self.advanced(limit, at);
        if receipt.time > at {
            return self.held.remove(cost, receipt.time);
        }
        // The level drains oldest first, so this much of the charge and what lay under it is left.
        let left = receipt
            .level
            .saturating_sub(drained(limit, receipt.time, at));
        if !only_last || left == self.level {
            self.level = self.level.saturating_sub(left.min(scaled(limit, cost)));
        }
    }
}

#[inline(always)]
pub(super) fn scaled(limit: &Limit, units: u64) -> u128 {
    u128::from(units) * u128::from(limit.rate.period)
}

/// Usage from before a limit was lowered to 0 must still expire some day.
#[inline(always)]
fn drain_rate(limit: &Limit) -> u64 {
    limit.rate.count.max(1)
}

/// Interval refill is continuous refill on a clock that ticks once a period.
#[inline(always)]
fn tick_start(limit: &Limit, time: u64) -> u64 {
    match limit.refill {
        Refill::Continuous => time,
        Refill::Interval => time - time % limit.rate.period.max(1),
    }
}

#[inline(always)]
pub(super) fn drained(limit: &Limit, from: u64, to: u64) -> u128 {
    u128::from(tick_start(limit, to) - tick_start(limit, from)) * u128::from(drain_rate(limit))
}

#[inline(always)]
fn time_to_drain(limit: &Limit, from: u64, amount: u128) -> u64 {
    let smooth = div_ceil(amount, drain_rate(limit)).min(HORIZON);
    match limit.refill {
        Refill::Continuous => smooth,
        Refill::Interval => {
            let period = limit.rate.period.max(1);
            (smooth.next_multiple_of(period) - from % period).min(HORIZON)
        }
    }
}

/// Saturates. It has no panic, so that the compiler drops it where the caller ignores the result.
#[inline(always)]
fn div_ceil(dividend: u128, divisor: u64) -> u64 {
    let divisor = divisor.max(1);
    match u64::try_from(dividend) {
        // Written so that the compiler can tell whether the result is 0 without dividing.
        Ok(0) => 0,
        Ok(small) => ((small - 1) / divisor).saturating_add(1),
        Err(_) => u64::try_from(dividend.div_ceil(divisor.into())).unwrap_or(u64::MAX),
    }
}
