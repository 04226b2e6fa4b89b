//! Charging an estimate, and correcting it once the real cost is known.

use super::admission::{Manner, admit};
use crate::algorithm::Op;
use crate::clock::Clock;
use crate::{AsyncLimiter, Decision, Decisions, Error, Key, Limit, Limiter, Receipt, Request};

/// A charge whose real cost is not yet known. Settle it once; if it is dropped, it stays charged.
///
/// ```
/// use spillgate::{Limit, Limiter, Rate};
///
/// let tokens = Limiter::new(Limit::sliding_counter(Rate::per_minute(10_000)));
/// let reservation = tokens.reserve("alice", 1000)?;
/// if reservation.is_allowed() {
///     let used = 400;
///     assert_eq!(reservation.settle(used), 9600);
/// }
/// # Ok::<(), spillgate::Error>(())
/// ```
///
/// If the call cost less than its estimate, the key ends up as if the real cost had been charged
/// in the first place. An excess is charged at the time of settling, into debt if need be. To
/// count only failures, reserve 1 and settle at 0 on success.
#[derive(Debug)]
#[must_use = "the request may have been rejected"]
pub struct Reservation<'a, L = Limiter> {
    request: Request<'a, L>,
    decision: Decision,
}

impl<'a, L> Reservation<'a, L> {
    /// Whether the estimate was admitted and charged.
    pub fn is_allowed(&self) -> bool {
        self.decision.is_allowed()
    }

    /// The decision on the estimate or, in a set, on all of them as one.
    pub fn decision(&self) -> Decision {
        Decision {
            receipt: None,
            ..self.decision
        }
    }

    fn each<const N: usize>(requests: [Request<'a, L>; N], decisions: &Decisions) -> [Self; N] {
        let overall = decisions.overall();
        std::array::from_fn(|index| Self {
            request: requests[index],
            decision: Decision {
                receipt: decisions.each()[index].receipt,
                ..overall
            },
        })
    }

    /// `limiter` is the request's own, or the one that does its work in memory.
    #[inline(always)]
    fn settle_in_memory(&self, limiter: &Limiter, cost: u64) -> u64 {
        // Plain numbers stay in registers, where a request or a receipt would be copied about.
        #[inline(never)]
        fn correct(
            limiter: &Limiter,
            key: u64,
            estimate: u64,
            cost: u64,
            time: u64,
            level: u128,
        ) -> u64 {
            let request = Request::new(limiter, key.into()).cost(estimate);
            let receipt = Receipt::new(time, level, estimate);
            let decision = match request.correction(&limiter.limit(), Some(receipt), cost) {
                Some((rest, Op::Refund(Some(receipt)))) => {
                    rest.apply_inline(|| Op::Refund(Some(receipt)), Clock::now)
                }
                Some((excess, _)) => excess.apply_inline(|| Op::Charge { delay: 0 }, Clock::now),
                None => return Request::new(limiter, key.into()).cost(0).peek().remaining,
            };
            decision.remaining
        }
        let Request {
            key,
            cost: estimate,
            ..
        } = self.request;
        if let Some(receipt) = self.decision.receipt.filter(|receipt| receipt.is_marked) {
            return settle_marked(Request::new(limiter, key), estimate, cost, receipt);
        }
        let Receipt { time, level, .. } = self.decision.receipt.unwrap_or(Receipt::NONE);
        let cost = if self.is_allowed() { cost } else { estimate };
        correct(limiter, key as u64, estimate, cost, time, level)
    }
}

#[inline(never)]
fn settle_marked(request: Request<'_>, estimate: u64, cost: u64, receipt: Receipt) -> u64 {
    let (rest, op) = (
        estimate.saturating_sub(cost),
        receipt.refund(&request.limiter.limit()),
    );
    let decision = request.cost(rest).apply(op);
    match cost.saturating_sub(estimate) {
        0 if rest == 0 => request.cost(0).peek().remaining,
        0 => decision.remaining,
        excess => {
            request
                .cost(excess)
                .apply(Op::Charge { delay: 0 })
                .remaining
        }
    }
}

impl Reservation<'_> {
    /// Corrects the charge to `cost`, and returns what then remains of its limit. A reservation
    /// that was rejected charges nothing.
    #[inline]
    pub fn settle(self, cost: u64) -> u64 {
        self.settle_in_memory(self.request.limiter, cost)
    }
}

impl Reservation<'_, AsyncLimiter> {
    /// Corrects the charge to `cost`, and returns what then remains of its limit. A reservation
    /// that was rejected charges nothing.
    ///
    /// # Errors
    /// If there is something to give back and the store is away. The estimate then stays charged.
    #[inline]
    pub async fn settle(self, cost: u64) -> Result<u64, Error> {
        let Self { request, decision } = &self;
        if request.limiter.store.is_memory() {
            return Ok(self.settle_in_memory(&request.limiter.local, cost));
        }
        let correction = request.settling(decision.receipt, cost);
        let correction = correction.filter(|_| decision.is_allowed());
        let (request, op) = correction.unwrap_or((request.cost(0), Op::Peek));
        Ok(request.apply(op).await?.remaining)
    }
}

impl Request<'_, AsyncLimiter> {
    /// The [`correction`](Self::correction) of this request's charge. If that is no refund, a mark
    /// that the charge has is taken away here, and the caller need not wait for it.
    pub(crate) fn settling(self, receipt: Option<Receipt>, cost: u64) -> Option<(Self, Op)> {
        let limit = self.limiter.limit();
        if let Some(receipt) = receipt.filter(|receipt| receipt.is_marked && cost >= self.cost) {
            self.cost(0).give_back(receipt.refund(&limit), receipt);
        }
        self.correction(&limit, receipt, cost)
    }
}

impl<L> Request<'_, L> {
    /// What turns this request's charge into one of `cost`, if anything must.
    #[inline(always)]
    fn correction(self, limit: &Limit, receipt: Option<Receipt>, cost: u64) -> Option<(Self, Op)> {
        let op = match cost.cmp(&self.cost) {
            std::cmp::Ordering::Less => receipt?.refund(limit),
            std::cmp::Ordering::Equal => return None,
            std::cmp::Ordering::Greater => Op::Charge { delay: 0 },
        };
        Some((self.cost(cost.abs_diff(self.cost)).estimate(false), op))
    }
}

impl Limit {
    #[inline]
    pub(crate) fn ensure_settleable(&self) -> Result<(), Error> {
        if self.is_leaky() {
            return Err(Error::invalid(
                "a leaky bucket's turn cannot be settled afterwards, since others have queued \
                 behind it. Use token-bucket, which admits the same requests",
            ));
        }
        Ok(())
    }
}

impl Limiter {
    /// Admits and charges an estimate, or rejects it.
    ///
    /// # Errors
    /// For a leaky bucket, whose turns cannot be settled afterwards.
    #[inline(always)]
    pub fn reserve(&self, key: impl Key, estimate: u64) -> Result<Reservation<'_>, Error> {
        self.limit().ensure_settleable()?;
        let request = self.request(key).cost(estimate).estimate(true);
        let decision = request.check();
        Ok(Reservation { request, decision })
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
        (requests.iter()).try_for_each(|it| it.limiter.limit().ensure_settleable())?;
        let requests = requests.map(|request| request.estimate(true));
        Ok(Reservation::each(requests, &Self::check_all(&requests)?))
    }
}

impl AsyncLimiter {
    /// See [`Limiter::reserve`]. It asks the store even if the limiter is [leased](Self::leased).
    /// If the future is dropped, nothing stays charged.
    #[inline]
    pub async fn reserve(
        &self,
        key: impl Key,
        estimate: u64,
    ) -> Result<Reservation<'_, Self>, Error> {
        if let Some(limiter) = self.as_plain() {
            let Reservation { request, decision } = limiter.reserve(key, estimate)?;
            let request = request.of(self);
            return Ok(Reservation { request, decision });
        }
        let request = self.request(key).cost(estimate).estimate(true);
        if !self.store.is_memory() {
            let [reservation] = Box::pin(Self::reserve_all([request])).await?;
            return Ok(reservation);
        }
        self.limit().ensure_settleable()?;
        let decision = request.check().await?;
        Ok(Reservation { request, decision })
    }

    /// See [`Limiter::reserve_all`].
    pub async fn reserve_all<const N: usize>(
        requests: [Request<'_, Self>; N],
    ) -> Result<[Reservation<'_, Self>; N], Error> {
        (requests.iter()).try_for_each(|it| it.limiter.limit().ensure_settleable())?;
        let requests = requests.map(|request| request.estimate(true));
        let manner = Manner {
            needs_receipts: true,
            ..Manner::of(Op::Check)
        };
        let admission = admit(&requests, manner).await?;
        Ok(Reservation::each(requests, &admission.decisions))
    }
}
