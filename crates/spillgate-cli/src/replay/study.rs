//! A whole replay: the survey of what was offered, and a trial of each policy.

use std::cmp::Reverse;

use spillgate::Limit;
use spillgate::policy::Policy;

use super::gauges::Axis;
use super::survey::Survey;
use super::tally::{Charts, Subject, Tally, Trial, periods};
use super::traffic::Traffic;
use super::{progress, threads};
use crate::words::SECOND;

/// What is tried. The candidates of a plan differ in their limits alone.
pub struct Plan {
    pub candidates: Vec<Policy>,
    /// Whether results go by algorithm, one policy for each, or by the rules of one policy.
    pub is_by_algorithm: bool,
}

pub struct Study<'a> {
    pub traffic: &'a Traffic,
    pub plan: &'a Plan,
    pub survey: Survey,
    pub trials: Vec<Trial>,
}

/// One algorithm, or one rule.
pub struct Row<'a> {
    pub name: String,
    pub rule: usize,
    pub limits: &'a [Limit],
    pub is_shadow: bool,
    pub tally: &'a Tally,
}

impl<'a> Study<'a> {
    pub fn run(traffic: &'a Traffic, plan: &'a Plan, charts: &Charts) -> anyhow::Result<Self> {
        enum Done {
            Survey(Survey),
            Trial(Box<Trial>),
        }
        let count = plan.candidates.len();
        let progress = progress::replaying(traffic.timeline.count * (count as u64 + 1));
        // The slowest algorithms come last, so they are started first.
        let done = threads::each(count + 1, |job| {
            match plan.candidates.iter().rev().nth(job) {
                Some(policy) => Trial::run(traffic, policy, charts, &progress)
                    .map(|trial| Done::Trial(trial.into())),
                None => Survey::of(traffic, &plan.periods(), &progress).map(Done::Survey),
            }
        })?;
        let (mut survey, mut trials) = (None, Vec::new());
        for done in done.into_iter().rev() {
            match done {
                Done::Survey(done) => survey = Some(done),
                Done::Trial(done) => trials.push(*done),
            }
        }
        Ok(Self {
            traffic,
            plan,
            survey: survey.expect("the last job is the survey"),
            trials,
        })
    }

    pub fn rows(&self) -> Vec<Row<'_>> {
        let mut rows = Vec::new();
        for (policy, trial) in self.plan.candidates.iter().zip(&self.trials) {
            for (index, (rule, tally)) in policy.rules().iter().zip(&trial.rules).enumerate() {
                rows.push(Row {
                    name: match self.plan.is_by_algorithm {
                        true => rule.limits()[0].algorithm().to_string(),
                        false => rule.name().to_owned(),
                    },
                    rule: index,
                    limits: rule.limits(),
                    is_shadow: rule.is_shadow(),
                    tally,
                });
            }
        }
        rows
    }
}

impl Plan {
    pub fn of_policy(policy: Policy) -> Self {
        Self {
            candidates: vec![policy],
            is_by_algorithm: false,
        }
    }

    /// `policy` makes a [`Policy::single`] of each limit.
    pub fn of_limits(limits: &[Limit], policy: impl Fn(Limit) -> Policy) -> Self {
        Self {
            candidates: limits.iter().copied().map(policy).collect(),
            is_by_algorithm: true,
        }
    }

    /// The policy that says which rules and keys a request meets.
    pub fn matching(&self) -> &Policy {
        &self.candidates[0]
    }

    fn periods(&self) -> Vec<Vec<u64>> {
        self.matching().rules().iter().map(periods).collect()
    }

    /// Charts of the whole log, and of the clients that went furthest beyond a limit.
    pub fn charts(&self, traffic: &Traffic) -> anyhow::Result<Charts> {
        const SUBJECTS: usize = 3;
        const STEPS_PER_PERIOD: u64 = 30;
        let periods = self.periods();
        let survey = Survey::of(
            traffic,
            &periods,
            &progress::replaying(traffic.timeline.count),
        )?;
        let mut candidates = Vec::new();
        for (rule, (own, demand)) in self
            .matching()
            .rules()
            .iter()
            .zip(&survey.rules)
            .enumerate()
        {
            for (limit, peaks) in demand.peaks.iter().enumerate() {
                let count = u128::from(own.limits()[limit].rate().count().max(1));
                let clients =
                    (0..peaks.len() as u32).filter(|&client| peaks[client as usize].amount > 0);
                let rank = |&client: &u32| {
                    (
                        Reverse(peaks[client as usize].amount),
                        traffic.kinds.key(rule, client),
                    )
                };
                for client in first_by(clients, SUBJECTS, rank) {
                    let (peak, period) = (peaks[client as usize], periods[rule][limit]);
                    // From one period before the window's edge that lies within the peak.
                    let start = (peak.time / period).saturating_sub(1) * period;
                    let step = match period / STEPS_PER_PERIOD {
                        // Bars finer than the log's clock would be mostly gaps.
                        step if period >= 5 * SECOND && !traffic.timeline.has_fractions => {
                            step.next_multiple_of(SECOND)
                        }
                        step => step,
                    };
                    let axis = Axis {
                        start,
                        step,
                        steps: (3 * period / step) as usize,
                    };
                    let excess = (u128::from(peak.amount) << 32) / count;
                    candidates.push((
                        Reverse(excess),
                        Subject {
                            rule,
                            client,
                            limit,
                            axis,
                        },
                    ));
                }
            }
        }
        candidates.sort_by_key(|(excess, _)| *excess);
        let mut subjects = Vec::<Subject>::new();
        for (_, next) in candidates {
            let key = |subject: &Subject| traffic.kinds.key(subject.rule, subject.client);
            if subjects.len() < SUBJECTS && subjects.iter().all(|own| key(own) != key(&next)) {
                subjects.push(next);
            }
        }
        Ok(Charts {
            overview: Some(overview_axis(traffic.timeline.first, traffic.timeline.last)),
            subjects,
        })
    }
}

/// The first `count` of `items`, in the order of `rank`.
pub fn first_by<T, R: Ord>(
    items: impl Iterator<Item = T>,
    count: usize,
    rank: impl Fn(&T) -> R,
) -> Vec<T> {
    let mut first: Vec<T> = Vec::new();
    for item in items {
        let own = rank(&item);
        if first.len() < count || first.last().is_some_and(|last| own < rank(last)) {
            first.insert(first.partition_point(|other| rank(other) <= own), item);
            first.truncate(count);
        }
    }
    first
}

/// The least span that a clock shows as round and that is at least `micros`.
pub fn round_span(micros: u64) -> u64 {
    const ROUND: [u64; 17] = [
        1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200,
    ];
    let spans = ROUND.iter().map(|seconds| seconds * SECOND);
    spans
        .into_iter()
        .find(|&span| span >= micros)
        .unwrap_or_else(|| micros.next_multiple_of(86_400 * SECOND))
}

fn overview_axis(first: u64, last: u64) -> Axis {
    let step = round_span((last - first) / 180);
    let start = first / step * step;
    Axis {
        start,
        step,
        steps: (((last - start) / step) as usize + 1).max(30),
    }
}
