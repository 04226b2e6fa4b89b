//! The time that the tower layer adds to a request, beside tower_governor. Both send headers.
//!
//! Arguments narrow the run to the rows whose label contains all of them.

use std::convert::Infallible;
use std::future::ready;
use std::hint::black_box;
use std::net::{Ipv4Addr, SocketAddr};
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use axum::Router;
use axum::body::Body;
use axum::extract::ConnectInfo;
use axum::http::{Request, Response, StatusCode};
use axum::response::IntoResponse;
use axum::routing::get;
use spillgate::http::RateLimitLayer;
use spillgate::policy::Policy;
use spillgate::{Algorithm, Limit, Rate};
use tower::{Layer, Service, service_fn};
use tower_governor::GovernorLayer;
use tower_governor::governor::GovernorConfigBuilder;

/// Small enough that the prepared requests stay in the cache, as a server's do.
const BATCH: usize = 64;
const BATCHES_PER_ROUND: usize = 200;
const ROUNDS: usize = 31;
const DAY: Duration = Duration::from_secs(86_400);

#[derive(Clone, Copy)]
struct Case {
    in_router: bool,
    clients: u32,
    admitted: bool,
}

pub fn run(filters: &[String]) -> Result<()> {
    println!("Nanoseconds added to a request; in brackets, as a share of tower_governor's.\n");
    println!(
        "| Case | service alone | tower_governor | token-bucket | sliding-counter | a rule on a path |"
    );
    println!("|---|--:|--:|--:|--:|--:|");
    for in_router in [false, true] {
        for (clients, admitted) in [(1, true), (1_000, true), (100_000, true), (1_000, false)] {
            let label = format!(
                "{}, {clients} clients, {}",
                if in_router {
                    "axum router"
                } else {
                    "plain service"
                },
                if admitted { "admitted" } else { "rejected" }
            );
            if filters.iter().all(|filter| label.contains(filter)) {
                row(
                    &label,
                    Case {
                        in_router,
                        clients,
                        admitted,
                    },
                )?;
            }
        }
    }
    Ok(())
}

fn row(label: &str, case: Case) -> Result<()> {
    // Slow enough that every client's usage stays live.
    let count = match (case.admitted, case.clients) {
        (false, _) => 1,
        (true, 1) => 1_000_000,
        (true, _) => 1_000,
    };
    let mut config = GovernorConfigBuilder::default();
    let config = config
        .period(DAY / count)
        .burst_size(count)
        .use_headers()
        .finish();
    let governor = GovernorLayer::new(config.context("tower_governor's settings")?);
    let rate = Rate::new(count.into(), DAY)?;
    let [bucket, counter] = [Algorithm::TokenBucket, Algorithm::SlidingCounter]
        .map(|algorithm| RateLimitLayer::new(Limit::new(algorithm, rate)));

    let rule = format!("[[rule]]\nname = 'api'\nmatch.path_prefix = '/api'\nlimit = '{rate}'");
    let policy = RateLimitLayer::new(rule.parse::<Policy>()?);

    let mut contenders = if case.in_router {
        let app = || Router::new().route("/api/items", get(async || "hello"));
        [
            contender(app().with_state(())),
            contender(app().layer(governor).with_state(())),
            contender(app().layer(bucket).with_state(())),
            contender(app().layer(counter).with_state(())),
            contender(app().layer(policy).with_state(())),
        ]
    } else {
        let hello = service_fn(|_| ready(Ok("hello".into_response())));
        [
            contender(hello),
            contender(governor.layer(hello)),
            contender(bucket.layer(hello)),
            contender(counter.layer(hello)),
            contender(policy.layer(hello)),
        ]
    };

    for contender in &mut contenders {
        contender(&mut (0..case.clients).map(request).collect());
    }
    let mut random = fastrand::Rng::with_seed(1);
    let mut rounds = [const { Vec::new() }; 5];
    for _ in 0..ROUNDS {
        for (position, contender) in contenders.iter_mut().enumerate() {
            let expected = if case.admitted || position == 0 {
                BATCH
            } else {
                0
            };
            let (mut spent, mut batch) = (Duration::ZERO, Vec::new());
            for _ in 0..BATCHES_PER_ROUND {
                batch.extend((0..BATCH).map(|_| request(random.u32(..case.clients))));
                let start = Instant::now();
                let admitted = contender(&mut batch);
                spent += start.elapsed();
                ensure!(
                    admitted == expected,
                    "{label}: {admitted} of {BATCH} admitted"
                );
            }
            rounds[position].push(spent.as_nanos() as f64 / (BATCH * BATCHES_PER_ROUND) as f64);
        }
    }

    let [alone, governor, bucket, counter, policy] = rounds.map(fastest);
    // A rejected request never reaches the service, so all its time is the layer's.
    let base = if case.admitted { alone } else { 0.0 };
    let governor = governor - base;
    let [bucket, counter, policy] = [bucket, counter, policy]
        .map(|time| format!("{:.0} ({:.2})", time - base, (time - base) / governor));
    println!("| {label} | {alone:.0} | {governor:.0} | {bucket} | {counter} | {policy} |");
    Ok(())
}

/// Serves and empties a list of requests, and returns how many were admitted.
type Contender = Box<dyn FnMut(&mut Vec<Request<Body>>) -> usize>;

fn contender<S, B>(mut service: S) -> Contender
where
    S: Service<Request<Body>, Response = Response<B>, Error = Infallible> + 'static,
{
    Box::new(move |requests| {
        let responses = requests
            .drain(..)
            .map(|request| at_once(service.call(black_box(request))));
        responses
            .filter(|response| matches!(black_box(response), Ok(response) if response.status() == StatusCode::OK))
            .count()
    })
}

fn request(client: u32) -> Request<Body> {
    let address = Ipv4Addr::from_bits(client.wrapping_mul(0x9e37_79b9));
    Request::get("/api/items?page=2")
        .header("host", "api.example.com")
        .header("user-agent", "curl/8.14.1")
        .header("accept", "*/*")
        .extension(ConnectInfo(SocketAddr::from((address, 40_000))))
        .body(Body::empty())
        .expect("a valid request")
}

#[inline]
pub fn at_once<T>(future: impl Future<Output = T>) -> T {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => unreachable!("nothing in a benchmark waits"),
    }
}

/// Whatever else the machine does can only add time.
pub fn fastest(times: Vec<f64>) -> f64 {
    times.into_iter().fold(f64::INFINITY, f64::min)
}
