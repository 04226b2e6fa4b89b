//! deploy/systemd.

use std::fs;
use std::net::SocketAddr;
use std::process::Command;

use crate::common::{Process, reserve_port, shipped};
use crate::{Host, post, slowed, stop, variable};

const UNIT: &str = "systemd/spillgate.service";
const POLICY: &str = "/etc/spillgate/spillgate.toml";

/// Every value of a directive.
fn values(directive: &str) -> Vec<String> {
    let unit = shipped(UNIT);
    let values = (unit.lines()).filter_map(|line| line.strip_prefix(directive)?.strip_prefix('='));
    values.map(String::from).collect()
}

struct Service {
    host: Host,
    address: SocketAddr,
    variables: Vec<(String, String)>,
    state_directory: String,
    policy: String,
    _reserved: socket2::Socket,
}

impl Service {
    fn install() -> Self {
        let (mut host, (address, _reserved)) = (Host::new(), reserve_port());
        host.stand_in("127.0.0.1:8080", address);
        let policy = slowed(&shipped("systemd/spillgate.toml"));
        host.write(POLICY, &policy);
        let state_directory = format!("/var/lib/{}", values("StateDirectory")[0]);
        fs::create_dir_all(host.path(&state_directory)).unwrap();
        let mut variables = values("Environment");
        variables.push(format!("STATE_DIRECTORY={state_directory}"));
        Self {
            host,
            address,
            variables: variables.iter().map(|it| variable(it)).collect(),
            state_directory,
            policy,
            _reserved,
        }
    }

    fn start(&self) -> Process {
        (self.host).serve(&words(&values("ExecStart")[0]), &self.variables)
    }

    /// As `systemctl reload`: each command in turn, until one fails.
    fn reload(&self, main: &Process) -> bool {
        values("ExecReload").iter().all(|line| {
            let line = line.replace("$MAINPID", &main.id().to_string());
            let mut process = self.host.spawn(&words(&line), &self.variables);
            process.await_exit().success()
        })
    }
}

fn words(line: &str) -> Vec<String> {
    line.split(' ').map(String::from).collect()
}

#[test]
fn a_restart_keeps_usage_in_the_state_directory() {
    let service = Service::install();
    for status in [200, 429] {
        let main = service.start();
        let reply = post(service.address, "/v1/check?key=alice&cost=100");
        assert_eq!(reply.status, status);
        stop(main);
        assert!(service.host.has_files_in(&service.state_directory));
    }
}

#[test]
#[ignore = "needs /bin/kill: run scripts/test"]
fn a_reload_reaches_the_server_unless_the_file_is_broken() {
    let service = Service::install();
    let mut main = service.start();
    // The file has not changed, so only the signal can cause this.
    assert!(service.reload(&main));
    main.await_output("policy reloaded", 1);

    let broken = service.policy.replace("100/day", "plenty");
    service.host.write(POLICY, &broken);
    assert!(!service.reload(&main));
    assert_eq!(post(service.address, "/v1/check?key=alice").status, 200);
}

#[test]
#[ignore = "needs systemd-analyze: run scripts/test"]
fn systemd_finds_no_fault_in_the_unit() {
    let host = Host::new();
    // It looks for the program, so that path is replaced.
    host.write("/spillgate.service", &shipped(UNIT));
    let output = Command::new("systemd-analyze")
        .arg("verify")
        .arg(host.path("/spillgate.service"))
        .output()
        .unwrap();
    // An unknown directive is only a warning, and other units on the machine may have their own.
    let warnings = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{warnings}");
    assert!(!warnings.contains("spillgate.service"), "{warnings}");
}
