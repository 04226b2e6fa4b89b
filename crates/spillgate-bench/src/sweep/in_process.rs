//! The ways in that are calls within this process, on one thread.

use std::convert::Infallible;
use std::future::ready;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use axum::body::Body;
use http::{HeaderValue, Request, Response, StatusCode, Uri};
use spillgate::http::RateLimitLayer;
use spillgate::policy::Gate;
use spillgate::{AsyncLimiter, Limit, Limiter, MemoryStore, OnStoreError, Store};
use tower::{Layer, Service, service_fn};

use super::traffic::Traffic;
use super::{Figures, Place, STORE_TIMEOUT};
use crate::callers::{Caller, call_for};
use crate::client;

/// In flight at once on a shared store. In memory, no call waits.
const CALLERS: usize = 256;
const WARM_UP: Duration = Duration::from_millis(100);
const MEASURED: Duration = Duration::from_millis(500);

/// A way to decide the draw at an index.
pub trait Way: Clone + Send + 'static {
    fn admits(&mut self, traffic: &Traffic, at: usize)
    -> impl Future<Output = Result<bool>> + Send;
}

pub async fn sync(traffic: &Arc<Traffic>) -> Result<Figures> {
    let store = MemoryStore::builder().build();
    let limiters = limiters(traffic, |name, limit| store.limiter(name, limit))?;
    measure(limiters, traffic, 1).await
}

pub async fn asynchronous(traffic: &Arc<Traffic>, place: &Place) -> Result<Figures> {
    let (store, callers) = open(place).await?;
    let limiters = limiters(traffic, |name, limit| store.limiter(name, limit))?;
    measure(limiters, traffic, callers).await
}

/// The time includes making each request, and an empty response.
pub async fn layer(traffic: &Arc<Traffic>, place: &Place) -> Result<Figures> {
    let (store, callers) = open(place).await?;
    let gate = Gate::new(traffic.policy(client::rule).parse()?, store);
    let empty =
        service_fn(|_: Request<Body>| ready(Ok::<_, Infallible>(Response::new(Body::empty()))));
    let paths = (traffic.rules.iter()).map(|rule| format!("/{}/items", rule.name).parse());
    let keys = traffic.draws.iter().map(|draw| draw.key.parse());
    let way = Layered {
        service: RateLimitLayer::from(gate).layer(empty),
        paths: paths.collect::<Result<_, _>>()?,
        keys: keys.collect::<Result<_, _>>()?,
    };
    measure(way, traffic, callers).await
}

/// The store, and the number of callers that it gets.
pub async fn open(place: &Place) -> Result<(Store, usize)> {
    let builder = Store::builder().namespace(&place.namespace);
    let builder = builder.on_store_error(OnStoreError::Deny);
    let store = builder.timeout(STORE_TIMEOUT).connect(&place.url).await?;
    let callers = if store.is_memory() { 1 } else { CALLERS };
    Ok((store, callers))
}

fn limiters<L>(traffic: &Traffic, make: impl Fn(&str, Limit) -> L) -> Result<Arc<[L]>> {
    (traffic.rules.iter())
        .map(|rule| {
            Ok(make(
                &rule.name,
                Limit::new(rule.algorithm, rule.rate.parse()?),
            ))
        })
        .collect()
}

pub async fn measure(way: impl Way, traffic: &Arc<Traffic>, callers: usize) -> Result<Figures> {
    let start_anywhere = || {
        Vec::from_iter((0..callers).map(|_| Cursor {
            way: way.clone(),
            traffic: traffic.clone(),
            at: fastrand::usize(..traffic.draws.len()),
        }))
    };
    call_for(WARM_UP, start_anywhere()).await?;
    let start = Instant::now();
    let (decisions, rejections) = call_for(MEASURED, start_anywhere()).await?;
    Ok(Figures {
        rate: decisions as f64 / start.elapsed().as_secs_f64(),
        rejected: rejections as f64 / decisions as f64,
    })
}

struct Cursor<W> {
    way: W,
    traffic: Arc<Traffic>,
    at: usize,
}

impl<W: Way> Caller for Cursor<W> {
    fn admits(&mut self) -> impl Future<Output = Result<bool>> + Send {
        self.at += 1;
        if self.at == self.traffic.draws.len() {
            self.at = 0;
        }
        self.way.admits(&self.traffic, self.at)
    }
}

impl Way for Arc<[Limiter]> {
    async fn admits(&mut self, traffic: &Traffic, at: usize) -> Result<bool> {
        let draw = &traffic.draws[at];
        Ok(self[draw.rule].check(&draw.key).is_allowed())
    }
}

impl Way for Arc<[AsyncLimiter]> {
    async fn admits(&mut self, traffic: &Traffic, at: usize) -> Result<bool> {
        let draw = &traffic.draws[at];
        Ok(self[draw.rule].check(&draw.key).await?.is_allowed())
    }
}

#[derive(Clone)]
struct Layered<S> {
    service: S,
    /// For each rule.
    paths: Arc<[Uri]>,
    /// For each draw.
    keys: Arc<[HeaderValue]>,
}

impl<S, B> Way for Layered<S>
where
    S: Service<Request<Body>, Response = Response<B>, Error = Infallible, Future: Send>,
    S: Clone + Send + 'static,
{
    async fn admits(&mut self, traffic: &Traffic, at: usize) -> Result<bool> {
        let mut request = Request::new(Body::empty());
        *request.uri_mut() = self.paths[traffic.draws[at].rule].clone();
        let key = self.keys[at].clone();
        request.headers_mut().insert("x-api-key", key);
        let response = self.service.call(request).await?;
        let status = response.status();
        let is_decided = matches!(status, StatusCode::OK | StatusCode::TOO_MANY_REQUESTS);
        ensure!(is_decided, "the layer answered {status}");
        ensure!(response.headers().len() > 1, "the request met no rule");
        Ok(status == StatusCode::OK)
    }
}
