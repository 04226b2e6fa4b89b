//! Limits on requests in flight. A slot is a hit in a sliding counter whose period is the timeout,
//! so a key has few entries however many requests it has in flight.

use std::fmt;
use std::slice;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::Wake;
use std::time::Duration;

use super::Core;
use super::admit::{Manner, admit};
use super::request::{Request, Want};
use crate::algorithm::Op;
use crate::clock::Sleep;
use crate::{Error, Key, Limit, Receipt, Store};

/// Lets each key have so many requests in flight, over all the nodes that share its store.
///
/// ```
/// use spillgate::Concurrency;
///
/// let exports = Concurrency::new(1);
/// let slot = exports.acquire_blocking("alice")?.expect("nothing is in flight");
/// assert!(exports.acquire_blocking("alice")?.is_none());
/// drop(slot);
/// assert!(exports.acquire_blocking("alice")?.is_some());
/// # Ok::<(), spillgate::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Concurrency(pub(super) Core);

impl Concurrency {
    /// A limit within this process. For a shared one, use [`Store::concurrency`].
    pub fn new(slots: u32) -> Self {
        Store::memory().concurrency("default", slots)
    }

    /// Sets how long the slots of a process that has died stay taken: from 100 ms to 1 day, and
    /// 30 s by default. A live one renews its slots three times in that span. Slots that were
    /// taken at about the same time come back together, up to a sixtieth of the timeout late.
    pub fn with_timeout(&self, timeout: Duration) -> Result<Self, Error> {
        let limit = Limit::concurrency(self.0.limit().capacity, timeout)?;
        Ok(Self(self.0.with_limit(limit)))
    }

    /// Takes one of the key's slots, or gives `None` at once if all are taken.
    pub async fn acquire(&self, key: impl Key) -> Result<Option<Slot>, Error> {
        let request = self.0.request(key);
        let mut admission = admit(slice::from_ref(&request), Manner::CHECK).await?;
        // Under the outage policy `allow`, a request is allowed with nothing to hold.
        let slot = admission.slots.pop().map_or(Slot(None), |(_, slot)| slot);
        Ok(admission.decisions.is_allowed().then_some(slot))
    }

    /// As [`acquire`](Self::acquire), blocking the thread while a shared store answers.
    pub fn acquire_blocking(&self, key: impl Key) -> Result<Option<Slot>, Error> {
        self.0.store().block_on(self.acquire(key))
    }

    /// How many of the key's slots are free.
    pub async fn available(&self, key: impl Key) -> Result<u64, Error> {
        Ok(self.0.request(key).entry().apply(Op::Peek).await?.remaining)
    }
}

/// One request in flight. It is renewed for as long as it lives, and dropping it frees it.
#[must_use = "the slot is freed when this is dropped"]
pub struct Slot(Option<Arc<Hold>>);

struct Hold {
    limiter: Core,
    key: u128,
    state: Mutex<State>,
}

struct State {
    /// `None` once someone else is to free the slot.
    receipt: Option<Receipt>,
    /// A slot in a shared store is also counted on this node, in case the store goes away.
    own_copy: Option<Receipt>,
    next_renewal: Option<Sleep>,
}

impl Slot {
    pub(super) fn new(request: Want<'_>, receipt: Receipt) -> Self {
        let hold = Arc::new(Hold {
            limiter: request.limiter.clone(),
            key: request.key,
            state: Mutex::new(State {
                receipt: None,
                own_copy: None,
                next_renewal: None,
            }),
        });
        hold.keep(receipt);
        Self(Some(hold))
    }

    /// Frees the slot, and returns once every node can use it. Dropping it does the same, but does
    /// not wait for a shared store. Nor does this, in the moment when the slot is being renewed.
    pub async fn release(self) {
        // If a renewal is under way, it frees the slot when it ends.
        if let Some(hold) = self.0.and_then(Arc::into_inner)
            && let Some(receipt) = hold.take_receipt()
        {
            // If the store is away, the slot times out.
            let _ = hold
                .request()
                .entry()
                .apply(Op::Refund(Some(receipt)))
                .await;
        }
    }

    /// Stops renewing the slot, so that its receipt stays the same. Dropping it still frees it.
    #[cfg(feature = "policy")]
    pub(crate) fn final_receipt(&self) -> Option<Receipt> {
        let mut state = self.0.as_ref()?.state();
        state.next_renewal = None;
        state.receipt
    }

    /// Leaves the slot taken, for whoever has its receipt to renew and free.
    #[cfg(feature = "policy")]
    pub(crate) fn hand_over(self) {
        self.0.inspect(|hold| _ = hold.take_receipt());
    }
}

impl Hold {
    fn request(&self) -> Want<'_> {
        Request::new(&self.limiter, self.key)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take_receipt(&self) -> Option<Receipt> {
        self.state().receipt.take()
    }

    fn keep(self: &Arc<Self>, receipt: Receipt) {
        let pause = self.limiter.limit().rate.period / 3;
        let renewal = Arc::new(Renewal(Arc::downgrade(self))).into();
        let mut state = self.state();
        state.receipt = Some(receipt);
        if !receipt.degraded && !self.limiter.store().is_memory() {
            let renew = Op::Renew(state.own_copy.unwrap_or(Receipt::NONE));
            state.own_copy = self.request().entry().apply_locally(renew).receipt;
        }
        state.next_renewal = Some(self.limiter.clock().remind(pause, &renewal));
    }

    async fn renew(self: Arc<Self>) {
        if let Some(receipt) = self.take_receipt() {
            self.keep(renew(self.request(), receipt).await);
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if let Some(receipt) = self.state().own_copy {
            let _ = self
                .request()
                .entry()
                .apply_locally(Op::Refund(Some(receipt)));
        }
        if let Some(receipt) = self.take_receipt() {
            self.request().entry().give_back(Op::Refund(Some(receipt)));
        }
    }
}

/// Moves a slot's expiry on. It is taken anew if it had lapsed: its request is in flight.
pub(crate) async fn renew(request: Want<'_>, receipt: Receipt) -> Receipt {
    let renewed = request.entry().apply(Op::Renew(receipt)).await;
    // After a failure the old entry may or may not be there, and others may share its expiry.
    // Leaving it to time out is the safe choice.
    (renewed.ok().and_then(|decision| decision.receipt)).unwrap_or(Receipt::NONE)
}

struct Renewal(Weak<Hold>);

impl Wake for Renewal {
    fn wake(self: Arc<Self>) {
        if let Some(hold) = self.0.upgrade() {
            hold.limiter.store().clone().run_unattended(hold.renew());
        }
    }
}

impl fmt::Debug for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Slot").finish_non_exhaustive()
    }
}
