//! The real binary, over real sockets.
//!
//! It runs on the real clock, so limits here have periods that no test outlasts, and a test
//! asserts only that something took at least so long, never at most.

#[path = "../common/mod.rs"]
mod common;

mod access;
mod application;
mod bad_input;
mod buffers;
mod check;
mod connections;
mod decisions;
mod forward_auth;
mod gateways;
mod leases;
mod reload;
mod settings;
mod shared_store;
mod shutdown;
mod state;
mod sticky_sessions;
mod store_outage;

use std::process::Command;

use common::{Process, Server, spillgate};

/// What `query`'s key has left, without charging it.
fn remaining(server: &Server, query: &str) -> u64 {
    let reply = server.post(&format!("/v1/peek?cost=0&{query}"), "");
    (reply.json()["remaining"].as_u64()).unwrap_or_else(|| panic!("{reply:?}"))
}

/// Runs a command to its end, and returns whether it succeeded and all that it printed.
fn finish(command: &mut Command) -> (bool, String) {
    let mut process = Process::spawn(command);
    (process.await_exit().success(), process.output())
}

/// Runs the binary in a directory where spillgate.toml holds `policy`.
fn run_with_file(policy: impl AsRef<[u8]>, args: &[&str]) -> (bool, String) {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("spillgate.toml"), policy).unwrap();
    finish(spillgate().args(args).current_dir(&directory))
}

#[track_caller]
fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}

#[track_caller]
fn assert_fails((succeeded, output): (bool, String), parts: &[&str]) {
    assert!(!succeeded, "{output}");
    assert_mentions(&output, parts);
}
