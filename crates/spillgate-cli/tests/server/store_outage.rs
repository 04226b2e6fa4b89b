//! What callers are told while a shared store is away.

use serde_json::json;
use spillgate_test_servers::redis;

use crate::common::{Request, Server, reserve_port};

#[test]
fn decisions_are_marked_degraded_and_a_reset_is_an_error() {
    let (nobody_listens, _reserved) = reserve_port();
    let store = format!("redis://:hunter2@{nobody_listens}");
    let server = Server::start(&["--limit", "2/h", "--store", &store]);
    server.get("/readyz").assert_problem(503, "store");
    assert_eq!(server.get("/healthz").status, 200);

    let check = server.post("/v1/check?key=a", "");
    assert_eq!(
        (check.status, &check.json()["degraded"]),
        (200, &json!(true))
    );
    let batch = server
        .post("/v1/batch", r#"[{"key":"a"},{"key":"a"}]"#)
        .json();
    assert_eq!(batch[0]["allowed"], true);
    assert_eq!(batch[1]["allowed"], false);
    assert_eq!(batch[1]["degraded"], true);
    let described = Request::get("/v1/auth").header("X-Forwarded-For", "192.0.2.1");
    assert_eq!(server.send(&described).status, 200);

    let reset = server.post("/v1/reset?key=a", "");
    reset.assert_problem(503, "");
    assert!(!(reset.body + &server.process.output()).contains("hunter2"));
}

#[test]
#[ignore = "needs Redis: run scripts/test"]
fn a_client_blocked_by_one_way_in_stays_blocked_by_another() {
    let mut redis = redis::Server::start();
    let store = redis.url();
    let server = Server::start(&[
        "--limit",
        "1/day",
        "--store",
        &store,
        "--store-timeout",
        "1min",
    ]);
    let described = Request::get("/v1/auth").header("X-Forwarded-For", "192.0.2.1");
    for status in [200, 429] {
        assert_eq!(server.send(&described).status, status);
    }
    redis.kill();
    assert_eq!(server.post("/v1/check?key=192.0.2.1", "").status, 429);
}
