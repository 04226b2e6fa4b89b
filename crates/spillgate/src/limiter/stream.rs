//! Slowing a stream down to a limit.

use std::time::Duration;

use futures_util::{Stream, StreamExt};

use super::admit::{Manner, admit_one};
use super::request::Want;
use super::{AsyncLimiter, Core, Request};
use crate::Decision;
use crate::rate::micros;

/// When to ask again after a rejection that names no time. The limit may have been raised by then.
const ASK_AGAIN: Duration = Duration::from_secs(1);

impl Request<'_> {
    /// Yields the items of `stream` in order, each once this request has had a turn.
    ///
    /// ```
    /// use futures_lite::{StreamExt, stream};
    /// use spillgate::{Limit, Limiter, Rate};
    ///
    /// # futures_lite::future::block_on(async {
    /// let limiter = Limiter::new(Limit::leaky_bucket(Rate::per_second(1000)));
    /// let mut jobs = limiter.request("mailer").throttle(stream::iter(1..=3));
    /// while let Some(job) = jobs.next().await {
    ///     println!("sending {job}");
    /// }
    /// # });
    /// ```
    ///
    /// No item is dropped. While the request is rejected, as under a ban or a limit that is less
    /// than its cost, the stream waits.
    pub fn throttle<S: Stream>(self, stream: S) -> impl Stream<Item = S::Item> + Unpin + use<S> {
        throttle(self.limiter.0.clone(), self.of(&()), stream)
    }
}

impl Request<'_, AsyncLimiter> {
    /// Yields the items of `stream` in order, each once this request has had a turn. No item is
    /// dropped: while the request is rejected, the stream waits.
    pub fn throttle<S: Stream>(self, stream: S) -> impl Stream<Item = S::Item> + Unpin + use<S> {
        throttle(self.limiter.0.clone(), self.of(&()), stream)
    }
}

/// The item comes first and its turn second, so that an idle or finished stream is charged nothing.
fn throttle<S: Stream>(
    limiter: Core,
    request: Request<'static, ()>,
    stream: S,
) -> impl Stream<Item = S::Item> + Unpin {
    Box::pin(stream.then(move |item| {
        let limiter = limiter.clone();
        async move {
            until_admitted(request.of(&limiter)).await;
            item
        }
    }))
}

async fn until_admitted(request: Want<'_>) {
    loop {
        let outcome = admit_one(request, Manner::WAIT).await.ok();
        if outcome.as_ref().is_some_and(Decision::is_allowed) {
            return;
        }
        let pause = outcome.and_then(|it| it.retry_after()).unwrap_or(ASK_AGAIN);
        request.limiter.clock().sleep(micros(pause).max(1)).await;
    }
}
