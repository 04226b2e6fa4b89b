//! A token bucket that settles an estimate ends up as if it had been charged the real cost.

use std::collections::VecDeque;
use std::time::Duration;

use fastrand::Rng;
use spillgate::Algorithm::{FixedWindow, TokenBucket};
use spillgate::{AsyncLimiter, Refill};

use crate::bed::{Bed, START, admitted, limit, remaining, secs};

/// Makes calls that each take as long as `in_flight` more take to start. Returns how many were
/// rejected, and what remains after the last is settled.
async fn steady_calls(
    bed: &Bed,
    tokens: &AsyncLimiter,
    gap: f64,
    in_flight: usize,
) -> (usize, u64) {
    let (mut open, mut rejected) = (VecDeque::new(), 0);
    for call in 0..in_flight + in_flight.max(60) {
        bed.at(call as f64 * gap);
        let estimate = tokens.reserve("a", 4000).await.unwrap();
        rejected += usize::from(!estimate.is_allowed());
        open.push_back(estimate);
        if open.len() > in_flight {
            open.pop_front().unwrap().settle(100).await.unwrap();
        }
    }
    for estimate in open {
        estimate.settle(100).await.unwrap();
    }
    (rejected, remaining(tokens, "a").await)
}

pub async fn slow_calls_at_half_the_limit_are_never_rejected(bed: Bed) {
    let tokens = bed.limiter(limit(TokenBucket, "60000/min"));
    // Of the real costs, only the last has not been refilled.
    assert_eq!(steady_calls(&bed, &tokens, 0.2, 10).await, (0, 59_900));
}

pub async fn more_estimates_than_a_key_has_marks_lose_little(bed: Bed) {
    let tokens = bed.limiter(limit(TokenBucket, "6000000/min"));
    assert_eq!(
        steady_calls(&bed, &tokens, 0.002, 1000).await,
        (0, 5_999_900)
    );

    tokens.reset("a").await.unwrap();
    let (rejected, left) = steady_calls(&bed, &tokens, 0.002, 1400).await;
    assert_eq!(rejected, 0);
    assert!((5_950_000..=5_999_900).contains(&left), "{left}");
}

/// Keeps every charge, and works out the level from the first each time.
struct Books {
    count: u64,
    refill: Refill,
    /// Microseconds since the start, and the cost as it is now known.
    charges: Vec<(u64, u64)>,
}

const PERIOD: u64 = 1_000_000;

impl Books {
    /// The highest level, and the level at `now`, in parts of the period.
    fn levels(&self, now: u64) -> (u64, u64) {
        let tick = |time: u64| match self.refill {
            Refill::Interval => time - time % PERIOD,
            _ => time,
        };
        let (mut highest, mut level, mut last) = (0, 0_u64, 0);
        for &(time, cost) in self.charges.iter().chain([&(now, 0)]) {
            level = level.saturating_sub((tick(time) - tick(last)) * self.count) + cost * PERIOD;
            (highest, last) = (highest.max(level), time);
        }
        (highest, level)
    }
}

pub async fn settling_leaves_a_bucket_as_the_real_costs_would_have(bed: Bed) {
    let mut most_open = 0;
    for seed in 0..16 {
        let random = &mut Rng::with_seed(seed);
        let refill = [Refill::Continuous, Refill::Interval][seed as usize % 2];
        // The last seeds have room for hundreds of calls, and start more than they settle.
        let (burst, steps) = if seed < 14 {
            (300, 150)
        } else {
            (30_000, 1200)
        };
        let count = random.u64(50..300);
        let bucket = limit(TokenBucket, &format!("{count}/s")).with_burst(burst);
        let tokens = bed.limiter(bucket.unwrap().with_refill(refill).unwrap());
        let charges = Vec::new();
        let mut books = Books {
            count,
            refill,
            charges,
        };
        let (mut now, mut open) = (0, Vec::new());
        for step in 0..steps {
            now += [0, 1, random.u64(..100_000), random.u64(..600_000)][random.usize(..4)];
            bed.clock.set(START + Duration::from_micros(now));
            let (cost, starts) = (random.u64(1..100), if step < steps / 2 { 7 } else { 3 });
            let fits = books.levels(now).1 + cost * PERIOD <= burst * PERIOD;
            let kind = random.u8(..10);
            if kind == 0 {
                let check = tokens.check_cost(seed, cost).await.unwrap();
                assert_eq!(check.is_allowed(), fits);
            } else if kind <= starts || open.is_empty() {
                let estimate = tokens.reserve(seed, cost).await.unwrap();
                assert_eq!(estimate.is_allowed(), fits);
                // Some are never settled.
                open.extend(
                    (fits && random.u8(..20) > 0).then_some((books.charges.len(), estimate)),
                );
            } else {
                most_open = most_open.max(open.len());
                let (charge, estimate) = open.swap_remove(random.usize(..open.len()));
                let known = &mut books.charges[charge].1;
                *known = [0, *known, random.u64(..=*known), *known / 20][random.usize(..4)];
                let left = estimate.settle(*known).await.unwrap();
                let used = books.levels(now).1.div_ceil(PERIOD);
                assert_eq!(left, burst - used, "seed {seed}, step {step}");
                continue;
            }
            books.charges.extend(fits.then_some((now, cost)));
        }
        assert!(books.levels(now).0 <= burst * PERIOD);
    }
    assert!(most_open > 200, "{most_open}");
}

pub async fn other_refunds_take_nothing_from_an_estimate(bed: Bed) {
    let tokens = bed.limiter(limit(TokenBucket, "100/100s"));
    for (key, plain_at) in [("same instant", 0.0), ("later", 5.0)] {
        bed.at(0.0);
        let estimate = tokens.reserve(key, 40).await.unwrap();
        bed.at(plain_at);
        let receipt = tokens.check_cost(key, 20).await.unwrap().receipt().unwrap();
        tokens.request(key).cost(20).refund(receipt).await.unwrap();
        bed.at(5.0);
        assert_eq!(admitted(&tokens, key, 30).await, 30);
        bed.at(10.0);
        assert_eq!(admitted(&tokens, key, 1).await, 1);
        // The 31 others, less 5 seconds of refill.
        assert_eq!(estimate.settle(0).await.unwrap(), 74, "{key}");
    }
}

pub async fn an_estimate_that_waited_for_another_limit_is_settled_in_full(bed: Bed) {
    let gate = bed.store.limiter("gate", limit(FixedWindow, "1/10s"));
    let tokens = bed.limiter(limit(TokenBucket, "100/100s"));
    assert_eq!(admitted(&gate, "a", 1).await, 1);
    let set = [
        gate.request("a").max_wait(secs(10.0)),
        tokens.request("a").cost(40),
    ];
    let [_, estimate] = AsyncLimiter::reserve_all(set).await.unwrap();
    assert_eq!(estimate.decision().delay(), secs(10.0));
    bed.at(12.0);
    assert_eq!(admitted(&tokens, "a", 20).await, 20);
    bed.at(20.0);
    assert_eq!(admitted(&tokens, "a", 1).await, 1);
    // The real 5 and the 21 others, less 10 seconds of refill.
    assert_eq!(estimate.settle(5).await.unwrap(), 84);
}
