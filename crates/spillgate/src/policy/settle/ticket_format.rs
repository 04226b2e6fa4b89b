//! A ticket as text: URL-safe base64 of the bytes below. Integers are big-endian.
//!
//! ```text
//! 6 bytes: the start of the SHA-256 of the rest
//! u8 version, 1;  u8 1 if the marker is on the issuing node alone, or 0;  16 random bytes
//! for each limit:  u8 length, rule name, u32 tier, u64 limit's identity, u128 key's digest,
//!                  u64 cost, u8 flags;  with a receipt, u64 time, u128 level
//! ```

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use sha2::{Digest, Sha256};

use crate::{Error, Receipt};

const VERSION: u8 = 1;
/// Tells a damaged ticket from a spent one.
const CHECK_BYTES: usize = 6;
/// Above the longest ticket: 64 limits, and as many of shadow rules, with the longest names.
const MAX_TEXT: usize = 32 * 1024;

const ESTIMATE: u8 = 1;
const IN_DOUBT: u8 = 2;
const RECEIPT: u8 = 4;
const DEGRADED: u8 = 8;
const MARKED: u8 = 16;

pub(crate) struct Ticket {
    pub entries: Vec<Entry>,
    /// The key of its marker.
    pub digest: [u8; 32],
    /// The store was away when it was issued.
    pub is_local: bool,
    content: Vec<u8>,
}

/// One limit's charge.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Entry {
    pub rule: String,
    pub tier: u32,
    pub limit: u64,
    pub key: u128,
    pub cost: u64,
    /// A plain `cost` settles it.
    pub is_estimate: bool,
    /// A plain `cost` might be meant for it, or for another.
    pub is_in_doubt: bool,
    pub receipt: Option<Receipt>,
}

impl Ticket {
    pub fn new(nonce: [u64; 2], is_local: bool, entries: Vec<Entry>) -> Self {
        let mut content = Vec::with_capacity(128);
        content.extend([VERSION, is_local.into()]);
        content.extend(nonce.into_iter().flat_map(u64::to_be_bytes));
        entries
            .iter()
            .for_each(|entry| entry.write_to(&mut content));
        Self {
            entries,
            digest: Sha256::digest(&content).into(),
            is_local,
            content,
        }
    }

    pub fn text(&self) -> String {
        URL_SAFE_NO_PAD.encode([&self.digest[..CHECK_BYTES], &self.content].concat())
    }

    pub fn read(text: &str) -> Result<Self, Error> {
        let bytes = (text.len() <= MAX_TEXT).then(|| URL_SAFE_NO_PAD.decode(text.trim()).ok());
        (bytes.flatten().as_deref().and_then(Self::from_bytes)).ok_or_else(|| {
            Error::invalid("this is not a ticket: give it whole, as the reservation returned it")
        })
    }

    fn from_bytes(mut bytes: &[u8]) -> Option<Self> {
        let check: [u8; CHECK_BYTES] = take(&mut bytes)?;
        let (content, digest) = (bytes.to_vec(), <[u8; 32]>::from(Sha256::digest(bytes)));
        let [VERSION, is_local, ..] =
            take::<18>(&mut bytes).filter(|_| digest.starts_with(&check))?
        else {
            return None;
        };
        let mut entries = Vec::new();
        while !bytes.is_empty() {
            entries.push(Entry::read(&mut bytes)?);
        }
        Some(Self {
            entries,
            digest,
            is_local: is_local == 1,
            content,
        })
    }
}

impl Entry {
    fn write_to(&self, out: &mut Vec<u8>) {
        out.push(self.rule.len() as u8);
        out.extend(self.rule.as_bytes());
        out.extend(self.tier.to_be_bytes());
        out.extend(self.limit.to_be_bytes());
        out.extend(self.key.to_be_bytes());
        out.extend(self.cost.to_be_bytes());
        let flags = [
            (ESTIMATE, self.is_estimate),
            (IN_DOUBT, self.is_in_doubt),
            (RECEIPT, self.receipt.is_some()),
            (DEGRADED, self.receipt.is_some_and(|it| it.degraded)),
            (MARKED, self.receipt.is_some_and(|it| it.is_marked)),
        ];
        out.push(flags.iter().filter(|it| it.1).map(|it| it.0).sum());
        if let Some(receipt) = self.receipt {
            out.extend(receipt.time.to_be_bytes());
            out.extend(receipt.level.to_be_bytes());
        }
    }

    fn read(bytes: &mut &[u8]) -> Option<Self> {
        let [length] = take(bytes)?;
        let rule = str::from_utf8(bytes.split_off(..usize::from(length))?).ok()?;
        let tier = u32::from_be_bytes(take(bytes)?);
        let limit = u64::from_be_bytes(take(bytes)?);
        let key = u128::from_be_bytes(take(bytes)?);
        let cost = u64::from_be_bytes(take(bytes)?);
        let [flags] = take(bytes)?;
        let mut receipt = None;
        if flags & RECEIPT != 0 {
            let time = u64::from_be_bytes(take(bytes)?);
            receipt = Some(Receipt {
                degraded: flags & DEGRADED != 0,
                is_marked: flags & MARKED != 0,
                ..Receipt::new(time, u128::from_be_bytes(take(bytes)?), cost)
            });
        }
        Some(Self {
            rule: rule.to_owned(),
            tier,
            limit,
            key,
            cost,
            is_estimate: flags & ESTIMATE != 0,
            is_in_doubt: flags & IN_DOUBT != 0,
            receipt,
        })
    }
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// During an upgrade, one release settles what another has issued.
    #[test]
    fn the_text_never_changes() {
        const TEXT: &str = "G0m0NTpZAQAAAAAAAAAACAAAAAAAAAAJA2FwaQAAAAIAAAAAAAAAAwAAAAAA\
            AAAAAAAAAAAAAAQAAAAAAAAABQUAAAAAAAAABgAAAAAAAAAAAAAAAAAAAAc";
        let entries = vec![Entry {
            rule: "api".into(),
            tier: 2,
            limit: 3,
            key: 4,
            cost: 5,
            is_estimate: true,
            is_in_doubt: false,
            receipt: Some(Receipt::new(6, 7, 5)),
        }];
        assert_eq!(Ticket::new([8, 9], false, entries.clone()).text(), TEXT);
        assert_eq!(Ticket::read(TEXT).unwrap().entries, entries);

        let mut marked = entries;
        marked[0].receipt.as_mut().unwrap().is_marked = true;
        let ticket = Ticket::new([8, 9], false, marked.clone());
        assert_eq!(ticket.content[58], 0b1_0101);
        assert_eq!(Ticket::read(&ticket.text()).unwrap().entries, marked);
    }
}
