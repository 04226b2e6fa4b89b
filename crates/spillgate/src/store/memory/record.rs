//! How one key's state is laid out: in 24 bytes if it fits, else in full.

use super::table::Slot;
use crate::Limit;
use crate::algorithm::{Entries, Ledger, Machine, Marks, Meter, One};

pub(super) const TIME_BITS: u32 = 53;
const AMOUNT_BITS: u32 = 56;
/// How many distinct limits brief records can name. Keys under any further ones get full records.
pub(super) const MAX_CATALOGUED: usize = 1 << (64 - TIME_BITS);

/// A limit, with what the store needs to file state under it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    pub limit: Limit,
    /// A digest of the name, algorithm and period.
    pub identity: u64,
    /// Its place in the store's catalogue, or [`MAX_CATALOGUED`].
    pub(super) index: u16,
}

impl Terms {
    /// Where a key's state under these terms is filed.
    #[inline(always)]
    pub fn digest(&self, key_digest: u64) -> u64 {
        key_digest ^ self.identity
    }
}

/// A meter with nothing held, or a ledger with one entry.
#[derive(Clone, Copy, Default)]
pub(super) struct Brief {
    digest: u64,
    /// The time, and above it the catalogue index of the limit.
    time_and_limit: u64,
    /// The level or count, and above it the epoch of the last activity.
    amount_and_epoch: u64,
}

impl Brief {
    #[inline(always)]
    pub fn pack<M: Packed>(state: &M, digest: u64, terms: &Terms, epoch: u8) -> Option<Self> {
        let (time, amount) = state.to_brief(&terms.limit)?;
        let fits = amount >> AMOUNT_BITS == 0 && usize::from(terms.index) < MAX_CATALOGUED;
        fits.then_some(Self {
            digest,
            time_and_limit: time | u64::from(terms.index) << TIME_BITS,
            amount_and_epoch: amount | u64::from(epoch) << AMOUNT_BITS,
        })
    }

    #[inline(always)]
    pub fn unpack<M: Packed>(&self, limit: &Limit) -> M {
        let time = self.time_and_limit & ((1 << TIME_BITS) - 1);
        M::from_brief(
            limit,
            time,
            self.amount_and_epoch & ((1 << AMOUNT_BITS) - 1),
        )
    }

    /// Where its limit is in the catalogue.
    #[inline(always)]
    pub fn limit_index(&self) -> usize {
        (self.time_and_limit >> TIME_BITS) as usize
    }

    /// Notes activity that changed no usage.
    #[inline(always)]
    pub fn touch(&mut self, terms: &Terms, epoch: u8) {
        self.set_epoch(epoch);
        if usize::from(terms.index) < MAX_CATALOGUED {
            self.time_and_limit &= (1 << TIME_BITS) - 1;
            self.time_and_limit |= u64::from(terms.index) << TIME_BITS;
        }
    }
}

/// Any state.
#[derive(Default)]
pub(super) struct Full {
    pub digest: u64,
    pub state: State,
    /// The capacity of its limit, and above it the epoch of the last activity.
    capacity_and_epoch: u64,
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
    pub fn new<M: Recorded>(state: M, digest: u64, limit: &Limit, epoch: u8) -> Self {
        let mut full = Self {
            digest,
            state: state.into_full(limit),
            capacity_and_epoch: 0,
        };
        full.touch(limit, epoch);
        full
    }

    /// A record whose limit is not at hand.
    pub fn with_capacity(state: State, digest: u64, capacity: u64) -> Self {
        Self {
            digest,
            state,
            capacity_and_epoch: with_epoch(capacity, 0),
        }
    }

    #[inline(always)]
    pub fn has_marks(&self) -> bool {
        matches!(&self.state, State::Meter(boxed) if !boxed.2.list().is_empty())
    }

    /// The capacity of its limit.
    #[inline(always)]
    pub fn capacity(&self) -> u64 {
        with_epoch(self.capacity_and_epoch, 0)
    }

    #[inline(always)]
    pub fn touch(&mut self, limit: &Limit, epoch: u8) {
        self.capacity_and_epoch = with_epoch(limit.capacity, epoch);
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

/// What housekeeping needs to know of either kind of record.
pub(super) trait Record: Slot {
    /// The units that count at `now`, and the capacity that they count against.
    fn usage(&self, catalogue: &[Limit], now: u64) -> (u64, u64);
    fn epoch(&self) -> u8;
    fn set_epoch(&mut self, epoch: u8);

    fn heap_bytes(&self) -> usize {
        0
    }

    fn release_spare_memory(&mut self) {}
}

#[inline(always)]
fn used<M: Machine>(state: &M, limit: &Limit, now: u64) -> u64 {
    state.used(limit, now.max(state.time()))
}

impl Slot for Brief {
    #[inline(always)]
    fn digest(&self) -> u64 {
        self.digest
    }
}

impl Record for Brief {
    #[inline(always)]
    fn usage(&self, catalogue: &[Limit], now: u64) -> (u64, u64) {
        let limit = &catalogue[self.limit_index()];
        let used = if limit.algorithm.is_bucket() {
            used(&self.unpack::<Meter>(limit), limit, now)
        } else {
            used(&self.unpack::<Ledger<One>>(limit), limit, now)
        };
        (used, limit.capacity)
    }

    #[inline(always)]
    fn epoch(&self) -> u8 {
        (self.amount_and_epoch >> AMOUNT_BITS) as u8
    }

    #[inline(always)]
    fn set_epoch(&mut self, epoch: u8) {
        self.amount_and_epoch = with_epoch(self.amount_and_epoch, epoch);
    }
}

#[inline(always)]
fn with_epoch(word: u64, epoch: u8) -> u64 {
    word & ((1 << AMOUNT_BITS) - 1) | u64::from(epoch) << AMOUNT_BITS
}

impl Slot for Full {
    #[inline(always)]
    fn digest(&self) -> u64 {
        self.digest
    }
}

impl Record for Full {
    #[inline]
    fn usage(&self, _: &[Limit], now: u64) -> (u64, u64) {
        let used = match &self.state {
            State::Ledger(ledger) => ledger.used_at(now.max(ledger.time())),
            State::Meter(boxed) => used(&boxed.0, &boxed.1, now),
        };
        (used, self.capacity())
    }

    #[inline(always)]
    fn epoch(&self) -> u8 {
        (self.capacity_and_epoch >> AMOUNT_BITS) as u8
    }

    fn set_epoch(&mut self, epoch: u8) {
        self.capacity_and_epoch = with_epoch(self.capacity_and_epoch, epoch);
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
