//! Undoes what was done for a caller that leaves before it learns of it.

use crate::algorithm::Op;
use crate::{AsyncLimiter, Decision, Receipt, Request};

/// Steps that are taken when this is dropped, without waiting for the store, unless it is claimed.
#[derive(Default)]
pub(crate) struct Unclaimed(Vec<(AsyncLimiter, Request<'static, ()>, Undo)>);

enum Undo {
    GiveBack(Op, Receipt),
    #[cfg(feature = "policy")]
    InMemory(Op),
}

impl Unclaimed {
    /// Gives back what `decision` charged, if anything. Unless it `is_due`, that is a booked turn.
    pub fn add_charge(
        &mut self,
        request: Request<'_, AsyncLimiter>,
        decision: &Decision,
        is_due: bool,
    ) {
        if let Some(receipt) = decision.receipt {
            let op = match is_due {
                true => receipt.refund(&request.limiter.limit()),
                false => Op::Cancel(receipt),
            };
            self.push(request, Undo::GiveBack(op, receipt));
        }
    }

    /// Applies `op` in the store or, if `is_local`, in what stands in for it.
    #[cfg(feature = "policy")]
    pub fn add_step(&mut self, request: Request<'_, AsyncLimiter>, op: Op, is_local: bool) {
        let undo = match is_local {
            true => Undo::InMemory(op),
            false => Undo::GiveBack(op, Receipt::NONE),
        };
        self.push(request, undo);
    }

    fn push(&mut self, request: Request<'_, AsyncLimiter>, undo: Undo) {
        self.0
            .push((request.limiter.clone(), request.of(&()), undo));
    }

    /// The caller has what was done for it.
    pub fn claim(mut self) {
        self.0.clear();
    }
}

impl Drop for Unclaimed {
    fn drop(&mut self) {
        for (limiter, request, undo) in &self.0 {
            match *undo {
                Undo::GiveBack(op, receipt) => request.of(limiter).give_back(op, receipt),
                #[cfg(feature = "policy")]
                Undo::InMemory(op) => _ = request.of(limiter).apply_locally(op),
            }
        }
    }
}
