//! Requests that go on after their client has left.

use std::io::Write;

use crate::http2;
use crate::support::*;

const SETTLED: &str = "[[rule]]
name = 'default'
key = 'global'
limit = '10000/day'
cost = 1000
settle = 'header:x-used'";
const ONE_SLOT: &str = "rule = [{ name = 'default', key = 'global', concurrency = 1 }]";
const EVENTS: &str =
    "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n";
const COST: &str = "0\r\nX-Used: 5000\r\n\r\n";

/// The upstream's side of a request whose client has left.
fn abandoned(proxy: &Proxy, upstream: &Upstream, request: &Request) -> Client {
    let client = proxy.begin(request);
    let mut service = upstream.accept();
    Seen::read(&mut service);
    leave(client);
    service
}

fn remaining(proxy: &Proxy) -> u64 {
    let reply = proxy.server.post("/v1/peek?key=any", "");
    reply.json()["remaining"].as_u64().unwrap()
}

#[track_caller]
fn await_remaining(proxy: &Proxy, left: u64) {
    eventually("what remains", || (remaining(proxy) == left).then_some(()));
}

#[test]
fn a_reset_http2_stream_pays_its_cost() {
    for has_head in [false, true] {
        let (proxy, upstream) = set_up_with(SETTLED, &[]);
        block_on(async {
            let sender = http2::connect(&proxy).await;
            let response = http2::get(&sender, "/");
            let accepting = tokio::task::spawn_blocking(move || upstream.accept());
            let mut service = accepting.await.unwrap();
            Seen::read(&mut service);
            if has_head {
                service.write(EVENTS);
                drop(response.await.unwrap());
            } else {
                drop(response);
            }
            // The proxy answers this by itself, and only after it has seen the reset.
            tokio::task::yield_now().await;
            let tunnel = http::Request::connect("a.test:1").body(()).unwrap();
            let refused = sender.clone().send_request(tunnel, true).unwrap().0.await;
            assert_eq!(refused.unwrap().status(), 501);
            service.write(format!("{}{COST}", if has_head { "" } else { EVENTS }));
            await_remaining(&proxy, 5000);
        });
    }
}

#[test]
fn a_request_that_leaves_nothing_open_ends_with_its_client() {
    let (proxy, upstream) = set_up(&[]);
    assert!(abandoned(&proxy, &upstream, &Request::get("/")).is_closed());
}

#[test]
fn leaving_an_event_stream_frees_its_slot() {
    let (proxy, upstream) = set_up_with(ONE_SLOT, &["--upstream-timeout", "1h"]);
    let mut service = abandoned(&proxy, &upstream, &Request::get("/"));
    service.write(EVENTS);
    assert!(service.is_closed());
    await_remaining(&proxy, 1);
}

#[test]
fn a_request_that_breaks_off_keeps_its_slot_until_the_upstream_lets_go() {
    let (proxy, upstream) = set_up_with(ONE_SLOT, &[]);
    let unfinished = Request::post("/").header("Transfer-Encoding", "chunked");
    let mut service = abandoned(&proxy, &upstream, &unfinished);
    assert_eq!(read_rest(&mut service), "", "it must not look complete");
    assert_eq!(proxy.connect().send(&Request::get("/")).status, 429);
    drop(service);
    await_remaining(&proxy, 1);
}

#[test]
fn a_silent_or_endless_response_is_given_up() {
    for (policy, timeout, left) in [
        (ONE_SLOT, "--upstream-timeout", 1),
        (SETTLED, "--stream-timeout", 8000),
    ] {
        let (proxy, upstream) = set_up_with(policy, &[timeout, "1s"]);
        let mut endless = abandoned(&proxy, &upstream, &Request::get("/"));
        endless.write(CHUNKED);
        let mut piece = || endless.stream.get_mut().write_all(b"2\r\nok\r\n");
        eventually("the proxy to hang up", || piece().err());

        let mut silent = abandoned(&proxy, &upstream, &Request::get("/"));
        silent.write(CHUNKED);
        assert!(silent.is_closed());
        await_remaining(&proxy, left);
    }
}

#[test]
fn they_count_toward_the_connection_limit() {
    let (proxy, upstream) = set_up_with(SETTLED, &["--max-connections", "6"]);
    let services = [(); 3].map(|()| abandoned(&proxy, &upstream, &Request::get("/")));
    assert_eq!(proxy.connect().read_reply().status, 503);
    drop(services);
    let tunnel = Request::new("CONNECT", "a.test:1");
    eventually("a free place", || {
        (proxy.connect().send(&tunnel).status == 501).then_some(())
    });
}

#[test]
fn shutdown_waits_for_them_but_no_longer_than_for_others() {
    let state = tempfile::TempDir::new().unwrap();
    let state = state.path().join("state");
    let saved = ["--state", state.to_str().unwrap()];
    let (mut proxy, upstream) = set_up_with(SETTLED, &saved);
    let mut service = abandoned(&proxy, &upstream, &Request::get("/"));
    proxy.server.process.signal("TERM");
    eventually("the drain", || {
        std::net::TcpStream::connect(proxy.address).err()
    });
    service.write(format!("{CHUNKED}{COST}"));
    assert!(proxy.server.process.await_exit().success());

    let (mut proxy, upstream) = set_up_with(
        SETTLED,
        &[&saved[..], &["--drain-timeout", "100ms"]].concat(),
    );
    assert_eq!(remaining(&proxy), 5000);
    let _never_answered = abandoned(&proxy, &upstream, &Request::get("/"));
    let _still_waiting = (proxy.begin(&Request::get("/")), upstream.accept());
    let mut still_reading = (proxy.begin(&Request::get("/")), upstream.accept());
    Seen::read(&mut still_reading.1);
    still_reading.1.write(CHUNKED);
    still_reading.0.read_head();
    proxy.server.process.signal("TERM");
    assert!(proxy.server.process.await_exit().success());
    assert!(!proxy.server.process.output().contains("panic"));
}

#[test]
fn estimates_that_were_never_settled_are_counted() {
    let (proxy, upstream) = set_up_with(SETTLED, &[]);
    for answer in [
        format!("{CHUNKED}{COST}"),
        format!("{CHUNKED}0\r\n\r\n"),
        CHUNKED.into(),
        "".into(),
    ] {
        let mut service = abandoned(&proxy, &upstream, &Request::post("/"));
        service.write(answer.replace("OK\r\n", "OK\r\nConnection: close\r\n"));
    }
    let tickets = [(); 2].map(|()| proxy.server.post("/v1/reserve?key=any&cost=1", "").json());
    let settle = format!(
        "/v1/settle?cost=0&ticket={}",
        tickets[0]["ticket"].as_str().unwrap()
    );
    for _ in 0..2 {
        proxy.server.post(&settle, "");
    }
    await_remaining(&proxy, 1999);
    eventually("the counts", || {
        let metrics = proxy.server.get("/metrics").body;
        let lines = [
            "unsettled_estimates_total{rule=\"default\"} 3\n",
            "tickets_total{event=\"issued\"} 2\n",
            "tickets_total{event=\"settled\"} 1\n",
        ];
        lines
            .iter()
            .all(|line| metrics.contains(line))
            .then_some(())
    });
}
