use std::any::Any;
use std::fmt;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::Timers;
use crate::algorithm::LATEST;
use crate::rate::micros;

/// A clock that moves only when told to, for tests. Moving it wakes the waiters whose turn has
/// come. Clones show the same time.
///
/// ```
/// # use std::time::Duration;
/// # use spillgate::{Limit, Limiter, ManualClock, Rate};
/// let clock = ManualClock::new();
/// let limiter = Limiter::with_clock(Limit::sliding_log(Rate::per_minute(1)), &clock);
/// assert!(limiter.check("alice").is_allowed());
/// assert!(!limiter.check("alice").is_allowed());
/// clock.advance(Duration::from_secs(60));
/// assert!(limiter.check("alice").is_allowed());
/// ```
#[derive(Clone)]
pub struct ManualClock {
    now: Arc<AtomicU64>,
    wall_ahead: Arc<AtomicI64>,
    timers: Arc<Timers>,
    attached: Arc<OnceLock<Box<dyn Any + Send + Sync>>>,
}

impl ManualClock {
    /// A clock at the Unix epoch, where every fixed window starts.
    pub fn new() -> Self {
        Self::at(Duration::ZERO)
    }

    /// A clock at this time since the Unix epoch.
    pub fn at(since_epoch: Duration) -> Self {
        let now = Arc::new(AtomicU64::new(micros(since_epoch).min(LATEST)));
        let timers = Timers::manual(now.clone());
        Self {
            now,
            wall_ahead: Arc::default(),
            timers,
            attached: Arc::default(),
        }
    }

    /// The time since the Unix epoch, in whole microseconds.
    pub fn now(&self) -> Duration {
        Duration::from_micros(self.micros())
    }

    /// Moves the clock forward.
    pub fn advance(&self, by: Duration) {
        let later = |now: u64| Some(now.saturating_add(micros(by)).min(LATEST));
        let _ = self
            .now
            .fetch_update(Ordering::SeqCst, Ordering::SeqCst, later);
        self.timers.fire_due();
    }

    /// Moves the clock, in either direction, to this time since the Unix epoch.
    #[inline]
    pub fn set(&self, since_epoch: Duration) {
        self.now
            .store(micros(since_epoch).min(LATEST), Ordering::SeqCst);
        self.timers.fire_due();
    }

    /// For our own tests: sets the wall clock, as an administrator would. No time passes, and
    /// [`now`](Self::now) stays as it is.
    #[doc(hidden)]
    pub fn set_wall(&self, since_epoch: Duration) {
        let ahead = micros(since_epoch).min(LATEST) as i64 - self.micros() as i64;
        self.wall_ahead.store(ahead, Ordering::SeqCst);
    }

    #[inline(always)]
    pub(super) fn wall_ahead(&self) -> i64 {
        self.wall_ahead.load(Ordering::Acquire)
    }

    #[inline(always)]
    pub(super) fn micros(&self) -> u64 {
        self.now.load(Ordering::Acquire)
    }

    pub(super) fn timers(&self) -> &Arc<Timers> {
        &self.timers
    }

    /// What the limiters keep for each clock, as they keep a static for the system's.
    pub(crate) fn attached<T: Any + Send + Sync + Default>(&self) -> &T {
        let attached = self.attached.get_or_init(|| Box::new(T::default()));
        attached.downcast_ref().expect("only one type is attached")
    }
}

impl Default for ManualClock {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for ManualClock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ManualClock").field(&self.now()).finish()
    }
}
