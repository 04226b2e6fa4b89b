//! Counts decisions under the limits that are not the policy's.

use std::collections::BTreeMap;
use std::sync::Arc;

use spillgate::policy::{Counter, Counts};

use super::config::Rule;

/// A counter, and its name in reports. No rule of a policy can have such a name.
pub struct Named {
    pub name: String,
    pub counter: Counter,
}

/// The counters of one version of the files.
pub struct Counters {
    by_name: BTreeMap<String, Arc<Named>>,
    /// As in `Config::rules`. Rules that differ only in a value, which may be a client's key, share.
    by_rule: Vec<Arc<Named>>,
    /// For the limits that descriptors bring with them.
    pub overrides: Arc<Named>,
}

impl Named {
    fn new(name: String) -> Arc<Self> {
        let counter = Counter::default();
        Arc::new(Self { name, counter })
    }
}

impl Counters {
    /// Goes on from `before`, for each name that is still there.
    pub fn new(rules: &[Rule], before: Option<&Self>) -> Self {
        let mut by_name = BTreeMap::new();
        let by_rule = rules.iter().map(|rule| {
            let named = by_name.entry(rule.label()).or_insert_with_key(|name| {
                let known = before.and_then(|it| it.by_name.get(name)).cloned();
                known.unwrap_or_else(|| Named::new(name.clone()))
            });
            Arc::clone(named)
        });
        Self {
            by_rule: by_rule.collect(),
            by_name,
            overrides: match before {
                Some(before) => Arc::clone(&before.overrides),
                None => Named::new("envoy/override".to_owned()),
            },
        }
    }

    pub fn of_rule(&self, index: usize) -> &Named {
        &self.by_rule[index]
    }

    pub fn counts(&self) -> Vec<(String, Counts)> {
        let read = |named: &Arc<Named>| (named.name.clone(), named.counter.counts());
        let overrides = Some(read(&self.overrides)).filter(|(_, it)| *it != Counts::default());
        self.by_name.values().map(read).chain(overrides).collect()
    }
}
