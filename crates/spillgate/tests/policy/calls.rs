//! Decisions by rule name and key.

use spillgate::policy::{Call, Mode};

use crate::support::*;

const RULES: &str = "
    [[rule]]
    name = 'requests'
    match.path = '/api'
    key = 'header:x-key'
    limit = '60/min'
    exempt_keys = 'monitor'
    plans.pro = ['600/min', '1000/day']

    [[rule]]
    name = 'tokens'
    match.path = '/chat'
    limit = ['10000/min', '50000/day']
    cost = 100

    [[rule]]
    name = 'trial'
    match.path = '/trial'
    limit = '1/min'
    shadow = true
";

fn costing<'a>(cost: u64, rule: &'a str, key: &'a [&'a str]) -> Call<'a> {
    Call {
        cost: Some(cost),
        ..Call::new(rule, key)
    }
}

#[test]
fn calls_and_requests_share_their_usage() {
    let site = Site::new(RULES);
    assert_eq!(site.status(&request("/api").with("x-key", "42")), 200);
    assert_eq!(site.remaining("requests", "42"), 59);
    assert_eq!(
        site.passes(["2001:db8::1", "192.0.2.1"].map(|peer| request("/chat").from(peer))),
        2
    );
    for key in [
        "2001:DB8::ffff",
        "2001:db8::/64",
        "192.0.2.1",
        "::ffff:192.0.2.1",
    ] {
        assert_eq!(site.remaining("tokens", key), 9900, "{key}");
    }
}

#[test]
fn an_exempt_network_covers_keys_that_are_addresses_by_the_rule() {
    let site = Site::new(&format!("exempt_networks = '10.0.0.0/8'\n{RULES}"));
    let is_limited = |rule, key| site.call(&[Call::new(rule, &[key])], Mode::Check).is_some();
    assert!(!is_limited("tokens", "10.1.2.3"));
    assert!(is_limited("tokens", "11.1.2.3"));
    assert!(is_limited("requests", "10.1.2.3"));
}

#[test]
fn several_calls_are_all_or_nothing() {
    let site = Site::new(RULES);
    let both = |tokens| {
        let calls = [
            Call::new("requests", &["k"]),
            costing(tokens, "tokens", &["k"]),
        ];
        site.call(&calls, Mode::Check).unwrap().is_allowed()
    };
    assert!(both(9000));
    assert!(!both(2000));
    assert_eq!(
        [
            site.remaining("requests", "k"),
            site.remaining("tokens", "k")
        ],
        [59, 1000]
    );
}

#[test]
fn a_batch_is_decided_in_order() {
    let site = Site::new(RULES);
    let pro = Call {
        plan: Some("pro"),
        ..costing(100, "requests", &["k"])
    };
    let calls = [
        Call::new("trial", &["k"]),
        costing(50, "requests", &["k"]),
        costing(50, "requests", &["k"]),
        Call::new("requests", &["monitor"]),
        Call::new("requests", &["k"]),
        pro,
        Call::new("tokens", &["k"]),
        Call::new("requests", &["k"]),
    ];
    let active = site.gate.current();
    let answers = now(active.decide_batch(&calls))
        .unwrap()
        .map(|answer| answer.map(|d| (d.is_allowed(), d.remaining())));
    let (yes, no) = (|left| Some((true, left)), |left| Some((false, left)));
    assert_eq!(
        Vec::from_iter(answers),
        [
            None,
            yes(10),
            no(10),
            None,
            yes(9),
            yes(449),
            yes(9900),
            no(0)
        ]
    );
}

#[test]
fn a_bad_call_names_its_cause_and_nothing_is_charged() {
    let site = Site::new(RULES);
    let enforcer = site.gate.current();
    let good = Call::new("requests", &["k"]);
    for (bad, cause) in [
        (
            Call::new("request", &["k"]),
            "unknown rule `request`: did you mean `requests`?",
        ),
        (
            Call::new("x", &["k"]),
            "unknown rule `x`: expected one of: requests, tokens, trial",
        ),
        (
            Call {
                plan: Some("Pro"),
                ..good
            },
            "unknown plan `Pro`: did you mean `pro`?",
        ),
        (
            Call::new("requests", &[]),
            "the key, or a part of it, is empty",
        ),
        (
            Call::new("requests", &["", "k"]),
            "the key, or a part of it, is empty",
        ),
        (
            costing(u64::MAX, "requests", &["k"]),
            "a cost is at most 1000000000000",
        ),
    ] {
        let error = now(enforcer.decide(&[good, bad], Mode::Check)).unwrap_err();
        assert!(error.is_invalid());
        assert_eq!(error.to_string(), cause);
        let error = now(enforcer.decide_batch(&[good, bad])).err().unwrap();
        assert_eq!(error.to_string(), format!("call 2: {cause}"));
    }
    assert_eq!(site.remaining("requests", "k"), 60);
}

#[test]
fn reset_forgets_a_key_under_every_plan() {
    let site = Site::new(RULES);
    let plain = Call::new("requests", &["k"]);
    let whole_day = Call {
        plan: Some("pro"),
        cost: Some(600),
        ..plain
    };
    let reset = || now(site.gate.current().reset(&plain)).unwrap();
    assert!(!reset());
    for _ in 0..2 {
        assert!(site.call(&[whole_day], Mode::Check).unwrap().is_allowed());
        assert!(reset());
    }
}
