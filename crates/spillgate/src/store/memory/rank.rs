//! Which keys go first when the store is full.
//!
//! Expired keys; then those that have used least of their limit; and among equals, such as keys
//! that are all exhausted, the longest idle. Keys just used go last of all, or a flood could evict
//! a new client after each request and so leave it unlimited.

use super::record::Record;
use super::shard::Shard;
use crate::Limit;
use crate::rate::SECOND;

/// A decision reads the clock before it gets the lock. Keeping expired state a little longer means
/// that a thread delayed in between still finds the window that it is about to count in.
const GRACE: u64 = SECOND;

/// Ages stop here, well before the 8-bit epoch could wrap around.
const MAX_AGE: u8 = 127;
/// Keys younger than this many epochs count as just used, unless over a quarter of all keys are.
const JUST_USED: u8 = 4;

/// Lower goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    tier: Tier,
    /// The bits of the fraction used, which order as the fraction does.
    usage: u32,
    youth: u8,
    /// Spreads the victims among equals evenly over the table.
    lot: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Tier {
    Expired,
    UnderLimit,
    Exhausted,
    JustUsed,
}

impl Rank {
    const fn top_of(tier: Tier) -> Self {
        Self {
            tier,
            usage: u32::MAX,
            youth: u8::MAX,
            lot: u16::MAX,
        }
    }
}

/// Which keys of a shard to drop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cut {
    /// Keys of this rank or lower; `None` for only those that expired over [`GRACE`] ago.
    up_to: Option<Rank>,
    just_used: u8,
}

impl Cut {
    pub const EXPIRED: Self = Self {
        up_to: None,
        just_used: 0,
    };
}

pub(super) struct Judge<'a> {
    catalogue: &'a [Limit],
    epoch: u8,
    now: u64,
}

impl<'a> Judge<'a> {
    pub fn new(catalogue: &'a [Limit], epoch: u8, now: u64) -> Self {
        Self {
            catalogue,
            epoch,
            now,
        }
    }

    /// A cut that drops about a sixteenth of the shard, and at least one key if it has any.
    /// Dropping many at once pays for the pass over the shard.
    pub fn cut(&self, shard: &Shard, samples: usize) -> Cut {
        let mut stride = shard.len().div_ceil(samples).max(1);
        if shard.brief.sample(stride).next().is_none() && shard.full.sample(stride).next().is_none()
        {
            stride = 1;
        }
        let (brief, full) = (|| shard.brief.sample(stride), || shard.full.sample(stride));

        let ages: Vec<u8> = (brief().map(|record| self.age(record)))
            .chain(full().map(|record| self.age(record)))
            .collect();
        let few_are_younger =
            |than: &u8| ages.iter().filter(|age| *age < than).count() * 4 <= ages.len();
        let just_used = (0..=JUST_USED).rfind(few_are_younger).unwrap_or(0);

        let mut ranks: Vec<Rank> = (brief().map(|record| self.rank(record, just_used)))
            .chain(full().map(|record| self.rank(record, just_used)))
            .collect();
        ranks.sort_unstable();
        let last = match (ranks.get(ranks.len() / 64), ranks.get(ranks.len() / 16)) {
            // A smaller batch is better than one that reaches into a dearer tier.
            (Some(early), Some(late)) if early.tier < late.tier => Rank::top_of(early.tier),
            (_, late) => late.copied().unwrap_or(Rank::top_of(Tier::JustUsed)),
        };
        Cut {
            up_to: Some(last),
            just_used,
        }
    }

    /// Whether the record stays, and whether it has usage that still counts.
    #[inline(always)]
    pub fn spares(&self, record: &mut impl Record, cut: Cut) -> (bool, bool) {
        if self.age(record) == MAX_AGE {
            record.set_epoch(self.epoch.wrapping_sub(MAX_AGE));
        }
        let Some(last) = cut.up_to else {
            let live = record
                .usage(self.catalogue, self.now.saturating_sub(GRACE))
                .0
                > 0;
            return (live, live);
        };
        let rank = self.rank(record, cut.just_used);
        (
            rank > last && rank.tier > Tier::Expired,
            rank.tier > Tier::Expired,
        )
    }

    #[inline(always)]
    fn age(&self, record: &impl Record) -> u8 {
        self.epoch.wrapping_sub(record.epoch()).min(MAX_AGE)
    }

    #[inline(always)]
    fn rank(&self, record: &impl Record, just_used: u8) -> Rank {
        let (used, capacity) = record.usage(self.catalogue, self.now);
        let age = self.age(record);
        let tier = match used {
            0 => Tier::Expired,
            _ if age < just_used => Tier::JustUsed,
            _ if used < capacity => Tier::UnderLimit,
            _ => Tier::Exhausted,
        };
        Rank {
            tier,
            usage: (used as f32 / capacity.max(1) as f32).min(1.0).to_bits(),
            youth: MAX_AGE - age,
            lot: (record.digest() >> 24) as u16,
        }
    }
}
