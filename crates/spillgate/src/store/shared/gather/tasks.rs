//! The two tasks of a lane: one carries its calls, and one waits for its server to come back.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use tokio::time;

use super::{Gatherer, PROBE_EVERY};
use crate::store::shared::Failure;
use crate::store::shared::timeout::runtime_stopped;

/// Carries one lane's calls, one after another, until its queue is empty.
pub(super) struct Pump {
    gatherer: Arc<Gatherer>,
    lane: usize,
    /// Whether the store had moved to its own thread when this started.
    has_moved: bool,
    finished: bool,
}

impl Pump {
    pub fn new(gatherer: Arc<Gatherer>, lane: usize, has_moved: bool) -> Self {
        Self {
            gatherer,
            lane,
            has_moved,
            finished: false,
        }
    }

    pub async fn run(mut self) {
        let mut load = self.gatherer.take_load(self.lane, self.has_moved, true);
        while !load.is_empty() {
            self.gatherer.carry(self.lane, load).await;
            load = self.gatherer.take_load(self.lane, self.has_moved, false);
        }
        self.finished = true;
    }
}

impl Drop for Pump {
    /// The store can outlive its runtime, and callers must not then wait for ever.
    fn drop(&mut self) {
        if self.finished {
            return;
        }
        let gatherer = &self.gatherer;
        gatherer.placement.note_end();
        let is_awaited = !gatherer.lane(self.lane).queue.is_empty();
        if self.has_moved || (is_awaited && gatherer.move_to_own_thread().is_err()) {
            gatherer.trip(self.lane, &runtime_stopped());
        }
    }
}

/// Closes a lane's circuit breaker once its server answers.
pub(super) async fn probe(gatherer: Weak<Gatherer>, lane: usize) {
    let mut reported_refusal = false;
    loop {
        time::sleep(PROBE_EVERY).await;
        let Some(gatherer) = (gatherer.upgrade()).filter(|it| !it.placement.is_left_behind())
        else {
            return;
        };
        match gatherer.probe(lane, gatherer.timeout).await {
            Ok(_) => {
                let was_down = gatherer.lane(lane).failure.take().is_some();
                if was_down && gatherer.lanes_down.fetch_sub(1, Relaxed) == 1 {
                    gatherer.has_reported_dropped_debts.store(false, Relaxed);
                    tracing::info!("the store is answering, so decisions are exact");
                }
                return;
            }
            Err(Failure::Misconfigured(cause)) if lane == 0 && !reported_refusal => {
                reported_refusal = true;
                tracing::error!("the store refuses this node: {cause}");
            }
            Err(_) => {}
        }
    }
}
