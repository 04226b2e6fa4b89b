//! The one way into a store. Memory, leases, round trips and outages are all behind it.

use smallvec::{SmallVec, smallvec};

use super::Store;
use super::memory::{self, Item, Terms};
use crate::algorithm::{Op, Patience};
use crate::decision::DecisionList;
use crate::{Decision, Error};

/// One key under one limit, with what is asked of it.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "_shared"), allow(dead_code))]
pub(crate) struct Member {
    /// The key's digest.
    pub key: u128,
    /// The same, as memory files it: in the store itself, or in a node's copy of a shared one.
    pub item: Item,
    /// Whether a lease may decide it.
    pub is_leased: bool,
}

/// A member, and the store that has its usage. One set can span several memory stores.
#[derive(Clone, Copy)]
pub(crate) struct Entry<'a> {
    pub store: &'a Store,
    pub member: Member,
}

/// How the entries of one call relate.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Grouping {
    /// All or nothing. They are distinct, and only a check or a peek can have several.
    Together,
    /// Independent checks, in order.
    Each,
}

/// Applies `op` to the entries, and gives a decision for each. In memory it ends at the first poll.
///
/// # Errors
/// If the entries span shared stores, or `op` has no fallback and the store is away.
pub(crate) async fn decide(
    op: Op,
    entries: &[Entry<'_>],
    grouping: Grouping,
) -> Result<DecisionList, Error> {
    #[cfg(feature = "_shared")]
    if let Some(shared) = entries.iter().find_map(|it| it.store.shared.as_ref()) {
        if !entries.iter().all(|it| it.store.is(entries[0].store)) {
            return Err(Error::invalid(
                "requests in one call must all be in memory, or all on one shared store",
            ));
        }
        // Boxed, so that a call on the memory store does not carry a large future.
        return Box::pin(async {
            let members: SmallVec<[_; 2]> = entries.iter().map(|it| it.member).collect();
            shared.decide(op, &members, grouping).await
        })
        .await;
    }
    let alone = |entry: &Entry<'_>| entry.apply_locally(op);
    Ok(match entries {
        [entry] => smallvec![alone(entry)],
        _ if grouping == Grouping::Each => entries.iter().map(alone).collect(),
        _ => {
            let items = entries.iter().map(|it| (&it.store.local, it.member.item));
            memory::decide_all(op, 0, &SmallVec::<[_; 2]>::from_iter(items))
        }
    })
}

impl<'a> Entry<'a> {
    #[inline(always)]
    pub fn new(
        store: &'a Store,
        key: u128,
        terms: Terms,
        (cost, patience): (u64, Patience),
        is_leased: bool,
    ) -> Self {
        let mut digest = terms.digest(key as u64);
        // A shared store's digest can be worked out by anyone, who could then aim at one table slot.
        if !store.is_memory() {
            digest = store.local.digest(&digest);
        }
        let item = Item {
            digest,
            terms,
            cost,
            patience,
        };
        Self {
            store,
            member: Member {
                key,
                item,
                is_leased,
            },
        }
    }

    /// [`decide`], for this entry alone.
    #[inline]
    pub async fn apply(self, op: Op) -> Result<Decision, Error> {
        #[cfg(feature = "_shared")]
        if let Some(shared) = &self.store.shared {
            return Box::pin(shared.decide_one(op, self.member)).await;
        }
        Ok(self.apply_locally(op))
    }

    /// Takes this marker away and, only if it was there, applies the steps. A peek among them must
    /// cost nothing.
    #[cfg(feature = "policy")]
    pub async fn redeem(
        self,
        is_local: bool,
        steps: &[(Op, Self)],
    ) -> Result<Option<Vec<Decision>>, Error> {
        #[cfg(feature = "_shared")]
        if let (Some(shared), false) = (&self.store.shared, is_local) {
            let steps = Vec::from_iter(steps.iter().map(|(op, entry)| (*op, entry.member)));
            return shared.redeem(self.member, &steps).await;
        }
        debug_assert!(is_local || self.store.is_memory());
        if self.apply_locally(Op::Reset).reset_after == 0 {
            return Ok(None);
        }
        let each = steps.iter().map(|(op, entry)| entry.apply(*op));
        let decisions = futures_util::future::join_all(each).await;
        decisions.into_iter().collect::<Result<_, _>>().map(Some)
    }

    /// Goes to memory: the store itself, or this node's copy of a shared one.
    #[inline]
    pub fn apply_locally(&self, op: Op) -> Decision {
        self.store.local.apply(op, &self.member.item)
    }

    /// Refunds or cancels a charge, without waiting for a shared store.
    pub fn give_back(&self, op: Op) {
        #[cfg(feature = "_shared")]
        if let Some(shared) = &self.store.shared {
            return shared.give_back(self.member, op);
        }
        let _ = self.apply_locally(op);
    }

    /// Makes the next request on this limit and key ask a shared store.
    pub fn forget_rejection(&self) {
        #[cfg(feature = "_shared")]
        if let Some(shared) = &self.store.shared {
            shared.forget_rejection(&self.member);
        }
    }
}
