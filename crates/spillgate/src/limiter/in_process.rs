//! The limiter whose calls are synchronous.

use std::time::Duration;

use smallvec::SmallVec;

use super::admit::{Manner, admit, check_batch_in_memory, in_memory};
use super::{Core, Request, Reservation, blocks, settle};
use crate::algorithm::Op;
use crate::clock::block_on;
use crate::{Decision, Decisions, Error, Key, Limit, ManualClock, MemoryStore};

/// Enforces one limit for each key, in this process. Its calls are synchronous, and a check cannot fail.
/// Clones share their usage and their limit.
///
/// ```
/// use spillgate::{Limit, Limiter};
///
/// let limiter = Limiter::new(Limit::token_bucket("2/min".parse()?));
/// assert!(limiter.check("alice").is_allowed());
/// assert!(limiter.check("alice").is_allowed());
/// assert!(!limiter.check("alice").is_allowed());
/// assert!(limiter.check("bob").is_allowed());
/// # Ok::<(), spillgate::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Limiter(pub(crate) Core);

impl Limiter {
    /// A limiter with a [`MemoryStore`] of its own, capped at 256 MiB.
    pub fn new(limit: Limit) -> Self {
        MemoryStore::new().limiter("default", limit)
    }

    /// As [`Limiter::new`], on a clock that a test controls.
    pub fn with_clock(limit: Limit, clock: &ManualClock) -> Self {
        let store = MemoryStore::builder().clock(clock).build();
        store.limiter("default", limit)
    }

    /// The name that it has in its store.
    pub fn name(&self) -> &str {
        self.0.name()
    }

    /// The limit in force.
    #[inline]
    pub fn limit(&self) -> Limit {
        self.0.limit()
    }

    /// The store that it keeps usage in.
    #[inline(always)]
    pub fn store(&self) -> &MemoryStore {
        self.0.store().local()
    }

    /// Changes the limit, for clones too. Usage is kept, unless the algorithm or period changes:
    /// 80 used of 100, raised to 200, leaves 120. If the limit is raised, waiting calls move up.
    pub fn set_limit(&self, limit: Limit) {
        self.0.set_limit(limit);
    }

    /// A second limiter with the same usage and another limit. Make one for each plan; a key
    /// that moves between them keeps its usage, if they have the same algorithm and period.
    #[must_use]
    pub fn with_limit(&self, limit: Limit) -> Self {
        Self(self.0.with_limit(limit))
    }

    /// A limiter with the same usage that bans a key which goes over its limit: for `length`, from
    /// 1 ms to 366 days, all its requests are rejected. They do not make the ban longer, and
    /// [`reset`](Self::reset) lifts it.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use spillgate::{Limit, Limiter, Rate};
    /// let quarter_hour = Duration::from_secs(900);
    /// let logins = Limiter::new(Limit::sliding_log(Rate::per_minute(1))).with_ban(quarter_hour)?;
    /// assert!(logins.check("mallory").is_allowed());
    /// assert_eq!(logins.check("mallory").retry_after(), Some(quarter_hour));
    /// # Ok::<(), spillgate::Error>(())
    /// ```
    pub fn with_ban(&self, length: Duration) -> Result<Self, Error> {
        self.0.with_ban(length).map(Self)
    }

    /// A limiter with the same usage whose keys can be [paused](Self::pause).
    #[must_use]
    pub fn pausable(&self) -> Self {
        Self(self.0.pausable())
    }

    /// Lets no request of this key go ahead for `length`, as when a server has sent `Retry-After`.
    /// Checks are rejected, and waiting calls wait, even those that had booked a turn already. A
    /// bucket then resumes evenly, with no burst. A longer pause that is in force stays.
    ///
    /// # Errors
    /// Unless the limiter is [`pausable`](Self::pausable).
    pub fn pause(&self, key: impl Key, length: Duration) -> Result<(), Error> {
        block_on(blocks::pause(self.0.request(key), length))
    }

    /// Starts a request that can take a cost or a deadline, or join a set or a batch.
    #[inline(always)]
    pub fn request(&self, key: impl Key) -> Request<'_> {
        Request::new(self, self.store().digest(&key).into())
    }

    /// Allows and charges one unit, or rejects it.
    #[inline(always)]
    pub fn check(&self, key: impl Key) -> Decision {
        self.request(key).check()
    }

    /// Allows and charges `cost` units, or rejects them all.
    #[inline]
    pub fn check_cost(&self, key: impl Key, cost: u64) -> Decision {
        self.request(key).cost(cost).check()
    }

    /// Says whether one unit would pass, and charges nothing.
    pub fn peek(&self, key: impl Key) -> Decision {
        self.request(key).peek()
    }

    /// Charges `cost` units whatever is left, into debt if need be.
    pub fn charge(&self, key: impl Key, cost: u64) -> Decision {
        let entry = self.0.request(key).cost(cost).entry();
        entry.apply_locally(Op::Charge { delay: 0 })
    }

    /// Gives back up to `cost` units of the key's newest usage, and returns what then remains. To
    /// give back one particular charge, use [`Request::refund`].
    pub fn refund(&self, key: impl Key, cost: u64) -> u64 {
        let entry = self.0.request(key).cost(cost).entry();
        entry.apply_locally(Op::Refund(None)).remaining
    }

    /// Forgets the key, with any ban or pause, and says whether there was anything to forget.
    pub fn reset(&self, key: impl Key) -> bool {
        in_memory(blocks::reset(&[self.0.request(key)]))
    }

    /// Waits for the key's turn, first in, first out, on any async runtime. It is rejected only if
    /// the limit is 0 or the key is banned. See [`Request::wait`] for costs and deadlines.
    pub async fn wait(&self, key: impl Key) -> Decision {
        self.request(key).wait().await
    }

    /// As [`Limiter::wait`], blocking the thread.
    pub fn wait_blocking(&self, key: impl Key) -> Decision {
        self.request(key).wait_blocking()
    }

    /// Allows and charges an estimate, or rejects it.
    ///
    /// # Errors
    /// For a leaky bucket, whose turns cannot be settled afterwards.
    #[inline(always)]
    pub fn reserve(&self, key: impl Key, estimate: u64) -> Result<Reservation<'_>, Error> {
        let request = settle::estimate(self.request(key).cost(estimate), &self.0)?;
        Ok(Reservation::new(request.of(&self.0), request.check()))
    }

    /// As [`check_all`](Self::check_all), with a reservation for each request. Settle those whose
    /// cost was an estimate, and drop the others.
    ///
    /// ```
    /// # use spillgate::{Limit, Limiter, Rate};
    /// let calls = Limiter::new(Limit::sliding_counter(Rate::per_minute(60)));
    /// let tokens = Limiter::new(Limit::sliding_counter(Rate::per_minute(10_000)));
    /// let [_, estimate] =
    ///     Limiter::reserve_all([calls.request("alice"), tokens.request("alice").cost(9000)])?;
    /// assert!(estimate.is_allowed());
    /// assert_eq!(estimate.settle(400), 9600);
    /// # Ok::<(), spillgate::Error>(())
    /// ```
    ///
    /// # Errors
    /// As `check_all`, or if one is a leaky bucket.
    pub fn reserve_all<const N: usize>(
        requests: [Request<'_>; N],
    ) -> Result<[Reservation<'_>; N], Error> {
        block_on(settle::reserve_all(requests.map(|it| it.of(&it.limiter.0))))
    }

    /// Charges every request or none, in one atomic step. They may be of different limiters, keys
    /// and costs.
    ///
    /// ```
    /// # use spillgate::{Limit, Limiter, Rate};
    /// let calls = Limiter::new(Limit::sliding_counter(Rate::per_minute(60)));
    /// let tokens = Limiter::new(Limit::token_bucket(Rate::per_minute(10_000)));
    /// let set = Limiter::check_all(&[calls.request("alice"), tokens.request("alice").cost(20_000)])?;
    /// assert!(!set.is_allowed());
    /// assert_eq!(calls.peek("alice").remaining(), 60);
    /// # Ok::<(), spillgate::Error>(())
    /// ```
    ///
    /// # Errors
    /// If there are over 64 requests, or two leaky buckets, which cannot both keep their spacing.
    pub fn check_all(requests: &[Request<'_>]) -> Result<Decisions, Error> {
        block_on(Self::admit(requests, Manner::CHECK))
    }

    /// Says whether [`Limiter::check_all`] would pass, and charges nothing.
    pub fn peek_all(requests: &[Request<'_>]) -> Result<Decisions, Error> {
        block_on(Self::admit(requests, Manner::PEEK))
    }

    /// As [`Limiter::check_all`], waiting for the first time at which every limit has room.
    pub async fn wait_all(requests: &[Request<'_>]) -> Result<Decisions, Error> {
        Self::admit(requests, Manner::WAIT).await
    }

    /// As [`Limiter::wait_all`], blocking the thread.
    pub fn wait_all_blocking(requests: &[Request<'_>]) -> Result<Decisions, Error> {
        block_on(Self::wait_all(requests))
    }

    /// Checks each request by itself, in order. With many keys in the store, this is several times
    /// faster than a call for each.
    pub fn check_batch(requests: &[Request<'_>]) -> Vec<Decision> {
        check_batch_in_memory(requests, |it| it.of(&it.limiter.0))
    }

    async fn admit(requests: &[Request<'_>], manner: Manner) -> Result<Decisions, Error> {
        let wants = SmallVec::<[_; 4]>::from_iter(requests.iter().map(|it| it.of(&it.limiter.0)));
        Ok(admit(&wants, manner).await?.decisions)
    }
}
