//! Keeps a live connection to one address, so that a call seldom has to wait for one.
//!
//! Dialling runs in the background, where no call's deadline can cut it short.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select;
use tokio::sync::{Notify, watch};
use tokio::time;

use super::link::{Dialler, Link, Task, unavailable};
use super::reach::Reach;
use super::url::Address;
use crate::store::shared::{Failure, within};

const PING_EVERY: Duration = Duration::from_millis(250);
const LOOK_AGAIN_EVERY: Duration = Duration::from_secs(2);
/// The pause between attempts to connect, while calls wait for one and while none does.
const REDIAL_WANTED: Duration = Duration::from_millis(10);
const REDIAL_IDLE: Duration = Duration::from_millis(500);
/// The system resends a lost SYN ever more slowly, so starting afresh finds a server sooner.
const LEAST_DIAL_TIME: Duration = Duration::from_secs(2);

/// How the latest attempt to connect went.
type Attempt = Result<Arc<Link>, Failure>;

pub(super) struct Node {
    pub address: Address,
    attempt: watch::Receiver<Attempt>,
    wanted: Arc<Notify>,
    _keeper: Task,
}

impl Node {
    pub fn new(address: Address, dialler: Dialler) -> Self {
        let (attempts, attempt) = watch::channel(Err(unavailable(&address, "not connected")));
        let wanted = Arc::new(Notify::new());
        Self {
            _keeper: Task::spawn(keep(address.clone(), dialler, attempts, wanted.clone())),
            address,
            attempt,
            wanted,
        }
    }

    pub fn live_link(&self) -> Option<Arc<Link>> {
        live(&self.attempt.borrow())
    }

    /// The connection, or else the outcome of the next attempt to make one.
    pub async fn link(&self) -> Attempt {
        if let Some(link) = self.live_link() {
            return Ok(link);
        }
        let mut attempt = self.attempt.clone();
        if let Some(link) = live(&attempt.borrow_and_update()) {
            return Ok(link);
        }
        self.wanted.notify_one();
        (attempt.changed().await)
            .map_err(|_| unavailable(&self.address, "the runtime has stopped"))?;
        attempt.borrow().clone()
    }
}

fn live(attempt: &Attempt) -> Option<Arc<Link>> {
    attempt
        .as_ref()
        .ok()
        .filter(|link| !link.is_retired())
        .cloned()
}

async fn keep(
    address: Address,
    dialler: Dialler,
    attempts: watch::Sender<Attempt>,
    wanted: Arc<Notify>,
) {
    let dial_time = dialler.patience.max(LEAST_DIAL_TIME);
    loop {
        let soonest = time::Instant::now() + REDIAL_WANTED;
        let attempt = within(dial_time, dialler.dial(&address)).await;
        let attempt = attempt
            .unwrap_or_else(|| Err(unavailable(&address, "no answer")))
            .map(Arc::new);
        attempts.send_modify(|latest| *latest = attempt.clone());
        match attempt {
            Ok(link) => {
                let silence = pin!(falls_silent(&link, dialler.patience));
                let watching = pin!(watch_server(&link, &dialler));
                select(pin!(link.retired()), select(silence, watching)).await;
                link.retire();
            }
            Err(_) => _ = time::timeout(REDIAL_IDLE, wanted.notified()).await,
        }
        time::sleep_until(soonest).await;
    }
}

/// A peer that vanishes, or a firewall that forgets us, closes nothing. Any reply shows life.
async fn falls_silent(link: &Link, patience: Duration) {
    let (ping, mut connection) = (redis::cmd("PING"), link.connection());
    loop {
        time::sleep(PING_EVERY).await;
        let reply = within(patience, connection.send_packed_command(&ping)).await;
        if !matches!(reply, Some(Ok(_))) {
            return;
        }
    }
}

/// While our connection stays open, a proxy can be given more servers, and Redis the module. Never ends.
async fn watch_server(link: &Link, dialler: &Dialler) {
    loop {
        time::sleep(LOOK_AGAIN_EVERY).await;
        if !link.is_proxy {
            let _ = link.hello().await;
        } else if link.reach() != Reach::OneKey {
            let _ = link.measure_reach(&dialler.names).await;
        }
    }
}
