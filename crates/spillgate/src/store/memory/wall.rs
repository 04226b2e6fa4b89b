//! Fixed windows, whose edges follow the wall clock even when that is set.
//!
//! All other usage is timed on the steady clock, and never notices. When the wall clock steps back,
//! each window in progress ends at the first edge from the moment when it would have ended. So
//! nobody gets quota early, and nobody waits a whole period more.

use super::record::{Brief, Full, Record, State};
use super::room::Room;
use super::shard::Shard;
use crate::algorithm::{Ledger, Machine};
use crate::{Algorithm, Limit};

/// One instant, on both clocks.
#[derive(Clone, Copy)]
pub(super) struct Times {
    pub steady: u64,
    pub wall: u64,
}

impl Times {
    #[inline(always)]
    pub fn on(self, follows_wall: bool) -> u64 {
        if follows_wall { self.wall } else { self.steady }
    }

    #[inline(always)]
    pub fn before(self, micros: u64) -> Self {
        Self {
            steady: self.steady.saturating_sub(micros),
            wall: self.wall.saturating_sub(micros),
        }
    }
}

/// The wall clock as a shard's records know it. Each shard follows a step under its own lock.
#[derive(Default)]
pub(super) struct Wall {
    /// How far it is ahead of the steady clock.
    ahead: i64,
    /// How far steps back have moved the windows, less what has been undone.
    moved_back: i64,
    /// What it showed before its last step, and that step, if it was backwards.
    stepped_back: Option<(u64, i64)>,
}

impl Shard {
    #[inline(always)]
    pub fn times(&self, steady: u64) -> Times {
        let wall = match &self.wall {
            None => steady,
            Some(wall) => steady.saturating_add_signed(wall.ahead),
        };
        Times { steady, wall }
    }

    /// The time that the state of a key under this limit goes by.
    #[inline(always)]
    pub fn time_for(&self, limit: &Limit, steady: u64) -> u64 {
        self.times(steady).on(limit.follows_wall())
    }

    /// The time that a new key starts at. A window that the wall clock has stepped back into is
    /// over, and a client whose usage in it has been forgotten must not get it again.
    #[inline(always)]
    pub fn earliest_time(&self, limit: &Limit, now: u64) -> u64 {
        match self.wall.as_ref().and_then(|wall| wall.stepped_back) {
            Some((left, step)) if limit.follows_wall() && now < left => moved(limit, left, step).0,
            _ => 0,
        }
    }

    /// Catches up with a wall clock that is now `ahead` of the steady one. It may remove keys.
    #[inline(always)]
    pub fn follow_wall(&mut self, ahead: i64, now: u64, room: &Room) {
        if ahead != self.wall.as_ref().map_or(0, |wall| wall.ahead) {
            self.step_wall(ahead, now, room);
        }
    }

    /// Says how the wall clock stood for the records that are about to be loaded.
    pub fn assume_wall(&mut self, ahead: i64) {
        if ahead != 0 {
            self.wall.get_or_insert_default().ahead = ahead;
        }
    }

    #[cold]
    fn step_wall(&mut self, ahead: i64, now: u64, room: &Room) {
        let before = self.times(now);
        let wall = self.wall.get_or_insert_default();
        // A step forward ends windows, as time passing does, unless it only undoes a step back.
        let step = (ahead - wall.ahead).min(wall.moved_back);
        **wall = Wall {
            ahead,
            moved_back: wall.moved_back - step,
            stepped_back: (step < 0).then_some((before.wall, step)),
        };
        // A state file has times on the wall clock, so it is out of date.
        self.changes = self.changes.wrapping_add(1);
        if step == 0 {
            return;
        }
        room.catalogue.with_limits(|limits| {
            self.tables.brief.retain(|record| {
                let is_live = record.usage(limits, before).used > 0;
                move_brief(record, &limits[record.limit_index()], step);
                is_live
            });
            self.tables.full.retain(|record| {
                let (is_live, bytes) = (record.usage(limits, before).used > 0, record.heap_bytes());
                move_full(record, limits.get(record.limit_index()), step);
                room.account(bytes, if is_live { record.heap_bytes() } else { 0 });
                is_live
            });
        });
    }
}

fn move_brief(record: &mut Brief, limit: &Limit, step: i64) {
    if limit.follows_wall() {
        (record.stamp).set_time(moved(limit, record.stamp.time(), step).0);
    }
}

/// Without its limit, the edges are unknown, and a window just lasts as long as it would have.
fn move_full(record: &mut Full, limit: Option<&Limit>, step: i64) {
    let (true, State::Ledger(ledger)) = (record.follows_wall(), &mut record.state) else {
        return;
    };
    let moved = |time: u64| match limit {
        Some(limit) => moved(limit, time, step),
        None => {
            let time = time.saturating_add_signed(step);
            (time, time + 1)
        }
    };
    let mut previous = moved(ledger.time()).0;
    let mut new = Ledger::empty_at(previous);
    for (expiry, count) in ledger.counts() {
        previous = moved(expiry - 1).1.max(previous + 1);
        new.append(previous, count);
    }
    *ledger = new;
}

/// A time in the window that takes the place of the one that holds `time`, and that window's end.
fn moved(limit: &Limit, time: u64, step: i64) -> (u64, u64) {
    // A step of an hour is measured as a few microseconds more or less. That must not add a period.
    let error = (limit.rate.period / 16).min(1000);
    let end = limit.end_of_window(time).saturating_add_signed(step);
    let inside = match step < 0 {
        true => end.saturating_sub(error + 1),
        // The last edge up to then, which is where a step back took the window from.
        false => limit.window_at(end + error).0.saturating_sub(1),
    };
    let (start, end) = limit.window_at(inside);
    (time.clamp(start, end - 1), end)
}

impl Limit {
    #[inline(always)]
    pub(super) fn follows_wall(&self) -> bool {
        self.algorithm == Algorithm::FixedWindow
    }

    fn window_at(&self, time: u64) -> (u64, u64) {
        let end = self.end_of_window(time);
        (self.calendar).map_or_else(|| (end - self.rate.period, end), |it| it.window_at(time))
    }
}
