//! The dashboard, in a real browser.

use std::fs;

use serde_json::json;

use crate::browser::Browser;
use crate::check;
use crate::common::{Request, Server, eventually, reserve_port};

const POLICY: &str = r#"
[[rule]]
name = "default"
limit = "2/day"
algorithm = "sliding-log"
plans = { gold = "10/day" }

[[rule]]
name = "pair"
key = ["ip", "header:x-key"]
limit = "1/day"
"#;

const HOSTILE: &str = r#""><img src=x id=evil onerror=alert(1)></script>&amp;"#;

#[test]
#[ignore = "needs chromium and chromedriver: run scripts/test"]
fn it_shows_traffic_and_keys_as_text_and_resets_a_key() {
    let server = Server::with_policy(POLICY, &[]);
    let browser = Browser::at(&server);
    browser.await_text("main", "Nobody has been rejected");
    assert_eq!(browser.text("#store, #admitted"), "0/s Healthy");
    assert!(browser.text("footer").contains("Metrics"));

    check(&server, 9, json!({ "key": HOSTILE }));
    check(
        &server,
        5,
        json!({"key": format!("\u{202e}{}", "wide ".repeat(200))}),
    );
    check(
        &server,
        3,
        json!({"rule": "pair", "key": ["192.0.2.1", "hunter2"]}),
    );
    browser.await_text("#rejected-total", "12 in all");
    assert_eq!(browser.text("#admitted-total"), "5 in all");
    let clients = browser.text(".client");
    assert!(
        clients.starts_with(&format!(r"{HOSTILE} default 7 Look up \u{{202e}}wide")),
        "{clients}"
    );
    assert!(
        clients.ends_with("… default 3 192.0.2.1h… pair 2"),
        "{clients}"
    );
    assert_eq!(
        browser.evaluate("document.getElementById('evil')"),
        json!(null)
    );

    // Only a whole key can be looked up from its row.
    browser.click(".client button");
    browser.await_text("#answer", "Blocked for");
    browser.click("#plan [value=gold]");
    browser.click("#peek");
    browser.await_text("#answer", "Has room 8 remaining");

    let is_allowed = || {
        server
            .post("/v1/peek", &json!({ "key": HOSTILE }).to_string())
            .json()["allowed"]
            == true
    };
    browser.click("#reset");
    browser.order("alert/dismiss", json!({}));
    assert!(!is_allowed());
    browser.click("#reset");
    browser.order("alert/accept", json!({}));
    browser.await_text("#answer", "usage is forgotten");
    assert!(is_allowed());

    browser.click("#rule [value=pair]");
    browser.type_in("#parts :nth-child(1) input", "192.0.2.1");
    browser.type_in("#parts :nth-child(2) input", "hunter2\n");
    browser.await_text("#answer", "Blocked for");

    eventually("a rate", || {
        check(
            &server,
            1,
            json!({"rule": "pair", "key": ["192.0.2.1", "hunter2"]}),
        );
        (!browser
            .text(".rule:nth-child(2) .rate.rejected")
            .starts_with("0/s"))
        .then_some(())
    });
    assert_ne!(
        browser.evaluate("document.querySelector('.chart polyline.rejected')"),
        json!(null)
    );

    let phone = json!({"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": false});
    let narrow = json!({"cmd": "Emulation.setDeviceMetricsOverride", "params": phone});
    browser.order("goog/cdp/execute", narrow);
    assert!(
        browser
            .evaluate("document.documentElement.scrollWidth")
            .as_u64()
            .unwrap()
            <= 360
    );

    let foreign =
        "performance.getEntriesByType('resource').filter(it => !it.name.startsWith(location.href))";
    assert_eq!(browser.evaluate(foreign), json!([]));
    assert_eq!(browser.complaints(), json!([]));
    let markup =
        "(() => { try { document.body.innerHTML = '<b>' } catch (it) { return it.name } })()";
    assert_eq!(browser.evaluate(markup), "TypeError");
}

#[test]
#[ignore = "needs chromium and chromedriver: run scripts/test"]
fn it_shows_nothing_without_the_token() {
    let server = Server::with_policy(POLICY, &["--token", "sesame"]);
    let charge = Request::post("/v1/check?key=alice").header("Spillgate-Token", "sesame");
    assert_eq!(server.send(&charge).status, 200);
    let browser = Browser::at(&server);
    browser.await_text("#sign-in", "needs its token");
    browser.type_in("#token", "guess\n");
    browser.await_text("#sign-in", "The token is wrong");
    assert!(
        !browser
            .evaluate("document.body.textContent")
            .to_string()
            .contains("pair")
    );

    browser.type_in("#token", " sesame \n");
    browser.await_text("#rules", "pair");
    assert_eq!(browser.text("#sign-in"), "");
    assert!(!browser.text("footer").contains("Metrics"));
    browser.order("refresh", json!({}));
    browser.await_text("#rules", "pair");
    browser.type_in("#parts input", "alice\n");
    browser.await_text("#answer", "1 remaining");
    assert_eq!(
        browser.evaluate("location.search + document.cookie + localStorage.length"),
        "0"
    );
}

#[test]
#[ignore = "needs chromium and chromedriver: run scripts/test"]
fn it_follows_reloads_and_says_what_is_wrong() {
    let (nobody_listens, _reserved) = reserve_port();
    let server = Server::with_policy(POLICY, &["--store", &format!("redis://{nobody_listens}")]);
    let browser = Browser::at(&server);
    browser.await_text("#store", "Down");
    browser.type_in("#parts input", "alice\n");
    browser.await_text("#answer", "only what this process knows");

    fs::write(server.policy_path(), "[").unwrap();
    browser.await_text("#alerts", "The policy file could not be reloaded");
    let rules = (0..50).map(|n| format!("[[rule]]\nname = 'r{n}'\nlimit = '9/s'\n"));
    fs::write(server.policy_path(), String::from_iter(rules)).unwrap();
    browser.await_text("#more-rules", "20 busiest of 50");
    check(&server, 1, json!({"rule": "r49", "key": "a"}));
    browser.await_text(".rule:first-child", "r49");
    browser.type_in("#filter", "r37");
    assert_eq!(browser.text(".rule b"), "r37");

    drop(server);
    browser.await_text("#connection", "Not connected");
}

#[test]
#[ignore = "needs chromium and chromedriver: run scripts/test"]
fn it_looks_up_and_resets_a_ban_and_a_slot() {
    let policy = "rule = [
        { name = 'default', limit = '1/h', ban = '30days' },
        { name = 'slots', concurrency = 1, concurrency_timeout = '1h' },
    ]";
    let server = Server::with_policy(policy, &[]);
    check(&server, 2, json!({"key": "a"}));
    assert_eq!(server.post("/v1/reserve?rule=slots&key=a", "").status, 200);
    let browser = Browser::at(&server);
    browser.await_text("#rules", "slots");
    for (rule, standing) in [("default", "Blocked for 29 d"), ("slots", "Blocked for")] {
        browser.click(&format!("#rule [value={rule}]"));
        browser.type_in("#parts input", "a\n");
        browser.await_text("#answer", standing);
        browser.click("#reset");
        browser.order("alert/accept", json!({}));
        browser.await_text("#answer", "usage is forgotten");
        browser.click("#peek");
        browser.await_text("#answer", "Has room 1 remaining, nothing used");
    }
    assert_eq!(browser.complaints(), json!([]));
}

#[test]
#[ignore = "needs chromium and chromedriver: run scripts/test"]
fn it_offers_no_look_up_for_a_client_of_a_shadow_rule() {
    let policy = "rule = [{ name = 'default', limit = '1/day', shadow = true }]";
    let server = Server::with_policy(policy, &[]);
    check(&server, 2, json!({"key": "alice"}));
    let browser = Browser::at(&server);
    browser.await_text("#clients", "alice");
    assert_eq!(browser.text(".client"), "alice default 1");
}
