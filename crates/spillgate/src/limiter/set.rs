//! All-or-nothing sets, made ready for a store.

use smallvec::{SmallVec, smallvec};

use crate::algorithm::{CALENDAR_WAIT, Op};
use crate::decision::DecisionList;
use crate::store::memory::{self, Item};
use crate::{Decisions, Error, MemoryStore};

pub(crate) const MAX_REQUESTS: usize = 64;

/// Requests with one member for each distinct limit and key: two requests on the same state must
/// fit together, not each by itself.
pub(super) struct Set<'a> {
    members: SmallVec<[(&'a MemoryStore, Item); 2]>,
    /// For each request, its place in `members`.
    places: SmallVec<[u8; 16]>,
}

impl<'a> Set<'a> {
    pub fn new(
        requests: impl ExactSizeIterator<Item = (&'a MemoryStore, Item)>,
        deadline: u64,
    ) -> Result<Self, Error> {
        if requests.len() > MAX_REQUESTS {
            return Err(Error::invalid(format!(
                "an all-or-nothing set takes at most {MAX_REQUESTS} limits, a ban or pause counting as one, not {}",
                requests.len()
            )));
        }
        let mut set = Self {
            members: SmallVec::new(),
            places: SmallVec::new(),
        };
        for (store, item) in requests {
            let same = |(other_store, other): &(&MemoryStore, Item)| {
                other.digest == item.digest && other_store.is(store)
            };
            let place = set
                .members
                .iter()
                .position(same)
                .unwrap_or(set.members.len());
            match set.members.get_mut(place) {
                Some((_, member)) => merge(member, &item),
                None => set.members.push((store, item)),
            }
            set.places.push(place as u8);
        }
        let has_calendar = |(_, item): &(_, Item)| item.terms.limit.calendar.is_some();
        let deadline = match set.members.iter().any(has_calendar) {
            true => deadline.min(CALENDAR_WAIT),
            false => deadline,
        };
        for (_, item) in &mut set.members {
            item.patience = item.patience.within(deadline);
        }
        if set
            .members
            .iter()
            .filter(|(_, item)| item.terms.limit.is_leaky())
            .count()
            > 1
        {
            return Err(Error::invalid(
                "two leaky-bucket limits on one request cannot both keep their spacing; \
                 give one of them another algorithm",
            ));
        }
        Ok(set)
    }

    pub fn decide_in_memory(&self, op: Op) -> Decisions {
        self.answer(match &self.members[..] {
            [(store, item)] => smallvec![store.apply(op, item)],
            members => memory::decide_all(op, 0, members),
        })
    }

    /// Each member, and the index of the first request that it stands for.
    #[cfg(feature = "_shared")]
    pub fn members(&self) -> impl Iterator<Item = (usize, Item)> {
        let first_request = |member| {
            self.places
                .iter()
                .position(|place| usize::from(*place) == member)
        };
        let members = self.members.iter().enumerate();
        members.filter_map(move |(index, (_, item))| Some((first_request(index)?, *item)))
    }

    /// Turns a decision for each member into one for each request.
    pub fn answer(&self, decisions: DecisionList) -> Decisions {
        if decisions.len() == self.places.len() {
            return Decisions(decisions);
        }
        Decisions(
            self.places
                .iter()
                .map(|place| decisions[usize::from(*place)])
                .collect(),
        )
    }
}

fn merge(member: &mut Item, item: &Item) {
    member.cost = member.cost.saturating_add(item.cost);
    member.patience.room = member.patience.room.min(item.patience.room);
    member.patience.turn = member.patience.turn.min(item.patience.turn);
    member.patience.estimates += item.patience.estimates;
    if item.terms.limit.capacity < member.terms.limit.capacity {
        member.terms = item.terms;
    }
}
