//! The decisions and the figures, against worked examples and against counting by hand.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde_json::json;
use spillgate::{Algorithm, Limit, Limiter, ManualClock, Rate};

use crate::{Desk, NOON, as_csv, bursty_traffic, column, combined, results};

fn across_a_minutes_edge() -> Desk {
    Desk::with_log(
        [59, 60]
            .map(|second| combined("192.0.2.1", second, "GET /").repeat(25))
            .concat(),
    )
}

#[test]
fn the_worked_example_comes_out_exactly() {
    let desk = across_a_minutes_edge();
    let summary = desk.summary("log --limit 10/min");
    assert_eq!(
        results(&summary, "/name"),
        json!(Algorithm::ALL.map(|name| name.to_string()))
    );
    assert_eq!(results(&summary, "/admitted"), json!([20, 10, 10, 10, 10]));
    assert_eq!(results(&summary, "/rejected"), json!([30, 40, 40, 40, 40]));
    assert_eq!(
        results(&summary, "/most_in_period/0/amount"),
        json!([20, 10, 10, 10, 10])
    );
    assert_eq!(
        results(&summary, "/peak_per_second"),
        json!([10, 10, 10, 10, 1])
    );
    assert_eq!(results(&summary, "/delay_median"), json!([0, 0, 0, 0, 24]));
    assert_eq!(results(&summary, "/delay_p99"), json!([0, 0, 0, 0, 54]));
    assert_eq!(
        summary["offered"]["most_in_period"],
        json!([{"period_seconds": 60, "amount": 50}])
    );

    for (algorithm, retry_after) in Algorithm::ALL.into_iter().zip([60, 59, 59, 5, 5]) {
        let decisions = desk.decisions(&format!("log --limit 10/min --algorithm {algorithm}"));
        assert_eq!(decisions[49]["retry_after"], retry_after, "{algorithm}");
    }
    let queued = desk.decisions("log --limit 10/min --algorithm leaky-bucket");
    assert_eq!(
        column(&queued[..10], "/delay"),
        json!([0, 6, 12, 18, 24, 30, 36, 42, 48, 54])
    );
    assert_eq!(
        queued[1],
        json!({"line": 2, "key": "192.0.2.1", "allowed": true, "remaining": 8, "retry_after": 0, "reset_after": 12, "delay": 6})
    );
}

#[test]
fn a_client_that_keeps_the_pace_is_never_rejected() {
    let desk = Desk::with_log(
        (0..200)
            .map(|n| combined("192.0.2.1", 6 * n, "GET /"))
            .collect::<String>(),
    );
    assert_eq!(
        results(&desk.summary("log --limit 10/min"), "/rejected"),
        json!([0, 0, 0, 0, 0])
    );
}

#[test]
fn options_reach_their_algorithm() {
    let desk = across_a_minutes_edge();
    for (options, admitted) in [
        ("--algorithm token-bucket --burst 3", 3),
        ("--algorithm token-bucket --refill interval", 20),
        ("--algorithm leaky-bucket --max-delay 12s", 3),
        ("--algorithm sliding-log --max-delay 60s", 20),
    ] {
        let summary = desk.summary(&format!("log --limit 10/min {options}"));
        assert_eq!(
            results(&summary, "/admitted"),
            json!([admitted]),
            "{options}"
        );
    }
    desk.assert_fails("log --limit 10/min --burst 3", "pick it with --algorithm");
    desk.assert_fails(
        "log --limit 10/min --algorithm sliding-log --slots 3",
        "no use for slots",
    );
    desk.assert_fails("log", "nothing to try");
}

/// The log is far out of order and spans several blocks.
#[test]
fn every_figure_agrees_with_the_library_and_a_plain_count() {
    let requests = bursty_traffic(1, 300, 7000);
    let desk = Desk::with_log(as_csv(&requests));
    let summary = desk.summary("log --limit 30/min");
    let mut in_order: Vec<_> = requests.iter().zip(2..).collect();
    in_order.sort_by_key(|((time, ..), _)| *time);
    let lines: Vec<u64> = in_order.iter().map(|(_, line)| *line).collect();
    assert_eq!(
        column(&desk.decisions("log --limit 30/min"), "/line"),
        json!(lines)
    );

    for (index, algorithm) in Algorithm::ALL.into_iter().enumerate() {
        let clock = ManualClock::new();
        let limiter = Limiter::with_clock(Limit::new(algorithm, Rate::per_minute(30)), &clock);
        let (mut passed, mut affected, mut delays) =
            (BTreeMap::<_, Vec<_>>::new(), BTreeSet::new(), Vec::new());
        for &(&(time, client, cost), _) in &in_order {
            clock.set(Duration::from_millis(NOON * 1000 + time));
            let decision = limiter.check_cost(client, cost);
            if decision.is_allowed() {
                passed
                    .entry(client)
                    .or_default()
                    .push((clock.now() + decision.delay(), cost));
                delays.push(decision.delay().as_secs_f64());
            } else {
                affected.insert(client);
            }
        }
        let everyone = passed
            .values()
            .flatten()
            .map(|(turn, _)| (*turn, 1))
            .collect();
        let most = passed.into_values().map(|own| most_within(60, own)).max();
        let result = &summary["results"][index];
        assert!(!affected.is_empty());
        assert_eq!(result["admitted"], delays.len(), "{algorithm}");
        assert_eq!(result["clients_affected"], affected.len(), "{algorithm}");
        assert_eq!(
            result["most_in_period"][0]["amount"],
            json!(most),
            "{algorithm}"
        );
        assert_eq!(
            result["peak_per_second"],
            most_within(1, everyone),
            "{algorithm}"
        );
        assert!(result["state_bytes"].as_u64() > Some(0));
        delays.sort_by(f64::total_cmp);
        for (name, percent) in [("delay_median", 50), ("delay_p99", 99)] {
            let exact = delays[(delays.len() * percent).div_ceil(100) - 1];
            let shown = result[name].as_f64().unwrap();
            assert!(
                (exact - 1e-9..=exact * 1.001).contains(&shown),
                "{name}: {shown} for {exact}"
            );
        }
    }
}

fn most_within(seconds: u64, mut passed: Vec<(Duration, u64)>) -> u64 {
    passed.sort();
    let from = |at: usize| {
        let end = passed[at].0 + Duration::from_secs(seconds);
        passed[at..]
            .iter()
            .take_while(|(turn, _)| *turn < end)
            .map(|(_, cost)| cost)
            .sum()
    };
    (0..passed.len()).map(from).max().unwrap()
}

/// `--limit` asks its limiter directly, and `--config` goes through the enforcer.
#[test]
fn a_limit_and_the_same_rule_in_a_file_decide_alike() {
    let to_the_second = |(time, client, cost)| (time / 20_000 * 1000, client, cost);
    let requests: Vec<_> = bursty_traffic(5, 30, 150)
        .into_iter()
        .map(to_the_second)
        .collect();
    for (algorithm, limit, max_delay) in [
        ("sliding-counter", "20/10s", "0"),
        ("sliding-log", "20/10s", "3s"),
        ("leaky-bucket", "20/10s", "10s"),
        ("leaky-bucket", "20/10s", "9s"),
        ("leaky-bucket", "20/10s", "0"),
        ("token-bucket", "20/10s", "3s"),
        ("fixed-window", "20/10s", "0"),
    ] {
        let rule = format!(
            "[[rule]]\nname = 'a'\nlimit = '{limit}'\nalgorithm = '{algorithm}'\nmax_delay = '{max_delay}'"
        );
        let desk = Desk::with_log(as_csv(&requests)).and("policy", rule);
        let flags = format!("--limit {limit} --algorithm {algorithm} --max-delay {max_delay}");
        let [by_flags, by_file] =
            [&flags, "--config policy"].map(|how| desk.text(&format!("log {how} --decisions")).0);
        assert!(by_flags == by_file.replace(r#""rule":"a","#, ""), "{flags}");
    }
}

#[test]
fn files_are_merged_by_time_and_ties_keep_their_order() {
    let log = |seconds: &[u64]| {
        seconds
            .iter()
            .map(|&second| combined("192.0.2.1", second, "GET /"))
            .collect::<String>()
    };
    let desk = Desk::new()
        .and("b", log(&[5, 1, 5]))
        .and("a", log(&[5, 0, 9]))
        .and("empty", "");
    let decisions = desk.decisions("b empty a --limit 3/min");
    assert_eq!(
        column(&decisions, "/file"),
        json!(["a", "b", "b", "b", "a", "a"])
    );
    assert_eq!(column(&decisions, "/line"), json!([2, 2, 1, 3, 1, 3]));
    assert_eq!(
        column(&decisions, "/allowed"),
        json!([true, true, true, false, false, false])
    );
}

#[test]
fn ties_keep_their_order_across_blocks_read_by_several_threads() {
    let lines = (0..15_000).map(|n| combined(&format!("host{}", n % 700), n % 2, "GET /"));
    let decisions = Desk::with_log(lines.collect::<String>()).decisions("log --limit 1/min");
    let expected: Vec<u64> = (1..=15_000)
        .step_by(2)
        .chain((2..=15_000).step_by(2))
        .collect();
    assert_eq!(column(&decisions, "/line"), json!(expected));
    assert_eq!(
        decisions
            .iter()
            .filter(|decision| decision["allowed"] == true)
            .count(),
        700
    );
}
