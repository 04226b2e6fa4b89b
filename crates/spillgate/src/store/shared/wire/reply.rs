//! The fields of a reply, which [`wire`](super) describes.

use super::LARGEST;
use crate::algorithm::{Ask, MAX_USED, Meter};
use crate::decision::NEVER;
use crate::{Decision, Limit, Receipt};

/// A ledger after a step.
pub(super) struct Report {
    times_charged: u16,
    retry_after: u64,
    delay: u64,
    used: u64,
    reset_after: u64,
    next_unit_after: u64,
    receipt_time: u64,
}

impl Report {
    /// Requests that were charged together differ only in what was left after each.
    pub fn decision(&self, ask: &Ask, nth: u16) -> Decision {
        let charged = nth < self.times_charged;
        let charged_later = u64::from(self.times_charged.saturating_sub(nth + 1));
        let used = self
            .used
            .saturating_sub(charged_later.saturating_mul(ask.cost));
        Decision {
            remaining: ask.limit.capacity.saturating_sub(used),
            retry_after: match self.retry_after {
                _ if charged => 0,
                LARGEST => NEVER,
                retry_after => retry_after,
            },
            reset_after: self.reset_after,
            next_unit_after: self.next_unit_after,
            delay: self.delay,
            receipt: charged.then(|| Receipt::new(self.receipt_time, 0, ask.cost.min(MAX_USED))),
            degraded: false,
        }
    }
}

/// Each read gives `None` if the reply is cut short or out of range.
pub(in crate::store) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (bytes, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*bytes)
    }

    #[inline]
    pub fn bytes(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    /// A number of steps that is sent, after this byte, only if it is not 0.
    pub fn count_after(&mut self, flag: u8) -> Option<usize> {
        let Some(rest) = self.0.strip_prefix(&[flag]) else {
            return Some(0);
        };
        self.0 = rest;
        self.u16().map(usize::from)
    }

    #[inline]
    pub fn u16(&mut self) -> Option<u16> {
        self.take().map(u16::from_be_bytes)
    }

    #[inline]
    pub fn u56(&mut self) -> Option<u64> {
        let mut bytes = [0; 8];
        bytes[1..].copy_from_slice(&self.take::<7>()?);
        Some(u64::from_be_bytes(bytes)).filter(|value| *value <= LARGEST)
    }

    #[inline]
    pub fn level(&mut self, limit: &Limit) -> Option<u128> {
        let whole = self.u56().filter(|whole| *whole <= 1 << 52)?;
        let fraction = self.u56().filter(|fraction| *fraction <= 1 << 45)?;
        Some(u128::from(whole) * u128::from(limit.rate.period) + u128::from(fraction))
    }

    #[inline]
    pub fn meter(&mut self, limit: &Limit) -> Option<Option<Meter>> {
        let mut meter = Meter::default();
        match self.take()? {
            [0] => {}
            [255] => return Some(None),
            [form @ (1 | 2 | 6)] => {
                meter.time = self.u56()?;
                meter.level = self.level(limit)?;
                let held = &mut meter.held;
                if form >= 2 {
                    held.units = self.u56().filter(|units| *units <= 1 << 52)?;
                    held.release = self.u56().filter(|release| *release >= meter.time)?;
                }
                if form == 6 {
                    held.later = self.u56().filter(|later| *later <= held.units)?;
                    held.later_release = self.u56().filter(|release| *release >= held.release)?;
                }
            }
            _ => return None,
        }
        Some(Some(meter))
    }

    pub(super) fn report(&mut self) -> Option<Report> {
        Some(Report {
            times_charged: self.u16()?,
            retry_after: self.u56()?,
            delay: self.u56()?,
            used: self.u56()?,
            reset_after: self.u56()?,
            next_unit_after: self.u56()?,
            receipt_time: self.u56()?,
        })
    }
}
