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

/// Sends 20 requests a second for 8 s, each of whose clients leaves after 2 s. Gives the number
/// that got through in each second.
fn served_to_impatient_clients(site: &Site) -> [usize; 8] {
    let senders = Vec::from_iter((0..160).map(|n| from(&format!("192.0.2.{n}"))));
    let (mut pending, mut served) = (Vec::new(), [0; 8]);
    for (step, sent) in senders.iter().enumerate() {
        let decide = async {
            let enforcer = site.gate.current();
            let verdict = enforcer.decide_request(&sent.view(), Mode::Serve).await;
            verdict.unwrap().is_allowed()
        };
        pending.push((step, Box::pin(decide)));
        pending.retain_mut(|(sent_at, future)| match poll(future.as_mut()) {
            Poll::Ready(is_allowed) => {
                served[step / 20] += usize::from(is_allowed);
                false
            }
            Poll::Pending => step < *sent_at + 40,
        });
        site.clock.advance(seconds(1) / 20);
    }
    served
}

#[test]
fn a_queue_keeps_serving_when_its_clients_time_out() {
    for algorithm in spillgate::Algorithm::ALL {
        for extra in [
            "",
            "ban = '1h'",
            "pause = true",
            "[[rule]]\nname = 'user'\nlimit = '1/h'",
        ] {
            let limit = match algorithm {
                spillgate::Algorithm::LeakyBucket => "limit = '600/min'",
                _ => "limit = '10/s'\nmax_delay = '1min'",
            };
            let fields = format!("key = 'global'\nalgorithm = '{algorithm}'\n{limit}\n{extra}");
            let served = served_to_impatient_clients(&Site::with_rule(&fields));
            assert_eq!(served[1..], [10; 7], "{fields}");
        }
    }
}

#[test]
fn a_reload_that_raises_a_limit_moves_up_those_who_wait() {
    let at = |limit| {
        rule(&format!(
            "algorithm = 'leaky-bucket'\nburst = 9\nlimit = '{limit}'"
        ))
    };
    let (site, sent) = (Site::new(&at("6/min")), request("/"));
    let mut pending = Vec::from_iter((0..5).map(|n| (n, Box::pin(site.answer(sent.view())))));
    let newcomer = pending.pop();
    pending.retain_mut(|(_, future)| poll(future.as_mut()).is_pending());
    for limit in ["6/min", "12/min", "60/min"] {
        site.gate.reload(policy(&at(limit)));
    }
    pending.extend(newcomer);
    let mut served = Vec::new();
    for second in 0..40 {
        pending.retain_mut(|(n, future)| {
            (poll(future.as_mut()).map(|_| served.push((*n, second)))).is_pending()
        });
        site.clock.advance(seconds(1));
    }
    assert_eq!(served, [(1, 1), (2, 2), (3, 3), (4, 4)]);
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
