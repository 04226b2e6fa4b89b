//! `/v1/auth`, called as a proxy calls it.

use std::time::{Duration, Instant};

use crate::common::{Request, Server};
use crate::remaining;

fn describing(target: &str, client: &str) -> Request {
    Request::get(target)
        .header("X-Forwarded-For", client)
        .header("X-Forwarded-Method", "GET")
        .header("X-Forwarded-Host", "shop.example")
        .header("X-Forwarded-Uri", "/")
}

#[test]
fn it_shares_usage_with_the_decision_api_and_ignores_the_query() {
    let server = Server::start(&["--limit", "2/h"]);
    let request = describing("/v1/auth?cost=0&key=other&rule=none", "192.0.2.1");
    let allowed = server.send(&request);
    assert_eq!((allowed.status, &*allowed.body), (200, ""));
    assert!(allowed.header("ratelimit").unwrap().contains(";a=1;"));
    assert_eq!(remaining(&server, "key=192.0.2.1"), 1);
    assert_eq!(server.send(&request).status, 200);

    let rejected = server.send(&request);
    assert_eq!(rejected.status, 429);
    assert_eq!(rejected.json()["violated-policies"][0], "default");
    let for_nginx = server.send(&describing("/v1/auth?for=nginx", "192.0.2.1"));
    assert_eq!(for_nginx.status, 403);
    assert_eq!(for_nginx.header("spillgate-status"), Some("429"));
}

#[test]
fn it_holds_a_request_until_its_turn() {
    let server = Server::start(&["--limit", "10/2s", "--algorithm", "leaky-bucket"]);
    let start = Instant::now();
    for _ in 0..3 {
        assert_eq!(
            server.send(&describing("/v1/auth", "192.0.2.1")).status,
            200
        );
    }
    assert!(start.elapsed() >= Duration::from_millis(390));
}

#[test]
fn a_proxy_that_leaves_out_what_a_rule_needs_is_told() {
    let policy = "[[rule]]\nname = 'login'\nmatch = { path = '/login' }\nlimit = '1/h'";
    let server = Server::with_policy(policy, &[]);
    let no_path = Request::get("/v1/auth").header("X-Forwarded-For", "192.0.2.1");
    server.send(&no_path).assert_problem(500, "X-Forwarded-Uri");
}
