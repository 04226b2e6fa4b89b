//! Deciding without the store.

use std::fmt;
use std::str::FromStr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use smallvec::SmallVec;

use super::Member;
use crate::algorithm::Op;
use crate::decision::{DecisionList, NEVER};
use crate::limit::{Role, choose};
use crate::rate::SECOND;
use crate::store::memory::{self, Item};
use crate::{Decision, Error, MemoryStore};

/// What a node does while its shared store is away. Such decisions are
/// [degraded](Decision::is_degraded).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnStoreError {
    /// Enforce the whole limit on this node alone. Clients that it knew to be blocked stay blocked.
    #[default]
    Local,
    /// As `Local`, but keep to this percentage of each limit, from 1 to 100, rounded up to whole
    /// units. It is written `share:25%`; plain `share` is 10%.
    Share(u8),
    /// Admit everything.
    Allow,
    /// Reject everything, with a retry time of one second.
    Deny,
}

impl fmt::Display for OnStoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local => f.pad("local"),
            Self::Share(percent) => f.pad(&format!("share:{percent}%")),
            Self::Allow => f.pad("allow"),
            Self::Deny => f.pad("deny"),
        }
    }
}

impl FromStr for OnStoreError {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (name, share) = text.split_once(':').unzip();
        let names = ["local", "share", "allow", "deny"];
        match (
            choose("outage policy", name.unwrap_or(text), &names)?,
            share,
        ) {
            ("share", None) => Ok(Self::Share(10)),
            ("share", Some(share)) => {
                let percent = share.trim().strip_suffix('%');
                let percent = percent.and_then(|number| number.trim().parse().ok());
                Self::Share(percent.unwrap_or(0)).validated()
            }
            (name, Some(_)) => Err(Error::invalid(format!("{name} takes no percentage"))),
            ("allow", None) => Ok(Self::Allow),
            ("deny", None) => Ok(Self::Deny),
            (_, None) => Ok(Self::Local),
        }
    }
}

impl OnStoreError {
    pub(super) fn validated(self) -> Result<Self, Error> {
        match self {
            Self::Share(0 | 101..) => Err(Error::invalid(
                "a share is a whole percentage from 1 to 100, as in share:25%",
            )),
            _ => Ok(self),
        }
    }
}

pub(super) struct Fallback {
    pub policy: OnStoreError,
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
            OnStoreError::Local | OnStoreError::Share(_) => blocked.unwrap_or_else(|| {
                let items: SmallVec<[_; 2]> = members
                    .iter()
                    .map(|member| (&self.local, self.stand_in(member)))
                    .collect();
                let mut decisions = memory::decide_all(op, min_delay, &items);
                for (decision, Member { item, .. }) in decisions.iter_mut().zip(members) {
                    // What is too dear for a share can pass once the store is back.
                    let can_pass = item.cost.max(1) <= item.terms.limit.capacity;
                    if decision.retry_after == NEVER && can_pass {
                        decision.retry_after = SECOND;
                    }
                }
                decisions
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
        decisions
    }

    /// The request as this node enforces it by itself.
    pub fn stand_in(&self, Member { item, .. }: &Member) -> Item {
        let mut limit = item.terms.limit;
        let (OnStoreError::Share(percent), false) = (self.policy, limit.role == Role::Marker)
        else {
            return *item;
        };
        for units in [&mut limit.rate.count, &mut limit.capacity] {
            *units = (*units * u64::from(percent)).div_ceil(100);
        }
        Item {
            terms: self.local.terms_under(item.terms, limit),
            ..*item
        }
    }

    /// Counts a finished decision once, however many of its parts were decided here.
    pub fn count(&self, decisions: &[Decision]) {
        if decisions.iter().any(Decision::is_degraded) {
            self.decisions.fetch_add(1, Relaxed);
        }
    }

    /// A forced charge, or the refund of a charge that was made here.
    pub fn charge(&self, op: Op, member: &Member) -> Decision {
        let mut decision = self.local.apply(op, &self.stand_in(member));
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
