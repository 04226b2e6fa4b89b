//! A limit as text, such as `100 per minute (token-bucket, burst 20)`. What is written reads back.

use std::fmt;
use std::str::FromStr;

use super::{Algorithm, DEFAULT_SLOTS, Limit, Refill};
use crate::Error;
use crate::rate::parse_in_seasons;

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = self.rate.count;
        #[cfg(feature = "calendar")]
        if let Some(calendar) = self.calendar {
            let (season, zone) = (calendar.season().word(), calendar.zone_name());
            return write!(f, "{count} per {season} (fixed-window, in {zone})");
        }
        if self.is_concurrency() {
            return write!(f, "{count} at a time");
        }
        write!(f, "{} ({}", self.rate.in_words(), self.algorithm)?;
        if self.capacity != count {
            write!(f, ", burst {}", self.capacity)?;
        }
        if self.slots != DEFAULT_SLOTS {
            write!(f, ", {} slots", self.slots)?;
        }
        if self.refill == Refill::Interval {
            f.write_str(", interval refill")?;
        }
        f.write_str(")")
    }
}

/// Reads a rate, then any options in brackets: an algorithm, `burst 20`, `30 slots`,
/// `interval refill`, or a time zone as `in Europe/Berlin`. The default algorithm is the sliding
/// counter. A month, a year or a time zone makes a calendar quota, with the feature `calendar`.
///
/// ```
/// # use spillgate::{Limit, Rate};
/// assert_eq!("100/min".parse::<Limit>()?, Limit::sliding_counter(Rate::per_minute(100)));
/// assert_eq!("5/s (leaky-bucket)".parse::<Limit>()?, Limit::leaky_bucket(Rate::per_second(5)));
/// # Ok::<(), spillgate::Error>(())
/// ```
impl FromStr for Limit {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let bracketed = (text.trim_end().strip_suffix(')')).and_then(|it| it.split_once('('));
        let mut options = Options::default();
        let Some((rate, list)) = bracketed else {
            return options.limit(text);
        };
        (list.split(',').try_for_each(|option| options.add(option)))
            .and_then(|()| options.limit(rate.trim()))
            .map_err(|cause| Error::invalid(format!("invalid limit {text:?}: {cause}")))
    }
}

#[derive(Default)]
struct Options<'a> {
    algorithm: Option<Algorithm>,
    burst: Option<u64>,
    slots: Option<u32>,
    refill: Option<Refill>,
    time_zone: Option<&'a str>,
}

impl<'a> Options<'a> {
    fn add(&mut self, option: &'a str) -> Result<(), Error> {
        let option = option.trim();
        let (first, second) = option.split_once(' ').unwrap_or((option, ""));
        let second = second.trim();
        let is_repeat = match (&*first.to_lowercase(), &*second.to_lowercase()) {
            ("burst", _) => self.burst.replace(number(second)?).is_some(),
            (_, "slots") => self.slots.replace(number(first)?).is_some(),
            (_, "refill") => self.refill.replace(first.parse()?).is_some(),
            ("in", _) => self.time_zone.replace(second).is_some(),
            _ => {
                let others = "burst N, N slots, interval refill or in TIME_ZONE";
                let algorithm = option.parse().map_err(|cause| {
                    Error::invalid(format!("{cause}. The other options are {others}"))
                })?;
                self.algorithm.replace(algorithm).is_some()
            }
        };
        match is_repeat {
            true => Err(Error::invalid(format!("{option:?} sets an option twice"))),
            false => Ok(()),
        }
    }

    fn limit(&self, rate_text: &str) -> Result<Limit, Error> {
        let (rate, season) = parse_in_seasons(rate_text)?;
        let mut limit = if self.time_zone.is_some() || season.is_some_and(|it| !it.has_fixed_days())
        {
            self.calendar_quota(rate_text)?
        } else {
            Limit::new(self.algorithm.unwrap_or_default(), rate)
        };
        if let Some(burst) = self.burst {
            limit = limit.with_burst(burst)?;
        }
        if let Some(slots) = self.slots {
            limit = limit.with_slots(slots)?;
        }
        self.refill.map_or(Ok(limit), |it| limit.with_refill(it))
    }

    fn calendar_quota(&self, quota: &str) -> Result<Limit, Error> {
        if let Some(other) = self.algorithm.filter(|it| *it != Algorithm::FixedWindow) {
            return Err(Error::invalid(format!(
                "a calendar quota is a fixed-window; for {other}, give the period in days and no time zone"
            )));
        }
        #[cfg(feature = "calendar")]
        return Limit::calendar(quota, self.time_zone.unwrap_or("UTC"));
        #[cfg(not(feature = "calendar"))]
        Err(Error::invalid(format!(
            "{quota:?} follows the calendar here, which needs the cargo feature `calendar`"
        )))
    }
}

fn number<T: FromStr>(text: &str) -> Result<T, Error> {
    (text.replace('_', "").parse())
        .map_err(|_| Error::invalid(format!("{text:?} is not a whole number in range")))
}

/// Each of these is a string in any format, as it would be typed.
#[cfg(feature = "serde")]
macro_rules! serde_as_text {
    ($($type:ty),*) => {$(
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    )*};
}

#[cfg(feature = "serde")]
serde_as_text!(Limit, crate::Rate, Algorithm, Refill);
