//! Rejections, kept so that a blocked client's flood does not reach the store.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::Member;
use crate::Decision;
use crate::algorithm::Ask;
use crate::decision::{DecisionList, NEVER};
use crate::limit::Role;
use crate::rate::SECOND;

/// After this the store is asked again, so that a reset or refund elsewhere is soon seen.
const TRUSTED_FOR: u64 = SECOND;

/// A request that asks for more than the remembered one is rejected too, but only the store knows
/// for how long. This many such requests are passed on; after that it is a flood, and they are told
/// the remembered wait.
const REFERRALS: u8 = 8;

// At most 32,768 entries, in about 6 MiB, allocated as shards come into use.
const SHARDS: usize = 64;
const SETS_PER_SHARD: usize = 128;
const WAYS: usize = 4;

pub(super) struct Remembered {
    enabled: bool,
    shards: Box<[Mutex<Shard>]>,
    pub hits: AtomicU64,
}

#[derive(Default)]
struct Shard {
    sets: Vec<[Option<Entry>; WAYS]>,
    /// Counts refunds and resets, so that a rejection which crossed one in flight is not kept.
    forgotten: u64,
}

/// A member of a rejected set: one that rejected it, or one that had room, whose figures let a
/// repeat of the set be answered in full.
#[derive(Clone, Copy)]
struct Entry {
    digest: u64,
    ask: Ask,
    decision: Decision,
    /// When the request was sent, so that the entry never outlasts the store's own answer.
    asked_at: u64,
    referrals: u8,
}

/// The moment at which a request went to the store.
#[derive(Clone, Copy)]
pub(super) struct Asked {
    at: u64,
    forgotten: u64,
    /// Something was remembered of one of its keys, which an admission would outdate.
    has_entry: bool,
}

impl Entry {
    /// What the store would say to `ask` at `now`, if nothing else has happened.
    fn answer(&self, ask: &Ask, now: u64) -> Option<Decision> {
        let age = now
            .checked_sub(self.asked_at)
            .filter(|age| *age < TRUSTED_FOR)?;
        let Decision {
            retry_after,
            reset_after,
            next_unit_after,
            ..
        } = self.decision;
        let asks_no_less = ask.cost >= self.ask.cost
            && ask.patience.room <= self.ask.patience.room
            && (ask.patience.turn <= self.ask.patience.turn || !ask.limit.is_leaky());
        let holds = retry_after == 0 || (age < retry_after && asks_no_less);
        (holds && ask.limit == self.ask.limit).then_some(Decision {
            retry_after: match ask.cost.max(1) > ask.limit.capacity {
                true => NEVER,
                false => retry_after.saturating_sub(age),
            },
            reset_after: reset_after.saturating_sub(age),
            next_unit_after: next_unit_after.saturating_sub(age),
            delay: 0,
            ..self.decision
        })
    }

    /// Whether to pass on a request that this entry rejects.
    fn refers(&mut self, ask: &Ask, answer: &Decision) -> bool {
        let is_exact = *ask == self.ask || matches!(answer.retry_after, 0 | NEVER);
        let refers = !is_exact && self.referrals < REFERRALS;
        self.referrals += u8::from(refers);
        refers
    }

    fn useful_until(&self) -> u64 {
        self.asked_at.saturating_add(self.decision.retry_after)
    }
}

impl Shard {
    fn set(&mut self, digest: u64) -> &mut [Option<Entry>] {
        let index = digest as usize / SHARDS % SETS_PER_SHARD;
        self.sets.get_mut(index).map_or(&mut [], |set| set)
    }

    fn find(&mut self, digest: u64) -> Option<&mut Option<Entry>> {
        self.set(digest)
            .iter_mut()
            .find(|way| way.as_ref().is_some_and(|entry| entry.digest == digest))
    }

    /// Takes the place of the entry that would be the first to lapse, unless one covers it.
    fn keep(&mut self, entry: Entry) {
        if let Some(Some(old)) = self.find(entry.digest)
            && old.ask != entry.ask
            && old
                .answer(&entry.ask, entry.asked_at)
                .is_some_and(|answer| !answer.is_allowed())
        {
            return;
        }
        self.sets.resize(SETS_PER_SHARD, [None; WAYS]);
        let worth = |way: &&mut Option<Entry>| {
            way.as_ref().map_or((true, 0), |old| {
                (old.digest != entry.digest, old.useful_until())
            })
        };
        if let Some(way) = self.set(entry.digest).iter_mut().min_by_key(worth) {
            *way = Some(entry);
        }
    }
}

impl Remembered {
    pub fn new(enabled: bool) -> Self {
        Self {
            enabled,
            shards: (0..SHARDS).map(|_| Mutex::default()).collect(),
            hits: AtomicU64::new(0),
        }
    }

    fn shard(&self, member: &Member) -> MutexGuard<'_, Shard> {
        let shard = &self.shards[member.item.digest as usize % SHARDS];
        shard.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The rejection of this set if one is known, or else what [`Remembered::note`] will need.
    #[inline]
    pub fn recall(&self, members: &[Member], now: u64) -> Result<DecisionList, Asked> {
        let mut asked = Asked {
            at: now,
            forgotten: 0,
            has_entry: false,
        };
        for member in members {
            let mut shard = self.shard(member);
            asked.forgotten += shard.forgotten;
            asked.has_entry |= shard.find(member.item.digest).is_some();
        }
        match (asked.has_entry && self.enabled).then(|| self.rejection(members, now)) {
            Some(Some(rejection)) => Ok(rejection),
            _ => Err(asked),
        }
    }

    fn rejection(&self, members: &[Member], now: u64) -> Option<DecisionList> {
        let each = members.iter().map(|member| {
            let mut shard = self.shard(member);
            let ask = member.item.ask();
            let known = shard.find(member.item.digest).and_then(|way| {
                let entry = way.as_mut()?;
                let answer = entry.answer(&ask, now)?;
                (!entry.refers(&ask, &answer)).then_some(answer)
            });
            known.unwrap_or(Decision {
                remaining: ask.limit.capacity,
                ..Decision::default()
            })
        });
        let decisions: DecisionList = each.collect();
        if decisions.iter().all(Decision::is_allowed) {
            return None;
        }
        self.hits.fetch_add(1, Relaxed);
        Some(decisions)
    }

    /// Takes in what the store answered.
    #[inline]
    pub fn note(&self, members: &[Member], decisions: &[Decision], asked: Asked) {
        let rejected = !decisions.iter().all(Decision::is_allowed);
        if self.enabled && (rejected || asked.has_entry) {
            self.revise(members, decisions, asked, rejected);
        }
    }

    fn revise(&self, members: &[Member], decisions: &[Decision], asked: Asked, rejected: bool) {
        let forgotten = || {
            members
                .iter()
                .map(|member| self.shard(member).forgotten)
                .sum::<u64>()
        };
        if rejected && forgotten() != asked.forgotten {
            return;
        }
        for (member, decision) in members
            .iter()
            .zip(decisions)
            .filter(|(_, decision)| !decision.degraded)
        {
            let mut shard = self.shard(member);
            let entry = Entry {
                digest: member.item.digest,
                ask: member.item.ask(),
                decision: *decision,
                asked_at: asked.at,
                referrals: 0,
            };
            if !rejected {
                // The store has the last word, but not over a rejection that was asked for later.
                if let Some(way) = shard.find(entry.digest) {
                    way.take_if(|old| old.asked_at < asked.at);
                }
            } else if matches!(entry.ask.limit.role, Role::Concurrency | Role::Seal) {
                // A slot may be freed at any moment, on any node. A seal's key never comes again.
            } else if decision.retry_after != NEVER || entry.ask.limit.capacity == 0 {
                shard.keep(entry);
            }
        }
    }

    pub fn forget(&self, member: &Member) {
        let mut shard = self.shard(member);
        shard.forgotten += 1;
        if let Some(way) = shard.find(member.item.digest) {
            *way = None;
        }
    }
}
