//! Opening a connection to the upstream.

use std::io;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::{Context as _, ensure};
use http::HeaderValue;
use rustls::pki_types::ServerName;
use socket2::{SockRef, TcpKeepalive};
use spillgate::pem::Refusal;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;

use crate::runtime::tls;
use crate::settings::{ProxySettings, Scheme, Target};
use crate::ways_in::proxy::headers::value_of;

/// Finds an upstream that has vanished, and keeps address translators from forgetting a quiet one.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(30));

pub type Stream = Either<Tcp, Box<TlsStream<Tcp>>>;

/// How to reach the upstream.
pub struct Connector {
    pub(super) target: Target,
    /// Sent in place of the client's `Host`.
    pub(super) host: Option<HeaderValue>,
    pub(super) timeout: Duration,
    tls: Option<Tls>,
}

struct Tls {
    name: ServerName<'static>,
    any_version: TlsConnector,
    http1_only: TlsConnector,
}

impl Connector {
    pub fn new(target: &Target, settings: &ProxySettings) -> anyhow::Result<Self> {
        let authorities = settings.upstream_ca.as_deref();
        let tls = if target.scheme == Scheme::Https {
            let config = tls::client_config(authorities)?;
            let offering = |protocols: &[&[u8]]| {
                let mut config = config.clone();
                config.alpn_protocols = protocols.iter().map(|it| it.to_vec()).collect();
                TlsConnector::from(Arc::new(config))
            };
            let host = settings.upstream_host.as_ref();
            let name = host.map_or(target.host(), |it| it.host().trim_matches(['[', ']']));
            Some(Tls {
                name: ServerName::try_from(name.to_owned())
                    .with_context(|| format!("no certificate can be for {name:?}"))?,
                any_version: offering(&[tls::HTTP_2, tls::HTTP_1]),
                http1_only: offering(&[tls::HTTP_1]),
            })
        } else {
            ensure!(
                authorities.is_none(),
                "--upstream-ca needs an https:// upstream"
            );
            None
        };
        Ok(Self {
            target: target.clone(),
            host: (settings.upstream_host.as_ref()).map(|host| value_of(host.as_str())),
            timeout: settings.connect_timeout,
            tls,
        })
    }

    /// Also says whether the connection is for HTTP/2.
    pub(super) async fn open(&self, needs_http1: bool) -> io::Result<(Stream, bool)> {
        let stream = self.dial().await?;
        stream.set_nodelay(true)?;
        SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
        let tcp = Tcp(stream);
        Ok(match &self.tls {
            None => {
                let is_http2 = self.target.scheme == Scheme::H2c && !needs_http1;
                (Either::Left(tcp), is_http2)
            }
            Some(tls) => {
                let connector = match needs_http1 {
                    true => &tls.http1_only,
                    false => &tls.any_version,
                };
                let explain = |error| Refusal::of(&error).map_or(error, io::Error::other);
                let stream = connector
                    .connect(tls.name.clone(), tcp)
                    .await
                    .map_err(explain)?;
                let is_http2 = stream.get_ref().1.alpn_protocol() == Some(tls::HTTP_2);
                (Either::Right(Box::new(stream)), is_http2)
            }
        })
    }

    /// The name is looked up each time, so an upstream that moves is followed.
    async fn dial(&self) -> io::Result<TcpStream> {
        let addresses = lookup_host((self.target.host(), self.target.port)).await?;
        let addresses: Vec<_> = addresses.collect();
        // An address that swallows packets must leave time for the next.
        let share = self.timeout / addresses.len().clamp(1, 4) as u32;
        let mut failure = io::Error::other("its name has no address");
        for address in addresses {
            match timeout(share, TcpStream::connect(address)).await {
                Ok(Ok(stream)) => return Ok(stream),
                Ok(Err(error)) => failure = error,
                Err(elapsed) => failure = elapsed.into(),
            }
        }
        Err(failure)
    }
}

/// Asks the kernel whether the connection is still open, with nothing to read.
pub fn is_silent(stream: &Stream) -> bool {
    let tcp = match stream {
        Either::Left(tcp) => tcp,
        Either::Right(tls) => tls.get_ref().0,
    };
    let peeked = SockRef::from(&tcp.0).peek(&mut [MaybeUninit::uninit()]);
    peeked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
}

/// A TCP stream on which a write never finds the other end gone.
pub struct Tcp(TcpStream);

impl AsyncRead for Tcp {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buf)
    }
}

impl AsyncWrite for Tcp {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        match Pin::new(&mut self.0).poll_write(cx, buf) {
            // An upstream that refuses a body answers and closes. Reporting the failed write
            // would lose the answer; this way we read on, and find the answer or the end.
            Poll::Ready(Err(error)) if is_hang_up(&error) => Poll::Ready(Ok(buf.len())),
            other => other,
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}

fn is_hang_up(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset};
    matches!(error.kind(), BrokenPipe | ConnectionReset)
}
