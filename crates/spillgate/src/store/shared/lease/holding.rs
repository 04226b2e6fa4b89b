//! One busy key on one node: its leases, and when to renew them. No clock, no I/O. Times are
//! microseconds on the node's monotonic clock.

use std::ops::Range;

use super::exchange::{Lease, Renewal};
use super::sizing::{Demand, Supply, longest_life};
use crate::rate::SECOND;
use crate::store::shared::Member;
use crate::store::shared::wire::Job;
use crate::{Decision, Limit};

/// A store with nothing left is asked again this soon at the latest, since others give back.
const LONGEST_BACKOFF: u64 = SECOND;
const PAUSE_AFTER_FAILURE: u64 = SECOND / 10;

/// In this order, so that a check reads few cache lines.
#[repr(C)]
pub(super) struct Holding {
    /// The older first. The next arrives while the last still has permits.
    leases: [Lease; 2],
    demand: Demand,
    /// What the store last said.
    remaining: u64,
    reset_at: u64,
    next_unit_at: u64,
    /// A renewal is due when stock falls below `low_water` or at `renew_at`, but not before
    /// `pause_until`.
    low_water: u64,
    renew_at: u64,
    pause_until: u64,
    /// When the renewal that is on its way was asked for.
    renewing: Option<u64>,
    pub member: Member,
    shortage: Shortage,
    round_trip: u64,
}

/// The store's word that it has nothing left, on which this node rejects without asking.
#[derive(Default)]
struct Shortage {
    /// A cheaper request may fit, and the store's retry time says nothing of a dearer one.
    costs: Range<u64>,
    /// Nothing comes free before this, unless it is given back.
    retry_at: u64,
    /// Long enough for a renewal to bring fresh word.
    trusted_until: u64,
}

/// What a request wants of a holding.
#[derive(Clone, Copy)]
pub(super) struct Want {
    pub cost: u64,
    /// False for a peek.
    pub spends: bool,
    /// It would rather book a turn at the store than be rejected.
    pub may_wait: bool,
    /// It goes ahead only after a round trip for other limits.
    pub needs_store: bool,
}

impl Holding {
    pub fn new(member: Member, demand: Demand, round_trip: u64) -> Self {
        Self {
            leases: [Lease::NONE; 2],
            demand,
            remaining: 0,
            reset_at: 0,
            next_unit_at: 0,
            low_water: 0,
            renew_at: 0,
            pause_until: 0,
            renewing: None,
            member,
            shortage: Shortage::default(),
            round_trip,
        }
    }

    #[inline(always)]
    pub fn limit(&self) -> &Limit {
        &self.member.item.terms.limit
    }

    #[inline(always)]
    fn stock(&self, now: u64) -> u64 {
        let live = |lease: &Lease| if lease.is_live(now) { lease.left } else { 0 };
        live(&self.leases[0]) + live(&self.leases[1])
    }

    /// The decision, and the part of a lease that it took. `None` if the store must be asked.
    #[inline(always)]
    pub fn decide(&mut self, want: Want, now: u64) -> Option<(Decision, Lease)> {
        let trip = if want.needs_store { self.round_trip } else { 0 };
        let covers = |lease: &&mut Lease| {
            lease.left >= want.cost && lease.is_live(now) && lease.is_live(now + trip + trip / 4)
        };
        let mut decision = Decision::default();
        let mut taken = Lease::NONE;
        match self.leases.iter_mut().find(covers) {
            Some(lease) if want.spends && want.cost > 0 => {
                lease.left -= want.cost;
                decision.receipt = Some(lease.receipt);
                taken = Lease {
                    left: want.cost,
                    ..*lease
                };
            }
            Some(_) => {}
            None if want.may_wait => return None,
            None => decision.retry_after = self.retry_after(want.cost, now)?,
        }
        if want.spends {
            self.demand.count(want.cost, now);
        }
        decision.remaining = match decision.retry_after {
            0 => self.remaining + self.stock(now),
            _ => (self.remaining + self.stock(now)).min(want.cost - 1),
        };
        decision.reset_after = self.reset_at.saturating_sub(now).max(decision.retry_after);
        decision.next_unit_after = match decision.retry_after {
            0 => self.next_unit_at.saturating_sub(now).max(1),
            retry_after => retry_after,
        };
        Some((decision, taken))
    }

    /// A client that waits this long meets a new lease, or the store itself.
    #[inline]
    fn retry_after(&self, cost: u64, now: u64) -> Option<u64> {
        let Shortage {
            ref costs,
            retry_at,
            trusted_until,
        } = self.shortage;
        let holds = now < trusted_until || (now < retry_at && self.renewing.is_some());
        (holds && costs.contains(&cost)).then(|| retry_at.max(trusted_until) - now)
    }

    /// Undoes a spend whose set was rejected. What its lease can no longer take stays in `taken`.
    pub fn put_back(&mut self, taken: &mut Lease) {
        self.demand.uncount(taken.left);
        let is_same = |lease: &&mut Lease| (lease.asked, lease.life) == (taken.asked, taken.life);
        if let Some(lease) = self.leases.iter_mut().find(is_same) {
            lease.left += std::mem::take(&mut taken.left);
        }
    }

    /// Takes in the store's answer to a request that went there by itself.
    pub fn observe(&mut self, cost: Option<u64>, answer: &Decision, asked: u64, now: u64) {
        if let Some(cost) = cost {
            self.demand.count(cost, now);
        }
        // A rejection may have come from memory, with no round trip.
        if answer.is_allowed() {
            self.time_round_trip(now.saturating_sub(asked));
        }
        if now >= self.shortage.trusted_until {
            self.note(answer, now);
        }
    }

    fn note(&mut self, answer: &Decision, now: u64) {
        self.remaining = answer.remaining;
        self.reset_at = now + answer.reset_after;
        self.next_unit_at = now + answer.next_unit_after;
    }

    /// Quick to rise and slow to fall: a late renewal costs more than an early one.
    fn time_round_trip(&mut self, took: u64) {
        self.round_trip = match took > self.round_trip {
            true => self.round_trip.midpoint(took),
            false => self.round_trip - (self.round_trip - took) / 8,
        };
    }

    #[inline(always)]
    pub fn is_due(&self, now: u64) -> bool {
        (self.stock(now) < self.low_water || now >= self.renew_at)
            && self.renewing.is_none()
            && now >= self.pause_until
    }

    /// The lease to ask for now, if any. It must be followed by `renewed` or `failed`.
    pub fn renewal(&mut self, now: u64) -> Option<Renewal> {
        if !self.is_due(now) {
            return None;
        }
        let supply = Supply {
            remaining: self.remaining,
            stock: self.stock(now),
            round_trip: self.round_trip,
        };
        let size = (self.demand).size(&self.member.item.terms.limit, &supply, now)?;
        self.renewing = Some(now);
        Some(Renewal {
            member: self.member,
            size,
            asked: now,
        })
    }

    pub fn awaits(&self, renewal: &Renewal) -> bool {
        self.renewing == Some(renewal.asked) && *self.limit() == renewal.member.item.terms.limit
    }

    /// Takes in the store's answers. Returns the give-back of a lease that has to make way.
    pub fn renewed(&mut self, renewal: &Renewal, answers: &[Decision], now: u64) -> Option<Job> {
        let (size, last) = (&renewal.size, answers.last()?);
        self.renewing = None;
        self.time_round_trip(now.saturating_sub(renewal.asked));
        self.note(last, now);
        // Under an overload a little is always coming free. That does not end the shortage, or
        // requests would race each other to the store for it.
        let was_short = !self.shortage.costs.is_empty()
            && renewal.asked < self.shortage.trusted_until + size.life;
        self.shortage = Shortage::default();
        if last.remaining < if was_short { size.units } else { size.unit } {
            self.note_shortage(renewal, last, now);
        }

        let lease = renewal.lease(answers);
        if lease.left == 0 {
            return None;
        }
        self.low_water = size.low_water.min(lease.left);
        // A lease that ends with its window cannot be followed by another any sooner.
        self.renew_at = lease.asked + lease.life.min(size.life - size.lead);
        if self.leases[1].left > 0 && self.leases[1].is_live(now) || self.leases[0].left == 0 {
            self.leases.swap(0, 1);
        }
        std::mem::replace(&mut self.leases[1], lease).give_back(&self.member)
    }

    fn note_shortage(&mut self, Renewal { size, asked, .. }: &Renewal, last: &Decision, now: u64) {
        let limit = *self.limit();
        let is_spent = last.remaining < size.unit;
        let retry_after = match last.retry_after {
            _ if !is_spent => 0,
            0 => last.next_unit_after,
            retry_after => retry_after.min(last.reset_after),
        };
        // Quota that trickles in is left to collect, but not until a small bucket overflows.
        let to_fill = u128::from(limit.rate.period) * u128::from(limit.capacity)
            / u128::from(limit.rate.count.max(1));
        let collect = (to_fill / 4).min((size.life / 3).into()) as u64;
        let pause = retry_after.max(collect).min(LONGEST_BACKOFF);
        self.pause_until = now + pause.min(last.reset_after);
        let cheapest = if is_spent { last.remaining + 1 } else { 1 };
        self.shortage = Shortage {
            costs: cheapest..(2 * size.unit).min(limit.capacity) + 1,
            retry_at: asked + retry_after,
            trusted_until: (self.pause_until + size.lead + self.round_trip)
                .max(asked + size.life)
                .min(asked + last.reset_after),
        };
    }

    /// The renewal had no answer. If the store charged it, those permits go unused.
    pub fn failed(&mut self, stays_blocked: bool, now: u64) {
        self.renewing = None;
        self.pause_until = now + PAUSE_AFTER_FAILURE;
        self.shortage.trusted_until = match stays_blocked {
            true => self.shortage.retry_at,
            false => 0,
        };
    }

    /// If its answer comes after all, the lease is given back.
    pub fn abandon_renewal(&mut self) {
        self.renewing = None;
    }

    /// Quota was given back from this node, so the store's last word no longer holds.
    pub fn forget_shortage(&mut self) {
        self.shortage = Shortage::default();
        self.pause_until = 0;
    }

    /// Gives back the leases that have ended by `now`, or all of them.
    pub fn give_back(&mut self, now: Option<u64>, jobs: &mut Vec<Job>) {
        let ended = |lease: &&mut Lease| lease.left > 0 && !now.is_some_and(|at| lease.is_live(at));
        let ended = self.leases.iter_mut().filter(ended);
        jobs.extend(ended.filter_map(|lease| lease.give_back(&self.member)));
    }

    pub fn is_idle(&self, now: u64) -> bool {
        now.abs_diff(self.demand.latest) > longest_life(self.limit())
            && self.renewing.is_none()
            && self.leases.iter().all(|lease| lease.left == 0)
    }
}
