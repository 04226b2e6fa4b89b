//! Whom a flood of new keys must not free.

use std::io::Cursor;
use std::ops::Range;
use std::time::Duration;

use spillgate::Algorithm::{self, *};
use spillgate::{Limiter, ManualClock, MemoryStore};

use crate::limit;

const MINUTE: Duration = Duration::from_secs(60);
/// Room for about 3,300 keys.
const CAP: usize = 128 << 10;
const FLOOD: u32 = 20_000;

struct Bed {
    store: MemoryStore,
    clock: ManualClock,
}

impl Bed {
    fn new(cap: usize) -> Self {
        let clock = ManualClock::new();
        let store = MemoryStore::builder().max_bytes(cap).seed(1).clock(&clock);
        let store = store.build();
        Self { store, clock }
    }

    fn limiter(&self, name: &str, algorithm: Algorithm, rate: &str) -> Limiter {
        self.store.limiter(name, limit(algorithm, rate))
    }

    fn flood(&self, limiter: &Limiter, keys: Range<u32>, hits: u32) {
        for key in keys {
            for _ in 0..hits {
                self.clock.advance(Duration::from_micros(1));
                let _ = limiter.check(("flood", key));
            }
        }
    }
}

fn charge(limiter: &Limiter, clients: u32, cost: u64) {
    assert!((0..clients).all(|key| limiter.check_cost(key, cost).is_allowed()));
}

fn ban(limiter: &Limiter, clients: u32) {
    charge(limiter, clients, limiter.limit().capacity());
    assert!((0..clients).all(|key| !limiter.check(key).is_allowed()));
}

fn forgiven(limiter: &Limiter, clients: u32) -> usize {
    let is_as_new = |key: &u32| limiter.peek(*key).reset_after().is_zero();
    (0..clients).filter(is_as_new).count()
}

#[test]
fn a_flood_on_a_short_limit_frees_no_ban_and_no_spent_quota() {
    let bed = Bed::new(4 << 20);
    let logins = bed.limiter("login", SlidingCounter, "5/min");
    let logins = logins.with_ban(24 * 60 * MINUTE).unwrap();
    let monthly = bed.limiter("plan", FixedWindow, "10000/31day");
    ban(&logins, 20);
    charge(&monthly, 20, 10_000);
    bed.clock.advance(2 * MINUTE);

    let flooded = bed.limiter("site", SlidingCounter, "1/min");
    bed.flood(&flooded, 0..400_000, 1);
    let stats = bed.store.stats();
    assert!(stats.evictions > 250_000 && stats.bytes <= 4 << 20);
    assert_eq!((forgiven(&logins, 20), forgiven(&monthly, 20)), (0, 0));
}

#[test]
fn a_flood_on_a_long_limit_takes_nothing_from_smaller_ones() {
    for (algorithm, hits) in Algorithm::ALL.into_iter().flat_map(|it| [(it, 1), (it, 2)]) {
        let bed = Bed::new(CAP);
        let banning = |it: Limiter| it.with_ban(15 * MINUTE).unwrap();
        let logins = banning(bed.limiter("login", algorithm, "5/s"));
        ban(&logins, 100);
        bed.clock.advance(MINUTE);
        let half_used = bed.limiter("plan", algorithm, "100/h");
        charge(&half_used, 700, 50);
        let twin = bed.limiter("twin", algorithm, "1/day");
        charge(&twin, 100, 1);

        bed.flood(&bed.limiter("site", algorithm, "1/day"), 0..FLOOD, hits);
        assert!(bed.store.stats().evictions > 15_000);
        let lost = [(&logins, 100), (&half_used, 700), (&twin, 100)].map(|(it, n)| forgiven(it, n));
        assert_eq!(lost, [0; 3], "{algorithm}, {hits} hits");
    }
}

#[test]
fn a_flood_frees_neither_the_banned_nor_the_rejected_of_its_own_limit() {
    for algorithm in Algorithm::ALL {
        let bed = Bed::new(CAP);
        let plain = bed.limiter("site", algorithm, "1/day");
        let banning = plain.with_ban(15 * MINUTE).unwrap();
        ban(&banning, 50);
        // Only their bans still block these.
        assert!((0..50).all(|key| plain.reset(key)));
        assert!(plain.check("alone").is_allowed() && plain.check("in a set").is_allowed());
        let other = bed.limiter("other", FixedWindow, "100/s");
        let is_rejected = || {
            let set = Limiter::check_all(&[plain.request("in a set"), other.request(())]);
            !plain.check("alone").is_allowed() && !set.unwrap().is_allowed()
        };
        assert!(is_rejected());

        bed.flood(&plain, 0..FLOOD, 1);
        assert!(is_rejected(), "{algorithm}");
        assert_eq!(forgiven(&banning, 50), 0, "{algorithm}");
    }
}

#[test]
fn a_client_that_keeps_trying_outlasts_rejected_keys_that_would_be_blocked_for_longer() {
    let bed = Bed::new(CAP);
    let limiter = bed.limiter("site", SlidingLog, "1/day");
    charge(&limiter, 20, 1);
    bed.clock.advance(23 * 60 * MINUTE);
    for start in (0..FLOOD).step_by(1000) {
        assert!((0..20).all(|key| !limiter.check(key).is_allowed()));
        bed.flood(&limiter, start..start + 1000, 2);
    }
}

#[test]
fn a_limit_that_fills_most_of_the_store_keeps_keys_that_forgive_more_than_the_flood() {
    for hits in [1, 2] {
        let bed = Bed::new(8 * CAP);
        let monthly = bed.limiter("plan", FixedWindow, "100/31day");
        charge(&monthly, 18_000, 50);
        let flooded = bed.limiter("site", SlidingCounter, "1/min");
        bed.flood(&flooded, 0..3 * FLOOD, hits);
        assert!(bed.store.stats().keys < 2 * 18_000);
        assert_eq!(forgiven(&monthly, 18_000), 0, "{hits} hits");
    }
}

#[test]
fn what_a_flood_leaves_behind_makes_way_for_other_limits() {
    let bed = Bed::new(8 * CAP);
    bed.flood(&bed.limiter("site", SlidingLog, "1/day"), 0..2 * FLOOD, 2);
    let hourly = bed.limiter("plan", SlidingLog, "100/h");
    charge(&hourly, 4000, 1);
    assert_eq!(forgiven(&hourly, 4000), 0);
}

#[test]
fn within_a_limit_the_usage_that_would_soon_have_expired_goes_first() {
    let bed = Bed::new(CAP);
    let limiter = bed.limiter("plan", SlidingLog, "10/day");
    charge(&limiter, 1500, 5);
    bed.clock.advance(23 * 60 * MINUTE);
    bed.flood(&limiter, 0..1800, 1);
    assert!(forgiven(&limiter, 1500) > 0);
    assert!((0..1800).all(|key| limiter.peek(("flood", key)).remaining() == 9));
}

#[test]
fn a_flood_of_long_logs_takes_nothing_from_smaller_limits() {
    let bed = Bed::new(CAP);
    let (brief, longer) = ["a", "b"]
        .map(|name| bed.limiter(name, SlidingLog, "100/h"))
        .into();
    charge(&brief, 300, 1);
    for _ in 0..2 {
        bed.clock.advance(MINUTE);
        charge(&longer, 50, 1);
    }
    bed.flood(&bed.limiter("site", SlidingLog, "200/day"), 0..200, 200);
    assert!(bed.store.stats().evictions > 100);
    assert_eq!((forgiven(&brief, 300), forgiven(&longer, 50)), (0, 0));
}

#[test]
fn a_flood_over_thousands_of_limits_stays_within_the_cap() {
    let bed = Bed::new(CAP);
    let rule = |n: u32| bed.limiter(&n.to_string(), FixedWindow, &format!("{}/h", 1 + n / 2));
    let rules = Vec::from_iter((0..6000).map(rule));
    for (key, rule) in (0..FLOOD).zip(rules.iter().cycle()) {
        assert!(rule.check(key).is_allowed());
        assert!(bed.store.stats().bytes <= CAP);
    }
}

#[test]
fn rules_of_one_limit_stay_in_the_small_form_however_many_there_are() {
    let bed = Bed::new(1 << 20);
    for n in 0..10_000 {
        charge(&bed.limiter(&n.to_string(), FixedWindow, "5/h"), 1, 1);
    }
    assert!(bed.store.stats().bytes < 10_000 * 64, "{:?}", bed.store);
}

#[test]
fn a_saved_flood_takes_nothing_from_other_limits_under_a_smaller_cap() {
    let bed = Bed::new(16 * CAP);
    let plan = |bed: &Bed| bed.limiter("plan", SlidingLog, "100/h");
    for _ in 0..2 {
        bed.clock.advance(MINUTE);
        charge(&plan(&bed), 100, 25);
    }
    bed.flood(&bed.limiter("site", SlidingLog, "1/day"), 0..FLOOD, 1);
    let mut saved = Vec::new();
    bed.store.save(&mut saved).unwrap();

    let smaller = MemoryStore::builder().max_bytes(CAP).clock(&bed.clock);
    let (store, restored) = smaller.load(Cursor::new(saved)).unwrap();
    assert!(restored.evicted > 15_000);
    assert_eq!(forgiven(&plan(&Bed { store, ..bed }), 100), 0);
}
