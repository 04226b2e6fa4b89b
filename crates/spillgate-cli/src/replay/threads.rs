//! Spreading independent jobs over the cores.

use std::panic::resume_unwind;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

pub fn available() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// Runs `job` for each of `0..count`, and returns the results in that order.
pub fn each<T: Send>(
    count: usize,
    job: impl Fn(usize) -> anyhow::Result<T> + Sync,
) -> anyhow::Result<Vec<T>> {
    let next = AtomicUsize::new(0);
    let work = || {
        let take = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&index| index < count);
        Vec::from_iter(std::iter::from_fn(take).map(|index| (index, job(index))))
    };
    let mut results = thread::scope(|scope| {
        let helpers = Vec::from_iter((1..count.min(available())).map(|_| scope.spawn(work)));
        let mut results = work();
        for helper in helpers {
            results.extend(helper.join().unwrap_or_else(|panic| resume_unwind(panic)));
        }
        results
    });
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// A panic is reported when its thread is joined, so poison can be ignored.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
