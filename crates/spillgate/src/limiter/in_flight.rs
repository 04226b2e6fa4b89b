//! Deciding at a shared store, for a caller that may leave before the answer comes.
//!
//! A plain check stays charged. But a slot would stay taken until it times out, an estimate would
//! have nobody to settle it, and a booked turn would go unused. So those are undone.

use futures_util::future::{BoxFuture, FutureExt};

use super::admit::{Admission, Manner, decide};
use super::request::{Request, Want};
use super::{Core, wait};
use crate::{Error, Store};

type Owned = Vec<(Core, Request<'static, ()>)>;

/// A decision on its way. If it is dropped, the store's runtime sees it through and undoes it.
struct InFlight<'a> {
    store: &'a Store,
    trip: Option<BoxFuture<'static, (Result<Admission, Error>, Owned)>>,
}

pub(super) async fn decide_or_undo(
    requests: &[Want<'_>],
    manner: Manner,
) -> Result<Admission, Error> {
    let owned = Owned::from_iter(requests.iter().map(|it| (it.limiter.clone(), it.of(&()))));
    let trip = async move {
        let admission = decide(&borrowed(&owned), manner).await;
        (admission, owned)
    };
    let mut in_flight = InFlight {
        store: requests[0].limiter.store(),
        trip: None,
    };
    let (admission, _) = in_flight.trip.insert(trip.boxed()).await;
    in_flight.trip = None;
    admission
}

fn borrowed(owned: &Owned) -> Vec<Want<'_>> {
    Vec::from_iter(owned.iter().map(|(limiter, it)| it.of(limiter)))
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        let Some(trip) = self.trip.take() else { return };
        self.store.run_unattended(async move {
            // Slots free themselves when the admission is dropped.
            let (Ok(mut admission), owned) = trip.await else {
                return;
            };
            let requests = borrowed(&owned);
            if admission.decisions.overall().delay > 0 {
                // The store would not take back a turn from the middle of the line. Joining the
                // line and leaving at once hands it to the next waiter.
                wait::queue_up(&requests, &mut admission).now_or_never();
                return;
            }
            for (request, decision) in requests.iter().zip(admission.decisions.each()) {
                (decision.receipt).inspect(|receipt| request.undo(*receipt));
            }
        });
    }
}
