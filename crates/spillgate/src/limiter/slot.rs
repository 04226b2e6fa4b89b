//! The slots that this process has taken, and their renewal.
//!
//! Most slots are freed long before they need renewing, so none has a timer of its own. A limiter
//! lists its slots, and while it has any, one timer looks through them for those that are due.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::Wake;

use slab::Slab;

use super::core::{Core, WeakCore};
use super::request::{Request, Want};
use crate::Receipt;
use crate::algorithm::Op;
use crate::lock::{Guard, Locked};

const LISTS: usize = 16;
const RENEWALS_PER_TIMEOUT: u64 = 3;
/// Enough that renewals are spread out as their requests were.
const LOOKS_PER_RENEWAL: u64 = 16;

/// One request in flight. It is renewed for as long as it lives, and dropping it frees it.
#[must_use = "the slot is freed when this is dropped"]
pub struct Slot(pub(super) Option<Listed>);

/// Where a slot is in its limiter's [`Taken`].
pub(super) struct Listed {
    limiter: Core,
    list: usize,
    index: usize,
}

/// A limiter's slots.
#[derive(Default)]
pub(super) struct Taken {
    lists: [Locked<Slab<Charge>>; LISTS],
    has_timer: AtomicBool,
}

#[derive(Clone, Copy)]
struct Charge {
    key: u128,
    receipt: Receipt,
    /// A slot in a shared store is also counted on this node, in case the store goes away.
    own_copy: Option<Receipt>,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// The timer has not seen it since it was taken or renewed.
    Fresh,
    Since(u64),
    Renewing,
    /// Its request ended during a renewal, which must free it.
    Abandoned,
    /// Its receipt must stay the same.
    #[cfg(feature = "policy")]
    Final,
}

impl Slot {
    #[inline]
    pub(super) fn new(request: Want<'_>, receipt: Receipt) -> Self {
        let (limiter, list) = (request.limiter.clone(), request.key as usize % LISTS);
        let charge = Charge::new(request, receipt, None);
        let index = limiter.slots().lists[list].lock().insert(charge);
        if !limiter.slots().has_timer.load(SeqCst) {
            Timer::start(&limiter, limiter.clock().now());
        }
        Self(Some(Listed {
            limiter,
            list,
            index,
        }))
    }

    /// Frees the slot, and returns once every node can use it. Dropping it does the same, but does
    /// not wait for a shared store. Nor does this, in the moment when the slot is being renewed.
    pub async fn release(mut self) {
        if let Some(listed) = self.0.take()
            && let Some(charge) = listed.remove()
        {
            let entry = Request::new(&listed.limiter, charge.key).entry();
            // If the store is away, the slot times out.
            let _ = entry.apply(Op::Refund(Some(charge.receipt))).await;
        }
    }

    /// Stops renewing the slot, so that its receipt stays the same. Dropping it still frees it.
    #[cfg(feature = "policy")]
    pub(crate) fn final_receipt(&self) -> Option<Receipt> {
        let listed = self.0.as_ref()?;
        let charge = &mut listed.lock()[listed.index];
        (charge.stage != Stage::Renewing).then(|| {
            charge.stage = Stage::Final;
            charge.receipt
        })
    }

    /// Leaves the slot taken, for whoever has its receipt to renew and free.
    #[cfg(feature = "policy")]
    pub(crate) fn hand_over(mut self) {
        self.0.take().inspect(|listed| _ = listed.remove());
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.as_ref().inspect(|listed| listed.free());
    }
}

impl Listed {
    fn lock(&self) -> Guard<'_, Slab<Charge>> {
        self.limiter.slots().lists[self.list].lock()
    }

    /// The charge that is left to give back to the store, unless a renewal will see to that.
    fn remove(&self) -> Option<Charge> {
        let mut list = self.lock();
        if list[self.index].stage == Stage::Renewing {
            list[self.index].stage = Stage::Abandoned;
            return None;
        }
        let charge = list.remove(self.index);
        drop(list);
        if let Some(own_copy) = charge.own_copy {
            let entry = Request::new(&self.limiter, charge.key).entry();
            let _ = entry.apply_locally(Op::Refund(Some(own_copy)));
        }
        Some(charge)
    }

    fn free(&self) {
        if let Some(charge) = self.remove() {
            let entry = Request::new(&self.limiter, charge.key).entry();
            entry.give_back(Op::Refund(Some(charge.receipt)));
        }
    }

    async fn renew(self, old: Charge) {
        let request = Request::new(&self.limiter, old.key);
        let new = Charge::new(request, renew(request, old.receipt).await, old.own_copy);
        let replaced = std::mem::replace(&mut self.lock()[self.index], new);
        if replaced.stage == Stage::Abandoned {
            self.free();
        }
    }
}

impl Charge {
    #[inline]
    fn new(request: Want<'_>, receipt: Receipt, mut own_copy: Option<Receipt>) -> Self {
        if !receipt.degraded && !request.limiter.store().is_memory() {
            let renew = Op::Renew(own_copy.unwrap_or(Receipt::NONE));
            own_copy = request.entry().apply_locally(renew).receipt;
        }
        Self {
            key: request.key,
            receipt,
            own_copy,
            stage: Stage::Fresh,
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

struct Timer {
    limiter: WeakCore,
    /// No fresh slot is older than this.
    started_at: u64,
}

impl Timer {
    #[cold]
    fn start(limiter: &Core, started_at: u64) {
        if !limiter.slots().has_timer.swap(true, SeqCst) {
            let timer = Arc::new(Self {
                limiter: limiter.downgrade(),
                started_at,
            });
            let pause = renewal_interval(limiter) / LOOKS_PER_RENEWAL;
            limiter.clock().schedule(pause, timer.into());
        }
    }
}

impl Wake for Timer {
    fn wake(self: Arc<Self>) {
        let Some(limiter) = self.limiter.upgrade() else {
            return;
        };
        let (now, interval) = (limiter.clock().now(), renewal_interval(&limiter));
        let (mut due, mut has_any) = (Vec::new(), false);
        // With the flag down first, a slot that is taken now is either seen or starts a timer.
        limiter.slots().has_timer.store(false, SeqCst);
        for (list, charges) in limiter.slots().lists.iter().enumerate() {
            let mut charges = charges.lock();
            has_any |= !charges.is_empty();
            if charges.is_empty() {
                *charges = Slab::new();
            }
            for (index, charge) in charges.iter_mut() {
                if charge.stage == Stage::Fresh {
                    charge.stage = Stage::Since(self.started_at);
                }
                if matches!(charge.stage, Stage::Since(since) if since + interval <= now) {
                    charge.stage = Stage::Renewing;
                    due.push((list, index, *charge));
                }
            }
        }
        if has_any {
            Self::start(&limiter, now);
        }
        for (list, index, charge) in due {
            let listed = Listed {
                limiter: limiter.clone(),
                list,
                index,
            };
            limiter.store().run_unattended(listed.renew(charge));
        }
    }
}

fn renewal_interval(limiter: &Core) -> u64 {
    limiter.limit().rate.period / RENEWALS_PER_TIMEOUT
}

impl fmt::Debug for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Slot").finish_non_exhaustive()
    }
}
