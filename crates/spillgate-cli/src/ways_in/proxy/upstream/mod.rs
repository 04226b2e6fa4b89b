//! Sending a request to the protected service: which connection, and when to try another.

mod connect;
mod http1;
mod http2;
mod lease;
mod pool;

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use http::header::{HOST, TRANSFER_ENCODING};
use http::request::Parts;
use http::uri::{self, Authority};
use http::{HeaderValue, Request, Response, Uri, Version};
use hyper::body::Incoming;
use tokio::sync::Mutex;

use super::failure::Failure;
use super::headers::value_of;
use super::patience::Patience;
use super::upload::Upload;
use crate::settings::{Scheme, Target};
pub use connect::{Connector, Stream};
use http1::Http1;
use http2::Http2;
pub use lease::Lease;
use lease::{Fate, Link};
use pool::Pool;

const MAX_ATTEMPTS: u32 = 5;

/// The upstream as one thread sees it.
pub struct Upstream {
    connector: Arc<Connector>,
    pool: Rc<Pool>,
    /// How long it may take to respond.
    silence: Duration,
    /// While the next connection may well be HTTP/2, requests wait for one to open it.
    expects_http2: Cell<bool>,
    opening: Mutex<()>,
}

impl Upstream {
    pub fn start(connector: Arc<Connector>, silence: Duration) -> Rc<Self> {
        let pool = Rc::<Pool>::default();
        tokio::task::spawn_local(Rc::clone(&pool).sweep());
        Rc::new(Self {
            expects_http2: Cell::new(connector.target.scheme != Scheme::Http),
            connector,
            pool,
            silence,
            opening: Mutex::new(()),
        })
    }

    pub fn target(&self) -> &Target {
        &self.connector.target
    }

    /// Returns the head of the response, and the lease through which its body must be polled.
    /// A request that `is_followed` and breaks off fails only once the upstream has let go of it.
    pub async fn send(
        self: &Rc<Self>,
        mut head: Parts,
        upload: Upload,
        is_upgrade: bool,
        is_followed: bool,
    ) -> Result<(Response<Incoming>, Lease), Failure> {
        if let Some(host) = &self.connector.host {
            head.headers.insert(HOST, host.clone());
        } else if head.version == Version::HTTP_10 {
            let own_name = || value_of(self.target().authority.as_str());
            head.headers.entry(HOST).or_insert_with(own_name);
        }
        let is_idempotent = head.method.is_idempotent();
        // A long body cannot be sent again either.
        let has_one_chance = !is_idempotent || !upload.is_empty();
        let shared = (!is_upgrade).then(|| self.pool.share_http2()).flatten();
        let mut pooled = match shared {
            Some(connection) => Some(Link::Http2(connection, Patience::default())),
            None => self.pool.take_http1(has_one_chance).map(Link::Http1),
        };
        let mut attempts = 0;
        loop {
            attempts += 1;
            // Before any waiting, in which the last attempt could take more of the body.
            let mut request = Request::new(upload.attempt());
            let was_pooled = pooled.is_some();
            let link = match pooled.take() {
                Some(link) => link,
                None => Box::pin(self.connect(is_upgrade)).await?,
            };
            *request.method_mut() = head.method.clone();
            *request.uri_mut() = head.uri.clone();
            // The original goes and the copy stays, since hyper reuses the room in what it gets.
            let copy = head.headers.clone();
            *request.headers_mut() = std::mem::replace(&mut head.headers, copy);
            match link {
                Link::Http1(_) if upload.length().is_none() => {
                    // hyper would take a GET of unknown length for one without a body.
                    let chunked = HeaderValue::from_static("chunked");
                    request.headers_mut().insert(TRANSFER_ENCODING, chunked);
                }
                Link::Http1(_) => {}
                Link::Http2(..) => self.address_for_http2(&mut request),
            }

            let mut lease = Lease::new(link, self, &upload);
            let (failure, fate) = match lease.send(request).await {
                Ok(response) => return Ok((response, lease)),
                Err(failed) => failed,
            };
            let is_harmless = match fate {
                Fate::Untouched => true,
                Fate::Unknown => was_pooled && is_idempotent,
                Fate::Failed => false,
            };
            if !(is_harmless && upload.can_start_over() && attempts < MAX_ATTEMPTS) {
                if is_followed && failure.cause().is_none() {
                    Box::pin(lease.hang_up()).await;
                }
                return Err(failure);
            }
        }
    }

    /// HTTP/2 names the scheme and the host in the target.
    fn address_for_http2<B>(&self, request: &mut Request<B>) {
        let host = request.headers_mut().remove(HOST);
        let host = host.and_then(|host| Authority::from_maybe_shared(host).ok());
        let mut parts = std::mem::take(request.uri_mut()).into_parts();
        parts.authority = host.or_else(|| Some(self.target().authority.clone()));
        parts.scheme = Some(match self.target().scheme {
            Scheme::Https => uri::Scheme::HTTPS,
            Scheme::Http | Scheme::H2c => uri::Scheme::HTTP,
        });
        *request.uri_mut() = Uri::from_parts(parts).expect("it has a scheme, a host and a path");
        *request.version_mut() = Version::HTTP_2;
    }

    async fn connect(&self, needs_http1: bool) -> Result<Link, Failure> {
        let connecting = tokio::time::timeout(self.connector.timeout, async {
            let mut _turn = None;
            if !needs_http1 && self.expects_http2.get() {
                let turn = self.opening.lock().await;
                if let Some(connection) = self.pool.share_http2() {
                    return Ok(Link::Http2(connection, Patience::default()));
                }
                _turn = self.expects_http2.get().then_some(turn);
            }
            let opened = self.connector.open(needs_http1).await?;
            if !needs_http1 {
                self.expects_http2.set(opened.is_http2);
            }
            if opened.is_http2 {
                let connection = Http2::handshake(opened.stream).await;
                let connection = connection.map_err(Failure::Broken)?;
                self.pool.add_http2(&connection);
                Ok(Link::Http2(connection, Patience::default()))
            } else {
                let connection = Http1::handshake(opened.stream, opened.probe).await;
                connection.map(Link::Http1).map_err(Failure::Broken)
            }
        });
        connecting.await.unwrap_or(Err(Failure::ConnectTimeout))
    }
}
