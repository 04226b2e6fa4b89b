//! A sliding ledger packed into its record, so that a check needs nothing from the heap.
//!
//! Each entry is a cell with the low bits of its expiry and of its running total. That is enough
//! to tell entries apart while they all expire soon and add up to little:
//!
//! | Cell | Expiries within | Units in use | Entries in a record of 64 or 128 bytes |
//! |---|---|---|---|
//! | narrow, 4 bytes | 67 seconds | 63 | 11 or 27 |
//! | wide, 8 bytes | 203 days | about a million | 5 or 13 |
//!
//! A longer ledger is no faster in a larger record than on the heap, so it gets a full record.

use std::collections::VecDeque;
use std::hint::select_unpredictable;

use super::record::{Counted, Record, Stamp, Terms};
use super::table::Slot;
use super::tables::Form;
use super::wall::Times;
use crate::algorithm::{Ask, Effect, Entries, Entry, Ledger, Machine, Op, step};
use crate::{Decision, Limit};

const NARROW: usize = 4;
const WIDE: usize = 8;
const HEADER_BYTES: usize = 20;

pub(super) type SmallCompact = Compact<[u8; 64 - HEADER_BYTES]>;
pub(super) type MediumCompact = Compact<[u8; 128 - HEADER_BYTES]>;

/// A record of whole cache lines. A reference to any size coerces to the default type.
#[repr(C, align(64))]
pub(super) struct Compact<Cells: ?Sized = [u8]> {
    pub digest: u64,
    pub stamp: Stamp,
    pub activity: u8,
    is_wide: bool,
    len: u8,
    /// The low bits of the running total before the oldest entry. Wide cells keep theirs in the
    /// four bytes that they leave over.
    dropped: u8,
    /// The newest first, so that dropping the oldest moves nothing.
    cells: Cells,
}

/// A record's entries during one step. It leaves the record as it is, and keeps its changes aside.
///
/// It can drop old entries, and change or add one new one. Any other change is not made: the view
/// is then spoiled, and the step starts again on a list that is on the heap.
#[derive(Clone, Copy, Default)]
struct View<'a, const WIDTH: usize> {
    cells: &'a [[u8; WIDTH]],
    /// The ledger's time and total before the step, which supply the high bits of every cell.
    floor: Entry,
    in_cells: usize,
    /// Whether the newest is one more than those.
    has_added: bool,
    newest: Entry,
    is_newest_unwritten: bool,
    is_spoiled: bool,
}

impl<const WIDTH: usize> View<'_, WIDTH> {
    const TOTAL_BITS: usize = if WIDTH == NARROW { 6 } else { 20 };
    const MOST_UNITS: u64 = (1 << Self::TOTAL_BITS) - 1;
    const LONGEST: u64 = (1 << (8 * WIDTH - Self::TOTAL_BITS)) - 1;

    #[inline(always)]
    fn can_span(time: u64, units: u64) -> bool {
        time <= Self::LONGEST && units <= Self::MOST_UNITS
    }

    #[inline(always)]
    fn read(&self, place: usize) -> Entry {
        let mut bytes = [0; 8];
        bytes[..WIDTH].copy_from_slice(self.cells.get(place).unwrap_or(&[0; WIDTH]));
        let cell = u64::from_le_bytes(bytes);
        let above = |floor: u64, low_bits: u64, span| floor + (low_bits.wrapping_sub(floor) & span);
        Entry {
            expiry: above(self.floor.expiry, cell >> Self::TOTAL_BITS, Self::LONGEST),
            total: above(self.floor.total, cell, Self::MOST_UNITS),
        }
    }
}

impl<const WIDTH: usize> Entries for View<'_, WIDTH> {
    #[inline(always)]
    fn len(&self) -> usize {
        self.in_cells + usize::from(self.has_added)
    }

    #[inline(always)]
    fn newest(&self) -> Entry {
        self.newest
    }

    #[inline(always)]
    fn get(&self, index: usize) -> Entry {
        if self.is_newest_unwritten && index + 1 >= self.len() {
            return self.newest;
        }
        self.read(self.in_cells.saturating_sub(index + 1))
    }

    #[inline(always)]
    fn put_newest(&mut self, entry: Entry, replaces: bool) {
        self.is_spoiled |= self.is_newest_unwritten && !replaces && self.len() > 0;
        self.has_added |= !replaces;
        (self.newest, self.is_newest_unwritten) = (entry, true);
    }

    #[inline(always)]
    fn drop_oldest(&mut self, count: usize) {
        self.has_added &= count <= self.in_cells;
        self.in_cells = self.in_cells.saturating_sub(count);
        if self.len() == 0 {
            (self.newest, self.is_newest_unwritten) = (Entry::default(), true);
        }
    }

    #[inline(always)]
    fn edit(&mut self, _: impl FnOnce(&mut VecDeque<Entry>)) {
        self.is_spoiled = true;
    }

    #[inline(always)]
    fn expired(&self, at: u64, dropped: u64) -> (usize, u64) {
        let (oldest, second) = (self.get(0), self.get(1));
        if second.expiry <= at {
            let count = self.find(|entry| entry.expiry > at);
            return (count, self.get(count.saturating_sub(1)).total);
        }
        // Whether one has expired is chance, and a wrong guess would cost a fifth of a check.
        select_unpredictable(oldest.expiry <= at, (1, oldest.total), (0, dropped))
    }

    /// The compiler can tell that this loop ends, and so drops it if its result is not used.
    #[inline(always)]
    fn find(&self, reached: impl Fn(Entry) -> bool) -> usize {
        let mut index = 0;
        while index < self.len() && !reached(self.get(index)) {
            index += 1;
        }
        index
    }
}

impl Compact {
    /// Applies `op`, if the record can hold the result. Otherwise it changes nothing, and returns
    /// `None`. The caller notes the limit and the activity.
    #[inline(always)]
    pub fn step(&mut self, op: Op, ask: &Ask, now: u64) -> Option<(Decision, Effect)> {
        match self.is_wide {
            true => self.step_as::<WIDE>(op, ask, now),
            false => self.step_as::<NARROW>(op, ask, now),
        }
    }

    pub fn unpacked(&self) -> Ledger {
        match self.is_wide {
            true => self.ledger::<WIDE>().unpacked(),
            false => self.ledger::<NARROW>().unpacked(),
        }
    }

    #[inline(always)]
    fn step_as<const WIDTH: usize>(
        &mut self,
        op: Op,
        ask: &Ask,
        now: u64,
    ) -> Option<(Decision, Effect)> {
        let mut ledger = self.ledger::<WIDTH>();
        let (decision, effect) = step(&mut ledger, op, ask, now);
        if effect != Effect::Unchanged {
            let (time, dropped, view) = ledger.into_parts();
            let (newest, has_added, len) = (view.newest, view.has_added, view.len());
            let lasts = newest.expiry.wrapping_sub(time);
            let units = newest.total.wrapping_sub(dropped);
            let fits = len <= view.cells.len() && View::<WIDTH>::can_span(lasts, units);
            if effect == Effect::Emptied || view.is_spoiled || !fits {
                return None;
            }
            if has_added {
                let cells = self.cells.as_rchunks_mut::<WIDTH>().1;
                cells.copy_within(..cells.len() - 1, 1);
            }
            self.write::<WIDTH>(0, newest);
            self.set_header::<WIDTH>(time, dropped, len);
        }
        Some((decision, effect))
    }

    #[inline(always)]
    fn ledger<const WIDTH: usize>(&self) -> Ledger<View<'_, WIDTH>> {
        let (spare, cells) = self.cells.as_rchunks();
        let dropped = match spare.first_chunk() {
            Some(bytes) if WIDTH == WIDE => u32::from_le_bytes(*bytes).into(),
            _ => self.dropped.into(),
        };
        let mut view = View {
            cells,
            floor: Entry {
                expiry: self.stamp.time(),
                total: dropped,
            },
            in_cells: self.len.into(),
            ..View::default()
        };
        view.newest = view.read(0);
        Ledger::from_parts(self.stamp.time(), dropped, view)
    }

    #[inline(always)]
    fn write<const WIDTH: usize>(&mut self, place: usize, entry: Entry) {
        let total = entry.total & View::<WIDTH>::MOST_UNITS;
        let cell = entry.expiry << View::<WIDTH>::TOTAL_BITS | total;
        (self.cells.as_rchunks_mut::<WIDTH>().1[place])
            .copy_from_slice(&cell.to_le_bytes()[..WIDTH]);
    }

    #[inline(always)]
    fn set_header<const WIDTH: usize>(&mut self, time: u64, dropped: u64, len: usize) {
        self.stamp.set_time(time);
        (self.len, self.dropped) = (len as u8, dropped as u8);
        if WIDTH == WIDE {
            self.cells[..4].copy_from_slice(&(dropped as u32).to_le_bytes());
        }
    }

    fn fill<const WIDTH: usize>(&mut self, ledger: &Ledger) {
        let (len, mut total) = (ledger.counts().len(), 0);
        for (place, (expiry, count)) in (0..len).rev().zip(ledger.counts()) {
            total += count;
            self.write::<WIDTH>(place, Entry { expiry, total });
        }
        self.is_wide = WIDTH == WIDE;
        self.set_header::<WIDTH>(ledger.time(), 0, len);
    }
}

/// The narrowest cells that can hold a ledger.
fn width_for(ledger: &Ledger, limit: &Limit) -> Option<usize> {
    let time = ledger.time();
    let (lasts, units) = (ledger.wait_for(limit, time, 0), ledger.used_at(time));
    let is_narrow = View::<NARROW>::can_span(lasts, units);
    (lasts > 0 && View::<WIDE>::can_span(lasts, units)).then_some(if is_narrow {
        NARROW
    } else {
        WIDE
    })
}

/// The smallest compact form that can hold a ledger, if that has at most `largest` bytes.
pub(super) fn compact_form(ledger: &Ledger, terms: &Terms, largest: usize) -> Option<Form> {
    let width = width_for(ledger, &terms.limit).filter(|_| terms.can_be_compact())?;
    let needed = HEADER_BYTES + ledger.counts().len() * width;
    let mut forms = [Form::Small, Form::Medium].into_iter();
    forms.find(|form| (needed..=largest).contains(&form.bytes()))
}

impl<const BYTES: usize> Compact<[u8; BYTES]> {
    /// [`compact_form`] must have chosen this size.
    pub fn pack(ledger: &Ledger, digest: u64, terms: &Terms, activity: u8) -> Self {
        let mut compact = Self {
            digest,
            stamp: Stamp::new(0, terms),
            activity,
            ..Self::default()
        };
        match width_for(ledger, &terms.limit) {
            Some(NARROW) => Compact::fill::<NARROW>(&mut compact, ledger),
            _ => Compact::fill::<WIDE>(&mut compact, ledger),
        }
        compact
    }
}

impl<const BYTES: usize> Default for Compact<[u8; BYTES]> {
    fn default() -> Self {
        Self {
            digest: 0,
            stamp: Stamp::default(),
            activity: 0,
            is_wide: false,
            len: 0,
            dropped: 0,
            cells: [0; BYTES],
        }
    }
}

impl<const BYTES: usize> Slot for Compact<[u8; BYTES]> {
    #[inline(always)]
    fn digest(&self) -> u64 {
        self.digest
    }
}

impl<const BYTES: usize> Record for Compact<[u8; BYTES]> {
    #[inline(always)]
    fn usage(&self, catalogue: &[Limit], now: Times) -> Counted {
        let limit = &catalogue[self.limit_index()];
        match self.is_wide {
            true => Counted::of(&Compact::ledger::<WIDE>(self), limit, now.steady),
            false => Counted::of(&Compact::ledger::<NARROW>(self), limit, now.steady),
        }
    }

    #[inline(always)]
    fn limit_index(&self) -> usize {
        self.stamp.limit_index()
    }

    #[inline(always)]
    fn activity(&self) -> u8 {
        self.activity
    }

    #[inline(always)]
    fn set_activity(&mut self, activity: u8) {
        self.activity = activity;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::io::Cursor;
    use std::time::Duration;

    use super::super::{Item, MemoryStore};
    use super::*;
    use crate::algorithm::Patience;
    use crate::{Algorithm, ManualClock, Rate, Receipt};

    /// The size of the key's compact record, and whether its cells are wide.
    fn kind_of(store: &MemoryStore, digest: u64) -> Option<(usize, bool)> {
        let tables = &mut store.shard(digest).lock().tables;
        let compact = tables.compact(tables.find(digest)?)?;
        Some((size_of_val(compact), compact.is_wide))
    }

    #[test]
    fn every_operation_gives_what_it_would_on_the_heap() {
        let mut kinds_met = BTreeSet::new();
        for seed in 0..600 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let mut pick = |choices: &[u64]| choices[random.usize(..choices.len())];
            // On both sides of what each width of cell can span.
            let period = pick(&[
                1000,
                60_000_000,
                (1 << 26) - 1,
                1 << 26,
                (1 << 44) - 1,
                1 << 44,
            ]);
            let count = pick(&[20, 63, 64, 1000, (1 << 20) - 1, 1 << 20, Limit::MAX_COUNT]);
            let hits_per_period = pick(&[2, 8, 20, 40]);
            let most_cost = pick(&[1, 2, count.div_ceil(hits_per_period) * 3]);
            let algorithm = [Algorithm::SlidingLog, Algorithm::SlidingCounter][seed as usize % 2];
            let limit = Limit::new(algorithm, Rate { count, period });
            let clock = ManualClock::new();
            let builder = MemoryStore::builder().clock(&clock).seed(seed);
            let mut store = builder.clone().build();
            let (mut model, mut receipts) = (<Ledger>::default(), vec![Receipt::NONE]);

            for request in 0..200 {
                let reach = [2 * period / hits_per_period, period][usize::from(random.u8(..) < 4)];
                clock.advance(Duration::from_micros(random.u64(..=reach)));
                let receipt = receipts[receipts.len() - 1 - random.usize(..receipts.len().min(9))];
                let mut patience = Patience::NONE;
                let op = match random.u8(..120) {
                    0 => Op::Refund(None),
                    1 => Op::Refund(Some(receipt)),
                    2 => Op::Cancel(receipt),
                    3 => Op::Renew(receipt),
                    4 => Op::Backdate(receipt),
                    5 => Op::Charge { delay: period / 9 },
                    6 | 7 => Op::Reset,
                    8..12 => Op::Peek,
                    12 => {
                        let mut saved = Vec::new();
                        store.save(&mut saved).unwrap();
                        store = builder.clone().load(Cursor::new(saved)).unwrap().0;
                        Op::Check
                    }
                    other => {
                        patience.room = if other == 13 { period } else { 0 };
                        Op::Check
                    }
                };
                let item = Item {
                    digest: 7,
                    terms: store.terms("test", limit),
                    cost: random.u64(1..=most_cost),
                    patience,
                };
                let (expected, effect) = step(&mut model, op, &item.ask(), store.clock().now());
                if effect == Effect::Emptied {
                    model = Ledger::default();
                }
                let decision = store.apply(op, &item);
                assert_eq!(decision, expected, "seed {seed}, request {request}: {op:?}");
                receipts.extend(decision.receipt);
                kinds_met.extend(kind_of(&store, item.digest));
            }
        }
        let every_kind = [(64, false), (64, true), (128, false), (128, true)];
        assert_eq!(kinds_met, every_kind.into());
    }
}
