//! The log, on standard error.

mod queue;

use std::io;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use spillgate::{Limit, Limiter, Rate};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Layer, fmt};

use self::queue::Backlog;
use crate::settings::{LogFormat, LogLevel, LogSettings};

/// What one statement in the code may log at once. After that it gets a line a second.
const BURST: u64 = 200;

static DROPPED: AtomicU64 = AtomicU64::new(0);

/// Starts a log that writes each line at once. A process has one log.
pub fn start(settings: &LogSettings) {
    start_on(settings, io::stderr);
}

/// Starts a log that no thread waits for, even if nobody reads it.
pub fn start_queued(settings: &LogSettings) -> io::Result<Backlog> {
    let (queue, backlog) = queue::start(io::stderr(), &DROPPED)?;
    start_on(settings, queue);
    Ok(backlog)
}

fn start_on(settings: &LogSettings, writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static) {
    let level = match settings.log_level {
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Warn => LevelFilter::WARN,
        LogLevel::Error => LevelFilter::ERROR,
        LogLevel::Off => LevelFilter::OFF,
    };
    let lines = fmt::layer()
        .with_writer(writer)
        .with_target(false)
        .log_internal_errors(false);
    let lines = match settings.log_format {
        LogFormat::Text => lines.boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry()
        .with(lines)
        // Other crates may quote what clients send.
        .with(Targets::new().with_target("spillgate", level))
        .with(Throttle)
        .init();
}

/// Lines that [`Throttle`] has kept out of the log, or that found its queue full.
pub(super) fn dropped_lines() -> u64 {
    DROPPED.load(Relaxed)
}

/// Statements that a request can reach keep quiet for a while by themselves, and report totals.
/// This bounds all the others too, each apart, so that a noisy one silences no other.
struct Throttle;

impl<S: Subscriber> Layer<S> for Throttle {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        static LINES: LazyLock<Limiter> = LazyLock::new(|| {
            let limit = Limit::token_bucket(Rate::per_second(1)).with_burst(BURST);
            Limiter::new(limit.expect("a token bucket takes a burst"))
        });
        // The name is the statement's file and line.
        let is_allowed = LINES.check(event.metadata().name()).is_allowed();
        DROPPED.fetch_add(u64::from(!is_allowed), Relaxed);
        is_allowed
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::time::Instant;

    use super::*;

    #[test]
    fn a_noisy_statement_is_cut_short_and_silences_no_other() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let lines = fmt::layer().with_writer(file.reopen().unwrap());
        let log = tracing_subscriber::registry().with(lines);
        let start = Instant::now();
        tracing::subscriber::with_default(log.with(Throttle), || {
            (0..10_000).for_each(|_| tracing::warn!("noise"));
            tracing::warn!("signal");
        });
        let text = fs::read_to_string(file.path()).unwrap();
        let noise = text.matches(" noise\n").count() as u64;
        assert!((BURST..=BURST + 1 + start.elapsed().as_secs()).contains(&noise));
        assert_eq!(dropped_lines(), 10_000 - noise);
        assert!(text.ends_with("signal\n"));
    }
}
