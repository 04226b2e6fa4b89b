//! Storage for a ledger's entries, arranged so that most decisions touch no heap memory.

use std::collections::VecDeque;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Entry {
    pub expiry: u64,
    /// The sum of this entry's count and all before it, wrapping. Running totals let any wait be
    /// found by bisection, however deep the debt or long the queue.
    pub total: u64,
}

/// A list of entries. An empty one shows a default entry at every index.
pub(crate) trait Entries: Default {
    fn len(&self) -> usize;
    fn newest(&self) -> Entry;
    /// An index past the end gives the newest.
    fn get(&self, index: usize) -> Entry;
    /// Adds an entry after the newest, or in its place.
    fn put_newest(&mut self, entry: Entry, replaces: bool);
    fn drop_oldest(&mut self, count: usize);
    /// Changes the list in any other way.
    fn edit(&mut self, change: impl FnOnce(&mut VecDeque<Entry>));

    /// How many entries have expired, and the running total after them. `dropped` is that before
    /// them.
    #[inline(always)]
    fn expired(&self, at: u64, dropped: u64) -> (usize, u64) {
        match self.find(|entry| entry.expiry > at) {
            0 => (0, dropped),
            count => (count, self.get(count - 1).total),
        }
    }

    /// The index of the first entry for which `reached` holds, or the length. It must hold for
    /// every entry after that one.
    #[inline(always)]
    fn find(&self, reached: impl Fn(Entry) -> bool) -> usize {
        if reached(self.get(0)) {
            0
        } else if self.len() < 2 || !reached(self.newest()) {
            self.len()
        } else {
            // The answer is nearly always close to the front, so gallop from there.
            let (mut low, mut high) = (1, 1);
            while !reached(self.get(high)) {
                (low, high) = (high + 1, high * 2);
            }
            while low < high {
                let middle = low.midpoint(high);
                if reached(self.get(middle)) {
                    high = middle;
                } else {
                    low = middle + 1;
                }
            }
            low
        }
    }
}

/// Room for one entry, in registers. Most keys need no more. A change that does is not made: the
/// list then has a length of 2, and the caller starts again with [`Many`].
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct One {
    entry: Entry,
    len: usize,
}

impl Entries for One {
    #[inline(always)]
    fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    fn newest(&self) -> Entry {
        self.entry
    }

    #[inline(always)]
    fn get(&self, _: usize) -> Entry {
        self.entry
    }

    #[inline(always)]
    fn put_newest(&mut self, entry: Entry, replaces: bool) {
        self.entry = entry;
        if !replaces {
            self.len += 1;
        }
    }

    #[inline(always)]
    fn drop_oldest(&mut self, count: usize) {
        if count > 0 {
            *self = Self::default();
        }
    }

    #[inline(always)]
    fn edit(&mut self, _: impl FnOnce(&mut VecDeque<Entry>)) {
        self.len = 2;
    }

    #[inline(always)]
    fn find(&self, reached: impl Fn(Entry) -> bool) -> usize {
        if reached(self.entry) { 0 } else { self.len }
    }
}

/// Any number of entries, with both ends inline. No two have the same expiry.
#[derive(Clone, Debug, Default)]
pub(crate) struct Many {
    /// An expiry of 0 marks an empty list.
    newest: Entry,
    /// A copy of the newest, if there is no other.
    oldest: Entry,
    between: VecDeque<Entry>,
}

impl Entries for Many {
    #[inline(always)]
    fn len(&self) -> usize {
        usize::from(self.newest.expiry > 0) + usize::from(self.has_two_ends()) + self.between.len()
    }

    #[inline(always)]
    fn newest(&self) -> Entry {
        self.newest
    }

    #[inline(always)]
    fn get(&self, index: usize) -> Entry {
        match index {
            0 => self.oldest,
            _ => *self.between.get(index - 1).unwrap_or(&self.newest),
        }
    }

    #[inline(always)]
    fn put_newest(&mut self, entry: Entry, replaces: bool) {
        if self.has_two_ends() {
            if !replaces {
                self.between.push_back(self.newest);
            }
        } else if replaces || self.newest.expiry == 0 {
            self.oldest = entry;
        }
        self.newest = entry;
    }

    #[inline(always)]
    fn drop_oldest(&mut self, count: usize) {
        if count == 0 {
            return;
        }
        if count >= self.len() {
            self.between.clear();
            self.newest = Entry::default();
        } else if count > 1 {
            self.between.drain(..count - 1);
        }
        self.oldest = self.between.pop_front().unwrap_or(self.newest);
    }

    fn edit(&mut self, change: impl FnOnce(&mut VecDeque<Entry>)) {
        if self.has_two_ends() {
            self.between.push_front(self.oldest);
        }
        if self.newest.expiry > 0 {
            self.between.push_back(self.newest);
        }
        change(&mut self.between);
        self.newest = self.between.pop_back().unwrap_or_default();
        self.oldest = self.between.pop_front().unwrap_or(self.newest);
    }
}

impl Many {
    /// With room for this many between its ends.
    pub fn with_capacity(capacity: usize) -> Self {
        Self {
            between: VecDeque::with_capacity(capacity),
            ..Self::default()
        }
    }

    #[inline(always)]
    fn has_two_ends(&self) -> bool {
        self.oldest.expiry != self.newest.expiry
    }

    pub fn release_spare_memory(&mut self) {
        if self.between.capacity() > 4 * self.between.len().max(4) {
            self.between.shrink_to(2 * self.between.len());
        }
    }

    #[inline(always)]
    pub fn heap_bytes(&self) -> usize {
        const ALLOCATOR_HEADER: usize = 16;
        match self.between.capacity() {
            0 => 0,
            capacity => capacity * size_of::<Entry>() + ALLOCATOR_HEADER,
        }
    }
}
