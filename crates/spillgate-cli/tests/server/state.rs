//! Usage across restarts.
#![cfg(unix)]

use std::fs;
use std::net::TcpStream;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use spillgate::{Limit, ManualClock, MemoryStore, Rate};
use tempfile::TempDir;

use crate::common::{Process, Request, Server, eventually, reserve_port, spillgate};
use crate::{assert_fails, assert_mentions, finish, remaining};

const LIMIT: [&str; 2] = ["--limit", "5/day"];
const OFTEN: [&str; 2] = ["--state-interval", "10ms"];
const ONLY_AT_THE_END: [&str; 2] = ["--state-interval", "1day"];

/// A directory that outlives the servers.
struct Disk(TempDir);

impl Disk {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn file(&self) -> PathBuf {
        self.path("state")
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = spillgate();
        command.arg("serve").args(LIMIT).args(args);
        command.arg("--state").arg(self.file());
        command
    }

    fn start(&self, args: &[&str]) -> Server {
        Server::start_with(|command, _| *command = self.command(args))
    }

    /// Leaves a state file in which alice has used 2 of her 5.
    fn with_usage() -> Self {
        let disk = Self::new();
        let server = disk.start(&ONLY_AT_THE_END);
        charge(&server, "alice", 2);
        stop(server);
        disk
    }

    /// Leaves a state file in which `keys` have each used 1, and alice all 5.
    fn with_many(keys: u32, at: SystemTime) -> Self {
        let clock = ManualClock::at(at.duration_since(UNIX_EPOCH).unwrap());
        let (disk, store) = (Self::new(), MemoryStore::builder().clock(&clock).build());
        let limiter = store.limiter("default", Limit::sliding_counter(Rate::per_day(5)));
        assert!((0..keys).all(|key| limiter.check(key).is_allowed()));
        assert!(limiter.check_cost("alice", 5).is_allowed());
        store.save(fs::File::create(disk.file()).unwrap()).unwrap();
        disk
    }
}

fn charge(server: &Server, key: &str, cost: u32) {
    let reply = server.post(&format!("/v1/check?key={key}&cost={cost}"), "");
    assert_eq!(reply.status, 200, "{reply:?}");
}

/// Returns all that it printed.
fn stop(mut server: Server) -> String {
    server.process.signal("TERM");
    assert!(server.process.await_exit().success());
    server.process.output()
}

fn stop_and_fail(mut server: Server) -> String {
    server.process.signal("TERM");
    assert_eq!(server.process.await_exit().code(), Some(1));
    server.process.output()
}

fn saves(server: &Server, result: &str) -> u64 {
    let name = format!("spillgate_state_saves_total{{result=\"{result}\"}} ");
    let page = server.get("/metrics").body;
    let count = page.lines().find_map(|line| line.strip_prefix(&name));
    count.unwrap_or_else(|| panic!("{page}")).parse().unwrap()
}

fn is_empty(directory: &Path) -> bool {
    fs::read_dir(directory).unwrap().next().is_none()
}

#[test]
fn a_restart_hands_out_no_new_quota() {
    let disk = Disk::with_usage();
    let server = disk.start(&[]);
    let line = format!("State: {}, restored 1 key, saved", disk.file().display());
    assert_mentions(&server.process.output(), &[&line]);
    assert_eq!(remaining(&server, "key=alice"), 3);
    assert_eq!(remaining(&server, "key=bob"), 5);

    server.post("/v1/reset?key=alice", "");
    stop(server);
    assert_eq!(remaining(&disk.start(&[]), "key=alice"), 5);
}

#[test]
fn a_kill_loses_only_what_came_after_the_last_save() {
    let disk = Disk::new();
    let mut server = disk.start(&OFTEN);
    charge(&server, "alice", 2);
    eventually("a save", || disk.file().exists().then_some(()));
    server.process.signal("KILL");
    server.process.await_exit();

    let mut server = disk.start(&ONLY_AT_THE_END);
    assert_eq!(remaining(&server, "key=alice"), 3);
    charge(&server, "alice", 1);
    server.process.signal("KILL");
    server.process.await_exit();
    assert_eq!(remaining(&disk.start(&[]), "key=alice"), 3);
}

#[test]
fn a_kill_in_the_middle_of_a_save_leaves_a_whole_file() {
    let disk = Disk::with_many(100_000, SystemTime::now());
    let server = disk.start(&OFTEN);
    let mut key = 0;
    eventually("a save to start", || {
        key += 1;
        charge(&server, &format!("new-{key}"), 1);
        disk.path("state.tmp").exists().then_some(())
    });
    drop(server);
    assert_eq!(remaining(&disk.start(&[]), "key=alice"), 0);
    assert!(!disk.path("state.tmp").exists());
}

#[test]
fn by_default_each_address_has_a_private_file_in_the_users_state_directory() {
    let (home, ports) = (Disk::new(), [reserve_port(), reserve_port()]);
    let start = |port: usize| {
        Server::start_with(|command, _| {
            command.env("HOME", home.0.path());
            command.env_remove("SPILLGATE_STATE");
            command.env_remove("STATE_DIRECTORY");
            command.env_remove("XDG_STATE_HOME");
            command.env("SPILLGATE_LISTEN", ports[port].0.to_string());
            command.args(LIMIT);
        })
    };
    let (first, second) = (start(0), start(1));
    charge(&first, "alice", 1);
    charge(&second, "alice", 2);
    for server in [first, second] {
        stop(server);
    }
    assert_eq!(remaining(&start(0), "key=alice"), 4);
    assert_eq!(remaining(&start(1), "key=alice"), 3);

    let directory = home.path(".local/state/spillgate");
    let file = directory.join(format!("127.0.0.1_{}.state", ports[0].0.port()));
    let mode = |path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!((mode(&directory), mode(&file)), (0o700, 0o600));
}

#[test]
fn none_and_port_0_save_nothing() {
    let (port, _reserved) = reserve_port();
    let cases = [
        (String::new(), "port 0 names no file"),
        (
            format!("state = 'none'\nlisten = '{port}'"),
            "--state is none",
        ),
    ];
    for (settings, reason) in cases {
        let (state_directory, config) = (Disk::new(), Disk::new());
        fs::write(
            config.path("a.toml"),
            format!("limit = '5/day'\n{settings}"),
        )
        .unwrap();
        let server = Server::start_with(|command, _| {
            command.env("STATE_DIRECTORY", state_directory.0.path());
            command.env_remove("SPILLGATE_STATE");
            if !settings.is_empty() {
                command.env_remove("SPILLGATE_LISTEN");
            }
            command.arg("--config").arg(config.path("a.toml"));
        });
        charge(&server, "alice", 1);
        assert_mentions(&stop(server), &["State: not saved", reason]);
        fs::remove_file(config.path("a.toml")).unwrap();
        assert!(is_empty(state_directory.0.path()) && is_empty(config.0.path()));
    }
}

#[test]
fn a_server_that_admits_nothing_writes_nothing() {
    let disk = Disk::with_usage();
    let identity = || {
        let file = fs::metadata(disk.file()).unwrap();
        (file.ino(), fs::read(disk.file()).unwrap())
    };
    let before = identity();
    let server = disk.start(&OFTEN);
    assert_eq!(server.post("/v1/check?key=alice&cost=4", "").status, 429);
    assert_eq!(remaining(&server, "key=bob"), 5);
    // A server tries to save before it is ready, and again when it stops.
    assert_eq!(saves(&server, "success"), 0);
    stop(server);
    assert_eq!(identity(), before);

    let disk = Disk::new();
    stop(disk.start(&OFTEN));
    assert!(!disk.file().exists());
}

#[test]
fn a_damaged_file_is_set_aside_and_none_of_it_is_loaded() {
    let disk = Disk::with_usage();
    let sound = fs::read(disk.file()).unwrap();
    let mut flipped = sound.clone();
    flipped[sound.len() - 13] ^= 1;
    let cases = [
        (&flipped[..], "checksum"),
        (&sound[..sound.len() - 1], "checksum"),
        (&[][..], "ends too soon"),
        (&[0; 4096][..], "not a Spillgate state file"),
    ];
    for (number, (bytes, cause)) in (1..).zip(cases) {
        fs::write(disk.file(), bytes).unwrap();
        let server = disk.start(&[]);
        assert_eq!(remaining(&server, "key=alice"), 5);
        charge(&server, "alice", 1);
        let aside = format!("state.set-aside-{number}");
        assert_mentions(&stop(server), &["cannot restore", cause, &aside]);
        assert_eq!(fs::read(disk.path(&aside)).unwrap(), bytes);
        assert_eq!(remaining(&disk.start(&[]), "key=alice"), 4);
    }
}

#[test]
fn the_policy_file_is_not_taken_for_the_state() {
    let (disk, policy) = (Disk::new(), "[[rule]]\nname = 'api'\nlimit = '1/s'\n");
    fs::write(disk.file(), policy).unwrap();
    let outcome = finish(disk.command(&[]).arg("--config").arg(disk.file()));
    assert_fails(outcome, &["cannot keep the state", "not a Spillgate state"]);
    assert_eq!(fs::read_to_string(disk.file()).unwrap(), policy);
    assert_eq!(fs::read_dir(&disk.0).unwrap().count(), 1);
}

#[test]
fn a_full_disk_is_reported_and_costs_neither_the_service_nor_the_old_file() {
    let disk = Disk::with_many(20_000, SystemTime::now());
    let before = fs::read(disk.file()).unwrap();
    // A limit on the size of files fails a write halfway, as a full disk does, and binds root too.
    let mut server = Server::start_with(|command, _| {
        let inner = disk.command(&OFTEN);
        *command = Command::new("sh");
        command.args(["-c", r#"trap "" XFSZ; ulimit -f 64; exec "$@""#, "sh"]);
        command.arg(inner.get_program()).args(inner.get_args());
        for (name, value) in inner.get_envs() {
            command.env(name, value.unwrap_or_default());
        }
    });
    charge(&server, "bob", 1);
    server.process.await_output("cannot save the state", 1);
    charge(&server, "bob", 1);
    assert_eq!(remaining(&server, "key=bob"), 3);

    // Once when it began, and once at the end.
    assert_eq!(stop_and_fail(server).matches("File too large").count(), 2);
    assert_eq!(fs::read(disk.file()).unwrap(), before);
    assert!(!disk.path("state.tmp").exists());
}

#[test]
fn a_place_that_cannot_be_written_is_reported_at_once_and_used_when_it_can() {
    let disk = Disk::new();
    // Permissions would not stop root; a file in the place of the directory does.
    fs::write(disk.path("volume"), "").unwrap();
    let start = || {
        Server::start_with(|command, _| {
            command.args(LIMIT).args(OFTEN);
            command.env("SPILLGATE_STATE", disk.path("volume/state"));
        })
    };
    let mut server = start();
    assert_mentions(
        &server.process.output(),
        &["cannot save", "Not a directory"],
    );
    charge(&server, "alice", 2);

    fs::remove_file(disk.path("volume")).unwrap();
    server.process.await_output("is being saved", 1);
    assert!(saves(&server, "failure") > 0);
    assert_eq!(saves(&server, "success"), 1);
    drop(server);
    assert_eq!(remaining(&start(), "key=alice"), 3);
}

#[test]
fn a_last_save_that_loses_usage_is_an_error_even_with_no_log() {
    let disk = Disk::new();
    fs::create_dir(disk.path("state.lock")).unwrap();
    let start = || disk.start(&["--log-level", "off"]);
    stop(start());

    let server = start();
    charge(&server, "alice", 1);
    assert_mentions(&stop_and_fail(server), &["is lost", "state.lock: "]);
}

#[test]
fn an_idle_server_stops_warning_once_it_could_save() {
    let disk = Disk::new();
    fs::create_dir(disk.path("state.lock")).unwrap();
    let mut server = disk.start(&OFTEN);
    let is_failing = |server: &Server| server.get("/v1/status").json()["failing_to_save"] == true;
    assert!(is_failing(&server));
    fs::remove_dir(disk.path("state.lock")).unwrap();
    server.process.await_output("is being saved", 1);
    assert!(!is_failing(&server));
    assert_eq!(saves(&server, "success"), 0);
}

#[test]
fn a_file_that_a_save_sets_aside_is_reported() {
    let disk = Disk::new();
    let server = disk.start(&ONLY_AT_THE_END);
    fs::write(disk.file(), "from a backup").unwrap();
    charge(&server, "alice", 1);
    assert_mentions(&stop(server), &["had not loaded", "state.set-aside-1"]);
}

#[test]
fn a_second_server_on_the_same_file_is_refused() {
    let disk = Disk::new();
    let first = disk.start(&[]);
    let second = finish(&mut disk.command(&["--drain-timeout", "0", "--drain-delay", "100ms"]));
    assert_fails(second, &["up to 3.1s", "another server keeps its state in"]);
    let twice = finish(&mut disk.command(&["--listen", &first.address.to_string()]));
    assert_fails(twice, &["cannot listen on"]);
}

#[test]
fn a_successor_waits_for_the_last_save_of_a_server_that_is_draining() {
    let (disk, (address, _reserved)) = (Disk::new(), reserve_port());
    let listen = address.to_string();
    let args = ["--listen", &listen, "--client-timeout", "1min"];
    let old = disk.start(&[&args[..], &ONLY_AT_THE_END].concat());
    let request = Request::post("/v1/check?key=alice").to_bytes();
    let (head, tail) = request.split_at(request.len() - 3);
    let mut client = old.connect();
    client.send(&Request::get("/healthz"));
    client.write(head);
    old.process.signal("TERM");
    eventually("the port to close", || TcpStream::connect(address).err());

    let mut new = Process::spawn(&mut disk.command(&args));
    new.await_output("waiting up to", 1);
    client.write(tail);
    assert_eq!(client.read_reply().status, 200);
    new.await_output("restored 1 key", 1);
}

#[test]
fn a_smaller_cap_frees_no_blocked_client() {
    let disk = Disk::with_many(50_000, SystemTime::now());
    let server = disk.start(&["--max-memory", "1MiB"]);
    assert_mentions(&server.process.output(), &["keys did not fit"]);
    assert_eq!(remaining(&server, "key=alice"), 0);
}

#[test]
fn it_says_what_the_clock_did_to_the_state() {
    let days = Duration::from_secs(3 * 86_400 + 3600);
    let server = Disk::with_many(9, SystemTime::now() - days).start(&[]);
    let line = "restored 0 keys, saved 3 days ago; 10 keys had expired";
    assert_mentions(&server.process.output(), &[line]);

    let server = Disk::with_many(9, SystemTime::now() + days).start(&[]);
    assert_mentions(&server.process.output(), &["the clock is 3 days behind"]);
    assert_eq!(remaining(&server, "key=alice"), 0);
}

#[test]
fn a_directory_is_no_state_file() {
    let disk = Disk::new();
    fs::create_dir(disk.file()).unwrap();
    assert_fails(finish(&mut disk.command(&[])), &["not a regular file"]);
}

#[test]
fn beside_a_shared_store_the_file_is_left_alone() {
    let (disk, (nobody, _reserved)) = (Disk::new(), reserve_port());
    let server = disk.start(&["--store", &format!("redis://{nobody}")]);
    charge(&server, "alice", 1);
    assert_mentions(&stop(server), &["--state is not used"]);
    assert!(is_empty(disk.0.path()));
}

#[test]
fn the_usage_of_envoys_limits_is_kept_too() {
    let disk = Disk::new();
    let limits = disk.path("limits.yaml");
    let rule = "{key: user, rate_limit: {unit: year, requests_per_unit: 1}}";
    fs::write(&limits, format!("domain: shop\ndescriptors: [{rule}]")).unwrap();
    let start = || disk.start(&["--envoy-config", limits.to_str().unwrap()]);
    let call = r#"{"domain":"shop","descriptors":[{"entries":[{"key":"user","value":"a"}]}]}"#;

    let server = start();
    assert_eq!(server.post("/json", call).status, 200);
    stop(server);
    assert_eq!(start().post("/json", call).status, 429);
}

#[test]
fn bans_tickets_and_the_slots_that_tickets_hold_are_kept_too() {
    let disk = Disk::new();
    let (policy, rules) = (
        disk.path("policy.toml"),
        r#"
        [[rule]]
        name = "login"
        limit = "1/h"
        ban = "10day"

        [[rule]]
        name = "exports"
        concurrency = 1
        concurrency_timeout = "1h"
        "#,
    );
    fs::write(&policy, rules).unwrap();
    let start = || disk.start(&["--config", policy.to_str().unwrap()]);
    let login = |server: &Server| server.post("/v1/check?rule=login&key=a", "");
    let export = |server: &Server| server.post("/v1/reserve?rule=exports&key=a", "");

    let server = start();
    assert_eq!([login(&server).status, login(&server).status], [200, 429]);
    let estimate = server.post("/v1/reserve?key=a&cost=4", "").json()["ticket"].clone();
    let slot = export(&server).json()["ticket"].clone();
    stop(server);

    let server = start();
    assert!(login(&server).json()["retry_after"].as_f64() > Some(86_400.0));
    assert_eq!(export(&server).status, 429);
    let settle = |server: &Server, body: String| {
        server.post("/v1/settle", &body).json()["settled"].as_bool()
    };
    let real_cost = || format!(r#"{{"ticket":{estimate},"cost":1}}"#);
    assert_eq!(settle(&server, real_cost()), Some(true));
    assert_eq!(
        settle(&server, format!(r#"{{"ticket":{slot}}}"#)),
        Some(true)
    );
    assert_eq!(export(&server).status, 200);
    stop(server);

    let server = start();
    assert_eq!(settle(&server, real_cost()), Some(false));
    assert_eq!(remaining(&server, "key=a"), 4);
}
