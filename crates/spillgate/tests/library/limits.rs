//! Reading rates, and refusing limits that cannot be enforced.

use std::time::Duration;

use spillgate::Algorithm::{self, *};
use spillgate::{Error, Limit, Rate, Refill, parse_duration};

use crate::limit;

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, Error>, cause: &str) {
    let error = result.unwrap_err();
    assert!(
        error.is_invalid() && error.to_string().contains(cause),
        "{error}"
    );
}

#[test]
fn rates_are_read_as_people_write_them() {
    for (text, canonical) in [
        ("10/s", "10/s"),
        ("10r/s", "10/s"),
        (" 100 PER Minute ", "100/min"),
        ("100 requests per 60 seconds", "100/min"),
        ("5/15M", "5/15min"),
        ("5 / 15 mins", "5/15min"),
        ("1000/hr", "1000/h"),
        ("10_000/day", "10000/day"),
        ("1/1.5s", "1/1500ms"),
        ("0/2weeks", "0/2week"),
        ("1/ms", "1/ms"),
        ("1_000_000_000_000/366d", "1000000000000/366day"),
    ] {
        let rate: Rate = text.parse().unwrap();
        assert_eq!(rate.to_string(), canonical);
        assert_eq!(canonical.parse::<Rate>().unwrap(), rate);
    }
}

#[test]
fn a_bad_rate_is_refused_with_its_cause() {
    for (text, cause) in [
        ("", "such as 100/min"),
        ("100", "such as 100/min"),
        ("/min", "whole number"),
        ("-1/min", "whole number"),
        ("1,000/min", "10_000"),
        ("0.5/s", "1/2s"),
        ("10/60", "unit is missing"),
        ("10/fortnight", "unknown unit \"fortnight\""),
        ("10/month", "give it in days"),
        ("10/0s", "1 ms to 366 days"),
        ("10/999us", "1 ms to 366 days"),
        ("10/367days", "1 ms to 366 days"),
        ("10/99999999999999999999999weeks", "1 ms to 366 days"),
        ("9007199254740993/s", "above the maximum"),
        ("99999999999999999999999/s", "above the maximum"),
    ] {
        assert_refused(text.parse::<Rate>(), cause);
    }
    assert_refused(
        Rate::new(1, Duration::from_nanos(1_000_001)),
        "whole microseconds",
    );
}

#[test]
fn durations_need_a_unit_unless_zero() {
    assert_eq!(parse_duration("0").unwrap(), Duration::ZERO);
    assert_eq!(
        parse_duration("1.25 S").unwrap(),
        Duration::from_millis(1250)
    );
    assert_refused(parse_duration("5"), "unit is missing");
    assert_refused(parse_duration("min"), "a number and a unit");
    assert_refused(parse_duration("0.0000001s"), "whole microseconds");
}

#[test]
fn options_are_checked_when_the_limit_is_built() {
    let bucket = limit(TokenBucket, "10/min");
    let interval = bucket.with_refill(Refill::Interval).unwrap();
    assert_refused(limit(FixedWindow, "1/s").with_burst(2), "no use for burst");
    assert_refused(limit(SlidingLog, "1/s").with_slots(2), "no use for slots");
    assert_refused(
        limit(LeakyBucket, "1/s").with_refill(Refill::Continuous),
        "no use for refill",
    );
    assert_refused(
        limit(SlidingCounter, "1/s").with_slots(0),
        "from 1 to 10000",
    );
    assert_refused(limit(TokenBucket, "0/s").with_burst(1), "takes no burst");
    assert_refused(limit(TokenBucket, "1/day").with_burst(36_526), "100 years");
    assert_refused(bucket.with_burst(0), "from 1 to");
    assert_refused(interval.with_burst(9), "at least 10");
    assert_refused(
        bucket.with_burst(9).unwrap().with_refill(Refill::Interval),
        "at least 10",
    );
}

#[test]
fn algorithms_are_named_in_any_case() {
    assert_eq!("Token_Bucket".parse::<Algorithm>().unwrap(), TokenBucket);
    assert_refused(
        "gcra".parse::<Algorithm>(),
        "choose from fixed-window, sliding-log",
    );
}

#[test]
fn a_limit_reads_back_from_its_text() {
    let mut limits = Vec::new();
    for algorithm in Algorithm::ALL {
        for rate in ["0/s", "7/1500us", "5/15min", "9/day", "9/week", "9/31days"] {
            let plain = limit(algorithm, rate);
            let stepped = plain.with_refill(Refill::Interval);
            let both = stepped.clone().and_then(|it| it.with_burst(20));
            limits.extend([
                Ok(plain),
                plain.with_burst(2),
                plain.with_slots(1),
                stepped,
                both,
            ]);
        }
    }
    #[cfg(feature = "calendar")]
    for quota in ["9/day", "9/week", "9/month", "9/year"] {
        limits.extend(["UTC", "America/Port_of_Spain"].map(|zone| Limit::calendar(quota, zone)));
    }
    for limit in limits.into_iter().flatten() {
        assert_eq!(limit.to_string().parse::<Limit>().unwrap(), limit);
    }
}

#[test]
fn limits_are_read_as_people_write_them() {
    let read = |text: &str| text.parse::<Limit>().unwrap();
    assert_eq!(read("100/min"), limit(SlidingCounter, "100/min"));
    let bucket = limit(TokenBucket, "100/min").with_burst(2000).unwrap();
    assert_eq!(read(" 100/min( Burst  2_000,Token Bucket ) "), bucket);
    #[cfg(feature = "calendar")]
    assert_eq!(read("9/month"), Limit::calendar("9/month", "UTC").unwrap());
    for (text, cause) in [
        ("", "expected a count and a period"),
        ("1/s (token-bucket", "invalid rate"),
        ("1/s (gcra)", "choose from fixed-window"),
        ("1/s (burst 5)", "no use for burst"),
        ("1/s (token-bucket, burst -1)", "not a whole number"),
        ("1/s (token-bucket, leaky-bucket)", "twice"),
        ("1/month (sliding-log)", "is a fixed-window"),
        ("1/day (token-bucket, in UTC)", "is a fixed-window"),
        ("1/h (in UTC)", "calendar"),
    ] {
        assert_refused(text.parse::<Limit>(), cause);
    }
}

#[test]
#[cfg(feature = "serde")]
fn serde_reads_and_writes_strings() {
    let json = r#"["5 per second (token-bucket, burst 2)","5/15min","sliding-log","interval"]"#;
    let bucket = limit(TokenBucket, "5/s").with_burst(2).unwrap();
    let values = (
        bucket,
        "5/15min".parse::<Rate>().unwrap(),
        SlidingLog,
        Refill::Interval,
    );
    assert_eq!(serde_json::to_string(&values).unwrap(), json);
    assert_eq!(values, serde_json::from_reader(json.as_bytes()).unwrap());
    let error = serde_json::from_str::<Limit>(r#""5/fortnight""#).unwrap_err();
    assert!(error.to_string().contains("unknown unit"), "{error}");
}
