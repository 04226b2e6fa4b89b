//! The busy keys of one node, within a budget of bytes. No clock, no I/O: times are passed in, and
//! what the store must be told is handed back.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use foldhash::HashMap;

use super::exchange::{Lease, Renewal};
use super::holding::{Holding, Want};
use super::sizing::{Demand, longest_life};
use crate::lock::{Guard, Locked};
use crate::store::shared::Member;
use crate::store::shared::wire::{Job, StateKey};
use crate::{Decision, Limit, MemoryStore};

/// A key gets a holding after this many requests within one lease's life.
const BUSY: u32 = 4;
/// A slot of the hash map, with its control byte.
const SLOT_BYTES: usize = size_of::<(StateKey, Holding)>() + 1;
const MOST_SETS_PER_SHARD: usize = 256;

pub(super) struct Table {
    /// A power of two in number.
    shards: Box<[Locked<Shard>]>,
    holdings_per_shard: usize,
    sets_per_shard: usize,
    is_closed: AtomicBool,
    /// Its cap covers this table too.
    memory: MemoryStore,
}

#[derive(Default)]
struct Shard {
    holdings: HashMap<StateKey, Holding>,
    /// Counts the requests of light keys, so that a flood of new keys takes no holding.
    newcomers: Vec<Newcomers>,
    bytes: usize,
    decisions: u64,
}

/// The places in which a key may be counted.
type Newcomers = [Newcomer; 4];

#[derive(Clone, Copy, Default)]
struct Newcomer {
    tag: u32,
    requests: u32,
    until: u64,
}

/// What a table holds, and has done.
#[derive(Default)]
pub(in crate::store::shared) struct Totals {
    pub keys: usize,
    pub bytes: usize,
    pub decisions: u64,
}

impl Table {
    /// A table that never takes more than `budget` bytes. Keys that find no room ask the store.
    pub fn new(budget: usize, memory: MemoryStore) -> Self {
        let shards = 1 << (budget >> 16).clamp(1, 64).ilog2();
        let share = budget / shards;
        // A map's slots are a power of two in number. Kept under 7/16 full, it clears out deleted
        // slots in place instead of growing.
        let slots = 1usize << (share * 3 / 4 / SLOT_BYTES).max(1).ilog2();
        Self {
            shards: (0..shards).map(|_| Locked::default()).collect(),
            holdings_per_shard: slots * 7 / 16,
            sets_per_shard: (share / 8 / size_of::<Newcomers>()).clamp(1, MOST_SETS_PER_SHARD),
            is_closed: AtomicBool::new(false),
            memory,
        }
    }

    #[inline(always)]
    fn shard(&self, key: &StateKey) -> Guard<'_, Shard> {
        self.shards[(key.key >> 64) as usize & (self.shards.len() - 1)].lock()
    }

    /// The decision, if this node can make it, and whether to call [`renewal`](Self::renewal).
    #[inline(always)]
    pub fn decide(
        &self,
        key: &StateKey,
        limit: &Limit,
        want: Want,
        now: u64,
    ) -> (Option<(Decision, Lease)>, bool) {
        let shard = &mut *self.shard(key);
        match shard.holdings.get_mut(key) {
            Some(holding) if holding.limit() == limit => {
                let decided = holding.decide(want, now);
                shard.decisions += u64::from(decided.is_some());
                (decided, want.spends && holding.is_due(now))
            }
            _ => (None, false),
        }
    }

    /// Undoes a spend. Returns its give-back if its lease has gone meanwhile.
    pub fn put_back(&self, member: &Member, mut taken: Lease) -> Option<Job> {
        self.with(&member.state_key(), |holding| holding.put_back(&mut taken));
        taken.give_back(member)
    }

    /// Takes in the store's answer to a check, and says whether the key has a holding. Leases that
    /// were taken under another limit go to `give_backs`.
    pub fn observe(
        &self,
        member: &Member,
        answer: &Decision,
        (asked, now): (u64, u64),
        give_backs: &mut Vec<Job>,
    ) -> bool {
        let (key, limit, cost) = (
            member.state_key(),
            member.item.terms.limit,
            member.item.cost,
        );
        if answer.degraded || limit.is_leaky() || cost > limit.capacity {
            return false;
        }
        let shard = &mut *self.shard(&key);
        // A request that another limit of its set rejected is no reason to lease.
        let is_demand = answer.receipt.is_some() || !answer.is_allowed();
        if let Some(holding) = shard.holdings.get_mut(&key) {
            if *holding.limit() == limit {
                holding.observe(is_demand.then_some(cost), answer, asked, now);
                return true;
            }
            holding.give_back(None, give_backs);
            shard.holdings.remove(&key);
        }
        if !is_demand || self.is_closed.load(SeqCst) {
            return false;
        }
        (shard.newcomers).resize(self.sets_per_shard, Newcomers::default());
        let busy_since = shard.count_newcomer(member, now);
        let busy_since = busy_since.filter(|_| shard.holdings.len() < self.holdings_per_shard);
        if let Some(since) = busy_since {
            let mut demand = Demand::new(since);
            (1..BUSY).for_each(|_| demand.count(cost, now));
            let mut holding = Holding::new(*member, demand, now.saturating_sub(asked));
            holding.observe(Some(cost), answer, asked, now);
            shard.holdings.insert(key, holding);
        }
        self.account(shard, false);
        busy_since.is_some()
    }

    pub fn renewal(&self, key: &StateKey, now: u64) -> Option<Renewal> {
        self.with(key, |holding| holding.renewal(now))?
    }

    /// Takes in the store's answers to a renewal. Returns what must be given back.
    pub fn renewed(&self, renewal: &Renewal, answers: &[Decision], now: u64) -> Option<Job> {
        let taken_in = self.with(&renewal.member.state_key(), |holding| {
            (holding.awaits(renewal)).then(|| holding.renewed(renewal, answers, now))
        });
        (taken_in.flatten()).unwrap_or_else(|| renewal.lease(answers).give_back(&renewal.member))
    }

    pub fn failed(&self, renewal: &Renewal, stays_blocked: bool, now: u64) {
        self.with(&renewal.member.state_key(), |holding| {
            if holding.awaits(renewal) {
                holding.failed(stays_blocked, now);
            }
        });
    }

    pub fn abandon_renewals(&self) {
        for shard in &self.shards {
            (shard.lock().holdings.values_mut()).for_each(Holding::abandon_renewal);
        }
    }

    pub fn forget_shortage(&self, key: &StateKey) {
        self.with(key, Holding::forget_shortage);
    }

    /// For a key that is reset: the store no longer counts its leases.
    pub fn forget(&self, key: &StateKey) {
        self.shard(key).holdings.remove(key);
    }

    /// Drops idle keys, and returns the give-backs of leases that have ended. Those for which
    /// `can_send` is false are kept for a later sweep.
    pub fn sweep(&self, now: impl Fn() -> u64, can_send: impl Fn(&Member) -> bool) -> Vec<Job> {
        let mut jobs = Vec::new();
        for shard in &self.shards {
            let shard = &mut *shard.lock();
            let now = now();
            shard.holdings.retain(|_, holding| {
                if can_send(&holding.member) {
                    holding.give_back(Some(now), &mut jobs);
                }
                !holding.is_idle(now)
            });
            self.account(shard, shard.holdings.len() < shard.holdings.capacity() / 8);
        }
        jobs
    }

    /// Stops leasing for good, and returns the give-backs of every lease.
    pub fn close(&self) -> Vec<Job> {
        self.is_closed.store(true, SeqCst);
        let mut jobs = Vec::new();
        for shard in &self.shards {
            let shard = &mut *shard.lock();
            for (_, mut holding) in shard.holdings.drain() {
                holding.give_back(None, &mut jobs);
            }
            self.account(shard, true);
        }
        jobs
    }

    pub fn totals(&self) -> Totals {
        let mut totals = Totals::default();
        for shard in self.shards.iter().map(Locked::lock) {
            totals.keys += shard.holdings.len();
            totals.bytes += shard.bytes;
            totals.decisions += shard.decisions;
        }
        totals
    }

    fn with<R>(&self, key: &StateKey, act: impl FnOnce(&mut Holding) -> R) -> Option<R> {
        self.shard(key).holdings.get_mut(key).map(act)
    }

    fn account(&self, shard: &mut Shard, shrink: bool) {
        if shrink {
            shard.holdings.shrink_to_fit();
        }
        let slots = match shard.holdings.capacity() {
            0 => 0,
            capacity => (capacity + 1).next_power_of_two(),
        };
        let bytes = slots * SLOT_BYTES + shard.newcomers.capacity() * size_of::<Newcomers>();
        (self.memory).account(std::mem::replace(&mut shard.bytes, bytes), bytes);
    }
}

impl Shard {
    /// Returns when the key's requests began, once there have been enough of them.
    fn count_newcomer(&mut self, member: &Member, now: u64) -> Option<u64> {
        let life = longest_life(&member.item.terms.limit);
        let (digest, sets) = (member.item.digest, self.newcomers.len());
        let (set, tag) = (
            &mut self.newcomers[digest as usize % sets],
            // Never 0, which empty places have.
            (digest >> 32) as u32 | 1,
        );
        for place in set.iter_mut().filter(|place| now >= place.until) {
            place.requests = 0;
        }
        let place = set
            .iter_mut()
            .min_by_key(|it| (it.tag != tag, it.requests))?;
        if place.requests == 0 {
            *place = Newcomer {
                tag,
                requests: 0,
                until: now + life,
            };
        } else if place.tag != tag {
            // Keys that crowd a set wear each other down, and the busier stay.
            place.requests -= 1;
            return None;
        }
        place.requests += 1;
        (place.requests == BUSY).then(|| std::mem::take(place).until.saturating_sub(life))
    }
}
