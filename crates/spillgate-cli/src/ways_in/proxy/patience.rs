//! A timeout on silence, for code that is polled by hand.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};

/// Runs from the first poll after a [`renew`](Self::renew). It costs nothing until it is polled,
/// and putting off a timer is far cheaper than making one, so it pays to keep it.
#[derive(Default)]
pub struct Patience {
    timer: Option<Pin<Box<Sleep>>>,
    is_running: bool,
}

impl Patience {
    /// Notes progress.
    pub fn renew(&mut self) {
        self.is_running = false;
    }

    /// Ready once there has been no progress for `limit`.
    pub fn poll_lost(&mut self, cx: &mut Context<'_>, limit: Duration) -> Poll<()> {
        self.poll_lost_since(cx, limit, || None)
    }

    /// As [`poll_lost`](Self::poll_lost), but also asks when progress was last made elsewhere.
    pub fn poll_lost_since(
        &mut self,
        cx: &mut Context<'_>,
        limit: Duration,
        last_progress: impl Fn() -> Option<Instant>,
    ) -> Poll<()> {
        let deadline = || Instant::now() + limit;
        let timer = (self.timer).get_or_insert_with(|| Box::pin(sleep_until(deadline())));
        if !std::mem::replace(&mut self.is_running, true) {
            timer.as_mut().reset(deadline());
        }
        loop {
            ready!(timer.as_mut().poll(cx));
            match last_progress().map(|time| time + limit) {
                Some(later) if later > timer.deadline() => timer.as_mut().reset(later),
                _ => return Poll::Ready(()),
            }
        }
    }
}
