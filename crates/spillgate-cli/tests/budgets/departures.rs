//! Callers that leave before they have their ticket.

use std::net::Shutdown;

use serde_json::json;

use crate::fleet::*;

const LOGIN: &str = "limit = '3/day'\ncount = { status = 401 }\nconcurrency = 3";

fn reservation() -> Vec<u8> {
    Request::post("/v1/reserve?key=alice").to_bytes()
}

pub fn logins_that_time_out_on_a_paused_server_cost_nothing(store: &str) {
    let fleet = Fleet::start(store, &rule(LOGIN));
    let server = fleet.api(0);
    let mut kept_alive = server.connect();
    kept_alive.send(&Request::get("/healthz"));
    let ticket = reserve(server, json!({"key": "alice"}));

    server.process.signal("STOP");
    kept_alive.write(reservation());
    drop(kept_alive);
    server.connect().write(reservation());
    server.connect().write(reservation().repeat(2));
    let renewal = Request::post(&format!("/v1/renew?ticket={ticket}"));
    server.connect().write(renewal.to_bytes());
    // It is held for longer than the others take.
    let mut last = server.connect();
    last.write(Request::post("/v1/reserve?key=bob").to_bytes());
    last.stream.get_ref().shutdown(Shutdown::Write).unwrap();
    server.process.signal("CONT");
    assert_eq!(last.read_reply().status, 200);

    let settled = call(
        server,
        "/v1/settle",
        json!({"ticket": ticket, "status": 200}),
    );
    assert_eq!(settled, json!({"settled": true, "remaining": 3}));
}

pub fn a_caller_that_only_closes_its_side_gets_a_ticket(store: &str) {
    let fleet = Fleet::start(store, &rule(LOGIN));
    let server = fleet.api(0);
    server.process.signal("STOP");
    let mut client = server.connect();
    client.write(reservation());
    client.stream.get_ref().shutdown(Shutdown::Write).unwrap();
    server.process.signal("CONT");
    assert_eq!(client.read_line(), "HTTP/1.1 200 OK");
    client.read_headers();
    let answer: serde_json::Value = client.read_line().parse().unwrap();
    let settled = call(
        server,
        "/v1/settle",
        json!({"ticket": answer["ticket"], "status": 401}),
    );
    assert_eq!(settled, json!({"settled": true, "remaining": 2}));
}

#[test]
#[ignore = "needs Redis: run scripts/test"]
fn logins_that_time_out_on_a_slow_store_cost_nothing() {
    let redis = spillgate_test_servers::redis::Server::start();
    let fleet = Fleet::start(&redis.url(), &rule(LOGIN));
    // Scripts wait, and everything else is answered.
    redis.call::<()>("CLIENT PAUSE 600000 WRITE");
    let mut clients = Vec::from_iter((0..3).map(|_| fleet.api(0).connect()));
    clients.iter_mut().for_each(|it| it.write(reservation()));
    eventually("the store to be asked", || {
        (redis.info("blocked_clients") == "1").then_some(())
    });
    drop(clients);
    redis.call::<()>("CLIENT UNPAUSE");
    fleet.await_remaining(0, "key=alice", 3);
    let ticket = reserve(fleet.api(0), json!({"key": "alice"}));
    call(
        fleet.api(0),
        "/v1/settle",
        json!({"ticket": ticket, "status": 200}),
    );
    fleet.await_remaining(0, "key=alice", 3);
}
