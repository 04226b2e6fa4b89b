//! Charges the store what this node has admitted in its place: at most once, and slowly enough not
//! to cause the next outage.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{self, Instant};

use crate::algorithm::Op;
use crate::store::shared::gather::{Gatherer, PROBE_EVERY};
use crate::store::shared::outcome::{NoAnswer, Pending};
use crate::store::shared::wire::Job;
use crate::store::shared::{Failure, LANES, Member, Members};
use crate::{Decision, Receipt};

/// Steps in one call, and in the calls of all the lanes of a cluster together.
const STEPS_PER_CALL: usize = 128;
const STEPS_AT_ONCE: usize = 256;
/// After each call the store is left alone for as long as the call took, up to this. A call that
/// takes longer was slowed by distance, which costs the store nothing.
const LONGEST_REST: Duration = Duration::from_millis(50);
/// How much of a key's debt goes ahead of its next request.
const STEPS_AHEAD: usize = 64;

impl Gatherer {
    pub(super) fn owe(self: &Arc<Self>, member: &Member, receipt: Receipt) {
        let limit = &member.item.terms.limit;
        if receipt.cost > 0 && self.fallback.follows(limit) {
            self.fallback.debts.add(member, receipt);
            self.repay_soon(self.lane_of(member));
        }
    }

    /// Once the late `answer` comes, corrects the store wherever this node has `decided` otherwise.
    pub(super) fn await_late_answer(
        self: &Arc<Self>,
        members: &[Member],
        decided: &[Decision],
        mut answer: Pending,
    ) {
        let (members, this) = (Members::from_slice(members), self.clone());
        let decided = decided.to_vec();
        let own_charge = |this: &Self, member: &Member, decision: &Decision| {
            (decision.receipt).filter(|_| this.fallback.follows(&member.item.terms.limit))
        };
        for (member, decision) in members.iter().zip(&decided) {
            if own_charge(self, member, decision).is_some() {
                self.fallback.debts.begin_flight(member);
            }
        }
        self.late.fetch_add(1, Relaxed);
        self.spawn(async move {
            let outcome = loop {
                match answer.await {
                    Err(NoAnswer::Late { answer: later, .. }) => answer = later,
                    outcome => break outcome,
                }
            };
            for (index, (member, decision)) in members.iter().zip(&decided).enumerate() {
                let (limit, own) = (
                    &member.item.terms.limit,
                    own_charge(&this, member, decision),
                );
                let due = match own {
                    Some(own) => this.fallback.debts.end_flight(member, own.cost),
                    // Its holder frees a slot on this node only, and takes it anew when it renews.
                    None if limit.is_concurrency() || !decision.is_allowed() => 0,
                    None => member.item.cost,
                };
                let charged = match &outcome {
                    Ok(answers) => answers[index].map(|answer| answer.receipt),
                    Err(NoAnswer::Failed(Failure::InDoubt(_))) => None,
                    Err(_) => Some(None),
                };
                match (charged, own) {
                    (Some(Some(charged)), _) if charged.cost > due => {
                        let mut excess = *member;
                        excess.item.cost = charged.cost - due;
                        this.give_back(Op::refunding(charged, limit), excess);
                    }
                    (Some(None), Some(own)) => this.owe(member, Receipt { cost: due, ..own }),
                    _ => {}
                }
            }
            this.late.fetch_sub(1, Relaxed);
        });
    }

    /// What the keys of `job` owe. The store must hear of it first, or it would admit too much.
    #[cold]
    pub(in crate::store::shared) fn debts_ahead_of(&self, job: &Job) -> Vec<Job> {
        let (debts, mut jobs) = (&self.fallback.debts, Vec::new());
        if matches!(job.op, Op::Check | Op::Peek) {
            for member in job.members.iter().filter(|member| debts.has(member)) {
                let (key, most) = (member.state_key(), jobs.len() + STEPS_AHEAD);
                debts.take(
                    key.lane(),
                    Some(key),
                    (most, self.skew_of(member)),
                    &mut jobs,
                );
            }
        }
        jobs
    }

    pub(super) fn repay_soon(self: &Arc<Self>, lane: usize) {
        if !self.repaying[lane].swap(true, SeqCst) {
            self.spawn(repay(Arc::downgrade(self), lane));
        }
    }

    pub(in crate::store::shared) fn repay_whatever_is_due(self: &Arc<Self>) {
        for shard in (0..LANES).filter(|shard| self.fallback.debts.is_due(*shard)) {
            self.repay_soon(shard % self.lanes_in_use());
        }
    }

    /// Repays what the lanes that are answering owe, without a rest.
    pub(in crate::store::shared) async fn repay_now(self: &Arc<Self>) {
        let each =
            (0..LANES).map(
                async |lane| {
                    while self.is_up(lane) && self.repay_some(lane).await == Some(true) {}
                },
            );
        join_all(each).await;
    }

    /// Makes one call, and says whether it was answered. `None` if the lane owes nothing.
    async fn repay_some(self: &Arc<Self>, lane: usize) -> Option<bool> {
        let most = (STEPS_AT_ONCE / self.lanes_in_use()).min(STEPS_PER_CALL);
        let mut jobs = Vec::new();
        for shard in self.shards_of(lane) {
            while jobs.len() < most && self.fallback.debts.is_due(shard) {
                (self.fallback.debts).take(shard, None, (most, self.skew(lane)), &mut jobs);
            }
        }
        match jobs.is_empty() {
            true => None,
            false => Some(self.call_patiently(lane, jobs).await),
        }
    }

    fn shards_of(&self, lane: usize) -> impl Iterator<Item = usize> {
        (lane..LANES * usize::from(lane < self.lanes_in_use())).step_by(self.lanes_in_use())
    }
}

/// Runs for as long as the lane owes anything. It also serves a store that is too slow for callers
/// to wait for: the nodes then decide by themselves, but hear of each other's usage.
async fn repay(gatherer: Weak<Gatherer>, lane: usize) {
    let (mut rest, mut is_answering) = (Duration::ZERO, false);
    loop {
        time::sleep(rest).await;
        let Some(gatherer) = (gatherer.upgrade()).filter(|it| !it.placement.is_left_behind())
        else {
            return;
        };
        let debts = &gatherer.fallback.debts;
        if let dropped @ 1.. = debts.take_count_of_dropped() {
            gatherer.report_dropped_debts(dropped);
        }
        // A debt whose call gets no answer is lost, so the store must first show that it is there.
        if !is_answering && !gatherer.is_up(lane) {
            is_answering = gatherer.call_patiently(lane, Vec::new()).await;
            rest = PROBE_EVERY * u32::from(!is_answering);
            continue;
        }
        let start = Instant::now();
        if let Some(was_answered) = gatherer.repay_some(lane).await {
            is_answering = was_answered;
            rest = match was_answered {
                true => start.elapsed().min(LONGEST_REST),
                false => PROBE_EVERY,
            };
            continue;
        }
        // With the flag down first, a new debt is either seen here or starts another task. Keys
        // change lanes when the store turns out to be one server, or several.
        gatherer.repaying[lane].store(false, SeqCst);
        return gatherer.repay_whatever_is_due();
    }
}
