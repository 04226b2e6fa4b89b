//! Hands lines to a thread that writes them, so that a reader that stalls holds up no request.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

const MOST_LINES: usize = 4096;
/// How long a flush waits for a reader that may never come back.
const PATIENCE: Duration = Duration::from_secs(2);

/// Takes one line for each write, and drops it if there is no room.
pub(super) struct Queue {
    lines: SyncSender<Vec<u8>>,
    unwritten: Arc<AtomicU64>,
    dropped: &'static AtomicU64,
}

/// The lines that are still to be written. It is flushed when dropped.
pub struct Backlog(Arc<AtomicU64>);

pub(super) fn start(
    mut out: impl Write + Send + 'static,
    dropped: &'static AtomicU64,
) -> io::Result<(Arc<Queue>, Backlog)> {
    let (lines, queued) = mpsc::sync_channel(MOST_LINES);
    let unwritten = Arc::new(AtomicU64::new(0));
    let backlog = Backlog(unwritten.clone());
    let queue = Queue {
        lines,
        unwritten: unwritten.clone(),
        dropped,
    };
    let builder = thread::Builder::new().name("spillgate-log".into());
    builder.spawn(move || {
        for line in queued {
            let _ = out.write_all(&line);
            unwritten.fetch_sub(1, SeqCst);
        }
    })?;
    Ok((Arc::new(queue), backlog))
}

impl Write for &Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.unwritten.fetch_add(1, SeqCst);
        if self.lines.try_send(line.to_vec()).is_err() {
            self.unwritten.fetch_sub(1, SeqCst);
            self.dropped.fetch_add(1, SeqCst);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Backlog {
    /// Waits until the lines are written, or the reader seems to have stalled.
    pub fn flush(&self) {
        let start = Instant::now();
        while self.0.load(SeqCst) > 0 && start.elapsed() < PATIENCE {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Drop for Backlog {
    fn drop(&mut self) {
        self.flush();
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn a_stalled_reader_blocks_nobody_and_every_line_is_written_or_counted() {
        static DROPPED: AtomicU64 = AtomicU64::new(0);
        let (reader, writer) = io::pipe().unwrap();
        let (queue, _backlog) = start(writer, &DROPPED).unwrap();
        let (line, sent) = (format!("{:999}\n", ""), 2 * MOST_LINES);
        for _ in 0..sent {
            (&*queue).write_all(line.as_bytes()).unwrap();
        }
        drop(queue);
        let written = BufReader::new(reader).lines().count();
        assert!((MOST_LINES..sent).contains(&written), "{written}");
        assert_eq!(DROPPED.load(SeqCst), (sent - written) as u64);
    }
}
