//! A changed policy file takes effect, and a broken one does not.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use crate::common::{Request, Server, eventually};
use crate::{assert_mentions, remaining};

fn rule(name: &str, limit: &str) -> String {
    format!("[[rule]]\nname = '{name}'\nlimit = '{limit}'\n")
}

fn await_remaining(server: &Server, left: u64) {
    eventually("the new limit", || {
        (remaining(server, "key=a") == left).then_some(())
    });
}

#[test]
fn usage_outlives_edits_renames_and_broken_files() {
    let mut server = Server::with_policy(&rule("default", "100/h"), &[]);
    let path = server.policy_path();
    server.post("/v1/check?key=a&cost=80", "");

    fs::write(&path, rule("default", "50/h")).unwrap();
    await_remaining(&server, 0);

    let beside = path.with_extension("new");
    fs::write(&beside, rule("default", "200/h")).unwrap();
    fs::rename(&beside, &path).unwrap();
    await_remaining(&server, 120);

    for (broken, cause) in [
        (Some(rule("default", "9/fortnight")), "spillgate.toml:3"),
        (Some(String::new()), "no rule"),
        (None, "cannot be read"),
    ] {
        broken
            .map_or_else(|| fs::remove_file(&path), |text| fs::write(&path, text))
            .unwrap();
        server.process.await_output(cause, 1);
        assert_eq!(remaining(&server, "key=a"), 120);
    }

    fs::write(&path, format!("threads = 7\n{}", rule("default", "100/2h"))).unwrap();
    await_remaining(&server, 100);
    server.process.await_output("afresh", 1);
    server.process.await_output("`threads` has changed", 1);
    assert_mentions(&server.process.output(), &["keeping the old policy"]);
}

#[test]
#[cfg(target_os = "linux")]
fn half_a_file_is_not_put_in_force_even_if_it_is_valid() {
    let whole = rule("default", "10/h") + &rule("second", "5/h");
    let mut server = Server::with_policy(&whole, &[]);
    let mut file = File::create(server.policy_path()).unwrap();
    file.write_all(rule("default", "20/h").as_bytes()).unwrap();
    server.process.await_output("still open for writing", 1);
    server.process.signal("HUP");
    server.process.await_output("still open for writing", 2);
    assert_eq!(remaining(&server, "rule=second&key=a"), 5);
    file.write_all(rule("second", "6/h").as_bytes()).unwrap();
    drop(file);
    await_remaining(&server, 20);
    assert_eq!(remaining(&server, "rule=second&key=a"), 6);
}

/// What the kubelet does: write a new directory, and swap the `..data` link to it.
fn publish_config_map(directory: &Path, version: &str, policy: &str) {
    fs::create_dir(directory.join(version)).unwrap();
    fs::write(directory.join(version).join("policy.toml"), policy).unwrap();
    symlink(version, directory.join("..data_tmp")).unwrap();
    fs::rename(directory.join("..data_tmp"), directory.join("..data")).unwrap();
}

#[test]
fn a_config_map_swap_is_noticed() {
    let server = Server::start_with(|command, directory| {
        publish_config_map(directory, "..v1", &rule("default", "10/h"));
        symlink("..data/policy.toml", directory.join("policy.toml")).unwrap();
        command.args(["--config", "policy.toml"]);
    });
    let directory = server.directory.path();
    for (old, new, limit) in [("..v1", "..v2", 20), ("..v2", "..v3", 30)] {
        publish_config_map(directory, new, &rule("default", &format!("{limit}/h")));
        fs::remove_dir_all(directory.join(old)).unwrap();
        await_remaining(&server, limit);
    }
}

#[test]
fn sighup_under_load_drops_no_request_and_no_usage() {
    let mut server = Server::with_policy(&rule("default", "1000000000/h"), &[]);
    let mut client = server.connect();
    let done = std::sync::Arc::new(AtomicBool::new(false));
    let load = thread::spawn({
        let done = done.clone();
        move || {
            let mut sent = 0;
            while !done.load(Ordering::SeqCst) {
                assert_eq!(client.send(&Request::post("/v1/check?key=a")).status, 200);
                sent += 1;
            }
            sent
        }
    });
    for reloads in 1..=20 {
        server.process.signal("HUP");
        server.process.await_output("policy reloaded", reloads);
    }
    done.store(true, Ordering::SeqCst);
    let sent = load.join().unwrap();
    assert_eq!(remaining(&server, "key=a"), 1_000_000_000 - sent);
}

#[test]
fn flags_still_win_after_a_reload() {
    let mut server = Server::with_policy("limit = '1/h'", &["--limit", "5/h"]);
    fs::write(server.policy_path(), "limit = '2/h'").unwrap();
    server.process.await_output("policy reloaded", 1);
    assert_eq!(remaining(&server, "key=a"), 5);
}

#[test]
fn sighup_without_a_file_is_harmless() {
    let mut server = Server::start(&["--limit", "5/h"]);
    server.process.signal("HUP");
    server.process.await_output("no policy file", 1);
    assert_eq!(remaining(&server, "key=a"), 5);
}
