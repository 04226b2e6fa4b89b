//! Sets and batches in which some limits are leased. What a lease cannot decide, the store does:
//! both charge the same state, so they mix freely.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Leases;
use super::exchange::Lease;
use super::holding::Want;
use crate::Decision;
use crate::algorithm::Op;
use crate::decision::DecisionList;
use crate::store::shared::across::all_allowed;
use crate::store::shared::{Member, Members, SharedStore};

/// For each member of a set, what this node decided and took by itself.
type Local = SmallVec<[Option<(Decision, Lease)>; 2]>;

impl SharedStore {
    /// As [`decide_all`](Self::decide_all).
    pub(in crate::store::shared) async fn decide_leased(
        &self,
        op: Op,
        members: &[Member],
    ) -> DecisionList {
        let (leases, is_leased) = (self.leases(), |index: usize| members[index].is_leased);
        // A leaky bucket's turn may come after any lease has ended.
        let has_queue = members.iter().any(|it| it.item.terms.limit.is_leaky());
        if !has_queue && let Some(decisions) = self.decide_by_leases(op, members).await {
            return decisions;
        }
        let asked = leases.now();
        let decisions = self.decide_all(op, members).await;
        if op == Op::Check && !has_queue {
            for index in (0..members.len()).filter(|index| is_leased(*index)) {
                leases.observe(&members[index], &decisions[index], asked);
            }
            // The last permits may have gone to a renewal that was just ahead of this request.
            let is_leased_or_had_room =
                |(index, it): (_, &Decision)| is_leased(index) || it.is_allowed();
            if !all_allowed(&decisions)
                && decisions.iter().enumerate().all(is_leased_or_had_room)
                && let Some(second) = self.decide_by_leases(op, members).await
                && all_allowed(&second)
            {
                return second;
            }
        }
        decisions
    }

    /// Sets permits aside, and asks the store for the other members. `None`, with nothing charged,
    /// if the whole set must go there.
    async fn decide_by_leases(&self, op: Op, members: &[Member]) -> Option<DecisionList> {
        let (leases, is_leased) = (self.leases(), |index: usize| members[index].is_leased);
        let needs_store = !(0..members.len()).all(is_leased);
        let each = members.iter().enumerate().map(|(index, member)| {
            let want = Want {
                cost: member.item.cost,
                spends: op == Op::Check,
                may_wait: member.item.patience.room > 0,
                needs_store,
            };
            let limit = &member.item.terms.limit;
            is_leased(index).then(|| leases.decide(&member.state_key(), limit, want))?
        });
        let local: Local = each.collect();
        let open: SmallVec<[_; 4]> = (0..members.len()).filter(|i| local[*i].is_none()).collect();
        if open.len() == members.len() {
            return None;
        }
        let each = members.iter().zip(&local).map(|(member, local)| {
            let unknown = Decision {
                remaining: member.item.terms.limit.capacity,
                ..Decision::default()
            };
            local.map_or(unknown, |(decision, _)| decision)
        });
        let mut decisions: DecisionList = each.collect();

        let (mut is_settled, asked) = (true, leases.now());
        let asks_store = !open.is_empty() && all_allowed(&decisions);
        if asks_store {
            let mut rest: Members = open.iter().map(|index| members[*index]).collect();
            // A booked turn must be the same for every member, so only the store can book one.
            let may_wait = rest.iter().any(|member| member.item.patience.room > 0);
            (rest.iter_mut()).for_each(|member| member.item.patience.room = 0);
            for (index, answer) in open.iter().zip(self.decide_all(op, &rest).await) {
                decisions[*index] = answer;
            }
            let now = leases.now();
            let in_time = |(_, taken): &(_, Lease)| taken.left == 0 || taken.is_live(now);
            is_settled = match all_allowed(&decisions) {
                true => local.iter().flatten().all(in_time),
                false => !may_wait,
            };
        }
        if !is_settled || !all_allowed(&decisions) {
            self.undo(leases, members, &local, &mut decisions);
        }
        if asks_store && is_settled && op == Op::Check {
            for index in open.into_iter().filter(|index| is_leased(*index)) {
                leases.observe(&members[index], &decisions[index], asked);
            }
        }
        is_settled.then_some(decisions)
    }

    fn undo(
        &self,
        leases: &Arc<Leases>,
        members: &[Member],
        local: &Local,
        decisions: &mut [Decision],
    ) {
        for ((member, local), decision) in members.iter().zip(local).zip(decisions) {
            match local {
                None => self.roll_back(*member, decision),
                Some(_) if decision.receipt.take().is_none() => {}
                Some((_, taken)) => {
                    decision.remaining += taken.left;
                    leases.give_back(leases.table.put_back(member, *taken));
                }
            }
        }
    }

    /// As [`check_batch`](Self::check_batch).
    pub(in crate::store::shared) async fn check_batch_leased(
        &self,
        members: &[Member],
    ) -> Vec<Decision> {
        let (leases, is_leased) = (self.leases(), |index: usize| members[index].is_leased);
        let from_lease = |index: usize| {
            let Member { key, item, .. } = &members[index];
            let check = || leases.check(*key, &item.terms, item.cost, item.patience.room > 0);
            is_leased(index).then(check).flatten()
        };
        let mut open = Vec::new();
        let each = (0..members.len()).map(|index| {
            from_lease(index).unwrap_or_else(|| {
                open.push(index);
                Decision::default()
            })
        });
        let mut decisions: Vec<_> = each.collect();
        let rest: Vec<_> = open.iter().map(|index| members[*index]).collect();
        let asked = leases.now();
        for (index, answer) in open.into_iter().zip(self.check_batch(&rest).await) {
            decisions[index] = answer;
            if is_leased(index) {
                leases.observe(&members[index], &answer, asked);
            }
            if !answer.is_allowed() {
                decisions[index] = from_lease(index)
                    .filter(Decision::is_allowed)
                    .unwrap_or(answer);
            }
        }
        decisions
    }
}
