//! The connection limit of one port, shared fairly between clients.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io::Write;
use std::net::{IpAddr, TcpStream};
use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use spillgate::http::Network;
use spillgate::throttle::Throttle;
use tokio::io::AsyncWriteExt;

use super::Options;
use crate::runtime::problem::Problem;

/// Refused connections kept open at once so that their clients can read why.
const MAX_LINGERING: usize = 32;
const LINGER: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Open {
    total: usize,
    by_client: HashMap<Network, usize>,
}

fn lock(open: &Mutex<Open>) -> MutexGuard<'_, Open> {
    open.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One connection's place under the limit.
pub struct Slot {
    open: Arc<Mutex<Open>>,
    client: Network,
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut open = lock(&self.open);
        open.total -= 1;
        if let Entry::Occupied(mut held) = open.by_client.entry(self.client) {
            *held.get_mut() -= 1;
            if *held.get() == 0 {
                held.remove();
            }
        }
    }
}

/// `max_connections` places, of which one client may take half of those that others leave.
pub struct Places {
    options: Options,
    open: Arc<Mutex<Open>>,
}

impl Places {
    pub fn new(options: &Options) -> Self {
        Self {
            options: options.clone(),
            open: Arc::default(),
        }
    }

    /// A place for `peer`, or the reason why there is none.
    pub fn take(&self, peer: IpAddr) -> Result<Slot, &'static str> {
        // One subscriber has a whole /64.
        let client = Network::of_client(peer, 64);
        let mut open = lock(&self.open);
        let free = self.options.max_connections - open.total;
        if free == 0 {
            return Err("too many connections");
        }
        let held = open.by_client.entry(client).or_default();
        if *held >= free && !(self.options.is_shared_peer)(peer) {
            return Err("too many connections from one address");
        }
        *held += 1;
        open.total += 1;
        Ok(Slot {
            open: Arc::clone(&self.open),
            client,
        })
    }
}

/// Turns away the connections that have no place.
#[derive(Default)]
pub(super) struct Refusals {
    /// Each lingering refusal holds a clone.
    lingering: Rc<()>,
    warnings: Throttle,
}

impl Refusals {
    pub fn refuse(&self, mut stream: TcpStream, cause: &str, options: &Options) {
        let max = options.max_connections;
        let detail = format!("{cause} (--max-connections is {max})");
        if self.warnings.raise().is_some() {
            tracing::warn!("refusing clients: {detail}");
        }
        if !options.plain_http {
            return;
        }
        let _ = stream.write(&Problem::unavailable(detail).on_the_wire());
        // Closing with the request unread resets the connection, which can destroy the answer.
        if Rc::strong_count(&self.lingering) <= MAX_LINGERING
            && let Ok(mut stream) = tokio::net::TcpStream::from_std(stream)
        {
            let place = Rc::clone(&self.lingering);
            tokio::task::spawn_local(tokio::time::timeout(LINGER, async move {
                let _place = place;
                stream.shutdown().await?;
                tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
            }));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn places(max_connections: usize) -> Places {
        Places::new(&Options {
            max_connections,
            is_shared_peer: Arc::new(|peer| peer.is_loopback()),
            client_timeout: Duration::from_secs(1),
            plain_http: true,
            buffers: Arc::default(),
        })
    }

    fn flood(places: &Places, peer: &str) -> Vec<Slot> {
        std::iter::from_fn(|| places.take(peer.parse().unwrap()).ok()).collect()
    }

    #[test]
    fn a_client_takes_half_of_what_others_leave() {
        let places = places(100);
        let first = flood(&places, "192.0.2.1");
        let second = flood(&places, "2001:db8::1");
        assert_eq!((first.len(), second.len()), (50, 25));
        assert_eq!(flood(&places, "2001:db8::2").len(), 0);
        assert_eq!(flood(&places, "127.0.0.1").len(), 25);
        drop((first, second));
        assert!(lock(&places.open).by_client.is_empty());
    }

    #[test]
    fn clients_of_one_translator_have_a_share_each() {
        let places = places(100);
        let peers = [
            "64:ff9b::192.0.2.1",
            "64:ff9b::192.0.2.2",
            "2002:c000:201::1",
        ];
        let taken = peers.map(|peer| flood(&places, peer));
        assert_eq!(taken.each_ref().map(Vec::len), [50, 25, 0]);
    }
}
