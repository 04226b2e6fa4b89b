//! Puts a changed policy file in force: by itself when the file changes, and on SIGHUP.

mod watched_files;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io;
use std::sync::mpsc::{self, SyncSender};
use std::thread;
use std::time::Duration;

use spillgate::policy::Gate;
use tokio::runtime::LocalRuntime;

use crate::monitor::events::POLICY_RELOADS;
use crate::settings::Flags;
pub use watched_files::WatchedFiles;

/// A file must look the same twice, this far apart, before it is read.
const LOOK_EVERY: Duration = Duration::from_millis(250);

type FixedSettings = BTreeMap<String, Vec<OsString>>;

/// Follows the policy file.
pub struct Reloader {
    flags: Flags,
    file: Option<WatchedFiles>,
}

impl Reloader {
    /// Takes the file as it is now for the one in force.
    pub fn new(flags: Flags) -> Self {
        // A pipe cannot be read twice.
        let path = flags.config().filter(|path| path.is_file());
        let file = path.map(|path| WatchedFiles::new(move || vec![path.clone()]));
        Self { flags, file }
    }

    /// Goes on in a thread of its own, so that reading and parsing delay no request. `also`
    /// follows other files: it is called at each look, with whether SIGHUP has come.
    pub fn start(
        mut self,
        runtime: &LocalRuntime,
        gate: Gate,
        fixed: FixedSettings,
        mut also: impl FnMut(bool) + Send + 'static,
    ) -> io::Result<()> {
        let (ask, asked) = mpsc::sync_channel(1);
        forward_hangups(runtime, ask.clone())?;
        let builder = thread::Builder::new().name("spillgate-reload".into());
        builder.spawn(move || {
            // Keeps the channel open where there are no signals.
            let _ask = ask;
            loop {
                let hangup = asked.recv_timeout(LOOK_EVERY).is_ok();
                self.look(hangup, &gate, &fixed);
                also(hangup);
            }
        })?;
        Ok(())
    }

    fn look(&mut self, hangup: bool, gate: &Gate, fixed: &FixedSettings) {
        let Some(file) = &mut self.file else {
            if hangup {
                tracing::info!("SIGHUP: there is no policy file to reload");
            }
            return;
        };
        let Some(loaded) = file.read_if_due(hangup, || self.flags.load()) else {
            return;
        };
        POLICY_RELOADS.record(loaded.is_ok());
        match loaded {
            Ok(loaded) => {
                let changes = gate.reload(loaded.policy);
                let names: BTreeSet<_> = fixed.keys().chain(loaded.fixed.keys()).collect();
                for name in names {
                    if fixed.get(name) != loaded.fixed.get(name) {
                        tracing::warn!("`{name}` has changed, but that takes a restart");
                    }
                }
                tracing::info!("policy reloaded: {changes}");
            }
            Err(error) => tracing::error!("keeping the old policy: {error:#}"),
        }
    }
}

#[cfg(unix)]
fn forward_hangups(runtime: &LocalRuntime, ask: SyncSender<()>) -> io::Result<()> {
    use tokio::signal::unix::{SignalKind, signal};

    let _inside = runtime.enter();
    let mut hangups = signal(SignalKind::hangup())?;
    runtime.spawn_local(async move {
        while hangups.recv().await.is_some() {
            // If the channel is full, a reload is due already.
            let _ = ask.try_send(());
        }
    });
    Ok(())
}

#[cfg(not(unix))]
fn forward_hangups(_: &LocalRuntime, _: SyncSender<()>) -> io::Result<()> {
    Ok(())
}
