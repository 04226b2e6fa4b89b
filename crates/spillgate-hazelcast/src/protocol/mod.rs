//! Hazelcast's Open Binary Client Protocol 2.x, without I/O.

pub(crate) mod data;
pub(crate) mod frame;
pub(crate) mod reply;
pub(crate) mod request;
#[cfg(test)]
pub(crate) mod tests;

use std::fmt;

use crate::{Error, ErrorKind};

/// A member's UUID as it is on the wire. It changes when the member restarts.
pub(crate) type MemberId = [u8; 16];

/// Bytes that no member would send, and what is wrong with them.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Malformed(&'static str);

impl fmt::Display for Malformed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "not a valid Hazelcast reply: {}", self.0)
    }
}

impl From<Malformed> for Error {
    fn from(malformed: Malformed) -> Self {
        Error::new(ErrorKind::Unknown, malformed)
    }
}
