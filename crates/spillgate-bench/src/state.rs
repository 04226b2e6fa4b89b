//! Saving and loading the memory store, and what a save does to the checks beside it.

use std::hint::black_box;
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Result, ensure};
use spillgate::{Algorithm, Found, Limit, Limiter, MemoryStore, Rate, StateFile};

const RUNS: usize = 3;

/// The algorithm, the keys, and the hits of each.
const CASES: [(Algorithm, u64, u32); 4] = [
    (Algorithm::TokenBucket, 1_000_000, 1),
    (Algorithm::TokenBucket, 5_000_000, 1),
    (Algorithm::SlidingCounter, 5_000_000, 1),
    (Algorithm::SlidingLog, 1_000_000, 5),
];

pub fn run(_: &[String]) -> Result<()> {
    println!("The best of {RUNS} runs. A save includes the wait for the disk.\n");
    println!(
        "| Store | File | Save | Of which copying | Load | 99.99% of checks, beside a busy thread | Beside a save |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|");
    for (algorithm, keys, hits) in CASES {
        let directory = tempfile::tempdir()?;
        let open = || {
            let options = MemoryStore::builder().max_bytes(1 << 30);
            StateFile::open(directory.path().join("state"), options)
        };
        let mut file = open()?;
        let store = file.store().clone();
        let limiter = store.limiter("api", Limit::new(algorithm, Rate::per_day(10)));
        for _ in 0..hits {
            ensure!((0..keys).all(|key| limiter.check(key).is_allowed()));
        }

        let mut bytes = None;
        let save = best(|| {
            let _ = limiter.charge(0, 1);
            bytes = file.save()?;
            Ok(())
        })?;
        let copy = best(|| Ok(store.save(io::sink())?))?;
        // A save also takes a core, so the fair comparison is with a thread that only does that.
        let beside = tail(&limiter, keys, || {
            let start = Instant::now();
            while start.elapsed() < copy {}
            Ok(())
        })?;
        let during = tail(&limiter, keys, || store.save(io::sink()).map(drop))?;
        drop(file);
        let load = best(|| {
            let file = open()?;
            ensure!(matches!(file.found(), Found::Restored(it) if it.keys as u64 == keys));
            Ok(file)
        })?;
        println!(
            "| {algorithm}, {keys} keys, {hits} each | {:.0} MB | {save:.0?} | {copy:.0?} \
             | {load:.0?} | {beside:.0?} | {during:.0?} |",
            bytes.unwrap_or_default() as f64 / 1e6
        );
    }
    Ok(())
}

fn best<T>(mut work: impl FnMut() -> Result<T>) -> Result<Duration> {
    let mut best = Duration::MAX;
    for _ in 0..RUNS {
        let start = Instant::now();
        let _kept_until_timed = work()?;
        best = best.min(start.elapsed());
    }
    Ok(best)
}

/// The time within which 99.99% of checks end, while another thread does `work`.
fn tail(
    limiter: &Limiter,
    keys: u64,
    work: impl Fn() -> io::Result<()> + Sync,
) -> Result<Duration> {
    let mut best = Duration::MAX;
    for _ in 0..RUNS {
        let mut times = Vec::new();
        thread::scope(|scope| {
            let other = scope.spawn(&work);
            while !other.is_finished() {
                let (key, start) = (fastrand::u64(..keys), Instant::now());
                // It takes the lock as any check does, and leaves the store as it is.
                let _ = black_box(limiter.check_cost(key, 0));
                times.push(start.elapsed());
            }
            other.join().expect("the work does not panic")
        })?;
        ensure!(!times.is_empty(), "no check ran beside the save");
        let rank = times.len() * 9999 / 10_000;
        best = best.min(*times.select_nth_unstable(rank).1);
    }
    Ok(best)
}
