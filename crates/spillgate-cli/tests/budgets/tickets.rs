//! Reserve and settle in the decision API.

use std::{fs, thread};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::fleet::*;

const BUDGET: &str = "limit = '10000/day'";

#[track_caller]
fn settle(server: &Server, ticket: &str, cost: impl Into<Value>) -> Value {
    call(
        server,
        "/v1/settle",
        json!({"ticket": ticket, "cost": cost.into()}),
    )
}

fn settled(remaining: u64) -> Value {
    json!({"settled": true, "remaining": remaining})
}

fn not_settled() -> Value {
    json!({"settled": false, "remaining": null})
}

fn in_parallel<T: Send>(count: usize, task: impl Fn(usize) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let task = &task;
        let running = Vec::from_iter((0..count).map(|nth| scope.spawn(move || task(nth))));
        running.into_iter().map(|it| it.join().unwrap()).collect()
    })
}

pub fn any_node_settles_a_ticket_once(store: &str) {
    let fleet = Fleet::start(store, &rule(BUDGET));
    let answers = in_parallel(20, |nth| {
        let reply = fleet.api(nth).post("/v1/reserve?key=a&cost=1000", "");
        let ticket = reply.json()["ticket"].as_str().map(str::to_owned);
        assert_eq!(reply.status, if ticket.is_some() { 200 } else { 429 });
        ticket.map(|ticket| (nth, ticket))
    });
    let tickets = Vec::from_iter(answers.into_iter().flatten());
    assert_eq!(tickets.len(), 10);
    for ((issuer, ticket), done) in tickets.iter().zip(1..) {
        assert_eq!(
            settle(fleet.api(issuer + 1), ticket, 400),
            settled(600 * done)
        );
        assert_eq!(settle(fleet.api(*issuer), ticket, 0), not_settled());
        assert_eq!(settle(fleet.api(issuer + 1), ticket, 9000), not_settled());
    }
    (0..2).for_each(|node| fleet.await_remaining(node, "key=a", 6000));

    // An excess is charged, into debt if need be.
    let [small, large] = [(); 2].map(|()| reserve(fleet.api(0), json!({"key": "b", "cost": 10})));
    assert_eq!(settle(fleet.api(1), &small, 990), settled(9000));
    assert_eq!(settle(fleet.api(1), &large, 20_000), settled(0));
    assert_eq!(fleet.api(0).post("/v1/reserve?key=b", "").status, 429);
}

pub fn of_parallel_settles_one_counts(store: &str) {
    let fleet = Fleet::start(store, &rule(BUDGET));
    reserve(fleet.api(0), json!({"key": "a", "cost": 5000}));
    for round in 1..=5 {
        let ticket = reserve(fleet.api(0), json!({"key": "a", "cost": 1000}));
        let mut answers = in_parallel(16, |nth| settle(fleet.api(nth), &ticket, 400));
        answers.retain(|answer| *answer != not_settled());
        assert_eq!(answers, [settled(5000 - 400 * round)]);
    }
    assert_eq!(fleet.remaining(1, "key=a"), 3000);
}

pub fn a_ticket_cannot_be_forged(store: &str) {
    let fleet = Fleet::start(store, &rule(BUDGET));
    reserve(fleet.api(0), json!({"key": "alice", "cost": 5000}));
    let ticket = reserve(fleet.api(0), json!({"key": "alice", "cost": 1}));
    let bytes = URL_SAFE_NO_PAD.decode(&ticket).unwrap();
    assert!(!String::from_utf8_lossy(&bytes).contains("alice"));

    let mut client = fleet.api(1).connect();
    let mut attempt = |ticket: &str| {
        let reply = client.send(&Request::post(&format!(
            "/v1/settle?cost=0&ticket={ticket}"
        )));
        match reply.status {
            200 => assert_eq!(reply.json(), not_settled(), "{ticket}"),
            _ => assert_eq!(reply.status, 400, "{ticket}"),
        }
        reply.status
    };
    for length in 0..ticket.len() {
        assert_eq!(attempt(&ticket[..length]), 400);
    }
    // The checksum is no secret, so each change is also tried with one that fits.
    let mut well_formed = 0;
    for at in 6..bytes.len() {
        let mut altered = bytes.clone();
        altered[at] ^= 1;
        assert_eq!(attempt(&URL_SAFE_NO_PAD.encode(&altered)), 400);
        let checksum = Sha256::digest(&altered[6..]);
        altered[..6].copy_from_slice(&checksum[..6]);
        well_formed += usize::from(attempt(&URL_SAFE_NO_PAD.encode(&altered)) == 200);
    }
    assert!(well_formed > bytes.len() / 2, "{well_formed}");
    let stranger = Server::with_policy(&rule(BUDGET), &[]);
    let foreign = reserve(&stranger, json!({"key": "alice", "cost": 5000}));
    assert_eq!(attempt(&foreign), 200);

    assert_eq!(fleet.remaining(0, "key=alice"), 4999);
    assert_eq!(settle(fleet.api(1), &ticket, 0), settled(5000));
}

pub fn requests_and_tokens_go_together(store: &str) {
    let policy =
        "rule = [{ name = 'requests', limit = '60/h' }, { name = 'tokens', limit = '10000/h' }]";
    let fleet = Fleet::start(store, policy);
    let both = |requests: u64, tokens: u64| {
        json!({"all": [
            {"rule": "requests", "key": "a", "cost": requests},
            {"rule": "tokens", "key": "a", "cost": tokens},
        ]})
    };
    let await_left = |requests, tokens| {
        fleet.await_remaining(0, "rule=requests&key=a", requests);
        fleet.await_remaining(0, "rule=tokens&key=a", tokens);
    };
    let ticket = reserve(fleet.api(0), both(1, 9000));
    let second = fleet.api(1).post("/v1/reserve", &both(1, 2000).to_string());
    assert_eq!(second.json()["rejected_by"], json!(["tokens"]));
    assert_eq!(second.json().get("ticket"), None);
    await_left(59, 1000);
    let by_rule = json!({"tokens": 400});
    assert_eq!(settle(fleet.api(1), &ticket, by_rule), settled(59));
    await_left(59, 9600);

    let ticket = reserve(fleet.api(0), both(5, 600));
    let unclear = fleet
        .api(1)
        .post(&format!("/v1/settle?ticket={ticket}&cost=1"), "");
    unclear.assert_problem(400, "give it by rule");
    assert_eq!(
        settle(fleet.api(1), &ticket, json!({"requests": 2, "tokens": 100})),
        settled(57)
    );
    await_left(57, 9500);

    let each = json!({"rule": "tokens", "key": "b", "cost": 500});
    let ticket = reserve(fleet.api(0), json!({"all": [each, each]}));
    let by_rule = json!({"tokens": 200});
    assert_eq!(settle(fleet.api(1), &ticket, by_rule), settled(9600));
}

pub fn a_ticket_outlives_a_reload(store: &str) {
    let gone = "[[rule]]\nname = 'gone'\nlimit = '10/day'\n";
    let fleet = Fleet::start(store, &format!("{gone}{}", rule(BUDGET)));
    let kept = reserve(fleet.api(0), json!({"key": "a", "cost": 1000}));
    let orphan = reserve(fleet.api(0), json!({"rule": "gone", "key": "a", "cost": 5}));

    let raised = rule("limit = ['50000/h', '20000/day']");
    fs::write(fleet.api(1).policy_path(), raised).unwrap();
    fleet.await_remaining(1, "key=a", 19_000);
    assert_eq!(settle(fleet.api(1), &kept, 400), settled(19_600));
    let nothing_left = json!({"settled": true, "remaining": null});
    assert_eq!(settle(fleet.api(1), &orphan, 0), nothing_left);
    assert_eq!(fleet.remaining(1, "key=a"), 19_600);
}

#[test]
fn the_metrics_count_a_reservation_once() {
    let server = Server::with_policy(&rule(BUDGET), &[]);
    let ticket = reserve(&server, json!({"key": "a", "cost": 9000}));
    assert_eq!(server.post("/v1/reserve?key=a&cost=9000", "").status, 429);
    settle(&server, &ticket, 1);
    reserve(&server, json!({"key": "a", "cost": 9000}));
    let metrics = server.get("/metrics").body;
    for (outcome, count) in [("allowed", 2), ("rejected", 1)] {
        let is_it = |line: &&str| {
            line.contains("rule=\"default\"") && line.contains(&format!("\"{outcome}\""))
        };
        let line = metrics.lines().find(is_it).unwrap();
        assert!(line.ends_with(&format!(" {count}")), "{line}");
    }
}

#[test]
fn without_the_store_a_ticket_is_settled_where_it_was_issued() {
    let (nobody_listens, _reserved) = reserve_port();
    let store = format!("redis://{nobody_listens}");
    let [own, other] = [(); 2].map(|()| Server::with_policy(&rule(BUDGET), &["--store", &store]));
    let answer = own.post("/v1/reserve?key=a&cost=1000", "").json();
    assert_eq!(answer["degraded"], true);
    let ticket = answer["ticket"].as_str().unwrap();
    assert_eq!(settle(&other, ticket, 400), not_settled());
    assert_eq!(settle(&own, ticket, 400), settled(9600));
}

#[test]
#[ignore = "needs Redis: run scripts/test"]
fn an_outage_leaves_each_node_its_own_slots_bans_and_pauses() {
    let mut redis = spillgate_test_servers::redis::Server::start();
    let policy = "rule = [
        { name = 'default', limit = '1/h', ban = '30days' },
        { name = 'out', limit = '1/h', pause = true },
        { name = 'slots', concurrency = 1, concurrency_timeout = '1h' },
    ]";
    let fleet = Fleet::start(&redis.url(), policy);
    let earlier = reserve(fleet.api(0), json!({"key": "early"}));
    redis.kill();
    let post = |node, target: &str| fleet.api(node).post(&format!("/v1/{target}"), "");
    assert_eq!(post(0, &format!("settle?ticket={earlier}")).status, 503);
    assert_eq!(post(0, &format!("renew?ticket={earlier}")).status, 503);

    for node in 0..2 {
        assert_eq!(post(node, "check?key=a").status, 200);
        assert!(retry_after(&post(node, "check?key=a")) > 86_400);
        assert_eq!(post(node, "check?rule=out&key=b&cost=0").status, 200);
        assert_eq!(
            post(node, "pause?rule=out&key=b&retry_after=7200").status,
            200
        );
        assert!(retry_after(&post(node, "check?rule=out&key=b")) > 3600);

        let ticket = |reply: Reply| reply.json()["ticket"].as_str().unwrap().to_owned();
        let first = ticket(post(node, "reserve?rule=slots&key=a"));
        let renewed = ticket(post(node, &format!("renew?ticket={first}")));
        assert_eq!(post(node, "reserve?rule=slots&key=a").status, 429);
        assert_eq!(
            post(node, &format!("settle?ticket={renewed}")).json(),
            settled(1)
        );
        assert_eq!(post(node, "reserve?rule=slots&key=a").status, 200);
    }
}
