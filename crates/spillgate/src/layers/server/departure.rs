//! Reading a body for its cost trailer after the client has left.

use std::pin::{Pin, pin};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::select;
use http_body::Body;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use crate::clock::Clock;
use crate::policy::{Pending, PendingBody};
use crate::rate::micros;

/// A body may be endless, and no timeout of the server's applies to it any more.
const PATIENCE: Duration = Duration::from_secs(600);
/// Nor does the server's limit on connections.
static PLACES: Semaphore = Semaphore::const_new(10_000);

type Boxed<B> = Pin<Box<PendingBody<B>>>;

/// A body that is read to its end in a task of its own, if it is dropped before that.
pub(super) struct Followed<B> {
    /// `None` only once it has been dropped.
    body: Option<Boxed<B>>,
    clock: Clock,
    /// `Drop` cannot ask that `B` be `Send`, so the function is chosen where that is known.
    read_on: fn(Boxed<B>, &Clock),
}

impl<B> Followed<B> {
    pub(super) fn new(body: B, pending: Pending) -> Self
    where
        B: Body<Data = Bytes> + Send + 'static,
    {
        Self {
            clock: pending.clock().clone(),
            body: Some(Box::pin(PendingBody::new(body, Some(pending)))),
            read_on,
        }
    }

    pub(super) fn body(&self) -> &PendingBody<B> {
        self.body.as_ref().expect("it has not been dropped")
    }

    pub(super) fn body_mut(&mut self) -> Pin<&mut PendingBody<B>> {
        self.body
            .as_mut()
            .expect("it has not been dropped")
            .as_mut()
    }
}

fn read_on<B: Body<Data = Bytes> + Send + 'static>(body: Boxed<B>, clock: &Clock) {
    if let (Ok(runtime), Ok(place)) = (Handle::try_current(), PLACES.try_acquire()) {
        let timeout = clock.sleep(micros(PATIENCE));
        runtime.spawn(async move {
            select(pin!(body.discard_rest()), pin!(timeout)).await;
            drop(place);
        });
    }
}

impl<B> Drop for Followed<B> {
    fn drop(&mut self) {
        if let Some(body) = self.body.take_if(|body| body.is_open()) {
            (self.read_on)(body, &self.clock);
        }
    }
}

impl<B: std::fmt::Debug> std::fmt::Debug for Followed<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.body().fmt(f)
    }
}
