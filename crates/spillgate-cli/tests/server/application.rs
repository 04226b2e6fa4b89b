//! A Rust application and the server, on one Redis.

use std::net::IpAddr;
use std::time::Duration;

use spillgate::http::{HttpRequest, Network};
use spillgate::policy::{Gate, Policy, RuleBuilder};
use spillgate::{Limit, Store};
use spillgate_test_servers::redis;

use crate::common::Server;

const POLICY: &str = "[[rule]]\nname = 'login'\nlimit = '3/h'\nban = '1day'";
const BAN: Duration = Duration::from_secs(86_400);

#[tokio::test]
#[ignore = "needs Redis: run scripts/test"]
async fn they_share_a_client_s_usage_and_its_ban() {
    let redis = redis::Server::start();
    let url = redis.url();
    let flags = ["--store", &url, "--store-timeout", "60s"];
    let apart = [
        "--namespace",
        "shop",
        "--store-secret",
        "a secret of some length",
    ];
    let server = Server::with_policy(POLICY, &[flags, apart].concat());
    let store = Store::builder().timeout(Duration::from_secs(60));
    let store = store.namespace("shop").secret(apart[3]);
    let store = store.connect(&url).await.unwrap();

    let limit = Limit::sliding_counter("3/h".parse().unwrap());
    let limiter = store.limiter("login", limit).with_ban(BAN).unwrap();
    let rule = RuleBuilder::new("login").limit(limit).ban(BAN);
    let gate = Gate::new(Policy::from_rules([rule]).unwrap(), store);

    // Each gives the seconds to wait, which are 0 if the client may go ahead.
    let ask = async |way: usize, client: &str| {
        let address: IpAddr = client.parse().unwrap();
        let wait = match way % 3 {
            0 => {
                let reply = server.post(&format!("/v1/check?rule=login&key={client}"), "");
                return reply
                    .header("retry-after")
                    .map_or(0, |it| it.parse().unwrap());
            }
            1 => {
                let decision = limiter.check(Network::of_client(address, 64)).await;
                decision.unwrap().retry_after()
            }
            _ => {
                let request = HttpRequest::new(b"GET", b"/").peer(address);
                gate.admit(&request)
                    .await
                    .err()
                    .and_then(|it| it.retry_after())
            }
        };
        wait.unwrap_or_default().as_secs()
    };

    // Each of the three ways in turn is the one that starts the ban.
    for first in 0..3 {
        let ipv4 = |way: usize| format!("{}192.0.2.{first}", ["", "::ffff:"][way % 2]);
        let ipv6 = |way: usize| format!("2001:db8:{first}::{way}");
        for spelling in [&ipv4 as &dyn Fn(usize) -> String, &ipv6] {
            for way in first..first + 3 {
                assert_eq!(ask(way, &spelling(way)).await, 0);
            }
            // The limit alone would ask for about an hour.
            assert!(ask(first, &spelling(first)).await > 80_000);
            // A peek starts no ban, so these two can only have found that one.
            let client = Network::of_client(spelling(1).parse().unwrap(), 64);
            let seen = limiter.peek(client).await.unwrap().retry_after();
            assert!(seen.unwrap().as_secs() > 80_000);
            let reply = server.post(&format!("/v1/peek?rule=login&key={}", spelling(2)), "");
            assert!(reply.json()["retry_after"].as_f64().unwrap() > 80_000.0);
        }
    }
}
