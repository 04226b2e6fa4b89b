//! Reads the request that [`wire`](crate::store::shared::wire) writes, trusting none of it.

use crate::algorithm::{Ask, MAX_USED, Op, Patience};
use crate::store::shared::wire::Reader;
use crate::{Algorithm, Limit, Rate, Receipt, Refill};

/// Several times what a node puts in one call, which bounds the time that it can take.
const MOST_REQUESTS: usize = 2048;
const MOST_EDGES: usize = 1024;

pub(super) struct Request {
    pub manual_time: Option<u64>,
    pub orders: Vec<Order>,
    pub steps: Vec<Step>,
    /// For each key, the first order on it. The others agree with it on the machine and the period.
    pub first_orders: Vec<Option<usize>>,
}

pub(super) struct Order {
    pub op: Op,
    pub ask: Ask,
    pub min_delay: u64,
    /// How many steps to skip if its reset finds nothing.
    pub guards: u64,
    /// Where the windows of a calendar meet. Other limits have none.
    edges: Vec<u64>,
}

pub(super) struct Step {
    pub key: usize,
    pub order: usize,
    pub times: u16,
    pub starts_set: bool,
}

impl Request {
    pub fn read(bytes: &[u8], keys: usize) -> Option<Self> {
        let mut reader = Reader(bytes.strip_prefix(&[0])?);
        let manual_time = reader.u56()?.checked_sub(1);
        let (orders, steps) = (reader.u16()?, reader.u16()?);
        (keys.max(orders.into()).max(steps.into()) <= MOST_REQUESTS).then_some(())?;
        reader.bytes(keys)?;
        let orders = (0..orders).map(|_| Order::read(&mut reader));
        let mut request = Self {
            manual_time,
            orders: orders.collect::<Option<_>>()?,
            steps: Vec::with_capacity(steps.into()),
            first_orders: vec![None; keys],
        };
        let (mut requests, mut rest_of_set) = (0, 0);
        for _ in 0..steps {
            let mut index = || usize::from(reader.u16()?).checked_sub(1);
            let (key, order) = (index()?, index()?);
            let (times, [set_size]) = (reader.u16()?, reader.take()?);
            let first = *request.first_orders.get_mut(key)?.get_or_insert(order);
            let (own, first) = (request.orders.get(order)?, &request.orders[first]);
            let is_alone = set_size == 1;
            let is_sound = own.shares_state_with(first)
                && (set_size > 0) == (rest_of_set == 0)
                && (is_alone || matches!(own.op, Op::Check | Op::Peek))
                && (times == 1 || times > 1 && is_alone && own.can_repeat());
            requests += usize::from(times);
            (is_sound && requests <= MOST_REQUESTS).then_some(())?;
            rest_of_set = rest_of_set + set_size - 1;
            request.steps.push(Step {
                key,
                order,
                times,
                starts_set: set_size > 0,
            });
        }
        (reader.0.is_empty() && rest_of_set == 0).then_some(request)
    }
}

impl Order {
    fn read(reader: &mut Reader<'_>) -> Option<Self> {
        let ([op, algorithm], slots) = (reader.take()?, reader.u16()?);
        let mut fields = [0; 10];
        for field in &mut fields {
            *field = reader.u56()?;
        }
        let [
            count,
            period,
            capacity,
            cost,
            room,
            turn,
            min_delay,
            time,
            whole,
            fraction,
        ] = fields;
        let edges = if algorithm == 0 { reader.u16()? } else { 0 };
        (usize::from(edges) <= MOST_EDGES).then_some(())?;
        let edges = (0..edges).map(|_| reader.u56()).collect::<Option<_>>()?;

        let (algorithm, refill) = match algorithm {
            0 | 1 => (Algorithm::FixedWindow, Refill::Continuous),
            2 => (Algorithm::SlidingLog, Refill::Continuous),
            3 => (Algorithm::SlidingCounter, Refill::Continuous),
            4 => (Algorithm::TokenBucket, Refill::Continuous),
            5 => (Algorithm::TokenBucket, Refill::Interval),
            6 => (Algorithm::LeakyBucket, Refill::Continuous),
            _ => return None,
        };
        let has_mark = op >= 128 && algorithm == Algorithm::TokenBucket;
        let level = u128::from(whole) * u128::from(period) + u128::from(fraction);
        let receipt = Receipt {
            is_marked: has_mark,
            ..Receipt::new(time, level, cost)
        };
        let guards = if op == 11 { cost } else { 0 };
        let op = match (op - 128 * u8::from(has_mark), has_mark) {
            (1, _) => Op::Check,
            (2, false) => Op::Peek,
            (3, _) => Op::Charge { delay: 0 },
            (4, false) => Op::Refund(None),
            (5, _) => Op::Refund(Some(receipt)),
            (6, _) => Op::Cancel(receipt),
            (7 | 11, false) => Op::Reset,
            (8, false) => Op::Renew(receipt),
            (9, false) if capacity > 0 => Op::Pause { delay: min_delay },
            (10, false) => Op::Backdate(receipt),
            _ => return None,
        };
        let estimates = match op {
            Op::Check | Op::Charge { .. } if has_mark => slots.try_into().ok()?,
            _ => 0,
        };
        let rate = Rate::new(count, std::time::Duration::from_micros(period)).ok()?;
        let limit = Limit {
            capacity,
            slots,
            refill,
            ..Limit::new(algorithm, rate)
        };
        (capacity.max(cost) <= MAX_USED).then_some(Self {
            op,
            ask: Ask {
                limit,
                cost,
                patience: Patience {
                    room,
                    turn,
                    estimates,
                },
            },
            min_delay,
            guards,
            edges,
        })
    }

    fn shares_state_with(&self, other: &Self) -> bool {
        let [own, other] = [self, other].map(|it| &it.ask.limit);
        (own.algorithm, own.rate.period) == (other.algorithm, other.rate.period)
    }

    fn can_repeat(&self) -> bool {
        self.op == Op::Check && self.ask.patience.room == 0 && self.min_delay == 0
    }

    pub fn books_in_calendar(&self) -> bool {
        !self.edges.is_empty() && self.ask.patience.room > 0
    }

    /// Whether it looks for the end of a window at a time that only the machine knows.
    pub fn needs_calendar(&self) -> bool {
        !self.edges.is_empty() && matches!(self.op, Op::Cancel(_))
    }

    /// The ask for a ledger whose own time is `time`. There are no time zones here, so a calendar
    /// becomes one long window, from 1970 to the end of the real one in which the hit goes ahead.
    #[inline]
    pub fn ask_at(&self, op: Op, now: u64, time: u64) -> Ask {
        let mut ask = self.ask;
        if let Some(&last) = self.edges.last() {
            let goes_ahead = time.max(match op {
                Op::Charge { delay } => now + delay,
                _ => now,
            });
            let period = &mut ask.limit.rate.period;
            *period = match self.edges.iter().find(|edge| goes_ahead < **edge) {
                Some(edge) => *edge,
                None => goes_ahead - (goes_ahead - last) % *period + *period,
            };
        }
        ask
    }
}
