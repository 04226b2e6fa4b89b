//! A ledger as Redis stores it, in form 3. docs/redis.md has the layout.

use super::reply::Reader;
use crate::algorithm::Ledger;

/// Running totals wrap here.
const TOTALS: u64 = 1 << 52;

/// The low `width` bytes, as a mask.
pub(in crate::store) fn low_bytes(width: u8) -> u64 {
    (1_u64 << (8 * width)).min(TOTALS) - 1
}

impl Reader<'_> {
    /// The inner `None` is a value of the right size whose entries make no sense.
    pub fn ledger(&mut self) -> Option<Option<Ledger>> {
        match self.take()? {
            [0] => return Some(Some(Ledger::default())),
            [3] => {}
            _ => return None,
        }
        let [expiry_width @ 1..=7, total_width @ 1..=7] = self.take()? else {
            return None;
        };
        let time = self.u56()?;
        let mut index = || Some(u32::from_be_bytes(self.take()?) as usize);
        let (first, last, places) = (index()?, index()?, index()?);
        let (newest, total, mut left) = (self.u56()?, self.u56()?, self.u56()?);
        let size = usize::from(expiry_width + total_width);
        let array = self.bytes(places.checked_mul(size)?)?;
        let older = array.get(first.checked_sub(1)?.checked_mul(size)?..)?;
        let older = older.get(..last.checked_sub(first)?.checked_mul(size)?)?;

        let is_in_range = total < TOTALS && left < TOTALS;
        let mut entries = || {
            let (mut ledger, mut earlier) = (Ledger::empty_at(time), 0);
            // Each keeps only enough to tell how far it is behind the newest.
            let behind = |whole: u64, low: &[u8]| {
                let number = low
                    .iter()
                    .fold(0, |high, byte| high << 8 | u64::from(*byte));
                whole.wrapping_sub(number) & low_bytes(low.len() as u8)
            };
            for entry in older.chunks_exact(size) {
                let (its_expiry, its_total) = entry.split_at(expiry_width.into());
                let expiry = newest.checked_sub(behind(newest, its_expiry))?;
                let after = behind(total, its_total);
                (expiry > earlier).then_some(())?;
                ledger.append(expiry, left.checked_sub(after)?);
                (earlier, left) = (expiry, after);
            }
            (newest > earlier).then_some(())?;
            ledger.append(newest, left);
            Some(ledger)
        };
        Some(entries().filter(|_| is_in_range))
    }
}
