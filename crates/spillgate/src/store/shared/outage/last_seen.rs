//! Keeps the node's copy of each key's usage in line with the store's answers.

use super::Fallback;
use crate::algorithm::{LATEST, Op, Patience, Seen};
use crate::decision::NEVER;
use crate::limit::{BLOCK_UNITS, Role};
use crate::store::memory::Item;
use crate::store::shared::Member;
use crate::store::shared::wire::Job;
use crate::{Algorithm, Decision, Limit, Receipt};

/// Clocks that are this close, in microseconds, count as the same.
const TOLERANCE: i64 = 5000;

/// How far the store's clock is ahead of this node's, in microseconds.
#[derive(Clone, Copy)]
pub(in crate::store::shared) struct Skew(pub i64);

impl Skew {
    /// The skew after an answer that the store gave at its time `answered`. It changes only when it
    /// must, so that a receipt goes on naming the same entry on both sides.
    pub fn after(self, asked: u64, answered: u64, received: u64) -> Self {
        let [most, least] = [asked, received].map(|own| answered as i64 - own as i64);
        match (least - TOLERANCE..=most + TOLERANCE).contains(&self.0) {
            true => self,
            false => Self(least.midpoint(most)),
        }
    }

    pub fn store_time(self, own: u64) -> u64 {
        own.saturating_add_signed(self.0).min(LATEST)
    }

    pub fn receipt_for_store(self, limit: &Limit, receipt: Receipt) -> Receipt {
        Receipt::new(self.moved(limit, receipt.time), receipt.level, receipt.cost)
    }

    pub fn receipt_for_node(self, limit: &Limit, receipt: Receipt) -> Receipt {
        Self(-self.0).receipt_for_store(limit, receipt)
    }

    /// An expiry on the other clock. That of a fixed window stays the end of a window.
    fn moved(self, limit: &Limit, expiry: u64) -> u64 {
        let moved = self.store_time(expiry);
        match limit.algorithm == Algorithm::FixedWindow && self.0 != 0 {
            true => limit.end_of_window(moved.saturating_sub(limit.rate.period / 2)),
            false => moved,
        }
    }
}

impl Fallback {
    /// Takes in the answers to a call's jobs, which the store gave at its time `answered`.
    pub(in crate::store::shared) fn learn<'a>(
        &self,
        jobs: impl Iterator<Item = &'a Job> + Clone,
        answers: &[Option<Decision>],
        answered: u64,
        skew: Skew,
    ) {
        // The memory of every key is fetched before any is needed.
        let mut last = None;
        for Member { item, .. } in jobs.clone().flat_map(|job| &job.members) {
            if last.replace(item.digest) != Some(item.digest) {
                self.local.prefetch(item.digest);
            }
        }
        let asked = jobs.flat_map(Job::asks);
        let mut answers = asked.zip(answers).peekable();
        let mut charged = 0;
        while let Some(((op, member), answer)) = answers.next() {
            let Some(answer) = answer else { continue };
            if *op == Op::Reset || !self.follows(&member.item.terms.limit) {
                continue;
            }
            let own = charge_in(op, answer);
            charged += own.map_or(0, |it| it.cost);
            // Of several answers on one key, the last says it all.
            let is_repeated = answers.peek().is_some_and(|((op, next), answer)| {
                let expiry = |it: Option<Receipt>| it.map(|receipt| receipt.time);
                next.item.digest == member.item.digest
                    && **op != Op::Reset
                    && answer.is_some_and(|it| expiry(charge_in(op, &it)) == expiry(own))
            });
            if !is_repeated {
                let charged = std::mem::take(&mut charged);
                self.recall((op, member), answer, charged, answered, Skew(-skew.0));
            }
        }
    }

    fn recall(
        &self,
        (op, member): (&Op, &Member),
        answer: &Decision,
        charged: u64,
        answered: u64,
        to_own_time: Skew,
    ) {
        let limit = &member.item.terms.limit;
        let after = |wait| to_own_time.moved(limit, answered + wait);
        let expiry = match op {
            Op::Refund(Some(receipt)) | Op::Cancel(receipt) => receipt.time,
            _ => answer.receipt.map_or(0, |receipt| receipt.time),
        };
        let seen = Seen {
            used: match limit.role == Role::Marker && answer.reset_after > 0 {
                true => BLOCK_UNITS,
                false => limit.capacity - answer.remaining,
            },
            first_expiry: after(answer.next_unit_after),
            may_be_more: answer.remaining == 0 && !matches!(op, Op::Refund(_) | Op::Cancel(_)),
            fits_at: match answer.retry_after {
                0 | NEVER => 0,
                wait => after(wait),
            },
            charged,
            expiry: to_own_time.moved(limit, expiry),
            is_complete: !self.debts.has(member),
        };
        let now = to_own_time.store_time(answered);
        let item = Item {
            patience: Patience::NONE,
            ..member.item
        };
        self.local.apply_at(Op::Recall(seen), &item, now);
    }
}

fn charge_in(op: &Op, answer: &Decision) -> Option<Receipt> {
    (answer.receipt).filter(|_| matches!(op, Op::Check | Op::Charge { .. }))
}
