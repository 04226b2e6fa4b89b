//! What a request is counted under, and what it costs.

use crate::support::*;

fn keyed_by(key: &str) -> Site {
    Site::with_rule(&format!(
        "limit = '2/h'\nmatch.path = '/u/{{id}}'\nkey = {key}"
    ))
}

fn get() -> Sent {
    request("/u/7")
}

#[test]
fn loose_spellings_of_a_key_earn_no_fresh_quota() {
    let basic = ["dTpw=", "dT pw", "dTpw!"]
        .map(|loose| get().with("authorization", &format!("Basic {loose}")));
    assert_eq!(keyed_by("'header:authorization'").passes(basic), 2);
    let parameters = ["/u/a", "/u/a;%2F1", "/u/a;%2F2"].map(request);
    assert_eq!(keyed_by("'path:id'").passes(parameters), 2);
    let twins = get().with("x-key", "fresh").with("x_key", "spent");
    assert_eq!(keyed_by("'header:x-key'").status(&twins), 400);
}

#[test]
fn every_spelling_of_a_value_is_one_key() {
    let check = |key: &str, value: &str, spellings: &[Sent]| {
        let site = keyed_by(key);
        for sent in spellings {
            assert_eq!(site.key(sent), value, "{key}");
        }
    };
    let with = |name, value| get().with(name, value);
    check(
        "'header:X-Key'",
        "K",
        &[with("x-key", " K "), with("x-key", "K").with("x-key", "K")],
    );
    check(
        "'header:authorization'",
        "K",
        &["Bearer K", "bearer   K", "Bearer K 2", "K"].map(|value| with("authorization", value)),
    );
    check(
        "'cookie:id'",
        "K 1",
        &["id=K 1", "a=b;id=K%201", "xid=2; id=\"K 1\"; c"].map(|value| with("cookie", value)),
    );
    check(
        "'cookie:id'",
        "K",
        &[with("cookie", "a=b").with("cookie", "id=K")],
    );
    check(
        "'query:key'",
        "K 1",
        &[
            "/u/7?key=K+1",
            "/u/7?a=b&%6bey=%4B%201",
            "/u/7?key=&key=K+1#x",
        ]
        .map(request),
    );
    check(
        "'path:id'",
        "ann",
        &["/u/ann", "/U/%41nn/", "/u/ann;x", "/u/b/../ann"].map(request),
    );
    check("'global'", "global", &[get(), get().from("::1")]);
    check("['ip', 'path:id', 'global']", "192.0.2.1,7", &[get()]);
}

#[test]
fn the_parts_of_a_key_do_not_run_together() {
    let site = keyed_by("['header:a', 'header:b']");
    let pair = |a, b| get().with("a", a).with("b", b);
    assert_eq!(site.passes_of(3, pair("x,y", "z")), 2);
    assert_eq!(site.passes_of(3, pair("x", "y,z")), 2);
}

#[test]
fn a_request_without_its_key_is_limited_by_address_and_counted() {
    let site = keyed_by("'header:x-key'");
    let lines = logged(|| assert_eq!(site.passes_of(50, get()), 2));
    assert_eq!(site.status(&get().with("x-key", "")), 429);
    assert_eq!(site.status(&get().from("192.0.2.2")), 200);
    assert_eq!(site.counts("r").missing_key, 52);
    let [line] = lines.try_into().unwrap();
    assert_has(&line, "came without the rule's key");
}

#[test]
fn sending_an_address_as_the_key_does_not_spend_that_address_s_quota() {
    let site = keyed_by("'header:x-key'");
    assert_eq!(
        site.passes_of(3, get().from("192.0.2.66").with("x-key", "192.0.2.1")),
        2
    );
    assert_eq!(site.passes_of(3, get()), 2);
}

#[test]
fn a_rule_can_refuse_a_request_without_its_key() {
    let site = Site::new(&format!(
        "[[rule]]\nname = 'all'\nlimit = '9/h'\n{}",
        rule("limit = '2/h'\nkey = 'header:x-key'\nmissing_key = 'reject'")
    ));
    let answer = site.send(&get());
    assert_eq!(answer.status(), 400);
    assert_has(json(&answer)["detail"].as_str().unwrap(), "header x-key");
    assert_eq!(site.counts("r").missing_key, 1);
    assert_eq!(site.remaining("all", "192.0.2.1"), 9);
    assert_eq!(site.status(&get().with("x-key", "k")), 200);
}

#[test]
fn two_different_keys_get_no_fresh_quota() {
    let two_headers = get().with("x-key", "decoy").with("x-key", "real");
    assert_eq!(keyed_by("'header:x-key'").status(&two_headers), 400);
    assert_eq!(
        keyed_by("'query:k'").status(&request("/u/7?k=decoy&k=real")),
        400
    );
    let two_cookies = |i| get().with("cookie", &format!("id=decoy{i}; id=real"));
    assert_eq!(keyed_by("'cookie:id'").passes((0..9).map(two_cookies)), 2);
}

#[test]
fn climbing_out_of_a_path_parameter_gets_no_fresh_quota() {
    let site =
        Site::with_rule("limit = '9/h'\nmatch.path_prefix = '/orgs/{org}'\nkey = 'path:org'");
    for (path, status) in [
        ("/orgs/acme/slug%2F..%2F..%2Fdecoy", 400),
        ("/orgs/acme/../decoy", 400),
        ("/orgs/acme/x/../y", 200),
        ("/orgs/acme%2Fteam/y", 200),
    ] {
        assert_eq!(site.status(&request(path)), status, "{path}");
    }
}

#[test]
fn a_fixed_cost() {
    assert_eq!(
        Site::with_rule("limit = '10/h'\ncost = 3").passes_of(9, get()),
        3
    );
}

#[test]
fn only_a_header_proxy_sets_the_cost() {
    let fields = "limit = '100/h'\nkey = 'global'\ncost = { header = 'x-cost', default = 5 }";
    let proxies = "header_proxies = ['10.0.0.1']\ntrusted_proxies = ['10.0.0.2']";
    let site = Site::new(&format!("{proxies}\n{}", rule(fields)));
    let proxied = || from("10.0.0.1");
    for (sent, status, remaining) in [
        (proxied().with("x-cost", "25"), 200, 75),
        (proxied(), 200, 70),
        (from("10.0.0.2").with("x-cost", "0"), 200, 65),
        (get().with("x-cost", "0"), 200, 60),
        (proxied().with("x-cost", "0").with("x-cost", "10"), 200, 50),
        (proxied().with("x-cost", "51"), 429, 50),
        (proxied().with("x-cost", "-1"), 400, 50),
        (proxied().with("x-cost", "1.5"), 400, 50),
        (proxied().with("x-cost", "1000000000001"), 400, 50),
    ] {
        assert_eq!(
            (site.status(&sent), site.remaining("r", "any")),
            (status, remaining)
        );
    }
}

#[test]
fn a_rule_says_what_it_reads() {
    let fields = "limit = '1/s'\nkey = ['cookie:a', 'query:b']\nmatch = { method = 'GET', header.x-a = true }";
    let needs = policy(&rule(fields)).rules()[0].needs();
    let parts = [
        needs.address,
        needs.method,
        needs.host,
        needs.path,
        needs.query,
    ];
    assert_eq!(parts, [false, true, false, false, true]);
    assert_eq!(needs.headers, ["cookie", "x-a"]);
}
