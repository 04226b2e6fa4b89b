//! A ledger as Redis stores it, in form 3. docs/redis.md has the layout.

use std::collections::VecDeque;

use super::reply::Reader;
use crate::algorithm::{Entries, Entry, Ledger, Many};

/// Running totals wrap here.
const TOTALS: u64 = 1 << 52;

/// The bytes that an entry gives to its expiry or total, if those of a ledger differ by up to `span`.
pub(super) fn width_for(span: u64) -> u8 {
    (span.max(1).ilog2() / 8 + 1).min(7) as u8
}

fn low_bytes(width: u8) -> u64 {
    (1_u64 << (8 * width)).min(TOTALS) - 1
}

/// Entries that stay as they are stored, since a check needs few of them.
#[derive(Default)]
pub(in crate::store) struct Stored<'a> {
    /// The oldest entries, after eight other bytes that let each field be read as a `u64`.
    array: &'a [u8],
    in_array: usize,
    /// Of an expiry, and of a total. Each is just enough to tell how far it is behind `base`.
    widths: [u8; 2],
    base: Entry,
    later: Many,
}

impl Stored<'_> {
    #[inline(always)]
    fn entry_size(&self) -> usize {
        usize::from(self.widths[0] + self.widths[1])
    }

    #[inline(always)]
    fn read(&self, index: usize) -> Entry {
        let field = |end: usize, base: u64, width| {
            let bytes = self.array[end..].first_chunk().expect("it is in the array");
            base.wrapping_sub(base.wrapping_sub(u64::from_be_bytes(*bytes)) & low_bytes(width))
        };
        let (start, size) = (index * self.entry_size(), self.entry_size());
        Entry {
            expiry: field(
                start + usize::from(self.widths[0]),
                self.base.expiry,
                self.widths[0],
            ),
            total: field(start + size, self.base.total, self.widths[1]),
        }
    }

    /// Whether the expiries rise, and the counts come to `used`.
    fn is_sound(&self, used: u64) -> bool {
        let (mut earlier, mut left) = (0, used);
        for index in 0..self.in_array {
            let Entry { expiry, total } = self.read(index);
            let after = self.base.total.wrapping_sub(total);
            if expiry <= earlier || after > left {
                return false;
            }
            (earlier, left) = (expiry, after);
        }
        earlier < self.base.expiry && self.base.total.max(used) < TOTALS
    }
}

impl Entries for Stored<'_> {
    #[inline(always)]
    fn len(&self) -> usize {
        self.in_array + self.later.len()
    }

    #[inline(always)]
    fn newest(&self) -> Entry {
        self.later.newest()
    }

    #[inline(always)]
    fn get(&self, index: usize) -> Entry {
        match index.checked_sub(self.in_array) {
            Some(index) => self.later.get(index),
            None => self.read(index),
        }
    }

    #[inline(always)]
    fn put_newest(&mut self, entry: Entry, replaces: bool) {
        self.later.put_newest(entry, replaces);
    }

    #[inline(always)]
    fn drop_oldest(&mut self, count: usize) {
        let from_array = count.min(self.in_array);
        self.array = &self.array[from_array * self.entry_size()..];
        self.in_array -= from_array;
        self.later.drop_oldest(count - from_array);
    }

    fn edit(&mut self, change: impl FnOnce(&mut VecDeque<Entry>)) {
        let mut later = std::mem::take(&mut self.later);
        later.edit(|entries| {
            (0..self.in_array)
                .rev()
                .for_each(|index| entries.push_front(self.read(index)));
            change(entries);
        });
        (self.in_array, self.later) = (0, later);
    }
}

impl<'a> Reader<'a> {
    /// The inner `None` is a value of the right size whose entries make no sense.
    #[inline]
    pub fn ledger(&mut self) -> Option<Option<Ledger<Stored<'a>>>> {
        let value = self.0;
        match self.take()? {
            [0] => return Some(Some(Ledger::default())),
            [3] => {}
            _ => return None,
        }
        let widths @ [1..=7, 1..=7] = self.take()? else {
            return None;
        };
        let time = self.u56()?;
        let mut index = || Some(u32::from_be_bytes(self.take()?) as usize);
        let (first, last, places) = (index()?, index()?, index()?);
        let (expiry, total, used) = (self.u56()?, self.u56()?, self.u56()?);
        let (header, size) = (
            value.len() - self.0.len(),
            usize::from(widths[0] + widths[1]),
        );
        self.bytes(places.checked_mul(size)?)?;
        (1 <= first && first <= last && last - 1 <= places).then_some(())?;
        let mut entries = Stored {
            array: &value[header + (first - 1) * size - 8..],
            in_array: last - first,
            widths,
            base: Entry { expiry, total },
            later: Many::default(),
        };
        entries.put_newest(entries.base, false);
        let is_sound = entries.is_sound(used);
        Some(is_sound.then(|| Ledger::from_parts(time, total.wrapping_sub(used), entries)))
    }
}

#[cfg(feature = "_module")]
impl Ledger<Stored<'_>> {
    /// Adds its value, and returns the newest expiry, unless it has no entries.
    pub(in crate::store) fn write(self, out: &mut Vec<u8>, limit: &crate::Limit) -> Option<u64> {
        let (time, dropped, entries) = self.into_parts();
        let (older, newest) = (entries.len().checked_sub(1)?, entries.newest());
        let used = newest.total.wrapping_sub(dropped);
        let span = newest.expiry - entries.get(0).expiry;
        let widths = [span.max(limit.rate.period), used.max(limit.capacity)].map(width_for);
        out.extend_from_slice(&[3, widths[0], widths[1]]);
        super::put_u56(out, time);
        for index in [1, older + 1, older] {
            out.extend_from_slice(&(index as u32).to_be_bytes());
        }
        for field in [newest.expiry, newest.total % TOTALS, used] {
            super::put_u56(out, field);
        }
        let kept = if widths == entries.widths {
            entries.in_array
        } else {
            0
        };
        if kept > 0 {
            out.extend_from_slice(&entries.array[8..][..kept * entries.entry_size()]);
        }
        for Entry { expiry, total } in (kept..older).map(|index| entries.get(index)) {
            for (field, width) in [(expiry, widths[0]), (total, widths[1])] {
                let bytes = (field & low_bytes(width)).to_be_bytes();
                out.extend_from_slice(&bytes[usize::from(8 - width)..]);
            }
        }
        Some(newest.expiry)
    }
}
