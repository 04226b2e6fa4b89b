//! A queue whose clients time out goes on serving at its rate.

use std::time::Duration;

use fastrand::Rng;
use spillgate::Algorithm::{self, *};
use spillgate::{Limit, Limiter, ManualClock, Refill};

use crate::turns::Wait;

const STEP: Duration = Duration::from_millis(20);

fn limit(algorithm: Algorithm, rate: &str) -> Limit {
    Limit::new(algorithm, rate.parse().unwrap())
}

fn every_kind(rate: &str) -> impl Iterator<Item = Limit> {
    let interval = limit(TokenBucket, rate).with_refill(Refill::Interval);
    let plain = Algorithm::ALL.map(|algorithm| limit(algorithm, rate));
    plain.into_iter().chain(interval)
}

/// For 15 s, `arrive` gives the clients of each step: their wait, cost and patience. Returns the
/// number and cost of those served in the last 10 s, in order.
fn serve<'a>(
    clock: &ManualClock,
    mut arrive: impl FnMut() -> Option<(Wait<'a>, u64, Duration)>,
) -> Vec<(usize, u64)> {
    let (mut clients, mut served) = (Vec::new(), Vec::new());
    for step in 0..750 {
        let client =
            arrive().map(|(wait, cost, patience)| (step, wait, cost, clock.now() + patience));
        clients.extend(client);
        clients.retain_mut(|(number, wait, cost, leaves_at)| match wait.answer() {
            Some(decision) => {
                let is_allowed = decision.is_allowed();
                served.extend((is_allowed && step >= 250).then_some((*number, *cost)));
                false
            }
            None => clock.now() < *leaves_at,
        });
        clock.advance(STEP);
    }
    served
}

fn units(served: &[(usize, u64)]) -> u64 {
    served.iter().map(|(_, cost)| cost).sum()
}

fn patience(random: &mut Rng) -> Duration {
    Duration::from_millis(random.u64(1500..2500))
}

#[test]
fn every_algorithm_serves_at_its_rate_and_in_order() {
    for (seed, limit) in (0..).zip((0..2).flat_map(|_| every_kind("10/s"))) {
        let (random, clock) = (&mut Rng::with_seed(seed), ManualClock::new());
        let limiter = Limiter::with_clock(limit, &clock);
        // The larger crowds make lines too long to move up all at once.
        let one_in = random.u8(1..3);
        let served = serve(&clock, || {
            let arrives = random.u8(..one_in) == 0;
            arrives.then(|| (Wait::on(vec![limiter.request(())]), 1, patience(random)))
        });
        assert_eq!(units(&served), 100, "seed {seed}: {limit}");
        assert!(served.is_sorted(), "seed {seed}: {limit}");
    }
}

#[test]
fn mixed_costs_are_served_in_order() {
    for (seed, limit) in (0..).zip(every_kind("50/s")) {
        let (random, clock) = (&mut Rng::with_seed(seed), ManualClock::new());
        let limiter = Limiter::with_clock(limit, &clock);
        let served = serve(&clock, || {
            let cost = random.u64(1..=5);
            Some((
                Wait::on(vec![limiter.request(()).cost(cost)]),
                cost,
                patience(random),
            ))
        });
        // A window's turn that is too small for the next waiter cannot be added to a later one.
        let least = match limit.algorithm() {
            TokenBucket | LeakyBucket if limit == Limit::new(limit.algorithm(), limit.rate()) => {
                495
            }
            SlidingLog | SlidingCounter => 375,
            _ => 450,
        };
        assert!(units(&served) >= least, "{limit}: {}", units(&served));
        assert!(served.is_sorted(), "{limit}");
    }
}

#[test]
fn a_shared_limit_serves_at_its_rate_beside_a_window_for_each_user() {
    let patient = (limit(LeakyBucket, "10/s"), Duration::MAX);
    let hurried = every_kind("10/s").map(|limit| (limit, Duration::from_millis(2500)));
    for (seed, (site_limit, max_wait)) in (0..).zip(hurried.chain([patient])) {
        // Few users often have to wait for their own limit, but only a leaky bucket can spare that.
        let users = if site_limit.algorithm() == LeakyBucket {
            30
        } else {
            100_000
        };
        for algorithm in [FixedWindow, SlidingLog, SlidingCounter] {
            let (random, clock) = (&mut Rng::with_seed(seed), ManualClock::new());
            let site = Limiter::with_clock(site_limit, &clock);
            let user = Limiter::with_clock(limit(algorithm, "1/s"), &clock);
            let served = serve(&clock, || {
                let own = user.request(random.u32(..users)).max_wait(max_wait);
                (random.bool())
                    .then(|| (Wait::on(vec![own, site.request(())]), 1, patience(random)))
            });
            assert!(
                units(&served) >= 98,
                "{site_limit}, {algorithm}: {}",
                units(&served)
            );
        }
    }
}

#[test]
fn two_limits_on_one_key_serve_at_the_lower_rate_and_in_order() {
    for (seed, tight) in (0..).zip(every_kind("10/s")) {
        for loose in [
            limit(SlidingCounter, "30/s"),
            limit(TokenBucket, "1500/min"),
        ] {
            let (random, clock) = (&mut Rng::with_seed(seed), ManualClock::new());
            let limiters = [loose, tight].map(|limit| Limiter::with_clock(limit, &clock));
            let served = serve(&clock, || {
                let set = Vec::from_iter(limiters.iter().map(|it| it.request(())));
                (random.u8(..5) < 2).then(|| (Wait::on(set), 1, patience(random)))
            });
            assert_eq!(units(&served), 100, "{tight}, {loose}");
            assert!(served.is_sorted(), "{tight}, {loose}");
        }
    }
}

#[test]
fn a_waiter_that_leaves_gives_back_the_turns_that_it_skipped() {
    let clock = ManualClock::new();
    let site = Limiter::with_clock(limit(LeakyBucket, "10/s"), &clock);
    let user = Limiter::with_clock(limit(SlidingLog, "1/min"), &clock);
    let set = vec![user.request("a"), site.request(())];
    assert!(Limiter::check_all(&set).unwrap().is_allowed());
    let (mut slow, mut quick) = (Wait::on(set), Wait::on(vec![site.request(())]));
    assert_eq!((slow.answer(), quick.answer()), (None, None));
    clock.advance(Duration::from_millis(100));
    assert!(
        quick.answer().is_some(),
        "it need not wait for another user's limit"
    );
    drop(slow);
    assert_eq!(site.check(()).delay(), Duration::from_millis(100));
}

#[test]
fn after_a_crowd_has_left_a_newcomer_waits_one_interval() {
    for (seed, limit) in (0..).zip(every_kind("1/s")) {
        for order in 0..3 {
            let clock = ManualClock::new();
            let limiter = Limiter::with_clock(limit, &clock);
            assert!(limiter.check(()).is_allowed());
            let mut crowd = Vec::from_iter((0..199).map(|_| Wait::on(vec![limiter.request(())])));
            assert!(crowd.iter_mut().all(|wait| wait.answer().is_none()));
            match order {
                0 => crowd.reverse(),
                1 => Rng::with_seed(seed).shuffle(&mut crowd),
                _ => {}
            }
            drop(crowd);
            let newcomer = limiter.request(()).max_wait(Duration::MAX).check();
            assert_eq!(newcomer.delay(), Duration::from_secs(1), "{limit}");
        }
    }
}
