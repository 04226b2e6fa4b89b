//! Decisions asked for by rule name and key, with no HTTP request to match.

use std::time::Duration;

use super::enforcer::{Charges, check_at_once, requests};
use super::key::KeyText;
use super::rule::Tier;
use super::words::{quoted, suggest};
use super::{Enforcer, Match, Mode, Rule, Verdict};
use crate::{AsyncLimiter, Decision, Error, Limit};

/// A charge against a rule that the caller names. The rule's `match` plays no part.
///
/// The key is the one that a request would have: `["alice"]` shares its usage with requests whose
/// header is `alice`, and an IPv6 address is grouped as a client's is.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a, K = &'a str> {
    /// The rule's name.
    pub rule: &'a str,
    /// The parts of the key. A `global` rule ignores them.
    pub key: &'a [K],
    /// `None` is the rule's own cost.
    pub cost: Option<u64>,
    /// One of the rule's plans. An override for the key comes first.
    pub plan: Option<&'a str>,
}

impl<'a, K> Call<'a, K> {
    /// A call at the rule's own cost, with no plan.
    pub fn new(rule: &'a str, key: &'a [K]) -> Self {
        Self {
            rule,
            key,
            cost: None,
            plan: None,
        }
    }
}

impl Enforcer {
    /// Decides `calls` as one: all are charged, or none.
    ///
    /// # Errors
    ///
    /// If the store fails. Also, with nothing charged, on an unknown rule or plan, an empty key, a
    /// cost above [`Limit::MAX_COUNT`], two leaky buckets, over 64 limits, or a rule that
    /// [needs a ticket](Rule::needs_ticket).
    pub async fn decide<K: AsRef<str>>(
        &self,
        calls: &[Call<'_, K>],
        mode: Mode,
    ) -> Result<Verdict<'_>, Error> {
        let (mut verdict, mut charges) = (Verdict::new(self), Charges::default());
        for call in calls {
            self.add(
                &self.checkable(call, mode)?,
                mode,
                &mut verdict,
                &mut charges,
            );
        }
        if !check_at_once(&charges, mode, &mut verdict) {
            self.ask_store(&charges, mode, &mut verdict).await?;
        }
        self.count_calls(calls, mode, &verdict);
        Ok(verdict)
    }

    /// Decides each of `calls` by itself, in order, as [`Mode::Check`] does. `None` answers a call
    /// that nothing limits: an exempt key, or a shadow rule.
    ///
    /// # Errors
    ///
    /// As [`decide`](Self::decide). One bad call fails the batch before any is charged.
    pub async fn decide_batch<K: AsRef<str>>(
        &self,
        calls: &[Call<'_, K>],
    ) -> Result<Vec<Option<Decision>>, Error> {
        // Most rules ask one thing of the store, and all their calls go to it together. Rules share
        // no usage, so the calls of the others can follow.
        let mut simple = Vec::with_capacity(calls.len());
        let mut origins = Vec::with_capacity(calls.len());
        let mut others = Vec::new();
        for (position, call) in calls.iter().enumerate() {
            let met = self
                .checkable(call, Mode::Check)
                .map_err(|cause| Error::invalid(format!("call {}: {cause}", position + 1)))?;
            match met.tier {
                Tier::Limited(tier) if self.rules[met.index].is_simple => {
                    let tier = &self.rules[met.index].tiers[tier];
                    simple.extend(requests(tier, &met, Mode::Check));
                    origins.push((met.index, call));
                }
                _ => others.push(position),
            }
        }
        let mut simple = AsyncLimiter::check_batch(&simple).await?.into_iter();
        for (decision, (rule, call)) in simple.as_slice().iter().zip(origins) {
            if let Some(watcher) = self.count_sole(rule, decision) {
                self.show_call(call, watcher);
            }
        }
        let mut answers = Vec::with_capacity(calls.len());
        for (position, answer) in others.iter().zip(self.decide_each(calls, &others).await?) {
            answers.resize_with(*position, || simple.next());
            answers.push(answer);
        }
        answers.extend(simple.map(Some));
        Ok(answers)
    }

    /// Decides the calls at `positions`, each by itself.
    async fn decide_each<K: AsRef<str>>(
        &self,
        calls: &[Call<'_, K>],
        positions: &[usize],
    ) -> Result<Vec<Option<Decision>>, Error> {
        let decide = |position: &usize| self.decide(&calls[*position..=*position], Mode::Check);
        let mut answers = Vec::with_capacity(positions.len());
        // A shared store gathers calls that are made at once. Only a repeated key must wait its turn.
        #[cfg(feature = "_shared")]
        while answers.len() < positions.len() && self.is_shared() {
            let rest = &positions[answers.len()..];
            let mut seen = std::collections::HashSet::new();
            let distinct = rest.iter().take(1024).take_while(|position| {
                let met = self.resolve(&calls[**position]);
                met.is_ok_and(|met| {
                    seen.insert((
                        met.index,
                        Vec::from_iter(met.key.parts().map(|part| part.to_vec())),
                    ))
                })
            });
            let wave = &rest[..distinct.count().max(1)];
            for verdict in futures_util::future::join_all(wave.iter().map(decide)).await {
                answers.push(verdict?.decision());
            }
        }
        for position in &positions[answers.len()..] {
            answers.push(decide(position).await?.decision());
        }
        Ok(answers)
    }

    #[cfg(feature = "_shared")]
    fn is_shared(&self) -> bool {
        let mut usages = self.rules.iter().flat_map(|rule| &rule.usages);
        usages
            .next()
            .is_some_and(|usage| !usage.store().is_memory())
    }

    /// Forgets the key's usage under every limit and plan of the rule, lifts any ban or pause, and
    /// says whether there was anything to forget.
    ///
    /// # Errors
    ///
    /// If the store fails, or on an unknown rule or an empty key.
    pub async fn reset<K: AsRef<str>>(&self, call: &Call<'_, K>) -> Result<bool, Error> {
        let met = self.resolve(call)?;
        let usages = self.rules[met.index].usages.iter();
        let requests = Vec::from_iter(usages.map(|usage| usage.request(&met.key)));
        let mut had_usage = false;
        for request in &requests {
            had_usage |= request.forget().await?;
        }
        // Only now: a limit that was still full would have started another ban.
        for request in &requests {
            had_usage |= request.unblock().await?;
        }
        Ok(had_usage)
    }

    /// Lets no call with this key go ahead for `length`, on any node, as the rule's `pause` does on
    /// a `Retry-After`. Returns the length, which the rule may have cut down.
    ///
    /// # Errors
    ///
    /// On an unknown rule or an empty key, or if the rule has no `pause`.
    pub async fn pause<K: AsRef<str>>(
        &self,
        call: &Call<'_, K>,
        length: Duration,
    ) -> Result<Duration, Error> {
        let met = self.resolve(call)?;
        let Some(longest) = met.rule.longest_pause else {
            let rule = quoted(call.rule);
            return Err(Error::invalid(format!(
                "rule {rule} cannot be paused: give it `pause = true`"
            )));
        };
        let Tier::Limited(tier) = met.tier else {
            return Ok(Duration::ZERO);
        };
        let (tier, length) = (&self.rules[met.index].tiers[tier], length.min(longest));
        tier.limits[tier.pace]
            .limiter
            .pause(&met.key, length)
            .await?;
        Ok(length)
    }

    /// A check gives no ticket, so nothing could give back a slot or a charge that does not count.
    #[inline]
    fn checkable<'a, K: AsRef<str>>(
        &'a self,
        call: &Call<'a, K>,
        mode: Mode,
    ) -> Result<Match<'a>, Error> {
        let met = self.resolve(call)?;
        match self.rules[met.index].needs_ticket {
            Some(option) if mode != Mode::Peek => Err(Error::invalid(format!(
                "rule {} has `{option}`, so it must learn how the call ends: reserve, then settle",
                quoted(call.rule)
            ))),
            _ => Ok(met),
        }
    }

    #[inline]
    pub(super) fn resolve<'a, K: AsRef<str>>(
        &'a self,
        call: &Call<'a, K>,
    ) -> Result<Match<'a>, Error> {
        let policy = &self.policy;
        let Some(&index) = policy.position_by_name.get(call.rule) else {
            let names = policy.rules.iter().map(Rule::name);
            return Err(unknown("rule", call.rule, names));
        };
        let rule = &policy.rules[index];
        let plan = match call.plan.map(|name| (name, rule.plans.get(name))) {
            Some((name, None)) => return Err(unknown("plan", name, rule.plan_names())),
            plan => plan.and_then(|(_, tier)| tier.copied()),
        };
        let is_blank = call.key.is_empty() || call.key.iter().any(|part| part.as_ref().is_empty());
        if is_blank && !rule.key.is_empty() {
            return Err(Error::invalid("the key, or a part of it, is empty"));
        }
        let mut met = Match::new(index, rule);
        met.cost = call.cost.unwrap_or(met.cost);
        if met.cost > Limit::MAX_COUNT {
            let most = Limit::MAX_COUNT;
            return Err(Error::invalid(format!("a cost is at most {most}")));
        }
        met.key = KeyText::given(&rule.key, call.key, policy.ipv6_prefix());
        met.tier = if policy.exempts_key(rule, call.key) {
            Tier::Unlimited
        } else {
            rule.tier_for(&met.key, plan)
        };
        Ok(met)
    }
}

#[cold]
pub(super) fn unknown<'a>(what: &str, name: &str, known: impl Iterator<Item = &'a str>) -> Error {
    let help = suggest(name, known);
    Error::invalid(format!("unknown {what} {}: {help}", quoted(name)))
}
