//! An HTTP/2 connection to the upstream, which many requests share.

use std::cell::Cell;
use std::error::Error;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;

use h2::Reason;
use http::header::HOST;
use http::request::Parts;
use http::uri::{self, Authority};
use http::{Request, Uri, Version};
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper::rt::Executor;
use hyper_util::rt::TokioIo;
use tokio::task::spawn_local;
use tokio::time::Instant;

use super::connect::Stream;
use crate::settings::{Scheme, Target};
use crate::ways_in::proxy::upload::Outgoing;
use crate::ways_in::proxy::{BUFFER_BYTES, STREAM_WINDOW};

/// Beyond this, or the upstream's own limit, another connection is opened.
const MAX_STREAMS: usize = 100;

/// The pool holds one `Rc` to it, and each request in progress another.
pub struct Http2 {
    pub sender: SendRequest<Outgoing>,
    pub last_used: Cell<Instant>,
    max_streams: Rc<Cell<usize>>,
    is_retired: Cell<bool>,
}

#[derive(Clone)]
struct OnThisThread;

impl<F: Future<Output = ()> + 'static> Executor<F> for OnThisThread {
    fn execute(&self, task: F) {
        spawn_local(task);
    }
}

impl Http2 {
    pub async fn handshake(stream: Stream) -> hyper::Result<Rc<Self>> {
        let (sender, mut connection) = Builder::new(OnThisThread)
            .initial_stream_window_size(STREAM_WINDOW)
            // Room for every stream's, so that clients who do not read cannot block the rest.
            .initial_connection_window_size(STREAM_WINDOW * (MAX_STREAMS as u32 + 1))
            .max_header_list_size(BUFFER_BYTES as u32)
            .max_send_buf_size(BUFFER_BYTES)
            .handshake(TokioIo::new(stream))
            .await?;
        let max_streams = Rc::new(Cell::new(MAX_STREAMS));
        let allowed = Rc::clone(&max_streams);
        spawn_local(poll_fn(move |cx| {
            allowed.set(connection.current_max_send_streams().min(MAX_STREAMS));
            Pin::new(&mut connection).poll(cx)
        }));
        Ok(Rc::new(Self {
            sender,
            max_streams,
            last_used: Cell::new(Instant::now()),
            is_retired: Cell::new(false),
        }))
    }

    pub fn is_open(&self) -> bool {
        !self.is_retired.get() && !self.sender.is_closed()
    }

    /// Gives it no more requests. It closes once those it has are done.
    pub fn retire(&self) {
        self.is_retired.set(true);
    }

    pub fn streams(self: &Rc<Self>) -> usize {
        Rc::strong_count(self) - 1
    }

    pub fn has_room(self: &Rc<Self>) -> bool {
        self.is_open() && self.streams() < self.max_streams.get()
    }
}

/// A copy of the request for HTTP/2, which names the scheme and the host in the target.
pub fn request(head: &Parts, body: Outgoing, target: &Target) -> Request<Outgoing> {
    let mut request = Request::new(body);
    (*request.method_mut(), *request.headers_mut()) = (head.method.clone(), head.headers.clone());
    let host = request.headers_mut().remove(HOST);
    let host = host.and_then(|host| Authority::from_maybe_shared(host).ok());
    let mut parts = head.uri.clone().into_parts();
    parts.authority = host.or_else(|| Some(target.authority.clone()));
    parts.scheme = Some(match target.scheme {
        Scheme::Https => uri::Scheme::HTTPS,
        Scheme::Http | Scheme::H2c => uri::Scheme::HTTP,
    });
    *request.uri_mut() = Uri::from_parts(parts).expect("it has a scheme, a host and a path");
    *request.version_mut() = Version::HTTP_2;
    request
}

/// Whether the upstream has promised that it did nothing with the request (RFC 9113, section 8.7).
pub fn was_refused(error: &hyper::Error) -> bool {
    cause(error).is_some_and(|error| {
        let reason = match error.is_go_away() {
            true => Reason::NO_ERROR,
            false => Reason::REFUSED_STREAM,
        };
        error.is_remote() && error.reason() == Some(reason)
    })
}

/// Whether only this request's stream failed, and the connection is sound.
pub fn was_reset(error: &hyper::Error) -> bool {
    cause(error).is_some_and(h2::Error::is_reset)
}

fn cause(error: &hyper::Error) -> Option<&h2::Error> {
    error.source()?.downcast_ref()
}
