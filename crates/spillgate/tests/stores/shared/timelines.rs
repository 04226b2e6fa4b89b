//! Holds a store's copy of the state machines to the Rust original, field for field.

use std::time::Duration;

use fastrand::Rng;
use futures_lite::future::zip;
use spillgate::{Algorithm, AsyncLimiter, Decision, Limit, Rate, Receipt, Refill, Request};

use crate::bed::{Bed, START, Waiter};

const DAY: u64 = 86_400_000_000;

/// `SPILLGATE_TIMELINES=100000` makes a longer search.
pub fn timeline_count() -> u64 {
    std::env::var("SPILLGATE_TIMELINES").map_or(2000, |count| count.parse().unwrap())
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

fn any_limit(random: &mut Rng, algorithm: Algorithm, period: u64) -> Limit {
    let count = match random.u8(..20) {
        0 => 0,
        1..14 => random.u64(1..12),
        _ => pick(random, &[300, 70_000, 999_999_937, Limit::MAX_COUNT]),
    };
    let mut limit = Limit::new(
        algorithm,
        Rate::new(count, Duration::from_micros(period)).unwrap(),
    );
    #[cfg(feature = "calendar")]
    if algorithm == Algorithm::FixedWindow && period > DAY && random.u8(..4) > 0 {
        let season = pick(random, &["day", "week", "month", "year"]);
        let zone = pick(random, &["UTC", "Europe/Berlin", "America/Santiago"]);
        return Limit::calendar(&format!("{count}/{season}"), zone).unwrap();
    }
    // Each option is refused by the algorithms that have no use for it.
    if random.bool() {
        limit = limit
            .with_burst(random.u64(1..=count * 3 + 1))
            .unwrap_or(limit);
        limit = limit
            .with_slots(pick(random, &[1, 2, 7, 10_000]))
            .unwrap_or(limit);
    }
    if random.bool() {
        limit = limit.with_refill(Refill::Interval).unwrap_or(limit);
    }
    limit
}

/// The same limits on both stores, with the same history.
struct Twins {
    beds: [Bed; 2],
    limiters: Vec<[AsyncLimiter; 2]>,
    receipts: Vec<(usize, u64, Receipt)>,
    /// The furthest that the clock has been.
    latest: Duration,
    history: Vec<String>,
}

#[derive(Clone, Copy, Debug)]
struct Want {
    limiter: usize,
    cost: u64,
    max_wait: Option<Duration>,
    bounded_queue: bool,
}

impl Twins {
    async fn new(url: &str) -> Self {
        Self {
            beds: [Bed::memory(), Bed::shared(url).await],
            limiters: Vec::new(),
            receipts: Vec::new(),
            latest: START,
            history: Vec::new(),
        }
    }

    fn begin(&mut self, seed: u64, limits: &[Limit]) {
        self.beds[0] = Bed::memory();
        let twins = |(index, limit): (usize, &Limit)| {
            self.beds.each_ref().map(|bed| {
                match bed.store.limiter(&format!("{seed}.{index}"), *limit) {
                    limiter if seed.is_multiple_of(3) => limiter.pausable(),
                    limiter => limiter,
                }
            })
        };
        self.limiters = limits.iter().enumerate().map(twins).collect();
        self.receipts.clear();
        self.history = vec![format!("seed {seed}: {limits:?}")];
        self.latest = START;
        self.set_time(START);
    }

    fn set_time(&mut self, time: Duration) {
        self.latest = self.latest.max(time);
        self.history
            .push(format!("at {:?}", time.checked_sub(START)));
        self.beds.iter().for_each(|bed| bed.clock.set(time));
    }

    fn request(&self, side: usize, want: &Want) -> Request<'_, AsyncLimiter> {
        // One key, so that sets are atomic on a cluster too.
        let request = self.limiters[want.limiter][side]
            .request("key")
            .cost(want.cost);
        match want.max_wait {
            Some(wait) if want.bounded_queue => request.max_delay(wait),
            Some(wait) => request.max_wait(wait),
            None => request,
        }
    }

    fn any_want(&self, random: &mut Rng, limiter: usize) -> Want {
        let limit = self.limiters[limiter][0].limit();
        let (capacity, period) = (limit.capacity(), limit.rate().period());
        let cost = match random.u8(..20) {
            0 => pick(random, &[0, capacity, capacity + 1, capacity * 3, u64::MAX]),
            1..10 => 1,
            _ => random.u64(0..=capacity / 2 + 1),
        };
        let max_wait = (random.u8(..3) == 0).then(|| period * random.u32(0..12) / 3);
        Want {
            limiter,
            cost,
            max_wait,
            bounded_queue: random.bool(),
        }
    }

    /// Runs the same calls on both sides, and returns the decisions that they agree on.
    async fn both(
        &mut self,
        what: String,
        run: impl AsyncFn(&Self, usize) -> Vec<Decision>,
    ) -> Vec<Decision> {
        let (expected, actual) = (run(self, 0).await, run(self, 1).await);
        self.history.push(what);
        assert_eq!(actual, expected, "after\n{}", self.history.join("\n"));
        expected
    }

    /// Several calls at once, which the shared store gathers into one.
    async fn check_each(&mut self, wants: &[Want]) {
        let decisions = self.both(format!("batch {wants:?}"), async |twins, side| {
            let requests: Vec<_> = wants.iter().map(|want| twins.request(side, want)).collect();
            AsyncLimiter::check_batch(&requests).await.unwrap()
        });
        let decisions = decisions.await;
        self.keep_receipts(wants, &decisions);
    }

    fn keep_receipts(&mut self, wants: &[Want], decisions: &[Decision]) {
        let charged =
            |(want, it): (&Want, &Decision)| Some((want.limiter, want.cost, it.receipt()?));
        self.receipts
            .extend(wants.iter().zip(decisions).filter_map(charged));
    }

    async fn any_call(&mut self, random: &mut Rng) {
        let limiter = random.usize(..self.limiters.len());
        let want = self.any_want(random, limiter);
        let (kind, pause) = (random.u8(..112), Duration::from_micros(random.u64(..3000)));
        let receipt = (!self.receipts.is_empty()).then(|| pick(random, &self.receipts));
        let set: Vec<_> = (0..self.limiters.len())
            .map(|limiter| self.any_want(random, limiter))
            .collect();
        match kind {
            0..30 => return self.check_each(&[want]).await,
            30..40 => {
                return self
                    .check_each(&[vec![want; random.usize(2..6)], set].concat())
                    .await;
            }
            40..44 => {
                let old = self.limiters[limiter][0].limit();
                let new = any_limit(
                    random,
                    old.algorithm(),
                    old.rate().period().as_micros() as u64,
                );
                // A store may forget what has drained at the old rate, so never slow a bucket down.
                let is_bucket = matches!(
                    old.algorithm(),
                    Algorithm::TokenBucket | Algorithm::LeakyBucket
                );
                let ticks = |limit: Limit| limit.to_string().contains("interval");
                let is_no_slower = new.rate().count() >= old.rate().count()
                    && ticks(new) == ticks(old)
                    && new.with_burst(1).is_ok();
                if !is_bucket || is_no_slower {
                    self.history.push(format!("limit {limiter} is {new:?}"));
                    self.limiters[limiter]
                        .iter()
                        .for_each(|twin| twin.set_limit(new));
                }
                return;
            }
            _ => {}
        }
        let what = format!("call {kind}: {want:?} {receipt:?} {set:?}");
        let decisions = self.both(what, async |twins, side| {
            let (request, limiter) = (twins.request(side, &want), &twins.limiters[limiter][side]);
            let requests: Vec<_> = set.iter().map(|want| twins.request(side, want)).collect();
            let mut decisions = Vec::new();
            match (kind, receipt) {
                (44..70, _) => {
                    let set = AsyncLimiter::check_all(&requests).await;
                    decisions.extend(set.iter().flat_map(|set| set.each()));
                }
                (70..75, _) => decisions.push(limiter.charge("key", want.cost).await.unwrap()),
                (75..80, _) => _ = limiter.refund("key", want.cost).await.unwrap(),
                (80..88, Some((limiter, cost, receipt))) => {
                    let request = twins.limiters[limiter][side]
                        .request("key")
                        .cost(cost.min(want.cost));
                    // A check in the same call meets the state that the refund has just changed.
                    let check = twins.limiters[limiter][side].check("key");
                    let (refund, check) = zip(request.refund(receipt), check).await;
                    decisions.push(refund.and(check).unwrap());
                }
                (88..90, _) => _ = limiter.reset("key").await.unwrap(),
                (90..94, _) => drop(Waiter::start(limiter, "key", request.wait()).await),
                (94..98, _) => {
                    let wait = async {
                        Ok(AsyncLimiter::wait_all(&requests)
                            .await
                            .map_or(Decision::default(), |set| set.overall()))
                    };
                    drop(Waiter::start(limiter, "key", wait).await);
                }
                // It is refused where the limiter is not pausable.
                (98..106, _) => _ = limiter.pause("key", want.max_wait.unwrap_or(pause)).await,
                (106..110, _) => {
                    if let Ok(estimate) = limiter.reserve("key", want.cost).await {
                        decisions.push(limiter.check("key").await.unwrap());
                        estimate.settle(set[0].cost).await.unwrap();
                    }
                }
                _ => {}
            }
            for want in &set {
                decisions.push(twins.request(side, want).peek().await.unwrap());
            }
            decisions
        });
        let decisions = decisions.await;
        self.keep_receipts(&set, if kind < 70 { &decisions } else { &[] });
    }

    fn any_move(&mut self, random: &mut Rng, period: u64) {
        let now = self.beds[0].clock.now();
        let step = match random.u8(..10) {
            0..3 => return,
            // No further than a store keeps what has expired.
            3 => {
                return self.set_time(
                    self.latest - Duration::from_micros(random.u64(..=period.min(1_000_000))),
                );
            }
            4 => period - now.as_micros() as u64 % period - random.u64(..2),
            5 => random.u64(..3),
            6 => random.u64(..period * 3 / 2),
            _ => random.u64(..period / 6),
        };
        self.set_time(now + Duration::from_micros(step));
    }
}

pub async fn generated_timelines_agree_with_memory(url: &str) {
    agree_with_memory(url, timeline_count()).await;
}

pub async fn agree_with_memory(url: &str, timelines: u64) {
    // Several timelines at once, to overlap their round trips.
    const WORKERS: u64 = 8;
    let local = tokio::task::LocalSet::new();
    let worker = |first: u64| {
        let url = url.to_owned();
        local.spawn_local(async move {
            let mut twins = Twins::new(&url).await;
            for seed in (first..timelines).step_by(WORKERS as usize) {
                let random = &mut Rng::with_seed(seed);
                let period = pick(random, &[1000, 1_000_003, 60_000_000, 31 * DAY, 366 * DAY]);
                let limits: Vec<_> = (0..random.usize(1..=3))
                    .map(|_| {
                        let algorithm = pick(random, &Algorithm::ALL);
                        let period = (period / random.u64(1..4)).max(1000);
                        any_limit(random, algorithm, period)
                    })
                    .collect();
                twins.begin(seed, &limits);
                for _ in 0..20 {
                    twins.any_move(random, period);
                    twins.any_call(random).await;
                }
            }
        })
    };
    for worker in (0..WORKERS).map(worker).collect::<Vec<_>>() {
        local.run_until(worker).await.unwrap();
    }
}

/// Long enough that a store must read and write its ledger in pieces.
pub async fn long_logs_agree_with_memory(url: &str) {
    let mut twins = Twins::new(url).await;
    for seed in 0..4 {
        let random = &mut Rng::with_seed(seed);
        let log = Limit::sliding_log(Rate::per_minute(pick(random, &[250, 400])));
        let counter = Limit::sliding_counter(Rate::per_minute(900))
            .with_slots(500)
            .unwrap();
        twins.begin(
            seed,
            &[log, counter, Limit::leaky_bucket(Rate::per_second(20))],
        );
        for _ in 0..1500 {
            twins.set_time(twins.latest + Duration::from_micros(random.u64(..300_000)));
            let want = |limiter| Want {
                limiter,
                cost: 1,
                max_wait: None,
                bounded_queue: false,
            };
            twins.check_each(&[want(0), want(1)]).await;
            if random.u8(..25) == 0 {
                twins.any_call(random).await;
            }
        }
    }
}
