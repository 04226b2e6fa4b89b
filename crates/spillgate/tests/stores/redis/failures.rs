//! One server that restarts, forgets its scripts, is demoted or fills up.

use spillgate::Algorithm::*;
use spillgate::AsyncLimiter;
use spillgate_test_servers::redis::Server;
use spillgate_test_servers::relay::Relay;

use crate::bed::{admitted, limit, remaining};
use crate::shared::outages::{Load, eventually, until_healthy};
use crate::shared::patient_builder;

async fn four_of_ten_used(server: &Server) -> AsyncLimiter {
    let store = patient_builder().connect(&server.url()).await.unwrap();
    let limiter = store.limiter("test", limit(SlidingLog, "10/day"));
    assert_eq!(admitted(&limiter, "a", 4).await, 4);
    limiter
}

fn degraded(limiter: &AsyncLimiter) -> u64 {
    limiter.store().shared_stats().unwrap().degraded
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn a_script_flush_goes_unnoticed() {
    let server = Server::start();
    let limiter = four_of_ten_used(&server).await;
    let load = Load::start(limiter.store()).await;
    for _ in 0..5 {
        server.call::<()>("SCRIPT FLUSH");
        load.go_on().await;
    }
    assert_eq!(load.finish(true).await, 0);
    assert_eq!(admitted(&limiter, "a", 10).await, 6);
    assert_eq!(degraded(&limiter), 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn a_restart_while_idle_goes_unnoticed() {
    let mut server = Server::start();
    let limiter = four_of_ten_used(&server).await;
    server.call::<()>("SAVE");
    server.kill();
    server.revive();
    eventually("the store has reconnected", async || {
        !server.info("cmdstat_hello").is_empty()
    })
    .await;
    assert_eq!(admitted(&limiter, "a", 10).await, 6);
    assert_eq!(degraded(&limiter), 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn a_kill_under_load_is_ridden_out() {
    let mut server = Server::start();
    let store = patient_builder().connect(&server.url()).await.unwrap();
    let load = Load::start(&store).await;
    server.kill();
    load.go_on().await;
    server.revive();
    until_healthy(&store).await;
    load.go_on().await;
    assert!(load.finish(false).await > 0);
    assert!(server.call::<u64>("DBSIZE") > 0);
}

/// Killing a connection discards the replies that Redis has yet to write to it.
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn a_call_whose_reply_is_lost_is_not_sent_again() {
    let server = Server::start();
    let limiter = four_of_ten_used(&server).await;
    let mut killer = server.connect();
    redis::cmd("PING").exec(&mut killer).unwrap();
    // Redis wakes to find the call and then the kill, and runs both before it writes.
    server.freeze();
    let check = tokio::spawn({
        let limiter = limiter.clone();
        async move { limiter.check("a").await.unwrap() }
    });
    tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    let kill = redis::cmd("CLIENT")
        .arg(&["KILL", "TYPE", "normal"])
        .get_packed_command();
    killer.send_packed_command(&kill).unwrap();
    server.thaw();

    let decision = check.await.unwrap();
    until_healthy(limiter.store()).await;
    // On a slow machine the kill can come first.
    let left = remaining(&limiter, "a").await;
    assert!(
        left == 5 || left == 6 && decision.is_degraded(),
        "{left} after {decision:?}"
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn a_server_that_refuses_writes_is_away_until_it_takes_them() {
    let (server, absent) = (Server::start(), Server::reserve(""));
    let limiter = four_of_ten_used(&server).await;
    let demote = format!("REPLICAOF 127.0.0.1 {}", absent.port());
    let mut left = 6;
    for (fault, cure) in [
        (&*demote, "REPLICAOF NO ONE"),
        ("CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0"),
        (
            "CONFIG SET min-replicas-to-write 1",
            "CONFIG SET min-replicas-to-write 0",
        ),
    ] {
        server.call::<()>(fault);
        assert!(limiter.check("a").await.unwrap().is_degraded(), "{fault}");
        let so_far = server.info("total_error_replies").parse::<u64>().unwrap();
        eventually("probes have been refused", async || {
            server.info("total_error_replies").parse::<u64>().unwrap() > so_far + 4
        })
        .await;
        assert!(!limiter.store().shared_stats().unwrap().healthy, "{fault}");
        server.call::<()>(cure);
        until_healthy(limiter.store()).await;
        left -= 1;
        assert_eq!(remaining(&limiter, "a").await, left, "{fault}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn a_store_opens_without_redis_and_finds_it_later() {
    let mut server = Server::reserve("");
    let store = patient_builder().connect(&server.url()).await.unwrap();
    let limiter = store.limiter("test", limit(SlidingLog, "2/day"));
    assert!(!store.is_ready());
    assert_eq!(admitted(&limiter, "a", 3).await, 2);
    assert_eq!(degraded(&limiter), 3);
    server.revive();
    until_healthy(&store).await;
    assert!(store.is_ready() && !limiter.check("a").await.unwrap().is_degraded());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn a_silent_connection_is_replaced() {
    let server = Server::start();
    let store = spillgate::Store::connect(&server.url()).await.unwrap();
    until_healthy(&store).await;
    // Only a new connection tests where its keys go.
    let connections = || server.info("cmdstat_eval");
    let before = connections();
    // Connections stay open, and get no answer for this long.
    server.call::<()>("CLIENT PAUSE 4000");
    eventually("there is a new connection", async || {
        connections() != before
    })
    .await;
}

async fn three_nodes(builder: &spillgate::StoreBuilder, url: &str) -> Vec<AsyncLimiter> {
    let mut nodes = Vec::new();
    for _ in 0..3 {
        let store = builder.clone().connect(url).await.unwrap();
        nodes.push(store.limiter("test", limit(SlidingCounter, "100/h")));
    }
    nodes
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn flapping_gains_a_client_nothing_more() {
    let server = Server::start();
    let nodes = three_nodes(&patient_builder(), &server.url()).await;
    let mut passed = Vec::new();
    for maxmemory in [0, 1].repeat(5) {
        server.call::<()>(&format!("CONFIG SET maxmemory {maxmemory}"));
        for node in nodes.iter().filter(|_| maxmemory == 0) {
            until_healthy(node.store()).await;
        }
        let mut sum = 0;
        for node in nodes.iter().cycle().take(30) {
            sum += admitted(node, "a", 1).await;
        }
        passed.push(sum);
    }
    // In the second outage the nodes admit the 12, 11 and 10 that they last saw left, or all they get.
    assert_eq!(passed, [30, 30, 30, 30, 0, 0, 0, 0, 0, 0]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis: run scripts/test"]
async fn nodes_hear_of_each_other_through_a_store_that_is_slower_than_the_timeout() {
    let server = Server::start();
    let relay = Relay::to(server.port(), std::time::Duration::from_millis(120));
    let builder = patient_builder().timeout(std::time::Duration::from_millis(20));
    let nodes = three_nodes(&builder, &format!("redis://{}", relay.address())).await;
    let mut passed = Vec::new();
    for node in nodes.iter().cycle().take(9) {
        passed.push(admitted(node, "a", 20).await);
        let stats = || node.store().shared_stats().unwrap();
        eventually("it has told the store", async || stats().owed_keys == 0).await;
        assert!(!stats().healthy);
    }
    // Each learns the total when it charges its own: 20, 40, 60, then 80, 100 and 120.
    assert_eq!(passed, [20, 20, 20, 20, 20, 20, 20, 0, 0]);
}
