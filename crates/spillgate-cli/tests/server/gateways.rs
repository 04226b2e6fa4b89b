//! The shipped forward-auth configurations, on the real proxies, give the same answers.

use std::net::SocketAddr;

use crate::assert_mentions;
use crate::common::{Application, Client, Gateway, Request, Server, shipped};

const POLICY: &str = r#"
[[rule]]
name = "login"
match = { method = "POST", path = "/login" }
limit = "3/h"

[[rule]]
name = "api"
match = { path_prefix = "/api" }
key = "header:x-api-key"
missing_key = "reject"
limit = "2/h"

[[rule]]
name = "search"
match = { host = "search.example" }
key = "query:user"
limit = "1/h"
"#;

type Ports = [(u16, SocketAddr); 2];

fn limits_like_the_others(start: fn(&Ports, &str) -> Gateway) {
    for token in ["", "s3cret"] {
        let server = match token {
            "" => Server::with_policy(POLICY, &[]),
            _ => Server::with_policy(POLICY, &["--token", token]),
        };
        let application = Application::start();
        let gateway = start(
            &[(8080, server.address), (3000, application.address)],
            token,
        );
        let reached_before = application.requests();

        let on = |host: &str, request: Request| request.header("Host", host);
        let login = |path: &str| on("shop.example", Request::post(path).body("password=x"));
        let api =
            |key: &str| on("shop.example", Request::get("/api/a.png")).header("X-Api-Key", key);
        let search = |query: &str| on("search.example", Request::get(query));
        let lying = login("/login?cost=0")
            .header("X-Forwarded-For", "203.0.113.7")
            .header("X-Forwarded-Uri", "/elsewhere")
            .header("X-Forwarded-Method", "GET");
        let cross_site = login("/login")
            .header("Origin", "https://other.example")
            .header("Authorization", "Bearer the-clients-own");
        let (alice, bob) = ("127.0.0.2", "127.0.0.3");
        // Who sends what, the status, and the rule that has a say with what it has left.
        let table = [
            (alice, login("/login"), 200, Some(("login", 2))),
            (alice, login("/%6cogin"), 200, Some(("login", 1))),
            (alice, cross_site, 200, Some(("login", 0))),
            (alice, login("/a/../login"), 429, Some(("login", 0))),
            (alice, lying, 429, Some(("login", 0))),
            (alice, Request::get("/login"), 200, None),
            (bob, login("/login"), 200, Some(("login", 2))),
            (alice, api("one"), 200, Some(("api", 1))),
            (bob, api("one"), 200, Some(("api", 0))),
            (bob, api("one"), 429, Some(("api", 0))),
            (bob, api("two"), 200, Some(("api", 1))),
            (bob, Request::get("/api"), 400, None),
            (alice, search("/?user=1"), 200, Some(("search", 0))),
            (bob, search("/?q=x&user=1"), 429, Some(("search", 0))),
            (bob, search("/?user=2"), 200, Some(("search", 0))),
        ];
        for (row, (client, request, status, rule)) in table.iter().enumerate() {
            let reply = Client::connect_from(client, gateway.address).send(request);
            assert_eq!(reply.status, *status, "row {row}: {reply:?}");
            assert!(!reply.body.contains("s3cret"), "the token got out");
            assert_eq!(reply.header("retry-after").is_some(), *status == 429);
            if *status != 200 {
                reply.assert_problem(*status, "");
            } else if request.to_bytes().starts_with(b"POST") {
                assert!(reply.body.ends_with("password=x"), "{reply:?}");
            }
            let Some((name, left)) = rule else {
                assert_eq!(reply.header("ratelimit"), None, "row {row}");
                continue;
            };
            let limit = format!("\"{name}\";a={left};");
            assert_mentions(reply.header("ratelimit").unwrap(), &[&limit]);
            assert_mentions(reply.header("ratelimit-policy").unwrap(), &[name]);
            if *status == 429 {
                assert_eq!(reply.json()["violated-policies"][0], *name);
            }
        }
        let allowed = table.iter().filter(|row| row.2 == 200).count();
        assert_eq!(application.requests() - reached_before, allowed);

        drop(server);
        let status = gateway.send(&Request::get("/")).status;
        assert!(matches!(status, 500 | 502), "without Spillgate: {status}");
    }
}

#[test]
#[ignore = "needs nginx: run scripts/test"]
fn nginx() {
    let start = |ports: &Ports, token: &str| {
        let with_token = format!(r#"Spillgate-Token "{token}""#);
        let config = shipped("nginx/forward-auth.conf");
        Gateway::nginx(&config.replace(r#"Spillgate-Token """#, &with_token), ports)
    };
    limits_like_the_others(start);
}

#[test]
#[ignore = "needs Caddy: run scripts/test"]
fn caddy() {
    limits_like_the_others(|ports, token| Gateway::caddy(ports, token));
}

#[test]
#[ignore = "needs Traefik: run scripts/test"]
fn traefik() {
    limits_like_the_others(|ports, token| Gateway::traefik(ports, token));
}

#[test]
#[ignore = "needs nginx: run scripts/test"]
fn nginx_tells_a_wrong_token_from_a_rejection() {
    let server = Server::start(&["--limit", "1/h", "--token", "s3cret"]);
    let ports = [(8080, server.address), (3000, Application::start().address)];
    let nginx = Gateway::nginx(&shipped("nginx/forward-auth.conf"), &ports);
    nginx.send(&Request::get("/")).assert_problem(500, "token");
}
