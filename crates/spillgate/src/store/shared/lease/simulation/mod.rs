//! Nodes with real lease tables, on clocks that disagree, and a store with the real state machines,
//! joined by a network that delays, loses and partitions. Everything follows from a seed.

mod world;

use self::world::{Outcome, Scenario, Trouble};
use super::sizing::longest_life;
use crate::rate::SECOND;
use crate::{Algorithm, Limit, OnStoreError, Refill};

const MINUTE: u64 = 60 * SECOND;

fn leasable(rate: &str) -> [Limit; 6] {
    let rate = rate.parse().unwrap();
    let bucket = Limit::token_bucket(rate);
    [
        Limit::fixed_window(rate),
        Limit::sliding_log(rate),
        Limit::sliding_counter(rate),
        bucket,
        bucket.with_burst(rate.count() / 5).unwrap(),
        bucket.with_refill(Refill::Interval).unwrap(),
    ]
}

/// Panics unless these (time, cost) pairs keep the stated bound, in every span.
fn assert_within_bound(limit: &Limit, admitted: &[(u64, u64)], context: &str) {
    let (count, period) = (limit.rate.count, limit.rate.period);
    if limit.algorithm == Algorithm::TokenBucket {
        // A bucket with room for one lease's worth of refill more must never overflow.
        let (tick, extra) = match limit.refill {
            Refill::Continuous => (1, count * longest_life(limit)),
            Refill::Interval => (period, 0),
        };
        let (mut level, mut before) = (0u64, 0);
        for (time, cost) in admitted.iter().map(|(at, cost)| (at - at % tick, cost)) {
            level = level.saturating_sub((time - before).saturating_mul(count)) + cost * period;
            before = time;
            assert!(level <= limit.capacity * period + extra, "{context}");
        }
        return;
    }
    let (mut oldest, mut sum) = (0, 0);
    for (time, cost) in admitted {
        let start = match limit.algorithm {
            Algorithm::FixedWindow => time - time % period,
            _ => time - period + 1,
        };
        sum += cost;
        while admitted[oldest].0 < start {
            sum -= admitted[oldest].1;
            oldest += 1;
        }
        assert!(sum <= count, "{sum} in one period: {context}");
    }
}

fn units(admitted: &[(u64, u64)]) -> u64 {
    admitted.iter().map(|(_, cost)| cost).sum()
}

/// Three regions, 80 ms from the store, with `load` times the limit split 80/15/5 between them.
fn regions(limit: Limit, load: f64, duration: u64) -> Scenario {
    Scenario {
        seed: 1,
        limit,
        weights: vec![80.0, 15.0, 5.0],
        load,
        dearest: 1,
        duration,
        one_way: 40_000..42_000,
        trouble: Trouble::default(),
        policy: OnStoreError::Deny,
    }
}

/// Skewed and shifting demand, with every kind of trouble.
fn stormy(seed: u64, limit: Limit, nodes: usize, policy: OnStoreError) -> Scenario {
    let mut random = fastrand::Rng::with_seed(seed);
    let slowest = [1_000, 40_000, 150_000][random.usize(..3)];
    Scenario {
        seed,
        limit,
        weights: (1..=nodes).map(|rank| (rank as f64).powf(-1.3)).collect(),
        load: [0.9, 2.0, 5.0][random.usize(..3)],
        dearest: [1, 1, 7][random.usize(..3)],
        duration: 5 * limit.rate.period,
        one_way: slowest / 50..slowest,
        trouble: Trouble {
            loss: 0.02,
            shifts: true,
            partitions: true,
            crashes: true,
            drift: 0.003,
        },
        policy,
    }
}

#[test]
fn the_bound_holds_for_3_to_500_nodes() {
    let seeds = std::env::var("SPILLGATE_TEST_SEEDS").map_or(2, |seeds| seeds.parse().unwrap());
    let (mut seed, mut leased, mut requests) = (0, 0, 0);
    for limit in leasable("1000/5s") {
        for nodes in [3, 10, 60, 500].repeat(seeds) {
            seed += 1;
            let mut scenario = stormy(seed, limit, nodes, OnStoreError::Deny);
            // Lost messages strand permits, and that slack would hide a small excess.
            if seed % 8 < 4 {
                (scenario.trouble.loss, scenario.dearest) = (0.0, 1);
                scenario.load = scenario.load.max(2.0);
            }
            let outcome = scenario.run();
            let context = format!("{scenario}");
            assert_within_bound(&limit, &outcome.admitted, &context);
            assert!(units(&outcome.admitted) > 1000, "{context}");
            assert!(outcome.admitted_alone.is_empty(), "{context}");
            leased += outcome.leased;
            requests += outcome.requests;
        }
    }
    assert!(leased > requests / 8, "{leased} of {requests} were leased");
}

#[test]
fn each_node_that_is_cut_off_adds_at_most_its_share() {
    for (policy, share) in [(OnStoreError::Local, 1000), (OnStoreError::Share(10), 100)] {
        let mut most_alone = 0;
        for seed in 0..6 {
            let limit = Limit::sliding_log("1000/5s".parse().unwrap());
            let mut scenario = stormy(seed, limit, [3, 40][seed as usize % 2], policy);
            // A node that restarts has forgotten what it admitted, and counts as another.
            (scenario.trouble.crashes, scenario.trouble.drift) = (false, 0.0);
            let (outcome, context) = (scenario.run(), format!("{scenario}"));
            assert_within_bound(&limit, &outcome.admitted, &context);
            let share = Limit::sliding_log(format!("{share}/5s").parse().unwrap());
            for alone in outcome.admitted_alone.values() {
                assert_within_bound(&share, alone, &context);
                most_alone = most_alone.max(units(alone));
            }
        }
        assert!(most_alone >= 100, "{policy}: {most_alone}");
    }
}

#[test]
fn nothing_is_counted_twice_after_healing() {
    let limit = Limit::sliding_counter("100000/h".parse().unwrap());
    for seed in 0..4 {
        let mut scenario = regions(limit, 4.0, MINUTE);
        (scenario.seed, scenario.policy) = (seed, OnStoreError::Local);
        (scenario.trouble.partitions, scenario.trouble.shifts) = (true, true);
        let outcome = scenario.run();
        assert!(!outcome.admitted_alone.is_empty());
        // Only a message that was lost leaves anything charged and unspent.
        assert_eq!(
            outcome.used_at_end,
            units(&outcome.admitted) + outcome.stranded
        );
    }
}

fn assert_seldom_asks(outcome: &Outcome, limit: &Limit) {
    let Outcome {
        requests,
        waited,
        calls,
        ..
    } = *outcome;
    let context = format!("{limit}: {requests} requests, {waited} waited, {calls} calls");
    assert!(waited * 100 <= requests, "{context}");
    assert!(calls * 20 <= requests, "{context}");
}

#[test]
fn twice_the_limit_uses_nearly_all_of_it() {
    for limit in leasable("10000/min") {
        let outcome = regions(limit, 2.0, 6 * MINUTE).run();
        assert_within_bound(&limit, &outcome.admitted, &limit.to_string());
        assert_seldom_asks(&outcome, &limit);
        // In the long run, so that neither a full bucket nor the end of the run flatters it.
        let time_of = |nth: usize| outcome.admitted[nth].0 as f64;
        let used = 3.0 * MINUTE as f64 / (time_of(55_000) - time_of(25_000));
        assert!(used >= 0.95, "{limit}: {used}");
    }
}

#[test]
fn half_the_limit_is_never_rejected() {
    for limit in leasable("10000/min") {
        let outcome = regions(limit, 0.5, 4 * MINUTE).run();
        assert_eq!(units(&outcome.admitted), outcome.requests, "{limit}");
        assert_seldom_asks(&outcome, &limit);

        let mut crowd = stormy(1, limit, 500, OnStoreError::Deny);
        (crowd.load, crowd.dearest, crowd.duration) = (0.5, 1, 2 * MINUTE);
        crowd.trouble = Trouble {
            shifts: true,
            ..Trouble::default()
        };
        let outcome = crowd.run();
        assert_eq!(units(&outcome.admitted), outcome.requests, "{crowd}");
    }
}

#[test]
fn short_periods_and_floods_keep_the_bound() {
    for (rate, load, periods) in [
        ("2000/s", 2.0, 10),
        ("2000/s", 0.5, 10),
        ("200/min", 30.0, 6),
    ] {
        for limit in leasable(rate) {
            let outcome = regions(limit, load, periods * limit.rate.period).run();
            assert_within_bound(&limit, &outcome.admitted, &limit.to_string());
            let passed = units(&outcome.admitted);
            let possible = outcome.requests.min(periods * limit.rate.count);
            assert!(passed * 10 >= possible * 7, "{limit}: {passed}");
            assert!(
                load > 1.0 || passed == outcome.requests,
                "{limit}: {passed}"
            );
        }
    }
}

#[test]
fn a_light_key_simply_asks_the_store() {
    let limit = Limit::sliding_counter("100/min".parse().unwrap());
    let outcome = regions(limit, 0.01, 30 * MINUTE).run();
    assert_eq!(outcome.waited, outcome.requests);
    assert_eq!(outcome.calls, outcome.requests);
}
