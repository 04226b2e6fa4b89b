//! Keeps apart the usage of gates that were made from bare limits, which have no names.

use std::sync::{Mutex, PoisonError};

use crate::{Limit, Store};

/// Tells apart such gates on one store: the first, the second, and so on. Every node that runs the
/// same program makes them in the same order, and so agrees.
pub(super) struct Number(Taken);

#[derive(Clone)]
struct Taken {
    store: Store,
    limit: Limit,
    nth: usize,
}

static TAKEN: Mutex<Vec<Taken>> = Mutex::new(Vec::new());

impl Number {
    pub fn take(store: &Store, limit: Limit) -> Self {
        let mut taken = TAKEN.lock().unwrap_or_else(PoisonError::into_inner);
        // A program may connect once for each route, and those must count apart too. But the same
        // limit on another connection is a worker's copy of the same gate, like another node's.
        let is_other_gate =
            |it: &&Taken| it.store.is(store) || (it.store.shares_usage(store) && it.limit != limit);
        let others = Vec::from_iter(taken.iter().filter(is_other_gate).map(|it| it.nth));
        let own = Taken {
            store: store.clone(),
            limit,
            nth: (1..).find(|nth| !others.contains(nth)).unwrap_or_default(),
        };
        taken.push(own.clone());
        Self(own)
    }

    pub fn usage_name(&self) -> String {
        match self.0.nth {
            1 => "default".to_owned(),
            nth => format!("default#{nth}"),
        }
    }
}

impl Drop for Number {
    fn drop(&mut self) {
        let mut taken = TAKEN.lock().unwrap_or_else(PoisonError::into_inner);
        taken.retain(|it| !(it.store.is(&self.0.store) && it.nth == self.0.nth));
    }
}
