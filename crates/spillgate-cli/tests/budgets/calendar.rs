//! Quotas that follow the calendar.

use std::fs;

use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::fleet::*;

const TOKYO: Offset = Offset::constant(9);

/// Asserts that the seconds which `ask` returns lead to the first of a month in Tokyo.
#[track_caller]
fn end_of_month(ask: impl FnOnce() -> f64) -> Timestamp {
    let slack = SignedDuration::from_secs(2);
    let (before, left, after) = (Timestamp::now(), ask(), Timestamp::now());
    assert!(left <= 31.0 * 86_400.0, "{left}");
    let left = SignedDuration::from_secs_f64(left);
    let first = TOKYO
        .to_datetime(after + left + slack)
        .date()
        .first_of_month();
    let end = TOKYO.to_timestamp(first.into()).unwrap();
    assert!(end >= before + left - slack, "{left:?} after {before}");
    end - slack
}

fn use_the_month_up(first: &Server, second: &Server) {
    let end = end_of_month(|| {
        let answer = call(first, "/v1/check", json!({"key": "a", "cost": 10_000}));
        answer["reset_after"].as_f64().unwrap()
    });
    let status = second.post("/v1/check?key=a", "").status;
    assert!(status == 429 || Timestamp::now() > end);
}

pub fn a_month_ends_at_midnight_in_its_zone(store: &str) {
    let fleet = Fleet::start(
        store,
        &rule("limit = '10000/month'\ntimezone = 'Asia/Tokyo'"),
    );
    use_the_month_up(fleet.api(0), fleet.api(1));
}

#[test]
fn flags_give_a_calendar_quota() {
    let server = Server::start(&["--limit", "10000/month", "--timezone", "Asia/Tokyo"]);
    assert!(server.process.output().contains("in Asia/Tokyo"));
    use_the_month_up(&server, &server);
}

#[test]
fn envoy_is_told_of_months_and_bans() {
    let policy = "rule = [
        { name = 'm', match = { domain = 'm' }, key = 'global', limit = '9/month', timezone = 'Asia/Tokyo' },
        { name = 'b', match = { domain = 'b' }, key = 'global', limit = '1/h', ban = '30days' },
    ]";
    let server = Server::with_policy(policy, &[]);
    let ask = |domain| {
        let call =
            json!({"domain": domain, "descriptors": [{"entries": [{"key": "k", "value": "v"}]}]});
        server.post("/json", &call.to_string()).json()["statuses"][0].take()
    };
    let seconds = |status: &Value| {
        let text = status["durationUntilReset"].as_str().unwrap();
        text.trim_end_matches('s').parse::<f64>().unwrap()
    };
    end_of_month(|| {
        let status = ask("m");
        assert_eq!(status["currentLimit"]["unit"], "MONTH");
        assert_eq!(status["limitRemaining"], 8);
        seconds(&status)
    });
    assert_eq!(ask("b")["code"], "OK");
    for status in [ask("b"), ask("b")] {
        assert_eq!(status["code"], "OVER_LIMIT");
        assert!(seconds(&status) > 29.0 * 86_400.0, "{status}");
    }
}

/// What `spillgate replay` prints for one client's requests at these times.
fn replay(times: &[&str], policy: &str, args: &str) -> String {
    let directory = tempfile::tempdir().unwrap();
    let log = format!("time,key\n{},a\n", times.join(",a\n"));
    fs::write(directory.path().join("log.csv"), log).unwrap();
    fs::write(directory.path().join("p.toml"), policy).unwrap();
    let mut command = spillgate();
    command.args(["replay", "log.csv"]).args(args.split(' '));
    let output = command.current_dir(&directory).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn waits(times: &[&str], policy: &str, args: &str) -> Vec<u64> {
    let decisions = replay(times, policy, &format!("--decisions {args}"));
    let wait = |line| serde_json::from_str::<Value>(line).unwrap()["retry_after"].as_u64();
    decisions.lines().map(|line| wait(line).unwrap()).collect()
}

#[test]
fn replay_follows_leap_days_and_daylight_saving() {
    let leap = [
        "2028-01-31T23:00:00Z",
        "2028-02-29T22:59:30Z",
        "2028-02-29T23:00:00Z",
    ];
    let monthly = "--limit 1/month --timezone Europe/Berlin";
    assert_eq!(waits(&leap, "", monthly), [0, 30, 0]);
    assert_eq!(waits(&leap, "", "--limit 1/month"), [0, 0, 3600]);
    let summary = replay(&leap, "", &format!("{monthly} --json --html r.html"));
    assert!(summary.contains("fixed-window"), "{summary}");
    assert!(!summary.contains("token-bucket"), "{summary}");

    let spring = ["2028-03-26T00:00:00+01:00"; 2];
    let daily = "rule = [{ name = 'r', limit = '1/day', timezone = 'Europe/Berlin' }]";
    assert_eq!(waits(&spring, daily, "--config p.toml"), [0, 23 * 3600]);
}

#[test]
fn replay_follows_a_ban() {
    let times = ["00:00", "00:10", "10:10", "15:10"].map(|at| format!("2028-01-01T12:{at}Z"));
    let policy = "rule = [{ name = 'r', limit = '1/min', ban = '15min' }]";
    let times = times.each_ref().map(String::as_str);
    assert_eq!(waits(&times, policy, "--config p.toml"), [0, 900, 300, 0]);
}
