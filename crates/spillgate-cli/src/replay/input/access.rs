//! Plain-text access logs: the common and combined formats, Envoy's and AWS ALB's.

use http::header::{REFERER, USER_AGENT};
use memchr::{memchr, memchr_iter, memchr2, memmem};

use super::entry::{Entry, Field, Wanted, address, without_port};
use super::values::{self, COMMON_TIME_BYTES, Cause};

const UNKNOWN: Cause = Cause::Borrowed("not in a known format");

pub struct AccessLog<'a> {
    wanted: &'a Wanted,
    referer: Option<Field>,
    user_agent: Option<Field>,
    /// Most lines have the time of the line before.
    last_time: Option<([u8; COMMON_TIME_BYTES], u64)>,
}

impl<'a> AccessLog<'a> {
    pub fn new(wanted: &'a Wanted) -> Self {
        Self {
            wanted,
            referer: wanted.header(&REFERER),
            user_agent: wanted.header(&USER_AGENT),
            last_time: None,
        }
    }

    /// Some lines are read to their end whatever is wanted, to notice a proxy in front of the server.
    #[inline]
    pub fn read(&mut self, line: &[u8], number: u32, entry: &mut Entry) -> Result<(), Cause> {
        match line {
            [b'[', _, _, _, _, b'-', rest @ ..] if !rest.is_empty() => self.envoy(line, entry),
            [b'h' | b'g' | b'w', ..] if is_alb(line) => self.alb(line, entry),
            _ => self.common(line, self.wanted.details || number % 128 == 1, entry),
        }
    }

    /// `[vhost] client ident user [time] "request" status bytes ["referer" "agent" ["forwarded"]]`
    #[inline]
    fn common(&mut self, line: &[u8], to_end: bool, entry: &mut Entry) -> Result<(), Cause> {
        let found = memchr_iter(b'[', line).find_map(|open| {
            let (time, rest) = line[open + 1..].split_first_chunk::<COMMON_TIME_BYTES>()?;
            Some((&line[..open], time, rest.strip_prefix(b"] ")?))
        });
        let (head, time, rest) = found.ok_or(UNKNOWN)?;
        entry.time = match &self.last_time {
            Some((text, micros)) if text == time => *micros,
            _ => self.last_time.insert((*time, values::time(time)?)).1,
        };
        match head.strip_suffix(b" - - ") {
            Some(client) if is_bare_name(client) => entry.set(Field::Client, client),
            _ => read_head(head, entry)?,
        }
        if to_end {
            let mut quoted = Quoted(rest);
            entry.set_request_line(quoted.next().unwrap_or_default());
            for field in [self.referer, self.user_agent] {
                if let (Some(value), Some(field)) = (quoted.next(), field) {
                    entry.set(field, value);
                }
            }
            // nginx's packaged format goes straight on with X-Forwarded-For.
            if quoted.0.starts_with(b" \"") && entry.get(Field::ForwardedFor).is_empty() {
                entry.set(Field::ForwardedFor, quoted.next().unwrap_or_default());
            }
        }
        Ok(())
    }

    /// `[time] "request" … "forwarded" "agent" "id" "authority" "upstream"`, to which Istio adds
    /// `cluster upstream-local downstream-local downstream-remote …`.
    fn envoy(&self, line: &[u8], entry: &mut Entry) -> Result<(), Cause> {
        let close = memchr(b']', line).ok_or(UNKNOWN)?;
        let mut quoted = Quoted(&line[close..]);
        let request = quoted.next().ok_or(UNKNOWN)?;
        // Versions differ in how many fields come before these five.
        let mut last = [None; 5];
        for value in quoted.by_ref() {
            last.rotate_left(1);
            last[4] = Some(value);
        }
        let [Some(forwarded), Some(agent), _, Some(authority), _] = last else {
            return Err(UNKNOWN);
        };
        entry.time = values::time(&line[1..close])?;
        entry.set_clients(match forwarded {
            b"-" => words(quoted.0).nth(3).unwrap_or_default(),
            _ => forwarded,
        });
        self.set_details(entry, request, agent);
        entry.set(Field::Host, authority);
        Ok(())
    }

    /// `type time balancer client:port … "request" "agent" …`
    fn alb(&self, line: &[u8], entry: &mut Entry) -> Result<(), Cause> {
        let (mut words, mut quoted) = (words(line), Quoted(line));
        let (time, client) = (words.nth(1).ok_or(UNKNOWN)?, words.nth(1).ok_or(UNKNOWN)?);
        let request = quoted.next().ok_or(UNKNOWN)?;
        entry.time = values::time(time)?;
        // The port is always there, even after an IPv6 address without brackets.
        let bare = client
            .iter()
            .rposition(|&b| b == b':')
            .map(|colon| &client[..colon]);
        let bare = bare.filter(|bare| !bare.starts_with(b"["));
        entry.set(Field::Client, bare.unwrap_or_else(|| without_port(client)));
        self.set_details(entry, request, quoted.next().unwrap_or_default());
        Ok(())
    }

    fn set_details(&self, entry: &mut Entry, request: &[u8], agent: &[u8]) {
        if self.wanted.details {
            entry.set_request_line(request);
        }
        if let Some(field) = self.user_agent {
            entry.set(field, agent);
        }
    }
}

/// An IPv4 address or a host name, with nothing to take off it.
#[inline]
fn is_bare_name(text: &[u8]) -> bool {
    (text.iter()).fold(true, |is_bare, &byte| {
        is_bare & byte.is_ascii_graphic() & (byte != b':')
    })
}

fn is_alb(line: &[u8]) -> bool {
    let kinds = ["http ", "https ", "h2 ", "grpcs ", "ws ", "wss "];
    let rest = kinds
        .iter()
        .find_map(|kind| line.strip_prefix(kind.as_bytes()));
    rest.is_some_and(|rest| rest.get(10) == Some(&b'T'))
}

/// Reads what comes before the time: perhaps a virtual host, perhaps forwarded addresses, the
/// client, the ident (nearly always `-`) and a user name, which may have spaces in it.
fn read_head(head: &[u8], entry: &mut Entry) -> Result<(), Cause> {
    let names = match memmem::find(head, b" - ") {
        Some(ident) => &head[..ident],
        None => (head.trim_ascii().rsplitn(3, |&b| b == b' ').nth(2)).ok_or(UNKNOWN)?,
    };
    if !names.iter().all(|byte| matches!(byte, b' '..=b'~')) {
        return Err("the client is neither an address nor a host name".into());
    }
    let mut names = (names.split(|b| b" ,\"".contains(b))).filter(|name| !name.is_empty());
    entry.set(
        Field::Client,
        without_port(names.next_back().ok_or(UNKNOWN)?),
    );
    let mut names = names.peekable();
    if let Some(host) = names.next_if(|name| address(name).is_none()) {
        entry.set(Field::Host, host);
    }
    if names.peek().is_some() {
        entry.set(Field::ForwardedFor, &names.collect::<Vec<_>>().join(&b','));
    }
    Ok(())
}

fn words(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|&b| b == b' ').filter(|word| !word.is_empty())
}

/// The quoted fields in what is left of a line. Escapes are kept as they are.
struct Quoted<'a>(&'a [u8]);

impl<'a> Iterator for Quoted<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        let text = &self.0[memchr(b'"', self.0)? + 1..];
        let mut at = 0;
        loop {
            at += memchr2(b'"', b'\\', text.get(at..)?)?;
            // Envoy escapes nothing, so only a quote that ends a word ends a field.
            match &text[at..] {
                [b'"'] | [b'"', b' ', ..] => break,
                [b'"', ..] => at += 1,
                _ => at += 2,
            }
        }
        self.0 = &text[at + 1..];
        Some(&text[..at])
    }
}
