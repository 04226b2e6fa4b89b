//! The handle that holds the policy in force.

use std::fmt;
use std::ops::Deref;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, PoisonError};

use arc_swap::{ArcSwap, Guard};

use super::bound::shares_usage;
use super::words::list;
use super::{Enforcer, Policy, RejectionWatcher, Rule};
use crate::Store;

/// A policy in force on a store. Clones share the policy and the usage.
#[derive(Clone)]
pub struct Gate {
    inner: Arc<Inner>,
}

struct Inner {
    enforcer: ArcSwap<Enforcer>,
    store: Store,
    /// Makes each reload compare itself with the one before. Decisions never take it.
    reloading: Mutex<()>,
}

impl Gate {
    /// Enforces `policy`, keeping usage in `store`.
    pub fn new(policy: Policy, store: Store) -> Self {
        let inner = Inner {
            enforcer: ArcSwap::new(Enforcer::new(policy, &store, None)),
            store,
            reloading: Mutex::new(()),
        };
        Self {
            inner: Arc::new(inner),
        }
    }

    /// The policy now in force, ready to decide. Take it afresh for each request.
    #[inline]
    pub fn current(&self) -> Current {
        Current(self.inner.enforcer.load())
    }

    /// Puts `policy` in force at once. Requests already being decided finish under the old one.
    ///
    /// A limit keeps its usage if its rule's name and key, its algorithm and its period are the
    /// same as before.
    pub fn reload(&self, policy: Policy) -> Changes {
        let inner = &*self.inner;
        let _reloading = inner
            .reloading
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let old = inner.enforcer.load_full();
        let changes = Changes::between(old.policy(), &policy);
        let new = Enforcer::new(policy, &inner.store, Some(&old));
        old.hand_waiters_to(&new);
        inner.enforcer.store(new);
        changes
    }

    /// Shows `watcher` the keys that are rejected from now on, under this policy and later ones.
    ///
    /// # Panics
    ///
    /// If the gate has a watcher already.
    pub fn watch_rejections(&self, watcher: impl RejectionWatcher) {
        let was_free = self.current().lasting.watcher.set(Box::new(watcher));
        assert!(was_free.is_ok(), "a gate has one watcher");
    }

    /// How many requests are waiting for their turn.
    pub fn held(&self) -> usize {
        self.current().lasting.held.load(Ordering::Relaxed)
    }

    /// Where usage is kept.
    pub fn store(&self) -> &Store {
        &self.inner.store
    }
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gate")
            .field(self.current().policy())
            .finish()
    }
}

/// The [`Enforcer`] that was in force when [`Gate::current`] was called.
pub struct Current(Guard<Arc<Enforcer>>);

impl Deref for Current {
    type Target = Enforcer;

    #[inline]
    fn deref(&self) -> &Enforcer {
        &self.0
    }
}

/// What a reload did to usage. `Display` says it in one line.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    added: Vec<String>,
    removed: Vec<String>,
    afresh: Vec<String>,
}

impl Changes {
    fn between(old: &Policy, new: &Policy) -> Self {
        let only_in = |policy: &Policy, other: &Policy| {
            let names = policy.rules.iter().map(Rule::name);
            let missing = names.filter(|name| other.rule(name).is_none());
            missing.map(str::to_owned).collect()
        };
        let mut afresh = Vec::new();
        for rule in &new.rules {
            let Some(before) = old.rule(&rule.name) else {
                continue;
            };
            let has_same_key = rule.key_in_words() == before.key_in_words();
            let kept = before.distinct_limits();
            for limit in rule.distinct_limits() {
                if !(has_same_key && kept.iter().any(|old| shares_usage(old, &limit))) {
                    afresh.push(format!("{} at {limit}", rule.name));
                }
            }
            if before.ban.is_some() && rule.ban.is_some() && before.ban != rule.ban {
                afresh.push(format!("the bans of {}", rule.name));
            }
        }
        if old.ipv6_prefix() != new.ipv6_prefix() {
            afresh.push("every limit on an IPv6 client".to_owned());
        }
        Self {
            added: only_in(new, old),
            removed: only_in(old, new),
            afresh,
        }
    }

    /// The names of the new rules.
    pub fn added(&self) -> &[String] {
        &self.added
    }

    /// The names of the rules that are gone.
    pub fn removed(&self) -> &[String] {
        &self.removed
    }

    /// The limits of surviving rules that start with no usage, each as its rule's name and the
    /// limit in words.
    pub fn afresh(&self) -> &[String] {
        &self.afresh
    }
}

impl fmt::Display for Changes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (what, names) in [
            ("new, starting afresh", &self.added),
            ("removed", &self.removed),
            ("changed, starting afresh", &self.afresh),
        ] {
            if !names.is_empty() {
                write!(f, "{what}: {}; ", list(names, ", "))?;
            }
        }
        let other = if *self == Self::default() {
            ""
        } else {
            "other "
        };
        write!(f, "all {other}usage is kept")
    }
}
