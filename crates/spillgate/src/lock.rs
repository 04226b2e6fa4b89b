//! A lock for data that is held for nanoseconds.

use std::time::Duration;
use std::{hint, thread};

use spin::mutex::{SpinMutex, SpinMutexGuard};

/// A spin lock's release is a plain store, where a parking lock's is a second atomic operation.
/// It shares its cache lines with no other lock.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Locked<T>(SpinMutex<T>);

pub(crate) type Guard<'a, T> = SpinMutexGuard<'a, T>;

impl<T> Locked<T> {
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        self.0.try_lock().unwrap_or_else(|| self.lock_contended())
    }

    /// Backs off, so that on a hot key the holder gets a run of decisions with the data in its
    /// cache, and ends up sleeping, so that a holder of lower priority gets to run at all.
    #[cold]
    fn lock_contended(&self) -> Guard<'_, T> {
        let mut attempt = 0u32;
        loop {
            match attempt {
                0..6 => (0..4 << attempt).for_each(|_| hint::spin_loop()),
                6..40 => thread::yield_now(),
                _ => thread::sleep(Duration::from_micros(20)),
            }
            attempt = attempt.saturating_add(1);
            if !self.0.is_locked()
                && let Some(guard) = self.0.try_lock()
            {
                return guard;
            }
        }
    }
}
