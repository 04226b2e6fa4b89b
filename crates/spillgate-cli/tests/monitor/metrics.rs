//! `/metrics`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::process::Command;

use serde_json::{Value, json};
use spillgate_test_servers::redis;

use crate::common::{Application, Client, Request, Server, eventually};
use crate::{ask_envoy, check, described, serve_both};

const POLICY: &str = r#"
[[rule]]
name = "site"
match = { path_prefix = "/site" }
limit = "2/day"
algorithm = "sliding-log"
exempt_keys = ["192.0.2.9"]
plans = { gold = "9/day" }

[[rule]]
name = "wide"
match = { path_prefix = "/site" }
key = "header:x-key"
limit = ["100/day", "100/h"]

[[rule]]
name = "trial"
match = { path_prefix = "/site" }
limit = "1/day"
algorithm = "sliding-log"
shadow = true

[[rule]]
name = "tenant"
match = { domain = "d" }
key = "descriptor:tenant"
limit = ["1/day", "5/h"]
exempt_keys = ["root"]
"#;

const ENVOY: &str = r#"
- { key: user, rate_limit: { unit: year, requests_per_unit: 1 } }
- { key: user, value: secret-in-file, rate_limit: { unlimited: true } }
- key: trial
  shadow_mode: true
  rate_limit: { name: "a\"b\\c\nd", unit: year, requests_per_unit: 1 }
"#;

/// Each sample, by its name and labels.
struct Metrics(BTreeMap<String, f64>);

impl Metrics {
    fn of(server: &Server) -> Self {
        let text = server.get("/metrics").body;
        let samples = text.lines().filter(|line| !line.starts_with('#'));
        let samples = samples.map(|line| line.rsplit_once(' ').unwrap());
        Self((samples.map(|(name, value)| (name.to_owned(), value.parse().unwrap()))).collect())
    }

    #[track_caller]
    fn get(&self, name: &str) -> u64 {
        let found = self.0.get(&format!("spillgate_{name}"));
        *found.unwrap_or_else(|| panic!("no {name} in {:#?}", self.0)) as u64
    }

    /// The outcomes that a rule has had, as in `allowed 2, rejected 1`.
    fn outcomes(&self, rule: &str) -> String {
        let start = format!("spillgate_decisions_total{{rule=\"{rule}\",outcome=\"");
        let seen = self.0.iter().filter_map(|(name, &count)| {
            let outcome = name.strip_prefix(&start)?.strip_suffix("\"}")?;
            (count > 0.0).then(|| format!("{outcome} {count}"))
        });
        Vec::from_iter(seen).join(", ")
    }

    #[track_caller]
    fn timed(&self, way: &str) -> u64 {
        self.get(&format!("decision_duration_seconds_count{{way=\"{way}\"}}"))
    }
}

#[test]
fn checks_and_batches_are_counted_and_peeks_and_mistakes_are_not() {
    let server = Server::with_policy(POLICY, &[]);
    check(&server, 3, json!({"rule": "site", "key": "a"}));
    let calls = ["site", "wide"].map(|rule| json!({"rule": rule, "key": "a"}));
    check(&server, 1, json!({ "all": calls }));
    server.post("/v1/peek?rule=site&key=a", "");
    assert_eq!(server.post("/v1/check?rule=no&key=a", "").status, 400);
    let calls = [
        ("site", "a"),
        ("trial", "a"),
        ("site", "192.0.2.9"),
        ("trial", "a"),
        ("site", "b"),
    ];
    let batch = Value::from_iter(calls.map(|(rule, key)| json!({"rule": rule, "key": key})));
    assert_eq!(server.post("/v1/batch", &batch.to_string()).status, 200);

    let metrics = Metrics::of(&server);
    assert_eq!(metrics.outcomes("site"), "allowed 3, exempt 1, rejected 3");
    assert_eq!(metrics.outcomes("wide"), "uncharged 1");
    assert_eq!(metrics.outcomes("trial"), "allowed 1, shadow_rejected 1");
    assert_eq!((metrics.timed("check"), metrics.timed("batch")), (4, 1));
    let within = |bound| {
        metrics.get(&format!(
            r#"decision_duration_seconds_bucket{{way="check",le="{bound}"}}"#
        ))
    };
    assert!(within("0.000001") <= within("0.25") && within("0.25") <= within("+Inf"));
    assert_eq!(within("+Inf"), 4);
    assert!(metrics.0[r#"spillgate_decision_duration_seconds_sum{way="check"}"#] > 0.0);
    assert_eq!(metrics.get("keys"), 3);
}

#[test]
fn forward_auth_and_the_proxy_are_counted() {
    let application = Application::start();
    let upstream = format!("http://{}", application.address);
    let server = Server::with_policy(POLICY, &["--proxy", "127.0.0.1:0", "--upstream", &upstream]);
    let mut proxy = Client::connect(server.address_of("Proxy"));
    for status in [200, 200, 429] {
        assert_eq!(server.send(&described("192.0.2.1", "/site")).status, status);
        let request = Request::get("/site").header("X-Key", "k");
        assert_eq!(proxy.send(&request).status, status);
    }
    let passed_on = proxy.send(&Request::get("/metrics")).body;
    assert!(passed_on.starts_with("GET /metrics"), "{passed_on}");

    let metrics = Metrics::of(&server);
    assert_eq!(metrics.outcomes("site"), "allowed 4, rejected 2");
    assert_eq!(metrics.outcomes("wide"), "allowed 4, uncharged 2");
    assert_eq!(metrics.outcomes("trial"), "allowed 2, shadow_rejected 4");
    assert_eq!(metrics.get(r#"missing_keys_total{rule="wide"}"#), 3);
    assert_eq!(
        (metrics.timed("forward_auth"), metrics.timed("proxy")),
        (3, 4)
    );
}

#[test]
fn envoy_s_calls_are_counted_under_files_and_rules() {
    let server = serve_both(POLICY, ENVOY, &[]);
    ask_envoy(&server, &[("user", "a"), ("trial", "a"), ("tenant", "a")]);
    ask_envoy(&server, &[("user", "a"), ("tenant", "b")]);
    ask_envoy(&server, &[("user", "b"), ("tenant", "a")]);
    ask_envoy(
        &server,
        &[
            ("trial", "a"),
            ("user", "secret-in-file"),
            ("tenant", "root"),
        ],
    );
    let own = json!({"entries": [{"key": "k"}], "limit": {"requestsPerUnit": 1, "unit": "YEAR"}});
    server.post(
        "/json",
        &json!({"domain": "d", "descriptors": [own]}).to_string(),
    );

    let metrics = Metrics::of(&server);
    for (rule, outcomes) in [
        ("envoy/d/user", "allowed 1, rejected 1, uncharged 1"),
        ("envoy/d/user=…", "exempt 1"),
        (r#"envoy/d/a\"b\\c\nd"#, "allowed 1, shadow_rejected 1"),
        ("envoy/override", "allowed 1"),
        ("tenant", "allowed 1, exempt 1, rejected 1, uncharged 1"),
    ] {
        assert_eq!(metrics.outcomes(rule), outcomes, "{rule}");
    }
    assert_eq!(metrics.timed("envoy_json"), 5);
    assert!(!server.get("/metrics").body.contains("secret-in-file"));
}

#[test]
fn under_envoy_shadow_nothing_counts_as_rejected() {
    let server = serve_both(POLICY, ENVOY, &["--envoy-shadow"]);
    (0..2).for_each(|_| _ = ask_envoy(&server, &[("user", "a")]));
    let outcomes = Metrics::of(&server).outcomes("envoy/d/user");
    assert_eq!(outcomes, "allowed 1, shadow_rejected 1");
}

#[test]
fn no_caller_can_add_a_series() {
    let server = serve_both(POLICY, ENVOY, &[]);
    let before = Metrics::of(&server);
    for name in (0..20).map(|n| format!("n{n}")) {
        for query in ["rule=site&key=", "key=a&rule=", "rule=site&key=a&plan="] {
            server.post(&format!("/v1/check?{query}{name}"), "");
        }
        ask_envoy(&server, &[("user", &name), ("tenant", &name), (&name, "a")]);
        server.post(
            "/json",
            &json!({"domain": name, "descriptors": [{}]}).to_string(),
        );
        server.get(&format!("/{name}"));
    }
    let after = Metrics::of(&server);
    assert_eq!(after.outcomes("site"), "allowed 20");
    assert!(before.0.keys().eq(after.0.keys()));
}

#[test]
fn threads_lose_no_count() {
    let args = [
        "--limit",
        "50/day",
        "--algorithm",
        "sliding-log",
        "--threads",
        "4",
    ];
    let server = Server::start(&args);
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| check(&server, 50, json!({"key": "a"})));
        }
    });
    let metrics = Metrics::of(&server);
    assert_eq!(metrics.outcomes("default"), "allowed 50, rejected 350");
    assert_eq!(metrics.timed("check"), 400);
}

#[test]
fn a_held_request_is_counted_but_not_timed() {
    let server = Server::start(&[
        "--limit",
        "2/s",
        "--algorithm",
        "leaky-bucket",
        "--burst",
        "9",
    ]);
    let delays = [0; 2].map(|_| server.post("/v1/check?key=a&wait=true", "").json());
    let at_once = delays.iter().filter(|it| it["delay"] == 0).count();
    let metrics = Metrics::of(&server);
    assert_eq!(metrics.outcomes("default"), "allowed 2");
    assert_eq!(metrics.timed("check"), at_once as u64);
}

#[test]
fn counters_outlast_reloads_which_are_counted_too() {
    let mut server = serve_both(POLICY, ENVOY, &[]);
    check(&server, 3, json!({"rule": "site", "key": "a"}));
    ask_envoy(&server, &[("user", "a")]);
    let files = [server.policy_path(), server.directory.path().join("d.yaml")];
    let texts = files.clone().map(|path| fs::read_to_string(path).unwrap());
    let assert_reloads = |server: &Server, expected| {
        let metrics = Metrics::of(server);
        for file in ["policy", "envoy"] {
            let total = |result| {
                metrics.get(&format!(
                    r#"reloads_total{{file="{file}",result="{result}"}}"#
                ))
            };
            let is_failing = metrics.get(&format!(r#"reload_failing{{file="{file}"}}"#));
            assert_eq!((total("success"), total("failure"), is_failing), expected);
        }
    };
    let replace = |path: &std::path::Path, text: &str| {
        fs::write(path.with_extension("new"), text).unwrap();
        fs::rename(path.with_extension("new"), path).unwrap();
    };

    files.iter().for_each(|path| replace(path, "["));
    server.process.await_output("keeping", 2);
    assert_reloads(&server, (0, 1, 1));
    let first = "[[rule]]\nname = 'new'\nlimit = '1/s'\n";
    replace(
        &files[0],
        &(first.to_owned() + &texts[0].replace("2/day", "3/day")),
    );
    replace(&files[1], &texts[1].replace("unit: 1", "unit: 2"));
    server.process.await_output("reloaded", 2);
    assert_reloads(&server, (1, 1, 0));

    check(&server, 1, json!({"rule": "site", "key": "a"}));
    ask_envoy(&server, &[("user", "a")]);
    let metrics = Metrics::of(&server);
    assert_eq!(metrics.outcomes("site"), "allowed 3, rejected 1");
    assert_eq!(metrics.outcomes("envoy/d/user"), "allowed 2");
    assert_eq!(metrics.outcomes("new"), "");
}

#[test]
fn evictions_of_live_keys_show() {
    let server = Server::start(&[
        "--limit",
        "1/day",
        "--algorithm",
        "token-bucket",
        "--max-memory",
        "1MiB",
    ]);
    for start in (0..60_000).step_by(10_000) {
        let batch = Value::from_iter((start..start + 10_000).map(|key| json!({ "key": key })));
        assert_eq!(server.post("/v1/batch", &batch.to_string()).status, 200);
    }
    let metrics = Metrics::of(&server);
    assert!(metrics.get("evictions_total") > 0);
    assert_eq!(metrics.get("keys") + metrics.get("evictions_total"), 60_000);
    assert_eq!(metrics.get("memory_max_bytes"), 1 << 20);
    assert!((1 << 19..=1 << 20).contains(&metrics.get("memory_bytes")));
}

#[test]
#[ignore = "needs redis-server and promtool: run scripts/test"]
fn an_outage_shows_and_prometheus_finds_no_fault() {
    let mut redis = redis::Server::start();
    let server = serve_both(
        POLICY,
        ENVOY,
        &["--store", &redis.url(), "--store-timeout", "30s"],
    );
    let health = || {
        let metrics = Metrics::of(&server);
        let degraded = |rule| metrics.get(&format!(r#"degraded_decisions_total{{rule="{rule}"}}"#));
        let has_errors = metrics.get("store_errors_total") > 0;
        (
            metrics.get("store_up"),
            has_errors,
            degraded("site"),
            degraded("envoy/d/user"),
        )
    };
    check(&server, 1, json!({"rule": "site", "key": "a"}));
    assert_eq!(health(), (1, false, 0, 0));
    assert!(Metrics::of(&server).get("store_calls_total") > 0);

    redis.kill();
    check(&server, 1, json!({"rule": "site", "key": "b"}));
    server.post("/v1/batch", r#"[{"rule":"site","key":"c"}]"#);
    ask_envoy(&server, &[("user", "a")]);
    assert_eq!(health(), (0, true, 2, 1));
    redis.revive();
    eventually("the store", || (health().0 == 1).then_some(()));

    let page = server.directory.path().join("metrics");
    fs::write(&page, server.get("/metrics").body).unwrap();
    let mut promtool = Command::new("promtool");
    promtool.args(["check", "metrics"]);
    let output = promtool.stdin(File::open(page).unwrap()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn the_manual_lists_every_metric() {
    let (nobody_listens, _reserved) = crate::common::reserve_port();
    let server = Server::start(&[
        "--limit",
        "1/s",
        "--store",
        &format!("redis://{nobody_listens}"),
    ]);
    let manual = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/monitoring.md");
    let (manual, page) = (
        fs::read_to_string(manual).unwrap(),
        server.get("/metrics").body,
    );
    let families = page.lines().filter_map(|line| line.strip_prefix("# TYPE "));
    let names = Vec::from_iter(families.map(|line| line.split(' ').next().unwrap()));
    assert!(names.len() > 10);
    for name in names {
        assert!(manual.contains(&format!("`{name}`")), "{name}");
    }
}
