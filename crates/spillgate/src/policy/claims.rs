//! Deciding a call of Envoy's rate limit service, whose descriptors each make claims on limits.

use std::cmp::Reverse;

use smallvec::SmallVec;

use super::bound::Tallies;
use super::warnings;
use super::{Outcome, Rule};
use crate::algorithm::Op;
use crate::limiter::MAX_REQUESTS;
use crate::{AsyncLimiter, Decision, Error, Key, Limit, Request};

/// What a descriptor does to its limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hits {
    /// Units that the request would use. They are charged only if the whole call is admitted.
    Asked(u64),
    /// Units that may have been used already, and so are always charged, into debt if need be.
    Spent(u64),
    /// As `Spent`, but given for the whole call, so that a rule's `cost` multiplies them.
    SpentByCall(u64),
    /// Charges nothing, and is over the limit when nothing remains.
    Probe,
    /// Units to give back. Never over the limit.
    Returned(u64),
}

/// What one descriptor wants of one limit and, once [decided](Claims::decide), what it got.
#[derive(Clone, Copy)]
pub struct Claim<'a> {
    descriptor: usize,
    request: Request<'a, AsyncLimiter>,
    hits: Hits,
    is_shadow: bool,
    is_quota: bool,
    /// The policy's rule, unless the limit comes from elsewhere.
    pub(super) rule: Option<(&'a Rule, &'a Tallies)>,
    decision: Decision,
    lacks_room: bool,
}

impl<'a> Claim<'a> {
    /// A claim by the descriptor at position `descriptor` in its call.
    #[inline]
    pub fn new(descriptor: usize, limiter: &'a AsyncLimiter, key: impl Key, hits: Hits) -> Self {
        let cost = match hits {
            Hits::Asked(units) | Hits::Returned(units) => units,
            Hits::Spent(units) | Hits::SpentByCall(units) => units,
            Hits::Probe => 0,
        };
        Self {
            descriptor,
            // One more than any limit holds is as good as any number, and exact on every store.
            request: limiter.request(key).cost(cost.min(Limit::MAX_COUNT + 1)),
            hits,
            is_shadow: false,
            is_quota: false,
            rule: None,
            decision: Decision::default(),
            lacks_room: false,
        }
    }

    /// A shadow claim is counted, but is never over the limit.
    #[must_use]
    pub fn shadow(self, is_shadow: bool) -> Self {
        Self { is_shadow, ..self }
    }

    /// Quotas are alternatives: they reject a call only when every one of them is over its limit.
    #[must_use]
    pub fn quota(self, is_quota: bool) -> Self {
        Self { is_quota, ..self }
    }

    /// The limiter that the claim is on.
    pub fn limiter(&self) -> &'a AsyncLimiter {
        self.request.limiter
    }

    /// The policy's rule that made the claim, if one did.
    pub fn rule(&self) -> Option<&'a Rule> {
        self.rule.map(|(rule, _)| rule)
    }

    /// What remains, and when that grows.
    pub fn decision(&self) -> Decision {
        self.decision
    }

    /// Whether the descriptor is over this limit.
    pub fn is_over(&self) -> bool {
        self.lacks_room && !self.is_shadow
    }

    /// Whether it is over the limit in a way that alone rejects the call.
    pub fn rejects(&self) -> bool {
        self.is_over() && !self.is_quota
    }

    /// The position of the descriptor that made the claim.
    pub fn descriptor(&self) -> usize {
        self.descriptor
    }

    pub(super) fn repeats(&self, other: &Self) -> bool {
        std::ptr::eq(self.request.limiter, other.request.limiter)
            && (self.request.key, self.hits) == (other.request.key, other.hits)
    }

    /// Which step decides the claim.
    fn part(&self) -> Part {
        match self.hits {
            Hits::Asked(_) if self.is_shadow => Part::Shadow,
            Hits::Asked(_) if self.is_quota => Part::Quota,
            Hits::Asked(_) => Part::Enforced,
            Hits::Spent(_) | Hits::SpentByCall(_) => Part::Spent,
            Hits::Probe => Part::Probe,
            Hits::Returned(_) => Part::Returned,
        }
    }

    fn record(&mut self, decision: Decision) {
        self.decision = decision;
        self.lacks_room = match self.hits {
            Hits::Asked(_) | Hits::Spent(_) | Hits::SpentByCall(_) => !decision.is_allowed(),
            Hits::Probe => decision.remaining() == 0,
            Hits::Returned(_) => false,
        };
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Enforced,
    Quota,
    Shadow,
    Spent,
    Probe,
    Returned,
}

/// How the claims of one step go to the store.
#[derive(Clone, Copy)]
enum Way {
    Peek,
    CheckAll,
    CheckEach,
}

/// The claims of one call. None may be on a leaky bucket, since Envoy holds no request.
#[derive(Default)]
pub struct Claims<'a>(pub(super) Vec<Claim<'a>>);

impl<'a> Claims<'a> {
    /// Adds a claim.
    #[inline]
    pub fn push(&mut self, claim: Claim<'a>) {
        self.0.push(claim);
    }

    /// The claim that answers for a descriptor: one that is over its limit, or else the one with
    /// the least left. The policy's shadow rules answer for nothing.
    pub fn tightest(&self, descriptor: usize) -> Option<&Claim<'a>> {
        let shown = |claim: &&Claim<'_>| !(claim.is_shadow && claim.rule.is_some());
        let own = self.0.iter().filter(|claim| claim.descriptor == descriptor);
        own.filter(shown).max_by_key(|claim| {
            let Decision {
                remaining,
                retry_after,
                ..
            } = claim.decision;
            let standing = (claim.rejects(), claim.is_over(), !claim.is_shadow);
            (standing, retry_after, Reverse(remaining))
        })
    }

    /// Decides the call, and says whether it is admitted. If it is not, nothing that it
    /// [asked](Hits::Asked) for is charged.
    ///
    /// # Errors
    ///
    /// With nothing charged, if there are over 64 claims.
    pub async fn decide(&mut self) -> Result<bool, Error> {
        if let [claim] = &mut self.0[..]
            && claim.part() == Part::Enforced
        {
            claim.record(claim.request.check().await?);
            return Ok(!claim.lacks_room);
        }
        // Boxed, so that the common call has a small future to move.
        Box::pin(self.decide_in_steps()).await
    }

    /// What became of a settled call under each rule, or each limit from elsewhere: its first
    /// claim, the outcome, and whether that was degraded. Giving units back is no decision.
    ///
    /// With `admits_all`, the caller lets the call pass whatever was settled.
    #[inline]
    pub fn outcomes(&self, admits_all: bool) -> impl Iterator<Item = (&Claim<'a>, Outcome, bool)> {
        let is_admitted = self.is_admitted();
        let groups = (self.0).chunk_by(|a, b| a.descriptor == b.descriptor && of_one_rule(a, b));
        let decided = groups.filter(|group| group[0].part() != Part::Returned);
        decided.map(move |group| {
            let outcome = match (group.iter().any(|claim| claim.lacks_room), is_admitted) {
                (true, _) if group[0].is_shadow || admits_all => Outcome::ShadowRejected,
                // A spent quota, where another had room, has rejected nothing.
                (true, true) | (false, false) => Outcome::Uncharged,
                (true, false) => Outcome::Rejected,
                (false, true) => Outcome::Allowed,
            };
            let is_degraded = group.iter().any(|claim| claim.decision.is_degraded());
            (&group[0], outcome, is_degraded)
        })
    }

    async fn decide_in_steps(&mut self) -> Result<bool, Error> {
        if self.are_too_many() {
            return Err(Error::invalid(format!(
                "a call may meet at most {MAX_REQUESTS} limits"
            )));
        }
        self.decide_unconditional().await?;
        let is_admitted = self.decide_asked().await?;
        self.decide_shadows().await?;
        Ok(is_admitted)
    }

    async fn decide_unconditional(&mut self) -> Result<(), Error> {
        for claim in self.0.iter_mut().filter(|it| it.part() == Part::Returned) {
            // A refund needs the store, and its absence must not leave the rest undecided.
            claim.record(match claim.request.apply(Op::Refund(None)).await {
                Ok(decision) => decision,
                Err(_) => claim.request.cost(0).peek().await?,
            });
        }
        // Only a check can tell units that just fit from a debt.
        decide_part(&mut self.0, Part::Spent, Way::CheckEach).await?;
        for claim in &mut self.0 {
            if claim.part() == Part::Spent && claim.lacks_room {
                claim.decision = claim.request.apply(Op::Charge { delay: 0 }).await?;
            }
        }
        decide_part(&mut self.0, Part::Probe, Way::Peek).await
    }

    async fn decide_asked(&mut self) -> Result<bool, Error> {
        let has_quotas = self.0.iter().any(|claim| claim.part() == Part::Quota);
        if has_quotas || !self.is_admitted() {
            // Looking first keeps a blocked client from touching the quotas at all.
            decide_part(&mut self.0, Part::Enforced, Way::Peek).await?;
            let way = self.way_if_admitted(Way::CheckEach);
            decide_part(&mut self.0, Part::Quota, way).await?;
        }
        if self.is_admitted() {
            decide_part(&mut self.0, Part::Enforced, Way::CheckAll).await?;
        }
        if self.is_admitted() {
            return Ok(true);
        }
        // Another call took the last of an enforced limit since we looked.
        for claim in self.0.iter_mut().filter(|it| it.part() == Part::Quota) {
            if let Some(receipt) = claim.decision.receipt()
                && let Ok(remaining) = claim.request.refund(receipt).await
            {
                claim.decision.remaining = remaining;
            }
        }
        Ok(false)
    }

    /// Each shadow rule is decided as if it alone were added to the enforced ones.
    async fn decide_shadows(&mut self) -> Result<(), Error> {
        let way = self.way_if_admitted(Way::CheckAll);
        for claims in self.0.chunk_by_mut(of_one_rule) {
            decide_part(claims, Part::Shadow, way).await?;
            if let Some(claim) = claims.iter().find(|it| it.is_shadow && it.lacks_room)
                && let Some((rule, tallies)) = claim.rule
            {
                warnings::shadow_rejected(&tallies.shadow_rejected, rule);
            }
        }
        Ok(())
    }

    pub(super) fn are_too_many(&self) -> bool {
        self.0.len() > MAX_REQUESTS
    }

    fn way_if_admitted(&self, way: Way) -> Way {
        if self.is_admitted() { way } else { Way::Peek }
    }

    /// As far as is known: a claim that is not yet decided counts as having room.
    fn is_admitted(&self) -> bool {
        let mut quotas = self.0.iter().filter(|claim| claim.is_quota).peekable();
        let are_quotas_spent = quotas.peek().is_some() && quotas.all(Claim::is_over);
        !are_quotas_spent && !self.0.iter().any(Claim::rejects)
    }
}

fn of_one_rule(a: &Claim<'_>, b: &Claim<'_>) -> bool {
    matches!((a.rule(), b.rule()), (Some(a), Some(b)) if std::ptr::eq(a, b))
}

/// Decides the claims of one part, in one trip to the store.
async fn decide_part(claims: &mut [Claim<'_>], part: Part, way: Way) -> Result<(), Error> {
    let own = claims.iter().filter(|claim| claim.part() == part);
    let requests: SmallVec<[_; 4]> = own.map(|claim| claim.request).collect();
    if requests.is_empty() {
        return Ok(());
    }
    let decisions = match way {
        Way::Peek => AsyncLimiter::peek_all(&requests).await?.0,
        Way::CheckAll => AsyncLimiter::check_all(&requests).await?.0,
        Way::CheckEach => AsyncLimiter::check_batch(&requests).await?.into(),
    };
    let own = claims.iter_mut().filter(|claim| claim.part() == part);
    own.zip(decisions)
        .for_each(|(claim, decision)| claim.record(decision));
    Ok(())
}
