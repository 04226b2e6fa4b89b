//! One request of an [`AsyncLimiter`], on its way to memory, a lease or a shared store.

use std::slice;

use smallvec::smallvec;

use super::admission::{Detour, Manner, admit};
use super::wait::{books_remotely, hold};
use crate::algorithm::Op;
use crate::clock::Clock;
use crate::store::memory::Item;
#[cfg(feature = "_shared")]
use crate::store::shared::{Member, SharedStore};
use crate::{AsyncLimiter, Decision, Error, MemoryStore, Receipt, Request};

impl<'a> Request<'a, AsyncLimiter> {
    /// Admits and charges the request, or rejects it. It does not wait out any delay.
    #[inline]
    pub async fn check(self) -> Result<Decision, Error> {
        match self.check_in_memory() {
            Some(decision) => Ok(decision),
            None => Ok(self.apply(Op::Check).await?.field_by_field()),
        }
    }

    /// Says whether the request would pass, and charges nothing.
    pub async fn peek(self) -> Result<Decision, Error> {
        self.apply(Op::Peek).await
    }

    /// Gives back up to this request's cost from the charge that `receipt` names, as far as that
    /// still counts, and returns what then remains.
    pub async fn refund(self, receipt: Receipt) -> Result<u64, Error> {
        let (request, op) = self.refunding(receipt, &self.limiter.limit());
        Ok(request.apply(op).await?.remaining)
    }

    /// Books the request's turn and waits for it. Dropping the future hands the turn to those
    /// behind it.
    pub async fn wait(self) -> Result<Decision, Error> {
        if self.limiter.blocks.is_some() || books_remotely(slice::from_ref(&self)) {
            return self.admit(Manner::WAIT).await;
        }
        let decision = self.waiting().apply_alone(Op::Check).await?;
        if decision.delay == 0 {
            return Ok(decision);
        }
        Ok(hold(slice::from_ref(&self), smallvec![decision]).await?.0[0])
    }

    /// [`check`](Self::check) with no future to build, or `None` if it takes more than that.
    #[inline(always)]
    pub(crate) fn check_in_memory(&self) -> Option<Decision> {
        let limiter = self.limiter;
        if !limiter.store.is_memory() {
            return None;
        }
        if limiter.blocks.is_some() {
            return (self.out_of_line(Self::check_beside_blocks)).map(|it| it.field_by_field());
        }
        Some(
            self.of(&limiter.local)
                .apply_inline(|| Op::Check, Clock::now),
        )
    }

    #[inline(always)]
    pub(super) fn filed(&self) -> (&'a MemoryStore, Item) {
        let local = &self.limiter.local;
        let mut item = self.item_under(local.terms());
        // A shared store's digest can be worked out by anyone, who could then aim at one table slot.
        if !self.limiter.store.is_memory() {
            item.digest = local.store().digest(&item.digest);
        }
        (local.store(), item)
    }

    #[cfg(feature = "_shared")]
    pub(super) fn is_leased(&self) -> bool {
        self.limiter.is_leased()
    }

    /// The check, if a lease can decide it.
    #[cfg(feature = "_shared")]
    #[inline(always)]
    pub(super) fn check_lease(&self) -> Option<Decision> {
        let (leases, copy) = (self.limiter.leases.as_ref()?, &mut None);
        let terms = self.limiter.local.terms_in(copy);
        let may_wait = self.patience(&terms.limit).room > 0;
        leases.check(self.key, terms, self.cost, may_wait)
    }

    #[cfg(feature = "_shared")]
    pub(super) fn member(&self) -> Member {
        Member {
            key: self.key,
            item: self.filed().1,
        }
    }

    #[inline(always)]
    pub(crate) fn apply(self, op: Op) -> impl Future<Output = Result<Decision, Error>> {
        self.run(op, self.limiter.blocks.is_some())
    }

    /// One operation on the limit's own state, with no regard to blocks.
    #[inline(always)]
    pub(crate) fn apply_alone(self, op: Op) -> impl Future<Output = Result<Decision, Error>> {
        self.run(op, false)
    }

    #[inline(never)]
    fn admit(self, manner: Manner) -> Detour<'a, Decision> {
        Box::pin(async move { Ok(admit(slice::from_ref(&self), manner).await?.decisions.0[0]) })
    }

    async fn run(self, op: Op, heeds_blocks: bool) -> Result<Decision, Error> {
        if heeds_blocks && matches!(op, Op::Check | Op::Peek) {
            return self.admit(Manner::of(op)).await;
        }
        #[cfg(feature = "_shared")]
        if let Some(shared) = &self.limiter.store.shared {
            if op == Op::Check
                && let Some(decision) = self.check_lease()
            {
                return Ok(decision);
            }
            return self.ask(shared, op).await;
        }
        Ok(self.apply_locally(op))
    }

    /// The trip to a shared store, for what no lease could decide.
    #[cfg(feature = "_shared")]
    pub(super) async fn ask(self, shared: &SharedStore, op: Op) -> Result<Decision, Error> {
        // Boxed, so that a call on the memory store does not carry a large future.
        if self.is_leased() && matches!(op, Op::Check | Op::Peek) {
            let decide =
                async move { shared.decide_leased(op, &[self.member()], |_| true).await[0] };
            return Ok(Box::pin(decide).await);
        }
        Box::pin(shared.apply(op, self.member())).await
    }

    /// Forgets the key's usage, but none of its blocks, and says whether it had any.
    pub(crate) async fn forget(self) -> Result<bool, Error> {
        Ok(self.apply_alone(Op::Reset).await?.reset_after > 0)
    }

    /// Goes to memory, which is the store or else stands in for it in an outage.
    #[inline]
    pub(crate) fn apply_locally(self, op: Op) -> Decision {
        let (store, item) = self.filed();
        store.apply(op, &item)
    }

    /// Refunds or cancels the charge that `receipt` names, without waiting for the store.
    #[cfg_attr(not(feature = "_shared"), allow(unused_variables))]
    pub(super) fn give_back(self, op: Op, receipt: Receipt) {
        #[cfg(feature = "_shared")]
        if let Some(shared) = &self.limiter.store.shared {
            return shared.give_back(self.member(), op, receipt.degraded);
        }
        let _ = self.apply_locally(op);
    }

    /// Makes the next request on this limit and key ask a shared store.
    pub(super) fn forget_rejection(&self) {
        #[cfg(feature = "_shared")]
        if let Some(shared) = &self.limiter.store.shared {
            shared.forget_rejection(&self.member());
        }
    }
}
