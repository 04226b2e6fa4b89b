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

/// Lower goes first. From the top: the tier, the fraction used, youth, and a lot that spreads the
/// victims among equals evenly over the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Rank(u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Tier {
    Expired,
    UnderLimit,
    Exhausted,
    JustUsed,
}

impl Rank {
    #[inline(always)]
    fn new(tier: Tier, fraction_used: f32, age: u8, lot: u16) -> Self {
        // The bits of a positive float order as the float does.
        let usage = u64::from(fraction_used.to_bits());
        Self((tier as u64) << 56 | usage << 24 | u64::from(!age) << 16 | u64::from(lot))
    }

    fn top_of_its_tier(self) -> Self {
        Self(self.0 | u64::MAX >> 8)
    }

    fn is_live(self) -> bool {
        self.0 >> 56 != Tier::Expired as u64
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
            (Some(early), Some(late)) => early.top_of_its_tier().min(*late),
            _ => Rank(u64::MAX),
        };
        Cut {
            up_to: Some(last),
            just_used,
        }
    }

    /// Whether the record stays, and whether it has usage that still counts.
    #[inline(always)]
    pub fn spares(&self, record: &mut impl Record, cut: Cut) -> (bool, bool) {
        cap_age(record, self.epoch);
        let Some(last) = cut.up_to else {
            let live = !self.is_forgettable(record);
            return (live, live);
        };
        let rank = self.rank(record, cut.just_used);
        (rank > last && rank.is_live(), rank.is_live())
    }

    #[inline(always)]
    pub fn is_forgettable(&self, record: &impl Record) -> bool {
        record
            .usage(self.catalogue, self.now.saturating_sub(GRACE))
            .0
            == 0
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
        let fraction_used = used.min(capacity) as i64 as f32 / capacity.max(1) as i64 as f32;
        Rank::new(tier, fraction_used, age, (record.digest() >> 24) as u16)
    }
}

/// Every pass over a table does this, and passes come far more often than the epoch wraps around.
#[inline(always)]
pub(super) fn cap_age(record: &mut impl Record, epoch: u8) {
    if epoch.wrapping_sub(record.epoch()) > MAX_AGE {
        record.set_epoch(epoch.wrapping_sub(MAX_AGE));
    }
}
