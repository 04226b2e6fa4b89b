//! A [`Tab`] handed to the caller as text, to be settled on any node.
//!
//! The store holds a marker under the digest of each ticket that is out, and settling takes it away
//! in one step. So a ticket works once, one that was altered or made up has no marker, and nodes
//! need share no secret. A marker that is lost leaves its estimate charged.

mod format;
mod issuer;

use std::time::Duration;

use futures_util::future::join_all;
use http::StatusCode;

use self::format::{Entry, Ticket};
pub(super) use self::issuer::Issuer;
use super::calls::unknown;
use super::enforcer::Charges;
use super::tab::{Line, Place};
use super::words::quoted;
use super::{Call, Enforcer, Mode, Rule, Tab, Verdict};
use crate::algorithm::Op;
use crate::limiter::Unclaimed;
use crate::{Decision, Error, Limit, Request, Slot};

/// What is known once a reserved call has run.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Settlement<'a> {
    /// The real cost of the call that was an estimate. `None` leaves it as it is.
    pub cost: Option<u64>,
    /// The real cost under each of these rules, for a ticket with several estimates.
    pub costs: &'a [(&'a str, u64)],
    /// The status of the answer. Rules with `count` give back the charge unless it counts.
    pub status: Option<StatusCode>,
}

impl Enforcer {
    /// As [`decide`](Self::decide), and gives an admitted caller a ticket to
    /// [`settle`](Self::settle) within an hour. This is the way to call a rule that has `count` or
    /// `concurrency`. If the future is dropped, nothing stays charged and no slot stays taken.
    ///
    /// Among several calls, the estimate is the one whose rule has `settle`, or else the one that
    /// stands out by its cost, or by its rule's `count`. If that is not clear, settle by rule.
    ///
    /// # Errors
    ///
    /// As `decide`; on [`Mode::Peek`]; or if the estimate is for a leaky bucket.
    pub async fn reserve<K: AsRef<str>>(
        &self,
        calls: &[Call<'_, K>],
        mode: Mode,
    ) -> Result<(Verdict<'_>, Option<String>), Error> {
        if mode == Mode::Peek {
            return Err(Error::invalid("a peek reserves nothing"));
        }
        let (mut verdict, mut charges) = (Verdict::new(self), Charges::for_a_ticket());
        for call in calls {
            self.add(&self.resolve(call)?, mode, &mut verdict, &mut charges);
        }
        let rules = Vec::from_iter(verdict.met.iter().map(|met| &self.policy.rules[met.index]));
        let estimates = estimates(calls, &rules);
        for rule in estimates.iter().map(|call| rules[*call]) {
            if !rule.has_concurrency() {
                let mut limits = rule.tiers.iter().flatten();
                (limits.try_for_each(Limit::ensure_settleable))
                    .map_err(|cause| within(rule, cause))?;
            }
        }
        self.ask_store(&charges, mode, &mut verdict).await?;
        self.count_calls(calls, mode, &verdict);
        let Some(mut tab) = verdict.take_tab() else {
            return Ok((verdict, None));
        };
        tab.estimates.forget();
        let entries = tab.lines.iter().map(|line| Entry {
            rule: self.policy.rules[line.place.rule].name.clone(),
            tier: line.place.tier as u32,
            limit: self.limit_at(line.place).limiter.identity(),
            key: line.key,
            cost: line.cost,
            is_estimate: estimates.contains(&line.call),
            is_in_doubt: estimates.is_empty(),
            receipt: (line.slot.as_ref()).map_or(line.decision.receipt, Slot::final_receipt),
        });
        let entries = Vec::from_iter(entries);
        let work = async move {
            let mut unclaimed = tab.unclaimed.take().unwrap_or_default();
            let ticket = tab.enforcer.issue(entries, &mut unclaimed).await?;
            Ok((ticket, tab, unclaimed))
        };
        let (ticket, tab, unclaimed) = self.tickets.store().run_to_the_end(work).await?;
        // Only now, so that a caller that has left by then gives everything back.
        unclaimed.claim();
        let slots = tab.lines.into_iter().filter_map(|line| line.slot);
        slots.for_each(Slot::hand_over);
        Ok((verdict, Some(ticket)))
    }

    /// Corrects a ticket's charges and frees its slots. Returns its limits as they then stand, or
    /// `None`, with nothing changed, if the ticket has been settled, has lapsed or was never issued.
    /// A limit that has left the policy since is passed over.
    ///
    /// # Errors
    ///
    /// With the ticket still good: if it cannot be read, the settlement does not fit it, or the
    /// store is away. If the store fails halfway, the ticket is spent and its estimate stays charged.
    pub async fn settle(
        &self,
        ticket: &str,
        settlement: Settlement<'_>,
    ) -> Result<Option<Vec<Decision>>, Error> {
        let ticket = Ticket::read(ticket)?;
        self.ensure_fit(&ticket, &settlement)?;
        let mut tab = Tab::new(self);
        for (entry, place) in self.places_of(&ticket.entries) {
            let (rule, limit) = (&self.policy.rules[place.rule], &self.limit_at(place).limit);
            let real_cost = settlement.cost_of(entry, rule, limit);
            if real_cost != entry.cost {
                (limit.ensure_settleable()).map_err(|cause| within(rule, cause))?;
            }
            tab.lines.push(Line {
                call: tab.lines.len(),
                place,
                key: entry.key,
                cost: entry.cost,
                reported: Some(real_cost),
                decision: Decision {
                    receipt: entry.receipt,
                    ..Decision::default()
                },
                slot: None,
                is_open: true,
            });
        }
        let Settlement {
            cost,
            costs,
            status,
        } = settlement;
        let is_judged = status.is_some() || cost.is_some() || !costs.is_empty();
        // A caller that left in between would have spent its ticket and settled nothing.
        let work = async move {
            if !tab.enforcer.tickets.redeem(&ticket).await? {
                return Ok(None);
            }
            tab.settle(is_judged, |_, line| line.reported).await?;
            Ok(Some(tab.enforcer.standing(&tab).await?))
        };
        self.tickets.store().run_to_the_end(work).await
    }

    /// Keeps a ticket's concurrency slots for another `concurrency_timeout`. Returns the ticket that
    /// takes its place, or `None` as [`settle`](Self::settle) does. If the future is dropped, the
    /// old ticket stays good.
    ///
    /// # Errors
    ///
    /// If the ticket cannot be read, or the store is away.
    pub async fn renew(&self, ticket: &str) -> Result<Option<String>, Error> {
        let ticket = Ticket::read(ticket)?;
        // A caller that gives up on a silent store may use its ticket again at once.
        self.tickets.reach(&ticket).await;
        let this = self.myself.upgrade().expect("it is borrowed");
        let work = async move { this.replace(&ticket).await };
        let replaced = self.tickets.store().run_to_the_end(work).await?;
        Ok(replaced.map(|(ticket, unclaimed)| {
            unclaimed.claim();
            ticket
        }))
    }

    async fn replace(&self, ticket: &Ticket) -> Result<Option<(String, Unclaimed)>, Error> {
        if !self.tickets.redeem(ticket).await? {
            return Ok(None);
        }
        let mut unclaimed = Unclaimed::default();
        (self.tickets).restore(
            ticket,
            self.longest_timeout(&ticket.entries),
            &mut unclaimed,
        );
        let renewals = self
            .places_of(&ticket.entries)
            .map(|(entry, place)| async move {
                let (bound, mut entry) = (self.limit_at(place), entry.clone());
                if let Some(receipt) = entry.receipt.filter(|_| bound.limit.is_concurrency()) {
                    entry.receipt =
                        Some(Request::new(&bound.limiter, entry.key).renew(receipt).await);
                }
                entry
            });
        let renewals = join_all(renewals);
        let ticket = self.issue(renewals.await, &mut unclaimed).await?;
        Ok(Some((ticket, unclaimed)))
    }

    async fn issue(&self, entries: Vec<Entry>, unclaimed: &mut Unclaimed) -> Result<String, Error> {
        let must_last = self.longest_timeout(&entries);
        self.tickets.issue(entries, must_last, unclaimed).await
    }

    /// Of the ticket's slots, which it must outlast.
    fn longest_timeout(&self, entries: &[Entry]) -> Duration {
        let limits = self
            .places_of(entries)
            .map(|(_, place)| self.limit_at(place).limit);
        let timeouts = limits
            .filter(Limit::is_concurrency)
            .map(|it| it.rate().period());
        timeouts.max().unwrap_or_default()
    }

    /// Each entry whose limit is still in the policy: under the same plan, if that is still there.
    fn places_of<'t>(&self, entries: &'t [Entry]) -> impl Iterator<Item = (&'t Entry, Place)> {
        entries.iter().filter_map(|entry| {
            let rule = *self.policy.position_by_name.get(&entry.rule)?;
            let tiers = &self.rules[rule].tiers;
            let own = tiers.get(entry.tier as usize);
            own.into_iter().chain(tiers).find_map(|bound| {
                let mut limits = bound.limits.iter();
                let limit = limits.position(|it| it.limiter.identity() == entry.limit)?;
                let tier = bound.position;
                Some((entry, Place { rule, tier, limit }))
            })
        })
    }

    fn ensure_fit(&self, ticket: &Ticket, settlement: &Settlement<'_>) -> Result<(), Error> {
        let costs = settlement.costs.iter().map(|(_, cost)| *cost);
        if costs.chain(settlement.cost).any(|it| it > Limit::MAX_COUNT) {
            let most = Limit::MAX_COUNT;
            return Err(Error::invalid(format!("a cost is at most {most}")));
        }
        if settlement.cost.is_some() && ticket.entries.iter().any(|entry| entry.is_in_doubt) {
            return Err(Error::invalid(
                "it is not clear which of the ticket's rules the cost is for: give it by rule, as \
                 in \"cost\":{\"tokens\":400}",
            ));
        }
        // A rule may be missing from the ticket because the key is exempt from it.
        let is_known = |name: &str| {
            self.policy.rule(name).is_some() || ticket.entries.iter().any(|it| it.rule == name)
        };
        match settlement.costs.iter().find(|(name, _)| !is_known(name)) {
            Some((name, _)) => Err(unknown(
                "rule",
                name,
                self.policy.rules.iter().map(Rule::name),
            )),
            None => Ok(()),
        }
    }

    /// The decisions of a settled tab. A line that needed no correction has none yet, and that of a
    /// usage which is in the tab twice may be from between its corrections.
    async fn standing(&self, tab: &Tab) -> Result<Vec<Decision>, Error> {
        let is_shown = |line: &&Line| !self.policy.rules[line.place.rule].is_shadow;
        let usage = |line: &Line| (line.key, self.limit_at(line.place).limiter.identity());
        let each = tab.lines.iter().filter(is_shown).map(|line| async move {
            let is_twin = |other: &Line| other.call != line.call && usage(other) == usage(line);
            if line.reported != Some(line.cost)
                && line.decision != Decision::default()
                && !tab.lines.iter().any(is_twin)
            {
                return Ok(line.decision);
            }
            let request = Request::new(&self.limit_at(line.place).limiter, line.key);
            request.cost(0).apply_alone(Op::Peek).await
        });
        let each = join_all(each);
        each.await.into_iter().collect()
    }
}

impl Settlement<'_> {
    fn cost_of(&self, entry: &Entry, rule: &Rule, limit: &Limit) -> u64 {
        if limit.is_concurrency() || self.status.is_some_and(|status| !rule.counts(status)) {
            return 0;
        }
        let named = self.costs.iter().find(|(name, _)| *name == entry.rule);
        (named.map(|(_, cost)| *cost))
            .or(self.cost.filter(|_| entry.is_estimate))
            .unwrap_or(entry.cost)
    }
}

/// The positions of the calls that a plain `cost` will settle; none if that would be a guess.
fn estimates<K>(calls: &[Call<'_, K>], rules: &[&Rule]) -> Vec<usize> {
    let cost = |call: usize| calls[call].cost.unwrap_or(rules[call].cost.fixed);
    // From the surest down. The first that any call shows decides.
    let signs: [&dyn Fn(&usize) -> bool; 6] = [
        &|call| rules[*call].settled_by.is_some(),
        &|call| cost(*call) != rules[*call].cost.fixed,
        &|call| cost(*call) != 1,
        &|call| calls[*call].cost.is_some(),
        &|call| rules[*call].counted.is_some(),
        &|_| rules.iter().all(|rule| std::ptr::eq(*rule, rules[0])),
    ];
    let by_sign = signs.map(|sign| (0..calls.len()).filter(sign));
    let mut found = by_sign.into_iter().map(Vec::from_iter);
    let found = found.find(|calls| !calls.is_empty()).unwrap_or_default();
    match found.iter().all(|call| cost(*call) == cost(found[0])) {
        true => found,
        false => Vec::new(),
    }
}

fn within(rule: &Rule, cause: Error) -> Error {
    Error::invalid(format!("rule {}: {cause}", quoted(&rule.name)))
}
