//! One table of requests through the tower layer, the proxy and `/v1/auth`.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::net::{SocketAddr, TcpListener};
use std::task::{Context, Poll};

use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use spillgate::Store;
use spillgate::http::RateLimitLayer;
use spillgate::policy::Gate;
use tower_layer::Layer;

use crate::support::*;

const POLICY: &str = include_str!("same_answers.toml");

/// The client's address, method, host, target, other headers, and the status that is right.
type Row = (
    &'static str,
    &'static str,
    &'static str,
    &'static str,
    Headers,
    u16,
);
type Headers = &'static [(&'static str, &'static str)];

const A: &str = "203.0.113.1";
const B: &str = "203.0.113.2";
const SITE: &str = "site.test";

#[rustfmt::skip]
const TABLE: &[Row] = &[
    // No rule.
    (A, "GET", SITE, "/", &[], 200),
    // By address, however the path is spelled.
    (A, "POST", SITE, "/login", &[], 200),
    (A, "POST", SITE, "/login?again", &[], 200),
    (A, "POST", SITE, "/login", &[], 429),
    (A, "POST", SITE, "//x/../%6cogin", &[], 429),
    (A, "GET", SITE, "/login", &[], 200),
    (B, "POST", SITE, "/login", &[], 200),
    ("198.51.100.7, 203.0.113.1", "POST", SITE, "/login", &[], 429),
    ("::ffff:203.0.113.1", "POST", SITE, "/login", &[], 429),
    ("2001:db8::1", "POST", SITE, "/login", &[], 200),
    ("2001:db8::2", "POST", SITE, "/login", &[], 200),
    ("2001:db8::3", "POST", SITE, "/login", &[], 429),
    // By header, else by address, beside a shadow rule.
    (A, "GET", SITE, "/api/a", &[("X-Api-Key", "k1")], 200),
    (B, "GET", SITE, "/api/b", &[("x-api-key", "k1")], 200),
    (A, "GET", SITE, "/api/a", &[("X-Api-Key", "k1")], 429),
    (A, "GET", SITE, "/api/a", &[("X-Api-Key", "k2")], 200),
    (A, "GET", SITE, "/api/a", &[("X-Api-Key", "k2"), ("X-Api-Key", "k3")], 400),
    (A, "GET", SITE, "/api/a", &[], 200),
    // All or nothing: the rejected export does not use up the key.
    (A, "GET", SITE, "/api/export", &[("X-Api-Key", "k4")], 200),
    (B, "GET", SITE, "/api/export", &[("X-Api-Key", "k4")], 429),
    (B, "GET", SITE, "/api/a", &[("X-Api-Key", "k4")], 200),
    // By path parameter and query; HEAD counts as GET.
    (A, "HEAD", SITE, "/users/7?tenant=t", &[], 200),
    (B, "GET", SITE, "/users/7?tenant=t", &[], 429),
    (B, "GET", SITE, "/users/8?tenant=t", &[], 200),
    // By host and cookie, which is required.
    (A, "GET", "admin.test", "/", &[], 400),
    (A, "GET", "admin.test", "/", &[("Cookie", "x=1; session=s")], 200),
    (B, "GET", "ADMIN.test.:8443", "/", &[("Cookie", "session=s")], 429),
];

#[derive(Clone)]
struct Hello;

impl<R> tower_service::Service<R> for Hello {
    type Response = http::Response<String>;
    type Error = Infallible;
    type Future = Ready<Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: R) -> Self::Future {
        ready(Ok(http::Response::new("hello".into())))
    }
}

/// Serves one connection through the layer.
fn start_layer() -> SocketAddr {
    let layer = RateLimitLayer::from(Gate::new(POLICY.parse().unwrap(), Store::memory()));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        let (stream, peer) = listener.accept().unwrap();
        stream.set_nonblocking(true).unwrap();
        let service = TowerToHyperService::new(layer.for_peer(peer.ip()).layer(Hello));
        block_on(async {
            let stream = TokioIo::new(tokio::net::TcpStream::from_std(stream).unwrap());
            let http = hyper::server::conn::http1::Builder::new();
            http.serve_connection(stream, service).await
        })
    });
    address
}

/// All that the limiter says in a reply. Seconds tick while the test runs, so they become hours.
fn answer(reply: &Reply) -> String {
    let hours = |seconds: &str| seconds.parse::<u64>().unwrap().div_ceil(3600).to_string();
    let state = reply
        .header("ratelimit")
        .unwrap_or_default()
        .split([';', ',']);
    let state = state.map(|part| match part.split_once('=') {
        Some(("w" | "t", seconds)) => hours(seconds),
        _ => part.to_owned(),
    });
    let problem = (reply.status != 200).then(|| (reply.header("content-type"), &reply.body));
    format!(
        "{} {:?} {:?} {:?} {problem:?}",
        reply.status,
        state.collect::<Vec<_>>(),
        reply.header("ratelimit-policy"),
        reply.header("retry-after").map(hours),
    )
}

#[test]
fn all_three_ways_in_give_the_same_answers() {
    let application = Application::start();
    let proxy = Proxy::start(POLICY, &format!("http://{}", application.address), &[]);
    let auth = Server::with_policy(POLICY, &[]);
    let mut layer = Client::connect(start_layer());

    for row @ (client, method, host, target, headers, status) in TABLE {
        let complete = |request: Request| {
            (headers.iter())
                .fold(request, |it, (name, value)| it.header(name, value))
                .header("X-Forwarded-For", client)
        };
        let direct = complete(Request::new(method, target).header("Host", host));
        let described = complete(Request::get("/v1/auth"))
            .header("X-Forwarded-Method", method)
            .header("X-Forwarded-Host", host)
            .header("X-Forwarded-Uri", target);

        let by_layer = layer.send(&direct);
        assert_eq!(by_layer.status, *status, "{row:?}");
        assert_eq!(by_layer.header("retry-after").is_some(), *status == 429);
        let expected = answer(&by_layer);
        assert_eq!(answer(&proxy.connect().send(&direct)), expected, "{row:?}");
        assert_eq!(answer(&auth.send(&described)), expected, "{row:?}");
    }
    let admitted = TABLE.iter().filter(|row| row.5 == 200).count();
    assert_eq!(application.requests(), admitted);
}
