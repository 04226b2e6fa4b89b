//! What the state machines in a shared store are sent, and what they send back.
//!
//! Integers are big-endian and unsigned; `u56` has seven bytes, and holds less than 2^53. Times are
//! microseconds. A level is sent as whole units and a fraction, in parts of the period.
//!
//! ```text
//! request  u56 manual time + 1, or 0 for the store's clock;  u16 asks;  u16 steps
//!          for each key:  u8 kind (0 meter, 1 ledger, 2 ledger that may be long)
//!          for each ask:  u8 op, u8 algorithm, u16 slots, then u56 each: count, period, capacity,
//!                         cost, patience for room, patience for a turn, least delay,
//!                         receipt time, receipt whole, receipt fraction;
//!                         for a calendar, then u16 edges, and u56 each: where its windows meet
//!          for each step: u16 key, u16 ask (both from 1), u16 times, u8 size of the set that starts
//!                         here, or 0 within one
//! reply    if the last steps were not run:  u8 255, u16 how many
//!          u56 time
//!          for each key:  u8 0 (a ledger, no state, or not read), or 255 (damaged), or the meter as it was:
//!                         u8 1, u56 time, whole, fraction;  or u8 2, the same, u56 held, release;
//!                         or u8 6, the same as 2, u56 held for later, later release
//!          for each step on a ledger, unless its set has a damaged key:
//!                         u16 times charged, then u56 each: retry (2^53 - 1 for never), delay,
//!                         used, reset after, next unit after, receipt time
//!          or, if it settles an estimate on a meter, that meter as it then is
//! ```
//!
//! An op has 128 added if it makes or names one of a token bucket's marks. `slots` is then the number
//! of estimates. Marks stay in the store, which is why it must say what settling came to.
//!
//! Op 11 is a reset that guards the next steps, as many as its cost says. If its key held nothing,
//! they are skipped, and have no part in the reply.
//!
//! A store stops between steps once it has done a few milliseconds' work, so that it can serve others.
//!
//! A meter is small enough to send whole, and its decisions are worked out here, by the same code
//! as in memory. That keeps the arithmetic of answers off the store's one thread. A step runs
//! several `times` when that many requests ask the same of one key. A turn that is cancelled
//! counts as charged once if the ledger took it back.

mod plain;
mod reply;
mod stored;

use foldhash::{HashMap, HashMapExt};
use smallvec::{SmallVec, smallvec};

pub(in crate::store) use self::reply::Reader;
#[cfg(feature = "_module")]
pub(in crate::store) use self::stored::Stored;
use super::{Backend, Failure, LANES, Member, Members};
use crate::algorithm::{self, Ask, CALENDAR_WAIT, Effect, MAX_USED, Meter, Op, all_or_nothing};
use crate::rate::DAY;
use crate::{Algorithm, Decision, Error, Limit, Receipt, Refill};

pub(super) const DAMAGED: &str = "a key in the store holds a value that this version cannot read";

pub(in crate::store) const LARGEST: u64 = (1 << 53) - 1;

/// Names one key's state under one limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::store) struct StateKey {
    pub key: u128,
    pub identity: u64,
}

impl StateKey {
    /// It depends on the key alone, so that one key's limits are decided together.
    pub fn lane(&self) -> usize {
        self.key as usize % LANES
    }
}

/// What one caller wants of one lane.
pub(super) struct Job {
    pub op: Op,
    pub members: Members,
    /// All or nothing, on distinct keys; otherwise each member by itself.
    pub together: bool,
    pub min_delay: u64,
    /// After a reset of the first member, what to do to each of the others if that found anything.
    pub guarded: Box<[Op]>,
}

impl Job {
    pub fn together(op: Op, members: Members) -> Self {
        Self {
            op,
            members,
            together: true,
            min_delay: 0,
            guarded: Box::default(),
        }
    }

    /// Each member, with what is asked of it.
    #[inline]
    pub fn asks(&self) -> impl Iterator<Item = (&Op, &Member)> {
        let op_of = |at: usize| self.guarded.get(at.wrapping_sub(1)).unwrap_or(&self.op);
        (self.members.iter().enumerate()).map(move |(at, member)| (op_of(at), member))
    }

    pub fn each(members: Members) -> Self {
        Self {
            together: false,
            ..Self::together(Op::Check, members)
        }
    }
}

/// A decision for each member of a job, or `None` where a damaged value or a guard prevented one.
pub(super) type Answers = SmallVec<[Option<Decision>; 1]>;

/// The time of a call.
#[derive(Clone, Copy)]
pub(super) enum Now {
    Manual(u64),
    /// The store reads its own clock, which should show about this.
    About(u64),
}

/// One round trip.
pub(in crate::store) struct Call {
    pub keys: Vec<StateKey>,
    pub request: Vec<u8>,
    /// The request's [`plain`] steps again, for Redis.
    #[cfg_attr(not(feature = "redis"), allow(dead_code))]
    pub plain: Vec<u8>,
}

#[derive(PartialEq)]
struct Order {
    op: Op,
    ask: Ask,
    min_delay: u64,
    /// How many steps it guards.
    guards: usize,
}

struct Step {
    key: usize,
    order: usize,
    times: u16,
    set_size: u8,
}

/// How to read a call's reply.
pub(super) struct Plan {
    /// For each key, a limit that it was asked under, and its last step.
    keys: Vec<(Limit, usize)>,
    orders: Vec<Order>,
    steps: Vec<Step>,
    /// For each member of each job, its step and which of that step's `times` it is.
    places: Vec<(usize, u16)>,
    now: Now,
}

impl Call {
    pub(super) fn of<'a>(jobs: impl ExactSizeIterator<Item = &'a Job>, now: Now) -> (Self, Plan) {
        let mut plan = Plan {
            keys: Vec::with_capacity(jobs.len()),
            orders: Vec::new(),
            steps: Vec::with_capacity(jobs.len()),
            places: Vec::with_capacity(jobs.len()),
            now,
        };
        let mut keys = Vec::with_capacity(jobs.len());
        let mut indices = HashMap::with_capacity(jobs.len());
        for job in jobs {
            for (position, (op, member)) in job.asks().enumerate() {
                let key = *indices.entry(member.state_key()).or_insert_with_key(|key| {
                    keys.push(*key);
                    plan.keys.push((member.item.terms.limit, usize::MAX));
                    keys.len() - 1
                });
                let set_size = match (job.together, position) {
                    (false, _) => 1,
                    (true, 0) => job.members.len() as u8,
                    (true, _) => 0,
                };
                let order = Order {
                    op: *op,
                    guards: if position == 0 { job.guarded.len() } else { 0 },
                    ask: member.item.ask(),
                    min_delay: job.min_delay,
                };
                plan.add(key, order, set_size);
            }
        }
        let plain = plan.put_plain_steps_first(&mut keys);
        let call = Self {
            keys,
            request: plan.request(&plan.steps),
            plain: plan.plain_request(plain),
        };
        (call, plan)
    }
}

impl Plan {
    fn add(&mut self, key: usize, order: Order, set_size: u8) {
        let repeatable = set_size == 1
            && order.op == Op::Check
            && order.ask.cost > 0
            && order.ask.patience.room == 0
            && order.ask.patience.estimates == 0
            && order.min_delay == 0;
        // Most requests repeat one of a few recent orders.
        let known = self
            .orders
            .iter()
            .rev()
            .take(8)
            .position(|known| *known == order);
        if known.is_none() {
            self.orders.push(order);
        }
        let order = self.orders.len() - 1 - known.unwrap_or(0);

        let last_step = &mut self.keys[key].1;
        match self.steps.get_mut(*last_step) {
            Some(step) if repeatable && step.order == order && step.set_size == 1 => {
                self.places.push((*last_step, step.times));
                step.times += 1;
            }
            _ => {
                *last_step = self.steps.len();
                self.places.push((*last_step, 0));
                self.steps.push(Step {
                    key,
                    order,
                    times: 1,
                    set_size,
                });
            }
        }
    }

    fn request(&self, steps: &[Step]) -> Vec<u8> {
        let (manual, now) = match self.now {
            Now::Manual(now) => (now + 1, now),
            Now::About(now) => (0, now),
        };
        let mut out = Vec::with_capacity(16 + 8 * steps.len() + 74 * self.orders.len());
        put_u56(&mut out, manual);
        out.extend((self.orders.len() as u16).to_be_bytes());
        out.extend((steps.len() as u16).to_be_bytes());
        out.extend(self.keys.iter().map(|(limit, _)| kind_of_key(limit)));
        for order in &self.orders {
            order.write_to(&mut out);
            if let Some(calendar) = order.ask.limit.calendar {
                let furthest = self.orders.iter().map(Order::furthest_turn).max();
                let window_at = |time| calendar.window_at(time);
                write_edges(&mut out, window_at, now, furthest.unwrap_or(0));
            }
        }
        for step in steps {
            for field in [step.key as u16 + 1, step.order as u16 + 1, step.times] {
                out.extend(field.to_be_bytes());
            }
            out.push(step.set_size);
        }
        out
    }

    /// Makes the call, in as many trips as the store needs. Returns the store's time, and the answer
    /// to each member of each job, in order.
    pub async fn run(
        &self,
        backend: &dyn Backend,
        lane: usize,
        mut call: Call,
    ) -> Result<(u64, Vec<Option<Decision>>), Failure> {
        let (mut steps, mut by_step) = (&self.steps[..], Vec::with_capacity(self.places.len()));
        let mut reply = backend.call(lane, &call).await?;
        let now = loop {
            let now;
            (now, steps) = self.read(&reply, steps, &mut by_step).ok_or_else(|| {
                Failure::InDoubt(Error::store("the store sent a reply that cannot be read"))
            })?;
            if steps.is_empty() {
                break now;
            }
            (call.request, call.plain) = (self.request(steps), Vec::new());
            // Whatever goes wrong now, part of the call has run.
            let rest = backend.call(lane, &call).await;
            reply = rest.map_err(|failure| Failure::InDoubt(failure.into()))?;
        };
        let starts: Vec<usize> = (self.steps.iter())
            .scan(0, |start, step| {
                Some(std::mem::replace(start, *start + usize::from(step.times)))
            })
            .collect();
        let answer = |(step, nth): &(usize, u16)| by_step[starts[*step] + usize::from(*nth)];
        Ok((now, self.places.iter().map(answer).collect()))
    }

    /// Adds an answer for each of the `times` of each step that was run. Returns the store's time,
    /// and the steps that were not.
    fn read<'s>(
        &self,
        reply: &[u8],
        sent: &'s [Step],
        answers: &mut Vec<Option<Decision>>,
    ) -> Option<(u64, &'s [Step])> {
        let mut reply = Reader(reply);
        let (plain, now) = self.read_plain(&mut reply, sent, answers)?;
        let sent = &sent[plain..];
        if plain > 0 && sent.is_empty() {
            return reply.0.is_empty().then_some((now, sent));
        }
        let run = sent.len().checked_sub(reply.count_after(255)?)?;
        let (mut steps, left) = sent.split_at(run);
        let now = reply.u56()?;
        // `None` is damaged. Ledgers get a meter that is never used.
        let mut meters: Vec<Option<Meter>> = self
            .keys
            .iter()
            .map(|(limit, _)| reply.meter(limit))
            .collect::<Option<_>>()?;
        while let Some(first) = steps.first() {
            let set;
            (set, steps) = steps.split_at_checked(first.set_size.into())?;
            let Order {
                op,
                ask,
                min_delay,
                guards,
            } = &self.orders[first.order];
            if *op == Op::Reset {
                meters[first.key].get_or_insert_default();
            }
            if set.iter().any(|step| meters[step.key].is_none()) {
                answers.extend(set.iter().flat_map(|step| (0..step.times).map(|_| None)));
            } else if set.len() > 1 || *min_delay > 0 {
                let mut reported: SmallVec<[Option<Decision>; 2]> = smallvec![];
                for ask in set.iter().map(|step| &self.orders[step.order].ask) {
                    let is_ledger = !ask.limit.algorithm.is_bucket();
                    reported.push(if is_ledger {
                        Some(reply.report()?.decision(ask, 0))
                    } else {
                        None
                    });
                }
                let decisions = all_or_nothing(*op, *min_delay, |op| {
                    let each = set.iter().zip(&reported).map(|(step, reported)| {
                        let ask = &self.orders[step.order].ask;
                        reported.unwrap_or_else(|| replay(&mut meters[step.key], op, ask, now))
                    });
                    each.collect()
                });
                answers.extend(decisions.into_iter().map(Some));
            } else if matches!(op, Op::Refund(_))
                && op.closes_mark()
                && ask.limit.algorithm == Algorithm::TokenBucket
            {
                let meter = reply.meter(&ask.limit)??;
                meters[first.key] = Some(meter);
                answers.push(Some(meter.standing(ask, now)));
            } else if ask.limit.algorithm.is_bucket() {
                answers.extend(
                    (0..first.times).map(|_| Some(replay(&mut meters[first.key], *op, ask, now))),
                );
            } else {
                let report = reply.report()?;
                answers.extend((0..first.times).map(|nth| Some(report.decision(ask, nth))));
            }
            if *guards > 0 && answers.last()?.as_ref()?.reset_after == 0 {
                steps = steps.get(*guards..)?;
                answers.extend((0..*guards).map(|_| None));
            }
        }
        (reply.0.is_empty() && (run > 0 || left.is_empty())).then_some((now, left))
    }
}

fn kind_of_key(limit: &Limit) -> u8 {
    match limit.algorithm {
        Algorithm::TokenBucket | Algorithm::LeakyBucket => 0,
        Algorithm::FixedWindow | Algorithm::SlidingCounter if limit.slots <= 100 => 1,
        _ => 2,
    }
}

fn replay(meter: &mut Option<Meter>, op: Op, ask: &Ask, now: u64) -> Decision {
    let meter = meter.get_or_insert_default();
    let (decision, effect) = algorithm::step(meter, op, ask, now);
    if effect == Effect::Emptied {
        *meter = Meter::default();
    }
    decision
}

impl Order {
    /// How far ahead it can put the set that it is in.
    fn furthest_turn(&self) -> u64 {
        let Ask {
            limit, patience, ..
        } = self.ask;
        let in_queue = if limit.is_leaky() {
            let to_drain = u128::from(limit.capacity) * u128::from(limit.rate.period)
                / u128::from(limit.rate.count.max(1));
            patience.turn.min(patience.room + to_drain as u64)
        } else {
            patience.room
        };
        in_queue.max(self.min_delay).min(CALENDAR_WAIT)
    }

    fn write_to(&self, out: &mut Vec<u8>) {
        let Ask {
            limit,
            cost,
            patience,
        } = self.ask;
        let none = Receipt::NONE;
        let (op, receipt) = match self.op {
            Op::Check => (1, none),
            Op::Peek => (2, none),
            Op::Charge { .. } => (3, none),
            Op::Refund(None) => (4, none),
            Op::Refund(Some(receipt)) => (5, receipt),
            Op::Cancel(receipt) => (6, receipt),
            Op::Reset if self.guards > 0 => (11, none),
            Op::Reset => (7, none),
            Op::Renew(receipt) => (8, receipt),
            Op::Pause { .. } => (9, none),
            Op::Backdate(receipt) => (10, receipt),
            Op::Recall(_) => unreachable!("it is for the node's own copy"),
        };
        let least_delay = match self.op {
            Op::Pause { delay } => delay,
            _ => self.min_delay,
        };
        let algorithm = match (limit.algorithm, limit.refill) {
            _ if limit.calendar.is_some() => 0,
            (Algorithm::FixedWindow, _) => 1,
            (Algorithm::SlidingLog, _) => 2,
            (Algorithm::SlidingCounter, _) => 3,
            (Algorithm::TokenBucket, Refill::Continuous) => 4,
            (Algorithm::TokenBucket, Refill::Interval) => 5,
            (Algorithm::LeakyBucket, _) => 6,
        };
        let estimates = match self.op {
            _ if limit.algorithm != Algorithm::TokenBucket => 0,
            Op::Check | Op::Charge { .. } => patience.estimates,
            op => op.closes_mark().into(),
        };
        let (op, slots) = match estimates {
            0 => (op, limit.slots),
            _ => (op + 128, estimates.into()),
        };
        out.extend([op, algorithm]);
        out.extend(slots.to_be_bytes());
        let period = u128::from(limit.rate.period);
        for field in [
            limit.rate.count,
            limit.rate.period,
            limit.capacity,
            if self.guards > 0 {
                self.guards as u64
            } else {
                cost.min(MAX_USED)
            },
            patience.room,
            patience.turn,
            least_delay,
            receipt.time,
            (receipt.level / period).min(LARGEST.into()) as u64,
            (receipt.level % period) as u64,
        ] {
            put_u56(out, field);
        }
    }
}

/// The store knows no time zones, so it is told where the windows meet, from the start of this one
/// to half a day past the furthest turn. Should its clock be further off, it counts on in periods.
fn write_edges(out: &mut Vec<u8>, window_at: impl Fn(u64) -> (u64, u64), now: u64, lead: u64) {
    let (start, end) = window_at(now);
    let mut edges: SmallVec<[u64; 4]> = smallvec![start, end];
    let mut last = end;
    while last <= now + lead + DAY / 2 {
        last = window_at(last).1;
        edges.push(last);
    }
    out.extend((edges.len() as u16).to_be_bytes());
    edges.into_iter().for_each(|edge| put_u56(out, edge));
}

#[inline]
pub(in crate::store) fn put_u56(out: &mut Vec<u8>, value: u64) {
    out.extend_from_slice(&value.to_be_bytes()[1..]);
}
