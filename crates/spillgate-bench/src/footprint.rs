//! Memory per key and the longest pause of a check, beside governor. Linux only.
//!
//! Each measurement has a process of its own, so that none inherits another's freed memory.

use std::hint::black_box;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use governor::RateLimiter;
use spillgate::{Algorithm, Limit, Limiter, Rate};

use crate::library::{DAY, quota, roomy_limiter, string_key};

const KEYS: usize = 5_000_000;
/// Twice what the default cap holds.
const FLOOD: usize = 16_000_000;
const RUNS: usize = 3;

pub fn run(arguments: &[String]) -> Result<()> {
    if let [subject] = arguments {
        return measure(subject);
    }
    println!("{KEYS} string keys with one hit each; the best of {RUNS} runs.\n");
    println!("| Limiter | Resident bytes per key | Longest check | Shorter than governor's |");
    println!("|---|--:|--:|--:|");
    let mut subjects = vec!["governor".to_owned()];
    subjects.extend(Algorithm::ALL.map(|algorithm| algorithm.to_string()));
    subjects.push("flood".to_owned());
    let mut governors_pause = None;
    for subject in subjects {
        let (mut bytes, mut pause) = (f64::MAX, f64::MAX);
        for _ in 0..RUNS {
            let output = Command::new(env::current_exe()?)
                .args(["footprint", &subject])
                .output()?;
            ensure!(
                output.status.success(),
                "{}",
                String::from_utf8_lossy(&output.stderr)
            );
            let output = String::from_utf8(output.stdout)?;
            let (per_key, longest) = output.trim().split_once(' ').context("no figures")?;
            (bytes, pause) = (bytes.min(per_key.parse()?), pause.min(longest.parse()?));
        }
        let ratio = *governors_pause.get_or_insert(pause) / pause;
        println!("| {subject} | {bytes:.1} | {pause:.2} ms | {ratio:.0}x |");
    }
    Ok(())
}

/// Prints bytes per key held, and the longest check in milliseconds.
fn measure(subject: &str) -> Result<()> {
    let before = resident_bytes()?;
    let (keys, longest, after) = if subject == "governor" {
        let governor = RateLimiter::keyed(quota(10, DAY));
        let longest = fill(KEYS, |key| governor.check_key(key).is_ok())?;
        (governor.len(), longest, resident_bytes()?)
    } else {
        let (limiter, keys) = match subject {
            "flood" => (Limiter::new(Limit::token_bucket(Rate::per_day(10))), FLOOD),
            algorithm => (roomy_limiter(algorithm.parse()?, 10, DAY)?, KEYS),
        };
        let longest = fill(keys, |key| limiter.check(key).is_allowed())?;
        let stats = limiter.store().stats();
        ensure!((stats.evictions > 0) == (keys == FLOOD), "{stats:?}");
        (stats.keys, longest, resident_bytes()?)
    };
    println!(
        "{} {}",
        (after - before) as f64 / keys as f64,
        longest.as_secs_f64() * 1e3
    );
    Ok(())
}

fn fill(keys: usize, check: impl Fn(&String) -> bool) -> Result<Duration> {
    let mut longest = Duration::ZERO;
    for key in (0..keys).map(string_key) {
        let start = Instant::now();
        ensure!(check(black_box(&key)), "a fresh key was rejected");
        longest = longest.max(start.elapsed());
    }
    Ok(longest)
}

fn resident_bytes() -> Result<usize> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("VmRSS:"))
        .context("no VmRSS")?;
    Ok(line.trim().trim_end_matches(" kB").parse::<usize>()? << 10)
}
