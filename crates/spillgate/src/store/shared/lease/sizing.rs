//! How much to lease, and for how long. The store grants only what fits, so nothing here can break
//! a bound: a poor guess costs round trips, or leaves quota idle for a while.

use crate::Limit;
use crate::rate::SECOND;

/// A key is worth a lease if that would serve at least this many requests.
const WORTHWHILE: f64 = 3.0;
/// A lease is at most this many times what was lately asked for, so a short burst takes little.
const GROWTH: f64 = 4.0;
/// A lease is a little short of the expected demand, so that most leave nothing to give back.
const FILL: f64 = 0.85;
/// Allows for a busy process, where the store is so near that a round trip says little.
const SLACK: u64 = SECOND / 100;

/// No lease lasts longer. The token bucket's bound rests on this.
pub(super) fn longest_life(limit: &Limit) -> u64 {
    let period = limit.rate.period;
    (period / 10).clamp(SECOND / 2, 10 * SECOND).min(period / 2)
}

/// What this node was asked for, since the renewal before last.
pub(super) struct Demand {
    current: Tally,
    previous: Tally,
    /// When the latest request came.
    pub latest: u64,
}

#[derive(Clone, Copy)]
struct Tally {
    since: u64,
    requests: u64,
    units: u64,
}

impl Tally {
    fn new(since: u64) -> Self {
        Self {
            since,
            requests: 0,
            units: 0,
        }
    }
}

/// The lease to ask for.
pub(super) struct Size {
    pub units: u64,
    /// The mean cost of a request.
    pub unit: u64,
    pub life: u64,
    /// Renew this long before it ends, or when fewer than `low_water` units are left.
    pub lead: u64,
    pub low_water: u64,
}

/// What a node knows when it sizes a lease.
pub(super) struct Supply {
    /// At the store, when it last said.
    pub remaining: u64,
    /// In this node's leases.
    pub stock: u64,
    pub round_trip: u64,
}

impl Demand {
    pub fn new(since: u64) -> Self {
        Self {
            current: Tally::new(since),
            previous: Tally::new(since),
            latest: since,
        }
    }

    #[inline(always)]
    pub fn count(&mut self, cost: u64, now: u64) {
        self.current.requests += 1;
        self.current.units = self.current.units.saturating_add(cost);
        self.latest = now;
    }

    pub fn uncount(&mut self, cost: u64) {
        self.current.requests = self.current.requests.saturating_sub(1);
        self.current.units = self.current.units.saturating_sub(cost);
    }

    /// `None` if requests had better go to the store one by one.
    pub fn size(&mut self, limit: &Limit, supply: &Supply, now: u64) -> Option<Size> {
        let size = self.estimate(limit, supply, now);
        if size.is_some() || now.wrapping_sub(self.current.since) > longest_life(limit) {
            self.previous = std::mem::replace(&mut self.current, Tally::new(now));
        }
        size
    }

    fn estimate(&self, limit: &Limit, supply: &Supply, now: u64) -> Option<Size> {
        let longest = longest_life(limit);
        let least_lead = supply.round_trip * 3 / 2 + SLACK;
        if 2 * least_lead > longest {
            return None;
        }
        let requests = (self.previous.requests + self.current.requests) as f64;
        let units = self.previous.units as f64 + self.current.units as f64;
        let elapsed = now.wrapping_sub(self.previous.since).max(1) as f64;

        // A permit counts for its lease's life on top of the period, which matters only when
        // quota is scarce, or soon will be because this node alone asks for more than the rate.
        let outruns = units / elapsed * limit.rate.period as f64 > limit.rate.count as f64;
        let plenty = if outruns {
            0.0
        } else {
            supply.remaining as f64 / limit.capacity.max(1) as f64
        };
        let life = ((longest as f64 * plenty) as u64)
            .max(longest / 10)
            .clamp(2 * least_lead, longest);
        if requests.min(requests * life as f64 / elapsed) < WORTHWHILE {
            return None;
        }
        let (rate, unit) = (units / elapsed, (units / requests).ceil().max(1.0));

        let expected = (FILL * rate * life as f64).min(GROWTH * units);
        let wanted = expected - (supply.stock as f64).min(expected / 2.0);
        // Under a steady overload nothing ever remains, yet quota keeps coming free.
        let freed = limit.rate.count as f64 * life as f64 / limit.rate.period as f64;
        let fair = (supply.remaining as f64 / 4.0)
            .max(2.0 * freed)
            .min(limit.capacity as f64 / 4.0);
        // The last few permits are best left where every node can reach them. Once they are gone,
        // asking for one is how a node learns that there are more.
        if fair < 2.0 * unit && supply.remaining as f64 >= unit || unit > limit.capacity as f64 {
            return None;
        }

        let lead = (life / 3).clamp(least_lead, 2 * least_lead) as f64;
        let meanwhile = rate * lead;
        Some(Size {
            units: (wanted.min(fair) / unit).round().max(1.0) as u64 * unit as u64,
            unit: unit as u64,
            life,
            // Only a request starts a renewal, so a few must be expected in time.
            lead: ((lead + 3.0 * elapsed / requests) as u64).min(life / 2),
            // Two standard deviations of random arrivals.
            low_water: (meanwhile + 2.0 * (meanwhile * unit).sqrt() + unit) as u64,
        })
    }
}
