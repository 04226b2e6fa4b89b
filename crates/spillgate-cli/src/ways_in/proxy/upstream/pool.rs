//! One thread's open connections to the upstream.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout};

use super::http1::Http1;
use super::http2::Http2;

const MAX_IDLE: usize = 1024;
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// Servers close idle connections after two seconds (gunicorn) or more, so one that has been idle
/// for less than this will not be closed while a request is on its way.
const FRESH: Duration = Duration::from_secs(1);
const SWEEP_EVERY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Pool {
    /// With the time of their last use, the latest at the back.
    idle: RefCell<VecDeque<(Box<Http1>, Instant)>>,
    shared: RefCell<Vec<Rc<Http2>>>,
}

impl Pool {
    /// A request that has only one chance gets no connection that the upstream may be closing.
    pub fn take_http1(&self, has_one_chance: bool) -> Option<Box<Http1>> {
        let mut idle = self.idle.borrow_mut();
        loop {
            let (mut connection, since) = idle.pop_back()?;
            if has_one_chance {
                return if since.elapsed() > FRESH {
                    None
                } else if connection.is_surely_ready() {
                    Some(connection)
                } else {
                    continue;
                };
            } else if connection.is_ready() {
                return Some(connection);
            }
        }
    }

    /// Keeps the connection if it can take another request. Its response may have come before all
    /// of the request had gone, and the rest then has `limit` to follow.
    pub fn give_back(self: &Rc<Self>, mut connection: Box<Http1>, limit: Duration) {
        if connection.is_answered() && connection.is_sent() {
            self.keep(connection);
        } else if connection.is_answered() {
            let pool = Rc::clone(self);
            spawn_local(timeout(limit, async move {
                if poll_fn(|cx| connection.poll_rest_sent(cx)).await {
                    pool.keep(connection);
                }
            }));
        }
    }

    fn keep(&self, connection: Box<Http1>) {
        let mut idle = self.idle.borrow_mut();
        if idle.len() == MAX_IDLE {
            idle.pop_front();
        }
        idle.push_back((connection, Instant::now()));
    }

    pub fn share_http2(&self) -> Option<Rc<Http2>> {
        let shared = self.shared.borrow();
        shared.iter().find(|it| it.has_room()).cloned()
    }

    pub fn add_http2(&self, connection: &Rc<Http2>) {
        self.shared.borrow_mut().push(Rc::clone(connection));
    }

    /// Closes, for ever, what the upstream has closed and what nobody has needed for a while.
    pub async fn sweep(self: Rc<Self>) {
        loop {
            sleep(SWEEP_EVERY).await;
            let now = Instant::now();
            (self.idle.borrow_mut()).retain_mut(|(connection, since)| {
                now - *since < IDLE_TIMEOUT && connection.is_ready()
            });
            self.shared.borrow_mut().retain(|it| {
                it.is_open() && (it.streams() > 0 || now - it.last_used.get() < IDLE_TIMEOUT)
            });
        }
    }
}
