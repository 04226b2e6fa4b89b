//! Rules that count and report, and never reject.

use spillgate::policy::Outcome::{Allowed, Rejected, ShadowRejected, Uncharged};

use crate::support::*;

const ENFORCED: &str = "[[rule]]\nname = 'real'\nlimit = '5/min'\n";

fn shadow(fields: &str) -> String {
    rule(&format!("shadow = true\n{fields}"))
}

#[test]
fn a_shadow_rule_neither_disables_a_real_one_nor_miscounts() {
    let trial = shadow("limit = '2/min'");
    for rules in [[&trial, ENFORCED], [ENFORCED, &trial]] {
        let site = Site::new(&rules.concat());
        let lines = logged(|| assert_eq!(site.passes_of(10, request("/")), 5));
        assert_eq!(site.counts("r").shadow_rejected, 8);
        let [line] = lines.try_into().unwrap();
        assert_has(&line, "a shadow rule would have rejected");
    }
}

#[test]
fn a_shadow_rule_is_charged_only_for_what_is_admitted() {
    let site = Site::new(&[ENFORCED, &shadow("limit = '6/min'")].concat());
    for _ in 0..5 {
        assert_eq!(site.outcomes(&request("/")), [Allowed, Allowed]);
    }
    for _ in 0..5 {
        assert_eq!(site.outcomes(&request("/")), [Rejected, Uncharged]);
    }
    assert_eq!(site.counts("r").shadow_rejected, 0);
}

#[test]
fn shadow_rules_do_not_affect_each_other() {
    let other = "[[rule]]\nname = 'other'\nshadow = true\nlimit = ['2/min', '9/h']\n";
    let site = Site::new(&[&shadow("limit = '1/min'"), other].concat());
    assert_eq!(site.outcomes(&request("/")), [Allowed, Allowed]);
    assert_eq!(site.outcomes(&request("/")), [ShadowRejected, Allowed]);
    assert_eq!(
        site.outcomes(&request("/")),
        [ShadowRejected, ShadowRejected]
    );
}

#[test]
fn a_client_cannot_tell_that_a_shadow_rule_is_there() {
    for fields in [
        "limit = '1/min'",
        "limit = '0/min'",
        "limit = '3/min'\nalgorithm = 'leaky-bucket'",
        "limit = '1/min'\nmax_delay = '1h'",
        "limit = '1/min'\nkey = 'header:x-key'\nmissing_key = 'reject'",
        "limit = '1/min'\nkey = 'query:k'",
    ] {
        let (with, without) = (
            Site::new(&[&shadow(fields), ENFORCED].concat()),
            Site::new(ENFORCED),
        );
        for _ in 0..8 {
            let [with, without] = [&with, &without].map(|site| site.send(&request("/?k=1&k=2")));
            assert_eq!(format!("{with:?}"), format!("{without:?}"), "{fields}");
        }
    }
}
