//! Rates and durations, as people write them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::Error;

pub(crate) const SECOND: u64 = 1_000_000;
pub(crate) const DAY: u64 = 86_400 * SECOND;
const WEEK: u64 = 7 * DAY;

// These keep every time and count below 2^53, where Lua's numbers stop being exact.
/// The year 2255.
pub(crate) const LATEST: u64 = (1 << 53) - 1;
/// The furthest ahead that a turn is booked: 100 years.
pub(crate) const MAX_WAIT: u64 = 36_525 * DAY;
pub(crate) const MAX_COUNT: u64 = 1_000_000_000_000;

const MIN_PERIOD: Duration = Duration::from_millis(1);
const MAX_PERIOD: Duration = Duration::from_micros(366 * DAY);

pub(crate) struct Unit {
    micros: u64,
    pub short: &'static str,
    word: &'static str,
    also: &'static [&'static str],
}

#[rustfmt::skip]
const UNITS: [Unit; 7] = [
    Unit { micros: WEEK, short: "week", word: "week", also: &["w", "wk"] },
    Unit { micros: DAY, short: "day", word: "day", also: &["d"] },
    Unit { micros: 3600 * SECOND, short: "h", word: "hour", also: &["hr", "hrs"] },
    Unit { micros: 60 * SECOND, short: "min", word: "minute", also: &["m", "mins"] },
    Unit { micros: SECOND, short: "s", word: "second", also: &["sec", "secs"] },
    Unit { micros: 1000, short: "ms", word: "millisecond", also: &["msec"] },
    Unit { micros: 1, short: "us", word: "microsecond", also: &["µs"] },
];

/// A period that a calendar can bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Season {
    Day,
    Week,
    Month,
    Year,
}

impl Season {
    fn named(unit: &str) -> Option<Self> {
        match (unit_micros(unit), unit.strip_suffix('s').unwrap_or(unit)) {
            (Ok(DAY), _) => Some(Self::Day),
            (Ok(WEEK), _) => Some(Self::Week),
            (_, "month" | "mo") => Some(Self::Month),
            (_, "year" | "yr") => Some(Self::Year),
            _ => None,
        }
    }

    pub fn word(self) -> &'static str {
        match self {
            Self::Day => "day",
            Self::Week => "week",
            Self::Month => "month",
            Self::Year => "year",
        }
    }

    /// The most days that it can have, which stands for its period.
    fn period(self) -> u64 {
        match self {
            Self::Day => DAY,
            Self::Week => WEEK,
            Self::Month => 31 * DAY,
            Self::Year => 366 * DAY,
        }
    }

    pub fn has_fixed_days(self) -> bool {
        matches!(self, Self::Day | Self::Week)
    }
}

/// A count per period: up to 10<sup>12</sup>, per 1 ms to 366 days.
///
/// ```
/// # use spillgate::Rate;
/// assert_eq!("100 per minute".parse::<Rate>()?, Rate::per_minute(100));
/// assert_eq!("5/15MIN".parse::<Rate>()?.to_string(), "5/15min");
/// # Ok::<(), spillgate::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rate {
    pub(crate) count: u64,
    /// Microseconds.
    pub(crate) period: u64,
}

impl Rate {
    /// `count` per `period`. A count of 0 rejects everything.
    pub fn new(count: u64, period: Duration) -> Result<Self, Error> {
        if count > MAX_COUNT {
            return Err(Error::invalid(format!(
                "the count is above the maximum of {MAX_COUNT}"
            )));
        }
        if !(MIN_PERIOD..=MAX_PERIOD).contains(&period) {
            return Err(Error::invalid("the period must be from 1 ms to 366 days"));
        }
        if !period.subsec_nanos().is_multiple_of(1000) {
            return Err(Error::invalid("the period must be whole microseconds"));
        }
        let period = micros(period);
        Ok(Self { count, period })
    }

    /// `count` a second.
    pub const fn per_second(count: u32) -> Self {
        Self::per(count, SECOND)
    }

    /// `count` a minute.
    pub const fn per_minute(count: u32) -> Self {
        Self::per(count, 60 * SECOND)
    }

    /// `count` an hour.
    pub const fn per_hour(count: u32) -> Self {
        Self::per(count, 3600 * SECOND)
    }

    /// `count` in 24 hours.
    pub const fn per_day(count: u32) -> Self {
        Self::per(count, DAY)
    }

    const fn per(count: u32, period: u64) -> Self {
        let count = count as u64;
        Self { count, period }
    }

    /// How many units one period allows.
    pub const fn count(&self) -> u64 {
        self.count
    }

    /// The length of the period.
    pub const fn period(&self) -> Duration {
        Duration::from_micros(self.period)
    }

    /// "5 per 15 minutes".
    pub(crate) fn in_words(&self) -> String {
        match in_largest_unit(self.period, WEEK) {
            (1, unit) => format!("{} per {}", self.count, unit.word),
            (many, unit) => format!("{} per {many} {}s", self.count, unit.word),
        }
    }
}

/// A time in the largest unit that divides it, of those up to `most`.
pub(crate) fn in_largest_unit(time: u64, most: u64) -> (u64, &'static Unit) {
    let whole = |unit: &&Unit| unit.micros <= most && time.is_multiple_of(unit.micros);
    let unit = UNITS.iter().find(whole).expect("1 µs divides any time");
    (time / unit.micros, unit)
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match in_largest_unit(self.period, WEEK) {
            (1, unit) => format!("{}/{}", self.count, unit.short),
            (many, unit) => format!("{}/{many}{}", self.count, unit.short),
        })
    }
}

impl FromStr for Rate {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match parse_in_seasons(text)? {
            (_, Some(season)) if !season.has_fixed_days() => Err(Error::invalid(format!(
                "invalid rate {text:?}: a {} has no fixed length; give it in days, or make a \
                 calendar quota with Limit::calendar",
                season.word()
            ))),
            (rate, _) => Ok(rate),
        }
    }
}

/// Reads a rate, and says if its period is written as one day, week, month or year.
pub(crate) fn parse_in_seasons(text: &str) -> Result<(Rate, Option<Season>), Error> {
    parse_rate(&text.to_lowercase())
        .map_err(|cause| Error::invalid(format!("invalid rate {text:?}: {cause}")))
}

fn parse_rate(text: &str) -> Result<(Rate, Option<Season>), String> {
    let (count, period) = (text.split_once('/').or_else(|| text.split_once("per")))
        .ok_or("expected a count and a period, such as 100/min or 5/15min")?;
    let (count, noun) = split_number(count);
    if count.contains('.') {
        return Err(
            "the count must be whole; for a slow rate lengthen the period, as in 1/2s".into(),
        );
    }
    let count = match noun {
        "" | "r" | "req" | "reqs" | "request" | "requests" => whole(count),
        _ => None,
    }
    .ok_or("the count must be a whole number, such as 10000 or 10_000")?;
    let (amount, unit) = split_number(period);
    let amount = if amount.is_empty() { "1" } else { amount };
    let season = Season::named(unit).filter(|_| amount == "1");
    let period = season.map_or_else(|| parse_micros(amount, unit), |season| Ok(season.period()))?;
    let rate = Rate::new(count, Duration::from_micros(period));
    Ok((rate.map_err(|error| error.to_string())?, season))
}

/// Reads a duration such as `500ms`, `1.5s`, `15 minutes` or `0`, in any letter case.
pub fn parse_duration(text: &str) -> Result<Duration, Error> {
    match split_number(&text.to_lowercase()) {
        ("0", "") => Ok(0),
        (amount, unit) => parse_micros(amount, unit),
    }
    .map(Duration::from_micros)
    .map_err(|cause| Error::invalid(format!("invalid duration {text:?}: {cause}")))
}

fn split_number(text: &str) -> (&str, &str) {
    let text = text.trim();
    let rest = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '_' || c == '.');
    (&text[..text.len() - rest.len()], rest.trim_start())
}

/// Saturates, so that a huge number is reported as out of range and not as misspelled.
fn whole(digits: &str) -> Option<u64> {
    let digits = digits.replace('_', "");
    let valid = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
    valid.then(|| digits.parse().unwrap_or(u64::MAX))
}

fn parse_micros(amount: &str, unit: &str) -> Result<u64, String> {
    let (integer, fraction) = amount.split_once('.').unwrap_or((amount, ""));
    let digits = whole(&format!("{integer}{fraction}"))
        .filter(|_| fraction.len() <= 9 && !fraction.contains('_'))
        .ok_or("expected a number and a unit, such as 500ms or 15min")?;
    let scaled = u128::from(digits) * u128::from(unit_micros(unit)?);
    let divisor = 10u128.pow(fraction.len() as u32);
    if !scaled.is_multiple_of(divisor) {
        return Err("times must be whole microseconds".into());
    }
    Ok(u64::try_from(scaled / divisor).unwrap_or(u64::MAX))
}

fn unit_micros(name: &str) -> Result<u64, String> {
    let singular = name.strip_suffix('s').unwrap_or(name);
    let named =
        |unit: &&Unit| unit.short == name || unit.word == singular || unit.also.contains(&name);
    match (UNITS.iter().find(named), singular) {
        (Some(unit), _) => Ok(unit.micros),
        (None, "month" | "year") => Err(format!(
            "a {singular} has no fixed length; give it in days, such as 30days"
        )),
        (None, "") => Err("the unit is missing; use ms, s, min, h, day or week".into()),
        (None, _) => Err(format!(
            "unknown unit {name:?}; use ms, s, min, h, day or week"
        )),
    }
}

/// Whole microseconds, saturating.
#[inline]
pub(crate) fn micros(duration: Duration) -> u64 {
    u64::try_from(duration.as_micros()).unwrap_or(u64::MAX)
}
