//! Envoy's rate limit service, in place of envoyproxy/ratelimit.
//!
//! A call arrives by [`grpc`] or as [`json`]. The [`service`] finds each descriptor's limits, in
//! the [`config`] files and in the policy, and has the library decide.

mod answer;
mod config;
mod grpc;
mod json;
mod messages;
mod service;

use anyhow::ensure;

use crate::monitor::events::ENVOY_RELOADS;
use crate::runtime::reload::WatchedFiles;
use crate::settings::Loaded;
pub use config::Sources;
pub use grpc::{Guard, listen};
pub use service::{MAX_MESSAGE_BYTES, Service};

/// Checks all that the settings say of this service, but its files.
pub fn guard(loaded: &Loaded) -> anyhow::Result<Option<Guard>> {
    let settings = &loaded.settings.envoy;
    settings.check_upstream_variables(loaded.fixed.contains_key("store"))?;
    let has_limits = !settings.envoy_config.is_empty() || loaded.policy.domains().next().is_some();
    ensure!(
        settings.grpc.is_none() || has_limits,
        "--grpc has nothing to enforce: give --envoy-config PATH, or a rule whose `match` has a \
         `domain`"
    );
    Guard::new(&loaded.settings)
}

/// Follows the files of `--envoy-config`, and takes them as they are now for those in force. Call
/// the result a few times a second, with whether a reload has been demanded.
pub fn follower(sources: Sources) -> impl FnMut(&Service, bool) + Send + 'static {
    // A pipe cannot be read twice.
    let can_reload =
        !sources.paths.is_empty() && sources.paths.iter().all(|it| it.is_file() || it.is_dir());
    let listed = sources.clone();
    // A folder that cannot be listed is a change like any other, and loading says why.
    let mut files = WatchedFiles::new(move || listed.files().unwrap_or_default());
    move |service, demanded| {
        if can_reload && let Some(loaded) = files.read_if_due(demanded, || sources.load()) {
            ENVOY_RELOADS.record(loaded.is_ok());
            match loaded {
                Ok(config) => {
                    let summary = config.summary();
                    service.reload(config);
                    tracing::info!("Envoy's limits reloaded: {summary}");
                }
                Err(error) => tracing::error!("keeping Envoy's old limits: {error:#}"),
            }
        }
    }
}
