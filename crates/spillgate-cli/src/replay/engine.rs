//! Runs a policy over the traffic: the server's own enforcer and store, on the log's clock.

use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use anyhow::ensure;
use indicatif::ProgressBar;
use smallvec::SmallVec;
use spillgate::policy::{Call, Enforcer, Gate, Mode, Outcome, Policy};
use spillgate::{Decision, ManualClock, MemoryStore};
use tracing::subscriber::{NoSubscriber, set_default};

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

/// A store on a manual clock, with room for all that the traffic can put in it.
pub struct Stage {
    clock: ManualClock,
    now: u64,
    pub store: MemoryStore,
    empty_bytes: usize,
    /// The most that the store has been seen to hold, beyond what it takes when empty.
    pub peak_bytes: usize,
}

impl Stage {
    /// A store evicts at its cap, and cuts short any one key's log at a quarter of it. Either would
    /// change decisions, so the cap is far above what `charges` charges can take. It costs nothing
    /// until it is used.
    pub fn new(traffic: &Traffic, charges: u64) -> Self {
        const BYTES_PER_CHARGE: u64 = 512;
        let cap = charges.saturating_mul(BYTES_PER_CHARGE).max(1 << 30);
        Self::capped(traffic.timeline.first, cap.try_into().unwrap_or(usize::MAX))
    }

    fn capped(now: u64, max_bytes: usize) -> Self {
        let clock = ManualClock::at(Duration::from_micros(now));
        let store = MemoryStore::builder()
            .max_bytes(max_bytes)
            .clock(&clock)
            .build();
        Self {
            clock,
            now,
            empty_bytes: store.stats().bytes,
            store,
            peak_bytes: 0,
        }
    }

    #[inline]
    pub fn set_time(&mut self, time: u64) {
        if std::mem::replace(&mut self.now, time) != time {
            self.clock.set(Duration::from_micros(time));
        }
    }

    /// Notes the store's size, and fails if it has forgotten usage that still counted.
    pub fn inspect(&mut self) -> anyhow::Result<()> {
        let stats = self.store.stats();
        self.peak_bytes = self
            .peak_bytes
            .max(stats.bytes.saturating_sub(self.empty_bytes));
        ensure!(
            stats.evictions == 0,
            "the limits' state outgrew the store, so the result would be wrong; replay less at a time"
        );
        Ok(())
    }
}

/// Says when to [`Stage::inspect`]: some thousands of times in a replay, however long it is.
pub struct Inspections {
    every: u64,
    left: u64,
}

impl Inspections {
    pub fn over(requests: u64) -> Self {
        Self {
            every: (requests / 2048).max(1),
            left: 1,
        }
    }

    #[inline]
    pub fn is_due(&mut self) -> bool {
        self.left -= 1;
        let is_due = self.left == 0;
        if is_due {
            self.left = self.every;
        }
        is_due
    }
}

/// Shows `observe` each request's ruling in time order, and returns the most bytes of state held.
pub fn replay(
    traffic: &Traffic,
    policy: &Policy,
    progress: &ProgressBar,
    mut observe: impl FnMut(&Ruling<'_>) -> anyhow::Result<()>,
) -> anyhow::Result<usize> {
    // The enforcer's log lines are about live traffic.
    let _quiet = set_default(NoSubscriber::new());
    let (kinds, requests) = (&traffic.kinds, traffic.timeline.count);
    let most_limits = policy
        .rules()
        .iter()
        .map(|rule| rule.limits().len())
        .max()
        .unwrap_or(1);
    let mut stage = Stage::new(
        traffic,
        requests * (kinds.most_rules_met() * most_limits) as u64,
    );
    let gate = Gate::new(policy.clone(), stage.store.clone().into());
    let enforcer = gate.current();
    let mut inspections = Inspections::over(requests);
    let (mut outcomes, mut fetched) = (Vec::new(), Vec::new());
    traffic.timeline.for_each_batch(|events| {
        // With many clients these lookups miss the cache. Made together, they wait for it together.
        fetched.clear();
        fetched.extend(events.iter().map(|event| {
            let charges = kinds.charges(event.kind);
            let key = match charges {
                [only] if only.standing == Standing::Counted && !only.has_parts => {
                    Some(kinds.key(only.rule as usize, only.client))
                }
                _ => None,
            };
            (charges, key)
        }));
        for (event, &(charges, sole_key)) in events.iter().zip(&fetched) {
            stage.set_time(event.time);
            outcomes.clear();
            let (is_allowed, decision) = match &sole_key {
                Some(key) => {
                    let call = call(policy, kinds, event, &charges[0], std::slice::from_ref(key));
                    decide(&enforcer, &[call], &mut outcomes)?
                }
                None => decide_several(&enforcer, kinds, event, &mut outcomes)?,
            };
            observe(&Ruling {
                event,
                charges,
                outcomes: &outcomes,
                is_allowed,
                decision,
            })?;
            if inspections.is_due() {
                stage.inspect()?;
            }
        }
        progress.inc(events.len() as u64);
        Ok(())
    })?;
    stage.inspect()?;
    Ok(stage.peak_bytes)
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
        cost: Some(event.cost.unwrap_or(charge.cost)),
        plan: kinds.plan(charge),
    }
}

#[inline(always)]
fn decide(
    enforcer: &Enforcer,
    calls: &[Call<'_>],
    outcomes: &mut Vec<Outcome>,
) -> anyhow::Result<(bool, Option<Decision>)> {
    let verdict = ready(enforcer.decide(calls, Mode::Book))?;
    outcomes.extend(verdict.rules().map(|rule| rule.outcome));
    Ok((verdict.is_allowed(), verdict.decision()))
}

/// Decides a request of any kind. Exemptions and refusals were settled when it was matched.
fn decide_several(
    enforcer: &Enforcer,
    kinds: &Kinds,
    event: &Event,
    outcomes: &mut Vec<Outcome>,
) -> anyhow::Result<(bool, Option<Decision>)> {
    let (policy, charges) = (enforcer.policy(), kinds.charges(event.kind));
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
        decide(enforcer, &calls.collect::<SmallVec<[_; 4]>>(), outcomes)?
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

#[cfg(test)]
mod tests {
    use spillgate::{Limit, Rate};

    use super::*;

    #[test]
    fn an_eviction_fails_the_replay() {
        let mut stage = Stage::capped(0, 64 << 10);
        let limiter = stage
            .store
            .limiter("test", Limit::sliding_log(Rate::per_hour(1)));
        assert!(limiter.check(0).is_allowed());
        assert!(stage.inspect().is_ok());
        (1..20_000).for_each(|key| _ = limiter.check(key));
        assert!(
            stage
                .inspect()
                .unwrap_err()
                .to_string()
                .contains("would be wrong")
        );
    }
}
