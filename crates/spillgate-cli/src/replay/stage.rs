//! The store that a replay runs on.

use std::time::Duration;

use anyhow::ensure;
use spillgate::{ManualClock, MemoryStore};

use super::traffic::Traffic;

/// A store on a manual clock, with room for all that the traffic can put in it.
pub struct Stage {
    clock: ManualClock,
    now: u64,
    pub store: MemoryStore,
    empty_bytes: usize,
    decided: u64,
    next_inspection: u64,
    /// The most that the store has been seen to hold, beyond what it takes when empty.
    peak_bytes: usize,
}

impl Stage {
    /// A store evicts at its cap, and cuts short any one key's log at a quarter of it. Either would
    /// change decisions, so the cap is far above what `charges` charges can take. It costs nothing
    /// until it is used.
    pub fn new(traffic: &Traffic, charges: u64) -> Self {
        const BYTES_PER_CHARGE: u64 = 512;
        let cap = charges.saturating_mul(BYTES_PER_CHARGE).max(1 << 30);
        Self::capped(traffic.timeline.first, cap.try_into().unwrap_or(usize::MAX))
    }

    fn capped(now: u64, max_bytes: usize) -> Self {
        let clock = ManualClock::at(Duration::from_micros(now));
        let store = MemoryStore::builder()
            .max_bytes(max_bytes)
            .clock(&clock)
            // So that the same log gives the same report.
            .seed(0)
            .build();
        Self {
            clock,
            now,
            empty_bytes: store.stats().bytes,
            store,
            peak_bytes: 0,
            decided: 0,
            next_inspection: 0,
        }
    }

    pub fn set_time(&mut self, time: u64) {
        if std::mem::replace(&mut self.now, time) != time {
            self.clock.set(Duration::from_micros(time));
        }
    }

    /// Counts a decision, and inspects after each of the first few and then ever more rarely.
    #[inline]
    pub fn count(&mut self) -> anyhow::Result<()> {
        self.decided += 1;
        if self.decided < self.next_inspection {
            return Ok(());
        }
        self.next_inspection = self.decided + self.decided / 1024;
        self.inspect()
    }

    /// The most bytes that the store held.
    pub fn finish(mut self) -> anyhow::Result<usize> {
        self.inspect().map(|()| self.peak_bytes)
    }

    /// Notes the store's size, and fails if it has forgotten usage that still counted.
    fn inspect(&mut self) -> anyhow::Result<()> {
        let stats = self.store.stats();
        let used = stats.bytes.saturating_sub(self.empty_bytes);
        self.peak_bytes = self.peak_bytes.max(used);
        ensure!(
            stats.evictions == 0,
            "the limits' state outgrew the store, so the result would be wrong; replay less at a time"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use spillgate::{Limit, Rate};

    use super::*;

    #[test]
    fn an_eviction_fails_the_replay() {
        let mut stage = Stage::capped(0, 64 << 10);
        let limiter = stage
            .store
            .limiter("test", Limit::sliding_log(Rate::per_hour(1)));
        assert!(limiter.check(0).is_allowed());
        assert!(stage.inspect().is_ok());
        (1..20_000).for_each(|key| _ = limiter.check(key));
        assert!(
            stage
                .inspect()
                .unwrap_err()
                .to_string()
                .contains("would be wrong")
        );
    }
}
