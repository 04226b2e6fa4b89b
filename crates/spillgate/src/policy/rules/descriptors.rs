//! Rules that match a domain and the descriptors that Envoy sends, instead of an HTTP request.

use std::fmt;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::conditions::ValueTest;
use super::words::list;

/// One key and value of a descriptor.
pub trait DescriptorEntry {
    /// The key, such as `remote_address`.
    fn key(&self) -> &[u8];
    /// The value. It comes from a client, and need not be UTF-8.
    fn value(&self) -> &[u8];
}

/// A `match` with a `domain`.
#[derive(Clone, Debug)]
pub(crate) struct DescriptorConditions {
    pub(crate) domains: Vec<String>,
    /// Every one must hold. The descriptor may have other entries too, in any order.
    pub(crate) entries: Vec<(String, ValueTest)>,
}

/// The rules of one domain, filed by a value that they need, so that those which do not match cost
/// next to nothing.
#[derive(Clone, Default)]
pub(crate) struct DomainIndex {
    unfiled: Vec<usize>,
    /// By an entry's key, and then by its value.
    filed: HashMap<Vec<u8>, HashMap<Vec<u8>, Vec<usize>>>,
}

impl DomainIndex {
    pub(crate) fn insert(&mut self, rule: usize, conditions: &DescriptorConditions) {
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
    pub(crate) fn candidates(&self, entries: &[impl DescriptorEntry]) -> SmallVec<[usize; 8]> {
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

pub(crate) fn value_of<'a>(entries: &'a [impl DescriptorEntry], key: &str) -> Option<&'a [u8]> {
    let entry = entries.iter().find(|entry| entry.key() == key.as_bytes());
    entry.map(DescriptorEntry::value)
}

impl fmt::Display for DescriptorConditions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "descriptors in domain {}", list(&self.domains, " or "))?;
        (self.entries.iter()).try_for_each(|(key, test)| test.describe(f, "entry", key))
    }
}
