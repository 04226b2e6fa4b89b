//! For suites that load a server over loopback: the server on one core, wrk on another. Linux only.

use std::fs;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

const SERVER_CORE: &str = "0";
const CLIENT_CORE: &str = "1";

/// Builds the release binary and returns its path. `SPILLGATE_BENCH_BINARY` names another.
pub fn spillgate_binary() -> Result<PathBuf> {
    if let Some(path) = std::env::var_os("SPILLGATE_BENCH_BINARY") {
        return Ok(path.into());
    }
    let status = Command::new(env!("CARGO"))
        .args(["build", "--quiet", "--release", "-p", "spillgate-cli"])
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .status()?;
    ensure!(status.success(), "cannot build spillgate");
    let profiles = std::env::current_exe()?;
    let profiles = profiles.ancestors().nth(2).context("no target directory")?;
    Ok(profiles.join("release/spillgate"))
}

/// A loopback address that nothing listens on.
pub fn free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?)
}

/// A one-process nginx that logs nothing, with `directives` in its `http` block.
pub fn nginx_config(directives: &str) -> String {
    format!(
        "daemon off; master_process off; pid nginx.pid; error_log stderr crit;
events {{ worker_connections 1024; }}
http {{
    access_log off; server_tokens off; keepalive_requests 1000000000;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
    uwsgi_temp_path temp; scgi_temp_path temp;
    {directives}
}}
"
    )
}

/// A one-process server, pinned to its core and killed when dropped.
pub struct Server {
    child: Child,
    address: SocketAddr,
}

/// What one run of wrk achieved.
#[derive(Clone, Copy)]
pub struct Run {
    /// Answers per second.
    pub rate: f64,
    /// The server's CPU time for each, kernel included, in microseconds.
    pub cpu_micros: f64,
    /// The share of answers with an error status.
    pub refused: f64,
}

impl Server {
    /// Runs `program` in `directory` and waits until it listens on `address`.
    pub fn start(
        program: impl AsRef<Path>,
        args: &[&str],
        directory: &Path,
        address: SocketAddr,
    ) -> Result<Self> {
        Self::start_on(SERVER_CORE, program.as_ref(), args, directory, address)
    }

    /// As [`start`](Self::start), for a server that is not the one measured.
    pub fn start_beside_wrk(
        program: &str,
        args: &[&str],
        directory: &Path,
        address: SocketAddr,
    ) -> Result<Self> {
        Self::start_on(CLIENT_CORE, program.as_ref(), args, directory, address)
    }

    /// As [`start`](Self::start), with a thread on each of the two cores.
    pub fn start_on_both(
        program: &Path,
        args: &[&str],
        directory: &Path,
        address: SocketAddr,
    ) -> Result<Self> {
        let cores = format!("{SERVER_CORE},{CLIENT_CORE}");
        Self::start_on(&cores, program, args, directory, address)
    }

    fn start_on(
        core: &str,
        program: &Path,
        args: &[&str],
        directory: &Path,
        address: SocketAddr,
    ) -> Result<Self> {
        // Spillgate saves its state, as by default, but to a file that no other run has used.
        let state = directory.join(format!("{}.state", address.port()));
        let _ = std::fs::remove_file(&state);
        let child = pinned(core, program)
            .args(args)
            .env("SPILLGATE_STATE", state)
            .current_dir(directory)
            .stdout(Stdio::null())
            .spawn()
            .context("cannot run taskset")?;
        let mut server = Self { child, address };
        let start = Instant::now();
        while TcpStream::connect(address).is_err() {
            if server.child.try_wait()?.is_some() || start.elapsed().as_secs() > 30 {
                bail!("{} did not start", program.display());
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(server)
    }

    /// Loads it from 64 connections with the requests of a wrk script.
    pub fn load(&self, script: &Path, seconds: u32) -> Result<Run> {
        let cpu_before = self.cpu_time()?;
        let output = pinned(CLIENT_CORE, Path::new("wrk"))
            .args(["-t1", "-c64", &format!("-d{seconds}s"), "-s"])
            .arg(script)
            .arg(format!("http://{}", self.address))
            .output()?;
        let cpu = self.cpu_time()? - cpu_before;
        let report = String::from_utf8_lossy(&output.stdout);
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success() && complaint.is_empty() && !report.contains("Socket errors"),
            "wrk failed: {complaint}{report}"
        );
        let number = |label: &str| {
            let line = report.lines().find(|line| line.contains(label))?;
            (line.split_whitespace()).find_map(|word| word.parse::<f64>().ok())
        };
        let answers = number("requests in").context("wrk gave no count")?;
        Ok(Run {
            rate: number("Requests/sec").context("wrk gave no rate")?,
            cpu_micros: cpu.as_secs_f64() * 1e6 / answers,
            refused: number("Non-2xx").unwrap_or(0.0) / answers,
        })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Runs a load other than wrk, and returns what that printed and the server's CPU time.
    pub fn under(&self, program: &Path, args: &[&str]) -> Result<(String, Duration)> {
        let cpu_before = self.cpu_time()?;
        let output = pinned(CLIENT_CORE, program).args(args).output()?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "the load failed: {complaint}");
        Ok((
            String::from_utf8(output.stdout)?,
            self.cpu_time()? - cpu_before,
        ))
    }

    /// Sends a signal by its name, such as "HUP".
    pub fn signal(&self, name: &str) -> Result<()> {
        let kill = format!("kill -s {name} {}", self.child.id());
        let status = Command::new("sh").args(["-c", &kill]).status()?;
        ensure!(status.success(), "cannot send SIG{name}");
        Ok(())
    }

    /// Asks it to shut down, and waits until it has.
    pub fn stop(&mut self) -> Result<()> {
        self.signal("TERM")?;
        let start = Instant::now();
        while self.child.try_wait()?.is_none() {
            ensure!(start.elapsed().as_secs() < 60, "the server does not stop");
            std::thread::sleep(Duration::from_millis(10));
        }
        let status = self.child.wait()?;
        ensure!(status.success(), "the server ended with {status}");
        Ok(())
    }

    /// A size in `/proc/PID/status`, such as "VmRSS", in MiB.
    pub fn mebibytes(&self, field: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        let size = (status.lines()).find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"));
        let size = size.context("the server has ended")?;
        Ok(size.trim_matches([':', ' ', '\t']).parse::<f64>()? / 1024.0)
    }

    /// Of the threads that it has now.
    pub fn cpu_time(&self) -> Result<Duration> {
        let mut nanos = 0;
        for thread in fs::read_dir(format!("/proc/{}/task", self.child.id()))? {
            let statistics = fs::read_to_string(thread?.path().join("schedstat"))?;
            nanos += (statistics.split(' ').next().unwrap_or_default()).parse::<u64>()?;
        }
        Ok(Duration::from_nanos(nanos))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Run {
    /// The median of each figure.
    pub fn median(runs: &[Self]) -> Self {
        let median = |figure: fn(&Self) -> f64| median(runs.iter().map(figure).collect());
        Self {
            rate: median(|run| run.rate),
            cpu_micros: median(|run| run.cpu_micros),
            refused: median(|run| run.refused),
        }
    }
}

/// The middle one.
pub fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

fn pinned(core: &str, program: &Path) -> Command {
    let mut command = Command::new("taskset");
    command.args(["-c", core]).arg(program);
    command
}
