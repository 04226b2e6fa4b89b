//! `--suggest` keeps its promise, and no lower limit would.

use crate::{Desk, as_csv, assert_has, bursty_traffic};

#[test]
fn a_suggested_limit_affects_no_more_clients_than_promised_and_is_the_lowest() {
    let desk = Desk::with_log(as_csv(&bursty_traffic(2, 250, 500)));
    for algorithm in [
        "fixed-window",
        "sliding-log",
        "sliding-counter --slots 4",
        "token-bucket",
        "token-bucket --refill interval",
        "leaky-bucket",
    ] {
        let found = desk.summary(&format!("log --suggest --algorithm {algorithm}"));
        let affected_by = |limit: &str| {
            let summary = desk.summary(&format!("log --limit {limit} --algorithm {algorithm}"));
            summary["results"][0]["clients_affected"].as_f64().unwrap()
        };
        let suggestions = found["suggestions"].as_array().unwrap();
        assert_eq!(suggestions.len(), 9);
        for suggestion in suggestions
            .iter()
            .filter(|found| found["untouched_percent"] != 99.9)
        {
            let share = 100.0 - suggestion["untouched_percent"].as_f64().unwrap();
            let tolerated = found["clients"].as_f64().unwrap() * share / 100.0;
            let limit = suggestion["limit"].as_str().unwrap();
            let affected = affected_by(limit);
            assert!(
                affected <= tolerated && suggestion["clients_affected"] == affected,
                "{algorithm}: {suggestion}"
            );
            let (count, period) = limit.split_once('/').unwrap();
            let lower = format!("{}/{period}", count.parse::<u64>().unwrap() - 1);
            assert!(
                affected_by(&lower) > tolerated,
                "{algorithm}: {lower} would do"
            );
        }
    }
}

#[test]
fn each_share_leaves_out_its_own_number_of_clients() {
    let requests: Vec<_> = (0..2000).map(|client| (0, client, client + 1)).collect();
    let (out, _) = Desk::with_log(as_csv(&requests)).text("log --suggest");
    let words = out.split_whitespace().collect::<Vec<_>>().join(" ");
    assert_has(
        &words,
        "min 1980/min hits 20 clients 1998/min hits 2 clients 2000/min",
    );
}

#[test]
fn the_printed_rule_is_a_policy_that_rejects_nothing() {
    let desk = Desk::with_log(as_csv(&bursty_traffic(4, 20, 100)));
    let (out, _) = desk.text("log --suggest --slots 2");
    let desk = desk.and("policy", &out[out.find("[[rule]]").unwrap()..]);
    let result = &desk.summary("log --config policy")["results"][0];
    assert_has(result["limits"][0].as_str().unwrap(), "2 slots");
    assert_eq!(result["rejected"], 0);
}
