//! A policy on a memory store that is full, or whose clock is set.

use std::time::Duration;

use spillgate::policy::{Call, Gate, Mode, Settlement};
use spillgate::{Limit, ManualClock, MemoryStore, Rate};

use crate::support::*;

const NOON: Duration = Duration::from_secs(1_800_014_400);
/// Longer than the time between two sweeps.
const A_WHILE: Duration = Duration::from_secs(120);

fn small() -> (MemoryStore, ManualClock) {
    let clock = ManualClock::at(NOON);
    let store = MemoryStore::builder().max_bytes(128 << 10).seed(1);
    (store.clock(&clock).build(), clock)
}

#[test]
fn tickets_go_before_any_clients_usage() {
    let (store, _) = small();
    let gate = Gate::new(policy(&rule("limit = '1000000/min'")), store.clone().into());
    let call = Call {
        cost: Some(1),
        ..Call::new("r", &["a"])
    };
    let reserve = |_| now(gate.current().reserve(&[call], Mode::Check)).unwrap().1;
    let tickets = Vec::from_iter((0..1000).filter_map(reserve));
    assert_eq!(tickets.len(), 1000);

    let clients = store.limiter("site", Limit::sliding_log(Rate::per_second(1_000_000)));
    let mut count = 0;
    while store.stats().evictions < 50 {
        assert!(clients.check(count).is_allowed());
        count += 1;
    }
    assert!((0..count).all(|key| clients.peek(key).remaining() == 999_999));
    let settles = |it: &String| {
        now(gate.current().settle(it, Settlement::default()))
            .unwrap()
            .is_some()
    };
    assert!(!tickets.iter().all(settles));
}

#[test]
fn the_log_counts_evictions_now_and_then() {
    let (store, clock) = small();
    let limiter = store.limiter("site", Limit::sliding_log(Rate::per_day(1)));
    let lines = logged(|| {
        assert!((0..10_000).all(|key| limiter.check(key).is_allowed()));
        (0..3).for_each(|_| clock.advance(A_WHILE));
    });
    let evicted = store.stats().evictions;
    let words = format!("{evicted} keys were evicted. Those clients have their quota back early");
    assert!(lines.len() == 1 && lines[0].contains(&words), "{lines:?}");
}

#[test]
fn the_log_tells_of_each_step_of_the_clock_once() {
    let (_store, clock) = small();
    let lines = logged(|| {
        for wall in [NOON - seconds(3600), NOON + 2 * A_WHILE] {
            clock.set_wall(wall);
            (0..2).for_each(|_| clock.advance(A_WHILE));
        }
    });
    assert_eq!(lines.len(), 2, "{lines:?}");
    assert!(lines[0].contains("stepped back by 3600.0 s"), "{lines:?}");
    assert!(lines[1].contains("stepped forward by 3600.0"), "{lines:?}");
}

#[cfg(feature = "redis")]
#[tokio::test]
async fn beside_a_shared_store_the_log_says_that_only_a_copy_is_lost() {
    // It never answers, so every key goes into the node's memory.
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("redis://{}", silent.local_addr().unwrap());
    let clock = ManualClock::at(NOON);
    let options = spillgate::Store::builder().timeout(Duration::from_millis(10));
    let options = options.max_bytes(512 << 10).clock(&clock);
    let store = options.connect(&url).await.unwrap();
    let limiter = store.limiter("site", Limit::fixed_window(Rate::per_day(1)));
    for key in 0..15_000 {
        assert!(limiter.check(key).await.unwrap().is_allowed());
    }
    clock.set_wall(NOON + seconds(86_400));
    let log = logged(|| clock.advance(A_WHILE)).concat();
    assert!(log.contains("evicted. The shared store still has"), "{log}");
    assert!(log.contains("go by the shared store's clock"), "{log}");
    assert!(!limiter.check(14_999).await.unwrap().is_allowed());
}
