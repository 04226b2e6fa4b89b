//! A store on a manual clock.

use std::pin::Pin;
use std::time::Duration;

use futures_lite::future::poll_once;
use spillgate::{Algorithm, AsyncLimiter, Decision, Error, Limit, ManualClock, MemoryStore, Store};

/// 2027-01-01 00:00 UTC: a realistic time, and the start of any window that divides a day.
pub const START: Duration = Duration::from_secs(1_798_761_600);

pub struct Bed {
    pub store: Store,
    pub clock: ManualClock,
}

impl Bed {
    pub fn memory() -> Self {
        let clock = ManualClock::at(START);
        let store = MemoryStore::builder().clock(&clock).build().into();
        Self { store, clock }
    }

    /// In a namespace of its own, with remembered rejections off.
    #[cfg(feature = "_shared")]
    pub async fn shared(url: &str) -> Self {
        let clock = ManualClock::at(START);
        let builder = crate::shared::patient_builder()
            .clock(&clock)
            .remember_rejections(false);
        let store = builder.connect(url).await.unwrap();
        Self { store, clock }
    }

    pub fn limiter(&self, limit: Limit) -> AsyncLimiter {
        self.store.limiter("test", limit)
    }

    /// Sets the clock to this many seconds after [`START`].
    pub fn at(&self, seconds: f64) {
        self.clock.set(START + secs(seconds));
    }
}

pub fn secs(seconds: f64) -> Duration {
    Duration::from_micros((seconds * 1e6).round() as u64)
}

pub fn limit(algorithm: Algorithm, rate: &str) -> Limit {
    Limit::new(algorithm, rate.parse().unwrap())
}

/// Sends `count` requests of cost 1, and returns how many were admitted.
pub async fn admitted(limiter: &AsyncLimiter, key: &str, count: usize) -> usize {
    let mut admitted = 0;
    for _ in 0..count {
        admitted += usize::from(limiter.check(key).await.unwrap().is_allowed());
    }
    admitted
}

pub async fn remaining(limiter: &AsyncLimiter, key: &str) -> u64 {
    limiter.peek(key).await.unwrap().remaining()
}

/// A call to `wait` that has booked its turn, or has its answer already.
pub struct Waiter<'a> {
    future: Pin<Box<dyn Future<Output = Result<Decision, Error>> + 'a>>,
    answer: Option<Decision>,
}

impl<'a> Waiter<'a> {
    pub async fn start(
        limiter: &AsyncLimiter,
        key: &str,
        wait: impl Future<Output = Result<Decision, Error>> + 'a,
    ) -> Self {
        let mut waiter = Self {
            future: Box::pin(wait),
            answer: None,
        };
        waiter.answer().await;
        // A shared store answers one key's calls in order, so the booking is in after this.
        let _ = limiter.peek(key).await.unwrap();
        waiter.answer().await;
        waiter
    }

    /// The answer, once the waiter has had time for a few more trips to the store.
    pub async fn settled(&mut self, limiter: &AsyncLimiter, key: &str) -> Option<Decision> {
        for _ in 0..4 {
            self.answer().await;
            let _ = limiter.peek(key).await.unwrap();
        }
        self.answer().await
    }

    pub async fn answer(&mut self) -> Option<Decision> {
        if self.answer.is_none() {
            self.answer = poll_once(&mut self.future).await.map(Result::unwrap);
        }
        self.answer
    }
}
