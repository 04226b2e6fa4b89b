//! The store digests of recent keys, since working one out costs more than a leased check.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const MOST_SETS: usize = 1 << 15;

/// Maps a key's in-process digest to its store digest, with no lock.
pub(super) struct Digests(Box<[Set]>);

#[derive(Default)]
#[repr(align(64))]
struct Set([Slot; 2]);

/// The halves of the store digest, and both XORed with the in-process digest. A read that races a
/// write fails that test, as surely as two keys' digests differ.
#[derive(Default)]
struct Slot([AtomicU64; 3]);

impl Slot {
    #[inline(always)]
    fn read(&self) -> (u64, u128) {
        let [high, low, check] = [0, 1, 2].map(|word| self.0[word].load(Relaxed));
        (high ^ low ^ check, u128::from(high) << 64 | u128::from(low))
    }

    fn write(&self, (quick, digest): (u64, u128)) {
        let (high, low) = ((digest >> 64) as u64, digest as u64);
        for (word, value) in self.0.iter().zip([high, low, high ^ low ^ quick]) {
            word.store(value, Relaxed);
        }
    }
}

impl Digests {
    pub fn new(budget: usize) -> Self {
        let sets = 1usize << (budget / size_of::<Set>()).clamp(1, MOST_SETS).ilog2();
        Self((0..sets).map(|_| Set::default()).collect())
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&*self.0)
    }

    #[inline(always)]
    pub fn get_or(&self, quick: u64, work_out: impl FnOnce() -> u128) -> u128 {
        let set = &self.0[quick as usize & (self.0.len() - 1)];
        for slot in &set.0 {
            let (known, digest) = slot.read();
            if known == quick {
                return digest;
            }
        }
        set.fill(quick, work_out)
    }
}

impl Set {
    #[cold]
    #[inline(never)]
    fn fill(&self, quick: u64, work_out: impl FnOnce() -> u128) -> u128 {
        let digest = work_out();
        self.0[1].write(self.0[0].read());
        self.0[0].write((quick, digest));
        digest
    }
}
