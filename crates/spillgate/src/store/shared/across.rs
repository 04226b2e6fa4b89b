//! All or nothing over keys that no one server holds.
//!
//! Every part is peeked at first, so a request that some limit rejects disturbs none of the others.
//! Then each part is checked. If one has filled up in between, the others are given back; until
//! then they count, so this may under-admit for a moment, but it never over-admits.

use futures_util::future::join_all;

use super::{Member, Members, SharedStore};
use crate::Decision;
use crate::algorithm::Op;
use crate::decision::DecisionList;

/// A race lost to another request usually ends in a plain rejection at the next peek.
const ATTEMPTS: usize = 3;

/// Members that one call can decide, and their places in the set.
struct Part {
    id: u128,
    places: Vec<usize>,
    members: Members,
}

impl SharedStore {
    /// `None` if the keys of a part turn out to be apart; nothing is then charged.
    pub(super) async fn decide_across(
        &self,
        op: Op,
        members: &[Member],
        part_of: impl Fn(&Member) -> u128,
    ) -> Option<DecisionList> {
        let mut parts: Vec<Part> = Vec::new();
        for (place, member) in members.iter().enumerate() {
            let id = part_of(member);
            let index = parts
                .iter()
                .position(|part| part.id == id)
                .unwrap_or_else(|| {
                    parts.push(Part {
                        id,
                        places: Vec::new(),
                        members: Members::new(),
                    });
                    parts.len() - 1
                });
            parts[index].places.push(place);
            parts[index].members.push(*member);
        }

        let mut decisions = DecisionList::from_elem(Decision::default(), members.len());
        for _ in 0..ATTEMPTS {
            self.decide_parts(Op::Peek, None, &parts, &mut decisions)
                .await?;
            if op == Op::Peek || !all_allowed(&decisions) {
                break;
            }
            let complete = self.check_parts(&mut parts, &mut decisions).await;
            if complete.is_some() && all_allowed(&decisions) {
                break;
            }
            for (member, decision) in members.iter().zip(&mut decisions) {
                self.roll_back(*member, decision);
            }
            complete?;
        }
        Some(decisions)
    }

    async fn check_parts(&self, parts: &mut [Part], decisions: &mut DecisionList) -> Option<()> {
        // All must be charged for the same turn, so the part that sets the turn goes first.
        let sets_turn = |part: &Part| {
            let delay = part
                .places
                .iter()
                .map(|place| decisions[*place].delay)
                .max();
            (
                delay.unwrap_or(0),
                part.members
                    .iter()
                    .any(|member| member.item.terms.limit.is_leaky()),
            )
        };
        parts.sort_by_key(|part| std::cmp::Reverse(sets_turn(part)));
        if sets_turn(&parts[0]) == (0, false) {
            return self
                .decide_parts(Op::Check, Some(0), parts, decisions)
                .await;
        }
        let (first, rest) = parts.split_at(1);
        self.decide_parts(Op::Check, None, first, decisions).await?;
        if all_allowed(decisions) {
            let turn = decisions[first[0].places[0]].delay;
            self.decide_parts(Op::Check, Some(turn), rest, decisions)
                .await?;
        }
        Some(())
    }

    /// With a `turn`, each part is charged for exactly that delay, or rejected.
    async fn decide_parts(
        &self,
        op: Op,
        turn: Option<u64>,
        parts: &[Part],
        decisions: &mut DecisionList,
    ) -> Option<()> {
        let answers = join_all(parts.iter().map(|part| async move {
            let mut members = part.members.clone();
            for item in members.iter_mut().map(|member| &mut member.item) {
                item.patience = item.patience.within(turn.unwrap_or(u64::MAX));
            }
            self.decide_in_lane(op, turn.unwrap_or(0), &members).await
        }))
        .await;
        for (part, answer) in parts.iter().zip(&answers) {
            for (place, decision) in part.places.iter().zip(answer.iter().flatten()) {
                decisions[*place] = *decision;
            }
        }
        answers.iter().all(Option::is_some).then_some(())
    }
}

pub(super) fn all_allowed(decisions: &[Decision]) -> bool {
    decisions.iter().all(Decision::is_allowed)
}
