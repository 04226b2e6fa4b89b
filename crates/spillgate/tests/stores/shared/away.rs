//! A store that is away multiplies no limit: nodes go on from what they last saw, and charge what
//! they admitted when it is back.

use std::time::{Duration, Instant};

use fastrand::Rng;
use futures_lite::future::zip;
use spillgate::Algorithm::*;
use spillgate::{
    Algorithm, AsyncLimiter, Limit, ManualClock, OnStoreError, Refill, Store, StoreBuilder,
};

use super::outages::{Stoppable, hasty_builder, until_healthy};
use crate::bed::{Bed, START, admitted, limit, remaining, secs};

async fn node(builder: &StoreBuilder, clock: &ManualClock, server: &impl Stoppable) -> Store {
    let builder = builder.clone().clock(clock);
    builder.connect(&server.url()).await.unwrap()
}

/// Freezes the store, and waits until these nodes have given up on every part of it.
async fn freeze(server: &impl Stoppable, nodes: &[&Store]) {
    server.freeze();
    let each = Vec::from_iter(nodes.iter().map(|node| {
        let limiter = node.limiter("any", limit(FixedWindow, "1/s"));
        tokio::spawn(async move {
            // These keys are in every lane, and go out at once, so that one timeout covers them all.
            let keys = Vec::from_iter((0..1000).map(|key| limiter.request(key).cost(0)));
            let check = |nth: usize| AsyncLimiter::check_batch(&keys[nth * 250..][..250]);
            let _ = zip(zip(check(0), check(1)), zip(check(2), check(3))).await;
        })
    }));
    for node in each {
        node.await.unwrap();
    }
}

async fn thaw(server: &impl Stoppable, nodes: &[&Store]) {
    server.thaw();
    for node in nodes {
        until_healthy(node).await;
    }
}

pub async fn nodes_go_on_from_what_they_last_saw(server: &impl Stoppable) {
    let (clock, builder) = (ManualClock::at(START), hasty_builder());
    let nodes = [
        node(&builder, &clock, server).await,
        node(&builder, &clock, server).await,
        node(
            &builder.clone().on_store_error(OnStoreError::Share(50)),
            &clock,
            server,
        )
        .await,
    ];
    let on_each = |name: &str, limit| nodes.each_ref().map(|node| node.limiter(name, limit));
    let quotas = Algorithm::ALL.map(|it| on_each("quota", limit(it, "10000/30days")));
    for quota in &quotas {
        assert!(quota[0].check_cost("a", 9996).await.unwrap().is_allowed());
        for node in quota {
            assert_eq!(admitted(node, "a", 1).await, 1);
        }
    }
    let logins =
        on_each("login", limit(SlidingLog, "1/min")).map(|it| it.with_ban(secs(900.0)).unwrap());
    let partner = on_each("partner", limit(SlidingLog, "9/s")).map(|it| it.pausable());
    let dear = on_each("dear", limit(SlidingLog, "10/min"));
    partner[0].pause("a", secs(600.0)).await.unwrap();
    assert_eq!(admitted(&logins[0], "a", 2).await, 1);
    assert_eq!(admitted(&dear[0], "a", 1).await, 1);
    clock.advance(secs(30.0));
    assert_eq!(admitted(&dear[0], "a", 8).await, 8);
    for node in 0..3 {
        assert_eq!(
            admitted(&logins[node], "a", 1).await + admitted(&partner[node], "a", 1).await,
            0
        );
        assert!(!dear[node].check_cost("a", 5).await.unwrap().is_allowed());
    }

    freeze(server, &nodes.each_ref()).await;
    clock.advance(secs(45.0));
    for quota in &quotas {
        let mut passed = Vec::new();
        for node in quota {
            passed.push(admitted(node, "a", 10).await);
        }
        assert_eq!(passed, [3, 2, 1], "{}", quota[0].limit());
    }
    for node in 0..3 {
        let wait =
            async |it: &AsyncLimiter, cost| it.check_cost("a", cost).await.unwrap().retry_after();
        assert_eq!(wait(&logins[node], 1).await, Some(secs(825.0)));
        assert_eq!(wait(&partner[node], 1).await, Some(secs(525.0)));
        assert_eq!(wait(&dear[node], 5).await, Some(secs(15.0)));
    }
    assert_eq!(admitted(&logins[0], "b", 2).await, 1);
    partner[0].pause("b", secs(60.0)).await.unwrap();
    partner[1].pause("b", secs(60.0)).await.unwrap();

    thaw(server, &nodes.each_ref()).await;
    for quota in &quotas {
        let raised = quota[0].with_limit(limit(quota[0].limit().algorithm(), "10010/30days"));
        assert_eq!(remaining(&raised, "a").await, 5, "{}", raised.limit());
    }
    let wait = async |it: &AsyncLimiter| it.check("b").await.unwrap().retry_after();
    assert_eq!(wait(&logins[2]).await, Some(secs(900.0)));
    assert_eq!(wait(&partner[2]).await, Some(secs(60.0)));
}

/// A lone node knows all there is to know, so outages must change none of its answers, and the store
/// must end up as if there had been none.
pub async fn outages_change_nothing_for_a_lone_node(server: &impl Stoppable) {
    const KEYS: u32 = 12;
    let (model, random) = (Bed::memory(), &mut Rng::with_seed(14));
    let builder = hasty_builder().remember_rejections(false);
    let store = node(&builder, &model.clock, server).await;
    let mut limits = Vec::from(Algorithm::ALL.map(|it| limit(it, "12/min")));
    limits.push(
        limit(TokenBucket, "4/20s")
            .with_burst(12)
            .unwrap()
            .with_refill(Refill::Interval)
            .unwrap(),
    );
    let twins = |limit: &Limit| [&model.store, &store].map(|it| it.limiter("test", *limit));
    let twins = Vec::from_iter(limits.iter().map(twins));
    let figures = |it: spillgate::Decision| (it.retry_after(), it.remaining(), it.delay());

    let mut open = Vec::new();
    for phase in 0..5 {
        let is_away = phase % 2 == 1;
        match is_away {
            true => freeze(server, &[&store]).await,
            false => thaw(server, &[&store]).await,
        }
        for step in 0..1500 {
            model
                .clock
                .advance(secs(f64::from(u8::from(step % 40 == 0))));
            let (pair, key, cost) = (
                random.choice(&twins).unwrap(),
                random.u32(..KEYS),
                random.u64(1..4),
            );
            let context = format!("phase {phase}, step {step}, key {key}, {}", pair[0].limit());
            let (expected, actual) =
                zip(pair[0].check_cost(key, cost), pair[1].check_cost(key, cost)).await;
            let (expected, actual) = (expected.unwrap(), actual.unwrap());
            assert_eq!(
                (figures(actual), actual.is_degraded()),
                (figures(expected), is_away),
                "{context}"
            );
            if matches!(pair[0].limit().algorithm(), FixedWindow | SlidingLog)
                && random.u8(..4) == 0
            {
                open.extend(
                    expected
                        .receipt()
                        .zip(actual.receipt())
                        .map(|it| (pair, key, it)),
                );
            }
            // Some refunds come in the phase after their charge.
            if open.len() > 10 {
                let (pair, key, (expected, actual)) = open.swap_remove(random.usize(..open.len()));
                let refunds = zip(
                    pair[0].request(key).refund(expected),
                    pair[1].request(key).refund(actual),
                );
                let (expected, actual) = refunds.await;
                assert_eq!(actual.unwrap(), expected.unwrap(), "a refund at {context}");
            }
        }
    }
}

pub async fn a_nodes_slots_count_in_an_outage_and_are_freed_after_it(server: &impl Stoppable) {
    let store = node(&hasty_builder(), &ManualClock::at(START), server).await;
    let exports = store.concurrency("exports", 2);
    let acquire = async || exports.acquire("a").await.unwrap();
    let (first, second) = (acquire().await.unwrap(), acquire().await.unwrap());
    freeze(server, &[&store]).await;
    assert!(acquire().await.is_none());
    first.release().await;
    drop(second);
    assert_eq!(exports.available("a").await.unwrap(), 2);
    thaw(server, &[&store]).await;
    assert_eq!(exports.available("a").await.unwrap(), 2);
}

pub async fn a_debt_is_never_charged_to_a_later_window(server: &impl Stoppable) {
    let clock = ManualClock::at(START);
    let store = node(&hasty_builder(), &clock, server).await;
    let limiters = Algorithm::ALL.map(|it| store.limiter("test", limit(it, "6/min")));
    freeze(server, &[&store]).await;
    for (key, then) in [("old", 30.0), ("new", 40.0)] {
        for limiter in &limiters {
            assert_eq!(admitted(limiter, key, 7).await, 6);
        }
        clock.advance(secs(then));
    }
    thaw(server, &[&store]).await;
    for (limiter, left) in limiters.iter().zip([6, 0, 0, 4, 4]) {
        assert_eq!(
            (
                remaining(limiter, "old").await,
                remaining(limiter, "new").await
            ),
            (6, left)
        );
    }
    clock.advance(secs(20.0));
    for limiter in &limiters {
        assert_eq!(remaining(limiter, "new").await, 6);
    }
}

/// The calls that were in flight run when the store wakes, and their late answers say what it charged.
pub async fn a_late_answer_is_squared_with_what_the_node_decided(server: &impl Stoppable) {
    let (clock, builder) = (ManualClock::at(START), hasty_builder());
    let open = async |policy| {
        let store = node(&builder.clone().on_store_error(policy), &clock, server).await;
        store.limiter("test", limit(SlidingLog, "2/min"))
    };
    let (local, deny) = (
        open(OnStoreError::Local).await,
        open(OnStoreError::Deny).await,
    );
    assert_eq!(admitted(&deny, "full", 2).await, 2);
    server.freeze();
    let batch = [local.request("both"), local.request("full")];
    let (passed, denied) = zip(AsyncLimiter::check_batch(&batch), deny.check("denied")).await;
    assert!(passed.unwrap().iter().all(|it| it.is_allowed()) && !denied.unwrap().is_allowed());
    thaw(server, &[local.store(), deny.store()]).await;
    let roomy = local.with_limit(limit(SlidingLog, "10/min"));
    for (key, used) in [("both", 1), ("full", 3), ("denied", 0)] {
        assert_eq!(remaining(&roomy, key).await, 10 - used, "{key}");
    }
}

pub async fn a_deadline_hurries_one_caller_and_its_charge_still_arrives(server: &impl Stoppable) {
    let builder = super::patient_builder().on_store_error(OnStoreError::Share(1));
    let store = node(&builder, &ManualClock::at(START), server).await;
    let limiter = store.limiter("test", limit(SlidingCounter, "3000/min"));
    assert!(limiter.check_cost("a", 1000).await.unwrap().is_allowed());
    server.freeze();
    let patient = tokio::spawn({
        let limiter = limiter.clone();
        async move { limiter.check("b").await.unwrap() }
    });
    // More than may wait in the queues.
    let hurried = Store::with_deadline(Instant::now(), admitted(&limiter, "a", 1500)).await;
    let last = Store::with_deadline(Instant::now(), limiter.check_cost("a", 501))
        .await
        .unwrap();
    assert_eq!(
        (
            hurried,
            last.remaining(),
            last.is_allowed(),
            last.is_degraded()
        ),
        (1500, 500, false, true)
    );
    assert!(store.shared_stats().unwrap().healthy);
    thaw(server, &[&store]).await;
    assert!(!patient.await.unwrap().is_degraded());
    assert_eq!(remaining(&limiter, "a").await, 500);
}

pub async fn debts_leave_room_for_usage_under_a_tiny_cap(server: &impl Stoppable) {
    const CAP: usize = 128 << 10;
    let clock = ManualClock::at(START);
    let store = node(&hasty_builder().max_bytes(CAP), &clock, server).await;
    let daily = store.limiter("daily", limit(SlidingCounter, "3/day"));
    let flooded = store.limiter("flooded", limit(SlidingCounter, "100/min"));
    freeze(server, &[&store]).await;
    for key in 0..3000u32 {
        assert!(flooded.check(key).await.unwrap().is_degraded());
    }
    assert_eq!(admitted(&daily, "a", 10).await, 3);
    assert!(store.memory_stats().bytes <= CAP);
    thaw(server, &[&store]).await;
}

pub async fn many_blocked_keys_free_none_and_debts_stay_under_the_cap(server: &impl Stoppable) {
    const CAP: usize = 8 << 20;
    let clock = ManualClock::at(START);
    let store = node(&hasty_builder().max_bytes(CAP), &clock, server).await;
    let (hourly, flooded) = (
        limit(SlidingCounter, "1/h"),
        limit(SlidingCounter, "100/min"),
    );
    let (hourly, flooded) = (
        store.limiter("hourly", hourly),
        store.limiter("flooded", flooded),
    );
    let passed = async |limiter: &AsyncLimiter, keys: std::ops::Range<u32>| {
        let batch = Vec::from_iter(keys.map(|key| limiter.request(key)));
        let decisions = AsyncLimiter::check_batch(&batch).await.unwrap();
        decisions.iter().filter(|it| it.is_allowed()).count()
    };
    assert_eq!(passed(&hourly, 0..50_010).await, 50_010);
    clock.advance(Duration::from_secs(2));
    freeze(server, &[&store]).await;
    assert_eq!(passed(&hourly, 0..50_020).await, 10);
    assert_eq!(passed(&flooded, 0..30_000).await, 30_000);
    let owed = store.shared_stats().unwrap().owed_keys;
    assert!(
        (1000..30_000).contains(&owed) && store.memory_stats().bytes <= CAP,
        "{owed}"
    );

    let calls = store.shared_stats().unwrap().calls;
    thaw(server, &[&store]).await;
    assert!(
        store.shared_stats().unwrap().calls - calls >= owed as u64 / 128,
        "it repays in small calls"
    );
    for key in 50_010..50_020u32 {
        let decision = hourly.peek(key).await.unwrap();
        assert!(!decision.is_allowed() && !decision.is_degraded());
    }
}
