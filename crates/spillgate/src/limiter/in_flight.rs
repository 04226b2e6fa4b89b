//! Booking a turn at a shared store, for a caller that may leave before the answer comes.

use futures_util::future::{BoxFuture, FutureExt};

use super::admission::{Admission, Manner, decide};
use super::unclaimed::Unclaimed;
use super::wait::queue_up;
use crate::{AsyncLimiter, Error, Request, Store};

type Owned = Vec<(AsyncLimiter, Request<'static, ()>)>;
type Booked = (Result<Admission, Error>, Owned);

/// A booking on its way. If its caller leaves, it still joins the line, and leaves at once, so
/// that its turn goes to the next waiter. The store alone would refuse it back.
/// If it needed no wait, its charge is given back.
struct InFlight<'a>(&'a Store, Option<BoxFuture<'static, Booked>>);

pub(super) async fn book(
    requests: &[Request<'_, AsyncLimiter>],
    manner: Manner,
) -> Result<Admission, Error> {
    let owned = Owned::from_iter(requests.iter().map(|it| (it.limiter.clone(), it.of(&()))));
    let trip = async move {
        let admission = decide(&borrowed(&owned), manner).await;
        (admission, owned)
    };
    let mut in_flight = InFlight(requests[0].limiter.store(), None);
    let (admission, _) = in_flight.1.insert(trip.boxed()).await;
    in_flight.1 = None;
    admission
}

fn borrowed(owned: &Owned) -> Vec<Request<'_, AsyncLimiter>> {
    Vec::from_iter(owned.iter().map(|(limiter, it)| it.of(limiter)))
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        let (Some(shared), Some(trip)) = (&self.0.shared, self.1.take()) else {
            return;
        };
        drop(shared.spawn(async move {
            let (Ok(mut admission), owned) = trip.await else {
                return;
            };
            let requests = borrowed(&owned);
            if admission.decisions.overall().delay > 0 {
                queue_up(&requests, &mut admission).now_or_never();
                return;
            }
            let mut unclaimed = Unclaimed::default();
            for (request, decision) in requests.iter().zip(admission.decisions.each()) {
                unclaimed.add_charge(*request, decision, true);
            }
        }));
    }
}
