//! How a store knows which tickets are out.
//!
//! It has a marker under the digest of each, and settling takes that away in one step. So a ticket
//! works once, one that was altered or made up has no marker, and nodes need share no secret. A
//! marker that is lost leaves its estimate charged.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::ticket_format::{Entry, Ticket};
use crate::algorithm::Op;
use crate::limit::Role;
use crate::limiter::{Core, Want};
use crate::{Error, Limit, Rate, Request, Store};

const LIFE: Duration = Duration::from_secs(3600);
const MARK: Op = Op::Charge { delay: 0 };

pub(super) struct Markers {
    limiter: Core,
    /// With `issued`, makes each ticket unlike any other.
    random: RandomState,
    issued: AtomicU64,
}

/// Undoes a change to a marker when it is dropped, as it is if the caller has left.
pub(super) struct Undoing {
    limiter: Core,
    marker: Request<'static, ()>,
    is_local: bool,
    op: Option<Op>,
}

impl Markers {
    pub fn new(store: &Store) -> Self {
        // A unit lasts one life. With so large a burst a marker has used next to nothing of its
        // limit, so a full memory store drops markers before any client's usage.
        let marker = Limit {
            role: Role::Marker,
            capacity: 800_000,
            ..Limit::token_bucket(Rate::new(1, LIFE).expect("in range"))
        };
        Self {
            limiter: Core::new(store.clone(), "\0ticket".into(), marker),
            random: RandomState::new(),
            issued: AtomicU64::new(0),
        }
    }

    pub fn store(&self) -> &Store {
        self.limiter.store()
    }

    /// Returns a new ticket's text, and what withdraws it.
    pub async fn issue(
        &self,
        entries: Vec<Entry>,
        must_last: Duration,
    ) -> Result<(String, Undoing), Error> {
        let number = self.issued.fetch_add(1, Relaxed);
        let nonce = [0u8, 1].map(|half| self.random.hash_one((number, half)));
        let mut ticket = Ticket::new(nonce, false, entries);
        let marker = self.marker(&ticket, must_last).entry();
        if marker.apply(MARK).await?.is_degraded() {
            // The store may have that marker even so, so the ticket must be another.
            let _ = marker.apply_locally(Op::Reset);
            ticket = Ticket::new(nonce, true, ticket.entries);
            let _ = self.marker(&ticket, must_last).entry().apply_locally(MARK);
        }
        Ok((ticket.text(), self.undoing(&ticket, must_last, Op::Reset)))
    }

    /// Waits until the store answers, and changes nothing.
    pub async fn reach(&self, ticket: &Ticket) {
        if !ticket.is_local {
            let _ = self.marker(ticket, LIFE).entry().apply(Op::Peek).await;
        }
    }

    /// Whether the ticket was out. It no longer is.
    pub async fn redeem(&self, ticket: &Ticket) -> Result<bool, Error> {
        let marker = self.marker(ticket, LIFE).entry();
        let before = match ticket.is_local {
            true => marker.apply_locally(Op::Reset),
            false => marker.apply(Op::Reset).await?,
        };
        Ok(before.reset_after > 0)
    }

    /// What makes a redeemed ticket good again.
    pub fn restoration(&self, ticket: &Ticket, must_last: Duration) -> Undoing {
        self.undoing(ticket, must_last, MARK)
    }

    fn undoing(&self, ticket: &Ticket, must_last: Duration, op: Op) -> Undoing {
        Undoing {
            limiter: self.limiter.clone(),
            marker: self.marker(ticket, must_last).of(&()),
            is_local: ticket.is_local,
            op: Some(op),
        }
    }

    fn marker(&self, ticket: &Ticket, must_last: Duration) -> Want<'_> {
        let lives = must_last.as_secs().div_ceil(LIFE.as_secs()).max(1);
        self.limiter.request(&ticket.digest[..]).cost(lives)
    }
}

impl Undoing {
    /// The caller has its answer, so the change stands.
    pub fn call_off(mut self) {
        self.op = None;
    }
}

impl Drop for Undoing {
    fn drop(&mut self) {
        let Some(op) = self.op else { return };
        let marker = self.marker.of(&self.limiter).entry();
        match self.is_local {
            true => _ = marker.apply_locally(op),
            false => marker.give_back(op),
        }
    }
}
