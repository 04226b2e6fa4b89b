//! The store's chore: forgetting idle keys, and telling the log what a check has no time to.

use std::sync::{Arc, Weak};
use std::task::Wake;

use super::Inner;
use crate::clock::Clock;
use crate::rate::SECOND;

/// Runs from time to time, for as long as the store lives.
pub(super) struct Sweeper {
    store: Weak<Inner>,
    #[cfg(any(feature = "policy", feature = "_shared"))]
    told: std::sync::Mutex<log::Told>,
}

impl Sweeper {
    pub fn start(store: &Arc<Inner>) {
        let sweeper = Self {
            store: Arc::downgrade(store),
            #[cfg(any(feature = "policy", feature = "_shared"))]
            told: log::Told::of(store).into(),
        };
        Arc::new(sweeper).schedule(store, 0);
    }

    /// The more keys, the rarer, so that sweeping takes under 1% of a core.
    fn schedule(self: Arc<Self>, store: &Inner, keys: u64) {
        let pause = match store.clock {
            Clock::System(_) => SECOND.max(keys * 2),
            // A manual clock may run through days in a second, and sweeps on the caller's thread.
            Clock::Manual(_) => (60 * SECOND).max(keys * 10_000),
        };
        store.clock.schedule(pause, self.into());
    }
}

impl Wake for Sweeper {
    fn wake(self: Arc<Self>) {
        let Some(store) = self.store.upgrade() else {
            return;
        };
        let now = store.clock.now();
        let mut keys = 0;
        for shard in &store.shards {
            let mut shard = shard.lock();
            store.follow_wall(&mut shard, now);
            store.room.sweep(&mut shard, now);
            keys += shard.tables.len() as u64;
        }
        #[cfg(any(feature = "policy", feature = "_shared"))]
        if let Ok(mut told) = self.told.lock() {
            told.catch_up(&store, now);
        }
        self.schedule(&store, keys);
    }
}

#[cfg(any(feature = "policy", feature = "_shared"))]
mod log {
    use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

    use super::{Clock, Inner, SECOND};

    /// [`Told::wall_ahead`] for all stores on the system's clock, so that only one tells of a step.
    static SYSTEM_WALL_AHEAD: AtomicI64 = AtomicI64::new(0);

    /// What the log knows.
    pub struct Told {
        evictions: u64,
        quiet_until: u64,
        wall_ahead: AtomicI64,
    }

    impl Told {
        pub fn of(store: &Inner) -> Self {
            Self {
                evictions: store.room.evictions(),
                quiet_until: 0,
                wall_ahead: store.clock.wall_ahead().into(),
            }
        }

        pub fn catch_up(&mut self, store: &Inner, now: u64) {
            let stands_in = store.stands_in.load(Relaxed);
            let evicted = store.room.evictions() - self.evictions;
            if evicted > 0 && now >= self.quiet_until {
                self.evictions += evicted;
                self.quiet_until = now + 60 * SECOND;
                let loss = match stands_in {
                    false => "Those clients have their quota back early",
                    true => {
                        "The shared store still has their usage, but in an outage this node would \
                         start them afresh"
                    }
                };
                tracing::warn!(
                    "memory is at its cap, so {evicted} keys were evicted. {loss}. Unless this is \
                     a flood of new keys, raise the cap"
                );
            }

            let told = match store.clock {
                Clock::System(_) => &SYSTEM_WALL_AHEAD,
                Clock::Manual(_) => &self.wall_ahead,
            };
            let step = store.clock.wall_ahead() - told.load(Relaxed);
            // Less is a routine correction.
            if step.unsigned_abs() >= SECOND / 10 {
                told.fetch_add(step, Relaxed);
                let way = if step < 0 { "back" } else { "forward" };
                let effect = match stands_in {
                    false => {
                        "Limits go on by the time that has really passed, and only the edges of \
                              fixed windows follow it"
                    }
                    true => "Limits go by the shared store's clock",
                };
                tracing::warn!(
                    "the system's clock has stepped {way} by {:.1} s. {effect}",
                    step.unsigned_abs() as f64 / SECOND as f64
                );
            }
        }
    }
}
