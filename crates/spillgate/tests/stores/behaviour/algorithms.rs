//! What each algorithm admits, and the waits that it reports.

use std::time::Duration;

use spillgate::Algorithm::{self, *};
use spillgate::{Limit, Rate, Refill};

use crate::bed::{Bed, admitted, limit, remaining, secs};

const TICK: Duration = Duration::from_micros(1);

pub async fn fifty_requests_around_a_minute_boundary(bed: Bed) {
    let table = [
        (FixedWindow, 20, 60.0),
        (SlidingLog, 10, 59.0),
        (SlidingCounter, 10, 59.0),
        (TokenBucket, 10, 5.0),
        (LeakyBucket, 10, 5.0),
    ];
    for (algorithm, expected, retry) in table {
        let limiter = bed.limiter(limit(algorithm, "10/min"));
        bed.at(59.0);
        let before = admitted(&limiter, "a", 25).await;
        bed.at(60.0);
        assert_eq!(
            before + admitted(&limiter, "a", 24).await,
            expected,
            "{algorithm}"
        );
        assert_eq!(
            limiter.check("a").await.unwrap().retry_after(),
            Some(secs(retry)),
            "{algorithm}"
        );
        assert_eq!(remaining(&limiter, "b").await, 10);
    }
}

pub async fn an_even_client_at_the_limit_is_never_rejected(bed: Bed) {
    for algorithm in Algorithm::ALL {
        let limiter = bed.limiter(limit(algorithm, "10/min"));
        for request in 0..35 {
            bed.at(1.5 + f64::from(request) * 6.0);
            let decision = limiter.check("a").await.unwrap();
            assert!(
                decision.is_allowed() && decision.delay().is_zero(),
                "{algorithm}, {request}"
            );
        }
    }
}

pub async fn a_leaky_bucket_spaces_requests_without_drift(bed: Bed) {
    let limiter = bed.limiter(limit(LeakyBucket, "3/s").with_burst(7).unwrap());
    for micros in [
        0, 333_334, 666_667, 1_000_000, 1_333_334, 1_666_667, 2_000_000,
    ] {
        assert_eq!(
            limiter.check("a").await.unwrap().delay(),
            Duration::from_micros(micros)
        );
    }
    assert!(!limiter.check("a").await.unwrap().is_allowed());
}

pub async fn an_idle_bucket_holds_exactly_its_burst(bed: Bed) {
    let limiter = bed.limiter(limit(TokenBucket, "1/s").with_burst(5).unwrap());
    for time in [0.0, 6.0, 60.0] {
        bed.at(time);
        assert_eq!(admitted(&limiter, "a", 10).await, 5);
    }
}

pub async fn a_bucket_passes_its_burst_and_its_refill_in_one_period(bed: Bed) {
    for (algorithm, expected) in [(TokenBucket, 119), (SlidingLog, 60)] {
        let limiter = bed.limiter(limit(algorithm, "60/min"));
        let mut passed = 0;
        for second in 0..60 {
            bed.at(second.into());
            passed += admitted(&limiter, "a", if second == 0 { 60 } else { 1 }).await;
        }
        assert_eq!(passed, expected);
    }
}

pub async fn a_bucket_in_steady_use_keeps_its_remainders(bed: Bed) {
    let limiter = bed.limiter(limit(TokenBucket, "3/s"));
    let mut passed = 0;
    for tenth in 0..100 {
        bed.at(f64::from(tenth) / 10.0);
        passed += admitted(&limiter, "a", 1).await;
    }
    assert_eq!(passed, 32);
}

pub async fn interval_refill_arrives_at_multiples_of_the_period(bed: Bed) {
    let bucket = limit(TokenBucket, "4/10s").with_burst(6).unwrap();
    let limiter = bed.limiter(bucket.with_refill(Refill::Interval).unwrap());
    bed.at(7.0);
    assert_eq!(admitted(&limiter, "a", 7).await, 6);
    let rejection = limiter.check_cost("a", 5).await.unwrap();
    assert_eq!(rejection.retry_after(), Some(secs(13.0)));
    assert_eq!(rejection.next_unit_after(), secs(3.0));
    for (time, left) in [(9.999_999, 0), (10.0, 4), (19.0, 4), (20.0, 6)] {
        bed.at(time);
        assert_eq!(remaining(&limiter, "a").await, left);
    }
}

pub async fn a_slot_counts_until_its_latest_hit_expires(bed: Bed) {
    let limiter = bed.limiter(limit(SlidingCounter, "3/min").with_slots(6).unwrap());
    for time in [1.0, 9.0, 10.0] {
        bed.at(time);
        assert_eq!(admitted(&limiter, "a", 1).await, 1);
    }
    for (time, left) in [(68.999_999, 0), (69.0, 2), (70.0, 3)] {
        bed.at(time);
        assert_eq!(remaining(&limiter, "a").await, left);
    }
}

pub async fn a_window_does_not_carry_into_the_next(bed: Bed) {
    let limiter = bed.limiter(limit(FixedWindow, "100/s"));
    assert!(limiter.check_cost("a", 100).await.unwrap().is_allowed());
    bed.at(0.999_999);
    assert_eq!(limiter.check("a").await.unwrap().retry_after(), Some(TICK));
    bed.at(1.0);
    assert_eq!(limiter.check("a").await.unwrap().remaining(), 99);
}

pub async fn the_wait_counts_the_cost_and_the_partial_token(bed: Bed) {
    let limiter = bed.limiter(limit(TokenBucket, "1/s").with_burst(10).unwrap());
    assert!(limiter.check_cost("a", 10).await.unwrap().is_allowed());
    bed.at(0.25);
    let rejection = limiter.check_cost("a", 3).await.unwrap();
    assert_eq!(rejection.retry_after(), Some(secs(2.75)));
    assert_eq!(rejection.reset_after(), secs(9.75));
    assert_eq!(rejection.next_unit_after(), secs(0.75));
}

pub async fn a_retry_passes_at_the_stated_time_and_not_a_tick_sooner(bed: Bed) {
    for rate in [
        "7/13s",
        "999_999_937/31days",
        "1_000_000_000_000/366days",
        "1_000_000_000_000/1ms",
    ] {
        for algorithm in Algorithm::ALL {
            let limiter = bed.limiter(limit(algorithm, rate));
            let third = limiter.limit().capacity() / 3;
            let mut rejection = None;
            while rejection.is_none() {
                bed.clock.advance(TICK * 7);
                rejection = Some(limiter.check_cost("a", third).await.unwrap())
                    .filter(|it| !it.is_allowed());
            }
            bed.clock
                .advance(rejection.unwrap().retry_after().unwrap() - TICK);
            let sooner = limiter.check_cost("a", third).await.unwrap();
            assert_eq!(sooner.retry_after(), Some(TICK), "{algorithm} {rate}");
            bed.clock.advance(TICK);
            assert!(
                limiter.check_cost("a", third).await.unwrap().is_allowed(),
                "{algorithm} {rate}"
            );
        }
    }
}

pub async fn a_cost_above_the_capacity_never_passes(bed: Bed) {
    for algorithm in Algorithm::ALL {
        let limiter = bed.limiter(limit(algorithm, "10/min"));
        let mut waits = Vec::new();
        for cost in [5, 100, u64::MAX, 5, 1] {
            let retry_after = limiter.check_cost("a", cost).await.unwrap().retry_after();
            waits.push(retry_after.map(|wait| !wait.is_zero()));
        }
        assert_eq!(
            waits,
            [Some(false), None, None, Some(false), Some(true)],
            "{algorithm}"
        );
    }
}

pub async fn a_limit_of_zero_rejects_everything(bed: Bed) {
    for algorithm in Algorithm::ALL {
        let limiter = bed.limiter(limit(algorithm, "0/s"));
        for cost in [0, 1] {
            assert_eq!(
                limiter.check_cost("a", cost).await.unwrap().retry_after(),
                None
            );
        }
        assert_eq!(limiter.wait("a").await.unwrap().retry_after(), None);
    }
}

pub async fn a_century_of_idling_overflows_nothing(bed: Bed) {
    let limiter = bed.limiter(Limit::token_bucket(Rate::per_second(1_000_000_000)));
    for hours in [12, 100 * 8766] {
        assert_eq!(
            limiter
                .check_cost("a", 1_000_000_000)
                .await
                .unwrap()
                .remaining(),
            0
        );
        bed.clock.advance(Duration::from_secs(hours * 3600));
        assert_eq!(remaining(&limiter, "a").await, 1_000_000_000);
    }
}

pub async fn a_clock_that_steps_back_grants_nothing(bed: Bed) {
    let bucket = bed.limiter(limit(TokenBucket, "1/s").with_burst(10).unwrap());
    let window = bed.limiter(limit(FixedWindow, "10/100s"));
    bed.at(100.0);
    for limiter in [&bucket, &window] {
        assert_eq!(admitted(limiter, "a", 4).await, 4);
    }
    bed.at(95.0);
    for (limiter, retry) in [(&bucket, 6.0), (&window, 105.0)] {
        assert_eq!(admitted(limiter, "a", 10).await, 6);
        assert_eq!(
            limiter.check("a").await.unwrap().retry_after(),
            Some(secs(retry))
        );
    }
    bed.at(100.0);
    assert_eq!(
        admitted(&bucket, "a", 5).await + admitted(&window, "a", 5).await,
        0
    );
    bed.at(101.0);
    assert_eq!(admitted(&bucket, "a", 5).await, 1);
}
