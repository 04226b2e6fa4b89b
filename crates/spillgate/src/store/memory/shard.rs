//! One lock's worth of keys, and the step of a decision on them.

use std::time::Duration;
use std::{hint, thread};

use spin::mutex::{SpinMutex, SpinMutexGuard};

use super::record::{Brief, Full, Record, Recorded, Terms};
use super::room::{EPOCHS_PER_TURNOVER, Room};
use super::table::Table;
use crate::Decision;
use crate::algorithm::{Ask, Effect, Ledger, Meter, Op, Patience, step};

/// One request, as the memory store files it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Item {
    /// Of the limit's identity and the key together.
    pub digest: u64,
    pub terms: Terms,
    pub cost: u64,
    pub patience: Patience,
}

impl Item {
    /// A plain check of cost 1.
    #[inline(always)]
    pub fn new(terms: Terms, key_digest: u64) -> Self {
        Self {
            digest: key_digest ^ terms.identity,
            terms,
            cost: 1,
            patience: Patience::NONE,
        }
    }

    #[inline(always)]
    pub fn ask(&self) -> Ask {
        Ask {
            limit: self.terms.limit,
            cost: self.cost,
            patience: self.patience,
        }
    }
}

/// A key is in one of the two tables, or in neither.
#[derive(Default)]
pub(super) struct Shard {
    pub brief: Table<Brief>,
    pub full: Table<Full>,
    /// Recency is counted in new keys, not in time, so that it keeps pace with any flood.
    pub epoch: u8,
    arrivals_this_epoch: u32,
}

/// A decision holds the lock for nanoseconds, and a spin lock's release is a plain store where a
/// parking lock's is a second atomic operation.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct LockedShard(SpinMutex<Shard>);

pub(super) type ShardGuard<'a> = SpinMutexGuard<'a, Shard>;

impl LockedShard {
    #[inline(always)]
    pub fn lock(&self) -> ShardGuard<'_> {
        self.0.try_lock().unwrap_or_else(|| self.lock_contended())
    }

    /// Backs off, so that on a hot key the holder gets a run of decisions with the shard in its
    /// cache, and ends up sleeping, so that a holder of lower priority gets to run at all.
    #[cold]
    fn lock_contended(&self) -> ShardGuard<'_> {
        let mut attempt = 0u32;
        loop {
            match attempt {
                0..6 => (0..4 << attempt).for_each(|_| hint::spin_loop()),
                6..40 => thread::yield_now(),
                _ => thread::sleep(Duration::from_micros(20)),
            }
            attempt = attempt.saturating_add(1);
            if !self.0.is_locked()
                && let Some(guard) = self.0.try_lock()
            {
                return guard;
            }
        }
    }
}

impl Shard {
    pub fn len(&self) -> usize {
        self.brief.len() + self.full.len()
    }

    #[inline(always)]
    pub fn prefetch(&self, digest: u64) {
        self.brief.prefetch(digest);
        if self.full.len() > 0 {
            self.full.prefetch(digest);
        }
    }

    #[inline(always)]
    pub fn apply(&mut self, op: Op, item: &Item, now: u64, room: &Room) -> Decision {
        self.prefetch(item.digest);
        if item.terms.limit.algorithm.is_bucket() {
            self.apply_to::<Meter>(op, item, now, room)
        } else {
            self.apply_to::<Ledger>(op, item, now, room)
        }
    }

    #[inline(always)]
    fn apply_to<M: Recorded>(&mut self, op: Op, item: &Item, now: u64, room: &Room) -> Decision {
        let Some(index) = self.brief.find(item.digest) else {
            return self.apply_to_full_or_new::<M>(op, *item, now, room);
        };
        let record = self.brief.at(index);
        let mut state: M = record.unpack(&item.terms.limit);
        let (decision, effect) = step(&mut state, op, &item.ask(), now);
        match effect {
            Effect::Unchanged => record.touch(&item.terms, self.epoch),
            Effect::Written => match Brief::pack(&state, item.digest, &item.terms, self.epoch) {
                Some(packed) => *record = packed,
                None => {
                    self.brief.remove(index);
                    self.insert_full(state, *item, now, room);
                }
            },
            Effect::Emptied => _ = self.brief.remove(index),
        }
        decision
    }

    #[inline]
    fn apply_to_full_or_new<M: Recorded>(
        &mut self,
        op: Op,
        item: Item,
        now: u64,
        room: &Room,
    ) -> Decision {
        let Some(index) = self.full.find(item.digest) else {
            return self.apply_to_new::<M>(op, item, now, room);
        };
        let record = self.full.at(index);
        let limit = &item.terms.limit;
        let heap_before = record.heap_bytes();
        let Some(state) = M::in_full(&mut record.state, limit) else {
            self.remove_full(index, room);
            return self.apply_to_new::<M>(op, item, now, room);
        };
        let (decision, effect) = step(state, op, &item.ask(), now);
        record.touch(limit, self.epoch);
        if record.heap_bytes() != heap_before {
            room.ledger_resized(record, heap_before);
        }
        if effect == Effect::Emptied {
            self.remove_full(index, room);
        }
        decision
    }

    #[inline(never)]
    fn apply_to_new<M: Recorded>(&mut self, op: Op, item: Item, now: u64, room: &Room) -> Decision {
        let mut state = M::default();
        let (decision, effect) = step(&mut state, op, &item.ask(), now);
        if effect == Effect::Written {
            self.count_arrival();
            match Brief::pack(&state, item.digest, &item.terms, self.epoch) {
                Some(packed) => {
                    room.make(self, |shard| &mut shard.brief, now);
                    self.brief.insert(packed);
                }
                None => self.insert_full(state, item, now, room),
            }
        }
        decision
    }

    fn count_arrival(&mut self) {
        self.arrivals_this_epoch += 1;
        if self.arrivals_this_epoch as usize > self.len() / EPOCHS_PER_TURNOVER {
            self.arrivals_this_epoch = 0;
            self.epoch = self.epoch.wrapping_add(1);
        }
    }

    #[inline(never)]
    fn insert_full<M: Recorded>(&mut self, state: M, item: Item, now: u64, room: &Room) {
        room.make(self, |shard| &mut shard.full, now);
        let record = Full::new(state, item.digest, &item.terms.limit, self.epoch);
        room.account(0, record.heap_bytes());
        self.full.insert(record);
    }

    #[cold]
    fn remove_full(&mut self, index: usize, room: &Room) {
        room.account(self.full.remove(index).heap_bytes(), 0);
    }
}
