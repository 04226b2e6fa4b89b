//! What an admitted request leaves open until its answer is known: estimates, charges that may not
//! count, and concurrency slots.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{OptionFuture, join, join_all};
use http::{HeaderMap, StatusCode};

use super::bound::{BoundLimit, BoundTier};
use super::estimates::Estimates;
use super::verdict::{Met, Standing};
use super::{Enforcer, Rule, Verdict};
use crate::algorithm::Op;
use crate::http::grpc_web::WebTrailers;
use crate::http::{RateLimitHeaders, grpc, retry_after};
use crate::limiter::{Admission, Unclaimed};
use crate::{AsyncLimiter, Decision, Error, Limit, Request, Slot};

/// The open part of an admitted request; see [`Verdict::take_tab`].
///
/// Show it the response with [`answered`](Self::answered). Dropping it frees its slots, and leaves
/// every other charge as it is.
pub struct Tab {
    pub(super) enforcer: Arc<Enforcer>,
    pub(super) lines: Vec<Line>,
    pub(super) estimates: Estimates,
    /// For a tab that is to become a ticket: its charges go back if it never does.
    pub(super) unclaimed: Option<Unclaimed>,
    /// The status that `count` goes by, once it is known.
    outcome: Option<StatusCode>,
    web_trailers: Option<Box<WebTrailers>>,
}

/// One limit's share of a tab.
pub(super) struct Line {
    /// The rule's position in the verdict or, in a tab that is read from a ticket, the line's own.
    pub call: usize,
    pub place: Place,
    pub key: u128,
    pub cost: u64,
    /// The real cost, once the response or the caller has given it.
    pub reported: Option<u64>,
    pub decision: Decision,
    pub slot: Option<Slot>,
    /// The charge can still be corrected.
    pub is_open: bool,
}

/// Where a limit is in an enforcer.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub rule: usize,
    pub tier: usize,
    pub limit: usize,
}

impl Enforcer {
    fn tier_at(&self, place: Place) -> &BoundTier {
        &self.rules[place.rule].tiers[place.tier]
    }

    pub(super) fn limit_at(&self, place: Place) -> &BoundLimit {
        &self.tier_at(place).limits[place.limit]
    }
}

impl Tab {
    pub(super) fn new(enforcer: &Enforcer) -> Self {
        Self {
            enforcer: enforcer.myself.upgrade().expect("it is borrowed"),
            lines: Vec::new(),
            estimates: Estimates::default(),
            unclaimed: None,
            outcome: None,
            web_trailers: None,
        }
    }

    /// Notes a set that was admitted. Its `requests` are those of the limits of `rules`, each of
    /// which comes with its position in the verdict and in the policy.
    pub(super) fn add<'e>(
        &mut self,
        rules: impl Iterator<Item = (usize, usize, &'e BoundTier)>,
        requests: &[Request<'_, AsyncLimiter>],
        admission: &mut Admission,
    ) {
        let places = rules.flat_map(|(call, rule, bound)| {
            let tier = bound.position;
            (0..bound.limits.len()).map(move |limit| (call, Place { rule, tier, limit }))
        });
        let first = self.lines.len();
        let each = places.zip(requests).zip(admission.decisions.each());
        self.lines
            .extend(each.map(|(((call, place), request), decision)| Line {
                call,
                place,
                key: request.key,
                cost: request.cost,
                reported: None,
                decision: *decision,
                slot: None,
                is_open: !request.limiter.limit().is_concurrency(),
            }));
        if let Some(unclaimed) = &mut self.unclaimed {
            for (request, decision) in requests.iter().zip(admission.decisions.each()) {
                unclaimed.add_charge(*request, decision, true);
            }
        }
        for (index, slot) in admission.slots.drain(..) {
            self.lines[first + index].slot = Some(slot);
        }
        self.note_estimates(first);
    }

    #[cfg(feature = "tower")]
    pub(crate) fn clock(&self) -> &crate::clock::Clock {
        self.enforcer.limit_at(self.lines[0].place).limiter.clock()
    }

    /// Settles what the head of the response decides, and adds the rate-limit headers to it, in
    /// place of [`Verdict::headers`]. Await it before sending the head, so that the client's next
    /// request finds the quota as it should be.
    ///
    /// Returns the tab if something lasts until the body ends; wrap that in a
    /// [`TabBody`](crate::http::TabBody).
    pub async fn answered(
        mut self,
        status: StatusCode,
        headers: &mut HeaderMap,
        has_body: bool,
    ) -> Option<Self> {
        self.outcome = grpc::outcome(status, headers);
        self.web_trailers = WebTrailers::of(headers).map(Box::new);
        self.settle_by(headers, has_body).await;
        if let Some(length) = retry_after::pause_in(status, headers) {
            self.pause(length).await;
        }
        if !has_body {
            self.free_slots().await;
        }
        self.headers().apply(headers);
        let is_open = |line: &Line| line.is_open || line.slot.is_some();
        self.lines.iter().any(is_open).then_some(self)
    }

    /// As [`answered`](Self::answered), for a response that is not the service's, such as a proxy's
    /// 504. If the request cannot have reached the service, charges that depend on its answer go
    /// back. Otherwise they stay, but lead to no ban.
    pub async fn unanswered(mut self, may_have_arrived: bool, headers: &mut HeaderMap) {
        if !may_have_arrived {
            self.estimates.forget();
        }
        let is_open = |rule: &Rule| rule.counted.is_some() || rule.settled_by.is_some();
        let settled = self.settle(false, |rule, _| {
            (!may_have_arrived && is_open(rule)).then_some(0)
        });
        let _ = settled.await;
        self.free_slots().await;
        self.headers().apply(headers);
    }

    /// A piece of the body is going by.
    pub(crate) fn see(&mut self, data: &[u8]) {
        if let Some(trailers) = &mut self.web_trailers {
            trailers.see(data);
        }
    }

    /// The body has ended, with these trailers.
    pub(crate) async fn close(mut self, mut trailers: HeaderMap) {
        trailers.extend(self.web_trailers.iter().flat_map(|it| it.fields()));
        // Compressed trailers cannot be read, and must not make every call a failure.
        let if_unread = self.web_trailers.is_some().then_some(StatusCode::OK);
        self.outcome = (self.outcome.or_else(|| grpc::status_in(&trailers))).or(if_unread);
        self.settle_by(&trailers, false).await;
        self.free_slots().await;
    }

    /// Settles each charge that the outcome and these headers or trailers decide.
    async fn settle_by(&mut self, fields: &HeaderMap, more_may_come: bool) {
        let (enforcer, outcome) = (Arc::clone(&self.enforcer), self.outcome);
        for line in self.lines.iter_mut().filter(|line| line.is_open) {
            let rule = &enforcer.policy.rules[line.place.rule];
            line.reported = match outcome {
                Some(status) if !rule.counts(status) => Some(0),
                _ => (line.reported).or_else(|| enforcer.reported_cost(rule, fields)),
            };
        }
        self.note_costs();
        let settled = self.settle(outcome.is_some(), |rule, line| {
            let lacks_outcome = rule.counted.is_some() && outcome.is_none();
            let lacks_cost = rule.settled_by.is_some() && line.reported.is_none();
            let waits = more_may_come && (lacks_outcome || lacks_cost);
            (!waits).then(|| line.reported.unwrap_or(line.cost))
        });
        // Where the store is away the estimate stays charged, and the client is none the worse.
        let _ = settled.await;
    }

    /// Corrects each open charge for which `real_cost` has an answer. If the request
    /// `is_judged`, what stays charged is known to count, and so is evidence for a ban.
    pub(super) async fn settle(
        &mut self,
        is_judged: bool,
        real_cost: impl Fn(&Rule, &Line) -> Option<u64>,
    ) -> Result<(), Error> {
        let enforcer = &*self.enforcer;
        let open = self.lines.iter_mut().filter(|line| line.is_open);
        // All are sent at once, so that a client cannot dodge the later ones by leaving.
        let corrections = open.filter_map(|line| {
            let cost = real_cost(&enforcer.policy.rules[line.place.rule], line)?;
            Some(line.correct(&enforcer.limit_at(line.place).limiter, cost, is_judged))
        });
        let corrections = join_all(corrections);
        corrections.await.into_iter().collect()
    }

    async fn free_slots(&mut self) {
        let slots = self.lines.iter_mut().filter_map(|line| line.slot.take());
        let releases = join_all(slots.map(Slot::release));
        releases.await;
    }

    async fn pause(&self, length: Duration) {
        for line in &self.lines {
            let tier = self.enforcer.tier_at(line.place);
            if let Some(longest) = self.enforcer.policy.rules[line.place.rule].longest_pause
                && line.place.limit == tier.pace
            {
                let request = Request::new(&tier.limits[tier.pace].limiter, line.key);
                let _ = request.pause(length.min(longest)).await;
            }
        }
    }

    /// The lines that the client may know of, as a verdict.
    fn verdict(&self) -> Verdict<'_> {
        let mut verdict = Verdict::new(&self.enforcer);
        let is_shown = |line: &&Line| !self.enforcer.policy.rules[line.place.rule].is_shadow;
        for line in self.lines.iter().filter(is_shown) {
            verdict.enforced.push(line.decision);
            verdict.met.extend((line.place.limit == 0).then(|| Met {
                index: line.place.rule,
                lacks_key: false,
                standing: Standing::Enforced(self.enforcer.tier_at(line.place)),
            }));
        }
        verdict
    }

    fn headers(&self) -> RateLimitHeaders {
        self.verdict().headers()
    }
}

impl Line {
    async fn correct(
        &mut self,
        limiter: &AsyncLimiter,
        cost: u64,
        is_judged: bool,
    ) -> Result<(), Error> {
        self.is_open = false;
        let request = Request::new(limiter, self.key).cost(self.cost);
        let correction = request.settling(self.decision.receipt, cost);
        let evidence = (is_judged && cost > 0)
            .then(|| limiter.evidence())
            .flatten();
        let evidence =
            (evidence.as_ref()).map(|it| (request.of(it).cost(cost), Op::Charge { delay: 0 }));
        let [correction, evidence] = [correction, evidence]
            .map(|step| OptionFuture::from(step.map(|(request, op)| request.apply_alone(op))));
        if let (Some(decision), _) = join(correction, evidence).await {
            self.decision = decision?;
        }
        Ok(())
    }
}

impl Enforcer {
    /// The real cost, if the rule reads one from the response and these fields have it.
    fn reported_cost(&self, rule: &Rule, fields: &HeaderMap) -> Option<u64> {
        let name = rule.settled_by.as_ref()?;
        let text = fields.get_all(name).iter().next_back()?.to_str().ok();
        let cost = text.and_then(|text| text.trim().parse().ok());
        let cost = cost.filter(|cost| *cost <= Limit::MAX_COUNT);
        if cost.is_none() {
            self.lasting.warnings.bad_reported_cost(rule, name);
        }
        cost
    }
}

impl fmt::Debug for Tab {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tab").field(&self.verdict()).finish()
    }
}
