//! `ShouldRateLimit`, whichever way it arrives: descriptors become claims, and the library settles
//! those.

use std::sync::Arc;

use arc_swap::ArcSwap;
use foldhash::HashSet;
use smallvec::SmallVec;
use spillgate::policy::{
    Claim, Claims, Counts, DescriptorEntry, Enforcer, Gate, Hits, Outcome, RejectionWatcher,
};
use spillgate::{AsyncLimiter, Limit, Parts, Rate, Store};

use super::alarm::Alarm;
use super::answer::{self, HeaderNames};
use super::config::{Config, CounterKey, Rule};
use super::counters::{Counters, Named};
use super::messages::{Descriptor, Entry, Override, Request, Response};
use super::settings::EnvoySettings;
use crate::listener::Shutdown;
use crate::monitor::{MostRejected, Stopwatch, Way};
use crate::problem::Problem;

/// The largest call, in either encoding.
pub const MAX_MESSAGE_BYTES: usize = 1 << 20;
const MAX_DESCRIPTORS: usize = 1024;

/// Envoy's rate limit service.
pub struct Service {
    gate: Gate,
    limits: ArcSwap<Limits>,
    shutdown: Shutdown,
    admits_all: bool,
    headers: Option<HeaderNames>,
    unknown_domain: Alarm,
    most_rejected: MostRejected,
}

/// A [`Config`] bound to the store.
struct Limits {
    config: Config,
    /// One for each rule that is not unlimited.
    limiters: Vec<Option<AsyncLimiter>>,
    counters: Counters,
}

/// What a descriptor meets in the files.
enum Found<'a> {
    Nothing,
    Unlimited(&'a Rule, &'a Named),
    Limited(&'a Rule, &'a Named, &'a AsyncLimiter, CounterKey<'a>),
    Override(&'a Named, AsyncLimiter),
}

impl<'a> Found<'a> {
    fn rule(&self) -> Option<&'a Rule> {
        match self {
            Self::Unlimited(rule, _) | Self::Limited(rule, ..) => Some(rule),
            Self::Nothing | Self::Override(..) => None,
        }
    }
}

impl DescriptorEntry for Entry {
    fn key(&self) -> &[u8] {
        &self.key
    }

    fn value(&self) -> &[u8] {
        &self.value
    }
}

/// As upstream, usage belongs to the domain, the entries and the period, and not to a place in a
/// file. No rule of a policy can have this name.
fn limiter(store: &Store, domain: &str, limit: Limit) -> AsyncLimiter {
    store.limiter(&format!("envoy/{domain}"), limit)
}

impl Limits {
    fn new(config: Config, store: &Store, before: Option<&Self>) -> Arc<Self> {
        for warning in &config.warnings {
            tracing::warn!("{warning}");
        }
        let bind = |rule: &Rule| Some(limiter(store, &rule.domain, rule.limit?));
        let limiters = config.rules.iter().map(bind).collect();
        let counters = Counters::new(&config.rules, before.map(|it| &it.counters));
        Arc::new(Self {
            config,
            limiters,
            counters,
        })
    }
}

impl Service {
    pub fn new(
        config: Config,
        settings: &EnvoySettings,
        gate: &Gate,
        most_rejected: MostRejected,
        shutdown: Shutdown,
    ) -> Self {
        Self {
            limits: Limits::new(config, gate.store(), None).into(),
            gate: gate.clone(),
            shutdown,
            admits_all: settings.is_shadow(),
            headers: settings.header_names(),
            unknown_domain: Alarm::default(),
            most_rejected,
        }
    }

    /// Puts `config` in force. Calls in progress finish under the old one.
    pub(super) fn reload(&self, config: Config) {
        let before = self.limits.load_full();
        self.limits
            .store(Limits::new(config, self.gate.store(), Some(&before)));
    }

    /// What the limits of the files have seen, by name.
    pub fn counts(&self) -> Vec<(String, Counts)> {
        self.limits.load_full().counters.counts()
    }

    pub(super) fn shutdown(&self) -> &Shutdown {
        &self.shutdown
    }

    pub(super) fn is_in_memory(&self) -> bool {
        self.gate.store().is_memory()
    }

    /// What health checks report. An outage of the store is no reason to take every node away.
    pub fn is_serving(&self) -> bool {
        !self.shutdown.has_begun() && self.gate.store().is_ready()
    }

    /// Decides one call. After an error, nothing has been charged.
    pub(super) async fn decide(&self, request: &Request, way: Way) -> Result<Response, Problem> {
        let stopwatch = Stopwatch::start();
        validate(request)?;
        let (limits, enforcer) = (self.limits.load(), self.gate.current());
        let found = self.find(
            &limits,
            enforcer.policy().has_domain(&request.domain),
            request,
        )?;

        let mut claims = Claims::default();
        for (position, (descriptor, found)) in request.descriptors.iter().zip(&found).enumerate() {
            let (entries, hits) = (&descriptor.entries, hits(request, descriptor));
            match found {
                Found::Limited(rule, _, limiter, key) => {
                    let claim = Claim::new(position, limiter, Parts(key), hits);
                    claims.push(claim.shadow(rule.is_shadow).quota(rule.is_quota));
                }
                Found::Override(_, limiter) => {
                    let parts = entries.iter().flat_map(|it| [it.key(), it.value()]);
                    let key = CounterKey::from_iter(parts);
                    claims.push(Claim::new(position, limiter, Parts(&key), hits));
                }
                Found::Unlimited(_, named) => named.counter.add(Outcome::Exempt, false),
                Found::Nothing => {}
            }
            enforcer.claim(&request.domain, position, entries, hits, &mut claims);
        }
        let is_admitted = claims.decide().await? || self.admits_all;
        stopwatch.stop(way);
        self.count(request, &found, &claims, &enforcer);

        let statuses = found.iter().enumerate().map(|(position, found)| {
            match (claims.tightest(position), found) {
                (Some(claim), _) => {
                    let own = claim.rule().map(|rule| rule.name());
                    let name = own.or(found.rule().map(|rule| &*rule.name));
                    answer::limited(claim, name.unwrap_or_default())
                }
                (None, Found::Unlimited(..)) => answer::unlimited(),
                (None, _) => answer::unmatched(),
            }
        });
        Ok(answer::response(
            is_admitted,
            statuses.collect(),
            self.headers.as_ref(),
        ))
    }

    fn count(&self, call: &Request, found: &[Found<'_>], claims: &Claims<'_>, policy: &Enforcer) {
        for (claim, outcome, is_degraded) in claims.outcomes(self.admits_all) {
            let entries = &call.descriptors[claim.descriptor()].entries;
            let (named, key) = match (claim.rule(), &found[claim.descriptor()]) {
                (None, Found::Limited(_, named, _, key)) => (named, Some(key)),
                (None, Found::Override(named, _)) => (named, None),
                _ => {
                    policy.count_claim(claim, entries, outcome, is_degraded);
                    continue;
                }
            };
            named.counter.add(outcome, is_degraded);
            if matches!(outcome, Outcome::Rejected | Outcome::ShadowRejected)
                && self.most_rejected.wants_key()
            {
                let values: CounterKey<'_> = match key {
                    Some(key) => key.iter().copied().skip(1).step_by(2).collect(),
                    None => entries.iter().map(Entry::value).collect(),
                };
                self.most_rejected.record(&named.name, &values, true);
            }
        }
    }

    fn find<'a>(
        &self,
        limits: &'a Limits,
        is_in_policy: bool,
        request: &'a Request,
    ) -> Result<SmallVec<[Found<'a>; 2]>, Problem> {
        let (config, domain) = (&limits.config, &request.domain);
        let level = config.domains.get(domain);
        let is_known = level.is_some() || is_in_policy;
        if !is_known && let Some(count) = self.unknown_domain.raise() {
            let shown = String::from_iter(domain.chars().take(64));
            tracing::warn!(
                "nothing limits the domain {shown:?}, so its calls pass ({count} so far)"
            );
        }
        let mut all = SmallVec::<[_; 2]>::with_capacity(request.descriptors.len());
        for descriptor in &request.descriptors {
            all.push(match descriptor.limit {
                Some(given) if is_known => {
                    let limiter = limiter(self.gate.store(), domain, overriding(given)?);
                    Found::Override(&limits.counters.overrides, limiter)
                }
                _ => match level.and_then(|level| level.find(&descriptor.entries)) {
                    Some((index, key)) => {
                        let (rule, named) = (&config.rules[index], limits.counters.of_rule(index));
                        match &limits.limiters[index] {
                            Some(limiter) => Found::Limited(rule, named, limiter, key),
                            None => Found::Unlimited(rule, named),
                        }
                    }
                    None => Found::Nothing,
                },
            });
        }
        drop_replaced(&mut all);
        Ok(all)
    }
}

fn validate(request: &Request) -> Result<(), Problem> {
    match request.descriptors.len() {
        _ if request.domain.is_empty() => Err(Problem::invalid("the call has no domain")),
        0 => Err(Problem::invalid("the call has no descriptors")),
        1..=MAX_DESCRIPTORS => Ok(()),
        count => Err(Problem::invalid(format!(
            "a call takes at most {MAX_DESCRIPTORS} descriptors, not {count}"
        ))),
    }
}

/// The protocol does not mark the calls in which Envoy reports usage after a response. So any
/// amount that could be such usage is charged whatever the answer, as envoyproxy/ratelimit does.
fn hits(request: &Request, descriptor: &Descriptor) -> Hits {
    let general = request.hits_addend.max(1).into();
    match descriptor.hits_addend {
        own if descriptor.is_negative_hits => Hits::Returned(own.unwrap_or(general)),
        None if general == 1 => Hits::Asked(1),
        None => Hits::SpentByCall(general),
        Some(0) => Hits::Probe,
        Some(own) => Hits::Spent(own),
    }
}

fn overriding(given: Override) -> Result<Limit, Problem> {
    let period = (given.unit().period())
        .ok_or_else(|| Problem::invalid("a descriptor's `limit` has no known unit"))?;
    let rate = Rate::new(given.requests_per_unit.into(), period)?;
    Ok(Limit::fixed_window(rate))
}

fn drop_replaced(all: &mut [Found<'_>]) {
    let rules = all.iter().filter_map(Found::rule);
    let replaced: HashSet<_> = rules.flat_map(|rule| &rule.replaces).collect();
    for found in all {
        if matches!(found, Found::Limited(rule, ..) if replaced.contains(&rule.name)) {
            *found = Found::Nothing;
        }
    }
}
