//! Decisions as JSON. Written by hand: times must come out exact, and this is on every request.

use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue};
use spillgate::Decision;

use super::Response;

/// Room for an ordinary decision.
pub const DECISION_BYTES: usize = 112;

/// A 200 response. `spare` is any map, usually the request's, whose memory can be used again.
pub fn json(mut spare: HeaderMap, body: Vec<u8>) -> Response {
    spare.clear();
    spare.insert(
        CONTENT_TYPE,
        const { HeaderValue::from_static("application/json") },
    );
    let mut response = Response::new(body);
    *response.headers_mut() = spare;
    response
}

/// Writes the object without its closing brace. `None` is a call that nothing limits.
pub fn open_decision(out: &mut Vec<u8>, decision: Option<Decision>) {
    let Some(decision) = decision else {
        return out.extend_from_slice(
            br#"{"allowed":true,"remaining":null,"retry_after":0,"reset_after":0,"delay":0"#,
        );
    };
    if decision.is_allowed() {
        out.extend_from_slice(br#"{"allowed":true,"remaining":"#);
    } else {
        out.extend_from_slice(br#"{"allowed":false,"remaining":"#);
    }
    write_number(out, decision.remaining());
    out.extend_from_slice(br#","retry_after":"#);
    match decision.retry_after() {
        Some(wait) => write_seconds(out, wait),
        None => out.extend_from_slice(b"null"),
    }
    out.extend_from_slice(br#","reset_after":"#);
    write_seconds(out, decision.reset_after());
    out.extend_from_slice(br#","delay":"#);
    write_seconds(out, decision.delay());
    if decision.is_degraded() {
        out.extend_from_slice(br#","degraded":true"#);
    }
}

#[inline]
fn write_number(out: &mut Vec<u8>, number: u64) {
    match u8::try_from(number) {
        Ok(digit @ 0..=9) => out.push(b'0' + digit),
        _ => out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes()),
    }
}

#[inline]
fn write_seconds(out: &mut Vec<u8>, time: Duration) {
    write_number(out, time.as_secs());
    let micros = time.subsec_micros();
    if micros > 0 {
        // The leading 1 keeps the fraction's leading zeros, and then becomes the point.
        let point = out.len();
        write_number(out, u64::from(1_000_000 + micros));
        out[point] = b'.';
        while out.pop_if(|digit| *digit == b'0').is_some() {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn seconds_are_exact_and_short() {
        for (micros, text) in [
            (0, "0"),
            (1, "0.000001"),
            (500_000, "0.5"),
            (60_000_000, "60"),
            (10_020_300, "10.0203"),
            (3_155_760_000_999_999, "3155760000.999999"),
        ] {
            let mut out = Vec::new();
            write_seconds(&mut out, Duration::from_micros(micros));
            assert_eq!(str::from_utf8(&out), Ok(text));
        }
    }
}
