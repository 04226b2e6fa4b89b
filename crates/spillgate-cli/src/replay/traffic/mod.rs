//! A log, reduced to what a policy makes of it.
//!
//! Each request is matched against the rules once, as it is read. Requests that meet the same
//! rules under the same keys are of one *kind*, and a request is then just a time and a kind. So
//! memory grows with the clients, and hardly with the paths or the length of the lines.

mod catalogue;
mod interner;
mod matcher;
mod timeline;

use std::sync::Mutex;

/// What one kind of request asks of one rule.
pub use spillgate::policy::Logged as Charge;
use spillgate::policy::Policy;

pub use self::catalogue::{Catalogue, Kinds};
pub use self::matcher::{Gaps, Matcher};
pub use self::timeline::{Event, Run, Timeline};
use super::input::{Entry, Unreadable};
use super::threads::lock;
use crate::monitor::shown_key::{has_secret_key, masked};

pub struct Traffic {
    pub timeline: Timeline,
    pub kinds: Kinds,
    pub files: Vec<String>,
    pub unreadable: Unreadable,
    pub gaps: Gaps,
    /// `--key` names a column of credentials.
    pub has_secret_keys: bool,
}

impl Traffic {
    /// Reports and screens get passed around, so keys are masked as on the dashboard.
    pub fn shown_key(&self, policy: &Policy, rule: usize, client: u32) -> String {
        let is_secret = self.has_secret_keys || has_secret_key(&policy.rules()[rule]);
        let is_secret = is_secret && self.kinds.is_sent_by_client(rule, client);
        let parts = self.kinds.key_parts(rule, client);
        Vec::from_iter(parts.map(|part| masked(&part, is_secret))).join(",")
    }
}

/// The requests of one block, gathered so that the catalogue is locked once for them all.
pub struct Batch<'a> {
    matcher: Matcher<'a>,
    keeps_lines: bool,
    /// Until the batch is taken, an event's `kind` is where its signature ends.
    events: Vec<Event>,
    signatures: Vec<u8>,
}

impl<'a> Batch<'a> {
    pub fn new(matcher: Matcher<'a>, keeps_lines: bool) -> Self {
        Self {
            matcher,
            keeps_lines,
            events: Vec::new(),
            signatures: Vec::new(),
        }
    }

    #[inline]
    pub fn push(&mut self, entry: &Entry, line: u32) -> anyhow::Result<()> {
        self.matcher.sign(entry, &mut self.signatures);
        self.events.push(Event {
            time: entry.time,
            kind: self.signatures.len().try_into()?,
            cost: entry.cost,
            line: line.into(),
            file: 0,
        });
        Ok(())
    }

    pub fn take_run(&mut self, catalogue: &Mutex<Catalogue>) -> anyhow::Result<Option<Run>> {
        let (mut catalogue, mut start) = (lock(catalogue), 0);
        for event in &mut self.events {
            let end = event.kind as usize;
            event.kind = catalogue.kind_of(&self.signatures[start..end], &mut self.matcher)?;
            start = end;
        }
        drop(catalogue);
        let run = Run::new(&mut self.events, self.keeps_lines);
        self.events.clear();
        self.signatures.clear();
        Ok(run)
    }

    pub fn into_gaps(self, entry: &Entry) -> Gaps {
        Gaps {
            seen: entry.seen.clone(),
            ..self.matcher.gaps
        }
    }
}
