//! One request's use of a connection, from sending it to the end of its response.

use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::Response;
use http::request::Parts;
use hyper::body::{Body, Frame, Incoming};
use tokio::io::{AsyncWriteExt, copy, sink};
use tokio::time::{Instant, timeout};

use super::Upstream;
use super::connect::Stream;
use super::http1::Http1;
use super::http2::{self, Http2};
use crate::ways_in::proxy::failure::Failure;
use crate::ways_in::proxy::patience::Patience;
use crate::ways_in::proxy::upload::{Outgoing, Upload};

pub enum Link {
    Http1(Box<Http1>),
    Http2(Box<Shared>),
}

/// One stream of an HTTP/2 connection.
pub struct Shared {
    body: Option<Incoming>,
    connection: Rc<Http2>,
    patience: Patience,
}

impl From<Rc<Http2>> for Link {
    fn from(connection: Rc<Http2>) -> Self {
        Self::Http2(Box::new(Shared {
            body: None,
            connection,
            patience: Patience::default(),
        }))
    }
}

/// Dropping it returns the connection to the pool, if it is fit for another request.
pub struct Lease {
    /// `None` only once it has been given up.
    link: Option<Link>,
    upstream: Rc<Upstream>,
    upload: Upload,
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
        }
    }

    /// Once there is a response, `head` may have lost its headers.
    pub(super) async fn send(
        &mut self,
        head: &mut Parts,
        body: Outgoing,
    ) -> Result<Response<()>, (Failure, Fate)> {
        let (silence, upload) = (self.upstream.silence, &self.upload);
        let sent = match self.link.as_mut().expect("a lease has its link") {
            Link::Http1(connection) => {
                connection.start(head, body);
                let response = poll_fn(|cx| {
                    let response = connection.poll_head(cx, head);
                    unless_silent(cx, response, (&mut connection.patience, silence), upload)
                });
                response.await.map_err(|failure| match failure {
                    Failure::Broken(_) => (failure, Fate::Unknown),
                    _ => (failure, Fate::Failed),
                })
            }
            Link::Http2(shared) => {
                let request = http2::request(head, body, self.upstream.target());
                let mut response =
                    Box::pin(shared.connection.sender.clone().try_send_request(request));
                let response = poll_fn(|cx| {
                    let response = response.as_mut().poll(cx).map(Ok);
                    unless_silent(cx, response, (&mut shared.patience, silence), upload)
                });
                match response.await {
                    Ok(Ok(response)) => Ok(response.map(|body| shared.body = Some(body))),
                    Ok(Err(unsent)) => {
                        let never_left = unsent.message().is_some();
                        let error = unsent.into_error();
                        let fate = if never_left || http2::was_refused(&error) {
                            Fate::Untouched
                        } else if error.is_parse() || http2::was_reset(&error) || upload.has_fault()
                        {
                            Fate::Failed
                        } else {
                            Fate::Unknown
                        };
                        if fate != Fate::Failed {
                            shared.connection.retire();
                        }
                        Err((Failure::broken(error), fate))
                    }
                    Err(failure) => Err((failure, Fate::Failed)),
                }
            }
        };
        if sent.is_ok() {
            upload.stop_keeping();
        }
        sent.map_err(|failed| {
            upload
                .take_fault()
                .map_or(failed, |fault| (fault, Fate::Failed))
        })
    }

    /// The next piece of the response's body. The upstream may pause for `silence`.
    pub fn poll_frame(
        &mut self,
        cx: &mut Context<'_>,
        silence: Duration,
    ) -> Poll<Result<Option<Frame<Bytes>>, Failure>> {
        let (next, patience) = match self.link.as_mut().expect("a lease has its link") {
            Link::Http1(connection) => (connection.poll_frame(cx), &mut connection.patience),
            Link::Http2(shared) => {
                let body = Pin::new(shared.body.as_mut().expect("the response has come"));
                let next = body.poll_frame(cx).map(Option::transpose);
                (next.map_err(Failure::broken), &mut shared.patience)
            }
        };
        let next = unless_silent(cx, next, (patience, silence), &self.upload);
        next.map_err(|failure| self.upload.take_fault().unwrap_or(failure))
    }

    /// How much of the response's body is left, if that is known.
    pub fn length(&self) -> Option<u64> {
        match self.link.as_ref()? {
            Link::Http1(connection) => connection.length(),
            Link::Http2(shared) => shared.body.as_ref()?.size_hint().exact(),
        }
    }

    pub fn is_end_stream(&self) -> bool {
        match &self.link {
            // Trailers may yet come.
            Some(Link::Http2(shared)) => shared.body.as_ref().is_none_or(Body::is_end_stream),
            _ => self.length() == Some(0),
        }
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
            Link::Http1(connection) => Some(connection.into_stream()),
            Link::Http2(..) => None,
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Upstream { pool, silence, .. } = &*self.upstream;
        match self.link.take() {
            // One that is closed instead tells the upstream that nobody is waiting any more.
            Some(Link::Http1(connection)) => pool.give_back(connection, *silence),
            Some(Link::Http2(shared)) => shared.connection.last_used.set(Instant::now()),
            None => {}
        }
    }
}

/// Passes on what the upstream owes us, or fails once it has been silent for too long.
#[inline]
fn unless_silent<T>(
    cx: &mut Context<'_>,
    owed: Poll<Result<T, Failure>>,
    (patience, silence): (&mut Patience, Duration),
    upload: &Upload,
) -> Poll<Result<T, Failure>> {
    if owed.is_ready() {
        patience.renew();
        return owed;
    }
    ready!(patience.poll_lost_since(cx, silence, || upload.last_progress()));
    Poll::Ready(Err(Failure::Silent))
}
