//! What docs/install.md ships. No container engine, systemd or cluster runs here: each test takes
//! the command lines and variables out of the real file, and runs them on loopback with a
//! temporary directory in place of `/`.

#[path = "../common/mod.rs"]
mod common;

mod completions;
mod docker;
mod kubernetes;
mod systemd;

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Command;

use common::{Client, Process, Reply, Request};
use tempfile::TempDir;

const TOKEN: &str = "0123456789abcdef0123456789abcdef";

/// A machine or a container.
struct Host {
    root: TempDir,
    /// Text in the shipped files, and what stands for it here.
    stand_ins: Vec<(String, String)>,
}

impl Host {
    fn new() -> Self {
        let mut host = Self {
            root: TempDir::new().unwrap(),
            stand_ins: Vec::new(),
        };
        host.stand_in("/usr/local/bin/spillgate", env!("CARGO_BIN_EXE_spillgate"));
        for directory in ["/etc", "/var", "/data"] {
            host.stand_in(directory, host.path(directory).display());
        }
        host
    }

    fn stand_in(&mut self, shipped: impl ToString, here: impl ToString) {
        (self.stand_ins).push((shipped.to_string(), here.to_string()));
    }

    /// Replaces the first stand-in that fits, so that no replacement is itself replaced.
    fn localize(&self, text: &str) -> String {
        let found = (self.stand_ins.iter()).find(|(shipped, _)| text.contains(shipped));
        let text = found.map_or(text.into(), |(shipped, here)| text.replace(shipped, here));
        assert!(!text.contains("0.0.0.0"), "{text} is not on loopback");
        text
    }

    fn path(&self, absolute: &str) -> PathBuf {
        self.root.path().join(absolute.trim_start_matches('/'))
    }

    fn write(&self, absolute: &str, text: &str) {
        let path = self.path(absolute);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let lines = text.lines().map(|line| self.localize(line) + "\n");
        fs::write(path, String::from_iter(lines)).unwrap();
    }

    /// Runs `words` with these variables and no others: in particular, no `HOME`.
    fn spawn(&self, words: &[String], variables: &[(String, String)]) -> Process {
        let mut command = Command::new(self.localize(&words[0]));
        command.args(words[1..].iter().map(|word| self.localize(word)));
        command.current_dir(&self.root).env_clear();
        command.env("PATH", std::env::var_os("PATH").unwrap());
        for (name, value) in variables {
            command.env(name, self.localize(value));
        }
        Process::spawn(&mut command)
    }

    fn serve(&self, words: &[String], variables: &[(String, String)]) -> Process {
        let mut process = self.spawn(words, variables);
        process.await_output("Ready.", 1);
        process
    }

    fn has_files_in(&self, absolute: &str) -> bool {
        fs::read_dir(self.path(absolute)).unwrap().next().is_some()
    }
}

fn variable(assignment: &str) -> (String, String) {
    let (name, value) = assignment.split_once('=').unwrap();
    (name.into(), value.into())
}

fn post(address: SocketAddr, target: &str) -> Reply {
    let request = Request::post(target).header("Authorization", &format!("Bearer {TOKEN}"));
    Client::connect(address).send(&request.body(""))
}

#[track_caller]
fn stop(mut process: Process) {
    process.signal("TERM");
    assert!(process.await_exit().success());
}

/// The shipped limit has a period that a stalled test could outlast.
fn slowed(policy: &str) -> String {
    assert!(policy.contains("100/min"), "{policy}");
    policy.replace("100/min", "100/day")
}
