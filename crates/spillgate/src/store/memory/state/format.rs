//! Limits, meters and ledgers as bytes. Every later release must read what this one writes.

use super::super::record::TIME_BITS;
use super::super::wall::Times;
use crate::algorithm::{Entries, Held, Ledger, Machine, Mark, Marks, Meter};
use crate::limit::Role;
use crate::{Algorithm, Limit, Rate, Refill};

const LIMIT: u8 = 1;
const METER: u8 = 2;
const LEDGER: u8 = 3;
const MARKS: u8 = 4;

/// An algorithm is saved as its place here, and so is a refill. Add new ones at the end.
const ALGORITHMS: [Algorithm; 5] = [
    Algorithm::FixedWindow,
    Algorithm::SlidingLog,
    Algorithm::SlidingCounter,
    Algorithm::TokenBucket,
    Algorithm::LeakyBucket,
];
const REFILLS: [Refill; 2] = [Refill::Continuous, Refill::Interval];

/// Above any time, period or count that a store holds, and too low for their sums to overflow.
const MAX_NUMBER: u64 = (1 << 56) - 1;

/// Stands for the number of a limit, in a record that describes its own.
pub(super) const UNNUMBERED: u64 = 0;

/// Collects records.
pub(super) struct Encoder {
    pub bytes: Vec<u8>,
    /// The time of the save, on the clock that the next record goes by.
    pub saved_at: u64,
    limits: u64,
}

impl Encoder {
    pub fn new(capacity: usize) -> Self {
        Self {
            bytes: Vec::with_capacity(capacity),
            saved_at: 0,
            limits: 0,
        }
    }

    /// Returns the number by which later records can name the limit.
    pub fn define(&mut self, limit: &Limit) -> u64 {
        self.bytes.push(LIMIT);
        self.limit(limit);
        self.limits += 1;
        self.limits
    }

    #[inline]
    pub fn meter(&mut self, digest: u64, number: u64, limit: &Limit, meter: &Meter) {
        let Meter { time, level, held } = *meter;
        self.key(METER, digest, time, number);
        if number == UNNUMBERED {
            self.limit(limit);
        }
        self.level(level);
        self.number(held.units);
        if held.units > 0 {
            self.number(held.release.saturating_sub(time));
            self.number(held.later);
            self.number(held.later_release.saturating_sub(held.release));
        }
    }

    /// Those of the meter before.
    pub fn marks(&mut self, marks: &Marks) {
        self.bytes.push(MARKS);
        self.number(marks.list().len() as u64);
        let mut previous = 0;
        for &Mark { time, layer, open } in marks.list() {
            self.number(time - previous);
            self.level(layer);
            self.number(open.into());
            previous = time;
        }
    }

    #[inline]
    fn level(&mut self, level: u128) {
        self.number(level as u64);
        self.number((level >> 64) as u64);
    }

    #[inline]
    pub fn ledger(
        &mut self,
        digest: u64,
        number: u64,
        capacity: u64,
        ledger: &Ledger<impl Entries>,
    ) {
        self.key(LEDGER, digest, ledger.time(), number);
        if number == UNNUMBERED {
            self.number(capacity);
        }
        let (counts, mut previous) = (ledger.counts(), ledger.time());
        self.number(counts.len() as u64);
        for (expiry, count) in counts {
            self.number(expiry - previous);
            self.number(count);
            previous = expiry;
        }
    }

    #[inline]
    fn key(&mut self, kind: u8, digest: u64, time: u64, number: u64) {
        self.bytes.push(kind);
        self.bytes.extend_from_slice(&digest.to_le_bytes());
        let age = self.saved_at.wrapping_sub(time) as i64;
        self.number((age << 1 ^ age >> 63) as u64);
        self.number(number);
    }

    fn limit(&mut self, limit: &Limit) {
        fn place<T: PartialEq>(all: &[T], one: T) -> u64 {
            all.iter().take_while(|other| **other != one).count() as u64
        }
        let Limit {
            rate: Rate { count, period },
            capacity,
            slots,
            algorithm,
            refill,
            // Neither says when a key can be forgotten, since a ledger's expiries are saved.
            calendar: _,
            role: _,
        } = *limit;
        let (algorithm, refill) = (place(&ALGORITHMS, algorithm), place(&REFILLS, refill));
        for number in [algorithm, count, period, capacity, slots.into(), refill] {
            self.number(number);
        }
    }

    /// LEB128.
    #[inline(always)]
    fn number(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.bytes.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.bytes.push(number as u8);
    }
}

/// One key's usage under one limit.
pub(super) struct Saved {
    pub digest: u64,
    /// The limit that it named, and that limit's number.
    pub numbered: Option<(usize, Limit)>,
    pub usage: Usage,
}

pub(super) enum Usage {
    Meter {
        meter: Meter,
        limit: Limit,
        marks: Marks,
    },
    Ledger {
        ledger: Ledger,
        capacity: u64,
    },
}

/// Reads records. Each method gives `None` for what no store could have saved.
pub(super) struct Decoder<'a> {
    pub bytes: &'a [u8],
    /// The time of the save, on the clocks of the store that is being made.
    pub saved_at: Times,
    /// Those defined so far, in this block and earlier ones.
    pub limits: &'a mut Vec<Limit>,
}

impl Decoder<'_> {
    /// The next key, after any limits that are defined before it.
    #[inline]
    pub fn key(&mut self) -> Option<Saved> {
        let mut kind = self.byte()?;
        while kind == LIMIT {
            let limit = self.limit()?;
            self.limits.push(limit);
            kind = self.byte()?;
        }
        let digest;
        (digest, self.bytes) = self.bytes.split_first_chunk()?;
        let age = self.any_number()?;
        let on_wall = (self.saved_at.wall).wrapping_sub(age >> 1 ^ (age & 1).wrapping_neg());
        let numbered = match usize::try_from(self.number()?).ok()? {
            0 => None,
            number => Some((number, *self.limits.get(number - 1)?)),
        };
        let limit = numbered.map(|(_, limit)| limit);
        let Times { steady, wall } = self.saved_at;
        let time = match limit.is_some_and(|limit| limit.follows_wall()) {
            true => on_wall,
            false => on_wall.saturating_add(steady).saturating_sub(wall),
        };
        let usage = match kind {
            _ if (on_wall | time) >> TIME_BITS != 0 => return None,
            METER => {
                let limit = limit.or_else(|| self.limit())?;
                let meter = self.meter(time)?;
                let marks = match self.bytes.first() {
                    Some(&MARKS) => self.marks(&meter)?,
                    _ => Marks::default(),
                };
                let fullest = u128::from(MAX_NUMBER) * u128::from(limit.rate.period);
                (limit.algorithm.is_bucket() && meter.level <= fullest).then_some(Usage::Meter {
                    meter,
                    limit,
                    marks,
                })?
            }
            LEDGER => Usage::Ledger {
                capacity: match limit {
                    Some(limit) => (!limit.algorithm.is_bucket()).then_some(limit.capacity)?,
                    None => self.number()?,
                },
                ledger: self.ledger(time)?,
            },
            _ => return None,
        };
        Some(Saved {
            digest: u64::from_le_bytes(*digest),
            numbered,
            usage,
        })
    }

    #[inline]
    fn meter(&mut self, time: u64) -> Option<Meter> {
        let level = self.level()?;
        let mut held = Held {
            units: self.number()?,
            ..Held::default()
        };
        if held.units > 0 {
            held.release = time + self.number()?;
            held.later = self.number().filter(|later| *later <= held.units)?;
            held.later_release = held.release + self.number()?;
        }
        Some(Meter { time, level, held })
    }

    fn marks(&mut self, meter: &Meter) -> Option<Marks> {
        self.byte()?;
        let (mut list, mut time) = (Vec::new(), 0);
        for _ in 0..self.number()? {
            time = Some(time + self.number()?).filter(|time| *time <= MAX_NUMBER)?;
            let (layer, open) = (self.level()?, self.number()?.try_into().ok()?);
            list.push(Mark { time, layer, open });
        }
        Marks::of(meter, list)
    }

    #[inline]
    fn level(&mut self) -> Option<u128> {
        Some(u128::from(self.any_number()?) | u128::from(self.number()?) << 64)
    }

    #[inline]
    fn ledger(&mut self, time: u64) -> Option<Ledger> {
        let (mut ledger, mut expiry, mut total) = (Ledger::empty_at(time), time, 0);
        for _ in 0..self.number()? {
            let (step, count) = (self.number()?, self.number()?);
            (expiry, total) = (expiry + step, total + count);
            if step == 0 || expiry.max(total) > MAX_NUMBER {
                return None;
            }
            ledger.append(expiry, count);
        }
        Some(ledger)
    }

    fn limit(&mut self) -> Option<Limit> {
        Some(Limit {
            algorithm: *ALGORITHMS.get(usize::from(self.byte()?))?,
            rate: Rate {
                count: self.number()?,
                period: self.number().filter(|period| *period > 0)?,
            },
            capacity: self.number()?,
            slots: self.number()?.try_into().ok()?,
            refill: *REFILLS.get(usize::from(self.byte()?))?,
            calendar: None,
            role: Role::Rate,
        })
    }

    #[inline(always)]
    fn number(&mut self) -> Option<u64> {
        self.any_number().filter(|number| *number <= MAX_NUMBER)
    }

    #[inline(always)]
    fn any_number(&mut self) -> Option<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(number);
            }
        }
        None
    }

    #[inline(always)]
    fn byte(&mut self) -> Option<u8> {
        self.bytes.split_off_first().copied()
    }
}
