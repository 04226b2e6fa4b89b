//! The requests that we send.

use super::data::{Key, Processor};
use super::frame::{self, BEGIN, END, FINAL, NULL, UNFRAGMENTED};

/// What a client sends before its first message.
pub(crate) const PREAMBLE: &[u8] = b"CP2";

const SERIALIZATION_VERSION: u8 = 1;
const NO_PARTITION: i32 = -1;
/// Only matters to locks, which we never take.
const THREAD_ID: [u8; 8] = [0; 8];

#[derive(Clone, Copy)]
pub(crate) enum Request<'a> {
    Authenticate {
        client_id: u128,
        cluster_name: &'a str,
    },
    /// Asks for the member list and the partition table, now and whenever they change.
    WatchCluster,
    /// A new cluster has no partition table until it is asked for one, or first used.
    AssignPartitions,
    Ping,
    Execute {
        map: &'a str,
        key: Key<'a>,
        partition: u32,
        processor: Processor,
        request: &'a [u8],
    },
}

impl Request<'_> {
    /// The message type. That of its reply is one more.
    pub(crate) fn message_type(&self) -> i32 {
        match self {
            Self::Authenticate { .. } => 0x00_01_00,
            Self::WatchCluster => 0x00_03_00,
            Self::Ping => 0x00_0B_00,
            Self::AssignPartitions => 0x00_10_00,
            Self::Execute { .. } => 0x01_2E_00,
        }
    }

    pub(crate) fn encode(&self, call_id: u64, out: &mut Vec<u8>) {
        let mut first_frame = |flags, partition: i32, fields: &[u8]| {
            let (kind, call_id) = (self.message_type().to_le_bytes(), call_id.to_le_bytes());
            let parts = [&kind[..], &call_id, &partition.to_le_bytes(), fields];
            frame::put(out, UNFRAGMENTED | flags, &parts);
        };
        match *self {
            Self::WatchCluster | Self::AssignPartitions | Self::Ping => {
                first_frame(FINAL, NO_PARTITION, &[]);
            }
            Self::Authenticate {
                client_id,
                cluster_name,
            } => {
                let fields = [&[0][..], &client_id.to_le_bytes(), &[SERIALIZATION_VERSION]];
                first_frame(0, NO_PARTITION, &fields.concat());
                frame::put(out, 0, &[cluster_name.as_bytes()]);
                frame::put(out, NULL, &[]); // user name
                frame::put(out, NULL, &[]); // password
                frame::put(out, 0, &[b"RST"]); // client type
                frame::put(out, 0, &[env!("CARGO_PKG_VERSION").as_bytes()]);
                frame::put(out, 0, &[b"spillgate"]); // client name
                frame::put(out, BEGIN, &[]); // no labels
                frame::put(out, END | FINAL, &[]);
            }
            // Without the backup-aware flag, the member replies once the backups have the change.
            Self::Execute {
                map,
                key,
                partition,
                processor,
                request,
            } => {
                first_frame(0, partition.cast_signed(), &THREAD_ID);
                frame::put(out, 0, &[map.as_bytes()]);
                processor.serialize(request, |parts| frame::put(out, 0, parts));
                key.serialize(|parts| frame::put(out, FINAL, parts));
            }
        }
    }
}
