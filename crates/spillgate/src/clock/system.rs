//! The system's wall clock, read at the price of the CPU's counter.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{SystemTime, UNIX_EPOCH};

use super::Timers;
use crate::rate::micros;

/// The counter is trusted for this long after each look at the system's clock. That keeps its
/// drift under a microsecond, and follows a clock that is set or a machine that was suspended.
const TRUSTED_MICROS: u64 = 1000;

pub(crate) struct SystemClock {
    counter: quanta::Clock,
    /// Microseconds per tick, times 2^64.
    scale: u64,
    trusted_ticks: u64,
    anchored_at: AtomicU64,
    /// Wall time less counter time, wrapping.
    offset: AtomicU64,
}

impl SystemClock {
    pub(super) fn get() -> &'static Self {
        static CLOCK: LazyLock<SystemClock> = LazyLock::new(|| {
            const TICKS: u64 = 1 << 40;
            let counter = quanta::Clock::new();
            let nanos = u128::from(counter.delta_as_nanos(0, TICKS).max(1));
            let trusted_ticks = (u128::from(TICKS * TRUSTED_MICROS * 1000) / nanos) as u64;
            SystemClock {
                scale: u64::try_from((nanos << 24) / 1000).unwrap_or(u64::MAX),
                trusted_ticks,
                anchored_at: AtomicU64::new(counter.raw().wrapping_sub(trusted_ticks)),
                offset: AtomicU64::new(0),
                counter,
            }
        });
        &CLOCK
    }

    #[inline(always)]
    pub(super) fn now(&self) -> u64 {
        let ticks = self.counter.raw();
        if ticks.wrapping_sub(self.anchored_at.load(Ordering::Acquire)) >= self.trusted_ticks {
            return self.anchor();
        }
        self.counter_micros(ticks)
            .wrapping_add(self.offset.load(Ordering::Relaxed))
    }

    #[cfg(feature = "_shared")]
    #[inline(always)]
    pub(super) fn monotonic(&self) -> u64 {
        self.counter_micros(self.counter.raw())
    }

    #[inline(always)]
    fn counter_micros(&self, ticks: u64) -> u64 {
        ((u128::from(ticks) * u128::from(self.scale)) >> 64) as u64
    }

    #[cold]
    fn anchor(&self) -> u64 {
        let before = self.counter.raw();
        let wall = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .map_or(0, micros);
        let after = self.counter.raw();
        // A thread that was interrupted between the readings would spoil the offset.
        if self.counter_micros(after.wrapping_sub(before)) < 2 {
            self.offset.store(
                wall.wrapping_sub(self.counter_micros(after)),
                Ordering::Relaxed,
            );
            self.anchored_at.store(after, Ordering::Release);
        }
        wall
    }
}

pub(super) fn sleeper_timers() -> &'static Arc<Timers> {
    static TIMERS: LazyLock<Arc<Timers>> = LazyLock::new(|| Timers::on_thread("spillgate-timer"));
    &TIMERS
}

pub(super) fn chore_timers() -> &'static Arc<Timers> {
    static TIMERS: LazyLock<Arc<Timers>> = LazyLock::new(|| Timers::on_thread("spillgate-sweep"));
    &TIMERS
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn follows_the_system_clock() {
        let wall = || micros(SystemTime::now().duration_since(UNIX_EPOCH).unwrap());
        let clock = SystemClock::get();
        let readings = 100_000;
        let close = |_: &usize| {
            let (before, now, after) = (wall(), clock.now(), wall());
            (before - 50..=after + 50).contains(&now)
        };
        // Not every one: the machine's clock may be set while this runs.
        assert!((0..readings).filter(close).count() > readings * 9 / 10);
    }
}
