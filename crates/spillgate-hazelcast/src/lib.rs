//! A small Hazelcast client that does one thing: it runs an entry processor on the member that owns
//! a key, with bytes in and bytes out.
//!
//! ```no_run
//! use spillgate_hazelcast::{Client, Key, Processor};
//!
//! # async fn example() -> Result<(), spillgate_hazelcast::Error> {
//! let client = Client::start(["127.0.0.1:5701"], "dev");
//! let counter = Processor { factory_id: 7001, class_id: 1 };
//! let key = Key { group: 0, bytes: b"alice" };
//! let reply = client.execute("counters", key, counter, &1_i64.to_be_bytes()).await?;
//! # Ok(()) }
//! ```
//!
//! A call that may have reached a member is never sent again. [`ErrorKind`] says what became of a
//! call that failed.
//!
//! There is no batch call. The protocol's `ExecuteOnKeys` answers before backups have the change,
//! whatever the map's settings, and costs members more per key than pipelined calls do. Most of a
//! call's cost is fixed, so to batch, put several requests in the bytes of one call.

mod client;
mod cluster;
mod connection;
mod error;
mod link;
mod protocol;
mod routes;

pub use client::Client;
pub use error::{Error, ErrorKind, Refusal};
pub use protocol::data::{Key, Processor};
