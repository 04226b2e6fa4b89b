//! The step of a token bucket that has open estimates, or is about to. It needs a full record
//! only while it has any.

use super::record::{Brief, Full, Record, State};
use super::room::Room;
use super::shard::{Item, Place, Shard, activity};
use crate::Decision;
use crate::algorithm::{Effect, Marks, Meter, Op};

impl Shard {
    #[inline(always)]
    pub(super) fn has_marks(&mut self, place: Place, digest: u64) -> bool {
        self.has_had_marks
            && matches!(place, Place::NotBrief)
            && (self.full.find(digest)).is_some_and(|index| self.full.at(index).has_marks())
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
        if !self.has_marks(place, digest) {
            // Step as any meter does. Only a charge can leave a first mark.
            let decision = self.apply_to::<Meter>(place, op, item, now, room);
            if let (Op::Check | Op::Charge { .. }, Some(receipt)) = (op, decision.receipt) {
                self.add_first_mark(item, receipt.time, now, room);
            }
            return decision;
        }
        let index = self.full.find(digest).expect("it has marks");
        let record = self.full.at(index);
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
            self.remove_full(index, room);
        } else if let Some(brief) = brief {
            self.remove_full(index, room);
            self.add_brief(brief, now, room);
        }
        decision
    }

    fn add_first_mark(&mut self, item: &Item, time: u64, now: u64, room: &Room) {
        let (digest, limit) = (item.digest, &item.terms.limit);
        let meter: Meter = if let Place::Brief(index) = self.place_of(digest) {
            self.brief.remove(index).unpack(limit)
        } else if let Some(index) = self.full.find(digest)
            && let State::Meter(boxed) = &self.full.at(index).state
        {
            let meter = boxed.0;
            self.remove_full(index, room);
            meter
        } else {
            return;
        };
        let mut marks = Marks::default();
        marks.note_charge(&item.ask(), time, &meter);
        let state = State::Meter(Box::new((meter, *limit, marks)));
        let record = Full::new(state, digest, &item.terms, self.epoch);
        self.add_full(record, now, room);
    }
}
