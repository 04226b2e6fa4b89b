//! The thread that saves the state.

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use spillgate::StateFile;

use crate::monitor::events::STATE_SAVES;

/// Resting this many times as long as a save took keeps saving under 4% of one core.
const REST_PER_WORK: u32 = 25;

/// Saves at intervals, and a last time when it is dropped.
pub struct Saver {
    stop: mpsc::Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Saver {
    pub fn start(file: StateFile, interval: Duration) -> io::Result<Self> {
        let mut work = Work {
            file,
            trouble: None,
        };
        // Nothing has changed yet, so this only finds out whether the directory is usable.
        work.save();
        let (stop, stopped) = mpsc::channel();
        let builder = thread::Builder::new().name("spillgate-save".into());
        let thread = builder.spawn(move || {
            let mut pause = interval;
            while stopped.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                let start = Instant::now();
                work.save();
                pause = rest(start.elapsed(), work.file.store().stats().bytes).max(interval);
            }
            // If this one fails, it is news again: usage is lost.
            work.trouble = None;
            work.save();
        })?;
        Ok(Self {
            stop,
            thread: Some(thread),
        })
    }
}

impl Drop for Saver {
    fn drop(&mut self) {
        let _ = self.stop.send(());
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// At most a second for each megabyte in the store: a disk that stalled once is no reason to leave
/// a small store unsaved for minutes.
fn rest(took: Duration, store_bytes: usize) -> Duration {
    (took * REST_PER_WORK).min(Duration::from_micros(store_bytes as u64))
}

struct Work {
    file: StateFile,
    /// Why the last save failed. Each cause is logged once.
    trouble: Option<String>,
}

impl Work {
    fn save(&mut self) {
        let outcome = self.file.save();
        if !matches!(outcome, Ok(None)) {
            STATE_SAVES.record(outcome.is_ok());
        }
        let path = self.file.path().display();
        let trouble = outcome.err().map(|error| error.to_string());
        match &trouble {
            _ if trouble == self.trouble => {}
            Some(cause) => tracing::error!(
                "cannot save the state to {path}: {cause}. Until it can be saved, a restart loses \
                 new usage; --state moves the file, and --state none turns saving off"
            ),
            None => tracing::info!("the state is being saved to {path} again"),
        }
        self.trouble = trouble;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_store_rests_longer_and_a_stall_does_not() {
        let seconds = Duration::from_secs;
        assert_eq!(rest(seconds(1), 200_000_000), seconds(25));
        assert_eq!(rest(seconds(60), 1_000_000), seconds(1));
    }
}
