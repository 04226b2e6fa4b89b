//! Copying a store out while it goes on deciding.
//!
//! A shard is locked for one short range of digests at a time. Whatever happens to its tables in
//! between, a key stays in the same range, so it is saved exactly once.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::ops::RangeInclusive;
use std::thread;

use super::super::MemoryStore;
use super::super::compact::Compact;
use super::super::record::{MAX_CATALOGUED, Record, State};
use super::super::shard::Shard;
use super::super::table::Slot;
use super::super::wall::Times;
use super::envelope::{Header, Writer};
use super::format::{Encoder, UNNUMBERED};
use crate::Limit;
use crate::algorithm::{Ledger, One};

/// The slots of each table that are read under one lock.
const SLOTS_AT_ONCE: usize = 512;
/// The bytes of ledger entries that are, unless a single key has more.
const HEAP_AT_ONCE: usize = 32 << 10;
const BLOCK_BYTES: usize = 256 << 10;

impl MemoryStore {
    /// Writes all usage to `out`, for [`load`](crate::MemoryStoreBuilder::load), and returns the
    /// number of bytes. Decisions go on meanwhile; those made before the call are all included.
    ///
    /// It writes digests, never keys. But it writes their seed too, so whoever can read the bytes
    /// can test a guess at a key. [`StateFile`](crate::StateFile) keeps them in a private file.
    pub fn save(&self, out: impl Write) -> io::Result<u64> {
        let (steady, wall) = self.0.clock.now_and_wall();
        let header = Header {
            seed: self.0.digester.to_words(),
            saved_at: wall,
            has_marks: (self.0.shards.iter()).any(|shard| shard.lock().has_had_marks),
        };
        let mut out = Writer::start(out, &header)?;
        let mut copier = Copier {
            records: Encoder::new(2 * BLOCK_BYTES),
            saved_at: Times { steady, wall },
            numbers: vec![UNNUMBERED; MAX_CATALOGUED],
            copies_marks: header.has_marks,
        };
        // The shards take turns, so that a decision that waits for one gets it.
        let mut unfinished: VecDeque<_> = self.0.shards.iter().map(|shard| (shard, 0)).collect();
        while let Some((locked, from)) = unfinished.pop_front() {
            let mut shard = locked.lock();
            self.0.follow_wall(&mut shard, steady);
            let digests = short_range(&shard, from);
            unfinished.extend(digests.end().checked_add(1).map(|next| (locked, next)));
            (self.0.room.catalogue).with_limits(|limits| copier.copy(&shard, digests, limits));
            drop(shard);

            let bytes = &mut copier.records.bytes;
            if bytes.len() >= BLOCK_BYTES || (unfinished.is_empty() && !bytes.is_empty()) {
                out.block(bytes)?;
                bytes.clear();
                // So that a busy machine less often takes the core away while a shard is locked.
                thread::yield_now();
            }
        }
        out.finish()
    }

    /// A number that stays the same for as long as nothing is charged, refunded or reset, and
    /// the wall clock is not set.
    pub(super) fn changes(&self) -> u32 {
        let each = self.0.shards.iter().map(|shard| shard.lock().changes);
        each.fold(0, u32::wrapping_add)
    }
}

fn short_range(shard: &Shard, from: u64) -> RangeInclusive<u64> {
    let slots = shard.tables.most_slots();
    let mut span = u64::MAX / slots.div_ceil(SLOTS_AT_ONCE).max(1) as u64;
    loop {
        let digests = from..=from.saturating_add(span);
        let records = shard.tables.full.within(digests.clone());
        let (keys, heap) = records.fold((0, 0), |(keys, heap), record| {
            (keys + 1, heap + record.heap_bytes())
        });
        if keys <= 1 || heap <= HEAP_AT_ONCE {
            return digests;
        }
        span /= 2;
    }
}

struct Copier {
    records: Encoder,
    saved_at: Times,
    /// For each limit in the catalogue, its number in the file, once a key has needed it.
    numbers: Vec<u64>,
    copies_marks: bool,
}

impl Copier {
    fn copy(&mut self, shard: &Shard, digests: RangeInclusive<u64>, catalogue: &[Limit]) {
        let out = &mut self.records;
        let mut number_of = |index: usize, out: &mut Encoder| {
            if self.numbers[index] == UNNUMBERED {
                self.numbers[index] = out.define(&catalogue[index]);
            }
            self.numbers[index]
        };
        for record in shard.tables.brief.within(digests.clone()) {
            let (digest, index) = (record.digest(), record.limit_index());
            let (limit, number) = (&catalogue[index], number_of(index, out));
            out.saved_at = self.saved_at.on(limit.follows_wall());
            if limit.algorithm.is_bucket() {
                out.meter(digest, number, limit, &record.unpack(limit));
            } else {
                let ledger: Ledger<One> = record.unpack(limit);
                out.ledger(digest, number, limit.capacity, &ledger);
            }
        }
        let (tables, range) = (&shard.tables, || digests.clone());
        let compacts = (tables.small.within(range()).map(|it| it as &Compact))
            .chain(tables.medium.within(range()).map(|it| it as &Compact));
        out.saved_at = self.saved_at.steady;
        for compact in compacts {
            let (digest, index) = (compact.digest, compact.stamp.limit_index());
            let (limit, number) = (&catalogue[index], number_of(index, out));
            out.ledger(digest, number, limit.capacity, &compact.unpacked());
        }
        for record in shard.tables.full.within(digests) {
            out.saved_at = self.saved_at.on(record.follows_wall());
            match &record.state {
                State::Meter(boxed) => {
                    out.meter(record.digest, UNNUMBERED, &boxed.1, &boxed.0);
                    if self.copies_marks && record.has_marks() {
                        out.marks(&boxed.2);
                    }
                }
                State::Ledger(ledger) => {
                    // The number keeps its share of a full store. But a numbered fixed window is
                    // taken to have no booked turn.
                    let number = match record.limit_index() {
                        index if index < catalogue.len() && !record.follows_wall() => {
                            number_of(index, out)
                        }
                        _ => UNNUMBERED,
                    };
                    out.ledger(record.digest, number, record.capacity(), ledger);
                }
            }
        }
    }
}
