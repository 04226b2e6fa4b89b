//! The token, and web pages in the operator's browser.

use std::process::Command;

use crate::common::{Application, Request, Server, spillgate};
use crate::{assert_fails, finish, remaining};

#[test]
fn an_open_address_needs_a_token_or_an_opt_out() {
    let args = ["--limit", "1/h", "--listen", "0.0.0.0:0"];
    let refusal = finish(spillgate().arg("serve").args(args));
    assert_fails(refusal, &["SPILLGATE_TOKEN", "--no-token"]);
    // `check` asks the same question without opening the port.
    for (variable, value, would_start) in [
        ("SPILLGATE_TOKEN", "", false),
        ("SPILLGATE_NO_TOKEN", "0", false),
        ("SPILLGATE_TOKEN", "secret", true),
        ("SPILLGATE_NO_TOKEN", "1", true),
    ] {
        let (valid, output) = finish(spillgate().arg("check").args(args).env(variable, value));
        assert!(valid, "{output}");
        assert_eq!(!output.contains("serve would not start"), would_start);
    }
}

#[test]
fn the_token_guards_everything_but_the_probes() {
    let server = Server::start_with(|command, _| {
        command.args(["--limit", "10/h"]);
        command.env("SPILLGATE_TOKEN", "s3cret\n");
    });
    for path in ["check", "peek", "reset", "batch", "auth"] {
        let request = Request::post(&format!("/v1/{path}?key=a"));
        let reply = server.send(&request);
        reply.assert_problem(401, "send the token");
        assert_eq!(reply.header("www-authenticate"), Some("Bearer"));
        for wrong in ["Bearer s3cre", "Bearer s3cretx", "Bearer S3CRET"] {
            let reply = server.send(&request.clone().header("Authorization", wrong));
            reply.assert_problem(401, "wrong");
        }
    }
    let check = Request::post("/v1/check?key=a").header("Host", "limits.example.com");
    let bearer = check.clone().header("Authorization", "bearer s3cret");
    assert_eq!(server.send(&bearer).json()["remaining"], 9);
    let beside_the_clients = check
        .header("Authorization", "Bearer the-clients-own")
        .header("Spillgate-Token", "s3cret");
    assert_eq!(server.send(&beside_the_clients).json()["remaining"], 8);
    assert_eq!(server.get("/healthz").status, 200);
    assert_eq!(server.get("/readyz").status, 200);
    assert!(!server.process.output().contains("s3cret"));
}

#[test]
fn a_page_of_another_origin_cannot_charge_or_reset() {
    let server = Server::start(&["--limit", "10/h"]);
    server.post("/v1/check?key=127.0.0.1", "");
    for path in ["/v1/check?key=127.0.0.1", "/v1/reset?key=127.0.0.1"] {
        for (name, value) in [
            ("Origin", "https://page.example"),
            ("Origin", "http://localhost:3000"),
            ("Origin", "null"),
            ("Sec-Fetch-Site", "cross-site"),
            ("Sec-Fetch-Site", "same-site"),
        ] {
            let reply = server.send(&Request::post(path).header(name, value));
            reply.assert_problem(403, "web page");
        }
    }
    // What an <img> sends, and the preflight that a script with its own headers must pass.
    server.get("/v1/auth").assert_problem(400, "X-Forwarded");
    let preflight = Request::new("OPTIONS", "/v1/auth")
        .header("Origin", "https://page.example")
        .header("Access-Control-Request-Method", "GET")
        .header("Access-Control-Request-Headers", "x-forwarded-uri");
    let reply = server.send(&preflight);
    assert_eq!(reply.header("access-control-allow-origin"), None);
    assert_eq!(remaining(&server, "key=127.0.0.1"), 9);

    let own_page = Request::post("/v1/check?key=a")
        .header("Origin", "http://localhost")
        .header("Sec-Fetch-Site", "same-origin");
    assert_eq!(server.send(&own_page).status, 200);
}

#[test]
fn a_rebound_name_is_refused_and_private_names_are_not() {
    let server = Server::start(&["--limit", "10/h", "--allowed-hosts", "limits.example.com"]);
    let from = |host: &str, path: &str| {
        let request = Request::post(path)
            .header("Host", host)
            .header("Origin", &format!("http://{host}"))
            .header("X-Forwarded-For", "192.0.2.1");
        server.send(&request)
    };
    for host in [
        "page.example:8080",
        "page.example.",
        "localhost.page.example",
        "127.0.0.1.page.example",
        "sub.limits.example.com",
    ] {
        for path in ["/v1/check?key=192.0.2.1", "/v1/auth"] {
            from(host, path).assert_problem(403, "--allowed-hosts");
        }
    }
    assert_eq!(remaining(&server, "key=192.0.2.1"), 10);
    for host in [
        "LocalHost:8080",
        "127.0.0.1:8080",
        "10.1.2.3",
        "[::1]:8080",
        "[::1]",
        "spillgate:8080",
        "host.docker.internal:8080",
        "spillgate.shop.svc.cluster.local.:8080",
        "Limits.Example.com:8080",
    ] {
        assert_eq!(from(host, "/v1/check?key=a").status, 200, "{host}");
    }
}

#[test]
#[ignore = "needs Chromium: run scripts/test"]
fn a_page_in_a_real_browser_charges_and_resets_nothing() {
    let server = Server::start(&["--limit", "10/h"]);
    server.post("/v1/check?key=127.0.0.1", "");
    // An unguarded server shows that it is not the browser that stops these requests.
    let unguarded = Application::start();
    let page = format!(
        r#"<script>
        for (const base of ["http://{}", "http://{}"]) for (const [path, options] of [
            ["/v1/reset?key=127.0.0.1", {{ method: "POST", mode: "no-cors" }}],
            ["/v1/check", {{ method: "POST", mode: "no-cors", body: '{{"key":"127.0.0.1","cost":3}}' }}],
            ["/v1/auth", {{ mode: "no-cors" }}],
            ["/v1/auth", {{ headers: {{ "X-Forwarded-For": "127.0.0.1" }} }}],
        ]) fetch(base + path, options).catch(() => {{}});
        </script>"#,
        server.address, unguarded.address,
    );
    let directory = server.directory.path();
    std::fs::write(directory.join("page.html"), page).unwrap();
    let mut chromium = Command::new("chromium");
    chromium.current_dir(directory).args([
        "--headless",
        // Chromium's sandbox cannot start as root, and the only page is ours.
        "--no-sandbox",
        "--user-data-dir=profile",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
        "--no-first-run",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        // Virtual time stands still while a request is unanswered.
        "--virtual-time-budget=5000",
        "--dump-dom",
    ]);
    let (ran, output) = finish(chromium.arg(directory.join("page.html")));
    assert!(ran, "{output}");
    assert_eq!(unguarded.requests(), 4);
    assert_eq!(remaining(&server, "key=127.0.0.1"), 9);
}
