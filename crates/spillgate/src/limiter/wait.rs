//! Holding a caller until its booked turn.

use crate::clock::Clock;
use crate::{Decision, Receipt};

/// Sleeps out the delay of an admitted request or set. If the future is dropped first, `cancel`
/// gets the index and receipt of each charge.
pub(super) async fn until_turn(
    clock: &Clock,
    decisions: &[Decision],
    cancel: impl FnMut(usize, Receipt),
) {
    let delay = decisions
        .iter()
        .map(|decision| decision.delay)
        .max()
        .unwrap_or(0);
    if delay > 0 && decisions.iter().all(Decision::is_allowed) {
        let mut booking = Booking { decisions, cancel };
        clock.sleep(delay).await;
        booking.decisions = &[];
    }
}

struct Booking<'a, F: FnMut(usize, Receipt)> {
    decisions: &'a [Decision],
    cancel: F,
}

impl<F: FnMut(usize, Receipt)> Drop for Booking<'_, F> {
    fn drop(&mut self) {
        for (index, decision) in self.decisions.iter().enumerate() {
            if let Some(receipt) = decision.receipt {
                (self.cancel)(index, receipt);
            }
        }
    }
}
