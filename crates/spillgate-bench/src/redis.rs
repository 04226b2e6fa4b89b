//! The Redis store beside the usual way: one token-bucket script for each decision, pipelined over
//! one connection. Both use the same server, and one client thread.
//!
//! An argument picks one table: `keys`, `fewer`, `hot`, `latency`, `flood`, `memory` or `http`.
//! `SPILLGATE_REDIS_SERVER` names another server, and `SPILLGATE_REDIS_MODULE` our module for it.
//! `INCREX` is a further peer where the server has it, and redis-cell where `SPILLGATE_BENCH_CELL`
//! names that module.

use std::fs;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{AsyncConnectionConfig, Client, IntoConnectionInfo, cmd};
use spillgate::{Algorithm, AsyncLimiter, Limit, Rate, Store};
use spillgate_test_servers::redis::Server;

use crate::callers::{Caller, call_for};
use crate::load::{self, Run, free_address, median, spillgate_binary};

const CALLERS: usize = 256;
const MANY_KEYS: u32 = 100_000;
/// So few that they stay in the processor's cache.
const FEWER_KEYS: u32 = 20_000;
/// Contenders take turns, so that a disturbance hits them all.
const ROUNDS: usize = 5;
const ROUND: Duration = Duration::from_millis(400);

/// The bucket as it is commonly written: a hash of tokens and time.
const USUAL_SCRIPT: &str = "
local capacity, rate = tonumber(ARGV[1]), tonumber(ARGV[2])
local time = redis.call('TIME')
local now = time[1] * 1e6 + time[2]
local state = redis.call('HMGET', KEYS[1], 'tokens', 'time')
local tokens = math.min(capacity, (tonumber(state[1]) or capacity) + (now - (tonumber(state[2]) or now)) * rate)
if tokens < 1 then return {0, 0} end
redis.call('HSET', KEYS[1], 'tokens', tokens - 1, 'time', now)
redis.call('EXPIRE', KEYS[1], '60')
return {1, tokens - 1}";

/// The same with the least work: one packed string, and no number turned into text.
const LEAN_SCRIPT: &str = "
local capacity, rate = tonumber(ARGV[1]), tonumber(ARGV[2])
local time = redis.call('TIME')
local now = time[1] * 1e6 + time[2]
local tokens, state = capacity, redis.call('GET', KEYS[1])
if state then
  local left, last = struct.unpack('dd', state)
  tokens = math.min(capacity, left + (now - last) * rate)
end
if tokens < 1 then return {0, 0} end
redis.call('SET', KEYS[1], struct.pack('dd', tokens - 1, now), 'EX', '60')
return {1, tokens - 1}";

#[derive(Clone)]
enum Contender {
    Peer(MultiplexedConnection, Peer),
    Spillgate(AsyncLimiter),
}

#[derive(Clone)]
enum Peer {
    /// With its hash.
    Script(Arc<str>),
    /// A fixed window, built into Redis 8.8.
    Increx,
    Cell,
}

impl Contender {
    async fn admits(&mut self, key: u32) -> Result<bool> {
        Ok(match self {
            Self::Peer(connection, Peer::Script(hash)) => {
                let mut call = cmd("EVALSHA");
                call.arg(&**hash)
                    .arg(1)
                    .arg(format!("{}:{key}", &hash[..4]));
                call.arg("1000000000").arg("0.000001");
                call.query_async::<(u8, u64)>(connection).await?.0 == 1
            }
            Self::Peer(connection, Peer::Increx) => {
                let mut call = cmd("INCREX");
                call.arg(format!("incr:{key}"));
                call.arg(&["UBOUND", "1000000000", "EX", "60", "ENX"]);
                call.query_async::<(u64, u8)>(connection).await?.1 == 1
            }
            Self::Peer(connection, Peer::Cell) => {
                let mut call = cmd("CL.THROTTLE");
                call.arg(format!("cell:{key}"))
                    .arg(&["50000000", "1", "60"]);
                call.query_async::<[i64; 5]>(connection).await?[0] == 0
            }
            Self::Spillgate(limiter) => {
                let decision = limiter.check(key).await?;
                ensure!(!decision.is_degraded(), "Redis did not answer");
                decision.is_allowed()
            }
        })
    }
}

/// Prints the tables.
pub fn run(arguments: &[String]) -> Result<()> {
    let wanted = |table: &str| arguments.is_empty() || arguments.iter().any(|it| it == table);
    let cell = std::env::var("SPILLGATE_BENCH_CELL").map(|path| format!("loadmodule {path}"));
    let server = Server::with(&cell.unwrap_or_default());
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async {
        let store = Store::builder().timeout(Duration::from_secs(10));
        let store = store.connect(&server.url()).await?;
        if wanted("keys") {
            compare(&server, &store, CALLERS, MANY_KEYS).await?;
        }
        if wanted("fewer") {
            compare(&server, &store, CALLERS, FEWER_KEYS).await?;
        }
        if wanted("hot") {
            compare(&server, &store, CALLERS, 1).await?;
        }
        if wanted("latency") {
            latency(&server, &store).await?;
        }
        if wanted("flood") {
            flood(&store).await?;
        }
        if wanted("memory") {
            memory(&server, &store).await?;
        }
        anyhow::Ok(())
    })?;
    if wanted("http") {
        through_http(&server)?;
    }
    Ok(())
}

/// The peers, then each algorithm, on an empty server and with limits that admit everything.
async fn contenders(server: &Server, store: &Store) -> Result<Vec<(String, Contender)>> {
    server.call::<()>("FLUSHALL");
    let no_delay = TcpSettings::default().set_nodelay(true);
    let client = Client::open(
        server
            .url()
            .into_connection_info()?
            .set_tcp_settings(no_delay),
    )?;
    let config = AsyncConnectionConfig::new()
        .set_response_timeout(None)
        .set_pipeline_buffer_size(CALLERS);
    let mut peers = Vec::new();
    for (name, script) in [("usual script", USUAL_SCRIPT), ("lean script", LEAN_SCRIPT)] {
        let hash: String = (cmd("SCRIPT").arg("LOAD").arg(script)).query(&mut server.connect())?;
        peers.push((name, Peer::Script(hash.into())));
    }
    let commands: Vec<String> = server.call("COMMAND LIST");
    for (name, command, peer) in [
        ("INCREX", "increx", Peer::Increx),
        ("redis-cell", "cl.throttle", Peer::Cell),
    ] {
        peers.extend(
            commands
                .iter()
                .any(|it| it == command)
                .then_some((name, peer)),
        );
    }
    let mut all = Vec::new();
    for (name, peer) in peers {
        let connection = client.get_multiplexed_async_connection_with_config(&config);
        all.push((name.into(), Contender::Peer(connection.await?, peer)));
    }
    for algorithm in Algorithm::ALL {
        let limit = match algorithm {
            // Slow to drain, so that every decision meets a stored level.
            Algorithm::TokenBucket | Algorithm::LeakyBucket => {
                Limit::new(algorithm, Rate::per_minute(1)).with_burst(50_000_000)?
            }
            _ => Limit::new(algorithm, Rate::per_minute(1_000_000_000)),
        };
        all.push((
            algorithm.to_string(),
            Contender::Spillgate(store.limiter("bench", limit)),
        ));
    }
    Ok(all)
}

/// Returns how many decisions were made, and how many of them were rejections.
async fn load(
    contender: &Contender,
    callers: usize,
    keys: u32,
    time: Duration,
) -> Result<(u64, u64)> {
    call_for(time, vec![OnRandomKeys(contender.clone(), keys); callers]).await
}

#[derive(Clone)]
struct OnRandomKeys(Contender, u32);

impl Caller for OnRandomKeys {
    async fn admits(&mut self) -> Result<bool> {
        self.0.admits(fastrand::u32(..self.1)).await
    }
}

fn redis_cpu_seconds(server: &Server) -> Result<f64> {
    Ok(
        server.info("used_cpu_user").parse::<f64>()?
            + server.info("used_cpu_sys").parse::<f64>()?,
    )
}

fn own_cpu_seconds() -> Result<f64> {
    let statistics = fs::read_to_string("/proc/thread-self/schedstat")?;
    Ok(statistics
        .split(' ')
        .next()
        .unwrap_or_default()
        .parse::<f64>()?
        / 1e9)
}

async fn compare(server: &Server, store: &Store, callers: usize, keys: u32) -> Result<()> {
    let contenders = contenders(server, store).await?;
    let mut figures = vec![[const { Vec::new() }; 3]; contenders.len()];
    // The first round fills the store.
    for round in 0..=ROUNDS {
        for ((_, contender), figures) in contenders.iter().zip(&mut figures) {
            let (redis, own, start) = (
                redis_cpu_seconds(server)?,
                own_cpu_seconds()?,
                Instant::now(),
            );
            let (decisions, rejections) = load(contender, callers, keys, ROUND).await?;
            ensure!(rejections == 0, "the limit is too low");
            let decisions = decisions as f64;
            if round > 0 {
                figures[0].push(decisions / start.elapsed().as_secs_f64());
                figures[1].push((own_cpu_seconds()? - own) * 1e6 / decisions);
                figures[2].push((redis_cpu_seconds(server)? - redis) * 1e6 / decisions);
            }
        }
    }
    let figures: Vec<_> = figures.into_iter().map(|each| each.map(median)).collect();
    println!(
        "| {callers} callers, keys: {keys} | Decisions/s | To usual | To lean | Client CPU µs each | Redis CPU µs each \
         | Decisions for the same Redis CPU, to lean |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|");
    for ((name, _), [rate, own, redis]) in contenders.iter().zip(&figures) {
        let (usual, lean) = (rate / figures[0][0], rate / figures[1][0]);
        let for_cpu = figures[1][2] / redis;
        println!(
            "| {name} | {rate:.0} | {usual:.2}x | {lean:.2}x | {own:.2} | {redis:.2} | {for_cpu:.2}x |"
        );
    }
    println!();
    Ok(())
}

async fn latency(server: &Server, store: &Store) -> Result<()> {
    let mut contenders = contenders(server, store).await?;
    let mut micros = vec![Vec::new(); contenders.len()];
    let end = Instant::now() + Duration::from_secs(8);
    while Instant::now() < end {
        for ((_, contender), micros) in contenders.iter_mut().zip(&mut micros) {
            for _ in 0..100 {
                let start = Instant::now();
                ensure!(
                    contender.admits(fastrand::u32(..1000)).await?,
                    "the limit is too low"
                );
                micros.push(start.elapsed().as_secs_f64() * 1e6);
            }
        }
    }
    let micros: Vec<_> = micros.into_iter().map(median).collect();
    println!("| One caller | Median µs | To usual | To lean |\n|---|--:|--:|--:|");
    for ((name, _), own) in contenders.iter().zip(&micros) {
        println!(
            "| {name} | {own:.1} | {:.2}x | {:.2}x |",
            own / micros[0],
            own / micros[1]
        );
    }
    println!();
    Ok(())
}

async fn flood(store: &Store) -> Result<()> {
    println!(
        "| Flood from one blocked client | Requests/s | Decided by Redis | Round trips |\n|---|--:|--:|--:|"
    );
    let time = Duration::from_secs(2);
    for algorithm in Algorithm::ALL {
        let limiter = store.limiter("flood", Limit::new(algorithm, "100/min".parse()?));
        let stats = || store.shared_stats().expect("a shared store");
        let before = stats();
        let (requests, _) = load(&Contender::Spillgate(limiter), CALLERS, 1, time).await?;
        let reached = requests - (stats().remembered - before.remembered);
        println!(
            "| {algorithm} | {:.0} | {:.4}% | {} |",
            requests as f64 / time.as_secs_f64(),
            reached as f64 * 100.0 / requests as f64,
            stats().calls - before.calls
        );
    }
    println!();
    Ok(())
}

async fn memory(server: &Server, store: &Store) -> Result<()> {
    server.call::<()>("FLUSHALL");
    let log = store.limiter("log", Limit::sliding_log("100/min".parse()?));
    for _ in 0..100 {
        ensure!(
            log.check("alice").await?.is_allowed(),
            "the limit is too low"
        );
    }
    let name: String = server.call("RANDOMKEY");
    let ours: f64 = server.call(&format!("MEMORY USAGE {name}"));
    for entry in 0..100_u64 {
        let time = 1_800_000_000_000_000 + entry * 600_000;
        server.call::<()>(&format!("ZADD alice {time} {time}"));
    }
    let theirs: f64 = server.call("MEMORY USAGE alice");
    println!("| A log of 100 entries | Bytes | Ratio |\n|---|--:|--:|");
    println!(
        "| sorted set | {theirs} | 1.00x |\n| sliding-log | {ours} | {:.2}x |\n",
        ours / theirs
    );
    Ok(())
}

/// The server has one core; wrk has the other, and Redis runs where the system puts it.
fn through_http(redis: &Server) -> Result<()> {
    let (binary, directory) = (spillgate_binary()?, tempfile::tempdir()?);
    let script = directory.path().join("requests.lua");
    println!(
        "| Through HTTP, 64 connections | Redis, decisions/s | Memory, decisions/s | Ratio \
              | Redis store, server CPU µs each | Memory store, server CPU µs each |"
    );
    println!("|---|--:|--:|--:|--:|--:|");
    for keys in [MANY_KEYS, 1] {
        redis.call::<()>("FLUSHALL");
        let requests = format!(
            "local requests, count = {{}}, 0
             function init() for n = 1, {keys} do requests[n] = wrk.format('POST', '/v1/check?key=user-' .. n) end end
             function request() count = count + 7919; return requests[count % {keys} + 1] end"
        );
        fs::write(&script, requests)?;
        let start = |store: &str| {
            let address = free_address()?;
            let listen = address.to_string();
            let args = [
                "serve",
                "--limit",
                "1000000000/min",
                "--listen",
                &listen,
                "--store",
                store,
            ];
            load::Server::start(&binary, &args, directory.path(), address)
        };
        let servers = [start(&redis.url())?, start("memory")?];
        let mut runs = [Vec::new(), Vec::new()];
        for _ in 0..ROUNDS {
            for (server, runs) in servers.iter().zip(&mut runs) {
                runs.push(server.load(&script, 1)?);
            }
        }
        ensure!(
            redis.call::<u64>("DBSIZE") > 0,
            "the server did not use Redis"
        );
        let [shared, memory] = runs.map(|runs| Run::median(&runs));
        ensure!(
            shared.refused + memory.refused == 0.0,
            "the limit is too low"
        );
        println!(
            "| keys: {keys} | {:.0} | {:.0} | {:.2}x | {:.2} | {:.2} |",
            shared.rate,
            memory.rate,
            shared.rate / memory.rate,
            shared.cpu_micros,
            memory.cpu_micros
        );
    }
    Ok(())
}
