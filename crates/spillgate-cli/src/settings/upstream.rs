//! The value of `--upstream`.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;

use anyhow::{Context, bail, ensure};
use http::Uri;
use http::uri::Authority;

const EXAMPLE: &str = "such as http://127.0.0.1:3000";

#[derive(Clone, Copy, PartialEq)]
pub enum Scheme {
    Http,
    /// The handshake chooses between HTTP/1.1 and HTTP/2.
    Https,
    /// HTTP/2 without TLS.
    H2c,
}

/// Where the upstream is, and how to speak to it.
#[derive(Clone)]
pub struct Target {
    pub scheme: Scheme,
    pub authority: Authority,
    pub port: u16,
}

impl Target {
    /// The name or address, without the brackets of IPv6.
    pub fn host(&self) -> &str {
        self.authority.host().trim_matches(['[', ']'])
    }

    /// Whether this is plainly a port of ours that listens on `own`.
    pub fn is_served_by(&self, own: SocketAddr) -> bool {
        let address = match self.host().parse::<IpAddr>() {
            Ok(address) if !address.is_unspecified() => address,
            Err(_) if !self.host().eq_ignore_ascii_case("localhost") => return false,
            _ => Ipv4Addr::LOCALHOST.into(),
        };
        self.port == own.port()
            && (address == own.ip() || address.is_loopback() && own.ip().is_unspecified())
    }
}

impl FromStr for Target {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let uri: Uri = (text.trim().parse().ok()).context(format!("expected a URL, {EXAMPLE}"))?;
        let (scheme, usual_port) = match uri.scheme_str().map(str::to_lowercase).as_deref() {
            Some("http") => (Scheme::Http, 80),
            Some("https") => (Scheme::Https, 443),
            Some("h2c") => (Scheme::H2c, 80),
            _ => bail!("it must start with http://, https:// or h2c://, {EXAMPLE}"),
        };
        let authority = uri.authority().filter(|it| !it.host().is_empty());
        let authority = authority.context(format!("it needs a host, {EXAMPLE}"))?;
        ensure!(
            !authority.as_str().contains('@'),
            "it cannot hold a user or password"
        );
        ensure!(
            uri.path() == "/" && uri.query().is_none(),
            "it cannot have a path or query: requests keep their own"
        );
        let port = match authority.port_u16() {
            Some(port @ 1..) => port,
            None if authority.as_str() == authority.host() => usual_port,
            _ => bail!("its port must be a number from 1 to 65535"),
        };
        Ok(Self {
            scheme,
            authority: authority.clone(),
            port,
        })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = match self.scheme {
            Scheme::Http => "http",
            Scheme::Https => "https",
            Scheme::H2c => "h2c",
        };
        write!(f, "{scheme}://{}", self.authority)
    }
}
