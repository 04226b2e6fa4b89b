//! Bans and pauses: times for which a key is blocked, whatever its usage.
//!
//! A block is a ledger of its own, beside the limit's, that is put in debt. It joins every set that
//! its limiter is in as a *probe* of cost 0, which passes and stores nothing unless there is a debt.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use crate::algorithm::Op;
use crate::decision::{DecisionList, NEVER};
use crate::limit::{BLOCK_UNITS, Role};
use crate::rate::{DAY, micros};
use crate::{AsyncLimiter, Decision, Error, Key, Limit, Rate, Request};

const LONGEST_PAUSE: u64 = 366 * DAY;

/// What can block the keys of a limiter, and of those made from it for other plans.
#[derive(Clone, Debug, Default)]
pub(super) struct Blocks {
    ban: Option<Block>,
    pause: Option<Block>,
    /// Charges are given back unless their outcome counts, so only those that did can lead to a ban.
    bans_on_evidence: bool,
}

#[derive(Clone, Debug)]
struct Block {
    /// Holds 2 units, all of which one block takes.
    imposer: AsyncLimiter,
    /// The same usage, held to 1.
    probe: AsyncLimiter,
}

impl Block {
    fn beside(limiter: &AsyncLimiter, what: &str, length: Rate) -> Self {
        let holding = |count| Limit {
            role: Role::Marker,
            ..Limit::sliding_counter(Rate { count, ..length })
        };
        let imposer = limiter.sibling(what, holding(BLOCK_UNITS));
        Self {
            probe: imposer.with_limit(holding(BLOCK_UNITS - 1)),
            imposer,
        }
    }
}

impl AsyncLimiter {
    /// See [`Limiter::with_ban`](crate::Limiter::with_ban). Every node must give the same length.
    /// The result shares its limit with this one, as a clone does, and is not [leased](Self::leased).
    pub fn with_ban(&self, length: Duration) -> Result<Self, Error> {
        let length = Rate::new(0, length).map_err(|_| {
            Error::invalid("a ban lasts from 1 ms to 366 days, in whole microseconds")
        })?;
        Ok(self.with_blocks(|blocks| blocks.ban = Some(Block::beside(self, "ban", length))))
    }

    /// See [`Limiter::pausable`](crate::Limiter::pausable). The result is not
    /// [leased](Self::leased).
    #[must_use]
    pub fn pausable(&self) -> Self {
        let shortest = Rate {
            count: 0,
            period: 1000,
        };
        self.with_blocks(|blocks| blocks.pause = Some(Block::beside(self, "pause", shortest)))
    }

    /// See [`Limiter::pause`](crate::Limiter::pause). It holds on every node.
    pub async fn pause(&self, key: impl Key, length: Duration) -> Result<(), Error> {
        self.request(key).pause(length).await
    }

    #[cfg(feature = "policy")]
    pub(crate) fn banning_on_evidence(&self) -> Self {
        self.with_blocks(|blocks| blocks.bans_on_evidence = true)
    }

    /// Where the charges that turned out to count are kept once more, if a ban needs that.
    pub(crate) fn evidence(&self) -> Option<Self> {
        let blocks = self.blocks.as_deref()?;
        (blocks.bans_on_evidence && blocks.ban.is_some())
            .then(|| self.sibling("evidence", self.limit()))
    }

    /// A plain limiter whose name no user would choose.
    fn sibling(&self, what: &str, limit: Limit) -> Self {
        (self.store()).limiter(&format!("{}\0{what}", self.name()), limit)
    }

    fn with_blocks(&self, change: impl FnOnce(&mut Blocks)) -> Self {
        let mut blocks = self.blocks.as_deref().cloned().unwrap_or_default();
        change(&mut blocks);
        let mut limiter = self.unleased();
        limiter.blocks = Some(Arc::new(blocks));
        limiter
    }
}

impl<'a> Request<'a, AsyncLimiter> {
    pub(crate) async fn pause(self, length: Duration) -> Result<(), Error> {
        let Some(pause) = self.block(|blocks| &blocks.pause) else {
            return Err(Error::invalid(
                "only a limiter that was made pausable can be paused",
            ));
        };
        let delay = micros(length).min(LONGEST_PAUSE);
        if delay == 0 {
            return Ok(());
        }
        let limit = self.limiter.limit();
        // The bucket first, so that nobody who sees the pause can book a turn from a full one.
        if limit.algorithm.is_bucket() && limit.capacity > 0 {
            let _ = self.apply_alone(Op::Pause { delay }).await?;
        }
        let _ = (self.of(&pause.imposer).apply_alone(Op::Pause { delay })).await?;
        Ok(())
    }

    /// Whether it is on the bucket whose level stands for a pause: of those in `set` that share one,
    /// that of the shortest period.
    pub(super) fn is_emptied_by_pause(&self, set: &[Self]) -> bool {
        let pause = |request: &Self| request.block(|it| &it.pause).map(std::ptr::from_ref);
        let limit = self.limiter.limit();
        let is_faster = |other: &Self| {
            pause(other) == pause(self) && other.limiter.limit().slowness() < limit.slowness()
        };
        limit.algorithm.is_bucket() && pause(self).is_some() && !set.iter().any(is_faster)
    }

    /// A check in memory, with no set to build. `None`, with nothing charged, if the key is paused
    /// or may have to be banned.
    pub(super) fn check_beside_blocks(self) -> Option<Decision> {
        let in_force = |block: Option<&Block>| {
            let probe = Request::new(&block?.probe, self.key).cost(0);
            Some(probe.apply_locally(Op::Peek)).filter(|probe| probe.reset_after > 0)
        };
        if in_force(self.block(|it| &it.pause)).is_some() {
            return None;
        }
        let Some(ban) = in_force(self.block(|it| &it.ban)) else {
            return Some(self.apply_locally(Op::Check)).filter(Decision::is_allowed);
        };
        let mut decision = self.apply_locally(Op::Peek);
        decision.block(&ban);
        Some(decision)
    }

    /// Whether a pause is in force now.
    pub(super) async fn is_paused(self) -> Result<bool, Error> {
        let Some(pause) = self.block(|blocks| &blocks.pause) else {
            return Ok(false);
        };
        let probe = Request::new(&pause.probe, self.key).cost(0);
        Ok(!probe.apply_alone(Op::Peek).await?.is_allowed())
    }

    /// Lifts the key's blocks, and says whether it had any.
    pub(crate) async fn unblock(self) -> Result<bool, Error> {
        let evidence = self.limiter.evidence();
        let blocks = [self.block(|it| &it.ban), self.block(|it| &it.pause)];
        let imposers = blocks.into_iter().flatten().map(|block| &block.imposer);
        let mut was_blocked = false;
        for limiter in SmallVec::<[_; 3]>::from_iter(evidence.iter().chain(imposers)) {
            was_blocked |= self.of(limiter).forget().await?;
        }
        Ok(was_blocked)
    }

    fn block(&self, which: fn(&Blocks) -> &Option<Block>) -> Option<&'a Block> {
        which(self.limiter.blocks.as_deref()?).as_ref()
    }

    /// Starts a ban, unless one is in force, and returns the time that it has left.
    async fn ban(self, ban: &Block) -> Result<u64, Error> {
        // The rejection may be a remembered one, from before a reset on another node.
        let evidence = self.limiter.evidence();
        let excess = self.of(evidence.as_ref().unwrap_or(self.limiter));
        excess.forget_rejection();
        let confirmed = excess.apply_alone(Op::Peek).await?;
        let is_fair = !confirmed.degraded || self.limiter.store().keeps_whole_limits_in_outages();
        if confirmed.is_allowed() || !is_fair {
            return Ok(0);
        }
        let impose = Request::new(&ban.imposer, self.key).cost(BLOCK_UNITS);
        let left = impose.apply_alone(Op::Check).await?.reset_after;
        // The next request must reach the store, so that the ban is what this node remembers.
        self.forget_rejection();
        impose.forget_rejection();
        Ok(left)
    }
}

/// A set of requests, followed by the probes that they need.
pub(super) struct Probed<'a> {
    pub all: SmallVec<[Request<'a, AsyncLimiter>; 4]>,
    /// For each request, the places in `all` of the probes for its ban and its pause.
    probes: SmallVec<[[Option<usize>; 2]; 4]>,
}

impl<'a> Probed<'a> {
    pub fn new(requests: &[Request<'a, AsyncLimiter>]) -> Self {
        let mut all = SmallVec::from_slice(requests);
        let mut place_of = |probe: Request<'a, AsyncLimiter>| {
            let is_same = |known: &Request<'_, _>| {
                std::ptr::eq(known.limiter, probe.limiter) && known.key == probe.key
            };
            all.iter().position(is_same).unwrap_or_else(|| {
                all.push(probe.cost(0));
                all.len() - 1
            })
        };
        let probes = requests.iter().map(|request| {
            // A request may wait out a pause, but not a ban.
            let ban = request.block(|blocks| &blocks.ban);
            let ban = ban.map(|ban| Request::new(&ban.probe, request.key));
            let pause = request.block(|blocks| &blocks.pause);
            [ban, pause.map(|pause| request.of(&pause.probe))].map(|it| it.map(&mut place_of))
        });
        let probes = probes.collect();
        Self { all, probes }
    }

    /// Bans each key that a check found over its limit. `decisions` are those of `all`.
    pub async fn ban_offenders(&self, decisions: &mut [Decision]) -> Result<(), Error> {
        for (index, probes) in self.probes.iter().enumerate() {
            let request = self.all[index];
            let is_over = !matches!(decisions[index].retry_after, 0 | NEVER)
                && request.limiter.limit().role == Role::Rate;
            let is_blocked = (probes.iter().flatten()).any(|at| decisions[*at].reset_after > 0);
            if is_over
                && !is_blocked
                && let Some((ban, place)) = request.block(|blocks| &blocks.ban).zip(probes[0])
            {
                let left = request.ban(ban).await?;
                (decisions[place].retry_after, decisions[place].reset_after) = (left, left);
            }
        }
        Ok(())
    }

    /// One decision for each request, with its blocks taken into account.
    pub fn fold(&self, mut decisions: DecisionList) -> DecisionList {
        for (index, probes) in self.probes.iter().enumerate() {
            for place in probes.iter().flatten() {
                let probe = decisions[*place];
                if probe.reset_after > 0 {
                    decisions[index].block(&probe);
                }
            }
        }
        decisions.truncate(self.probes.len());
        decisions
    }
}

impl Limit {
    /// Of the limits that share a pause, the least slow sets the pace after it. The others are
    /// budgets, which a pause must not use up.
    pub(crate) fn slowness(&self) -> impl Ord + use<> {
        (self.is_concurrency(), self.rate.period)
    }
}

impl Decision {
    fn block(&mut self, by: &Self) {
        let own_wait = if self.remaining == 0 {
            self.next_unit_after
        } else {
            0
        };
        self.remaining = 0;
        self.next_unit_after = own_wait.max(by.reset_after);
        self.reset_after = self.reset_after.max(by.reset_after);
        self.retry_after = self.retry_after.max(by.retry_after);
        self.delay = if self.is_allowed() {
            self.delay.max(by.delay)
        } else {
            0
        };
    }
}
