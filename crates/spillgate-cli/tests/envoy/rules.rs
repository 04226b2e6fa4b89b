//! Rules of our own policy file that match a domain and descriptors.

use std::fs;

use crate::support::*;

const POLICY: &str = r#"
grpc = "127.0.0.1:0"
exempt_networks = ["10.0.0.0/8"]

[[rule]]
name = "user"
match = { domain = ["d", "e"], descriptor = { route = ["api", "chat"], internal = false } }
key = "descriptor:user"
limit = ["2/90min", "100/day"]
overrides = { vip = ["9/90min", "100/day"] }
exempt_keys = ["root"]

[[rule]]
name = "address"
match = { domain = "d" }
key = "ip"
limit = "6/h"
cost = 2

[[rule]]
name = "trial"
match = { domain = "d", descriptor = { trial = true } }
key = "global"
limit = "1/h"
shadow = true

[[rule]]
name = "http"
limit = "1/h"
"#;

#[test]
fn a_rule_meets_the_descriptors_that_have_its_entries_and_its_key() {
    let mut server = Server::with_policy(POLICY, &[]);
    play(
        &server,
        "route=api,user=a => 200 ok:1/2
         user=a,other=x,route=chat route=api,user=a => 200 ok:0/2 -
         route=api,user=a remote_address=192.0.2.1 => 429 over:0/2 ok:6/6
         route=web,user=a route=api route=api,user=a,internal=1 => 200 - - -
         route=api,user=vip route=api,user=root => 200 ok:8/9 -
         route=api,user=a,remote_address=10.1.1.1 => 200 -
         remote_address=2001:db8::1 => 200 ok:4/6
         remote_address=2001:db8::2 => 200 ok:2/6
         remote_address=192.0.2.1:5 => 200 ok:1/6
         trial=1 => 200 -
         trial=1 => 200 -",
    );
    server
        .process
        .await_output("a shadow rule would have rejected", 1);

    // The usage is the rule's, by whichever way it is reached, and HTTP requests do not meet it.
    assert_eq!(server.post("/v1/check?rule=user&key=a", "").status, 429);
    let described = Request::get("/v1/auth").header("X-Forwarded-For", "192.0.2.1");
    assert_eq!(server.send(&described).status, 200);

    let reply = server
        .post("/json", &call("route=api,user=b").to_string())
        .json();
    let limit = json!({"name": "user", "requestsPerUnit": 2});
    assert_eq!(reply["statuses"][0]["currentLimit"], limit);
}

#[test]
fn rules_and_files_are_all_or_nothing_together() {
    let server = serve_with("- { key: site, <5> }", |command, directory| {
        fs::write(directory.join("policy.toml"), POLICY).unwrap();
        command.args(["--config", "policy.toml"]);
    });
    play(
        &server,
        "site=s route=api,user=a => 200 ok:4/5 ok:1/2
         site=s route=api,user=a => 200 ok:3/5 ok:0/2
         site=s route=api,user=a => 429 ok:3/5 over:0/2",
    );
}

#[test]
fn what_envoy_cannot_give_a_rule_is_refused() {
    const DOMAIN: &str = "match = { domain = 'd' }";
    for (lines, cause) in [
        (DOMAIN.into(), "needs a `key`"),
        (
            format!("{DOMAIN}\nkey = 'header:x'"),
            "takes \"descriptor:NAME\"",
        ),
        (
            format!("{DOMAIN}\nkey = 'ip'\nalgorithm = 'leaky-bucket'"),
            "use token-bucket",
        ),
        (
            format!("{DOMAIN}\nkey = 'ip'\nmax_delay = '1s'"),
            "delays no request",
        ),
        (
            format!("{DOMAIN}\nkey = 'ip'\ncost = 'header:x'"),
            "sees no headers",
        ),
        (
            "match = { domain = 'd', path = '/' }".into(),
            "not the request",
        ),
        (
            "match = { descriptor = { a = true } }".into(),
            "needs a `domain`",
        ),
        ("key = 'descriptor:a'".to_owned(), "with a `domain`"),
    ] {
        let text = format!("[[rule]]\nname = 'a'\nlimit = '1/s'\n{lines}");
        assert_fails(
            run(&[("p.toml", text.as_bytes())], "check --config p.toml", &[]),
            cause,
        );
    }
}

#[test]
fn a_ban_starts_and_is_reported_whatever_else_the_call_has() {
    let server = serve_with(
        "- { key: model, quota_mode: true, <99> }",
        |command, directory| {
            let rule = "name = 'user'\nmatch.domain = 'd'\nkey = 'descriptor:user'\nlimit = '2/h'";
            let policy = format!("[[rule]]\n{rule}\nban = '30days'");
            fs::write(directory.join("policy.toml"), policy).unwrap();
            command.args(["--config", "policy.toml"]);
        },
    );
    // The code of the first descriptor, and the days until it resets, to the nearest.
    let answer = |descriptors: &str| {
        let reply = server.post("/json", &call(descriptors).to_string()).json();
        let status = &reply["statuses"][0];
        let wait = status["durationUntilReset"].as_str().unwrap();
        let seconds: f64 = wait.trim_end_matches('s').parse().unwrap();
        format!(
            "{} {:.0}",
            status["code"].as_str().unwrap(),
            seconds / 86_400.0
        )
    };
    for descriptors in ["user=a", "user=b model=m", "user=c:1", "user=d:1 model=m"] {
        let answers = [(); 4].map(|()| answer(descriptors));
        let expected = ["OK 0", "OK 0", "OVER_LIMIT 30", "OVER_LIMIT 30"];
        assert_eq!(answers, expected, "{descriptors}");
    }
    assert_eq!(answer("user=a:1"), "OVER_LIMIT 30");
    assert_eq!(answer("user=a:0"), "OVER_LIMIT 30");
    // Only the two calls that were admitted for each user have used the quota.
    assert_eq!(ask(&server, "model=m:0"), "200 ok:95/99");
}
