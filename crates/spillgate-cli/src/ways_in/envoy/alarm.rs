//! Keeps trouble that may strike every call in the log, without flooding it.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

const QUIET_TIME: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Alarm(Mutex<(u64, Option<Instant>)>);

impl Alarm {
    /// Counts one. Returns the total if it is time to log.
    #[cold]
    pub fn raise(&self) -> Option<u64> {
        let (total, last) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        *total += 1;
        last.is_none_or(|last| last.elapsed() > QUIET_TIME)
            .then(|| {
                *last = Some(Instant::now());
                *total
            })
    }
}
