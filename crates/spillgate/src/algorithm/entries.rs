//! Storage for a ledger's entries, arranged so that most decisions touch no heap memory.

use std::collections::VecDeque;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Entry {
    pub expiry: u64,
    /// The sum of this entry's count and all before it, wrapping. Running totals let any wait be
    /// found by bisection, however deep the debt or long the queue.
    pub total: u64,
}

/// A list of entries. The newest, and a copy of the oldest, are inline.
#[derive(Clone, Debug, Default)]
pub(super) struct Entries {
    /// An expiry of 0 marks an empty list.
    newest: Entry,
    oldest: Entry,
    /// All but the newest.
    older: VecDeque<Entry>,
}

impl Entries {
    #[inline(always)]
    pub fn one(entry: Entry) -> Self {
        Self {
            newest: entry,
            oldest: entry,
            older: VecDeque::new(),
        }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.older.len() + usize::from(self.newest.expiry > 0)
    }

    #[inline(always)]
    pub fn newest(&self) -> Entry {
        self.newest
    }

    /// An index past the end gives the newest.
    #[inline(always)]
    pub fn get(&self, index: usize) -> Entry {
        match index {
            0 => self.oldest,
            _ => *self.older.get(index).unwrap_or(&self.newest),
        }
    }

    #[inline(always)]
    pub fn set(&mut self, index: usize, entry: Entry) {
        match self.older.get_mut(index) {
            Some(place) => *place = entry,
            None => self.newest = entry,
        }
        if index == 0 {
            self.oldest = entry;
        }
    }

    /// The index of the first entry for which `reached` holds, or the length. It must hold for
    /// every entry after that one.
    #[inline(always)]
    pub fn find(&self, reached: impl Fn(Entry) -> bool) -> usize {
        if reached(self.oldest) {
            0
        } else if !reached(self.newest) {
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

    #[inline(always)]
    pub fn push(&mut self, entry: Entry) {
        if self.newest.expiry == 0 {
            self.oldest = entry;
        } else {
            self.older.push_back(self.newest);
        }
        self.newest = entry;
    }

    #[inline(always)]
    pub fn drop_oldest(&mut self, count: usize) {
        if count > self.older.len() {
            self.older.clear();
            self.newest = Entry::default();
        } else {
            self.older.drain(..count);
        }
        self.oldest = *self.older.front().unwrap_or(&self.newest);
    }

    /// Changes the list in any other way.
    pub fn edit(&mut self, change: impl FnOnce(&mut VecDeque<Entry>)) {
        if self.newest.expiry > 0 {
            self.older.push_back(self.newest);
        }
        change(&mut self.older);
        self.newest = self.older.pop_back().unwrap_or_default();
        self.oldest = *self.older.front().unwrap_or(&self.newest);
    }

    pub fn release_spare_memory(&mut self) {
        if self.older.capacity() > 4 * self.older.len().max(4) {
            self.older.shrink_to(2 * self.older.len());
        }
    }

    #[inline(always)]
    pub fn heap_bytes(&self) -> usize {
        const ALLOCATOR_HEADER: usize = 16;
        match self.older.capacity() {
            0 => 0,
            capacity => capacity * size_of::<Entry>() + ALLOCATOR_HEADER,
        }
    }
}
