//! The decision path: from the rules that something meets to a verdict.

use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock, Weak};

use smallvec::SmallVec;

use super::bound::{BoundRule, BoundTier};
use super::rule::Tier;
use super::tickets::Issuer;
use super::verdict::{Met, Standing};
use super::warnings::{self, Warnings};
use super::{Match, Mode, Policy, Refusal, RejectionWatcher, Rule, Tab, Verdict};
use crate::algorithm::Op;
use crate::http::HttpRequest;
use crate::limiter::{Manner, admit};
use crate::{AsyncLimiter, Error, Request, Store};

/// One policy bound to a store. [`Gate::current`](super::Gate::current) lends it.
///
/// On a memory store every call is ready when first polled, unless it waits for a turn.
pub struct Enforcer {
    pub(super) policy: Policy,
    pub(super) rules: Vec<BoundRule>,
    pub(super) lasting: Arc<Lasting>,
    pub(super) tickets: Issuer,
    /// For tabs, which outlive the borrow that they were opened under.
    pub(super) myself: Weak<Self>,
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
    /// Something stays open after the decision, or would were it not a peek.
    opens_tab: bool,
    is_for_a_ticket: bool,
    /// The caller will never see the response.
    is_blind: bool,
}

impl Charges<'_> {
    pub(super) fn for_a_ticket() -> Self {
        Self {
            opens_tab: true,
            is_for_a_ticket: true,
            ..Self::default()
        }
    }
}

impl Enforcer {
    pub(super) fn new(policy: Policy, store: &Store, before: Option<&Self>) -> Arc<Self> {
        let bind = |rule: &Rule| {
            let tallies = before.and_then(|before| {
                let position = before.policy.position_by_name.get(&rule.name)?;
                Some(Arc::clone(&before.rules[*position].tallies))
            });
            BoundRule::new(rule, store, tallies.unwrap_or_default())
        };
        let rules = policy.rules.iter().map(bind).collect();
        Arc::new_cyclic(|myself| Self {
            #[cfg(feature = "tower")]
            is_lone_limit: store.is_memory() && policy.is_lone_limit(),
            rules,
            tickets: Issuer::new(store),
            myself: myself.clone(),
            lasting: before.map_or_else(Arc::default, |before| Arc::clone(&before.lasting)),
            policy,
        })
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
        if !check_at_once(&charges, mode, &mut verdict) {
            let asked = self.ask_store(&charges, mode, &mut verdict).await;
            asked.inspect_err(|error| self.lasting.warnings.undecidable(error))?;
        }
        self.count_request(request, mode, &verdict);
        Ok(verdict)
    }

    /// [`Mode::Serve`] with no future to keep. For a memory store only. `None`, with nothing
    /// charged or counted, if the request meets a rule that may hold it or needs its answer.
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
        self.prepare(request, Mode::Serve, |_| {}, verdict, &mut charges);
        if charges.may_hold || charges.opens_tab {
            return None;
        }
        self.watch(request, Mode::Serve, verdict);
        if check_at_once(&charges, Mode::Serve, verdict) {
            self.count_request(request, Mode::Serve, verdict);
            return Some(Ok(()));
        }
        let polled = std::pin::pin!(self.ask_store(&charges, Mode::Serve, verdict))
            .poll(&mut Context::from_waker(Waker::noop()));
        let Poll::Ready(asked) = polled else {
            unreachable!("a memory store answers at the first poll");
        };
        let asked = asked.map(|()| self.count_request(request, Mode::Serve, verdict));
        Some(asked.inspect_err(|error| self.lasting.warnings.undecidable(error)))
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
        charges.is_blind = !matches!(mode, Mode::Serve | Mode::Peek);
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
        let mut refusal = met.refusal;
        if let Some(option) = self.rules[met.index].needs_answer
            && !met.is_exempt()
        {
            match charges.is_blind {
                true => refusal = Some(Refusal::NoAnswer(option)),
                // A peek opens none, but must see slots as a tab would.
                false => charges.opens_tab |= matches!(mode, Mode::Serve | Mode::Peek),
            }
        }
        let standing = match (refusal, met.tier) {
            (Some(_), _) if is_shadow => Standing::ShadowRefusing,
            (Some(refusal), _) => {
                verdict.refusal.get_or_insert((refusal, Some(met.index)));
                Standing::Refusing
            }
            (None, Tier::Unlimited) => Standing::Exempt,
            (None, Tier::Limited(tier)) => {
                let tier = &self.rules[met.index].tiers[tier];
                let is_estimate = charges.is_for_a_ticket
                    || met.rule.counted.is_some()
                    || met.rule.settled_by.is_some();
                let is_estimate = is_estimate && charges.opens_tab;
                let requests = requests(tier, met, mode).map(|it| it.estimate(is_estimate));
                if is_shadow {
                    charges.shadow.extend(requests);
                    Standing::Shadow(tier)
                } else {
                    requests.for_each(|request| charges.enforced.push(request));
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
    pub(super) async fn ask_store(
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
        if charges.opens_tab || charges.may_hold && mode.waits() {
            Box::pin(self.admit_enforced(charges, mode, verdict)).await?;
        } else if !requests.is_empty() {
            let decisions = match mode {
                Mode::Peek => AsyncLimiter::peek_all(requests).await,
                _ => AsyncLimiter::check_all(requests).await,
            };
            verdict.enforced = decisions?.0;
        }
        if charges.meets_shadow {
            Box::pin(self.decide_shadows(charges, mode, verdict)).await;
        }
        Ok(())
    }

    async fn admit_enforced(
        &self,
        charges: &Charges<'_>,
        mode: Mode,
        verdict: &mut Verdict<'_>,
    ) -> Result<(), Error> {
        let requests = &charges.enforced[..];
        let manner = Manner {
            waits: charges.may_hold && mode.waits(),
            needs_receipts: charges.is_for_a_ticket,
            ..Manner::of(if mode == Mode::Peek {
                Op::Peek
            } else {
                Op::Check
            })
        };
        let mut admission = match manner.waits {
            true => self.hold(requests, manner).await?,
            false => admit(requests, manner).await?,
        };
        if charges.opens_tab && mode != Mode::Peek && admission.decisions.is_allowed() {
            let mut tab = Tab::new(self);
            tab.unclaimed = charges.is_for_a_ticket.then(Default::default);
            tab.add(verdict.enforced_rules(), requests, &mut admission);
            verdict.tab = Some(Box::new(tab));
        }
        verdict.enforced = admission.decisions.0;
        Ok(())
    }

    /// Each shadow rule is decided as if it alone were added to the enforced ones: it is charged
    /// only for what those admit. Nothing here, not even a failure, reaches the client.
    async fn decide_shadows(&self, charges: &Charges<'_>, mode: Mode, verdict: &mut Verdict<'_>) {
        let may_charge = mode != Mode::Peek && verdict.is_allowed();
        let manner = Manner {
            needs_receipts: charges.is_for_a_ticket,
            ..Manner::of(if may_charge { Op::Check } else { Op::Peek })
        };
        let mut requests = &charges.shadow[..];
        for (position, met) in verdict.met.iter().enumerate() {
            let would_reject = match met.standing {
                Standing::Shadow(tier) => {
                    let own;
                    (own, requests) = requests.split_at(tier.limits.len());
                    let mut admission = admit(own, manner).await.ok();
                    if let (Some(tab), Some(admission)) = (&mut verdict.tab, &mut admission)
                        && admission.decisions.is_allowed()
                    {
                        tab.add([(position, met.index, tier)].into_iter(), own, admission);
                    }
                    let decision = admission.map(|it| it.decisions.overall());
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

/// Decides the commonest case, one limit in memory, without the cost of a set or a future. Returns
/// whether it did.
#[inline(always)]
pub(super) fn check_at_once(charges: &Charges<'_>, mode: Mode, verdict: &mut Verdict<'_>) -> bool {
    let is_plain_check = mode != Mode::Peek && !(mode.waits() && charges.may_hold);
    if let [request] = &charges.enforced[..]
        && is_plain_check
        && !(charges.meets_shadow || charges.opens_tab)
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
        let cost = if limit.limit.is_concurrency() {
            1
        } else {
            met.cost
        };
        let request = limit.limiter.request(&met.key).cost(cost);
        match mode {
            Mode::Wait | Mode::Serve | Mode::Book => request.max_delay(limit.max_delay),
            Mode::Check | Mode::Peek => request,
        }
    })
}
