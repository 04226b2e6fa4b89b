//! How a store knows which tickets are out.
//!
//! It has a marker under the digest of each, and settling takes that away in one step. So a ticket
//! works once, one that was altered or made up has no marker, and nodes need share no secret. A
//! marker that is lost leaves its estimate charged.
//!
//! A shared store is mostly spared the trip that this takes; see [`seal`](super::seal).

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::seal::Seals;
use super::ticket_format::{Entry, Ticket};
use crate::algorithm::Op;
use crate::limit::Role;
use crate::limiter::{Admission, Core, MAX_REQUESTS, Manner, Want, admit};
use crate::{Decision, Error, Limit, Rate, Request, Store, store};

const LIFE: Duration = Duration::from_secs(3600);
const MARK: Op = Op::Charge { delay: 0 };

pub(super) struct Markers {
    limiter: Core,
    seals: Seals,
    /// With `issued`, makes each ticket unlike any other.
    random: RandomState,
    issued: AtomicU64,
}

/// Undoes a change to a marker when it is dropped, as it is if the caller has left.
pub(super) struct Undoing {
    marker: Vec<(Core, Request<'static, ()>)>,
    is_local: bool,
    op: Op,
}

/// A marker in the store, whose ticket is yet to be written.
pub(crate) struct Seal {
    nonce: u128,
    withdrawal: Undoing,
}

impl Seal {
    pub(super) fn lasts(&self, time: Duration) -> bool {
        time <= LIFE
    }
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
        let random = RandomState::new();
        Self {
            seals: Seals::new(store, LIFE, [0u8, 1, 2].map(|it| random.hash_one(it))),
            limiter: Core::new(store.clone(), "\0ticket".into(), marker),
            random,
            issued: AtomicU64::new(0),
        }
    }

    pub fn store(&self) -> &Store {
        self.limiter.store()
    }

    fn random(&self) -> u128 {
        let number = self.issued.fetch_add(1, Relaxed);
        let [high, low] = [0u8, 1].map(|half| self.random.hash_one((number, half)));
        u128::from(high) << 64 | u128::from(low)
    }

    /// Checks `requests`, in one set with a new marker where that saves a trip.
    pub async fn admit(&self, requests: &[Want<'_>]) -> Result<(Admission, Option<Seal>), Error> {
        // Each request may bring a ban and a pause into the set.
        let has_room = (1..=(MAX_REQUESTS - 2) / 3).contains(&requests.len());
        if self.store().is_memory() || !has_room {
            return Ok((admit(requests, Manner::CHECK).await?, None));
        }
        let nonce = self.seals.nonce(self.random(), requests[0].key);
        let marker = self.seals.marker(nonce, self.seals.own);
        let mut admission = admit(&[requests, &marker].concat(), Manner::CHECK).await?;
        let marked = admission.decisions.0[requests.len()];
        admission.decisions.0.truncate(requests.len());
        // In an outage, it is only in this node's memory.
        let withdrawal = (marked.receipt).map(|_| Undoing::of(&marker, marked.degraded, Op::Reset));
        let seal = withdrawal.map(|withdrawal| Seal { nonce, withdrawal });
        Ok((admission, seal.filter(|_| !marked.degraded)))
    }

    /// As [`issue`](Self::issue), with no trip.
    pub fn issue_sealed(&self, entries: Vec<Entry>, seal: Seal) -> (String, Undoing) {
        let ticket = Ticket::sealed(seal.nonce, entries, self.seals.own);
        (ticket.text(), seal.withdrawal)
    }

    /// Returns a new ticket's text, and what withdraws it.
    pub async fn issue(
        &self,
        entries: Vec<Entry>,
        must_last: Duration,
    ) -> Result<(String, Undoing), Error> {
        let mut ticket = Ticket::new(self.random(), false, entries);
        let marker = self.plain_marker(&ticket, must_last).entry();
        if marker.apply(MARK).await?.is_degraded() {
            // The store may have that marker even so, so the ticket must be another.
            let _ = marker.apply_locally(Op::Reset);
            ticket = Ticket::new(ticket.nonce, true, ticket.entries);
            let _ = self
                .plain_marker(&ticket, must_last)
                .entry()
                .apply_locally(MARK);
        }
        let marker = [self.plain_marker(&ticket, must_last)];
        Ok((
            ticket.text(),
            Undoing::of(&marker, ticket.is_local, Op::Reset),
        ))
    }

    /// Waits until the store answers, and changes nothing.
    pub async fn reach(&self, ticket: &Ticket) {
        let marker = match ticket.is_sealed() {
            true => self.seals.marker(ticket.nonce, [0, 0])[0],
            false => self.plain_marker(ticket, LIFE),
        };
        if !ticket.is_local {
            let _ = marker.entry().apply(Op::Peek).await;
        }
    }

    /// If the ticket was out, it no longer is, and the answers start with one for each step.
    pub async fn redeem<'a>(
        &'a self,
        ticket: &Ticket,
        steps: Vec<(Op, store::Entry<'a>)>,
    ) -> Result<Option<Vec<Decision>>, Error> {
        take(&self.marker(ticket, LIFE).await?, ticket.is_local, steps).await
    }

    /// Redeems a ticket if it is out, and returns what makes it good again.
    pub async fn borrow(
        &self,
        ticket: &Ticket,
        must_last: Duration,
    ) -> Result<Option<Undoing>, Error> {
        let marker = self.marker(ticket, must_last).await?;
        let taken = take(&marker, ticket.is_local, Vec::new()).await?;
        Ok(taken.map(|_| Undoing::of(&marker, ticket.is_local, MARK)))
    }

    /// The keys of a ticket's marker: none, if its seal is not good.
    async fn marker(&self, ticket: &Ticket, must_last: Duration) -> Result<Vec<Want<'_>>, Error> {
        if !ticket.is_sealed() {
            return Ok(vec![self.plain_marker(ticket, must_last)]);
        }
        let secret = self.seals.verify(ticket).await?;
        Ok(secret.map_or(Vec::new(), |it| self.seals.marker(ticket.nonce, it).into()))
    }

    fn plain_marker(&self, ticket: &Ticket, must_last: Duration) -> Want<'_> {
        let lives = must_last.as_secs().div_ceil(LIFE.as_secs()).max(1);
        self.limiter.request(&ticket.digest[..]).cost(lives)
    }
}

async fn take<'a>(
    marker: &[Want<'a>],
    is_local: bool,
    mut steps: Vec<(Op, store::Entry<'a>)>,
) -> Result<Option<Vec<Decision>>, Error> {
    let Some((first, rest)) = marker.split_first() else {
        return Ok(None);
    };
    steps.extend(rest.iter().map(|it| (Op::Reset, it.entry())));
    first.entry().redeem(is_local, &steps).await
}

impl Undoing {
    fn of(marker: &[Want<'_>], is_local: bool, op: Op) -> Self {
        let marker = marker.iter().map(|it| (it.limiter.clone(), it.of(&())));
        Self {
            marker: marker.collect(),
            is_local,
            op,
        }
    }

    /// The caller has its answer, so the change stands.
    pub fn call_off(mut self) {
        self.marker.clear();
    }
}

impl Drop for Undoing {
    fn drop(&mut self) {
        for (limiter, request) in &self.marker {
            let entry = request.of(limiter).entry();
            match self.is_local {
                true => _ = entry.apply_locally(self.op),
                false => entry.give_back(self.op),
            }
        }
    }
}
