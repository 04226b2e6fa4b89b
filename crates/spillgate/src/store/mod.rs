//! Where usage is kept. A store makes a decision atomic, and nothing more.

pub(crate) mod memory;

use crate::{AsyncLimiter, Limit, MemoryStore};

/// Any store, behind the async calls. Clones share it.
#[derive(Clone, Debug)]
pub struct Store {
    local: MemoryStore,
}

impl Store {
    /// A [`MemoryStore`] with its default options.
    pub fn memory() -> Self {
        MemoryStore::new().into()
    }

    /// A limiter on this store. Limiters of the same name, algorithm and period share their usage.
    pub fn limiter(&self, name: &str, limit: Limit) -> AsyncLimiter {
        self.local.limiter(name, limit).into()
    }

    /// Whether usage is kept in this process alone, so that every call but a wait is ready at once.
    pub fn is_memory(&self) -> bool {
        true
    }

    /// Whether the store has answered at least once.
    pub fn is_ready(&self) -> bool {
        true
    }
}

impl From<MemoryStore> for Store {
    fn from(local: MemoryStore) -> Self {
        Self { local }
    }
}
