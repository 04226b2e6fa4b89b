//! Deciding without the store.
//!
//! Each answer of the store updates the node's own copy of that key's usage ([`last_seen`]). While
//! the store is away the node goes on from that copy, and notes what it admits as [`debts`], which
//! it [`repay`]s once the store answers.

mod admitted;
mod debts;
mod last_seen;
mod policy;
mod repay;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use smallvec::SmallVec;

pub(super) use self::debts::Debts;
pub(super) use self::last_seen::Skew;
pub use self::policy::OnStoreError;
use super::gather::Gatherer;
use super::outcome::NoAnswer;
use super::{Failure, Member};
use crate::algorithm::Op;
use crate::decision::{DecisionList, NEVER};
use crate::limit::Role;
use crate::rate::SECOND;
use crate::store::memory::{self, Item};
use crate::{Decision, Limit, MemoryStore};

/// Sets apart the usage that counts against a share.
const SHARE: u64 = u64::from_be_bytes(*b"\0\0\0share");

pub(super) struct Fallback {
    pub policy: OnStoreError,
    local: MemoryStore,
    pub debts: Debts,
    pub decisions: AtomicU64,
}

impl Fallback {
    pub fn new(policy: OnStoreError, local: MemoryStore) -> Self {
        Self {
            policy,
            debts: Debts::new(local.clone()),
            local,
            decisions: AtomicU64::new(0),
        }
    }

    /// Whether the node keeps a copy of this limit's usage, and charges it later. Slots are left
    /// out, since other nodes may free theirs at any moment, and tickets, which are no usage.
    fn follows(&self, limit: &Limit) -> bool {
        let is_usage = match limit.role {
            Role::Rate => true,
            Role::Concurrency | Role::Seal => false,
            Role::Marker => !limit.algorithm.is_bucket(),
        };
        is_usage && matches!(self.policy, OnStoreError::Local | OnStoreError::Share(_))
    }

    /// Checks or peeks, all or nothing. A share holds only if the store `is_away`, not if it is
    /// merely too slow for this caller.
    pub fn decide(
        &self,
        op: Op,
        min_delay: u64,
        members: &[Member],
        is_away: bool,
    ) -> DecisionList {
        let alike = |decide: fn(u64) -> Decision| {
            let each = members
                .iter()
                .map(|Member { item, .. }| match item.terms.limit.capacity {
                    capacity if capacity < item.cost.max(1) => Decision {
                        retry_after: NEVER,
                        ..decide(capacity)
                    },
                    capacity => decide(capacity),
                });
            each.collect()
        };
        let mut decisions: DecisionList = match self.policy {
            OnStoreError::Local | OnStoreError::Share(_) => {
                self.decide_from_memory(op, min_delay, members, is_away)
            }
            OnStoreError::Allow => alike(|remaining| Decision {
                remaining,
                ..Decision::default()
            }),
            OnStoreError::Deny => alike(|_| Decision {
                retry_after: SECOND,
                reset_after: SECOND,
                next_unit_after: SECOND,
                ..Decision::default()
            }),
        };
        decisions.iter_mut().for_each(mark_degraded);
        decisions
    }

    fn decide_from_memory(
        &self,
        op: Op,
        min_delay: u64,
        members: &[Member],
        is_away: bool,
    ) -> DecisionList {
        let share = |member| self.share_of(member).filter(|_| is_away);
        let items = (members.iter()).flat_map(|it| [Some(it.item), share(it)]);
        let items: SmallVec<[_; 2]> = items.flatten().map(|it| (&self.local, it)).collect();
        let mut decisions = memory::decide_all(op, min_delay, &items).into_iter();
        let each = members.iter().filter_map(|member| {
            let whole = decisions.next()?;
            let share = share(member).and_then(|_| decisions.next());
            Some(share.map_or(whole, |share| both(member, whole, share)))
        });
        each.collect()
    }

    /// The request as it counts against this node's share, if the policy gives it one.
    fn share_of(&self, Member { item, .. }: &Member) -> Option<Item> {
        let mut limit = item.terms.limit;
        let (OnStoreError::Share(percent), false) =
            (self.policy, matches!(limit.role, Role::Marker | Role::Seal))
        else {
            return None;
        };
        for units in [&mut limit.rate.count, &mut limit.capacity] {
            *units = (*units * u64::from(percent)).div_ceil(100);
        }
        Some(Item {
            digest: item.digest ^ SHARE,
            terms: self.local.terms_under(item.terms, limit),
            ..*item
        })
    }

    /// Counts a finished decision once, however many of its parts were decided here.
    pub fn count(&self, decisions: &[Decision]) {
        if decisions.iter().any(Decision::is_degraded) {
            self.decisions.fetch_add(1, Relaxed);
        }
    }

    /// Any operation but a check or a peek, on this node's copy.
    pub fn apply(&self, op: Op, member: &Member) -> Decision {
        let whole = self.local.apply(op, &member.item);
        let share = self.share_of(member).map(|it| self.local.apply(op, &it));
        let mut decision = share.map_or(whole, |share| both(member, whole, share));
        mark_degraded(&mut decision);
        decision
    }
}

impl Gatherer {
    /// Sees to it that the store is charged, at most once, what this node has `decided` in its place.
    pub(super) fn charge_later(
        self: &Arc<Self>,
        members: &[Member],
        decided: &[Decision],
        why: NoAnswer,
    ) {
        match why {
            NoAnswer::Late { answer, .. } => self.await_late_answer(members, decided, answer),
            NoAnswer::Failed(Failure::InDoubt(_)) | NoAnswer::Damaged => {}
            NoAnswer::Failed(_) | NoAnswer::Backlog => {
                for (member, decision) in members.iter().zip(decided) {
                    (decision.receipt).inspect(|receipt| self.owe(member, *receipt));
                }
            }
        }
    }

    /// Refunds or cancels a charge that this node made in the store's place.
    pub(super) fn give_back_own(self: &Arc<Self>, op: Op, member: &Member) -> Decision {
        let fallback = &self.fallback;
        let decision = fallback.apply(op, member);
        let limit = &member.item.terms.limit;
        let receipt = match op {
            Op::Refund(receipt) => receipt,
            _ => decision.receipt,
        };
        if let Some(receipt) = receipt.filter(|_| fallback.follows(limit))
            && !fallback.debts.reduce(member, Some(receipt))
        {
            // The store has been charged since.
            let receipt = self.skew_of(member).receipt_for_store(limit, receipt);
            self.give_back(Op::refunding(receipt, limit), *member);
        }
        decision
    }

    /// Keeps a refund or a late charge that has not reached the store, to be sent again.
    pub(super) fn send_later(self: &Arc<Self>, op: Op, member: &Member) {
        self.fallback.debts.add_step(member, op);
        self.repay_soon(self.lane_of(member));
    }

    /// Refunds one of the store's own charges while it is away: here at once, and there later.
    pub(super) fn refund_later(self: &Arc<Self>, op: Op, member: &Member) -> Decision {
        self.send_later(op, member);
        let limit = &member.item.terms.limit;
        if let (Op::Refund(Some(receipt)), true) = (op, self.fallback.follows(limit)) {
            let receipt = self.skew_of(member).receipt_for_node(limit, receipt);
            // The copy of a bucket is only a level, in which no receipt has a place.
            let refund = Op::Refund(Some(receipt).filter(|_| !limit.algorithm.is_bucket()));
            let _ = self.fallback.local.apply(refund, &member.item);
        }
        let mut after = [*member];
        after[0].item.cost = 0;
        self.fallback.decide(Op::Peek, 0, &after, true)[0]
    }
}

/// The decision on a request that needs room in the whole limit and in this node's share of it.
fn both(member: &Member, whole: Decision, mut share: Decision) -> Decision {
    // What is too dear for a share can pass once the store is back.
    if share.retry_after == NEVER {
        share.retry_after = SECOND;
    }
    // A turn in a queue is set by the share, which is the slower.
    let is_queue = member.item.terms.limit.is_leaky();
    Decision {
        receipt: if is_queue {
            share.receipt
        } else {
            whole.receipt
        },
        ..whole.and(&share)
    }
}

fn mark_degraded(decision: &mut Decision) {
    decision.degraded = true;
    if let Some(receipt) = &mut decision.receipt {
        receipt.degraded = true;
    }
}
