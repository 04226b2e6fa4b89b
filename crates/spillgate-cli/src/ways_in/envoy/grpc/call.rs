//! gRPC's framing of one HTTP/2 stream: messages with a length in front, and a status at the end.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use prost::Message;

use crate::runtime::listener::{Account, Held, STEP_BYTES, Unsent};
use crate::runtime::problem::Problem;
use crate::ways_in::envoy::MAX_MESSAGE_BYTES;

const CANCELLED: u16 = 1;
const INVALID_ARGUMENT: u16 = 3;
const DEADLINE_EXCEEDED: u16 = 4;
pub const NOT_FOUND: u16 = 5;
const RESOURCE_EXHAUSTED: u16 = 8;
pub const UNIMPLEMENTED: u16 = 12;
const UNAVAILABLE: u16 = 14;
pub const UNAUTHENTICATED: u16 = 16;

/// Whether the message is compressed, and its length.
const PREFIX_BYTES: usize = 5;
/// For health and reflection, which need no token, and repeat or keep what they are sent.
const MAX_OPEN_MESSAGE_BYTES: usize = 4 << 10;
/// What a caller can send on a stream that we are not reading.
const STREAM_WINDOW: usize = 64 << 10;

static GRPC_TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");
static GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");

/// A gRPC status other than OK.
pub struct Failure {
    code: u16,
    pub message: String,
}

impl Failure {
    #[cold]
    pub fn new(code: u16, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { code, message }
    }

    /// As opposed to a caller that left.
    pub fn is_refusal(&self) -> bool {
        self.code != CANCELLED
    }
}

impl From<h2::Error> for Failure {
    fn from(error: h2::Error) -> Self {
        Self::new(CANCELLED, error.to_string())
    }
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        let code = match problem.status {
            StatusCode::BAD_REQUEST => INVALID_ARGUMENT,
            _ => UNAVAILABLE,
        };
        Self::new(code, problem.detail)
    }
}

/// No web page can send this content type without our leave.
pub fn check_head(head: &http::request::Parts) -> Result<(), Failure> {
    let content_type = head.headers.get(CONTENT_TYPE).map(HeaderValue::as_bytes);
    match content_type {
        Some(b"application/grpc" | b"application/grpc+proto") if head.method == Method::POST => {
            Ok(())
        }
        _ => Err(Failure::new(
            INVALID_ARGUMENT,
            "this port takes only POST with the content type application/grpc",
        )),
    }
}

/// When to answer at the latest, if the caller has said how long it waits. Envoy lets a request pass
/// unlimited when that runs out, so part of the time is kept for the way there and back.
pub fn deadline(headers: &HeaderMap) -> Option<Instant> {
    let (unit, digits) = headers.get(&GRPC_TIMEOUT)?.as_bytes().split_last()?;
    let count: u32 = str::from_utf8(digits).ok()?.parse().ok()?;
    let timeout = count
        * match unit {
            b'H' => Duration::from_secs(3600),
            b'M' => Duration::from_secs(60),
            b'S' => Duration::from_secs(1),
            b'm' => Duration::from_millis(1),
            b'u' => Duration::from_micros(1),
            b'n' => Duration::from_nanos(1),
            _ => return None,
        };
    let kept = (timeout / 4).max(Duration::from_millis(8)).min(timeout / 2);
    Instant::now().checked_add(timeout - kept)
}

pub struct Call<'a> {
    body: RecvStream,
    /// What has arrived beyond the last message.
    unread: Bytes,
    respond: SendResponse<Unsent>,
    reply: Option<SendStream<Unsent>>,
    timeout: Duration,
    max_message_bytes: usize,
    account: &'a Arc<Account>,
    head_bytes: usize,
    /// The head, and the message that is arriving or being decided.
    held: Held,
}

impl<'a> Call<'a> {
    pub fn new(
        head: &http::request::Parts,
        body: RecvStream,
        respond: SendResponse<Unsent>,
        timeout: Duration,
        account: &'a Arc<Account>,
    ) -> Self {
        let (path, fields) = (head.uri.path(), head.headers.iter());
        let fields = fields.map(|(name, value)| name.as_str().len() + value.len());
        Self {
            body,
            unread: Bytes::new(),
            respond,
            reply: None,
            timeout,
            max_message_bytes: match path.starts_with("/grpc.") {
                true => MAX_OPEN_MESSAGE_BYTES,
                false => MAX_MESSAGE_BYTES,
            },
            account,
            head_bytes: path.len() + fields.sum::<usize>(),
            held: account.hold(0),
        }
    }

    /// The request of a method that takes exactly one.
    pub async fn only_message<M: Message + Default>(&mut self) -> Result<M, Failure> {
        let message = self.message().await?;
        let is_last = self.unread.is_empty() && self.body.is_end_stream();
        match message {
            Some(message) if is_last || Box::pin(self.frame()).await?.is_none() => Ok(message),
            _ => Err(Failure::new(
                INVALID_ARGUMENT,
                "the call must hold exactly one message",
            )),
        }
    }

    /// The next request, or `None` after the last.
    pub async fn message<M: Message + Default>(&mut self) -> Result<Option<M>, Failure> {
        let message = self.frame().await?.map(M::decode).transpose();
        message.map_err(|cause| Failure::new(INVALID_ARGUMENT, cause.to_string()))
    }

    async fn frame(&mut self) -> Result<Option<Bytes>, Failure> {
        let timeout = self.timeout;
        let mut reading = pin!(self.read_frame());
        // Nearly always it is here already, and a timer would be wasted.
        if let Poll::Ready(frame) = poll_fn(|cx| Poll::Ready(reading.as_mut().poll(cx))).await {
            return frame;
        }
        let frame = Box::pin(tokio::time::timeout(timeout, reading)).await;
        frame.unwrap_or_else(|_| {
            let message = "the message did not arrive within --client-timeout";
            Err(Failure::new(DEADLINE_EXCEEDED, message))
        })
    }

    async fn read_frame(&mut self) -> Result<Option<Bytes>, Failure> {
        loop {
            if let Some(length) = self.announced_length()?
                && self.unread.len() >= PREFIX_BYTES + length
            {
                self.hold(self.unread.len(), false)?;
                self.unread.advance(PREFIX_BYTES);
                return Ok(Some(self.unread.split_to(length)));
            }
            if !self.body.is_end_stream() {
                self.hold(self.unread.len(), true)?;
            }
            let Some(data) = self.body.data().await.transpose()? else {
                return match self.unread.is_empty() {
                    true => Ok(None),
                    false => Err(Failure::new(INVALID_ARGUMENT, "the message is cut short")),
                };
            };
            self.body.flow_control().release_capacity(data.len())?;
            self.unread = match std::mem::take(&mut self.unread) {
                start if start.is_empty() => data,
                start => {
                    let mut joined = BytesMut::from(start);
                    joined.extend_from_slice(&data);
                    joined.freeze()
                }
            };
        }
    }

    fn announced_length(&self) -> Result<Option<usize>, Failure> {
        let Some([is_compressed, length @ ..]) = self.unread.first_chunk::<PREFIX_BYTES>() else {
            return Ok(None);
        };
        if *is_compressed != 0 {
            return Err(Failure::new(
                UNIMPLEMENTED,
                "compressed messages are not taken",
            ));
        }
        match u32::from_be_bytes(*length) as usize {
            length if length <= self.max_message_bytes => Ok(Some(length)),
            _ => Err(Failure::new(
                RESOURCE_EXHAUSTED,
                format!(
                    "the message is larger than {} KiB",
                    self.max_message_bytes / 1024
                ),
            )),
        }
    }

    /// Notes that this call keeps `bytes` of messages. Only a large call is ever refused, since
    /// Envoy lets the request pass when it is.
    fn hold(&mut self, bytes: usize, awaits_client: bool) -> Result<(), Failure> {
        self.held.await_client(awaits_client);
        let bytes = bytes + self.head_bytes;
        if bytes <= STEP_BYTES {
            self.held.resize(bytes);
        } else if !self.held.try_resize(bytes) {
            return Err(Failure::new(
                RESOURCE_EXHAUSTED,
                "too many large messages and unread answers",
            ));
        }
        Ok(())
    }

    pub fn send(&mut self, message: &impl Message) -> Result<(), Failure> {
        let length = message.encoded_len();
        let mut frame = Vec::with_capacity(PREFIX_BYTES + length);
        frame.put_u8(0);
        frame.put_u32(length as u32);
        message.encode_raw(&mut frame);
        let reply = match &mut self.reply {
            Some(reply) => reply,
            none => none.insert(
                self.respond
                    .send_response(head(HeaderMap::with_capacity(1)), false)?,
            ),
        };
        Ok(reply.send_data(Unsent::new(frame, self.account), false)?)
    }

    /// Waits until the caller has taken what was sent, so that replies cannot pile up here.
    pub async fn flush(&mut self) -> Result<(), Failure> {
        let Some(reply) = &mut self.reply else {
            return Ok(());
        };
        let mut unread = self.account.hold(STREAM_WINDOW);
        unread.await_client(true);
        reply.reserve_capacity(1);
        while reply.capacity() == 0 {
            let more = poll_fn(|cx| reply.poll_capacity(cx));
            let more = tokio::time::timeout(self.timeout, more).await;
            (more.ok().flatten())
                .ok_or_else(|| Failure::new(CANCELLED, "the caller does not read"))??;
        }
        Ok(())
    }

    /// Resolves when the caller has left, after a first reply.
    pub async fn departure(&mut self) {
        if let Some(reply) = &mut self.reply {
            let _ = poll_fn(|cx| reply.poll_reset(cx)).await;
        }
    }

    /// Sends the status. `spare` is any map whose memory can be used again.
    pub fn finish(mut self, failure: Option<&Failure>, mut spare: HeaderMap) {
        const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
        spare.clear();
        let code = failure.map_or(HeaderValue::from_static("0"), |it| it.code.into());
        spare.insert(&GRPC_STATUS, code);
        if let Some(failure) = failure
            && let Ok(text) = utf8_percent_encode(&failure.message, ESCAPED)
                .to_string()
                .parse()
        {
            spare.insert("grpc-message", text);
        }
        // Sending fails only if the caller has left.
        let _ = match &mut self.reply {
            Some(reply) => reply.send_trailers(spare),
            None => self.respond.send_response(head(spare), true).map(drop),
        };
    }
}

fn head(mut headers: HeaderMap) -> Response<()> {
    headers.insert(
        CONTENT_TYPE,
        const { HeaderValue::from_static("application/grpc") },
    );
    let mut response = Response::new(());
    *response.headers_mut() = headers;
    response
}
