//! Counts every decision by rule and outcome, and shows rejected keys to whoever watches.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crossbeam_utils::CachePadded;
use thread_local::ThreadLocal;

use super::key::KeySource;
use super::{Call, Enforcer, KeyText, Mode, Outcome, Rule, Verdict};
use crate::Decision;
use crate::http::HttpRequest;

/// What a rule has seen. A peek is not counted, nor is a held request whose client left.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Requests that were admitted and charged.
    pub allowed: u64,
    /// Requests that this rule rejected or refused.
    pub rejected: u64,
    /// Requests that this rule had room for, but another had not.
    pub uncharged: u64,
    /// Requests that the rule would have rejected, were it not a shadow rule.
    pub shadow_rejected: u64,
    /// Requests that were free of the rule.
    pub exempt: u64,
    /// Those of the above that were decided without the shared store.
    pub degraded: u64,
    /// Those of the above that came without the rule's key.
    pub missing_key: u64,
    /// Requests whose response gave `settle` no real cost, so that their estimate stayed charged.
    pub unsettled: u64,
}

/// Counts outcomes. Each thread writes to a cache line of its own, with no atomic operation.
///
/// Every rule has one. Make another for [claims](super::Claim) on limits from elsewhere.
#[derive(Debug, Default)]
pub struct Counter(ThreadLocal<CachePadded<[AtomicU64; DEGRADED + 1]>>);

/// The place after those of the outcomes.
const DEGRADED: usize = Outcome::Exempt as usize + 1;

impl Counter {
    /// Counts one decision.
    #[inline]
    pub fn add(&self, outcome: Outcome, is_degraded: bool) {
        let own = self.0.get_or_default();
        let bump = |count: &AtomicU64| count.store(count.load(Relaxed) + 1, Relaxed);
        bump(&own[outcome as usize]);
        if is_degraded {
            bump(&own[DEGRADED]);
        }
    }

    /// The totals over all threads, those that have ended too.
    pub fn counts(&self) -> Counts {
        let total = |place: usize| self.0.iter().map(|own| own[place].load(Relaxed)).sum();
        Counts {
            allowed: total(Outcome::Allowed as usize),
            rejected: total(Outcome::Rejected as usize),
            uncharged: total(Outcome::Uncharged as usize),
            shadow_rejected: total(Outcome::ShadowRejected as usize),
            exempt: total(Outcome::Exempt as usize),
            degraded: total(DEGRADED),
            missing_key: 0,
            unsettled: 0,
        }
    }
}

/// Learns who is being rejected; see [`Gate::watch_rejections`](super::Gate::watch_rejections).
///
/// Both methods run on the thread that decides, so under a flood they should be quick.
pub trait RejectionWatcher: Send + Sync + 'static {
    /// Asked at each rejection. Working out the key again takes about as long as the decision did,
    /// so say no to most of a flood.
    fn wants_key(&self) -> bool {
        true
    }

    /// `rule` has rejected `key` or, if it is a shadow rule, would have.
    fn rejected(&self, rule: &Rule, key: &KeyText<'_>);
}

impl Rule {
    /// Where each part of the key comes from, in words. A `global` key has no parts.
    pub fn key_sources(&self) -> impl Iterator<Item = impl std::fmt::Display> {
        self.key.iter()
    }

    /// Whether the key is read from a place where clients send credentials.
    pub fn has_secret_key(&self) -> bool {
        let is_open =
            |source: &KeySource| source.is_address() || matches!(source, KeySource::Path(_));
        !self.key.iter().all(is_open)
    }
}

impl Enforcer {
    /// What each rule has seen, since it first had its name.
    pub fn counts(&self) -> impl Iterator<Item = (&Rule, Counts)> {
        let counts = self.rules.iter().map(|rule| Counts {
            missing_key: rule.tallies.missing_key.count(),
            unsettled: rule.tallies.unsettled.load(Relaxed),
            ..rule.tallies.outcomes.counts()
        });
        self.policy.rules.iter().zip(counts)
    }

    /// Counts the finished verdict on an HTTP request.
    #[inline]
    pub(super) fn count_request(&self, request: &HttpRequest<'_>, mode: Mode, of: &Verdict<'_>) {
        self.count_verdict(mode, of, |position, watcher| {
            let mut positions = 0..;
            let _ = self.policy.for_each_match(request, |met| {
                if positions.next() == Some(position) {
                    watcher.rejected(met.rule, &met.key);
                }
            });
        });
    }

    /// Counts the finished verdict on `calls`.
    #[inline]
    pub(super) fn count_calls<K: AsRef<str>>(
        &self,
        calls: &[Call<'_, K>],
        mode: Mode,
        of: &Verdict<'_>,
    ) {
        self.count_verdict(mode, of, |at, watcher| self.show_call(&calls[at], watcher));
    }

    #[cold]
    pub(super) fn show_call<K: AsRef<str>>(&self, call: &Call<'_, K>, to: &dyn RejectionWatcher) {
        if let Ok(met) = self.resolve(call) {
            to.rejected(met.rule, &met.key);
        }
    }

    /// A verdict holds no keys, so `show` must find the key of the rule at a position in it.
    #[inline(always)]
    fn count_verdict(
        &self,
        mode: Mode,
        verdict: &Verdict<'_>,
        show: impl Fn(usize, &dyn RejectionWatcher),
    ) {
        if mode == Mode::Peek {
            return;
        }
        match (&verdict.met[..], &verdict.enforced[..]) {
            ([met], [decision]) => {
                if let Some(watcher) = self.count_sole(met.index, decision) {
                    show(0, watcher);
                }
            }
            _ => self.count_rules(verdict, &show),
        }
    }

    fn count_rules(&self, verdict: &Verdict<'_>, show: &dyn Fn(usize, &dyn RejectionWatcher)) {
        for (position, met) in verdict.rules().enumerate() {
            let is_degraded = met.decision.is_some_and(|it| it.is_degraded());
            // A request that was refused has no key to show.
            if let Some(watcher) = self.count(met.index, met.outcome, is_degraded)
                && met.decision.is_some()
            {
                show(position, watcher);
            }
        }
    }

    /// Counts the decision of the only rule that was met. Returns the watcher, if it wants the key.
    #[inline(always)]
    pub(super) fn count_sole(&self, rule: usize, of: &Decision) -> Option<&dyn RejectionWatcher> {
        let outcome = match of.is_allowed() {
            true => Outcome::Allowed,
            false => Outcome::Rejected,
        };
        self.count(rule, outcome, of.is_degraded())
    }

    #[inline(always)]
    fn count(
        &self,
        rule: usize,
        outcome: Outcome,
        is_degraded: bool,
    ) -> Option<&dyn RejectionWatcher> {
        self.rules[rule].tallies.outcomes.add(outcome, is_degraded);
        self.watcher_of(outcome)
    }

    #[inline(always)]
    pub(super) fn watcher_of(&self, outcome: Outcome) -> Option<&dyn RejectionWatcher> {
        if !matches!(outcome, Outcome::Rejected | Outcome::ShadowRejected) {
            return None;
        }
        let watcher = &**self.lasting.watcher.get()?;
        watcher.wants_key().then_some(watcher)
    }
}
