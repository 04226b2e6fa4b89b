//! Runs a policy over the traffic: the server's own code and store, on the log's clock.

use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use indicatif::ProgressBar;
use smallvec::SmallVec;
use spillgate::Decision;
use spillgate::policy::{ActivePolicy, Call, Gate, Mode, Outcome, Policy, Rule};
use tracing::subscriber::{NoSubscriber, set_default};

use super::stage::Stage;
use super::traffic::{Charge, Event, Kinds, PART_SEPARATOR, Standing, Traffic};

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
    outcomes.clear();
    let charges = kinds.charges(event.kind);
    let (is_allowed, decision) = match charges {
        [only] if only.standing == Standing::Counted && !only.has_parts => {
            let key = [kinds.key(only.rule as usize, only.client)];
            decide(
                active,
                &[call(active.policy(), kinds, event, only, &key)],
                outcomes,
            )?
        }
        _ => decide_several(active, kinds, event, outcomes)?,
    };
    Ok(Ruling {
        event,
        charges,
        outcomes,
        is_allowed,
        decision,
    })
}

#[inline]
fn call<'a>(
    policy: &'a Policy,
    kinds: &'a Kinds,
    event: &Event,
    charge: &Charge,
    key: &'a [&'a str],
) -> Call<'a> {
    Call {
        rule: policy.rules()[charge.rule as usize].name(),
        key,
        cost: Some(event.cost_under(charge)),
        plan: kinds.plan(charge),
    }
}

#[inline(always)]
fn decide(
    active: &ActivePolicy,
    calls: &[Call<'_>],
    outcomes: &mut Vec<Outcome>,
) -> anyhow::Result<(bool, Option<Decision>)> {
    let verdict = ready(active.decide(calls, Mode::Book))?;
    outcomes.extend(verdict.rules().map(|rule| rule.outcome));
    Ok((verdict.is_allowed(), verdict.decision()))
}

/// Decides a request of any kind. Exemptions and refusals were settled when it was matched.
fn decide_several(
    active: &ActivePolicy,
    kinds: &Kinds,
    event: &Event,
    outcomes: &mut Vec<Outcome>,
) -> anyhow::Result<(bool, Option<Decision>)> {
    let (policy, charges) = (active.policy(), kinds.charges(event.kind));
    let is_shadow = |charge: &Charge| policy.rules()[charge.rule as usize].is_shadow();
    let counted = || {
        charges
            .iter()
            .filter(|charge| charge.standing == Standing::Counted)
    };
    let answer = if charges
        .iter()
        .any(|charge| charge.standing == Standing::Refusing && !is_shadow(charge))
    {
        outcomes.extend(counted().map(|_| Outcome::Uncharged));
        (false, None)
    } else {
        let parts = |charge: &Charge| {
            kinds
                .key(charge.rule as usize, charge.client)
                .split(PART_SEPARATOR)
                .collect()
        };
        let keys: SmallVec<[SmallVec<[&str; 2]>; 4]> = counted().map(parts).collect();
        let calls = counted()
            .zip(&keys)
            .map(|(charge, key)| call(policy, kinds, event, charge, key));
        decide(active, &calls.collect::<SmallVec<[_; 4]>>(), outcomes)?
    };
    for (at, charge) in charges.iter().enumerate() {
        match charge.standing {
            Standing::Counted => {}
            Standing::Exempt => outcomes.insert(at, Outcome::Exempt),
            Standing::Refusing if is_shadow(charge) => outcomes.insert(at, Outcome::ShadowRejected),
            Standing::Refusing => outcomes.insert(at, Outcome::Rejected),
        }
    }
    Ok(answer)
}

/// The answer of a call to a memory store, which never waits.
#[inline(always)]
pub fn ready<T>(call: impl Future<Output = T>) -> T {
    match pin!(call).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(answer) => answer,
        Poll::Pending => unreachable!("a memory store answers at the first poll"),
    }
}

#[inline]
pub fn micros(duration: Duration) -> u64 {
    duration.as_secs() * 1_000_000 + u64::from(duration.subsec_micros())
}
