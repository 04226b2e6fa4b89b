//! One request as a log tells it, whatever the format, and the names that logs give its parts.

use std::net::IpAddr;

use http::HeaderName;
use memchr::{memchr, memrchr};

use super::values::{self, Cause};

/// A part of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    Time,
    Key,
    Cost,
    Client,
    /// The other end of the connection, where a log also names the client behind it.
    Peer,
    ForwardedFor,
    Method,
    Target,
    Query,
    Host,
    /// `GET /path HTTP/1.1`, where a log does not split it.
    RequestLine,
    /// The logger or the message, where a server writes about itself among its requests.
    Message,
    /// One of [`Wanted::headers`].
    Header(usize),
}

impl Field {
    pub const fn index(self) -> usize {
        match self {
            Self::Time => 0,
            Self::Key => 1,
            Self::Cost => 2,
            Self::Client => 3,
            Self::Peer => 4,
            Self::ForwardedFor => 5,
            Self::Method => 6,
            Self::Target => 7,
            Self::Query => 8,
            Self::Host => 9,
            Self::RequestLine => 10,
            Self::Message => 11,
            Self::Header(index) => 12 + index,
        }
    }
}

/// Column and JSON names, best first: plain ones, then Caddy's, Traefik's and nginx's.
pub const TIME_NAMES: &str =
    "startutc msec time timestamp ts @timestamp time_iso8601 time_local start_time datetime date";
const CLIENT_NAMES: &str = "client client_ip ip request.client_ip request.remote_ip \
    request.remote_addr clienthost clientaddr remote_addr remote_ip downstream_remote_address";
const DETAIL_NAMES: [(Field, &str); 6] = [
    (Field::Peer, "request.remote_ip"),
    (
        Field::Method,
        "method request.method requestmethod request_method",
    ),
    (
        Field::Target,
        "request_uri request.uri requestpath path uri url",
    ),
    (Field::Query, "query query_string args"),
    (
        Field::Host,
        "host request.host requesthost http_host vhost authority",
    ),
    (Field::RequestLine, "request"),
];

/// What to take from each line. Whatever the policy does not read is skipped, for speed.
#[derive(Default)]
pub struct Wanted {
    /// The names given by `--time`, `--key` and `--cost`.
    pub time: Option<String>,
    pub key: Option<String>,
    pub cost: Option<String>,
    /// Whether anything but the client matters.
    pub details: bool,
    pub headers: Vec<HeaderName>,
}

impl Wanted {
    /// The fields that were named on the command line, each with its flag.
    pub fn named(&self) -> impl Iterator<Item = (Field, &'static str, &str)> {
        let flags = [
            (Field::Time, "--time", &self.time),
            (Field::Key, "--key", &self.key),
            (Field::Cost, "--cost", &self.cost),
        ];
        (flags.into_iter()).filter_map(|(field, flag, name)| Some((field, flag, name.as_deref()?)))
    }

    /// Each name that a field may go by, as [`plain_name`] spells it. Earlier names are better.
    pub fn names(&self) -> Vec<(Field, String)> {
        let given = |(field, _, name)| (field, plain_name(name));
        let mut names = Vec::from_iter(self.named().map(given));
        let header_names = |name: &str| {
            let name = plain_name(name);
            let prefixes = ["request.headers.", "request_", "http_", "headers.", ""];
            prefixes.map(|prefix| format!("{prefix}{name}")).join(" ")
        };
        let mut add = |field, usual: &str| {
            if self.named().all(|(named, ..)| named != field) {
                names.extend(usual.split_whitespace().map(|name| (field, name.into())));
            }
        };
        add(Field::Time, TIME_NAMES);
        add(Field::Key, "key");
        add(Field::Cost, "cost");
        add(Field::Client, CLIENT_NAMES);
        add(Field::Message, "logger msg");
        add(Field::ForwardedFor, &header_names("x-forwarded-for"));
        if self.details {
            for (field, usual) in DETAIL_NAMES {
                add(field, usual);
            }
            for (index, header) in self.headers.iter().enumerate() {
                add(Field::Header(index), &header_names(header.as_str()));
            }
        }
        names
    }

    pub fn header(&self, name: &HeaderName) -> Option<Field> {
        let position = self.headers.iter().position(|own| own == name);
        position.map(Field::Header)
    }
}

/// `X-Api-Key`, `x_api_key` and ` X API key` are one name.
pub fn plain_name(name: &str) -> String {
    let mut plain = String::new();
    push_plain_name(&mut plain, name);
    plain
}

pub fn push_plain_name(out: &mut String, name: &str) {
    out.extend(name.trim().chars().map(|c| match c {
        '-' | ' ' => '_',
        _ => c.to_ascii_lowercase(),
    }));
}

/// The request on the line just read. One is reused for every line.
pub struct Entry {
    /// Microseconds since the Unix epoch.
    pub time: u64,
    pub cost: Option<u64>,
    /// By [`Field::index`]. Empty is absent.
    fields: Vec<Vec<u8>>,
    /// Whether any line so far had each field.
    pub seen: Vec<bool>,
    /// Whether a field other than the client is set, so that the usual line has little to clear.
    has_more: bool,
}

impl Entry {
    pub fn new(wanted: &Wanted) -> Self {
        let count = Field::Header(wanted.headers.len()).index();
        Self {
            time: 0,
            cost: None,
            fields: vec![Vec::new(); count],
            seen: vec![false; count],
            has_more: false,
        }
    }

    #[inline]
    pub fn clear(&mut self) {
        self.cost = None;
        self.fields[Field::Client.index()].clear();
        if std::mem::take(&mut self.has_more) {
            self.fields.iter_mut().for_each(Vec::clear);
        }
    }

    pub fn get(&self, field: Field) -> &[u8] {
        &self.fields[field.index()]
    }

    /// Logs write `-` for what is absent, and `REDACTED` for what they will not tell.
    #[inline]
    pub fn set(&mut self, field: Field, value: &[u8]) {
        if !matches!(value, b"" | b"-" | b"REDACTED") {
            let own = &mut self.fields[field.index()];
            own.clear();
            own.extend_from_slice(value);
            self.seen[field.index()] = true;
            self.has_more |= field != Field::Client;
        }
    }

    /// Takes a list such as `client, proxy, peer`. As on a server, the last is the client unless
    /// it is a trusted proxy.
    pub fn set_clients(&mut self, list: &[u8]) {
        let (earlier, last) = match memrchr(b',', list) {
            Some(comma) => (&list[..comma], &list[comma + 1..]),
            None => (&[][..], list),
        };
        self.set(Field::ForwardedFor, earlier.trim_ascii());
        self.set(Field::Client, without_port(last.trim_ascii()));
    }

    pub fn set_request_line(&mut self, line: &[u8]) {
        let mut words = line.split(|&b| b == b' ').filter(|word| !word.is_empty());
        if let (Some(method), Some(target)) = (words.next(), words.next()) {
            self.set(Field::Method, method);
            self.set(Field::Target, target);
            self.seen[Field::Host.index()] |= target.starts_with(b"http");
        }
    }

    /// Interprets the fields of a CSV row or a JSON object, once all are set.
    pub fn complete(&mut self, wanted: &Wanted) -> Result<(), Cause> {
        if self.get(Field::Time).is_empty() {
            return Err(match &wanted.time {
                Some(name) => format!("no time in {name:?}").into(),
                None => "no time (if it goes by another name, give --time NAME)".into(),
            });
        }
        self.time = values::time(self.get(Field::Time))?;
        match (self.get(Field::Cost), &wanted.cost) {
            ([], Some(name)) => return Err(format!("no cost in {name:?}").into()),
            ([], None) => {}
            (text, _) => self.cost = Some(values::cost(text)?),
        }
        self.reread(Field::Client, Self::set_clients);
        if self.get(Field::Target).is_empty() {
            self.reread(Field::RequestLine, Self::set_request_line);
        }
        self.reread(Field::Query, |entry, query| {
            let target = &mut entry.fields[Field::Target.index()];
            if !target.contains(&b'?') {
                target.push(b'?');
                target.extend_from_slice(query.strip_prefix(b"?").unwrap_or(query));
            }
        });
        // Caddy tells of a failed request twice.
        if self.get(Field::Message).starts_with(b"http.log.error") {
            return Err("an error report, not an access entry".into());
        }
        if self.get(Field::Key).is_empty() && self.get(Field::Client).is_empty() {
            if let Some(name) = &wanted.key {
                return Err(format!("no key in {name:?}").into());
            }
            if !self.get(Field::Message).is_empty() {
                return Err("a message from the server, not a request".into());
            }
        }
        Ok(())
    }

    fn reread(&mut self, field: Field, read: impl FnOnce(&mut Self, &[u8])) {
        if !self.get(field).is_empty() {
            let text = std::mem::take(&mut self.fields[field.index()]);
            read(self, &text);
        }
    }
}

/// Drops the port of `192.0.2.1:80` and of `[2001:db8::1]:80`.
pub fn without_port(text: &[u8]) -> &[u8] {
    let bare = match text {
        [b'[', rest @ ..] => memchr(b']', rest).map(|end| &rest[..end]),
        _ => (memrchr(b':', text).map(|colon| &text[..colon])).filter(|bare| bare.contains(&b'.')),
    };
    bare.filter(|bare| address(bare).is_some()).unwrap_or(text)
}

pub fn address(text: &[u8]) -> Option<IpAddr> {
    str::from_utf8(text).ok()?.parse().ok()
}
