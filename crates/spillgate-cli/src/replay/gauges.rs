//! Instruments that are fed requests in time order. All times are in microseconds.

use std::collections::VecDeque;

use crate::words::SECOND;

/// How much each client has had in the period that ends now.
pub struct Window {
    period: u64,
    used: Vec<u64>,
    /// Whose each request within the period was, oldest first.
    clients: VecDeque<u32>,
    /// Their times and costs. In most logs long stretches have the same.
    stretches: VecDeque<Stretch>,
}

struct Stretch {
    time: u64,
    cost: u64,
    count: usize,
}

impl Window {
    pub fn new(period: u64, clients: usize) -> Self {
        Self {
            period,
            used: vec![0; clients],
            clients: VecDeque::new(),
            stretches: VecDeque::new(),
        }
    }

    /// Returns what the client has had, this included.
    #[inline]
    pub fn add(&mut self, time: u64, client: u32, cost: u64) -> u64 {
        match self.stretches.back_mut() {
            Some(last) if last.time == time && last.cost == cost => last.count += 1,
            _ => self.start_stretch(time, cost),
        }
        self.clients.push_back(client);
        let used = &mut self.used[client as usize];
        *used = used.wrapping_add(cost);
        *used
    }

    fn start_stretch(&mut self, time: u64, cost: u64) {
        let has_expired = |old: &&Stretch| old.time + self.period <= time;
        while let Some(old) = self.stretches.front().filter(has_expired) {
            for client in self.clients.drain(..old.count) {
                let used = &mut self.used[client as usize];
                *used = used.wrapping_sub(old.cost);
            }
            self.stretches.pop_front();
        }
        self.stretches.push_back(Stretch {
            time,
            cost,
            count: 1,
        });
    }
}

/// The most requests in any span of one second.
#[derive(Default)]
pub struct PeakRate {
    recent: VecDeque<(u64, u64)>,
    count: u64,
    pub peak: u64,
}

impl PeakRate {
    #[inline]
    pub fn add(&mut self, time: u64) {
        match self.recent.back_mut() {
            Some((last, count)) if *last == time => *count += 1,
            _ => {
                while let Some(&(_, count)) =
                    self.recent.front().filter(|(old, _)| old + SECOND <= time)
                {
                    self.count -= count;
                    self.recent.pop_front();
                }
                self.recent.push_back((time, 1));
            }
        }
        self.count += 1;
        self.peak = self.peak.max(self.count);
    }
}

/// Percentiles of delays. Each is a delay that occurred, at most 0.1% above the exact one.
#[derive(Default)]
pub struct Delays {
    /// How many delays fell in each bucket, and the longest of them.
    buckets: Vec<(u64, u64)>,
    count: u64,
}

impl Delays {
    #[inline]
    pub fn add(&mut self, delay: u64) {
        const BITS: u32 = 10;
        let shift = (delay | 1).ilog2().saturating_sub(BITS);
        let index = ((shift as usize) << BITS) + (delay >> shift) as usize;
        if index >= self.buckets.len() {
            self.buckets.resize(index + 1, (0, 0));
        }
        let (count, longest) = &mut self.buckets[index];
        (*count, *longest) = (*count + 1, delay.max(*longest));
        self.count += 1;
    }

    /// The least delay that `percent` of the requests did not exceed.
    pub fn percentile(&self, percent: u64) -> u64 {
        let (rank, mut seen) = ((self.count * percent).div_ceil(100), 0);
        let bucket = self.buckets.iter().find(|(count, _)| {
            seen += count;
            seen >= rank
        });
        bucket.map_or(0, |(_, longest)| *longest)
    }
}

/// Equal steps of time.
#[derive(Clone, Copy)]
pub struct Axis {
    pub start: u64,
    pub step: u64,
    pub steps: usize,
}

impl Axis {
    pub fn end(&self) -> u64 {
        self.start + self.step * self.steps as u64
    }

    pub fn step_at(&self, time: u64) -> Option<usize> {
        let step = time.checked_sub(self.start)? / self.step;
        (step < self.steps as u64).then_some(step as usize)
    }
}

/// Traffic over time, for a chart.
#[derive(Clone)]
pub struct Series {
    pub axis: Axis,
    pub offered: Vec<u64>,
    /// At the time of going ahead, which a delay makes later than the offer.
    pub passed: Vec<u64>,
    pub rejected: Vec<u64>,
}

impl Series {
    pub fn new(axis: Axis) -> Self {
        let zeros = vec![0; axis.steps];
        Self {
            axis,
            offered: zeros.clone(),
            passed: zeros.clone(),
            rejected: zeros,
        }
    }

    /// The height of the tallest bar, if rejections are stacked on what passed.
    pub fn highest(&self) -> u64 {
        let stack = |step: usize| self.passed[step].saturating_add(self.rejected[step]);
        let heights = (0..self.axis.steps).map(|step| stack(step).max(self.offered[step]));
        heights.max().unwrap_or(0)
    }

    /// Adds an offer, and when it went ahead if it did.
    pub fn add(&mut self, time: u64, turn: Option<u64>, amount: u64) {
        let add = |amounts: &mut [u64], time| {
            if let Some(step) = self.axis.step_at(time) {
                amounts[step] = amounts[step].saturating_add(amount);
            }
        };
        add(&mut self.offered, time);
        match turn {
            Some(turn) => add(&mut self.passed, turn),
            None => add(&mut self.rejected, time),
        }
    }
}
