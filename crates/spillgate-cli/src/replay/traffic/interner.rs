//! Numbers for distinct strings, which are kept end to end in one buffer.

use std::hash::BuildHasher;

use anyhow::Context;
use foldhash::fast::RandomState;
use hashbrown::HashTable;

#[derive(Default)]
pub struct Interner {
    bytes: Vec<u8>,
    table: HashTable<Slot>,
    hasher: RandomState,
}

/// Has all that a search needs short of the string itself, since each step away misses the cache.
#[derive(Clone, Copy)]
struct Slot {
    hash: u32,
    id: u32,
    start: u32,
    end: u32,
}

/// The table reads both ends of a hash.
fn widened(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

impl Interner {
    /// The string's number, counted from 0, and whether it is new.
    #[inline]
    pub fn intern(&mut self, text: &[u8]) -> anyhow::Result<(u32, bool)> {
        let hash = self.hasher.hash_one(text) as u32;
        let is_same = |slot: &Slot| {
            slot.hash == hash && &self.bytes[slot.start as usize..slot.end as usize] == text
        };
        match self.table.find(widened(hash), is_same) {
            Some(slot) => Ok((slot.id, false)),
            None => Ok((self.insert(hash, text)?, true)),
        }
    }

    #[cold]
    fn insert(&mut self, hash: u32, text: &[u8]) -> anyhow::Result<u32> {
        let (id, start) = (self.table.len() as u32, self.bytes.len() as u32);
        self.bytes.extend_from_slice(text);
        let end = u32::try_from(self.bytes.len()).ok();
        let end = end.context("the distinct keys take over 4 GiB; replay less at a time")?;
        let slot = Slot {
            hash,
            id,
            start,
            end,
        };
        (self.table).insert_unique(widened(hash), slot, |slot| widened(slot.hash));
        Ok(id)
    }

    /// Gives up the search table. Every string must be UTF-8.
    pub fn into_texts(self) -> Texts {
        let mut bounds = vec![0; self.table.len() + 1];
        for slot in self.table {
            bounds[slot.id as usize + 1] = slot.end;
        }
        Texts {
            text: String::from_utf8(self.bytes).expect("only text was interned"),
            bounds,
        }
    }
}

pub struct Texts {
    text: String,
    /// String `n` lies between bounds `n` and `n + 1`.
    bounds: Vec<u32>,
}

impl Texts {
    pub fn len(&self) -> usize {
        self.bounds.len() - 1
    }

    pub fn get(&self, id: u32) -> &str {
        &self.text[self.bounds[id as usize] as usize..self.bounds[id as usize + 1] as usize]
    }
}
