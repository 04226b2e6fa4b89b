//! Every way in, on every store, under each kind of traffic: one short run a cell, to find gaps.
//!
//! Arguments name ways in, stores and kinds of traffic. Where none of a sort is named, all run.

pub mod budgets;
mod in_process;
mod served;
mod traffic;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use spillgate_test_servers::{hazelcast, redis};
use tokio::runtime::Runtime;

use self::served::Rig;
use self::traffic::{KINDS, Kind, Traffic};
use crate::client;
use crate::hazelcast::JAVA_OPTIONS;

/// With this and `deny`, an outage is never decided in memory, where it would flatter a figure.
const STORE_TIMEOUT: Duration = Duration::from_secs(10);
const JVM_WARM_UP: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Sync,
    Async,
    Layer,
    Http,
    Batch,
    ForwardAuth,
    Proxy,
    Grpc,
}

const WAYS: [(&str, Way); 8] = [
    ("sync", Way::Sync),
    ("async", Way::Async),
    ("layer", Way::Layer),
    ("http", Way::Http),
    ("batch", Way::Batch),
    ("forward-auth", Way::ForwardAuth),
    ("proxy", Way::Proxy),
    ("grpc", Way::Grpc),
];

type Start = fn() -> Backend;

const STORES: [(&str, Start); 3] = [
    ("memory", || Backend::Memory),
    ("redis", || Backend::Redis(redis::Server::start())),
    ("hazelcast", || {
        // More members on two cores would measure the scheduler.
        let mut cluster = hazelcast::Cluster::reserve(1).java_options(JAVA_OPTIONS);
        cluster.start_members(&[0]);
        Backend::Hazelcast(cluster)
    }),
];

enum Backend {
    Memory,
    Redis(redis::Server),
    Hazelcast(hazelcast::Cluster),
}

/// Where one run keeps its usage.
struct Place {
    url: String,
    namespace: String,
}

struct Figures {
    /// Decisions per second.
    rate: f64,
    /// The share of them that were rejections.
    rejected: f64,
}

struct Sweep {
    runtime: Runtime,
    /// Made when first needed, since it builds the binary.
    rig: Option<Rig>,
}

/// Prints the table.
pub fn run(arguments: &[String]) -> Result<()> {
    if let [mode, address, traffic] = arguments
        && mode == "grpc-load"
    {
        return served::grpc_load(address.parse()?, traffic);
    }
    let names = [&names(&WAYS)[..], &names(&STORES), &names(&KINDS)].concat();
    for word in arguments {
        let is_known = names.contains(&word.as_str());
        ensure!(is_known, "no {word:?}; choose from {}", names.join(", "));
    }
    let mut kinds = chosen(&KINDS, arguments);
    if kinds[0].1 != Kind::Plain {
        kinds.insert(0, KINDS[0]);
    }
    let traffic = Vec::from_iter(kinds.iter().map(|kind| Arc::new(Traffic::new(*kind))));
    let mut sweep = Sweep::new()?;

    println!("Thousands of decisions a second; in brackets, as a share of the row's plain case.\n");
    println!("| Store | Way in | {} |", self::names(&kinds).join(" | "));
    println!("|---|---|{}", "--:|".repeat(kinds.len()));
    let mut gaps = Vec::new();
    for (store, start) in chosen(&STORES, arguments) {
        let mut ways = chosen(&WAYS, arguments);
        ways.retain(|(_, way)| *way != Way::Sync || store == "memory");
        if ways.is_empty() {
            continue;
        }
        let backend = start();
        sweep.warm_up(&backend, &traffic)?;
        for (name, way) in ways {
            let label = |traffic: &Traffic| format!("{store} {name} {}", traffic.name);
            // All else is measured against the plain case, so it runs first and last.
            let rates = traffic.iter().chain(&traffic[..1]).map(|traffic| {
                (sweep.measure(way, &backend, traffic)).with_context(|| label(traffic))
            });
            let rates: Vec<f64> = rates.collect::<Result<_>>()?;
            let plain = rates[0].max(rates[traffic.len()]);
            let mut cells = vec![thousands(plain)];
            for (traffic, rate) in traffic.iter().zip(rates).skip(1) {
                cells.push(format!("{} ({:.2})", thousands(rate), rate / plain));
                gaps.push((rate / plain, label(traffic)));
            }
            println!("| {store} | {name} | {} |", cells.join(" | "));
        }
    }
    gaps.sort_by(|one, other| f64::total_cmp(&one.0, &other.0));
    let worst = gaps.iter().take(5);
    let worst = Vec::from_iter(worst.map(|(ratio, label)| format!("`{label}` ({ratio:.2})")));
    if !worst.is_empty() {
        println!("\nThe worst: {}.", worst.join(", "));
    }
    Ok(())
}

fn thousands(rate: f64) -> String {
    format!("{:.*}", usize::from(rate < 1e4), rate / 1e3)
}

fn names<T>(all: &[(&'static str, T)]) -> Vec<&'static str> {
    all.iter().map(|(name, _)| *name).collect()
}

/// Those that the arguments name, or else all.
fn chosen<T: Copy>(all: &[(&'static str, T)], arguments: &[String]) -> Vec<(&'static str, T)> {
    let mut named = all.to_vec();
    named.retain(|(name, _)| arguments.iter().any(|word| word == name));
    if named.is_empty() {
        all.to_vec()
    } else {
        named
    }
}

impl Backend {
    /// One that no earlier run has used.
    fn new_place(&self) -> Place {
        let url = match self {
            Self::Memory => "memory".into(),
            Self::Redis(server) => {
                server.call::<()>("FLUSHALL");
                server.url()
            }
            Self::Hazelcast(cluster) => cluster.url(),
        };
        let namespace = format!("sweep{}", fastrand::u64(..));
        Place { url, namespace }
    }
}

impl Sweep {
    fn new() -> Result<Self> {
        let runtime = (tokio::runtime::Builder::new_current_thread().enable_all()).build()?;
        Ok(Self { runtime, rig: None })
    }

    /// Has a JVM compile the code for each kind of traffic.
    fn warm_up(&mut self, backend: &Backend, traffic: &[Arc<Traffic>]) -> Result<()> {
        let start = Instant::now();
        while matches!(backend, Backend::Hazelcast(_)) && start.elapsed() < JVM_WARM_UP {
            for traffic in traffic {
                self.measure(Way::Async, backend, traffic)?;
            }
        }
        Ok(())
    }

    fn rig(&mut self) -> Result<&Rig> {
        let rig = self.rig.take().map_or_else(Rig::new, Ok)?;
        Ok(self.rig.insert(rig))
    }

    /// Decisions per second. Fails if they were not the ones that the traffic should get.
    fn measure(&mut self, way: Way, backend: &Backend, traffic: &Arc<Traffic>) -> Result<f64> {
        let (place, runtime) = (&backend.new_place(), &self.runtime);
        let Figures { rate, rejected } = match way {
            Way::Sync => runtime.block_on(in_process::sync(traffic)),
            Way::Async => runtime.block_on(in_process::asynchronous(traffic, place)),
            Way::Layer => runtime.block_on(in_process::layer(traffic, place)),
            Way::Http => self.rig()?.api(traffic, place, client::check),
            Way::Batch => self.rig()?.batch(traffic, place),
            Way::ForwardAuth => self.rig()?.api(traffic, place, client::forward_auth),
            Way::Proxy => self.rig()?.proxy(traffic, place),
            Way::Grpc => self.rig()?.grpc(traffic, place),
        }?;
        let expected = traffic.rejected_share;
        ensure!(
            (rejected - expected).abs() <= expected / 5.0,
            "{rejected:.4} of the requests were rejected, not {expected}"
        );
        Ok(rate)
    }
}
