//! Plans, overrides and exemptions.

use spillgate::policy::{Call, Mode, Outcome, Policy};

use crate::support::*;

const PLANS: &str = "
    trusted_proxies = ['10.0.0.0/8']
    header_proxies = ['10.0.0.1']
    exempt_networks = ['172.16.0.0/12']

    [[rule]]
    name = 'api'
    key = 'header:x-key'
    limit = '2/h'
    plan = 'header:x-plan'
    exempt_keys = ['monitor']
    exempt_networks = ['198.51.100.0/24']

    [rule.plans]
    pro = '5/h'
    daily = ['9/h', '7/day']
    staff = 'Unlimited'

    [rule.overrides]
    ann = 'pro'
    bob = '3/h'
    eve = '0/h'
";

fn with_key(key: &str) -> Sent {
    from("10.0.0.1").with("x-key", key)
}

#[test]
fn each_client_gets_its_own_limits() {
    let site = Site::new(PLANS);
    for (sent, passes) in [
        (with_key("plain"), 2),
        (with_key("ann"), 5),
        (with_key("bob").with("x-plan", "pro"), 3),
        (with_key("eve"), 0),
        (with_key("monitor"), 20),
        (with_key("a").with("x-plan", "pro"), 5),
        (with_key("b").with("x-plan", "daily"), 7),
        (with_key("c").with("x-plan", "staff"), 20),
        (with_key("d").with("x-plan", "no such plan"), 2),
        (with_key("e").with("x-plan", "staff").from("192.0.2.1"), 2),
        (with_key("f").from("198.51.100.7"), 20),
        (from("172.16.0.1"), 20),
        (from("10.0.0.1").with("x-forwarded-for", "198.51.100.7"), 20),
        (from("192.0.2.1").with("x-forwarded-for", "198.51.100.7"), 2),
    ] {
        assert_eq!(
            site.passes_of(20, sent.clone()),
            passes,
            "{:?}",
            sent.headers
        );
    }
    assert_eq!(site.outcomes(&with_key("monitor")), [Outcome::Exempt]);
    assert!(site.send(&with_key("monitor")).headers().is_empty());
}

#[test]
fn an_observer_sees_the_plan_and_the_parts_of_the_key() {
    let enforcer = Site::new(PLANS).gate.current();
    let observe = |sent: Sent| {
        let mut seen = String::new();
        let matched = spillgate::policy::Match::each(enforcer.policy(), &sent.view(), |met| {
            let parts = met
                .key()
                .parts()
                .map(|part| part.escape_ascii().to_string());
            seen = format!("{:?} {:?}", met.plan(), Vec::from_iter(parts));
        });
        assert_eq!(matched, Ok(()));
        seen
    };
    assert_eq!(
        observe(with_key("k").with("x-plan", "pro")),
        r#"Some("pro") ["k"]"#
    );
    assert_eq!(
        observe(with_key("k").with("x-plan", "other")),
        r#"None ["k"]"#
    );
    assert_eq!(
        observe(from("2001:db8::1")),
        r#"None ["", "2001:db8::/64"]"#
    );
}

#[test]
fn changing_plan_keeps_usage() {
    let site = Site::new(PLANS);
    assert_eq!(site.passes_of(9, with_key("k")), 2);
    assert_eq!(site.passes_of(9, with_key("k").with("x-plan", "pro")), 3);
}

#[test]
fn a_plan_is_set_up_like_the_rule_s_limit_of_the_same_period() {
    let site = Site::with_rule(
        "limit = [{ rate = '2/s', algorithm = 'token-bucket', burst = 4 }, '99/day']
         slots = 24
         plans.pro = ['10/s', '999/day']",
    );
    let call = |cost, plan| Call {
        cost: Some(cost),
        plan,
        ..Call::new("r", &["k"])
    };
    assert_eq!(
        site.call(&[call(4, None)], Mode::Check)
            .unwrap()
            .remaining(),
        0
    );
    assert_eq!(
        site.call(&[call(1, Some("pro"))], Mode::Check)
            .unwrap()
            .remaining(),
        5
    );
}

#[test]
fn listed_keys_are_spelled_as_requests_are() {
    let by_address =
        rule("limit = '1/h'\noverrides = { '::ffff:192.0.2.1' = '2/h', '2001:db8::5' = '3/h' }");
    let site = Site::new(&by_address);
    assert_eq!(site.passes_of(9, from("192.0.2.1")), 2);
    assert_eq!(site.passes_of(9, from("2001:db8::6")), 3);
    let site = Site::of(policy(&by_address).with_ipv6_prefix(128).unwrap());
    assert_eq!(site.passes_of(9, from("2001:db8::5")), 3);
    assert_eq!(site.passes_of(9, from("2001:db8::6")), 1);

    let site = Site::with_rule(
        "limit = '1/h'
         match.path = '/{org}'
         key = ['path:org', 'header:authorization']
         overrides = { 'Acme, Bearer K' = '4/h' }",
    );
    assert_eq!(
        site.passes_of(9, request("/acme").with("authorization", "bearer K")),
        4
    );
    assert_eq!(
        site.passes_of(9, request("/other").with("authorization", "bearer K")),
        1
    );
}

#[test]
fn describing_a_policy_gives_away_no_key() {
    let policy = policy(PLANS);
    assert_eq!(
        policy.to_string(),
        "api: 2 per hour (sliding-counter), for each header x-key, on every request; \
         plans: daily, pro, staff; keys exempt or overridden: 4; exempt: 198.51.100.0/24\n\
         trusted proxies: 10.0.0.0/8\n\
         may set costs and plans: 10.0.0.1\n\
         exempt from every rule: 172.16.0.0/12"
    );
    assert!(!format!("{policy:?}").contains("monitor"));
}

#[test]
fn a_client_behind_a_balancer_cannot_pick_its_plan() {
    let as_staff = |peer| from(peer).with("x-key", "k").with("x-plan", "staff");
    assert_eq!(Site::new(PLANS).passes_of(9, as_staff("10.0.0.2")), 2);
    assert_eq!(Site::new(PLANS).passes_of(9, as_staff("10.0.0.1")), 9);

    let moved = Site::of(policy(PLANS).with_header_proxies(["192.0.2.7".parse().unwrap()]));
    assert_eq!(moved.passes_of(9, as_staff("10.0.0.1")), 2);
    let forwarded = as_staff("192.0.2.7").with("x-forwarded-for", "172.16.0.1");
    assert_eq!(moved.outcomes(&forwarded), [Outcome::Exempt]);
    let without_plan = from("192.0.2.7").with("x-forwarded-for", "172.16.0.1");
    assert_eq!(moved.key(&without_plan), "192.0.2.7");
}

#[test]
fn a_plan_or_cost_header_needs_header_proxies() {
    for fields in [
        "plan = 'header:x-a'\nplans.pro = '9/h'",
        "cost = 'header:x-a'",
    ] {
        let rule = rule(&format!("{fields}\nlimit = '1/h'"));
        let text = format!("trusted_proxies = ['10.0.0.1', '::1']\n{rule}");
        let error = text.parse::<Policy>().unwrap_err().to_string();
        assert_has(&error, "policy:4: ");
        assert_has(&error, r#"add header_proxies = ["10.0.0.1", "::1"]"#);
        assert!(rule.parse::<Policy>().is_err());
        policy(&format!("header_proxies = []\n{text}"));
    }
}
