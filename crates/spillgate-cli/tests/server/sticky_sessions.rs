//! Three memory-store nodes behind the shipped nginx configuration.

use crate::common::{Application, Client, Gateway, Request, Server, shipped};
use crate::remaining;

const LIMIT: usize = 100;

struct Cluster {
    nodes: Vec<Server>,
    nginx: Gateway,
}

impl Cluster {
    fn start(nginx_config: &str) -> Self {
        let upstream = format!("http://{}", Application::start().address);
        let policy = shipped("nginx/sticky-sessions.toml");
        let args = ["--proxy", "127.0.0.1:0", "--upstream", &upstream];
        let nodes: Vec<_> = (0..3)
            .map(|_| Server::with_policy(&policy, &args))
            .collect();
        let ports = (8001..).zip(nodes.iter().map(|node| node.address_of("Proxy")));
        let nginx = Gateway::nginx(nginx_config, &ports.collect::<Vec<_>>());
        Self { nodes, nginx }
    }

    /// How many of `count` requests get through. An empty key is none.
    fn admitted(&self, key: &str, count: usize) -> usize {
        let request = match key {
            "" => Request::get("/"),
            _ => Request::get("/").header("X-Api-Key", key),
        };
        let mut client = Client::connect(self.nginx.address);
        let statuses: Vec<_> = (0..count).map(|_| client.send(&request).status).collect();
        assert!(statuses.iter().all(|status| matches!(status, 200 | 429)));
        statuses.iter().filter(|status| **status == 200).count()
    }

    /// A fresh key that nginx sends to this node, with its quota used up.
    fn exhausted_key_on(&self, node: usize) -> String {
        let mut keys = (0..200).map(|n| format!("client-{node}-{n}"));
        let key = keys.find(|key| {
            self.admitted(key, 1);
            remaining(&self.nodes[node], &format!("rule=api&key={key}")) < LIMIT as u64
        });
        let key = key.expect("the node gets no clients");
        assert_eq!(self.admitted(&key, LIMIT), LIMIT - 1);
        key
    }
}

#[test]
#[ignore = "needs nginx: run scripts/test"]
fn hashing_admits_the_limit_where_round_robin_admits_three_times_as_much() {
    let sticky = shipped("nginx/sticky-sessions.conf");
    let round_robin = sticky.replace("hash $client_key consistent;", "");
    for (config, expected) in [(sticky, LIMIT), (round_robin, 3 * LIMIT)] {
        let cluster = Cluster::start(&config);
        assert_eq!(cluster.admitted("alice", 4 * LIMIT), expected);
        assert_eq!(cluster.admitted("", 4 * LIMIT), expected);
    }
}

#[test]
#[ignore = "needs nginx: run scripts/test"]
fn an_ipv4_client_stays_on_its_node_through_nat64_and_6to4() {
    let config = shipped("nginx/sticky-sessions.conf");
    let cluster = Cluster::start(&config.replace("listen ", "set_real_ip_from 127.0.0.1; listen "));
    for host in 1..=3 {
        let mut client = Client::connect(cluster.nginx.address);
        let addresses = (0..LIMIT).flat_map(|site| {
            [
                format!("192.0.2.{host}"),
                format!("64:ff9b::192.0.2.{host}"),
                format!("2002:c000:20{host}:{site}::1"),
            ]
        });
        let replies = addresses.map(|it| client.send(&Request::get("/").header("X-Real-IP", &it)));
        assert_eq!(replies.filter(|reply| reply.status == 200).count(), LIMIT);
    }
}

#[test]
#[ignore = "needs nginx: run scripts/test"]
fn losing_a_node_gives_only_its_clients_one_fresh_quota() {
    let mut cluster = Cluster::start(&shipped("nginx/sticky-sessions.conf"));
    let keys = [0, 1, 2].map(|node| cluster.exhausted_key_on(node));
    cluster.nodes.pop();
    let admitted = keys.map(|key| cluster.admitted(&key, 2 * LIMIT));
    assert_eq!(admitted, [0, 0, LIMIT]);
}
