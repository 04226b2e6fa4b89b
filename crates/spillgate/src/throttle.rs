//! Keeps trouble that may strike every request in the log, without flooding it. Public only so that
//! the server does so in the same way.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

/// Lets one line through, and then none for `QUIET_SECONDS`.
#[derive(Debug, Default)]
pub struct Throttle<const QUIET_SECONDS: u64 = 10> {
    total: AtomicU64,
    last_logged: Mutex<Option<Instant>>,
}

impl<const QUIET_SECONDS: u64> Throttle<QUIET_SECONDS> {
    /// Counts one. Returns the total if it is time to log.
    #[cold]
    pub fn raise(&self) -> Option<u64> {
        let total = self.total.fetch_add(1, Relaxed) + 1;
        // Whoever has the lock logs, if anyone should.
        let mut last = self.last_logged.try_lock().ok()?;
        if last.is_some_and(|last| last.elapsed().as_secs() < QUIET_SECONDS) {
            return None;
        }
        *last = Some(Instant::now());
        Some(total)
    }
}
