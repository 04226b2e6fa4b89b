//! A real Envoy as a proxy for Redis servers.

use std::fs;
use std::net::{Ipv4Addr, TcpStream};
use std::process::Command;

use tempfile::TempDir;

use crate::process::{Port, Process};
use crate::redis::{Server, wait_until};

/// Envoy's `redis_proxy`, which spreads keys over its servers. Dropping it kills it.
pub struct RedisProxy {
    process: Option<Process>,
    port: Port,
    directory: TempDir,
}

impl RedisProxy {
    /// Starts one, and waits until it listens.
    pub fn start(servers: &[Server], heeds_hash_tags: bool) -> Self {
        let mut proxy = Self::reserve(servers, heeds_hash_tags);
        proxy.revive();
        proxy
    }

    /// One that has its port, and is down until it is revived.
    pub fn reserve(servers: &[Server], heeds_hash_tags: bool) -> Self {
        let proxy = Self {
            process: None,
            port: Port::reserve(),
            directory: TempDir::new().expect("cannot create a directory"),
        };
        let config = format!(
            r#"
node: {{id: test, cluster: test}}
static_resources:
  listeners:
  - address: {}
    filter_chains:
    - filters:
      - name: envoy.filters.network.redis_proxy
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.redis_proxy.v3.RedisProxy
          stat_prefix: redis
          settings: {{op_timeout: 60s, enable_hashtagging: {heeds_hash_tags}}}
          prefix_routes: {{catch_all_route: {{cluster: redis}}}}
  clusters:
  - name: redis
    type: EDS
    lb_policy: MAGLEV
    eds_cluster_config: {{eds_config: {{path_config_source: {{path: ./servers.yaml}}}}}}
"#,
            address(proxy.port.number)
        );
        proxy.write("envoy.yaml", &config);
        proxy.set_servers(servers);
        proxy
    }

    /// Gives it other servers. It takes them up a moment later, and keeps its connections.
    pub fn set_servers(&self, servers: &[Server]) {
        let endpoint = |it: &Server| format!("{{endpoint: {{address: {}}}}}", address(it.port()));
        let endpoints = Vec::from_iter(servers.iter().map(endpoint)).join(", ");
        let list = format!(
            r#"
resources:
- "@type": type.googleapis.com/envoy.config.endpoint.v3.ClusterLoadAssignment
  cluster_name: redis
  endpoints: [{{lb_endpoints: [{endpoints}]}}]
"#
        );
        self.write("servers.yaml", &list);
    }

    /// By renaming, which is what Envoy watches for.
    fn write(&self, name: &str, text: &str) {
        let [new, path] = ["new", name].map(|name| self.directory.path().join(name));
        (fs::write(&new, text).and_then(|()| fs::rename(new, path)))
            .expect("cannot write the configuration");
    }

    /// Starts it.
    pub fn revive(&mut self) {
        let mut command = Command::new("envoy");
        command.args("-c envoy.yaml --disable-hot-restart --concurrency 1".split(' '));
        let mut process = Process::spawn(command.current_dir(&self.directory), &self.port);
        wait_until("Envoy listens", || {
            assert!(!process.has_exited(), "{}", self.port.log());
            TcpStream::connect((Ipv4Addr::LOCALHOST, self.port.number)).is_ok()
        });
        self.process = Some(process);
    }

    /// Its store URL.
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port.number)
    }
}

fn address(port: u16) -> String {
    format!("{{socket_address: {{address: 127.0.0.1, port_value: {port}}}}}")
}
