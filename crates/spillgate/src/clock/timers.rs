//! Wakers, in order of their deadlines.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::thread;
use std::time::{Duration, Instant};

use crate::rate::micros;

/// The deadline, then the order of arrival.
pub(super) type TimerId = (u64, u64);

pub(super) struct Timers {
    time: Time,
    armed: Mutex<BTreeMap<TimerId, Waker>>,
    /// No deadline is sooner than this. It spares a manual clock the lock on most steps.
    soonest: AtomicU64,
    arrivals: AtomicU64,
    soonest_changed: Condvar,
}

enum Time {
    /// Monotonic, so that setting the system's clock neither cuts a sleep short nor extends it.
    Since(Instant),
    Manual(Arc<AtomicU64>),
}

impl Timers {
    fn new(time: Time) -> Arc<Self> {
        Arc::new(Self {
            time,
            armed: Mutex::default(),
            soonest: AtomicU64::new(u64::MAX),
            arrivals: AtomicU64::new(0),
            soonest_changed: Condvar::new(),
        })
    }

    /// Timers that fire when their owner calls [`Timers::fire_due`].
    pub fn manual(now: Arc<AtomicU64>) -> Arc<Self> {
        Self::new(Time::Manual(now))
    }

    /// Timers that a thread of their own fires, for the life of the process.
    pub fn on_thread(name: &str) -> Arc<Self> {
        let timers = Self::new(Time::Since(Instant::now()));
        let fired = timers.clone();
        let builder = thread::Builder::new().name(name.into());
        (builder.spawn(move || fired.fire_for_ever()))
            .expect("the system refused to start a timer thread");
        timers
    }

    fn fire_for_ever(&self) {
        loop {
            self.fire_due();
            let armed = self.lock();
            let soonest = self.soonest.load(Ordering::SeqCst);
            let pause = Duration::from_micros(soonest.saturating_sub(self.now()));
            drop(self.soonest_changed.wait_timeout(armed, pause));
        }
    }

    fn now(&self) -> u64 {
        match &self.time {
            Time::Since(start) => micros(start.elapsed()),
            Time::Manual(now) => now.load(Ordering::SeqCst),
        }
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<TimerId, Waker>> {
        self.armed.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn id_after(&self, delay: u64) -> TimerId {
        let arrival = self.arrivals.fetch_add(1, Ordering::Relaxed);
        (self.now() + delay, arrival)
    }

    /// Returns false, and arms nothing, if the deadline has come.
    pub fn arm(&self, id: TimerId, waker: &Waker) -> bool {
        let mut armed = self.lock();
        // Published before the time is read, so that a manual clock stepping meanwhile either
        // sees this deadline or is seen to have passed it.
        if self.soonest.fetch_min(id.0, Ordering::SeqCst) > id.0 {
            self.soonest_changed.notify_one();
        }
        if id.0 <= self.now() {
            return false;
        }
        let replaced = armed.insert(id, waker.clone());
        // Dropping a waker can drop a task, and with it another sleep.
        drop(armed);
        drop(replaced);
        true
    }

    pub fn disarm(&self, id: TimerId) {
        let removed = self.lock().remove(&id);
        drop(removed);
    }

    #[inline]
    pub fn fire_due(&self) {
        while self.soonest.load(Ordering::SeqCst) <= self.now() {
            if let Some(waker) = self.pop_due() {
                waker.wake();
            }
        }
    }

    fn pop_due(&self) -> Option<Waker> {
        let mut armed = self.lock();
        let first = armed
            .first_entry()
            .filter(|first| first.key().0 <= self.now());
        let due = first.map(|first| first.remove());
        let next = armed.first_key_value().map_or(u64::MAX, |(id, _)| id.0);
        self.soonest.store(next, Ordering::SeqCst);
        due
    }
}
