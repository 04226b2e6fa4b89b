//! The step of a token bucket that has open estimates, or is about to. It needs a full record
//! only while it has any.

use super::record::{Brief, Record, Recorded, State};
use super::room::Room;
use super::shard::{Item, Shard, activity};
use super::tables::{Form, Place};
use crate::Decision;
use crate::algorithm::{Effect, Marks, Meter, Op};

impl Shard {
    #[inline(always)]
    pub(super) fn has_marks(&mut self, place: Place) -> bool {
        matches!(place, Some((Form::Full, index)) if self.tables.full.at(index).has_marks())
    }

    #[inline(never)]
    pub(super) fn apply_with_marks(
        &mut self,
        place: Place,
        op: Op,
        item: &Item,
        now: u64,
        room: &Room,
    ) -> Decision {
        let (digest, terms, epoch) = (item.digest, &item.terms, self.epoch);
        let Some((_, index)) = place.filter(|_| self.has_marks(place)) else {
            // Step as any meter does. Only a charge can leave a first mark.
            let decision = self.apply_to::<Meter>(place, op, item, now, room);
            if let (Op::Check | Op::Charge { .. }, Some(receipt)) = (op, decision.receipt) {
                self.add_first_mark(item, receipt.time, now, room);
            }
            return decision;
        };
        let record = self.tables.full.at(index);
        let State::Meter(boxed) = &mut record.state else {
            unreachable!("only a meter has marks");
        };
        let (meter, _, marks) = &mut **boxed;
        let heap_before = marks.heap_bytes();
        let (decision, effect) = marks.step(meter, op, &item.ask(), now);
        room.account(heap_before, marks.heap_bytes());
        let brief = Brief::pack(meter, digest, terms, epoch).filter(|_| marks.list().is_empty());
        match op {
            Op::Peek => record.set_activity(activity(epoch, &decision)),
            _ => record.touch(&terms.limit, terms.index, activity(epoch, &decision)),
        }
        self.changes = (self.changes).wrapping_add((effect != Effect::Unchanged).into());
        if effect == Effect::Emptied {
            self.remove((Form::Full, index), room);
        } else if let Some(brief) = brief {
            self.remove((Form::Full, index), room);
            self.add_brief(brief, now, room);
        }
        decision
    }

    fn add_first_mark(&mut self, item: &Item, time: u64, now: u64, room: &Room) {
        let limit = &item.terms.limit;
        let meter: Meter = match self.tables.find(item.digest) {
            Some((Form::Brief, index)) => self.tables.brief.remove(index).unpack(limit),
            Some((Form::Full, index)) => {
                let Some(&mut meter) = Meter::in_full(&mut self.tables.full.at(index).state) else {
                    return;
                };
                self.remove((Form::Full, index), room);
                meter
            }
            _ => return,
        };
        let mut marks = Marks::default();
        marks.note_charge(&item.ask(), time, &meter);
        let state = State::Meter(Box::new((meter, *limit, marks)));
        self.insert_full(state, item, now, room);
    }
}
