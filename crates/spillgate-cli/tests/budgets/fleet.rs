//! Two nodes on one store, each with a proxy in front of the same upstream.

use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::Value;

pub use crate::support::*;

pub const MEMORY: &str = "memory";

pub struct Fleet {
    /// On the memory store there is one, which plays both parts.
    pub nodes: Vec<Proxy>,
    pub upstream: Upstream,
}

/// A policy of one rule, `default`, keyed by the header `x-key`.
pub fn rule(fields: &str) -> String {
    format!("[[rule]]\nname = 'default'\nkey = 'header:x-key'\n{fields}\n")
}

/// A request through the proxy.
pub fn from(key: &str) -> Request {
    Request::get("/").header("X-Key", key)
}

/// A whole response, after which the proxy needs a new connection. `head` is the status, and
/// perhaps header lines.
pub fn response(head: &str) -> String {
    format!("HTTP/1.1 {head}\r\nConnection: close\r\nContent-Length: 2\r\n\r\nok")
}

pub const STREAM: &str =
    "HTTP/1.1 200 OK\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n";

#[track_caller]
pub fn retry_after(reply: &Reply) -> u64 {
    assert_eq!(reply.status, 429, "{reply:?}");
    reply.header("retry-after").unwrap().parse().unwrap()
}

/// The body of a call that must succeed.
#[track_caller]
pub fn call(server: &Server, path: &str, body: Value) -> Value {
    let reply = server.post(path, &body.to_string());
    assert_eq!(reply.status, 200, "{reply:?}");
    assert_ne!(reply.json()["degraded"], true);
    reply.json()
}

#[track_caller]
pub fn reserve(server: &Server, body: Value) -> String {
    let answer = call(server, "/v1/reserve", body);
    answer["ticket"].as_str().unwrap().to_owned()
}

impl Fleet {
    pub fn start(store: &str, policy: &str) -> Self {
        static STARTED: AtomicUsize = AtomicUsize::new(0);
        let namespace = format!("fleet{}", STARTED.fetch_add(1, Ordering::Relaxed));
        let shared = [
            "--store",
            store,
            "--store-timeout",
            "60s",
            "--namespace",
            &namespace,
        ];
        let (count, args) = match store {
            MEMORY => (1, &[][..]),
            _ => (2, &shared[..]),
        };
        let upstream = Upstream::new();
        let nodes = (0..count).map(|_| Proxy::start(policy, &upstream.url("http"), args));
        let nodes = Vec::from_iter(nodes);
        for Proxy { server, .. } in &nodes {
            eventually("the store", || {
                (server.get("/readyz").status == 200).then_some(())
            });
        }
        Self { nodes, upstream }
    }

    pub fn proxy(&self, node: usize) -> &Proxy {
        &self.nodes[node % self.nodes.len()]
    }

    pub fn api(&self, node: usize) -> &Server {
        &self.proxy(node).server
    }

    /// What the key in `query` has left.
    #[track_caller]
    pub fn remaining(&self, node: usize, query: &str) -> u64 {
        let reply = self.api(node).post(&format!("/v1/peek?{query}"), "");
        (reply.json()["remaining"].as_u64()).unwrap_or_else(|| panic!("{reply:?}"))
    }

    /// A node may remember a rejection for a second.
    #[track_caller]
    pub fn await_remaining(&self, node: usize, query: &str, left: u64) {
        let what = format!("{left} remaining for {query}");
        eventually(&what, || {
            (self.remaining(node, query) == left).then_some(())
        });
    }

    /// Takes a request as far as the upstream. Returns the client's connection and the service's.
    #[track_caller]
    pub fn begin(&self, node: usize, request: &Request) -> (Client, Client) {
        let client = self.proxy(node).begin(request);
        let mut service = self.upstream.accept();
        Seen::read(&mut service);
        (client, service)
    }

    /// Takes a request as far as the first chunk of its response.
    #[track_caller]
    pub fn begin_stream(&self, node: usize, request: &Request) -> (Client, Client) {
        let (mut client, mut service) = self.begin(node, request);
        service.write(STREAM);
        assert_eq!(client.read_head().status, 200);
        assert_eq!(client.read_chunk().unwrap(), b"ok");
        (client, service)
    }

    /// A request that is admitted, and answered with this `head`.
    #[track_caller]
    pub fn exchange(&self, node: usize, request: &Request, head: &str) -> Reply {
        let (mut client, mut service) = self.begin(node, request);
        service.write(response(head));
        let reply = client.read_reply();
        assert_eq!(reply.body, "ok");
        reply
    }

    /// A request that is rejected. Returns its `Retry-After`.
    #[track_caller]
    pub fn rejected(&self, node: usize, request: &Request) -> u64 {
        let reply = self.proxy(node).connect().send(request);
        self.upstream.assert_no_connection();
        retry_after(&reply)
    }
}
