//! Bringing waiters forward when their limit is raised, so that newcomers do not pass them.

use super::errand::Errand;
use super::line::{Line, LineId};
use super::schedule::Schedule;
use super::turn::Turn;
use crate::Limit;
use crate::limiter::Core;

impl Schedule {
    /// `old` is about to have `limit`, or to give way to a `successor` that has it.
    pub fn change_limit(&mut self, old: &Core, successor: Option<&Core>, limit: Limit, now: u64) {
        let first = LineId {
            usage: LineId::usage_of(old),
            ..LineId::default()
        };
        let lines = (self.lines.range(first..)).take_while(|(id, _)| id.usage == first.usage);
        let own = lines.filter(|(_, line)| line.limiter.is(old) || line.limiter.follows(old));
        for id in Vec::from_iter(own.map(|(id, _)| *id)) {
            let Some(line) = self.lines.get_mut(&id) else {
                continue;
            };
            let before = line.limit;
            let is_raised = limit.kind() == before.kind()
                && (limit.rate.count > before.rate.count || limit.capacity > before.capacity);
            if is_raised && before.algorithm.is_bucket() {
                self.errands.push(Errand::drain(id, line));
            }
            line.limiter = successor.unwrap_or(old).clone();
            if is_raised {
                self.raise(id, limit, now);
            }
        }
    }

    /// Moves the turns of a line to that of the new limit.
    fn raise(&mut self, old_id: LineId, limit: Limit, now: u64) {
        let id = LineId {
            terms: LineId::terms_of(&limit),
            ..old_id
        };
        let old = &self.lines[&old_id];
        let (before, limiter) = (old.limit, old.limiter.clone());
        // A turn booked in a bucket's level may have taken in units that were held until then.
        let has_level = old.taken.first().is_some_and(|(entry, ..)| *entry == 0);
        let new_turn = |turn: &Turn| {
            (turn.under(&before, &limit, now)).filter(|turn| turn.is_in_level() || !has_level)
        };
        let new_turns = old.taken.iter().map_while(|&(.., number)| {
            let turn = new_turn(&self.waiters[&number].claim_in(old_id).turn);
            Some((number, turn?))
        });
        let moved = Vec::from_iter(new_turns);
        // If one has to book again, so do all behind it, which keeps them in order.
        let left = Vec::from_iter(old.taken.iter().skip(moved.len()).copied());
        let mut sent_back = Vec::from_iter(left.iter().map(|(.., number)| *number));
        let old = self.line(old_id);
        old.users -= moved.len();
        let spare = old.take_spare_turns(left.first());

        let line = (self.lines.entry(id)).or_insert_with(|| Line::new(limiter, limit));
        line.users += moved.len();
        for turn in spare.filter_map(|turn| new_turn(&turn)) {
            line.free(turn, now);
        }
        for &(number, turn) in &moved {
            let old_turn = self.waiters[&number].claim_in(old_id).turn;
            self.line(old_id).step_out(number, &old_turn);
            self.line(id).step_in(number, &turn);
            let claims = self.waiter(number).claims.iter_mut();
            for claim in claims.filter(|claim| claim.line == old_id) {
                (claim.line, claim.turn) = (id, turn);
            }
        }
        if limit.algorithm.is_bucket() {
            // A waiter's new turn may come before another of its limits has room.
            let numbers = moved.into_iter().map(|(number, _)| number);
            sent_back.extend(numbers.filter(|number| !self.move_up(*number, None, now)));
        } else {
            self.ask_for_room(id, now);
        }
        let mut lines = vec![old_id, id];
        sent_back.sort_unstable();
        for number in sent_back {
            lines.extend(self.send_back(number, now));
        }
        lines.sort_unstable();
        lines.dedup();
        self.tend(&lines, now, true);
    }
}
