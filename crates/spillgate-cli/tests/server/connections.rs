//! Clients that stall or crowd in disturb nobody else.

use std::io::{ErrorKind, Write};
use std::net::Shutdown;
use std::thread::sleep;
use std::time::Duration;

use crate::common::{PATIENCE, Request, Server, eventually};
use crate::remaining;

fn impatient() -> Server {
    Server::start(&[
        "--limit",
        "10/h",
        "--client-timeout",
        "1s",
        "--threads",
        "1",
    ])
}

#[test]
fn stalled_clients_are_dropped_and_an_idle_one_is_not() {
    let server = impatient();
    let check = Request::post("/v1/check?key=a");
    let mut idle = server.connect();
    assert_eq!(idle.send(&check).status, 200);

    let mut silent = server.connect();
    let mut mid_head = server.connect();
    mid_head.write("POST /v1/check?key=a HTTP/1.1\r\nHost: loc");
    let mut mid_body = server.connect();
    mid_body.write(check.clone().header("Content-Length", "2").to_bytes());
    mid_body.write("{");
    assert_eq!(remaining(&server, "key=a"), 9);

    mid_head.read_reply().assert_problem(408, "head");
    mid_body.read_reply().assert_problem(408, "body");
    assert!(silent.is_closed() && mid_head.is_closed() && mid_body.is_closed());
    assert_eq!(idle.send(&check).json()["remaining"], 8);
}

#[test]
fn dripping_a_head_does_not_put_off_the_timeout() {
    let server = impatient();
    let mut client = server.connect();
    client.send(&Request::get("/healthz"));
    client.write("GET /healthz HTTP/1.1\r\nX-Drip: ");
    eventually("the connection to be cut", || {
        client.stream.get_mut().write_all(b"x").err()
    });
}

#[test]
fn a_client_that_never_reads_is_dropped() {
    let server = impatient();
    let mut client = server.connect();
    let stream = client.stream.get_mut();
    stream.set_write_timeout(Some(PATIENCE)).unwrap();
    let requests = Request::get("/nowhere").to_bytes().repeat(1000);
    let error = loop {
        if let Err(error) = stream.write_all(&requests) {
            break error;
        }
    };
    let dropped = [ErrorKind::ConnectionReset, ErrorKind::BrokenPipe];
    assert!(dropped.contains(&error.kind()), "{error}");
}

#[test]
fn a_held_request_is_not_taken_for_a_stall() {
    let limit = ["--limit", "1/2s", "--max-delay", "1min"];
    let server = Server::start(&[&limit[..], &["--client-timeout", "1s"]].concat());
    for _ in 0..2 {
        assert_eq!(server.post("/v1/check?key=a&wait=true", "").status, 200);
    }
}

#[test]
fn one_connection_too_many_is_told_why() {
    let server = Server::start(&["--limit", "10/h", "--max-connections", "3"]);
    let check = Request::post("/v1/check?key=a");
    let mut open: Vec<_> = (0..3).map(|_| server.connect()).collect();
    server
        .send(&check)
        .assert_problem(503, "too many connections");
    assert_eq!(open[0].send(&check).json()["remaining"], 9);
    open.pop();
    eventually("the freed place", || {
        (server.send(&check).status == 200).then_some(())
    });
}

#[test]
fn a_client_that_closes_its_side_first_is_answered() {
    let server = Server::start(&["--limit", "100/h"]);
    for body in ["", "{}"].repeat(10) {
        let mut client = server.connect();
        client.write(Request::post("/v1/check?key=a").body(body).to_bytes());
        client.stream.get_ref().shutdown(Shutdown::Write).unwrap();
        assert_eq!(client.read_reply().status, 200);
    }
}

#[test]
fn requests_may_come_in_pieces_or_pipelined() {
    let server = Server::start(&["--limit", "10/h"]);
    let request = Request::post("/v1/check").body(r#"{"key":"a"}"#).to_bytes();
    let mut client = server.connect();
    for piece in request.chunks(7) {
        client.write(piece);
        sleep(Duration::from_millis(1));
    }
    client.write(request.repeat(3));
    for left in [9, 8, 7, 6] {
        assert_eq!(client.read_reply().json()["remaining"], left);
    }
}
