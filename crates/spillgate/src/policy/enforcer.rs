//! The decision path: from the rules that something meets to a verdict.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use smallvec::SmallVec;

use super::bound::{BoundRule, BoundTier};
use super::rule::Tier;
use super::verdict::{Met, Standing};
use super::warnings::{self, Warnings};
use super::{Match, Policy, RejectionWatcher, Rule, Verdict};
use crate::http::HttpRequest;
use crate::{AsyncLimiter, Decisions, Error, Request, Store};

/// How a decision treats a request that could pass if it waited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Answers at once. Only a leaky bucket admits a request for later, and reports the delay.
    Check,
    /// Holds the caller until its turn, for at most each rule's `max_delay`. If that is not enough,
    /// or `max_held` requests are waiting already, it is rejected at once and not charged.
    Wait,
    /// Books the turn that [`Wait`](Self::Wait) would, but reports the delay and does not wait.
    Book,
    /// Says what [`Check`](Self::Check) would, and charges nothing.
    Peek,
}

/// One policy bound to a store. [`Gate::current`](super::Gate::current) lends it.
///
/// On a memory store every call is ready when first polled, unless it waits for a turn.
pub struct Enforcer {
    pub(super) policy: Policy,
    pub(super) rules: Vec<BoundRule>,
    pub(super) lasting: Arc<Lasting>,
    #[cfg(feature = "tower")]
    pub(super) is_lone_limit: bool,
}

/// What one policy hands on to the next.
#[derive(Default)]
pub(super) struct Lasting {
    pub(super) held: AtomicUsize,
    pub(super) warnings: Warnings,
    pub(super) watcher: OnceLock<Box<dyn RejectionWatcher>>,
}

type Requests<'e> = SmallVec<[Request<'e, AsyncLimiter>; 2]>;

/// What the store will be asked, for the rules listed in a [`Verdict`] and in their order.
#[derive(Default)]
pub(super) struct Charges<'e> {
    pub(super) enforced: Requests<'e>,
    shadow: Vec<Request<'e, AsyncLimiter>>,
    may_hold: bool,
    meets_shadow: bool,
}

impl Enforcer {
    pub(super) fn new(policy: Policy, store: &Store, before: Option<&Self>) -> Self {
        let bind = |rule: &Rule| {
            let tallies = before.and_then(|before| {
                let position = before.policy.position_by_name.get(&rule.name)?;
                Some(Arc::clone(&before.rules[*position].tallies))
            });
            BoundRule::new(rule, store, tallies.unwrap_or_default())
        };
        Self {
            #[cfg(feature = "tower")]
            is_lone_limit: store.is_memory() && policy.is_lone_limit(),
            rules: policy.rules.iter().map(bind).collect(),
            lasting: before.map_or_else(Arc::default, |before| Arc::clone(&before.lasting)),
            policy,
        }
    }

    /// The policy that is enforced.
    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// Decides an HTTP request under every rule that it meets, all or nothing.
    ///
    /// # Errors
    ///
    /// If the store fails, or the request meets two leaky buckets or over 64 limits.
    #[inline]
    pub fn decide_request(
        &self,
        request: &HttpRequest<'_>,
        mode: Mode,
    ) -> impl Future<Output = Result<Verdict<'_>, Error>> {
        self.decide_observed(request, mode, |_| {})
    }

    /// As [`decide_request`](Self::decide_request), and first shows `observe` each rule that the
    /// request meets, in the order of [`Verdict::rules`].
    pub async fn decide_observed(
        &self,
        request: &HttpRequest<'_>,
        mode: Mode,
        observe: impl FnMut(&Match<'_>),
    ) -> Result<Verdict<'_>, Error> {
        let (mut verdict, mut charges) = (Verdict::new(self), Charges::default());
        self.prepare(request, mode, observe, &mut verdict, &mut charges);
        self.watch(request, mode, &verdict);
        if !settle_at_once(&charges, mode, &mut verdict) {
            let settled = self.settle(&charges, mode, &mut verdict).await;
            settled.inspect_err(|error| self.lasting.warnings.undecidable(error))?;
        }
        self.count_request(request, mode, &verdict);
        Ok(verdict)
    }

    /// [`Mode::Wait`] with no future to keep. For a memory store only. `None`, with nothing
    /// charged or counted, if the request meets a rule that may hold it.
    ///
    /// The caller lends the verdict, because moving one costs as much as the decision.
    #[cfg(feature = "tower")]
    #[inline]
    pub(crate) fn decide_at_once<'e>(
        &'e self,
        request: &HttpRequest<'_>,
        verdict: &mut Verdict<'e>,
    ) -> Option<Result<(), Error>> {
        use std::task::{Context, Poll, Waker};

        let mut charges = Charges::default();
        self.prepare(request, Mode::Wait, |_| {}, verdict, &mut charges);
        if charges.may_hold {
            return None;
        }
        self.watch(request, Mode::Wait, verdict);
        if settle_at_once(&charges, Mode::Wait, verdict) {
            self.count_request(request, Mode::Wait, verdict);
            return Some(Ok(()));
        }
        let polled = std::pin::pin!(self.settle(&charges, Mode::Wait, verdict))
            .poll(&mut Context::from_waker(Waker::noop()));
        let Poll::Ready(settled) = polled else {
            unreachable!("a memory store answers at the first poll");
        };
        let settled = settled.map(|()| self.count_request(request, Mode::Wait, verdict));
        Some(settled.inspect_err(|error| self.lasting.warnings.undecidable(error)))
    }

    #[inline]
    fn prepare<'e>(
        &'e self,
        request: &HttpRequest<'_>,
        mode: Mode,
        mut observe: impl FnMut(&Match<'_>),
        verdict: &mut Verdict<'e>,
        charges: &mut Charges<'e>,
    ) {
        let matched = self.policy.for_each_match(request, |met| {
            observe(met);
            self.add(met, mode, verdict, charges);
        });
        if let Err(refusal) = matched {
            verdict.refusal = Some((refusal, None));
        }
    }

    /// Lists one rule in the verdict, and what it asks of the store.
    #[inline]
    pub(super) fn add<'e>(
        &'e self,
        met: &Match<'_>,
        mode: Mode,
        verdict: &mut Verdict<'e>,
        charges: &mut Charges<'e>,
    ) {
        let is_shadow = met.rule.is_shadow;
        charges.meets_shadow |= is_shadow;
        let standing = match (met.refusal, met.tier) {
            (Some(_), _) if is_shadow => Standing::ShadowRefusing,
            (Some(refusal), _) => {
                verdict.refusal.get_or_insert((refusal, Some(met.index)));
                Standing::Refusing
            }
            (None, Tier::Unlimited) => Standing::Exempt,
            (None, Tier::Limited(tier)) => {
                let tier = &self.rules[met.index].tiers[tier];
                if is_shadow {
                    charges.shadow.extend(requests(tier, met, mode));
                    Standing::Shadow(tier)
                } else {
                    requests(tier, met, mode).for_each(|request| charges.enforced.push(request));
                    charges.may_hold |= tier.may_hold;
                    Standing::Enforced(tier)
                }
            }
        };
        verdict.met.push(Met {
            index: met.index,
            lacks_key: met.lacks_key,
            standing,
        });
    }

    /// Counts and logs what suggests that the set-up is wrong.
    #[inline]
    fn watch(&self, request: &HttpRequest<'_>, mode: Mode, verdict: &Verdict<'_>) {
        if mode == Mode::Peek {
            return;
        }
        let mut reads_address = self.policy.enforced_needs.address;
        for met in verdict.met.iter().filter(|met| met.lacks_key) {
            let tally = &self.rules[met.index].tallies.missing_key;
            warnings::missing_key(tally, &self.policy.rules[met.index]);
            reads_address = true;
        }
        if reads_address {
            self.lasting.warnings.watch_peer(&self.policy, request);
        }
        if let Some(refusal) = verdict.refusal() {
            self.lasting.warnings.refused(refusal);
        }
    }

    /// Asks the store, and completes the verdict.
    #[inline]
    pub(super) async fn settle(
        &self,
        charges: &Charges<'_>,
        mode: Mode,
        verdict: &mut Verdict<'_>,
    ) -> Result<(), Error> {
        if verdict.refusal.is_some() {
            return Ok(());
        }
        let requests = &charges.enforced[..];
        // The rare paths are boxed, so that the common one has a small future to move.
        if !requests.is_empty() {
            let decisions = match mode {
                Mode::Peek => AsyncLimiter::peek_all(requests).await,
                Mode::Wait if charges.may_hold => Box::pin(self.hold(requests)).await,
                _ => AsyncLimiter::check_all(requests).await,
            };
            verdict.enforced = decisions?.0;
        }
        if charges.meets_shadow {
            Box::pin(self.settle_shadows(&charges.shadow, mode, verdict)).await;
        }
        Ok(())
    }

    async fn hold(&self, requests: &[Request<'_, AsyncLimiter>]) -> Result<Decisions, Error> {
        let most = self.policy.settings.max_held;
        if let Some(_place) = Place::take(&self.lasting.held, most) {
            return AsyncLimiter::wait_all(requests).await;
        }
        self.lasting.warnings.queue_is_full(most);
        let impatient = requests
            .iter()
            .map(|request| request.max_wait(Duration::ZERO));
        AsyncLimiter::check_all(&impatient.collect::<Requests<'_>>()).await
    }

    /// Each shadow rule is decided as if it alone were added to the enforced ones: it is charged
    /// only for what those admit. Nothing here, not even a failure, reaches the client.
    async fn settle_shadows(
        &self,
        mut requests: &[Request<'_, AsyncLimiter>],
        mode: Mode,
        verdict: &mut Verdict<'_>,
    ) {
        let may_charge = mode != Mode::Peek && verdict.is_allowed();
        for met in &verdict.met {
            let would_reject = match met.standing {
                Standing::Shadow(tier) => {
                    let own;
                    (own, requests) = requests.split_at(tier.limits.len());
                    let decisions = if may_charge {
                        AsyncLimiter::check_all(own).await
                    } else {
                        AsyncLimiter::peek_all(own).await
                    };
                    let decision = decisions.ok().map(|decisions| decisions.overall());
                    verdict.shadow.push(decision);
                    decision.is_some_and(|decision| !decision.is_allowed())
                }
                standing => matches!(standing, Standing::ShadowRefusing),
            };
            if would_reject && mode != Mode::Peek {
                let tally = &self.rules[met.index].tallies.shadow_rejected;
                warnings::shadow_rejected(tally, &self.policy.rules[met.index]);
            }
        }
    }
}

/// Settles the commonest case, one limit in memory, without the cost of a set or a future. Returns
/// whether it did.
#[inline(always)]
pub(super) fn settle_at_once(charges: &Charges<'_>, mode: Mode, verdict: &mut Verdict<'_>) -> bool {
    let is_plain_check = match mode {
        Mode::Check | Mode::Book => true,
        Mode::Wait => !charges.may_hold,
        Mode::Peek => false,
    };
    if let [request] = &charges.enforced[..]
        && is_plain_check
        && !charges.meets_shadow
        && verdict.refusal.is_none()
        && let Some(decision) = request.check_in_memory()
    {
        verdict.enforced.push(decision);
        return true;
    }
    false
}

#[inline]
pub(super) fn requests<'e>(
    tier: &'e BoundTier,
    met: &Match<'_>,
    mode: Mode,
) -> impl Iterator<Item = Request<'e, AsyncLimiter>> {
    tier.limits.iter().map(move |limit| {
        let request = limit.limiter.request(&met.key).cost(met.cost);
        match mode {
            Mode::Wait | Mode::Book => request.max_delay(limit.max_delay),
            Mode::Check | Mode::Peek => request,
        }
    })
}

/// One of the `max_held` places for a waiting request, freed however the wait ends.
struct Place<'a>(&'a AtomicUsize);

impl<'a> Place<'a> {
    fn take(held: &'a AtomicUsize, most: usize) -> Option<Self> {
        let one_more = |count| (count < most).then_some(count + 1);
        let taken = held.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more);
        taken.is_ok().then(|| Self(held))
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
