//! The limits that records name by index, since a brief record has no room for its own.

use std::collections::HashMap;
use std::sync::{PoisonError, RwLock, RwLockReadGuard};

use super::record::{MAX_CATALOGUED, MAX_INDEX};
use crate::Limit;

/// Each index gets its own share of a full store. So two rules with the same limit get one each,
/// until the places that are left are better kept for limits that have none.
const KEPT_APART: usize = MAX_CATALOGUED / 2;

#[derive(Default)]
pub(super) struct Catalogue(RwLock<Entries>);

#[derive(Default)]
struct Entries {
    limits: Vec<Limit>,
    by_rule: HashMap<(u64, Limit), u16>,
    by_limit: HashMap<Limit, u16>,
}

impl Catalogue {
    /// `identity` tells the limit from equal ones of other names.
    pub fn index_of(&self, identity: u64, limit: Limit) -> u16 {
        if let Some(index) = self.read().find(identity, limit) {
            return index;
        }
        let mut entries = self.0.write().unwrap_or_else(PoisonError::into_inner);
        entries.find(identity, limit).unwrap_or_else(|| {
            let index = entries.limits.len() as u16;
            entries.limits.push(limit);
            entries.by_rule.insert((identity, limit), index);
            entries.by_limit.insert(limit, index);
            index
        })
    }

    /// Calls `read` with the limits, in order of their indices.
    pub fn with_limits<R>(&self, read: impl FnOnce(&[Limit]) -> R) -> R {
        read(&self.read().limits)
    }

    fn read(&self) -> RwLockReadGuard<'_, Entries> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Entries {
    /// `None` if it should get an entry of its own.
    fn find(&self, identity: u64, limit: Limit) -> Option<u16> {
        let own = self.by_rule.get(&(identity, limit)).copied();
        if own.is_some() || self.limits.len() < KEPT_APART {
            return own;
        }
        let is_full = self.limits.len() == MAX_CATALOGUED;
        (self.by_limit.get(&limit).copied()).or(is_full.then(|| uncatalogued(identity)))
    }
}

/// An index that names no limit, but keeps most limits apart in a full store.
pub(super) fn uncatalogued(identity: u64) -> u16 {
    (MAX_CATALOGUED + identity as usize % (MAX_INDEX + 1 - MAX_CATALOGUED)) as u16
}
