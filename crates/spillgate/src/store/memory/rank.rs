//! Which keys go first when the store is full.
//!
//! First the limits that are to give up keys are chosen, so that a flood on one does not empty
//! another: see [`Payers`]. Their keys then go in the order of [`Tier`].

use super::payers::Payers;
use super::record::{Counted, Record};
use super::shard::Shard;
use super::table::Table;
use super::tables::{Form, in_table};
use super::wall::Times;
use crate::Limit;
use crate::limit::Role;
use crate::rate::SECOND;

/// A decision reads the clock before it gets the lock. Keeping expired state a little longer means
/// that a thread delayed in between still finds the window that it is about to count in.
const GRACE: u64 = SECOND;

/// Marks a key whose latest request was rejected. Epochs wrap around here, to leave the bit free.
pub(super) const REJECTED: u8 = 0x80;
/// Ages stop here, well before the epoch could wrap around.
const MAX_AGE: u8 = 63;
/// Keys younger than this many epochs count as just used, unless over a quarter of the keys are.
pub(super) const JUST_USED: u8 = 4;

/// Lower goes first. Within a tier, the key that forgives least does, and then the longest idle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Tier {
    Expired,
    /// The marker of an unsettled ticket, which is no client's usage.
    Ticket,
    UnderLimit,
    Exhausted,
    /// Exhausted, and turned away since. Here the longest idle goes first, however soon the others
    /// would pass: those are still trying.
    Rejected,
    /// Or a flood could evict a new client after each request, and so leave it unlimited.
    JustUsed,
}

impl Tier {
    #[inline(always)]
    fn of(usage: &Counted) -> Self {
        match usage.used {
            0 => Self::Expired,
            used if used < usage.capacity => Self::UnderLimit,
            _ => Self::Exhausted,
        }
    }
}

/// What dropping a key would forgive: the part of its limit that it has used, times the
/// microseconds for which that would still have counted.
#[inline(always)]
fn forgiven(usage: &Counted) -> f32 {
    let fraction =
        usage.used.min(usage.capacity) as i64 as f32 / usage.capacity.max(1) as i64 as f32;
    fraction * usage.lasts as i64 as f32
}

/// The order of saved keys under one limit, in 16 steps for each doubling of what they forgive.
pub(super) fn worth(usage: &Counted) -> u32 {
    (Tier::of(usage) as u32) << 13 | forgiven(usage).to_bits() >> 19
}

/// From the top: the tier, the order within it, and a lot that spreads the victims among equals
/// evenly over the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Rank(u64);

impl Rank {
    fn top_of_its_tier(self) -> Self {
        Self(self.0 | u64::MAX >> 8)
    }
}

/// All that decides whether a key is dropped.
#[derive(Clone, Copy)]
pub(super) struct Standing {
    /// Of its limit, in the catalogue.
    pub index: u16,
    pub forgiven: f32,
    pub age: u8,
    tier: Tier,
    lot: u16,
}

impl Standing {
    pub fn is_live(&self) -> bool {
        self.tier != Tier::Expired
    }

    #[inline(always)]
    fn is_at_risk(&self, payers: &Payers) -> bool {
        self.tier <= Tier::Ticket || payers.contains(self.index)
    }

    #[inline(always)]
    fn rank(&self, just_used: u8) -> Rank {
        let is_just_used = self.is_live() && self.age < just_used;
        let tier = if is_just_used {
            Tier::JustUsed
        } else {
            self.tier
        };
        // The bits of a positive float order as the float does.
        let (forgiven, youth) = (u64::from(self.forgiven.to_bits()), u64::from(!self.age));
        let order = match tier {
            Tier::Rejected => youth << 32 | forgiven,
            _ => forgiven << 8 | youth,
        };
        Rank((tier as u64) << 56 | order << 16 | u64::from(self.lot))
    }
}

/// A key that stands for others like it.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub standing: Standing,
    /// What they take together.
    pub bytes: usize,
}

/// Which keys of a shard to drop, besides those that have expired.
#[derive(Clone, Copy)]
pub(super) struct Cut<'a> {
    payers: &'a Payers,
    up_to: Rank,
    just_used: u8,
}

impl<'a> Cut<'a> {
    /// A cut that drops about a sixteenth of the shard, and at least one key. Dropping many at once
    /// pays for the pass over the shard. `None` if no sample is at risk.
    pub fn new(samples: &[Sample], payers: &'a Payers) -> Option<Self> {
        let at_risk = Vec::from_iter(samples.iter().filter(|it| it.standing.is_at_risk(payers)));
        let few_are_younger = |than: &u8| {
            at_risk.iter().filter(|it| it.standing.age < *than).count() * 4 <= at_risk.len()
        };
        let just_used = (0..=JUST_USED).rfind(few_are_younger).unwrap_or(0);

        let ranked = (at_risk.iter()).map(|it| (it.standing.rank(just_used), it.bytes));
        let mut ranked = Vec::from_iter(ranked);
        ranked.sort_unstable_by_key(|(rank, _)| *rank);
        let rank_after = |mut bytes_before: usize| {
            ranked.iter().find_map(|(rank, bytes)| {
                let is_reached = *bytes > bytes_before;
                bytes_before = bytes_before.saturating_sub(*bytes);
                is_reached.then_some(*rank)
            })
        };
        let all: usize = samples.iter().map(|it| it.bytes).sum();
        let batch = (all / 16).min(at_risk.iter().map(|it| it.bytes).sum::<usize>() / 4);
        // A smaller batch is better than one that reaches into a dearer tier.
        let up_to = (rank_after(batch / 4)?.top_of_its_tier()).min(rank_after(batch)?);
        Some(Self {
            payers,
            up_to,
            just_used,
        })
    }

    /// Lower for a cut that does less harm.
    pub fn harm(&self) -> impl Ord + use<> {
        self.up_to
    }
}

pub(super) struct Judge<'a> {
    catalogue: &'a [Limit],
    epoch: u8,
    now: Times,
}

impl<'a> Judge<'a> {
    pub fn new(catalogue: &'a [Limit], epoch: u8, now: Times) -> Self {
        Self {
            catalogue,
            epoch,
            now,
        }
    }

    /// About `count` keys from each table, and at least one if it has any.
    pub fn sample(&self, shard: &Shard, count: usize) -> Vec<Sample> {
        let mut samples = Vec::new();
        for form in Form::ALL {
            in_table!(&shard.tables, form, |table| samples
                .extend(self.sample_table(table, count)));
        }
        samples
    }

    fn sample_table<T: Record>(
        &self,
        table: &Table<T>,
        count: usize,
    ) -> impl Iterator<Item = Sample> {
        let stride = table.len().div_ceil(count).max(1);
        let stride = table.sample(stride).next().map_or(1, |_| stride);
        table.sample(stride).map(move |record| Sample {
            standing: self.standing(record),
            bytes: (size_of::<T>() + record.heap_bytes()).saturating_mul(stride),
        })
    }

    /// Whether the record stays, and whether it has usage that still counts. With no cut, only keys
    /// that expired over [`GRACE`] ago go.
    #[inline(always)]
    pub fn spares(&self, record: &mut impl Record, cut: Option<Cut<'_>>) -> (bool, bool) {
        cap_age(record, self.epoch);
        let Some(cut) = cut else {
            let live = !self.is_forgettable(record);
            return (live, live);
        };
        let standing = self.standing(record);
        let goes = standing.is_at_risk(cut.payers) && standing.rank(cut.just_used) <= cut.up_to;
        (!goes && standing.is_live(), standing.is_live())
    }

    #[inline(always)]
    pub fn is_forgettable(&self, record: &impl Record) -> bool {
        record.usage(self.catalogue, self.now.before(GRACE)).used == 0
    }

    #[inline(always)]
    fn standing(&self, record: &impl Record) -> Standing {
        let (usage, index) = (record.usage(self.catalogue, self.now), record.limit_index());
        // Bans and pauses are markers too, but ledgers.
        let is_ticket = |limit: &Limit| limit.role == Role::Marker && limit.algorithm.is_bucket();
        let tier = match Tier::of(&usage) {
            Tier::UnderLimit if self.catalogue.get(index).is_some_and(is_ticket) => Tier::Ticket,
            Tier::Exhausted if record.activity() & REJECTED != 0 => Tier::Rejected,
            tier => tier,
        };
        Standing {
            index: index as u16,
            forgiven: forgiven(&usage),
            age: age(record, self.epoch).min(MAX_AGE),
            tier,
            lot: (record.digest() >> 24) as u16,
        }
    }
}

#[inline(always)]
fn age(record: &impl Record, epoch: u8) -> u8 {
    epoch.wrapping_sub(record.activity()) % REJECTED
}

/// Every pass over a table does this, and passes come far more often than the epoch wraps around.
#[inline(always)]
pub(super) fn cap_age(record: &mut impl Record, epoch: u8) {
    if age(record, epoch) > MAX_AGE {
        let oldest = epoch.wrapping_sub(MAX_AGE) % REJECTED;
        record.set_activity(oldest | record.activity() & REJECTED);
    }
}
