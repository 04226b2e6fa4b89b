//! What every shared store must do when its servers stop answering.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use futures_lite::future::{poll_once, zip};
use spillgate::Algorithm::*;
use spillgate::{AsyncLimiter, Decision, ManualClock, OnStoreError, Store, StoreBuilder};
use tokio::task::JoinHandle;

use super::patient_builder;
use crate::bed::{START, admitted, limit, remaining, secs};

/// Every frozen test waits this long once, yet a busy machine must never reach it.
pub const TIMEOUT: Duration = Duration::from_secs(4);

/// A store of the test's own.
pub trait Stoppable {
    fn url(&self) -> String;
    /// SIGSTOP, to all its servers.
    fn freeze(&self);
    fn thaw(&self);
}

pub fn hasty_builder() -> StoreBuilder {
    patient_builder().timeout(TIMEOUT)
}

pub async fn eventually(what: &str, mut is_so: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !is_so().await {
        assert!(
            start.elapsed().as_secs() < 60,
            "gave up waiting until {what}"
        );
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

/// Waits until the store answers, and has been told what it missed.
pub async fn until_healthy(store: &Store) {
    eventually("the store is healthy", async || {
        let stats = store.shared_stats().unwrap();
        stats.healthy && stats.owed_keys == 0
    })
    .await;
}

/// Callers that use each key once, so that a key's usage says how often its request ran.
pub struct Load {
    limiter: AsyncLimiter,
    answered: Arc<AtomicU64>,
    is_over: Arc<AtomicBool>,
    callers: Vec<JoinHandle<Vec<(u64, Decision)>>>,
}

impl Load {
    const CALLERS: u64 = 16;

    pub async fn start(store: &Store) -> Self {
        let mut load = Self {
            limiter: store.limiter("load", limit(SlidingLog, "5/day")),
            answered: Arc::default(),
            is_over: Arc::default(),
            callers: Vec::new(),
        };
        for caller in 0..Self::CALLERS {
            let (limiter, answered, is_over) = (
                load.limiter.clone(),
                load.answered.clone(),
                load.is_over.clone(),
            );
            load.callers.push(tokio::spawn(async move {
                let mut decisions = Vec::new();
                while !is_over.load(SeqCst) {
                    let key = decisions.len() as u64 * Self::CALLERS + caller;
                    decisions.push((key, limiter.check(key).await.unwrap()));
                    answered.fetch_add(1, SeqCst);
                    tokio::time::sleep(Duration::from_millis(10)).await;
                }
                decisions
            }));
        }
        load.go_on().await;
        load
    }

    /// Waits for several more answers for each caller.
    pub async fn go_on(&self) {
        let goal = self.answered.load(SeqCst) + 5 * Self::CALLERS;
        eventually("requests are answered", async || {
            self.answered.load(SeqCst) >= goal
        })
        .await;
    }

    /// Checks that no request ran twice, and, if the store has `kept_data`, that each one it
    /// answered ran. Returns how many it did not answer.
    pub async fn finish(self, kept_data: bool) -> usize {
        self.is_over.store(true, SeqCst);
        let mut decisions = Vec::new();
        for caller in self.callers {
            decisions.extend(caller.await.unwrap());
        }
        until_healthy(self.limiter.store()).await;
        let free = |(key, _): &(u64, _)| self.limiter.request(key).cost(0);
        let after =
            AsyncLimiter::check_batch(&decisions.iter().map(free).collect::<Vec<_>>()).await;
        for ((_, decision), after) in decisions.iter().zip(after.unwrap()) {
            assert!(decision.is_allowed() && !after.is_degraded());
            let may_be_missing = decision.is_degraded() || !kept_data;
            assert!(
                after.remaining() == 4 || may_be_missing && after.remaining() == 5,
                "{decision:?}, then {after:?}"
            );
        }
        decisions
            .iter()
            .filter(|(_, decision)| decision.is_degraded())
            .count()
    }
}

pub async fn each_policy_answers_while_the_store_is_frozen(server: &impl Stoppable) {
    let clock = ManualClock::at(START);
    let open = async |policy| {
        let builder = hasty_builder().clock(&clock).on_store_error(policy);
        let store = builder.connect(&server.url()).await.unwrap();
        let limiter = store.limiter("test", limit(SlidingLog, "3/min"));
        assert_eq!(admitted(&limiter, "blocked", 4).await, 3);
        assert_eq!(admitted(&limiter, "known", 1).await, 1);
        limiter
    };
    let local = open(OnStoreError::Local).await;
    let allow = open(OnStoreError::Allow).await;
    let deny = open(OnStoreError::Deny).await;
    clock.advance(secs(10.0));

    server.freeze();
    let outage = async |limiter: &AsyncLimiter, expected: [usize; 3]| {
        // Enough keys to find every part of the store away in one wait.
        let keys: Vec<_> = (0..2000).map(|key| limiter.request(key).cost(0)).collect();
        let first = AsyncLimiter::check_batch(&keys).await.unwrap();
        assert!(first.iter().all(Decision::is_degraded));
        let before = limiter.store().shared_stats().unwrap();
        assert!(!before.healthy && before.errors > 0 && limiter.store().is_ready());

        let mut sets = 0;
        for _ in 0..5 {
            let set = [limiter.request("one"), limiter.request("another")];
            let set = AsyncLimiter::check_all(&set).await.unwrap().overall();
            assert!(set.is_degraded());
            sets += usize::from(set.is_allowed());
        }
        let singly = [
            admitted(limiter, "new", 5).await,
            admitted(limiter, "blocked", 5).await,
        ];
        assert_eq!([sets, singly[0], singly[1]], expected);
        assert!(limiter.reset("new").await.unwrap_err().is_store());

        let after = limiter.store().shared_stats().unwrap();
        assert_eq!(after.degraded, before.degraded + 15);
        assert_eq!(after.calls, before.calls, "the breaker is open");
    };
    zip(
        outage(&local, [3, 3, 0]),
        zip(outage(&allow, [5, 5, 5]), outage(&deny, [0, 0, 0])),
    )
    .await;
    assert_eq!(
        local.check("blocked").await.unwrap().retry_after(),
        Some(secs(50.0))
    );
    assert_eq!(
        deny.check("new").await.unwrap().retry_after(),
        Some(secs(1.0))
    );

    server.thaw();
    for (limiter, left) in [(local, 0), (allow, 3), (deny, 3)] {
        until_healthy(limiter.store()).await;
        assert!(!limiter.peek("known").await.unwrap().is_degraded());
        assert_eq!(remaining(&limiter, "known").await, 2);
        assert_eq!(remaining(&limiter, "one").await, left);
    }
}

pub async fn a_freeze_under_load_charges_nothing_twice(server: &impl Stoppable) {
    let store = hasty_builder().connect(&server.url()).await.unwrap();
    let load = Load::start(&store).await;
    server.freeze();
    load.go_on().await;
    server.thaw();
    until_healthy(&store).await;
    load.go_on().await;
    assert!(load.finish(true).await > 0);
}

pub async fn a_stall_of_our_own_is_no_outage(server: &impl Stoppable) {
    let store = hasty_builder().connect(&server.url()).await.unwrap();
    let limiter = store.limiter("test", limit(FixedWindow, "3/day"));
    let mut check = Box::pin(limiter.check("a"));
    server.freeze();
    assert!(poll_once(&mut check).await.is_none());
    eventually("the call has left", async || {
        store.shared_stats().unwrap().calls > 0
    })
    .await;
    std::thread::sleep(TIMEOUT + secs(0.5));
    // The timers have their turn before any reply can come.
    tokio::time::sleep(secs(0.01)).await;
    server.thaw();
    assert!(!check.await.unwrap().is_degraded());
}
