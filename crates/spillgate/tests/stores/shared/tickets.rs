//! What a ticket costs in trips, and that it is no less safe for it.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use futures_util::future::join_all;
use sha2::{Digest, Sha256};
use spillgate::policy::{Call, Gate, Mode, Settlement};
use spillgate::{ManualClock, Store};

use super::patient_builder;
use crate::bed::{START, secs};

const POLICY: &str = "
    [[rule]]
    name = 'bucket'
    limit = '100/day'
    algorithm = 'token-bucket'
    [[rule]]
    name = 'log'
    limit = '100/day'
    algorithm = 'sliding-log'
    [[rule]]
    name = 'two'
    limit = ['100/day', '1000/7days']
    ban = '1h'
    [[rule]]
    name = 'patient'
    limit = '100/day'
    algorithm = 'token-bucket'
    max_delay = '1s'
";

struct Node(Store, Gate);

async fn two_nodes(url: &str) -> (ManualClock, Node, Node) {
    let clock = ManualClock::at(START);
    let builder = patient_builder().clock(&clock);
    let node = async || {
        let store = builder.clone().connect(url).await.unwrap();
        Node(store.clone(), Gate::new(POLICY.parse().unwrap(), store))
    };
    (clock.clone(), node().await, node().await)
}

impl Node {
    /// Returns the result of `work`, once it is seen to take so many trips.
    async fn in_trips<T>(&self, trips: u64, work: impl Future<Output = T>) -> T {
        let calls = || self.0.shared_stats().unwrap().calls;
        let (before, result) = (calls(), work.await);
        assert_eq!(calls() - before, trips);
        result
    }

    async fn reserve(&self, rule: &str, key: &str, cost: u64) -> Option<String> {
        let (policy, key) = (self.1.current(), [key]);
        let mut calls = [Call::new(rule, &key)];
        calls[0].cost = Some(cost);
        policy.reserve(&calls, Mode::Wait).await.unwrap().1
    }

    /// What then remains, if the ticket was good.
    async fn settle(&self, ticket: &str, cost: u64) -> Option<u64> {
        let mut settlement = Settlement::default();
        settlement.cost = Some(cost);
        let settled = self.1.current().settle(ticket, settlement).await.unwrap();
        settled?.iter().map(|it| it.remaining()).min()
    }

    async fn remaining(&self, rule: &str, key: &str) -> u64 {
        let (policy, key) = (self.1.current(), [key]);
        let calls = [Call::new(rule, &key)];
        let verdict = policy.decide(&calls, Mode::Peek).await.unwrap();
        let own = verdict.rules().next().unwrap().decision;
        own.unwrap().remaining()
    }
}

/// From its version on.
fn content(ticket: &str) -> Vec<u8> {
    BASE64.decode(ticket).unwrap().split_off(6)
}

fn text(content: &[u8]) -> String {
    BASE64.encode([&Sha256::digest(content)[..6], content].concat())
}

pub async fn reserving_and_settling_take_one_trip_each(url: &str) {
    let (_, a, b) = two_nodes(url).await;
    // Another node's first ticket costs one more.
    let first = a.in_trips(1, a.reserve("log", "first", 1)).await.unwrap();
    assert_eq!(b.in_trips(2, b.settle(&first, 0)).await, Some(100));
    for rule in ["bucket", "log", "two"] {
        for (cost, node) in [(0, &a), (10, &b), (40, &a), (40, &b), (70, &b)] {
            let key = format!("{cost} {}", std::ptr::eq(node, &a));
            let ticket = a.in_trips(1, a.reserve(rule, &key, 40)).await.unwrap();
            for expected in [Some(100 - cost), None] {
                assert_eq!(node.in_trips(1, node.settle(&ticket, cost)).await, expected);
                assert_eq!(a.remaining(rule, &key).await, 100 - cost);
            }
        }
    }
    assert_eq!(a.in_trips(1, a.reserve("log", "70 false", 40)).await, None);
    assert_eq!(a.in_trips(0, a.reserve("log", "70 false", 40)).await, None);
}

pub async fn of_many_copies_of_a_ticket_one_settles(url: &str) {
    let (_, a, b) = two_nodes(url).await;
    for rule in ["bucket", "log", "patient"] {
        let mut tickets = Vec::new();
        for _ in 0..5 {
            tickets.extend(a.reserve(rule, "x", 20).await);
        }
        let nodes = [&a, &b].repeat(50);
        let copies =
            (nodes.iter().zip(tickets[..3].iter().cycle())).map(|(node, it)| node.settle(it, 5));
        assert_eq!(join_all(copies).await.iter().flatten().count(), 3);
        assert_eq!(a.remaining(rule, "x").await, 45);
    }
}

pub async fn a_sealed_ticket_cannot_be_altered_and_lasts_an_hour(url: &str) {
    let (clock, a, b) = two_nodes(url).await;
    let ticket = a.reserve("log", "x", 40).await.unwrap();
    let genuine = content(&ticket);
    assert_eq!(genuine[0], 2);
    let mut free = Settlement::default();
    free.cost = Some(0);
    let mut forgeries = Vec::from_iter((0..genuine.len()).map(|at| {
        let mut altered = genuine.clone();
        altered[at] ^= 1;
        altered
    }));
    let unsealed = &genuine[..genuine.len() - 16];
    forgeries.push([&[1], &unsealed[1..]].concat());
    // Sealed with what a marker that is not there reads as. A node must not learn that as the
    // secret, or it would take a real nonce next.
    for flip in [1, 0] {
        let mut forged = unsealed.to_vec();
        forged[10] ^= flip;
        forged.extend(&Sha256::digest([&[0; 16], &forged[..]].concat())[..16]);
        forgeries.push(forged);
    }
    for forged in forgeries {
        for node in [&a, &b] {
            let settled = node.1.current().settle(&text(&forged), free).await;
            assert!(!matches!(settled, Ok(Some(_))), "{forged:?}");
        }
    }
    let other = a.reserve("log", "x", 10).await.unwrap();
    clock.advance(secs(3599.0));
    assert_eq!(b.settle(&ticket, 30).await, Some(60));
    clock.advance(secs(1.0));
    assert_eq!(a.settle(&other, 0).await, None);
}

/// A reservation that may wait still gets one, as every reservation did in the first release.
pub async fn a_ticket_of_format_1_settles(url: &str) {
    let (_, a, b) = two_nodes(url).await;
    let ticket = a.reserve("patient", "x", 40).await.unwrap();
    let bytes = content(&ticket);
    assert_eq!((bytes[0], bytes[bytes.len() - 25] & 16), (1, 16));
    assert_eq!(b.settle(&ticket, 10).await, Some(90));
    assert_eq!(a.settle(&ticket, 10).await, None);
}
