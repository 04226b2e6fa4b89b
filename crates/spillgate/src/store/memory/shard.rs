//! One lock's worth of keys, and the step of a decision on them.

use std::time::Duration;
use std::{hint, thread};

use spin::mutex::{SpinMutex, SpinMutexGuard};

use super::rank::REJECTED;
use super::record::{Brief, Full, Packed, Record, Recorded, Terms};
use super::room::{EPOCHS_PER_TURNOVER, Room};
use super::table::{Slot, Table};
use super::wall::Wall;
use crate::algorithm::{Ask, Effect, Ledger, Meter, One, Op, Patience, step};
use crate::{Algorithm, Decision, Limit, Refill};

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
// In this order, all that a check writes is in the cache line of the lock.
#[repr(C)]
pub(super) struct Shard {
    /// Counts changes of usage, wrapping. A rejection is none.
    pub changes: u32,
    /// Recency is counted in new keys, not in time, so that it keeps pace with any flood.
    pub epoch: u8,
    /// Until it has, no key need be searched for them.
    pub has_had_marks: bool,
    pub brief: Table<Brief>,
    pub full: Table<Full>,
    arrivals_this_epoch: u32,
    /// `None` until the wall clock is first set.
    pub wall: Option<Box<Wall>>,
}

/// What a search has shown of where a key is. It holds until the shard is next changed.
#[derive(Clone, Copy)]
pub(super) enum Place {
    Brief(usize),
    NotBrief,
    Nowhere,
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
    pub fn place_of(&self, digest: u64) -> Place {
        self.brief
            .find(digest)
            .map_or(Place::NotBrief, Place::Brief)
    }

    /// Applies `op`, which is no peek, to the brief record at `index`, if that stays as a brief one,
    /// as most do. Otherwise it changes nothing, and returns `None`.
    #[inline(always)]
    pub fn apply_to_brief(
        &mut self,
        op: &impl Fn() -> Op,
        index: usize,
        terms: &Terms,
        wanted: (u64, Patience),
        now: u64,
    ) -> Option<Decision> {
        // With the algorithm a constant, each arm compiles to just what that algorithm needs.
        macro_rules! apply_as {
            ($machine:ty, $algorithm:ident, $refill:ident) => {
                apply_as!($machine, $algorithm, $refill, None)
            };
            ($machine:ty, $algorithm:ident, $refill:ident, $calendar:expr) => {{
                let limit = Limit {
                    algorithm: Algorithm::$algorithm,
                    refill: Refill::$refill,
                    calendar: $calendar,
                    ..terms.limit
                };
                let (now, epoch) = (self.time_for(&limit, now), self.epoch);
                step_record::<$machine>(
                    op(),
                    self.brief.at(index),
                    &mut self.changes,
                    &Terms { limit, ..*terms },
                    wanted,
                    epoch,
                    now,
                )
            }};
        }
        match (terms.limit.algorithm, terms.limit.refill) {
            (Algorithm::FixedWindow, _) if terms.limit.calendar.is_some() => {
                apply_as!(Ledger<One>, FixedWindow, Continuous, terms.limit.calendar)
            }
            (Algorithm::FixedWindow, _) => apply_as!(Ledger<One>, FixedWindow, Continuous),
            (Algorithm::SlidingLog, _) => apply_as!(Ledger<One>, SlidingLog, Continuous),
            (Algorithm::SlidingCounter, _) => apply_as!(Ledger<One>, SlidingCounter, Continuous),
            (Algorithm::TokenBucket, Refill::Continuous) => {
                apply_as!(Meter, TokenBucket, Continuous)
            }
            (Algorithm::TokenBucket, Refill::Interval) => apply_as!(Meter, TokenBucket, Interval),
            (Algorithm::LeakyBucket, _) => apply_as!(Meter, LeakyBucket, Continuous),
        }
    }

    /// Any operation, on a key in any form.
    #[inline(always)]
    pub fn apply(&mut self, place: Place, op: Op, item: &Item, now: u64, room: &Room) -> Decision {
        if item.terms.limit.algorithm.is_bucket() {
            if item.patience.estimates > 0 || self.has_marks(place, item.digest) {
                return self.apply_with_marks(place, op, item, now, room);
            }
            self.apply_to::<Meter>(place, op, item, now, room)
        } else {
            self.apply_to::<Ledger>(place, op, item, now, room)
        }
    }

    #[inline(always)]
    pub fn apply_to<M: Recorded>(
        &mut self,
        place: Place,
        op: Op,
        item: &Item,
        now: u64,
        room: &Room,
    ) -> Decision {
        let Place::Brief(index) = place else {
            if matches!(place, Place::NotBrief)
                && let Some(decision) = self.apply_to_full::<M>(
                    op,
                    item.digest,
                    (&item.ask(), item.terms.index),
                    now,
                    room,
                )
            {
                return decision;
            }
            return self.apply_to_new::<M>(op, item, now, room);
        };
        let time = self.time_for(&item.terms.limit, now);
        let record = self.brief.at(index);
        let mut state: M = record.unpack(&item.terms.limit);
        let (decision, effect) = step(&mut state, op, &item.ask(), time);
        let activity = activity(self.epoch, &decision);
        match effect {
            // A peek under another plan must not change how soon the key is forgotten.
            Effect::Unchanged if matches!(op, Op::Peek) => record.set_activity(activity),
            Effect::Unchanged => record.touch(&item.terms, activity),
            Effect::Written => match Brief::pack(&state, item.digest, &item.terms, self.epoch) {
                Some(packed) => *record = packed,
                None => {
                    self.brief.remove(index);
                    self.insert_full(state, item, now, room);
                }
            },
            Effect::Emptied => _ = self.brief.remove(index),
        }
        count_change(&mut self.changes, effect);
        decision
    }

    /// `None`, with nothing charged, if the key has no full record.
    #[inline(always)]
    pub fn apply_to_full<M: Recorded>(
        &mut self,
        op: Op,
        digest: u64,
        (ask, limit_index): (&Ask, u16),
        now: u64,
        room: &Room,
    ) -> Option<Decision> {
        let index = self.full.find(digest)?;
        let time = self.time_for(&ask.limit, now);
        let (record, limit) = (self.full.at(index), &ask.limit);
        let heap_before = record.heap_bytes();
        let Some(state) = M::in_full(&mut record.state) else {
            self.remove_full(index, room);
            return None;
        };
        let (decision, effect) = step(state, op, ask, time);
        let activity = activity(self.epoch, &decision);
        count_change(&mut self.changes, effect);
        match op {
            Op::Peek => record.set_activity(activity),
            _ => record.touch(limit, limit_index, activity),
        }
        if record.heap_bytes() != heap_before {
            room.ledger_resized(record, heap_before);
        }
        if effect == Effect::Emptied {
            self.remove_full(index, room);
        }
        Some(decision)
    }

    #[inline(never)]
    fn apply_to_new<M: Recorded>(
        &mut self,
        op: Op,
        item: &Item,
        now: u64,
        room: &Room,
    ) -> Decision {
        let time = self.time_for(&item.terms.limit, now);
        let mut state = M::starting_at(self.earliest_time(&item.terms.limit, time));
        let (decision, effect) = step(&mut state, op, &item.ask(), time);
        if effect == Effect::Written {
            count_change(&mut self.changes, effect);
            self.count_arrival();
            match Brief::pack(&state, item.digest, &item.terms, self.epoch) {
                Some(packed) => self.add_brief(packed, now, room),
                None => self.insert_full(state, item, now, room),
            }
        }
        decision
    }

    fn count_arrival(&mut self) {
        self.arrivals_this_epoch += 1;
        if self.arrivals_this_epoch as usize > self.len() / EPOCHS_PER_TURNOVER {
            self.arrivals_this_epoch = 0;
            self.epoch = (self.epoch + 1) % REJECTED;
        }
    }

    #[inline(never)]
    fn insert_full<M: Recorded>(&mut self, state: M, item: &Item, now: u64, room: &Room) {
        let state = state.into_full(&item.terms.limit);
        let record = Full::new(state, item.digest, &item.terms, self.epoch);
        self.add_full(record, now, room);
    }

    /// Adds a key that is in neither table.
    #[inline(always)]
    pub fn add_brief(&mut self, record: Brief, now: u64, room: &Room) {
        room.make(self, |shard| &mut shard.brief, now);
        self.brief.insert(record);
    }

    /// Adds a key that is in neither table.
    #[inline(always)]
    pub fn add_full(&mut self, record: Full, now: u64, room: &Room) {
        room.make(self, |shard| &mut shard.full, now);
        room.account(0, record.heap_bytes());
        self.has_had_marks |= record.has_marks();
        self.full.insert(record);
    }

    #[cold]
    pub fn remove_full(&mut self, index: usize, room: &Room) {
        room.account(self.full.remove(index).heap_bytes(), 0);
    }
}

/// What a record keeps of its latest decision.
#[inline(always)]
pub(super) fn activity(epoch: u8, decision: &Decision) -> u8 {
    epoch | if decision.is_allowed() { 0 } else { REJECTED }
}

#[inline(always)]
fn count_change(changes: &mut u32, effect: Effect) {
    if effect != Effect::Unchanged {
        *changes = changes.wrapping_add(1);
    }
}

#[inline(always)]
fn step_record<M: Packed>(
    op: Op,
    record: &mut Brief,
    changes: &mut u32,
    terms: &Terms,
    (cost, patience): (u64, Patience),
    epoch: u8,
    now: u64,
) -> Option<Decision> {
    let limit = terms.limit;
    let mut state: M = record.unpack(&limit);
    let (decision, effect) = step(
        &mut state,
        op,
        &Ask {
            limit,
            cost,
            patience,
        },
        now,
    );
    match effect {
        Effect::Written => {
            *record = Brief::pack(&state, record.digest(), terms, epoch)?;
            count_change(changes, effect);
        }
        Effect::Unchanged => record.touch(terms, activity(epoch, &decision)),
        Effect::Emptied => return None,
    }
    Some(decision)
}
