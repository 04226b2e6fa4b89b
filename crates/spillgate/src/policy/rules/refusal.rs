//! Requests that no limit can count.

use std::fmt;

use super::Rule;

/// Why a request was turned away without any limit being asked. Nothing was charged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Refusal {
    /// It lacks the key of a rule that has `missing_key = "reject"`.
    MissingKey,
    /// It gives two different values for a key.
    AmbiguousKey,
    /// The cost from a proxy's header, or from the program, is not a whole number up to 10¹².
    BadCost,
    /// A rule needs the client's address, and the peer's is not known.
    NoAddress,
    /// A rule needs a part of the request, and the proxy did not send this header.
    NotDescribed(&'static str),
    /// A rule has this option, which needs the service's answer, and this way in never sees that.
    NoAnswer(&'static str),
}

impl Refusal {
    /// Whether the set-up is wrong, rather than the request.
    pub(crate) fn is_our_fault(self) -> bool {
        matches!(
            self,
            Self::NoAddress | Self::NotDescribed(_) | Self::NoAnswer(_)
        )
    }

    pub(crate) fn explained_for(self, rule: &Rule) -> String {
        match (self, &rule.cost.header) {
            (Self::MissingKey | Self::AmbiguousKey, _)
                if !rule.key.iter().all(|s| s.is_address()) =>
            {
                format!("{self} ({})", rule.key_in_words())
            }
            (Self::BadCost, Some(name)) => format!("{self} (header {name})"),
            (Self::NoAnswer(_), _) => format!("{self} (rule {})", rule.name),
            _ => self.to_string(),
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::MissingKey => f.write_str("the request lacks the key that it is limited by"),
            Self::AmbiguousKey => f.write_str("the request gives two different values for its key"),
            Self::BadCost => f.write_str("the request's cost is not a whole number up to 10^12"),
            Self::NoAddress => f.write_str("the rate limiter cannot learn the client's address"),
            Self::NoAnswer(option) => write!(
                f,
                "a rule has `{option}`, which needs the service's response, and forward-auth never sees that"
            ),
            Self::NotDescribed(header) => {
                write!(
                    f,
                    "the rate limiter's rules need the proxy to send {header}"
                )
            }
        }
    }
}
