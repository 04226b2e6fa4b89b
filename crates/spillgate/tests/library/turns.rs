//! Seeded timelines of waiters that come and go, judged by the times at which requests go ahead.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake};
use std::time::Duration;

use fastrand::Rng;
use spillgate::Algorithm::{self, *};
use spillgate::{Decision, Limit, Limiter, ManualClock, MemoryStore, Request};

use crate::model::Definition;

/// The number of whoever booked a turn, and waited for it elsewhere.
const STRANGER: usize = usize::MAX;

/// A waiting call that, like a task, is polled only when it has been woken.
pub struct Wait<'a> {
    future: Pin<Box<dyn Future<Output = Decision> + 'a>>,
    is_woken: Arc<Flag>,
}

struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

impl<'a> Wait<'a> {
    pub fn on(requests: Vec<Request<'a>>) -> Self {
        Self {
            future: Box::pin(async move { Limiter::wait_all(&requests).await.unwrap().overall() }),
            is_woken: Arc::new(Flag(true.into())),
        }
    }

    pub fn answer(&mut self) -> Option<Decision> {
        while self.is_woken.0.swap(false, Relaxed) {
            let waker = self.is_woken.clone().into();
            if let Poll::Ready(decision) =
                self.future.as_mut().poll(&mut Context::from_waker(&waker))
            {
                return Some(decision);
            }
        }
        None
    }
}

struct Waiter<'a> {
    wait: Wait<'a>,
    arrival: u128,
    /// The limits that it needs, and its cost under each.
    costs: Vec<(usize, u64)>,
    number: usize,
    max_wait: Duration,
}

/// Returns, for each limit, who went ahead, when and at what cost, in order of time. At some
/// point the limiters get their `raised` limits.
fn run(
    random: &mut Rng,
    limiters: &[Limiter],
    raised: &[Limit],
    clock: &ManualClock,
) -> Vec<Vec<(usize, u128, u128)>> {
    let mut gone = vec![Vec::new(); limiters.len()];
    let mut waiters: Vec<Waiter<'_>> = Vec::new();
    // Some timelines have long lines, and some have turns that another node might have booked.
    let (arrivals, patience) = if random.u8(..16) == 0 {
        (120, 50_000)
    } else {
        (80, 4000)
    };
    let (one_in_leaves, has_strangers) = (random.u8(2..6), random.bool());
    // A stranger is not told of a raise, so its turn would be out of step.
    let raise_at = if has_strangers {
        0
    } else {
        random.usize(..arrivals)
    };
    let dearest = [1, 3, u64::MAX][random.usize(..3)];
    let mut last_step = 0;
    for number in 0.. {
        if number == raise_at {
            // A bucket that nobody waits for applies a new rate from its last write.
            limiters
                .iter()
                .for_each(|limiter| _ = limiter.refund((), 0));
            (limiters.iter().zip(raised)).for_each(|(limiter, limit)| limiter.set_limit(*limit));
        }
        if number < arrivals {
            let mut costs: Vec<_> = (limiters.iter().enumerate())
                .map(|(index, limiter)| {
                    (
                        index,
                        random.u64(1..=limiter.limit().capacity().min(dearest)),
                    )
                })
                .collect();
            random.shuffle(&mut costs);
            costs.truncate(random.usize(1..=limiters.len()));
            let max_wait = Duration::from_micros(random.u64(..4) * patience);
            let request = |&(index, cost): &(usize, u64)| {
                limiters[index].request(()).cost(cost).max_wait(max_wait)
            };
            let requests: Vec<_> = costs.iter().map(request).collect();
            let arrival = clock.now().as_micros();
            if has_strangers && random.u8(..6) == 0 {
                let decision = Limiter::check_all(&requests).unwrap().overall();
                let turn = arrival + decision.delay().as_micros();
                for (index, cost) in costs.iter().filter(|_| decision.is_allowed()) {
                    gone[*index].push((STRANGER, turn, u128::from(*cost)));
                }
            } else {
                waiters.push(Waiter {
                    wait: Wait::on(requests),
                    arrival,
                    costs,
                    number,
                    max_wait,
                });
            }
        } else if waiters.is_empty() {
            break;
        }
        waiters.retain_mut(|waiter| {
            let Some(decision) = waiter.wait.answer() else {
                return true;
            };
            let turn = waiter.arrival + decision.delay().as_micros();
            let is_on_time = (last_step..=clock.now().as_micros()).contains(&turn);
            // One that has to book again after a raise can then miss its deadline.
            assert!(is_on_time || !decision.is_allowed() && raise_at > 0);
            assert!(decision.delay() <= waiter.max_wait);
            for (index, cost) in waiter.costs.iter().filter(|_| decision.is_allowed()) {
                gone[*index].push((waiter.number, turn, u128::from(*cost)));
            }
            false
        });
        if !waiters.is_empty() && random.u8(..one_in_leaves) == 0 {
            let last = waiters.len() - 1;
            waiters.remove([0, last, random.usize(..=last)][random.usize(..3)]);
        }
        last_step = clock.now().as_micros();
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
        let (models, limiters, raised): (Vec<_>, Vec<_>, Vec<_>) = (0..random.usize(1..=3))
            .map(|index| {
                // Only the first may be leaky.
                let algorithm = Algorithm::ALL[random.usize(..if index == 0 { 5 } else { 4 })];
                let (count, period) = (random.u64(1..8), random.u64(1000..3000));
                let more = random.u64(..3) * random.u64(..4);
                let (_, first) = Definition::any(&mut random.clone(), algorithm, count, period);
                let (mut model, limit) = Definition::any(random, algorithm, count + more, period);
                let burst = limit.capacity().max(first.capacity());
                model.capacity = burst.into();
                let raised = limit.with_burst(burst).unwrap_or(limit);
                (model, store.limiter(&index.to_string(), first), raised)
            })
            .collect();

        let firsts = Vec::from_iter(limiters.iter().map(Limiter::limit));
        let gone = run(random, &limiters, &raised, &clock);
        for (place, (mut model, gone)) in models.into_iter().zip(gone).enumerate() {
            let (first, raised) = (firsts[place], &raised[place]);
            let context = format!("seed {seed}: {model:?} {gone:?}");
            assert!(!gone.is_empty() || limiters.len() > 1, "{context}");
            if limiters.len() == 1 {
                let waiters = gone.iter().map(|it| it.0).filter(|it| *it != STRANGER);
                assert!(waiters.is_sorted(), "out of order: {context}");
            }
            // A counter promises the log's bound; which hits share a slot depends on who left.
            if model.algorithm == SlidingCounter {
                model.algorithm = SlidingLog;
            }
            // A turn that a raise brings forward is rounded as a leaky bucket's is.
            let is_smooth = *raised
                == Limit::new(TokenBucket, raised.rate())
                    .with_burst(raised.capacity())
                    .unwrap();
            let rounding = if is_smooth && first != *raised {
                model.count - 1
            } else {
                0
            };
            let hits: Vec<_> = gone.iter().map(|(_, time, cost)| (*time, *cost)).collect();
            for (index, (time, cost)) in hits.iter().enumerate() {
                let level = model.level(&hits[..index], *time);
                let fits = match model.algorithm {
                    // Turns are rounded up to a microsecond.
                    LeakyBucket => level < model.count,
                    _ => level + cost * model.period <= model.capacity * model.period + rounding,
                };
                assert!(fits, "hit {index} of {context}");
            }
        }
    }
}
