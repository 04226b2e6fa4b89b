//! The two tasks of a lane: one carries its calls, and one waits for its server to come back.

use std::future::poll_fn;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::task::Poll;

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
        let (gatherer, lane, site) = (&self.gatherer, self.lane, usize::from(self.has_moved));
        let mut load = gatherer.take_load(lane, self.has_moved, true);
        while !load.is_empty() {
            if let Some(reply) = gatherer.carry(lane, &mut load).await {
                // The callers that this answers go first, and their next call leaves before the other
                // pump's callers are woken. Otherwise both calls would travel together, and the node
                // and the server would each idle while the other works.
                let _turn = gatherer.turns[lane][site].lock().await;
                gatherer.deliver(lane, load, reply);
                gatherer.lane(lane).pumps[site].starting += 1;
                let_others_run().await;
                load = gatherer.take_load(lane, self.has_moved, true);
            } else {
                load = gatherer.take_load(lane, self.has_moved, false);
            }
        }
        self.finished = true;
    }
}

/// Goes to the back of the runtime's queue. tokio's own `yield_now` would wait for that to empty.
async fn let_others_run() {
    let mut has_yielded = false;
    poll_fn(|context| match std::mem::replace(&mut has_yielded, true) {
        true => Poll::Ready(()),
        false => {
            context.waker().wake_by_ref();
            Poll::Pending
        }
    })
    .await;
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
