//! Limits that come with a request, such as a customer's limit from a database.
//!
//! Each gets a copy of the policy in force, so a request with its own limit is decided as any other.

use std::sync::{Arc, PoisonError, RwLock};

use foldhash::HashMap;

use super::ActivePolicy;
use crate::{Error, Limit};

/// Usage is in the store, so forgetting the copies loses only the work of making them again.
const MOST_KEPT: usize = 1024;

#[derive(Default)]
pub(super) struct CustomLimits(RwLock<HashMap<Limit, Arc<ActivePolicy>>>);

impl CustomLimits {
    /// `policy`, with `limit` in place of its first rule's own rates.
    pub fn policy_with(
        &self,
        policy: &ActivePolicy,
        limit: Limit,
    ) -> Result<Arc<ActivePolicy>, Error> {
        let known = self.0.read().unwrap_or_else(PoisonError::into_inner);
        if let Some(copy) = known.get(&limit) {
            return Ok(Arc::clone(copy));
        }
        drop(known);

        let mut rules = policy.rules.clone();
        if let Some(first) = rules.first_mut() {
            let changed = first.with_own_limit(limit);
            let warn = |error: &Error| policy.lasting.warnings.undecidable(error);
            *first = Arc::new(changed.inspect_err(warn)?);
        }
        let copy = ActivePolicy::of_rules(Arc::clone(&policy.policy), rules, &policy.lasting);
        let copy = Arc::new(copy);
        let mut known = self.0.write().unwrap_or_else(PoisonError::into_inner);
        if known.len() >= MOST_KEPT {
            known.clear();
        }
        known.insert(limit, Arc::clone(&copy));
        Ok(copy)
    }
}
