//! What the lines ask of a store. They never wait for the answer.

use super::line::{Line, LineId};
use super::turn::{Place, Turn};
use crate::algorithm::{MAX_USED, Op};
use crate::limiter::{Core, Request};
use crate::store::{Entry, Member};
use crate::{Decision, Limit, Receipt};

pub(super) struct Errand {
    pub limiter: Core,
    pub line: LineId,
    pub purpose: Purpose,
    op: Op,
    member: Member,
}

#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Offer(Turn),
    /// To learn when the limit has room for the turn at this place.
    Room(Place),
    /// To count a request from when it went ahead, in place of the turn that it had `booked`.
    Backdate {
        booked: Receipt,
        used: Receipt,
    },
    /// To undo the booking. If the store cannot, the charge for what was `used` is undone.
    Unbook {
        used: Receipt,
    },
    /// The answer does not matter.
    Notice,
}

impl Errand {
    fn new(id: LineId, line: &Line, cost: u64, op: Op, purpose: Purpose) -> Self {
        let request = Request::new(&line.limiter, id.key).cost(cost);
        Self {
            limiter: line.limiter.clone(),
            line: id,
            purpose,
            op,
            member: Member {
                is_leased: false,
                ..request.waiting().entry().member
            },
        }
    }

    pub fn offer(id: LineId, line: &Line, turn: Turn) -> Self {
        let units = turn.units(&line.limit);
        let op = Op::Cancel(turn.receipt(&line.limit, units));
        Self::new(id, line, units, op, Purpose::Offer(turn))
    }

    /// Asks when all that is booked fits the line's limit, but for the units `behind` this place.
    pub fn room(id: LineId, line: &Line, place: Place, behind: u64) -> Self {
        let mut errand = Self::new(id, line, 0, Op::Peek, Purpose::Room(place));
        errand.member.item.terms.limit = Limit {
            capacity: line.limit.capacity.saturating_add(behind).min(MAX_USED),
            ..line.limit
        };
        errand
    }

    pub fn backdate(id: LineId, line: &Line, booked: Receipt, used: Receipt) -> Self {
        let purpose = Purpose::Backdate { booked, used };
        // A bucket cannot tell how much of an earlier charge has drained, so it counts from now.
        let op = match line.limit.algorithm.is_bucket() {
            true => Op::Charge { delay: 0 },
            false => Op::Backdate(used),
        };
        Self::new(id, line, used.cost, op, purpose)
    }

    /// Tells a token bucket that this estimate will not be settled.
    pub fn close_mark(id: LineId, line: &Line, estimate: Receipt) -> Self {
        Self::new(id, line, 0, Op::Refund(Some(estimate)), Purpose::Notice)
    }

    /// The next step on the same key, at the same cost.
    pub fn then(&self, op: Op, purpose: Purpose) -> Self {
        let limiter = self.limiter.clone();
        Self {
            limiter,
            op,
            purpose,
            ..*self
        }
    }

    /// Has a bucket drain up to now. It would otherwise apply a new rate from its last charge on.
    pub fn drain(id: LineId, line: &Line) -> Self {
        let nothing = Receipt {
            degraded: id.degraded,
            ..Receipt::NONE
        };
        Self::new(id, line, 0, Op::Cancel(nothing), Purpose::Notice)
    }

    /// `None` if the store is away.
    pub async fn ask(&self) -> Option<Decision> {
        let (store, member) = (self.limiter.store(), self.member);
        let answer = Entry { store, member }.apply(self.op).await.ok();
        answer.filter(|answer| answer.degraded == self.line.degraded)
    }
}
