//! Real threads, and the real clock.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use spillgate::Algorithm::{self, *};
use spillgate::{Limiter, ManualClock, MemoryStore};

use crate::limit;

const THREADS: usize = 8;

/// Runs `attempt` 5,000 times on each thread, and counts the successes.
fn race(attempt: impl Fn(usize) -> bool + Sync) -> usize {
    let start = Barrier::new(THREADS);
    thread::scope(|scope| {
        let racer = |thread| {
            let (start, attempt) = (&start, &attempt);
            scope.spawn(move || {
                start.wait();
                (0..5000).filter(|n| attempt(thread + n)).count()
            })
        };
        let racers: Vec<_> = (0..THREADS).map(racer).collect();
        racers.into_iter().map(|racer| racer.join().unwrap()).sum()
    })
}

#[test]
fn threads_on_one_key_get_exactly_the_limit() {
    for algorithm in Algorithm::ALL {
        let clock = ManualClock::new();
        let limiter = Limiter::with_clock(limit(algorithm, "30000/366days"), &clock);
        let attempt = |_| {
            clock.advance(Duration::from_micros(1));
            limiter.check("hot").is_allowed()
        };
        assert_eq!(race(attempt), 30_000, "{algorithm}");
    }
}

#[test]
fn overlapping_sets_get_exactly_the_limit_without_deadlock() {
    let clock = ManualClock::new();
    // In two stores, and asked for in both orders.
    let site = Limiter::with_clock(limit(TokenBucket, "20000/h"), &clock);
    let user = Limiter::with_clock(limit(SlidingLog, "9000/h"), &clock);
    let attempt = |n: usize| {
        let mut set = [
            site.request(()),
            user.request(n % 5),
            user.request((n + 1) % 5),
        ];
        set.rotate_left(n % 3);
        Limiter::check_all(&set).unwrap().is_allowed()
    };
    assert_eq!(race(attempt), 20_000);
    assert_eq!(
        (0..5).map(|n| 9000 - user.peek(n).remaining()).sum::<u64>(),
        40_000
    );
}

#[test]
fn keys_survive_growth_under_concurrent_use() {
    let limiter = Limiter::with_clock(limit(FixedWindow, "2/h"), &ManualClock::new());
    // Keys 1 to 5005 are tried at least twice, and the two at the ends once.
    assert_eq!(race(|n| limiter.check(n).is_allowed()), 2 * 5005 + 2);
}

#[test]
fn a_blocked_thread_wakes_when_a_manual_clock_reaches_its_turn() {
    let clock = ManualClock::new();
    let limiter = Limiter::with_clock(limit(SlidingLog, "1/h"), &clock);
    assert!(limiter.wait_blocking("a").is_allowed());
    thread::scope(|scope| {
        let waiter = scope.spawn(|| (limiter.wait_blocking("a"), clock.now()));
        while !waiter.is_finished() {
            if limiter.peek("a").reset_after() > Duration::from_secs(3600) || !clock.now().is_zero()
            {
                clock.advance(Duration::from_secs(60));
            }
            thread::yield_now();
        }
        let (decision, woke_at) = waiter.join().unwrap();
        assert_eq!(decision.delay(), Duration::from_secs(3600));
        assert!(woke_at >= decision.delay());
    });
}

#[test]
fn waiting_on_the_real_clock_is_never_early() {
    let limiter = Limiter::new(limit(LeakyBucket, "1/10ms"));
    let start = Instant::now();
    for _ in 0..3 {
        assert!(limiter.wait_blocking("a").is_allowed());
        assert!(futures_lite::future::block_on(limiter.wait("a")).is_allowed());
    }
    assert!(start.elapsed() >= Duration::from_millis(49));
}

#[test]
fn a_wait_can_move_to_another_thread() {
    let limiter = Limiter::new(limit(TokenBucket, "9/s"));
    let (shared, set) = (
        spillgate::AsyncLimiter::from(limiter.clone()),
        [limiter.request("a")],
    );
    let waits = async {
        let both = limiter.wait("a").await.is_allowed() && shared.wait("a").await?.is_allowed();
        Ok::<_, spillgate::Error>(both && Limiter::wait_all(&set).await?.is_allowed())
    };
    let waited =
        thread::scope(|scope| scope.spawn(|| futures_lite::future::block_on(waits)).join());
    assert!(waited.unwrap().unwrap());
}

#[test]
fn idle_keys_are_forgotten_on_the_real_clock_with_no_call() {
    let store = MemoryStore::new();
    assert!(
        store
            .limiter("test", limit(TokenBucket, "1/ms"))
            .check("a")
            .is_allowed()
    );
    let start = Instant::now();
    while store.stats().keys > 0 {
        assert!(start.elapsed() < Duration::from_secs(60));
        thread::sleep(Duration::from_millis(20));
    }
}
