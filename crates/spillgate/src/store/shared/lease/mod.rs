//! Leases: quota that is charged at the shared store in advance, and spent from memory.
//!
//! [`table`] keeps a [`holding`] for each busy key, [`sizing`] says how much it asks for, and
//! [`exchange`] how that is charged so that the bounds hold. None of them reads a clock or does
//! I/O. This file lends them both, and [`requests`] joins them to the exact path.

mod digests;
mod exchange;
mod holding;
mod requests;
#[cfg(test)]
mod simulation;
mod sizing;
mod table;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use tokio::sync::watch;

use self::digests::Digests;
use self::exchange::Lease;
use self::holding::Want;
use self::table::{Table, Totals};
use super::gather::{Gatherer, LATE_FOR};
use super::timeout::within;
use super::wire::{Job, StateKey};
use super::{Member, OnStoreError, SharedStore};
use crate::algorithm::Op;
use crate::rate::SECOND;
use crate::store::memory::Terms;
use crate::{Decision, Key, Limit, MemoryStore};

const SWEEP_EVERY: u64 = SECOND / 10;

/// The leases that this node holds of one shared store.
pub(crate) struct Leases {
    table: Table,
    digests: Digests,
    local: MemoryStore,
    gatherer: Arc<Gatherer>,
    /// Whether a key that the store has blocked stays so while the store is away.
    stays_blocked: bool,
    is_sweeping: AtomicBool,
    /// Whether the leases have followed the store to its own thread.
    has_moved: AtomicBool,
    /// Each exchange with the store holds a receiver, so that shutdown can wait for them all.
    exchanges: watch::Sender<()>,
}

impl SharedStore {
    /// Made on first use, so that a store with no leased limit spends nothing on them.
    #[inline(always)]
    pub fn leases(&self) -> &Arc<Leases> {
        self.leases.get_or_init(|| {
            // A quarter of the cap in all. The stand-in for outages has whatever they leave.
            let budget = self.local.budget() / 4;
            let digests = Digests::new(budget / 8);
            self.local.account(0, digests.bytes());
            Arc::new(Leases {
                table: Table::new(budget - digests.bytes(), self.local.clone()),
                digests,
                local: self.local.clone(),
                gatherer: self.gatherer.clone(),
                stays_blocked: self.on_store_error() != OnStoreError::Allow,
                is_sweeping: AtomicBool::new(false),
                has_moved: AtomicBool::new(self.gatherer.placement.has_moved()),
                exchanges: watch::Sender::new(()),
            })
        })
    }

    /// Gives back every lease, and takes no more.
    pub async fn release_leases(&self) {
        if let Some(leases) = self.leases.get() {
            leases.give_back(leases.table.close());
            let exchanges = leases.exchanges.closed();
            match self.gatherer.placement.has_moved() {
                // One that was left on an idle runtime never ends.
                true => _ = within(self.gatherer.timeout + LATE_FOR, exchanges).await,
                false => exchanges.await,
            }
        }
    }

    pub(super) fn lease_totals(&self) -> Totals {
        self.leases.get().map_or_else(Totals::default, |leases| {
            let mut totals = leases.table.totals();
            totals.bytes += leases.digests.bytes();
            totals
        })
    }

    /// Drops what a refund or a reset from this node has made untrue.
    pub(super) fn revise_leases(&self, op: Op, member: &Member) {
        match self.leases.get() {
            Some(leases) if op == Op::Reset => leases.table.forget(&member.state_key()),
            Some(leases) => leases.table.forget_shortage(&member.state_key()),
            None => {}
        }
    }
}

impl Leases {
    /// [`SharedStore::digest`], mostly from memory.
    #[inline(always)]
    pub fn digest(&self, store: &SharedStore, key: &impl Key) -> u128 {
        (self.digests).get_or(self.local.digest(key), || store.digest(key))
    }

    /// Checks one request without the store, if that can be done.
    #[inline(always)]
    pub fn check(
        self: &Arc<Self>,
        key: u128,
        terms: &Terms,
        cost: u64,
        may_wait: bool,
    ) -> Option<Decision> {
        let want = Want {
            cost,
            spends: true,
            may_wait,
            needs_store: false,
        };
        let identity = terms.identity;
        Some(
            self.decide(&StateKey { key, identity }, &terms.limit, want)?
                .0,
        )
    }

    #[inline(always)]
    fn decide(
        self: &Arc<Self>,
        key: &StateKey,
        limit: &Limit,
        want: Want,
    ) -> Option<(Decision, Lease)> {
        let (decided, is_due) = self.table.decide(key, limit, want, self.now());
        if is_due {
            self.renew(*key);
        }
        decided
    }

    #[inline(always)]
    fn now(&self) -> u64 {
        self.local.clock().now()
    }

    /// Takes in the store's answer to a check that was sent at `asked`.
    fn observe(self: &Arc<Self>, member: &Member, answer: &Decision, asked: u64) {
        self.follow_move();
        let mut give_backs = Vec::new();
        if (self.table).observe(member, answer, (asked, self.now()), &mut give_backs) {
            self.renew(member.state_key());
            if !self.is_sweeping.swap(true, SeqCst) {
                self.gatherer.spawn(self.clone().sweep());
            }
        }
        self.give_back(give_backs);
    }

    /// The sweeper and the renewals that were left on the first runtime may never run again.
    fn follow_move(self: &Arc<Self>) {
        if self.gatherer.placement.has_moved() && !self.has_moved.swap(true, SeqCst) {
            self.table.abandon_renewals();
            self.is_sweeping.store(true, SeqCst);
            self.gatherer.spawn(self.clone().sweep());
        }
    }

    #[cold]
    fn renew(self: &Arc<Self>, key: StateKey) {
        // Before the renewal exists, so that a shutdown cannot miss it.
        let exchange = self.exchanges.subscribe();
        let Some(renewal) = self.table.renewal(&key, self.now()) else {
            return;
        };
        let leases = self.clone();
        self.gatherer.spawn(async move {
            let (table, job) = (&leases.table, renewal.job());
            match leases.send(job).await {
                Some(answers) => leases.give_back(table.renewed(&renewal, &answers, leases.now())),
                None => table.failed(&renewal, leases.stays_blocked, leases.now()),
            }
            drop(exchange);
        });
    }

    /// A give-back that fails may have run, so it is never repeated.
    fn give_back(self: &Arc<Self>, jobs: impl IntoIterator<Item = Job>) {
        for job in jobs {
            let (leases, exchange) = (self.clone(), self.exchanges.subscribe());
            self.gatherer.spawn(async move {
                leases.send(job).await;
                drop(exchange);
            });
        }
    }

    async fn send(&self, job: Job) -> Option<Vec<Decision>> {
        let lane = self.gatherer.lane_of(&job.members[0]);
        let answers = self.gatherer.run(lane, job).await.ok()?;
        answers.into_iter().collect()
    }

    /// Runs for as long as there are busy keys, even after the last handle on the store has gone.
    async fn sweep(self: Arc<Self>) {
        loop {
            self.local.clock().sleep(SWEEP_EVERY).await;
            let exchange = self.exchanges.subscribe();
            let can_send = |member: &Member| self.gatherer.can_reach(member);
            self.give_back(self.table.sweep(|| self.now(), can_send));
            drop(exchange);

            // With the flag down first, a key that arrives now is either seen or starts a sweeper.
            self.is_sweeping.store(false, SeqCst);
            let is_orphan = Arc::strong_count(&self) == 1 && !self.gatherer.is_healthy();
            if is_orphan || self.table.totals().keys == 0 || self.is_sweeping.swap(true, SeqCst) {
                return;
            }
        }
    }
}

impl fmt::Debug for Leases {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Leases").finish_non_exhaustive()
    }
}
