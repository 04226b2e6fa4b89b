//! Who goes ahead when. No clock, no I/O: it is told the time, and leaves errands and wakers.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::task::{Poll, Waker};

use smallvec::SmallVec;

use super::errand::{Errand, Purpose};
use super::line::{Line, LineId};
use super::turn::{Place, Turn};
use super::{Booking, Outcome};
use crate::algorithm::Op;
use crate::{Decision, Receipt};

#[derive(Default)]
pub(super) struct Schedule {
    /// By their order of arrival.
    pub waiters: HashMap<u64, Waiter>,
    pub lines: BTreeMap<LineId, Line>,
    agenda: BTreeSet<(u64, Event)>,
    arrivals: u64,
    pub wakers: Vec<Waker>,
    /// Dropping one may drop a task, and so another waiter, which must not happen under the lock.
    pub stale_wakers: Vec<Waker>,
    pub errands: Vec<Errand>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Turn(u64),
    Chore(LineId),
}

/// It always has a turn under each of its limits, all good at `time`, and only ever exchanges them
/// for earlier ones. So it never goes later than the store said.
pub(super) struct Waiter {
    pub claims: SmallVec<[Claim; 1]>,
    arrival: u64,
    pub not_before: u64,
    pub time: u64,
    state: State,
    waker: Option<Waker>,
}

impl Waiter {
    pub fn lines(&self) -> impl Iterator<Item = LineId> {
        self.claims.iter().map(|claim| claim.line)
    }

    pub fn claim_in(&self, line: LineId) -> &Claim {
        let claim = self.claims.iter().find(|claim| claim.line == line);
        claim.expect("it stands in this line")
    }
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Waiting,
    Due,
    SentBack,
}

pub(super) struct Claim {
    pub line: LineId,
    pub cost: u64,
    pub turn: Turn,
    /// Its first receipt, if a token bucket keeps a mark for it, which somebody must close.
    estimate: Option<Receipt>,
}

pub(super) type LineIds = SmallVec<[LineId; 2]>;

impl Schedule {
    pub fn line(&mut self, id: LineId) -> &mut Line {
        self.lines.get_mut(&id).expect("a line outlives its users")
    }

    pub fn waiter(&mut self, number: u64) -> &mut Waiter {
        self.waiters.get_mut(&number).expect("it has not left")
    }

    pub fn next_event(&self) -> Option<u64> {
        self.agenda.first().map(|(time, _)| *time)
    }

    /// Handles each event as of its own time, so that a late timer costs nobody a turn.
    pub fn catch_up(&mut self, now: u64) {
        while let Some(&(time, event)) = self.agenda.first().filter(|(time, _)| *time <= now) {
            self.agenda.pop_first();
            let lines = match event {
                Event::Turn(number) => {
                    let lines = self.stop_waiting(number, State::Due);
                    self.backdate(number);
                    lines
                }
                Event::Chore(id) => {
                    self.line(id).alarm = None;
                    LineIds::from_slice(&[id])
                }
            };
            self.tend(&lines, time, false);
        }
    }

    /// Adds a waiter whose turn is in `delay`, and which must wait `least` in any case.
    pub fn join(&mut self, bookings: &[Booking<'_>], least: u64, delay: u64, now: u64) -> u64 {
        let (number, time) = (self.arrivals, now + delay);
        self.arrivals += 1;
        let claim = |booking: &Booking<'_>| {
            let (id, limit) = (booking.line(), booking.limit);
            let limiter = booking.request.limiter;
            let line = (self.lines.entry(id)).or_insert_with(|| Line::new(limiter.clone(), limit));
            if !line.limiter.is(limiter) {
                line.limiter = limiter.clone();
            }
            let cost = booking.request.cost;
            let turn = Turn::booked(&limit, cost, &booking.decision, now, time);
            line.users += 1;
            line.step_in(number, &turn);
            if let Some(skipped) = turn.skipped(&limit) {
                line.free(skipped, now);
            }
            // A set's decision gives only the longest wait, which may be for another limit.
            if bookings.len() > 1 && turn.may_have_room_sooner(&limit, now) {
                (self.errands).push(Errand::room(id, line, turn.place(number), 0));
            }
            Claim {
                line: id,
                cost,
                turn,
                estimate: booking.decision.receipt.filter(|it| it.is_marked),
            }
        };
        let waiter = Waiter {
            claims: bookings.iter().map(claim).collect(),
            arrival: now,
            not_before: now + least,
            time,
            state: State::Waiting,
            waker: None,
        };
        self.waiters.insert(number, waiter);
        self.agenda.insert((time, Event::Turn(number)));
        self.hurry(number, now);
        number
    }

    pub fn bring_forward(&mut self, number: u64, time: u64) {
        let before = std::mem::replace(&mut self.waiter(number).time, time);
        if time < before {
            self.agenda.remove(&(before, Event::Turn(number)));
            self.agenda.insert((time, Event::Turn(number)));
        }
    }

    pub fn poll(&mut self, number: u64, waker: &Waker, now: u64) -> Poll<Outcome> {
        let waiter = self.waiter(number);
        if waiter.state == State::Waiting {
            if !waiter.waker.as_ref().is_some_and(|it| it.will_wake(waker)) {
                let replaced = waiter.waker.replace(waker.clone());
                self.stale_wakers.extend(replaced);
            }
            return Poll::Pending;
        }
        let (waited, is_due) = (waiter.time - waiter.arrival, waiter.state == State::Due);
        let claims = self.waiters.remove(&number).map(|it| it.claims);
        let receipts = (claims.into_iter().flatten()).map(|claim| self.hand_out(&claim, now));
        let receipts = Some(receipts.collect()).filter(|_| is_due);
        Poll::Ready(Outcome { waited, receipts })
    }

    fn hand_out(&mut self, claim: &Claim, now: u64) -> Receipt {
        let Claim { cost, turn, .. } = *claim;
        let line = self.line(claim.line);
        line.users -= 1;
        let marked = (claim.estimate).and_then(|it| turn.marked_receipt(&line.limit, cost, it));
        let receipt = marked.unwrap_or_else(|| turn.receipt(&line.limit, cost));
        if marked.is_none() {
            self.close_mark(claim);
        }
        self.tidy(claim.line, now);
        receipt
    }

    fn close_mark(&mut self, claim: &Claim) {
        let close = |estimate| Errand::close_mark(claim.line, &self.lines[&claim.line], estimate);
        self.errands.extend(claim.estimate.map(close));
    }

    pub fn leave(&mut self, number: u64, now: u64) {
        let waker = self.waiter(number).waker.take();
        self.stale_wakers.extend(waker);
        let lines = self.send_back(number, now);
        self.waiters.remove(&number);
        self.tend(&lines, now, true);
    }

    /// Takes a waiter's turns away, and returns their lines. It must book again.
    pub fn send_back(&mut self, number: u64, now: u64) -> LineIds {
        let lines = self.stop_waiting(number, State::SentBack);
        let waiter = self.waiter(number);
        waiter.time = now.max(waiter.arrival);
        for claim in std::mem::take(&mut waiter.claims) {
            let line = self.line(claim.line);
            line.users -= 1;
            line.free(claim.turn, now);
            self.close_mark(&claim);
        }
        lines
    }

    fn stop_waiting(&mut self, number: u64, state: State) -> LineIds {
        let waiter = self.waiters.get_mut(&number).expect("it has not left");
        waiter.state = state;
        self.agenda.remove(&(waiter.time, Event::Turn(number)));
        self.wakers.extend(waiter.waker.take());
        let step_out = |claim: &Claim| {
            if let Some(line) = self.lines.get_mut(&claim.line) {
                line.step_out(number, &claim.turn);
            }
            claim.line
        };
        waiter.claims.iter().map(step_out).collect()
    }

    /// A waiter that has moved up under one limit is still charged for its first time under the
    /// others. Left so, each request would hold up its user's next for longer than the last.
    fn backdate(&mut self, number: u64) {
        let waiter = self.waiters.get_mut(&number).expect("it has not left");
        if waiter.claims.len() < 2 {
            return;
        }
        // An estimate would lose its mark, and what a node books by itself it charges later.
        let is_plain = |claim: &&mut Claim| claim.estimate.is_none() && !claim.line.degraded;
        for claim in waiter.claims.iter_mut().filter(is_plain) {
            let line = &self.lines[&claim.line];
            // The room that this makes must go to those who wait, and only a few can ask for it.
            if line.is_short()
                && let Some(used) = claim.turn.backdated(&line.limit, waiter.time)
            {
                let booked = std::mem::replace(&mut claim.turn, used);
                let [booked, used] = [booked, used].map(|it| it.receipt(&line.limit, claim.cost));
                (self.errands).push(Errand::backdate(claim.line, line, booked, used));
            }
        }
    }

    /// Asks the store whether a line's waiters have room sooner than they had. Each needs room for
    /// itself and for all that is booked, but for the waiters who are further from having any.
    pub fn ask_for_room(&mut self, id: LineId, now: u64) {
        let line = &self.lines[&id];
        let turn_at = |place: &Place| {
            let claim = self.waiters[&place.2].claim_in(id);
            (claim.turn.first_use(&line.limit), *place, claim)
        };
        let mut turns = Vec::from_iter(line.taken.iter().map(turn_at));
        turns.sort_unstable_by_key(|(time, place, _)| (*time, place.2));
        // In a bucket, those behind may have drained by then, and cannot be left out.
        let is_bucket = line.limit.algorithm.is_bucket();
        let costs = turns.iter().map(|(.., claim)| claim.cost);
        let mut behind: u64 = costs.filter(|_| !is_bucket).sum();
        for (_, place, claim) in turns {
            behind = behind.saturating_sub(claim.cost);
            if claim.turn.may_have_room_sooner(&line.limit, now) {
                self.errands.push(Errand::room(id, line, place, behind));
            }
        }
    }

    /// Takes in the store's answer, or the lack of one.
    pub fn hear(&mut self, errand: &Errand, answer: Option<Decision>, now: u64) {
        let id = errand.line;
        match (errand.purpose, answer) {
            (Purpose::Offer(turn), answer) => {
                let line = self.line(id);
                line.users -= 1;
                match answer {
                    Some(answer) if answer.receipt.is_none() => line.offer_was_refused(turn, now),
                    // With no answer it may have been taken, and be somebody else's by now.
                    _ => line.offer_was_taken(now),
                }
                self.tend(&[id], now, false);
            }
            (Purpose::Room(place @ (.., number)), Some(answer))
                if answer.is_allowed()
                    && (self.lines.get(&id)).is_some_and(|line| line.taken.contains(&place)) =>
            {
                let claims = self.waiter(number).claims.iter_mut();
                for claim in claims.filter(|claim| claim.line == id) {
                    claim.turn.has_room_at(now + answer.delay);
                }
                self.hurry(number, now);
            }
            (Purpose::Backdate { booked, used }, Some(_)) => {
                let op = match errand.limiter.limit().algorithm.is_bucket() {
                    true => Op::Cancel(booked),
                    false => Op::Refund(Some(booked)),
                };
                self.errands.push(errand.then(op, Purpose::Unbook { used }));
            }
            (Purpose::Unbook { used }, Some(answer)) => {
                if errand.limiter.limit().algorithm.is_bucket() && answer.receipt.is_none() {
                    (self.errands).push(errand.then(Op::Refund(Some(used)), Purpose::Notice));
                } else if self.lines.get(&id).is_some_and(Line::is_short) {
                    self.ask_for_room(id, now);
                }
            }
            _ => {}
        }
    }

    /// Offers a line's last turn back, and puts the line on the agenda, or drops it if it is empty.
    pub fn tidy(&mut self, id: LineId, now: u64) {
        let Some(line) = self.lines.get_mut(&id) else {
            return;
        };
        line.expire(id, now, &mut self.errands);
        self.errands.extend(line.offer_last(id, now));
        let alarm = line.next_chore();
        if alarm != line.alarm {
            if let Some(time) = std::mem::replace(&mut line.alarm, alarm) {
                self.agenda.remove(&(time, Event::Chore(id)));
            }
            (self.agenda).extend(alarm.map(|time| (time, Event::Chore(id))));
        }
        if line.users == 0 && alarm.is_none() {
            self.lines.remove(&id);
        }
    }
}
