//! The simulated nodes, network and store. Times are the store's, unless they come from a node.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use smallvec::smallvec;

use super::super::SWEEP_EVERY;
use super::super::exchange::Renewal;
use super::super::holding::Want;
use super::super::table::Table;
use crate::algorithm::{Ledger, Meter, Op, Patience, all_or_nothing, step};
use crate::rate::SECOND;
use crate::store::memory::Item;
use crate::store::shared::Member;
use crate::store::shared::outage::Fallback;
use crate::store::shared::wire::Job;
use crate::{Decision, Limit, ManualClock, MemoryStore, OnStoreError};

/// Not the start of any window.
const START: u64 = 1_798_761_601_234_567;
const TIMEOUT: u64 = SECOND / 2;
/// After the last request: long enough for every partition to heal and every lease to end.
const AFTERMATH: u64 = 20 * SECOND;

pub struct Scenario {
    pub seed: u64,
    pub limit: Limit,
    /// Each node's part of the demand.
    pub weights: Vec<f64>,
    /// Demand, as a multiple of the limit.
    pub load: f64,
    /// Costs are from 1 to this.
    pub dearest: u64,
    pub duration: u64,
    pub one_way: Range<u64>,
    pub trouble: Trouble,
    pub policy: OnStoreError,
}

#[derive(Default)]
pub struct Trouble {
    /// The chance that a message is lost, and again that it comes long after its timeout.
    pub loss: f64,
    pub shifts: bool,
    pub partitions: bool,
    pub crashes: bool,
    /// Clocks run fast or slow by up to this fraction. They disagree by years in any case.
    pub drift: f64,
}

#[derive(Default)]
pub struct Outcome {
    /// The time and cost of what went ahead on the store's quota, in order.
    pub admitted: Vec<(u64, u64)>,
    /// The same for what each node admitted by the outage policy.
    pub admitted_alone: BTreeMap<usize, Vec<(u64, u64)>>,
    pub leased: u64,
    pub requests: u64,
    pub waited: u64,
    pub calls: u64,
    /// Units charged that nobody could spend or give back, because a message was lost.
    pub stranded: u64,
    pub used_at_end: u64,
}

struct Node {
    table: Table,
    fallback: Fallback,
    member: Member,
    clock: ManualClock,
    offset: u64,
    speed: f64,
    /// Counts restarts, so that an answer to an earlier life goes nowhere.
    life: u32,
    cut_off_until: u64,
    /// It knows of the partition, so that its calls fail at once.
    is_tripped: bool,
}

struct Call {
    node: usize,
    life: u32,
    job: Job,
    purpose: Purpose,
}

enum Purpose {
    Check { asked: u64 },
    Renewal(Renewal),
    GiveBack,
}

enum Event {
    Request,
    Sweep,
    Upheaval,

    Arrival(Call),
    /// A job reaches the store after its node has given up on it.
    Straggler(Job),
    Answer(Call, u64, Vec<Decision>),
    Timeout(Call),
}

struct World<'a> {
    scenario: &'a Scenario,
    random: Rng,
    now: u64,
    /// By time, then order of scheduling.
    events: BTreeMap<(u64, u64), Event>,
    scheduled: u64,
    nodes: Vec<Node>,
    /// Running totals of the weights, and the node that has the first.
    shares: Vec<f64>,
    busiest: usize,
    ledger: Ledger,
    meter: Meter,
    outcome: Outcome,
}

impl Scenario {
    pub fn run(&self) -> Outcome {
        let mut random = Rng::with_seed(self.seed);
        let running = self.weights.iter().scan(0.0, |sum, weight| {
            *sum += weight;
            Some(*sum)
        });
        let mut world = World {
            scenario: self,
            now: START,
            events: BTreeMap::new(),
            scheduled: 0,
            nodes: (self.weights.iter().map(|_| self.node(&mut random, 0))).collect(),
            shares: running.collect(),
            busiest: 0,
            ledger: Ledger::default(),
            meter: Meter::default(),
            outcome: Outcome::default(),
            random,
        };
        for event in [Event::Request, Event::Sweep, Event::Upheaval] {
            world.after(0, event);
        }
        while let Some(((time, _), event)) = world.events.pop_first() {
            world.now = time;
            world.handle(event);
        }
        let peek = Job::together(Op::Peek, smallvec![world.nodes[0].member]);
        world.outcome.used_at_end = self.limit.capacity - world.execute(&peek)[0].remaining;
        world.outcome.admitted.sort_unstable();
        world.outcome
    }

    fn node(&self, random: &mut Rng, life: u32) -> Node {
        let clock = ManualClock::new();
        let memory = MemoryStore::builder().max_bytes(1 << 16);
        let memory = memory.clock(&clock).build();
        let item = Item {
            digest: 1,
            terms: memory.terms("test", self.limit),
            cost: 1,
            patience: Patience::NONE,
        };
        Node {
            table: Table::new(1 << 14, memory.clone()),
            fallback: Fallback::new(self.policy, memory),
            member: Member {
                key: 1,
                item,
                is_leased: true,
            },
            clock,
            offset: random.u64(..START),
            speed: 1.0 + self.trouble.drift * (2.0 * random.f64() - 1.0),
            life,
            cut_off_until: 0,
            is_tripped: false,
        }
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (seed, limit, nodes) = (self.seed, self.limit, self.weights.len());
        write!(f, "seed {seed}, {limit}, {nodes} nodes, {}", self.policy)
    }
}

impl Node {
    fn reads(&self, time: u64) -> u64 {
        self.offset + ((time - START) as f64 * self.speed) as u64
    }
}

impl World<'_> {
    fn after(&mut self, delay: u64, event: Event) {
        self.scheduled += 1;
        (self.events).insert((self.now + delay, self.scheduled), event);
    }

    fn handle(&mut self, event: Event) {
        let elapsed = self.now - START;
        match event {
            Event::Request | Event::Upheaval if elapsed > self.scenario.duration => {}
            Event::Sweep if elapsed > self.scenario.duration + AFTERMATH => {}
            Event::Request => self.request(),
            Event::Sweep => self.sweep(),
            Event::Upheaval => self.upheaval(),
            Event::Arrival(call) => self.arrive(call),
            Event::Straggler(job) => _ = self.execute(&job),
            Event::Answer(call, ..) | Event::Timeout(call)
                if call.life != self.nodes[call.node].life => {}
            Event::Answer(call, decided_at, answers) => self.answer(call, decided_at, &answers),
            Event::Timeout(call) => {
                let node = &mut self.nodes[call.node];
                node.is_tripped = self.now < node.cut_off_until;
                self.fail(call);
            }
        }
    }

    fn pick_node(&mut self) -> usize {
        let point = self.random.f64() * self.shares[self.shares.len() - 1];
        (self.shares.partition_point(|sum| *sum < point) + self.busiest) % self.nodes.len()
    }

    fn request(&mut self) {
        let Scenario { limit, dearest, .. } = *self.scenario;
        let mean_cost = (1 + dearest) as f64 / 2.0;
        let rate = self.scenario.load * limit.rate.count as f64 / limit.rate.period as f64;
        let gap = -(1.0 - self.random.f64()).ln() * mean_cost / rate;
        self.after(gap as u64, Event::Request);

        self.outcome.requests += 1;
        let (index, cost) = (self.pick_node(), self.random.u64(1..=dearest));
        let node = &self.nodes[index];
        let (mut member, now) = (node.member, node.reads(self.now));
        member.item.cost = cost;
        let want = Want {
            cost,
            spends: true,
            may_wait: false,
            needs_store: false,
        };
        let (decided, is_due) = node.table.decide(&member.state_key(), &limit, want, now);
        if is_due {
            self.renew(index);
        }
        match decided {
            Some((decision, _)) if decision.is_allowed() => {
                self.outcome.admitted.push((self.now, cost));
                self.outcome.leased += 1;
            }
            Some(_) => {}
            None => {
                let job = Job::together(Op::Check, smallvec![member]);
                self.send(index, job, Purpose::Check { asked: now });
            }
        }
    }

    fn renew(&mut self, index: usize) {
        let node = &self.nodes[index];
        if let Some(renewal) = (node.table).renewal(&node.member.state_key(), node.reads(self.now))
        {
            self.send(index, renewal.job(), Purpose::Renewal(renewal));
        }
    }

    fn give_back(&mut self, index: usize, jobs: impl IntoIterator<Item = Job>) {
        (jobs.into_iter()).for_each(|job| self.send(index, job, Purpose::GiveBack));
    }

    fn sweep(&mut self) {
        self.after(SWEEP_EVERY, Event::Sweep);
        for index in 0..self.nodes.len() {
            let node = &mut self.nodes[index];
            node.is_tripped &= self.now < node.cut_off_until;
            let jobs = (node.table).sweep(|| node.reads(self.now), |_| !node.is_tripped);
            self.give_back(index, jobs);
        }
    }

    fn upheaval(&mut self) {
        let pause = self.random.u64(..self.scenario.duration / 10);
        self.after(pause, Event::Upheaval);
        let (trouble, index) = (&self.scenario.trouble, self.pick_node());
        match self.random.u8(..4) {
            0 | 1 if trouble.shifts => self.busiest = self.random.usize(..self.nodes.len()),
            2 if trouble.partitions => {
                let until = self.now + self.random.u64(..8 * SECOND);
                for _ in 0..=self.random.usize(..self.nodes.len().min(20)) / 2 {
                    let index = self.pick_node();
                    self.nodes[index].cut_off_until = until;
                }
            }
            3 if trouble.crashes => {
                let life = self.nodes[index].life + 1;
                self.nodes[index] = self.scenario.node(&mut self.random, life);
            }
            _ => {}
        }
    }

    fn is_lost(&mut self, node: usize) -> bool {
        self.now < self.nodes[node].cut_off_until || self.random.f64() < self.scenario.trouble.loss
    }

    fn send(&mut self, node: usize, job: Job, purpose: Purpose) {
        let mut call = Call {
            node,
            life: self.nodes[node].life,
            job,
            purpose,
        };
        let is_tripped = self.nodes[node].is_tripped;
        self.outcome.calls += u64::from(!is_tripped);
        self.outcome.waited +=
            u64::from(!is_tripped && matches!(call.purpose, Purpose::Check { .. }));
        if is_tripped || self.is_lost(node) {
            if let Purpose::GiveBack = call.purpose {
                self.outcome.stranded += call.job.members[0].item.cost;
            }
            match is_tripped {
                true => self.fail(call),
                false => self.after(TIMEOUT, Event::Timeout(call)),
            }
        } else if self.random.f64() < self.scenario.trouble.loss {
            let stand_in = Job::together(call.job.op, call.job.members.clone());
            let (job, delay) = (
                std::mem::replace(&mut call.job, stand_in),
                self.random.u64(TIMEOUT..8 * SECOND),
            );
            self.after(delay, Event::Straggler(job));
            self.after(TIMEOUT, Event::Timeout(call));
        } else {
            let delay = self.random.u64(self.scenario.one_way.clone());
            self.after(delay, Event::Arrival(call));
        }
    }

    fn execute(&mut self, job: &Job) -> Vec<Decision> {
        let each = job.members.iter().map(|member| {
            let ask = member.item.ask();
            let mut apply = |op| match ask.limit.algorithm.is_bucket() {
                true => step(&mut self.meter, op, &ask, self.now).0,
                false => step(&mut self.ledger, op, &ask, self.now).0,
            };
            match job.op {
                Op::Check => all_or_nothing(job.op, job.min_delay, |op| smallvec![apply(op)])[0],
                op => apply(op),
            }
        });
        each.collect()
    }

    fn arrive(&mut self, call: Call) {
        let answers = self.execute(&call.job);
        if self.is_lost(call.node) {
            let each = call.job.members.iter().zip(&answers);
            let charged = each.filter(|(_, answer)| answer.receipt.is_some());
            self.outcome.stranded += charged.map(|(it, _)| it.item.cost).sum::<u64>();
            self.after(TIMEOUT, Event::Timeout(call));
        } else {
            let delay = self.random.u64(self.scenario.one_way.clone());
            self.after(delay, Event::Answer(call, self.now, answers));
        }
    }

    fn answer(&mut self, call: Call, decided_at: u64, answers: &[Decision]) {
        let node = &self.nodes[call.node];
        let (member, now) = (&call.job.members[0], node.reads(self.now));
        let mut jobs = Vec::new();
        match call.purpose {
            Purpose::Check { asked } => {
                if answers[0].is_allowed() {
                    self.outcome.admitted.push((decided_at, member.item.cost));
                }
                if (node.table).observe(member, &answers[0], (asked, now), &mut jobs) {
                    self.renew(call.node);
                }
            }
            Purpose::Renewal(renewal) => jobs.extend(node.table.renewed(&renewal, answers, now)),
            Purpose::GiveBack => {}
        }
        self.give_back(call.node, jobs);
    }

    fn fail(&mut self, call: Call) {
        let node = &self.nodes[call.node];
        let now = node.reads(self.now);
        match call.purpose {
            Purpose::Check { .. } => {
                node.clock.set(Duration::from_micros(now));
                let members = &call.job.members;
                if node.fallback.decide(Op::Check, 0, members, true)[0].is_allowed() {
                    let alone = self.outcome.admitted_alone.entry(call.node).or_default();
                    alone.push((self.now, members[0].item.cost));
                }
            }
            Purpose::Renewal(renewal) => node.table.failed(&renewal, true, now),
            Purpose::GiveBack => {}
        }
    }
}
