//! A match that was made when a log was read, and is decided later, in the order of time.

use super::Match;
use crate::policy::rules::Policy;
use crate::policy::rules::key::KeyText;
use crate::policy::rules::refusal::Refusal;
use crate::policy::rules::rule::Tier;

/// What a replay keeps of a [`Match`].
pub struct Logged<'a> {
    /// The rule's position in [`Policy::rules`].
    pub rule: usize,
    /// The parts of the key.
    pub key: &'a [&'a str],
    /// What the request costs.
    pub cost: u64,
    /// The plan that the request named.
    pub plan: Option<&'a str>,
    /// Whether the rule counts the request.
    pub standing: Standing,
}

/// What part a rule takes in the decision.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    /// Its limits apply.
    Counted,
    /// The client is exempt from it.
    Exempt,
    /// It turns the request away whatever the quota, or would if it were not a shadow rule.
    Refusing,
}

impl<'a> Logged<'a> {
    #[inline(always)]
    pub(crate) fn resolve(&self, policy: &'a Policy) -> Match<'a> {
        let rule = &policy.rules[self.rule];
        let mut met = Match::new(self.rule, rule);
        match self.standing {
            Standing::Counted => {
                met.cost = self.cost;
                met.key = KeyText::given(&rule.key, self.key, policy.ipv6_prefix());
                let plan = self.plan.and_then(|name| rule.plans.get(name).copied());
                met.tier = rule.tier_for(&met.key, plan);
            }
            Standing::Exempt => met.tier = Tier::Unlimited,
            // A replay does not report the cause.
            Standing::Refusing => met.refusal = Some(Refusal::MissingKey),
        }
        met
    }
}
