//! What a soak sends, and the answer that each request must get.

use std::net::SocketAddr;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::client::{self, Connection, Reply};
use crate::library::string_key;

/// Requests of each way in, for every tick.
const REQUESTS: usize = 10;
/// Their keys come round again.
const REGULARS: usize = 1_000;
const QUIET_CLIENTS: usize = 200;
const QUOTA: usize = 5;

/// The policy. `flood` is the limit that new keys meet, and `version` is the count of a rule that
/// shows which file is in force.
pub fn policy(flood: &str, version: u64) -> String {
    [
        ("flood", format!("'{flood}'")),
        ("regular", "['1000/s', '10000000/day']".into()),
        ("strict", format!("'{QUOTA}/day'")),
        ("version", format!("'{version}/day'")),
    ]
    .map(|(name, limit)| client::rule(name, &limit))
    .concat()
}

/// The two ports of a server.
#[derive(Clone, Copy)]
pub struct Ports {
    pub api: SocketAddr,
    pub proxy: SocketAddr,
}

#[derive(Clone, Copy)]
pub enum Stream {
    Checks,
    ForwardAuth,
    Proxy,
    /// Batches of this many keys, all new.
    Flood(usize),
}

#[derive(Default)]
pub struct Tally {
    pub requests: usize,
    pub new_keys: usize,
    /// Requests of blocked clients.
    pub blocked: usize,
    /// Answers that say that the store was away.
    pub degraded: usize,
    pub slowest: Duration,
}

/// A connection, and the count of what it has carried.
pub struct Sender<'a> {
    connection: Connection,
    tally: &'a mut Tally,
}

impl<'a> Sender<'a> {
    pub fn open(address: SocketAddr, tally: &'a mut Tally) -> Result<Self> {
        let connection = Connection::open(address)?;
        Ok(Self { connection, tally })
    }

    fn expect(&mut self, status: u16, request: &str) -> Result<Reply> {
        let start = Instant::now();
        let reply = self.connection.send(request)?;
        self.tally.slowest = self.tally.slowest.max(start.elapsed());
        self.tally.requests += 1;
        self.tally.degraded += usize::from(reply.is_degraded());
        ensure!(
            reply.status == status,
            "expected {status}, but got {reply:?} for {request:.200}"
        );
        Ok(reply)
    }

    /// Sends one tick's share of a stream.
    pub fn send(&mut self, stream: Stream, tick: usize) -> Result<()> {
        let write = match stream {
            Stream::Checks => client::check,
            Stream::ForwardAuth => client::forward_auth,
            Stream::Proxy => client::proxied,
            Stream::Flood(keys) => return self.flood(tick * keys..(tick + 1) * keys),
        };
        for number in tick * REQUESTS..(tick + 1) * REQUESTS {
            self.expect(200, &write("regular", &string_key(number % REGULARS)))?;
        }
        self.expect(429, &write("strict", "loud"))?;
        self.tally.blocked += 1;
        Ok(())
    }

    fn flood(&mut self, keys: Range<usize>) -> Result<()> {
        let calls = keys.clone().map(|number| ("flood", string_key(number)));
        let admitted = self.expect(200, &client::batch(calls))?.count(true);
        let sent = keys.len();
        ensure!(admitted == sent, "{admitted} of {sent} new keys passed");
        self.tally.new_keys += sent;
        Ok(())
    }

    /// Uses up the quota of the client that every stream goes on trying, and of quiet ones, which
    /// the flood has all the time that it needs to push out.
    pub fn block_clients(&mut self) -> Result<()> {
        for key in quiet_clients().chain(["loud".into()]) {
            for status in [200; QUOTA].into_iter().chain([429]) {
                self.expect(status, &client::check("strict", &key))?;
            }
        }
        Ok(())
    }

    /// Half of them are asked about after the restart, and all at the end.
    pub fn check_quiet_clients(&mut self, all: bool) -> Result<()> {
        for key in quiet_clients().step_by(if all { 1 } else { 2 }) {
            self.expect(429, &client::check("strict", &key))?;
            self.tally.blocked += 1;
        }
        Ok(())
    }

    pub fn is_store_back(&mut self) -> Result<bool> {
        Ok(!self.peek_at_version()?.is_degraded())
    }

    pub fn has_version(&mut self, version: u64) -> Result<bool> {
        let body = self.peek_at_version()?.body;
        Ok(body.contains(&format!(r#""remaining":{version},"#)))
    }

    fn peek_at_version(&mut self) -> Result<Reply> {
        self.expect(200, &client::post("/v1/peek?rule=version&key=a&cost=0", ""))
    }
}

fn quiet_clients() -> impl Iterator<Item = String> {
    (0..QUIET_CLIENTS).map(|number| format!("quiet-{number}"))
}
