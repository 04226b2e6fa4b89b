//! Flags, variables, the file, and what is said at the start.

use std::fs;
use std::process::Command;

use crate::common::{Request, Server, spillgate};
use crate::{assert_fails, assert_mentions, finish, remaining, run_with_file};

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let limit_with = |variable: &str, flags: &[&str]| {
        let server = Server::start_with(|command, directory| {
            fs::write(directory.join("a.toml"), "limit = '1/h'\nthreads = 1\n").unwrap();
            command.env("SPILLGATE_CONFIG", "a.toml");
            command.env("SPILLGATE_LIMIT", variable).args(flags);
        });
        remaining(&server, "key=a")
    };
    assert_eq!(limit_with("", &[]), 1);
    assert_eq!(limit_with("2/h", &[]), 2);
    assert_eq!(limit_with("2/h", &["--limit", "3/h"]), 3);
}

#[test]
fn one_limit_can_be_put_together_from_all_three() {
    let server = Server::start_with(|command, directory| {
        fs::write(directory.join("a.toml"), "burst = 7\nheaders = 'legacy'").unwrap();
        command.env("SPILLGATE_ALGORITHM", "token-bucket");
        command.args(["--config", "a.toml", "--limit", "1/h"]);
    });
    let reply = server.post("/v1/check?key=a", "");
    assert_eq!(reply.header("x-ratelimit-remaining"), Some("6"));
}

#[test]
fn header_proxies_can_come_from_a_flag() {
    let file = "[[rule]]\nname = 'a'\nlimit = '9/h'\ncost = 'header:x-cost'";
    let check = [
        "check",
        "--config",
        "spillgate.toml",
        "--trusted-proxies",
        "127.0.0.1",
    ];
    assert_fails(
        run_with_file(file, &check),
        &["spillgate.toml:4", "add header_proxies = ["],
    );

    let server = Server::with_policy(file, &["--header-proxies", "127.0.0.1"]);
    let described = Request::get("/v1/auth").header("X-Forwarded-For", "192.0.2.1");
    assert_eq!(server.send(&described.header("X-Cost", "4")).status, 200);
    assert_eq!(remaining(&server, "rule=a&key=192.0.2.1"), 5);
}

#[test]
fn a_bad_setting_names_where_it_came_from() {
    let serve = ["serve", "--config", "spillgate.toml", "--limit", "1/h"];
    for (file, parts) in [
        ("\nlisten = '8080'", ["spillgate.toml:2", "127.0.0.1:8080"]),
        ("\n\nthreads = 0", ["spillgate.toml:3", "from 1 to"]),
        ("lisen = '127.0.0.1:1'", ["spillgate.toml:1", "listen"]),
        (
            "trusted_proxies = ['::1', 'lb']",
            ["spillgate.toml:1", "lb"],
        ),
        (
            "no_token = 'perhaps'",
            ["spillgate.toml:1", "true or false"],
        ),
        ("max_memory = 256", ["spillgate.toml:1", "256MiB"]),
    ] {
        assert_fails(run_with_file(file, &serve), &parts);
    }
    let variable = finish(
        spillgate()
            .arg("serve")
            .env("SPILLGATE_LIMIT", "10/fortnight"),
    );
    assert_fails(variable, &["SPILLGATE_LIMIT", "fortnight"]);
    for (args, cause) in [
        (&[][..], "--limit 100/min or --config"),
        (&["--burst", "5"], "--burst describes --limit"),
        (&["--limit", "1/s", "--burst", "5"], "burst"),
        (&["--config", "missing.toml"], "missing.toml"),
    ] {
        assert_fails(finish(spillgate().arg("serve").args(args)), &[cause]);
    }
}

#[test]
fn a_port_in_use_is_named() {
    let address = Server::start(&["--limit", "1/h"]);
    let taken = address.address.to_string();
    let second = finish(spillgate().args(["serve", "--limit", "1/h", "--listen", &taken]));
    assert_fails(second, &["cannot listen on", &taken]);
}

#[test]
#[ignore = "needs curl: run scripts/test"]
fn the_start_up_text_gives_the_limit_and_a_call_that_works() {
    let policy = "[[rule]]\nname = 'search'\nlimit = '77/h'";
    let server = Server::with_policy(policy, &["--token", "s3cret"]);
    let output = server.process.output();
    assert_mentions(&output, &["search", "77 "]);
    let curl = output.lines().find(|line| line.contains("curl ")).unwrap();
    let mut shell = Command::new("sh");
    shell.args(["-c", curl]).env("SPILLGATE_TOKEN", "s3cret");
    let (_, answer) = finish(shell.env("no_proxy", "*"));
    assert_mentions(&answer, &["200 OK", r#""remaining":76"#]);
}
