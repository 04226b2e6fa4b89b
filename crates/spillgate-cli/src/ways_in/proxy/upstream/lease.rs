//! One request's use of a connection, from sending it to the end of its response.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use hyper::body::Incoming;
use tokio::io::{AsyncWriteExt, copy, sink};
use tokio::time::{Instant, timeout};
use tokio_util::either::Either;

use super::Upstream;
use super::connect::Stream;
use super::http1::Http1;
use super::http2::{self, Http2};
use crate::ways_in::proxy::failure::Failure;
use crate::ways_in::proxy::patience::Patience;
use crate::ways_in::proxy::upload::{Outgoing, Upload};

pub enum Link {
    Http1(Box<Http1>),
    Http2(Rc<Http2>, Patience),
}

/// Dropping it returns the connection to the pool, if it is fit for another request.
pub struct Lease {
    /// `None` only once it has been given up.
    link: Option<Link>,
    upstream: Rc<Upstream>,
    upload: Upload,
    is_answered: bool,
}

/// What is known of a request that got no response.
#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    /// The upstream has certainly not acted on it.
    Untouched,
    /// The connection was lost, before or after the upstream acted.
    Unknown,
    /// Another attempt would fare no better.
    Failed,
}

impl Lease {
    pub(super) fn new(link: Link, upstream: &Rc<Upstream>, upload: &Upload) -> Self {
        Self {
            link: Some(link),
            upstream: Rc::clone(upstream),
            upload: upload.clone(),
            is_answered: false,
        }
    }

    pub(super) async fn send(
        &mut self,
        request: Request<Outgoing>,
    ) -> Result<Response<Incoming>, (Failure, Fate)> {
        let mut response = pin!(match self.link.as_mut().expect("a lease has its link") {
            Link::Http1(connection) => {
                connection.patience.renew();
                Either::Left(connection.sender.try_send_request(request))
            }
            Link::Http2(connection, _) => {
                let mut sender = connection.sender.clone();
                Either::Right(Box::pin(sender.try_send_request(request)))
            }
        });
        let silence = self.upstream.silence;
        let outcome = poll_fn(|cx| self.poll(cx, silence, |cx| response.as_mut().poll(cx))).await;
        let unsent = match outcome.map_err(|failure| (failure, Fate::Failed))? {
            Ok(response) => {
                self.is_answered = true;
                self.upload.stop_keeping();
                return Ok(response);
            }
            Err(unsent) => unsent,
        };
        let never_left = unsent.message().is_some();
        let error = unsent.into_error();
        let fate = if never_left || http2::was_refused(&error) {
            Fate::Untouched
        } else if error.is_parse() || http2::was_reset(&error) {
            Fate::Failed
        } else {
            Fate::Unknown
        };
        if let Some(fault) = self.upload.take_fault() {
            return Err((fault, Fate::Failed));
        }
        if let Some(Link::Http2(connection, _)) = &self.link
            && fate != Fate::Failed
        {
            connection.retire();
        }
        Err((Failure::Broken(error), fate))
    }

    /// Polls something that the upstream owes us, and fails if it is silent for too long.
    #[inline]
    pub fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        silence: Duration,
        mut owed: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<Result<T, Failure>> {
        let (outcome, patience) = match self.link.as_mut().expect("a lease has its link") {
            Link::Http1(connection) => (connection.drive(cx, owed), &mut connection.patience),
            Link::Http2(_, patience) => (owed(cx), patience),
        };
        if outcome.is_ready() {
            patience.renew();
            return outcome.map(Ok);
        }
        ready!(patience.poll_lost_since(cx, silence, || self.upload.last_progress()));
        self.is_answered = false;
        Poll::Ready(Err(Failure::Silent))
    }

    /// Says whose fault it is that a response broke off.
    pub fn blame(&self, error: hyper::Error) -> Failure {
        (self.upload.take_fault()).unwrap_or(Failure::Broken(error))
    }

    /// Tells the upstream that no more of the request will come, and waits for it to close too. One
    /// that reads the body does so at once; one that does not is still at work.
    pub(super) async fn hang_up(self) {
        let silence = self.upstream.silence;
        if let Some((mut stream, _)) = self.into_stream() {
            let closing = async {
                stream.shutdown().await?;
                copy(&mut stream, &mut sink()).await
            };
            let _ = timeout(silence, closing).await;
        }
    }

    /// After a 101: the stream, and the bytes that came along with the response.
    pub fn into_stream(mut self) -> Option<(Stream, Bytes)> {
        match self.link.take()? {
            Link::Http1(connection) => connection.into_stream(),
            Link::Http2(..) => None,
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Upstream { pool, silence, .. } = &*self.upstream;
        match self.link.take() {
            // Closing it tells the upstream that nobody is waiting any more.
            Some(Link::Http1(_)) if !self.is_answered => {}
            Some(Link::Http1(connection)) if self.upload.is_empty() => pool.give_back(connection),
            Some(Link::Http1(connection)) => pool.give_back_once_sent(connection, *silence),
            Some(Link::Http2(connection, _)) => connection.last_used.set(Instant::now()),
            None => {}
        }
    }
}
