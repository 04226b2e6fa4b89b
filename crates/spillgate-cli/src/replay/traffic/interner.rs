//! Numbers for distinct strings, which are kept end to end in one buffer.

use std::hash::BuildHasher;

use anyhow::Context;
use foldhash::fast::RandomState;
use hashbrown::HashTable;

pub struct Interner {
    bytes: Vec<u8>,
    /// String `n` lies between bounds `n` and `n + 1`.
    bounds: Vec<u32>,
    table: HashTable<u32>,
    hasher: RandomState,
}

impl Default for Interner {
    fn default() -> Self {
        Self {
            bytes: Vec::new(),
            bounds: vec![0],
            table: HashTable::new(),
            hasher: RandomState::default(),
        }
    }
}

impl Interner {
    /// The string's number, counted from 0, and whether it is new.
    #[inline]
    pub fn intern(&mut self, text: &[u8]) -> anyhow::Result<(u32, bool)> {
        let hash = self.hasher.hash_one(text);
        match self
            .table
            .find(hash, |&id| get(&self.bytes, &self.bounds, id) == text)
        {
            Some(&id) => Ok((id, false)),
            None => Ok((self.insert(hash, text)?, true)),
        }
    }

    #[cold]
    fn insert(&mut self, hash: u64, text: &[u8]) -> anyhow::Result<u32> {
        let id = self.table.len() as u32;
        self.bytes.extend_from_slice(text);
        let end = u32::try_from(self.bytes.len()).ok();
        self.bounds
            .push(end.context("the distinct keys take over 4 GiB; replay less at a time")?);
        let rehash = |&id: &u32| self.hasher.hash_one(get(&self.bytes, &self.bounds, id));
        self.table.insert_unique(hash, id, rehash);
        Ok(id)
    }

    /// Gives up the search table. Every string must be UTF-8.
    pub fn into_texts(self) -> Texts {
        Texts {
            text: String::from_utf8(self.bytes).expect("only text was interned"),
            bounds: self.bounds,
        }
    }
}

#[inline]
fn get<'a>(bytes: &'a [u8], bounds: &[u32], id: u32) -> &'a [u8] {
    &bytes[bounds[id as usize] as usize..bounds[id as usize + 1] as usize]
}

pub struct Texts {
    text: String,
    bounds: Vec<u32>,
}

impl Texts {
    pub fn len(&self) -> usize {
        self.bounds.len() - 1
    }

    #[inline]
    pub fn get(&self, id: u32) -> &str {
        &self.text[self.bounds[id as usize] as usize..self.bounds[id as usize + 1] as usize]
    }
}
