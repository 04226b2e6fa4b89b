//! Shows what the server is doing: to Prometheus, on the dashboard and in the log.
//!
//! Decisions are counted by the library, rule by rule. What belongs to the process as a whole
//! ([`events`], [`latency`]) is kept in statics, so that recording it takes one line.

pub mod dashboard;
pub mod events;
mod latency;
pub mod logs;
mod prometheus;
mod rejected;
pub mod shown_key;
mod status;

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use spillgate::policy::{Counts, Gate};
use tokio::sync::Mutex;

use crate::settings::Settings;
pub use latency::{Stopwatch, Way};
pub use rejected::MostRejected;

/// Reads the figures from wherever they are kept.
pub struct Monitor {
    gate: Gate,
    /// What the limits outside the policy have seen, by name.
    envoy_counts: Box<dyn Fn() -> Vec<(String, Counts)> + Send + Sync>,
    most_rejected: MostRejected,
    /// Without credentials.
    store_name: String,
    max_memory: u64,
    started: (Instant, SystemTime),
    reporting: Arc<Mutex<()>>,
}

/// What a [`Monitor`] can write.
#[derive(Clone, Copy)]
pub enum Report {
    /// Prometheus's text format.
    Metrics,
    /// The JSON that the dashboard shows.
    Status,
}

impl Monitor {
    pub fn new(
        gate: &Gate,
        envoy_counts: impl Fn() -> Vec<(String, Counts)> + Send + Sync + 'static,
        most_rejected: MostRejected,
        settings: &Settings,
    ) -> Arc<Self> {
        Arc::new(Self {
            gate: gate.clone(),
            envoy_counts: Box::new(envoy_counts),
            most_rejected,
            store_name: match gate.store().is_memory() {
                true => "memory".to_owned(),
                false => settings.store.store.to_string(),
            },
            max_memory: settings.process.max_memory.as_u64(),
            started: (Instant::now(), SystemTime::now()),
            reporting: Arc::default(),
        })
    }

    /// A report on thousands of rules takes milliseconds, so they are written one at a time, on a
    /// thread that serves no requests.
    pub async fn report(self: Arc<Self>, report: Report) -> Vec<u8> {
        let turn = Arc::clone(&self.reporting).lock_owned().await;
        let written = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            match report {
                Report::Metrics => self.metrics().into_bytes(),
                Report::Status => self.status(),
            }
        });
        written.await.expect("writing a report does not panic")
    }
}
