//! A shared store serves any thread and any runtime, whatever becomes of the one that opened it.

use std::sync::mpsc;
use std::task::{Context, Waker};
use std::thread;
use std::time::{Duration, Instant};

use futures_lite::future::block_on;
use spillgate::Algorithm::*;
use spillgate::{AsyncLimiter, Decision, Error, ManualClock, Store};
use tokio::runtime::{Builder, Runtime};

use super::outages::{Stoppable, eventually, hasty_builder, until_healthy};
use super::patient_builder;
use crate::bed::{START, admitted, limit, secs};

/// Runs `test` outside any runtime, and fails where it would hang.
#[track_caller]
fn on_a_plain_thread<T: Send + 'static>(url: &str, test: fn(&str) -> T) -> T {
    let (url, (done, is_done)) = (url.to_owned(), mpsc::channel());
    thread::spawn(move || done.send(test(&url)));
    let outcome = is_done.recv_timeout(Duration::from_secs(50));
    outcome.expect("the test has failed or hangs")
}

fn single_threaded() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

fn with_a_worker() -> Runtime {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(1).enable_all().build().unwrap()
}

fn limiter_on(store: Result<Store, Error>) -> AsyncLimiter {
    (store.unwrap()).limiter("test", limit(SlidingLog, "1000/day"))
}

fn opened_on(runtime: &Runtime, url: &str) -> AsyncLimiter {
    limiter_on(runtime.block_on(patient_builder().connect(url)))
}

/// What remains, by the store's own word.
#[track_caller]
fn left(decision: Result<Decision, Error>) -> u64 {
    let decision = decision.unwrap();
    assert!(decision.is_allowed() && !decision.is_degraded());
    decision.remaining()
}

pub async fn another_runtime_is_served_while_the_first_idles(url: &str) {
    on_a_plain_thread(url, |url| {
        let (first, second) = (single_threaded(), single_threaded());
        let limiter = opened_on(&first, url);
        assert_eq!(left(first.block_on(limiter.check("a"))), 999);
        assert_eq!(left(second.block_on(limiter.check("a"))), 998);
        assert_eq!(left(first.block_on(limiter.check("a"))), 997);

        // A handle enters a single-threaded runtime, but does not run it.
        let (limiter, handle) = (opened_on(&first, url), first.handle().clone());
        let elsewhere = thread::spawn(move || handle.block_on(limiter.check("a")));
        assert_eq!(left(elsewhere.join().unwrap()), 999);
    });
}

pub async fn a_store_outlives_its_runtime(url: &str) {
    on_a_plain_thread(url, |url| {
        for first in [single_threaded(), with_a_worker()] {
            let limiter = opened_on(&first, url);
            assert_eq!(left(first.block_on(limiter.check("a"))), 999);
            drop(first);
            assert_eq!(left(single_threaded().block_on(limiter.check("a"))), 998);
        }
    });
}

pub async fn a_call_left_on_an_idle_runtime_holds_nobody_up(url: &str) {
    on_a_plain_thread(url, |url| {
        let first = single_threaded();
        let limiter = opened_on(&first, url);
        let mut queued = Box::pin(limiter.check("a"));
        let context = first.enter();
        let poll = (queued.as_mut()).poll(&mut Context::from_waker(Waker::noop()));
        assert!(poll.is_pending());
        drop(context);
        let second = left(limiter.check_blocking("a"));
        assert_eq!([left(block_on(queued)), second], [999, 998]);
    });
}

pub async fn leases_go_on_while_the_first_runtime_idles(url: &str) {
    on_a_plain_thread(url, |url| {
        let first = single_threaded();
        let exact = opened_on(&first, url);
        let leased = exact.clone().leased().unwrap();
        let stats = || exact.store().shared_stats().unwrap();
        // The check that makes the key busy asks for a lease, and the runtime stops before it is sent.
        while stats().lease_keys == 0 {
            assert_eq!(first.block_on(admitted(&leased, "a", 1)), 1);
        }
        single_threaded().block_on(eventually("a lease is used", async || {
            admitted(&leased, "a", 1).await == 1 && stats().leased > 0
        }));
    });
}

pub async fn a_slot_is_renewed_while_the_first_runtime_idles(url: &str) {
    on_a_plain_thread(url, |url| {
        let (first, clock) = (single_threaded(), ManualClock::at(START));
        let store = first.block_on(patient_builder().clock(&clock).connect(url));
        let store = store.unwrap();
        let one = store.concurrency("one", 1);
        let _slot = first.block_on(one.acquire("a")).unwrap().unwrap();
        let calls = || store.shared_stats().unwrap().calls;
        let before = calls();
        clock.advance(secs(11.0));
        single_threaded().block_on(eventually("it is renewed", async || calls() > before));
        assert_eq!(store.block_on(one.available("a")).unwrap(), 0);
        // Past the timeout of 30 s.
        clock.advance(secs(25.0));
        assert_eq!(store.block_on(one.available("a")).unwrap(), 0);
    });
}

pub async fn blocking_calls_need_no_runtime(url: &str) {
    on_a_plain_thread(url, |url| {
        let limiter = limiter_on(patient_builder().connect_blocking(url));
        let store = limiter.store();
        assert_eq!(left(limiter.check_blocking("a")), 999);
        assert_eq!(left(limiter.wait_blocking("a")), 998);
        let reservation = store.block_on(limiter.reserve("a", 500)).unwrap();
        assert_eq!(store.block_on(reservation.settle(98)).unwrap(), 900);

        let one = store.concurrency("one", 1);
        let slot = one.acquire_blocking("a").unwrap();
        assert!(slot.is_some() && one.acquire_blocking("a").unwrap().is_none());

        let leased = limiter.clone().leased().unwrap();
        (0..100).for_each(|_| _ = left(leased.check_blocking("a")));
        store.release_leases_blocking();
        assert_eq!(left(store.block_on(limiter.peek("a"))), 800);
        assert!(Store::connect_blocking("nothing://").is_err_and(|it| it.is_invalid()));
    });
}

pub async fn blocking_calls_work_within_the_stores_runtime(url: &str) {
    on_a_plain_thread(url, |url| {
        for runtime in [single_threaded(), with_a_worker()] {
            let limiter = opened_on(&runtime, url);
            let task = runtime.spawn(async move {
                let one = limiter.store().concurrency("one", 1);
                assert!(one.acquire_blocking("a").unwrap().is_some());
                // More than tokio lets a task receive without yielding.
                (0..300).map(|_| left(limiter.check_blocking("a"))).min()
            });
            assert_eq!(runtime.block_on(task).unwrap(), Some(700));
        }
    });
}

pub async fn any_executor_can_open_a_store_and_set_a_deadline(url: &str) {
    on_a_plain_thread(url, |url| {
        let limiter = limiter_on(block_on(patient_builder().connect(url)));
        let deadline = Instant::now() + Duration::from_secs(60);
        let check = Store::with_deadline(deadline, limiter.check("a"));
        assert_eq!(left(block_on(check)), 999);
    });
}

/// Its tasks are spawned there, so a call costs no hop to another thread.
pub async fn a_store_stays_on_the_runtime_that_uses_it(url: &str) {
    on_a_plain_thread(url, |url| {
        let runtime = single_threaded();
        let limiter = opened_on(&runtime, url);
        for _ in 0..3 {
            let _ = left(runtime.block_on(limiter.check("a")));
            let _context = runtime.enter();
            let mut check = Box::pin(limiter.check("a"));
            let before = runtime.metrics().num_alive_tasks();
            let _ = (check.as_mut()).poll(&mut Context::from_waker(Waker::noop()));
            assert_eq!(runtime.metrics().num_alive_tasks(), before + 1);
            let _ = left(runtime.block_on(check));
        }
    });
}

pub async fn an_outage_ends_though_the_first_runtime_idles(server: &impl Stoppable) {
    let url = server.url();
    server.freeze();
    let (first, limiter) = on_a_plain_thread(&url, |url| {
        let first = single_threaded();
        let limiter = limiter_on(first.block_on(hasty_builder().connect(url)));
        assert_eq!(first.block_on(admitted(&limiter, "a", 10)), 10);
        (first, limiter)
    });
    assert!(!limiter.store().is_ready());
    assert!(limiter.check("a").await.unwrap().is_degraded());
    server.thaw();
    until_healthy(limiter.store()).await;
    assert_eq!(left(limiter.check("a").await), 988);
    first.shutdown_background();
}
