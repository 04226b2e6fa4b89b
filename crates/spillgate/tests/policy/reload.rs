//! Changing the policy while it is in use.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use spillgate::policy::Changes;

use crate::support::*;

const CLIENT: &str = "192.0.2.1";

fn reload(site: &Site, text: &str) -> Changes {
    site.gate.reload(policy(text))
}

#[test]
fn a_changed_limit_keeps_what_was_used() {
    let hourly = |count| rule(&format!("algorithm = 'fixed-window'\nlimit = '{count}/h'"));
    let site = Site::new(&hourly(100));
    assert_eq!(site.passes_of(80, request("/")), 80);
    for (count, left) in [(100, 20); 50].into_iter().chain([(50, 0), (200, 120)]) {
        assert_eq!(
            reload(&site, &hourly(count)).to_string(),
            "all usage is kept"
        );
        assert_eq!(site.remaining("r", CLIENT), left);
    }
    assert_eq!(site.passes_of(200, request("/")), 120);
}

#[test]
fn bans_run_to_their_ends_when_the_length_of_ban_changes() {
    let banning_for = |length| rule(&format!("limit = '1/min'\nban = '{length}s'"));
    let site = Site::new(&banning_for(900));
    let wait_of = |client| header(&site.send(&from(client)), "retry-after").to_owned();
    assert_eq!(site.passes_of(2, from(CLIENT)), 1);
    site.clock.advance(seconds(100));
    for (length, other) in [(300, "192.0.2.2"), (3600, "192.0.2.3"), (3600, "192.0.2.4")] {
        reload(&site, &banning_for(length));
        assert_eq!(wait_of(CLIENT), "800");
        assert_eq!(site.status(&from(other)), 200);
        assert_eq!(wait_of(other), length.to_string());
        assert_eq!(wait_of("192.0.2.2"), "300");
    }
    site.clock.advance(seconds(800));
    assert_eq!(site.status(&from(CLIENT)), 200);
}

#[test]
fn raising_a_bucket_s_rate_does_not_backfire() {
    let bucket = |rate| {
        rule(&format!(
            "algorithm = 'token-bucket'\nburst = 16\nlimit = '{rate}'"
        ))
    };
    for faster in ["100/2s", "50/s"] {
        let site = Site::new(&bucket("1/2s"));
        assert_eq!(site.passes_of(3, request("/")), 3);
        site.clock.advance(Duration::from_millis(1));
        reload(&site, &bucket(faster));
        assert_eq!(site.status(&request("/")), 200);
    }
}

#[test]
fn usage_follows_the_name_and_not_the_position() {
    let named =
        |name: &str| format!("[[rule]]\nname = '{name}'\nlimit = '9/h'\nmatch.path = '/{name}'\n");
    let site = Site::new(&["a", "b", "c"].map(named).concat());
    assert_eq!(site.passes(["/a", "/b", "/b"].map(request)), 3);

    let changes = reload(&site, &["d", "b", "a"].map(named).concat());
    assert_eq!(
        changes.to_string(),
        "new, starting afresh: d; removed: c; all other usage is kept"
    );
    assert_eq!(
        ["a", "b", "d"].map(|name| site.remaining(name, CLIENT)),
        [8, 7, 9]
    );
}

#[test]
fn a_reload_says_which_limits_start_afresh() {
    for (fields, afresh, passes) in [
        (
            "limit = ['2/h', '9/day']",
            Some("r at 9 per day (sliding-counter)"),
            0,
        ),
        (
            "limit = '2/min'",
            Some("r at 2 per minute (sliding-counter)"),
            2,
        ),
        (
            "limit = '2/h'\nalgorithm = 'sliding-log'",
            Some("r at 2 per hour (sliding-log)"),
            2,
        ),
        (
            "limit = '2/h'\nkey = 'global'",
            Some("r at 2 per hour (sliding-counter)"),
            2,
        ),
        ("limit = '2/60min'\nkey = 'ip'\nslots = 10", None, 0),
    ] {
        let site = Site::with_rule("limit = '2/h'");
        assert_eq!(site.passes_of(3, request("/")), 2);
        assert_eq!(
            reload(&site, &rule(fields)).afresh(),
            afresh.as_slice(),
            "{fields}"
        );
        assert_eq!(site.passes_of(3, request("/")), passes, "{fields}");
    }
}

#[test]
fn a_reload_names_the_rules_that_came_and_went() {
    let site = Site::with_rule("limit = '2/h'");
    let changes = reload(&site, "[[rule]]\nname = 'other'\nlimit = '2/h'");
    assert_eq!([changes.added(), changes.removed()], [["other"], ["r"]]);
}

#[test]
fn regrouping_ipv6_clients_is_reported() {
    let site = Site::with_rule("limit = '2/h'");
    let changes = reload(
        &site,
        &format!("ipv6_prefix = 48\n{}", rule("limit = '2/h'")),
    );
    assert_eq!(changes.afresh(), ["every limit on an IPv6 client"]);
}

#[test]
fn a_shadow_rule_takes_its_usage_and_counts_into_force() {
    let site = Site::with_rule("limit = '2/h'\nshadow = true");
    assert_eq!(site.passes_of(3, request("/")), 3);
    reload(&site, &rule("limit = '2/h'"));
    assert_eq!(site.status(&request("/")), 429);
    assert_eq!(site.counts("r").shadow_rejected, 1);
}

#[test]
fn reloading_under_load_admits_exactly_the_limit() {
    let limited = rule("limit = '5000/h'");
    let wider = format!("[[rule]]\nname = 'other'\nlimit = '1000000/h'\n{limited}");
    let site = Site::new(&limited);
    let is_done = AtomicBool::new(false);
    let passed: usize = thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                reload(&site, &wider);
                reload(&site, &limited);
            }
        });
        let senders = [(); 3].map(|()| scope.spawn(|| site.passes_of(4000, request("/"))));
        let results = senders.map(|sender| sender.join());
        is_done.store(true, Ordering::Relaxed);
        results.into_iter().map(Result::unwrap).sum()
    });
    assert_eq!(passed, 5000);
}
