//! The Hazelcast store beside Bucket4j's entry-processor back end, on the same three members with
//! one synchronous backup. Every limit is high enough to admit everything.
//!
//! The arguments, if any, are the algorithms to measure.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use spillgate::{Algorithm, AsyncLimiter, Limit, Rate, Store};
use spillgate_test_servers::hazelcast::Cluster;
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

const PEER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/bucket4j");
/// With fewer than three cores the common pool would start a thread for each task, which cripples
/// Bucket4j's async API.
pub const JAVA_OPTIONS: &str =
    "-Xms1g -Xmx1g -Djava.util.concurrent.ForkJoinPool.common.parallelism=2";
const MEMBERS: usize = 3;
const CALLERS: usize = 256;
const MANY_KEYS: u32 = 100_000;
/// By then the JVMs have compiled their hot code, and every key has an entry.
const WARM_UP_DECISIONS: u64 = 1_000_000;
const LONGEST_WARM_UP: Duration = Duration::from_secs(120);
/// Contenders take turns, so that a disturbance hits them all.
const ROUNDS: usize = 5;
const ROUND: Duration = Duration::from_millis(700);

enum Contender {
    /// A mode of `Peer.java`.
    Bucket4j(&'static str),
    Spillgate(AsyncLimiter),
}

struct Bench {
    runtime: Runtime,
    peer: Child,
    peer_output: BufReader<ChildStdout>,
    cluster: Cluster,
}

/// Prints the tables.
pub fn run(arguments: &[String]) -> Result<()> {
    let mut algorithms: Vec<Algorithm> =
        (arguments.iter().map(|name| name.parse())).collect::<Result<_, _>>()?;
    if algorithms.is_empty() {
        algorithms.extend(Algorithm::ALL);
    }
    let mut bench = Bench::start()?;
    let builder = Store::builder().timeout(Duration::from_secs(30));
    let store = (bench.runtime).block_on(builder.connect(&bench.cluster.url()))?;

    let mut contenders = vec![Contender::Bucket4j("async"), Contender::Bucket4j("threads")];
    for algorithm in algorithms {
        // Buckets drain slowly, so that every decision meets a stored level.
        let limit = (Limit::new(algorithm, Rate::per_minute(1)).with_burst(50_000_000))
            .unwrap_or(Limit::new(algorithm, Rate::per_minute(1_000_000_000)));
        contenders.push(Contender::Spillgate(store.limiter("bench", limit)));
    }
    // Bucket4j gets half of the time, however many algorithms there are.
    let (theirs, ours) = contenders.split_at(2);
    let (start, mut decisions) = (Instant::now(), [0; 2]);
    let is_cold = |decisions: [u64; 2]| decisions.iter().any(|made| *made < WARM_UP_DECISIONS);
    while is_cold(decisions) && start.elapsed() < LONGEST_WARM_UP {
        for (side, made) in [theirs, ours].iter().zip(&mut decisions) {
            for contender in *side {
                *made += bench.load(contender, MANY_KEYS, ROUND * 4 / side.len() as u32)?;
            }
        }
    }
    if is_cold(decisions) {
        println!("The machine is too busy to warm up the JVMs, so these figures mean little.\n");
    }
    bench.compare(&contenders, MANY_KEYS)?;
    // Bucket4j can be told to gather the requests for one key.
    contenders.insert(2, Contender::Bucket4j("batching"));
    bench.load(&contenders[2], 1, ROUND * 4)?;
    bench.compare(&contenders, 1)?;
    drop(bench.peer.stdin.take());
    bench.peer.wait()?;
    Ok(())
}

impl Bench {
    fn start() -> Result<Self> {
        let build = Command::new("mvn")
            .args(["--batch-mode", "--quiet", "compile"])
            .arg("org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies")
            .current_dir(PEER)
            .output()
            .context("cannot run Maven")?;
        let log = String::from_utf8_lossy(&build.stdout);
        ensure!(build.status.success(), "cannot build the peer: {log}");
        let classpath = format!("{PEER}/target/classes:{PEER}/target/dependency/*");
        let mut cluster =
            (Cluster::reserve(MEMBERS).java_options(JAVA_OPTIONS)).classpath(&classpath);
        cluster.start_members(&Vec::from_iter(0..MEMBERS));
        let mut peer = Command::new("java")
            .args(JAVA_OPTIONS.split(' '))
            .args(["-XX:+UseSerialGC", "-classpath", &classpath])
            .args(["io.spillgate.bench.Peer", &cluster.address(0)])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        Ok(Self {
            runtime: tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()?,
            peer_output: BufReader::new(peer.stdout.take().context("no pipe")?),
            peer,
            cluster,
        })
    }

    /// Returns how many requests were admitted.
    fn load(&mut self, contender: &Contender, keys: u32, time: Duration) -> Result<u64> {
        match contender {
            Contender::Bucket4j(mode) => {
                let input = self.peer.stdin.as_mut().context("no pipe")?;
                writeln!(input, "{mode} {CALLERS} {keys} {}", time.as_millis())?;
                let mut line = String::new();
                self.peer_output.read_line(&mut line)?;
                line.trim().parse().context("Bucket4j failed")
            }
            Contender::Spillgate(limiter) => self.runtime.block_on(async {
                let end = Instant::now() + time;
                let callers = (0..CALLERS).map(|_| call_until(end, limiter.clone(), keys));
                JoinSet::from_iter(callers)
                    .join_all()
                    .await
                    .into_iter()
                    .sum()
            }),
        }
    }

    fn compare(&mut self, contenders: &[Contender], keys: u32) -> Result<()> {
        let mut rates = vec![Vec::new(); contenders.len()];
        // Decisions, the members' CPU seconds, and the client's.
        let mut sums = vec![[0.0; 3]; contenders.len()];
        for _ in 0..ROUNDS {
            for (index, contender) in contenders.iter().enumerate() {
                let (before, start) = (self.cpu_seconds(contender)?, Instant::now());
                let decisions = self.load(contender, keys, ROUND)? as f64;
                rates[index].push(decisions / start.elapsed().as_secs_f64());
                let after = self.cpu_seconds(contender)?;
                let used = [decisions, after[0] - before[0], after[1] - before[1]];
                (sums[index].iter_mut().zip(used)).for_each(|(sum, used)| *sum += used);
            }
        }
        rates
            .iter_mut()
            .for_each(|rates| rates.sort_by(f64::total_cmp));
        let rate = |index: usize| rates[index][ROUNDS / 2];
        println!(
            "| {CALLERS} callers, keys: {keys} | Decisions/s | To async | To threads \
             | Members' CPU µs each | Client CPU µs each |\n|---|--:|--:|--:|--:|--:|"
        );
        for (index, (contender, [decisions, members, client])) in
            contenders.iter().zip(sums).enumerate()
        {
            let name = match contender {
                Contender::Bucket4j(mode) => format!("Bucket4j, {mode}"),
                Contender::Spillgate(limiter) => limiter.limit().algorithm().to_string(),
            };
            println!(
                "| {name} | {:.0} | {:.2}x | {:.2}x | {:.2} | {:.2} |",
                rate(index),
                rate(index) / rate(0),
                rate(index) / rate(1),
                members * 1e6 / decisions,
                client * 1e6 / decisions,
            );
        }
        println!();
        Ok(())
    }

    /// Of all members, and of the contender's client.
    fn cpu_seconds(&self, contender: &Contender) -> Result<[f64; 2]> {
        let members = (0..MEMBERS).map(|member| cpu_seconds(self.cluster.process_id(member)));
        let client = match contender {
            Contender::Bucket4j(_) => self.peer.id(),
            Contender::Spillgate(_) => std::process::id(),
        };
        Ok([members.sum::<Result<_>>()?, cpu_seconds(client)?])
    }
}

async fn call_until(end: Instant, limiter: AsyncLimiter, keys: u32) -> Result<u64> {
    let mut admitted = 0;
    while Instant::now() < end {
        let decision = limiter.check(fastrand::u32(..keys)).await?;
        ensure!(!decision.is_degraded(), "Hazelcast did not answer");
        ensure!(decision.is_allowed(), "the limit is too low");
        admitted += 1;
    }
    Ok(admitted)
}

/// User and system time, with that of threads that have ended.
fn cpu_seconds(process: u32) -> Result<f64> {
    const TICKS_PER_SECOND: f64 = 100.0;
    let status = fs::read_to_string(format!("/proc/{process}/stat"))?;
    let after_name = status.rsplit(") ").next().unwrap_or_default();
    let ticks = after_name
        .split(' ')
        .skip(11)
        .take(2)
        .map(str::parse::<f64>);
    Ok(ticks.sum::<Result<f64, _>>()? / TICKS_PER_SECOND)
}
