//! Bodies and tunnels: nothing waits for the end of anything.

use std::io::Write;
use std::net::Shutdown;
use std::thread;

use crate::support::*;

const SWITCHING: &str =
    "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n";

fn upgrade(protocol: &str) -> Request {
    Request::get("/")
        .header("Connection", "keep-alive, Upgrade")
        .header("Upgrade", protocol)
}

#[test]
fn both_bodies_stream_at_once() {
    let (proxy, upstream) = set_up(&[]);
    let mut client = proxy.begin(&Request::post("/").header("Transfer-Encoding", "chunked"));
    let mut service = upstream.accept();
    Seen::read(&mut service);
    service.write(CHUNKED);
    assert_eq!(client.read_head().status, 200);
    for _ in 0..3 {
        client.write("4\r\nping\r\n");
        assert_eq!(service.read_chunk().unwrap(), b"ping");
        service.write("4\r\npong\r\n");
        assert_eq!(client.read_chunk().unwrap(), b"pong");
    }
    // The upstream may finish first and still get the rest.
    service.write("0\r\n\r\n");
    assert_eq!(client.read_chunk(), None);
    client.write("4\r\nlast\r\n0\r\n\r\n");
    assert_eq!(service.read_chunk().unwrap(), b"last");
    assert_eq!(service.read_chunk(), None);
}

#[test]
fn large_bodies_arrive_intact() {
    let (proxy, upstream) = set_up(&[]);
    let body: Vec<u8> = (0..5_000_000_u32).flat_map(u32::to_le_bytes).collect();
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut service = upstream.accept();
            let length = Seen::read(&mut service).header("content-length");
            let got = read_bytes(&mut service, length.parse().unwrap());
            service.write(format!(
                "HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n"
            ));
            service.write(got);
        });
        let mut client = proxy.begin(&Request::post("/").body(&body));
        assert_eq!(client.read_head().status, 200);
        assert!(read_bytes(&mut client, body.len()) == body);
    });
}

#[test]
fn an_event_stream_may_be_silent_and_ends_with_its_client() {
    let (proxy, upstream) = set_up(&["--upstream-timeout", "2s", "--client-timeout", "2s"]);
    let mut client = proxy.begin(&Request::get("/"));
    let mut service = upstream.accept();
    Seen::read(&mut service);
    service.write("HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n");
    assert_eq!(client.read_head().status, 200);
    let mut silent = proxy.connect();
    await_upstream_timeout(&proxy, &upstream);
    assert!(silent.is_closed(), "--client-timeout has run out too");
    service.write("data: 1\n\n");
    assert_eq!(client.read_chunk().unwrap(), b"data: 1\n\n");
    drop(client);
    assert!(service.is_closed());
}

#[test]
fn a_websocket_carries_bytes_both_ways_until_both_have_closed() {
    let (proxy, upstream) = set_up_with("rule = [{ name = 'r', limit = '1/day' }]", &[]);
    let mut client = proxy.begin(&upgrade("WebSocket").header("Sec-WebSocket-Key", "k"));
    let mut service = upstream.accept();
    let seen = Seen::read(&mut service);
    let asked = ["connection", "upgrade", "sec-websocket-key"].map(|name| seen.header(name));
    assert_eq!(asked, ["upgrade", "websocket", "k"]);
    service.write(format!("{SWITCHING}early"));
    let reply = client.read_head();
    assert_eq!(reply.status, 101);
    assert_eq!(reply.header("upgrade"), Some("websocket"));
    assert_eq!(reply.header("connection"), Some("upgrade"));
    assert_eq!(read_bytes(&mut client, 5), b"early");

    client.write("bye");
    client.stream.get_ref().shutdown(Shutdown::Write).unwrap();
    assert_eq!(read_rest(&mut service), "bye");
    for word in ["so", "be", "it"] {
        service.write(word);
        assert_eq!(read_bytes(&mut client, 2), word.as_bytes());
    }
    drop(service);
    assert!(client.is_closed());
    assert_eq!(proxy.connect().send(&upgrade("websocket")).status, 429);
}

#[test]
fn a_silent_websocket_is_closed_in_the_end() {
    let (proxy, upstream) = set_up(&["--stream-timeout", "200ms"]);
    let mut client = proxy.begin(&upgrade("websocket"));
    let mut service = upstream.accept();
    Seen::read(&mut service);
    service.write(SWITCHING);
    assert_eq!(client.read_head().status, 101);
    assert!(client.is_closed() && service.is_closed());
}

#[test]
fn a_declined_upgrade_opens_no_way_past_the_limit() {
    let (proxy, upstream) = set_up_with("rule = [{ name = 'r', limit = '1/day' }]", &[]);
    let mut client = proxy.connect();
    pass(&mut client, &upstream, upgrade("websocket").to_bytes());
    assert_eq!(client.send(&Request::get("/")).status, 429);
}

#[test]
fn no_other_upgrade_is_passed_on() {
    let (proxy, upstream) = set_up(&[]);
    let mut client = proxy.begin(&upgrade("h2c").header("HTTP2-Settings", "AA"));
    let mut service = upstream.accept();
    let seen = Seen::read(&mut service);
    assert_eq!(seen.header("upgrade") + &seen.header("http2-settings"), "");
    service.write(SWITCHING);
    client.read_reply().assert_problem(502, "no valid response");
}

#[test]
fn only_an_admitted_request_is_told_to_continue() {
    let (proxy, upstream) = set_up_with("rule = [{ name = 'r', limit = '1/day' }]", &[]);
    let request = Request::post("/")
        .header("Expect", "100-continue")
        .header("Content-Length", "4");
    let mut client = proxy.begin(&request);
    assert_eq!(client.read_head().status, 100);
    client.write("body");
    let mut service = upstream.accept();
    assert_eq!(Seen::read(&mut service).header("expect"), "");
    assert_eq!(read_bytes(&mut service, 4), b"body");
    assert_eq!(proxy.connect().send(&request).status, 429);
}

#[test]
fn a_rejection_that_overtakes_its_body_leaves_the_connection_usable() {
    let (proxy, upstream) = set_up_with("rule = [{ name = 'r', limit = '1/day' }]", &[]);
    pass(
        &mut proxy.connect(),
        &upstream,
        Request::get("/").to_bytes(),
    );
    let mut client = proxy.connect();
    for _ in 0..3 {
        let head = Request::post("/").header("Content-Length", "4");
        assert_eq!(client.send(&head).status, 429);
        client.write("late");
    }
}

#[test]
fn an_early_refusal_of_a_large_body_reaches_the_client() {
    let (proxy, upstream) = set_up(&[]);
    for _ in 0..10 {
        let mut client = proxy.begin(&Request::post("/").header("Content-Length", "1000000000"));
        let mut sending = client.stream.get_ref().try_clone().unwrap();
        let sender = thread::spawn(move || while sending.write_all(&[0; 65536]).is_ok() {});
        let mut service = upstream.accept();
        Seen::read(&mut service);
        read_bytes(&mut service, 100_000);
        service.write("HTTP/1.1 413 Too Large\r\nConnection: close\r\nContent-Length: 2\r\n\r\nno");
        drop(service);
        let reply = client.read_reply();
        assert_eq!((reply.status, &*reply.body), (413, "no"));
        let _ = client.stream.get_ref().shutdown(Shutdown::Both);
        sender.join().unwrap();
    }
}

#[test]
fn a_response_in_progress_is_finished_before_shutdown() {
    let (mut proxy, upstream) = set_up(&[]);
    let mut client = proxy.begin(&Request::get("/"));
    let mut service = upstream.accept();
    Seen::read(&mut service);
    proxy.server.process.signal("TERM");
    proxy.server.process.await_output("shutting down", 1);
    service.write(OK);
    assert_eq!(client.read_reply().body, "ok");
    drop(client);
    assert!(proxy.server.process.await_exit().success());
}
