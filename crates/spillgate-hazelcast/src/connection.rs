//! One connection to one member: pipelined calls, shared writes and heartbeats.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fmt, mem};

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{Notify, oneshot};
use tokio::time::timeout;

use crate::protocol::frame::{MAX_MESSAGE_BYTES, Splitter};
use crate::protocol::reply::{Incoming, Reply};
use crate::protocol::request::{PREAMBLE, Request};
use crate::{Error, ErrorKind};

/// How long a connection may be quiet before we ping.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// How many pings in a row may go unanswered: enough to outlast a long garbage collection.
const MAX_MISSED_HEARTBEATS: u32 = 10;

/// With the next, bounds the memory that a stalled member can tie up.
const MAX_CALLS_IN_FLIGHT: usize = 1 << 16;
const MAX_UNSENT_BYTES: usize = MAX_MESSAGE_BYTES;
const READ_BYTES: usize = 32 << 10;

/// The callers' side of a connection. [`Connection::run`] does its I/O.
pub(crate) struct Connection {
    address: String,
    state: Mutex<State>,
    has_unsent: Notify,
}

#[derive(Default)]
struct State {
    unsent: Vec<u8>,
    /// A call stays here until its reply, even if its caller has gone: the member still has it.
    calls: HashMap<u64, oneshot::Sender<Result<Reply, Error>>>,
    last_call_id: u64,
    /// Calls up to this one have gone to the socket, and so may have run.
    last_sent_id: u64,
    closed: Option<Error>,
}

impl Connection {
    pub(crate) fn new(address: &str) -> Self {
        let state = State {
            unsent: PREAMBLE.to_vec(),
            ..State::default()
        };
        Self {
            address: address.to_owned(),
            state: Mutex::new(state),
            has_unsent: Notify::new(),
        }
    }

    pub(crate) async fn call(&self, request: Request<'_>) -> Result<Reply, Error> {
        let reply = self.send(request)?.await;
        reply
            .map_err(|cause| self.lost(cause))??
            .answering(request.message_type())
    }

    fn send(&self, request: Request<'_>) -> Result<oneshot::Receiver<Result<Reply, Error>>, Error> {
        let (sender, receiver) = oneshot::channel();
        let mut state = self.state();
        if let Some(cause) = &state.closed {
            return Err(cause.with_kind(ErrorKind::NotRun));
        }
        let is_full =
            state.calls.len() >= MAX_CALLS_IN_FLIGHT || state.unsent.len() >= MAX_UNSENT_BYTES;
        if is_full {
            let text = format_args!("too many calls wait for Hazelcast member {}", self.address);
            return Err(Error::new(ErrorKind::NotRun, text));
        }
        state.last_call_id += 1;
        let call_id = state.last_call_id;
        request.encode(call_id, &mut state.unsent);
        state.calls.insert(call_id, sender);
        let is_first_unsent = call_id == state.last_sent_id + 1;
        drop(state);
        if is_first_unsent {
            self.has_unsent.notify_one();
        }
        Ok(receiver)
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.state().closed.is_some()
    }

    /// Carries calls and replies, and hands events to `on_event`, until the connection fails. When
    /// this returns or is dropped, every call that still waits gets an error.
    pub(crate) async fn run(
        &self,
        reader: impl AsyncRead + Unpin,
        writer: impl AsyncWrite + Unpin,
        on_event: impl FnMut(Incoming),
    ) -> Error {
        let mut closer = Closer {
            connection: self,
            cause: self.lost("closed by the client"),
        };
        let Err(cause) = tokio::select! {
            ended = self.read(reader, on_event) => ended,
            ended = self.write(writer) => ended,
        };
        closer.cause = cause.clone();
        cause
    }

    async fn write(&self, mut writer: impl AsyncWrite + Unpin) -> Result<Infallible, Error> {
        let mut batch = Vec::new();
        loop {
            self.has_unsent.notified().await;
            // Lets the callers that are ready to run join this write. Otherwise the first caller
            // would wake us at once, and each would cost both sides a system call.
            tokio::task::yield_now().await;
            {
                let mut state = self.state();
                mem::swap(&mut state.unsent, &mut batch);
                state.last_sent_id = state.last_call_id;
            }
            writer
                .write_all(&batch)
                .await
                .map_err(|cause| self.lost(cause))?;
            batch.clear();
        }
    }

    async fn read(
        &self,
        mut reader: impl AsyncRead + Unpin,
        mut on_event: impl FnMut(Incoming),
    ) -> Result<Infallible, Error> {
        let (mut input, mut splitter) = (BytesMut::new(), Splitter::default());
        // A member drops a client whose ping overtakes its login, so it must speak first.
        let mut may_ping = false;
        loop {
            self.read_more(&mut reader, &mut input, may_ping).await?;
            may_ping = true;
            while let Some(message) = splitter
                .next(&mut input)
                .map_err(|cause| self.lost(cause))?
            {
                match Incoming::decode(message).map_err(|cause| self.lost(cause))? {
                    Incoming::Reply { call_id, reply } => {
                        let caller = self.state().calls.remove(&call_id);
                        if let Some(caller) = caller {
                            _ = caller.send(Ok(reply));
                        }
                    }
                    event => on_event(event),
                }
            }
        }
    }

    /// Waits for more bytes, and pings while there are none.
    async fn read_more(
        &self,
        reader: &mut (impl AsyncRead + Unpin),
        input: &mut BytesMut,
        may_ping: bool,
    ) -> Result<(), Error> {
        if input.capacity() - input.len() < READ_BYTES / 8 {
            input.reserve(READ_BYTES);
        }
        for _ in 0..MAX_MISSED_HEARTBEATS {
            match timeout(HEARTBEAT, reader.read_buf(input)).await {
                Ok(Ok(0)) => return Err(self.lost("it closed the connection")),
                Ok(Ok(_)) => return Ok(()),
                Ok(Err(cause)) => return Err(self.lost(cause)),
                Err(_) if may_ping => _ = self.send(Request::Ping),
                Err(_) => {}
            }
        }
        Err(self.lost(format_args!(
            "silent for {:?}",
            HEARTBEAT * MAX_MISSED_HEARTBEATS
        )))
    }

    fn lost(&self, cause: impl fmt::Display) -> Error {
        let text = format_args!("lost Hazelcast member {}: {cause}", self.address);
        Error::new(ErrorKind::Unknown, text)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Closes the connection on drop, so that cancelling its I/O leaves no caller waiting.
struct Closer<'a> {
    connection: &'a Connection,
    cause: Error,
}

impl Drop for Closer<'_> {
    fn drop(&mut self) {
        let closed = State {
            closed: Some(self.cause.clone()),
            ..State::default()
        };
        let State {
            calls,
            last_sent_id,
            ..
        } = mem::replace(&mut *self.connection.state(), closed);
        for (call_id, caller) in calls {
            let kind = if call_id <= last_sent_id {
                ErrorKind::Unknown
            } else {
                ErrorKind::NotRun
            };
            _ = caller.send(Err(self.cause.with_kind(kind)));
        }
    }
}

#[cfg(test)]
mod tests;
