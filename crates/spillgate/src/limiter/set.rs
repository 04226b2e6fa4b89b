//! All-or-nothing sets, made ready for a store.

use smallvec::SmallVec;

use super::blocks;
use super::request::Want;
use crate::Error;
use crate::algorithm::CALENDAR_WAIT;
use crate::store::Entry;
use crate::store::memory::Item;

pub(crate) const MAX_REQUESTS: usize = 64;

/// Requests with one entry for each distinct limit and key: two requests on the same usage must fit
/// together, not each by itself.
#[derive(Default)]
pub(super) struct Set<'a> {
    pub entries: SmallVec<[Entry<'a>; 2]>,
    /// One for each request.
    pub places: SmallVec<[Places; 4]>,
}

/// Where a request is among the entries, and where the probes for its blocks are.
#[derive(Clone, Copy)]
pub(super) struct Places {
    pub own: u8,
    pub ban: Option<u8>,
    /// A bit for each probe, the ban's included.
    probes: u64,
}

impl Places {
    pub fn probes(self) -> impl Iterator<Item = usize> {
        (0..u64::BITS - self.probes.leading_zeros())
            .filter(move |place| self.probes >> place & 1 != 0)
            .map(|place| place as usize)
    }

    fn add_probe(&mut self, place: u8) {
        // A set with more places than this is refused.
        self.probes |= 1u64.unbounded_shl(place.into());
    }
}

impl<'a> Set<'a> {
    pub fn fill(&mut self, requests: &[Want<'a>]) -> Result<(), Error> {
        let mut deadline = u64::MAX;
        for request in requests.iter().take(MAX_REQUESTS) {
            let own = self.add(request.entry());
            let mut places = Places {
                own,
                ban: None,
                probes: 0,
            };
            if request.limiter.blocks.is_some() {
                let [ban, pause] = blocks::probes(*request).map(|it| Some(self.add(it?)));
                places.ban = ban;
                (ban.into_iter().chain(pause)).for_each(|place| places.add_probe(place));
            }
            self.places.push(places);
            deadline = deadline.min(request.deadline());
        }
        let count = requests.len().max(self.entries.len());
        if count > MAX_REQUESTS {
            return Err(Error::invalid(format!(
                "an all-or-nothing set takes at most {MAX_REQUESTS} limits, a ban or pause counting as one, not {count}"
            )));
        }
        for (index, request) in requests.iter().enumerate() {
            for probe in blocks::former_probes(*request).take(MAX_REQUESTS - self.entries.len()) {
                let place = self.add(probe);
                self.places[index].add_probe(place);
            }
        }
        let limits = || self.entries.iter().map(|it| &it.member.item.terms.limit);
        if limits().filter(|limit| limit.is_leaky()).count() > 1 {
            return Err(Error::invalid(
                "two leaky-bucket limits on one request cannot both keep their spacing; \
                 give one of them another algorithm",
            ));
        }
        if limits().any(|limit| limit.calendar.is_some()) {
            deadline = deadline.min(CALENDAR_WAIT);
        }
        for Entry { member, .. } in &mut self.entries {
            member.item.patience = member.item.patience.within(deadline);
        }
        Ok(())
    }

    #[inline(always)]
    fn add(&mut self, entry: Entry<'a>) -> u8 {
        let item = &entry.member.item;
        let is_same =
            |it: &Entry<'_>| it.member.item.digest == item.digest && it.store.is(entry.store);
        let place = self.entries.iter().position(is_same);
        match place {
            Some(place) => merge(&mut self.entries[place].member.item, item),
            None => self.entries.push(entry),
        }
        place.unwrap_or(self.entries.len() - 1) as u8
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
