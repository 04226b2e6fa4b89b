//! A rule tied to a store, with all that can be worked out before a request arrives.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::HeaderValue;

use super::warnings::Tally;
use super::words::span;
use super::{Counter, Rule};
use crate::http::{headers, rejection};
use crate::{AsyncLimiter, Limit, Store};

pub(super) struct BoundRule {
    /// As in [`Rule::tiers`].
    pub(super) tiers: Vec<BoundTier>,
    /// One limiter for each usage that the rule keeps for a key, whatever its plan.
    pub(super) usages: Vec<AsyncLimiter>,
    /// Outlives reloads, for as long as the rule keeps its name.
    pub(super) tallies: Arc<Tallies>,
}

pub(super) struct BoundTier {
    pub(super) limits: Vec<BoundLimit>,
    /// `RateLimit-Policy` when no other rule applies.
    pub(super) policy_header: HeaderValue,
    pub(super) may_hold: bool,
}

pub(super) struct BoundLimit {
    pub(super) limiter: AsyncLimiter,
    pub(super) limit: Limit,
    pub(super) max_delay: Duration,
    /// The limit's name in answers, in quotes: `"api"`, or `"api/1min"` if the rule has several.
    pub(super) label: String,
    /// Its item in `RateLimit-Policy`.
    pub(super) policy_item: String,
    /// The body of a rejection by this limit alone.
    pub(super) rejection_body: Bytes,
}

#[derive(Default)]
pub(super) struct Tallies {
    pub(super) outcomes: Counter,
    pub(super) missing_key: Tally,
    pub(super) shadow_rejected: Tally,
}

pub(super) fn shares_usage(a: &Limit, b: &Limit) -> bool {
    a.kind() == b.kind()
}

impl Rule {
    /// The first limit of each algorithm and period, over all plans.
    pub(super) fn distinct_limits(&self) -> Vec<Limit> {
        let mut distinct = Vec::new();
        for limit in self.tiers.iter().flatten() {
            if !distinct.iter().any(|known| shares_usage(known, limit)) {
                distinct.push(*limit);
            }
        }
        distinct
    }
}

impl BoundRule {
    pub(super) fn new(rule: &Rule, store: &Store, tallies: Arc<Tallies>) -> Self {
        let limiter = |limit| match store.limiter(&rule.name, limit) {
            limiter if rule.is_leased => limiter.leased().expect("checked when the rule was read"),
            limiter => limiter,
        };
        let usages = Vec::from_iter(rule.distinct_limits().into_iter().map(limiter));
        let bind = |&limit: &Limit, is_alone: bool| {
            let usage = usages
                .iter()
                .find(|usage| shares_usage(&usage.limit(), &limit));
            let label = if is_alone {
                format!("\"{}\"", rule.name)
            } else {
                format!("\"{}/{}\"", rule.name, span(limit.rate().period()))
            };
            BoundLimit {
                limiter: usage.expect("every limit has a usage").with_limit(limit),
                limit,
                max_delay: rule.max_delay_of(&limit),
                policy_item: headers::policy_item(&label, limit.rate()),
                rejection_body: rejection::quota_body(&[&label], true),
                label,
            }
        };
        let tiers = rule.tiers.iter().map(|tier| {
            let limits = Vec::from_iter(tier.iter().map(|limit| bind(limit, tier.len() == 1)));
            BoundTier {
                policy_header: headers::join(limits.iter().map(|l| &l.policy_item)),
                may_hold: limits.iter().any(|limit| !limit.max_delay.is_zero()),
                limits,
            }
        });
        Self {
            tiers: tiers.collect(),
            usages,
            tallies,
        }
    }
}
