//! Store URLs. One may hold passwords, so no message here quotes any part of it.

use std::fmt;
use std::path::PathBuf;

use percent_encoding::percent_decode_str;

use crate::Error;

const REDIS_PORT: u16 = 6379;
const SENTINEL_PORT: u16 = 26379;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Address {
    pub host: String,
    pub port: u16,
}

/// What a connection says before its first command.
#[derive(Clone, Default)]
pub(super) struct Login {
    pub user: Option<Vec<u8>>,
    pub password: Option<Vec<u8>>,
    pub database: u32,
}

#[derive(Default)]
pub(super) struct TlsFiles {
    pub ca: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

pub(super) struct Sentinels {
    pub master: String,
    pub login: Login,
}

pub(super) struct Url {
    /// The server, some nodes of a cluster, or the Sentinels.
    pub seeds: Vec<Address>,
    pub login: Login,
    pub tls: Option<TlsFiles>,
    pub sentinels: Option<Sentinels>,
}

impl Url {
    pub fn parse(url: &str) -> Result<Self, Error> {
        Self::parse_parts(url)
            .map_err(|cause| Error::invalid(format!("invalid Redis URL: {cause}")))
    }

    fn parse_parts(url: &str) -> Result<Self, &'static str> {
        let (scheme, rest) = url.split_once("://").ok_or("it has no scheme")?;
        let base = scheme.strip_suffix("+sentinel");
        let has_sentinels = base.is_some();
        let mut tls = match base.unwrap_or(scheme) {
            "redis" | "valkey" => None,
            "rediss" | "valkeys" => Some(TlsFiles::default()),
            _ => return Err("the scheme is redis, rediss, redis+sentinel or rediss+sentinel"),
        };
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        if query.contains('@') {
            return Err("in a password write ? as %3F, and in an option write @ as %40");
        }
        // Generated passwords often hold a slash, so the last @ is looked for first.
        let (credentials, rest) = rest.rsplit_once('@').unwrap_or((":", rest));
        let (user, password) = (credentials.split_once(':'))
            .ok_or("write USER:PASSWORD@, or :PASSWORD@ for the default user")?;
        let (hosts, path) = rest.split_once('/').unwrap_or((rest, ""));

        let mut path = path.split('/').filter(|part| !part.is_empty());
        let mut sentinels = None;
        if has_sentinels {
            let master = path
                .next()
                .ok_or("give the master's name: redis+sentinel://HOST:PORT/NAME")?;
            sentinels = Some(Sentinels {
                master: text(master)?,
                login: Login::default(),
            });
        }
        let (Ok(database), None) = (path.next().map_or(Ok(0), str::parse), path.next()) else {
            return Err("the path ends in a database number, if anything");
        };

        for option in query.split('&').filter(|option| !option.is_empty()) {
            let (name, value) = option.split_once('=').ok_or("an option has no value")?;
            match (name, &mut tls, &mut sentinels) {
                ("ca", Some(tls), _) => tls.ca = Some(text(value)?.into()),
                ("cert", Some(tls), _) => tls.cert = Some(text(value)?.into()),
                ("key", Some(tls), _) => tls.key = Some(text(value)?.into()),
                ("sentinel_user", _, Some(sentinels)) => sentinels.login.user = bytes(value),
                ("sentinel_password", _, Some(sentinels)) => {
                    sentinels.login.password = bytes(value)
                }
                _ => {
                    return Err("unknown option: rediss:// takes ca, cert and key, and \
                                +sentinel takes sentinel_user and sentinel_password");
                }
            }
        }

        let port = if has_sentinels {
            SENTINEL_PORT
        } else {
            REDIS_PORT
        };
        let seeds = hosts
            .split(',')
            .map(|host| Address::parse(host.trim(), port));
        Ok(Self {
            seeds: seeds.collect::<Option<_>>().ok_or(
                "expected HOST or HOST:PORT, or several with commas; an IPv6 address goes in brackets",
            )?,
            login: Login {
                user: bytes(user),
                password: bytes(password),
                database,
            },
            tls,
            sentinels,
        })
    }
}

fn bytes(encoded: &str) -> Option<Vec<u8>> {
    (!encoded.is_empty()).then(|| percent_decode_str(encoded).collect())
}

fn text(encoded: &str) -> Result<String, &'static str> {
    let decoded = percent_decode_str(encoded).decode_utf8();
    decoded.map(Into::into).map_err(|_| "a name is not UTF-8")
}

impl Address {
    fn parse(text: &str, default_port: u16) -> Option<Self> {
        let (host, port) = match text.strip_prefix('[') {
            Some(rest) => rest.split_once(']')?,
            None => text.split_at(text.find(':').unwrap_or(text.len())),
        };
        let port = match port {
            "" => default_port,
            port => port
                .strip_prefix(':')?
                .parse()
                .ok()
                .filter(|port| *port > 0)?,
        };
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte);
        (!host.is_empty() && host.bytes().all(allowed)).then(|| Self {
            host: host.into(),
            port,
        })
    }

    /// A node that the one at this address has named. An empty host means its own.
    pub fn sibling(&self, host: &str, port: u16) -> Self {
        let host = if host.is_empty() { &self.host } else { host };
        Self {
            host: host.into(),
            port,
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seeds(url: &Url) -> Vec<String> {
        url.seeds.iter().map(Address::to_string).collect()
    }

    #[test]
    fn every_part_is_read() {
        let url =
            Url::parse("rediss://app:a/b@c%3F:#@one,[::1]:7000/3?ca=/etc/my%20ca.pem").unwrap();
        assert_eq!(seeds(&url), ["one:6379", "[::1]:7000"]);
        assert_eq!(url.login.user.unwrap(), b"app");
        assert_eq!(url.login.password.unwrap(), b"a/b@c?:#");
        assert_eq!(url.login.database, 3);
        assert_eq!(
            url.tls.unwrap().ca.unwrap(),
            PathBuf::from("/etc/my ca.pem")
        );

        let url = Url::parse("redis+sentinel://:pw@a, b:1/main/2?sentinel_password=s").unwrap();
        assert_eq!(seeds(&url), ["a:26379", "b:1"]);
        assert_eq!((url.login.user, url.login.database), (None, 2));
        let sentinels = url.sentinels.unwrap();
        assert_eq!(sentinels.master, "main");
        assert_eq!(sentinels.login.password.unwrap(), b"s");
    }

    #[test]
    fn a_fault_is_named_and_never_quoted() {
        for (url, cause) in [
            ("redis://hunter2@host", ":PASSWORD@"),
            ("redis://:hunter2?x@host", "%3F"),
            ("redis://user:hunter2", "HOST:PORT"),
            ("redis://:hunter2@", "HOST:PORT"),
            ("redis://host:0", "HOST:PORT"),
            ("redis://::1", "brackets"),
            ("redis://host/hunter2", "database number"),
            ("redis://host?password=hunter2", "unknown option"),
            ("redis://host?ca=ca.pem", "rediss://"),
            ("redis+sentinel://:hunter2@host", "master's name"),
            ("redis+unix://:hunter2@/socket", "scheme"),
        ] {
            let error = Url::parse(url).err().unwrap().to_string();
            assert!(
                error.contains(cause) && !error.contains("hunter2"),
                "{url}: {error}"
            );
        }
    }
}
