//! The store's side of a call, for the Redis module: the script's work, done by the original state
//! machines. `crates/spillgate-redis` reads and writes the keys, so this needs no server.

mod request;
#[cfg(test)]
mod tests;
mod value;

use std::ops::Range;

use self::request::{Order, Request, Step};
use self::value::{Found, State};
pub use super::script::SCRIPT;
use crate::algorithm::{self, Effect, Machine, Op, all_or_nothing};
use crate::store::shared::wire::{LARGEST, put_u56};
use crate::{Decision, Receipt};

/// What a call comes to.
#[derive(Debug)]
pub enum Outcome {
    /// Nothing was run.
    BadRequest,
    /// Nothing was run. Only the script reads and writes a long log in pieces, and stops in time.
    ForScript,
    /// The reply stands once the changes have been made.
    Decided(Decided),
}

/// A reply, and the changes that go with it.
#[derive(Debug, Default)]
pub struct Decided {
    /// As the script's.
    pub reply: Vec<u8>,
    values: Vec<u8>,
    changes: Vec<(usize, Range<usize>, Option<u64>)>,
}

impl Decided {
    /// Each key to change, with its new value and the seconds to keep it. An empty value deletes the
    /// key, and one without seconds keeps its TTL.
    pub fn changes(&self) -> impl Iterator<Item = (usize, &[u8], Option<u64>)> {
        (self.changes.iter()).map(|(key, value, ttl)| (*key, &self.values[value.clone()], *ttl))
    }
}

/// Values of this many bytes take about a millisecond to read and write.
const MOST_BYTES: usize = 256 << 10;

/// Runs `request` on keys that hold `values`, which are empty for those that have none. `clock` is
/// the server's, in microseconds.
pub fn decide(request: &[u8], values: &[&[u8]], clock: u64) -> Outcome {
    let Some(request) = Request::read(request, values.len()) else {
        return Outcome::BadRequest;
    };
    let bytes = values.iter().map(|value| value.len()).sum::<usize>();
    if bytes > MOST_BYTES || request.orders.iter().any(Order::needs_calendar) {
        return Outcome::ForScript;
    }
    let now = request.manual_time.unwrap_or(clock);
    let mut reply = Vec::with_capacity(7 + 45 * request.steps.len());
    put_u56(&mut reply, now);
    let mut keys = Vec::with_capacity(values.len());
    for (value, order) in values.iter().zip(&request.first_orders) {
        // The rest of a call that the script has begun may leave out some keys.
        let Some(order) = order else {
            return Outcome::ForScript;
        };
        let state = match State::read(value, &request.orders[*order].ask.limit) {
            Found::TooLong => return Outcome::ForScript,
            Found::Damaged => {
                reply.push(255);
                None
            }
            Found::State(state, part_of_reply) => {
                reply.extend_from_slice(part_of_reply);
                Some(state)
            }
        };
        keys.push(Key {
            state,
            changed_by: None,
        });
    }
    let mut run = Run {
        orders: &request.orders,
        keys,
        now,
        reply,
        to_skip: 0,
    };
    for set in request.steps.chunk_by(|_, next| !next.starts_set) {
        match run.to_skip {
            0 => run.take(set),
            _ => run.to_skip -= 1,
        }
    }

    // A key outlives its usage as it does under the script.
    let margin = request.manual_time.map_or(2, |_| 3600);
    let mut decided = Decided {
        reply: run.reply,
        values: Vec::with_capacity(bytes + 48 * values.len()),
        changes: Vec::with_capacity(values.len()),
    };
    for (index, key) in run.keys.into_iter().enumerate() {
        if let (Some(state), Some(order)) = (key.state, key.changed_by) {
            let start = decided.values.len();
            let until = state.write(&mut decided.values, &order.ask.limit);
            let ttl = until.map(|until| until.saturating_sub(now) / 1_000_000 + margin);
            (decided.changes).push((index, start..decided.values.len(), ttl));
        }
    }
    Outcome::Decided(decided)
}

struct Key<'a> {
    /// `None` if its value is damaged.
    state: Option<State<'a>>,
    /// The last order that changed it.
    changed_by: Option<&'a Order>,
}

struct Run<'a> {
    orders: &'a [Order],
    keys: Vec<Key<'a>>,
    now: u64,
    reply: Vec<u8>,
    /// Steps that are left of those whose guard found nothing.
    to_skip: u64,
}

impl Run<'_> {
    /// Takes the steps of one set, which is mostly a single step.
    fn take(&mut self, set: &[Step]) {
        let (first, order) = (&set[0], &self.orders[set[0].order]);
        if order.op == Op::Reset {
            let state = &mut self.keys[first.key].state;
            state.get_or_insert_with(|| State::empty(&order.ask.limit));
        }
        if set.iter().any(|step| self.keys[step.key].state.is_none()) {
            return;
        }
        // A calendar's window depends on the delay, which a set finds before it charges.
        let is_set = set.len() > 1 || order.min_delay > 0 || order.books_in_calendar();
        if is_set && matches!(order.op, Op::Check | Op::Peek) {
            let decisions = all_or_nothing(order.op, order.min_delay, |op| {
                set.iter().map(|step| self.apply(step, op)).collect()
            });
            for (step, decision) in set.iter().zip(&decisions) {
                self.report(step, decision, decision.receipt.is_some().into());
            }
            return;
        }
        let mut last = self.apply(first, order.op);
        if last.reset_after == 0 {
            self.to_skip = order.guards;
        }
        let mut times_charged = u16::from(last.receipt.is_some());
        for _ in 1..first.times {
            let next = self.apply(first, Op::Check);
            times_charged += u16::from(next.receipt.is_some());
            last = Decision {
                receipt: next.receipt.or(last.receipt),
                ..next
            };
        }
        self.report(first, &last, times_charged);
    }

    fn apply(&mut self, step: &Step, op: Op) -> Decision {
        let (key, order, now) = (&mut self.keys[step.key], &self.orders[step.order], self.now);
        let state = key.state.as_mut().expect("its set has no damaged key");
        let (decision, effect) = match state {
            State::Ledger { ledger, .. } => {
                let ask = order.ask_at(op, now, ledger.time());
                algorithm::step(ledger, op, &ask, now)
            }
            State::Meter { meter, marks } => {
                match order.ask.patience.estimates == 0 && marks.list().is_empty() {
                    true => algorithm::step(meter, op, &order.ask, now),
                    false => marks.step(meter, op, &order.ask, now),
                }
            }
        };
        if effect == Effect::Emptied {
            *state = State::empty(&order.ask.limit);
        }
        if effect != Effect::Unchanged {
            key.changed_by = Some(order);
        }
        decision
    }

    fn report(&mut self, step: &Step, decision: &Decision, times_charged: u16) {
        let Order { op, ask, .. } = &self.orders[step.order];
        if let Some(State::Meter { meter, .. }) = &self.keys[step.key].state {
            if matches!(op, Op::Refund(_)) && op.closes_mark() {
                value::write_meter(&mut self.reply, meter, &ask.limit);
            }
            return;
        }
        self.reply.extend(times_charged.to_be_bytes());
        for field in [
            decision.retry_after,
            decision.delay,
            ask.limit.capacity - decision.remaining,
            decision.reset_after,
            decision.next_unit_after,
            decision.receipt.unwrap_or(Receipt::NONE).time,
        ] {
            put_u56(&mut self.reply, field.min(LARGEST));
        }
    }
}
