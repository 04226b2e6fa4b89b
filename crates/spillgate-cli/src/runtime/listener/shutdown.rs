//! From the first signal to the end of the process.

use std::io;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;

/// Time for waiting requests to be told that they will not get their turn.
const LAST_WORDS: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Stage {
    Serving,
    NotReady,
    Draining,
    OutOfTime,
    Over,
}

/// Tells how far shutdown has come.
#[derive(Clone)]
pub struct Shutdown(watch::Sender<Stage>);

impl Shutdown {
    pub(super) fn new() -> Self {
        Self(watch::Sender::new(Stage::Serving))
    }

    /// Whether a signal has come.
    pub fn has_begun(&self) -> bool {
        *self.0.borrow() > Stage::Serving
    }

    /// Runs a decision that may delay its request. `None` just before the process ends, which is the
    /// last chance to answer.
    pub async fn before_the_end<T>(&self, decision: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            decided = decision => Some(decided),
            () = self.reached(Stage::OutOfTime) => None,
        }
    }

    pub(super) async fn reached(&self, stage: Stage) {
        // `self` is a sender, so the channel cannot close.
        let _ = self.0.subscribe().wait_for(|now| *now >= stage).await;
    }

    /// Moves through the stages after the first signal. A second one ends the waiting.
    pub(super) async fn follow(self, mut signals: Signals, delay: Duration, timeout: Duration) {
        signals.next().await;
        self.0.send_replace(Stage::NotReady);
        tracing::info!("shutting down once the requests in progress are answered");
        let patiently = async {
            // A balancer needs time to turn away from us.
            sleep(delay).await;
            self.0.send_replace(Stage::Draining);
            sleep(timeout).await;
        };
        tokio::select! {
            () = patiently => tracing::warn!("--drain-timeout has passed; closing what is still open"),
            () = signals.next() => {}
        }
        self.0.send_replace(Stage::OutOfTime);
        sleep(LAST_WORDS).await;
        self.0.send_replace(Stage::Over);
    }
}

#[cfg(unix)]
pub(super) struct Signals([tokio::signal::unix::Signal; 2]);

#[cfg(unix)]
impl Signals {
    pub fn new() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self([
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
        ]))
    }

    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

#[cfg(windows)]
pub(super) struct Signals(tokio::signal::windows::CtrlC);

#[cfg(windows)]
impl Signals {
    pub fn new() -> io::Result<Self> {
        tokio::signal::windows::ctrl_c().map(Self)
    }

    async fn next(&mut self) {
        self.0.recv().await;
    }
}
