//! Several server processes on one shared store.

use std::thread;

use serde_json::{Value, json};
use spillgate::Algorithm;
use spillgate_test_servers::{hazelcast, redis};

use crate::common::{Request, Server, eventually};
use crate::{assert_fails, assert_mentions, run_with_file};

const NODES: usize = 3;
const CLIENTS: usize = 200;
const REQUESTS_EACH: usize = 5;
const LIMIT: u64 = 500;

fn node(policy: &str, store: &str) -> Server {
    Server::with_policy(policy, &["--store", store, "--store-timeout", "60s"])
}

/// Every place in the limit is given out once.
fn racing_clients_get_exactly_the_limit(store: &str) {
    let policy = String::from_iter(Algorithm::ALL.map(|name| {
        format!("[[rule]]\nname = '{name}'\nalgorithm = '{name}'\nlimit = '{LIMIT}/366days'\n")
    }));
    let servers = [(); NODES].map(|()| node(&policy, store));
    for algorithm in Algorithm::ALL {
        let check = &Request::post(&format!("/v1/check?rule={algorithm}&key=shared"));
        let clients = Vec::from_iter((0..CLIENTS).map(|nth| servers[nth % NODES].connect()));
        let mut left: Vec<u64> = thread::scope(|scope| {
            let running = Vec::from_iter(clients.into_iter().map(|mut client| {
                scope.spawn(move || [(); REQUESTS_EACH].map(|()| client.send(check).json()))
            }));
            (running
                .into_iter()
                .flat_map(|client| client.join().unwrap()))
            .inspect(|answer| assert_ne!(answer["degraded"], true, "{answer}"))
            .filter(|answer| answer["allowed"] == true)
            .map(|answer| answer["remaining"].as_u64().unwrap())
            .collect()
        });
        left.sort_unstable();
        assert_eq!(left, Vec::from_iter(0..LIMIT), "{algorithm}");
    }
}

#[test]
#[ignore = "needs Redis: run scripts/test"]
fn one_redis_admits_exactly_the_limit() {
    racing_clients_get_exactly_the_limit(&redis::Server::start().url());
}

#[test]
#[ignore = "needs Redis: run scripts/test"]
fn a_redis_cluster_admits_exactly_the_limit() {
    racing_clients_get_exactly_the_limit(&redis::Cluster::start().url());
}

#[test]
#[ignore = "needs Java and Maven: run scripts/test"]
fn three_hazelcast_members_admit_exactly_the_limit() {
    racing_clients_get_exactly_the_limit(&hazelcast::Cluster::start(3).url());
}

#[test]
#[ignore = "needs Redis: run scripts/test"]
fn a_batch_of_sets_keeps_its_order_in_few_round_trips() {
    let redis = redis::Server::start();
    let policy =
        "[[rule]]\nname = 'two'\nlimit = ['2/h', '9/day']\n[[rule]]\nname = 'one'\nlimit = '1/h'";
    let server = node(policy, &redis.url());
    let calls = (0..1800).map(|nth| json!({ "rule": (["two", "one"][nth % 2]), "key": nth % 600 }));
    let answers = server
        .post("/v1/batch", &Value::from_iter(calls).to_string())
        .json();
    for nth in 0..1800 {
        assert_eq!(
            answers[nth]["allowed"],
            nth / 600 < [2, 1][nth % 2],
            "call {nth}"
        );
    }
    let statistics = redis.info("cmdstat_evalsha");
    let round_trips: u32 = statistics
        .split(['=', ','])
        .nth(1)
        .unwrap()
        .parse()
        .unwrap();
    assert!(round_trips < 200, "{statistics}");
}

#[test]
#[ignore = "needs Redis: run scripts/test"]
fn a_server_waits_for_redis_but_not_for_a_wrong_password() {
    let mut redis = redis::Server::reserve("requirepass hunter2");
    let url = |password| format!("redis://:{password}@127.0.0.1:{}", redis.port());
    let (right, wrong) = (url("hunter2"), url("hunter3"));
    let policy = "limit = '5/h'";
    let (valid, output) = run_with_file(
        policy,
        &["check", "--config", "spillgate.toml", "--store", &right],
    );
    assert!(valid, "{output}");
    let (server, mut refused) = (node(policy, &right), node(policy, &wrong));
    assert_eq!(server.get("/readyz").status, 503);

    redis.revive();
    eventually("readiness", || {
        (server.get("/readyz").status == 200).then_some(())
    });
    eventually("an exact decision", || {
        (server.post("/v1/peek?key=a", "").json()["degraded"] != true).then_some(())
    });
    refused.process.await_output("wrong user or password", 1);
    assert_eq!(refused.get("/readyz").status, 503);

    let late = run_with_file(
        policy,
        &[
            "serve",
            "--config",
            "spillgate.toml",
            "--store",
            &wrong,
            "--store-timeout",
            "60s",
        ],
    );
    let output = server.process.output() + &refused.process.output() + &late.1;
    assert_mentions(&output, &["Store: redis://127.0.0.1:"]);
    assert!(!output.contains("hunter"), "{output}");
    assert_fails(late, &["wrong user or password"]);
}
