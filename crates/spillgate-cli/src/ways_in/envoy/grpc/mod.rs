//! The gRPC port. It sits on the `h2` crate directly: the calls are few and small, and a general
//! gRPC stack would take longer than all the rest.

mod call;
mod guard;
mod health;
mod reflection;
mod schema;

use std::net::IpAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use h2::RecvStream;
use h2::server::SendResponse;
use http::Request;
use spillgate::Store;
use spillgate::throttle::Throttle;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::spawn_local;

use super::{MAX_MESSAGE_BYTES, Service};
use crate::monitor::Way;
use crate::runtime::listener::{Busy, Connection, Listeners, Options, Unsent, Watch};
use call::{Call, Failure};
pub use guard::Guard;

const MAX_STREAMS: u32 = 1024;
const MAX_HEAD_BYTES: u32 = 64 * 1024;
const CONNECTION_WINDOW: u32 = 4 * MAX_MESSAGE_BYTES as u32;

/// What every thread has in common.
struct Port {
    service: Arc<Service>,
    guard: Guard,
    refused_calls: Throttle,
    refused_connections: Throttle,
}

/// One thread's share of the port.
struct Server {
    port: Arc<Port>,
    /// How long a caller may take to send a message, or to read on.
    timeout: Duration,
}

/// Opens the port, and returns the line that announces it.
pub fn listen(
    listeners: &mut Listeners,
    guard: Guard,
    service: &Arc<Service>,
    mut options: Options,
) -> anyhow::Result<String> {
    let (address, scheme, note) = (guard.address, guard.scheme(), guard.note());
    let port = Arc::new(Port {
        service: Arc::clone(service),
        guard,
        refused_calls: Throttle::default(),
        refused_connections: Throttle::default(),
    });
    let timeout = options.client_timeout;
    options.plain_http = false;
    // Every caller is a proxy, and speaks for many.
    options.is_shared_peer = Arc::new(|_| true);
    let address = listeners.listen(address, options, move || {
        let server = Rc::new(Server {
            port: Arc::clone(&port),
            timeout,
        });
        move |connection| Rc::clone(&server).converse(connection)
    })?;
    Ok(format!(
        "Envoy's rate limit service: {scheme}://{address}{note}"
    ))
}

impl Server {
    async fn converse(self: Rc<Self>, connection: Connection) {
        let (peer, watch) = (connection.peer.ip(), connection.watch);
        connection.socket.keep_unsent_data_here();
        let port = Arc::clone(&self.port);
        let outcome = match &port.guard.tls {
            None => self.serve(connection.socket, peer, watch).await,
            Some(tls) => match Box::pin(tls.accept(connection.socket)).await {
                Ok(Some(stream)) => Box::pin(self.serve(stream, peer, watch)).await,
                Ok(None) => Ok(()),
                Err(cause) => Err(cause),
            },
        };
        if let Err(cause) = outcome
            && let Some(count) = port.refused_connections.raise()
        {
            tracing::error!(
                "refused a gRPC connection from {peer}, and Envoy lets requests pass when it \
                 cannot ask ({count} so far): {cause}"
            );
        }
    }

    /// Fails if the peer does not speak HTTP/2.
    async fn serve<S>(self: Rc<Self>, stream: S, peer: IpAddr, watch: Watch) -> Result<(), String>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        let handshake = h2::server::Builder::new()
            .max_concurrent_streams(MAX_STREAMS)
            // After a pause of ours, Envoy may have given up on every call at once.
            .max_pending_accept_reset_streams(16 * MAX_STREAMS as usize)
            .max_header_list_size(MAX_HEAD_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .handshake(stream);
        let connection = match handshake.await {
            Ok(connection) => connection,
            // A port check connects and leaves, which is no news.
            Err(error) if error.is_io() => return Ok(()),
            Err(_) => {
                return Err("it does not speak HTTP/2; give Envoy's cluster \
                            `http2_protocol_options`, and TLS only if --grpc-tls-cert is set"
                    .into());
            }
        };
        watch.set_multiplexed();
        // Envoy may connect long before its first call.
        drop(watch.busy());
        let calls = Calls {
            connection,
            arrived: Vec::new(),
            answer: |request, respond| {
                Rc::clone(&self).answer(request, respond, peer, watch.busy())
            },
        };
        (watch.drive(calls, |calls| {
            calls.get_mut().connection.graceful_shutdown()
        }))
        .await;
        Ok(())
    }

    async fn answer(
        self: Rc<Self>,
        request: Request<RecvStream>,
        respond: SendResponse<Unsent>,
        peer: IpAddr,
        busy: Busy,
    ) {
        let (head, body) = request.into_parts();
        let mut call = Call::new(&head, body, respond, self.timeout, busy.account());
        let outcome = self.route(&head, &mut call).await;
        call.finish(outcome.as_ref().err(), head.headers);
        if let Err(failure) = outcome
            && failure.is_refusal()
            // No request waits on health or reflection.
            && !head.uri.path().starts_with("/grpc.")
            && let Some(count) = self.port.refused_calls.raise()
        {
            tracing::error!(
                "refused a gRPC call from {peer}, and Envoy lets requests pass when it is \
                 refused ({count} so far): {}",
                failure.message
            );
        }
    }

    async fn route(&self, head: &http::request::Parts, call: &mut Call<'_>) -> Result<(), Failure> {
        call::check_head(head)?;
        let service = &*self.port.service;
        // The rare calls are boxed, so that the common one has a small future.
        match head.uri.path() {
            "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit" => {
                self.port.guard.admit(&head.headers)?;
                let deadline = (!service.is_in_memory()).then(|| call::deadline(&head.headers));
                let request = call.only_message().await?;
                let decide = || service.decide(&request, Way::EnvoyGrpc);
                let response = match deadline.flatten() {
                    Some(deadline) => Box::pin(Store::with_deadline(deadline, decide())).await,
                    None => decide().await,
                };
                call.send(&response?)
            }
            "/grpc.health.v1.Health/Check" => Box::pin(health::check(service, call)).await,
            "/grpc.health.v1.Health/Watch" => Box::pin(health::watch(service, call)).await,
            "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"
            | "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo" => {
                Box::pin(reflection::converse(call)).await
            }
            path => Err(Failure::new(
                call::UNIMPLEMENTED,
                format!("there is no method {path:.128}; Envoy needs `transport_api_version: V3`"),
            )),
        }
    }
}

/// Answers the calls of one connection, until it closes.
struct Calls<S, A> {
    connection: h2::server::Connection<S, Unsent>,
    arrived: Vec<(Request<RecvStream>, SendResponse<Unsent>)>,
    answer: A,
}

impl<S, A, F> Future for Calls<S, A>
where
    S: AsyncRead + AsyncWrite + Unpin,
    A: Fn(Request<RecvStream>, SendResponse<Unsent>) -> F + Unpin,
    F: Future<Output = ()> + 'static,
{
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = self.get_mut();
        // Accepting also writes, so all are taken first and their answers then leave together.
        while let Poll::Ready(next) = this.connection.poll_accept(cx) {
            match next {
                Some(Ok(call)) => this.arrived.push(call),
                // A peer that breaks off or talks nonsense has had its answer from h2.
                _ => return Poll::Ready(()),
            }
        }
        // On the memory store a call that has arrived whole needs no task, nor a box of its own.
        let mut place = None;
        for (request, respond) in this.arrived.drain(..) {
            let answer = match &mut place {
                None => place.insert(Box::pin((this.answer)(request, respond))),
                Some(answer) => {
                    answer.set((this.answer)(request, respond));
                    answer
                }
            };
            let polled = (answer.as_mut()).poll(&mut Context::from_waker(Waker::noop()));
            if let Some(unfinished) = place.take_if(|_| polled.is_pending()) {
                spawn_local(unfinished);
            }
        }
        Poll::Pending
    }
}
