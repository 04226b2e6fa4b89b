//! Reserving by rule name, and settling with the ticket.

use spillgate::Error;
use spillgate::policy::{Call, Mode, Settlement};

use crate::support::*;

const MODEL: &str = "
    [[rule]]
    name = 'calls'
    limit = '60/min'
    [[rule]]
    name = 'tokens'
    limit = '10000/min'
    settle = 'header:x-tokens'
    exempt_keys = 'staff'
    [[rule]]
    name = 'output'
    limit = '10000/min'
";

impl Site {
    fn reserve(&self, key: &str, costs: &[(&str, Option<u64>)]) -> Result<Option<String>, Error> {
        let key = [key];
        let call = |&(rule, cost)| Call {
            cost,
            ..Call::new(rule, &key)
        };
        let calls = Vec::from_iter(costs.iter().map(call));
        now(self.gate.current().reserve(&calls, Mode::Check)).map(|(_, ticket)| ticket)
    }

    fn ticket(&self, costs: &[(&str, Option<u64>)]) -> String {
        self.reserve("a", costs).unwrap().unwrap()
    }

    fn settle_with(
        &self,
        ticket: &str,
        fill: impl FnOnce(&mut Settlement<'_>),
    ) -> Result<bool, Error> {
        let mut settlement = Settlement::default();
        fill(&mut settlement);
        now(self.gate.current().settle(ticket, settlement)).map(|it| it.is_some())
    }

    fn settle(&self, ticket: &str, cost: u64) -> Result<bool, Error> {
        self.settle_with(ticket, |it| it.cost = Some(cost))
    }
}

#[test]
fn a_ticket_settles_once_and_only_its_estimate() {
    let site = Site::new(MODEL);
    for own in [None, Some(1)] {
        let ticket = site.ticket(&[("calls", own), ("tokens", Some(1000))]);
        assert!(site.settle(&ticket, 400).unwrap());
        assert!(!site.settle(&ticket, 0).unwrap() && !site.settle(&ticket, 900).unwrap());
    }
    assert_eq!(
        [site.remaining("calls", "a"), site.remaining("tokens", "a")],
        [58, 9200]
    );
    assert_eq!(
        site.reserve("a", &[("calls", None), ("tokens", Some(9201))])
            .unwrap(),
        None
    );

    let exempt = site.reserve("staff", &[("calls", None), ("tokens", Some(1000))]);
    assert!(site.settle(&exempt.unwrap().unwrap(), 400).unwrap());
    assert_eq!(site.remaining("calls", "staff"), 59);
}

#[test]
fn a_rules_own_cost_can_be_the_estimate() {
    let site = Site::with_rule("limit = '9000/min'\ncost = 1000");
    assert!(site.settle(&site.ticket(&[("r", None)]), 400).unwrap());
    assert_eq!(site.remaining("r", "a"), 8600);
}

#[test]
fn a_plain_cost_is_never_given_to_a_rule_by_a_guess() {
    let site = Site::new(&format!("{MODEL}{}", rule("limit = '1000/min'")));
    let ticket = site.ticket(&[("r", Some(2)), ("output", None)]);
    assert_has(
        &site.settle(&ticket, 400).unwrap_err().to_string(),
        "give it by rule",
    );
    assert_eq!(site.remaining("r", "a"), 998);
}

#[test]
fn a_shadow_rule_does_not_take_the_enforced_rules_cost() {
    let trial = rule("limit = '5000/h'\nsettle = 'header:x-tokens'\nshadow = true");
    let site = Site::new(&format!("{MODEL}{trial}"));
    let ticket = site.ticket(&[("output", Some(3000)), ("r", Some(3000))]);
    assert!(site.settle(&ticket, 400).unwrap());
    assert_eq!(site.remaining("output", "a"), 9600);
    let trial = site.gate.store().limiter(
        "r",
        spillgate::Limit::sliding_counter("5000/h".parse().unwrap()),
    );
    assert_eq!(now(trial.peek("a")).unwrap().remaining(), 4600);
}

#[test]
fn only_an_answer_that_counted_leads_to_a_ban() {
    let logins = rule("limit = '2/h'\ncount = { status = 401 }\nban = '1day'");
    let site = Site::new(&format!("{MODEL}{logins}"));
    for _ in 0..2 {
        let ticket = site.ticket(&[("r", None), ("tokens", Some(1000))]);
        assert!(site.settle(&ticket, 400).unwrap());
    }
    let (policy, call) = (site.gate.current(), [Call::new("r", &["a"])]);
    let (verdict, _) = now(policy.reserve(&call, Mode::Check)).unwrap();
    let wait = verdict.decision().unwrap().retry_after();
    assert_eq!(wait, Some(std::time::Duration::from_secs(3600)));
}

#[test]
fn a_cost_that_could_be_for_either_rule_is_refused_and_the_ticket_stays_good() {
    let site = Site::new(MODEL);
    let ticket = site.ticket(&[("calls", Some(10)), ("output", Some(500))]);
    assert_has(
        &site.settle(&ticket, 400).unwrap_err().to_string(),
        "give it by rule",
    );
    let misspelt = site.settle_with(&ticket, |it| it.costs = &[("outptu", 40)]);
    assert_has(&misspelt.unwrap_err().to_string(), "did you mean `output`?");
    assert!(
        site.settle_with(&ticket, |it| it.costs = &[("output", 40)])
            .unwrap()
    );
    assert_eq!(
        [site.remaining("calls", "a"), site.remaining("output", "a")],
        [50, 9960]
    );
}

#[test]
fn no_altered_or_foreign_ticket_gives_anything_back() {
    let site = Site::new(MODEL);
    let ticket = site.ticket(&[("tokens", Some(1000))]);
    for at in 0..ticket.len() {
        let other = if &ticket[at..=at] == "A" { "B" } else { "A" };
        let altered = format!("{}{other}{}", &ticket[..at], &ticket[at + 1..]);
        for text in [&altered, &ticket[..at]] {
            assert_has(
                &site.settle(text, 0).unwrap_err().to_string(),
                "not a ticket",
            );
        }
    }
    // Well formed in every way, as a forger who had read the source could make it.
    let foreign = Site::new(MODEL).ticket(&[("tokens", Some(1000))]);
    assert!(!site.settle(&foreign, 0).unwrap());
    assert_eq!(site.remaining("tokens", "a"), 9000);
}

#[test]
fn a_ticket_lasts_an_hour_and_through_a_reload() {
    let site = Site::with_rule("limit = '1000/day'");
    let tickets = [(); 3].map(|()| site.ticket(&[("r", Some(100))]));
    site.gate
        .reload(policy(&rule("limit = ['500/s', '2000/day']")));
    site.clock.advance(seconds(3599));
    assert!(site.settle(&tickets[0], 0).unwrap());
    site.gate.reload(policy(MODEL));
    assert!(
        site.settle(&tickets[1], 0).unwrap(),
        "its rule is gone, which is no error"
    );
    site.gate.reload(policy(&rule("limit = '2000/day'")));
    site.clock.advance(seconds(1));
    assert!(!site.settle(&tickets[2], 0).unwrap());
    assert_eq!(site.remaining("r", "a"), 1800);
}

#[test]
fn a_status_decides_whether_the_charge_counts() {
    let site = Site::with_rule("limit = '5/h'\ncount.status = ['4xx', '502-504']");
    for status in [200, 400, 499, 500, 502, 504, 505] {
        let status = http::StatusCode::from_u16(status).ok();
        assert!(
            site.settle_with(&site.ticket(&[("r", None)]), |it| it.status = status)
                .unwrap()
        );
    }
    assert_eq!(site.remaining("r", "a"), 1);
    let check = now(site.gate.current().decide_batch(&[Call::new("r", &["a"])])).err();
    assert_has(&check.unwrap().to_string(), "reserve, then settle");
}

#[test]
fn only_a_settlement_that_says_how_the_call_ended_leads_to_a_ban() {
    let site = Site::with_rule("limit = '1/min'\ncount.status = 401\nban = '1h'");
    for (status, is_banned) in [(None, false), (Some(http::StatusCode::UNAUTHORIZED), true)] {
        assert!(
            site.settle_with(&site.ticket(&[("r", None)]), |it| it.status = status)
                .unwrap()
        );
        assert_eq!(site.reserve("a", &[("r", None)]).unwrap(), None);
        site.clock.advance(seconds(60));
        assert_eq!(site.remaining("r", "a") == 0, is_banned);
    }
}

#[test]
fn a_tickets_slot_is_freed_once_and_kept_only_by_renewal() {
    let site = Site::with_rule("concurrency = 3\nconcurrency_timeout = '10s'");
    let [freed, mut renewed, _lapsing] = [(); 3].map(|()| site.ticket(&[("r", None)]));
    assert_eq!(site.reserve("a", &[("r", None)]).unwrap(), None);
    for is_first in [true, false] {
        assert_eq!(site.settle_with(&freed, |_| {}).unwrap(), is_first);
        assert_eq!(site.remaining("r", "a"), 1);
    }
    let renew = |ticket: &str| now(site.gate.current().renew(ticket)).unwrap();
    for _ in 0..5 {
        site.clock.advance(seconds(9));
        let next = renew(&renewed).unwrap();
        assert_eq!(renew(&std::mem::replace(&mut renewed, next)), None);
    }
    assert_eq!(site.remaining("r", "a"), 2);
    assert!(site.settle_with(&renewed, |_| {}).unwrap());
    assert_eq!(site.remaining("r", "a"), 3);
}

#[test]
fn a_leaky_bucket_can_stand_beside_an_estimate_but_not_be_one() {
    let site = Site::new(&format!(
        "{MODEL}{}",
        rule("limit = '5/s'\nalgorithm = 'leaky-bucket'")
    ));
    assert_has(
        &site.reserve("a", &[("r", None)]).unwrap_err().to_string(),
        "cannot be settled",
    );
    let ticket = site.ticket(&[("r", None), ("tokens", Some(1000))]);
    assert!(
        site.settle_with(&ticket, |it| it.costs = &[("r", 0)])
            .is_err()
    );
    assert!(site.settle(&ticket, 400).unwrap());
    assert_eq!(
        [site.remaining("r", "a"), site.remaining("tokens", "a")],
        [4, 9600]
    );
}

#[test]
fn a_bucket_is_charged_only_what_slow_calls_cost() {
    let site =
        Site::new("[[rule]]\nname = 'tokens'\nalgorithm = 'token-bucket'\nlimit = '60000/min'");
    let mut open = Vec::new();
    // Five calls a second, each of which takes two.
    for _ in 0..70 {
        site.clock.advance(std::time::Duration::from_millis(200));
        open.push(site.ticket(&[("tokens", Some(4000))]));
        if open.len() > 10 {
            assert!(site.settle(&open.remove(0), 100).unwrap());
        }
    }
    assert!(open.iter().all(|ticket| site.settle(ticket, 100).unwrap()));
    assert_eq!(site.remaining("tokens", "a"), 59_900);
}
