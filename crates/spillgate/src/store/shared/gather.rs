//! Makes one call of the jobs that collect while another is in flight, and gives up on a lane
//! whose server does not answer.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use futures_util::future::{BoxFuture, FutureExt, join_all};
use smallvec::smallvec;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::time;

use super::wire::{Answers, Call, DAMAGED, Job, Now};
use super::{Backend, Failure, LANES, Member};
use crate::algorithm::Op;
use crate::clock::Clock;
use crate::{Decision, Error};

/// Requests in one call. A Redis server answers nobody else while it runs one.
pub(super) const MAX_PER_CALL: usize = 256;
const PROBE_EVERY: Duration = Duration::from_millis(100);
/// Enough for a name look-up, a TLS handshake and a login in another region.
const FIRST_CONTACT: Duration = Duration::from_secs(2);

type Outcome = Result<Answers, Failure>;

struct Submission {
    job: Job,
    /// `None` if nobody waits for the outcome.
    caller: Option<oneshot::Sender<Outcome>>,
}

#[derive(Default)]
struct Lane {
    queue: VecDeque<Submission>,
    /// Tasks that are carrying this lane's calls, and how many of them are about to take a load.
    pumps: usize,
    starting: usize,
    /// The circuit breaker: while this is set, jobs fail at once and a probe waits for the server.
    failure: Option<Failure>,
}

pub(super) struct Gatherer {
    backend: Box<dyn Backend>,
    pub runtime: Handle,
    timeout: Duration,
    clock: Clock,
    /// How far the store's clock is ahead of ours, wrapping.
    store_ahead: AtomicU64,
    lanes: Box<[Mutex<Lane>]>,
    lanes_down: AtomicUsize,
    has_answered: AtomicBool,
    has_reported_damage: AtomicBool,
    pub calls: AtomicU64,
    pub errors: AtomicU64,
}

impl Gatherer {
    pub fn new(
        backend: Box<dyn Backend>,
        runtime: Handle,
        timeout: Duration,
        clock: Clock,
    ) -> Arc<Self> {
        Arc::new(Self {
            backend,
            runtime,
            timeout,
            clock,
            store_ahead: AtomicU64::new(0),
            lanes: (0..LANES).map(|_| Mutex::default()).collect(),
            lanes_down: AtomicUsize::new(0),
            has_answered: AtomicBool::new(false),
            has_reported_damage: AtomicBool::new(false),
            calls: AtomicU64::new(0),
            errors: AtomicU64::new(0),
        })
    }

    /// Fails only if the store answers and refuses us.
    pub async fn make_first_contact(self: &Arc<Self>) -> Result<(), Error> {
        match self.call(0, &[], self.timeout.max(FIRST_CONTACT)).await {
            Err(Failure::Misconfigured(error)) => return Err(error),
            Err(failure) => (0..self.backend.lanes()).for_each(|lane| self.trip(lane, &failure)),
            Ok(_) => {}
        }
        Ok(())
    }

    pub fn has_answered(&self) -> bool {
        self.has_answered.load(Relaxed)
    }

    pub fn is_healthy(&self) -> bool {
        self.lanes_down.load(Relaxed) == 0
    }

    /// Whether a job for this key would be sent.
    pub fn can_reach(&self, member: &Member) -> bool {
        self.is_healthy() || self.lane(self.lane_of(member)).failure.is_none()
    }

    pub fn lane_of(&self, member: &Member) -> usize {
        if self.backend.is_one_server() {
            0
        } else {
            member.state_key().lane() % self.backend.lanes()
        }
    }

    fn lane(&self, lane: usize) -> MutexGuard<'_, Lane> {
        self.lanes[lane]
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// Queues the job at once. The future holds only a channel, so it is cheap to move.
    pub fn run(self: &Arc<Self>, lane: usize, job: Job) -> impl Future<Output = Outcome> + use<> {
        let (caller, outcome) = oneshot::channel();
        let caller = Some(caller);
        self.submit(lane, Submission { job, caller });
        outcome.map(|outcome| outcome.unwrap_or_else(|_| Err(runtime_stopped())))
    }

    pub fn give_back(self: &Arc<Self>, op: Op, member: Member) {
        let job = Job::together(op, smallvec![member]);
        // If the store is away, the turn goes unused.
        self.submit(self.lane_of(&member), Submission { job, caller: None });
    }

    fn submit(self: &Arc<Self>, index: usize, submission: Submission) {
        let mut lane = self.lane(index);
        if let Some(failure) = &lane.failure {
            return fail([submission], failure);
        }
        lane.queue.push_back(submission);
        self.start_pump_if_needed(index, lane);
    }

    fn start_pump_if_needed(self: &Arc<Self>, index: usize, mut lane: MutexGuard<'_, Lane>) {
        // With two calls in flight, one server works on one while this node handles the other. A
        // cluster has a call in flight for each lane already.
        let most = if self.backend.is_one_server() { 2 } else { 1 };
        if !lane.queue.is_empty() && lane.starting == 0 && lane.pumps < most {
            lane.pumps += 1;
            lane.starting += 1;
            drop(lane);
            self.runtime.spawn(
                Pump {
                    gatherer: self.clone(),
                    lane: index,
                    finished: false,
                }
                .run(),
            );
        }
    }

    /// Takes the next call's worth of the queue. A pump that gets nothing has retired.
    fn take_load(self: &Arc<Self>, index: usize, first: bool) -> Vec<Submission> {
        let mut lane = self.lane(index);
        lane.starting -= usize::from(first);
        let mut load = Vec::with_capacity(lane.queue.len().min(MAX_PER_CALL));
        let mut size = 0;
        while size < MAX_PER_CALL / 2
            && let Some(submission) = lane.queue.pop_front()
        {
            let gives_back = !matches!(submission.job.op, Op::Check | Op::Peek);
            if gives_back
                || submission
                    .caller
                    .as_ref()
                    .is_some_and(|caller| !caller.is_closed())
            {
                size += submission.job.members.len();
                load.push(submission);
            }
        }
        lane.pumps -= usize::from(load.is_empty());
        self.start_pump_if_needed(index, lane);
        load
    }

    async fn carry(self: &Arc<Self>, lane: usize, mut load: Vec<Submission>) {
        match self.call(lane, &load, self.timeout).await {
            Ok(answers) => {
                let mut rest = &answers[..];
                for submission in &mut load {
                    let own;
                    (own, rest) = rest.split_at(submission.job.members.len());
                    self.deliver(submission, own);
                }
            }
            Err(Failure::KeysApart) if load.len() > 1 => {
                let each = load.into_iter().map(|one| self.carry_alone(lane, one));
                join_all(each).await;
            }
            Err(Failure::KeysApart) => fail(load, &Failure::KeysApart),
            Err(failure) => {
                self.errors.fetch_add(1, Relaxed);
                self.trip(lane, &failure);
                fail(load, &failure);
            }
        }
    }

    fn carry_alone(self: &Arc<Self>, lane: usize, submission: Submission) -> BoxFuture<'_, ()> {
        Box::pin(self.carry(lane, vec![submission]))
    }

    fn deliver(
        self: &Arc<Self>,
        Submission { job, caller }: &mut Submission,
        answers: &[Option<Decision>],
    ) {
        if answers.iter().any(Option::is_none) && !self.has_reported_damage.swap(true, Relaxed) {
            tracing::warn!(
                "{DAMAGED}; its decisions follow the outage policy until it expires or is reset"
            );
        }
        let send =
            |caller: oneshot::Sender<_>| caller.send(Ok(Answers::from_slice(answers))).is_ok();
        if caller.take().is_none_or(send) {
            return;
        }
        // The caller left while its turn was being booked.
        for (member, decision) in job.members.iter().zip(answers) {
            if let Some(receipt) = decision
                .filter(|decision| decision.delay > 0)
                .and_then(|decision| decision.receipt)
            {
                self.give_back(Op::Cancel(receipt), *member);
            }
        }
    }

    async fn call(
        &self,
        lane: usize,
        load: &[Submission],
        timeout: Duration,
    ) -> Result<Vec<Option<Decision>>, Failure> {
        let own_time = self.clock.now();
        let now = match self.clock {
            Clock::Manual(_) => Now::Manual(own_time),
            Clock::System(_) => Now::About(own_time.wrapping_add(self.store_ahead.load(Relaxed))),
        };
        let (call, plan) = Call::of(load.iter().map(|submission| &submission.job), now);
        self.calls.fetch_add(u64::from(!load.is_empty()), Relaxed);
        let reply = within(timeout, self.backend.call(lane, &call))
            .await
            .unwrap_or_else(|| {
                Err(Failure::Unavailable(Error::store(format!(
                    "no answer within {timeout:?}"
                ))))
            })?;
        let (store_time, answers) = plan.read(&reply).map_err(Failure::Unavailable)?;
        (self.store_ahead).store(store_time.wrapping_sub(own_time), Relaxed);
        self.has_answered.store(true, Relaxed);
        Ok(answers)
    }

    /// Opens a lane's circuit breaker.
    fn trip(self: &Arc<Self>, index: usize, failure: &Failure) {
        let mut lane = self.lane(index);
        let already_open = lane.failure.replace(failure.clone()).is_some();
        let waiting = std::mem::take(&mut lane.queue);
        drop(lane);
        fail(waiting, failure);
        if !already_open {
            if self.lanes_down.fetch_add(1, Relaxed) == 0 {
                let cause = Error::from(failure.clone());
                tracing::warn!("the store is away, so decisions follow the outage policy: {cause}");
            }
            self.runtime.spawn(probe(Arc::downgrade(self), index));
        }
    }
}

/// Carries one lane's calls, one after another, until its queue is empty.
struct Pump {
    gatherer: Arc<Gatherer>,
    lane: usize,
    finished: bool,
}

impl Pump {
    async fn run(mut self) {
        let mut load = self.gatherer.take_load(self.lane, true);
        while !load.is_empty() {
            self.gatherer.carry(self.lane, load).await;
            load = self.gatherer.take_load(self.lane, false);
        }
        self.finished = true;
    }
}

impl Drop for Pump {
    /// The store can outlive its runtime, and callers must not then wait for ever.
    fn drop(&mut self) {
        if !self.finished {
            self.gatherer.trip(self.lane, &runtime_stopped());
        }
    }
}

/// Closes a lane's circuit breaker once its server answers.
async fn probe(gatherer: Weak<Gatherer>, lane: usize) {
    let mut reported_refusal = false;
    loop {
        time::sleep(PROBE_EVERY).await;
        let Some(gatherer) = gatherer.upgrade() else {
            return;
        };
        match gatherer.call(lane, &[], gatherer.timeout).await {
            Ok(_) => {
                gatherer.lane(lane).failure = None;
                if gatherer.lanes_down.fetch_sub(1, Relaxed) == 1 {
                    tracing::info!("the store is answering, so decisions are exact");
                }
                return;
            }
            Err(Failure::Misconfigured(cause)) if lane == 0 && !reported_refusal => {
                reported_refusal = true;
                tracing::error!("the store refuses this node: {cause}");
            }
            Err(_) => {}
        }
    }
}

fn fail(submissions: impl IntoIterator<Item = Submission>, failure: &Failure) {
    for caller in submissions
        .into_iter()
        .filter_map(|submission| submission.caller)
    {
        let _ = caller.send(Err(failure.clone()));
    }
}

pub(super) fn runtime_stopped() -> Failure {
    Failure::Unavailable(Error::store(
        "the runtime that opened the store has stopped",
    ))
}

/// A timeout that counts only time in which this process was able to read a reply. It runs in
/// steps, and a stall of our own, however long, uses up just one. So load is not taken for an outage.
pub(in crate::store) async fn within<T>(
    timeout: Duration,
    work: impl Future<Output = T>,
) -> Option<T> {
    const STEPS: u32 = 8;
    let mut work = pin!(work);
    for _ in 0..STEPS {
        if let Ok(output) = time::timeout(timeout / STEPS, &mut work).await {
            return Some(output);
        }
    }
    None
}
