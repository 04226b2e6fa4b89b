//! The HTTP requests of each way in, and a connection for when the answers matter, which wrk drops.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

/// A request that takes longer counts as unanswered.
const PATIENCE: Duration = Duration::from_secs(20);

/// A rule that the requests of this module can meet, for a policy file.
pub fn rule(name: &str, limit: &str) -> String {
    format!(
        "[[rule]]\nname = '{name}'\nmatch.path_prefix = '/{name}'\n\
         key = 'header:x-api-key'\nlimit = {limit}\n"
    )
}

pub fn post(target: &str, body: &str) -> String {
    let length = body.len();
    format!("POST {target} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n{body}")
}

pub fn check(rule: &str, key: &str) -> String {
    post(&format!("/v1/check?rule={rule}&key={key}"), "")
}

/// From rules and keys.
pub fn batch<'a>(calls: impl Iterator<Item = (&'a str, impl AsRef<str>)>) -> String {
    let calls = calls.map(|(rule, key)| format!(r#"{{"rule":"{rule}","key":"{}"}}"#, key.as_ref()));
    let calls = Vec::from_iter(calls).join(",");
    post("/v1/batch", &format!("[{calls}]"))
}

pub fn forward_auth(rule: &str, key: &str) -> String {
    format!(
        "GET /v1/auth HTTP/1.1\r\nHost: localhost\r\nX-Forwarded-For: 192.0.2.1\r\n\
         X-Forwarded-Uri: /{rule}/items\r\nX-Api-Key: {key}\r\n\r\n"
    )
}

pub fn proxied(rule: &str, key: &str) -> String {
    format!("GET /{rule}/items HTTP/1.1\r\nHost: localhost\r\nX-Api-Key: {key}\r\n\r\n")
}

pub struct Connection(BufReader<TcpStream>);

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub body: String,
}

impl Connection {
    pub fn open(address: SocketAddr) -> Result<Self> {
        let stream = TcpStream::connect(address).context("cannot connect")?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        Ok(Self(BufReader::new(stream)))
    }

    pub fn send(&mut self, request: &str) -> Result<Reply> {
        let line = request.lines().next().unwrap_or_default();
        (self.exchange(request)).with_context(|| format!("no answer to {line}"))
    }

    fn exchange(&mut self, request: &str) -> Result<Reply> {
        self.0.get_mut().write_all(request.as_bytes())?;
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            let read = self.0.read_line(&mut head)?;
            ensure!(read > 0, "the connection was closed");
        }
        head.make_ascii_lowercase();
        let length = (head.lines()).find_map(|line| line.strip_prefix("content-length: "));
        let mut body = vec![0; length.context("no Content-Length")?.parse()?];
        self.0.read_exact(&mut body)?;
        Ok(Reply {
            status: head.split(' ').nth(1).context("no status")?.parse()?,
            body: String::from_utf8(body)?,
        })
    }
}

impl Reply {
    /// How many decisions in the body have this `allowed`.
    pub fn count(&self, allowed: bool) -> usize {
        (self.body.matches(&format!(r#""allowed":{allowed}"#))).count()
    }

    pub fn is_degraded(&self) -> bool {
        self.body.contains(r#""degraded":true"#)
    }
}
