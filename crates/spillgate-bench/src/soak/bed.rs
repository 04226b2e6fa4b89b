//! One server under a soak: its load, its reloads and restart, and its memory.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use spillgate_test_servers::redis;
use tempfile::TempDir;

use super::streams::{self, Ports, Sender, Stream, Tally};
use crate::load::{Server, free_address};

const TICK: Duration = Duration::from_millis(50);
/// 20 million in ten minutes.
const NEW_KEYS_IN_MEMORY: usize = 1_667;
/// Redis has no cap of ours to fill, and a key costs it far more CPU.
const NEW_KEYS_ON_REDIS: usize = 100;
/// Each round has new connections, and a reload.
const ROUNDS: usize = 20;
const REDIS_AWAY: Duration = Duration::from_millis(700);
/// What the last fifth of a run may add to the fifth before it, and still be level.
const LEVEL_SHARE: f64 = 0.02;
const LEVEL_MIB: f64 = 2.0;
/// What the process may take beside its store, over what it took before the flood: buffers for
/// connections, batches and the state file.
const BUFFERS_MIB: f64 = 8.0;

/// What both servers have in common.
pub struct Plan {
    pub binary: PathBuf,
    pub upstream: SocketAddr,
    pub length: Duration,
    /// In MiB.
    pub cap: f64,
    /// Lets one server's failure end the other's run.
    pub has_failed: AtomicBool,
}

pub struct Bed<'a> {
    plan: &'a Plan,
    server: Server,
    redis: Option<redis::Server>,
    ports: Ports,
    args: String,
    directory: TempDir,
    report: Report,
}

/// Sizes are the server's resident memory, in MiB.
#[derive(Default)]
pub struct Report {
    tallies: [Tally; 5],
    took: Duration,
    restart: Duration,
    cpu: Duration,
    before_flood: f64,
    /// The most that was sampled in each round.
    rounds: Vec<f64>,
    /// As the kernel has it, so that no moment is missed.
    peak: f64,
}

impl<'a> Bed<'a> {
    pub fn in_memory(plan: &'a Plan) -> Result<Self> {
        Self::new(plan, None)
    }

    pub fn on_redis(plan: &'a Plan) -> Result<Self> {
        Self::new(plan, Some(redis::Server::with("appendonly yes")))
    }

    fn new(plan: &'a Plan, redis: Option<redis::Server>) -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let (api, proxy) = (free_address()?, free_address()?);
        let store = match &redis {
            // A busy machine must not pass for an outage, in which quiet clients are not known.
            Some(redis) => format!("--store {} --store-timeout 10s", redis.url()),
            None => "--state state".into(),
        };
        let args = format!(
            "serve --config policy.toml --listen {api} --proxy {proxy} --upstream http://{} \
             --log-level warn --max-connections 1000 --max-memory {}MiB {store}",
            plan.upstream, plan.cap
        );
        write_policy(&directory, redis.is_some(), 1)?;
        Ok(Self {
            server: start(plan, &args, &directory, proxy)?,
            plan,
            redis,
            ports: Ports { api, proxy },
            args,
            directory,
            report: Report::default(),
        })
    }

    /// `None` if the other server failed first.
    pub fn soak(mut self) -> Result<Option<Report>> {
        let start = Instant::now();
        let outcome = self.run_rounds(start);
        self.plan.has_failed.fetch_or(outcome.is_err(), Relaxed);
        self.report.took = start.elapsed();
        let is_whole = outcome.with_context(|| format!("after {:.0?}", self.report.took))?;
        Ok(is_whole.then_some(self.report))
    }

    fn run_rounds(&mut self, start: Instant) -> Result<bool> {
        self.sender()?.block_clients()?;
        self.report.before_flood = self.server.mebibytes("VmRSS")?;
        for round in 0..ROUNDS {
            if self.plan.has_failed.load(Relaxed) {
                return Ok(false);
            }
            if round == ROUNDS / 2 && self.redis.is_none() {
                self.restart_server()?;
            }
            self.run_round(round, start)?;
            if round == ROUNDS / 2 {
                let check = self.sender()?.check_quiet_clients(false);
                check.context("the restart freed a blocked client")?;
            }
        }
        let check = self.sender()?.check_quiet_clients(true);
        check.context("the flood freed a blocked client")?;
        self.stop_server()?;
        Ok(true)
    }

    fn sender(&mut self) -> Result<Sender<'_>> {
        Sender::open(self.ports.api, &mut self.report.tallies[0])
    }

    /// Runs every stream on a thread of its own, and meanwhile disturbs and watches the server. A
    /// stream that is behind catches up, so a run sends the same however busy the machine is.
    fn run_round(&mut self, round: usize, start: Instant) -> Result<()> {
        let each = (self.plan.length.div_duration_f64(TICK) / ROUNDS as f64).ceil() as usize;
        let is_on_redis = self.redis.is_some();
        let new_keys = if is_on_redis {
            NEW_KEYS_ON_REDIS
        } else {
            NEW_KEYS_IN_MEMORY
        };
        let Ports { api, proxy } = self.ports;
        let streams = [
            (Stream::Checks, api),
            (Stream::ForwardAuth, api),
            (Stream::Flood(new_keys), api),
            (Stream::Proxy, proxy),
        ];
        let [own, tallies @ ..] = &mut self.report.tallies;
        thread::scope(|scope| {
            let threads = streams
                .into_iter()
                .zip(tallies)
                .map(|((stream, address), tally)| {
                    scope.spawn(move || {
                        let mut sender = Sender::open(address, tally)?;
                        (round * each..(round + 1) * each).try_for_each(|tick| {
                            thread::sleep((TICK * tick as u32).saturating_sub(start.elapsed()));
                            sender.send(stream, tick)
                        })
                    })
                });
            let threads = Vec::from_iter(threads);

            let mut sender = Sender::open(api, own)?;
            if let Some(redis) = self.redis.as_mut().filter(|_| round == ROUNDS / 2) {
                self.report.restart = restart_redis(redis, &mut sender)?;
            }
            let version = round as u64 + 2;
            write_policy(&self.directory, is_on_redis, version)?;
            if round.is_multiple_of(2) {
                self.server.signal("HUP")?;
            }
            wait_until("the policy is reloaded", || sender.has_version(version))?;

            let mut most = self.server.mebibytes("VmRSS")?;
            while !threads.iter().all(|thread| thread.is_finished()) {
                most = most.max(self.server.mebibytes("VmRSS")?);
                thread::sleep(TICK);
            }
            self.report.rounds.push(most);
            (threads.into_iter()).try_for_each(|thread| thread.join().expect("a stream panicked"))
        })
    }

    /// Nothing can answer meanwhile, so this happens between two rounds.
    fn restart_server(&mut self) -> Result<()> {
        let began = Instant::now();
        self.stop_server()?;
        self.server = start(self.plan, &self.args, &self.directory, self.ports.proxy)?;
        self.sender()?.is_store_back()?;
        self.report.restart = began.elapsed();
        Ok(())
    }

    fn stop_server(&mut self) -> Result<()> {
        self.report.peak = self.report.peak.max(self.server.mebibytes("VmHWM")?);
        self.report.cpu += self.server.cpu_time()?;
        self.server.stop()
    }
}

/// `last_port` is the one that the server opens last.
fn start(plan: &Plan, args: &str, directory: &TempDir, last_port: SocketAddr) -> Result<Server> {
    let args = Vec::from_iter(args.split(' '));
    Server::start_on_both(&plan.binary, &args, directory.path(), last_port)
}

fn write_policy(directory: &TempDir, is_on_redis: bool, version: u64) -> Result<()> {
    // In memory the flood's keys stay live, so that only the cap can bound them.
    let flood = if is_on_redis { "100/10s" } else { "100/day" };
    let [draft, policy] = ["draft", "policy.toml"].map(|name| directory.path().join(name));
    fs::write(&draft, streams::policy(flood, version))?;
    Ok(fs::rename(draft, policy)?)
}

/// Kills it under load, and returns how long the server was without it.
fn restart_redis(redis: &mut redis::Server, sender: &mut Sender) -> Result<Duration> {
    let start = Instant::now();
    redis.kill();
    wait_until("Redis is missed", || Ok(!sender.is_store_back()?))?;
    thread::sleep(REDIS_AWAY);
    redis.revive();
    wait_until("Redis is used again", || sender.is_store_back())?;
    Ok(start.elapsed())
}

fn wait_until(what: &str, mut is_so: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !is_so()? {
        ensure!(
            start.elapsed().as_secs() < 30,
            "gave up waiting until {what}"
        );
        thread::sleep(TICK);
    }
    Ok(())
}

impl Report {
    fn fifths(&self) -> Vec<f64> {
        let most = |rounds: &[f64]| rounds.iter().copied().fold(0.0, f64::max);
        self.rounds.chunks(ROUNDS / 5).map(most).collect()
    }

    pub fn check_memory(&self, cap: f64) -> Result<()> {
        let grown = self.peak - self.before_flood;
        ensure!(
            grown <= cap + BUFFERS_MIB,
            "the server grew by {grown:.1} MiB under a cap of {cap} MiB"
        );
        let [.., before, last] = self.fifths()[..] else {
            unreachable!("there are five");
        };
        ensure!(
            last <= before * (1.0 + LEVEL_SHARE) + LEVEL_MIB,
            "memory has not levelled off: {before:.1} MiB, then {last:.1} MiB"
        );
        Ok(())
    }

    pub fn rows(&self) -> Vec<(&'static str, String)> {
        let sum = |of: fn(&Tally) -> usize| self.tallies.iter().map(of).sum::<usize>().to_string();
        let slowest = self.tallies.iter().map(|tally| tally.slowest).max();
        let fifths = Vec::from_iter(self.fifths().iter().map(|size| format!("{size:.0}")));
        let cores = self.cpu.div_duration_f64(self.took);
        vec![
            ("Took", format!("{:.0?}", self.took)),
            ("Requests, all answered", sum(|tally| tally.requests)),
            ("Distinct keys in the flood", sum(|tally| tally.new_keys)),
            (
                "Tries of blocked clients, all rejected",
                sum(|tally| tally.blocked),
            ),
            ("Degraded answers of the API", sum(|tally| tally.degraded)),
            (
                "Slowest answer",
                format!("{:.0?}", slowest.unwrap_or_default()),
            ),
            ("Reloads", self.rounds.len().to_string()),
            ("The store's restart", format!("{:.1?}", self.restart)),
            (
                "Resident MiB before the flood",
                format!("{:.0}", self.before_flood),
            ),
            ("Resident MiB in each fifth", fifths.join(", ")),
            ("Resident MiB at the peak", format!("{:.0}", self.peak)),
            ("The server's share of a core", format!("{cores:.2}")),
        ]
    }
}
