//! Requests that wait for their turn.

use std::time::{Duration, Instant};

use crate::support::*;

/// A token bucket counts a booked turn in `retry_after`, which shows how many are held.
fn hourly() -> (Proxy, Upstream) {
    let policy = "rule = [{ name = 'default', limit = '1/h', algorithm = 'token-bucket', \
                  max_delay = '10h' }]";
    let (proxy, upstream) = set_up_with(policy, &["--drain-timeout", "100ms"]);
    pass(
        &mut proxy.connect(),
        &upstream,
        Request::get("/").to_bytes(),
    );
    (proxy, upstream)
}

fn await_held(proxy: &Proxy, count: u64) {
    eventually(&format!("{count} held requests"), || {
        let peeked = proxy.server.post("/v1/peek?key=127.0.0.1", "").json();
        (peeked["retry_after"].as_f64().unwrap() as u64 / 3600 == count).then_some(())
    });
}

#[test]
fn held_requests_are_released_in_order_and_paced() {
    let policy = "rule = [{ name = 'r', limit = '4/s', algorithm = 'leaky-bucket', burst = 9 }]";
    let (proxy, upstream) = set_up_with(policy, &[]);
    let start = Instant::now();
    // Streams of one HTTP/2 connection arrive in a known order.
    block_on(async {
        let sender = crate::http2::connect(&proxy).await;
        let _waiting: Vec<_> = (0..5)
            .map(|n| crate::http2::get(&sender, &format!("/{n}")))
            .collect();
        let paths = tokio::task::spawn_blocking(move || {
            let mut services: Vec<_> = (0..5).map(|_| upstream.accept()).collect();
            let lines = services.iter_mut().map(|it| Seen::read(it).line);
            lines.collect::<Vec<_>>()
        });
        let expected: Vec<_> = (0..5).map(|n| format!("GET /{n} HTTP/1.1")).collect();
        assert_eq!(paths.await.unwrap(), expected);
    });
    assert!(start.elapsed() >= Duration::from_millis(990));
}

#[test]
fn a_client_that_leaves_gives_its_turn_back() {
    let (proxy, upstream) = hourly();
    for request in [
        Request::get("/"),
        Request::post("/").body("short"),
        Request::post("/").body([0; 40_000]),
        (Request::post("/").header("Expect", "100-continue")).header("Content-Length", "9"),
    ] {
        let client = proxy.begin(&request);
        await_held(&proxy, 1);
        drop(client);
        await_held(&proxy, 0);
    }
    upstream.assert_no_connection();
}

#[test]
fn those_behind_a_client_that_leaves_move_up() {
    let (proxy, _upstream) = hourly();
    let mut clients = Vec::new();
    for count in 1..=3 {
        clients.push(proxy.begin(&Request::get("/")));
        await_held(&proxy, count);
    }
    for count in [2, 1, 0] {
        clients.remove(0);
        await_held(&proxy, count);
    }
}

#[test]
fn a_cancelled_stream_gives_its_turn_back() {
    let (proxy, _upstream) = hourly();
    let proxy = std::sync::Arc::new(proxy);
    block_on(async {
        let sender = crate::http2::connect(&proxy).await;
        let await_held = |count| {
            let proxy = proxy.clone();
            tokio::task::spawn_blocking(move || await_held(&proxy, count))
        };
        let response = crate::http2::get(&sender, "/");
        await_held(1).await.unwrap();
        drop(response);
        await_held(0).await.unwrap();
    });
}

#[test]
fn a_request_still_held_at_shutdown_is_told_so() {
    let (proxy, _upstream) = hourly();
    let mut client = proxy.begin(&Request::get("/"));
    await_held(&proxy, 1);
    proxy.server.process.signal("TERM");
    client.read_reply().assert_problem(503, "Shutting down");
}
