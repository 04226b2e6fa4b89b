//! Starts and kills real Hazelcast members on loopback, for tests and benchmarks.
//!
//! Members run through `hazelcast/run-member`, with the Java test classes added. Every call blocks,
//! and panics if it fails. A member takes seconds to start, so let one cluster serve many checks.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

/// The name of every cluster that this crate starts.
pub const CLUSTER_NAME: &str = "dev";

const PROJECT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../hazelcast");
/// Long enough for a first build of the jar on a busy machine.
const PATIENCE: Duration = Duration::from_secs(600);
/// Serves `/hazelcast/health`, the one way to ask a member whether all its backups are in place.
const HEALTH_CHECK: &str = "-Dhz.network.rest-api.enabled=true";
/// Halves the CPU time of a short-lived JVM, at the price of its top speed.
const QUICK_START: &str = "-XX:TieredStopAtLevel=1";

/// Places for members, numbered from 0. Dropping it kills those that run.
pub struct Cluster {
    places: Vec<Place>,
    java_options: String,
    classpath: String,
}

impl Cluster {
    /// Starts `size` members, and waits until they form one cluster.
    pub fn start(size: usize) -> Self {
        let mut cluster = Self::reserve(size);
        cluster.start_members(&Vec::from_iter(0..size));
        cluster
    }

    /// Reserves ports for `size` members, and starts none.
    pub fn reserve(size: usize) -> Self {
        // Below the ports that the system hands out, so that none is taken while its member is down.
        let places: Vec<_> = (21_000..22_000)
            .filter_map(Place::reserve)
            .take(size)
            .collect();
        assert_eq!(places.len(), size, "too few free ports");
        let classpath = format!("{PROJECT}/target/test-classes");
        Self {
            places,
            java_options: QUICK_START.to_owned(),
            classpath,
        }
    }

    /// Replaces the JVM options, which by default trade speed for a quick start. Benchmarks must
    /// call this, if only with "".
    pub fn java_options(mut self, options: &str) -> Self {
        self.java_options = options.to_owned();
        self
    }

    /// Adds jars or folders, separated by `:`, to the members' class path.
    pub fn classpath(mut self, entries: &str) -> Self {
        self.classpath = format!("{}:{entries}", self.classpath);
        self
    }

    /// The port of a member, whether it runs or not.
    pub fn port(&self, member: usize) -> u16 {
        self.places[member].port
    }

    /// The `host:port` of a member, whether it runs or not.
    pub fn address(&self, member: usize) -> String {
        format!("127.0.0.1:{}", self.port(member))
    }

    /// A store URL with the address of every place.
    pub fn url(&self) -> String {
        let addresses: Vec<_> = (0..self.places.len())
            .map(|member| self.address(member))
            .collect();
        format!("hazelcast://{}/{CLUSTER_NAME}", addresses.join(","))
    }

    /// Starts or restarts members, then does [`Cluster::wait_until_safe`].
    pub fn start_members(&mut self, members: &[usize]) {
        for &member in members {
            assert!(
                self.places[member].process.is_none(),
                "member {member} already runs"
            );
            self.places[member].process = Some(self.spawn(member).expect("cannot run run-member"));
            // Members that start together can each found a cluster, so the first goes alone.
            if self.running() == 1 {
                self.wait_until_safe();
            }
        }
        self.wait_until_safe();
    }

    /// Kills a member without warning, as a crash would.
    pub fn kill(&mut self, member: usize) {
        assert!(
            self.places[member].process.take().is_some(),
            "member {member} does not run"
        );
    }

    /// Suspends a member, which keeps its connections open and answers nothing.
    pub fn freeze(&self, member: usize) {
        self.signal(member, "STOP");
    }

    /// Lets a frozen member go on.
    pub fn thaw(&self, member: usize) {
        self.signal(member, "CONT");
    }

    /// Waits until the running members form one cluster in which every partition has its backup.
    /// Only then can a member be killed without loss.
    pub fn wait_until_safe(&mut self) {
        let size = self.running();
        let deadline = Instant::now() + PATIENCE;
        for place in self
            .places
            .iter_mut()
            .filter(|place| place.process.is_some())
        {
            while !place.is_safe_in_cluster_of(size) {
                if place.has_exited() || Instant::now() > deadline {
                    let log = fs::read_to_string(log_path(place.port)).unwrap_or_default();
                    panic!(
                        "the Hazelcast member on port {} is not ready:\n{log}",
                        place.port
                    );
                }
                thread::sleep(Duration::from_millis(100));
            }
        }
    }

    fn running(&self) -> usize {
        self.places
            .iter()
            .filter(|place| place.process.is_some())
            .count()
    }

    fn spawn(&self, member: usize) -> io::Result<Process> {
        let port = self.port(member);
        let others = self
            .places
            .iter()
            .map(|place| place.port)
            .filter(|&other| other != port);
        let log = File::create(log_path(port))?;
        let jvm = Command::new(format!("{PROJECT}/run-member"))
            .arg(port.to_string())
            .args(others.map(|other| other.to_string()))
            .env("JAVA_OPTS", format!("{HEALTH_CHECK} {}", self.java_options))
            .env("CLASSPATH", &self.classpath)
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .spawn()?;
        let watchdog = shell(&format!("read -r _; kill -KILL {}", jvm.id()))
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        Ok(Process { jvm, watchdog })
    }

    fn signal(&self, member: usize, signal: &str) {
        let process = self.places[member]
            .process
            .as_ref()
            .expect("the member does not run");
        let status = shell(&format!("kill -{signal} {}", process.jvm.id())).status();
        assert!(
            status.is_ok_and(|status| status.success()),
            "cannot signal member {member}"
        );
    }
}

struct Place {
    port: u16,
    process: Option<Process>,
    /// Keeps the port from other tests, whose members would otherwise join this cluster.
    _lock: File,
}

impl Place {
    fn reserve(port: u16) -> Option<Self> {
        let lock = File::create(log_path(port).with_extension("lock")).ok()?;
        lock.try_lock().ok()?;
        TcpListener::bind((Ipv4Addr::LOCALHOST, port)).ok()?;
        Some(Self {
            port,
            process: None,
            _lock: lock,
        })
    }

    fn is_safe_in_cluster_of(&self, size: usize) -> bool {
        let safe = r#""clusterSafe":true"#;
        let size = format!(r#""clusterSize":{size}}}"#);
        self.get("/hazelcast/health/ready", b'\n')
            .is_ok_and(|status| status.contains("200"))
            && self
                .get("/hazelcast/health", b'}')
                .is_ok_and(|health| health.contains(safe) && health.contains(&size))
    }

    /// The response up to `last_byte`, as the member keeps the connection open.
    fn get(&self, path: &str, last_byte: u8) -> io::Result<String> {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port))?;
        stream.set_read_timeout(Some(Duration::from_secs(10)))?;
        stream.write_all(format!("GET {path} HTTP/1.1\r\n\r\n").as_bytes())?;
        let mut response = Vec::new();
        BufReader::new(stream).read_until(last_byte, &mut response)?;
        String::from_utf8(response).map_err(io::Error::other)
    }

    fn has_exited(&mut self) -> bool {
        self.process
            .as_mut()
            .is_none_or(|process| !matches!(process.jvm.try_wait(), Ok(None)))
    }
}

struct Process {
    jvm: Child,
    /// Kills the JVM when its input closes, which covers a test that ends without dropping us.
    watchdog: Child,
}

impl Drop for Process {
    fn drop(&mut self) {
        for child in [&mut self.watchdog, &mut self.jvm] {
            _ = child.kill();
            _ = child.wait();
        }
    }
}

fn log_path(port: u16) -> PathBuf {
    env::temp_dir().join(format!("spillgate-member-{port}.log"))
}

fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script]);
    command
}
