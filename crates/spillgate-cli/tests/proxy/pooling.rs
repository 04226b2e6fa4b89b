//! Reusing connections, and what happens when one turns out to be dead.

use std::net::Shutdown;

use crate::support::*;

/// A client, and the upstream's end of a connection that is now in the pool.
fn warm(proxy: &Proxy, upstream: &Upstream) -> (Client, Client) {
    let mut client = proxy.begin(&Request::get("/"));
    let mut service = upstream.accept();
    Seen::read(&mut service);
    service.write(OK);
    assert_eq!(client.read_reply().body, "ok");
    (client, service)
}

#[test]
fn one_connection_serves_every_kind_of_response() {
    let (proxy, upstream) = set_up(&[]);
    let (_, mut service) = warm(&proxy, &upstream);
    let chunked = format!("{CHUNKED}2\r\nok\r\n0\r\n\r\n");
    let hinted = format!("HTTP/1.1 103 Early Hints\r\n\r\n{OK}");
    for (method, response, status) in [
        ("GET", &*chunked, 200),
        ("HEAD", "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n", 200),
        ("GET", "HTTP/1.1 204 No Content\r\n\r\n", 204),
        ("GET", "HTTP/1.1 304 Not Modified\r\n\r\n", 304),
        ("GET", &*hinted, 200),
        ("GET", OK, 200),
    ] {
        let mut client = proxy.begin(&Request::new(method, "/"));
        assert!(Seen::read(&mut service).line.starts_with(method));
        service.write(response);
        if method == "HEAD" {
            assert_eq!(client.read_head().header("content-length"), Some("9"));
        } else {
            assert_eq!(client.read_reply().status, status);
        }
    }
    upstream.assert_no_connection();
}

#[test]
fn a_connection_that_the_upstream_has_closed_is_not_used() {
    let (proxy, upstream) = set_up(&[]);
    let (mut client, mut service) = warm(&proxy, &upstream);
    for method in ["GET", "POST"].repeat(20) {
        // Dropping it would close it late while another test, starting a process, holds a copy.
        service.stream.get_ref().shutdown(Shutdown::Both).unwrap();
        client.write(Request::new(method, "/").body("hi").to_bytes());
        service = upstream.accept();
        Seen::read(&mut service);
        assert_eq!(read_bytes(&mut service, 2), b"hi");
        service.write(OK);
        assert_eq!(client.read_reply().body, "ok");
    }
}

#[test]
fn an_idempotent_request_is_sent_again_once() {
    let (proxy, upstream) = set_up(&[]);
    let (mut client, mut service) = warm(&proxy, &upstream);
    let request = Request::get("/again").header("X-Id", "7").to_bytes();
    client.write(&request);
    let first = Seen::read(&mut service);
    drop(service);
    let mut service = upstream.accept();
    assert_eq!(Seen::read(&mut service).headers, first.headers);
    service.write(OK);
    let reply = client.read_reply();
    assert!(reply.header("ratelimit").unwrap().contains("a=99998"));

    client.write(&request);
    Seen::read(&mut service);
    drop(service);
    Seen::read(&mut upstream.accept());
    client.read_reply().assert_problem(502, "no valid response");
    upstream.assert_no_connection();
}

/// Sends `request` on a pooled connection, which the upstream closes once it has read it.
fn lose(proxy: &Proxy, upstream: &Upstream, request: &Request) -> Client {
    // On a slow machine the pooled connection may have become too old to be chosen.
    eventually("the pooled connection to be used", || {
        let (mut client, mut pooled) = warm(proxy, upstream);
        client.write(request.to_bytes());
        pooled.stream.get_ref().set_nonblocking(true).unwrap();
        let was_pooled = eventually("the request", || match upstream.0.accept() {
            Ok(_) => Some(false),
            Err(_) => pooled.stream.get_ref().peek(&mut [0]).ok().map(|_| true),
        });
        was_pooled.then(|| {
            pooled.stream.get_ref().set_nonblocking(false).unwrap();
            let length = Seen::read(&mut pooled).header("content-length");
            read_bytes(&mut pooled, length.parse().unwrap_or(0));
            client
        })
    })
}

#[test]
fn a_put_is_sent_again_with_its_body() {
    let (proxy, upstream) = set_up(&[]);
    let mut client = lose(&proxy, &upstream, &Request::new("PUT", "/").body("whole"));
    let mut service = upstream.accept();
    assert_eq!(Seen::read(&mut service).header("content-length"), "5");
    assert_eq!(read_bytes(&mut service, 5), b"whole");
    service.write(OK);
    assert_eq!(client.read_reply().body, "ok");
}

#[test]
fn what_cannot_safely_be_repeated_is_never_sent_twice() {
    let (proxy, upstream) = set_up(&[]);
    for request in [
        Request::post("/pay"),
        Request::post("/pay").body("10"),
        Request::new("PATCH", "/").body("10"),
        Request::new("PUT", "/").body([0; 70_000]),
    ] {
        let reply = lose(&proxy, &upstream, &request).read_reply();
        reply.assert_problem(502, "no valid response");
        upstream.assert_no_connection();
    }
}

#[test]
fn a_post_avoids_a_connection_that_may_be_timing_out() {
    let (proxy, upstream) = set_up(&["--client-timeout", "2s"]);
    let (mut client, _old) = warm(&proxy, &upstream);
    // By the time that the proxy drops a silent client, the connection is over a second old.
    assert!(proxy.connect().is_closed());
    pass(&mut client, &upstream, Request::post("/").to_bytes());
}

#[test]
fn one_client_never_gets_the_response_of_another() {
    let (proxy, upstream) = set_up(&[]);
    let (mut client, mut service) = warm(&proxy, &upstream);
    client.write(Request::get("/abandoned").to_bytes());
    Seen::read(&mut service);
    drop(client);
    assert!(service.is_closed());

    let mut client = proxy.begin(&Request::get("/"));
    let mut service = upstream.accept();
    Seen::read(&mut service);
    service.write(format!(
        "{OK}HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nstray"
    ));
    assert_eq!(client.read_reply().body, "ok");
    pass(&mut client, &upstream, Request::get("/").to_bytes());
}

#[test]
fn a_connection_is_not_used_again_if_its_response_leaves_any_doubt() {
    let (proxy, upstream) = set_up(&[]);
    let chunks = "Transfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n";
    let sized = "Content-Length: 2\r\n\r\nok";
    for (response, is_kept) in [
        (
            format!("1.1 200 OK\r\nContent-Length: 1\r\n{chunks}"),
            false,
        ),
        (format!("1.1 200 OK\r\n{chunks}\r\n"), false),
        (
            format!("1.1 200 OK\r\nConnection: close\r\nConnection: keep-alive\r\n{sized}"),
            false,
        ),
        (format!("1.0 200 OK\r\n{sized}"), false),
        (
            format!("1.0 200 OK\r\nConnection: Keep-Alive\r\n{sized}"),
            true,
        ),
        (format!("1.1 200 OK\r\nContent-Length: 2\r\n{sized}"), true),
    ] {
        let (mut client, mut service) = warm(&proxy, &upstream);
        client.write(Request::get("/").to_bytes());
        Seen::read(&mut service);
        service.write(format!("HTTP/{response}"));
        assert_eq!(client.read_reply().body, "ok", "{response}");
        client.write(Request::get("/").to_bytes());
        let mut service = if is_kept { service } else { upstream.accept() };
        Seen::read(&mut service);
        drop(client);
        assert!(service.is_closed(), "{response}");
    }
}
