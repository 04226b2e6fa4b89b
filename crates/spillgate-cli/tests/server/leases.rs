//! Leased rules, on servers whose store is far away.

use std::thread;
use std::time::Duration;

use spillgate_test_servers::redis;
use spillgate_test_servers::relay::Relay;

use crate::common::{Application, Client, Request, Server, eventually, reserve_port};
use crate::{assert_fails, assert_mentions, remaining, run_with_file};

const POLICY: &str = r#"
[[rule]]
name = "default"
key = "global"
limit = "1000/day"
sync = "lease"
"#;

fn node(relay: &Relay, more: &[&str]) -> Server {
    let store = format!("redis://{}", relay.address());
    let args = ["--store", &store, "--store-timeout", "60s"];
    Server::with_policy(POLICY, &[&args, more].concat())
}

/// What the store itself has left.
fn left_in(store: &redis::Server) -> u64 {
    let reader = Server::with_policy(POLICY, &["--store", &store.url(), "--store-timeout", "60s"]);
    remaining(&reader, "key=a")
}

fn passes(mut client: Client, request: &Request, count: usize) -> u64 {
    (0..count).fold(0, |passed, _| {
        passed + u64::from(client.send(request).status == 200)
    })
}

fn stop(mut server: Server) {
    server.process.signal("TERM");
    assert!(server.process.await_exit().success());
}

#[test]
#[ignore = "needs Redis: run scripts/test"]
fn three_ways_in_share_one_limit_and_give_the_rest_back_at_shutdown() {
    let (store, application) = (redis::Server::start(), Application::start());
    let relay = Relay::to(store.port(), Duration::from_millis(80));
    let upstream = format!("http://{}", application.address);
    let proxy = ["--proxy", "127.0.0.1:0", "--upstream", &upstream];
    let nodes = [node(&relay, &[]), node(&relay, &[]), node(&relay, &proxy)];
    let described = Request::get("/v1/auth").header("X-Forwarded-For", "192.0.2.1");
    let ways = [
        (nodes[0].address, Request::post("/v1/check?key=a")),
        (nodes[1].address, described),
        (nodes[2].address_of("Proxy"), Request::get("/")),
    ];
    let before = relay.messages();
    thread::scope(|scope| {
        for (address, request) in &ways {
            scope.spawn(|| assert_eq!(passes(Client::connect(*address), request, 100), 100));
        }
    });
    assert!(relay.messages() - before < 150, "leases were not used");
    assert!(left_in(&store) <= 700);
    nodes.into_iter().for_each(stop);
    assert_eq!(left_in(&store), 700);
}

#[test]
#[ignore = "needs Redis: run scripts/test"]
fn a_node_that_is_cut_off_spends_its_lease_and_then_its_share() {
    for (policy, share) in [("deny", 0), ("share", 100), ("share:25%", 250)] {
        let store = redis::Server::start();
        let relay = Relay::to(store.port(), Duration::from_millis(2));
        let server = node(&relay, &["--on-store-error", policy]);
        let check = Request::post("/v1/check?key=a");
        assert_eq!(passes(server.connect(), &check, 50), 50);

        relay.set_cut(true);
        let mut client = server.connect();
        let (mut leased, mut alone) = (50, 0);
        for _ in 0..1000 {
            let answer = client.send(&check).json();
            let count = match answer["degraded"] == true {
                true => &mut alone,
                false => &mut leased,
            };
            *count += u64::from(answer["allowed"] == true);
        }
        assert_eq!(alone, share, "{policy}");
        let left = left_in(&store);
        assert!(leased <= 1000 - left, "{policy}");

        relay.set_cut(false);
        eventually("the link to heal", || {
            let peek = server.post("/v1/peek?key=a", "").json();
            (peek["degraded"] != true).then_some(())
        });
        stop(server);
        // The request that met the cut may have run, as far as the node knows, so it is not charged.
        let most = 1000 - leased - alone.saturating_sub(1);
        assert!((left - alone..=most).contains(&left_in(&store)), "{policy}");
    }
}

#[test]
fn a_share_rounds_up_and_never_says_never() {
    let (nobody_listens, _reserved) = reserve_port();
    let store = format!("redis://{nobody_listens}");
    let server = Server::start(&["--limit=15/h", "--store", &store, "--on-store-error=Share"]);
    let too_dear = server.post("/v1/check?key=a&cost=3", "").json();
    assert_eq!(too_dear["retry_after"].as_f64(), Some(1.0));
    let check = Request::post("/v1/check?key=a");
    assert_eq!(passes(server.connect(), &check, 5), 2);
}

#[test]
fn mistakes_are_refused_with_their_cause() {
    let check = |policy: &str| run_with_file(policy, &["check", "--config", "spillgate.toml"]);
    assert_mentions(&check(POLICY).1, &["leased"]);
    for leaky in [
        r#"algorithm = "leaky-bucket""#,
        r#"plans = { slow = { rate = "5/s", algorithm = "leaky-bucket" } }"#,
    ] {
        assert_fails(check(&format!("{POLICY}{leaky}")), &[":6", "even spacing"]);
    }
    assert_fails(check(&POLICY.replace("lease", "lazy")), &["exact, lease"]);
    for share in ["share:0%", "share:101%", "share:0.5", "share:"] {
        let policy = format!("on_store_error = \"{share}\"\n{POLICY}");
        assert_fails(check(&policy), &["share:25%"]);
    }
}
