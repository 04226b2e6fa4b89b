//! Limits on requests in flight. A slot is a hit in a sliding counter whose period is the timeout,
//! so a key has few entries however many requests it has in flight.

use std::slice;
use std::time::Duration;

use super::admit::{Manner, admit, check_at_once};
use super::{Core, Slot};
use crate::algorithm::Op;
use crate::{Error, Key, Limit, Store};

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
        if let Some(decision) = check_at_once(request) {
            return Ok(decision.receipt.map(|it| Slot::new(request, it)));
        }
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
