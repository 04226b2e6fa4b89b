//! The tower layer. It translates requests and verdicts, and holds no limiting logic.

mod body;
mod departure;
mod service;

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use http::{Extensions, Response};

pub use self::body::ResponseBody;
pub use self::service::{RateLimit, ResponseFuture};
use crate::Store;
use crate::policy::{Gate, Policy};
use crate::web::Address;
use crate::web::Rejection;

/// Applies a limit, or a whole [`Policy`], to an axum, hyper or tonic service.
///
/// Clones, and all the services made from them, share one budget.
///
/// ```no_run
/// use std::net::SocketAddr;
///
/// use axum::{Router, routing::get};
/// use spillgate::Limit;
/// use spillgate::http::RateLimitLayer;
///
/// # async fn serve() -> Result<(), Box<dyn std::error::Error>> {
/// let app = Router::new()
///     .route("/", get(async || "hello"))
///     .layer(RateLimitLayer::new(Limit::token_bucket("100/min".parse()?)));
///
/// let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
/// axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?;
/// # Ok(())
/// # }
/// ```
///
/// The peer's address is taken from axum's `ConnectInfo<SocketAddr>`, from tonic's connection
/// details (feature `tonic`), from a `SocketAddr` among the request's extensions, or from
/// [`for_peer`](Self::for_peer). If a rule needs it and it is in none of those, the answer is 500
/// and the log says why.
#[derive(Clone)]
pub struct RateLimitLayer {
    // Frameworks clone a service for each request, so that must cost one count and no more.
    shared: Arc<Shared>,
    peer: Option<Address>,
}

type ReadText = Arc<dyn Fn(&Parts) -> Option<String> + Send + Sync>;
type Reject = Arc<dyn Fn(&Rejection) -> Response<Bytes> + Send + Sync>;

#[derive(Clone)]
struct Shared {
    gate: Gate,
    key: Option<ReadText>,
    plan: Option<ReadText>,
    reject: Option<Reject>,
}

impl RateLimitLayer {
    /// Enforces a [`Policy`], or one [`Limit`](crate::Limit) per client address, in this process's
    /// memory. For another store, or to reload the policy, make the layer from a [`Gate`].
    pub fn new(policy: impl Into<Policy>) -> Self {
        Gate::new(policy.into(), Store::memory()).into()
    }

    /// Keys requests by what `key` returns, in every rule that has no `key` of its own.
    ///
    /// A request for which it returns `None` lacks its key, and is limited by address.
    #[must_use]
    pub fn with_key(
        mut self,
        key: impl Fn(&Parts) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Arc::make_mut(&mut self.shared).key = Some(Arc::new(key));
        self
    }

    /// Puts each request on the plan that `plan` names, in the rules that have such a plan.
    #[must_use]
    pub fn with_plan(
        mut self,
        plan: impl Fn(&Parts) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Arc::make_mut(&mut self.shared).plan = Some(Arc::new(plan));
        self
    }

    /// Answers a request that is turned away with what `reject` returns, in place of the problem
    /// document or the gRPC status. The layer adds the rate-limit headers.
    #[must_use]
    pub fn with_rejection<B: Into<Bytes>>(
        mut self,
        reject: impl Fn(&Rejection) -> Response<B> + Send + Sync + 'static,
    ) -> Self {
        let reject = move |rejection: &Rejection| reject(rejection).map(B::into);
        Arc::make_mut(&mut self.shared).reject = Some(Arc::new(reject));
        self
    }

    /// This layer, with the same budget, for one connection from `peer`. Call it in a hyper accept
    /// loop.
    #[must_use]
    pub fn for_peer(&self, peer: IpAddr) -> Self {
        Self {
            shared: Arc::clone(&self.shared),
            peer: Some(peer.into()),
        }
    }

    /// The gate that decides, for [`Gate::reload`] and for counts.
    pub fn gate(&self) -> &Gate {
        &self.shared.gate
    }

    #[inline(always)]
    fn peer_of(&self, extensions: &Extensions) -> Option<Address> {
        self.peer.or_else(|| {
            let from_axum = extensions.get::<axum::extract::ConnectInfo<SocketAddr>>();
            let address = from_axum.map(|info| info.0);
            #[cfg(feature = "tonic")]
            let address = address.or_else(|| {
                let from_tonic = extensions.get::<tonic::transport::server::TcpConnectInfo>();
                from_tonic?.remote_addr()
            });
            let address = address.or_else(|| extensions.get::<SocketAddr>().copied());
            address.map(|address| address.ip().into())
        })
    }
}

impl From<Gate> for RateLimitLayer {
    fn from(gate: Gate) -> Self {
        let shared = Shared {
            gate,
            key: None,
            plan: None,
            reject: None,
        };
        Self {
            shared: Arc::new(shared),
            peer: None,
        }
    }
}

impl<S> tower_layer::Layer<S> for RateLimitLayer {
    type Service = RateLimit<S>;

    fn layer(&self, inner: S) -> RateLimit<S> {
        RateLimit::new(inner, self.clone())
    }
}

impl fmt::Debug for RateLimitLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RateLimitLayer").field(self.gate()).finish()
    }
}
