//! How a file asks for calendars, concurrency, bans and the rest, and what it may not ask.

use spillgate::policy::{Call, Mode, Policy};

use crate::support::*;

#[test]
fn a_limit_follows_the_calendar_where_it_must_or_is_told_to() {
    for (fields, words) in [
        ("limit = '9/Month'", "9 per month (fixed-window, in UTC)"),
        ("limit = '9 per year'", "9 per year (fixed-window, in UTC)"),
        ("limit = '9/day'", "9 per day (sliding-counter)"),
        (
            "limit = '9/day'\ntimezone = 'europe/berlin'",
            "9 per day (fixed-window, in Europe/Berlin)",
        ),
        (
            "limit = '9/week'\nalgorithm = 'fixed-window'",
            "9 per week (fixed-window, in UTC)",
        ),
        (
            "limit = '9/7days'\nalgorithm = 'fixed-window'",
            "9 per week (fixed-window),",
        ),
        (
            "limit = ['2/s', '9/month']\nalgorithm = 'token-bucket'",
            "2 per second (token-bucket) and 9 per month (fixed-window, in UTC)",
        ),
    ] {
        assert_has(&policy(&rule(fields)).to_string(), words);
    }
}

#[test]
fn a_plan_shares_the_months_usage_and_keeps_what_it_does_not_give() {
    let site = Site::with_rule(
        "limit = '100/month'\ntimezone = 'Asia/Tokyo'\nplans = { pro = '300/month', narrow = { concurrency = 2 } }",
    );
    let peek = |plan| {
        let call = Call {
            plan: Some(plan),
            ..Call::new("r", &["a"])
        };
        site.call(&[call], Mode::Peek).unwrap().remaining()
    };
    let call = Call {
        cost: Some(99),
        ..Call::new("r", &["a"])
    };
    let enforcer = site.gate.current();
    let (verdict, _) = now(enforcer.reserve(&[call], Mode::Check)).unwrap();
    assert_eq!(
        verdict.decision().unwrap().reset_after(),
        seconds((31 * 24 - 9) * 3600)
    );
    assert_eq!([peek("pro"), peek("narrow")], [201, 1]);
}

#[test]
fn a_month_has_no_window_in_its_header_and_a_new_zone_starts_afresh() {
    let site = Site::with_rule("limit = ['2/s', '9/month']");
    let answer = site.send(&request("/"));
    assert_eq!(
        header(&answer, "ratelimit-policy"),
        "\"r/1s\";q=2;w=1, \"r/month\";q=9"
    );
    let moved = policy(&rule("limit = ['2/s', '9/month']\ntimezone = 'Asia/Tokyo'"));
    assert_eq!(
        site.gate.reload(moved).afresh(),
        ["r at 9 per month (fixed-window, in Asia/Tokyo)"]
    );
}

#[test]
fn what_cannot_work_is_refused_with_its_reason() {
    const ENVOY: &str = "match.domain = 'edge'\nkey = 'ip'";
    for (limit, fields, cause) in [
        ("9/month", "algorithm = 'sliding-log'", "no fixed length"),
        ("9/2months", "", "no fixed length"),
        ("9/month", "timezone = 'Berlin'", "unknown time zone"),
        ("9/min", "timezone = 'UTC'", "the rule has none"),
        (
            "9/day",
            "timezone = 'UTC'\nalgorithm = 'token-bucket'",
            "the rule has none",
        ),
        (
            "9/s",
            "algorithm = 'leaky-bucket'\nsettle = 'header:x'",
            "cannot be settled",
        ),
        (
            "9/s",
            "algorithm = 'leaky-bucket'\ncount.status = 401",
            "cannot be settled",
        ),
        ("9/s", "settle = 'x-used'", "header:NAME"),
        ("9/s", "count = [401]", "{ status = [401, 403] }"),
        ("9/s", "count.status = [41]", "is not a status"),
        ("9/s", "count.status = []", "empty"),
        ("9/s", "ban = '1h'\npause = true", "rules of their own"),
        ("9/s", "ban = '0'", "from 1ms"),
        ("9/s", "ban = 15", "unit is missing"),
        ("9/s", "ban = '1h'\nsync = 'lease'", "cannot be leased"),
        ("9/s", "concurrency = 1\nsync = 'lease'", "cannot be leased"),
        ("9/s", "concurrency = -1", "whole number"),
        ("9/s", "concurrency_timeout = '5s'", "no `concurrency`"),
        (
            "9/s",
            "concurrency = 1\nconcurrency_timeout = '1ms'",
            "from 100 ms",
        ),
        (
            "9/s",
            "plans.pro = { rate = '1/s', concurrency = 2 }",
            "list the limits apart",
        ),
        ("9/s", &format!("{ENVOY}\nconcurrency = 1"), "never sees"),
        ("9/s", &format!("{ENVOY}\ncount.status = 401"), "never sees"),
        ("", "concurrency = 1\nban = '1h'", "only `concurrency`"),
        (
            "",
            "concurrency = 1\nmax_delay = '1s'",
            "only `concurrency`",
        ),
        (
            "",
            "concurrency = 1\nalgorithm = 'token-bucket'",
            "no `limit`",
        ),
    ] {
        let limit = if limit.is_empty() {
            ""
        } else {
            &format!("limit = '{limit}'")
        };
        let error = rule(&format!("{limit}\n{fields}"))
            .parse::<Policy>()
            .unwrap_err();
        assert_has(&error.to_string(), cause);
    }
}
