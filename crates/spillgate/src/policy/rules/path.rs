//! Paths in normal form, and the patterns that match them.
//!
//! Services disagree on what separates segments, on when `;parameters` are dropped, and on what
//! `..` removes. Choosing one answer would let a client walk around a rule that guards a service
//! with another, so an odd path has several *readings*, and meets the rules of each.

use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode;
use smallvec::SmallVec;

use crate::Error;
use crate::web::request::before;

/// The readings of one path, the most thoroughly normalised first. Each is decoded and in lower
/// case; empty segments carry no meaning.
pub(crate) enum Readings<'a> {
    /// The path was already in normal form, as nearly all are.
    Plain(&'a [u8]),
    Rewritten(Vec<Vec<u8>>),
}

impl<'a> Readings<'a> {
    #[inline]
    pub(crate) fn of(path: &'a [u8]) -> Self {
        const IS_ODD: [bool; 256] = {
            let (mut table, mut byte) = ([false; 256], 0);
            while byte < 128 {
                table[byte as usize] = matches!(byte, b'%' | b'\\' | b';' | b'.' | b'A'..=b'Z');
                byte += 1;
            }
            table
        };
        let is_odd = |byte: u8| IS_ODD[usize::from(byte)];
        if path
            .iter()
            .fold(path.starts_with(b"//"), |found, &b| found | is_odd(b))
        {
            Self::of_odd(path)
        } else {
            Self::Plain(path)
        }
    }

    #[cold]
    fn of_odd(path: &'a [u8]) -> Self {
        let is_ambiguous = path.iter().any(|b| matches!(b, b'%' | b'\\' | b';'))
            || path.starts_with(b"//")
            || segments(path).any(|segment| matches!(segment, b"." | b".."));
        if !is_ambiguous {
            return if path.iter().any(u8::is_ascii_uppercase) {
                Self::Rewritten(vec![path.to_ascii_lowercase()])
            } else {
                Self::Plain(path)
            };
        }
        // Servlet containers drop parameters before they decode.
        let bare = path.contains(&b';').then(|| {
            let parts = path.split(|&b| b == b'/').map(|part| before(b';', part));
            parts.collect::<Vec<_>>().join(&b'/')
        });
        let spellings = [bare.as_deref(), Some(path), without_host(path)];
        type Split = fn(&[u8]) -> Vec<u8>;
        let splits: [Split; 3] = [
            split_loosely,
            |path| split_at(b"/", path),
            |path| split_at(b"/\\", path),
        ];
        let mut readings = Vec::new();
        for split in &splits[..if path.contains(&b'\\') { 3 } else { 2 }] {
            for split in spellings.into_iter().flatten().map(split) {
                let with_empty = split.split(|&b| b == b'/');
                for reading in [
                    resolve_dots(segments(&split)),
                    resolve_dots(with_empty),
                    join(segments(&split)),
                ] {
                    if !readings.contains(&reading) {
                        readings.push(reading);
                    }
                }
            }
        }
        Self::Rewritten(readings)
    }

    #[inline]
    pub(crate) fn get(&self, index: usize) -> Option<&[u8]> {
        match self {
            Self::Plain(path) => (index == 0).then_some(path),
            Self::Rewritten(readings) => readings.get(index).map(Vec::as_slice),
        }
    }

    /// Whether the path has a `..`, which no honest client sends.
    #[inline]
    pub(crate) fn climbs(&self) -> bool {
        let climbs = |path: &Vec<u8>| segments(path).any(|segment| segment == b"..");
        matches!(self, Self::Rewritten(readings) if readings.iter().any(climbs))
    }

    #[inline]
    pub(crate) fn iter(&self) -> impl Iterator<Item = &[u8]> {
        (0..).map_while(|index| self.get(index))
    }
}

/// Escaped slashes and backslashes separate segments, and `;parameters` are dropped.
fn split_loosely(path: &[u8]) -> Vec<u8> {
    let decoded: Vec<u8> = percent_decode(path)
        .map(|b| b.to_ascii_lowercase())
        .collect();
    let parts = decoded.split(|b| matches!(b, b'/' | b'\\'));
    Vec::from_iter(parts.map(|part| before(b';', part))).join(&b'/')
}

/// Only these bytes separate segments, and only unescaped.
fn split_at(separators: &[u8], path: &[u8]) -> Vec<u8> {
    let parts = path.split(|b| separators.contains(b));
    Vec::from_iter(parts.map(decode_segment)).join(&b'/')
}

/// What follows the first segment of `//a/b`, which a URL parser takes for a host.
fn without_host(path: &[u8]) -> Option<&[u8]> {
    let is_slash = |b: &u8| matches!(b, b'/' | b'\\');
    let host = path
        .iter()
        .position(|b| !is_slash(b))
        .filter(|&slashes| slashes >= 2)?;
    let end = path[host..].iter().position(is_slash);
    Some(end.map_or(&[], |end| &path[host + end..]))
}

fn decode_segment(segment: &[u8]) -> Vec<u8> {
    let mut decoded = Vec::with_capacity(segment.len());
    for byte in percent_decode(segment) {
        match byte {
            b'/' => decoded.extend_from_slice(b"%2f"),
            _ => decoded.push(byte.to_ascii_lowercase()),
        }
    }
    decoded
}

fn resolve_dots<'a>(segments: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut kept = SmallVec::<[&[u8]; 16]>::new();
    for segment in segments {
        match segment {
            b"." => {}
            b".." => drop(kept.pop()),
            _ => kept.push(segment),
        }
    }
    join(kept)
}

fn join<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut path = Vec::new();
    for part in parts.into_iter().filter(|part| !part.is_empty()) {
        path.push(b'/');
        path.extend_from_slice(part);
    }
    path
}

#[inline]
pub(crate) fn segments(path: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    path.split(|&b| b == b'/').filter(|part| !part.is_empty())
}

/// A path that a rule matches, such as `/users/{id}`.
#[derive(Clone, Debug)]
pub(crate) struct Pattern {
    written: String,
    pub(crate) segments: Vec<Segment>,
    /// Whether longer paths match too.
    pub(crate) is_prefix: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Segment {
    Literal(Vec<u8>),
    Parameter(String),
}

impl Pattern {
    /// Matching recurses once per segment.
    const MOST_SEGMENTS: usize = 64;

    pub(crate) fn into_prefix(mut self) -> Self {
        self.is_prefix = true;
        self
    }

    /// Which segment is the parameter `name`.
    pub(crate) fn position_of(&self, name: &str) -> Option<usize> {
        let is_it = |segment: &Segment| matches!(segment, Segment::Parameter(own) if own == name);
        self.segments.iter().position(is_it)
    }

    pub(crate) fn matches(&self, reading: &[u8]) -> bool {
        let mut sent = segments(reading);
        let all_agree = self.segments.iter().all(|own| match (own, sent.next()) {
            (Segment::Literal(own), Some(sent)) => own == sent,
            (_, sent) => sent.is_some(),
        });
        all_agree && (self.is_prefix || sent.next().is_none())
    }

    /// Whether some path matches both patterns.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let reaches = |short: &Self, long: &Self| {
            short.is_prefix || short.segments.len() >= long.segments.len()
        };
        let agree = |pair: (&Segment, &Segment)| !matches!(pair, (Segment::Literal(a), Segment::Literal(b)) if a != b);
        reaches(self, other)
            && reaches(other, self)
            && self.segments.iter().zip(&other.segments).all(agree)
    }
}

impl FromStr for Pattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let fail = |cause: &str| Error::invalid(format!("{text:?} {cause}"));
        if text.contains("://") {
            return Err(fail("is a URL: give its `host` and its `path` apart"));
        }
        if !text.starts_with('/') {
            return Err(fail("must start with `/`"));
        }
        if text.contains(['?', '#']) {
            return Err(fail("has a query or fragment, which is no part of a path"));
        }
        if text.contains('*') || text.ends_with('$') {
            return Err(fail(
                "has a wildcard: write `{name}` for any one segment, and use `path_prefix` for everything below a path",
            ));
        }
        let mut pattern = Self {
            written: text.to_owned(),
            segments: Vec::new(),
            is_prefix: false,
        };
        let is_name = |name: &str| {
            let is_allowed = |b: u8| b.is_ascii_alphanumeric() || matches!(b, b'_' | b'-');
            !name.is_empty() && name.bytes().all(is_allowed)
        };
        for part in text.split('/').filter(|part| !part.is_empty()) {
            let braced = part.strip_prefix('{').and_then(|p| p.strip_suffix('}'));
            let foreign = part.strip_prefix([':', '<']);
            let segment = match (braced, foreign) {
                (Some(name), _) if pattern.position_of(name).is_some() => {
                    return Err(fail(&format!("names the parameter `{name}` twice")));
                }
                (Some(name), _) if is_name(name) => Segment::Parameter(name.to_owned()),
                (_, Some(name)) => {
                    let name = name.trim_end_matches('>');
                    return Err(fail(&format!("has `{part}`: write `{{{name}}}`")));
                }
                _ if part.contains(['{', '}']) => {
                    return Err(fail(&format!(
                        "has `{part}`: a parameter is a whole segment, such as `{{id}}`"
                    )));
                }
                _ if matches!(part, "." | "..") => return Err(fail("has a `.` or `..` segment")),
                _ => Segment::Literal(decode_segment(part.as_bytes())),
            };
            pattern.segments.push(segment);
            if pattern.segments.len() > Self::MOST_SEGMENTS {
                let most = Self::MOST_SEGMENTS;
                return Err(fail(&format!("has more than {most} segments")));
            }
        }
        Ok(pattern)
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let below = if self.is_prefix { " and below" } else { "" };
        write!(f, "{}{below}", self.written)
    }
}
