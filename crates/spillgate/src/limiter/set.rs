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
    former_ban: Option<u8>,
    pause: Option<u8>,
}

impl Places {
    pub fn probes(self) -> impl Iterator<Item = usize> {
        [self.ban, self.former_ban, self.pause]
            .into_iter()
            .flatten()
            .map(usize::from)
    }
}

impl<'a> Set<'a> {
    pub fn fill(&mut self, requests: &[Want<'a>]) -> Result<(), Error> {
        let mut deadline = u64::MAX;
        for request in requests.iter().take(MAX_REQUESTS) {
            let own = self.add(request.entry());
            let (ban, pause) = match request.limiter.blocks {
                None => (None, None),
                Some(_) => blocks::probes(*request)
                    .map(|it| Some(self.add(it?)))
                    .into(),
            };
            self.places.push(Places {
                own,
                ban,
                former_ban: None,
                pause,
            });
            deadline = deadline.min(request.deadline());
        }
        let count = requests.len().max(self.entries.len());
        if count > MAX_REQUESTS {
            return Err(Error::invalid(format!(
                "an all-or-nothing set takes at most {MAX_REQUESTS} limits, a ban or pause counting as one, not {count}"
            )));
        }
        // These do not count toward the size of a set.
        for (index, request) in requests.iter().enumerate() {
            if self.places[index].ban.is_some() {
                self.places[index].former_ban =
                    blocks::former_probe(*request).map(|it| self.add(it));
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
