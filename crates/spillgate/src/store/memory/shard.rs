//! One lock's worth of keys, and the step of a decision on them.

use super::compact::{Compact, compact_form};
use super::rank::REJECTED;
use super::record::{Brief, Full, Packed, Record, Recorded, Stamp, State, Terms};
use super::room::{EPOCHS_PER_TURNOVER, Room};
use super::table::Slot;
use super::tables::{Form, Place, Tables, in_table};
use super::wall::Wall;
use crate::algorithm::{Ask, Effect, Ledger, Meter, One, Op, Patience, step};
use crate::lock::{Guard, Locked};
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

#[derive(Default)]
// In this order, all that a check writes is in the cache line of the lock.
#[repr(C)]
pub(super) struct Shard {
    /// Counts changes of usage, wrapping. A rejection is none.
    pub changes: u32,
    /// Recency is counted in new keys, not in time, so that it keeps pace with any flood.
    pub epoch: u8,
    /// It decides the version of a state file.
    pub has_had_marks: bool,
    /// Whether any of its tables is worth a prefetch.
    pub is_large: bool,
    pub tables: Tables,
    arrivals_this_epoch: u32,
    /// `None` until the wall clock is first set.
    pub wall: Option<Box<Wall>>,
}

pub(super) type LockedShard = Locked<Shard>;
pub(super) type ShardGuard<'a> = Guard<'a, Shard>;

impl Shard {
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
                    self.tables.brief.at(index),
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

    /// Applies `op` to the compact record at `place`, if that can hold the result. Otherwise it
    /// changes nothing, and returns `None`.
    #[inline(always)]
    pub fn apply_to_compact(
        &mut self,
        op: Op,
        place: (Form, usize),
        terms: &Terms,
        (cost, patience): (u64, Patience),
        now: u64,
    ) -> Option<Decision> {
        let compact = self
            .tables
            .compact(place)
            .filter(|_| terms.can_be_compact())?;
        let ask = Ask {
            limit: terms.limit,
            cost,
            patience,
        };
        let (decision, effect) = compact.step(op, &ask, now)?;
        compact.activity = activity(self.epoch, &decision);
        if !matches!(op, Op::Peek) {
            compact.stamp = Stamp::new(compact.stamp.time(), terms);
        }
        count_change(&mut self.changes, effect);
        Some(decision)
    }

    /// Any operation, on a key in any form.
    #[inline(always)]
    pub fn apply(&mut self, place: Place, op: Op, item: &Item, now: u64, room: &Room) -> Decision {
        if item.terms.limit.algorithm.is_bucket() {
            if item.patience.estimates > 0 || self.has_marks(place) {
                return self.apply_with_marks(place, op, item, now, room);
            }
            return self.apply_to::<Meter>(place, op, item, now, room);
        }
        let wanted = (item.cost, item.patience);
        (place.and_then(|place| self.apply_to_compact(op, place, &item.terms, wanted, now)))
            .unwrap_or_else(|| self.apply_to::<Ledger>(place, op, item, now, room))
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
        let index = match place {
            Some((Form::Brief, index)) => index,
            Some((Form::Full, index)) => {
                let ask = (&item.ask(), item.terms.index);
                return (self.apply_to_full::<M>(op, index, ask, now, room))
                    .unwrap_or_else(|| self.apply_to_new::<M>(op, item, now, room));
            }
            Some(compact) => {
                return (self.leave_compact(compact, op, item, now, room))
                    .unwrap_or_else(|| self.apply_to_new::<M>(op, item, now, room));
            }
            None => return self.apply_to_new::<M>(op, item, now, room),
        };
        let time = self.time_for(&item.terms.limit, now);
        let record = self.tables.brief.at(index);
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
                    self.tables.brief.remove(index);
                    self.insert_longer(state, item, now, room);
                }
            },
            Effect::Emptied => _ = self.tables.brief.remove(index),
        }
        count_change(&mut self.changes, effect);
        decision
    }

    /// Applies an operation whose result the key's compact record cannot hold. `None`, with the
    /// record removed, if it is of another algorithm, which takes a collision of digests.
    #[inline(never)]
    fn leave_compact(
        &mut self,
        place: (Form, usize),
        op: Op,
        item: &Item,
        now: u64,
        room: &Room,
    ) -> Option<Decision> {
        let limit = &item.terms.limit;
        let compact = (self.tables.compact(place)).filter(|_| limit.algorithm.is_sliding());
        let ledger = compact.map(|compact| compact.unpacked());
        self.remove(place, room);
        let mut ledger = ledger?;
        let (decision, effect) = step(&mut ledger, op, &item.ask(), now);
        count_change(&mut self.changes, effect);
        match op {
            _ if effect == Effect::Emptied => {}
            Op::Check | Op::Charge { .. } => self.insert_longer(ledger, item, now, room),
            // A ledger that is edited once will be again, and only a full record allows that.
            _ => self.insert_full(State::Ledger(ledger), item, now, room),
        }
        Some(decision)
    }

    /// `None`, with the record removed, if it holds the other machine.
    #[inline(always)]
    pub fn apply_to_full<M: Recorded>(
        &mut self,
        op: Op,
        index: usize,
        (ask, limit_index): (&Ask, u16),
        now: u64,
        room: &Room,
    ) -> Option<Decision> {
        let time = self.time_for(&ask.limit, now);
        let (record, limit) = (self.tables.full.at(index), &ask.limit);
        let heap_before = record.heap_bytes();
        let Some(state) = M::in_full(&mut record.state) else {
            self.remove((Form::Full, index), room);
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
            self.remove((Form::Full, index), room);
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
                None => self.insert_longer(state, item, now, room),
            }
        }
        decision
    }

    fn count_arrival(&mut self) {
        self.arrivals_this_epoch += 1;
        if self.arrivals_this_epoch as usize > self.tables.len() / EPOCHS_PER_TURNOVER {
            self.arrivals_this_epoch = 0;
            self.epoch = (self.epoch + 1) % REJECTED;
        }
    }

    /// Adds a key whose state is too long for a brief record.
    #[inline(never)]
    fn insert_longer<M: Recorded>(&mut self, state: M, item: &Item, now: u64, room: &Room) {
        let state = state.into_full(&item.terms.limit);
        if let State::Ledger(ledger) = &state
            && let Some(form) = compact_form(ledger, &item.terms, room.largest_compact())
        {
            return self.add_compact(form, (ledger, item.digest, &item.terms), now, room);
        }
        self.insert_full(state, item, now, room);
    }

    pub fn insert_full(&mut self, state: State, item: &Item, now: u64, room: &Room) {
        let record = Full::new(state, item.digest, &item.terms, self.epoch);
        self.add_full(record, now, room);
    }

    /// Adds a key that is in no table, as do the next two.
    #[inline(always)]
    pub fn add_brief(&mut self, record: Brief, now: u64, room: &Room) {
        room.make(self, Form::Brief, now);
        self.tables.brief.insert(record);
    }

    /// `form` is from [`compact_form`].
    pub fn add_compact(
        &mut self,
        form: Form,
        (ledger, digest, terms): (&Ledger, u64, &Terms),
        now: u64,
        room: &Room,
    ) {
        room.make(self, form, now);
        let (tables, epoch) = (&mut self.tables, self.epoch);
        match form {
            Form::Small => (tables.small).insert(Compact::pack(ledger, digest, terms, epoch)),
            _ => (tables.medium).insert(Compact::pack(ledger, digest, terms, epoch)),
        }
    }

    #[inline(always)]
    pub fn add_full(&mut self, record: Full, now: u64, room: &Room) {
        room.make(self, Form::Full, now);
        room.account(0, record.heap_bytes());
        self.has_had_marks |= record.has_marks();
        self.tables.full.insert(record);
    }

    #[cold]
    pub fn remove(&mut self, (form, index): (Form, usize), room: &Room) {
        let freed = in_table!(&mut self.tables, form, |table| table
            .remove(index)
            .heap_bytes());
        room.account(freed, 0);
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
