//! An HTTP/1.1 connection to the upstream.
//!
//! It has no task of its own: whoever uses it drives it. That spares each request three trips
//! through the scheduler, and lets the connection go back to the pool the moment its body ends.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Wake, Waker};

use atomic_waker::AtomicWaker;
use bytes::Bytes;
use hyper::client::conn::http1::{Builder, Connection, SendRequest};
use hyper_util::rt::TokioIo;

use super::connect::{Probe, Stream};
use crate::ways_in::proxy::BUFFER_BYTES;
use crate::ways_in::proxy::patience::Patience;
use crate::ways_in::proxy::upload::Outgoing;

/// How often one poll goes round before other tasks get a turn.
const MAX_ROUNDS: usize = 8;

/// The most that is read at once. Each piece of a large response costs two system calls.
const READ_BYTES: usize = 2 * BUFFER_BYTES;

pub struct Http1 {
    pub sender: SendRequest<Outgoing>,
    pub patience: Patience,
    connection: Option<Connection<TokioIo<Stream>, Outgoing>>,
    /// Once HTTP is over: the stream, and what had been read beyond the last response.
    remains: Option<(Stream, Bytes)>,
    probe: Probe,
    signal: Arc<Signal>,
    waker: Waker,
}

/// Notes that the connection has work to do, and wakes its user unless that is at it already.
/// Only one thread touches this; the atomics are for `Waker`.
#[derive(Default)]
struct Signal {
    has_work: AtomicBool,
    is_driven: AtomicBool,
    user: AtomicWaker,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.has_work.store(true, Relaxed);
        if !self.is_driven.load(Relaxed) {
            self.user.wake();
        }
    }
}

impl Http1 {
    pub async fn handshake(stream: Stream, probe: Probe) -> hyper::Result<Box<Self>> {
        let (sender, connection) = Builder::new()
            .writev(false)
            .max_buf_size(READ_BYTES)
            .handshake(TokioIo::new(stream))
            .await?;
        let signal = Arc::new(Signal::default());
        signal.has_work.store(true, Relaxed);
        Ok(Box::new(Self {
            sender,
            patience: Patience::default(),
            connection: Some(connection),
            remains: None,
            probe,
            waker: Arc::clone(&signal).into(),
            signal,
        }))
    }

    /// Polls something that depends on the connection, and the connection as far as that needs.
    #[inline]
    pub fn drive<T>(
        &mut self,
        cx: &mut Context<'_>,
        mut wanted: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        self.signal.is_driven.store(true, Relaxed);
        let mut outcome = Poll::Pending;
        for _ in 0..MAX_ROUNDS {
            self.work();
            outcome = wanted(&mut Context::from_waker(&self.waker));
            if outcome.is_ready() || !self.signal.has_work.load(Relaxed) {
                break;
            }
        }
        self.signal.is_driven.store(false, Relaxed);
        if outcome.is_pending() {
            self.signal.user.register(cx.waker());
            if self.signal.has_work.load(Relaxed) {
                cx.waker().wake_by_ref();
            }
        }
        outcome
    }

    fn work(&mut self) {
        if !self.signal.has_work.load(Relaxed) {
            return;
        }
        self.signal.has_work.store(false, Relaxed);
        let cx = &mut Context::from_waker(&self.waker);
        // An error reaches the request or its body by itself.
        let ended = (self.connection).take_if(|it| it.poll_without_shutdown(cx).is_ready());
        if let Some(parts) = ended.map(Connection::into_parts) {
            self.remains = Some((parts.io.into_inner(), parts.read_buf));
        }
    }

    /// Catches up with what has happened, and says whether a request can be sent.
    pub fn is_ready(&mut self) -> bool {
        self.work();
        self.connection.is_some() && self.sender.is_ready()
    }

    /// As [`is_ready`](Self::is_ready), at the price of a system call.
    pub fn is_surely_ready(&mut self) -> bool {
        self.probe.arm();
        self.signal.has_work.store(true, Relaxed);
        self.is_ready()
    }

    /// Drives a connection that is still sending, until it is ready or closed.
    pub fn poll_settled(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let _ = self.drive(cx, |_| Poll::<()>::Pending);
        if self.is_closed() || self.sender.is_ready() {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }

    pub fn is_closed(&self) -> bool {
        self.connection.is_none()
    }

    /// After a 101: the stream, and the bytes that came along with the response.
    pub fn into_stream(mut self) -> Option<(Stream, Bytes)> {
        self.work();
        self.remains
    }
}
