//! The log's level and format, and its quiet under a flood.

use serde_json::{Value, json};

use crate::common::{Request, Server};
use crate::{check, described};

const POLICY: &str = r#"
[[rule]]
name = "default"
key = "header:x-key"
limit = "1/day"

[[rule]]
name = "trial"
limit = "1/day"
shadow = true
"#;

/// Gives the server cause for a note and a warning, many times over, and returns what it logs.
fn flood(mut server: Server) -> Vec<String> {
    let mut client = server.connect();
    for n in 0..500 {
        client.send(&described("192.0.2.1", "/"));
        client.send(&Request::post(&format!("/v1/check?rule=no{n}&key=hunter2")));
    }
    check(&server, 3, json!({"key": "hunter2"}));
    // Lines are queued, and only the end of the process shows that all have been written.
    server.process.signal("TERM");
    server.process.await_exit();
    let output = server.process.output();
    assert!(!output.contains("hunter2"), "{output}");
    let log = output.split_once("Ready.\n").unwrap().1;
    let lines = log.lines().filter(|line| !line.contains("shutting down"));
    lines.map(str::to_owned).collect()
}

#[test]
fn json_has_an_object_a_line_and_a_flood_makes_few() {
    let lines = flood(Server::with_policy(POLICY, &["--log-format", "json"]));
    let lines = lines.iter().map(|line| serde_json::from_str(line).unwrap());
    let lines: Vec<Value> = lines.collect();
    let [note, warning] = &lines[..] else {
        panic!("{lines:?}");
    };
    assert_eq!([&note["level"], &note["rule"]], ["INFO", "trial"]);
    assert_eq!([&warning["level"], &warning["rule"]], ["WARN", "default"]);
    assert!(note["timestamp"].is_string() && note["message"].is_string());
}

#[test]
fn the_level_can_be_raised() {
    let lines = flood(Server::with_policy(
        &format!("log_level = 'WARN'\n{POLICY}"),
        &[],
    ));
    assert!(
        matches!(&lines[..], [line] if line.contains(" WARN ")),
        "{lines:?}"
    );
    assert!(flood(Server::with_policy(POLICY, &["--log-level", "off"])).is_empty());
}
