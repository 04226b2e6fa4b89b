//! The long way to a decision, for sets with bans, pauses or concurrency, and for reservations.

use std::pin::Pin;

use smallvec::SmallVec;

use super::blocks::Probed;
use super::concurrency::Slot;
use super::unclaimed::Unclaimed;
use super::wait::{book, until_turn};
use crate::algorithm::Op;
use crate::rate::SECOND;
use crate::{AsyncLimiter, Decisions, Error, Request};

/// How a set is decided.
#[derive(Clone, Copy)]
pub(crate) struct Manner {
    pub op: Op,
    /// Holds the caller until its turn.
    pub waits: bool,
    /// Spends from no lease, since only a charge in the store has a receipt.
    #[cfg_attr(not(feature = "_shared"), allow(dead_code))]
    pub needs_receipts: bool,
    /// False if a rejection may be for our own lack of patience, and not the client's fault.
    pub may_ban: bool,
}

impl Manner {
    pub const fn of(op: Op) -> Self {
        Self {
            op,
            waits: false,
            needs_receipts: false,
            may_ban: true,
        }
    }

    pub const WAIT: Self = Self {
        waits: true,
        ..Self::of(Op::Check)
    };
}

pub(crate) struct Admission {
    pub decisions: Decisions,
    /// Each with the position of its request, whose receipt it has taken.
    pub slots: Vec<(usize, Slot)>,
    /// How much of the delay is for a pause, so that no earlier turn can shorten it.
    pub(super) paused_for: u64,
}

/// The long way to a decision, kept out of the futures of the short one.
pub(super) type Detour<'a, T> = Pin<Box<dyn Future<Output = Result<T, Error>> + Send + 'a>>;

#[inline(never)]
pub(super) fn admit_all<'a>(
    requests: &'a [Request<'a, AsyncLimiter>],
    manner: Manner,
) -> Detour<'a, Decisions> {
    Box::pin(async move { Ok(admit(requests, manner).await?.decisions) })
}

/// Decides `requests`, all or nothing.
pub(crate) async fn admit(
    requests: &[Request<'_, AsyncLimiter>],
    manner: Manner,
) -> Result<Admission, Error> {
    if !manner.waits {
        return decide_to_the_end(requests, manner).await;
    }
    let waiting = SmallVec::<[_; 2]>::from_iter(requests.iter().map(|it| it.waiting()));
    let admission = book(&waiting, manner).await?;
    if admission.decisions.overall().delay == 0 {
        return Ok(admission);
    }
    Box::pin(until_turn(requests, manner, admission)).await
}

/// A caller that left while the store was deciding would leave its slots taken, and its estimates
/// charged with nobody to settle them. So a task of its own decides, and if nobody wants the answer,
/// all goes back.
pub(super) async fn decide_to_the_end(
    requests: &[Request<'_, AsyncLimiter>],
    manner: Manner,
) -> Result<Admission, Error> {
    if let Some(first) = requests
        .iter()
        .find(|it| it.is_for_a_slot() || it.is_estimate)
        && !first.limiter.store().is_memory()
    {
        let owned = Vec::from_iter(requests.iter().map(|it| (it.limiter.clone(), it.of(&()))));
        let task = first.limiter.store().run_to_the_end(async move {
            let requests = Vec::from_iter(owned.iter().map(|(limiter, it)| it.of(limiter)));
            let admission = decide(&requests, manner).await?;
            let mut unclaimed = Unclaimed::default();
            for (request, decision) in requests.iter().zip(admission.decisions.each()) {
                unclaimed.add_charge(*request, decision, decision.delay == 0);
            }
            Ok((admission, unclaimed))
        });
        let (admission, unclaimed) = task.await?;
        unclaimed.claim();
        return Ok(admission);
    }
    decide(requests, manner).await
}

pub(super) async fn decide(
    requests: &[Request<'_, AsyncLimiter>],
    manner: Manner,
) -> Result<Admission, Error> {
    let probed = Probed::new(requests);
    let without_waiting = Manner {
        waits: false,
        ..manner
    };
    let mut decisions = AsyncLimiter::decide_as_given(&probed.all, without_waiting).await?;
    let mut slots = Vec::new();
    for (index, (request, decision)) in requests.iter().zip(&mut decisions.0).enumerate() {
        if request.is_for_a_slot() {
            let receipt = decision.receipt.take();
            slots.extend(receipt.map(|receipt| (index, Slot::new(*request, receipt))));
            // The ledger knows when slots time out, but most are freed long before.
            if decision.retry_after().is_some() {
                decision.retry_after = decision.retry_after.min(SECOND);
            }
            decision.reset_after = decision.reset_after.min(SECOND);
            decision.next_unit_after = decision.next_unit_after.min(SECOND);
        }
    }
    if manner.op == Op::Check && manner.may_ban && !decisions.is_allowed() {
        Box::pin(probed.ban_offenders(&mut decisions.0)).await?;
    }
    let probes = decisions.0[requests.len()..].iter();
    Ok(Admission {
        paused_for: probes.map(|probe| probe.reset_after).max().unwrap_or(0),
        decisions: Decisions(probed.fold(decisions.0)),
        slots,
    })
}

impl Request<'_, AsyncLimiter> {
    fn is_for_a_slot(&self) -> bool {
        self.limiter.limit().is_concurrency()
    }
}
