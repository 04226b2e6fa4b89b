use std::fmt;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crossbeam_utils::atomic::AtomicCell;
use smallvec::smallvec;

use super::admission::Manner;
use super::queue;
use super::set::Set;
use super::wait::hold;
use crate::algorithm::Op;
use crate::clock::{Clock, block_on};
use crate::decision::DecisionList;
use crate::store::memory::{Item, Terms};
use crate::{
    AsyncLimiter, Decision, Decisions, Error, Key, Limit, ManualClock, MemoryStore, Receipt,
    Request,
};

const INFALLIBLE: &str = "one request in memory cannot fail";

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
#[derive(Clone)]
pub struct Limiter(Arc<Inner>);

struct Inner {
    store: MemoryStore,
    /// Most limiters never change, and can read their terms with no synchronisation.
    first_terms: Terms,
    has_changed: AtomicBool,
    terms: AtomicCell<Terms>,
    name: Arc<str>,
    /// The same limiter, if it has bans or pauses. Those are written once, for the async calls,
    /// which in memory never wait for anything but a turn.
    async_twin: Option<AsyncLimiter>,
}

impl Limiter {
    /// A limiter with a [`MemoryStore`] of its own, capped at 256 MiB.
    pub fn new(limit: Limit) -> Self {
        MemoryStore::new().limiter("default", limit)
    }

    /// As [`Limiter::new`], on a clock that a test controls.
    pub fn with_clock(limit: Limit, clock: &ManualClock) -> Self {
        MemoryStore::builder()
            .clock(clock)
            .build()
            .limiter("default", limit)
    }

    pub(crate) fn on(store: MemoryStore, name: Arc<str>, limit: Limit) -> Self {
        Self::assemble(store, name, limit, None)
    }

    fn blocked_by(&self, async_twin: AsyncLimiter) -> Self {
        let (store, name) = (self.store().clone(), self.0.name.clone());
        Self::assemble(store, name, async_twin.limit(), Some(async_twin))
    }

    fn assemble(
        store: MemoryStore,
        name: Arc<str>,
        limit: Limit,
        async_twin: Option<AsyncLimiter>,
    ) -> Self {
        let first_terms = store.terms(&name, limit);
        let (terms, has_changed) = (AtomicCell::new(first_terms), AtomicBool::new(false));
        Self(Arc::new(Inner {
            store,
            first_terms,
            has_changed,
            terms,
            name,
            async_twin,
        }))
    }

    /// The name that it has in its store.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The limit in force.
    #[inline]
    pub fn limit(&self) -> Limit {
        self.terms().limit
    }

    /// The store that it keeps usage in.
    #[inline(always)]
    pub fn store(&self) -> &MemoryStore {
        &self.0.store
    }

    /// Changes the limit, for clones too. Usage is kept, unless the algorithm or period changes:
    /// 80 used of 100, raised to 200, leaves 120. If the limit is raised, waiting calls move up.
    pub fn set_limit(&self, limit: Limit) {
        queue::change_limit(self, None, limit);
        self.0.terms.store(self.store().terms(self.name(), limit));
        self.0.has_changed.store(true, Ordering::Release);
        if let Some(limiter) = self.async_twin() {
            limiter.set_limit(limit);
        }
    }

    /// A second limiter that holds the same usage to another limit. Make one for each plan; a key
    /// that moves between them keeps its usage, if they have the same algorithm and period.
    #[must_use]
    pub fn with_limit(&self, limit: Limit) -> Self {
        match self.async_twin() {
            Some(limiter) => self.blocked_by(limiter.with_limit(limit)),
            None => Self::on(self.store().clone(), self.0.name.clone(), limit),
        }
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
        Ok(self.blocked_by(self.detached().with_ban(length)?))
    }

    /// A limiter with the same usage whose keys can be [paused](Self::pause).
    #[must_use]
    pub fn pausable(&self) -> Self {
        self.blocked_by(self.detached().pausable())
    }

    /// Lets no request of this key go ahead for `length`, as when a server has sent `Retry-After`.
    /// Checks are rejected, and waiting calls wait, even those that had booked a turn already. A
    /// bucket then resumes evenly, with no burst. A longer pause that is in force stays.
    ///
    /// # Errors
    /// Unless the limiter is [`pausable`](Self::pausable).
    pub fn pause(&self, key: impl Key, length: Duration) -> Result<(), Error> {
        block_on(AsyncLimiter::from(self.clone()).pause(key, length))
    }

    /// Whether one is a clone of the other.
    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// An async limiter whose limit does not change with this one's.
    fn detached(&self) -> AsyncLimiter {
        self.with_limit(self.limit()).into()
    }

    #[inline(always)]
    pub(super) fn async_twin(&self) -> Option<&AsyncLimiter> {
        self.0.async_twin.as_ref()
    }

    /// Starts a request that can take a cost or a deadline, or join a set or a batch.
    #[inline(always)]
    pub fn request(&self, key: impl Key) -> Request<'_> {
        Request::new(self, self.store().digest(&key).into())
    }

    /// Admits and charges one unit, or rejects it.
    #[inline(always)]
    pub fn check(&self, key: impl Key) -> Decision {
        self.request(key).check()
    }

    /// Admits and charges `cost` units, or rejects them all.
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
        self.request(key).cost(cost).apply(Op::Charge { delay: 0 })
    }

    /// Gives back up to `cost` units of the key's newest usage, and returns what then remains. To
    /// give back one particular charge, use [`Request::refund`].
    pub fn refund(&self, key: impl Key, cost: u64) -> u64 {
        self.request(key)
            .cost(cost)
            .apply(Op::Refund(None))
            .remaining
    }

    /// Forgets the key, with any ban or pause, and says whether there was anything to forget.
    pub fn reset(&self, key: impl Key) -> bool {
        match self.async_twin() {
            Some(limiter) => block_on(limiter.reset(key)).expect(INFALLIBLE),
            None => self.request(key).apply(Op::Reset).reset_after > 0,
        }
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
        decide_all(Op::Check, requests, |request| request)
    }

    /// Says whether [`Limiter::check_all`] would pass, and charges nothing.
    pub fn peek_all(requests: &[Request<'_>]) -> Result<Decisions, Error> {
        decide_all(Op::Peek, requests, |request| request)
    }

    /// As [`Limiter::check_all`], waiting for the first time at which every limit has room.
    pub async fn wait_all(requests: &[Request<'_>]) -> Result<Decisions, Error> {
        if has_blocks(requests) {
            return Box::pin(decide_as_async(requests, Manner::WAIT)).await;
        }
        let decisions = decide_all(Op::Check, requests, Request::waiting)?;
        if decisions.overall().delay == 0 {
            return Ok(decisions);
        }
        Box::pin(hold_as_async(requests, decisions.0)).await
    }

    /// As [`Limiter::wait_all`], blocking the thread.
    pub fn wait_all_blocking(requests: &[Request<'_>]) -> Result<Decisions, Error> {
        block_on(Self::wait_all(requests))
    }

    /// Checks each request by itself, in order. With many keys in the store, this is several times
    /// faster than a call for each.
    pub fn check_batch(requests: &[Request<'_>]) -> Vec<Decision> {
        check_batch(requests, |request| *request)
    }

    #[inline(always)]
    pub(super) fn terms(&self) -> Terms {
        *self.terms_in(&mut None)
    }

    /// Borrows the terms, from `copy` if they have changed.
    #[inline(always)]
    pub(super) fn terms_in<'a>(&'a self, copy: &'a mut Option<Terms>) -> &'a Terms {
        if self.0.has_changed.load(Ordering::Acquire) {
            self.changed_terms(copy)
        } else {
            &self.0.first_terms
        }
    }

    #[inline(never)]
    fn changed_terms<'a>(&self, copy: &'a mut Option<Terms>) -> &'a Terms {
        copy.insert(self.0.terms.load())
    }
}

impl<'a> Request<'a> {
    /// Admits and charges the request, or rejects it. It answers at once, and reports any delay.
    #[inline(always)]
    pub fn check(self) -> Decision {
        self.check_at(Clock::now)
    }

    #[inline(always)]
    fn check_at(self, now: impl FnOnce(&Clock) -> u64) -> Decision {
        if let Some(limiter) = self.limiter.async_twin() {
            let check = |request: Request<'_, AsyncLimiter>| block_on(request.check());
            return (self.of(limiter).out_of_line(check).expect(INFALLIBLE)).field_by_field();
        }
        self.apply_inline(|| Op::Check, now)
    }

    /// Any operation but a peek, with no regard to blocks.
    #[inline(always)]
    pub(super) fn apply_inline(
        self,
        op: impl Fn() -> Op,
        now: impl FnOnce(&Clock) -> u64,
    ) -> Decision {
        let copy = &mut None;
        let terms = self.limiter.terms_in(copy);
        let wanted = (self.cost, self.patience(&terms.limit));
        let digest = terms.digest(self.key as u64);
        (self.limiter.store()).apply_inline(op, digest, terms, wanted, now)
    }

    /// Says whether the request would pass, and charges nothing.
    pub fn peek(self) -> Decision {
        self.apply(Op::Peek)
    }

    /// Gives back up to this request's cost from the charge that `receipt` names, as far as that
    /// still counts, and returns what then remains. It never credits a later window.
    pub fn refund(self, receipt: Receipt) -> u64 {
        let (request, op) = self.refunding(receipt, &self.limiter.limit());
        request.apply(op).remaining
    }

    /// Books the request's turn and waits for it. Later requests queue behind it, so a large cost
    /// is not starved. It is rejected, at once, if it could never pass or would miss its deadline.
    ///
    /// Dropping the future hands its turn on: those behind it move up, in order, and the last turn
    /// is given back.
    pub async fn wait(self) -> Decision {
        if let Some(limiter) = self.limiter.async_twin() {
            return Box::pin(self.of(limiter).wait()).await.expect(INFALLIBLE);
        }
        let decision = self.waiting().apply(Op::Check);
        if decision.delay == 0 {
            return decision;
        }
        let held = Box::pin(hold_as_async(slice::from_ref(&self), smallvec![decision]));
        held.await.expect(INFALLIBLE).0[0]
    }

    /// As [`Request::wait`], blocking the thread.
    pub fn wait_blocking(self) -> Decision {
        block_on(self.wait())
    }

    #[inline(always)]
    fn filed(&self) -> (&'a MemoryStore, Item) {
        (self.limiter.store(), self.item_under(self.limiter.terms()))
    }

    /// Compiled once, for the calls whose speed matters less than `check`'s.
    pub(super) fn apply(self, op: Op) -> Decision {
        if let Some(limiter) = self.limiter.async_twin() {
            return block_on(self.of(limiter).apply(op)).expect(INFALLIBLE);
        }
        let (store, item) = self.filed();
        store.apply(op, &item)
    }
}

fn has_blocks(requests: &[Request<'_>]) -> bool {
    requests.iter().any(|it| it.limiter.async_twin().is_some())
}

async fn decide_as_async(requests: &[Request<'_>], manner: Manner) -> Result<Decisions, Error> {
    let limiters = async_limiters(requests);
    AsyncLimiter::decide_all(&as_async(requests, &limiters), manner).await
}

async fn hold_as_async(requests: &[Request<'_>], booked: DecisionList) -> Result<Decisions, Error> {
    let limiters = async_limiters(requests);
    hold(&as_async(requests, &limiters), booked).await
}

fn async_limiters(requests: &[Request<'_>]) -> Vec<AsyncLimiter> {
    Vec::from_iter(requests.iter().map(|it| it.limiter.clone().into()))
}

fn as_async<'a>(
    requests: &[Request<'_>],
    limiters: &'a [AsyncLimiter],
) -> Vec<Request<'a, AsyncLimiter>> {
    Vec::from_iter(requests.iter().zip(limiters).map(|(it, own)| it.of(own)))
}

fn decide_all<'a>(
    op: Op,
    requests: &[Request<'a>],
    adapt: fn(Request<'a>) -> Request<'a>,
) -> Result<Decisions, Error> {
    if has_blocks(requests) {
        return block_on(decide_as_async(requests, Manner::of(op)));
    }
    let each = requests.iter().map(|request| adapt(*request).filed());
    Ok(Set::new(each, Request::deadline_of(requests))?.decide_in_memory(op))
}

/// Checks independent requests, in order. Each key's memory is fetched a few decisions before it is
/// needed, and a group is decided on one reading of the clock.
pub(super) fn check_batch<'a, R>(
    requests: &'a [R],
    in_process: impl Fn(&'a R) -> Request<'a>,
) -> Vec<Decision> {
    const GROUP: usize = 32;
    // The processor drops prefetches if many more are outstanding.
    const AHEAD: usize = 5;
    #[inline(always)]
    fn prefetch(Request { limiter, key, .. }: Request<'_>) {
        let digest = limiter.terms_in(&mut None).digest(key as u64);
        limiter.store().prefetch(digest);
    }
    for request in requests.iter().take(AHEAD) {
        prefetch(in_process(request));
    }
    let mut decisions = Vec::with_capacity(requests.len());
    for group in requests.chunks(GROUP) {
        let first = in_process(&group[0]).limiter.store().clock();
        let now = first.now();
        let now = |clock: &Clock| {
            if std::ptr::eq(clock, first) {
                now
            } else {
                clock.now()
            }
        };
        for request in group {
            if let Some(upcoming) = requests.get(decisions.len() + AHEAD) {
                prefetch(in_process(upcoming));
            }
            decisions.push(in_process(request).check_at(now));
        }
    }
    decisions
}

impl fmt::Debug for Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Limiter").field("name", &self.name()))
            .field("limit", &self.limit())
            .finish_non_exhaustive()
    }
}
