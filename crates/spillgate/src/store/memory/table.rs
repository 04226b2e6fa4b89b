//! A hash table keyed by digests.
//!
//! Not hashbrown, for two reasons. An entry lies at or just after a home that follows from its
//! digest alone, so its memory can be fetched together with its tag, or well ahead in a batch. And
//! the table grows by a third, where doubling would leave it half empty.

use std::mem;
use std::ops::{Range, RangeInclusive};

use super::block::{Block, CACHE_LINE, prefetch};

/// Tags compared at once. The first `GROUP` are repeated after the last, so a group never wraps.
const GROUP: usize = 8;
/// A table with fewer slots is in the cache anyway, or is seldom the one that has the key.
const STAYS_CACHED: usize = 128;
const ONES: u64 = u64::MAX / 255;
const EMPTY: u8 = 0;
const OCCUPIED: u8 = 0x80;

pub(super) trait Slot: Default {
    fn digest(&self) -> u64;
}

/// Linear probing, with a tag byte for each slot.
#[derive(Default)]
pub(super) struct Table<T> {
    block: Block<T>,
    len: usize,
}

/// The low bits of a digest choose the shard, and the high bits the home.
#[inline(always)]
fn tag(digest: u64) -> u8 {
    (digest >> 16) as u8 | OCCUPIED
}

/// The capacity in which `len` entries take up this percentage of the slots.
pub(super) fn capacity_for(len: usize, percent: usize) -> usize {
    if len == 0 {
        0
    } else {
        (len * 100).div_ceil(percent).max(GROUP)
    }
}

/// The memory of a table with this many slots, of this size.
pub(super) fn bytes_for(capacity: usize, slot_bytes: usize) -> usize {
    match capacity {
        0 => 0,
        _ => (capacity + GROUP).next_multiple_of(CACHE_LINE) + capacity * slot_bytes,
    }
}

impl<T: Slot> Table<T> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn capacity(&self) -> usize {
        self.block.get().1.len()
    }

    pub fn bytes(&self) -> usize {
        bytes_for(self.capacity(), size_of::<T>())
    }

    /// Past 80%, the runs of occupied slots get long.
    #[inline(always)]
    pub fn has_room_for(&self, more: usize) -> bool {
        (self.len + more) * 5 <= self.capacity() * 4
    }

    #[inline(always)]
    fn home(&self, digest: u64) -> usize {
        ((u128::from(digest) * self.capacity() as u128) >> 64) as usize
    }

    #[inline(always)]
    fn wrap(&self, index: usize) -> usize {
        if index >= self.capacity() {
            index - self.capacity()
        } else {
            index
        }
    }

    #[inline(always)]
    fn group(&self, index: usize) -> Option<u64> {
        let tags = self.block.get().0.get(index..index + GROUP)?;
        Some(u64::from_le_bytes(tags.try_into().ok()?))
    }

    #[inline(always)]
    pub fn is_large(&self) -> bool {
        self.capacity() > STAYS_CACHED
    }

    #[inline(always)]
    pub fn prefetch(&self, digest: u64) {
        if !self.is_large() {
            return;
        }
        let (tags, slots) = self.block.get();
        let home = self.home(digest);
        let slot = slots.as_ptr().wrapping_add(home).cast::<u8>();
        prefetch(tags.as_ptr().wrapping_add(home));
        prefetch(slot);
        prefetch(slot.wrapping_add(CACHE_LINE));
        if size_of::<T>() > CACHE_LINE {
            prefetch(slot.wrapping_add(2 * CACHE_LINE));
        }
    }

    #[inline(always)]
    pub fn find(&self, digest: u64) -> Option<usize> {
        let slots = self.block.get().1;
        let mut start = self.home(digest);
        loop {
            let group = self.group(start)?;
            let differences = group ^ (ONES * u64::from(tag(digest)));
            // The top bit of each matching byte. Masking with `group` rules out empty slots.
            let mut matches = differences.wrapping_sub(ONES) & !differences & group & (ONES << 7);
            while matches != 0 {
                let index = self.wrap(start + matches.trailing_zeros() as usize / 8);
                if size_of::<T>() > CACHE_LINE {
                    // Away from its home, its second line has not been asked for yet.
                    prefetch(
                        (&raw const slots[index])
                            .cast::<u8>()
                            .wrapping_add(CACHE_LINE),
                    );
                }
                if slots[index].digest() == digest {
                    return Some(index);
                }
                matches &= matches - 1;
            }
            if !group & (ONES << 7) != 0 {
                return None;
            }
            start = self.wrap(start + GROUP);
        }
    }

    /// The entry in this slot, if there is one.
    #[inline(always)]
    pub fn get(&self, index: usize) -> Option<&T> {
        let (tags, slots) = self.block.get();
        slots.get(index).filter(|_| tags[index] != EMPTY)
    }

    /// The entry at an index from [`Table::find`].
    #[inline(always)]
    pub fn at(&mut self, index: usize) -> &mut T {
        &mut self.block.get_mut().1[index]
    }

    /// Adds an entry whose digest is not in the table, which must have room.
    #[inline(always)]
    pub fn insert(&mut self, entry: T) {
        assert!(self.len < self.capacity());
        let mut start = self.home(entry.digest());
        let index = loop {
            let empty = !self.group(start).unwrap_or_default() & (ONES << 7);
            if empty != 0 {
                break self.wrap(start + empty.trailing_zeros() as usize / 8);
            }
            start = self.wrap(start + GROUP);
        };
        self.set_tag(index, tag(entry.digest()));
        *self.at(index) = entry;
        self.len += 1;
    }

    /// Takes an entry out and closes the gap, so that there are no tombstones.
    pub fn remove(&mut self, mut gap: usize) -> T {
        let removed = mem::take(self.at(gap));
        let mut next = self.wrap(gap + 1);
        while let Some(digest) = self.get(next).map(T::digest) {
            let steps_from = |from: usize| self.wrap(next + self.capacity() - from);
            if steps_from(self.home(digest)) >= steps_from(gap) {
                self.block.get_mut().1.swap(gap, next);
                self.set_tag(gap, tag(digest));
                gap = next;
            }
            next = self.wrap(next + 1);
        }
        self.set_tag(gap, EMPTY);
        self.len -= 1;
        removed
    }

    #[inline(always)]
    fn set_tag(&mut self, index: usize, tag: u8) {
        let (tags, slots) = self.block.get_mut();
        tags[index] = tag;
        if index < GROUP {
            tags[slots.len() + index] = tag;
        }
    }

    /// Removes the entries that `keep` refuses.
    #[inline]
    pub fn retain(&mut self, mut keep: impl FnMut(&mut T) -> bool) {
        // Backwards from an empty slot, so that closing a gap moves only entries that are staying.
        let empty = self
            .block
            .get()
            .0
            .iter()
            .position(|tag| *tag == EMPTY)
            .unwrap_or(0);
        for run in [0..empty, empty..self.capacity()] {
            for start in run.clone().step_by(64).rev() {
                let mut occupied = self.occupied(start..run.end.min(start + 64));
                while let Some(bit) = occupied.checked_ilog2() {
                    occupied ^= 1 << bit;
                    if !keep(self.at(start + bit as usize)) {
                        self.remove(start + bit as usize);
                    }
                }
            }
        }
    }

    /// A bit for each of up to 64 slots. Walking these spares a pass over the table an
    /// unpredictable branch at every slot.
    #[inline(always)]
    fn occupied(&self, slots: Range<usize>) -> u64 {
        let tags = self.block.get().0[slots].iter();
        tags.rev()
            .fold(0, |bits, tag| bits << 1 | u64::from(tag >> 7))
    }

    /// The entries in every `stride`th slot.
    pub fn sample(&self, stride: usize) -> impl Iterator<Item = &T> {
        (0..self.capacity())
            .step_by(stride)
            .filter_map(|index| self.get(index))
    }

    /// The entries whose digests are in this range. Unlike a range of slots, it means the same
    /// after any change to the table.
    pub fn within(&self, digests: RangeInclusive<u64>) -> impl Iterator<Item = &T> {
        let (first, last) = (self.home(*digests.start()), self.home(*digests.end()));
        (first..first + self.capacity())
            .map(|index| (index, self.get(self.wrap(index))))
            .take_while(move |(index, entry)| *index <= last || entry.is_some())
            .filter_map(move |(_, entry)| entry.filter(|entry| digests.contains(&entry.digest())))
    }

    /// Moves to a new block. Homes keep their order, so both blocks are walked front to back.
    pub fn resize(&mut self, capacity: usize, visit: impl Fn(&mut T)) {
        let block = match capacity {
            0 => Block::default(),
            _ => Block::new(capacity + GROUP, capacity),
        };
        let mut old = mem::replace(self, Self { block, len: 0 });
        for start in (0..old.capacity()).step_by(64) {
            let mut occupied = old.occupied(start..old.capacity().min(start + 64));
            while occupied != 0 {
                let mut entry = mem::take(old.at(start + occupied.trailing_zeros() as usize));
                visit(&mut entry);
                self.insert(entry);
                occupied &= occupied - 1;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// Owns heap memory, so that a slot dropped twice or never shows under a leak checker.
    #[derive(Default)]
    struct Boxed(Box<u64>);

    impl Slot for Boxed {
        fn digest(&self) -> u64 {
            *self.0
        }
    }

    #[test]
    fn agrees_with_a_set() {
        for seed in 0..40 {
            let mut random = fastrand::Rng::with_seed(seed);
            // Few tags, and half the homes at the very end, to force long runs that wrap.
            let digests: Vec<u64> = (0..300)
                .map(|n| random.u64(..) & !0x7c_0000 | if n % 2 == 0 { 0xff << 56 } else { 0 })
                .collect();
            let (mut table, mut model) = (Table::<Boxed>::default(), BTreeSet::new());
            for _ in 0..2000 {
                let digest = digests[random.usize(..digests.len())];
                let found = table.find(digest);
                assert_eq!(found.is_some(), model.contains(&digest), "seed {seed}");
                if let Some(index) = found {
                    assert_eq!(table.remove(index).digest(), digest);
                    model.remove(&digest);
                } else {
                    if !table.has_room_for(1) {
                        table.resize(capacity_for(table.len() + 1, 70), |_| ());
                    }
                    table.insert(Boxed(Box::new(digest)));
                    model.insert(digest);
                }
                if random.u8(..) == 0 {
                    table.retain(|entry| entry.digest() % 3 != 0);
                    model.retain(|digest| digest % 3 != 0);
                }
                assert_eq!(table.len(), model.len());
            }
            for pair in digests.chunks(2).chain([&[0, u64::MAX][..]]) {
                let range = pair[0].min(pair[1])..=pair[0].max(pair[1]);
                let mut found = Vec::from_iter(table.within(range.clone()).map(Slot::digest));
                found.sort_unstable();
                assert!(found.iter().eq(model.range(range)), "seed {seed}");
            }
            assert_eq!(
                table.sample(1).map(Slot::digest).collect::<BTreeSet<_>>(),
                model
            );
        }
    }
}
