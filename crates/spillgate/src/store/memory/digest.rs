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
pub(super) struct Digester(RapidSecrets);

impl Digester {
    pub fn random() -> Self {
        Self::seeded(RandomState::new().hash_one(()))
    }

    pub fn seeded(seed: u64) -> Self {
        Self(RapidSecrets::seed(seed))
    }

    /// The seed with all its secrets, since rapidhash does not promise how it draws them.
    pub fn to_words(&self) -> [u64; 8] {
        let mut words = [self.0.seed; 8];
        words[1..].copy_from_slice(&self.0.secrets);
        words
    }

    pub fn from_words([seed, secrets @ ..]: [u64; 8]) -> Self {
        Self(RapidSecrets { seed, secrets })
    }

    #[inline(always)]
    pub fn digest(&self, key: &impl Key) -> u64 {
        let mut chain = Chain {
            secrets: &self.0,
            digest: self.0.seed,
        };
        key.write_to(&mut chain);
        chain.digest
    }
}

/// Each part is hashed by itself, with its length, and seeded by the parts before it. So
/// `("ab", "c")` and `("a", "bc")` differ.
struct Chain<'a> {
    secrets: &'a RapidSecrets,
    digest: u64,
}

impl Chain<'_> {
    /// `kind` picks a secret, which keeps a number apart from text with the same bytes.
    #[inline(always)]
    fn part(&mut self, kind: usize, bytes: &[u8]) {
        let secrets = RapidSecrets {
            seed: self.digest ^ self.secrets.secrets[kind],
            ..*self.secrets
        };
        self.digest = rapidhash_v3_nano_inline::<true, false>(bytes, &secrets);
    }
}

impl Sink for Chain<'_> {
    #[inline(always)]
    fn number(&mut self, number: u64) {
        self.part(4, &number.to_le_bytes());
    }

    #[inline(always)]
    fn address(&mut self, address: u128) {
        self.part(5, &address.to_le_bytes());
    }

    #[inline(always)]
    fn bytes(&mut self, bytes: &[u8]) {
        self.part(6, bytes);
    }
}
