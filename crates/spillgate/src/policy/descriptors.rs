//! Rules that match a domain and the descriptors that Envoy sends, instead of an HTTP request.

use std::fmt;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::conditions::ValueTest;
use super::key::{KeySource, KeyText};
use super::rule::Tier;
use super::words::list;
use super::{Claim, Claims, Enforcer, Hits, Outcome, Policy, Rule};

/// The entry that Envoy's `remote_address` action writes, and so the one that the key `ip` reads.
const REMOTE_ADDRESS: &str = "remote_address";

/// One key and value of a descriptor.
pub trait DescriptorEntry {
    /// The key, such as `remote_address`.
    fn key(&self) -> &[u8];
    /// The value. It comes from a client, and need not be UTF-8.
    fn value(&self) -> &[u8];
}

/// A `match` with a `domain`.
#[derive(Clone, Debug)]
pub(super) struct DescriptorConditions {
    pub(super) domains: Vec<String>,
    /// Every one must hold. The descriptor may have other entries too, in any order.
    pub(super) entries: Vec<(String, ValueTest)>,
}

/// The rules of one domain, filed by a value that they need, so that those which do not match cost
/// next to nothing.
#[derive(Clone, Default)]
pub(super) struct DomainIndex {
    unfiled: Vec<usize>,
    /// By an entry's key, and then by its value.
    filed: HashMap<Vec<u8>, HashMap<Vec<u8>, Vec<usize>>>,
}

impl DomainIndex {
    pub(super) fn insert(&mut self, rule: usize, conditions: &DescriptorConditions) {
        let needed = conditions
            .entries
            .iter()
            .filter_map(|(key, test)| match test {
                ValueTest::OneOf(values) => Some((key.as_bytes(), values)),
                _ => None,
            });
        // Many rules may need one value of one entry, and differ in another.
        let crowding = |(key, values): &(&[u8], &Vec<String>)| {
            let filed = |value: &String| self.filed.get(*key)?.get(value.as_bytes());
            values.iter().filter_map(filed).map(Vec::len).sum::<usize>()
        };
        let Some((key, values)) = needed.min_by_key(crowding) else {
            return self.unfiled.push(rule);
        };
        let by_value = self.filed.entry(key.to_vec()).or_default();
        for value in values {
            (by_value.entry(value.clone().into_bytes()).or_default()).push(rule);
        }
    }

    /// The rules that a descriptor may meet, in order.
    fn candidates(&self, entries: &[impl DescriptorEntry]) -> SmallVec<[usize; 8]> {
        let mut found = SmallVec::from_slice(&self.unfiled);
        for entry in entries {
            let filed = self.filed.get(entry.key());
            found.extend_from_slice(
                filed
                    .and_then(|it| it.get(entry.value()))
                    .map_or(&[], |it| it),
            );
        }
        found.sort_unstable();
        found.dedup();
        found
    }
}

fn value_of<'a>(entries: &'a [impl DescriptorEntry], key: &str) -> Option<&'a [u8]> {
    let entry = entries.iter().find(|entry| entry.key() == key.as_bytes());
    entry.map(DescriptorEntry::value)
}

impl Policy {
    /// The domains of Envoy's rate limit service that rules match, in no order.
    pub fn domains(&self) -> impl Iterator<Item = &str> {
        self.rules_by_domain.keys().map(String::as_str)
    }

    /// Whether any rule matches `domain`.
    pub fn has_domain(&self, domain: &str) -> bool {
        self.rules_by_domain.contains_key(domain)
    }

    /// The rule's key, if the descriptor meets the rule and has every part of its key.
    fn descriptor_key<'a>(
        &self,
        rule: &Rule,
        entries: &'a [impl DescriptorEntry],
    ) -> Option<KeyText<'a>> {
        let holds =
            |(key, test): &(String, ValueTest)| test.admits(value_of(entries, key).into_iter());
        let conditions = rule.conditions.descriptor.as_ref()?;
        if !conditions.entries.iter().all(holds) {
            return None;
        }
        let mut key = KeyText::default();
        for source in &rule.key {
            let value = match source {
                KeySource::Descriptor(name) => value_of(entries, name)?,
                _ => value_of(entries, REMOTE_ADDRESS)?,
            };
            key.parts.push(match str::from_utf8(value) {
                Ok(text) => source.respell(text, self.ipv6_prefix()),
                Err(_) => value.into(),
            });
        }
        Some(key)
    }
}

impl Enforcer {
    /// Adds the claims of the rules that meet a descriptor, the one at `position` in its call.
    ///
    /// A rule counts a key once in a call, however many descriptors lead to it.
    pub fn claim<'e>(
        &'e self,
        domain: &str,
        position: usize,
        entries: &[impl DescriptorEntry],
        hits: Hits,
        claims: &mut Claims<'e>,
    ) {
        let policy = &self.policy;
        let Some(rules) = policy.rules_by_domain.get(domain) else {
            return;
        };
        let client = value_of(entries, REMOTE_ADDRESS)
            .and_then(|text| str::from_utf8(text).ok()?.parse().ok());
        for index in rules.candidates(entries) {
            let (rule, bound) = (&policy.rules[index], &self.rules[index]);
            if !claims.are_too_many()
                && let Some(key) = policy.descriptor_key(rule, entries)
            {
                let is_exempt = client.is_some_and(|client| policy.exempts(rule, client));
                let (false, Tier::Limited(tier)) = (is_exempt, rule.tier_for(&key, None)) else {
                    bound.tallies.outcomes.add(Outcome::Exempt, false);
                    continue;
                };
                let hits = match hits {
                    Hits::Asked(units) => Hits::Asked(units.saturating_mul(rule.cost.fixed)),
                    Hits::SpentByCall(units) => Hits::Spent(units.saturating_mul(rule.cost.fixed)),
                    measured => measured,
                };
                for limit in &bound.tiers[tier].limits {
                    let mut claim = Claim::new(position, &limit.limiter, &key, hits);
                    claim.rule = Some((rule, &bound.tallies));
                    if !claims.0.iter().any(|earlier| claim.repeats(earlier)) {
                        claims.push(claim.shadow(rule.is_shadow));
                    }
                }
            }
        }
    }

    /// Counts one of [`Claims::outcomes`], if a rule made the claim. `entries` are its descriptor's.
    #[inline]
    pub fn count_claim(
        &self,
        claim: &Claim<'_>,
        entries: &[impl DescriptorEntry],
        outcome: Outcome,
        is_degraded: bool,
    ) {
        let Some((rule, tallies)) = claim.rule else {
            return;
        };
        tallies.outcomes.add(outcome, is_degraded);
        if let Some(watcher) = self.watcher_of(outcome)
            && let Some(key) = self.policy.descriptor_key(rule, entries)
        {
            watcher.rejected(rule, &key);
        }
    }
}

impl fmt::Display for DescriptorConditions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "descriptors in domain {}", list(&self.domains, " or "))?;
        (self.entries.iter()).try_for_each(|(key, test)| test.describe(f, "entry", key))
    }
}
