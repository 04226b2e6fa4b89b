//! From a request to the rules that it meets, each with its key, cost and limits.

use std::net::IpAddr;

use http::HeaderName;

use super::index::{Candidate, Candidates};
use super::key::{self, KeySource, KeyText, Part};
use super::path::{Pattern, Readings, segments};
use super::rule::{Rule, Tier};
use super::{Policy, Refusal};
use crate::Limit;
use crate::http::request::CustomKey;
use crate::http::{HttpRequest, Network};

/// A rule that a request meets.
pub struct Match<'a> {
    pub(super) index: usize,
    pub(super) rule: &'a Rule,
    pub(super) key: KeyText<'a>,
    pub(super) cost: u64,
    pub(super) tier: Tier,
    plan: Option<&'a str>,
    pub(super) lacks_key: bool,
    /// Why the rule cannot count this request.
    pub(super) refusal: Option<Refusal>,
}

impl<'a> Match<'a> {
    #[inline]
    pub(super) fn new(index: usize, rule: &'a Rule) -> Self {
        Self {
            index,
            rule,
            key: KeyText::default(),
            cost: rule.cost.fixed,
            tier: Tier::OWN,
            plan: None,
            lacks_key: false,
            refusal: None,
        }
    }

    /// The rule's position in [`Policy::rules`].
    pub fn rule_index(&self) -> usize {
        self.index
    }

    /// The rule.
    pub fn rule(&self) -> &'a Rule {
        self.rule
    }

    /// The key that the request is counted under.
    pub fn key(&self) -> &KeyText<'a> {
        &self.key
    }

    /// What the request costs.
    pub fn cost(&self) -> u64 {
        self.cost
    }

    /// The plan that the request named, if the rule has one of that name.
    pub fn plan(&self) -> Option<&'a str> {
        self.plan
    }

    /// The limits that apply, after plans and overrides. None if the client is exempt.
    pub fn limits(&self) -> &'a [Limit] {
        match self.tier {
            Tier::Limited(tier) => &self.rule.tiers[tier],
            Tier::Unlimited => &[],
        }
    }

    /// Whether the request came without the rule's key.
    pub fn lacks_key(&self) -> bool {
        self.lacks_key
    }

    /// Whether the client's network, key or plan frees it from the rule.
    pub fn is_exempt(&self) -> bool {
        self.tier == Tier::Unlimited
    }
}

impl Policy {
    /// Calls `visit` for each rule that the request meets, in the order of the file.
    #[inline]
    pub(super) fn for_each_match(
        &self,
        request: &HttpRequest<'_>,
        mut visit: impl FnMut(&Match<'_>),
    ) -> Result<(), Refusal> {
        let client = self.client_address(request);
        if request.is_described || client.is_none() {
            self.check_complete(request, client)?;
        }
        let readings = Readings::of(if self.matches_paths {
            request.path
        } else {
            b""
        });
        let mut candidates = Candidates::new();
        self.index
            .search(request, &readings, client, &mut candidates);
        for candidate in &candidates {
            let index = candidate.rule as usize;
            let rule = &self.rules[index];
            if !rule.conditions.admit_rest(request, client) {
                continue;
            }
            let reader = Reader {
                policy: self,
                request,
                client,
                readings: &readings,
                candidate: *candidate,
            };
            let mut met = Match::new(index, rule);
            met.refusal = reader.fill(&mut met).err();
            visit(&met);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn exempts(&self, rule: &Rule, client: IpAddr) -> bool {
        self.settings.exempt_networks.contains(client) || rule.exempt_networks.contains(client)
    }

    /// Whether `key`, given by a caller of a rule that goes by address, is in an exempt network.
    #[inline]
    pub(super) fn exempts_key(&self, rule: &Rule, key: &[impl AsRef<str>]) -> bool {
        let lists = [&self.settings.exempt_networks, &rule.exempt_networks];
        let is_exempt = |(source, part): (&KeySource, &str)| {
            source.is_address() && part.parse().is_ok_and(|client| self.exempts(rule, client))
        };
        lists.iter().any(|networks| !networks.list().is_empty())
            && rule
                .key
                .iter()
                .zip(key.iter().map(AsRef::as_ref))
                .any(is_exempt)
    }

    /// A rule that cannot see what it matches on would let everything pass in silence.
    fn check_complete(
        &self,
        request: &HttpRequest<'_>,
        client: Option<IpAddr>,
    ) -> Result<(), Refusal> {
        if client.is_none() && self.enforces_by_network {
            return Err(Refusal::NoAddress);
        }
        let needs = &self.enforced_needs;
        let parts = [
            (needs.method, request.method, "X-Forwarded-Method"),
            (needs.path || needs.query, request.path, "X-Forwarded-Uri"),
            (needs.host, request.authority, "X-Forwarded-Host"),
        ];
        match parts
            .iter()
            .find(|(is_needed, part, _)| *is_needed && part.is_empty())
        {
            Some(&(.., header)) if request.is_described => Err(Refusal::NotDescribed(header)),
            _ => Ok(()),
        }
    }
}

/// Reads what one rule wants from a request.
struct Reader<'r, 'a> {
    policy: &'r Policy,
    request: &'r HttpRequest<'a>,
    client: Option<IpAddr>,
    readings: &'a Readings<'a>,
    candidate: Candidate,
}

impl<'a> Reader<'_, 'a> {
    #[inline]
    fn fill(&self, met: &mut Match<'a>) -> Result<(), Refusal> {
        let rule = met.rule;
        let found = rule.key.iter().try_for_each(|source| {
            met.key.parts.push(self.part(rule, source)?);
            Ok(())
        });
        if self
            .client
            .is_some_and(|client| self.policy.exempts(rule, client))
        {
            met.tier = Tier::Unlimited;
            return Ok(());
        }
        match found {
            Ok(()) => {
                let (name, tier) = self.plan(rule).unzip();
                (met.plan, met.tier) = (name, rule.tier_for(&met.key, tier));
            }
            Err(Refusal::MissingKey) => {
                met.lacks_key = true;
                if rule.rejects_missing_key {
                    return Err(Refusal::MissingKey);
                }
                met.key.fall_back_to(self.client()?);
            }
            Err(refusal) => return Err(refusal),
        }
        if let Some(text) = self.trusted_header(rule.cost.header.as_ref()) {
            let cost = str::from_utf8(text).ok().and_then(|text| text.parse().ok());
            met.cost = cost
                .filter(|&cost| cost <= Limit::MAX_COUNT)
                .ok_or(Refusal::BadCost)?;
        }
        Ok(())
    }

    #[inline]
    fn part(&self, rule: &Rule, source: &KeySource) -> Result<Part<'a>, Refusal> {
        match (source, self.request.custom_key) {
            (KeySource::Default, CustomKey::Found(key)) => Ok(key.as_bytes().into()),
            (KeySource::Default, CustomKey::Missing) => Err(Refusal::MissingKey),
            (KeySource::Default | KeySource::Ip, _) => self.client().map(Part::Client),
            (KeySource::Header(name), _) => key::from_header(self.request, name),
            (KeySource::Cookie(name), _) => key::from_cookie(self.request, name),
            (KeySource::Query(name), _) => key::from_query(self.request, name),
            (KeySource::Path(name), _) => self.path_parameter(rule, name),
            (KeySource::Descriptor(_), _) => Err(Refusal::MissingKey),
        }
    }

    fn path_parameter(&self, rule: &Rule, name: &str) -> Result<Part<'a>, Refusal> {
        let patterns = &rule.conditions.paths;
        let read =
            |pattern: &Pattern, path: &'a [u8]| segments(path).nth(pattern.position_of(name)?);
        let path = self.readings.get(self.candidate.reading as usize);
        let value = path.and_then(|path| read(&patterns[self.candidate.pattern as usize], path));
        // With `..`, a client could show us one value and a literal-minded service another.
        let shows_another = |path| {
            let mut matching = patterns.iter().filter(|pattern| pattern.matches(path));
            matching.any(|pattern| read(pattern, path) != value)
        };
        if self.readings.climbs() && self.readings.iter().any(shows_another) {
            return Err(Refusal::AmbiguousKey);
        }
        value.map(Part::from).ok_or(Refusal::MissingKey)
    }

    #[inline]
    fn client(&self) -> Result<Network, Refusal> {
        let address = self.client.ok_or(Refusal::NoAddress)?;
        Ok(Network::of_client(address, self.policy.ipv6_prefix()))
    }

    /// A plan that the rule does not list gets the rule's own limits.
    #[inline]
    fn plan(&self, rule: &Rule) -> Option<(&'a str, Tier)> {
        if rule.plans.is_empty() {
            return None;
        }
        let from_header = || str::from_utf8(self.trusted_header(rule.plan_header.as_ref())?).ok();
        let name = self.request.custom_plan.or_else(from_header)?;
        Some((name, *rule.plans.get(name)?))
    }

    /// The last line of a header, if one of `header_proxies` sent it. A proxy that adds a line
    /// rather than replacing the client's puts its own last.
    #[inline]
    fn trusted_header(&self, name: Option<&HeaderName>) -> Option<&'a [u8]> {
        let line = self.request.header(name?).next_back()?;
        let proxies = &self.policy.settings.header_proxies;
        (!line.is_empty() && proxies.contains(self.request.peer?)).then_some(line)
    }
}
