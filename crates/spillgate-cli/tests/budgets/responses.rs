//! `settle` and `count` in the proxy.

use std::sync::mpsc;
use std::thread;

use crate::fleet::*;

const LOGIN: &str = "limit = '5/h'\ncount = { status = [401, 403] }";

pub fn the_cost_comes_from_a_header_or_a_trailer(store: &str) {
    let policy = rule("limit = '10000/day'\ncost = 1000\nsettle = 'header:x-used'");
    let fleet = Fleet::start(store, &policy);
    for (key, head, left) in [
        ("less", "200 OK\r\nX-Used: 400", 9600),
        ("more", "200 OK\r\nX-Used: 2500", 7500),
        ("failed", "500 Oops\r\nX-Used: 0", 10_000),
        ("silent", "200 OK", 9000),
        ("negative", "200 OK\r\nX-Used: -5", 9000),
        ("huge", "200 OK\r\nX-Used: 99999999999999999999", 9000),
    ] {
        // Only the service has a say.
        let reply = fleet.exchange(0, &from(key).header("X-Used", "0"), head);
        let shown = reply.header("ratelimit").unwrap();
        assert!(shown.contains(&format!(";a={left};")), "{key}: {shown}");
        assert_eq!(fleet.remaining(1, &format!("key={key}")), left, "{key}");
    }

    let (mut client, mut service) = fleet.begin_stream(0, &from("stream"));
    assert_eq!(fleet.remaining(1, "key=stream"), 9000);
    service.write("0\r\nX-Used: 70\r\n\r\n");
    assert_eq!(client.read_chunk(), None);
    assert_eq!(fleet.remaining(1, "key=stream"), 9930);
}

pub fn a_client_that_leaves_pays_the_real_cost(store: &str) {
    let policy = rule("limit = '10000/day'\ncost = 1000\nsettle = 'header:x-used'");
    let fleet = Fleet::start(store, &policy);
    let trailer = "2\r\nok\r\n0\r\nX-Used: 5000\r\n\r\n";

    let (client, mut service) = fleet.begin_stream(0, &from("late"));
    leave(client);
    service.write(trailer);
    fleet.await_remaining(1, "key=late", 5000);

    for (key, answer) in [
        ("head", response("200 OK\r\nX-Used: 5000")),
        ("trailer", format!("{STREAM}{trailer}")),
    ] {
        let (client, mut service) = fleet.begin(0, &from(key));
        leave(client);
        service.write(answer);
        fleet.await_remaining(1, &format!("key={key}"), 5000);
    }
}

pub fn a_client_that_leaves_is_judged_by_the_answer(store: &str) {
    let fleet = Fleet::start(
        store,
        &rule("limit = '1/h'\ncount.status = 401\nban = '1day'"),
    );
    let answer_nobody = |head| {
        let (client, mut service) = fleet.begin(0, &from("a"));
        leave(client);
        service.write(response(head));
    };
    answer_nobody("200 OK");
    fleet.await_remaining(0, "key=a", 1);
    answer_nobody("401 Unauthorized");
    eventually("the ban", || {
        (fleet.rejected(0, &from("a")) > 3600).then_some(())
    });
}

pub fn fifty_parallel_wrong_passwords_get_five_tries(store: &str) {
    let fleet = Fleet::start(store, &rule(LOGIN));
    let (report, statuses) = mpsc::channel();
    let next = |count| Vec::from_iter((0..count).map(|_| statuses.recv_timeout(PATIENCE).unwrap()));
    for nth in 0..50 {
        let (mut client, report) = (fleet.proxy(nth).begin(&from("a")), report.clone());
        thread::spawn(move || report.send(client.read_reply().status));
    }
    assert_eq!(next(45), [429; 45]);
    for _ in 0..5 {
        let mut service = fleet.upstream.accept();
        Seen::read(&mut service);
        service.write(response("401 Unauthorized"));
    }
    assert_eq!(next(5), [401; 5]);
    for node in 0..2 {
        assert!(fleet.rejected(node, &from("a")) > 3000);
        assert_eq!(
            fleet.api(node).post("/v1/peek?key=a", "").json()["allowed"],
            false
        );
    }
}

pub fn right_passwords_use_nothing_up(store: &str) {
    let fleet = Fleet::start(store, &rule(LOGIN));
    // With one try left, each request needs the one before to have been given back.
    for nth in 0..4 {
        fleet.exchange(nth, &from("a"), "403 Forbidden");
    }
    for nth in 0..100 {
        assert_eq!(fleet.exchange(nth, &from("a"), "200 OK").status, 200);
    }
    // A guess that reached the service stays charged, though it got no answer.
    let (mut client, service) = fleet.begin(0, &from("a"));
    drop(service);
    assert_eq!(client.read_reply().status, 502);
    assert_eq!(fleet.remaining(1, "key=a"), 0);
}
