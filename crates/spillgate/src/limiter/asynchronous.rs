use std::sync::Arc;

use super::admission::{Manner, admit_all};
use super::blocks::Blocks;
use super::in_process::check_batch;
use super::set::Set;
use super::wait::{books_remotely, hold};
use crate::algorithm::Op;
use crate::clock::Clock;
#[cfg(feature = "_shared")]
use crate::store::shared::{Leases, Member, SharedStore};
use crate::{Decision, Decisions, Error, Key, Limit, Limiter, Request, Store};

/// Enforces one limit for each key, on any [`Store`](crate::Store). It has the calls of
/// [`Limiter`], which documents them, as futures. Clones share their usage and their limit.
///
/// ```
/// # async fn run() -> Result<(), spillgate::Error> {
/// use spillgate::{Limit, Store};
///
/// let store = Store::memory();
/// let limiter = store.limiter("api", Limit::sliding_counter("100/min".parse()?));
/// assert_eq!(limiter.check("alice").await?.remaining(), 99);
/// # Ok(()) }
/// # futures_lite::future::block_on(run()).unwrap();
/// ```
#[derive(Clone, Debug)]
pub struct AsyncLimiter {
    pub(super) store: Store,
    /// On the store's own memory, which stands in for a shared store during an outage.
    pub(super) local: Limiter,
    /// Set if it is leased, and on a shared store.
    #[cfg(feature = "_shared")]
    pub(super) leases: Option<Arc<Leases>>,
    pub(super) blocks: Option<Arc<Blocks>>,
}

impl From<Limiter> for AsyncLimiter {
    fn from(local: Limiter) -> Self {
        match local.async_twin() {
            Some(limiter) => limiter.clone(),
            None => Self::on(local.store().clone().into(), local),
        }
    }
}

impl AsyncLimiter {
    pub(crate) fn on(store: Store, local: Limiter) -> Self {
        Self {
            store,
            local,
            #[cfg(feature = "_shared")]
            leases: None,
            blocks: None,
        }
    }

    /// The same limiter, which asks its store every time.
    pub(super) fn unleased(&self) -> Self {
        Self {
            #[cfg(feature = "_shared")]
            leases: None,
            ..self.clone()
        }
    }

    #[inline]
    pub(super) fn is_leased(&self) -> bool {
        #[cfg(feature = "_shared")]
        if self.leases.is_some() {
            return true;
        }
        false
    }

    /// The synchronous limiter that does just what this one does, if there is one. Its calls keep
    /// in registers what an async call keeps in its future.
    #[inline(always)]
    pub(super) fn as_plain(&self) -> Option<&Limiter> {
        (self.store.is_memory() && self.blocks.is_none()).then_some(&self.local)
    }

    pub(crate) fn clock(&self) -> &Clock {
        self.local.store().clock()
    }

    /// A digest of the name, algorithm and period.
    #[cfg(feature = "policy")]
    pub(crate) fn identity(&self) -> u64 {
        self.local.terms().identity
    }

    /// The same limiter, made for a store that is far away: a busy key takes quota from the store
    /// in advance, and spends it from memory. Leased and exact limiters share their usage. On the
    /// memory store it changes nothing.
    ///
    /// The window algorithms keep their bound. A token bucket may admit, in any span, what it gains
    /// in a span one lease longer: a tenth of the period, but from 0.5 to 10 s and at most half the
    /// period. What one node holds another cannot spend, so a little less than the limit may get
    /// through, and the figures in a decision are as of the last renewal. Call
    /// `Store::release_leases` before exiting.
    ///
    /// ```
    /// # use spillgate::{Limit, Store};
    /// # let store = Store::memory();
    /// let limiter = store.limiter("api", Limit::sliding_counter("10000/min".parse()?)).leased()?;
    /// # Ok::<(), spillgate::Error>(())
    /// ```
    ///
    /// # Errors
    /// For a leaky bucket, whose even spacing cannot be leased. One that is set later, by
    /// [`set_limit`](Self::set_limit) or [`with_limit`](Self::with_limit), stays exact. Also for a
    /// limiter with bans or pauses, which must ask the store every time.
    pub fn leased(self) -> Result<Self, Error> {
        self.limit().ensure_leasable()?;
        if self.blocks.is_some() {
            return Err(Error::invalid(
                "a limiter with bans or pauses cannot be leased: it must ask the store every time",
            ));
        }
        Ok(Self {
            #[cfg(feature = "_shared")]
            leases: (self.store.shared.as_ref()).map(|shared| shared.leases().clone()),
            ..self
        })
    }

    /// The store that it keeps usage in.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// See [`Limiter::name`].
    pub fn name(&self) -> &str {
        self.local.name()
    }

    /// See [`Limiter::limit`].
    #[inline]
    pub fn limit(&self) -> Limit {
        self.local.limit()
    }

    /// See [`Limiter::set_limit`].
    pub fn set_limit(&self, limit: Limit) {
        self.local.set_limit(limit);
    }

    /// Has those who wait on this limiter follow the limit of `successor`, which takes its place.
    #[cfg(feature = "policy")]
    pub(crate) fn hand_waiters_to(&self, successor: &Self) {
        super::queue::change_limit(&self.local, Some(successor), successor.limit());
    }

    /// See [`Limiter::with_limit`].
    #[must_use]
    pub fn with_limit(&self, limit: Limit) -> Self {
        Self {
            local: self.local.with_limit(limit),
            ..self.clone()
        }
    }

    /// See [`Limiter::request`].
    #[inline]
    pub fn request(&self, key: impl Key) -> Request<'_, Self> {
        #[cfg(feature = "_shared")]
        if let Some(shared) = &self.store.shared {
            let digest = match &self.leases {
                Some(leases) => leases.digest(shared, &key),
                None => shared.digest(&key),
            };
            return Request::new(self, digest);
        }
        Request::new(self, self.local.request(key).key)
    }

    /// See [`Limiter::check`].
    #[inline]
    pub async fn check(&self, key: impl Key) -> Result<Decision, Error> {
        if let Some(limiter) = self.as_plain() {
            return Ok(limiter.check(key));
        }
        let request = self.request(key);
        #[cfg(feature = "_shared")]
        if let (Some(shared), None) = (&self.store.shared, &self.blocks) {
            return match request.check_lease() {
                Some(decision) => Ok(decision),
                None => Ok(request.ask(shared, Op::Check).await?.field_by_field()),
            };
        }
        Ok(request.check().await?.field_by_field())
    }

    /// See [`Limiter::check_cost`].
    pub async fn check_cost(&self, key: impl Key, cost: u64) -> Result<Decision, Error> {
        self.request(key).cost(cost).check().await
    }

    /// See [`Limiter::peek`].
    pub async fn peek(&self, key: impl Key) -> Result<Decision, Error> {
        self.request(key).peek().await
    }

    /// See [`Limiter::charge`].
    pub async fn charge(&self, key: impl Key, cost: u64) -> Result<Decision, Error> {
        self.request(key)
            .cost(cost)
            .apply(Op::Charge { delay: 0 })
            .await
    }

    /// See [`Limiter::refund`].
    pub async fn refund(&self, key: impl Key, cost: u64) -> Result<u64, Error> {
        Ok(self
            .request(key)
            .cost(cost)
            .apply(Op::Refund(None))
            .await?
            .remaining)
    }

    /// See [`Limiter::reset`].
    pub async fn reset(&self, key: impl Key) -> Result<bool, Error> {
        let request = self.request(key);
        // The usage first: a request that came in between would otherwise start another ban.
        let had_usage = request.forget().await?;
        Ok(request.unblock().await? || had_usage)
    }

    /// See [`Limiter::wait`].
    pub async fn wait(&self, key: impl Key) -> Result<Decision, Error> {
        self.request(key).wait().await
    }

    /// See [`Limiter::check_all`]. If one request is on a shared store, all must be on that store.
    pub async fn check_all(requests: &[Request<'_, Self>]) -> Result<Decisions, Error> {
        Self::decide_all(requests, Manner::of(Op::Check)).await
    }

    /// See [`Limiter::peek_all`].
    pub async fn peek_all(requests: &[Request<'_, Self>]) -> Result<Decisions, Error> {
        Self::decide_all(requests, Manner::of(Op::Peek)).await
    }

    /// See [`Limiter::wait_all`].
    pub async fn wait_all(requests: &[Request<'_, Self>]) -> Result<Decisions, Error> {
        if has_blocks(requests) || books_remotely(requests) {
            return admit_all(requests, Manner::WAIT).await;
        }
        let decisions = Self::decide_as_given(requests, Manner::WAIT).await?;
        if decisions.overall().delay == 0 {
            return Ok(decisions);
        }
        hold(requests, decisions.0).await
    }

    /// See [`Limiter::check_batch`].
    pub async fn check_batch(requests: &[Request<'_, Self>]) -> Result<Vec<Decision>, Error> {
        if has_blocks(requests) {
            return Box::pin(check_one_by_one(requests)).await;
        }
        #[cfg(feature = "_shared")]
        if let Some(shared) = shared_store_of(requests)? {
            let members: Vec<_> = requests.iter().map(Request::member).collect();
            if requests.iter().any(Request::is_leased) {
                let is_leased = |index: usize| requests[index].is_leased();
                return Ok(Box::pin(shared.check_batch_leased(&members, is_leased)).await);
            }
            return Ok(Box::pin(shared.check_batch(&members)).await);
        }
        Ok(check_batch(requests, |request| {
            request.of(&request.limiter.local)
        }))
    }

    #[inline(always)]
    pub(super) fn decide_all<'a>(
        requests: &'a [Request<'a, Self>],
        manner: Manner,
    ) -> impl Future<Output = Result<Decisions, Error>> {
        Self::decide(requests, manner, has_blocks(requests))
    }

    /// Books but does not wait, and knows nothing of blocks.
    pub(super) fn decide_as_given<'a>(
        requests: &'a [Request<'a, Self>],
        manner: Manner,
    ) -> impl Future<Output = Result<Decisions, Error>> {
        Self::decide(requests, manner, false)
    }

    async fn decide(
        requests: &[Request<'_, Self>],
        manner: Manner,
        heeds_blocks: bool,
    ) -> Result<Decisions, Error> {
        if heeds_blocks {
            return admit_all(requests, manner).await;
        }
        let (op, wait) = (manner.op, manner.waits);
        let each = requests
            .iter()
            .map(|request| if wait { request.waiting() } else { *request }.filed());
        #[cfg(feature = "_shared")]
        if let Some(shared) = shared_store_of(requests)? {
            let may_lease = !manner.needs_receipts;
            if let ([request], Op::Check, true) = (requests, op, may_lease)
                && let Some(decision) =
                    if wait { request.waiting() } else { *request }.check_lease()
            {
                return Ok(Decisions(smallvec::smallvec![decision]));
            }
            return Box::pin(async move {
                let set = Set::new(each, Request::deadline_of(requests))?;
                let members = set.members().map(|(first, item)| Member {
                    key: requests[first].key,
                    item,
                });
                let members: smallvec::SmallVec<[_; 2]> = members.collect();
                if may_lease && requests.iter().any(Request::is_leased) {
                    let leased = set.members().map(|(first, _)| requests[first].is_leased());
                    let leased: smallvec::SmallVec<[_; 8]> = leased.collect();
                    let decisions = shared.decide_leased(op, &members, |index| leased[index]);
                    return Ok(set.answer(Box::pin(decisions).await));
                }
                Ok(set.answer(shared.decide_all(op, &members).await))
            })
            .await;
        }
        Ok(Set::new(each, Request::deadline_of(requests))?.decide_in_memory(op))
    }
}

#[inline]
fn has_blocks(requests: &[Request<'_, AsyncLimiter>]) -> bool {
    requests.iter().any(|it| it.limiter.blocks.is_some())
}

/// A ban that one request starts must meet the next.
async fn check_one_by_one(requests: &[Request<'_, AsyncLimiter>]) -> Result<Vec<Decision>, Error> {
    let mut decisions = Vec::with_capacity(requests.len());
    for request in requests {
        decisions.push(request.check().await?);
    }
    Ok(decisions)
}

#[cfg(feature = "_shared")]
#[inline]
fn shared_store_of<'a>(
    requests: &[Request<'a, AsyncLimiter>],
) -> Result<Option<&'a SharedStore>, Error> {
    let mut stores = requests
        .iter()
        .map(|request| request.limiter.store.shared.as_deref());
    let first = stores.next().flatten();
    let address = |store: Option<&SharedStore>| store.map(std::ptr::from_ref);
    if stores.any(|other| address(other) != address(first)) {
        return Err(Error::invalid(
            "requests in one call must all be in memory, or all on one shared store",
        ));
    }
    Ok(first)
}
