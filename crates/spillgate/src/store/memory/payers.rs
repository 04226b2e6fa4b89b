//! Which limits give up keys when the store is full.

use std::cmp::Reverse;

use super::rank::{JUST_USED, Sample};
use super::record::MAX_INDEX;

/// A set of limits, by their indices in the catalogue.
pub(super) struct Payers([u64; (MAX_INDEX + 1) / 64]);

/// What the live keys of one limit add up to, in a sample.
#[derive(Default)]
struct Holding {
    index: u16,
    bytes: usize,
    bytes_just_used: usize,
    /// By one of its keys, on average.
    forgiven: f32,
}

impl Payers {
    /// The limits that hold the most memory are liable, so no flood can squeeze a smaller one,
    /// whatever its keys would forgive. So is a busy limit that holds a third as much as the
    /// largest, or its flood would take half the store from keys that forgive more. Of these, the
    /// ones whose keys forgive least pay.
    pub fn among<'a>(samples: impl IntoIterator<Item = &'a Sample>) -> Self {
        let mut holdings = holdings(samples);
        holdings.sort_unstable_by_key(|it| Reverse(it.bytes));
        let largest = holdings.first().map_or(0, |it| it.bytes);
        let all: usize = holdings.iter().map(|it| it.bytes).sum();
        let just_used: usize = holdings.iter().map(|it| it.bytes_just_used).sum();

        // Where there are many small limits, it takes several to make a batch of victims.
        let mut larger = 0;
        holdings.retain(|it| {
            let is_large = larger < all.div_ceil(4);
            larger += it.bytes;
            let is_busy =
                it.bytes_just_used as f32 * all as f32 > just_used as f32 * it.bytes as f32;
            is_large || (is_busy && it.bytes >= largest / 3)
        });
        holdings.sort_by(|a, b| a.forgiven.total_cmp(&b.forgiven));

        let (mut payers, mut cheaper) = (Self([0; _]), 0);
        for Holding { index, bytes, .. } in holdings {
            if cheaper < all.div_ceil(8) {
                payers.0[usize::from(index) / 64] |= 1 << (index % 64);
            }
            cheaper += bytes;
        }
        payers
    }

    #[inline(always)]
    pub fn contains(&self, index: u16) -> bool {
        self.0[usize::from(index) / 64] >> (index % 64) & 1 != 0
    }
}

fn holdings<'a>(samples: impl IntoIterator<Item = &'a Sample>) -> Vec<Holding> {
    let mut live = Vec::from_iter(samples.into_iter().filter(|it| it.standing.is_live()));
    live.sort_unstable_by_key(|it| it.standing.index);
    let by_limit = live.chunk_by(|a, b| a.standing.index == b.standing.index);
    let add_up = |keys: &[&Sample]| {
        let mut holding = Holding::default();
        for Sample { standing, bytes } in keys {
            holding.index = standing.index;
            holding.bytes += bytes;
            holding.bytes_just_used += if standing.age < JUST_USED { *bytes } else { 0 };
            holding.forgiven += standing.forgiven / keys.len() as f32;
        }
        holding
    };
    by_limit.map(add_up).collect()
}
