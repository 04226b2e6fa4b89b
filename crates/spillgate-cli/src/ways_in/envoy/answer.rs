//! A verdict as the protocol has them.

use std::cmp::Reverse;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use spillgate::policy::{self, Verdict};
use spillgate::{Decision, Limit};

use super::config::Rule;
use super::messages::{Code, CurrentLimit, Header, Response, Status, Unit};

/// Of the headers for the limit, what remains and the time until it resets.
pub type HeaderNames = [String; 3];

/// Whether a rule is one of the files, or a descriptor's own limit. No policy's has a slash.
pub fn is_from_files(rule: &policy::Rule) -> bool {
    rule.name().starts_with("envoy/")
}

/// The status of the descriptor at `position`, which met `in_files`. It tells of a limit that is
/// over, or else of the one with the least left. The policy's shadow rules are never told of.
pub fn status(verdict: &Verdict<'_>, position: usize, in_files: Option<&Rule>) -> Status {
    let limits = verdict
        .by_descriptor()
        .filter(|(at, rule, ..)| *at == position && (!rule.is_shadow() || is_from_files(rule)));
    let is_over = |rule: &policy::Rule, it: &Decision| !it.is_allowed() && !rule.is_shadow();
    let tightest = limits.max_by_key(|(_, rule, _, decision, is_quota)| {
        let is_over = is_over(rule, decision);
        let wait = decision.retry_after().unwrap_or(Duration::MAX);
        (
            is_over && !is_quota,
            is_over,
            !rule.is_shadow(),
            wait,
            Reverse(decision.remaining()),
        )
    });
    let Some((_, rule, limit, decision, _)) = tightest else {
        return Status {
            code: Code::Ok.into(),
            limit_remaining: in_files.map_or(0, |_unlimited| u32::MAX),
            ..Status::default()
        };
    };
    let name = match is_from_files(rule) {
        true => in_files.map_or("", |rule| &rule.name),
        false => rule.name(),
    };
    let narrowed = |count: u64| count.try_into().unwrap_or(u32::MAX);
    let reset = until_reset(limit, decision, is_over(rule, &decision));
    Status {
        code: code(!is_over(rule, &decision)),
        current_limit: Some(CurrentLimit {
            requests_per_unit: narrowed(limit.rate().count()),
            unit: Unit::of(&limit).into(),
            name: name.into(),
        }),
        limit_remaining: narrowed(decision.remaining()),
        // Envoy drops the fraction, and a client told too early a time would be rejected again.
        duration_until_reset: Some(prost_types::Duration {
            seconds: reset.as_secs() as i64 + i64::from(reset.subsec_nanos() > 0),
            nanos: 0,
        }),
    }
}

pub fn response(is_admitted: bool, statuses: Vec<Status>, names: Option<&HeaderNames>) -> Response {
    let headers = names.and_then(|names| headers(names, is_admitted, &statuses));
    Response {
        overall_code: code(is_admitted),
        statuses,
        response_headers_to_add: headers.unwrap_or_default(),
    }
}

fn code(is_ok: bool) -> i32 {
    if is_ok { Code::Ok } else { Code::OverLimit }.into()
}

/// For a descriptor that is over its limit, the time until trying again can help.
fn until_reset(limit: Limit, decision: Decision, is_over: bool) -> Duration {
    match decision.retry_after() {
        Some(wait) if is_over => wait.max(decision.next_unit_after()),
        // Upstream gives the end of the window even when nothing is used.
        _ if decision.reset_after().is_zero() => {
            let now = SystemTime::now().duration_since(UNIX_EPOCH);
            (limit.rest_of_window(now.unwrap_or_default())).unwrap_or_default()
        }
        _ => decision.reset_after(),
    }
}

/// They describe the limit that rejected the call for longest, or else the one with the least left.
fn headers(names: &HeaderNames, is_admitted: bool, statuses: &[Status]) -> Option<Vec<Header>> {
    let limited = statuses.iter().filter_map(|status| {
        let seconds = status.duration_until_reset?.seconds;
        Some((status, status.current_limit.as_ref()?, seconds))
    });
    let (status, limit, seconds) = limited.min_by_key(|(status, _, seconds)| {
        let wait = (!is_admitted && status.code() == Code::OverLimit).then_some(*seconds);
        (Reverse(wait), status.limit_remaining)
    })?;
    let values = [
        limit.requests_per_unit.into(),
        status.limit_remaining.into(),
        seconds,
    ];
    let retry_after = (!is_admitted).then_some(("Retry-After", seconds));
    let all = names
        .iter()
        .map(String::as_str)
        .zip(values)
        .chain(retry_after);
    let header = |(key, value): (&str, i64)| Header {
        key: key.into(),
        value: value.to_string(),
    };
    Some(all.map(header).collect())
}
