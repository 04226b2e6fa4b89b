use std::fs;
use std::path::Path;
use std::process::Command;

pub use serde_json::{Value, json};
use tempfile::TempDir;

pub use crate::common::*;

pub const GRPC: &str = "Envoy's rate limit service";

/// A file for the domain `d`. `<N>` stands for a limit of N a year.
pub fn file(descriptors: &str) -> String {
    let descriptors = descriptors
        .replace('<', "rate_limit: { unit: year, requests_per_unit: ")
        .replace('>', " }");
    format!("domain: d\ndescriptors:\n{descriptors}")
}

pub fn serve(descriptors: &str, args: &[&str]) -> Server {
    serve_with(descriptors, |command, _| {
        command.args(args);
    })
}

pub fn serve_with(descriptors: &str, prepare: impl FnOnce(&mut Command, &Path)) -> Server {
    Server::start_with(|command, directory| {
        fs::create_dir(directory.join("limits")).unwrap();
        fs::write(directory.join("limits/d.yaml"), file(descriptors)).unwrap();
        command.args(["--grpc", "127.0.0.1:0", "--envoy-config", "limits"]);
        prepare(command, directory);
    })
}

/// `key=value,key=value`, then `:N` for a `hits_addend` of its own, or `:-N` for a negative one.
pub fn descriptor(text: &str) -> Value {
    let own_hits = text.rsplit_once(':').and_then(|(entries, hits)| {
        let hits: i128 = hits.parse().ok()?;
        (!entries.ends_with(':')).then_some((entries, hits))
    });
    let entries = own_hits.map_or(text, |(entries, _)| entries).split(',');
    let entries = entries.filter_map(|entry| entry.split_once('='));
    let entries = entries.map(|(key, value)| json!({"key": key, "value": value}));
    json!({
        "entries": Value::from_iter(entries),
        "hitsAddend": own_hits.map(|(_, hits)| hits.abs().to_string()),
        "isNegativeHits": own_hits.is_some_and(|(_, hits)| hits < 0),
    })
}

/// A call in the domain `d`, with spaces between its descriptors.
pub fn call(descriptors: &str) -> Value {
    json!({"domain": "d", "descriptors": Value::from_iter(descriptors.split(' ').map(descriptor))})
}

/// The answer in short: `429 over:0/2 ok:3/5 -` has what is left of each limit, and `-` for none.
pub fn ask_json(server: &Server, call: &Value) -> String {
    let reply = server.post("/json", &call.to_string());
    let body = reply.json();
    let statuses = body["statuses"]
        .as_array()
        .unwrap_or_else(|| panic!("{reply:?}"));
    let number = |value: &Value| value.as_u64().unwrap_or(0);
    let statuses = statuses.iter().map(|status| {
        let code = if status["code"] == "OK" { "ok" } else { "over" };
        match (
            status.get("currentLimit"),
            number(&status["limitRemaining"]),
        ) {
            (Some(limit), left) => format!("{code}:{left}/{}", number(&limit["requestsPerUnit"])),
            (None, 0) if code == "ok" => "-".into(),
            (None, left) => format!("{code}:{left}"),
        }
    });
    format!("{} {}", reply.status, Vec::from_iter(statuses).join(" "))
}

pub fn ask(server: &Server, descriptors: &str) -> String {
    ask_json(server, &call(descriptors))
}

/// Each line is a call, ` => ` and its answer.
#[track_caller]
pub fn play(server: &Server, script: &str) {
    for line in script.lines().map(str::trim).filter(|it| !it.is_empty()) {
        let (descriptors, answer) = line.split_once(" => ").unwrap();
        assert_eq!(ask(server, descriptors), answer, "{line}");
    }
}

/// Runs the binary among `files` until it ends. Returns whether it succeeded, and all it printed.
pub fn run(files: &[(&str, &[u8])], args: &str, variables: &[(&str, &str)]) -> (bool, String) {
    let directory = TempDir::new().unwrap();
    for (name, text) in files {
        fs::write(directory.path().join(name), text).unwrap();
    }
    let mut command = spillgate();
    command
        .args(args.split(' '))
        .envs(variables.iter().copied());
    let mut process = Process::spawn(command.current_dir(&directory));
    (process.await_exit().success(), process.output())
}

#[track_caller]
pub fn assert_fails((succeeded, output): (bool, String), cause: &str) {
    assert!(
        !succeeded && output.contains(cause),
        "expected {cause:?} in: {output}"
    );
}
