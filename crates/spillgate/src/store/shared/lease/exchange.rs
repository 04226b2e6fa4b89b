//! What a node says to the store about a lease. The bounds are kept here.
//!
//! A node counts a lease's life from before it asked, so it stops spending before that much time
//! has passed at the store, whatever either clock reads.
//!
//! - A sliding window is charged as for a turn at the end of the lease. The permits count from
//!   now until one period after the last moment at which they can be spent.
//! - A fixed window, or a bucket with interval refill, cannot tell two moments in one period apart.
//!   It is charged now, and the lease ends with the period.
//! - A continuous bucket is charged now, and spent up to one life later. So a span admits no more
//!   than an exact bucket does in a span one life longer. Booking a later turn would be stricter,
//!   but would keep the tokens from refilling meanwhile, and most could not be given back.

use smallvec::smallvec;

use super::sizing::Size;
use crate::algorithm::{Op, Patience};
use crate::store::shared::wire::Job;
use crate::store::shared::{Member, Members};
use crate::{Algorithm, Decision, Limit, Receipt, Refill};

/// A node's clock may run slower than the store's by one part in this.
const DRIFT: u64 = 256;
/// A lease is asked for in this many shrinking pieces, so that the store grants most of what fits.
const PIECES: usize = 6;

/// Permits that the store has charged, and this node has not spent.
#[derive(Clone, Copy)]
pub(super) struct Lease {
    pub left: u64,
    pub asked: u64,
    pub life: u64,
    pub receipt: Receipt,
}

impl Lease {
    pub const NONE: Self = Self {
        left: 0,
        asked: 0,
        life: 0,
        receipt: Receipt::NONE,
    };

    /// False also if the clock has gone back.
    #[inline(always)]
    pub fn is_live(&self, at: u64) -> bool {
        at.wrapping_sub(self.asked) < self.life
    }

    /// Empties the lease, and returns the job that gives back what it held. The job must be sent at
    /// most once: a second would give back permits that were spent.
    pub fn give_back(&mut self, member: &Member) -> Option<Job> {
        let units = std::mem::take(&mut self.left);
        let receipt = Receipt {
            cost: units,
            ..self.receipt
        };
        let refund = Op::refunding(receipt, &member.item.terms.limit);
        (units > 0).then(|| Job::together(refund, smallvec![costing(member, units)]))
    }
}

/// A request for a lease.
pub(super) struct Renewal {
    pub member: Member,
    pub size: Size,
    pub asked: u64,
}

impl Renewal {
    pub fn job(&self) -> Job {
        let limit = &self.member.item.terms.limit;
        let slides = !limit.algorithm.is_bucket() && !is_periodic(limit);
        let pieces = self.pieces().map(|units| costing(&self.member, units));
        Job {
            min_delay: if slides { self.size.life } else { 0 },
            ..Job::each(pieces.collect::<Members>())
        }
    }

    /// Halves, and last of all one request's worth, whose answer says when there will be more.
    fn pieces(&self) -> impl Iterator<Item = u64> {
        let Size { units, unit, .. } = self.size;
        let mut rest = units / unit - 1;
        let halves = (1..PIECES).map(move |nth| {
            let piece = rest.div_ceil(if nth + 1 < PIECES { 2 } else { 1 });
            rest -= piece;
            piece * unit
        });
        halves.filter(|piece| *piece > 0).chain([unit])
    }

    /// What the store's answers to [`job`](Self::job) grant.
    pub fn lease(&self, answers: &[Decision]) -> Lease {
        let limit = &self.member.item.terms.limit;
        let mut lease = Lease {
            asked: self.asked,
            life: self.size.life,
            ..Lease::NONE
        };
        for (units, answer) in self.pieces().zip(answers) {
            let Some(receipt) = answer.receipt else {
                continue;
            };
            lease.left += units;
            lease.receipt = receipt;
            if is_periodic(limit) {
                let rest_of_period = match limit.calendar {
                    // The charge was admitted, so it is among the first to expire.
                    Some(_) => answer.next_unit_after,
                    // The key is as good as new at the end of some period, not always of this one.
                    None => answer.reset_after.saturating_sub(1) % limit.rate.period + 1,
                };
                lease.life = lease.life.min(rest_of_period);
            }
        }
        lease.life -= lease.life.div_ceil(DRIFT);
        lease
    }
}

fn is_periodic(limit: &Limit) -> bool {
    limit.algorithm == Algorithm::FixedWindow || limit.refill == Refill::Interval
}

fn costing(member: &Member, units: u64) -> Member {
    let mut member = *member;
    member.item.cost = units;
    member.item.patience = Patience::NONE;
    member
}
