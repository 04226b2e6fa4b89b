//! The 64-bit digest under which the memory store files a key.

use std::hash::{BuildHasher, RandomState};

use rapidhash::v3::{RapidSecrets, rapidhash_v3, rapidhash_v3_nano_inline};

use crate::key::sealed::Sink;
use crate::{Key, Limit};

/// What tells one limit's state from another's. It is stored, so it must never change.
pub(super) fn identity(name: &str, limit: &Limit) -> u64 {
    rapidhash_v3(format!("{}/{name}", limit.kind()).as_bytes())
}

/// Version 3 of rapidhash, whose output is fixed, with secrets drawn from one random seed.
pub(super) struct Digester {
    secrets: RapidSecrets,
    /// For a key's first part, of each kind. Most keys have no other, and copy no secrets.
    first: [RapidSecrets; 3],
}

impl Digester {
    pub fn random() -> Self {
        Self::seeded(RandomState::new().hash_one(()))
    }

    pub fn seeded(seed: u64) -> Self {
        Self::new(RapidSecrets::seed(seed))
    }

    fn new(secrets: RapidSecrets) -> Self {
        let first = [0, 1, 2].map(|kind| for_part(&secrets, secrets.seed, kind));
        Self { secrets, first }
    }

    /// The seed with all its secrets, since rapidhash does not promise how it draws them.
    pub fn to_words(&self) -> [u64; 8] {
        let mut words = [self.secrets.seed; 8];
        words[1..].copy_from_slice(&self.secrets.secrets);
        words
    }

    pub fn from_words([seed, secrets @ ..]: [u64; 8]) -> Self {
        Self::new(RapidSecrets { seed, secrets })
    }

    #[inline(always)]
    pub fn digest(&self, key: &impl Key) -> u64 {
        let mut chain = Chain {
            digester: self,
            digest: None,
        };
        key.write_to(&mut chain);
        chain.digest.unwrap_or(self.secrets.seed)
    }
}

/// `kind` picks a secret, which keeps a number apart from text with the same bytes.
#[inline(always)]
fn for_part(secrets: &RapidSecrets, so_far: u64, kind: usize) -> RapidSecrets {
    RapidSecrets {
        seed: so_far ^ secrets.secrets[4 + kind],
        ..*secrets
    }
}

/// Each part is hashed by itself, with its length, and seeded by the parts before it. So
/// `("ab", "c")` and `("a", "bc")` differ.
struct Chain<'a> {
    digester: &'a Digester,
    digest: Option<u64>,
}

impl Chain<'_> {
    #[inline(always)]
    fn part(&mut self, kind: usize, bytes: &[u8]) {
        let hash = rapidhash_v3_nano_inline::<true, false>;
        self.digest = Some(match self.digest {
            None => hash(bytes, &self.digester.first[kind]),
            Some(so_far) => hash(bytes, &for_part(&self.digester.secrets, so_far, kind)),
        });
    }
}

impl Sink for Chain<'_> {
    #[inline(always)]
    fn number(&mut self, number: u64) {
        self.part(0, &number.to_le_bytes());
    }

    #[inline(always)]
    fn address(&mut self, address: u128) {
        self.part(1, &address.to_le_bytes());
    }

    #[inline(always)]
    fn bytes(&mut self, bytes: &[u8]) {
        self.part(2, bytes);
    }
}
