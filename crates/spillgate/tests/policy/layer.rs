//! The tower layer, called directly.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use spillgate::Limit;
use spillgate::http::RateLimitLayer;
use tower::{Layer, Service, ServiceExt, service_fn};

use crate::support::*;

#[derive(Clone)]
struct User(&'static str);

pub fn get_from(client: u8, path: &str) -> Request<String> {
    let peer = SocketAddr::from(([192, 0, 2, client], 4000));
    Request::get(path)
        .extension(peer)
        .body(String::new())
        .unwrap()
}

pub fn send(layer: &RateLimitLayer, request: Request<String>) -> Response<Bytes> {
    let hello = service_fn(async |_| Ok::<_, Infallible>(Response::new("hello".to_owned())));
    let (head, body) = now(layer.layer(hello).oneshot(request))
        .unwrap()
        .into_parts();
    Response::from_parts(head, now(body.collect()).unwrap().to_bytes())
}

pub fn passes(layer: &RateLimitLayer, request: impl Fn() -> Request<String>) -> usize {
    (0..9)
        .filter(|_| send(layer, request()).status() == 200)
        .count()
}

pub fn hourly(count: u32) -> RateLimitLayer {
    RateLimitLayer::new(Limit::sliding_log(format!("{count}/h").parse().unwrap()))
}

/// One limit in memory takes a shortcut. Each policy here is that, or one step from it.
#[test]
fn the_layer_answers_as_the_policy_does() {
    let peers = [
        "192.0.2.1",
        "::ffff:192.0.2.1",
        "192.0.2.2",
        "10.0.0.1",
        "2001:db8::1",
        "2001:db8::2",
        "64:ff9b::192.0.2.1",
        "64:ff9b::192.0.2.9",
    ];
    for (settings, fields) in [
        ("", ""),
        ("", "key = 'ip'\ncost = 2\nalgorithm = 'token-bucket'"),
        ("ipv6_prefix = 128", ""),
        ("trusted_proxies = ['10.0.0.1', '192.0.2.2']", ""),
        ("header_proxies = '10.0.0.1'", "cost = 'header:x-two'"),
        (
            "header_proxies = '10.0.0.1'",
            "plan = 'header:x-two'\nplans.2 = 'unlimited'",
        ),
        ("exempt_networks = '192.0.2.1'", ""),
        ("headers = 'both'", ""),
        ("", "exempt_networks = '192.0.2.1'"),
        ("", "exempt_keys = '192.0.2.1'"),
        ("", "key = 'global'"),
        ("", "key = 'header:x-two'"),
        ("", "match.path = '/x'"),
        ("", "shadow = true"),
        ("", "[[rule]]\nname = 'other'\nlimit = ['2/s', '9/h']"),
    ] {
        let text = format!(
            "{settings}\n{}",
            rule(&format!("limit = '3/min'\n{fields}"))
        );
        let (site, twin) = (Site::new(&text), Site::new(&text));
        let layer = RateLimitLayer::from(twin.gate);
        let mut random = fastrand::Rng::with_seed(7);
        let mut rejected = 0;
        for _ in 0..100 {
            let (peer, path) = (
                random.choice(peers).unwrap(),
                random.choice(["/x", "/y"]).unwrap(),
            );
            let sent = request(path).from(peer).with("x-two", "2");
            let sent = sent.with("x-forwarded-for", random.choice(peers).unwrap());
            let mut real = Request::get(path).body(String::new()).unwrap();
            *real.headers_mut() = sent.headers.clone();

            let ours = send(&layer.for_peer(peer.parse().unwrap()), real);
            let mut expected = site.send(&sent);
            if expected.status() == 200 {
                *expected.body_mut() = "hello".into();
            } else {
                rejected += 1;
            }
            assert_eq!(format!("{ours:?}"), format!("{expected:?}"), "{text}");
            let step = Duration::from_millis(random.u64(..3000));
            site.clock.advance(step);
            twin.clock.advance(step);
        }
        assert_eq!(rejected == 0, fields == "shadow = true", "{text}");
    }
}

#[test]
fn a_lone_limit_warns_of_an_untrusted_proxy_too() {
    let layer = hourly(2).for_peer([10, 0, 0, 1].into());
    let proxied = || {
        Request::get("/")
            .header("x-forwarded-for", "1.1.1.1")
            .body(String::new())
            .unwrap()
    };
    let lines = logged(|| assert_eq!(passes(&layer, proxied) + passes(&layer, proxied), 2));
    assert_has(&lines[0], "--trusted-proxies 10.0.0.1");
}

#[test]
fn a_custom_key_replaces_the_address_of_a_lone_limit() {
    let layer = hourly(2).with_key(|head| head.uri.query().map(str::to_owned));
    assert_eq!(passes(&layer, || get_from(1, "/?ann")), 2);
    assert_eq!(passes(&layer, || get_from(1, "/?bob")), 2);
    assert_eq!(passes(&layer, || get_from(2, "/?bob")), 0);
}

#[test]
fn clones_share_one_budget_and_other_layers_do_not() {
    let layer = hourly(2);
    assert_eq!(passes(&layer.clone(), || get_from(1, "/")), 2);
    assert_eq!(
        passes(&layer.for_peer([192, 0, 2, 1].into()), || get_from(9, "/")),
        0
    );
    assert_eq!(passes(&layer, || get_from(2, "/")), 2);
    assert_eq!(passes(&hourly(2), || get_from(1, "/")), 2);
}

#[test]
fn without_the_peer_s_address_it_says_so_loudly() {
    let layer = hourly(2);
    let lines = logged(|| {
        for _ in 0..100 {
            let answer = send(&layer, Request::default());
            assert_eq!(answer.status(), 500);
            assert_has(
                json(&answer)["detail"].as_str().unwrap(),
                "cannot learn the client's address",
            );
        }
    });
    let [line] = lines.try_into().unwrap();
    assert_has(&line, "ERROR");
    assert_has(&line, "into_make_service_with_connect_info");
}

#[test]
fn a_custom_key_and_plan_come_from_the_request() {
    let rules = rule("limit = '2/h'\nplans.ann = '3/h'")
        + "[[rule]]\nname = 'ip'\nkey = 'ip'\nlimit = '8/h'";
    let user = |head: &http::request::Parts| Some(head.extensions.get::<User>()?.0.to_owned());
    let layer = RateLimitLayer::new(policy(&rules))
        .with_key(user)
        .with_plan(user);
    let signed_in = |name, client| {
        move || {
            let mut request = get_from(client, "/");
            request.extensions_mut().insert(User(name));
            request
        }
    };
    assert_eq!(passes(&layer, signed_in("bob", 1)), 2);
    assert_eq!(passes(&layer, signed_in("bob", 2)), 0);
    assert_eq!(passes(&layer, signed_in("ann", 1)), 3);
    assert_eq!(passes(&layer, || get_from(1, "/")), 2);
    assert_eq!(
        layer
            .gate()
            .current()
            .counts()
            .next()
            .unwrap()
            .1
            .missing_key,
        9
    );
    // The second rule still goes by address, and has one request left.
    assert_eq!(passes(&layer, signed_in("cy", 1)), 1);
}

#[test]
fn a_custom_rejection_keeps_the_headers() {
    let layer =
        RateLimitLayer::from(Site::with_rule("limit = '1/min'").gate).with_rejection(|rejection| {
            let mut response =
                Response::new(format!("back in {:?}", rejection.retry_after().unwrap()));
            *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
            response
        });
    assert_eq!(passes(&layer, || get_from(1, "/")), 1);
    let answer = send(&layer, get_from(1, "/"));
    assert_eq!(
        (answer.status().as_u16(), &answer.body()[..]),
        (503, &b"back in 60s"[..])
    );
    assert_eq!(header(&answer, "retry-after"), "60");
}

#[test]
fn held_requests_reach_the_service_in_order_and_only_in_their_turn() {
    let site = Site::with_rule("algorithm = 'leaky-bucket'\nlimit = '1/s'\nburst = 3");
    let seen = Arc::new(Mutex::new(Vec::new()));
    let record = service_fn(|request: Request<String>| {
        seen.lock().unwrap().push(request.uri().to_string());
        async { Ok::<_, Infallible>(Response::new(String::new())) }
    });
    let mut service = RateLimitLayer::from(site.gate.clone()).layer(record);
    let mut call = |path| Box::pin(now(service.ready()).unwrap().call(get_from(1, path)));
    let status =
        |polled: Poll<Result<Response<_>, _>>| polled.map(|r| r.unwrap().status().as_u16());

    let mut calls = ["/a", "/b", "/c", "/d"].map(&mut call);
    let first_polls = calls.each_mut().map(|call| status(poll(call.as_mut())));
    assert_eq!(
        first_polls,
        [
            Poll::Ready(200),
            Poll::Pending,
            Poll::Pending,
            Poll::Ready(429)
        ]
    );
    assert_eq!((seen.lock().unwrap().len(), site.gate.held()), (1, 2));

    let [_, mut second, mut third, _] = calls;
    site.clock.advance(seconds(1));
    assert_eq!(status(poll(third.as_mut())), Poll::Pending);
    assert_eq!(status(poll(second.as_mut())), Poll::Ready(200));
    drop(third);
    assert_eq!(site.gate.held(), 0);
    assert_eq!(*seen.lock().unwrap(), ["/a", "/b"]);
}

#[test]
fn a_nested_router_is_matched_on_the_path_that_the_client_sent() {
    let layer = RateLimitLayer::new(policy(&rule("limit = '1/h'\nmatch.path = '/api/x'")));
    let app = Router::new().nest(
        "/api",
        Router::new().route("/x", get(async || "")).layer(layer),
    );
    let status = || {
        now(app.clone().oneshot(get_from(1, "/api/x")))
            .unwrap()
            .status()
    };
    assert_eq!([status(), status()], [200, 429]);
}

#[test]
fn a_reload_reaches_services_that_are_already_made() {
    let layer = RateLimitLayer::new(policy(&rule("limit = '2/h'")));
    let serving = layer.clone();
    assert_eq!(passes(&serving, || get_from(1, "/")), 2);
    layer.gate().reload(policy(&rule("limit = '5/h'")));
    assert_eq!(passes(&serving, || get_from(1, "/")), 3);
}

#[test]
fn rules_that_cannot_be_decided_together_are_an_error_and_not_a_pass() {
    let leaky = rule("limit = '1/s'\nalgorithm = 'leaky-bucket'");
    let layer = RateLimitLayer::new(policy(&(leaky.replace("'r'", "'a'") + &leaky)));
    let lines = logged(|| assert_eq!(send(&layer, get_from(1, "/")).status(), 500));
    assert_has(&lines[0], "leaky");
}

#[test]
fn a_leaky_bucket_that_lets_nobody_wait_keeps_its_spacing() {
    let site = Site::with_rule("limit = '10/10s'\nalgorithm = 'leaky-bucket'\nmax_delay = '0s'");
    let layer = RateLimitLayer::from(site.gate.clone());
    for _ in 0..3 {
        assert_eq!(passes(&layer, || get_from(1, "/")), 1);
        assert_eq!(header(&send(&layer, get_from(1, "/")), "retry-after"), "1");
        site.clock.advance(seconds(1));
    }
}
