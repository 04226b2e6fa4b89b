//! The outage policies.

use std::fmt;
use std::str::FromStr;

use crate::Error;
use crate::limit::choose;

/// What a node does while its shared store is away. Such decisions are
/// [degraded](crate::Decision::is_degraded).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnStoreError {
    /// Enforce the whole limit on this node alone, going on from the usage, bans and pauses that it
    /// last saw. What it admits is charged to the store once that answers again.
    #[default]
    Local,
    /// As `Local`, but admit at most this percentage of each limit, from 1 to 100, rounded up to whole
    /// units. It is written `share:25%`; plain `share` is 10%.
    Share(u8),
    /// Admit everything.
    Allow,
    /// Reject everything, with a retry time of one second.
    Deny,
}

impl fmt::Display for OnStoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local => f.pad("local"),
            Self::Share(percent) => f.pad(&format!("share:{percent}%")),
            Self::Allow => f.pad("allow"),
            Self::Deny => f.pad("deny"),
        }
    }
}

impl FromStr for OnStoreError {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (name, share) = text.split_once(':').unzip();
        let names = ["local", "share", "allow", "deny"];
        match (
            choose("outage policy", name.unwrap_or(text), &names)?,
            share,
        ) {
            ("share", None) => Ok(Self::Share(10)),
            ("share", Some(share)) => {
                let percent = share.trim().strip_suffix('%');
                let percent = percent.and_then(|number| number.trim().parse().ok());
                Self::Share(percent.unwrap_or(0)).validated()
            }
            (name, Some(_)) => Err(Error::invalid(format!("{name} takes no percentage"))),
            ("allow", None) => Ok(Self::Allow),
            ("deny", None) => Ok(Self::Deny),
            (_, None) => Ok(Self::Local),
        }
    }
}

impl OnStoreError {
    pub(in crate::store::shared) fn validated(self) -> Result<Self, Error> {
        match self {
            Self::Share(0 | 101..) => Err(Error::invalid(
                "a share is a whole percentage from 1 to 100, as in share:25%",
            )),
            _ => Ok(self),
        }
    }
}
