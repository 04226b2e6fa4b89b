//! The layer for clients.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::{Duration, UNIX_EPOCH};

use http::{Request, Response};
use spillgate::http::{NoTurn, PacingLayer, parse_retry_after};
use spillgate::{Limit, ManualClock, MemoryStore, Store};
use tower::{Layer, ServiceExt, service_fn};

use crate::support::*;

/// Sends all at once, to a server that answers the second that it gets with `refusal`. Returns each
/// path with the second at which it arrived.
fn arrivals(
    layer: impl FnOnce(PacingLayer) -> PacingLayer,
    limit: Limit,
    refusal: &'static [(&str, &str)],
    urls: &[&str],
) -> Vec<String> {
    let (clock, seen) = (ManualClock::new(), Arc::new(Mutex::new(Vec::new())));
    let store = Store::from(MemoryStore::builder().clock(&clock).build());
    let (time, log) = (clock.clone(), Arc::clone(&seen));
    let server = service_fn(move |request: Request<()>| {
        let mut log = log.lock().unwrap();
        log.push(format!("{}@{}", request.uri().path(), time.now().as_secs()));
        let head = Response::builder().status(if log.len() == 2 { 429 } else { 200 });
        let head = (refusal.iter()).fold(head, |head, (name, value)| head.header(*name, *value));
        std::future::ready(Ok::<_, Infallible>(head.body(()).unwrap()))
    });
    let client = layer(store.limiter("out", limit).into()).layer(server);
    let call = |url: &&str| Box::pin(client.clone().oneshot(Request::get(*url).body(()).unwrap()));
    let mut calls = Vec::from_iter(urls.iter().map(call));
    for _ in 0..100 {
        calls.retain_mut(|call| match poll(call.as_mut()) {
            Poll::Ready(Err(error)) => {
                assert!(error.is::<NoTurn>(), "{error}");
                seen.lock().unwrap().push("unsent".to_owned());
                false
            }
            answer => answer.is_pending(),
        });
        clock.advance(seconds(1));
    }
    std::mem::take(&mut seen.lock().unwrap())
}

const FOUR: [&str; 4] = ["http://a/1", "http://A/2", "http://user@a/3", "http://a/4"];

fn each_second() -> Limit {
    Limit::leaky_bucket("1/s".parse().unwrap())
}

#[test]
fn each_host_is_paced_by_itself() {
    let seen = arrivals(
        |it| it,
        each_second(),
        &[],
        &["http://a/1", "http://a/2", "http://b/3"],
    );
    assert_eq!(seen, ["/1@0", "/3@0", "/2@1"]);
    let as_one = |layer: PacingLayer| layer.with_key(|_| String::new());
    let seen = arrivals(as_one, each_second(), &[], &["http://a/1", "http://b/2"]);
    assert_eq!(seen, ["/1@0", "/2@1"]);
}

#[test]
fn retry_after_pauses_those_waiting_and_they_resume_in_order_with_no_burst() {
    let by_date = &[
        ("date", "Sun, 06 Nov 1994 08:49:07 GMT"),
        ("retry-after", "Sun, 06 Nov 1994 08:49:37 GMT"),
    ];
    for refusal in [&[("retry-after", "30")][..], by_date] {
        let seen = arrivals(|it| it, each_second(), refusal, &FOUR);
        assert_eq!(seen, ["/1@0", "/2@1", "/3@31", "/4@32"]);
    }
    let roomy = Limit::token_bucket("10/10s".parse().unwrap());
    let seen = arrivals(|it| it, roomy, &[("retry-after", "30")], &FOUR);
    assert_eq!(seen, ["/1@0", "/2@0", "/3@30", "/4@31"]);
}

#[test]
fn waits_pauses_and_costs_have_their_bounds() {
    let refusal = &[("retry-after", "999999999999999999999")];
    let seen = arrivals(
        |it| it.with_max_pause(seconds(9)),
        each_second(),
        refusal,
        &FOUR[..3],
    );
    assert_eq!(seen, ["/1@0", "/2@1", "/3@10"]);
    let seen = arrivals(
        |it| it.with_max_wait(seconds(9)),
        each_second(),
        refusal,
        &FOUR[..3],
    );
    assert_eq!(seen, ["/1@0", "/2@1", "unsent"]);
    assert_eq!(
        arrivals(|it| it.with_cost(|_| 2), each_second(), &[], &FOUR[..1]),
        ["unsent"]
    );
}

#[test]
fn calls_that_time_out_leave_their_turns_to_the_next() {
    let clock = ManualClock::new();
    let store = Store::from(MemoryStore::builder().clock(&clock).build());
    let server = service_fn(|_| std::future::ready(Ok::<_, Infallible>(Response::new(()))));
    let client = PacingLayer::from(store.limiter("out", each_second())).layer(server);
    let (mut calls, mut sent_at) = (Vec::new(), Vec::new());
    for second in 0..30 {
        calls
            .extend([(); 2].map(|()| (second, Box::pin(client.clone().oneshot(Request::new(()))))));
        calls.retain_mut(|(start, call)| {
            (poll(call.as_mut()).map(|_| sent_at.push(second))).is_pending() && second < *start + 3
        });
        clock.advance(seconds(1));
    }
    assert_eq!(sent_at, Vec::from_iter(0..30));
}

#[test]
fn retry_after_is_seconds_or_a_date() {
    let now = UNIX_EPOCH + seconds(784_111_777);
    for (text, expected) in [
        (" 120 ", Some(120.0)),
        ("1.5", Some(1.5)),
        ("Sunday, 06-Nov-94 08:49:47 GMT", Some(10.0)),
        ("Sun Nov  6 08:00:00 1994", Some(0.0)),
        ("-1", None),
        ("inf", None),
        ("", None),
    ] {
        assert_eq!(
            parse_retry_after(text, now),
            expected.map(Duration::from_secs_f64),
            "{text}"
        );
    }
}

#[test]
fn requests_that_a_busy_client_held_back_do_not_leave_together() {
    #[derive(Clone)]
    struct ReadyAtTen(ManualClock);

    impl tower::Service<Request<()>> for ReadyAtTen {
        type Response = Response<u64>;
        type Error = Infallible;
        type Future = std::future::Ready<Result<Response<u64>, Infallible>>;

        fn poll_ready(&mut self, _: &mut std::task::Context<'_>) -> Poll<Result<(), Infallible>> {
            if self.0.now() < seconds(10) {
                Poll::Pending
            } else {
                Poll::Ready(Ok(()))
            }
        }

        fn call(&mut self, _: Request<()>) -> Self::Future {
            std::future::ready(Ok(Response::new(self.0.now().as_secs())))
        }
    }

    let clock = ManualClock::new();
    let store = Store::from(MemoryStore::builder().clock(&clock).build());
    let daily = store.limiter("daily", Limit::fixed_window("9/day".parse().unwrap()));
    let client =
        PacingLayer::from(store.limiter("out", each_second())).layer(ReadyAtTen(clock.clone()));
    let budgeted = PacingLayer::from(daily.clone()).layer(ReadyAtTen(clock.clone()));
    let mut budgeted = Box::pin(budgeted.oneshot(Request::new(())));
    assert!(poll(budgeted.as_mut()).is_pending());
    let mut calls = Vec::from([(); 3].map(|()| Box::pin(client.clone().oneshot(Request::new(())))));
    let mut sent_at = Vec::new();
    for _ in 0..20 {
        calls.retain_mut(|call| {
            poll(call.as_mut())
                .map(|it| sent_at.push(*it.unwrap().body()))
                .is_pending()
        });
        clock.advance(seconds(1));
    }
    assert_eq!(sent_at, [10, 11, 12]);
    now(budgeted).unwrap();
    assert_eq!(
        now(daily.peek("")).unwrap().remaining(),
        8,
        "it pays for one turn"
    );
}

#[tokio::test]
#[cfg(feature = "reqwest")]
async fn a_reqwest_client_is_paced_and_obeys_retry_after() {
    use axum::routing::get;
    use reqwest_middleware::{ClientBuilder, Error, reqwest};

    let busy = async || {
        (
            http::StatusCode::TOO_MANY_REQUESTS,
            [("retry-after", "600")],
        )
    };
    let app = (axum::Router::new().route("/", get(async || ()))).route("/busy", get(busy));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(axum::serve(listener, app).into_future());

    let clock = ManualClock::new();
    let store = Store::from(MemoryStore::builder().clock(&clock).build());
    let limiter = store.limiter("out", Limit::token_bucket("4/4s".parse().unwrap()));
    let pacing = PacingLayer::from(limiter)
        .with_key(|head| format!("{:?}", head.headers["account"]))
        .with_cost(|head| *head.extensions.get().unwrap())
        .with_max_wait(seconds(2));
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let client = ClientBuilder::new(client).with(pacing).build();
    let call = async |path: &str, account: &str, cost: u64| {
        let request = client.get(format!("http://{address}{path}"));
        let request = request.header("account", account).with_extension(cost);
        match request.send().await {
            Ok(response) => Ok(response.status().as_u16()),
            Err(Error::Middleware(error)) => Err(error.downcast::<NoTurn>().unwrap().retry_after()),
            Err(other) => panic!("{other}"),
        }
    };

    assert_eq!(call("/", "a", 4).await, Ok(200));
    assert_eq!(call("/", "a", 3).await, Err(Some(seconds(1))));
    assert_eq!(call("/", "b", 5).await, Err(None));
    let mut waiting = Box::pin(call("/", "a", 2));
    assert!(poll(waiting.as_mut()).is_pending());
    clock.advance(seconds(2));
    assert_eq!(waiting.await, Ok(200));

    assert_eq!(call("/busy", "b", 1).await, Ok(429));
    assert!(call("/", "b", 1).await.unwrap_err() > Some(seconds(590)));
}
