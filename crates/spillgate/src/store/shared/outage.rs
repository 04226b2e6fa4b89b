//! Deciding without the store.

use std::fmt;
use std::str::FromStr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use smallvec::SmallVec;

use super::Member;
use crate::algorithm::Op;
use crate::decision::{DecisionList, NEVER};
use crate::limit::choose;
use crate::rate::SECOND;
use crate::store::memory;
use crate::{Decision, Error, MemoryStore};

/// What a node does while its shared store is away. Such decisions are
/// [degraded](Decision::is_degraded).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnStoreError {
    /// Enforce the whole limit on this node alone. Clients that it knew to be blocked stay blocked.
    #[default]
    Local,
    /// Admit everything.
    Allow,
    /// Reject everything, with a retry time of one second.
    Deny,
}

impl fmt::Display for OnStoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Local => "local",
            Self::Allow => "allow",
            Self::Deny => "deny",
        })
    }
}

impl FromStr for OnStoreError {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        choose(
            "outage policy",
            text,
            &[Self::Local, Self::Allow, Self::Deny],
        )
    }
}

pub(super) struct Fallback {
    policy: OnStoreError,
    local: MemoryStore,
    pub decisions: AtomicU64,
}

impl Fallback {
    pub fn new(policy: OnStoreError, local: MemoryStore) -> Self {
        Self {
            policy,
            local,
            decisions: AtomicU64::new(0),
        }
    }

    /// Checks or peeks, all or nothing. `blocked` is the store's own rejection, if that still holds.
    pub fn decide(
        &self,
        op: Op,
        min_delay: u64,
        members: &[Member],
        blocked: Option<DecisionList>,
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
            OnStoreError::Local => blocked.unwrap_or_else(|| {
                let items: SmallVec<[_; 2]> = members
                    .iter()
                    .map(|member| (&self.local, member.item))
                    .collect();
                memory::decide_all(op, min_delay, &items)
            }),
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
        self.decisions.fetch_add(1, Relaxed);
        decisions
    }

    /// A forced charge, or the refund of a charge that was made here.
    pub fn charge(&self, op: Op, member: &Member) -> Decision {
        let mut decision = self.local.apply(op, &member.item);
        mark_degraded(&mut decision);
        self.decisions.fetch_add(1, Relaxed);
        decision
    }
}

fn mark_degraded(decision: &mut Decision) {
    decision.degraded = true;
    if let Some(receipt) = &mut decision.receipt {
        receipt.degraded = true;
    }
}
