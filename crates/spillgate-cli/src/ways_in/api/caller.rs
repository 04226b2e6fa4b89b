//! The caller's connection, which hyper and the handler share, so that the handler can tell whether
//! anyone is left to take a ticket.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::runtime::listener::{Account, Socket};
use crate::runtime::problem::Problem;

/// Every answer starts with this, so it can be sent before the rest is known.
const START_OF_ANSWER: &[u8] = b"HTTP";
/// After each of those bytes, for a reset to come back.
const TIME_FOR_RESET: Duration = Duration::from_millis(50);

pub struct Caller {
    socket: RefCell<Socket>,
    pub account: Arc<Account>,
    /// How much of the next answer has been sent already.
    sent_ahead: Cell<usize>,
    /// An earlier answer is still being written.
    is_mid_answer: Cell<bool>,
}

impl Caller {
    pub fn new(socket: Socket, account: &Arc<Account>) -> Self {
        Self {
            socket: socket.into(),
            account: Arc::clone(account),
            sent_ahead: Cell::new(0),
            is_mid_answer: Cell::new(false),
        }
    }

    /// Runs `work` only for as long as the caller is there. Its result then goes straight out.
    pub async fn while_present<T>(&self, work: impl Future<Output = T>) -> Result<T, Problem> {
        let has_left = || Problem::unavailable("the caller closed the connection");
        let has_closed = || self.socket.borrow().has_closed();
        let is_half_closed = has_closed();
        if is_half_closed && !self.still_reads().await {
            return Err(has_left());
        }
        let mut work = pin!(work);
        poll_fn(|cx| {
            let is_gone = match is_half_closed {
                true => self.socket.borrow().was_reset(),
                false => has_closed(),
            };
            if is_gone {
                return Poll::Ready(Err(has_left()));
            }
            work.as_mut().poll(cx).map(Ok)
        })
        .await
    }

    /// A caller that has left looks like one that only closed its sending side, as `nc` does, until
    /// we write to it. A TCP proxy in between may need a second write to pass the reset on.
    async fn still_reads(&self) -> bool {
        if self.is_mid_answer.get() {
            return false;
        }
        for byte in START_OF_ANSWER {
            if !self.socket.borrow().write_now(*byte) {
                return false;
            }
            self.sent_ahead.update(|sent| sent + 1);
            if self.socket.borrow().was_reset() {
                return false;
            }
            tokio::time::sleep(TIME_FOR_RESET).await;
        }
        true
    }
}

impl AsyncRead for &Caller {
    #[inline]
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.socket.borrow_mut()).poll_read(cx, buf)
    }
}

impl AsyncWrite for &Caller {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    #[inline]
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.is_mid_answer.set(true);
        match self.sent_ahead.take() {
            0 => Pin::new(&mut *self.socket.borrow_mut()).poll_write_vectored(cx, bufs),
            sent => Poll::Ready(Ok(sent)),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    #[inline]
    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.is_mid_answer.set(false);
        // The socket would take a half-closed caller for one that has left.
        if self.sent_ahead.get() == 0 {
            ready!(Pin::new(&mut *self.socket.borrow_mut()).poll_flush(cx))?;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.socket.borrow_mut()).poll_shutdown(cx)
    }
}
