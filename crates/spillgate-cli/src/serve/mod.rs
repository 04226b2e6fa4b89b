//! `spillgate serve`.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;

use crate::listener::{Connection, Drain, Listeners, Options, Timeouts};
use crate::problem::Problem;
use crate::settings::Settings;

/// Serves until a signal ends it.
pub fn run(settings: Settings) -> anyhow::Result<()> {
    let threads = (settings.threads).map_or_else(std::thread::available_parallelism, Ok)?;
    let mut listeners = Listeners::new(threads)?;
    let options = Options {
        max_connections: 10_000,
        is_shared_peer: Arc::new(|peer| peer.is_loopback()),
        timeouts: Timeouts::new(Duration::from_secs(10)),
        plain_http: true,
    };
    let address = listeners.listen(settings.listen, options, || answer)?;
    println!("Decision API: http://{address}\nReady.");
    Ok(listeners.run(Drain {
        delay: Duration::ZERO,
        timeout: Duration::from_secs(25),
    })?)
}

async fn answer(Connection { socket, watch, .. }: Connection) {
    let service = service_fn(|_| async {
        let _busy = watch.busy();
        Ok::<_, Infallible>(Problem::new(http::StatusCode::NOT_FOUND, "no such path").response())
    });
    let connection = http1::Builder::new().serve_connection(TokioIo::new(socket), service);
    let _ = watch.drive(connection, |c| c.graceful_shutdown()).await;
}
