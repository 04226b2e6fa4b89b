//! The state of the three window algorithms: hits, in order of expiry.

use std::collections::VecDeque;

use super::Machine;
use super::entries::{Entries, Entry, Many};
use crate::{Algorithm, Limit, Receipt};

/// The hits of one key. The algorithms differ only in [`expiry`] and [`share_entry`].
///
/// Reading never drops expired entries: a rejection must change nothing, even if the clock then
/// steps back.
#[derive(Clone, Debug, Default)]
pub(crate) struct Ledger<E = Many> {
    time: u64,
    /// The running total before the first entry.
    dropped: u64,
    entries: E,
}

/// When a hit that goes ahead at `time` stops counting.
#[inline(always)]
fn expiry(limit: &Limit, time: u64) -> u64 {
    match limit.algorithm {
        Algorithm::FixedWindow => limit.end_of_window(time),
        _ => time + limit.rate.period,
    }
}

/// Whether hits with these two expiries are kept as one entry.
#[inline(always)]
fn share_entry(limit: &Limit, earlier: u64, later: u64) -> bool {
    if limit.algorithm != Algorithm::SlidingCounter {
        return earlier == later;
    }
    // Slots are counted in steps of 1/slots µs, in which each is one period long.
    let (period, slots) = (limit.rate.period.max(1), u64::from(limit.slots));
    let into_slot = later
        .checked_mul(slots)
        .unwrap_or_else(|| later % period * slots)
        % period;
    (later - earlier).saturating_mul(slots) <= into_slot
}

/// Raises the totals from `index` on or, if they are fewer, lowers those before it.
fn add_to_count(entries: &mut VecDeque<Entry>, dropped: &mut u64, index: usize, amount: u64) {
    let (range, change) = if index < entries.len() / 2 {
        *dropped = dropped.wrapping_sub(amount);
        (0..index, amount.wrapping_neg())
    } else {
        (index..entries.len(), amount)
    };
    (entries.range_mut(range)).for_each(|entry| entry.total = entry.total.wrapping_add(change));
}

impl Ledger {
    #[inline(always)]
    pub fn heap_bytes(&self) -> usize {
        self.entries.heap_bytes()
    }

    pub fn release_spare_memory(&mut self) {
        self.entries.release_spare_memory();
    }

    /// Merges each pair of neighbours into the later one. Hits then count for longer, never less.
    pub fn halve(&mut self) {
        self.entries.edit(|entries| {
            let mut keep = entries.len().is_multiple_of(2);
            entries.retain(|_| {
                keep = !keep;
                keep
            });
            entries.shrink_to_fit();
        });
    }
}

impl<E: Entries> Ledger<E> {
    /// A ledger with one entry, of hits whose latest went ahead at `time`.
    #[inline(always)]
    pub fn single(limit: &Limit, time: u64, count: u64) -> Self {
        let mut ledger = Self::empty_at(time);
        ledger.append(expiry(limit, time), count);
        ledger
    }

    /// A ledger last charged at `time`, whose running total before its entries is `dropped`.
    #[inline(always)]
    pub fn from_parts(time: u64, dropped: u64, entries: E) -> Self {
        Self {
            time,
            dropped,
            entries,
        }
    }

    #[inline(always)]
    pub fn into_parts(self) -> (u64, u64, E) {
        (self.time, self.dropped, self.entries)
    }

    /// The same ledger, in a list that can take any change.
    pub fn unpacked(&self) -> Ledger {
        let mut ledger = Ledger::from_parts(self.time, 0, Many::with_capacity(self.entries.len()));
        (self.counts()).for_each(|(expiry, count)| ledger.append(expiry, count));
        ledger
    }

    /// The inverse of [`Ledger::single`], if this ledger has that form.
    #[inline(always)]
    pub fn as_single(&self, limit: &Limit) -> Option<(u64, u64)> {
        let newest = self.entries.newest();
        (self.entries.len() == 1 && newest.expiry == expiry(limit, self.time))
            .then_some((self.time, newest.total.wrapping_sub(self.dropped)))
    }

    /// A ledger last charged at `time`, for [`Ledger::append`] to fill.
    #[inline(always)]
    pub fn empty_at(time: u64) -> Self {
        Self::from_parts(time, 0, E::default())
    }

    /// Adds an entry that expires after all the others.
    #[inline(always)]
    pub fn append(&mut self, expiry: u64, count: u64) {
        let total = self.entries.newest().total.wrapping_add(count);
        self.entries.put_newest(Entry { expiry, total }, false);
    }

    /// The expiry and count of each entry, oldest first. All count at the ledger's own time.
    #[inline]
    pub fn counts(&self) -> impl ExactSizeIterator<Item = (u64, u64)> {
        (0..self.entries.len()).map(|index| {
            let Entry { expiry, total } = self.entries.get(index);
            (expiry, total.wrapping_sub(self.total_before(index)))
        })
    }

    /// [`Machine::used`], which for a ledger does not depend on the limit.
    #[inline(always)]
    pub fn used_at(&self, at: u64) -> u64 {
        if self.entries.newest().expiry <= at {
            return 0;
        }
        self.counted_after(self.total_before(self.first_live(at)))
    }

    #[inline(always)]
    fn first_live(&self, at: u64) -> usize {
        // The last charge dropped all that had expired. After one, the compiler knows the answer.
        if at == self.time {
            return 0;
        }
        self.entries.find(|entry| entry.expiry > at)
    }

    #[inline(always)]
    fn total_before(&self, index: usize) -> u64 {
        index
            .checked_sub(1)
            .map_or(self.dropped, |before| self.entries.get(before).total)
    }

    /// The sum of the counts that come after this running total.
    #[inline(always)]
    fn counted_after(&self, total: u64) -> u64 {
        self.entries.newest().total.wrapping_sub(total)
    }

    #[inline(always)]
    fn drop_expired(&mut self, at: u64) {
        let expired;
        (expired, self.dropped) = self.entries.expired(at, self.dropped);
        self.entries.drop_oldest(expired);
        if self.entries.len() == 0 {
            self.dropped = 0;
        }
    }

    #[inline(always)]
    fn add(&mut self, limit: &Limit, at: u64, expiry: u64, cost: u64) {
        self.drop_expired(at);
        self.time = at;
        let newest = self.entries.newest();
        let total = newest.total.wrapping_add(cost);
        if expiry < newest.expiry {
            self.insert(limit, expiry, cost);
        } else {
            let shares = newest.expiry > 0 && share_entry(limit, newest.expiry, expiry);
            self.entries.put_newest(Entry { expiry, total }, shares);
        }
    }

    /// Records a hit that expires before the newest does.
    #[inline(always)]
    fn insert(&mut self, limit: &Limit, expiry: u64, cost: u64) {
        let next = self.entries.find(|entry| entry.expiry >= expiry);
        let (total, dropped) = (self.total_before(next), &mut self.dropped);
        self.entries.edit(|entries| {
            let mut index = next;
            if !share_entry(limit, expiry, entries[next].expiry) {
                if next > 0 && share_entry(limit, entries[next - 1].expiry, expiry) {
                    index -= 1;
                    entries[index].expiry = expiry;
                } else {
                    entries.insert(next, Entry { expiry, total });
                }
            }
            add_to_count(entries, dropped, index, cost);
        });
    }

    /// Takes up to `cost` out of one entry.
    #[inline(always)]
    fn take(&mut self, index: usize, cost: u64) {
        let Entry { expiry, total } = self.entries.get(index);
        let count = total.wrapping_sub(self.total_before(index));
        let (taken, is_newest) = (cost.min(count), index + 1 == self.entries.len());
        // At either end, no other total changes.
        if is_newest && taken < count {
            let total = total.wrapping_sub(taken);
            self.entries.put_newest(Entry { expiry, total }, true);
        } else if index == 0 {
            self.dropped = if is_newest {
                0
            } else {
                self.dropped.wrapping_add(taken)
            };
            if taken == count {
                self.entries.drop_oldest(1);
            }
        } else {
            self.take_from_within(index, taken, taken == count);
        }
    }

    #[inline]
    fn take_from_within(&mut self, index: usize, taken: u64, is_all: bool) {
        self.entries.edit(|entries| {
            add_to_count(entries, &mut self.dropped, index, taken.wrapping_neg());
            if is_all {
                entries.remove(index);
            }
        });
    }
}

impl<E: Entries> Machine for Ledger<E> {
    #[inline(always)]
    fn time(&self) -> u64 {
        self.time
    }

    #[inline(always)]
    fn used(&self, _: &Limit, at: u64) -> u64 {
        self.used_at(at)
    }

    #[inline(always)]
    fn wait_for(&self, _: &Limit, at: u64, units: u64) -> u64 {
        let last_to_go = if units == 0 {
            self.entries.newest()
        } else if self.counted_after(self.dropped) <= units {
            return 0;
        } else {
            let leaves_few_enough = |entry: Entry| self.counted_after(entry.total) <= units;
            self.entries.get(self.entries.find(leaves_few_enough))
        };
        last_to_go.expiry.saturating_sub(at)
    }

    #[inline(always)]
    fn charge(&mut self, limit: &Limit, at: u64, lead: u64, cost: u64) -> (u64, u128) {
        let expiry = expiry(limit, at + lead);
        self.add(limit, at, expiry, cost);
        (expiry, 0)
    }

    fn backdate(&mut self, limit: &Limit, at: u64, cost: u64, receipt: Receipt) {
        if cost > 0 && receipt.time > at {
            self.add(limit, at, receipt.time, cost);
        }
    }

    fn pause(&mut self, limit: &Limit, at: u64, delay: u64) {
        if self.wait_for(limit, at, 0) < delay {
            *self = Self::default();
            let lead = delay.saturating_sub(limit.rate.period);
            self.charge(limit, at, lead, limit.capacity);
        }
    }

    fn refund_newest(&mut self, _: &Limit, at: u64, cost: u64) {
        let cost = cost.min(self.used_at(at));
        if cost == 0 {
            return;
        }
        let index = (self.entries).find(|entry| self.counted_after(entry.total) < cost);
        let rest = cost - self.counted_after(self.entries.get(index).total);
        if index + 1 < self.entries.len() {
            self.entries.edit(|entries| entries.truncate(index + 1));
        }
        self.take(index, rest);
    }

    #[inline(always)]
    fn refund(&mut self, limit: &Limit, at: u64, cost: u64, receipt: Receipt, only_last: bool) {
        let index = self.entries.find(|entry| entry.expiry >= receipt.time);
        let expiry = self.entries.get(index).expiry;
        let still_counts =
            index < self.entries.len() && expiry > at && share_entry(limit, receipt.time, expiry);
        // Others may have booked the same turn. The limit must then stay full until that turn.
        let keeps_order = || {
            let is_alone = self.counted_after(self.total_before(index)) <= cost;
            let full_until =
                at + self.wait_for(limit, at, (limit.capacity + cost).saturating_sub(1));
            index + 1 == self.entries.len()
                && (is_alone || self::expiry(limit, full_until) >= expiry)
        };
        if still_counts && (!only_last || keeps_order()) {
            self.take(index, cost);
        }
    }
}
