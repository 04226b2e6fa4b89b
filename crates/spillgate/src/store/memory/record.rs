//! How one key's state is laid out: in 24 bytes if it fits, or else in full. Short ledgers have a
//! form between the two, in [`compact`](super::compact).

use super::catalogue::uncatalogued;
use super::table::Slot;
use super::wall::Times;
use crate::algorithm::{Entries, Ledger, Machine, Marks, Meter, One};
use crate::{Limit, Rate};

pub(super) const TIME_BITS: u32 = 53;
const AMOUNT_BITS: u32 = 56;
/// How many distinct limits brief records can name. Keys under any further ones get full records.
pub(super) const MAX_CATALOGUED: usize = 1 << (64 - TIME_BITS);
/// A full record can have an index that is not in the catalogue, up to this.
pub(super) const MAX_INDEX: usize = 2 * MAX_CATALOGUED - 1;
const CAPACITY_BITS: u32 = Limit::MAX_COUNT.ilog2() + 1;
const FOLLOWS_WALL: u64 = 1 << (AMOUNT_BITS - 1);

/// A limit, with what the store needs to file state under it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    pub limit: Limit,
    /// A digest of the name, algorithm and period.
    pub identity: u64,
    /// Its place in the store's catalogue, or a number from [`MAX_CATALOGUED`] up if it has none.
    pub(super) index: u16,
}

impl Terms {
    /// Where a key's state under these terms is filed.
    #[inline(always)]
    pub fn digest(&self, key_digest: u64) -> u64 {
        key_digest ^ self.identity
    }

    /// Whether a record can name the limit by its index alone.
    #[inline(always)]
    pub(super) fn is_catalogued(&self) -> bool {
        usize::from(self.index) < MAX_CATALOGUED
    }

    #[inline(always)]
    pub(super) fn can_be_compact(&self) -> bool {
        self.limit.algorithm.is_sliding() && self.is_catalogued()
    }
}

/// When a key was last charged and, above that, the catalogue index of its limit.
#[derive(Clone, Copy, Default)]
pub(super) struct Stamp(u64);

impl Stamp {
    /// The terms must be catalogued.
    #[inline(always)]
    pub fn new(time: u64, terms: &Terms) -> Self {
        Self(time | u64::from(terms.index) << TIME_BITS)
    }

    #[inline(always)]
    pub fn time(self) -> u64 {
        self.0 & ((1 << TIME_BITS) - 1)
    }

    #[inline(always)]
    pub fn limit_index(self) -> usize {
        (self.0 >> TIME_BITS) as usize
    }

    #[inline(always)]
    pub fn set_time(&mut self, time: u64) {
        self.0 = self.0 >> TIME_BITS << TIME_BITS | time;
    }
}

/// A meter with nothing held, or a ledger with one entry.
#[derive(Clone, Copy, Default)]
pub(super) struct Brief {
    digest: u64,
    pub stamp: Stamp,
    /// The level or count, and above it the last [activity](Record::activity).
    amount_and_activity: u64,
}

impl Brief {
    #[inline(always)]
    pub fn pack<M: Packed>(state: &M, digest: u64, terms: &Terms, epoch: u8) -> Option<Self> {
        let (time, amount) = state.to_brief(&terms.limit)?;
        (amount >> AMOUNT_BITS == 0 && terms.is_catalogued()).then_some(Self {
            digest,
            stamp: Stamp::new(time, terms),
            amount_and_activity: amount | u64::from(epoch) << AMOUNT_BITS,
        })
    }

    #[inline(always)]
    pub fn unpack<M: Packed>(&self, limit: &Limit) -> M {
        let amount = self.amount_and_activity & ((1 << AMOUNT_BITS) - 1);
        M::from_brief(limit, self.stamp.time(), amount)
    }

    /// Notes activity that changed no usage.
    #[inline(always)]
    pub fn touch(&mut self, terms: &Terms, activity: u8) {
        self.set_activity(activity);
        if terms.is_catalogued() {
            self.stamp = Stamp::new(self.stamp.time(), terms);
        }
    }
}

/// Any state.
#[derive(Default)]
pub(super) struct Full {
    pub digest: u64,
    pub state: State,
    /// From the bottom: the capacity of its limit, that limit's index, whether it follows the wall
    /// clock, and the last [activity](Record::activity).
    label: u64,
}

pub(super) enum State {
    Ledger(Ledger),
    /// A meter cannot tell when it will be empty without its limit.
    Meter(Box<(Meter, Limit, Marks)>),
}

impl Default for State {
    fn default() -> Self {
        Self::Ledger(Ledger::default())
    }
}

impl Full {
    pub fn new(state: State, digest: u64, terms: &Terms, epoch: u8) -> Self {
        let mut full = Self {
            digest,
            state,
            label: 0,
        };
        full.touch(&terms.limit, terms.index, epoch);
        full
    }

    /// A record whose limit is not at hand.
    pub fn with_capacity(state: State, digest: u64, capacity: u64) -> Self {
        Self {
            digest,
            state,
            label: capacity.min(Limit::MAX_COUNT)
                | u64::from(uncatalogued(capacity)) << CAPACITY_BITS,
        }
    }

    #[inline(always)]
    pub fn has_marks(&self) -> bool {
        matches!(&self.state, State::Meter(boxed) if !boxed.2.list().is_empty())
    }

    /// The capacity of its limit.
    #[inline(always)]
    pub fn capacity(&self) -> u64 {
        self.label & ((1 << CAPACITY_BITS) - 1)
    }

    #[inline(always)]
    pub fn follows_wall(&self) -> bool {
        self.label & FOLLOWS_WALL != 0
    }

    #[inline(always)]
    pub fn touch(&mut self, limit: &Limit, index: u16, activity: u8) {
        let clock = if limit.follows_wall() {
            FOLLOWS_WALL
        } else {
            0
        };
        self.label = limit.capacity
            | u64::from(index) << CAPACITY_BITS
            | clock
            | u64::from(activity) << AMOUNT_BITS;
        if let State::Meter(boxed) = &mut self.state {
            boxed.1 = *limit;
        }
    }
}

/// A state machine that a brief record can sometimes hold.
pub(super) trait Packed: Machine {
    fn from_brief(limit: &Limit, time: u64, amount: u64) -> Self;
    fn to_brief(&self, limit: &Limit) -> Option<(u64, u64)>;
}

/// A state machine that a full record can hold.
pub(super) trait Recorded: Packed {
    /// No usage, and none that can be earlier than `time`.
    fn starting_at(time: u64) -> Self;
    fn into_full(self, limit: &Limit) -> State;
    /// `None` if the record holds the other machine, which takes a collision of digests.
    fn in_full(state: &mut State) -> Option<&mut Self>;
}

impl Packed for Meter {
    #[inline(always)]
    fn from_brief(_: &Limit, time: u64, level: u64) -> Self {
        Self {
            time,
            level: level.into(),
            ..Self::default()
        }
    }

    #[inline(always)]
    fn to_brief(&self, _: &Limit) -> Option<(u64, u64)> {
        let level = u64::try_from(self.level).ok()?;
        (self.held.units == 0).then_some((self.time, level))
    }
}

impl Recorded for Meter {
    #[inline(always)]
    fn starting_at(time: u64) -> Self {
        Self {
            time,
            ..Self::default()
        }
    }

    fn into_full(self, limit: &Limit) -> State {
        State::Meter(Box::new((self, *limit, Marks::default())))
    }

    #[inline(always)]
    fn in_full(state: &mut State) -> Option<&mut Self> {
        let State::Meter(boxed) = state else {
            return None;
        };
        Some(&mut boxed.0)
    }
}

impl<E: Entries> Packed for Ledger<E> {
    #[inline(always)]
    fn from_brief(limit: &Limit, time: u64, count: u64) -> Self {
        Self::single(limit, time, count)
    }

    #[inline(always)]
    fn to_brief(&self, limit: &Limit) -> Option<(u64, u64)> {
        self.as_single(limit)
    }
}

impl Recorded for Ledger {
    #[inline(always)]
    fn starting_at(time: u64) -> Self {
        Self::empty_at(time)
    }

    fn into_full(self, _: &Limit) -> State {
        State::Ledger(self)
    }

    #[inline(always)]
    fn in_full(state: &mut State) -> Option<&mut Self> {
        let State::Ledger(ledger) = state else {
            return None;
        };
        Some(ledger)
    }
}

/// What still counts of a key's state.
#[derive(Clone, Copy)]
pub(super) struct Counted {
    pub used: u64,
    pub capacity: u64,
    /// Microseconds until nothing does.
    pub lasts: u64,
}

impl Counted {
    #[inline(always)]
    pub fn of<M: Machine>(state: &M, limit: &Limit, now: u64) -> Self {
        let at = now.max(state.time());
        Self {
            used: state.used(limit, at),
            capacity: limit.capacity,
            lasts: state.wait_for(limit, at, 0),
        }
    }

    /// A ledger's entries have their own expiries, so any window will do as its limit.
    #[inline(always)]
    pub fn of_ledger(ledger: &Ledger, capacity: u64, now: u64) -> Self {
        const ANY: Limit = Limit::sliding_log(Rate::per_second(1));
        Self {
            capacity,
            ..Self::of(ledger, &ANY, now)
        }
    }
}

/// What housekeeping needs to know of any form of record.
pub(super) trait Record: Slot {
    fn usage(&self, catalogue: &[Limit], now: Times) -> Counted;
    /// Where its limit is in the catalogue. That of a full record may be past the end.
    fn limit_index(&self) -> usize;
    /// The epoch in which it was last used, plus [`REJECTED`](super::rank::REJECTED) if it was.
    fn activity(&self) -> u8;
    fn set_activity(&mut self, activity: u8);

    fn heap_bytes(&self) -> usize {
        0
    }

    fn release_spare_memory(&mut self) {}
}

impl Slot for Brief {
    #[inline(always)]
    fn digest(&self) -> u64 {
        self.digest
    }
}

impl Record for Brief {
    #[inline(always)]
    fn usage(&self, catalogue: &[Limit], now: Times) -> Counted {
        let limit = &catalogue[self.limit_index()];
        if limit.algorithm.is_bucket() {
            Counted::of(&self.unpack::<Meter>(limit), limit, now.steady)
        } else {
            Counted::of(
                &self.unpack::<Ledger<One>>(limit),
                limit,
                now.on(limit.follows_wall()),
            )
        }
    }

    #[inline(always)]
    fn limit_index(&self) -> usize {
        self.stamp.limit_index()
    }

    #[inline(always)]
    fn activity(&self) -> u8 {
        (self.amount_and_activity >> AMOUNT_BITS) as u8
    }

    #[inline(always)]
    fn set_activity(&mut self, activity: u8) {
        self.amount_and_activity = with_activity(self.amount_and_activity, activity);
    }
}

#[inline(always)]
fn with_activity(word: u64, activity: u8) -> u64 {
    word & ((1 << AMOUNT_BITS) - 1) | u64::from(activity) << AMOUNT_BITS
}

impl Slot for Full {
    #[inline(always)]
    fn digest(&self) -> u64 {
        self.digest
    }
}

impl Record for Full {
    #[inline]
    fn usage(&self, _: &[Limit], now: Times) -> Counted {
        match &self.state {
            State::Ledger(ledger) => {
                Counted::of_ledger(ledger, self.capacity(), now.on(self.follows_wall()))
            }
            State::Meter(boxed) => Counted::of(&boxed.0, &boxed.1, now.steady),
        }
    }

    #[inline(always)]
    fn limit_index(&self) -> usize {
        (self.label >> CAPACITY_BITS) as usize & MAX_INDEX
    }

    #[inline(always)]
    fn activity(&self) -> u8 {
        (self.label >> AMOUNT_BITS) as u8
    }

    fn set_activity(&mut self, activity: u8) {
        self.label = with_activity(self.label, activity);
    }

    #[inline(always)]
    fn heap_bytes(&self) -> usize {
        match &self.state {
            State::Ledger(ledger) => ledger.heap_bytes(),
            State::Meter(boxed) => size_of_val(&**boxed) + boxed.2.heap_bytes(),
        }
    }

    fn release_spare_memory(&mut self) {
        if let State::Ledger(ledger) = &mut self.state {
            ledger.release_spare_memory();
        }
    }
}
