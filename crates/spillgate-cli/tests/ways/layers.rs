//! Which layers on one Redis share their usage.

use std::time::Duration;

use spillgate::http::RateLimitLayer;
use spillgate::policy::Gate;
use spillgate::{Limit, Store};
use spillgate_test_servers::redis;
use tower::{Layer, Service, service_fn};

use crate::ways::oblige;

async fn connect(redis: &redis::Server) -> Store {
    let builder = Store::builder().timeout(Duration::from_secs(60));
    builder.connect(&redis.url()).await.unwrap()
}

fn layer(rate: &str, store: &Store) -> RateLimitLayer {
    let limit = Limit::sliding_counter(rate.parse().unwrap());
    RateLimitLayer::from(Gate::new(limit.into(), store.clone()))
}

/// How many of `count` requests from one client pass.
async fn passes(layer: &RateLimitLayer, count: usize) -> usize {
    let mut service = layer
        .for_peer([192, 0, 2, 1].into())
        .layer(service_fn(oblige));
    let mut passed = 0;
    for _ in 0..count {
        let response = service.call(http::Request::new(())).await.unwrap();
        passed += usize::from(response.status() == 200);
    }
    passed
}

#[tokio::test]
#[ignore = "needs Redis: run scripts/test"]
async fn each_route_counts_apart_and_with_the_same_route_on_other_nodes() {
    let redis = redis::Server::start();
    let node = async || {
        let store = connect(&redis).await;
        ["100/day", "3/day", "3/day"].map(|rate| layer(rate, &store))
    };
    let [search, login, signup] = node().await;
    assert_eq!(passes(&search, 3).await, 3);
    assert_eq!(passes(&login, 2).await, 2);
    assert_eq!(passes(&signup, 1).await, 1);

    let [search, login, signup] = node().await;
    assert_eq!(passes(&search, 100).await, 97);
    assert_eq!(passes(&login, 9).await, 1);
    assert_eq!(passes(&signup, 9).await, 2);
}

#[tokio::test]
#[ignore = "needs Redis: run scripts/test"]
async fn routes_that_each_open_the_store_count_apart() {
    let redis = redis::Server::start();
    let search = layer("100/day", &connect(&redis).await);
    let login = layer("3/day", &connect(&redis).await);
    assert_eq!(passes(&search, 3).await, 3);
    assert_eq!(passes(&login, 9).await, 3);
}
