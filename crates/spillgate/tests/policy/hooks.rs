//! What a program adds to the layer: costs, limits, rejections, and a limiter of its own.

use axum::body::Body;
use axum::extract::connect_info::MockConnectInfo;
use axum::routing::get;
use axum::{Extension, Router};
use bytes::Bytes;
use http::request::Parts;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, StreamBody};
use spillgate::http::{RateLimitLayer, Rejection};
use spillgate::policy::{Policy, RuleBuilder};
use spillgate::{Decision, Limit, ManualClock, MemoryStore};
use tower::ServiceExt;

use crate::layer::{get_from, hourly, passes, send};
use crate::support::*;

fn log(rate: &str) -> Limit {
    Limit::sliding_log(rate.parse().unwrap())
}

fn number_in(request: &Parts) -> Option<u64> {
    request.uri.query()?.parse().ok()
}

fn hourly_by_query(request: &Parts) -> Option<Limit> {
    Some(log(&format!("{}/h", number_in(request)?)))
}

fn layer_of(fields: &str) -> RateLimitLayer {
    Site::with_rule(fields).gate.into()
}

fn call(app: &Router, path: &str) -> Response<Bytes> {
    let request = Request::get(path).body(Body::empty()).unwrap();
    let (head, body) = now(app.clone().oneshot(request)).unwrap().into_parts();
    Response::from_parts(head, now(body.collect()).unwrap().to_bytes())
}

fn mocked(app: Router, layer: RateLimitLayer) -> Router {
    let peer = std::net::SocketAddr::from(([192, 0, 2, 1], 4000));
    app.layer(layer).layer(MockConnectInfo(peer))
}

#[test]
fn a_custom_rejection_is_no_success() {
    let layer = hourly(0).with_rejection(|_| Response::new("Slow down"));
    let answer = send(&layer, get_from(1, "/"));
    assert_eq!(answer.status(), 429);
    assert_eq!(answer.body(), "Slow down");
    // With no address, the fault is the server's.
    assert_eq!(send(&layer, Request::default()).status(), 500);
}

#[test]
fn a_custom_grpc_status_keeps_its_200() {
    let layer = hourly(0).with_rejection_response(|_, _, _| [("grpc-status", "8")]);
    assert_eq!(send(&layer, get_from(1, "/")).status(), 200);
}

#[test]
fn the_hook_sees_the_request_and_the_rule_with_the_longest_wait() {
    // A rule that can delay takes the layer's other path.
    for delay in ["0s", "1s"] {
        let named = |name, limit| format!("[[rule]]\nname = '{name}'\nlimit = '{limit}'\n");
        let rules = named("roomy", "9/day") + &named("short", "1/min") + &named("long", "1/h");
        let rules = rules + &named("shadow", "1/day") + "shadow = true\n";
        let site = Site::new(&(rules + &rule(&format!("limit = '1/2min'\nmax_delay = '{delay}'"))));
        let layer = RateLimitLayer::from(site.gate).with_rejection_response(|_, request, rule| {
            let text = format!("{} by {}", request.uri, rule.unwrap().name());
            (StatusCode::FORBIDDEN, axum::response::Html(text))
        });
        assert_eq!(passes(&layer, || get_from(1, "/")), 1);
        let answer = send(&layer, get_from(1, "/a"));
        assert_eq!(answer.status(), 403);
        assert_eq!(answer.body(), "/a by long");
        assert_has(header(&answer, "content-type"), "text/html");
        assert_has(header(&answer, "ratelimit"), "\"long\";a=0");
    }
}

#[test]
fn a_hook_whose_body_fails_leaves_the_usual_answer() {
    let layer = hourly(0).with_rejection_response(|_, _, _| {
        let failure = Err::<hyper::body::Frame<Bytes>, _>(std::io::Error::other("broken"));
        Body::new(StreamBody::new(futures_lite::stream::once(failure)))
    });
    assert_eq!(json(&send(&layer, get_from(1, "/")))["status"], 429);
}

#[test]
fn a_cost_from_the_request_applies_to_rules_that_give_none() {
    let calls = "[[rule]]\nname = 'calls'\nlimit = '5/h'\ncost = 1";
    let layer = layer_of(&format!("limit = '100/h'\n{calls}"))
        .with_cost(|request| number_in(request).unwrap());
    assert_eq!(passes(&layer, || get_from(1, "/?30")), 3);
    assert_eq!(passes(&layer, || get_from(1, "/?0")), 2);
    assert_eq!(send(&layer, get_from(2, "/?101")).status(), 429);
    assert_eq!(send(&layer, get_from(2, "/?1000000000001")).status(), 400);
}

#[test]
fn a_limit_from_the_request_keeps_usage_and_counts() {
    let layer = hourly(1).with_limit(hourly_by_query);
    assert_eq!(passes(&layer, || get_from(1, "/?3")), 3);
    assert_eq!(passes(&layer, || get_from(1, "/?5")), 2);
    assert_eq!(passes(&layer, || get_from(1, "/")), 0);
    assert_eq!(passes(&layer, || get_from(2, "/")), 1);
    let answer = send(&layer, get_from(3, "/?7"));
    assert_eq!(
        header(&answer, "ratelimit-policy"),
        "\"default\";q=7;w=3600"
    );
    let policy = layer.gate().current();
    assert_eq!(policy.counts().next().unwrap().1.allowed, 7);

    // More limits than the layer keeps ready.
    for count in 10..1200 {
        assert_eq!(
            send(&layer, get_from(4, &format!("/?{count}"))).status(),
            200
        );
    }
    assert_eq!(passes(&layer, || get_from(4, "/?1192")), 2);
}

#[test]
fn a_limit_from_the_request_leaves_the_rest_of_the_policy_in_force() {
    let first =
        "limit = '1/h'\nalgorithm = 'sliding-log'\nban = '2h'\noverrides.'192.0.2.9' = '2/h'";
    let layer = layer_of(&format!(
        "{first}\n[[rule]]\nname = 'ceiling'\nlimit = '6/h'"
    ))
    .with_limit(hourly_by_query);
    assert_eq!(passes(&layer, || get_from(1, "/?99")), 6);
    assert_eq!(passes(&layer, || get_from(9, "/?99")), 2);
    assert_eq!(passes(&layer, || get_from(2, "/?3")), 3);
    assert_eq!(
        header(&send(&layer, get_from(2, "/?99")), "retry-after"),
        "7200"
    );

    layer.gate().reload(policy(&rule(first)));
    assert_eq!(passes(&layer, || get_from(1, "/?99")), 9);
}

#[test]
fn a_leaky_bucket_from_the_request_spaces_requests_out() {
    use tower::Layer;

    let leaky = |_: &Parts| Some(Limit::leaky_bucket("2/2s".parse().unwrap()));
    let site = Site::with_rule("limit = '9/h'");
    let layer = RateLimitLayer::from(site.gate).with_limit(leaky);
    assert_eq!(send(&layer, get_from(1, "/")).status(), 200);
    let service = layer.layer(Router::new());
    let mut second = Box::pin(service.oneshot(get_from(1, "/")));
    assert!(poll(second.as_mut()).is_pending());
    site.clock.advance(seconds(1));
    assert!(poll(second.as_mut()).is_ready());

    let counting = layer_of("limit = '9/h'\ncount.status = 401").with_limit(leaky);
    let lines = logged(|| assert_eq!(send(&counting, get_from(1, "/")).status(), 500));
    assert_has(&lines[0], "leaky");
}

#[test]
fn a_layer_shares_usage_bans_and_limit_with_its_limiter() {
    for (name, shown) in [("api", "api"), ("größe\n", "default")] {
        let clock = ManualClock::new();
        let store = MemoryStore::builder().clock(&clock).build();
        let limiter = store.limiter(name, log("3/min"));
        let limiter = limiter.with_ban(seconds(900)).unwrap();
        let layer = RateLimitLayer::from(limiter.clone());
        assert!(limiter.check("192.0.2.1").is_allowed());
        assert_eq!(passes(&layer, || get_from(1, "/")), 2);
        assert_eq!(limiter.peek("192.0.2.1").retry_after(), Some(seconds(900)));

        limiter.set_limit(log("5/min"));
        assert_eq!(passes(&layer, || get_from(2, "/")), 5);
        let answer = send(&layer, get_from(3, "/"));
        assert_eq!(
            header(&answer, "ratelimit-policy"),
            format!("\"{shown}\";q=5;w=60")
        );
    }
}

#[test]
fn raising_a_limiter_s_limit_moves_up_those_who_wait_in_its_layer() {
    use tower::Layer;

    let leaky = |rate: &str| Limit::leaky_bucket(rate.parse().unwrap());
    let clock = ManualClock::new();
    let limiter = spillgate::Limiter::with_clock(leaky("3/min"), &clock);
    let layer = RateLimitLayer::from(limiter.clone());
    for (client, raised, interval) in [(1, "6/min", 10), (2, "60/min", 1)] {
        assert_eq!(send(&layer, get_from(client, "/")).status(), 200);
        let service = layer.layer(Router::new());
        let mut second = Box::pin(service.oneshot(get_from(client, "/")));
        assert!(poll(second.as_mut()).is_pending());
        limiter.set_limit(leaky(raised));
        assert!(poll(second.as_mut()).is_pending());
        clock.advance(seconds(interval));
        assert!(poll(second.as_mut()).is_ready(), "{raised}");
    }
}

#[test]
fn a_handler_can_read_the_decision() {
    let left = async |decision: Option<Extension<Decision>>| {
        format!("{:?}", decision.map(|it| it.remaining()))
    };
    let app = || Router::new().route("/", get(left));
    for (fields, expected) in [
        ("", "Some(4)"),
        ("max_delay = '1s'", "Some(4)"),
        ("count.status = 401", "Some(4)"),
        ("match.path = '/other'", "None"),
    ] {
        let layer = layer_of(&format!("limit = '5/h'\n{fields}")).with_decision_extension();
        assert_eq!(call(&mocked(app(), layer), "/").body(), expected);
    }
}

#[test]
fn rules_in_rust_count_failures_and_ban() {
    let login = RuleBuilder::new("login").limit(log("2/min"));
    let login = login.count([401]).ban(seconds(900));
    let site = Site::of(Policy::from_rules([login]).unwrap());
    let app = Router::new()
        .route("/right", get(async || ""))
        .route("/wrong", get(async || StatusCode::UNAUTHORIZED));
    let app = mocked(app, site.gate.into());
    let paths = ["/right", "/right", "/wrong", "/right", "/wrong", "/right"];
    let statuses = paths.map(|path| call(&app, path).status());
    assert_eq!(statuses, [200, 200, 401, 200, 401, 429]);
    assert_eq!(header(&call(&app, "/right"), "retry-after"), "900");
}

#[test]
fn a_handler_can_return_a_rejection() {
    let limiter = spillgate::Limiter::new(log("0/min"));
    let rejection = Rejection::from_decision(&limiter.check(1), "r", limiter.limit()).unwrap();
    let app = Router::new().route("/", get(async move || rejection));
    assert_eq!(json(&call(&app, "/"))["violated-policies"][0], "r");
}

#[test]
fn middleware_of_any_framework_gets_keys_plans_costs_and_slots() {
    let site = Site::with_rule("limit = '4/h'\nplans.pro = '6/h'\nconcurrency = 1");
    let sent = request("/");
    let admit = |key| {
        let request = sent.view().key(key).plan("pro").cost(3);
        now(site.gate.admit(&request)).map_err(|rejection| rejection.status())
    };
    for left in [3, 0] {
        let admitted = admit(Some("ann")).unwrap();
        assert_eq!(admit(Some("ann")).unwrap_err(), 429);
        let mut response = Response::new(());
        now(admitted.finish(StatusCode::OK, response.headers_mut()));
        assert_has(
            header(&response, "ratelimit"),
            &format!("\"r/1h\";a={left};"),
        );
    }
    assert!(admit(Some("ann")).is_err() && admit(None).is_ok());
}
