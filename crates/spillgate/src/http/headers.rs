//! `RateLimit`, `RateLimit-Policy`, `Retry-After` and `X-RateLimit-*`.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use http::header::{HeaderMap, HeaderName, HeaderValue, RETRY_AFTER};
use smallvec::SmallVec;

use crate::limit::choose;
use crate::{Decision, Error, Rate};

const RATE_LIMIT: HeaderName = HeaderName::from_static("ratelimit");
const RATE_LIMIT_POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const LEGACY: [HeaderName; 3] = [
    HeaderName::from_static("x-ratelimit-limit"),
    HeaderName::from_static("x-ratelimit-remaining"),
    HeaderName::from_static("x-ratelimit-reset"),
];

/// Which rate-limit headers answers carry. A rejection has `Retry-After` under every style.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum HeaderStyle {
    /// `RateLimit` and `RateLimit-Policy`, from the IETF draft.
    #[default]
    Standard,
    /// `X-RateLimit-Limit`, `-Remaining` and `-Reset` (in seconds from now).
    Legacy,
    /// Both sets.
    Both,
    /// Neither set.
    None,
}

impl FromStr for HeaderStyle {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let styles = [Self::Standard, Self::Legacy, Self::Both, Self::None];
        choose("style of headers", text, &styles)
    }
}

impl fmt::Display for HeaderStyle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Standard => "standard",
            Self::Legacy => "legacy",
            Self::Both => "both",
            Self::None => "none",
        })
    }
}

/// The headers that report one verdict, ready to go on a response.
#[derive(Clone, Debug, Default)]
pub struct RateLimitHeaders {
    /// `RateLimit` and `RateLimit-Policy`.
    pub(crate) standard: Option<(HeaderValue, HeaderValue)>,
    pub(crate) legacy: Option<[u64; 3]>,
    pub(crate) retry_after: Option<Duration>,
}

impl RateLimitHeaders {
    /// Adds them to `headers`.
    ///
    /// The standard headers are lists, so what another limiter has put there stays beside ours.
    /// Its `X-RateLimit-*` headers, which hold one value, stay in place of ours.
    #[inline]
    pub fn apply(self, headers: &mut HeaderMap) {
        if let Some((state, policy)) = self.standard {
            headers.append(RATE_LIMIT, state);
            headers.append(RATE_LIMIT_POLICY, policy);
        }
        if let Some(numbers) = self.legacy {
            for (name, number) in LEGACY.into_iter().zip(numbers) {
                headers.entry(name).or_insert_with(|| number.into());
            }
        }
        if let Some(wait) = self.retry_after {
            headers.insert(RETRY_AFTER, whole_seconds(wait).max(1).into());
        }
    }
}

/// Rounds up, so that a client that waits this long is not early.
#[inline]
pub(crate) fn whole_seconds(time: Duration) -> u64 {
    time.as_secs() + u64::from(time.subsec_nanos() > 0)
}

/// One limit in `RateLimit-Policy`. The window must be whole seconds, so any other period is
/// stretched, and the quota with it.
pub(crate) fn policy_item(label: &str, rate: Rate) -> String {
    // The largest integer in a structured field.
    const MOST: u128 = 999_999_999_999_999;
    let window = whole_seconds(rate.period());
    let quota =
        u128::from(rate.count()) * u128::from(window) * 1_000_000 / rate.period().as_micros();
    format!("{label};q={};w={window}", quota.min(MOST))
}

pub(crate) fn join<'a>(items: impl Iterator<Item = &'a str>) -> HeaderValue {
    let mut list = List::default();
    for item in items {
        list.start_item(item);
    }
    list.finish()
}

/// The value of a list header, built on the stack.
#[derive(Default)]
pub(crate) struct List(SmallVec<[u8; 128]>);

impl List {
    #[inline]
    fn start_item(&mut self, text: &str) {
        if !self.0.is_empty() {
            self.0.extend_from_slice(b", ");
        }
        self.0.extend_from_slice(text.as_bytes());
    }

    /// Adds one limit to `RateLimit`. Draft 12 renamed `r` and `t` to `a` and `w`. Readers skip
    /// what they do not know, so sending both serves old and new.
    #[inline]
    pub(crate) fn push_state(&mut self, label: &str, decision: &Decision) {
        let (mut first, mut second) = (itoa::Buffer::new(), itoa::Buffer::new());
        let available = first.format(decision.remaining());
        let window = second.format(whole_seconds(decision.next_unit_after()));
        self.start_item(label);
        for piece in [
            ";a=", available, ";w=", window, ";r=", available, ";t=", window,
        ] {
            self.0.extend_from_slice(piece.as_bytes());
        }
    }

    #[inline]
    pub(crate) fn finish(&self) -> HeaderValue {
        HeaderValue::from_bytes(&self.0).expect("rule names are printable ASCII")
    }
}
