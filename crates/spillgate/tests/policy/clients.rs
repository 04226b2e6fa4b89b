//! Who the client is.

use spillgate::http::{HttpRequest, Network};

use crate::support::*;

const FORWARDED_FOR: &str = "x-forwarded-for";

fn behind_proxies() -> Site {
    Site::new(&format!(
        "trusted_proxies = ['10.0.0.0/8']\n{}",
        rule("limit = '5/h'")
    ))
}

#[test]
fn a_forged_first_address_gets_no_new_quota() {
    let one_line =
        |i| from("10.0.0.1").with(FORWARDED_FOR, &format!("198.51.100.{i}, 203.0.113.9"));
    assert_eq!(behind_proxies().passes((0..20).map(one_line)), 5);

    let two_lines = |i| {
        let forged = from("10.0.0.1").with(FORWARDED_FOR, &format!("198.51.100.{i}"));
        forged.with(FORWARDED_FOR, "203.0.113.9")
    };
    assert_eq!(behind_proxies().passes((0..20).map(two_lines)), 5);
}

#[test]
fn only_a_trusted_peer_is_believed() {
    let through = |peer| move |i| from(peer).with(FORWARDED_FOR, &format!("198.51.100.{i}"));
    assert_eq!(
        behind_proxies().passes((0..20).map(through("192.0.2.1"))),
        5
    );
    assert_eq!(
        behind_proxies().passes((0..20).map(through("10.0.0.1"))),
        20
    );
    assert_eq!(
        behind_proxies().passes((0..20).map(through("::ffff:10.0.0.1"))),
        20
    );
}

#[test]
fn the_client_is_the_rightmost_untrusted_entry() {
    let site = behind_proxies();
    for (forwarded, client) in [
        ("1.1.1.1, 2.2.2.2, 10.0.0.7, 10.0.0.8", "2.2.2.2"),
        ("2.2.2.2:5050", "2.2.2.2"),
        (" 2.2.2.2 ,, ", "2.2.2.2"),
        ("::ffff:2.2.2.2", "2.2.2.2"),
        ("[2001:db8::1]:443", "2001:db8::/64"),
        ("2001:DB8:0:0::1", "2001:db8::/64"),
        ("fe80::1%eth0", "fe80::/64"),
        ("10.0.0.9, 10.0.0.8", "10.0.0.9"),
        ("1.1.1.1, unknown, 10.0.0.8", "10.0.0.8"),
        ("1.1.1.1, unknown", "10.0.0.1"),
        ("", "10.0.0.1"),
    ] {
        let sent = from("10.0.0.1").with(FORWARDED_FOR, forwarded);
        assert_eq!(site.key(&sent), client, "{forwarded}");
    }
}

#[test]
fn an_ipv6_network_is_one_client() {
    let hundred = || (0..100).map(|i| from(&format!("2001:db8:0:1:{i:x}::1")));
    let site = Site::with_rule("limit = '5/h'");
    assert_eq!(site.passes(hundred()), 5);
    assert_eq!(site.status(&from("2001:db8:0:2::1")), 200);

    let exact = policy(&rule("limit = '5/h'"))
        .with_ipv6_prefix(128)
        .unwrap();
    assert_eq!(Site::of(exact).passes(hundred()), 100);

    let wide = Site::new(&format!("ipv6_prefix = 48\n{}", rule("limit = '1/h'")));
    assert_eq!(
        wide.passes(["2001:db8:0:1::1", "2001:db8:0:2::1"].map(from)),
        1
    );
}

#[test]
fn mapped_ipv4_is_ipv4() {
    let site = Site::with_rule("limit = '1/h'");
    let spellings = ["192.0.2.1", "::ffff:192.0.2.1", "::ffff:c000:201"];
    assert_eq!(site.passes(spellings.map(from)), 1);
    assert_eq!(site.status(&from("::ffff:192.0.2.2")), 200);
}

#[test]
fn networks_hold_what_they_say() {
    for (network, shown, inside, outside) in [
        ("10.1.2.3/8", "10.0.0.0/8", "::ffff:10.255.0.1", "11.0.0.0"),
        ("::ffff:10.0.0.0/104", "10.0.0.0/8", "10.0.0.1", "::a00:1"),
        ("0.0.0.0/0", "0.0.0.0/0", "255.255.255.255", "::1"),
        ("::/0", "::/0", "2001:db8::1", "1.2.3.4"),
        (
            "2001:db8::/33",
            "2001:db8::/33",
            "2001:db8:7fff::1",
            "2001:db8:8000::",
        ),
        ("192.0.2.1", "192.0.2.1", "192.0.2.1", "192.0.2.0"),
    ] {
        let network: Network = network.parse().unwrap();
        assert_eq!(network.to_string(), shown);
        assert!(network.contains(inside.parse().unwrap()), "{network}");
        assert!(!network.contains(outside.parse().unwrap()), "{network}");
    }
}

#[test]
fn an_untrusted_private_proxy_is_reported_once_with_the_mend() {
    let site = Site::with_rule("limit = '5/h'");
    let proxied = |peer| from(peer).with(FORWARDED_FOR, "203.0.113.9");
    let flood = |count, sent| logged(|| _ = site.passes_of(count, sent));

    assert_eq!(flood(100, proxied("192.0.2.1")), [""; 0]);
    assert_eq!(flood(100, from("172.17.0.1")), [""; 0]);
    assert_eq!(flood(3, proxied("172.17.0.1")), [""; 0]);
    let [line] = flood(1000, proxied("172.17.0.1")).try_into().unwrap();
    assert_has(&line, "all its clients share one quota");
    assert_has(&line, "--trusted-proxies 172.17.0.1");
    assert!(!line.contains("203.0.113.9"));
}

#[test]
fn a_trusted_proxy_is_reported_only_if_it_names_clients_some_other_way() {
    let site = behind_proxies();
    let flood = |name| logged(|| _ = site.passes_of(100, from("10.0.0.1").with(name, "1.1.1.1")));
    assert_eq!(flood(FORWARDED_FOR), [""; 0]);
    assert_has(&flood("x-real-ip")[0], "sends no X-Forwarded-For");
}

#[test]
fn an_unknown_address_is_an_error_where_a_rule_needs_it() {
    let nobody = request("/").without_peer();
    for fields in [
        "",
        "key = 'header:x-key'",
        "key = 'global'\nmatch.network = '10.0.0.0/8'",
    ] {
        let site = Site::with_rule(&format!("limit = '5/h'\n{fields}"));
        let lines = logged(|| assert_eq!(site.status(&nobody), 500, "{fields}"));
        assert_has(&lines[0], "cannot learn the client's address");
    }
    assert_eq!(
        Site::with_rule("limit = '5/h'\nkey = 'global'").status(&nobody),
        200
    );
}

#[test]
fn a_proxy_describes_a_request() {
    let site =
        Site::with_rule("limit = '1/h'\nmatch = { method = 'POST', host = 'a.test', path = '/x' }");
    let ask = |sent: &Sent| {
        let described = HttpRequest::forwarded(&sent.headers, [127, 0, 0, 1].into()).unwrap();
        now(site.answer(described))
    };
    let describe = |host, client| {
        request("/v1/auth")
            .with("host", "a.test")
            .with("x-forwarded-method", "POST")
            .with("x-forwarded-uri", "/x?y=1")
            .with("x-forwarded-host", host)
            .with(FORWARDED_FOR, client)
    };
    assert_eq!(ask(&describe("a.test", "1.1.1.1")).status(), 200);
    assert_eq!(
        ask(&describe("a.test:443", "9.9.9.9, 1.1.1.1")).status(),
        429
    );
    assert_eq!(ask(&describe("a.test", "2.2.2.2")).status(), 200);
    assert_eq!(ask(&describe("b.test", "1.1.1.1")).status(), 200);

    for name in ["X-Forwarded-Method", "X-Forwarded-Uri", "X-Forwarded-Host"] {
        let mut partial = describe("a.test", "3.3.3.3");
        partial.headers.remove(name);
        let answer = ask(&partial);
        assert_eq!(answer.status(), 500);
        assert_has(json(&answer)["detail"].as_str().unwrap(), name);
    }

    let twice = describe("a.test", "3.3.3.3").with("x-forwarded-uri", "/other");
    assert!(HttpRequest::forwarded(&twice.headers, [127, 0, 0, 1].into()).is_err());
}
