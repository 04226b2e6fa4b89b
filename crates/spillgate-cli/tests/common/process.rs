//! Child processes that end with the test.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use socket2::{Domain, Socket, Type};
use tempfile::{NamedTempFile, TempDir};

use super::{Client, Reply, Request, eventually};

/// The binary, with none of the caller's `SPILLGATE_*` variables, never on a fixed port, and kept
/// away from the caller's saved state.
pub fn spillgate() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_spillgate"));
    for (name, _) in std::env::vars_os() {
        if name.to_string_lossy().starts_with("SPILLGATE_") {
            command.env_remove(name);
        }
    }
    command.env("SPILLGATE_LISTEN", "127.0.0.1:0");
    command.env("SPILLGATE_STATE", "none");
    command
}

/// A free port for a program that cannot be given port 0. While the socket lives the kernel gives
/// the port to nobody else, yet a server that sets `SO_REUSEADDR`, as all do, can listen on it.
pub fn reserve_port() -> (SocketAddr, Socket) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.set_reuse_address(true).unwrap();
    let any_port = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
    socket.bind(&any_port.into()).unwrap();
    (socket.local_addr().unwrap().as_socket().unwrap(), socket)
}

/// A running program. It is killed when dropped, and its output is shown if the test failed.
pub struct Process {
    child: Child,
    output: NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let output = NamedTempFile::new().unwrap();
        let child = command
            .stdin(Stdio::null())
            .stdout(output.as_file().try_clone().unwrap())
            .stderr(output.as_file().try_clone().unwrap())
            .spawn()
            .unwrap_or_else(|error| panic!("cannot run {:?}: {error}", command.get_program()));
        Self { child, output }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Standard output and error so far, interleaved.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.output.path()).unwrap()).into_owned()
    }

    /// Waits until `text` has been printed `times` times in all.
    #[track_caller]
    pub fn await_output(&mut self, text: &str, times: usize) {
        self.await_alive(text, |it| it.output().matches(text).count() >= times);
    }

    #[track_caller]
    pub fn await_port(&mut self, address: SocketAddr) {
        self.await_alive("its port", |_| TcpStream::connect(address).is_ok());
    }

    #[track_caller]
    fn await_alive(&mut self, what: &str, done: impl Fn(&Self) -> bool) {
        eventually(what, || {
            let exit = self.child.try_wait().unwrap();
            let done = done(self);
            assert!(done || exit.is_none(), "ended before {what:?}: {exit:?}");
            done.then_some(())
        });
    }

    /// Sends a signal by its name, such as "TERM" or "HUP".
    pub fn signal(&self, name: &str) {
        let kill = format!("kill -s {name} {}", self.child.id());
        let status = Command::new("sh").args(["-c", &kill]).status().unwrap();
        assert!(status.success());
    }

    #[track_caller]
    pub fn await_exit(&mut self) -> ExitStatus {
        eventually("the process to end", || self.child.try_wait().unwrap())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!(
                "--- output of process {}\n{}",
                self.child.id(),
                self.output()
            );
        }
    }
}

/// A running `spillgate serve`, with its decision API on a free port.
pub struct Server {
    pub process: Process,
    /// The decision API.
    pub address: SocketAddr,
    /// Its working directory.
    pub directory: TempDir,
}

impl Server {
    /// `spillgate serve ARGS`.
    pub fn start(args: &[&str]) -> Self {
        Self::start_with(|command, _| {
            command.args(args);
        })
    }

    /// `spillgate serve --config spillgate.toml ARGS`, with `policy` in that file.
    pub fn with_policy(policy: &str, args: &[&str]) -> Self {
        Self::start_with(|command, directory| {
            fs::write(directory.join("spillgate.toml"), policy).unwrap();
            command.args(["--config", "spillgate.toml"]).args(args);
        })
    }

    /// Lets `prepare` add arguments and variables, and put files in the working directory.
    pub fn start_with(prepare: impl FnOnce(&mut Command, &Path)) -> Self {
        let directory = TempDir::new().unwrap();
        let mut command = spillgate();
        command.arg("serve").current_dir(&directory);
        prepare(&mut command, directory.path());
        let mut process = Process::spawn(&mut command);
        process.await_output("Ready.", 1);
        Self {
            address: announced(&process, "Decision API"),
            process,
            directory,
        }
    }

    /// The address in the start-up line "`label`: scheme://ADDRESS …".
    pub fn address_of(&self, label: &str) -> SocketAddr {
        announced(&self.process, label)
    }

    pub fn policy_path(&self) -> PathBuf {
        self.directory.path().join("spillgate.toml")
    }

    pub fn connect(&self) -> Client {
        Client::connect(self.address)
    }

    /// One request on a new connection.
    pub fn send(&self, request: &Request) -> Reply {
        self.connect().send(request)
    }

    pub fn get(&self, target: &str) -> Reply {
        self.send(&Request::get(target))
    }

    pub fn post(&self, target: &str, body: &str) -> Reply {
        self.send(&Request::post(target).body(body))
    }
}

fn announced(process: &Process, label: &str) -> SocketAddr {
    let output = process.output();
    let address = (output.lines().filter(|line| line.starts_with(label)))
        .find_map(|line| line.split_once("://")?.1.split([' ', '/', ',']).next());
    let address = address.unwrap_or_else(|| panic!("no {label:?} line"));
    address.parse().unwrap()
}
