//! `spillgate serve`: puts the store, the policy and the ports together.

pub mod announce;

use std::sync::Arc;
use std::time::Duration;

use spillgate::policy::Gate;
use tokio::time::timeout;

use crate::api::{self, Access};
use crate::listener::{Buffers, Drain, Listeners, Options, Timeouts};
use crate::monitor::{Monitor, MostRejected};
use crate::reload::Reloader;
use crate::settings::{Flags, Loaded, ProcessSettings};
use crate::{envoy, proxy, state};

/// File descriptors kept back from clients: for the runtimes, the store, files and refusals.
const SPARE_DESCRIPTORS: u64 = 128;

/// Leases that the store has not taken back by then go unused.
const TIME_TO_GIVE_BACK: Duration = Duration::from_secs(5);

/// Serves until a signal ends it.
pub fn run(flags: Flags) -> anyhow::Result<()> {
    // First, so that it notices a change made while we start.
    let reloader = Reloader::new(flags.clone());
    let loaded = flags.load()?;
    let log = loaded.settings.log.start_queued()?;
    let grpc = envoy::guard(&loaded)?;
    let Loaded {
        settings,
        policy,
        fixed,
    } = loaded;
    let follower = envoy::Follower::new(settings.envoy.sources());
    let envoy_config = settings.envoy.sources().load()?;
    let process = &settings.process;
    let access = Access::new(&settings.api)?;

    // It may have to wait, so it comes while a signal still ends the process.
    let (state, restored) = state::open(&settings)?;

    let threads = (process.threads).map_or_else(std::thread::available_parallelism, Ok)?;
    let mut listeners = Listeners::new(threads)?;
    let mut announcements = announce::policy(&policy);
    if !settings.envoy.envoy_config.is_empty() {
        announcements.push(format!("  for Envoy: {}", envoy_config.summary()));
    }

    let store = (listeners.runtime()).block_on(settings.store.open(process.max_memory))?;
    let store = (state.as_ref()).map_or(store, |state| state.store.clone().into());
    announcements.push(announce::store(&store, &settings));
    announcements.extend(restored);

    let gate = Gate::new(policy, store.clone());
    let for_proxy = (settings.proxy.proxy).map_or(0, |_| proxy::DESCRIPTORS_EACH);
    let options = port_options(process, &gate, 1 + for_proxy + u64::from(grpc.is_some()));
    let most_rejected = MostRejected::watching(&gate, listeners.runtime());
    let service = envoy::Service::new(envoy_config, &settings.envoy, &gate, listeners.shutdown());
    let service = Arc::new(service);

    let address = api::listen(
        &mut listeners,
        settings.api.listen,
        access,
        &gate,
        &service,
        Monitor::new(&gate, &service, most_rejected, &settings),
        options.clone(),
    )?;
    if let Some(guard) = grpc {
        announcements.push(envoy::listen(
            &mut listeners,
            guard,
            &service,
            options.clone(),
        )?);
    }
    announcements.extend(proxy::listen(
        &mut listeners,
        &settings,
        address,
        &gate,
        options,
    )?);
    announcements.extend(announce::api(
        address,
        &settings.api,
        gate.current().policy(),
    ));

    reloader.start(
        listeners.runtime(),
        gate,
        fixed,
        follower.reloading(service),
    )?;
    log.flush();
    announce::print(&announcements);
    let drain = Drain {
        delay: process.drain_delay,
        timeout: process.drain_timeout,
    };
    let give_back = async { _ = timeout(TIME_TO_GIVE_BACK, store.release_leases()).await };
    listeners.run(drain, give_back)?;
    state.map_or(Ok(()), state::State::close)
}

/// `descriptors_each` is how many file descriptors one more connection on every port would take.
fn port_options(process: &ProcessSettings, gate: &Gate, descriptors_each: u64) -> Options {
    let wanted = process.max_connections.get();
    let descriptors = rlimit::increase_nofile_limit(u64::MAX).unwrap_or(u64::MAX);
    let possible = descriptors.saturating_sub(SPARE_DESCRIPTORS) / descriptors_each;
    let max_connections = wanted.min(possible.max(1).try_into().unwrap_or(usize::MAX));
    if max_connections < wanted {
        tracing::warn!(
            "accepting {max_connections} connections on each port, not {wanted}: \
             the limit on open files (ulimit -n) is {descriptors}"
        );
    }
    let gate = gate.clone();
    Options {
        max_connections,
        is_shared_peer: Arc::new(move |peer| gate.current().policy().trusts(peer)),
        timeouts: Timeouts::new(process.client_timeout),
        plain_http: true,
        buffers: Buffers::new(process.max_memory.as_u64()),
    }
}
