//! The synchronous forms of reservations, bans, pauses and slots. The stores' suite has the rest.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use futures_lite::future::{block_on, poll_once};
use spillgate::{AsyncLimiter, Concurrency, Limit, Limiter, ManualClock, Rate};

const BAN: Duration = Duration::from_secs(900);

fn banning(count: u32, clock: &ManualClock) -> Limiter {
    let limit = Limit::sliding_log(Rate::per_minute(count));
    Limiter::with_clock(limit, clock).with_ban(BAN).unwrap()
}

#[test]
fn every_kind_of_call_starts_and_meets_a_ban() {
    let (limiter, other) = (
        banning(1, &ManualClock::new()),
        banning(99, &ManualClock::new()),
    );
    let plain = Limiter::new(Limit::fixed_window(Rate::per_day(99)));
    let calls: [&dyn Fn(usize) -> Option<Duration>; 7] = [
        &|key| limiter.check(key).retry_after(),
        &|key| limiter.reserve(key, 1).unwrap().decision().retry_after(),
        &|key| Limiter::check_batch(&[plain.request(key), limiter.request(key)])[1].retry_after(),
        &|key| {
            limiter
                .request(key)
                .max_wait(Duration::ZERO)
                .wait_blocking()
                .retry_after()
        },
        &|key| {
            block_on(AsyncLimiter::from(limiter.clone()).check(key))
                .unwrap()
                .retry_after()
        },
        &|key| {
            let set = [plain.request(key), other.request(key), limiter.request(key)];
            Limiter::check_all(&set).unwrap().overall().retry_after()
        },
        &|key| {
            let set = [limiter.request(key).max_wait(Duration::ZERO)];
            Limiter::wait_all_blocking(&set)
                .unwrap()
                .overall()
                .retry_after()
        },
    ];
    for (key, call) in calls.iter().enumerate() {
        assert_eq!(
            [call(key), call(key)],
            [Some(Duration::ZERO), Some(BAN)],
            "call {key}"
        );
        assert_eq!(limiter.refund(key, 1), 1);
        assert_eq!(
            [call(key), limiter.peek(key).retry_after()],
            [Some(BAN); 2],
            "call {key}"
        );
        assert!(limiter.reset(key) && limiter.check(key).is_allowed());
    }
}

#[test]
fn a_new_limit_keeps_its_bans() {
    let limiter = banning(1, &ManualClock::new());
    limiter.set_limit(Limit::sliding_log(Rate::per_minute(2)));
    assert_eq!(
        (0..3).filter(|_| limiter.check("a").is_allowed()).count(),
        2
    );
    let plan = limiter.with_limit(Limit::sliding_log(Rate::per_minute(100)));
    assert_eq!(plan.check("a").retry_after(), Some(BAN));
    assert!(limiter.with_ban(Duration::ZERO).is_err());
    assert!(AsyncLimiter::from(limiter).leased().is_err());
}

#[test]
fn a_waiter_waits_out_a_pause() {
    let clock = ManualClock::new();
    let limit = Limit::leaky_bucket(Rate::per_second(1));
    let limiter = Limiter::with_clock(limit, &clock).pausable();
    limiter.pause("a", Duration::from_secs(5)).unwrap();
    let mut waiter = Box::pin(limiter.wait("a"));
    assert_eq!(block_on(poll_once(&mut waiter)), None);
    clock.advance(Duration::from_secs(5));
    assert_eq!(block_on(waiter).delay(), Duration::from_secs(5));
}

#[test]
fn racing_threads_never_hold_more_than_the_slots() {
    let (limit, in_flight, most) = (Concurrency::new(2), AtomicU32::new(0), AtomicU32::new(0));
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for _slot in (0..2000).filter_map(|_| limit.acquire_blocking("a").unwrap()) {
                    most.fetch_max(in_flight.fetch_add(1, SeqCst) + 1, SeqCst);
                    std::thread::yield_now();
                    in_flight.fetch_sub(1, SeqCst);
                }
            });
        }
    });
    assert!((1..=2).contains(&most.into_inner()));
    assert_eq!(block_on(limit.available("a")).unwrap(), 2);
}

#[test]
fn a_bucket_takes_room_for_marks_only_while_estimates_are_open() {
    let clock = ManualClock::at(Duration::from_secs(1));
    let store = spillgate::MemoryStore::builder().clock(&clock).build();
    let tokens = store.limiter("tokens", Limit::token_bucket(Rate::per_minute(60_000)));
    tokens.reserve("a", 100).unwrap().settle(100);
    let before = store.stats().bytes;
    let open = Vec::from_iter((0..500).map(|_| {
        clock.advance(Duration::from_micros(1));
        tokens.reserve("a", 100).unwrap()
    }));
    assert!(store.stats().bytes > before + 500 * 16);
    for (estimate, cost) in open.into_iter().zip([0, 100, 101, 0].into_iter().cycle()) {
        estimate.settle(cost);
    }
    assert_eq!(store.stats().bytes, before);
    assert_eq!(tokens.peek("a").remaining(), 60_000 - 100 - 125 * 201);
}

#[test]
fn settling_a_rejected_reservation_charges_nothing_and_knows_of_a_ban() {
    let clock = ManualClock::new();
    let limiter = banning(2, &clock);
    assert_eq!(limiter.reserve("costly", 3).unwrap().settle(1), 2);
    assert_eq!(limiter.store().stats().keys, 0);

    assert!(limiter.check_cost("a", 2).is_allowed() && !limiter.check("a").is_allowed());
    clock.advance(BAN / 2);
    assert_eq!(limiter.reserve("a", 1).unwrap().settle(1), 0);
    let limiter = AsyncLimiter::from(limiter);
    let reservation = block_on(limiter.reserve("a", 1)).unwrap();
    assert_eq!(block_on(reservation.settle(1)).unwrap(), 0);
}

#[test]
fn limiters_that_only_have_the_same_name_share_no_pause() {
    let second = Duration::from_secs(1);
    // When a waiter on both goes ahead, if the slower one is paused while it waits.
    let seconds_waited = |names: [&str; 2]| {
        let clock = ManualClock::new();
        let [fast, slow] = [(names[0], "1/s"), (names[1], "1/10s")].map(|(name, rate)| {
            let store = spillgate::MemoryStore::builder().clock(&clock).build();
            let limit = Limit::token_bucket(rate.parse().unwrap()).with_burst(5);
            store.limiter(name, limit.unwrap()).pausable()
        });
        assert!(fast.check_cost("a", 5).is_allowed());
        let both = [fast.request("a"), slow.request("a")];
        let mut waiting = Box::pin(Limiter::wait_all(&both));
        assert!(block_on(poll_once(&mut waiting)).is_none());
        slow.pause("a", 5 * second).unwrap();
        let waited = (1..99).find(|_| {
            clock.advance(second);
            block_on(poll_once(&mut waiting)).is_some()
        });
        (waited, slow.peek("a").reset_after())
    };
    assert_eq!(
        seconds_waited(["same"; 2]),
        seconds_waited(["one", "other"])
    );
}
