//! Two server processes on one shared store.

use std::thread;

use spillgate::Algorithm;
use spillgate_test_servers::hazelcast::Cluster;

use crate::common::{Request, Server};

const CLIENTS: usize = 200;
const REQUESTS_EACH: usize = 5;
const LIMIT: usize = 500;

fn racing_clients_get_exactly_the_limit(store: &str) {
    let policy = String::from_iter(Algorithm::ALL.map(|name| {
        format!("[[rule]]\nname = '{name}'\nalgorithm = '{name}'\nlimit = '{LIMIT}/366days'\n")
    }));
    let start = || Server::with_policy(&policy, &["--store", store, "--store-timeout", "60s"]);
    let servers = [start(), start()];
    for algorithm in Algorithm::ALL {
        let check = &Request::post(&format!("/v1/check?rule={algorithm}&key=shared"));
        let clients = Vec::from_iter((0..CLIENTS).map(|nth| servers[nth % 2].connect()));
        let mut left: Vec<u64> = thread::scope(|scope| {
            let running = Vec::from_iter(clients.into_iter().map(|mut client| {
                scope.spawn(move || [(); REQUESTS_EACH].map(|()| client.send(check).json()))
            }));
            (running
                .into_iter()
                .flat_map(|client| client.join().unwrap()))
            .inspect(|answer| assert_ne!(answer["degraded"], true, "{answer}"))
            .filter(|answer| answer["allowed"].as_bool().unwrap())
            .map(|answer| answer["remaining"].as_u64().unwrap())
            .collect()
        });
        left.sort_unstable();
        assert_eq!(left, Vec::from_iter(0..LIMIT as u64), "{algorithm}");
    }
}

#[test]
#[ignore = "needs Java and Maven: run scripts/test"]
fn three_hazelcast_members_admit_exactly_the_limit() {
    racing_clients_get_exactly_the_limit(&Cluster::start(3).url());
}
