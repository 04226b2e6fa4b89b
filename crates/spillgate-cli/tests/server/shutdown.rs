//! The drain on SIGTERM.

use std::net::TcpStream;

use crate::common::{Client, Request, Server, eventually};

/// A client whose turn is an hour away.
fn held(server: &Server) -> Client {
    server.post("/v1/check?key=a", "");
    let mut client = server.connect();
    client.write(Request::post("/v1/check?key=a&wait=true").to_bytes());
    eventually("the booking", || {
        let wait = server.post("/v1/peek?key=a", "").json()["retry_after"].as_f64();
        wait.filter(|wait| *wait > 3600.0)
    });
    client
}

#[test]
fn requests_in_progress_are_answered_and_idle_connections_closed() {
    let mut server = Server::start(&["--limit", "10/h", "--client-timeout", "1min"]);
    let head_only = Request::post("/v1/check?key=a").to_bytes();
    let with_body = Request::post("/v1/check").body(r#"{"key":"a"}"#).to_bytes();
    let mut unfinished = [&head_only, &with_body].map(|request| {
        let sent = request.len() - 3;
        let mut client = server.connect();
        client.send(&Request::get("/healthz"));
        client.write(&request[..sent]);
        (client, &request[sent..])
    });
    let mut idle = server.connect();
    idle.send(&Request::get("/healthz"));

    server.process.signal("TERM");
    assert!(idle.is_closed());
    assert!(TcpStream::connect(server.address).is_err());
    for (client, rest) in &mut unfinished {
        client.write(rest);
        assert_eq!(client.read_reply().status, 200);
        assert!(client.is_closed());
    }
    assert!(server.process.await_exit().success());
    assert!(!server.process.output().contains("--drain-timeout"));
}

#[test]
fn a_held_request_gets_its_turn_during_the_drain() {
    let mut server = Server::start(&["--limit", "1/1s", "--max-delay", "1min"]);
    let mut client = server.connect();
    let wait = Request::post("/v1/check?key=a&wait=true");
    client.send(&wait);
    client.write(wait.to_bytes());
    server.process.signal("INT");
    assert_eq!(client.read_reply().status, 200);
    assert!(server.process.await_exit().success());
}

#[test]
fn a_request_held_beyond_the_drain_is_told_so() {
    let limit = ["--limit", "1/h", "--max-delay", "1day"];
    let mut server = Server::start(&[&limit[..], &["--drain-timeout", "100ms"]].concat());
    let mut client = held(&server);
    server.process.signal("TERM");
    client.read_reply().assert_problem(503, "shutting down");
    assert!(server.process.await_exit().success());
}

#[test]
fn it_serves_unready_through_the_delay_until_a_second_signal() {
    let mut server = Server::start(&["--limit", "10/h", "--drain-delay", "1h"]);
    server.process.signal("TERM");
    server.process.await_output("shutting down", 1);
    server.get("/readyz").assert_problem(503, "shutting down");
    assert_eq!(server.get("/healthz").status, 200);
    assert_eq!(server.post("/v1/check?key=a", "").status, 200);
    server.process.signal("TERM");
    assert!(server.process.await_exit().success());
}
