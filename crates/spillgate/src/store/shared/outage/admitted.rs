//! What this node has admitted of one key in the store's place. It is kept in the state machines, so
//! that it merges, expires and drains as it would have in the store.

use crate::algorithm::{Ledger, MAX_USED, Machine, Meter};
use crate::{Limit, Receipt};

pub(super) enum Admitted {
    Window(Ledger),
    /// A bucket drains at one rate, whoever filled it. So this node's part is the difference between
    /// its level `with` these requests and `without`.
    Bucket {
        with: Level,
        without: Level,
    },
}

/// A bucket's level, as of a time.
#[derive(Clone, Copy, Default)]
pub(super) struct Level(u64, u128);

impl Level {
    fn at(self, limit: &Limit, now: u64) -> u128 {
        let mut meter = Meter::default();
        meter.backdate(limit, now, MAX_USED, Receipt::new(self.0, self.1, 0));
        meter.level
    }
}

fn level_of(limit: &Limit, units: u64) -> u128 {
    u128::from(units) * u128::from(limit.rate.period)
}

impl Admitted {
    pub fn none(limit: &Limit) -> Self {
        let (with, without) = Default::default();
        match limit.algorithm.is_bucket() {
            true => Self::Bucket { with, without },
            false => Self::Window(Ledger::default()),
        }
    }

    pub fn heap_bytes(&self) -> usize {
        match self {
            Self::Window(ledger) => ledger.heap_bytes(),
            Self::Bucket { .. } => 0,
        }
    }

    /// Adds the charge that `receipt` names, which was made to the node's copy of the usage.
    pub fn add(&mut self, limit: &Limit, receipt: Receipt, now: u64) {
        match self {
            Self::Window(ledger) => {
                ledger.backdate(limit, now.max(ledger.time()), receipt.cost, receipt);
            }
            Self::Bucket { with, without } => {
                let (own, time) = (
                    level_of(limit, receipt.cost),
                    receipt.time.min(now).max(with.0),
                );
                if with.at(limit, time) == without.at(limit, time) {
                    *without = Level(time, receipt.level.saturating_sub(own));
                    *with = *without;
                }
                *with = Level(time, with.at(limit, time) + own);
            }
        }
    }

    /// Takes up to `cost` off the charge that `receipt` names, or with none off the newest. Returns
    /// whether there was anything to take.
    pub fn refund(&mut self, limit: &Limit, cost: u64, receipt: Option<Receipt>, now: u64) -> bool {
        let (before, _) = self.at(limit, now);
        match self {
            Self::Window(ledger) => {
                let at = now.max(ledger.time());
                match receipt {
                    Some(receipt) => ledger.refund(limit, at, cost, receipt, false),
                    None => ledger.refund_newest(limit, at, cost),
                }
            }
            Self::Bucket { with, without } => {
                let rest = with.at(limit, now).saturating_sub(level_of(limit, cost));
                *with = Level(now, rest.max(without.at(limit, now)));
            }
        }
        self.at(limit, now).0 < before
    }

    /// The units that count at `now`, and for how long the last of them does.
    pub fn at(&self, limit: &Limit, now: u64) -> (u64, u64) {
        match self {
            Self::Window(ledger) => {
                let at = now.max(ledger.time());
                (ledger.used(limit, at), ledger.wait_for(limit, at, 0))
            }
            Self::Bucket { with, without } => {
                let [with, without] = [with, without].map(|level| level.at(limit, now));
                let units = with.saturating_sub(without).div_ceil(level_of(limit, 1));
                let lasts = with / u128::from(limit.rate.count.max(1));
                (units as u64, u64::try_from(lasts).unwrap_or(u64::MAX))
            }
        }
    }

    /// What still counts at `now`, as receipts to backdate.
    pub fn charges(&self, limit: &Limit, now: u64) -> Vec<Receipt> {
        match (self, self.at(limit, now)) {
            (_, (0, _)) => Vec::new(),
            (Self::Window(ledger), _) => {
                let live = ledger.counts().filter(|(expiry, _)| *expiry > now);
                Vec::from_iter(live.map(|(expiry, cost)| Receipt::new(expiry, 0, cost)))
            }
            (Self::Bucket { with, without }, (units, _)) => {
                // It starts to drain once what lay under it has.
                let under = without.at(limit, now);
                let wait = under / u128::from(limit.rate.count.max(1));
                let drains_from = now + wait.min(limit.rate.period.into()) as u64;
                vec![Receipt::new(
                    drains_from,
                    with.at(limit, now) - under,
                    units,
                )]
            }
        }
    }
}
