//! Holding a caller until its booked turn.

use smallvec::SmallVec;

use super::admission::{Admission, Detour, Manner, decide_to_the_end};
use super::queue::{self, Booking};
use crate::decision::DecisionList;
use crate::{AsyncLimiter, Decisions, Error, Request};

/// Books a turn for a caller that will wait for it.
pub(super) async fn book(
    requests: &[Request<'_, AsyncLimiter>],
    manner: Manner,
) -> Result<Admission, Error> {
    #[cfg(feature = "_shared")]
    if books_remotely(requests) {
        return super::in_flight::book(requests, manner).await;
    }
    decide_to_the_end(requests, manner).await
}

/// Whether every booking of these takes a trip to a store, during which the caller may leave.
#[inline]
pub(super) fn books_remotely(requests: &[Request<'_, AsyncLimiter>]) -> bool {
    requests
        .first()
        .is_some_and(|first| !first.limiter.store.is_memory())
        && !requests.iter().all(|it| it.limiter.is_leased())
}

/// Waits out the delay, if any, of requests that have been decided in this `manner`.
pub(super) async fn until_turn(
    requests: &[Request<'_, AsyncLimiter>],
    manner: Manner,
    mut admission: Admission,
) -> Result<Admission, Error> {
    let mut waited = 0;
    while admission.decisions.overall().delay > 0 {
        let (time, has_turn) = queue_up(requests, &mut admission).await;
        waited += time;
        if has_turn && !is_any_paused(requests).await? {
            break;
        }
        // A pause began or a limit changed while we waited, so we queue again.
        for (request, decision) in requests.iter().zip(admission.decisions.each()) {
            if let Some(receipt) = decision.receipt.filter(|_| has_turn)
                && !request.is_emptied_by_pause(requests)
            {
                request.give_back(receipt.refund(&request.limiter.limit()), receipt);
            }
        }
        admission.slots.clear();
        let again = requests.iter().map(|it| it.waiting().having_waited(waited));
        admission = book(&SmallVec::<[_; 2]>::from_iter(again), manner).await?;
    }
    if admission.decisions.is_allowed() {
        (admission.decisions.0.iter_mut()).for_each(|decision| decision.delay = waited);
    }
    Ok(admission)
}

/// [`until_turn`] for limiters without blocks, kept out of the futures of calls that need not wait.
#[inline(never)]
pub(super) fn hold<'a>(
    requests: &'a [Request<'a, AsyncLimiter>],
    decisions: DecisionList,
) -> Detour<'a, Decisions> {
    Box::pin(async move {
        let admission = Admission {
            decisions: Decisions(decisions),
            slots: Vec::new(),
            paused_for: 0,
        };
        Ok(until_turn(requests, Manner::WAIT, admission)
            .await?
            .decisions)
    })
}

/// Returns how long it took, and whether it ended with a turn, to which the receipts then belong.
pub(super) async fn queue_up(
    requests: &[Request<'_, AsyncLimiter>],
    admission: &mut Admission,
) -> (u64, bool) {
    let delay = admission.decisions.overall().delay;
    let mut least = admission.paused_for;
    let mut bookings = SmallVec::<[Booking<'_>; 2]>::new();
    for (&request, &decision) in requests.iter().zip(admission.decisions.each()) {
        let limit = request.limiter.limit();
        if decision.receipt.is_none() {
            // A cost of 0 books nothing, but may be waiting for a debt to clear.
            if request.cost == 0 && (decision.remaining == 0 || limit.is_leaky()) {
                least = delay;
            }
        } else if let Some(same) = bookings.iter_mut().find(|it| it.is_for(&request)) {
            // The store made one charge of both, under the tighter limit.
            let cost = same.request.cost + request.cost;
            if limit.capacity < same.limit.capacity {
                (same.request, same.limit) = (request, limit);
            }
            same.request = same.request.cost(cost);
        } else {
            bookings.push(Booking {
                request,
                limit,
                decision,
            });
        }
    }
    let outcome = queue::wait(requests[0].limiter.clock(), &bookings, least, delay).await;
    for (booking, receipt) in bookings.iter().zip(outcome.receipts.iter().flatten()) {
        let each = requests.iter().zip(&mut admission.decisions.0);
        for (_, decision) in each.filter(|(request, _)| booking.is_for(request)) {
            decision.receipt = Some(*receipt);
        }
    }
    (outcome.waited, outcome.receipts.is_some())
}

async fn is_any_paused(requests: &[Request<'_, AsyncLimiter>]) -> Result<bool, Error> {
    for request in requests {
        if request.is_paused().await? {
            return Ok(true);
        }
    }
    Ok(false)
}
