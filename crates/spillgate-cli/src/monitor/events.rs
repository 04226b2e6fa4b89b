//! Things that the process tries, and how they went.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

pub static POLICY_RELOADS: Attempts = Attempts::new();
pub static ENVOY_RELOADS: Attempts = Attempts::new();
pub static CERTIFICATE_RELOADS: Attempts = Attempts::new();
pub static STATE_SAVES: Attempts = Attempts::new();

/// Any node may settle a ticket, so only the sums over all nodes tell how many never were.
pub static TICKETS_ISSUED: AtomicU64 = AtomicU64::new(0);
pub static TICKETS_SETTLED: AtomicU64 = AtomicU64::new(0);

/// Each kind of file that is reloaded, by its name in reports.
pub(super) static RELOADS: [(&str, &Attempts); 3] = [
    ("policy", &POLICY_RELOADS),
    ("envoy", &ENVOY_RELOADS),
    ("certificate", &CERTIFICATE_RELOADS),
];

pub struct Attempts {
    successes: AtomicU64,
    failures: AtomicU64,
    has_just_failed: AtomicBool,
    last_success: AtomicU64,
}

impl Attempts {
    const fn new() -> Self {
        Self {
            successes: AtomicU64::new(0),
            failures: AtomicU64::new(0),
            has_just_failed: AtomicBool::new(false),
            last_success: AtomicU64::new(0),
        }
    }

    pub fn record(&self, has_succeeded: bool) {
        self.has_just_failed.store(!has_succeeded, Relaxed);
        if has_succeeded {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            self.last_success.store(now.as_secs(), Relaxed);
            self.successes.fetch_add(1, Relaxed);
        } else {
            self.failures.fetch_add(1, Relaxed);
        }
    }

    /// Counts as no attempt, but ends a failure.
    pub fn record_nothing_to_do(&self) {
        self.has_just_failed.store(false, Relaxed);
    }

    pub(super) fn by_result(&self) -> [(&'static str, u64); 2] {
        [
            ("success", self.successes.load(Relaxed)),
            ("failure", self.failures.load(Relaxed)),
        ]
    }

    /// Whether the latest attempt failed.
    pub(super) fn is_failing(&self) -> bool {
        self.has_just_failed.load(Relaxed)
    }

    /// In seconds since 1970; 0 if there has been none.
    pub(super) fn last_success(&self) -> u64 {
        self.last_success.load(Relaxed)
    }
}
