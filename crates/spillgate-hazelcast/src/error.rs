//! What became of a call that failed.

use std::fmt;
use std::sync::Arc;

/// A failed call. `Display` names the cause.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
}

/// Whether a failed call ran, and whether to try again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The call was not sent: no member is reachable, or too many calls wait. It is safe to repeat.
    NotRun,
    /// The call did not run, and repeating it is of no use until the cause is mended.
    Refused(Refusal),
    /// The call may have run. Repeating it may apply it twice.
    Unknown,
}

/// Why a call was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Refusal {
    /// The cluster has another name, or wants credentials.
    ClusterName,
    /// A member has no factory with the processor's factory id: its jar is missing.
    MissingFactory,
    /// A member does not know the processor's class id or format: its jar is of another version.
    UnreadableProcessor,
    /// Something else, such as split-brain protection, overload or an oversized request.
    Other,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self {
            kind,
            message: message.to_string().into(),
        }
    }

    pub(crate) fn with_kind(&self, kind: ErrorKind) -> Self {
        Self {
            kind,
            message: self.message.clone(),
        }
    }

    /// Whether the call ran, and whether to try again.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
