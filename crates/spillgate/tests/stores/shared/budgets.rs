//! Bans, pauses and slots, between nodes.

use futures_lite::future::{poll_once, zip};
use spillgate::Algorithm::*;
use spillgate::{ManualClock, OnStoreError, Store};

use super::nodes::{calls, two_nodes};
use super::outages::{Stoppable, eventually, hasty_builder, until_healthy};
use super::patient_builder;
use crate::bed::{Bed, START, admitted, limit, secs};
use crate::behaviour::concurrency::{live_through, take};

pub async fn a_ban_holds_on_every_node_and_its_flood_stays_off_the_store(url: &str) {
    let (clock, a, b) = two_nodes(url, limit(SlidingLog, "2/min")).await;
    let [a, b] = [a, b].map(|node| node.with_ban(secs(900.0)).unwrap());
    assert_eq!(admitted(&a, "x", 3).await, 2);
    for node in [&a, &b] {
        let before = calls(node);
        for _ in 0..100 {
            assert_eq!(
                node.check("x").await.unwrap().retry_after(),
                Some(secs(900.0))
            );
        }
        assert_eq!(calls(node), before + 1);
    }
    clock.advance(secs(600.0));
    assert_eq!(b.check("x").await.unwrap().retry_after(), Some(secs(300.0)));
}

pub async fn a_remembered_rejection_does_not_undo_a_reset(url: &str) {
    let (clock, a, b) = two_nodes(url, limit(SlidingLog, "2/min")).await;
    let [a, b] = [a, b].map(|node| node.with_ban(secs(900.0)).unwrap());
    assert_eq!(admitted(&b, "x", 2).await, 2);
    // Remembered as over its limit, and not as banned.
    assert!(!b.peek("x").await.unwrap().is_allowed());
    assert!(a.reset("x").await.unwrap());
    assert_eq!(admitted(&b, "x", 1).await, 0);
    clock.advance(secs(1.0));
    assert_eq!(admitted(&b, "x", 2).await, 2);
}

pub async fn a_pause_holds_on_every_node(url: &str) {
    let (_, a, b) = two_nodes(url, limit(SlidingCounter, "100/s")).await;
    a.pausable().pause("x", secs(30.0)).await.unwrap();
    assert_eq!(
        b.pausable().check("x").await.unwrap().retry_after(),
        Some(secs(30.0))
    );
}

/// Nodes with a clock each, so that one can stand still as if it had died.
async fn node(builder: &spillgate::StoreBuilder, url: &str) -> Bed {
    let clock = ManualClock::at(START);
    let store: Store = builder.clone().clock(&clock).connect(url).await.unwrap();
    Bed { store, clock }
}

pub async fn a_dead_nodes_slots_come_back_and_a_full_key_is_not_remembered(url: &str) {
    let builder = patient_builder();
    let (dead, live) = (node(&builder, url).await, node(&builder, url).await);
    let exports = |node: &Bed| {
        node.store
            .concurrency("exports", 3)
            .with_timeout(secs(12.0))
    };
    let [theirs, ours] = [&dead, &live].map(|node| exports(node).unwrap());
    let mut lost = take(&theirs, "a", 2).await;
    let _kept = take(&ours, "a", 2).await;
    lost.pop().unwrap().release().await;
    assert_eq!(take(&ours, "a", 2).await.len(), 1);

    live_through(&live, &ours, 11).await;
    assert_eq!(ours.available("a").await.unwrap(), 1);
    live_through(&live, &ours, 1).await;
    assert_eq!(ours.available("a").await.unwrap(), 2);
    // It was only stalled, and its late release must not free another's slot.
    lost.pop().unwrap().release().await;
    assert_eq!(ours.available("a").await.unwrap(), 2);
}

pub async fn a_caller_that_leaves_while_acquiring_keeps_no_slot(url: &str) {
    let bed = node(&patient_builder(), url).await;
    let exports = bed.store.concurrency("exports", 1);
    let calls = || bed.store.shared_stats().unwrap().calls;
    let mut acquire = Box::pin(exports.acquire("a"));
    assert!(poll_once(&mut acquire).await.is_none());
    eventually("it is sent", async || calls() == 1).await;
    drop(acquire);
    eventually("it is given back", async || calls() == 2).await;
    assert_eq!(exports.available("a").await.unwrap(), 1);
}

#[cfg(feature = "policy")]
pub async fn a_caller_that_leaves_while_settling_is_settled_all_the_same(url: &str) {
    use spillgate::policy::{Call, Gate, Mode, Settlement};

    let bed = node(&patient_builder(), url).await;
    let policy = "[[rule]]\nname = 'test'\nlimit = '100/min'"
        .parse()
        .unwrap();
    let enforcer = Gate::new(policy, bed.store.clone()).current();
    let calls = [Call::new("test", &["a"])];
    let ticket = enforcer
        .reserve(&calls, Mode::Check)
        .await
        .unwrap()
        .1
        .unwrap();
    let mut settlement = Settlement::default();
    settlement.cost = Some(60);
    assert!(
        poll_once(enforcer.settle(&ticket, settlement))
            .await
            .is_none()
    );
    let usage = bed.limiter(limit(SlidingCounter, "100/min"));
    let is_charged = async || crate::bed::remaining(&usage, "a").await == 40;
    eventually("the excess is charged", is_charged).await;
}

pub async fn bans_and_slots_go_on_during_an_outage(server: &impl Stoppable) {
    let builder = hasty_builder().on_store_error(OnStoreError::Share(50));
    let bed = node(&builder, &server.url()).await;
    let whole = node(&hasty_builder(), &server.url()).await;
    let [halved, logins] = [&bed, &whole].map(|node| {
        let logins = node.limiter(limit(SlidingLog, "4/min"));
        logins.with_ban(secs(900.0)).unwrap()
    });
    let exports = bed.store.concurrency("exports", 4);

    server.freeze();
    assert_eq!(
        zip(admitted(&halved, "a", 5), admitted(&logins, "a", 5)).await,
        (2, 4)
    );
    whole.at(100.0);
    let slots = take(&exports, "a", 3).await;
    assert_eq!(slots.len(), 2);
    live_through(&bed, &exports, 100).await;
    assert_eq!(
        logins.check("a").await.unwrap().retry_after(),
        Some(secs(800.0))
    );
    assert_eq!(
        admitted(&halved, "a", 1).await,
        1,
        "it never went over its whole limit"
    );
    assert_eq!(exports.available("a").await.unwrap(), 0);

    server.thaw();
    until_healthy(&bed.store).await;
    live_through(&bed, &exports, 10).await;
    assert_eq!(
        exports.available("a").await.unwrap(),
        2,
        "they have moved to the store"
    );
    drop(slots);
    assert_eq!(exports.available("a").await.unwrap(), 4);
}
