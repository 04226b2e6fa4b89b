//! The steps that Redis's script takes in one flat loop: checks that will not wait, and peeks.
//!
//! They come first in a call, and step `n` is then on key `n`. Beside the request, the script is
//! sent what that loop needs, for runs of steps that ask the same. It returns the values that it
//! found, so that every decision is worked out here. The notation is that of [the request](super).
//!
//! ```text
//! request  for each run:  u16 last key, u8 kind of key, u8 u8 sizes for a new ledger, u16 slots or 0,
//!                         then u56 each: tick of the clock, count, period, capacity, cost, cost of all
//! reply    if it took any steps:  u8 254, u16 how many, u56 time
//!                                 for each:  u8 0 (no state), or the stored value
//!          if there are more steps:  the usual reply, to those
//! ```

use super::reply::Reader;
use super::stored::width_for;
use super::{Order, Plan, StateKey, Step, kind_of_key, put_u56};
use crate::algorithm::{self, Machine, Op};
use crate::{Algorithm, Decision, Limit, Refill};

/// The keys of a run are read together, and some may turn out to be large.
const LONGEST_RUN: usize = 32;

impl Order {
    /// Whether it is charged if there is room for it now, and otherwise not.
    fn is_plain(&self) -> bool {
        let (limit, patience) = (&self.ask.limit, self.ask.patience);
        let times = |one, other| u128::from(one) * u128::from(other);
        let last_place = limit.capacity.saturating_sub(self.ask.cost);
        let takes_any_turn = !limit.is_leaky()
            || times(last_place, limit.rate.period) <= times(patience.turn, limit.rate.count);
        let is_plain_check = matches!(self.op, Op::Check)
            && (patience.room, patience.estimates, self.min_delay) == (0, 0, 0)
            && takes_any_turn;
        (is_plain_check || matches!(self.op, Op::Peek))
            && limit.calendar.is_none()
            // The loop counts in doubles.
            && times(limit.rate.period, slots_of(limit).into()) < 1 << 53
    }
}

fn slots_of(limit: &Limit) -> u16 {
    match limit.algorithm {
        Algorithm::SlidingCounter => limit.slots,
        _ => 0,
    }
}

impl Plan {
    /// Moves each plain step that is the first on its key to the front, beside those like it. No
    /// step before it has that key, so no answer changes. Returns how many there are.
    pub(super) fn put_plain_steps_first(&mut self, names: &mut Vec<StateKey>) -> usize {
        const LAST: (usize, u16) = (usize::MAX, 0);
        let mut keys_seen = 0;
        let mut ranks = Vec::from_iter(self.steps.iter().enumerate().map(|(index, step)| {
            let is_first = step.key == keys_seen;
            keys_seen += usize::from(is_first);
            match is_first && step.set_size == 1 && self.orders[step.order].is_plain() {
                true => ((step.order, step.times), index),
                false => (LAST, index),
            }
        }));
        let plain = ranks.iter().filter(|(rank, _)| *rank != LAST).count();
        if ranks.is_sorted() {
            return plain;
        }
        ranks.sort();
        let (old_keys, old_names) = (self.keys.split_off(0), names.split_off(0));
        let (mut new_key, mut new_step) = (vec![None; old_keys.len()], vec![0; ranks.len()]);
        let moved = ranks.iter().enumerate().map(|(index, (_, old))| {
            let step = &self.steps[*old];
            let key = *new_key[step.key].get_or_insert_with(|| {
                self.keys.push(old_keys[step.key]);
                names.push(old_names[step.key]);
                names.len() - 1
            });
            new_step[*old] = index;
            Step { key, ..*step }
        });
        self.steps = moved.collect();
        (self.places.iter_mut()).for_each(|(step, _)| *step = new_step[*step]);
        plain
    }

    /// For the first `plain` steps.
    pub(super) fn plain_request(&self, plain: usize) -> Vec<u8> {
        let mut out = Vec::with_capacity(49 * plain.div_ceil(LONGEST_RUN));
        let alike = self.steps[..plain].chunk_by(|a, b| (a.order, a.times) == (b.order, b.times));
        for run in alike.flat_map(|alike| alike.chunks(LONGEST_RUN)) {
            let last = &run[run.len() - 1];
            let Order { op, ask, .. } = &self.orders[last.order];
            let (limit, period) = (&ask.limit, ask.limit.rate.period);
            let ticks =
                limit.algorithm == Algorithm::FixedWindow || limit.refill == Refill::Interval;
            let cost = match op {
                Op::Check if ask.cost <= limit.capacity => ask.cost,
                _ => 0,
            };
            out.extend((last.key as u16 + 1).to_be_bytes());
            out.extend([
                kind_of_key(limit),
                width_for(period),
                width_for(limit.capacity),
            ]);
            out.extend(slots_of(limit).to_be_bytes());
            for field in [
                if ticks { period } else { 1 },
                limit.rate.count.max(1),
                period,
                limit.capacity,
                cost,
                cost * u64::from(last.times),
            ] {
                put_u56(&mut out, field);
            }
        }
        out
    }

    /// Adds the answers to the steps that the loop took, if any. Returns how many, and the time.
    pub(super) fn read_plain(
        &self,
        reply: &mut Reader<'_>,
        sent: &[Step],
        answers: &mut Vec<Option<Decision>>,
    ) -> Option<(usize, u64)> {
        let taken = reply.count_after(254)?;
        let now = if taken > 0 { reply.u56()? } else { 0 };
        for step in sent.get(..taken)? {
            let order = &self.orders[step.order];
            match order.ask.limit.algorithm.is_bucket() {
                true => replay(reply.meter(&order.ask.limit)?, order, step, now, answers),
                false => replay(reply.ledger()?, order, step, now, answers),
            }
        }
        Some((taken, now))
    }
}

fn replay(
    mut found: Option<impl Machine>,
    order: &Order,
    step: &Step,
    now: u64,
    answers: &mut Vec<Option<Decision>>,
) {
    let op = || match order.op {
        Op::Check => Op::Check,
        _ => Op::Peek,
    };
    let mut decide = || Some(algorithm::step(found.as_mut()?, op(), &order.ask, now).0);
    answers.extend((0..step.times).map(|_| decide()));
}
