//! Seeded timelines against the definition, written as naively as possible.

use std::time::Duration;

use fastrand::Rng;
use spillgate::Algorithm::{self, *};
use spillgate::{Limit, Limiter, ManualClock, Rate, Refill};

#[derive(Clone, Copy, Debug)]
pub struct Definition {
    pub algorithm: Algorithm,
    pub count: u128,
    pub period: u128,
    pub capacity: u128,
    slots: u128,
    interval: bool,
}

impl Definition {
    pub fn any(random: &mut Rng, algorithm: Algorithm, count: u64, period: u64) -> (Self, Limit) {
        let mut limit = Limit::new(
            algorithm,
            Rate::new(count, Duration::from_micros(period)).unwrap(),
        );
        let (slots, interval) = (
            random.u32(1..100),
            algorithm == TokenBucket && random.bool(),
        );
        if interval {
            limit = limit.with_refill(Refill::Interval).unwrap();
        }
        // Each option is refused by the algorithms that have no use for it.
        limit = limit.with_slots(slots).unwrap_or(limit);
        limit = limit.with_burst(random.u64(1..=count * 2)).unwrap_or(limit);
        let [count, period, capacity, slots] =
            [count, period, limit.capacity(), slots.into()].map(u128::from);
        (
            Self {
                algorithm,
                count,
                period,
                capacity,
                slots,
                interval,
            },
            limit,
        )
    }

    /// What counts at `now`, times the period, given every admitted (time, cost) in order.
    pub fn level(&self, hits: &[(u128, u128)], now: u128) -> u128 {
        let Self {
            count,
            period,
            slots,
            ..
        } = *self;
        let sum = |counts: &dyn Fn(u128) -> bool| {
            hits.iter()
                .filter(|hit| counts(hit.0))
                .map(|hit| hit.1 * period)
                .sum()
        };
        let slot = |time: u128| time * slots / period;
        let tick = |time: u128| {
            if self.interval {
                time / period * period
            } else {
                time
            }
        };
        match self.algorithm {
            FixedWindow => sum(&|time| time / period == now / period),
            SlidingLog => sum(&|time| now < time + period),
            SlidingCounter => sum(&|time| {
                hits.iter()
                    .any(|hit| slot(hit.0) == slot(time) && now < hit.0 + period)
            }),
            TokenBucket | LeakyBucket => {
                let step = |(level, last): (u128, u128), &(time, cost): &(u128, u128)| {
                    (
                        level.saturating_sub((tick(time) - tick(last)) * count) + cost * period,
                        time,
                    )
                };
                hits.iter().chain(&[(now, 0)]).fold((0, 0), step).0
            }
        }
    }

    fn remaining(&self, hits: &[(u128, u128)], now: u128) -> u128 {
        self.capacity
            .saturating_sub(self.level(hits, now).div_ceil(self.period))
    }

    /// Checks the most that may go ahead in any span of one period.
    pub fn assert_bound(&self, hits: &[(u128, u128)], context: &str) {
        let most = match self.algorithm {
            FixedWindow => 2 * self.count,
            SlidingLog | SlidingCounter => self.count,
            TokenBucket | LeakyBucket => self.capacity + self.count,
        };
        for (start, _) in hits {
            let span = hits
                .iter()
                .filter(|hit| (*start..start + self.period).contains(&hit.0));
            assert!(span.map(|hit| hit.1).sum::<u128>() <= most, "{context}");
        }
    }
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

#[test]
fn every_field_of_every_decision_is_as_defined() {
    const DAY: u64 = 86_400_000_000;
    for seed in 0..1500 {
        let random = &mut Rng::with_seed(seed);
        let count = pick(random, &[1, 3, 10, 10, 97, 999_999_937, Limit::MAX_COUNT]);
        let period = pick(random, &[1000, 1_000_003, 60_000_000, 31 * DAY, 366 * DAY]);
        let (model, limit) =
            Definition::any(random, Algorithm::ALL[seed as usize % 5], count, period);
        let clock = ManualClock::at(Duration::from_micros(random.u64(..20_000 * DAY)));
        let limiter = Limiter::with_clock(limit, &clock);
        let mut hits = Vec::new();

        for request in 0..40 {
            let reach = pick(random, &[0, 2, period / 50, period / 5, period]);
            clock.advance(Duration::from_micros(random.u64(..=reach)));
            let now = clock.now().as_micros();
            let most = pick(random, &[1, limit.capacity() / 3 + 1, limit.capacity() + 1]);
            let cost = random.u64(1..=most);
            let decision = limiter.check_cost("key", cost);
            let (cost, context) = (
                u128::from(cost),
                format!("seed {seed}, request {request}: {limit}"),
            );

            assert_eq!(
                decision.is_allowed(),
                cost <= model.remaining(&hits, now),
                "{context}"
            );
            let queued = decision.is_allowed() && model.algorithm == LeakyBucket;
            let delay = if queued {
                model.level(&hits, now).div_ceil(model.count)
            } else {
                0
            };
            assert_eq!(decision.delay().as_micros(), delay, "{context}");
            if decision.is_allowed() {
                hits.push((now, cost));
            }
            let remaining = model.remaining(&hits, now);
            assert_eq!(u128::from(decision.remaining()), remaining, "{context}");

            let assert_least_wait_for = |units: u128, wait: Duration| {
                let then = now + wait.as_micros();
                assert!(
                    model.remaining(&hits, then) >= units,
                    "too short: {context}"
                );
                assert!(
                    then == now || model.remaining(&hits, then - 1) < units,
                    "too long: {context}"
                );
            };
            assert_least_wait_for(model.capacity, decision.reset_after());
            assert_least_wait_for(
                model.capacity.min(remaining + 1),
                decision.next_unit_after(),
            );
            assert_eq!(
                decision.retry_after().is_none(),
                cost > model.capacity,
                "{context}"
            );
            if let (false, Some(wait)) = (decision.is_allowed(), decision.retry_after()) {
                assert_least_wait_for(cost, wait);
            }
        }
        model.assert_bound(&hits, &format!("seed {seed}"));
    }
}
