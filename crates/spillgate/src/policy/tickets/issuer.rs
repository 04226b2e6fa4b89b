//! The markers of the tickets that are out.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::format::{Entry, Ticket};
use crate::algorithm::Op;
use crate::limit::Role;
use crate::limiter::Unclaimed;
use crate::{AsyncLimiter, Error, Limit, Rate, Request, Store};

const LIFE: Duration = Duration::from_secs(3600);
const MARK: Op = Op::Charge { delay: 0 };

/// Keeps the markers, and makes each ticket unlike any other.
pub(in crate::policy) struct Issuer {
    markers: AsyncLimiter,
    random: RandomState,
    issued: AtomicU64,
}

impl Issuer {
    pub fn new(store: &Store) -> Self {
        // A unit lasts one life. With so large a burst a marker has used next to nothing of its
        // limit, so a full memory store drops markers before any client's usage.
        let marker = Limit {
            role: Role::Marker,
            capacity: 800_000,
            ..Limit::token_bucket(Rate::new(1, LIFE).expect("in range"))
        };
        Self {
            markers: store.limiter("\0ticket", marker),
            random: RandomState::new(),
            issued: AtomicU64::new(0),
        }
    }

    pub(super) fn store(&self) -> &Store {
        self.markers.store()
    }

    fn marker(&self, ticket: &Ticket, must_last: Duration) -> Request<'_, AsyncLimiter> {
        let lives = must_last.as_secs().div_ceil(LIFE.as_secs()).max(1);
        self.markers.request(&ticket.digest[..]).cost(lives)
    }

    /// Returns the ticket's text. It is withdrawn unless `unclaimed` is claimed.
    pub(super) async fn issue(
        &self,
        entries: Vec<Entry>,
        must_last: Duration,
        unclaimed: &mut Unclaimed,
    ) -> Result<String, Error> {
        let number = self.issued.fetch_add(1, Relaxed);
        let nonce = [0u8, 1].map(|half| self.random.hash_one((number, half)));
        let mut ticket = Ticket::new(nonce, false, entries);
        let marker = self.marker(&ticket, must_last);
        if marker.apply(MARK).await?.is_degraded() {
            // The store may have that marker even so, so the ticket must be another.
            let _ = marker.apply_locally(Op::Reset);
            ticket = Ticket::new(nonce, true, ticket.entries);
            let _ = self.marker(&ticket, must_last).apply_locally(MARK);
        }
        unclaimed.add_step(self.marker(&ticket, must_last), Op::Reset, ticket.is_local);
        Ok(ticket.text())
    }

    /// Waits until the store answers, and changes nothing.
    pub(super) async fn reach(&self, ticket: &Ticket) {
        if !ticket.is_local {
            let _ = self.marker(ticket, LIFE).peek().await;
        }
    }

    /// Whether the ticket was out. It no longer is.
    pub(super) async fn redeem(&self, ticket: &Ticket) -> Result<bool, Error> {
        let marker = self.markers.request(&ticket.digest[..]);
        match ticket.is_local {
            true => Ok(marker.apply_locally(Op::Reset).reset_after > 0),
            false => marker.forget().await,
        }
    }

    /// Makes a redeemed ticket good again, unless `unclaimed` is claimed.
    pub(super) fn restore(&self, ticket: &Ticket, must_last: Duration, unclaimed: &mut Unclaimed) {
        unclaimed.add_step(self.marker(ticket, must_last), MARK, ticket.is_local);
    }
}
