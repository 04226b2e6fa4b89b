//! `POST /json` and `/healthcheck`.

use std::time::{SystemTime, UNIX_EPOCH};

use crate::support::*;

const YEAR: u64 = 365 * 86_400;

#[test]
fn the_answer_is_protobufs_json_and_counts_down_to_the_windows_end() {
    let server = serve(
        "- { key: user, <1, name: each> }\n- { key: banned, <0> }",
        &[],
    );
    let left = || {
        YEAR - SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap()
            .as_secs()
            % YEAR
    };
    let most = left();
    let reply = server.post("/json", &call("user=a other=a banned=a").to_string());
    let mut body = reply.json();
    for position in [0, 2] {
        let status = body["statuses"][position].as_object_mut().unwrap();
        let reset = status.remove("durationUntilReset").unwrap();
        let seconds = reset
            .as_str()
            .unwrap()
            .trim_end_matches('s')
            .parse()
            .unwrap();
        assert!((left()..=most).contains(&seconds), "{reset}");
    }
    let limit = json!({"name": "each", "requestsPerUnit": 1, "unit": "YEAR"});
    let statuses = json!([
        {"code": "OK", "currentLimit": limit, "limitRemaining": 1},
        {"code": "OK"},
        {"code": "OVER_LIMIT", "currentLimit": {"unit": "YEAR"}},
    ]);
    assert_eq!(
        body,
        json!({"overallCode": "OVER_LIMIT", "statuses": statuses})
    );
    assert_eq!(reply.header("content-type"), Some("application/json"));

    let health = server.get("/healthcheck");
    assert_eq!((health.status, &*health.body), (200, "OK"));
}

#[test]
fn either_spelling_of_names_numbers_and_units_is_taken() {
    let server = serve("- { key: user, <1> }", &[]);
    let call = json!({"domain": "d", "hits_addend": "2", "descriptors": [
        {"entries": [{"key": "a"}], "limit": {"requests_per_unit": "9", "unit": 6}},
        {"entries": null, "limit": {"requestsPerUnit": 9.0, "unit": "YEAR"}, "hits_addend": 3},
    ]});
    assert_eq!(ask_json(&server, &call), "200 ok:7/9 ok:6/9");
}

#[test]
fn a_bad_call_names_its_cause_and_charges_nothing() {
    let server = serve("- { key: user, <1> }", &[]);
    let user = descriptor("user=a:1");
    for (body, cause) in [
        (json!("text"), "expected an object"),
        (json!({"descriptors": [user]}), "no domain"),
        (json!({"domain": "d"}), "no descriptors"),
        (
            json!({"domain": "d", "descriptors": [user], "hits": 1}),
            "unknown field `hits`",
        ),
        (
            json!({"domain": "d", "descriptors": [user], "hitsAddend": -1}),
            "32-bit",
        ),
        (
            json!({"domain": "d", "descriptors": [user, {"limit": {"unit": "AGE"}}]}),
            "unit",
        ),
        (
            json!({"domain": "d", "descriptors": vec![json!({}); 1025]}),
            "at most 1024",
        ),
    ] {
        server
            .post("/json", &body.to_string())
            .assert_problem(400, cause);
    }
    server.post("/json", "").assert_problem(400, "EOF");
    server
        .post("/json", &" ".repeat((1 << 20) + 1))
        .assert_problem(413, "1024 KiB");
    server.get("/json").assert_problem(405, "POST");
    assert_eq!(ask(&server, "user=a"), "200 ok:0/1");
}

#[test]
fn it_is_guarded_as_the_decision_api_is() {
    let server = serve("- { key: user, <1> }", &["--token", "sesame"]);
    let request = || Request::post("/json").body(call("user=a").to_string());
    server.send(&request()).assert_problem(401, "token");
    assert_eq!(
        server
            .send(&request().header("Authorization", "Bearer sesame"))
            .status,
        200
    );
    assert_eq!(server.get("/healthcheck").status, 200);
}
