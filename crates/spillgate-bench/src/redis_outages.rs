//! What callers see while Redis fails and comes back, with the default timeout of 500 ms.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::Result;
use spillgate::{Limit, Store};
use spillgate_test_servers::redis::{Cluster, Sentinels, Server};

const CALLERS: usize = 32;
const AWAY_FOR: Duration = Duration::from_secs(3);
const WATCHED_AFTER: Duration = Duration::from_secs(3);

#[derive(Default)]
struct Seen {
    slowest: Duration,
    degraded: u64,
    last_degraded: Option<Instant>,
}

/// Prints the table.
pub fn run(_: &[String]) -> Result<()> {
    println!(
        "| Event | Slowest answer, ms | Degraded decisions | Exact again after, ms |\n|---|--:|--:|--:|"
    );
    let mut server = Server::start();
    watch("Scripts flushed", &server.url(), || {
        server.call("SCRIPT FLUSH")
    })?;
    watch("SIGSTOP", &server.url(), || freeze(&server))?;
    watch("Killed and restarted", &server.url(), || {
        server.kill();
        sleep(AWAY_FOR);
        server.revive();
    })?;

    let group = Sentinels::start();
    watch("SIGSTOP, and Sentinel fails over", &group.url(), || {
        group.master.freeze();
        group.wait_for_failover();
    })?;
    drop(group);

    let cluster = Cluster::start();
    watch("SIGSTOP to one shard", &cluster.url(), || {
        freeze(&cluster.shards[0])
    })?;
    watch("Resharding", &cluster.url(), || {
        (0..8).for_each(|lane| cluster.move_slot(lane * 256 + 128, 0, 1, Duration::from_millis(5)));
    })
}

fn freeze(server: &Server) {
    server.freeze();
    sleep(AWAY_FOR);
    server.thaw();
}

/// `event` returns at the moment when Redis is back.
fn watch(name: &str, url: &str, event: impl FnOnce()) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let store = runtime.block_on(Store::connect(url))?;
    let limiter = store.limiter("bench", Limit::sliding_counter("1000000/min".parse()?));
    let is_over = Arc::new(AtomicBool::new(false));
    let callers = [(); CALLERS].map(|()| {
        let (limiter, is_over) = (limiter.clone(), is_over.clone());
        runtime.spawn(async move {
            let mut seen = Seen::default();
            while !is_over.load(Relaxed) {
                let start = Instant::now();
                if limiter.check(fastrand::u32(..1000)).await?.is_degraded() {
                    seen.degraded += 1;
                    seen.last_degraded = Some(Instant::now());
                }
                seen.slowest = seen.slowest.max(start.elapsed());
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            anyhow::Ok(seen)
        })
    });
    let all = thread::spawn(move || {
        let mut all = Seen::default();
        for caller in callers {
            let seen = runtime.block_on(caller)??;
            all.slowest = all.slowest.max(seen.slowest);
            all.degraded += seen.degraded;
            all.last_degraded = all.last_degraded.max(seen.last_degraded);
        }
        anyhow::Ok(all)
    });
    sleep(Duration::from_millis(300));
    event();
    let back = Instant::now();
    sleep(WATCHED_AFTER);
    is_over.store(true, Relaxed);
    let all = all.join().expect("the callers do not panic")?;
    let recovery = all.last_degraded.map_or(Duration::ZERO, |last| last - back);
    println!(
        "| {name} | {} | {} | {} |",
        all.slowest.as_millis(),
        all.degraded,
        recovery.as_millis()
    );
    Ok(())
}
