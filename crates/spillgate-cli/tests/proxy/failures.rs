//! An upstream that is down, slow or wrong.

use std::io::{ErrorKind, Read};

use crate::support::*;

#[test]
fn an_upstream_that_is_down_is_a_502_that_does_not_name_it() {
    let (address, _reserved) = reserve_port();
    let mut proxy = Proxy::start(GENEROUS, &format!("http://{address}"), &[]);
    let mut client = proxy.connect();
    for _ in 0..3 {
        let reply = client.send(&Request::get("/?token=secret"));
        reply.assert_problem(502, "cannot be reached");
        assert!(reply.header("ratelimit").is_some() && !reply.body.contains("127."));
    }
    let process = &mut proxy.server.process;
    process.await_output(&format!("upstream http://{address}: cannot connect"), 1);
    assert!(!process.output().contains("secret"));
}

#[test]
fn a_silent_upstream_is_a_504() {
    let (proxy, upstream) = set_up(&["--upstream-timeout", "200ms"]);
    for request in [Request::get("/"), Request::post("/").body("hi")] {
        let reply = proxy.connect().send(&request);
        reply.assert_problem(504, "in time");
        assert_eq!(
            read_rest(&mut upstream.accept())
                .matches("HTTP/1.1")
                .count(),
            1
        );
        upstream.assert_no_connection();
    }
}

#[test]
fn a_handshake_that_never_ends_is_a_504() {
    let (upstream, identity) = (Upstream::new(), crate::tls::Identity::new());
    let args = [
        "--connect-timeout",
        "200ms",
        "--upstream-ca",
        &identity.cert,
    ];
    let proxy = Proxy::start(GENEROUS, &upstream.url("https"), &args);
    let reply = proxy.connect().send(&Request::get("/"));
    reply.assert_problem(504, "in time");
}

#[test]
fn a_slow_upload_is_not_held_against_the_upstream() {
    let (proxy, upstream) = set_up(&["--upstream-timeout", "2s", "--client-timeout", "1min"]);
    let mut client = proxy.begin(&Request::post("/").header("Content-Length", "2"));
    let mut service = upstream.accept();
    Seen::read(&mut service);
    await_upstream_timeout(&proxy, &upstream);
    client.write("hi");
    read_bytes(&mut service, 2);
    service.write(OK);
    assert_eq!(client.read_reply().body, "ok");
}

#[test]
fn an_invalid_response_is_a_502() {
    let (proxy, upstream) = set_up(&[]);
    for response in [
        "",
        "SSH-2.0\r\n\r\n",
        "HTTP/1.1 200 OK\r\nContent-Le",
        "HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab",
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
    ] {
        let mut client = proxy.begin(&Request::get("/"));
        let mut service = upstream.accept();
        Seen::read(&mut service);
        service.write(response);
        drop(service);
        client.read_reply().assert_problem(502, "no valid response");
    }
}

#[test]
fn a_response_that_breaks_off_or_stalls_never_looks_complete() {
    let (proxy, upstream) = set_up(&["--upstream-timeout", "2s"]);
    for breaks_off in [true, false] {
        let mut client = proxy.begin(&Request::get("/"));
        let mut service = upstream.accept();
        Seen::read(&mut service);
        service.write(format!("{CHUNKED}4\r\npart\r\n"));
        assert_eq!(client.read_head().status, 200);
        assert_eq!(client.read_chunk().unwrap(), b"part");
        let _still_open = (!breaks_off).then_some(service);
        assert_eq!(read_rest(&mut client), "");
    }
}

#[test]
fn an_http_1_0_client_is_reset_unless_its_response_is_whole() {
    let (proxy, upstream) = set_up(&[]);
    for ending in ["whole", "the upstream dies", "the proxy is killed"] {
        let mut client = proxy.connect();
        client.write("GET / HTTP/1.0\r\n\r\n");
        let mut service = upstream.accept();
        Seen::read(&mut service);
        service.write("HTTP/1.1 200 OK\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n");
        service.write("4\r\npart\r\n");
        assert_eq!(client.read_head().status, 200);
        assert_eq!(read_bytes(&mut client, 4), b"part");
        match ending {
            "whole" => service.write("4\r\nrest\r\n0\r\n\r\n"),
            "the upstream dies" => drop(service),
            _ => proxy.server.process.signal("KILL"),
        }
        let rest = client.stream.read_to_end(&mut Vec::new());
        let right = if ending == "whole" {
            Ok(4)
        } else {
            Err(ErrorKind::ConnectionReset)
        };
        assert_eq!(rest.map_err(|error| error.kind()), right, "{ending}");
    }
}

#[test]
fn a_request_that_breaks_off_never_looks_complete() {
    let (proxy, upstream) = set_up(&[]);
    let mut client = proxy.begin(&Request::post("/").header("Transfer-Encoding", "chunked"));
    client.write("4\r\npart\r\n");
    let mut service = upstream.accept();
    Seen::read(&mut service);
    assert_eq!(service.read_chunk().unwrap(), b"part");
    client.write("nonsense\r\n");
    client.read_reply().assert_problem(400, "malformed");
    assert_eq!(read_rest(&mut service), "");
}
