//! A shortcut for the commonest policy of all: one limit per client address, in memory.
//!
//! It has nothing to match, so it skips the lists that the general path builds and moves, which
//! take longer than the decision. The tests hold its answers to the general path's.

use std::net::IpAddr;

use http::HeaderMap;

use super::bound::BoundTier;
use super::verdict::{Met, Standing};
use super::{Enforcer, Policy, RejectionWatcher, Verdict};
use crate::Decision;
use crate::http::client::is_private;
use crate::http::headers::{self, Quota, RATE_LIMIT, RATE_LIMIT_POLICY, StateItem};
use crate::http::{HeaderStyle, HttpRequest, Network};

impl Policy {
    pub(super) fn is_lone_limit(&self) -> bool {
        let [rule] = &self.rules[..] else {
            return false;
        };
        matches!(&rule.key[..], [source] if source.is_address())
            && matches!(&rule.tiers[..], [limits] if limits.len() == 1)
            && rule.conditions.is_empty()
            && rule.max_delay().is_zero()
            && !rule.is_shadow
            && !rule.has_blocks()
            && rule.needs_answer().is_none()
            && rule.cost.header.is_none()
            && rule.plans.is_empty()
            && rule.overrides.is_empty()
            && rule.exempt_networks.list().is_empty()
            && self.settings.exempt_networks.list().is_empty()
            && self.settings.headers == HeaderStyle::Standard
    }
}

impl Enforcer {
    /// Decides a request from `peer`. `None`, with nothing charged, if the shortcut does not apply.
    #[inline(always)]
    pub(crate) fn check_lone(&self, peer: IpAddr, headers: &HeaderMap) -> Option<Decision> {
        if !self.is_lone_limit {
            return None;
        }
        let policy = &self.policy;
        let limiter = &self.lone_tier().limits[0].limiter;
        let request = match peer {
            IpAddr::V4(v4) if !is_private(v4.into()) && !policy.trusts(v4.into()) => {
                limiter.request(v4)
            }
            _ => limiter.request(self.client_behind(peer, headers)),
        };
        let decision = request.cost(policy.rules[0].cost.fixed).check_in_memory()?;
        if let Some(watcher) = self.count_sole(0, &decision) {
            self.show_lone(peer, headers, watcher);
        }
        Some(decision)
    }

    #[cold]
    fn show_lone(&self, peer: IpAddr, headers: &HeaderMap, to: &dyn RejectionWatcher) {
        let request = HttpRequest::new(b"", b"").peer(peer).headers(headers);
        let _ = (self.policy).for_each_match(&request, |met| to.rejected(met.rule, &met.key));
    }

    /// Adds the headers of a request that [`check_lone`](Self::check_lone) admitted.
    #[inline(always)]
    pub(crate) fn report_lone(&self, quota: Quota, response: &mut HeaderMap) {
        let tier = self.lone_tier();
        let state = StateItem::new(&tier.limits[0].label, quota);
        response.append(RATE_LIMIT_POLICY, tier.policy_header.clone());
        response.append(RATE_LIMIT, headers::value(state.as_ref()));
    }

    /// The verdict that the general path would have given.
    pub(crate) fn lone_verdict(&self, decision: Decision) -> Verdict<'_> {
        let mut verdict = Verdict::new(self);
        verdict.enforced.push(decision);
        verdict.met.push(Met {
            index: 0,
            lacks_key: false,
            standing: Standing::Enforced(self.lone_tier()),
        });
        verdict
    }

    fn client_behind(&self, peer: IpAddr, headers: &HeaderMap) -> IpAddr {
        let request = HttpRequest::new(b"", b"").peer(peer).headers(headers);
        self.lasting.warnings.watch_peer(&self.policy, &request);
        let client = self.policy.client_address(&request).unwrap_or(peer);
        Network::of_client(client, self.policy.ipv6_prefix()).first()
    }

    #[inline(always)]
    fn lone_tier(&self) -> &BoundTier {
        &self.rules[0].tiers[0]
    }
}
