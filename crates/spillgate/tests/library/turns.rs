//! Seeded timelines of waiters that come and go, judged by the times at which requests go ahead.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use fastrand::Rng;
use spillgate::Algorithm::{self, *};
use spillgate::{Decisions, Error, Limiter, ManualClock, MemoryStore};

use crate::model::Definition;

struct Waiter<'a> {
    future: Pin<Box<dyn Future<Output = Result<Decisions, Error>> + 'a>>,
    arrival: u128,
    /// The limits that it needs, and its cost under each.
    costs: Vec<(usize, u64)>,
    number: usize,
}

/// Returns, for each limit, who went ahead, when and at what cost, in order of time.
fn run(
    random: &mut Rng,
    limiters: &[Limiter],
    clock: &ManualClock,
) -> Vec<Vec<(usize, u128, u128)>> {
    let mut gone = vec![Vec::new(); limiters.len()];
    let mut waiters: Vec<Waiter<'_>> = Vec::new();
    for number in 0.. {
        if number < 80 {
            let mut costs: Vec<_> = (limiters.iter().enumerate())
                .map(|(index, limiter)| (index, random.u64(1..=limiter.limit().capacity())))
                .collect();
            random.shuffle(&mut costs);
            costs.truncate(random.usize(1..=limiters.len()));
            let max_wait = Duration::from_micros(random.u64(..4) * 4000);
            let request = |&(index, cost): &(usize, u64)| {
                limiters[index].request(()).cost(cost).max_wait(max_wait)
            };
            let requests: Vec<_> = costs.iter().map(request).collect();
            let future = Box::pin(async move { Limiter::wait_all(&requests).await });
            waiters.push(Waiter {
                future,
                arrival: clock.now().as_micros(),
                costs,
                number,
            });
        } else if waiters.is_empty() {
            break;
        }
        waiters.retain_mut(|waiter| {
            let Poll::Ready(set) = waiter
                .future
                .as_mut()
                .poll(&mut Context::from_waker(Waker::noop()))
            else {
                return true;
            };
            let decision = set.unwrap().overall();
            let turn = waiter.arrival + decision.delay().as_micros();
            assert!(turn <= clock.now().as_micros());
            for (index, cost) in waiter.costs.iter().filter(|_| decision.is_allowed()) {
                gone[*index].push((waiter.number, turn, u128::from(*cost)));
            }
            false
        });
        if !waiters.is_empty() && random.u8(..4) == 0 {
            let last = waiters.len() - 1;
            waiters.remove(if random.bool() {
                last
            } else {
                random.usize(..=last)
            });
        }
        clock.advance(Duration::from_micros(random.u64(..3) * random.u64(..700)));
    }
    gone.iter_mut()
        .for_each(|gone| gone.sort_by_key(|(number, time, _)| (*time, *number)));
    gone
}

#[test]
fn the_limits_hold_for_the_times_at_which_requests_go_ahead() {
    for seed in 0..3000 {
        let random = &mut Rng::with_seed(seed);
        let clock = ManualClock::new();
        let store = MemoryStore::builder().clock(&clock).build();
        let (models, limiters): (Vec<_>, Vec<_>) = (0..random.usize(1..=3))
            .map(|index| {
                // Only the first may be leaky.
                let algorithm = Algorithm::ALL[random.usize(..if index == 0 { 5 } else { 4 })];
                let (count, period) = (random.u64(1..8), random.u64(1000..3000));
                let (model, limit) = Definition::any(random, algorithm, count, period);
                (model, store.limiter(&index.to_string(), limit))
            })
            .unzip();

        for (mut model, gone) in models.into_iter().zip(run(random, &limiters, &clock)) {
            let context = format!("seed {seed}: {model:?} {gone:?}");
            assert!(!gone.is_empty() || limiters.len() > 1, "{context}");
            if limiters.len() == 1 {
                assert!(
                    gone.is_sorted_by_key(|(number, ..)| *number),
                    "out of order: {context}"
                );
            }
            // A counter promises the log's bound; which hits share a slot depends on who left.
            if model.algorithm == SlidingCounter {
                model.algorithm = SlidingLog;
            }
            let hits: Vec<_> = gone.iter().map(|(_, time, cost)| (*time, *cost)).collect();
            for (index, (time, cost)) in hits.iter().enumerate() {
                let level = model.level(&hits[..index], *time);
                let fits = match model.algorithm {
                    // Turns are rounded up to a microsecond.
                    LeakyBucket => level < model.count,
                    _ => level + cost * model.period <= model.capacity * model.period,
                };
                assert!(fits, "hit {index} of {context}");
            }
        }
    }
}
