//! Rules written in Rust.

use spillgate::Limit;
use spillgate::policy::{Policy, RuleBuilder};

use crate::support::*;

fn log(rate: &str) -> Limit {
    Limit::sliding_log(rate.parse().unwrap())
}

fn named(name: &str) -> RuleBuilder {
    RuleBuilder::new(name).limit(log("5/min"))
}

#[test]
fn each_method_means_what_the_file_s_field_does() {
    let bucket = Limit::token_bucket("7/1500ms".parse().unwrap());
    let built = Policy::from_rules([
        named("login")
            .method(http::Method::POST)
            .method("put")
            .path("/login/{user}")
            .host("a.test")
            .key("ip")
            .key("path:user")
            .count([401])
            .count([403])
            .ban(seconds(900)),
        RuleBuilder::new("api")
            .path_prefix("/api")
            .limit(bucket.with_burst(20).unwrap())
            .limit(Limit::calendar("900/month", "UTC").unwrap())
            .concurrency(3)
            .cost(2)
            .settle("x-cost")
            .max_delay(seconds(2))
            .plan("pro", log("50/min"))
            .unlimited_plan("staff")
            .shadow(),
    ]);
    let read = policy(
        "[[rule]]
         name = 'login'
         match = { method = ['POST', 'PUT'], path = '/login/{user}', host = 'a.test' }
         key = ['ip', 'path:user']
         limit = '5/min'
         algorithm = 'sliding-log'
         count.status = [401, 403]
         ban = '15min'
         [[rule]]
         name = 'api'
         match.path_prefix = '/api'
         limit = [{ rate = '7/1500ms', algorithm = 'token-bucket', burst = 20 }, '900/month']
         concurrency = 3
         cost = 2
         settle = 'header:x-cost'
         max_delay = '2s'
         plans = { pro = '50/min', staff = 'unlimited' }
         shadow = true",
    );
    assert_eq!(built.unwrap().to_string(), read.to_string());
}

#[test]
fn headers_choose_requests_and_some_clients_have_their_own_limits() {
    let rule = RuleBuilder::new("r")
        .limit(log("1/min"))
        .header("X-Tier", "free")
        .header("x-tier", "trial")
        .override_key("192.0.2.2", log("3/min"))
        .exempt_key("192.0.2.3")
        .exempt_network("10.0.0.0/8");
    let site = Site::of(Policy::from_rules([rule]).unwrap());
    for (client, tier, passes) in [
        ("192.0.2.1", "paid", 9),
        ("192.0.2.1", "trial", 1),
        ("192.0.2.2", "free", 3),
        ("192.0.2.3", "free", 9),
        ("10.1.2.3", "free", 9),
    ] {
        let sent = from(client).with("x-tier", tier);
        assert_eq!(site.passes_of(9, sent), passes, "{client} {tier}");
    }
}

#[test]
fn mistakes_are_those_of_a_file_and_name_their_rule() {
    let leaky = Limit::leaky_bucket("1/s".parse().unwrap());
    for (rule, cause) in [
        (RuleBuilder::new("b"), "needs a `limit`"),
        (named("b").limit(log("9/min")), "count as the same period"),
        (named("b").count([]), "the list is empty"),
        (named("b").count([42]), "is not a status"),
        (named("b").ban(seconds(0)), "must be from 1ms"),
        (named("b").cost(6), "no request could ever pass"),
        (named("b").method("PSOT"), "did you mean `POST`?"),
        (named("b").key("path:id"), "must have `{id}`"),
        (named("b").limit(leaky).count([401]), "cannot be settled"),
    ] {
        let error = Policy::from_rules([named("a"), rule, named("c")]).unwrap_err();
        assert!(error.to_string().starts_with("rule `b`: "), "{error}");
        assert_has(&error.to_string(), cause);
    }
    for (rules, cause) in [
        (vec![], "at least one rule"),
        (vec![named("a"), named("A")], "already a rule named"),
        (vec![named("a\"")], "ASCII letters"),
    ] {
        assert_has(&Policy::from_rules(rules).unwrap_err().to_string(), cause);
    }
}
