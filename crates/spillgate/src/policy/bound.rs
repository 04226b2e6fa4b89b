//! A rule tied to a store, with all that can be worked out before a request arrives.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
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
    /// As [`Rule::needs_answer`] and [`Rule::needs_ticket`] say.
    pub(super) needs_answer: Option<&'static str>,
    pub(super) needs_ticket: Option<&'static str>,
    /// Every call of it is one plain request to the store.
    pub(super) is_simple: bool,
    /// Outlives reloads, for as long as the rule keeps its name.
    pub(super) tallies: Arc<Tallies>,
}

pub(super) struct BoundTier {
    /// Its place among the rule's tiers.
    pub(super) position: usize,
    pub(super) limits: Vec<BoundLimit>,
    /// The limit that a pause empties; see [`Limit::slowness`].
    pub(super) pace: usize,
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
    pub(super) unsettled: AtomicU64,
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
        let distinct = rule.distinct_limits();
        // They are all made from one, so that they share its bans and pauses.
        let origin = limiter_of(rule, store, distinct[0]);
        let usages = Vec::from_iter(distinct.into_iter().map(|limit| origin.with_limit(limit)));
        let bind = |&limit: &Limit, is_alone: bool| {
            let label = if is_alone {
                format!("\"{}\"", rule.name)
            } else {
                format!("\"{}/{}\"", rule.name, span_of(&limit))
            };
            BoundLimit {
                limiter: origin.with_limit(limit),
                limit,
                max_delay: rule.max_delay_of(&limit),
                policy_item: headers::policy_item(&label, &limit),
                rejection_body: rejection::quota_body(&[&label], true),
                label,
            }
        };
        let tiers = rule.tiers.iter().enumerate().map(|(position, tier)| {
            let limits = Vec::from_iter(tier.iter().map(|limit| bind(limit, tier.len() == 1)));
            BoundTier {
                position,
                pace: (0..tier.len())
                    .min_by_key(|at| tier[*at].slowness())
                    .unwrap_or(0),
                policy_header: headers::join(limits.iter().map(|l| &l.policy_item)),
                may_hold: limits.iter().any(|limit| !limit.max_delay.is_zero()),
                limits,
            }
        });
        Self {
            tiers: tiers.collect(),
            usages,
            needs_answer: rule.needs_answer(),
            needs_ticket: rule.needs_ticket(),
            is_simple: !rule.is_shadow
                && !rule.has_blocks()
                && rule.tiers.iter().all(|limits| limits.len() == 1),
            tallies,
        }
    }
}

fn limiter_of(rule: &Rule, store: &Store, limit: Limit) -> AsyncLimiter {
    const CHECKED: &str = "checked when the rule was read";
    let mut limiter = store.limiter(&rule.name, limit);
    if let Some(length) = rule.ban {
        limiter = limiter.with_ban(length).expect(CHECKED);
        if rule.counted.is_some() {
            limiter = limiter.banning_on_evidence();
        }
    }
    if rule.longest_pause.is_some() {
        limiter = limiter.pausable();
    }
    match rule.is_leased {
        true => limiter.leased().expect(CHECKED),
        false => limiter,
    }
}

/// What tells a limit from the rule's others, in its name.
fn span_of(limit: &Limit) -> String {
    match limit.season() {
        _ if limit.is_concurrency() => "concurrency".to_owned(),
        Some(season) if !season.has_fixed_days() => season.word().to_owned(),
        _ => span(limit.rate().period()),
    }
}
