//! Requests that wait for their turn.

use std::task::Poll;

use spillgate::policy::{Call, Mode};

use crate::support::*;

const LEAKY: &str = "algorithm = 'leaky-bucket'\nlimit = '1/s'\nburst = 100";

/// Sends `count` requests at once, then ticks. Gives the second at which each was answered, and how.
fn answers(site: &Site, count: usize) -> Vec<(u64, u16)> {
    let sent = request("/");
    let mut pending = Vec::from_iter((0..count).map(|_| Box::pin(site.answer(sent.view()))));
    let mut answers = vec![None; count];
    for second in 0..200 {
        for (future, answer) in pending.iter_mut().zip(&mut answers) {
            if answer.is_none()
                && let Poll::Ready(response) = poll(future.as_mut())
            {
                *answer = Some((second, response.status().as_u16()));
            }
        }
        site.clock.advance(seconds(1));
    }
    assert_eq!(site.gate.held(), 0);
    answers.into_iter().map(Option::unwrap).collect()
}

#[test]
fn a_leaky_bucket_releases_in_order_for_up_to_a_minute() {
    let expected = Vec::from_iter((0..=60).map(|second| (second, 200)).chain([(0, 429)]));
    assert_eq!(answers(&Site::with_rule(LEAKY), 62), expected);
}

#[test]
fn any_algorithm_holds_requests_under_max_delay() {
    for algorithm in [
        "fixed-window",
        "sliding-log",
        "sliding-counter",
        "token-bucket",
    ] {
        let fields = format!("algorithm = '{algorithm}'\nlimit = '1/10s'\nmax_delay = '25s'");
        let expected = [(0, 200), (10, 200), (20, 200), (0, 429)];
        assert_eq!(
            answers(&Site::with_rule(&fields), 4),
            expected,
            "{algorithm}"
        );
    }
}

#[test]
fn a_queue_works_beside_a_rule_that_holds_nothing() {
    let site = Site::new(&format!(
        "{}[[rule]]\nname = 'daily'\nlimit = '3/day'",
        rule(LEAKY)
    ));
    assert_eq!(answers(&site, 4), [(0, 200), (1, 200), (2, 200), (0, 429)]);
}

#[test]
fn the_number_held_is_bounded() {
    let site = Site::new(&format!("max_held = 2\n{}", rule(LEAKY)));
    let lines = logged(|| {
        assert_eq!(
            answers(&site, 5),
            [(0, 200), (1, 200), (2, 200), (0, 429), (0, 429)]
        );
    });
    assert_has(&lines[0], "max_held");
}

#[test]
fn a_full_house_still_admits_whoever_need_not_wait() {
    let site = Site::new(&format!("max_held = 1\n{}", rule(LEAKY)));
    let sent = request("/");
    assert_eq!(site.status(&sent), 200);
    let mut held = Box::pin(site.answer(sent.view()));
    assert!(poll(held.as_mut()).is_pending());

    site.gate.reload(site.gate.current().policy().clone());
    assert_eq!(site.gate.held(), 1);
    assert_eq!(header(&site.send(&sent), "retry-after"), "2");
    assert_eq!(site.status(&from("192.0.2.2")), 200);

    drop(held);
    assert_eq!(site.gate.held(), 0);
    assert_eq!(site.remaining("r", "192.0.2.1"), 99);
}

#[test]
fn check_and_book_report_the_delay_without_waiting() {
    let second_call = |fields, mode| {
        let (site, call) = (Site::with_rule(fields), [Call::new("r", &["k"])]);
        site.call(&call, mode);
        let decision = site.call(&call, mode).unwrap();
        decision.is_allowed().then_some(decision.delay())
    };
    let patient = "limit = '1/10s'\nmax_delay = '1min'";
    assert_eq!(second_call(LEAKY, Mode::Check), Some(seconds(1)));
    assert_eq!(second_call(LEAKY, Mode::Book), Some(seconds(1)));
    assert_eq!(second_call(patient, Mode::Check), None);
    assert_eq!(second_call(patient, Mode::Book), Some(seconds(10)));
}
