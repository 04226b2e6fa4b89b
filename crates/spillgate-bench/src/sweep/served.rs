//! The ways in that are ports of the binary: a new server for each run, on one core.

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::traffic::{KINDS, Traffic};
use super::{Figures, Place, STORE_TIMEOUT};
use crate::client::{self, Connection};
use crate::envoy::client as grpc;
use crate::load::{Server, free_address, spillgate_binary};
use crate::proxy::start_upstream;

const BATCH: usize = 100;
/// More than a core answers in the second that a run takes.
const MOST_REQUESTS: usize = 250_000;

/// Sends the requests in a file, each of which ends in a zero byte.
const SCRIPT: &str = r#"
local requests, last = {}, 0
function init()
    local text, from = assert(io.open(FILE, "rb")):read("*a"), 1
    while from <= #text do
        local stop = text:find("\0", from, true)
        requests[#requests + 1], from = text:sub(from, stop - 1), stop + 1
    end
end
function request() last = last % #requests + 1; return requests[last] end
"#;

pub struct Rig {
    binary: PathBuf,
    upstream: Server,
    directory: TempDir,
}

impl Rig {
    pub fn new() -> Result<Self> {
        let directory = tempfile::tempdir()?;
        Ok(Self {
            binary: spillgate_binary()?,
            upstream: start_upstream(directory.path())?,
            directory,
        })
    }

    /// One decision a request, on the private port.
    pub fn api(&self, traffic: &Traffic, place: &Place, write: Write) -> Result<Figures> {
        let server = self.serve(&traffic.policy(client::rule), place, "--listen")?;
        self.one_by_one(&server, traffic, write)
    }

    pub fn proxy(&self, traffic: &Traffic, place: &Place) -> Result<Figures> {
        let upstream = self.upstream.address();
        let flags = format!("--listen 127.0.0.1:0 --upstream http://{upstream} --proxy");
        let server = self.serve(&traffic.policy(client::rule), place, &flags)?;
        self.one_by_one(&server, traffic, client::proxied)
    }

    pub fn batch(&self, traffic: &Traffic, place: &Place) -> Result<Figures> {
        let server = self.serve(&traffic.policy(client::rule), place, "--listen")?;
        let calls = Vec::from_iter(traffic.calls());
        let batches = calls.chunks_exact(BATCH);
        let batches = batches.map(|calls| client::batch(calls.iter().copied()));
        let whole = self.wrk(&server, batches)?;
        ensure!(whole.rejected == 0.0, "batches were refused");
        // A batch's status does not tell what was decided.
        let sample = &calls[..10 * BATCH];
        let request = client::batch(sample.iter().copied());
        let reply = Connection::open(server.address())?.send(&request)?;
        let decided = reply.count(true) + reply.count(false);
        ensure!(decided == sample.len(), "{reply:?}");
        Ok(Figures {
            rate: whole.rate * BATCH as f64,
            rejected: reply.count(false) as f64 / decided as f64,
        })
    }

    pub fn grpc(&self, traffic: &Traffic, place: &Place) -> Result<Figures> {
        let policy = traffic.policy(|name, limit| {
            format!(
                "[[rule]]\nname = '{name}'\nkey = 'descriptor:user'\nlimit = {limit}\n\
                 match = {{ domain = 'bench', descriptor.route = '{name}' }}\n"
            )
        });
        let server = self.serve(&policy, place, "--listen 127.0.0.1:0 --grpc")?;
        let address = server.address().to_string();
        let args = ["sweep", "grpc-load", &address, traffic.name];
        let (report, _) = server.under(&std::env::current_exe()?, &args)?;
        let (rate, rejected) = report.trim().split_once(' ').context("no figures")?;
        Ok(Figures {
            rate: rate.parse()?,
            rejected: rejected.parse()?,
        })
    }

    /// The last of `flags` gets the address to be loaded.
    pub fn serve(&self, policy: &str, place: &Place, flags: &str) -> Result<Server> {
        let (directory, address) = (self.directory.path(), free_address()?);
        fs::write(directory.join("policy.toml"), policy)?;
        let Place { url, namespace } = place;
        let args = format!(
            "serve --config policy.toml --max-connections 1000 --store {url} --namespace {namespace} \
             --on-store-error deny --store-timeout {}s {flags} {address}",
            STORE_TIMEOUT.as_secs()
        );
        let args = Vec::from_iter(args.split(' '));
        Server::start(&self.binary, &args, directory, address)
    }

    fn one_by_one(&self, server: &Server, traffic: &Traffic, write: Write) -> Result<Figures> {
        let requests = traffic.calls().map(|(rule, key)| write(rule, key));
        self.wrk(server, requests.take(MOST_REQUESTS))
    }

    fn wrk(&self, server: &Server, requests: impl Iterator<Item = String>) -> Result<Figures> {
        let [file, script] = ["requests", "send.lua"].map(|it| self.directory.path().join(it));
        let requests = String::from_iter(requests.map(|request| request + "\0"));
        fs::write(&file, requests)?;
        fs::write(&script, format!("FILE = [[{}]]{SCRIPT}", file.display()))?;
        let run = server.load(&script, 1)?;
        Ok(Figures {
            rate: run.rate,
            rejected: run.refused,
        })
    }
}

/// Makes a request from a rule's name and a key.
type Write = fn(&str, &str) -> String;

/// The load of [`Rig::grpc`], which runs as a process of its own so that it can be pinned.
pub fn grpc_load(address: SocketAddr, traffic: &str) -> Result<()> {
    let kind = KINDS.into_iter().find(|(name, _)| *name == traffic);
    let traffic = Traffic::new(kind.context("no such traffic")?);
    let message = |(rule, key)| grpc::message(&[&[("route", rule), ("user", key)]]);
    let messages = Vec::from_iter(traffic.calls().take(MOST_REQUESTS).map(message));
    let calls = grpc::call(address, &messages)?;
    let count = calls.latencies.len() as f64;
    let rejected = 1.0 - calls.admitted as f64 / count;
    println!("{} {rejected}", count / calls.seconds);
    Ok(())
}
