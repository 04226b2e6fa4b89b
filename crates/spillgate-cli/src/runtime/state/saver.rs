//! The thread that saves the state.

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use spillgate::{MemoryStore, StateFile};

use crate::monitor::events::STATE_SAVES;

/// A save costs about 2 ms of CPU for each MiB of the store, so this keeps saving near 4% of one
/// core. Time is no measure of that cost: it would leave a busy server, or a slow disk, unsaved for
/// longest.
const STORE_BYTES_A_SECOND: f64 = (20 << 20) as f64;

/// Saves at intervals, and a last time when it is finished or dropped.
pub struct Saver {
    pub store: MemoryStore,
    stop: mpsc::Sender<()>,
    thread: Option<JoinHandle<anyhow::Result<()>>>,
}

impl Saver {
    pub fn start(file: StateFile, interval: Duration) -> io::Result<Self> {
        let store = file.store().clone();
        let mut work = Work {
            file,
            trouble: None,
        };
        // Nothing has changed yet, so this only finds out whether the directory is usable.
        work.save_and_report();
        let (stop, stopped) = mpsc::channel();
        let builder = thread::Builder::new().name("spillgate-save".into());
        let thread = builder.spawn(move || {
            let mut pause = interval;
            while stopped.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                let start = Instant::now();
                let store_bytes = match work.file.has_unsaved_usage() {
                    true => work.file.store().stats().bytes,
                    false => 0,
                };
                work.save_and_report();
                pause = stretched(interval, store_bytes).saturating_sub(start.elapsed());
            }
            work.save_last()
        })?;
        Ok(Self {
            store,
            stop,
            thread: Some(thread),
        })
    }

    /// Makes the last save. An error means that usage is lost.
    pub fn finish(&mut self) -> anyhow::Result<()> {
        let _ = self.stop.send(());
        let outcome = self.thread.take().map_or(Ok(Ok(())), JoinHandle::join);
        outcome.unwrap_or_else(|_| Err(anyhow!("the thread that saves the state has failed")))
    }
}

impl Drop for Saver {
    fn drop(&mut self) {
        if let Err(error) = self.finish() {
            tracing::error!("{error:#}");
        }
    }
}

/// The time from the start of a save of that many bytes to the start of the next.
fn stretched(interval: Duration, store_bytes: usize) -> Duration {
    Duration::from_secs_f64(store_bytes as f64 / STORE_BYTES_A_SECOND).max(interval)
}

struct Work {
    file: StateFile,
    /// Why the last save failed. Each cause is logged once.
    trouble: Option<String>,
}

impl Work {
    fn save(&mut self) -> io::Result<()> {
        let outcome = self.file.save();
        match outcome {
            Ok(None) => STATE_SAVES.record_nothing_to_do(),
            _ => STATE_SAVES.record(outcome.is_ok()),
        }
        if let Some(name) = self.file.take_set_aside() {
            let (path, name) = (self.file.path().display(), name.display());
            tracing::warn!("{path} held what this server had not loaded. That is now {name}");
        }
        outcome.map(drop)
    }

    fn save_and_report(&mut self) {
        let trouble = self.save().err().map(|error| error.to_string());
        let path = self.file.path().display();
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

    fn save_last(&mut self) -> anyhow::Result<()> {
        if !self.file.has_unsaved_usage() {
            return Ok(());
        }
        self.save().with_context(|| {
            let path = self.file.path().display();
            format!("usage since the last save is lost: cannot save the state to {path}")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_large_store_stretches_the_interval() {
        let seconds = Duration::from_secs;
        assert_eq!(stretched(seconds(5), 100 << 20), seconds(5));
        assert_eq!(stretched(seconds(5), 260 << 20), seconds(13));
    }
}
