//! Runs a policy over the traffic: the server's own code and store, on the log's clock.

use std::time::Duration;

use indicatif::ProgressBar;
use smallvec::SmallVec;
use spillgate::Decision;
use spillgate::policy::{ActivePolicy, Gate, Logged, Outcome, Policy, Rule};
use tracing::subscriber::{NoSubscriber, set_default};

use super::stage::Stage;
use super::traffic::{Charge, Event, Kinds, PART_SEPARATOR, Traffic};

/// What became of one request.
pub struct Ruling<'a> {
    pub event: &'a Event,
    pub charges: &'a [Charge],
    /// One for each of `charges`.
    pub outcomes: &'a [Outcome],
    pub is_allowed: bool,
    /// `None` if no limit was asked.
    pub decision: Option<Decision>,
}

impl Ruling<'_> {
    /// In microseconds.
    #[inline]
    pub fn delay(&self) -> u64 {
        self.decision.map_or(0, |decision| micros(decision.delay()))
    }
}

/// Shows `observe` each request's ruling in time order, and returns the most bytes of state held.
/// `is_one_limit` says that it is a [`Policy::single`]: one limit on every request.
pub fn replay(
    traffic: &Traffic,
    policy: &Policy,
    is_one_limit: bool,
    progress: &ProgressBar,
    mut observe: impl FnMut(&Ruling<'_>) -> anyhow::Result<()>,
) -> anyhow::Result<usize> {
    let kinds = &traffic.kinds;
    if is_one_limit {
        return replay_limit(traffic, &policy.rules()[0], |_| true, progress, observe);
    }
    // The policy's log lines are about live traffic.
    let _quiet = set_default(NoSubscriber::new());
    let most_limits = policy.rules().iter().map(|rule| rule.limits().len()).max();
    let charges_each = kinds.most_rules_met() * most_limits.unwrap_or(1);
    let mut stage = Stage::new(traffic, traffic.timeline.count * charges_each as u64);
    let gate = Gate::new(policy.clone(), stage.store.clone().into());
    let (active, mut outcomes) = (gate.current(), Vec::new());
    traffic.timeline.for_each_batch(|events| {
        progress.inc(events.len() as u64);
        events.iter().try_for_each(|event| {
            stage.set_time(event.time);
            observe(&enforce(&active, kinds, event, &mut outcomes)?)?;
            stage.count()
        })
    })?;
    stage.finish()
}

/// As [`replay`], for the rule of a [`Policy::single`] and the clients that `includes` picks.
///
/// The policy has told the clients apart already, and has nothing more to choose. So the rule's
/// limiter is asked directly, by the client's number, which takes a fraction of the time.
pub fn replay_limit(
    traffic: &Traffic,
    rule: &Rule,
    includes: impl Fn(u32) -> bool,
    progress: &ProgressBar,
    mut observe: impl FnMut(&Ruling<'_>) -> anyhow::Result<()>,
) -> anyhow::Result<usize> {
    let mut stage = Stage::new(traffic, traffic.timeline.count);
    let limiter = stage.store.limiter(rule.name(), rule.limits()[0]);
    let (max_delay, mut asked, mut decisions) = (rule.max_delay(), Vec::new(), Vec::new());
    traffic.timeline.for_each_batch(|events| {
        progress.inc(events.len() as u64);
        // With many clients each of these three steps misses the cache. In loops of their own,
        // the misses overlap.
        asked.clear();
        asked.extend(
            events
                .iter()
                .map(|event| (*event, traffic.kinds.charges(event.kind)[0])),
        );
        asked.retain(|(_, charge)| includes(charge.client));
        for (event, charge) in &asked {
            stage.set_time(event.time);
            let request = limiter
                .request(charge.client)
                .cost(event.cost_under(charge));
            decisions.push(request.max_delay(max_delay).check());
            stage.count()?;
        }
        for ((event, charge), decision) in asked.iter().zip(decisions.drain(..)) {
            let is_allowed = decision.is_allowed();
            observe(&Ruling {
                event,
                charges: std::slice::from_ref(charge),
                outcomes: if is_allowed {
                    &[Outcome::Allowed]
                } else {
                    &[Outcome::Rejected]
                },
                is_allowed,
                decision: Some(decision),
            })?;
        }
        Ok(())
    })?;
    stage.finish()
}

#[inline]
fn enforce<'a>(
    active: &ActivePolicy,
    kinds: &'a Kinds,
    event: &'a Event,
    outcomes: &'a mut Vec<Outcome>,
) -> anyhow::Result<Ruling<'a>> {
    let charges = kinds.charges(event.kind);
    let key_of = |charge: &Charge| kinds.key(charge.rule as usize, charge.client);
    let logged = |charge: &Charge, key| Logged {
        rule: charge.rule as usize,
        key,
        cost: event.cost_under(charge),
        plan: kinds.plan(charge),
        standing: charge.standing,
    };
    let key: [&str; 1];
    let keys: SmallVec<[SmallVec<[&str; 2]>; 4]>;
    let verdict = match charges {
        [only] if !only.has_parts => {
            key = [key_of(only)];
            active.decide_logged(&[logged(only, &key[..])])?
        }
        _ => {
            keys = (charges
                .iter()
                .map(|it| key_of(it).split(PART_SEPARATOR).collect()))
            .collect();
            let matches = charges.iter().zip(&keys).map(|(it, key)| logged(it, key));
            active.decide_logged(&SmallVec::<[_; 4]>::from_iter(matches))?
        }
    };
    outcomes.clear();
    outcomes.extend(verdict.rules().map(|rule| rule.outcome));
    Ok(Ruling {
        event,
        charges,
        outcomes,
        is_allowed: verdict.is_allowed(),
        decision: verdict.decision(),
    })
}

#[inline]
pub fn micros(duration: Duration) -> u64 {
    duration.as_secs() * 1_000_000 + u64::from(duration.subsec_micros())
}
