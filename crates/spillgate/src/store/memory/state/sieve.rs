//! Choosing the saved keys that stay out of a store with a smaller cap.

use std::collections::BTreeMap;

/// For each limit, by its index, the bytes that its keys take at each worth.
pub(super) type Holdings = BTreeMap<u16, BTreeMap<u32, usize>>;

/// Passes the records of most worth under each limit. The default passes all.
#[derive(Clone, Default)]
pub(super) struct Sieve(BTreeMap<u16, Threshold>);

#[derive(Clone, Copy)]
struct Threshold {
    /// Records of less worth stay out, and of just this worth, a share of the bytes.
    worth: u32,
    share_passed: f64,
    /// The bytes that may still pass, of those seen so far at that worth.
    credit: f64,
}

impl Sieve {
    /// Each limit gets an equal part of the `allowance`, and what it does not need goes to the
    /// others. So a flood that was saved pushes out no other limit's keys.
    pub fn passing(mut allowance: usize, holdings: &Holdings) -> Self {
        let total = |(index, by_worth): (&u16, &BTreeMap<_, _>)| (by_worth.values().sum(), *index);
        let mut limits: Vec<(usize, u16)> = holdings.iter().map(total).collect();
        limits.sort_unstable();
        let mut sieve = Self::default();
        for (served, (bytes, index)) in limits.iter().enumerate() {
            let part = (allowance / (limits.len() - served)).min(*bytes);
            allowance -= part;
            let threshold = Threshold::passing(part, &holdings[index]);
            sieve.0.extend(threshold.map(|it| (*index, it)));
        }
        sieve
    }

    #[inline]
    pub fn passes(&mut self, index: u16, worth: u32, bytes: usize) -> bool {
        (self.0.get_mut(&index)).is_none_or(|threshold| threshold.passes(worth, bytes as f64))
    }
}

impl Threshold {
    /// `None` if all fit.
    fn passing(mut allowance: usize, bytes_by_worth: &BTreeMap<u32, usize>) -> Option<Self> {
        for (worth, bytes) in bytes_by_worth.iter().rev() {
            let Some(left) = allowance.checked_sub(*bytes) else {
                return Some(Self {
                    worth: *worth,
                    share_passed: allowance as f64 / *bytes as f64,
                    credit: 0.0,
                });
            };
            allowance = left;
        }
        None
    }

    fn passes(&mut self, worth: u32, bytes: f64) -> bool {
        if worth != self.worth {
            return worth > self.worth;
        }
        self.credit += bytes * self.share_passed;
        let passes = self.credit >= bytes;
        if passes {
            self.credit -= bytes;
        }
        passes
    }
}
