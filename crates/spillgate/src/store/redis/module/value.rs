//! Stored values, in the forms that the script writes. docs/redis.md has their layout.

use crate::Limit;
use crate::algorithm::{Ledger, Machine, Mark, Marks, Meter};
use crate::store::shared::wire::{Reader, Stored, put_u56};

/// A longer ledger is too much to read and replicate whole for each decision.
const LONGEST_LEDGER: usize = 2048;
const MARK_SIZE: usize = 25;

pub(super) enum State<'a> {
    Meter {
        meter: Meter,
        marks: Marks,
    },
    Ledger {
        ledger: Ledger<Stored<'a>>,
        /// That of the newest entry as it was found, which set the key's TTL.
        found_expiry: u64,
    },
}

pub(super) enum Found<'a> {
    /// With the key's part of the reply.
    State(State<'a>, &'a [u8]),
    Damaged,
    TooLong,
}

impl<'a> State<'a> {
    pub fn empty(limit: &Limit) -> Self {
        match limit.algorithm.is_bucket() {
            true => Self::Meter {
                meter: Meter::default(),
                marks: Marks::default(),
            },
            false => Self::Ledger {
                ledger: Ledger::default(),
                found_expiry: 0,
            },
        }
    }

    pub fn read(value: &'a [u8], limit: &Limit) -> Found<'a> {
        let found = match value {
            [] => Some((Self::empty(limit), &[0][..])),
            // These mean something only in a reply.
            [0 | 255, ..] => None,
            _ if limit.algorithm.is_bucket() => read_meter(value, limit),
            _ if value.len() > LONGEST_LEDGER => return Found::TooLong,
            _ => read_ledger(value, limit).map(|state| (state, &[0][..])),
        };
        found.map_or(Found::Damaged, |(state, part)| Found::State(state, part))
    }

    /// Adds its value, if it has any usage. Returns until when to keep it, unless that is as before.
    pub fn write(self, out: &mut Vec<u8>, limit: &Limit) -> Option<u64> {
        match self {
            Self::Meter { meter, marks } => {
                let wait = Some(meter.wait_for(limit, meter.time, 0)).filter(|wait| *wait > 0)?;
                match marks.list() {
                    [] => write_meter(out, &meter, limit),
                    marks => write_marked(out, &meter, marks, limit),
                }
                Some(meter.time + wait)
            }
            Self::Ledger {
                ledger,
                found_expiry,
            } => {
                let [before, after] = [found_expiry, ledger.write(out, limit)?]
                    .map(|expiry| expiry.next_multiple_of(limit.rate.period / 8));
                (after != before).then_some(after)
            }
        }
    }
}

fn read_ledger<'a>(value: &'a [u8], limit: &Limit) -> Option<State<'a>> {
    let mut reader = Reader(value);
    let ledger = reader.ledger()?.filter(|_| reader.0.is_empty())?;
    Some(State::Ledger {
        found_expiry: ledger.wait_for(limit, 0, 0),
        ledger,
    })
}

/// Also returns the value without its marks.
fn read_meter<'a>(value: &'a [u8], limit: &Limit) -> Option<(State<'a>, &'a [u8])> {
    let (alone, marks) = match value {
        [7, rest @ ..] => {
            let (length, rest) = rest.get(14..)?.split_first()?;
            let (alone, marks) = rest.split_at_checked(usize::from(*length))?;
            let is_sound = matches!(alone, [1..=6, ..])
                && (MARK_SIZE..=Marks::MOST * MARK_SIZE).contains(&marks.len());
            is_sound.then_some((alone, marks))?
        }
        _ => (value, &[][..]),
    };
    let mut reader = Reader(alone);
    let meter = reader.meter(limit)?.filter(|_| reader.0.is_empty())?;
    let marks = marks.chunks(MARK_SIZE).map(|mark| {
        let mut reader = Reader(mark);
        Some(Mark {
            time: reader.u56()?,
            layer: reader.level(limit)?,
            open: u32::from_be_bytes(reader.take()?),
        })
    });
    let marks = Marks::of(&meter, marks.collect::<Option<_>>()?)?;
    Some((State::Meter { meter, marks }, alone))
}

fn put_level(out: &mut Vec<u8>, level: u128, limit: &Limit) {
    let whole = level / u128::from(limit.rate.period);
    put_u56(out, whole as u64);
    put_u56(out, (level - whole * u128::from(limit.rate.period)) as u64);
}

pub(super) fn write_meter(out: &mut Vec<u8>, meter: &Meter, limit: &Limit) {
    let held = &meter.held;
    let (form, fields) = match (held.units, held.later) {
        (0, _) => (1, 0),
        (_, 0) => (2, 2),
        _ => (6, 4),
    };
    out.push(form);
    put_u56(out, meter.time);
    put_level(out, meter.level, limit);
    for field in &[held.units, held.release, held.later, held.later_release][..fields] {
        put_u56(out, *field);
    }
}

fn write_marked(out: &mut Vec<u8>, meter: &Meter, marks: &[Mark], limit: &Limit) {
    out.push(7);
    let joined = marks.iter().filter(|mark| mark.time <= meter.time);
    put_level(out, joined.map(|mark| mark.layer).sum(), limit);
    let length_at = out.len();
    out.push(0);
    write_meter(out, meter, limit);
    out[length_at] = (out.len() - length_at - 1) as u8;
    for mark in marks {
        put_u56(out, mark.time);
        put_level(out, mark.layer, limit);
        out.extend(mark.open.to_be_bytes());
    }
}
