//! Leased limiters on a real store. The library's simulation covers delay, loss and many nodes.

use std::time::{Duration, Instant};

use futures_lite::future::poll_once;
use spillgate::Algorithm::*;
use spillgate::{AsyncLimiter, Limit, ManualClock, SharedStats, StoreBuilder};

use super::patient_builder;
use crate::bed::{START, admitted, limit, remaining, secs};

struct Fleet<'a> {
    url: &'a str,
    clock: ManualClock,
    builder: StoreBuilder,
}

impl<'a> Fleet<'a> {
    fn new(url: &'a str) -> Self {
        let clock = ManualClock::at(START);
        let builder = patient_builder().clock(&clock).remember_rejections(false);
        Self {
            url,
            clock,
            builder,
        }
    }

    async fn exact(&self, limit: Limit) -> AsyncLimiter {
        let store = self.builder.clone().connect(self.url).await.unwrap();
        store.limiter("test", limit)
    }

    async fn leased(&self, limit: Limit) -> AsyncLimiter {
        self.exact(limit).await.leased().unwrap()
    }
}

fn stats(limiter: &AsyncLimiter) -> SharedStats {
    limiter.store().shared_stats().unwrap()
}

/// Checks "a" until a lease decides, and returns how many passed.
async fn warm_up(limiter: &AsyncLimiter) -> u64 {
    let (before, mut passed) = (stats(limiter).leased, 0);
    while stats(limiter).leased == before {
        assert!(limiter.check("a").await.unwrap().is_allowed());
        passed += 1;
    }
    passed
}

pub async fn leasing_nodes_share_one_quota(url: &str) {
    for algorithm in [FixedWindow, SlidingLog, SlidingCounter, TokenBucket] {
        let (fleet, limit) = (Fleet::new(url), limit(algorithm, "3000/h"));
        let exact = fleet.exact(limit).await;
        let nodes = [fleet.leased(limit).await, fleet.leased(limit).await];
        let mut passed = 0;
        for _ in 0..100 {
            passed += admitted(&nodes[0], "a", 50).await + admitted(&nodes[1], "a", 10).await;
            passed += admitted(&exact, "a", 1).await;
        }
        for node in &nodes {
            assert!(stats(node).leased > 500, "{algorithm}: {:?}", stats(node));
            node.store().release_leases().await;
        }
        let left = remaining(&exact, "a").await as usize;
        assert_eq!(passed + left, 3000, "{algorithm}");
        assert!(passed >= 2850, "{algorithm}: {passed}");
    }
}

pub async fn a_leased_permit_counts_until_a_period_after_its_lease(url: &str) {
    let (fleet, limit) = (Fleet::new(url), limit(SlidingLog, "1000/min"));
    let (node, exact) = (fleet.leased(limit).await, fleet.exact(limit).await);
    warm_up(&node).await;
    // A burst outruns the rate, so its lease is the shortest: 0.6 s.
    fleet.clock.advance(secs(0.5));
    let late = poll_once(node.check("a")).await.expect("a lease covers it");
    assert!(late.unwrap().is_allowed());
    node.store().release_leases().await;
    fleet.clock.advance(secs(59.999));
    assert!(remaining(&exact, "a").await < 1000);
    fleet.clock.advance(secs(0.101));
    assert_eq!(remaining(&exact, "a").await, 1000);
}

pub async fn a_fixed_windows_lease_ends_with_the_window(url: &str) {
    let (fleet, limit) = (Fleet::new(url), limit(FixedWindow, "1000/min"));
    let (node, exact) = (fleet.leased(limit).await, fleet.exact(limit).await);
    fleet.clock.advance(secs(59.0));
    warm_up(&node).await;
    fleet.clock.advance(secs(1.0));
    assert_eq!(admitted(&node, "a", 1).await, 1);
    node.store().release_leases().await;
    assert_eq!(remaining(&exact, "a").await, 999);
}

pub async fn what_is_unused_goes_back_when_the_lease_ends(url: &str) {
    let (fleet, limit) = (Fleet::new(url), limit(SlidingCounter, "1000/day"));
    let (node, exact) = (fleet.leased(limit).await, fleet.exact(limit).await);
    let passed = warm_up(&node).await;
    assert!(remaining(&exact, "a").await < 1000 - passed);
    let start = Instant::now();
    while remaining(&exact, "a").await != 1000 - passed || stats(&node).lease_keys > 0 {
        assert!(start.elapsed().as_secs() < 60, "nothing was given back");
        fleet.clock.advance(secs(1.0));
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

pub async fn leased_and_exact_limits_are_all_or_nothing(url: &str) {
    let (fleet, wide) = (Fleet::new(url), limit(SlidingCounter, "1000/h"));
    let leased = fleet.leased(wide).await;
    let narrow = leased.store().limiter("narrow", limit(SlidingLog, "3/h"));
    let mut passed = warm_up(&leased).await;
    let before = stats(&leased).leased;
    for nth in 0..20 {
        let set = [leased.request("a"), narrow.request("b")];
        let decisions = AsyncLimiter::check_all(&set).await.unwrap();
        assert_eq!(decisions.is_allowed(), nth < 3);
        assert_eq!(decisions.each()[0].receipt().is_some(), nth < 3);
        passed += u64::from(decisions.is_allowed());
    }
    assert_eq!(stats(&leased).leased, before + 20);

    // A set that must wait is booked at the store, for one turn.
    let patient = [leased.request("a"), narrow.request("b")].map(|it| it.max_wait(secs(7200.0)));
    let booked = AsyncLimiter::check_all(&patient).await.unwrap();
    assert!(booked.each().iter().all(|it| it.delay() == secs(3600.0)));
    passed += 1;

    // When the leased limit is the one that rejects, the exact one is not charged.
    passed += admitted(&leased, "a", 2000).await as u64;
    let set = [leased.request("a").cost(2), narrow.request("c")];
    assert!(!AsyncLimiter::check_all(&set).await.unwrap().is_allowed());
    assert_eq!(remaining(&narrow, "c").await, 3);
    leased.store().release_leases().await;
    assert_eq!(passed + remaining(&leased, "a").await, 1000);
}

pub async fn sets_batches_peeks_and_waits_use_leases(url: &str) {
    let fleet = Fleet::new(url);
    let hourly = fleet.leased(limit(SlidingCounter, "10000/h")).await;
    let daily = hourly
        .store()
        .limiter("day", limit(TokenBucket, "10000/day"));
    let daily = daily.leased().unwrap();
    warm_up(&hourly).await;
    warm_up(&daily).await;
    let both = [hourly.request("a"), daily.request("a")];
    let at_once = async {
        assert!(AsyncLimiter::check_all(&both).await.unwrap().is_allowed());
        let batch = AsyncLimiter::check_batch(&both).await.unwrap();
        assert!(batch.iter().all(|decision| decision.is_allowed()));
        assert!(hourly.wait("a").await.unwrap().is_allowed());
        let left = remaining(&hourly, "a").await;
        assert_eq!(hourly.check("a").await.unwrap().remaining(), left - 1);
    };
    assert!(poll_once(at_once).await.is_some());
}

pub async fn a_reset_or_a_new_limit_takes_effect_at_once(url: &str) {
    let node = Fleet::new(url).leased(limit(SlidingLog, "200/h")).await;
    assert_eq!(admitted(&node, "a", 400).await, 200);
    assert!(node.reset("a").await.unwrap());
    warm_up(&node).await;
    node.set_limit(limit(SlidingLog, "2/h"));
    assert_eq!(admitted(&node, "a", 10).await, 0);
    let too_dear = node.check_cost("a", 3).await.unwrap();
    assert_eq!(too_dear.retry_after(), None);
}

pub async fn lease_state_stays_under_the_cap(url: &str) {
    let mut fleet = Fleet::new(url);
    fleet.builder = fleet.builder.max_bytes(128 << 10);
    let node = fleet.leased(limit(SlidingCounter, "1000/h")).await;
    let requests: Vec<_> = (0..6000).map(|nth| node.request(nth / 6)).collect();
    let decisions = AsyncLimiter::check_batch(&requests).await.unwrap();
    assert!(decisions.iter().all(|decision| decision.is_allowed()));
    let stats = stats(&node);
    assert!((1..1000).contains(&stats.lease_keys), "{stats:?}");
    assert!(stats.lease_bytes <= 32 << 10, "{stats:?}");
}

pub async fn a_leaky_bucket_cannot_be_leased(url: &str) {
    let limiter = Fleet::new(url).exact(limit(LeakyBucket, "10/s")).await;
    let error = limiter.leased().unwrap_err();
    assert!(error.is_invalid() && error.to_string().contains("even spacing"));
}
