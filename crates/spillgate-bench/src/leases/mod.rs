//! Leases: the cost of a leased check beside a memory-store check, and a run across regions.
//!
//! Arguments: `check` or `regions` for that part alone; `hazelcast` in place of Redis; a number
//! of seconds for the run across regions.

mod regions;

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use spillgate::{Algorithm, AsyncLimiter, Limit, Rate, Store};
use spillgate_test_servers::{hazelcast, redis};

const CHECKS_PER_ROUND: usize = 20_000;
const ROUNDS: usize = 201;

/// A real store on loopback.
enum Backend {
    Redis(redis::Server),
    Hazelcast(hazelcast::Cluster),
}

impl Backend {
    fn start(arguments: &[String]) -> Self {
        match arguments.iter().any(|argument| argument == "hazelcast") {
            true => Self::Hazelcast(hazelcast::Cluster::start(1)),
            false => Self::Redis(redis::Server::start()),
        }
    }

    fn url(&self) -> String {
        match self {
            Self::Redis(server) => server.url(),
            Self::Hazelcast(cluster) => cluster.url(),
        }
    }

    fn port(&self) -> u16 {
        match self {
            Self::Redis(server) => server.port(),
            Self::Hazelcast(cluster) => cluster.port(0),
        }
    }
}

pub fn run(arguments: &[String]) -> Result<()> {
    let has = |word: &str| arguments.iter().any(|argument| argument == word);
    if !has("regions") {
        let (backend, mut runtime) = (
            Backend::start(arguments),
            tokio::runtime::Builder::new_current_thread(),
        );
        (runtime.enable_all().build()?).block_on(checks(&backend.url()))?;
    }
    if !has("check") {
        regions::run(arguments)?;
    }
    Ok(())
}

async fn checks(url: &str) -> Result<()> {
    println!("Nanoseconds per `AsyncLimiter::check`: medians of {ROUNDS} rounds.\n");
    println!("| Algorithm | Busy keys | Memory store | Leased | Ratio | Decided by a lease |");
    println!("|---|--:|--:|--:|--:|--:|");
    let rate = Rate::new(Limit::MAX_COUNT, Duration::from_secs(3600))?;
    for algorithm in [
        Algorithm::SlidingCounter,
        Algorithm::FixedWindow,
        Algorithm::TokenBucket,
    ] {
        for keys in [1, 1000] {
            let keys: Vec<_> = (0..keys).map(|nth| format!("customer-{nth:011}")).collect();
            let limit = Limit::new(algorithm, rate);
            let store = Store::builder().timeout(Duration::from_secs(60));
            let store = store.connect(url).await?;
            let memory = Store::memory().limiter("bench", limit);
            let leased = store.limiter("bench", limit).leased()?;
            let from_leases = || store.shared_stats().map_or(0, |stats| stats.leased);

            // Leases start small, and grow with demand.
            let requests = keys.iter().cycle().take(CHECKS_PER_ROUND);
            let requests = Vec::from_iter(requests.map(|key| leased.request(key)));
            AsyncLimiter::check_batch(&requests).await?;
            for _ in 0..ROUNDS {
                round(&leased, &keys).await?;
            }
            let (before, mut rounds) = (from_leases(), Vec::new());
            for _ in 0..ROUNDS {
                rounds.push((round(&memory, &keys).await?, round(&leased, &keys).await?));
            }
            let median = |figure: fn(&(f64, f64)) -> f64| {
                let mut figures: Vec<_> = rounds.iter().map(figure).collect();
                figures.sort_by(f64::total_cmp);
                figures[ROUNDS / 2]
            };
            println!(
                "| {algorithm} | {} | {:.1} | {:.1} | {:.2} | {:.2}% |",
                keys.len(),
                median(|round| round.0),
                median(|round| round.1),
                median(|round| round.1 / round.0),
                (from_leases() - before) as f64 * 100.0 / (ROUNDS * CHECKS_PER_ROUND) as f64,
            );
            store.release_leases().await;
        }
    }
    println!();
    Ok(())
}

/// The store's tasks share this thread, as in the server, and run when it yields.
#[inline(never)]
async fn round(limiter: &AsyncLimiter, keys: &[String]) -> Result<f64> {
    const BETWEEN_YIELDS: usize = 10_000;
    let (start, mut admitted) = (Instant::now(), 0);
    let mut keys = keys.iter().cycle();
    for _ in 0..CHECKS_PER_ROUND / BETWEEN_YIELDS {
        for key in keys.by_ref().take(BETWEEN_YIELDS) {
            admitted += usize::from(limiter.check(black_box(key)).await?.is_allowed());
        }
        tokio::task::yield_now().await;
    }
    ensure!(admitted == CHECKS_PER_ROUND, "a check was rejected");
    Ok(start.elapsed().as_secs_f64() * 1e9 / CHECKS_PER_ROUND as f64)
}
