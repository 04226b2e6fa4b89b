//! What the decision API answers.

use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::common::{Request, Server, eventually};
use crate::remaining;

const POLICY: &str = r#"
[[rule]]
name = "site"
key = "global"
limit = "100/h"

[[rule]]
name = "user"
key = "header:x-user"
limit = "10/h"
plans = { pro = "50/h" }
exempt_keys = ["monitor"]
"#;

#[test]
fn the_eleventh_request_is_told_when_to_retry() {
    let server = Server::start(&["--limit", "10/h"]);
    let first = server.post("/v1/check?key=alice", "");
    assert_eq!(first.header("content-type"), Some("application/json"));
    assert_eq!(
        first.header("ratelimit-policy"),
        Some(r#""default";q=10;w=3600"#)
    );
    assert!(first.header("ratelimit").unwrap().contains(";a=9;"));
    assert_eq!(first.header("retry-after"), None);
    assert_eq!(
        first.json(),
        json!({"allowed": true, "remaining": 9, "retry_after": 0, "reset_after": 3600, "delay": 0})
    );
    for _ in 1..10 {
        assert_eq!(server.post("/v1/check?key=alice", "").status, 200);
    }
    let rejected = server.post("/v1/check?key=alice", "");
    assert_eq!(rejected.status, 429);
    assert_eq!(rejected.json()["allowed"], false);
    let wait = rejected.json()["retry_after"].as_f64().unwrap();
    assert!(wait > 3000.0 && wait <= 3600.0, "{wait}");
    let rounded_up = wait.ceil().to_string();
    assert_eq!(rejected.header("retry-after"), Some(&*rounded_up));
    assert_eq!(server.post("/v1/check?key=bob", "").status, 200);
}

#[test]
fn racing_clients_get_exactly_the_limit_from_every_algorithm() {
    for algorithm in spillgate::Algorithm::ALL {
        let algorithm = algorithm.to_string();
        let limit = ["--limit", "100/366day", "--algorithm", &algorithm];
        let server = Server::start(&[&limit[..], &["--threads", "3"]].concat());
        let admitted: usize = thread::scope(|scope| {
            let racer = || {
                let (mut client, request) = (server.connect(), Request::post("/v1/check?key=k"));
                (0..50)
                    .filter(|_| client.send(&request).status == 200)
                    .count()
            };
            let racers: Vec<_> = (0..6).map(|_| scope.spawn(racer)).collect();
            racers.into_iter().map(|it| it.join().unwrap()).sum()
        });
        assert_eq!(admitted, 100, "{algorithm}");
    }
}

#[test]
fn a_key_is_the_same_however_it_is_written() {
    let server = Server::start(&["--limit", "100/h"]);
    let keys: [&[(&str, &str)]; 6] = [
        &[
            ("key=42", ""),
            ("", r#"{"key":42}"#),
            ("", r#"{"key":42.0,"rule":"default","cost":1.0}"#),
            ("", r#"{"key":["42"],"plan":null,"cost":null,"wait":null}"#),
            ("cost=1", "\u{feff}{\r\n \"key\": \"4\\u0032\"\r\n}\r\n"),
        ],
        &[("key=-7", ""), ("", r#"{"key":-7}"#)],
        &[("key=caf%C3%A9+a%2Bb", ""), ("", r#"{"key":"café a+b"}"#)],
        &[("key=a&key=1", ""), ("", r#"{"key":["a",1]}"#)],
        &[("key=a1", "")],
        &[("key=192.0.2.1", ""), ("key=::ffff:192.0.2.1", "")],
    ];
    for spellings in keys {
        for (used, (query, body)) in spellings.iter().enumerate() {
            let reply = server.post(&format!("/v1/check?{query}"), body);
            assert_eq!(reply.json()["remaining"], 99 - used, "{query} {body}");
        }
    }
}

#[test]
fn a_cost_above_the_limit_is_never_to_be_retried() {
    let server = Server::start(&["--limit", "10/h"]);
    let never = server.post("/v1/check?key=a&cost=11", "");
    assert_eq!((never.status, never.header("retry-after")), (429, None));
    assert_eq!(never.json()["retry_after"], json!(null));
    assert_eq!(server.post("/v1/check?key=a&cost=10", "").status, 200);
}

#[test]
fn peek_charges_nothing_and_reset_forgets() {
    let server = Server::start(&["--limit", "2/h"]);
    assert_eq!(server.post("/v1/peek?key=a", "").json()["allowed"], true);
    let reset = || server.post("/v1/reset", r#"{"key":"a"}"#).json();
    assert_eq!(reset(), json!({"existed": false}));
    assert_eq!(server.post("/v1/check?key=a&cost=2", "").status, 200);
    let peek = server.post("/v1/peek?key=a", "");
    assert_eq!((peek.status, &peek.json()["allowed"]), (200, &json!(false)));
    assert_eq!(reset(), json!({"existed": true}));
    assert_eq!(remaining(&server, "key=a"), 2);
}

#[test]
fn a_blocked_user_does_not_drain_a_shared_limit() {
    let server = Server::with_policy(POLICY, &[]);
    let both = r#"{"all":[{"rule":"site"},{"rule":"user","key":"alice","cost":2}]}"#;
    assert_eq!(server.post("/v1/peek", both).json()["allowed"], true);
    let replies: Vec<_> = (0..20).map(|_| server.post("/v1/check", both)).collect();
    assert_eq!(replies.iter().filter(|it| it.status == 200).count(), 5);
    assert_eq!(replies[19].json()["rejected_by"], json!(["user"]));
    assert_eq!(remaining(&server, "rule=site"), 95);
}

#[test]
fn plans_and_exemptions_apply() {
    let server = Server::with_policy(POLICY, &[]);
    let pro = server.post("/v1/check?rule=user&key=alice&plan=pro", "");
    assert_eq!(pro.json()["remaining"], 49);
    let exempt = server.post("/v1/check?rule=user&key=monitor&cost=999", "");
    assert_eq!(exempt.status, 200);
    assert_eq!(exempt.json()["remaining"], json!(null));
}

#[test]
fn a_batch_is_decided_independently_and_in_order() {
    let server = Server::start(&["--limit", "3/h"]);
    let calls = json!([{"key":"a","cost":2}, {"key":"a","cost":2}, {"key":"b"}, {"key":"a"}]);
    let reply = server.post("/v1/batch", &calls.to_string());
    assert_eq!(reply.status, 200);
    let answers = reply.json();
    let answers = (answers.as_array().unwrap().iter())
        .map(|answer| json!([answer["allowed"], answer["remaining"]]));
    assert_eq!(
        json!(answers.collect::<Vec<_>>()),
        json!([[true, 1], [false, 1], [true, 2], [true, 0]])
    );
    assert_eq!(server.post("/v1/batch", "[]").json(), json!([]));

    let largest: Vec<_> = (0..10_000)
        .map(|n| json!({"key": [n, "padding"]}))
        .collect();
    let answers = server.post("/v1/batch", &json!(largest).to_string()).json();
    assert_eq!(answers.as_array().unwrap().len(), 10_000);
}

#[test]
fn a_leaky_bucket_reports_the_delay_without_holding() {
    let server = Server::start(&["--limit", "2/2h", "--algorithm", "leaky-bucket"]);
    assert_eq!(server.post("/v1/check?key=a", "").json()["delay"], 0);
    // An hour's wait is beyond the default max_delay.
    assert_eq!(server.post("/v1/check?key=a&wait=true", "").status, 429);
    let second = server.post("/v1/check?key=a", "").json();
    assert!(second["delay"].as_f64().unwrap() > 3000.0, "{second}");
}

#[test]
fn a_waiting_call_is_held_until_its_turn() {
    let server = Server::start(&["--limit", "1/300ms", "--max-delay", "1min"]);
    let start = Instant::now();
    for _ in 0..3 {
        let reply = server.post("/v1/check", r#"{"key":"a","wait":true}"#);
        assert_eq!(reply.status, 200);
    }
    assert!(start.elapsed() >= Duration::from_millis(590));
}

#[test]
fn a_waiter_that_leaves_gives_its_turn_back() {
    let server = Server::start(&["--limit", "1/h", "--max-delay", "1day"]);
    let next_turn = || server.post("/v1/peek?key=a", "").json()["retry_after"].as_f64();
    server.post("/v1/check?key=a", "");
    let mut waiter = server.connect();
    waiter.write(Request::post("/v1/check?key=a&wait=true").to_bytes());
    eventually("the booking", || next_turn().filter(|wait| *wait > 3600.0));
    drop(waiter);
    eventually("the refund", || next_turn().filter(|wait| *wait <= 3600.0));
}

#[test]
fn probes_answer() {
    let server = Server::start(&["--limit", "0/h"]);
    for path in ["/healthz", "/readyz"] {
        assert_eq!(server.get(path).json(), json!({"status": "ok"}));
        assert_eq!(server.send(&Request::new("HEAD", path)).status, 200);
    }
}
