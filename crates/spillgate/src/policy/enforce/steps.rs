//! From a list of matches to their decisions.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use smallvec::SmallVec;

use super::verdict::Met;
use super::{ActivePolicy, Mode, Verdict};
use crate::algorithm::Op;
use crate::decision::NEVER;
use crate::limiter::{Admission, Manner, Want, admit, admit_each, check_at_once, check_batch};
use crate::policy::active::ActiveRule;
use crate::policy::matching::{Charge, Match};
use crate::policy::rules::refusal::Refusal;
use crate::policy::rules::rule::Tier;
use crate::{Decision, Error};

/// What the matches of one verdict ask of the store.
pub(super) struct Asks<'e> {
    pub mode: Mode,
    /// In the order of the verdict's decisions.
    requests: SmallVec<[Want<'e>; 2]>,
    may_wait: bool,
    /// Something stays open after the decision, or would were it not a peek.
    leaves_pending: bool,
    /// Not all of them are simply enforced together.
    has_others: bool,
}

/// The steps of a decision, in their order. Each decides the matches of one kind.
#[derive(Clone, Copy, PartialEq)]
enum Step {
    Unconditional(Charge),
    Quota,
    Enforced,
    Shadow,
}

impl Step {
    #[inline(always)]
    fn of(met: &Met<'_>) -> Self {
        match met.charge {
            Charge::IfAdmitted if met.rule.is_shadow => Self::Shadow,
            Charge::IfAdmitted if met.is_quota => Self::Quota,
            Charge::IfAdmitted => Self::Enforced,
            charge => Self::Unconditional(charge),
        }
    }
}

/// Positions among a verdict's matches.
type Positions = SmallVec<[usize; 8]>;

impl<'e> Asks<'e> {
    #[inline(always)]
    pub fn new(mode: Mode) -> Self {
        Self {
            mode,
            requests: SmallVec::new(),
            may_wait: false,
            leaves_pending: matches!(mode, Mode::Reserve { .. }),
            has_others: mode == Mode::Batch,
        }
    }

    /// Lists one match in the verdict, and what it asks of the store.
    #[inline(always)]
    pub fn add(
        &mut self,
        rule: &'e Arc<ActiveRule>,
        met: &Match<'_>,
        is_http: bool,
        verdict: &mut Verdict<'e>,
    ) {
        let (mode, mut refusal) = (self.mode, met.refusal);
        let mut is_estimate = matches!(mode, Mode::Reserve { .. });
        if let Some(option) = rule.needs_answer.filter(|_| !met.is_exempt()) {
            self.leaves_pending |= mode.sees_answer();
            is_estimate |= mode == Mode::Serve
                && (met.rule.counted.is_some() || met.rule.settled_by.is_some());
            if is_http && !mode.sees_answer() {
                refusal = Some(Refusal::NoAnswer(option));
            }
        }
        let tier = match (refusal, met.tier) {
            (None, Tier::Limited(tier)) => Some(&rule.tiers[tier]),
            _ => None,
        };
        if let Some(refusal) = refusal.filter(|_| !rule.is_shadow) {
            verdict.refusal.get_or_insert((refusal, Some(rule.rule())));
        }
        let listed = Met {
            rule,
            tier,
            first: self.requests.len() as u32,
            descriptor: met.descriptor,
            charge: met.charge,
            is_quota: met.is_quota,
            is_refusing: refusal.is_some(),
            is_decided: false,
        };
        verdict.met.push(listed);
        let Some(tier) = tier else { return };
        self.has_others |= Step::of(&listed) != Step::Enforced;
        self.may_wait |= tier.may_hold && mode.waits() && !rule.is_shadow;
        for limit in &tier.limits {
            let cost = if limit.limit.is_concurrency() {
                1
            } else {
                met.cost
            };
            let request = limit
                .limiter
                .request(&met.key)
                .cost(cost)
                .estimate(is_estimate);
            self.requests
                .push(match mode.waits() || mode == Mode::Book {
                    true => request.max_delay(limit.max_delay),
                    false => request,
                });
        }
    }

    /// The one shortcut. It decides the commonest case, one plain check that needs no trip to a
    /// shared store, with no set or future to build. Returns whether it did.
    #[inline(always)]
    pub fn decide_at_once(&self, verdict: &mut Verdict<'e>) -> bool {
        if let ([request], [met]) = (&self.requests[..], &mut verdict.met[..])
            && !(self.mode == Mode::Peek || self.may_wait || self.leaves_pending || self.has_others)
            && let Some(decision) = check_at_once(*request)
        {
            (met.is_decided, verdict.is_allowed) = (true, decision.is_allowed());
            verdict.decisions.push(decision);
            return true;
        }
        false
    }

    /// Asks the store, and completes the verdict.
    pub async fn decide(
        &self,
        policy: &ActivePolicy,
        verdict: &mut Verdict<'e>,
    ) -> Result<(), Error> {
        if self.has_others {
            // Boxed, so that the common call has a small future to move.
            return Box::pin(self.decide_in_steps(policy, verdict)).await;
        }
        let mut admission = self.admit_enforced(policy, &self.requests).await?;
        verdict.is_allowed = admission.decisions.is_allowed();
        if self.leaves_pending {
            self.keep_pending(verdict, 0..verdict.met.len(), &mut admission);
        }
        verdict.decisions = admission.decisions.0;
        verdict.met.iter_mut().for_each(|met| met.is_decided = true);
        Ok(())
    }

    async fn decide_in_steps(
        &self,
        policy: &ActivePolicy,
        verdict: &mut Verdict<'e>,
    ) -> Result<(), Error> {
        (verdict.decisions).resize(self.requests.len(), Decision::default());
        if self.mode == Mode::Batch {
            verdict.is_allowed = true;
            return self
                .decide_each(verdict, &select(verdict, |_| true), Manner::CHECK)
                .await;
        }
        for charge in [Charge::Refund, Charge::Always, Charge::Never] {
            self.decide_unconditional(verdict, charge).await?;
        }
        let [quotas, enforced, shadows] = [Step::Quota, Step::Enforced, Step::Shadow]
            .map(|step| select(verdict, |met| Step::of(met) == step));
        let requests = self.requests_of(verdict, &enforced);
        if !quotas.is_empty() || !is_admitted(verdict) {
            // Looking first keeps a blocked client from touching the quotas at all.
            let looking = Manner {
                may_ban: true,
                ..Manner::PEEK
            };
            self.record(verdict, &enforced, admit(&requests, looking).await?);
            self.decide_each(verdict, &quotas, self.manner_after(verdict))
                .await?;
        }
        if is_admitted(verdict) {
            self.record(
                verdict,
                &enforced,
                self.admit_enforced(policy, &requests).await?,
            );
        }
        verdict.is_allowed = is_admitted(verdict);
        // Another call has taken the last of an enforced limit since we looked.
        for met in quotas
            .iter()
            .filter(|_| !verdict.is_allowed)
            .map(|at| verdict.met[*at])
        {
            for (request, decision) in self.requests[met.places()]
                .iter()
                .zip(&mut verdict.decisions[met.places()])
            {
                if let Some(receipt) = decision.receipt.take() {
                    request.undo(receipt);
                    decision.remaining += receipt.cost;
                }
            }
        }
        // Each shadow rule is decided as if it alone were added to the enforced ones: it is charged
        // only for what those admit. Nothing here, not even a failure, reaches the client.
        let _ = self
            .decide_each(verdict, &shadows, self.manner_after(verdict))
            .await;
        Ok(())
    }

    /// Decides the enforced matches, all or nothing. No more than `max_held` requests wait at once.
    async fn admit_enforced(
        &self,
        policy: &ActivePolicy,
        requests: &[Want<'e>],
    ) -> Result<Admission, Error> {
        let (lasting, most) = (&policy.lasting, policy.policy.settings.max_held);
        let place = self.may_wait.then(|| Place::take(&lasting.held, most));
        let impatient: Vec<_>;
        let (requests, manner) = match place {
            None if self.mode == Mode::Peek => (requests, Manner::PEEK),
            None => (requests, Manner::CHECK),
            Some(Some(_)) => (requests, Manner::WAIT),
            Some(None) => {
                lasting.warnings.queue_is_full(most);
                impatient = requests
                    .iter()
                    .map(|it| it.max_wait(Duration::ZERO))
                    .collect();
                (
                    &impatient[..],
                    Manner {
                        may_ban: false,
                        ..Manner::WAIT
                    },
                )
            }
        };
        admit(requests, manner).await
    }

    /// Decides the matches whose charge does not depend on the verdict.
    async fn decide_unconditional(
        &self,
        verdict: &mut Verdict<'e>,
        charge: Charge,
    ) -> Result<(), Error> {
        let positions = select(verdict, |met| Step::of(met) == Step::Unconditional(charge));
        // Only a check can tell units that just fit from a debt.
        let manner = if charge == Charge::Always {
            Manner::CHECK
        } else {
            Manner::PEEK
        };
        if charge != Charge::Refund {
            self.decide_each(verdict, &positions, manner).await?;
        }
        for at in positions {
            verdict.met[at].is_decided = true;
            let (met, is_over) = (verdict.met[at], verdict.is_over(&verdict.met[at]));
            for (request, decision) in self.requests[met.places()]
                .iter()
                .zip(&mut verdict.decisions[met.places()])
            {
                let has_no_room = match charge {
                    Charge::Never => decision.remaining == 0,
                    _ => !decision.is_allowed(),
                };
                if charge == Charge::Refund {
                    // A refund needs the store, and its absence must not leave the rest undecided.
                    *decision = match request.entry().apply(Op::Refund(None)).await {
                        Ok(refunded) => refunded,
                        Err(_) => request.cost(0).entry().apply(Op::Peek).await?,
                    };
                } else if charge == Charge::Always && is_over {
                    // The check knows of any ban, and the charge of the debt.
                    *decision =
                        decision.and(&request.entry().apply(Op::Charge { delay: 0 }).await?);
                }
                decision.retry_after = match (has_no_room, request.limiter.limit().capacity) {
                    (false, _) => 0,
                    (true, 0) => NEVER,
                    (true, _) => decision.next_unit_after.max(1),
                };
            }
        }
        Ok(())
    }

    /// Decides each of these matches by itself, in order.
    async fn decide_each(
        &self,
        verdict: &mut Verdict<'e>,
        positions: &[usize],
        manner: Manner,
    ) -> Result<(), Error> {
        // Most ask one thing of the store, and go to it as one batch. Rules share no usage, so the
        // others can follow.
        let is_simple = |at: &usize| manner == Manner::CHECK && verdict.met[*at].rule.is_simple;
        let (simple, others): (Positions, Positions) =
            positions.iter().copied().partition(is_simple);
        if simple.len() == verdict.met.len() {
            verdict.decisions = check_batch(&self.requests, |it| it).await?.into();
            verdict.met.iter_mut().for_each(|met| met.is_decided = true);
        } else if !simple.is_empty() {
            let decisions = check_batch(&self.requests_of(verdict, &simple), |it| it).await?;
            self.record(verdict, &simple, SmallVec::from(decisions).into());
        }
        let sets = Vec::from_iter(
            others
                .iter()
                .map(|at| &self.requests[verdict.met[*at].places()]),
        );
        let mut outcome = Ok(());
        for (at, admission) in others.iter().zip(admit_each(&sets, manner).await) {
            match admission {
                Ok(admission) => self.record(verdict, &[*at], admission),
                Err(error) => outcome = Err(error),
            }
        }
        outcome
    }

    /// How to decide a match that is charged only if nothing so far has rejected the request.
    fn manner_after(&self, verdict: &Verdict<'_>) -> Manner {
        match self.mode != Mode::Peek && is_admitted(verdict) {
            true => Manner::CHECK,
            false => Manner::PEEK,
        }
    }

    fn requests_of(&self, verdict: &Verdict<'_>, positions: &[usize]) -> SmallVec<[Want<'e>; 4]> {
        let each = positions
            .iter()
            .flat_map(|at| &self.requests[verdict.met[*at].places()]);
        each.copied().collect()
    }

    /// Puts the decisions on the requests of these matches in their places.
    fn record(&self, verdict: &mut Verdict<'e>, positions: &[usize], mut admission: Admission) {
        if self.leaves_pending {
            self.keep_pending(verdict, positions.iter().copied(), &mut admission);
        }
        let mut decisions = admission.decisions.each();
        for at in positions {
            let met = &mut verdict.met[*at];
            let own = decisions
                .split_off(..met.places().len())
                .unwrap_or_default();
            verdict.decisions[met.places()].copy_from_slice(own);
            met.is_decided = true;
        }
    }

    fn keep_pending(
        &self,
        verdict: &mut Verdict<'e>,
        positions: impl Iterator<Item = usize>,
        admission: &mut Admission,
    ) {
        if self.mode == Mode::Peek || !admission.decisions.is_allowed() {
            return;
        }
        let for_ticket = matches!(self.mode, Mode::Reserve { .. });
        let mut slots = admission.slots.drain(..).peekable();
        let mut decisions = admission.decisions.each().iter().enumerate();
        for at in positions {
            let met = verdict.met[at];
            let Some(tier) = met.tier else { continue };
            let each = self.requests[met.places()].iter().zip(&mut decisions);
            let charged = each.map(|(request, (nth, decision))| {
                let slot = slots.next_if(|(taker, _)| *taker == nth);
                (request, *decision, slot.map(|(_, slot)| slot))
            });
            // A shadow rule that only peeked, beside a request that was rejected, leaves nothing.
            if !met.rule.is_shadow || verdict.is_allowed {
                (verdict.pending.get_or_insert_default()).add(
                    (at, for_ticket),
                    (met.rule, tier),
                    charged,
                );
            }
        }
    }
}

fn select(verdict: &Verdict<'_>, is_wanted: impl Fn(&Met<'_>) -> bool) -> Positions {
    let is_asked = |at: &usize| verdict.met[*at].tier.is_some() && is_wanted(&verdict.met[*at]);
    (0..verdict.met.len()).filter(is_asked).collect()
}

/// As far as is known: a match that is not yet decided counts as having room.
fn is_admitted(verdict: &Verdict<'_>) -> bool {
    let is_over = |met: &Met<'_>| !met.rule.is_shadow && verdict.is_over(met);
    let mut quotas = verdict
        .met
        .iter()
        .filter(|met| met.is_quota && met.tier.is_some())
        .peekable();
    let are_quotas_used_up = quotas.peek().is_some() && quotas.all(is_over);
    !are_quotas_used_up && !verdict.met.iter().any(|met| !met.is_quota && is_over(met))
}

/// One of the `max_held` places for a waiting request, freed however the wait ends.
struct Place<'a>(&'a AtomicUsize);

impl<'a> Place<'a> {
    fn take(taken: &'a AtomicUsize, most: usize) -> Option<Self> {
        let one_more = |count| (count < most).then_some(count + 1);
        (taken.fetch_update(Relaxed, Relaxed, one_more).is_ok()).then(|| Self(taken))
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
