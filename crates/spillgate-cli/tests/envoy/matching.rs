//! Which limit and which counter a descriptor gets.

use crate::support::*;

#[test]
fn an_exact_value_beats_wildcards_in_file_order_which_beat_a_bare_key() {
    let limits = r#"
- { key: path, <40> }
- { key: path, value: "/a*", <20> }
- { key: path, value: "/ab*", <30> }
- { key: path, value: /abc, <10> }
- { key: path, value: /free }"#;
    play(
        &serve(limits, &[]),
        "path=/abc => 200 ok:9/10
         path=/abd => 200 ok:19/20
         path=/a => 200 ok:19/20
         path=/a => 200 ok:18/20
         path=/b => 200 ok:39/40
         path= => 200 ok:39/40
         path=/free => 200 -
         Path=/abc => 200 -",
    );
}

#[test]
fn a_star_is_any_run_anywhere_and_its_neighbours_do_not_overlap() {
    let limits = r#"
- { key: k, value: "ab*ba", <1> }
- { key: k, value: "*x*y*", <2> }"#;
    play(
        &serve(limits, &[]),
        "k=abba k=ab-ba k=aba k=abbax => 200 ok:0/1 ok:0/1 - -
         k=xy k=1x2y3 k=yx => 200 ok:1/2 ok:1/2 -",
    );
}

#[test]
fn only_the_last_entry_gives_the_limit_and_no_choice_is_undone() {
    let limits = "
- { key: a, value: x, <5>, descriptors: [{ key: b, <6> }] }
- { key: a, descriptors: [{ key: c, <7> }] }";
    play(
        &serve(limits, &[]),
        "a=x a=x,b=1 a=x,b=2 a=y,c=1 => 200 ok:4/5 ok:5/6 ok:5/6 ok:6/7
         a=x,c=1 a=x,b=1,c=1 a=y b=1,a=x empty => 200 - - - - -",
    );
}

#[test]
fn a_value_cannot_pass_for_a_key_or_reach_another_counter() {
    let limits = "
- { key: user, <1>, descriptors: [{ key: b, <1> }] }
- { key: user_id, rate_limit: { unlimited: true } }";
    play(
        &serve(limits, &[]),
        "user=id user_id=1 => 200 ok:0/1 ok:4294967295
         user=a_b_c => 200 ok:0/1
         user=a,b=c => 200 ok:0/1",
    );
}

#[test]
fn share_threshold_pools_only_its_own_level() {
    let limits = r#"
- { key: file, value: "*.pdf", share_threshold: true, descriptors: [{ key: user, <2> }] }"#;
    play(
        &serve(limits, &[]),
        "file=a.pdf,user=ann => 200 ok:1/2
         file=b.pdf,user=ann => 200 ok:0/2
         file=c.pdf,user=ann => 429 over:0/2
         file=c.pdf,user=bob => 200 ok:1/2",
    );
}

#[test]
fn replaces_drops_a_named_limit_from_the_same_call() {
    let limits = "
- { key: user, <1, name: basic> }
- { key: paid, <9, replaces: [{ name: basic }]> }
- { key: staff, rate_limit: { unlimited: true, replaces: [{ name: basic }] } }";
    play(
        &serve(limits, &[]),
        "user=a paid=a => 200 - ok:8/9
         user=a => 200 ok:0/1
         staff=a user=a => 200 ok:4294967295 -
         user=a => 429 over:0/1",
    );
}

#[test]
fn an_override_needs_only_a_known_domain_and_ends_shadow_mode() {
    let mut server = serve("- { key: user, shadow_mode: true, <5> }", &[]);
    let overriding = |text, count: u32| {
        let mut call = call(text);
        call["descriptors"][0]["limit"] = json!({"requestsPerUnit": count, "unit": "YEAR"});
        call
    };
    assert_eq!(ask(&server, "user=a"), "200 ok:4/5");
    assert_eq!(ask_json(&server, &overriding("user=a", 2)), "200 ok:0/2");
    assert_eq!(ask_json(&server, &overriding("user=a", 2)), "429 over:0/2");
    assert_eq!(ask_json(&server, &overriding("other=a", 3)), "200 ok:2/3");
    let mut elsewhere = overriding("user=a", 0);
    elsewhere["domain"] = "typo".into();
    assert_eq!(ask_json(&server, &elsewhere), "200 -");
    server
        .process
        .await_output("nothing limits the domain \"typo\"", 1);
}

#[test]
fn every_unit_has_its_length() {
    const DAY: u64 = 86_400;
    let units = [
        ("second", 1),
        ("Minute", 60),
        ("HOUR", 3600),
        ("day", DAY),
        ("week", 7 * DAY),
        ("month", 30 * DAY),
        ("year", 365 * DAY),
    ];
    let limits = units.map(|(unit, _)| {
        format!("- {{ key: {unit}, rate_limit: {{ unit: {unit}, requests_per_unit: 1, algorithm: sliding-log }} }}")
    });
    let server = serve(&limits.join("\n"), &[]);
    for (unit, seconds) in units {
        let reply = server
            .post("/json", &call(&format!("{unit}=a")).to_string())
            .json();
        let status = &reply["statuses"][0];
        assert_eq!(status["currentLimit"]["unit"], unit.to_uppercase());
        assert_eq!(status["durationUntilReset"], format!("{seconds}s"));
    }
}
