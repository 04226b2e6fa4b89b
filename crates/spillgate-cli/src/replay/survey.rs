//! The traffic as it was offered, before any limit.

use std::hint::select_unpredictable;

use indicatif::ProgressBar;
use spillgate::policy::Standing;

use super::gauges::{PeakRate, Window};
use super::traffic::Traffic;

pub struct Survey {
    pub rules: Vec<Demand>,
    pub peak_rate: u64,
}

/// What the clients of one rule asked for.
pub struct Demand {
    /// For each client.
    pub requests: Vec<u64>,
    /// For each period, then each client.
    pub peaks: Vec<Vec<Peak>>,
}

/// The most that a client asked for in any span of one period.
#[derive(Clone, Copy, Default)]
pub struct Peak {
    pub amount: u64,
    /// When that span ended.
    pub time: u64,
}

impl Demand {
    /// The peak of each client, in the period at this position.
    pub fn amounts(&self, period: usize) -> impl Iterator<Item = u64> {
        self.peaks[period].iter().map(|peak| peak.amount)
    }
}

impl Survey {
    /// `periods` lists, for each rule, the spans to measure in microseconds.
    pub fn of(
        traffic: &Traffic,
        periods: &[Vec<u64>],
        progress: &ProgressBar,
    ) -> anyhow::Result<Self> {
        let (mut rules, mut windows) = (Vec::new(), Vec::new());
        for (rule, periods) in periods.iter().enumerate() {
            let clients = traffic.kinds.client_count(rule);
            let window = |&period| Window::new(period, clients);
            windows.push(Vec::from_iter(periods.iter().map(window)));
            rules.push(Demand {
                requests: vec![0; clients],
                peaks: vec![vec![Peak::default(); clients]; periods.len()],
            });
        }
        let mut rate = PeakRate::default();
        traffic.timeline.for_each_batch(|events| {
            for event in events {
                rate.add(event.time);
                for charge in traffic.kinds.charges(event.kind) {
                    let (rule, client) = (charge.rule as usize, charge.client as usize);
                    let demand = &mut rules[rule];
                    demand.requests[client] += 1;
                    if charge.standing != Standing::Counted {
                        continue;
                    }
                    for (window, peaks) in windows[rule].iter_mut().zip(&mut demand.peaks) {
                        let (time, old) = (event.time, peaks[client]);
                        let amount = window.add(time, charge.client, event.cost_under(charge));
                        // Without a branch, one client's cache miss need not wait for another's.
                        let new = Peak { amount, time };
                        peaks[client] = select_unpredictable(amount > old.amount, new, old);
                    }
                }
            }
            progress.inc(events.len() as u64);
            Ok(())
        })?;
        Ok(Self {
            rules,
            peak_rate: rate.peak,
        })
    }
}
