//! `RateLimit`, `RateLimit-Policy`, `Retry-After` and `X-RateLimit-*`.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use http::header::{HeaderMap, HeaderName, HeaderValue, RETRY_AFTER};
use smallvec::SmallVec;

use crate::limit::choose;
use crate::{Decision, Error, Limit};

pub(crate) const RATE_LIMIT: HeaderName = HeaderName::from_static("ratelimit");
pub(crate) const RATE_LIMIT_POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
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
    pub(crate) legacy: Option<Box<[u64; 3]>>,
    pub(crate) retry_after: Option<Duration>,
}

impl RateLimitHeaders {
    /// The standard headers for a decision of the limiter that has this `name` and `limit`. A name
    /// that could not be a rule's is shown as `default`.
    pub fn from_decision(decision: &Decision, name: &str, limit: Limit) -> Self {
        let label = label(name);
        let state = value(StateItem::new(&label, decision).as_ref());
        Self {
            standard: Some((state, policy_item(&label, &limit))),
            legacy: None,
            retry_after: decision.retry_after().filter(|wait| !wait.is_zero()),
        }
    }

    /// Adds them to `headers`.
    ///
    /// The standard headers are lists, so what another limiter has put there stays beside ours.
    /// `X-RateLimit-*` can tell of only one limit: the one that has less left, or else ours.
    #[inline(always)]
    pub fn apply(self, headers: &mut HeaderMap) {
        if let Some((state, policy)) = self.standard {
            headers.append(RATE_LIMIT_POLICY, policy);
            headers.append(RATE_LIMIT, state);
        }
        if let Some(numbers) = self.legacy
            && !has_less_left(headers, numbers[1])
        {
            for (name, number) in LEGACY.into_iter().zip(*numbers) {
                headers.insert(name, number.into());
            }
        }
        if let Some(wait) = self.retry_after {
            headers.insert(RETRY_AFTER, whole_seconds(wait).max(1).into());
        }
    }
}

/// Names go into headers, metrics and stores, so they keep to characters that are safe in all.
pub(crate) fn is_fit_name(name: &str) -> bool {
    let is_allowed = |b: u8| b.is_ascii_alphanumeric() || b"-_.: ".contains(&b);
    (1..=64).contains(&name.len()) && name.bytes().all(is_allowed)
}

/// What answers call a limiter, whose own name can be any text.
pub(crate) fn shown_name(name: &str) -> &str {
    if is_fit_name(name) { name } else { "default" }
}

pub(super) fn label(name: &str) -> String {
    format!("\"{}\"", shown_name(name))
}

/// Whether another limiter's `X-RateLimit-Remaining` is below `ours`.
fn has_less_left(headers: &HeaderMap, ours: u64) -> bool {
    let [_, remaining, _] = LEGACY;
    let theirs = headers.get(remaining).and_then(|it| it.to_str().ok());
    theirs.is_some_and(|text| text.parse().is_ok_and(|theirs: u64| theirs < ours))
}

/// Rounds up, so that a client that waits this long is not early.
#[inline]
pub(crate) fn whole_seconds(time: Duration) -> u64 {
    time.as_secs() + u64::from(time.subsec_nanos() > 0)
}

/// One limit in `RateLimit-Policy`. The window must be whole seconds, so any other period is
/// stretched, and the quota with it.
pub(crate) fn policy_item(label: &str, limit: &Limit) -> HeaderValue {
    // The name of a limit in Envoy's files can be any text, but it is never put in a header.
    let item = HeaderValue::try_from(policy_text(label, limit));
    item.unwrap_or(HeaderValue::from_static(""))
}

fn policy_text(label: &str, limit: &Limit) -> String {
    let rate = limit.rate();
    if limit.is_concurrency() {
        return format!("{label};q={};qu=\"concurrent-requests\"", rate.count());
    }
    // Months and years differ in length.
    if limit.season().is_some_and(|it| !it.has_fixed_days()) {
        return format!("{label};q={}", rate.count());
    }
    // The largest integer in a structured field.
    const MOST: u128 = 999_999_999_999_999;
    let window = whole_seconds(rate.period());
    let quota =
        u128::from(rate.count()) * u128::from(window) * 1_000_000 / rate.period().as_micros();
    format!("{label};q={};w={window}", quota.min(MOST))
}

/// The value of a list header.
pub(crate) fn join(items: impl Iterator<Item = impl AsRef<[u8]>>) -> HeaderValue {
    let mut list = SmallVec::<[u8; 256]>::new();
    for item in items {
        if !list.is_empty() {
            list.extend_from_slice(b", ");
        }
        list.extend_from_slice(item.as_ref());
    }
    value(&list)
}

#[inline(always)]
pub(crate) fn value(text: &[u8]) -> HeaderValue {
    HeaderValue::from_bytes(text).expect("rule names are printable ASCII")
}

/// One limit in `RateLimit`. Every request makes one, so it is built from copies of a fixed size,
/// which cost far less than the general kind.
pub(crate) struct StateItem {
    /// Room for the longest rule name and period, and four parameters.
    text: [u8; 160],
    length: usize,
}

impl StateItem {
    /// Draft 12 renamed `r` and `t` to `a` and `w`. Readers skip what they do not know, so sending
    /// both serves old and new.
    #[inline(always)]
    pub(crate) fn new(label: &str, decision: &Decision) -> Self {
        let mut item = Self {
            text: [0; 160],
            length: label.len(),
        };
        item.text[..label.len()].copy_from_slice(label.as_bytes());
        let available = digits(decision.remaining);
        let window = digits(decision.next_unit_after.div_ceil(1_000_000));
        for (name, (digits, count)) in [
            (b'a', available),
            (b'w', window),
            (b'r', available),
            (b't', window),
        ] {
            let parameter = digits << 24 | u128::from(u32::from_le_bytes([b';', name, b'=', 0]));
            item.text[item.length..][..16].copy_from_slice(&parameter.to_le_bytes());
            item.length += 3 + count;
        }
        item
    }
}

impl AsRef<[u8]> for StateItem {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        &self.text[..self.length]
    }
}

/// Up to 13 decimal digits, the first in the lowest byte, and how many there are.
#[inline(always)]
fn digits(number: u64) -> (u128, usize) {
    /// Splits the number in halves, quarters and digits, all of a kind with one multiplication.
    #[inline(always)]
    fn eight(number: u64) -> u64 {
        let fours = (number / 10_000) | (number % 10_000) << 32;
        let hundreds = ((fours * 10_486) >> 20) & 0x7f_0000_007f;
        let twos = hundreds | (fours - hundreds * 100) << 16;
        let tens = ((twos * 103) >> 10) & 0x000f_000f_000f_000f;
        tens | (twos - tens * 10) << 8
    }
    let number = number.min(Limit::MAX_COUNT);
    let (high, low) = (number / 100_000_000, number % 100_000_000);
    let high = if high == 0 { 0 } else { eight(high) };
    let sixteen = u128::from(high) | u128::from(eight(low)) << 64;
    let zeros = (sixteen.trailing_zeros() / 8).min(15);
    let text = sixteen | u128::from_le_bytes([b'0'; 16]);
    (text >> (8 * zeros), 16 - zeros as usize)
}

/// The same value, kept for good. A copy of any other takes an atomic count, which all the threads
/// that serve requests would fight over. Reloads cannot make this more than about a mebibyte.
pub(crate) fn lasting(value: HeaderValue) -> HeaderValue {
    static KEPT: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut kept = KEPT.lock().unwrap_or_else(PoisonError::into_inner);
    let text = value.to_str().expect("rule names are printable ASCII");
    if !kept.contains(text) && kept.len() < 4096 && text.len() <= 256 {
        kept.insert(text.to_owned().leak());
    }
    let known = kept.get(text).map(|it| HeaderValue::from_static(it));
    known.unwrap_or(value)
}

#[cfg(test)]
mod tests {
    #[test]
    fn digits_spell_numbers_of_every_length() {
        let mut random = fastrand::Rng::with_seed(1);
        let around_powers = (0..12).flat_map(|it| [10u64.pow(it) - 1, 10u64.pow(it)]);
        let others = (0..20_000).map(|it| random.u64(..=10u64.pow(it % 13)));
        for number in (0..10_000).chain(around_powers).chain(others) {
            let (digits, count) = super::digits(number);
            assert_eq!(
                digits.to_le_bytes()[..count],
                *number.to_string().as_bytes()
            );
        }
    }
}
