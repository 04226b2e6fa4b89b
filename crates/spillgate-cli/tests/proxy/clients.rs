//! Clients that stall or flood, and clients that a TCP balancer names.

use std::io::Write;

use crate::support::*;

const BALANCED: [&str; 3] = ["--proxy-protocol", "--trusted-proxies", "127.0.0.1"];

fn from(source: &str) -> String {
    format!("PROXY TCP4 {source} 192.0.2.200 4000 80\r\n")
}

fn get() -> Vec<u8> {
    Request::get("/").to_bytes()
}

#[test]
fn a_client_that_stops_sending_is_dropped() {
    let (proxy, upstream) = set_up(&["--client-timeout", "1s"]);
    let mut in_head = proxy.connect();
    in_head.write("GET / HTTP/1.1\r\nHost:");
    let mut in_body = proxy.begin(&Request::post("/").header("Content-Length", "9"));
    in_head.read_reply().assert_problem(408, "head");
    in_body.read_reply().assert_problem(408, "body");
    assert!(in_head.is_closed() && in_body.is_closed());
    assert!(read_rest(&mut upstream.accept()).ends_with("\r\n\r\n"));
}

#[test]
fn a_client_that_stops_reading_frees_the_upstream() {
    let (proxy, upstream) = set_up(&["--client-timeout", "1s"]);
    let _client = proxy.begin(&Request::get("/"));
    flood_until_dropped(upstream.accept());
}

/// Answers without end, and checks that the proxy took only so much before it hung up.
pub fn flood_until_dropped(mut service: Client) {
    Seen::read(&mut service);
    service.write("HTTP/1.1 200 OK\r\n\r\n");
    let stream = service.stream.get_mut();
    stream.set_write_timeout(Some(PATIENCE)).unwrap();
    let error = (0..2000).find_map(|_| stream.write_all(&[0; 65536]).err());
    let error = error.expect("the proxy buffers without bound");
    assert_ne!(error.kind(), std::io::ErrorKind::WouldBlock);
}

#[test]
fn a_flood_from_one_address_leaves_room_for_others() {
    let (proxy, upstream) = set_up(&["--max-connections", "10", "--client-timeout", "1min"]);
    let connect = |_| Client::connect_from("127.0.0.2", proxy.address);
    let mut flood: Vec<_> = (0..20).map(connect).collect();
    flood[5].read_reply().assert_problem(503, "one address");
    pass(&mut proxy.connect(), &upstream, get());
}

#[test]
fn a_flood_through_a_balancer_leaves_room_for_others() {
    let (proxy, upstream) = set_up(&[&BALANCED[..], &["--max-connections", "6"]].concat());
    let connect = |source| {
        let mut client = proxy.connect();
        client.write(from(source));
        client
    };
    let _flood = ["192.0.2.1"; 3].map(connect).map(|mut client| {
        pass(&mut client, &upstream, get());
        client
    });
    let refused = connect("192.0.2.1").read_reply();
    refused.assert_problem(503, "one address");
    pass(&mut connect("192.0.2.2"), &upstream, get());
}

#[test]
fn the_proxy_protocol_names_the_client() {
    let (proxy, upstream) = set_up_with("rule = [{ name = 'r', limit = '1/day' }]", &BALANCED);
    let v2 = |rest: &[u8]| [b"\r\n\r\n\0\r\nQUIT\n", rest].concat();
    let long_extension = [&[4, 1, 244][..], &[0; 500]].concat();
    let addresses = [203, 0, 113, 2, 192, 0, 2, 200, 15, 160, 0, 80];
    for (header, address) in [
        (from("203.0.113.1").into_bytes(), "203.0.113.1"),
        ("PROXY TCP6 2001:db8::1 ::1 1 2\r\n".into(), "2001:db8::1"),
        (
            v2(&[&[0x21, 0x11, 2, 3][..], &addresses, &long_extension].concat()),
            "203.0.113.2",
        ),
        (v2(&[0x20, 0, 0, 0]), "127.0.0.1"),
    ] {
        let seen = pass(
            &mut proxy.connect(),
            &upstream,
            [header.clone(), get()].concat(),
        );
        assert_eq!(seen.header("x-forwarded-for"), address);

        let mut again = proxy.connect();
        header.iter().for_each(|byte| again.write([*byte]));
        assert_eq!(again.send(&Request::get("/")).status, 429);
    }
}

#[test]
fn the_proxy_protocol_is_required_and_only_of_trusted_peers() {
    let (proxy, upstream) = set_up(&BALANCED);
    for (source, header) in [
        ("127.0.0.2", from("203.0.113.1")),
        ("127.0.0.1", String::new()),
        ("127.0.0.1", from("nonsense")),
        ("127.0.0.1", format!("PROXY {}", "x".repeat(200))),
    ] {
        let mut client = Client::connect_from(source, proxy.address);
        let _ = (client.stream.get_mut()).write_all(&[header.as_bytes(), &get()].concat());
        assert_eq!(read_rest(&mut client), "");
    }
    upstream.assert_no_connection();

    let (proxy, _upstream) = set_up(&["--trusted-proxies", "127.0.0.1"]);
    let mut client = proxy.connect();
    client.write([from("203.0.113.1").into_bytes(), get()].concat());
    assert_eq!(client.read_reply().status, 400);
}
