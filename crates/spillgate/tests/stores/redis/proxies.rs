//! A proxy that calls itself one server, whatever is behind it.

use spillgate::Algorithm::*;
use spillgate::{AsyncLimiter, Store};
use spillgate_test_servers::redis::Server;
use spillgate_test_servers::redis_proxy::RedisProxy;

use super::access::documented_user;
use crate::bed::limit;
use crate::shared::outages::{eventually, until_healthy};
use crate::shared::patient_builder;

/// Servers that let the proxy do only what the manual's user may.
fn servers<const N: usize>() -> [Server; N] {
    [(); N].map(|()| {
        let server = Server::start();
        let rights = documented_user().replace("spillgate on >hunter2", "default -@all resetkeys");
        server.call::<()>(&format!("{rights} +info +dbsize"));
        server
    })
}

/// How many of 60 clients pass a total of 10, and how many of 3 tries by each pass its own 1.
async fn admitted(store: &Store, name: &str) -> (usize, usize) {
    let own = store.limiter(name, limit(SlidingLog, "1/day"));
    let total = store.limiter(name, limit(SlidingCounter, "10/h"));
    let mut in_total = 0;
    for client in 0..60 {
        let set = [own.request(client), total.request(())];
        in_total += usize::from(AsyncLimiter::check_all(&set).await.unwrap().is_allowed());
    }
    let mut each = 0;
    for first in 100..103 {
        let batch = Vec::from_iter((0..60).map(|at| own.request(100 + (first + at) % 60)));
        let decisions = AsyncLimiter::check_batch(&batch).await.unwrap();
        each += decisions.iter().filter(|it| it.is_allowed()).count();
    }
    assert_eq!(store.shared_stats().unwrap().degraded, 0);
    (in_total, each)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis and Envoy: run scripts/test"]
async fn limits_are_exact_over_three_servers_whenever_they_are_first_reached() {
    for heeds_hash_tags in [true, false] {
        let servers = servers::<3>();
        let mut proxy = RedisProxy::reserve(&servers, heeds_hash_tags);
        let early = patient_builder().connect(&proxy.url()).await.unwrap();
        proxy.revive();
        until_healthy(&early).await;
        let late = patient_builder().connect(&proxy.url()).await.unwrap();
        assert_eq!(admitted(&early, "test").await, (10, 60));
        assert_eq!(admitted(&late, "test").await, (10, 60));
        assert!(servers.iter().all(|it| it.call::<u64>("DBSIZE") > 0));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis and Envoy: run scripts/test"]
async fn one_server_takes_a_set_in_one_call_until_more_are_added() {
    let servers = servers::<3>();
    let proxy = RedisProxy::start(&servers[..1], false);
    let store = patient_builder().connect(&proxy.url()).await.unwrap();
    let limiter = store.limiter("roomy", limit(SlidingLog, "1000000/day"));
    let calls_for_a_set = async || {
        let before = store.shared_stats().unwrap().calls;
        let set = Vec::from_iter((0..8).map(|key| limiter.request(key)));
        assert!(AsyncLimiter::check_all(&set).await.unwrap().is_allowed());
        store.shared_stats().unwrap().calls - before
    };
    assert_eq!(calls_for_a_set().await, 1);
    assert_eq!(admitted(&store, "before").await, (10, 60));

    proxy.set_servers(&servers);
    eventually("keys go apart", async || calls_for_a_set().await > 1).await;
    assert_eq!(admitted(&store, "after").await, (10, 60));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "needs Redis and Envoy: run scripts/test"]
async fn two_limits_of_one_client_go_together_without_hash_tags() {
    let servers = servers::<3>();
    let proxy = RedisProxy::start(&servers, false);
    let store = patient_builder().connect(&proxy.url()).await.unwrap();
    let wide = store.limiter("wide", limit(SlidingLog, "5/day"));
    let narrow = store.limiter("narrow", limit(TokenBucket, "2/day"));
    for client in 0..20 {
        for is_allowed in [true, true, false] {
            let set = [wide.request(client), narrow.request(client)];
            let decisions = AsyncLimiter::check_all(&set).await.unwrap();
            assert_eq!(decisions.is_allowed(), is_allowed);
        }
        assert_eq!(wide.peek(client).await.unwrap().remaining(), 3);
        assert_eq!(narrow.peek(client).await.unwrap().remaining(), 0);
    }
}
