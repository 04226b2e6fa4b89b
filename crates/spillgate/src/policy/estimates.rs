//! The estimates of a tab whose real cost has yet to come, so that those it never comes for are
//! counted, however the request ends.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Tab;
use super::bound::Tallies;
use super::tab::Line;

/// The position and tallies of each rule with `settle`. Those that are left when this is dropped are counted.
#[derive(Default)]
pub(super) struct Estimates(Vec<(usize, Arc<Tallies>)>);

impl Estimates {
    /// They need no real cost, or someone else will give it.
    pub(super) fn forget(&mut self) {
        self.0.clear();
    }
}

impl Drop for Estimates {
    fn drop(&mut self) {
        for (_, tallies) in &self.0 {
            tallies.unsettled.fetch_add(1, Relaxed);
        }
    }
}

impl Tab {
    /// Whether a rule with `settle` has yet to learn the real cost. If the client leaves, read the
    /// response to its end even so.
    pub fn awaits_cost(&self) -> bool {
        let lacks_cost = |line: &Line| line.is_open && line.reported.is_none();
        (self.lines.iter()).any(|line| lacks_cost(line) && self.has_settle(line))
    }

    fn has_settle(&self, line: &Line) -> bool {
        self.enforcer.policy.rules[line.place.rule]
            .settled_by
            .is_some()
    }

    /// Notes the estimates among the lines from `first` on.
    pub(super) fn note_estimates(&mut self, first: usize) {
        for line in &self.lines[first..] {
            let is_noted = self
                .estimates
                .0
                .iter()
                .any(|(rule, _)| *rule == line.place.rule);
            if line.is_open && self.has_settle(line) && !is_noted {
                let tallies = Arc::clone(&self.enforcer.rules[line.place.rule].tallies);
                self.estimates.0.push((line.place.rule, tallies));
            }
        }
    }

    /// Forgets the estimates whose real cost is known.
    pub(super) fn note_costs(&mut self) {
        let known = || self.lines.iter().filter(|line| line.reported.is_some());
        (self.estimates.0).retain(|(rule, _)| known().all(|line| line.place.rule != *rule));
    }
}
