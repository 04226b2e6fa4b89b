//! `/v1/status`, and who may read it.

use serde_json::json;

use crate::common::{Request, Server, reserve_port};
use crate::{ask_envoy, check, described, serve_both};

const SECRET: &str = "made-up-0123456789abcdef01234567";

/// Each as `rule: part|part ×count`, in alphabetical order.
fn most_rejected(server: &Server) -> Vec<String> {
    let status = server.get("/v1/status").json();
    let rows = status["most_rejected"]
        .as_array()
        .unwrap()
        .iter()
        .map(|row| {
            let key = row["key"].as_array().unwrap().iter();
            let key = Vec::from_iter(key.map(|part| part.as_str().unwrap())).join("|");
            format!(
                "{}: {key} ×{}",
                row["rule"].as_str().unwrap(),
                row["rejected"]
            )
        });
    let mut rows = Vec::from_iter(rows);
    rows.sort();
    rows
}

#[test]
fn secret_keys_are_masked_whichever_way_they_come() {
    let rule = |name: &str, key: &str| {
        format!(
            "[[rule]]\nname = '{name}'\nmatch = {{ path = '/{name}' }}\nkey = {key}\nlimit = '1/day'\n"
        )
    };
    let policy = [
        rule("bearer", "'header:authorization'"),
        rule("cookie", "'cookie:sid'"),
        rule("pair", "['ip', 'query:key']"),
        rule("plain", "'ip'"),
        rule("rule", "'descriptor:tenant'").replace("path = '/rule'", "domain = 'd'"),
    ];
    let envoy = "- { key: user, rate_limit: { unit: year, requests_per_unit: 1 } }";
    let server = serve_both(&policy.concat(), envoy, &[]);
    for _ in 0..2 {
        let from = |uri: &str| described("192.0.2.1", uri);
        server.send(&from("/bearer").header("Authorization", &format!("Bearer {SECRET}")));
        server.send(&from("/cookie").header("Cookie", "sid=hunter2"));
        server.send(&from("/cookie"));
        server.send(&from(&format!("/pair?key={SECRET}")));
        check(&server, 1, json!({"rule": "plain", "key": SECRET}));
        ask_envoy(&server, &[("user", SECRET), ("tenant", "hunter2")]);
    }
    let expected = [
        "bearer: made…4567 ×1",
        "cookie: 192.0.2.1 ×1",
        "cookie: h… ×1",
        "envoy/d/user: made…4567 ×1",
        "pair: 192.0.2.1|made…4567 ×1",
        "plain: made…4567 ×1",
        "rule: h… ×1",
    ];
    assert_eq!(most_rejected(&server), expected);
    let shown =
        server.get("/v1/status").body + &server.get("/metrics").body + &server.process.output();
    assert!(!shown.contains("0123456789") && !shown.contains("hunter2"));
}

#[test]
fn a_client_is_one_row_whichever_way_it_comes() {
    let server = Server::start(&["--limit", "1/day"]);
    check(&server, 2, json!({"key": "2001:db8::1"}));
    server.send(&described("2001:db8::2", "/"));
    server.post(
        "/v1/batch",
        r#"[{"key":"bob"},{"key":"2001:db8::3"},{"key":"bob"}]"#,
    );
    check(
        &server,
        1,
        json!({"all": [{"key": "carol"}, {"key": "bob"}]}),
    );
    server.post("/v1/peek?key=bob", "");
    let expected = ["default: 2001:db8::/64 ×3", "default: bob ×2"];
    assert_eq!(most_rejected(&server), expected);
}

#[test]
fn the_store_is_named_without_its_password() {
    let (nobody_listens, _reserved) = reserve_port();
    let store = format!("redis://:hunter2@{nobody_listens}");
    let server = Server::start(&["--limit", "1/s", "--store", &store]);
    let store = &server.get("/v1/status").json()["store"];
    assert_eq!(store["name"], format!("redis://{nobody_listens}"));
    assert_eq!(store["up"], false);
}

#[test]
fn figures_need_the_token_and_are_kept_from_other_sites() {
    let open = Server::start(&["--limit", "1/s"]);
    let locked = Server::start(&["--limit", "1/s", "--token", "sesame"]);
    for request in ["/metrics", "/v1/status"].map(Request::get) {
        let with = |name, value| request.clone().header(name, value);
        locked.send(&request).assert_problem(401, "token");
        assert_eq!(
            locked.send(&with("Authorization", "Bearer sesame")).status,
            200
        );
        assert_eq!(open.send(&request).status, 200);
        open.send(&with("Host", "example.com"))
            .assert_problem(403, "rebinding");
        open.send(&with("Sec-Fetch-Site", "cross-site"))
            .assert_problem(403, "origin");
    }
    let page = locked.get("/");
    assert_eq!((page.status, &page.body), (200, &open.get("/").body));
    let policy = page.header("content-security-policy").unwrap();
    assert!(policy.contains("default-src 'none'") && policy.contains("frame-ancestors 'none'"));
    locked
        .get("/dashboard/mod.rs")
        .assert_problem(404, "no such path");
}
