//! The handle that users hold.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::watch;

use crate::connection::Connection;
use crate::link::Identity;
use crate::protocol::frame::MAX_MESSAGE_BYTES;
use crate::protocol::request::Request;
use crate::routes::Status;
use crate::{Error, ErrorKind, Key, Processor, Refusal, cluster};

/// A client of one cluster. Clones share its connections, which close when the last is dropped.
#[derive(Clone)]
pub struct Client {
    id: u128,
    status: watch::Receiver<Status>,
}

impl Client {
    /// Starts to connect to the cluster of this name, and returns at once.
    ///
    /// Each address is a `host:port`. One that answers is enough, as it names the other members.
    /// While none does, the client tries them all five times a second.
    ///
    /// # Panics
    ///
    /// Outside a Tokio runtime.
    pub fn start(
        addresses: impl IntoIterator<Item = impl Into<String>>,
        cluster_name: impl Into<String>,
    ) -> Self {
        let seeds: Vec<String> = addresses.into_iter().map(Into::into).collect();
        let (publisher, status) = watch::channel(if seeds.is_empty() {
            Status::Down(refused("no Hazelcast member's address was given"))
        } else {
            Status::Starting
        });
        // The system seeds this, so no two processes agree, whatever seeds they give their own.
        let random = RandomState::new();
        let id = u128::from(random.hash_one(0)) << 64 | u128::from(random.hash_one(1));
        let identity = Identity {
            client_id: id,
            cluster_name: cluster_name.into(),
        };
        tokio::spawn(cluster::supervise(seeds, identity, publisher));
        Self { id, status }
    }

    /// The random number by which members know this client.
    pub fn id(&self) -> u128 {
        self.id
    }

    /// Runs `processor` with `request` on the entry `key` of `map`, and returns its result once the
    /// entry's synchronous backups have the change.
    ///
    /// Without a connection this fails at once, though it waits for the client's first attempt.
    /// It has no deadline of its own, so wrap it in one. The outcome of a dropped call is unknown.
    ///
    /// The client sends a call at most once, but members repeat it among themselves if the owner
    /// dies, so the processor should make a repeat harmless.
    pub async fn execute(
        &self,
        map: &str,
        key: Key<'_>,
        processor: Processor,
        request: &[u8],
    ) -> Result<Bytes, Error> {
        if map.len() + key.bytes.len() + request.len() > MAX_MESSAGE_BYTES {
            return Err(refused("a request to Hazelcast is over 16 MiB"));
        }
        let (connection, partition) = match self.route(key) {
            Some(route) => route?,
            None => self.wait_for_route(key).await?,
        };
        let call = Request::Execute {
            map,
            key,
            partition,
            processor,
            request,
        };
        Ok(connection.call(call).await?.result()?)
    }

    /// How many members the client has a connection to.
    pub fn connected_members(&self) -> usize {
        match &*self.status.borrow() {
            Status::Up(routes) => routes.connections.len(),
            Status::Starting | Status::Down(_) => 0,
        }
    }

    /// For each connected member that owns a partition, a [`Key::group`] that it owns.
    pub fn group_of_each_member(&self) -> Vec<u16> {
        let Status::Up(routes) = &*self.status.borrow() else {
            return Vec::new();
        };
        let group_of = |member| {
            (0..=u16::MAX).take(routes.owners.len()).find(|&group| {
                let partition = Key { group, bytes: &[] }.partition(routes.partition_count());
                (routes.owners[partition as usize].as_ref())
                    .is_some_and(|owner| Arc::ptr_eq(owner, member))
            })
        };
        routes.connections.iter().filter_map(group_of).collect()
    }

    /// `None` while the client is starting.
    fn route(&self, key: Key<'_>) -> Option<Result<(Arc<Connection>, u32), Error>> {
        match &*self.status.borrow() {
            Status::Starting => None,
            Status::Down(cause) => Some(Err(cause.clone())),
            Status::Up(routes) => {
                let partition = key.partition(routes.partition_count());
                let route = routes
                    .open_connection(partition)
                    .map(|open| (open.clone(), partition));
                Some(
                    route.ok_or_else(|| {
                        Error::new(ErrorKind::NotRun, "lost every Hazelcast member")
                    }),
                )
            }
        }
    }

    async fn wait_for_route(&self, key: Key<'_>) -> Result<(Arc<Connection>, u32), Error> {
        _ = self
            .status
            .clone()
            .wait_for(|status| !matches!(status, Status::Starting))
            .await;
        self.route(key).unwrap_or_else(|| {
            Err(Error::new(
                ErrorKind::NotRun,
                "the Hazelcast client's runtime has shut down",
            ))
        })
    }
}

fn refused(text: &str) -> Error {
    Error::new(ErrorKind::Refused(Refusal::Other), text)
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("connected_members", &self.connected_members())
            .finish()
    }
}
