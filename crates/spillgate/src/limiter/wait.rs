//! Delaying a caller until its booked turn.

use smallvec::SmallVec;

use super::admit::{Admission, Manner, book};
use super::blocks::{is_any_paused, is_emptied_by_pause};
use super::queue::{self, Booking};
use super::request::Want;
use crate::Error;

/// Waits out the delay, if any, of requests that have been decided in this `manner`.
pub(super) async fn until_turn(
    requests: &[Want<'_>],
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
                && !is_emptied_by_pause(request, requests)
            {
                request.undo(receipt);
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

/// Returns how long it took, and whether it ended with a turn, to which the receipts then belong.
pub(super) async fn queue_up(requests: &[Want<'_>], admission: &mut Admission) -> (u64, bool) {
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
