//! The secrets that vouch for tickets whose markers were stored before their text was known.
//!
//! A marker that goes in the same trip as the charges cannot be filed under a digest of the
//! ticket, whose receipts come with the answer. So it is filed under the ticket's nonce, and the
//! text is sealed with a secret of the issuing node. The marker is two keys, and each is charged
//! half of that secret. So any node can read the secret for as long as the ticket is out, and no
//! caller can.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use super::ticket_format::Ticket;
use crate::algorithm::Op;
use crate::limit::Role;
use crate::limiter::{Core, Want};
use crate::store::{self, Grouping};
use crate::{Error, Limit, Rate, Request, Store};

/// Each half is from 1 to [`HALF`].
pub(super) type Secret = [u64; 2];

/// About the most that a store counts exactly.
const HALF: u64 = 1 << 49;
const MOST_ISSUERS: usize = 4096;
/// A nonce starts with 32 bits that name its issuer.
const ISSUER_SHIFT: u32 = 96;

pub(super) struct Seals {
    halves: [Core; 2],
    pub own: Secret,
    issuer: u32,
    /// By issuer, those that have vouched for a ticket.
    known: Mutex<HashMap<u32, Secret>>,
}

impl Seals {
    pub fn new(store: &Store, life: Duration, random: [u64; 3]) -> Self {
        let half = Limit {
            role: Role::Seal,
            capacity: HALF,
            ..Limit::sliding_counter(Rate::new(1, life).expect("in range"))
        };
        let (own, issuer) = ([0, 1].map(|at| random[at] % HALF + 1), random[2] as u32);
        Self {
            halves: ["\0seal 1", "\0seal 2"]
                .map(|name| Core::new(store.clone(), name.into(), half)),
            own,
            issuer,
            known: Mutex::new([(issuer, own)].into()),
        }
    }

    /// It ends in the last byte of `key`, which puts the two in one lane.
    pub fn nonce(&self, random: u128, key: u128) -> u128 {
        let unique = random >> (128 - ISSUER_SHIFT) & !0xff;
        u128::from(self.issuer) << ISSUER_SHIFT | unique | key & 0xff
    }

    pub fn marker(&self, nonce: u128, secret: Secret) -> [Want<'_>; 2] {
        [0, 1].map(|at| Request::new(&self.halves[at], nonce).cost(secret[at]))
    }

    /// The secret that a ticket is sealed with. `None` if it is forged, and perhaps if it is spent.
    /// The first ticket of another node costs a trip.
    pub async fn verify(&self, ticket: &Ticket) -> Result<Option<Secret>, Error> {
        let issuer = (ticket.nonce >> ISSUER_SHIFT) as u32;
        let known = || self.known.lock().unwrap_or_else(PoisonError::into_inner);
        let secret = known().get(&issuer).copied();
        if secret.is_some_and(|it| ticket.is_sealed_with(it)) {
            return Ok(secret);
        }
        let marker = self.marker(ticket.nonce, [0, 0]).map(|it| it.entry());
        let found = store::decide(Op::Peek, &marker, Grouping::Together).await?;
        #[cfg(feature = "_shared")]
        if found.iter().any(|it| it.is_degraded()) {
            return Err(Error::store(
                "the store that has the ticket's marker is away",
            ));
        }
        let secret = [0, 1].map(|at| HALF - found[at].remaining);
        // Anyone can seal with the zeros of a marker that is not there.
        if secret.contains(&0) || !ticket.is_sealed_with(secret) {
            return Ok(None);
        }
        let mut known = known();
        if known.len() >= MOST_ISSUERS {
            known.retain(|issuer, _| *issuer == self.issuer);
        }
        known.insert(issuer, secret);
        Ok(Some(secret))
    }
}
