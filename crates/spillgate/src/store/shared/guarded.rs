//! Changes that are made only if a marker is there, in the call that takes it away.

use std::iter::once;

use futures_util::future::join_all;

use super::outcome::NoAnswer;
use super::wire::Job;
use super::{Failure, Member, SharedStore};
use crate::algorithm::Op;
use crate::{Decision, Error};

impl SharedStore {
    /// See [`Entry::redeem`](crate::store::Entry::redeem). Steps in the marker's lane go with it,
    /// and the others follow.
    pub async fn redeem(
        &self,
        marker: Member,
        steps: &[(Op, Member)],
    ) -> Result<Option<Vec<Decision>>, Error> {
        let lane = self.gatherer.lane_of(&marker);
        // The store has yet to hear of a charge that was made in an outage.
        let is_own = |op| matches!(op, Op::Refund(Some(it)) | Op::Cancel(it) if it.degraded);
        let mut along = Vec::from_iter((0..steps.len()).filter(|at| {
            let (op, member) = &steps[*at];
            self.gatherer.lane_of(member) == lane && !is_own(*op)
        }));
        let answers = loop {
            // A peek would be moved ahead of the guard. A charge of nothing has the same answer.
            let ops = along.iter().map(|at| match steps[*at].0 {
                Op::Peek => Op::Charge { delay: 0 },
                op => op,
            });
            let members = once(marker).chain(along.iter().map(|at| steps[*at].1));
            let job = Job {
                op: Op::Reset,
                guarded: ops.collect(),
                ..Job::each(members.collect())
            };
            match self.gatherer.run(lane, job).await {
                Err(NoAnswer::Failed(Failure::KeysApart)) if !along.is_empty() => along.clear(),
                answers => break answers?,
            }
        };
        if answers[0].is_none_or(|before| before.reset_after == 0) {
            return Ok(None);
        }
        let (along, answers) = (&along, &answers[1..]);
        let each = (steps.iter().enumerate()).map(|(at, (op, member))| async move {
            let Ok(nth) = along.binary_search(&at) else {
                return self.decide_one(*op, *member).await;
            };
            if *op != Op::Peek {
                self.note_change(*op, member);
            }
            Ok(answers[nth].ok_or(NoAnswer::Damaged)?)
        });
        join_all(each)
            .await
            .into_iter()
            .collect::<Result<_, _>>()
            .map(Some)
    }
}
