//! Making a store from saved state.
//!
//! Keys are saved in the order of their digests, which would pile them up at one end of a table
//! that is still growing. So they are counted first, and each table is made at its final size.

use std::io::{self, Read, Seek};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::super::digest::Digester;
use super::super::record::{Brief, Full, MAX_CATALOGUED, Record, State, Terms};
use super::super::room::Room;
use super::super::table::{Slot, Table};
use super::super::{MemoryStore, MemoryStoreBuilder};
use super::damaged;
use super::envelope::Reader;
use super::format::{Decoder, Saved, Usage};
use crate::algorithm::Machine;
use crate::{Algorithm, Limit};

/// Percentages of the tables' slots to fill; the first that fits the cap is taken.
const FILLS: [usize; 3] = [60, 70, FULLEST];
const FULLEST: usize = 80;

/// What was made of saved state. A key counts once for each limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Restored {
    /// Keys now in the store.
    pub keys: usize,
    /// Keys left out because their usage no longer counts.
    pub expired: usize,
    /// Keys left out because the cap is now too small: those that had used least of their limit.
    pub evicted: usize,
    /// When the state was saved, on the clock of the store that saved it.
    pub saved_at: SystemTime,
}

impl MemoryStoreBuilder {
    /// Makes the store, with the usage that [`MemoryStore::save`] wrote, and under its seed.
    /// `saved` is read more than once, from its start to its end.
    ///
    /// Limiters find their usage by name, algorithm and period. Usage that no limiter asks for
    /// expires as it would have.
    ///
    /// ```
    /// # use std::io::Cursor;
    /// # use spillgate::{Limit, MemoryStore, Rate};
    /// let daily = Limit::sliding_log(Rate::per_day(1));
    /// let (store, mut saved) = (MemoryStore::new(), Vec::new());
    /// assert!(store.limiter("trial", daily).check("alice").is_allowed());
    /// store.save(&mut saved)?;
    ///
    /// let (store, restored) = MemoryStore::builder().load(Cursor::new(saved))?;
    /// assert_eq!(restored.keys, 1);
    /// assert!(!store.limiter("trial", daily).check("alice").is_allowed());
    /// # Ok::<(), std::io::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`InvalidData`](io::ErrorKind::InvalidData) if the state is damaged,
    /// [`Unsupported`](io::ErrorKind::Unsupported) if a newer release saved it, or the reader's own.
    pub fn load(self, saved: impl Read + Seek) -> io::Result<(MemoryStore, Restored)> {
        let reader = Reader::open(saved)?;
        let saved_at = UNIX_EPOCH.checked_add(Duration::from_micros(reader.header.saved_at));
        let saved_at = saved_at.ok_or_else(malformed)?;
        let store = self.unswept(Digester::from_words(reader.header.seed));
        let now = store.0.clock.now();
        let mut loader = Loader {
            reader,
            store: &store,
            now,
        };

        let (room, mut sieve) = (&store.0.room, Sieve::default());
        let spare = room.budget.saturating_sub(room.used());
        let mut census = loader.count(sieve)?;
        let (live, expired) = (census.keys(), census.expired);
        if census.bytes(FULLEST) > spare {
            sieve = Sieve::passing(spare, &census.bytes_by_worth);
            census = loader.count(sieve)?;
        }
        let fill = FILLS.into_iter().find(|fill| census.bytes(*fill) <= spare);
        loader.insert(sieve, &census, fill.unwrap_or(FULLEST))?;
        room.relieve(&store.0.shards, now);

        let keys = store.stats().keys;
        let restored = Restored {
            keys,
            expired,
            evicted: live.saturating_sub(keys),
            saved_at,
        };
        store.start_sweeping();
        Ok((store, restored))
    }
}

fn malformed() -> io::Error {
    damaged("it is damaged: it holds a record that no store could have saved")
}

struct Loader<'a, R> {
    reader: Reader<R>,
    store: &'a MemoryStore,
    now: u64,
}

impl<R: Read + Seek> Loader<'_, R> {
    fn count(&mut self, sieve: Sieve) -> io::Result<Census> {
        let store = self.store;
        let mut census = Census {
            shards: vec![(0, 0); store.0.shards.len()],
            heap: 0,
            bytes_by_worth: vec![0; EXHAUSTED + 1],
            expired: 0,
        };
        census.expired = self.each_record(sieve, |record, worth| {
            let (brief, full) = &mut census.shards[store.shard_index(record.digest())];
            match &record {
                Either::Brief(_) => *brief += 1,
                Either::Full(record) => {
                    *full += 1;
                    census.heap += record.heap_bytes();
                }
            }
            census.bytes_by_worth[worth] += record.bytes();
            Ok(())
        })?;
        Ok(census)
    }

    fn insert(&mut self, sieve: Sieve, census: &Census, fill: usize) -> io::Result<()> {
        let (store, room, now) = (self.store, &self.store.0.room, self.now);
        let mut shards = Vec::from_iter(store.0.shards.iter().map(|shard| shard.lock()));
        for (shard, (brief, full)) in shards.iter_mut().zip(&census.shards) {
            room.resize(&mut shard.brief, slots_for(*brief, fill), 0);
            room.resize(&mut shard.full, slots_for(*full, fill), 0);
        }
        self.each_record(sieve, |record, _| {
            let digest = record.digest();
            let shard = &mut *shards[store.shard_index(digest)];
            if shard.brief.find(digest).is_some() || shard.full.find(digest).is_some() {
                return Err(malformed());
            }
            match record {
                Either::Brief(record) => shard.add_brief(record, now, room),
                Either::Full(record) => shard.add_full(record, now, room),
            }
            Ok(())
        })?;
        Ok(())
    }

    /// Visits each live record that passes the sieve, with its worth. Returns how many had expired.
    fn each_record(
        &mut self,
        mut sieve: Sieve,
        mut visit: impl FnMut(Either, usize) -> io::Result<()>,
    ) -> io::Result<usize> {
        let (saved_at, room) = (self.reader.header.saved_at, &self.store.0.room);
        let (mut limits, mut expired) = (Vec::new(), 0);
        // Only limits with live keys enter the catalogue, or those of old policies would fill it.
        let mut catalogued: Vec<Option<Terms>> = vec![None; MAX_CATALOGUED + 1];
        self.reader.blocks(|bytes| {
            let mut decoder = Decoder {
                bytes,
                saved_at,
                limits: &mut limits,
            };
            while !decoder.bytes.is_empty() {
                let saved = decoder.key().ok_or_else(malformed)?;
                let Some(worth) = worth(&saved.usage, self.now) else {
                    expired += 1;
                    continue;
                };
                let terms = saved.numbered.and_then(|(number, limit)| {
                    let limit = with_saved_expiry(limit, &saved.usage);
                    let terms = catalogued.get_mut(number)?;
                    if terms.is_none_or(|terms| terms.limit != limit) {
                        *terms = Some(Terms {
                            limit,
                            // It is part of the digest already.
                            identity: 0,
                            index: room.index_of(limit),
                        });
                    }
                    *terms
                });
                let record = Either::new(saved, terms, room);
                if sieve.passes(worth, record.bytes()) {
                    visit(record, worth)?;
                }
            }
            Ok(())
        })?;
        Ok(expired)
    }
}

/// A brief record takes its expiry from its limit, but a calendar window is saved without its time
/// zone. Until the key is next used, one window from 1970 to the saved expiry stands in for it.
#[inline]
fn with_saved_expiry(mut limit: Limit, usage: &Usage) -> Limit {
    if let Usage::Ledger { ledger, .. } = usage
        && limit.algorithm == Algorithm::FixedWindow
        && ledger.as_single(&limit).is_none()
        && let Some((expiry, _)) = ledger.counts().next()
    {
        limit.rate.period = expiry;
    }
    limit
}

enum Either {
    Brief(Brief),
    Full(Full),
}

impl Either {
    #[inline]
    fn new(Saved { digest, usage, .. }: Saved, terms: Option<Terms>, room: &Room) -> Self {
        let brief = terms.and_then(|terms| match &usage {
            Usage::Meter { marks, .. } if !marks.list().is_empty() => None,
            Usage::Meter { meter, .. } => Brief::pack(meter, digest, &terms, 0),
            Usage::Ledger { ledger, .. } => Brief::pack(ledger, digest, &terms, 0),
        });
        if let Some(brief) = brief {
            return Self::Brief(brief);
        }
        let (state, capacity) = match usage {
            Usage::Meter {
                meter,
                limit,
                marks,
            } => (
                State::Meter(Box::new((meter, limit, marks))),
                limit.capacity,
            ),
            Usage::Ledger {
                mut ledger,
                capacity,
            } => {
                while room.is_too_long(&ledger) {
                    ledger.halve();
                }
                (State::Ledger(ledger), capacity)
            }
        };
        Self::Full(Full::with_capacity(state, digest, capacity))
    }

    fn digest(&self) -> u64 {
        match self {
            Self::Brief(record) => record.digest(),
            Self::Full(record) => record.digest(),
        }
    }

    /// What it takes in the fullest of tables, with its tag.
    fn bytes(&self) -> usize {
        let in_table = |size: usize| ((size + 1) * 100).div_ceil(FULLEST);
        match self {
            Self::Brief(record) => in_table(size_of_val(record)),
            Self::Full(record) => in_table(size_of_val(record)) + record.heap_bytes(),
        }
    }
}

struct Census {
    /// The brief and the full records of each shard.
    shards: Vec<(usize, usize)>,
    heap: usize,
    bytes_by_worth: Vec<usize>,
    expired: usize,
}

impl Census {
    fn keys(&self) -> usize {
        self.shards.iter().map(|(brief, full)| brief + full).sum()
    }

    fn bytes(&self, fill: usize) -> usize {
        let tables = self.shards.iter().map(|(brief, full)| {
            Table::<Brief>::bytes_for(slots_for(*brief, fill))
                + Table::<Full>::bytes_for(slots_for(*full, fill))
        });
        tables.sum::<usize>() + self.heap
    }
}

fn slots_for(records: usize, fill: usize) -> usize {
    Table::<Brief>::capacity_for(records, fill)
}

/// Worth is the fraction of its limit that a key has used, as the top bits of a float, which order
/// as the float does. These leave 16 steps for each doubling.
const WORTH_SHIFT: u32 = 19;
const EXHAUSTED: usize = (1f32.to_bits() >> WORTH_SHIFT) as usize;

/// `None` if nothing counts any more.
#[inline]
fn worth(usage: &Usage, now: u64) -> Option<usize> {
    let (used, capacity) = match usage {
        Usage::Meter { meter, limit, .. } => {
            (meter.used(limit, now.max(meter.time)), limit.capacity)
        }
        Usage::Ledger { ledger, capacity } => (ledger.used_at(now.max(ledger.time())), *capacity),
    };
    let fraction = (used as f32 / capacity.max(1) as f32).min(1.0);
    (used > 0).then_some((fraction.to_bits() >> WORTH_SHIFT) as usize)
}

/// Passes the records of most worth. The default passes all.
#[derive(Clone, Copy, Default)]
struct Sieve {
    /// Records of less worth stay out, and of just this worth, a share of the bytes.
    worth: usize,
    share_left_out: f64,
    /// The bytes that may still pass, of those seen so far at that worth.
    credit: f64,
}

impl Sieve {
    fn passing(mut allowance: usize, bytes_by_worth: &[usize]) -> Self {
        for (worth, bytes) in bytes_by_worth.iter().enumerate().rev() {
            let Some(left) = allowance.checked_sub(*bytes) else {
                return Self {
                    worth,
                    share_left_out: 1.0 - allowance as f64 / *bytes as f64,
                    credit: 0.0,
                };
            };
            allowance = left;
        }
        Self::default()
    }

    #[inline]
    fn passes(&mut self, worth: usize, bytes: usize) -> bool {
        if worth != self.worth {
            return worth > self.worth;
        }
        let bytes = bytes as f64;
        self.credit += bytes * (1.0 - self.share_left_out);
        let passes = self.credit >= bytes;
        if passes {
            self.credit -= bytes;
        }
        passes
    }
}
