//! Keeping the store within its cap: growing tables, dropping idle keys, evicting live ones.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

use super::catalogue::Catalogue;
use super::payers::Payers;
use super::rank::{Cut, Judge, Sample, cap_age};
use super::record::{Full, Record, State};
use super::shard::{LockedShard, Shard};
use super::table::Table;
use crate::algorithm::Ledger;

/// A shard's epoch advances this often while as many new keys arrive as it holds.
pub(super) const EPOCHS_PER_TURNOVER: usize = 32;

/// A table smaller than this is kept half empty: it costs little, and lookups are quicker.
const SMALL_TABLE: usize = 4096;

/// The percentage of a table's slots that are in use when memory is short.
const TIGHT: usize = 76;

/// The store's budget of bytes.
pub(super) struct Room {
    /// Less than the cap, by enough for a table and its successor to exist side by side.
    pub budget: usize,
    /// The budget of one shard, if all were equal.
    share: usize,
    /// Kept apart from `used`, which changes far more often, since every decision reads it.
    over_budget: AtomicBool,
    used: crossbeam_utils::CachePadded<AtomicUsize>,
    evictions: AtomicU64,
    pub catalogue: Catalogue,
}

impl Room {
    pub fn new(max_bytes: usize, shards: usize) -> Self {
        let budget = max_bytes - max_bytes / shards * 2;
        Self {
            budget,
            share: budget / shards,
            over_budget: AtomicBool::new(false),
            used: AtomicUsize::new(shards * size_of::<LockedShard>()).into(),
            evictions: AtomicU64::new(0),
            catalogue: Catalogue::default(),
        }
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub fn evictions(&self) -> u64 {
        self.evictions.load(Relaxed)
    }

    /// Whether one key's ledger takes so much that it would push out all the others.
    pub fn is_too_long(&self, ledger: &Ledger) -> bool {
        ledger.heap_bytes() > self.budget / 4
    }

    /// Notes that something of `before` bytes now takes `after`.
    pub fn account(&self, before: usize, after: usize) {
        if before != after {
            let change = after.wrapping_sub(before);
            if self.used.fetch_add(change, Relaxed).wrapping_add(change) > self.budget {
                self.over_budget.store(true, Relaxed);
            }
        }
    }

    #[inline(never)]
    pub fn ledger_resized(&self, record: &mut Full, before: usize) {
        // Evicting it would forgive it.
        if let State::Ledger(ledger) = &mut record.state
            && self.is_too_long(ledger)
        {
            ledger.halve();
        }
        self.account(before, record.heap_bytes());
    }

    /// Makes room for one more record in one of the shard's tables.
    #[inline(always)]
    pub fn make<T: Record>(
        &self,
        shard: &mut Shard,
        table: fn(&mut Shard) -> &mut Table<T>,
        now: u64,
    ) {
        if !table(shard).has_room_for(1) {
            self.grow_or_evict(shard, table, now);
        }
    }

    #[cold]
    fn grow_or_evict<T: Record>(
        &self,
        shard: &mut Shard,
        table: fn(&mut Shard) -> &mut Table<T>,
        now: u64,
    ) {
        while !self.try_to_grow(shard, table, now) {
            let before = (table(shard).len(), shard.len());
            let samples = self.sample(shard, sample_size(shard), now);
            self.drop_keys(shard, now, Cut::new(&samples, &Payers::among(&samples)));
            // If the victims were mostly in the other table, hand its memory on to this one.
            if (before.0 - table(shard).len()) * 4 < before.1 - shard.len() {
                self.tighten(shard);
            }
            if table(shard).has_room_for(1) {
                return;
            }
        }
    }

    fn try_to_grow<T: Record>(
        &self,
        shard: &mut Shard,
        table: fn(&mut Shard) -> &mut Table<T>,
        now: u64,
    ) -> bool {
        let (needed, bytes) = (table(shard).len() + 1, table(shard).bytes());
        // A table well short of its share grows even so, and `relieve` finds the bytes elsewhere.
        let fits = |capacity: &usize| {
            bytes < self.share / 2
                || self.used() + Table::<T>::bytes_for(*capacity) - bytes <= self.budget
        };
        let sizes = [
            roomy_capacity::<T>(needed),
            Table::<T>::capacity_for(needed, TIGHT),
        ];
        let Some(capacity) = sizes.into_iter().find(fits) else {
            return false;
        };

        let epoch = shard.epoch;
        let has_idle_keys = self.judge(shard, now, |judge, shard| {
            let mut sample = table(shard).sample(needed.div_ceil(64));
            sample.any(|record| judge.is_forgettable(record))
        });
        if has_idle_keys {
            self.drop_keys(shard, now, None);
        }
        if !table(shard).has_room_for(needed / 8 + 1) {
            self.resize(table(shard), capacity, epoch);
        }
        true
    }

    /// Evicts until the store is within its budget. Call it with no shard locked.
    #[inline(always)]
    pub fn relieve(&self, shards: &[LockedShard], now: u64) {
        if self.over_budget.load(Relaxed) {
            self.evict_to_budget(shards, now);
        }
    }

    #[cold]
    fn evict_to_budget(&self, shards: &[LockedShard], now: u64) {
        self.over_budget.store(false, Relaxed);
        while self.used() > self.budget {
            let samples = shards.iter().map(|it| self.sample(&mut it.lock(), 32, now));
            let samples = Vec::from_iter(samples);
            // By all shards together: where a few keys take most of the memory, many shards have none.
            let payers = Payers::among(samples.iter().flatten());
            // The shard whose cheapest keys are cheapest, so that a blocked client who is alone in
            // its shard is not the one to go.
            let cuts = shards.iter().zip(&samples);
            let cuts =
                cuts.filter_map(|(shard, samples)| Some((shard, Cut::new(samples, &payers)?)));
            let Some((cheapest, rough_cut)) = cuts.min_by_key(|(_, cut)| cut.harm()) else {
                return shards
                    .iter()
                    .for_each(|shard| self.tighten(&mut shard.lock()));
            };
            let mut shard = cheapest.lock();
            let size = sample_size(&shard);
            let cut = Cut::new(&self.sample(&mut shard, size, now), &payers);
            self.drop_keys(&mut shard, now, cut.or(Some(rough_cut)));
            self.tighten(&mut shard);
        }
    }

    /// Forgets idle keys, and gives back the memory that they took.
    pub fn sweep(&self, shard: &mut Shard, now: u64) {
        if shard.brief.capacity() + shard.full.capacity() > 0 {
            self.drop_keys(shard, now, None);
            self.shrink_if_sparse(&mut shard.brief, shard.epoch);
            self.shrink_if_sparse(&mut shard.full, shard.epoch);
        }
    }

    fn judge<R>(
        &self,
        shard: &mut Shard,
        now: u64,
        ask: impl FnOnce(Judge<'_>, &mut Shard) -> R,
    ) -> R {
        (self.catalogue)
            .with_limits(|limits| ask(Judge::new(limits, shard.epoch, shard.times(now)), shard))
    }

    fn sample(&self, shard: &mut Shard, count: usize, now: u64) -> Vec<Sample> {
        self.judge(shard, now, |judge, shard| judge.sample(shard, count))
    }

    /// Drops expired keys, and those that the cut takes.
    fn drop_keys(&self, shard: &mut Shard, now: u64, cut: Option<Cut<'_>>) {
        self.judge(shard, now, |judge, shard| {
            self.drop_from(&mut shard.brief, &judge, cut);
            self.drop_from(&mut shard.full, &judge, cut);
        });
    }

    fn drop_from<T: Record>(&self, table: &mut Table<T>, judge: &Judge<'_>, cut: Option<Cut<'_>>) {
        let (mut freed, mut evicted) = (0, 0);
        table.retain(|record| {
            let (keep, live) = judge.spares(record, cut);
            freed += record.heap_bytes();
            if keep {
                record.release_spare_memory();
                freed -= record.heap_bytes();
            }
            evicted += u64::from(live && !keep);
            keep
        });
        self.account(freed, 0);
        self.evictions.fetch_add(evicted, Relaxed);
    }

    fn shrink_if_sparse<T: Record>(&self, table: &mut Table<T>, epoch: u8) {
        let roomy = roomy_capacity::<T>(table.len());
        if roomy * 2 < table.capacity() {
            self.resize(table, roomy, epoch);
        }
    }

    fn tighten(&self, shard: &mut Shard) {
        fn tighten<T: Record>(room: &Room, table: &mut Table<T>, epoch: u8) {
            let tight = Table::<T>::capacity_for(table.len(), TIGHT);
            if tight < table.capacity() {
                room.resize(table, tight, epoch);
            }
        }
        tighten(self, &mut shard.brief, shard.epoch);
        tighten(self, &mut shard.full, shard.epoch);
    }

    pub fn resize<T: Record>(&self, table: &mut Table<T>, capacity: usize, epoch: u8) {
        let before = table.bytes();
        table.resize(capacity, |record| cap_age(record, epoch));
        self.account(before, table.bytes());
    }
}

/// The keys of each table by which a shard's victims are chosen.
fn sample_size(shard: &Shard) -> usize {
    (shard.len() / 4).clamp(512, 2048)
}

fn roomy_capacity<T: Record>(len: usize) -> usize {
    Table::<T>::capacity_for(len, if len < SMALL_TABLE { 45 } else { 60 })
}
