//! What this node has yet to tell the store: the requests that it admitted in the store's place, and
//! the refunds and pauses that it could not send.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;
use smallvec::smallvec;

use super::Skew;
use super::admitted::Admitted;
use crate::algorithm::Op;
use crate::store::shared::wire::{Job, StateKey};
use crate::store::shared::{LANES, Member};
use crate::{MemoryStore, Receipt};

/// A key's place in a table that may be half empty.
const KEY_BYTES: usize = 2 * size_of::<(StateKey, Debt)>();

pub(in crate::store::shared) struct Debts {
    /// One for each lane that a cluster could have.
    shards: Box<[Mutex<Shard>]>,
    /// Keys in all the shards. On a healthy store it is 0, and nothing else here is read.
    keys: AtomicUsize,
    /// Keys whose debt was dropped for want of memory, and not yet logged.
    dropped: AtomicUsize,
    /// Bytes in all the shards.
    bytes: AtomicUsize,
    /// Once they take more than this, a shard that is over its even share drops debts.
    budget: usize,
    local: MemoryStore,
}

#[derive(Default)]
struct Shard {
    debts: HashMap<StateKey, Debt>,
    in_flight: HashMap<StateKey, InFlight>,
    bytes: usize,
}

/// Requests that this node has admitted while their calls are still on the way to the store.
#[derive(Default)]
struct InFlight {
    requests: usize,
    refunded: u64,
}

struct Debt {
    member: Member,
    admitted: Admitted,
    /// Ready to send, in order, each with its cost.
    steps: VecDeque<(Op, u64)>,
    paused_until: u64,
}

impl Debt {
    fn bytes(&self) -> usize {
        KEY_BYTES + self.admitted.heap_bytes() + self.steps.capacity() * size_of::<(Op, u64)>()
    }

    /// How much dropping it would forgive: its part of the limit, times how long that lasts.
    fn worth(&self, now: u64) -> u128 {
        let limit = &self.member.item.terms.limit;
        let (used, lasts) = self.admitted.at(limit, now);
        let unsent: u128 = self.steps.iter().map(|(_, cost)| u128::from(*cost)).sum();
        let units_by_time =
            u128::from(used) * u128::from(lasts) + unsent * u128::from(limit.rate.period);
        units_by_time / u128::from(limit.capacity.max(1))
            + u128::from(self.paused_until.saturating_sub(now))
    }

    /// Moves up to `most` of its steps to `jobs`.
    fn take(&mut self, most: usize, now: u64, skew: Skew, jobs: &mut Vec<Job>) {
        let limit = &self.member.item.terms.limit;
        let admitted = std::mem::replace(&mut self.admitted, Admitted::none(limit));
        let backdated = |it: Receipt| (Op::Backdate(skew.receipt_for_store(limit, it)), it.cost);
        (self.steps).extend(admitted.charges(limit, now).into_iter().map(backdated));
        let delay = std::mem::take(&mut self.paused_until).saturating_sub(now);
        if delay > 0 {
            self.steps.push_front((Op::Pause { delay }, 0));
        }
        for (op, cost) in self.steps.drain(..most.min(self.steps.len())) {
            let mut member = self.member;
            member.item.cost = cost;
            jobs.push(Job::together(op, smallvec![member]));
        }
    }
}

impl Debts {
    pub fn new(local: MemoryStore) -> Self {
        Self {
            shards: (0..LANES).map(|_| Mutex::default()).collect(),
            keys: AtomicUsize::new(0),
            dropped: AtomicUsize::new(0),
            bytes: AtomicUsize::new(0),
            budget: local.budget() / 4,
            local,
        }
    }

    pub fn keys(&self) -> usize {
        self.keys.load(Relaxed)
    }

    pub(super) fn take_count_of_dropped(&self) -> usize {
        self.dropped.swap(0, Relaxed)
    }

    fn lock(&self, shard: usize) -> MutexGuard<'_, Shard> {
        (self.shards[shard].lock()).unwrap_or_else(PoisonError::into_inner)
    }

    /// Every change goes through here, which keeps the totals.
    fn change<R>(&self, shard: usize, change: impl FnOnce(&mut Shard, u64) -> R) -> R {
        let (mut shard, now) = (self.lock(shard), self.local.clock().now());
        let keys = |shard: &Shard| shard.debts.len() + shard.in_flight.len();
        let (keys_before, bytes_before) = (keys(&shard), shard.bytes);
        let result = change(&mut shard, now);
        let bytes = shard.bytes;
        let total = (self.bytes.load(Relaxed) + bytes).saturating_sub(bytes_before);
        if total > self.budget && bytes > bytes_before.max(self.budget / LANES) {
            let dropped = shard.shrink_to(bytes / 4 * 3, now);
            self.dropped.fetch_add(dropped, Relaxed);
        }
        if shard.debts.capacity() > 4 * shard.debts.len() {
            shard.debts.shrink_to_fit();
        }
        (self.keys).fetch_add(keys(&shard).wrapping_sub(keys_before), Relaxed);
        (self.bytes).fetch_add(shard.bytes.wrapping_sub(bytes_before), Relaxed);
        self.local.account(bytes_before, shard.bytes);
        result
    }

    fn change_debt<R>(&self, member: &Member, change: impl FnOnce(&mut Debt, u64) -> R) -> R {
        self.change(member.state_key().lane(), |shard, now| {
            let debt = shard.debts.entry(member.state_key()).or_insert_with(|| {
                shard.bytes += KEY_BYTES;
                Debt {
                    member: *member,
                    admitted: Admitted::none(&member.item.terms.limit),
                    steps: VecDeque::new(),
                    paused_until: 0,
                }
            });
            shard.bytes -= debt.bytes();
            debt.member = *member;
            let result = change(debt, now);
            shard.bytes += debt.bytes();
            result
        })
    }

    #[inline]
    pub(super) fn has(&self, member: &Member) -> bool {
        let key = member.state_key();
        self.keys() > 0 && {
            let shard = self.lock(key.lane());
            shard.debts.contains_key(&key) || shard.in_flight.contains_key(&key)
        }
    }

    /// Notes the charge that `receipt` names, which this node made.
    pub(super) fn add(&self, member: &Member, receipt: Receipt) {
        let limit = &member.item.terms.limit;
        self.change_debt(member, |debt, now| debt.admitted.add(limit, receipt, now));
    }

    pub(super) fn add_step(&self, member: &Member, op: Op) {
        self.change_debt(member, |debt, now| match op {
            Op::Pause { delay } => debt.paused_until = debt.paused_until.max(now + delay),
            _ => debt.steps.push_back((op, member.item.cost)),
        });
    }

    /// Takes the member's cost off the charge that `receipt` names, or with none off the newest.
    /// False if the store has that charge by now.
    pub fn reduce(&self, member: &Member, receipt: Option<Receipt>) -> bool {
        let (key, cost) = (member.state_key(), member.item.cost);
        self.change(key.lane(), |shard, now| {
            if let Some(debt) = shard.debts.get_mut(&key) {
                shard.bytes -= debt.bytes();
                let was_owed = (debt.admitted).refund(&member.item.terms.limit, cost, receipt, now);
                shard.bytes += debt.bytes();
                if was_owed {
                    return true;
                }
            }
            let in_flight = shard.in_flight.get_mut(&key);
            in_flight
                .map(|it| it.refunded = it.refunded.saturating_add(cost))
                .is_some()
        })
    }

    pub fn forget(&self, member: &Member) {
        let key = member.state_key();
        self.change(key.lane(), |shard, _| {
            shard.bytes -= shard.debts.remove(&key).map_or(0, |debt| debt.bytes());
        });
    }

    pub(super) fn begin_flight(&self, member: &Member) {
        let key = member.state_key();
        self.change(key.lane(), |shard, _| {
            shard.in_flight.entry(key).or_default().requests += 1;
        });
    }

    /// Returns how much of the request's `cost` has not been refunded meanwhile.
    pub(super) fn end_flight(&self, member: &Member, cost: u64) -> u64 {
        let key = member.state_key();
        self.change(key.lane(), |shard, _| {
            let in_flight = shard.in_flight.entry(key).or_default();
            let refunded = in_flight.refunded.min(cost);
            in_flight.refunded -= refunded;
            in_flight.requests -= 1;
            if in_flight.requests == 0 {
                shard.in_flight.remove(&key);
            }
            cost - refunded
        })
    }

    pub(super) fn is_due(&self, shard: usize) -> bool {
        !self.lock(shard).debts.is_empty()
    }

    /// Fills `jobs` up to `most` with what the shard owes, or only with what `only` owes.
    pub(super) fn take(
        &self,
        shard: usize,
        only: Option<StateKey>,
        (most, skew): (usize, Skew),
        jobs: &mut Vec<Job>,
    ) {
        self.change(shard, |shard, now| {
            let keys: Vec<_> = match only {
                Some(key) => vec![key],
                None => shard
                    .debts
                    .keys()
                    .copied()
                    .take(most - jobs.len())
                    .collect(),
            };
            for key in keys {
                let Some(mut debt) = shard.debts.remove(&key) else {
                    continue;
                };
                shard.bytes -= debt.bytes();
                debt.take(most - jobs.len(), now, skew, jobs);
                if !debt.steps.is_empty() {
                    shard.bytes += debt.bytes();
                    shard.debts.insert(key, debt);
                }
            }
        });
    }
}

impl Shard {
    /// Drops the debts that forgive least. Returns how many of them still counted.
    #[cold]
    fn shrink_to(&mut self, bytes: usize, now: u64) -> usize {
        for debt in self.debts.values_mut() {
            // One long log must not push out the others. Its hits then count a little longer.
            while debt.admitted.heap_bytes() > bytes / 2 {
                let (before, Admitted::Window(ledger)) = (debt.bytes(), &mut debt.admitted) else {
                    break;
                };
                ledger.halve();
                self.bytes -= before - debt.bytes();
            }
        }
        let mut by_worth = Vec::from_iter(self.debts.iter().map(|(key, it)| (it.worth(now), *key)));
        by_worth.sort_unstable_by_key(|(worth, _)| *worth);
        let mut dropped = 0;
        for (worth, key) in by_worth {
            if self.bytes <= bytes && worth > 0 {
                break;
            }
            self.bytes -= self.debts.remove(&key).map_or(0, |debt| debt.bytes());
            dropped += usize::from(worth > 0);
        }
        dropped
    }
}
