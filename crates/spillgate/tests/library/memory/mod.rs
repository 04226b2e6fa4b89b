//! The memory store's cap, and floods against it.

mod floods;
mod wall;

use std::io::Cursor;
use std::time::Duration;

use spillgate::Algorithm::{self, *};
use spillgate::{Limiter, ManualClock, MemoryStore};

use crate::limit;

/// Room for a few thousand keys.
const CAP: usize = 128 << 10;
const FLOOD: u32 = 40_000;

fn capped() -> (MemoryStore, ManualClock) {
    let clock = ManualClock::new();
    (
        MemoryStore::builder().max_bytes(CAP).clock(&clock).build(),
        clock,
    )
}

fn exhaust(limiter: &Limiter, key: impl spillgate::Key) {
    assert!(
        limiter
            .check_cost(key, limiter.limit().capacity())
            .is_allowed()
    );
}

#[test]
fn it_starts_small_and_shrinks_back_when_keys_go_idle() {
    for algorithm in Algorithm::ALL {
        let clock = ManualClock::new();
        let limiter = Limiter::with_clock(limit(algorithm, "5/min"), &clock);
        let empty = limiter.store().stats();
        assert!(empty.bytes < 20_000, "{empty:?}");
        for _ in 0..2 {
            clock.advance(Duration::from_secs(2));
            assert!((0..5000).all(|key| limiter.check(key).is_allowed()));
        }
        assert_eq!(limiter.store().stats().keys, 5000);
        clock.advance(Duration::from_secs(3600));
        assert_eq!(limiter.store().stats(), empty, "{algorithm}");
    }
}

#[test]
fn a_flood_of_fresh_keys_neither_frees_the_blocked_nor_leaves_a_newcomer_unlimited() {
    // With two hits each, the flood's keys have used more than the newcomer has at first.
    for (algorithm, hits) in Algorithm::ALL.into_iter().flat_map(|it| [(it, 1), (it, 2)]) {
        let (store, clock) = capped();
        let limiter = store.limiter("api", limit(algorithm, "20/day"));
        let strict = store.limiter("strict", limit(algorithm, "1/day"));
        (0..200).for_each(|key| exhaust(&strict, key));
        let mut newcomer = 0;
        for key in 0..FLOOD {
            for _ in 0..hits {
                clock.advance(Duration::from_micros(1));
                assert!(limiter.check(key).is_allowed());
            }
            if key > FLOOD / 2 && key % 10 == 0 {
                newcomer += u32::from(limiter.check("newcomer").is_allowed());
            }
            assert!(key % 64 != 0 || store.stats().bytes <= CAP);
        }
        assert_eq!(newcomer, 20, "{algorithm}, {hits} hits");
        assert!(
            (0..200).all(|key| !strict.check(key).is_allowed()),
            "{algorithm}, {hits} hits"
        );
        let stats = store.stats();
        assert!(
            stats.keys as u64 + stats.evictions > FLOOD.into(),
            "{stats:?}"
        );
    }
}

#[test]
fn a_flood_that_exhausts_its_keys_forgives_the_longest_idle() {
    for algorithm in Algorithm::ALL {
        let (store, _) = capped();
        let limiter = store.limiter("api", limit(algorithm, "3/day"));
        exhaust(&limiter, "idle");
        exhaust(&limiter, "hammering");
        for key in 0..FLOOD {
            exhaust(&limiter, key);
            assert!(!limiter.check(key).is_allowed());
            assert!(
                key % 500 != 0 || !limiter.check("hammering").is_allowed(),
                "{algorithm}"
            );
        }
        assert!(limiter.check("idle").is_allowed());
        assert!(store.stats().bytes <= CAP);
    }
}

#[test]
fn expired_keys_go_before_any_live_one() {
    let (store, clock) = capped();
    let brief = store.limiter("brief", limit(FixedWindow, "1/ms"));
    let lasting = store.limiter("lasting", limit(FixedWindow, "1000/day"));
    assert!((0..500).all(|key| lasting.check(key).is_allowed()));
    for key in 0..FLOOD {
        clock.advance(Duration::from_micros(10));
        exhaust(&brief, key);
    }
    assert_eq!(store.stats().evictions, 0);
    assert!((0..500).all(|key| lasting.peek(key).remaining() == 999));
}

#[test]
fn eleven_hits_within_a_minute_take_about_a_hundred_bytes() {
    const KEYS: u32 = 20_000;
    let clock = ManualClock::new();
    let store = MemoryStore::builder().clock(&clock).seed(1).build();
    let limiter = store.limiter("api", limit(Algorithm::SlidingCounter, "100/min"));
    for _ in 0..11 {
        clock.advance(Duration::from_secs(5));
        assert!((0..KEYS).all(|key| limiter.check(key).is_allowed()));
    }
    // Loading leaves the tables as empty as they ever are once they are large.
    let mut saved = Vec::new();
    store.save(&mut saved).unwrap();
    let loaded = MemoryStore::builder()
        .clock(&clock)
        .load(Cursor::new(saved));
    let stats = loaded.unwrap().0.stats();
    assert_eq!(stats.keys, KEYS as usize);
    assert!(stats.bytes / stats.keys <= 110, "{stats:?}");
}

#[test]
fn ledger_entries_count_toward_the_cap() {
    let (store, clock) = capped();
    let limiter = store.limiter("api", limit(SlidingLog, "1000/day"));
    exhaust(&limiter, "blocked");
    for hit in 0..FLOOD {
        clock.advance(Duration::from_micros(1));
        assert!(limiter.check(hit / 200).is_allowed());
        assert!(store.stats().bytes <= CAP);
    }
    assert!(store.stats().evictions > 100);
    assert!(!limiter.check("blocked").is_allowed());
}

#[test]
fn long_ledgers_take_their_room_from_a_flood_and_not_from_each_other() {
    let (store, clock) = capped();
    let limiter = store.limiter("api", limit(SlidingLog, "2/day"));
    let hit = |key: (&str, u32)| {
        clock.advance(Duration::from_micros(1));
        limiter.check(key).is_allowed()
    };
    let block = |key| assert!(hit(("client", key)) && hit(("client", key)));
    (0..450).for_each(block);
    assert!((0..FLOOD / 4).all(|key| hit(("flood", key))));
    (450..550).for_each(block);
    assert!((0..550).all(|key| !hit(("client", key))));
    assert!(store.stats().bytes <= CAP);
}

#[test]
fn a_peek_under_a_faster_plan_does_not_hasten_forgetting() {
    for rate in ["10/day", "10_000_000/day"] {
        let clock = ManualClock::new();
        let limiter = Limiter::with_clock(limit(TokenBucket, rate), &clock);
        exhaust(&limiter, "a");
        assert!(
            limiter
                .with_limit(limit(TokenBucket, "1_000_000_000_000/day"))
                .peek("a")
                .is_allowed()
        );
        clock.advance(Duration::from_secs(43_200));
        assert_eq!(
            limiter.peek("a").remaining(),
            limiter.limit().capacity() / 2
        );
    }
}

#[test]
fn a_log_too_long_for_the_cap_is_coarsened_not_forgiven() {
    let (store, clock) = capped();
    let limiter = store.limiter("api", limit(SlidingLog, "50000/h"));
    let attempt = |_: &u32| {
        clock.advance(Duration::from_micros(1));
        limiter.check(()).is_allowed()
    };
    assert_eq!((0..60_000).filter(attempt).count(), 50_000);
    assert!(store.stats().bytes <= CAP && store.stats().evictions == 0);
    clock.advance(Duration::from_secs(3600));
    assert_eq!(limiter.peek(()).remaining(), 50_000);
}

#[test]
fn any_number_of_distinct_limits_can_be_enforced() {
    let clock = ManualClock::new();
    let base = Limiter::with_clock(limit(TokenBucket, "1/h"), &clock);
    let plans: Vec<_> = (1..3000)
        .map(|count| base.with_limit(limit(TokenBucket, &format!("{count}/h"))))
        .collect();
    plans
        .iter()
        .enumerate()
        .for_each(|(key, plan)| exhaust(plan, key));
    clock.advance(Duration::from_secs(1800));
    for (key, plan) in plans.iter().enumerate() {
        assert_eq!(plan.peek(key).remaining(), plan.limit().capacity() / 2);
    }
    clock.advance(Duration::from_secs(3600));
    assert_eq!(base.store().stats().keys, 0);
}
