//! In-process checks, beside governor's keyed limiter.
//!
//! Arguments narrow the run to the rows whose label contains all of them.

use std::hash::Hash;
use std::hint::black_box;
use std::net::{IpAddr, Ipv4Addr};
use std::num::NonZeroU32;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use governor::{Quota, RateLimiter};
use spillgate::{Algorithm, Key, Limit, Limiter, MemoryStore, Rate};

use self::Traffic::{Admitted, Rejected};

const CHECKS_PER_ROUND: usize = 1_000_000;
const ROUNDS: usize = 5;
const BATCH: usize = 100;
const YEAR: Duration = Duration::from_secs(365 * 86_400);
pub const DAY: Duration = Duration::from_secs(86_400);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Traffic {
    /// Every hit stays live, so a sliding log only grows.
    Admitted,
    Rejected,
}

#[derive(Clone, Copy)]
struct Case {
    keys: usize,
    traffic: Traffic,
    threads: usize,
}

pub fn speed(filters: &[String]) -> Result<()> {
    println!("Nanoseconds per check; in brackets, times faster than governor at its defaults.\n");
    println!(
        "| Case | governor | governor, foldhash | {} | token-bucket batch |",
        Algorithm::ALL
            .map(|algorithm| algorithm.to_string())
            .join(" | ")
    );
    println!("|---|{}", "--:|".repeat(8));
    let case = |keys, traffic, threads| Case {
        keys,
        traffic,
        threads,
    };
    for keys in [1_000, 100_000, 5_000_000] {
        row(filters, "string", case(keys, Admitted, 1), string_key)?;
        row(filters, "string", case(keys, Rejected, 1), string_key)?;
        row(filters, "string", case(keys, Admitted, 2), string_key)?;
        row(filters, "integer", case(keys, Admitted, 1), scatter)?;
        row(filters, "address", case(keys, Admitted, 1), address_key)?;
    }
    row(filters, "address-text", case(100_000, Admitted, 1), |n| {
        address_key(n).to_string()
    })?;
    row(filters, "long-string", case(100_000, Admitted, 1), |n| {
        string_key(n).repeat(10)
    })?;
    for (traffic, threads) in [(Admitted, 1), (Admitted, 2), (Rejected, 1), (Rejected, 2)] {
        row(filters, "hot", case(1, traffic, threads), string_key)?;
    }
    Ok(())
}

/// Distinct for distinct inputs, and in no order.
fn scatter(n: usize) -> u64 {
    (n as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

pub fn string_key(n: usize) -> String {
    format!("key-{:016x}", scatter(n))
}

fn address_key(n: usize) -> IpAddr {
    Ipv4Addr::from_bits(scatter(n) as u32).into()
}

/// A limiter whose keys all stay live: a slow rate and a cap that is never reached.
pub fn roomy_limiter(algorithm: Algorithm, count: u64, period: Duration) -> Result<Limiter> {
    let store = MemoryStore::builder().max_bytes(1 << 30).build();
    Ok(store.limiter("bench", Limit::new(algorithm, Rate::new(count, period)?)))
}

pub fn quota(count: u64, period: Duration) -> Quota {
    let count = NonZeroU32::new(count as u32).expect("a count");
    Quota::with_period(period / count.get())
        .expect("a period")
        .allow_burst(count)
}

/// Decides a slice of keys, and returns how many were admitted.
type Contender<'a, K> = Box<dyn Fn(&[K]) -> usize + Sync + 'a>;

fn one_by_one<'a, K>(check: impl Fn(&K) -> bool + Sync + 'a) -> Contender<'a, K> {
    Box::new(move |keys| keys.iter().filter(|key| check(black_box(key))).count())
}

pub fn in_batches(limiter: &Limiter, keys: &[impl Key]) -> usize {
    let mut requests = Vec::with_capacity(BATCH);
    let allowed = keys.chunks(BATCH).map(|keys| {
        requests.clear();
        requests.extend(keys.iter().map(|key| limiter.request(key)));
        let decisions = Limiter::check_batch(&requests);
        decisions.iter().filter(|it| it.is_allowed()).count()
    });
    allowed.sum()
}

fn row<K>(filters: &[String], kind: &str, case: Case, key: impl Fn(usize) -> K) -> Result<()>
where
    K: Key + Hash + Eq + Clone + Send + Sync,
{
    let label = format!(
        "{} {kind} keys, {}, {}",
        case.keys,
        format!("{:?}", case.traffic).to_lowercase(),
        if case.threads == 1 {
            "one thread"
        } else {
            "two threads"
        },
    );
    if !filters.iter().all(|filter| label.contains(filter)) {
        return Ok(());
    }

    // Room for every check, or for the first alone.
    let (count, period) = match (case.traffic, case.keys) {
        (Admitted, 1) => (10_000_000, DAY / 24),
        (Admitted, 1_000) => (10_000, DAY),
        (Admitted, _) => (100, DAY),
        (Rejected, _) => (1, YEAR),
    };
    let governor = RateLimiter::keyed(quota(count, period));
    let hasher = foldhash::fast::RandomState::default();
    let fast_governor = RateLimiter::dashmap_with_hasher(quota(count, period), hasher);
    let mut limiters = Vec::new();
    for algorithm in Algorithm::ALL {
        limiters.push(roomy_limiter(algorithm, count, period)?);
    }
    let batched = roomy_limiter(Algorithm::TokenBucket, count, period)?;

    let mut contenders: Vec<Contender<'_, K>> = vec![
        one_by_one(|key| governor.check_key(key).is_ok()),
        one_by_one(|key| fast_governor.check_key(key).is_ok()),
    ];
    contenders.extend(
        limiters
            .iter()
            .map(|limiter| one_by_one(|key| limiter.check(key).is_allowed())),
    );
    contenders.push(Box::new(|keys| in_batches(&batched, keys)));

    let every_key: Vec<K> = (0..case.keys).map(&key).collect();
    for contender in &contenders {
        ensure!(
            contender(&every_key) == case.keys,
            "a fresh key was rejected"
        );
    }
    drop(every_key);

    // Contenders take turns in each round, so that a noisy moment does not fall on one alone. The
    // keys are laid out in the order of use, as they would be fresh from the network.
    let mut random = fastrand::Rng::with_seed(1);
    let mut times = vec![Vec::new(); contenders.len()];
    for _ in 0..ROUNDS {
        let keys: Vec<K> = (0..CHECKS_PER_ROUND)
            .map(|_| key(random.usize(..case.keys)))
            .collect();
        for (contender, times) in contenders.iter().zip(&mut times) {
            let start = Instant::now();
            let admitted: usize = thread::scope(|scope| {
                let shares = keys.chunks(keys.len() / case.threads);
                let threads: Vec<_> = shares
                    .map(|share| scope.spawn(|| contender(share)))
                    .collect();
                threads
                    .into_iter()
                    .map(|thread| thread.join().expect("no panic"))
                    .sum()
            });
            times.push(start.elapsed());
            let expected = if case.traffic == Rejected {
                0
            } else {
                keys.len()
            };
            ensure!(
                admitted == expected,
                "{label}: {admitted} admitted, not {expected}"
            );
        }
    }
    ensure!(
        limiters
            .iter()
            .all(|limiter| limiter.store().stats().evictions == 0),
        "keys were evicted"
    );

    let median = |times: &mut Vec<Duration>| {
        times.sort();
        times[ROUNDS / 2].as_nanos() as f64 / CHECKS_PER_ROUND as f64
    };
    let nanos: Vec<f64> = times.iter_mut().map(median).collect();
    let cells: Vec<_> = nanos[1..]
        .iter()
        .map(|time| format!("{time:.0} ({:.1}x)", nanos[0] / time))
        .collect();
    println!("| {label} | {:.0} | {} |", nanos[0], cells.join(" | "));
    Ok(())
}
