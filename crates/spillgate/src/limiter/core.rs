//! What both limiters are made of: a named limit on a store, with its options.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use crossbeam_utils::atomic::AtomicCell;

use super::queue;
use super::request::{Request, Want};
use super::slot::Taken;
use crate::clock::Clock;
use crate::limit::{BLOCK_UNITS, Role};
use crate::store::memory::Terms;
use crate::{Error, Key, Limit, Rate, Store};

/// Clones share their usage and their limit, and so do those made from one with other options.
#[derive(Clone)]
pub(crate) struct Core {
    named: Arc<Named>,
    pub(super) blocks: Option<Arc<Blocks>>,
    pub(super) is_leased: bool,
    /// The limiter that it stands in for, in a layer.
    leader: Option<Arc<Named>>,
}

struct Named {
    store: Store,
    /// Most limiters never change, and can read their terms with no synchronisation.
    first_terms: Terms,
    has_changed: AtomicBool,
    terms: AtomicCell<Terms>,
    name: Arc<str>,
    slots: OnceLock<Box<Taken>>,
}

/// A limiter without its options, which does not keep it alive.
pub(super) struct WeakCore(Weak<Named>);

impl WeakCore {
    pub fn upgrade(&self) -> Option<Core> {
        self.0.upgrade().map(Core::plain)
    }
}

/// What can block a limiter's keys, under any of its plans; see [`blocks`](super::blocks).
#[derive(Clone, Default)]
pub(super) struct Blocks {
    pub ban: Option<Block>,
    /// A ban is stored under its length. These are for the lengths that the rule had before a
    /// reload, each with the time by which all of its bans have ended.
    pub former_bans: Vec<(Block, u64)>,
    pub pause: Option<Block>,
    /// Charges are given back unless their outcome counts, so only those that did can lead to a ban.
    bans_on_evidence: bool,
}

/// Two views of the ledger in which a ban or a pause is kept.
#[derive(Clone)]
pub(super) struct Block {
    /// Has room for just one block, so that a second does not prolong the first.
    pub imposer: Terms,
    /// Has less room than that, and so rejects even a cost of 0 while the block lasts.
    pub probe: Terms,
}

impl Blocks {
    /// The bans first.
    #[inline(always)]
    pub fn all(&self) -> impl Iterator<Item = &Block> {
        let former = self.former_bans.iter().map(|(ban, _)| ban);
        self.ban.iter().chain(former).chain(&self.pause)
    }
}

impl Core {
    pub fn new(store: Store, name: Arc<str>, limit: Limit) -> Self {
        let first_terms = store.local().terms(&name, limit);
        let named = Named {
            store,
            first_terms,
            has_changed: AtomicBool::new(false),
            terms: AtomicCell::new(first_terms),
            name,
            slots: OnceLock::new(),
        };
        Self::plain(Arc::new(named))
    }

    fn plain(named: Arc<Named>) -> Self {
        Self {
            named,
            blocks: None,
            leader: None,
            is_leased: false,
        }
    }

    #[inline(always)]
    pub fn store(&self) -> &Store {
        &self.named.store
    }

    pub fn clock(&self) -> &Clock {
        self.store().local().clock()
    }

    #[inline]
    pub(super) fn slots(&self) -> &Taken {
        self.named.slots.get_or_init(Box::default)
    }

    pub(super) fn downgrade(&self) -> WeakCore {
        WeakCore(Arc::downgrade(&self.named))
    }

    pub fn name(&self) -> &str {
        &self.named.name
    }

    #[inline]
    pub fn limit(&self) -> Limit {
        self.terms_in(&mut None).limit
    }

    #[inline(always)]
    pub fn terms(&self) -> Terms {
        *self.terms_in(&mut None)
    }

    /// Borrows the terms, from `copy` if they have changed.
    #[inline(always)]
    pub(super) fn terms_in<'a>(&'a self, copy: &'a mut Option<Terms>) -> &'a Terms {
        if self.named.has_changed.load(Ordering::Acquire) {
            self.changed_terms(copy)
        } else {
            &self.named.first_terms
        }
    }

    #[inline(never)]
    fn changed_terms<'a>(&self, copy: &'a mut Option<Terms>) -> &'a Terms {
        copy.insert(self.named.terms.load())
    }

    /// Whether `set_limit` on one changes the other.
    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.named, &other.named)
    }

    /// Has the waiters of this limiter move up when the limit of `leader` is raised.
    #[cfg(feature = "policy")]
    pub fn following(mut self, leader: Option<&Self>) -> Self {
        self.leader = leader.map(|it| it.named.clone());
        self
    }

    pub(super) fn follows(&self, other: &Self) -> bool {
        let leader = self.leader.as_ref();
        leader.is_some_and(|it| Arc::ptr_eq(it, &other.named)) && self.limit() == other.limit()
    }

    #[inline(always)]
    pub fn request(&self, key: impl Key) -> Want<'_> {
        Request::new(self, self.store().digest(&key, self.is_leased))
    }

    pub fn set_limit(&self, limit: Limit) {
        queue::change_limit(self, None, limit);
        let terms = self.store().local().terms(self.name(), limit);
        self.named.terms.store(terms);
        self.named.has_changed.store(true, Ordering::Release);
    }

    /// Has those who wait on this limiter follow the limit of `successor`, which takes its place.
    #[cfg(feature = "policy")]
    pub fn hand_waiters_to(&self, successor: &Self) {
        queue::change_limit(self, Some(successor), successor.limit());
    }

    pub fn with_limit(&self, limit: Limit) -> Self {
        Self {
            blocks: self.blocks.clone(),
            is_leased: self.is_leased,
            ..Self::new(self.store().clone(), self.named.name.clone(), limit)
        }
    }

    pub fn leased(self) -> Result<Self, Error> {
        self.limit().ensure_leasable()?;
        if self.blocks.is_some() {
            return Err(Error::invalid(
                "a limiter with bans or pauses cannot be leased: it must ask the store every time",
            ));
        }
        Ok(Self {
            is_leased: !self.store().is_memory(),
            ..self
        })
    }

    pub fn with_ban(&self, length: Duration) -> Result<Self, Error> {
        let length = Rate::new(0, length).map_err(|_| {
            Error::invalid("a ban lasts from 1 ms to 366 days, in whole microseconds")
        })?;
        Ok(self.with_blocks(|blocks| blocks.ban = Some(self.block("ban", length.period))))
    }

    /// Has the bans that `before` has imposed run to their ends, if this limiter has bans too.
    #[cfg(feature = "policy")]
    pub fn upholding_bans_of(self, before: &Self) -> Self {
        let (Some(own), Some(old)) = (&self.blocks, &before.blocks) else {
            return self;
        };
        let (Some(own_ban), now) = (&own.ban, self.clock().now()) else {
            return self;
        };
        let latest = (old.ban.as_ref()).map(|ban| (ban.clone(), now + ban.probe.limit.rate.period));
        let former = (old.former_bans.iter().cloned().chain(latest))
            .filter(|(ban, until)| now < *until && ban.probe.identity != own_ban.probe.identity);
        let blocks = Blocks {
            former_bans: former.collect(),
            ..Blocks::clone(own)
        };
        Self {
            blocks: Some(Arc::new(blocks)),
            ..self
        }
    }

    pub fn pausable(&self) -> Self {
        self.with_blocks(|blocks| blocks.pause = Some(self.block("pause", 1000)))
    }

    #[cfg(feature = "policy")]
    pub fn banning_on_evidence(&self) -> Self {
        self.with_blocks(|blocks| blocks.bans_on_evidence = true)
    }

    /// Where the charges that turned out to count are kept once more, if a ban needs that.
    pub fn evidence(&self) -> Option<Terms> {
        let blocks = self.blocks.as_deref()?;
        (blocks.bans_on_evidence && blocks.ban.is_some())
            .then(|| self.sibling("evidence", self.limit()))
    }

    fn block(&self, what: &str, period: u64) -> Block {
        let [imposer, probe] = [BLOCK_UNITS, BLOCK_UNITS - 1].map(|count| {
            let limit = Limit::sliding_counter(Rate { count, period });
            self.sibling(
                what,
                Limit {
                    role: Role::Marker,
                    ..limit
                },
            )
        });
        Block { imposer, probe }
    }

    /// Usage beside this limiter's, under a name that no user would choose.
    fn sibling(&self, what: &str, limit: Limit) -> Terms {
        (self.store().local()).terms(&format!("{}\0{what}", self.name()), limit)
    }

    fn with_blocks(&self, change: impl FnOnce(&mut Blocks)) -> Self {
        let mut blocks = self.blocks.as_deref().cloned().unwrap_or_default();
        change(&mut blocks);
        Self {
            blocks: Some(Arc::new(blocks)),
            is_leased: false,
            ..self.clone()
        }
    }
}

impl fmt::Debug for Core {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.name(), self.limit())
    }
}
