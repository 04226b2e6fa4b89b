//! Booking a turn, waiting for it, and giving it back.

use spillgate::Algorithm::{self, *};
use spillgate::{AsyncLimiter, Refill};

use crate::bed::{Bed, Waiter, admitted, limit, remaining, secs};

async fn waiter<'a>(limiter: &'a AsyncLimiter, cost: u64) -> Waiter<'a> {
    Waiter::start(limiter, "a", limiter.request("a").cost(cost).wait()).await
}

/// Checks that each waiter is released at its time and not a tick sooner.
async fn assert_released(bed: &Bed, waiters: impl IntoIterator<Item = (f64, Waiter<'_>)>) {
    for (time, mut waiter) in waiters {
        if crate::bed::START + secs(time) > bed.clock.now() {
            bed.at(time - 1e-6);
            assert_eq!(waiter.answer().await, None, "early for {time}");
            bed.at(time);
        }
        assert!(
            waiter.answer().await.is_some_and(|it| it.is_allowed()),
            "late for {time}"
        );
    }
}

pub async fn waiters_leave_in_order_at_the_earliest_time(bed: Bed) {
    let interval = limit(TokenBucket, "2/10s")
        .with_refill(Refill::Interval)
        .unwrap();
    let table = [
        (limit(FixedWindow, "2/10s"), [3.0, 3.0, 10.0, 10.0, 20.0]),
        (limit(SlidingLog, "2/10s"), [3.0, 3.0, 13.0, 13.0, 23.0]),
        (limit(SlidingCounter, "2/10s"), [3.0, 3.0, 13.0, 13.0, 23.0]),
        (limit(TokenBucket, "2/10s"), [3.0, 3.0, 8.0, 13.0, 18.0]),
        (limit(LeakyBucket, "2/10s"), [3.0, 8.0, 13.0, 18.0, 23.0]),
        (interval, [3.0, 3.0, 10.0, 10.0, 20.0]),
    ];
    for (limit, times) in table {
        let limiter = bed.store.limiter(&limit.to_string(), limit);
        bed.at(3.0);
        let mut waiters = Vec::new();
        for time in times {
            waiters.push((time, waiter(&limiter, 1).await));
        }
        assert_released(&bed, waiters).await;
    }
}

pub async fn a_large_cost_is_not_starved(bed: Bed) {
    for algorithm in [FixedWindow, SlidingLog, SlidingCounter, TokenBucket] {
        let limiter = bed.limiter(limit(algorithm, "10/10s"));
        bed.at(0.0);
        assert_eq!(admitted(&limiter, "a", 10).await, 10);
        let large = waiter(&limiter, 10).await;
        for second in 1..10 {
            bed.at(second.into());
            assert_eq!(admitted(&limiter, "a", 1).await, 0, "{algorithm}");
        }
        assert_released(&bed, [(10.0, large)]).await;
    }
}

pub async fn a_wait_past_its_deadline_fails_at_once_uncharged(bed: Bed) {
    for algorithm in Algorithm::ALL {
        let limiter = bed.limiter(limit(algorithm, "1/5s"));
        assert_eq!(admitted(&limiter, "a", 1).await, 1);
        let hurried = limiter
            .request("a")
            .max_wait(secs(2.0))
            .wait()
            .await
            .unwrap();
        assert_eq!(hurried.retry_after(), Some(secs(3.0)), "{algorithm}");
        let booked = limiter
            .request("a")
            .max_wait(secs(5.0))
            .check()
            .await
            .unwrap();
        assert_eq!(
            (booked.is_allowed(), booked.delay()),
            (true, secs(5.0)),
            "{algorithm}"
        );
    }
}

pub async fn max_delay_keeps_a_leaky_queue_to_its_burst(bed: Bed) {
    let limiter = bed.limiter(limit(LeakyBucket, "1/s").with_burst(3).unwrap());
    for (key, max_delay, expected) in [("a", 60.0, 3), ("b", 1.0, 2), ("c", 0.0, 1)] {
        let requests = [limiter.request(key).max_delay(secs(max_delay)); 9];
        let decisions = AsyncLimiter::check_batch(&requests).await.unwrap();
        assert_eq!(
            decisions.iter().filter(|it| it.is_allowed()).count(),
            expected
        );
    }
}

pub async fn the_last_waiter_gives_its_turn_back(bed: Bed) {
    for algorithm in Algorithm::ALL {
        let limiter = bed.limiter(limit(algorithm, "1/5s"));
        bed.at(0.0);
        assert_eq!(admitted(&limiter, "a", 1).await, 1);
        let (second, third) = (waiter(&limiter, 1).await, waiter(&limiter, 1).await);
        bed.at(1.0);
        drop(third);
        drop(second);
        assert_eq!(
            limiter.peek("a").await.unwrap().retry_after(),
            Some(secs(4.0)),
            "{algorithm}"
        );
        bed.at(5.0);
        assert_eq!(remaining(&limiter, "a").await, 1);
    }
}

pub async fn those_behind_a_waiter_that_leaves_move_up_in_order(bed: Bed) {
    for algorithm in Algorithm::ALL {
        let limiter = bed.limiter(limit(algorithm, "1/s"));
        bed.at(0.0);
        let mut waiters = Vec::new();
        for _ in 0..5 {
            waiters.push(waiter(&limiter, 1).await);
        }
        bed.at(0.5);
        waiters.remove(2);
        waiters.push(waiter(&limiter, 1).await);
        assert_released(&bed, [0.0, 1.0, 2.0, 3.0, 4.0].into_iter().zip(waiters)).await;
    }
}

pub async fn a_dear_waiter_moves_up_by_what_the_leaver_cost(bed: Bed) {
    for (algorithm, times) in [
        (TokenBucket, [3.0, 5.0, 6.0]),
        (LeakyBucket, [4.0, 7.0, 9.0]),
    ] {
        let limiter = bed.limiter(limit(algorithm, "4/4s"));
        bed.at(0.0);
        assert!(limiter.check_cost("a", 4).await.unwrap().is_allowed());
        let leaver = waiter(&limiter, 1).await;
        let (dear, next) = (waiter(&limiter, 3).await, waiter(&limiter, 2).await);
        drop(leaver);
        let waiters = [dear, next, waiter(&limiter, 1).await];
        assert_released(&bed, times.into_iter().zip(waiters)).await;
    }
}

pub async fn raising_a_limit_moves_waiters_up_ahead_of_newcomers(bed: Bed) {
    let table = [
        (FixedWindow, [5.0, 10.0, 20.0, 30.0]),
        (SlidingLog, [5.0, 10.0, 20.0, 30.0]),
        (SlidingCounter, [5.0, 10.0, 20.0, 30.0]),
        (TokenBucket, [5.0, 7.5, 12.5, 17.5]),
        (LeakyBucket, [7.5, 12.5, 17.5, 22.5]),
    ];
    for (algorithm, times) in table {
        let limiter = bed.limiter(limit(algorithm, "1/10s"));
        bed.at(0.0);
        assert_eq!(admitted(&limiter, "a", 1).await, 1);
        let mut waiters = Vec::new();
        for _ in 0..3 {
            waiters.push(waiter(&limiter, 1).await);
        }
        bed.at(5.0);
        limiter.set_limit(limit(algorithm, "2/10s"));
        assert_eq!(admitted(&limiter, "a", 1).await, 0, "{algorithm}");
        waiters.push(waiter(&limiter, 1).await);
        let mut released = Vec::new();
        for step in 2..=12 {
            bed.at(2.5 * f64::from(step));
            while let Some(first) = waiters.first_mut()
                && first.settled(&limiter, "a").await.is_some()
            {
                waiters.remove(0);
                released.push(2.5 * f64::from(step));
            }
        }
        assert_eq!(released, times, "{algorithm}");
    }
}

pub async fn a_waiter_that_moved_up_is_refunded_for_the_turn_that_it_used(bed: Bed) {
    for algorithm in [FixedWindow, SlidingLog, SlidingCounter, TokenBucket] {
        let limiter = bed.limiter(limit(algorithm, "4/10s"));
        bed.at(0.0);
        assert!(limiter.check_cost("a", 4).await.unwrap().is_allowed());
        let (leaver, mut mover) = (waiter(&limiter, 4).await, waiter(&limiter, 4).await);
        drop(leaver);
        assert_eq!(mover.settled(&limiter, "a").await, None);
        bed.at(10.0);
        let receipt = mover.answer().await.unwrap().receipt().unwrap();
        let left = limiter.request("a").cost(3).refund(receipt).await.unwrap();
        assert_eq!(left, 3, "{algorithm}");
    }
}

pub async fn a_turn_that_others_share_is_not_lost_when_its_waiter_leaves(bed: Bed) {
    for algorithm in [FixedWindow, SlidingLog, SlidingCounter] {
        // After a part-full window the store refuses the turn, or a newcomer could go at once.
        for used in [4, 2] {
            let limiter = bed
                .store
                .limiter(&format!("after {used}"), limit(algorithm, "4/10s"));
            bed.at(0.0);
            assert!(limiter.check_cost("a", used).await.unwrap().is_allowed());
            let (first, second) = (waiter(&limiter, 3).await, waiter(&limiter, 1).await);
            drop(first);
            let mut third = waiter(&limiter, 1).await;
            assert_eq!(third.settled(&limiter, "a").await, None);
            assert_released(&bed, [(10.0, second), (10.0, third)]).await;
        }
    }
}

pub async fn a_set_waits_for_its_slowest_limit(bed: Bed) {
    let quick = bed.store.limiter("quick", limit(TokenBucket, "1/s"));
    let slow = bed.store.limiter("slow", limit(FixedWindow, "2/min"));
    let set = [quick.request("a"), slow.request("a")];
    let mut waiters = Vec::new();
    for time in [0.0, 1.0, 60.0, 61.0] {
        let wait = async { Ok(AsyncLimiter::wait_all(&set).await?.overall()) };
        waiters.push((time, Waiter::start(&quick, "a", wait).await));
    }
    assert_released(&bed, waiters).await;
}
