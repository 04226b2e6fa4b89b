//! Which connection a key's calls take.

use std::sync::Arc;

use crate::Error;
use crate::connection::Connection;

/// What callers know of the cluster.
pub(crate) enum Status {
    /// The first attempts to connect are under way.
    Starting,
    Down(Error),
    Up(Routes),
}

pub(crate) struct Routes {
    pub(crate) connections: Vec<Arc<Connection>>,
    /// For each partition, the connection to its owner if we have one.
    pub(crate) owners: Vec<Option<Arc<Connection>>>,
}

impl Routes {
    pub(crate) fn partition_count(&self) -> u32 {
        self.owners.len() as u32
    }

    /// The owner if possible. Any other member will do, as it forwards the call.
    pub(crate) fn open_connection(&self, partition: u32) -> Option<&Arc<Connection>> {
        let partition = partition as usize;
        let others = self
            .connections
            .iter()
            .cycle()
            .skip(partition % self.connections.len());
        let others = others.take(self.connections.len());
        self.owners[partition]
            .iter()
            .chain(others)
            .find(|connection| !connection.is_closed())
    }
}
