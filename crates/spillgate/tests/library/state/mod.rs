//! Saving a memory store, and loading it again.

mod file;
mod format;

use std::io::{self, Cursor, Write};
use std::time::Duration;

use spillgate::Algorithm::{self, *};
use spillgate::{Limit, Limiter, ManualClock, MemoryStore, Refill, Restored};

use crate::limit;

const HOUR: Duration = Duration::from_secs(3600);

fn clock() -> ManualClock {
    ManualClock::at(Duration::from_secs(1_800_000_000))
}

fn store_on(clock: &ManualClock) -> MemoryStore {
    MemoryStore::builder().clock(clock).build()
}

fn saved(store: &MemoryStore) -> Vec<u8> {
    let mut bytes = Vec::new();
    assert_eq!(store.save(&mut bytes).unwrap(), bytes.len() as u64);
    bytes
}

fn load(bytes: &[u8], clock: &ManualClock) -> io::Result<(MemoryStore, Restored)> {
    MemoryStore::builder().clock(clock).load(Cursor::new(bytes))
}

fn load_under(cap: usize, bytes: &[u8], clock: &ManualClock) -> (MemoryStore, Restored) {
    let options = MemoryStore::builder().max_bytes(cap).clock(clock);
    let (store, restored) = options.load(Cursor::new(bytes)).unwrap();
    assert!(store.stats().bytes <= cap, "{store:?}");
    (store, restored)
}

fn remaining(limiter: &Limiter, key: impl spillgate::Key) -> u64 {
    limiter.request(key).cost(0).peek().remaining()
}

/// One of every form that a key's state can take.
fn every_kind_of_limit() -> Vec<Limit> {
    let mut limits = Vec::from(Algorithm::ALL.map(|algorithm| limit(algorithm, "10/min")));
    limits.extend([
        (limit(TokenBucket, "4/20s").with_refill(Refill::Interval)).unwrap(),
        limit(SlidingCounter, "30/h").with_slots(7).unwrap(),
        limit(TokenBucket, "1000000000000/day"),
    ]);
    limits
}

#[test]
fn a_store_that_keeps_restarting_decides_as_one_that_never_does() {
    let limits = every_kind_of_limit();
    for seed in 0..30 {
        let (clock, mut random) = (clock(), fastrand::Rng::with_seed(seed));
        let (steady, mut restarting) = (store_on(&clock), store_on(&clock));
        for step in 0..400 {
            if random.u8(..20) == 0 {
                restarting = load(&saved(&restarting), &clock).unwrap().0;
            }
            clock.advance(Duration::from_micros(random.u64(..1_000_000)));
            let (key, action, share) = (random.u8(..2), random.u8(..20), random.u64(1..4));
            let chosen = [(); 2].map(|()| limits[random.usize(..limits.len())]);
            let act = |store: &MemoryStore| {
                let [first, second] = chosen.map(|limit| store.limiter("api", limit));
                let cost = first.limit().capacity().div_ceil(10) * share;
                let request = first.request(key).cost(cost).max_wait(HOUR);
                let decisions = match action {
                    0 => return format!("{}", first.reset(key)),
                    1..3 => return format!("{}", first.refund(key, cost)),
                    3..5 => vec![first.charge(key, cost)],
                    5..8 => vec![request.check()],
                    8..13 if chosen[0] != chosen[1] => {
                        let both = [request, second.request(key).max_wait(HOUR)];
                        Limiter::check_all(&both).unwrap().each().to_vec()
                    }
                    _ => vec![first.check_cost(key, cost)],
                };
                format!("{decisions:?}")
            };
            assert_eq!(act(&restarting), act(&steady), "seed {seed}, step {step}");
        }
    }
}

#[test]
fn time_passes_while_the_process_is_down() {
    for algorithm in Algorithm::ALL {
        let clock = clock();
        let store = store_on(&clock);
        let [short, long] = ["5/min", "5/100day"].map(|rate| limit(algorithm, rate));
        for key in 0..100 {
            let _ = store.limiter("api", short).charge(key, 5);
        }
        let _ = store.limiter("api", long).charge("alice", 5);
        let bytes = saved(&store);

        clock.advance(HOUR);
        let (store, restored) = load(&bytes, &clock).unwrap();
        assert_eq!((restored.keys, restored.expired), (1, 100), "{algorithm}");
        assert_eq!(remaining(&store.limiter("api", short), 7), 5);
        assert_eq!(remaining(&store.limiter("api", long), "alice"), 0);
    }
}

#[test]
fn a_clock_that_has_stepped_back_grants_nothing() {
    for algorithm in Algorithm::ALL {
        let (clock, daily) = (clock(), limit(algorithm, "5/day"));
        let store = store_on(&clock);
        let _ = store.limiter("api", daily).charge("alice", 5);
        let (bytes, then) = (saved(&store), clock.now());

        // As on a machine that boots before it has learnt the time.
        clock.set(Duration::ZERO);
        let limiter = load(&bytes, &clock).unwrap().0.limiter("api", daily);
        assert_eq!(remaining(&limiter, "alice"), 0, "{algorithm}");
        clock.set(then);
        assert_eq!(remaining(&limiter, "alice"), 0, "{algorithm}");
        clock.advance(24 * HOUR);
        assert_eq!(remaining(&limiter, "alice"), 5, "{algorithm}");
    }
}

#[test]
fn usage_follows_the_name_algorithm_and_period_into_a_new_policy() {
    for algorithm in Algorithm::ALL {
        let clock = clock();
        let store = store_on(&clock);
        for (name, cost) in [("first", 1), ("second", 4)] {
            let _ = (store.limiter(name, limit(algorithm, "5/day"))).charge("alice", cost);
        }
        let (store, _) = load(&saved(&store), &clock).unwrap();
        let left = |name, rate| remaining(&store.limiter(name, limit(algorithm, rate)), "alice");
        assert_eq!(left("new", "9/day"), 9);
        assert_eq!(left("second", "20/day"), 16);
        assert_eq!(left("second", "5/h"), 5);
        assert_eq!(left("first", "5/day"), 4);
    }
}

#[test]
fn more_limits_than_the_catalogue_holds_are_all_restored() {
    let clock = clock();
    let store = store_on(&clock);
    let limiter = |store: &MemoryStore, count: u64| {
        let algorithm = Algorithm::ALL[count as usize % 5];
        store.limiter("api", limit(algorithm, &format!("{count}/day")))
    };
    for count in 1..3000 {
        let _ = limiter(&store, count).charge(count, 1);
    }
    let (store, _) = load(&saved(&store), &clock).unwrap();
    for count in (1..3000).rev() {
        assert_eq!(remaining(&limiter(&store, count), count), count - 1);
    }
}

#[test]
fn a_smaller_cap_keeps_the_keys_that_have_used_most() {
    for algorithm in Algorithm::ALL {
        let (clock, daily) = (clock(), limit(algorithm, "10/day"));
        let store = store_on(&clock);
        let limiter = store.limiter("api", daily);
        for key in 0..20_000 {
            let _ = limiter.charge(key, if key % 100 == 0 { 9 } else { 1 });
        }
        clock.advance(HOUR);
        for key in (0..20_000).step_by(100) {
            let _ = limiter.charge(key, 2);
        }
        let (store, restored) = load_under(128 << 10, &saved(&store), &clock);
        assert_eq!(restored.keys + restored.evicted, 20_000);
        assert!((2000..4000).contains(&restored.keys), "{restored:?}");
        let limiter = store.limiter("api", daily);
        assert!((0..200).all(|key| remaining(&limiter, key * 100) == 0));
    }
}

#[test]
fn a_full_store_loses_nothing_under_the_same_cap() {
    for cap in [16 << 10, 256 << 10] {
        let clock = clock();
        let store = MemoryStore::builder().max_bytes(cap).clock(&clock).build();
        let limiter = store.limiter("api", limit(SlidingLog, "10/day"));
        for key in 0..20_000 {
            for _ in 0..if key % 10 == 0 { 6 } else { 1 } {
                clock.advance(Duration::from_millis(1));
                let _ = limiter.check(key);
            }
        }
        assert!(store.stats().evictions > 0);
        let (_, restored) = load_under(cap, &saved(&store), &clock);
        assert_eq!((restored.keys, restored.evicted), (store.stats().keys, 0));
    }
}

#[test]
fn logs_too_long_for_a_smaller_cap_are_shortened_and_not_forgiven() {
    let (clock, daily) = (clock(), limit(SlidingLog, "5000/day"));
    let store = store_on(&clock);
    let limiter = store.limiter("api", daily);
    for _ in 0..5000 {
        clock.advance(Duration::from_millis(1));
        assert!((0..3).all(|key| limiter.check(key).is_allowed()));
    }
    let (store, _) = load_under(128 << 10, &saved(&store), &clock);
    assert!((0..3).all(|key| remaining(&store.limiter("api", daily), key) == 0));
}

/// Runs a function at each write, which is while the save is under way.
struct Meddler<F>(Vec<u8>, F);

impl<F: FnMut()> Write for Meddler<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1();
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn decisions_go_on_during_a_save_and_no_key_is_missed() {
    const KEYS: u32 = 60_000;
    let (clock, daily) = (clock(), limit(SlidingLog, "100/day"));
    let store = store_on(&clock);
    let limiter = store.limiter("api", daily);
    assert!((0..KEYS).all(|key| limiter.check(key).is_allowed()));

    // Tables grow, gaps are closed, and keys move from one table to the other.
    let mut round = 0;
    let mut out = Meddler(Vec::new(), || {
        clock.advance(Duration::from_secs(1));
        for key in (round..KEYS).step_by(16) {
            let _ = (limiter.check(key), limiter.check((round, key)));
        }
        round += 1;
    });
    store.save(&mut out).unwrap();
    let bytes = out.0;
    assert!(round > 8);

    let limiter = load(&bytes, &clock).unwrap().0.limiter("api", daily);
    let used = Vec::from_iter((0..KEYS).map(|key| 100 - remaining(&limiter, key)));
    assert!(!used.contains(&0) && used.contains(&1) && used.contains(&2));
}

#[test]
fn many_long_logs_are_saved_whole() {
    let (clock, daily) = (clock(), limit(SlidingLog, "1000/day"));
    let options = MemoryStore::builder().max_bytes(8 << 20).clock(&clock);
    let store = options.build();
    let limiter = store.limiter("api", daily);
    for _ in 0..600 {
        clock.advance(Duration::from_secs(1));
        assert!((0..200).all(|key| limiter.check(key).is_allowed()));
    }
    let loaded = load(&saved(&store), &clock)
        .unwrap()
        .0
        .limiter("api", daily);
    clock.advance(24 * HOUR - Duration::from_secs(300));
    assert!((0..200).all(|key| loaded.peek(key) == limiter.peek(key)));
    assert_eq!(remaining(&loaded, 0), 700);
}

#[cfg(feature = "calendar")]
#[test]
fn a_calendar_quota_ends_at_its_own_midnight_and_takes_no_more_room() {
    let monthly = Limit::calendar("5/month", "Asia/Kolkata").unwrap();
    let (clock, cap) = (clock(), 128 << 10);
    let store = MemoryStore::builder().max_bytes(cap).clock(&clock).build();
    let limiter = store.limiter("api", monthly);
    assert!((0..2000).all(|key| limiter.check_cost(key, 4).is_allowed()));
    let rest = monthly.rest_of_window(clock.now()).unwrap();

    // The second save is of keys that no limiter has asked for since the first load.
    let (store, _) = load_under(cap, &saved(&store), &clock);
    clock.advance(rest - Duration::from_micros(1));
    let bytes = saved(&store);
    let (store, restored) = load_under(cap, &bytes, &clock);
    assert_eq!(restored.keys, 2000);
    let loaded = store.limiter("api", monthly);
    for _ in 0..2 {
        assert_eq!(loaded.check(7), limiter.check(7));
    }

    clock.advance(Duration::from_micros(1));
    assert_eq!(remaining(&loaded, 8), 5);
    assert_eq!(load(&bytes, &clock).unwrap().1.expired, 2000);
}
