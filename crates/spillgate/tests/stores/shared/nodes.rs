//! Several nodes on one store, gathering, and remembered rejections.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures_lite::future::poll_once;
use spillgate::Algorithm::{self, *};
use spillgate::{AsyncLimiter, Limit, ManualClock, Store};

use super::patient_builder;
use crate::bed::{START, admitted, limit, remaining, secs};

pub async fn two_nodes(url: &str, limit: Limit) -> (ManualClock, AsyncLimiter, AsyncLimiter) {
    let clock = ManualClock::at(START);
    let builder = patient_builder().clock(&clock);
    let node = async || {
        builder
            .clone()
            .connect(url)
            .await
            .unwrap()
            .limiter("test", limit)
    };
    (clock.clone(), node().await, node().await)
}

pub fn calls(limiter: &AsyncLimiter) -> u64 {
    limiter.store().shared_stats().unwrap().calls
}

pub async fn nodes_share_usage_and_namespaces_and_secrets_do_not(url: &str) {
    let builder = patient_builder().clock(&ManualClock::at(START));
    let nodes = [
        (builder.clone(), 3),
        (builder.clone(), 2),
        (builder.clone().secret("pepper"), 3),
        (builder.clone().secret("pepper"), 2),
        (builder.namespace("elsewhere"), 3),
    ];
    for (builder, expected) in nodes {
        let store = builder.connect(url).await.unwrap();
        assert!(store.is_ready());
        let limiter = store.limiter("test", limit(SlidingLog, "5/min"));
        assert_eq!(admitted(&limiter, "a", 3).await, expected);
    }
}

pub async fn the_stores_own_clock_is_real_time(url: &str) {
    let store = patient_builder().connect(url).await.unwrap();
    let limiter = store.limiter("test", limit(FixedWindow, "1/366days"));
    let window = limiter.limit().rate().period().as_secs();
    let now = SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap()
        .as_secs();
    let reset_after = limiter.check("a").await.unwrap().reset_after().as_secs();
    assert!((now + reset_after + 60) % window < 120, "{reset_after}");
}

pub async fn a_hot_key_is_gathered_into_few_calls(url: &str) {
    let (_, limiter, _) = two_nodes(url, limit(TokenBucket, "5000/h")).await;
    let caller = |_| {
        let limiter = limiter.clone();
        tokio::spawn(async move { admitted(&limiter, "hot", 50).await })
    };
    let mut passed = 0;
    for caller in (0..200).map(caller).collect::<Vec<_>>() {
        passed += caller.await.unwrap();
    }
    assert_eq!(passed, 5000);
    assert!(calls(&limiter) < 1000, "{}", calls(&limiter));
}

pub async fn a_blocked_clients_flood_is_answered_from_memory(url: &str) {
    for algorithm in Algorithm::ALL {
        let (clock, limiter, other) = two_nodes(url, limit(algorithm, "10/day")).await;
        assert_eq!(admitted(&limiter, "a", 11).await, 10);
        clock.advance(secs(0.75));
        assert_eq!(admitted(&limiter, "a", 1000).await, 0);
        assert_eq!(
            limiter.check("a").await.unwrap(),
            other.check("a").await.unwrap()
        );
        assert_eq!(calls(&limiter), 11);
    }
}

pub async fn a_remembered_rejection_hides_no_permit(url: &str) {
    let (clock, limiter, _) = two_nodes(url, limit(SlidingLog, "10/500ms")).await;
    let block = async || {
        assert!(
            limiter
                .check_cost("a", remaining(&limiter, "a").await)
                .await
                .unwrap()
                .is_allowed()
        );
        assert_eq!(admitted(&limiter, "a", 2).await, 0);
    };
    assert!(limiter.check_cost("a", 5).await.unwrap().is_allowed());
    assert!(!limiter.check_cost("a", 8).await.unwrap().is_allowed());
    assert_eq!(
        limiter.check_cost("a", 11).await.unwrap().retry_after(),
        None
    );
    assert_eq!(
        admitted(&limiter, "a", 1).await + admitted(&limiter, "b", 1).await,
        2
    );

    block().await;
    assert_eq!(limiter.refund("a", 1).await.unwrap(), 1);
    assert_eq!(admitted(&limiter, "a", 2).await, 1);
    assert!(limiter.reset("a").await.unwrap());
    assert_eq!(admitted(&limiter, "a", 1).await, 1);
    block().await;
    clock.advance(secs(0.5));
    assert_eq!(admitted(&limiter, "a", 1).await, 1);
    block().await;
    limiter.set_limit(limit(SlidingLog, "11/500ms"));
    assert_eq!(admitted(&limiter, "a", 2).await, 1);
    assert!(
        limiter
            .request("a")
            .max_wait(secs(1.0))
            .check()
            .await
            .unwrap()
            .is_allowed()
    );
}

pub async fn a_larger_cost_gets_its_own_wait_unless_it_floods(url: &str) {
    let (_, limiter, _) = two_nodes(url, limit(TokenBucket, "10/10s")).await;
    assert_eq!(admitted(&limiter, "a", 11).await, 10);
    for cost in [10, 1, 4] {
        let rejection = limiter.check_cost("a", cost).await.unwrap();
        assert_eq!(rejection.retry_after(), Some(Duration::from_secs(cost)));
    }
    for cost in (1..=10).cycle().take(1000) {
        assert!(!limiter.check_cost("a", cost).await.unwrap().is_allowed());
    }
    assert!(calls(&limiter) < 20, "{}", calls(&limiter));
}

pub async fn a_refund_elsewhere_is_seen_within_a_second(url: &str) {
    let (clock, here, there) = two_nodes(url, limit(FixedWindow, "10/day")).await;
    assert_eq!(admitted(&here, "a", 11).await, 10);
    assert_eq!(there.refund("a", 5).await.unwrap(), 5);
    clock.advance(Duration::from_secs(1));
    assert_eq!(admitted(&here, "a", 6).await, 5);
}

pub async fn a_remembered_rejection_blocks_the_sets_that_need_it(url: &str) {
    let (_, user, _) = two_nodes(url, limit(FixedWindow, "1/day")).await;
    let site = user.store().limiter("site", limit(TokenBucket, "9/day"));
    let set = async |key| {
        AsyncLimiter::check_all(&[site.request(()), user.request(key)])
            .await
            .unwrap()
    };
    assert!(set("a").await.is_allowed());
    let (rejection, calls_so_far) = (set("a").await, calls(&user));
    assert!(!rejection.is_allowed());
    assert_eq!(set("a").await, rejection);
    assert_eq!(calls(&user), calls_so_far);
    assert!(set("b").await.is_allowed());
}

pub async fn a_caller_that_leaves_while_booking_gives_its_turn_back(url: &str) {
    let (_, limiter, _) = two_nodes(url, limit(LeakyBucket, "5/5s")).await;
    assert_eq!(admitted(&limiter, "a", 1).await, 1);
    let mut wait = Box::pin(limiter.wait("a"));
    assert!(poll_once(&mut wait).await.is_none());
    while calls(&limiter) < 2 {
        tokio::task::yield_now().await;
    }
    drop(wait);
    // The first peek may get in ahead of the cancellation.
    remaining(&limiter, "a").await;
    assert_eq!(remaining(&limiter, "a").await, 4);
}

pub async fn one_call_cannot_span_stores(url: &str) {
    let (_, shared, _) = two_nodes(url, limit(FixedWindow, "1/day")).await;
    let local = Store::memory().limiter("test", shared.limit());
    let error = AsyncLimiter::check_all(&[local.request("a"), shared.request("a")])
        .await
        .unwrap_err();
    assert!(error.is_invalid(), "{error}");
}
