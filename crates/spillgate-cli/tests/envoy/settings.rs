//! What keeps the service from starting, and upstream's variables.

use std::fs;

use crate::support::*;

const LIMITS: &str = "- { key: user, <1, algorithm: sliding-log> }\n- { key: site, <5> }";

#[test]
fn a_set_up_that_would_limit_badly_does_not_start() {
    let text = file(LIMITS);
    let files = [("d.yaml", text.as_bytes()), ("empty.toml", b"")];
    let local = "serve --envoy-config d.yaml --grpc 127.0.0.1:0";
    for (args, variables, cause) in [
        (
            local.into(),
            &[("REDIS_URL", "redis:6379")][..],
            "each replica would limit alone",
        ),
        (
            local.into(),
            &[("GRPC_SERVER_USE_TLS", "true")],
            "--grpc-tls-cert",
        ),
        (format!("{local} --grpc-tls-cert a.pem"), &[], "go together"),
        (
            format!("{local} --grpc-client-ca a.pem"),
            &[],
            "needs --grpc-tls-cert",
        ),
        (format!("{local} --config empty.toml"), &[], "has no rules"),
        (
            "serve --envoy-config d.yaml --grpc 192.0.2.1:8081".into(),
            &[],
            "SPILLGATE_TOKEN",
        ),
        (
            "serve --limit 1/s --grpc 127.0.0.1:0".to_owned(),
            &[],
            "--grpc has nothing to enforce",
        ),
    ] {
        assert_fails(run(&files, &args, variables), cause);
    }
}

#[test]
fn redis_url_is_passed_over_once_a_store_is_chosen() {
    let server = serve_with(LIMITS, |command, directory| {
        fs::write(directory.join("settings.toml"), "store = 'memory'").unwrap();
        command
            .args(["--config", "settings.toml"])
            .env("REDIS_URL", "redis:6379");
    });
    assert_eq!(ask(&server, "user=a"), "200 ok:0/1");
}

#[test]
fn in_global_shadow_mode_only_the_overall_code_changes() {
    let by_variable = serve_with(LIMITS, |command, _| {
        command.env("SHADOW_MODE", "true");
    });
    for server in [by_variable, serve(LIMITS, &["--envoy-shadow"])] {
        play(&server, "user=a => 200 ok:0/1\nuser=a => 200 over:0/1");
    }
}

#[test]
fn headers_describe_the_tightest_limit_under_upstreams_names() {
    let mut server = serve_with(LIMITS, |command, _| {
        command
            .env("LIMIT_RESPONSE_HEADERS_ENABLED", "1")
            .env("QUOTA_MODE", "true");
        command.env("LIMIT_LIMIT_HEADER", "X-Limit");
    });
    server
        .process
        .await_output("QUOTA_MODE is set, but has no effect", 1);
    let reply = server
        .post("/json", &call("site=a user=a").to_string())
        .json();
    let headers = json!([
        {"key": "X-Limit", "value": "1"},
        {"key": "RateLimit-Remaining", "value": "0"},
        {"key": "RateLimit-Reset", "value": "31536000"},
    ]);
    assert_eq!(reply["responseHeadersToAdd"], headers);
}
