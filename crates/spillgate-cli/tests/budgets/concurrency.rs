//! Requests in flight.

use serde_json::json;

use crate::fleet::*;

/// No slot comes back by timing out.
const ONE_SLOT: &str = "concurrency = 1\nconcurrency_timeout = '1h'";
const SHORT_TIMEOUT: &str = "concurrency = 1\nconcurrency_timeout = '300ms'";

#[track_caller]
fn assert_full(fleet: &Fleet) {
    (0..2).for_each(|node| assert_eq!(fleet.rejected(node, &from("a")), 1));
}

pub fn a_slot_is_held_until_the_body_ends(store: &str) {
    let fleet = Fleet::start(store, &rule(&format!("{ONE_SLOT}\nlimit = '10/day'")));
    let (mut client, mut service) = fleet.begin_stream(0, &from("a"));
    assert_full(&fleet);
    fleet.exchange(1, &from("b"), "200 OK");
    service.write("0\r\n\r\n");
    assert_eq!(client.read_chunk(), None);
    // The node that has just rejected the key admits it at once, and charged it nothing.
    let reply = fleet.exchange(1, &from("a"), "200 OK");
    assert!(
        reply.header("ratelimit").unwrap().contains(";a=8;"),
        "{reply:?}"
    );
}

pub fn a_websocket_holds_its_slot(store: &str) {
    let fleet = Fleet::start(store, &rule(ONE_SLOT));
    let upgrade = from("a")
        .header("Connection", "upgrade")
        .header("Upgrade", "websocket");
    let (mut client, mut service) = fleet.begin(0, &upgrade);
    service.write("HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n");
    assert_eq!(client.read_head().status, 101);
    client.write("hi");
    assert_eq!(read_bytes(&mut service, 2), b"hi");
    assert_full(&fleet);
    drop((client, service));
    fleet.await_remaining(1, "key=a", 1);
}

pub fn a_slot_outlasts_its_client_until_the_service_has_answered(store: &str) {
    let fleet = Fleet::start(store, &rule(ONE_SLOT));
    let rests = [response("200 OK"), "0\r\n\r\n".to_owned()];
    for (begin, rest) in [Fleet::begin, Fleet::begin_stream].into_iter().zip(rests) {
        let (client, mut service) = begin(&fleet, 0, &from("a"));
        leave(client);
        assert_full(&fleet);
        service.write(rest);
        fleet.await_remaining(1, "key=a", 1);

        // A service that breaks off frees it too.
        let (_client, service) = begin(&fleet, 0, &from("a"));
        drop(service);
        fleet.await_remaining(1, "key=a", 1);
    }
}

pub fn one_request_after_another_is_never_rejected(store: &str) {
    let fleet = Fleet::start(store, &rule(ONE_SLOT));
    let head = Request::new("HEAD", "/").header("X-Key", "a");
    let shapes = [
        (from("a"), response("200 OK")),
        (from("a"), format!("{STREAM}0\r\n\r\n")),
        (
            from("a"),
            "HTTP/1.1 204 None\r\nConnection: close\r\n\r\n".into(),
        ),
        (
            from("a"),
            "HTTP/1.1 200 Until closed\r\nConnection: close\r\n\r\nok".into(),
        ),
        (from("a"), "not HTTP\r\n\r\n".into()),
    ];
    for (nth, (request, answer)) in shapes.iter().cycle().take(50).enumerate() {
        let (mut client, mut service) = fleet.begin(nth, request);
        service.write(answer);
        drop(service);
        assert!(matches!(client.read_reply().status, 200 | 204 | 502));
    }
    for nth in 0..10 {
        let (mut client, mut service) = fleet.begin(nth, &head);
        service.write(response("200 OK").trim_end_matches("ok"));
        assert_eq!(client.read_head().status, 200);
    }
}

pub fn a_live_stream_outlasts_the_timeout(store: &str) {
    let fleet = Fleet::start(store, &rule(SHORT_TIMEOUT));
    let (mut client, mut service) = fleet.begin_stream(0, &from("a"));
    // Nobody renews a ticket's slot, so each of these takes a whole timeout to come back.
    for _ in 0..2 {
        reserve(fleet.api(0), json!({"key": "b"}));
        fleet.await_remaining(1, "key=b", 1);
    }
    // A busy machine may be late with a renewal, which then takes the slot anew.
    fleet.await_remaining(1, "key=a", 0);
    service.write("0\r\n\r\n");
    assert_eq!(client.read_chunk(), None);
    fleet.await_remaining(1, "key=a", 1);
}

pub fn a_killed_node_s_slots_come_back(store: &str) {
    let fleet = Fleet::start(store, &rule(SHORT_TIMEOUT));
    let _stream = fleet.begin_stream(0, &from("a"));
    fleet.await_remaining(1, "key=a", 0);
    fleet.api(0).process.signal("KILL");
    fleet.await_remaining(1, "key=a", 1);
    fleet.exchange(1, &from("a"), "200 OK");
}

pub fn a_ticket_holds_a_slot_and_frees_only_its_own(store: &str) {
    let brief = "[[rule]]\nname = 'brief'\nconcurrency = 1\nconcurrency_timeout = '100ms'";
    let policy = rule("concurrency = 3\nconcurrency_timeout = '1h'") + brief;
    let fleet = Fleet::start(store, &policy);
    let [first, ..] = [0, 1, 0].map(|node| reserve(fleet.api(node), json!({"key": "a"})));
    assert_full(&fleet);

    let renew =
        |ticket| call(fleet.api(1), "/v1/renew", json!({"ticket": ticket}))["ticket"].take();
    let settle =
        |ticket| call(fleet.api(0), "/v1/settle", json!({"ticket": ticket}))["settled"].take();
    let (first, renewed) = (json!(first), renew(json!(first)));
    assert_eq!(renew(first.clone()), json!(null));
    assert_eq!(settle(first), false);
    assert_full(&fleet);
    assert_eq!(settle(renewed.clone()), true);
    assert_eq!(settle(renewed), false);
    assert_eq!(fleet.remaining(1, "key=a"), 1);

    // Nobody renews a ticket's slot for it.
    reserve(fleet.api(0), json!({"rule": "brief", "key": "a"}));
    fleet.await_remaining(1, "rule=brief&key=a", 1);
}
