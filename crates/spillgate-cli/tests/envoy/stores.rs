//! The service on the shared stores.

use spillgate_test_servers::{hazelcast, redis};

use crate::charging::{LIMITS, SCRIPTS, race};
use crate::support::*;

fn two_nodes_charge_as_one(url: &str) {
    let args = ["--store", url, "--store-timeout", "60s"];
    let nodes = [serve(LIMITS, &args), serve(LIMITS, &args)];
    for node in &nodes {
        eventually("the store", || {
            (node.get("/healthcheck").status == 200).then_some(())
        });
    }
    SCRIPTS.iter().for_each(|script| play(&nodes[0], script));
    assert_eq!(ask(&nodes[1], "site=b:0"), "200 ok:3/5");
    race(&nodes.each_ref());
}

#[test]
#[ignore = "needs Redis: run scripts/test"]
fn on_redis() {
    let redis = redis::Server::start();
    two_nodes_charge_as_one(&redis.url());
}

#[test]
#[ignore = "needs Java and Maven: run scripts/test"]
fn on_hazelcast() {
    let cluster = hazelcast::Cluster::start(1);
    two_nodes_charge_as_one(&cluster.url());
}

#[test]
#[ignore = "needs Redis: run scripts/test"]
fn a_store_that_hangs_is_soon_given_up_on() {
    let redis = redis::Server::start();
    let mut server = serve(LIMITS, &["--store", &redis.url()]);
    eventually("the store", || {
        (server.get("/healthcheck").status == 200).then_some(())
    });
    redis.freeze();
    play(
        &server,
        "user=a => 200 ok:1/2
         user=a tokens=a:-1 => 200 ok:0/2 ok:100/100
         tokens=a:9 => 200 ok:91/100
         tokens=a:-4 => 200 ok:95/100
         user=a => 429 over:0/2",
    );
    server.process.await_output("no answer within 500ms", 1);
    assert_eq!(server.get("/healthcheck").status, 200);
}

#[test]
fn without_its_store_it_is_unhealthy_and_follows_the_outage_policy() {
    let (nobody_listens, _reserved) = reserve_port();
    let store = format!("redis://{nobody_listens}");
    for (policy, answer) in [
        ("deny", "429 over:0/2 over:0/100"),
        ("allow", "200 ok:2/2 ok:100/100"),
    ] {
        let server = serve(LIMITS, &["--store", &store, "--on-store-error", policy]);
        assert_eq!(server.get("/healthcheck").status, 500);
        assert_eq!(ask(&server, "user=a tokens=a:0"), answer);
    }
}
