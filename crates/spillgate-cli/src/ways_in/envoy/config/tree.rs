//! Finds the limit of a descriptor.

use foldhash::HashMap;
use memchr::memmem;
use smallvec::SmallVec;

use crate::ways_in::envoy::messages::Entry;

/// Each entry's key and value in turn, with the wildcard in place of a value that shares a counter.
pub type CounterKey<'a> = SmallVec<[&'a [u8]; 8]>;

/// Sibling descriptors, by key.
#[derive(Default)]
pub struct Level(HashMap<Box<[u8]>, Choices>);

/// In the order in which they are tried.
#[derive(Default)]
struct Choices {
    exact: HashMap<Box<[u8]>, Branch>,
    wildcards: Vec<(String, Branch)>,
    any: Option<Branch>,
}

#[derive(Default)]
pub struct Branch {
    /// Its position in [`Config::rules`](super::Config).
    pub rule: Option<usize>,
    pub shares_counter: bool,
    pub below: Level,
}

impl Level {
    pub fn insert(&mut self, key: &str, value: &str, branch: Branch) {
        let choices = self.0.entry(key.as_bytes().into()).or_default();
        if value.is_empty() {
            choices.any = Some(branch);
        } else if value.contains('*') {
            choices.wildcards.push((value.into(), branch));
        } else {
            choices.exact.insert(value.as_bytes().into(), branch);
        }
    }

    /// The rule of the branch that the last entry reaches. A choice once made is not gone back on.
    pub fn find<'a>(&'a self, entries: &'a [Entry]) -> Option<(usize, CounterKey<'a>)> {
        let (mut level, mut rule, mut key) = (self, None, CounterKey::new());
        for entry in entries {
            let (branch, counted) = level.0.get(&entry.key[..])?.choose(&entry.value)?;
            key.extend([&entry.key[..], counted]);
            (level, rule) = (&branch.below, branch.rule);
        }
        Some((rule?, key))
    }
}

impl Choices {
    /// The branch for `value`, and what it is counted under.
    fn choose<'a>(&'a self, value: &'a [u8]) -> Option<(&'a Branch, &'a [u8])> {
        if let Some(branch) = self.exact.get(value) {
            return Some((branch, value));
        }
        match self.wildcards.iter().find(|(it, _)| matches(it, value)) {
            Some((pattern, branch)) if branch.shares_counter => Some((branch, pattern.as_bytes())),
            Some((_, branch)) => Some((branch, value)),
            None => Some((self.any.as_ref()?, value)),
        }
    }
}

/// Each `*` of `pattern`, which has at least one, stands for any run of bytes or none.
fn matches(pattern: &str, value: &[u8]) -> bool {
    let mut pieces = pattern.split('*').map(str::as_bytes);
    let middle = (pieces.next().zip(pieces.next_back()))
        .and_then(|(start, end)| value.strip_prefix(start)?.strip_suffix(end));
    middle
        .and_then(|middle| {
            pieces.try_fold(middle, |rest, piece| {
                Some(&rest[memmem::find(rest, piece)? + piece.len()..])
            })
        })
        .is_some()
}
