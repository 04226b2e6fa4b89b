//! A client's TCP stream that reports its progress, and fails once the client has stalled.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use http::StatusCode;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;

use super::admission::Slot;
use super::watch::Watch;
use crate::runtime::problem::Problem;

/// An accepted stream. Reads and writes fail with `TimedOut` once the client has stalled.
pub struct Socket {
    stream: TcpStream,
    watch: Watch,
    registered: Option<Waker>,
    plain_http: bool,
    lingering: bool,
    flush_finds_departure: bool,
    close_resets: bool,
    slot: Arc<Slot>,
}

impl Socket {
    pub(super) fn new(
        stream: std::net::TcpStream,
        slot: Slot,
        watch: Watch,
        plain_http: bool,
    ) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self {
            stream: TcpStream::from_std(stream)?,
            watch,
            registered: None,
            plain_http,
            lingering: false,
            flush_finds_departure: false,
            close_resets: false,
            slot: Arc::new(slot),
        })
    }

    /// Makes a flush fail if the client has left while its request is in progress. For use with
    /// hyper's `half_close(true)`.
    ///
    /// Without that option hyper looks for the client's departure by reading, before it has even
    /// polled the handler. That costs a new read buffer for each request, and drops the request of
    /// a client that merely closed its side. But hyper flushes whenever the handler is pending.
    pub fn find_departure_on_flush(&mut self) {
        self.flush_finds_departure = true;
    }

    /// The connection's place under the limit, for work that may outlast it.
    pub fn slot(&self) -> Arc<Slot> {
        Arc::clone(&self.slot)
    }

    /// The kernel does the resetting, so it happens even if this process is killed.
    #[inline]
    fn arm_reset(&mut self) {
        if self.watch.ends_by_closing() && !std::mem::replace(&mut self.close_resets, true) {
            let _ = SockRef::from(&self.stream).set_linger(Some(Duration::ZERO));
        }
    }

    /// Keeps the kernel from taking megabytes of an answer that the client does not read, which
    /// would be outside our cap.
    pub fn keep_unsent_data_here(&self) {
        #[cfg(target_os = "linux")]
        let _ = SockRef::from(&self.stream).set_tcp_notsent_lowat(64 << 10);
    }

    /// Whether the client has closed at least its sending side. It asks the kernel, since what the
    /// runtime last heard may be from before this process was paused.
    pub fn has_closed(&self) -> bool {
        match SockRef::from(&self.stream).peek(&mut [MaybeUninit::uninit()]) {
            Ok(0) => true,
            // The close may be behind a further request.
            Ok(_) => {
                let readiness = pin!(self.stream.ready(Interest::READABLE));
                let readiness = readiness.poll(&mut Context::from_waker(Waker::noop()));
                matches!(readiness, Poll::Ready(Ok(it)) if it.is_read_closed())
            }
            Err(error) => error.kind() != io::ErrorKind::WouldBlock,
        }
    }

    /// Whether the client has answered what we wrote with a reset.
    pub fn was_reset(&self) -> bool {
        !matches!(self.stream.take_error(), Ok(None)) || self.stream.peer_addr().is_err()
    }

    /// Writes one byte, whatever the runtime last heard of the socket. Says whether it could.
    pub fn write_now(&self, byte: u8) -> bool {
        SockRef::from(&self.stream).send(&[byte]).is_ok()
    }

    fn has_left(&self, cx: &mut Context<'_>) -> io::Result<bool> {
        Ok(
            match self.stream.poll_peek(cx, &mut ReadBuf::new(&mut [0]))? {
                Poll::Ready(0) => true,
                Poll::Ready(_) if self.watch.is_holding() => {
                    self.watch.note_unread();
                    let readiness = pin!(self.stream.ready(Interest::READABLE)).poll(cx)?;
                    matches!(readiness, Poll::Ready(it) if it.is_read_closed())
                }
                _ => false,
            },
        )
    }

    #[inline]
    fn unless_stalled<T>(
        &mut self,
        cx: &mut Context<'_>,
        operation: impl FnOnce(Pin<&mut TcpStream>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        if self.watch.is_expired() {
            return Poll::Ready(Err(self.give_up()));
        }
        self.arm_reset();
        self.watch.register(cx.waker(), &mut self.registered);
        operation(Pin::new(&mut self.stream), cx)
    }

    #[cold]
    fn give_up(&mut self) -> io::Error {
        if std::mem::take(&mut self.plain_http) && self.watch.is_mid_head() {
            let detail = "the request's head did not arrive within --client-timeout";
            let answer = Problem::new(StatusCode::REQUEST_TIMEOUT, detail).on_the_wire();
            let _ = self.stream.try_write(&answer);
        }
        io::Error::new(io::ErrorKind::TimedOut, "the client stalled")
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        let poll = self.unless_stalled(cx, |stream, cx| stream.poll_read(cx, buf));
        if buf.filled().len() > before {
            self.watch.note_read(buf.filled().len() - before);
        }
        poll
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let poll = self.unless_stalled(cx, |stream, cx| stream.poll_write(cx, buf));
        self.watch.note_write(&poll);
        poll
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        // Copying this much is cheaper than a vectored write.
        const SMALL: usize = 2048;
        if bufs.iter().map(|buf| buf.len()).sum::<usize>() <= SMALL {
            let mut joined = smallvec::SmallVec::<[u8; SMALL]>::new();
            bufs.iter().for_each(|buf| joined.extend_from_slice(buf));
            return self.poll_write(cx, &joined);
        }
        let poll = self.unless_stalled(cx, |stream, cx| stream.poll_write_vectored(cx, bufs));
        self.watch.note_write(&poll);
        poll
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let is_serving = self.watch.is_busy() && !self.watch.is_tunnel();
        if self.flush_finds_departure && is_serving && self.has_left(cx)? {
            return Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into()));
        }
        Poll::Ready(Ok(()))
    }

    /// Closing with input unread resets the connection, which can destroy an early answer such as
    /// a 413. So what the client still sends is discarded, for a short while, until it closes too.
    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.lingering {
            if self.close_resets {
                SockRef::from(&self.stream).set_linger(None)?;
            }
            ready!(Pin::new(&mut self.stream).poll_shutdown(cx))?;
            self.lingering = self.watch.start_lingering();
        }
        while self.lingering {
            let mut space = [MaybeUninit::uninit(); 4096];
            let mut discarded = ReadBuf::uninit(&mut space);
            ready!(self.as_mut().poll_read(cx, &mut discarded))?;
            self.lingering = !discarded.filled().is_empty();
        }
        Poll::Ready(Ok(()))
    }
}
