//! Making a store from saved state.
//!
//! Keys are saved in the order of their digests, which would pile them up at one end of a table
//! that is still growing. So they are counted first, and each table is made at its final size.

use std::io::{self, Read, Seek};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::super::compact::compact_form;
use super::super::digest::Digester;
use super::super::rank::worth;
use super::super::record::{Brief, Counted, Full, MAX_CATALOGUED, Record, State, Terms};
use super::super::room::Room;
use super::super::sweeper::Sweeper;
use super::super::table::{Slot, bytes_for, capacity_for};
use super::super::tables::Form;
use super::super::wall::Times;
use super::super::{MemoryStore, MemoryStoreBuilder};
use super::damaged;
use super::envelope::Reader;
use super::format::{Decoder, Saved, Usage};
use super::sieve::{Holdings, Sieve};
use crate::algorithm::{LATEST, Ledger};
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
    /// Keys left out because the cap is now too small, from the limits that held the most.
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
        let mut loader = Loader::new(reader, &store)?;
        let now = loader.now.steady;

        let (room, mut sieve) = (&store.0.room, Sieve::default());
        let spare = room.budget.saturating_sub(room.used());
        let mut census = loader.count(&sieve)?;
        let (live, expired) = (census.keys(), census.expired);
        if census.bytes(FULLEST) > spare {
            sieve = Sieve::passing(spare, &loader.holdings()?);
            census = loader.count(&sieve)?;
        }
        let fill = FILLS.into_iter().find(|fill| census.bytes(*fill) <= spare);
        loader.insert(&sieve, &census, fill.unwrap_or(FULLEST))?;
        room.relieve(&store.0.shards, now);

        let keys = store.stats().keys;
        let restored = Restored {
            keys,
            expired,
            evicted: live.saturating_sub(keys),
            saved_at,
        };
        Sweeper::start(&store.0);
        Ok((store, restored))
    }
}

fn malformed() -> io::Error {
    damaged("it is damaged: it holds a record that no store could have saved")
}

struct Loader<'a, R> {
    reader: Reader<R>,
    store: &'a MemoryStore,
    saved_at: Times,
    now: Times,
}

impl<'a, R: Read + Seek> Loader<'a, R> {
    fn new(reader: Reader<R>, store: &'a MemoryStore) -> io::Result<Self> {
        let (steady, mut wall) = store.0.clock.now_and_wall();
        let saved_at = Some(reader.header.saved_at).filter(|time| *time <= LATEST);
        let saved_at = saved_at.ok_or_else(malformed)?;
        // If the wall clock is behind the save, no time has passed, and it has just stepped back.
        if store.0.clock.is_steady() {
            wall = wall.max(saved_at);
        }
        Ok(Self {
            reader,
            store,
            saved_at: Times {
                steady: (saved_at + steady).saturating_sub(wall),
                wall: saved_at,
            },
            now: Times { steady, wall },
        })
    }

    fn count(&mut self, sieve: &Sieve) -> io::Result<Census> {
        let store = self.store;
        let mut census = Census {
            shards: vec![[0; _]; store.0.shards.len()],
            heap: 0,
            expired: 0,
        };
        census.expired = self.each_record(sieve, |record, _| {
            census.shards[store.shard_index(record.digest())][record.form() as usize] += 1;
            census.heap += record.heap_bytes();
            Ok(())
        })?;
        Ok(census)
    }

    fn holdings(&mut self) -> io::Result<Holdings> {
        let mut holdings = Holdings::new();
        self.each_record(&Sieve::default(), |record, (index, worth)| {
            *holdings.entry(index).or_default().entry(worth).or_default() += record.bytes();
            Ok(())
        })?;
        Ok(holdings)
    }

    fn insert(&mut self, sieve: &Sieve, census: &Census, fill: usize) -> io::Result<()> {
        let (store, room, now) = (self.store, &self.store.0.room, self.now.steady);
        let mut shards = Vec::from_iter(store.0.shards.iter().map(|shard| shard.lock()));
        for (shard, counts) in shards.iter_mut().zip(&census.shards) {
            shard.assume_wall(self.now.wall as i64 - now as i64);
            for (form, count) in Form::ALL.into_iter().zip(counts) {
                room.resize(shard, form, capacity_for(*count, fill));
            }
        }
        self.each_record(sieve, |record, _| {
            let digest = record.digest();
            let shard = &mut *shards[store.shard_index(digest)];
            if shard.tables.find(digest).is_some() {
                return Err(malformed());
            }
            match record {
                Loaded::Brief(record) => shard.add_brief(record, now, room),
                Loaded::Compact(form, ledger, _, terms) => {
                    shard.add_compact(form, (&ledger, digest, &terms), now, room);
                }
                Loaded::Full(record) => shard.add_full(record, now, room),
            }
            Ok(())
        })?;
        for shard in &mut shards {
            store.0.follow_wall(shard, now);
        }
        Ok(())
    }

    /// Visits each live record that passes the sieve, with its limit's index and its worth.
    /// Returns how many had expired.
    fn each_record(
        &mut self,
        sieve: &Sieve,
        mut visit: impl FnMut(Loaded, (u16, u32)) -> io::Result<()>,
    ) -> io::Result<usize> {
        let (saved_at, room) = (self.saved_at, &self.store.0.room);
        let mut sieve = sieve.clone();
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
                let counted = counted(&saved, self.now);
                if counted.used == 0 {
                    expired += 1;
                    continue;
                }
                let terms = saved.numbered.and_then(|(number, limit)| {
                    let limit = with_saved_expiry(limit, &saved.usage);
                    let terms = catalogued.get_mut(number)?;
                    if terms.is_none_or(|terms| terms.limit != limit) {
                        *terms = Some(Terms {
                            limit,
                            // It is part of the digest already.
                            identity: 0,
                            index: room.catalogue.index_of(0, limit),
                        });
                    }
                    *terms
                });
                let record = Loaded::new(saved, terms, room);
                let (index, worth) = (record.limit_index() as u16, worth(&counted));
                if sieve.passes(index, worth, record.bytes()) {
                    visit(record, (index, worth))?;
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

enum Loaded {
    Brief(Brief),
    /// With its digest.
    Compact(Form, Ledger, u64, Terms),
    Full(Full),
}

impl Loaded {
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
                if let Some(terms) = terms
                    && let Some(form) = compact_form(&ledger, &terms, room.largest_compact())
                {
                    return Self::Compact(form, ledger, digest, terms);
                }
                while room.is_too_long(&ledger) {
                    ledger.halve();
                }
                (State::Ledger(ledger), capacity)
            }
        };
        Self::Full(match terms {
            Some(terms) => Full::new(state, digest, &terms, 0),
            None => Full::with_capacity(state, digest, capacity),
        })
    }

    fn digest(&self) -> u64 {
        match self {
            Self::Brief(record) => record.digest(),
            Self::Compact(_, _, digest, _) => *digest,
            Self::Full(record) => record.digest(),
        }
    }

    fn limit_index(&self) -> usize {
        match self {
            Self::Brief(record) => record.limit_index(),
            Self::Compact(.., terms) => terms.index.into(),
            Self::Full(record) => record.limit_index(),
        }
    }

    fn form(&self) -> Form {
        match self {
            Self::Brief(_) => Form::Brief,
            Self::Compact(form, ..) => *form,
            Self::Full(_) => Form::Full,
        }
    }

    fn heap_bytes(&self) -> usize {
        match self {
            Self::Full(record) => record.heap_bytes(),
            _ => 0,
        }
    }

    /// What it takes in the fullest of tables, with its tag.
    fn bytes(&self) -> usize {
        ((self.form().bytes() + 1) * 100).div_ceil(FULLEST) + self.heap_bytes()
    }
}

struct Census {
    /// The records of each form in each shard.
    shards: Vec<[usize; Form::ALL.len()]>,
    heap: usize,
    expired: usize,
}

impl Census {
    fn keys(&self) -> usize {
        self.shards.iter().flatten().sum()
    }

    fn bytes(&self, fill: usize) -> usize {
        let tables = (self.shards.iter()).flat_map(|counts| Form::ALL.into_iter().zip(counts));
        let tables =
            tables.map(|(form, count)| bytes_for(capacity_for(*count, fill), form.bytes()));
        tables.sum::<usize>() + self.heap
    }
}

#[inline]
fn counted(saved: &Saved, now: Times) -> Counted {
    let now = now.on(saved
        .numbered
        .is_some_and(|(_, limit)| limit.follows_wall()));
    match &saved.usage {
        Usage::Meter { meter, limit, .. } => Counted::of(meter, limit, now),
        Usage::Ledger { ledger, capacity } => Counted::of_ledger(ledger, *capacity, now),
    }
}
