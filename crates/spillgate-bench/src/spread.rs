//! The sliding algorithms on traffic whose hits are spread over the period, beside governor.
//!
//! Arguments narrow the run to the rows whose label contains all of them. An argument that is the
//! name of a column narrows it to that column.

use std::hint::black_box;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fastrand::Rng;
use governor::RateLimiter;
use spillgate::{Algorithm, AsyncLimiter};

use self::Shape::{Bursts, Even, Zipf};
use crate::library::{in_batches, quota, roomy_limiter, string_key};
use crate::load::median;

const ROUNDS: usize = 5;
const CHECKS_PER_ROUND: usize = 1_000_000;
/// Enough to admit every check.
const COUNT: u64 = 1_000_000;
const COLUMNS: [&str; 4] = ["sliding-counter", "sliding-log", "async", "batch"];

#[derive(Clone, Copy, Debug)]
enum Shape {
    /// Every key comes equally often, in random order.
    Even,
    /// The nth key comes about 1/n as often as the first.
    Zipf,
    /// A client makes from 1 to 100 requests, most often a few, and falls silent for some periods.
    Bursts,
}

/// The shape, the keys, the threads, and the period in milliseconds. A benchmark is far faster than
/// real clients, so a short period gives each key as many live hits as a minute gives them.
const ROWS: [(Shape, usize, usize, u64); 13] = [
    (Even, 1_000, 1, 1),
    (Even, 1_000, 1, 8),
    (Even, 100_000, 1, 50),
    (Even, 100_000, 1, 150),
    (Even, 100_000, 1, 2000),
    (Even, 2_000_000, 1, 2000),
    (Even, 2_000_000, 1, 6000),
    (Even, 1_000, 2, 1),
    (Even, 100_000, 2, 40),
    (Zipf, 100_000, 1, 25),
    (Zipf, 2_000_000, 1, 500),
    (Bursts, 100_000, 1, 10),
    (Bursts, 1_000_000, 1, 150),
];

/// Decides some keys, and returns how many were allowed.
type Contender<'a> = &'a (dyn Fn(&[String]) -> usize + Sync);

pub fn run(arguments: &[String]) -> Result<()> {
    let (columns, filters): (Vec<_>, Vec<_>) =
        (arguments.iter().map(String::as_str)).partition(|it| COLUMNS.contains(it));
    let columns = if columns.is_empty() {
        COLUMNS.to_vec()
    } else {
        columns
    };
    println!("Nanoseconds per check; in brackets, times faster than governor at its defaults.\n");
    println!(
        "| Traffic | Hits per key and period | governor | {} |\n|---|{}",
        columns.join(" | "),
        "--:|".repeat(columns.len() + 2)
    );
    for (shape, keys, threads, millis) in ROWS {
        let on = ["one thread", "two threads"][threads - 1];
        let label = format!("{shape:?}, {keys} keys, {millis} ms, {on}").to_lowercase();
        if !filters.iter().all(|filter| label.contains(filter)) {
            continue;
        }
        let (draws, period) = (draws(shape, keys), Duration::from_millis(millis));
        let mut times = Vec::new();
        for column in &columns {
            times.push(beside_governor(column, &draws, period, threads)?);
        }
        let hits = period.as_nanos() as f64 / times[0].1 / keys as f64;
        let governor = median(times.iter().map(|(governor, _)| *governor).collect());
        let cells = (times.iter()).map(|(peer, own)| format!("{own:.0} ({:.1}x)", peer / own));
        let cells = Vec::from_iter(cells).join(" | ");
        println!("| {label} | {hits:.0} | {governor:.0} | {cells} |");
    }
    Ok(())
}

/// The keys in the order of use, as they would be fresh from the network. A run goes round them.
fn draws(shape: Shape, keys: usize) -> Vec<String> {
    let mut random = Rng::with_seed(1);
    let count = CHECKS_PER_ROUND.max(4 * keys);
    let mut timed: Vec<(f64, usize)> = Vec::new();
    for index in 0..count {
        match shape {
            Even => timed.push((random.f64(), index % keys)),
            Zipf => timed.push((random.f64(), (keys as f64).powf(random.f64()) as usize)),
            Bursts if timed.len() < count => {
                let (start, key) = (random.f64(), index % keys);
                let requests = 100f64.powf(random.f64().powi(2)) as usize;
                timed.extend((0..requests).map(|_| ((start + random.f64() / 8.0) % 1.0, key)));
            }
            Bursts => break,
        }
    }
    timed.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
    Vec::from_iter(timed[..count].iter().map(|(_, key)| string_key(*key)))
}

/// Nanoseconds per check: governor's, and ours.
fn beside_governor(
    column: &str,
    draws: &[String],
    period: Duration,
    threads: usize,
) -> Result<(f64, f64)> {
    let algorithm = column.parse().unwrap_or(Algorithm::SlidingCounter);
    let limiter = roomy_limiter(algorithm, COUNT, period)?;
    let asynchronous = AsyncLimiter::from(limiter.clone());
    let own: Contender<'_> = match column {
        "async" => &|keys| allowed(keys, |key| is_allowed_at_once(&asynchronous, key)),
        "batch" => &|keys| in_batches(&limiter, keys),
        _ => &|keys| allowed(keys, |key| limiter.check(key).is_allowed()),
    };
    let governor = RateLimiter::keyed(quota(COUNT, period));
    let peer: Contender<'_> = &|keys| allowed(keys, |key| governor.check_key(key).is_ok());

    let mut rounds = draws.chunks(CHECKS_PER_ROUND).cycle();
    let mut time = |contender, warm_up: Duration| {
        let start = Instant::now();
        for _ in 0..draws.len() / CHECKS_PER_ROUND {
            round(contender, rounds.next().unwrap_or_default(), threads)?;
        }
        while start.elapsed() < warm_up {
            round(contender, rounds.next().unwrap_or_default(), threads)?;
        }
        let times = (rounds.by_ref().take(ROUNDS)).map(|keys| round(contender, keys, threads));
        anyhow::Ok(median(times.collect::<Result<_>>()?))
    };
    // Our hits would expire while governor had its turn, so it runs before and after instead.
    let before = time(peer, Duration::ZERO)?;
    let ours = time(own, period * 5 / 4)?;
    let after = time(peer, Duration::ZERO)?;
    ensure!(limiter.store().stats().evictions == 0, "keys were evicted");
    Ok((before.midpoint(after), ours))
}

fn round(contender: Contender<'_>, keys: &[String], threads: usize) -> Result<f64> {
    let start = Instant::now();
    let allowed: usize = thread::scope(|scope| {
        let mut shares = keys.chunks(keys.len() / threads);
        let own_share = shares.next().unwrap_or_default();
        let others = Vec::from_iter(shares.map(|share| scope.spawn(|| contender(share))));
        let others = others.into_iter().map(|it| it.join().expect("no panic"));
        contender(own_share) + others.sum::<usize>()
    });
    // Governor rejects a check whose thread was kept waiting for longer than the period.
    ensure!(allowed > keys.len() - 100, "checks were rejected");
    Ok(start.elapsed().as_nanos() as f64 / keys.len() as f64)
}

fn allowed(keys: &[String], check: impl Fn(&String) -> bool) -> usize {
    keys.iter().filter(|key| check(black_box(key))).count()
}

fn is_allowed_at_once(limiter: &AsyncLimiter, key: &str) -> bool {
    let check = pin!(limiter.check(key)).poll(&mut Context::from_waker(Waker::noop()));
    matches!(check, Poll::Ready(Ok(decision)) if decision.is_allowed())
}
