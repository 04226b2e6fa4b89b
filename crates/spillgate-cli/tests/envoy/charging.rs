//! What a call is charged. [`stores`](crate::stores) plays the same scripts on the shared stores.

use crate::support::*;

pub const LIMITS: &str = "
- { key: user, <2> }
- { key: site, <5> }
- { key: tokens, <100> }
- { key: banned, <0> }
- { key: trial, shadow_mode: true, <1> }
- { key: watch, shadow_mode: true, <9> }
- { key: model, quota_mode: true, <1> }
- { key: spare, quota_mode: true, <2> }
- { key: bucket, <1, algorithm: token-bucket, burst: 3> }";

macro_rules! scripts {
    ($($name:ident: $script:literal)*) => {
        pub const SCRIPTS: &[&str] = &[$($script),*];
        $(#[test]
        fn $name() {
            play(&serve(LIMITS, &[]), $script);
        })*
    };
}

scripts! {
    a_blocked_user_does_not_drain_the_shared_limit: "
        user=a site=a => 200 ok:1/2 ok:4/5
        user=a site=a => 200 ok:0/2 ok:3/5
        user=a site=a other=a => 429 over:0/2 ok:3/5 -
        site=a user=a => 429 ok:3/5 over:0/2
        user=a2 site=a => 200 ok:1/2 ok:2/5"

    a_repeated_descriptor_counts_twice: "
        site=b site=b => 200 ok:3/5 ok:3/5"

    usage_reported_afterwards_is_charged_into_debt: "
        tokens=c:60 => 200 ok:40/100
        tokens=c:0 => 200 ok:40/100
        tokens=c:70 => 429 over:0/100
        tokens=c:0 => 429 over:0/100
        tokens=c:-30 => 200 ok:0/100
        tokens=c:-1 => 200 ok:1/100
        tokens=c:0 tokens=c:0 => 200 ok:1/100 ok:1/100"

    usage_that_just_fits_passes_and_then_nothing_remains: "
        tokens=d:100 => 200 ok:0/100
        tokens=d:0 user=d => 429 over:0/100 ok:2/2"

    own_hits_are_charged_even_in_a_rejected_call: "
        tokens=e:10 banned=e => 429 ok:90/100 over:0/0
        tokens=e:18446744073709551615 user=e => 429 over:0/100 ok:2/2
        tokens=e:0 => 429 over:0/100"

    a_refund_stops_at_zero: "
        site=f => 200 ok:4/5
        site=f:-9 => 200 ok:5/5
        site=f => 200 ok:4/5"

    a_limit_of_zero_rejects_all_but_a_refund: "
        banned=g => 429 over:0/0
        banned=g:0 => 429 over:0/0
        banned=g:-1 => 200 ok:0/0"

    a_shadow_counts_what_is_admitted_and_rejects_nothing: "
        trial=h watch=h user=h => 200 ok:0/1 ok:8/9 ok:1/2
        trial=h watch=h user=h => 200 ok:0/1 ok:7/9 ok:0/2
        watch=h user=h => 429 ok:7/9 over:0/2
        watch=h:50 => 200 ok:0/9"

    quotas_reject_only_when_all_are_spent: "
        model=i spare=i banned=i => 429 ok:1/1 ok:2/2 over:0/0
        model=i spare=i site=i => 200 ok:0/1 ok:1/2 ok:4/5
        model=i:0 spare=i:0 => 200 over:0/1 ok:1/2
        model=i spare=i site=i => 200 over:0/1 ok:0/2 ok:3/5
        model=i spare=i site=i other=i => 429 over:0/1 over:0/2 ok:3/5 -
        model=i:0 spare=i:0 => 429 over:0/1 over:0/2"

    a_bucket_holds_its_burst: "
        bucket=j bucket=j => 200 ok:1/1 ok:1/1
        bucket=j => 200 ok:0/1
        bucket=j => 429 over:0/1"
}

#[test]
fn the_calls_own_hits_addend_is_always_charged_unless_it_is_one() {
    let server = serve(LIMITS, &[]);
    for (hits, answer) in [
        (0, "200 ok:4/5 ok:93/100"),
        (1, "200 ok:3/5 ok:86/100"),
        (2, "200 ok:1/5 ok:79/100"),
        (2, "429 over:0/5 ok:72/100"),
        (1, "429 over:0/5 ok:65/100"),
    ] {
        let mut call = call("site=a tokens=a:7");
        call["hits_addend"] = hits.into();
        assert_eq!(ask_json(&server, &call), answer);
    }
    assert_eq!(ask(&server, "site=a:-2"), "200 ok:1/5");
}

/// Callers race through `servers` for a limit of 5 and one of 100, and only those admitted are charged.
pub fn race(servers: &[&Server]) {
    let admitted: usize = std::thread::scope(|scope| {
        let callers = Vec::from_iter(servers.iter().cycle().take(8).map(|server| {
            let is_admitted = |_: &u8| ask(server, "site=race tokens=race").starts_with("200");
            scope.spawn(move || (0..5).filter(is_admitted).count())
        }));
        callers.into_iter().map(|it| it.join().unwrap()).sum()
    });
    assert_eq!(admitted, 5);
    assert_eq!(ask(servers[0], "tokens=race:0"), "200 ok:95/100");
}

#[test]
fn concurrent_calls_get_exactly_the_limit() {
    race(&[&serve(LIMITS, &["--threads", "2"])]);
}

#[test]
fn a_call_that_meets_too_many_limits_is_refused_uncharged() {
    let server = serve(LIMITS, &[]);
    let call = call(&["tokens=a:1"; 65].join(" "));
    (server.post("/json", &call.to_string())).assert_problem(400, "at most 64 limits");
    assert_eq!(ask(&server, "tokens=a:0"), "200 ok:100/100");
}
