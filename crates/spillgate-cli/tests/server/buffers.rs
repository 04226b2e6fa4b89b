//! Clients that do not read their answers take only so much memory, and keep nobody else out.
#![cfg(target_os = "linux")]

use std::io::Write;

use crate::common::{Client, Request, Server, eventually};
use crate::remaining;

const LIMIT: u64 = 1_000_000_000;
const CALLS: usize = 10_000;

fn server(client_timeout: &str) -> Server {
    let limit = format!("{LIMIT}/day");
    let flags = ["--limit", &limit, "--max-memory", "16MiB", "--threads", "1"];
    Server::start(&[&flags[..], &["--client-timeout", client_timeout]].concat())
}

fn batch(key: &str) -> Request {
    let calls = vec![format!(r#"{{"key":"{key}"}}"#); CALLS];
    Request::post("/v1/batch").body(format!("[{}]", calls.join(",")))
}

/// Sends what the socket takes, and reads nothing.
fn deaf(server: &Server, bytes: &[u8]) -> Client {
    let mut client = server.connect();
    let stream = client.stream.get_mut();
    stream.set_nonblocking(true).unwrap();
    let _ = stream.write_all(bytes);
    stream.set_nonblocking(false).unwrap();
    client
}

fn peak_mib(server: &Server) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.process.id())).unwrap();
    let line = status.lines().find_map(|it| it.strip_prefix("VmHWM:"));
    let kib = line.unwrap().trim_end_matches("kB").trim();
    kib.parse::<u64>().unwrap() / 1024
}

#[test]
fn unread_answers_are_capped_and_those_who_read_are_served() {
    let server = server("1h");
    let before = peak_mib(&server);
    let pipelined = batch("deaf").to_bytes().repeat(2);
    let _deaf = Vec::from_iter((0..100).map(|_| deaf(&server, &pipelined)));
    eventually("answers to pile up", || {
        (LIMIT - remaining(&server, "key=deaf") >= 10 * CALLS as u64).then_some(())
    });
    let mut honest = server.connect();
    for _ in 0..3 {
        let answer = honest.send(&batch("honest")).json();
        assert_eq!(answer.as_array().unwrap().len(), CALLS);
    }
    assert_eq!(remaining(&server, "key=honest"), LIMIT - 3 * CALLS as u64);
    let grown = peak_mib(&server) - before;
    assert!(grown < 60, "{grown} MiB");
}

#[test]
fn as_many_stalled_bodies_give_way_as_it_takes() {
    let server = server("1h");
    let head = Request::post("/v1/batch").header("Content-Length", "4000000");
    let stalled = Vec::from_iter((0..4).map(|_| deaf(&server, &head.to_bytes())));
    assert_eq!(server.get("/healthz").status, 200);
    assert_eq!(server.send(&batch("honest")).status, 200);
    let is_answered = |client: &&Client| {
        client.stream.get_ref().set_nonblocking(true).unwrap();
        client.stream.get_ref().peek(&mut [0]).is_ok()
    };
    assert_eq!(stalled.iter().filter(is_answered).count(), 1);
}

#[test]
fn an_idle_connection_keeps_nothing_of_its_answer() {
    let server = server("1h");
    server.send(&batch("a"));
    let before = peak_mib(&server);
    let mut idle = Vec::from_iter((0..40).map(|_| server.connect()));
    for client in &mut idle {
        assert_eq!(client.send(&batch("a")).status, 200);
    }
    let grown = peak_mib(&server) - before;
    assert!(grown < 20, "{grown} MiB");
}

#[test]
#[ignore = "needs Redis: run scripts/test"]
fn a_batch_that_finds_no_memory_is_refused_and_not_charged() {
    let redis = spillgate_test_servers::redis::Server::start();
    let (url, limit) = (redis.url(), format!("{LIMIT}/day"));
    let store = ["--store", &url, "--store-timeout", "1h", "--limit", &limit];
    let flags = ["--max-memory", "16MiB", "--client-timeout", "2s"];
    let server = Server::start(&[&store[..], &flags].concat());
    // Only some of these fit, and keep their memory while the store is silent.
    redis.freeze();
    let (sender, replies) = std::sync::mpsc::channel();
    for _ in 0..6 {
        let (mut client, sender) = (server.connect(), sender.clone());
        std::thread::spawn(move || sender.send(client.send(&batch("a"))));
    }
    drop(sender);
    replies
        .recv()
        .unwrap()
        .assert_problem(503, "nothing was charged");
    redis.thaw();
    let served = replies.iter().filter(|it| it.status == 200).count();
    assert!(served > 0);
    assert_eq!(remaining(&server, "key=a"), LIMIT - (served * CALLS) as u64);
}
