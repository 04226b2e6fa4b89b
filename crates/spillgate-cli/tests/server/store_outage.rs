//! What callers are told while a shared store is away.

use serde_json::json;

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
