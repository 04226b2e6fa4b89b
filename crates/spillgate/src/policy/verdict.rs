//! What a policy decided, and that decision as headers and a rejection.

use std::fmt;

use http::{HeaderValue, StatusCode};
use smallvec::SmallVec;

use super::bound::{BoundLimit, BoundTier};
use super::{Enforcer, Rule, Tab};
use crate::Decision;
use crate::decision::DecisionList;
use crate::http::headers::{self, StateItem, whole_seconds};
use crate::http::rejection::quota_body;
use crate::http::{HeaderStyle, RateLimitHeaders, Rejection};

/// A policy's answer to one request.
#[must_use = "the request may have been rejected"]
pub struct Verdict<'e> {
    enforcer: &'e Enforcer,
    pub(super) met: SmallVec<[Met<'e>; 2]>,
    /// One decision for each limit of each enforced rule in `met`.
    pub(super) enforced: DecisionList,
    /// One for each shadow rule in `met`; `None` where the store failed.
    pub(super) shadow: Vec<Option<Decision>>,
    /// With the position of the rule that refused, if it was one rule.
    pub(super) refusal: Option<(Refusal, Option<usize>)>,
    pub(super) tab: Option<Box<Tab>>,
}

#[derive(Clone, Copy)]
pub(super) struct Met<'e> {
    pub(super) index: usize,
    pub(super) lacks_key: bool,
    pub(super) standing: Standing<'e>,
}

/// What part a rule that was met takes in the decision.
#[derive(Clone, Copy)]
pub(super) enum Standing<'e> {
    Enforced(&'e BoundTier),
    Shadow(&'e BoundTier),
    Exempt,
    Refusing,
    ShadowRefusing,
}

/// One rule's share in a [`Verdict`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RuleVerdict<'e> {
    /// The rule's position in [`Policy::rules`](super::Policy::rules).
    pub index: usize,
    /// The rule.
    pub rule: &'e Rule,
    /// What became of the request under it.
    pub outcome: Outcome,
    /// Its limits' decisions as one. `None` if they were not asked.
    pub decision: Option<Decision>,
}

/// What became of a request under one rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Outcome {
    /// It was admitted and counted.
    Allowed,
    /// This rule rejected or refused it.
    Rejected,
    /// This rule had no objection, but another did.
    Uncharged,
    /// This shadow rule would have rejected it.
    ShadowRejected,
    /// Its network, key or plan is free of this rule.
    Exempt,
}

/// Why a request was turned away without any limit being asked. Nothing was charged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Refusal {
    /// It lacks the key of a rule that has `missing_key = "reject"`.
    MissingKey,
    /// It gives two different values for a key.
    AmbiguousKey,
    /// A proxy's cost header is not a whole number up to 10¹².
    BadCost,
    /// A rule needs the client's address, and the peer's is not known.
    NoAddress,
    /// A rule needs a part of the request, and the proxy did not send this header.
    NotDescribed(&'static str),
    /// A rule has this option, which needs the service's answer, and this way in never sees that.
    NoAnswer(&'static str),
}

impl Refusal {
    /// Whether the set-up is wrong, rather than the request.
    pub(super) fn is_our_fault(self) -> bool {
        matches!(
            self,
            Self::NoAddress | Self::NotDescribed(_) | Self::NoAnswer(_)
        )
    }

    pub(super) fn explained_for(self, rule: &Rule) -> String {
        match (self, &rule.cost.header) {
            (Self::MissingKey | Self::AmbiguousKey, _)
                if !rule.key.iter().all(|s| s.is_address()) =>
            {
                format!("{self} ({})", rule.key_in_words())
            }
            (Self::BadCost, Some(name)) => format!("{self} (header {name})"),
            (Self::NoAnswer(_), _) => format!("{self} (rule {})", rule.name),
            _ => self.to_string(),
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::MissingKey => f.write_str("the request lacks the key that it is limited by"),
            Self::AmbiguousKey => f.write_str("the request gives two different values for its key"),
            Self::BadCost => f.write_str("the request's cost is not a whole number up to 10^12"),
            Self::NoAddress => f.write_str("the rate limiter cannot learn the client's address"),
            Self::NoAnswer(option) => write!(
                f,
                "a rule has `{option}`, which needs the service's response, and forward-auth never sees that"
            ),
            Self::NotDescribed(header) => {
                write!(
                    f,
                    "the rate limiter's rules need the proxy to send {header}"
                )
            }
        }
    }
}

impl<'e> Verdict<'e> {
    #[inline]
    pub(crate) fn new(enforcer: &'e Enforcer) -> Self {
        Self {
            enforcer,
            met: SmallVec::new(),
            enforced: DecisionList::new(),
            shadow: Vec::new(),
            refusal: None,
            tab: None,
        }
    }

    /// Whether the request may go ahead.
    #[inline]
    pub fn is_allowed(&self) -> bool {
        self.refusal.is_none() && self.enforced.iter().all(Decision::is_allowed)
    }

    /// The decisions of all enforced limits as one. `None` if no limit was asked: the request was
    /// refused, or met no rule but shadow rules and those it is exempt from.
    #[inline]
    pub fn decision(&self) -> Option<Decision> {
        overall(&self.enforced)
    }

    /// Why the request was turned away, if that was not for want of quota.
    #[inline]
    pub fn refusal(&self) -> Option<Refusal> {
        self.refusal.map(|(refusal, _)| refusal)
    }

    /// What the request leaves open, if it was admitted in [`Mode::Serve`](super::Mode::Serve) and
    /// met a rule that [needs its answer](Rule::needs_answer).
    #[inline]
    pub fn take_tab(&mut self) -> Option<Tab> {
        self.tab.take().map(|tab| *tab)
    }

    /// Each rule that the request met, in order.
    #[inline]
    pub fn rules(&self) -> impl Iterator<Item = RuleVerdict<'e>> {
        let passed = if self.is_allowed() {
            Outcome::Allowed
        } else {
            Outcome::Uncharged
        };
        let (mut enforced, mut shadow) = (&self.enforced[..], self.shadow.iter());
        self.met.iter().map(move |met| {
            let judged = |decision: Option<Decision>, failed| match decision {
                Some(own) if !own.is_allowed() => (failed, decision),
                _ => (passed, decision),
            };
            let (outcome, decision) = match met.standing {
                Standing::Enforced(tier) => {
                    let own = enforced.split_off(..tier.limits.len()).unwrap_or_default();
                    judged(overall(own), Outcome::Rejected)
                }
                Standing::Shadow(_) => {
                    judged(shadow.next().copied().flatten(), Outcome::ShadowRejected)
                }
                Standing::Exempt => (Outcome::Exempt, None),
                Standing::Refusing => (Outcome::Rejected, None),
                Standing::ShadowRefusing => (Outcome::ShadowRejected, None),
            };
            RuleVerdict {
                index: met.index,
                rule: &self.enforcer.policy.rules[met.index],
                outcome,
                decision,
            }
        })
    }

    /// The headers that tell the client where it stands. Shadow rules are not in them.
    #[inline]
    pub fn headers(&self) -> RateLimitHeaders {
        let style = self.enforcer.policy.settings.headers;
        let has_standard = matches!(style, HeaderStyle::Standard | HeaderStyle::Both);
        let has_legacy = matches!(style, HeaderStyle::Legacy | HeaderStyle::Both);
        let rejected = self
            .enforced
            .iter()
            .filter(|decision| !decision.is_allowed());
        let longest = rejected.max_by_key(|decision| decision.retry_after);
        RateLimitHeaders {
            standard: if has_standard {
                self.standard_headers()
            } else {
                None
            },
            legacy: if has_legacy {
                self.legacy_headers()
            } else {
                None
            },
            retry_after: longest.and_then(Decision::retry_after),
        }
    }

    #[inline(always)]
    fn standard_headers(&self) -> Option<(HeaderValue, HeaderValue)> {
        match (&self.met[..], &self.enforced[..]) {
            (_, []) => None,
            (
                [
                    Met {
                        standing: Standing::Enforced(tier),
                        ..
                    },
                ],
                decisions,
            ) => {
                let state = match decisions {
                    [only] => {
                        headers::value(StateItem::new(&tier.limits[0].label, only.into()).as_ref())
                    }
                    _ => state_header(tier.limits.iter().zip(decisions)),
                };
                Some((state, tier.policy_header.clone()))
            }
            _ => Some(self.standard_headers_of_several()),
        }
    }

    fn standard_headers_of_several(&self) -> (HeaderValue, HeaderValue) {
        let limits = self.distinct_limits();
        let policy = headers::join(limits.iter().map(|(limit, _)| &limit.policy_item));
        (state_header(limits.into_iter()), policy)
    }

    fn legacy_headers(&self) -> Option<Box<[u64; 3]>> {
        let (limit, decision) = self.limits().min_by_key(|(_, decision)| slack(decision))?;
        let reset = whole_seconds(decision.reset_after());
        Some(Box::new([
            limit.limit.capacity(),
            decision.remaining(),
            reset,
        ]))
    }

    /// The answer to send in place of the service's. `None` if the request may go ahead.
    #[inline]
    pub fn rejection(&self) -> Option<Rejection> {
        match self.refusal {
            Some((refusal, position)) => Some(self.refused(refusal, position)),
            None if self.is_allowed() => None,
            None => Some(self.over_quota()),
        }
    }

    fn refused(&self, refusal: Refusal, position: Option<usize>) -> Rejection {
        let status = if refusal.is_our_fault() {
            StatusCode::INTERNAL_SERVER_ERROR
        } else {
            StatusCode::BAD_REQUEST
        };
        let detail = match position {
            Some(position) => refusal.explained_for(&self.enforcer.policy.rules[position]),
            None => refusal.to_string(),
        };
        Rejection::other(status, detail)
    }

    fn over_quota(&self) -> Rejection {
        let headers = self.headers();
        let mut violated = self.distinct_limits();
        violated.retain(|(_, decision)| !decision.is_allowed());
        let body = match (&violated[..], headers.retry_after) {
            ([(limit, _)], Some(_)) => limit.rejection_body.clone(),
            (_, retry_after) => {
                let labels = Vec::from_iter(violated.iter().map(|(limit, _)| &*limit.label));
                quota_body(&labels, retry_after.is_some())
            }
        };
        Rejection::over_quota(body, headers)
    }

    /// Each enforced rule: its position here and in the policy, and its limits.
    pub(super) fn enforced_rules(&self) -> impl Iterator<Item = (usize, usize, &'e BoundTier)> {
        (self.met.iter().enumerate()).filter_map(|(position, met)| match met.standing {
            Standing::Enforced(tier) => Some((position, met.index, tier)),
            _ => None,
        })
    }

    fn limits(&self) -> impl Iterator<Item = (&'e BoundLimit, &Decision)> {
        let limits = self.met.iter().flat_map(|met| match met.standing {
            Standing::Enforced(tier) => &tier.limits[..],
            _ => &[],
        });
        limits.zip(&self.enforced)
    }

    /// Names in a header must differ, so a rule that was called for several keys shows its tightest.
    fn distinct_limits(&self) -> SmallVec<[(&'e BoundLimit, &Decision); 8]> {
        let mut distinct = SmallVec::<[(&BoundLimit, &Decision); 8]>::new();
        for (limit, decision) in self.limits() {
            match distinct
                .iter_mut()
                .find(|(known, _)| known.label == limit.label)
            {
                Some(known) if slack(decision) < slack(known.1) => *known = (limit, decision),
                Some(_) => {}
                None => distinct.push((limit, decision)),
            }
        }
        distinct
    }
}

#[inline]
fn overall(decisions: &[Decision]) -> Option<Decision> {
    decisions.iter().copied().reduce(|all, next| all.and(&next))
}

fn state_header<'l, 'd>(
    limits: impl Iterator<Item = (&'l BoundLimit, &'d Decision)>,
) -> HeaderValue {
    headers::join(limits.map(|(limit, decision)| StateItem::new(&limit.label, decision.into())))
}

/// Orders decisions from the one that holds a client back most.
fn slack(decision: &Decision) -> impl Ord + use<> {
    (
        !decision.retry_after,
        decision.remaining,
        !decision.reset_after,
    )
}

impl fmt::Debug for Verdict<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rules = Vec::from_iter(self.rules().map(|met| (met.rule.name(), met.outcome)));
        f.debug_struct("Verdict")
            .field("decision", &self.decision())
            .field("refusal", &self.refusal())
            .field("rules", &rules)
            .finish()
    }
}
