//! What is enforced: an algorithm, a rate and that algorithm's options.

mod text;

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

#[cfg(feature = "calendar")]
use crate::calendar::Calendar;
use crate::rate::{self, LATEST, MAX_WAIT, micros};
#[cfg(feature = "calendar")]
use crate::rate::{Season, parse_in_seasons};
use crate::{Error, Rate};

const DEFAULT_SLOTS: u16 = 60;
const MAX_SLOTS: u16 = 10_000;

/// How a rate of N per period is enforced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Algorithm {
    /// N in each window, counted from the Unix epoch. Up to 2N can pass around a boundary.
    FixedWindow,
    /// Never more than N in any span of one period. Keeps an entry for each hit.
    SlidingLog,
    /// As the log, in bounded memory: hits in one slot are kept as one, until the latest expires.
    #[default]
    SlidingCounter,
    /// A bucket that starts with `burst` tokens and gains N each period.
    TokenBucket,
    /// A queue with `burst` places, which requests leave evenly spaced.
    LeakyBucket,
}

impl Algorithm {
    /// Every algorithm.
    pub const ALL: [Self; 5] = [
        Self::FixedWindow,
        Self::SlidingLog,
        Self::SlidingCounter,
        Self::TokenBucket,
        Self::LeakyBucket,
    ];

    pub(crate) const fn name(self) -> &'static str {
        match self {
            Self::FixedWindow => "fixed-window",
            Self::SlidingLog => "sliding-log",
            Self::SlidingCounter => "sliding-counter",
            Self::TokenBucket => "token-bucket",
            Self::LeakyBucket => "leaky-bucket",
        }
    }

    #[inline]
    pub(crate) const fn is_bucket(self) -> bool {
        matches!(self, Self::TokenBucket | Self::LeakyBucket)
    }

    #[inline]
    pub(crate) const fn is_sliding(self) -> bool {
        matches!(self, Self::SlidingLog | Self::SlidingCounter)
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Algorithm {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        choose("algorithm", text, &Self::ALL)
    }
}

/// How a token bucket gains its tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Refill {
    /// Evenly through the period.
    #[default]
    Continuous,
    /// All N at each multiple of the period, counted from the Unix epoch.
    Interval,
}

impl fmt::Display for Refill {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Continuous => "continuous",
            Self::Interval => "interval",
        })
    }
}

impl FromStr for Refill {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        choose("refill", text, &[Self::Continuous, Self::Interval])
    }
}

/// Finds the choice that `text` names, in any letter case, with `-`, `_` or a space between words.
pub(crate) fn choose<T: Copy + fmt::Display>(
    what: &str,
    text: &str,
    choices: &[T],
) -> Result<T, Error> {
    let wanted = text.trim().to_lowercase().replace(['_', ' '], "-");
    let names: Vec<_> = choices.iter().map(T::to_string).collect();
    match names.iter().position(|name| *name == wanted) {
        Some(index) => Ok(choices[index]),
        None => Err(Error::invalid(format!(
            "unknown {what} {text:?}; choose from {}",
            names.join(", ")
        ))),
    }
}

/// An algorithm with its rate and options. Every value of this type can be enforced exactly.
///
/// ```
/// # use spillgate::Limit;
/// let limit = Limit::token_bucket("100/min".parse()?).with_burst(20)?;
/// assert_eq!(limit.to_string(), "100 per minute (token-bucket, burst 20)");
/// assert_eq!("100/min (token-bucket, burst 20)".parse::<Limit>()?, limit);
/// # Ok::<(), spillgate::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Limit {
    pub(crate) rate: Rate,
    pub(crate) capacity: u64,
    pub(crate) slots: u16,
    pub(crate) algorithm: Algorithm,
    pub(crate) refill: Refill,
    /// Bounds a fixed window, in place of the multiples of its period.
    pub(crate) calendar: Option<Calendar>,
    pub(crate) role: Role,
}

/// What a limit's units stand for. The state machines do not care.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    Rate,
    /// Requests in flight.
    Concurrency,
    /// Nothing: the state is there or not, as a ban or a ticket is.
    Marker,
    /// Half of the secret that a ticket is sealed with.
    #[cfg_attr(not(feature = "policy"), allow(dead_code))]
    Seal,
}

/// What a ban or a pause charges its marker. Its probe holds one unit less, and so finds it in debt.
pub(crate) const BLOCK_UNITS: u64 = 2;

#[cfg(not(feature = "calendar"))]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Calendar {}

#[cfg(not(feature = "calendar"))]
impl Calendar {
    pub fn window_at(self, _: u64) -> (u64, u64) {
        match self {}
    }
}

impl Limit {
    /// The largest count or burst, and so the largest cost that can pass.
    pub const MAX_COUNT: u64 = rate::MAX_COUNT;

    /// `rate`, enforced by `algorithm` with its default options.
    pub const fn new(algorithm: Algorithm, rate: Rate) -> Self {
        Self {
            rate,
            capacity: rate.count,
            slots: DEFAULT_SLOTS,
            algorithm,
            refill: Refill::Continuous,
            calendar: None,
            role: Role::Rate,
        }
    }

    /// See [`Algorithm::FixedWindow`].
    pub const fn fixed_window(rate: Rate) -> Self {
        Self::new(Algorithm::FixedWindow, rate)
    }

    /// See [`Algorithm::SlidingLog`].
    pub const fn sliding_log(rate: Rate) -> Self {
        Self::new(Algorithm::SlidingLog, rate)
    }

    /// See [`Algorithm::SlidingCounter`].
    pub const fn sliding_counter(rate: Rate) -> Self {
        Self::new(Algorithm::SlidingCounter, rate)
    }

    /// See [`Algorithm::TokenBucket`].
    pub const fn token_bucket(rate: Rate) -> Self {
        Self::new(Algorithm::TokenBucket, rate)
    }

    /// See [`Algorithm::LeakyBucket`].
    pub const fn leaky_bucket(rate: Rate) -> Self {
        Self::new(Algorithm::LeakyBucket, rate)
    }

    /// Sets the size of either bucket, which is otherwise the rate's count.
    pub fn with_burst(self, burst: u64) -> Result<Self, Error> {
        self.takes("burst", &[Algorithm::TokenBucket, Algorithm::LeakyBucket])?;
        let Rate { count, period } = self.rate;
        if count == 0 {
            return Err(Error::invalid(
                "a limit of 0 rejects everything and takes no burst",
            ));
        }
        if !(1..=Self::MAX_COUNT).contains(&burst) {
            return Err(Error::invalid(format!(
                "burst must be from 1 to {}",
                Self::MAX_COUNT
            )));
        }
        if u128::from(burst) * u128::from(period) > u128::from(count) * u128::from(MAX_WAIT) {
            return Err(Error::invalid(format!(
                "a burst of {burst} would take over 100 years to drain at {}",
                self.rate
            )));
        }
        Self {
            capacity: burst,
            ..self
        }
        .holding_one_refill()
    }

    /// Sets how many slots a sliding counter divides its period into: 1 to 10,000, 60 by default.
    /// More slots take more memory, and count a hit for less time beyond its period.
    pub fn with_slots(self, slots: u32) -> Result<Self, Error> {
        self.takes("slots", &[Algorithm::SlidingCounter])?;
        match u16::try_from(slots) {
            Ok(slots @ 1..=MAX_SLOTS) => Ok(Self { slots, ..self }),
            _ => Err(Error::invalid(format!(
                "slots must be from 1 to {MAX_SLOTS}"
            ))),
        }
    }

    /// Sets how a token bucket gains its tokens.
    pub fn with_refill(self, refill: Refill) -> Result<Self, Error> {
        self.takes("refill", &[Algorithm::TokenBucket])?;
        Self { refill, ..self }.holding_one_refill()
    }

    fn takes(&self, option: &str, users: &[Algorithm]) -> Result<(), Error> {
        if users.contains(&self.algorithm) {
            return Ok(());
        }
        let users: Vec<_> = users.iter().map(|user| user.name()).collect();
        Err(Error::invalid(format!(
            "{} has no use for {option}, which is an option of {}",
            self.algorithm,
            users.join(" and ")
        )))
    }

    fn holding_one_refill(self) -> Result<Self, Error> {
        if self.refill == Refill::Interval && self.capacity < self.rate.count {
            return Err(Error::invalid(format!(
                "interval refill brings {0} tokens at once, so burst must be at least {0}",
                self.rate.count
            )));
        }
        Ok(self)
    }

    /// The algorithm.
    pub const fn algorithm(&self) -> Algorithm {
        self.algorithm
    }

    /// The rate. The period of a calendar month is given as 31 days, and that of a year as 366.
    pub const fn rate(&self) -> Rate {
        self.rate
    }

    /// The most that a fresh key can spend at once: the burst of a bucket, else the rate's count.
    pub const fn capacity(&self) -> u64 {
        self.capacity
    }

    /// For a fixed window, how long after this time since the Unix epoch the next one starts.
    pub fn rest_of_window(&self, time: Duration) -> Option<Duration> {
        let time = micros(time).min(LATEST);
        let rest = || Duration::from_micros(self.end_of_window(time) - time);
        (self.algorithm == Algorithm::FixedWindow).then(rest)
    }

    #[inline(always)]
    pub(crate) fn end_of_window(&self, time: u64) -> u64 {
        let period = self.rate.period.max(1);
        match self.calendar {
            None => time - time % period + period,
            Some(calendar) => calendar.window_at(time).1,
        }
    }

    /// What keeps its usage apart from that of other limits of the same name. Stores keep a digest
    /// of it, so it must never change.
    pub(crate) fn kind(&self) -> String {
        // A day in UTC is a plain fixed window.
        #[cfg(feature = "calendar")]
        if let Some(calendar) = self.calendar
            && let (season, zone) = (calendar.season(), calendar.zone_name())
            && (season, zone) != (Season::Day, "UTC")
        {
            return format!("calendar/{} {zone}", season.word());
        }
        match self.is_concurrency() {
            true => format!("concurrency/{}", self.rate.period),
            false => format!("{}/{}", self.algorithm, self.rate.period),
        }
    }

    pub(crate) const SLOT_TIMEOUT: Duration = Duration::from_secs(30);

    pub(crate) fn concurrency(slots: u64, timeout: Duration) -> Result<Self, Error> {
        if !(Duration::from_millis(100)..=Duration::from_secs(86_400)).contains(&timeout) {
            return Err(Error::invalid("a slot's timeout is from 100 ms to 1 day"));
        }
        Ok(Self {
            role: Role::Concurrency,
            ..Self::sliding_counter(Rate::new(slots, timeout)?)
        })
    }

    /// Whether it counts requests in flight, as a rule's `concurrency` does. The period of its
    /// rate is then the time after which a dead node's slots come back.
    pub fn is_concurrency(&self) -> bool {
        self.role == Role::Concurrency
    }

    /// Of the limits that share a pause, the least slow sets the pace after it. The others are
    /// budgets, which a pause must not use up.
    pub(crate) fn slowness(&self) -> impl Ord + use<> {
        (self.is_concurrency(), self.rate.period)
    }

    #[inline]
    pub(crate) fn ensure_settleable(&self) -> Result<(), Error> {
        if self.is_leaky() {
            return Err(Error::invalid(
                "a leaky bucket's turn cannot be settled afterwards, since others have queued \
                 behind it. Use token-bucket, which allows the same requests",
            ));
        }
        Ok(())
    }

    pub(crate) fn ensure_leasable(&self) -> Result<(), Error> {
        if self.is_leaky() {
            return Err(Error::invalid(
                "a leaky bucket cannot be leased: nodes that spend from memory cannot keep its \
                 even spacing. Use token-bucket, or keep it exact",
            ));
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn is_leaky(&self) -> bool {
        self.algorithm == Algorithm::LeakyBucket
    }
}

#[cfg(feature = "calendar")]
impl Limit {
    /// A quota for each day, week, month or year of a time zone, which is given by its IANA name.
    /// It is a fixed window that starts at midnight there; a week starts on Monday.
    ///
    /// ```
    /// # use spillgate::Limit;
    /// let limit = Limit::calendar("10000/month", "Europe/Berlin")?;
    /// assert_eq!(limit.to_string(), "10000 per month (fixed-window, in Europe/Berlin)");
    /// # Ok::<(), spillgate::Error>(())
    /// ```
    pub fn calendar(quota: &str, time_zone: &str) -> Result<Self, Error> {
        match parse_in_seasons(quota)? {
            (rate, Some(season)) => Self::in_calendar(rate, season, time_zone),
            _ => Err(Error::invalid(format!(
                "{quota:?} does not follow the calendar: give it per day, week, month or year"
            ))),
        }
    }

    /// Reads a limit as a policy file does. A month or a year always follows the
    /// [calendar](Self::calendar), in UTC unless a zone is given. So does a day or a week, if the
    /// algorithm is `fixed-window`, or if there is a zone and no algorithm.
    pub fn parse(
        rate: &str,
        algorithm: Option<Algorithm>,
        time_zone: Option<&str>,
    ) -> Result<Self, Error> {
        let (rate, season) = parse_in_seasons(rate)?;
        let season = match (season, algorithm) {
            // A day in UTC needs no calendar.
            (Some(Season::Day), _) if time_zone.is_none() => None,
            (season, Some(Algorithm::FixedWindow)) => season,
            (Some(season), Some(other)) if !season.has_fixed_days() => {
                return Err(Error::invalid(format!(
                    "a {} has no fixed length, so it is a fixed-window; for {other}, give it in days",
                    season.word()
                )));
            }
            (Some(season), None) if time_zone.is_some() || !season.has_fixed_days() => Some(season),
            _ => None,
        };
        match season {
            Some(season) => Self::in_calendar(rate, season, time_zone.unwrap_or("UTC")),
            None => Ok(Self::new(algorithm.unwrap_or_default(), rate)),
        }
    }

    fn in_calendar(rate: Rate, season: Season, zone: &str) -> Result<Self, Error> {
        Ok(Self {
            calendar: Some(Calendar::new(season, zone)?),
            ..Self::fixed_window(rate)
        })
    }

    #[cfg(feature = "policy")]
    pub(crate) fn season(&self) -> Option<Season> {
        self.calendar.map(Calendar::season)
    }

    /// The time zone of a [calendar](Self::calendar) quota.
    pub fn time_zone(&self) -> Option<&'static str> {
        self.calendar.map(Calendar::zone_name)
    }
}
