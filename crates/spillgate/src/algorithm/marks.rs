//! What lets a token bucket settle an estimate exactly.
//!
//! Had the real cost been charged in the first place, the level would be lower by the difference,
//! but by no more than the lowest that it has been since: below that, the bucket would have been
//! full, and its refill lost. So each open estimate has a low-water mark.
//!
//! A later mark is never below an earlier one, so they are kept as layers, each mark being the top
//! of its layer. Draining takes from the top layer down, and settling from its own layer down. A
//! mark that is missing or too low only makes a refund smaller, so the burst always holds.

use super::meter::{drained, scaled};
use super::{Ask, Effect, MAX_USED, Meter, Op};
use crate::{Decision, Limit, Receipt};

/// The marks of one key, in order of time. Most keys have none.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Marks {
    list: Vec<Mark>,
    /// The highest mark. It leaves out those after the meter's time, whose units are still held.
    top: u128,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Mark {
    /// When its estimates joined, or will join, the level.
    pub time: u64,
    /// How far it is above the mark before.
    pub layer: u128,
    /// The estimates that have this mark: its own, and later ones whose layers are gone.
    pub open: u32,
}

impl Marks {
    /// Beyond this many, some estimates make do with the mark before their own.
    pub const MOST: usize = 1024;

    /// `None` unless `meter` could have these marks.
    pub fn of(meter: &Meter, list: Vec<Mark>) -> Option<Self> {
        let joined = list.iter().filter(|mark| mark.time <= meter.time);
        let top = joined.fold(0, |top: u128, mark| top.saturating_add(mark.layer));
        let is_sound = list.is_sorted_by(|one, next| one.time < next.time)
            && list.iter().all(|mark| mark.open > 0);
        (is_sound && top <= meter.level && list.len() <= Self::MOST).then_some(Self { list, top })
    }

    pub fn list(&self) -> &[Mark] {
        &self.list
    }

    pub fn heap_bytes(&self) -> usize {
        self.list.capacity() * size_of::<Mark>()
    }

    /// [`step`](super::step), for a meter that has these marks.
    pub fn step(&mut self, meter: &mut Meter, op: Op, ask: &Ask, now: u64) -> (Decision, Effect) {
        let (limit, before) = (&ask.limit, *meter);
        let (mut decision, mut effect) = super::step(meter, op, ask, now);
        if effect != Effect::Written {
            return (decision, effect);
        }
        let level_before = self.follow(limit, before, meter.time);
        if let Op::Refund(Some(receipt)) | Op::Cancel(receipt) = op {
            let given = level_before - meter.level;
            meter.level = level_before - self.give_back(op, ask, receipt, given, meter.time);
            if receipt.is_marked {
                self.close(receipt.time, meter.time);
            }
            if level_before - meter.level > given {
                decision = meter.standing(ask, now);
                if decision.reset_after == 0 {
                    effect = Effect::Emptied;
                }
            }
        } else if let Some(receipt) = decision.receipt {
            self.note_charge(ask, receipt.time, meter);
        }
        self.lower(meter.level, meter.time);
        (decision, effect)
    }

    /// Lowers the marks as `meter` drains until `to`, and returns its level then.
    fn follow(&mut self, limit: &Limit, mut meter: Meter, to: u64) -> u128 {
        while meter.time < to {
            let from = meter.time;
            let until = match meter.held.units {
                0 => to,
                _ => meter.held.release.min(to),
            };
            self.lower(
                meter.level.saturating_sub(drained(limit, from, until)),
                from,
            );
            meter = meter.advanced(limit, until);
            let joining = self.count_until(from)..self.count_until(until);
            for mark in &mut self.list[joining] {
                mark.layer = mark.layer.min(meter.level - self.top);
                self.top += mark.layer;
            }
        }
        meter.level
    }

    /// Notes a charge that has joined, or will join, the level at `time`.
    pub fn note_charge(&mut self, ask: &Ask, time: u64, meter: &Meter) {
        let (estimates, mut count) = (ask.patience.estimates, self.count_until(time));
        if count == 0 || self.list[count - 1].time < time {
            if estimates == 0 {
                return;
            }
            if self.list.len() == Self::MOST {
                // Any but the first will do, and this spreads the gaps.
                let index = 1 + (time % (Self::MOST as u64 - 1)) as usize;
                let open = &mut self.list[index - 1..=index];
                open[0].open = open[0].open.saturating_add(open[1].open);
                self.remove(index, meter.time);
                count = self.count_until(time);
            }
            let (layer, open) = (0, 0);
            self.list.insert(count, Mark { time, layer, open });
            count += 1;
        }
        let mark = &mut self.list[count - 1];
        mark.open = mark.open.saturating_add(estimates.into());
        if time == meter.time {
            mark.layer += meter.level - self.top;
            self.top = meter.level;
        } else if estimates > 0 {
            let most = scaled(&ask.limit, MAX_USED);
            mark.layer = most.min(mark.layer + scaled(&ask.limit, ask.cost));
        }
    }

    /// Takes a refund out of the layers, and returns it. It is at least what the meter has `given`,
    /// which knows only how much of the charge must be left.
    fn give_back(&mut self, op: Op, ask: &Ask, receipt: Receipt, given: u128, at: u64) -> u128 {
        if receipt.time > at {
            return given;
        }
        let cost = scaled(&ask.limit, ask.cost);
        // What is sure to be left of a charge without a mark lies in the next layer up.
        let left = |charged: u128| charged.saturating_sub(drained(&ask.limit, receipt.time, at));
        let (next, from_below) = match op {
            Op::Cancel(_) => (receipt.time, given.saturating_sub(left(cost))),
            _ if receipt.is_marked => (receipt.time + 1, cost),
            _ => (receipt.time, 0),
        };
        let mut taken = self.take(self.count_before(next), from_below);
        let mut count = self.count_before(next) + 1;
        while taken < given && count <= self.count_until(at) {
            taken += self.take(count, given - taken);
            count = 1;
        }
        taken.max(given)
    }

    fn close(&mut self, time: u64, at: u64) {
        if let Some(index) = self.count_until(time).checked_sub(1) {
            self.list[index].open -= 1;
            if self.list[index].open == 0 {
                self.remove(index, at);
            }
        }
    }

    /// The other marks stay as high as they were.
    fn remove(&mut self, index: usize, at: u64) {
        let Mark { time, layer, .. } = self.list.remove(index);
        match self.list.get_mut(index) {
            Some(next) if next.time <= at => next.layer += layer,
            _ if time <= at => self.top -= layer,
            _ => {}
        }
        if self.list.capacity() > 4 * self.list.len().max(4) {
            self.list.shrink_to(2 * self.list.len());
        }
    }

    fn lower(&mut self, level: u128, at: u64) {
        if level < self.top {
            self.take(self.count_until(at), self.top - level);
        }
    }

    /// Takes up to `most` from the first `count` layers, the highest first, and returns how much.
    fn take(&mut self, count: usize, most: u128) -> u128 {
        let (mut kept, mut taken, mut open) = (count, 0, 0);
        while most > 0 && kept > 0 {
            let mark = &mut self.list[kept - 1];
            open = mark.open.saturating_add(open);
            if mark.layer > most - taken {
                (mark.layer, mark.open) = (mark.layer - (most - taken), open);
                taken = most;
                break;
            }
            taken += mark.layer;
            kept -= 1;
        }
        self.list.drain(kept..count);
        self.top -= taken;
        taken
    }

    fn count_before(&self, time: u64) -> usize {
        self.list.partition_point(|mark| mark.time < time)
    }

    fn count_until(&self, time: u64) -> usize {
        self.count_before(time + 1)
    }
}
