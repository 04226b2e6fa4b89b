//! The replies and events that members send.

use bytes::Bytes;

use super::frame::{EVENT, Frame, Frames, NULL};
use super::{Malformed, MemberId, data};
use crate::{Error, ErrorKind, Refusal};

const ERROR: i32 = 0;
const MEMBERS_EVENT: i32 = 0x00_03_02;
const PARTITIONS_EVENT: i32 = 0x00_03_03;

const OVERLOAD: i32 = 20;
const SERIALIZATION: i32 = 21;
const SPLIT_BRAIN_PROTECTION: i32 = 42;
const NO_DATA_MEMBER: i32 = 67;

/// Bounds the routing table. The default is 271, and large clusters have some thousands.
const MAX_PARTITIONS: u32 = 1 << 20;

#[derive(Debug)]
pub(crate) enum Incoming {
    Reply {
        call_id: u64,
        reply: Reply,
    },
    Members {
        version: i32,
        members: Vec<Member>,
    },
    Partitions {
        version: i32,
        owners: Vec<(u32, MemberId)>,
    },
    OtherEvent,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Member {
    pub(crate) id: MemberId,
    /// `host:port`, as the member advertises it.
    pub(crate) address: String,
}

/// What a member says of itself when it accepts a client.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Welcome {
    pub(crate) member: MemberId,
    pub(crate) partition_count: u32,
}

impl Incoming {
    pub(crate) fn decode(message: Bytes) -> Result<Self, Malformed> {
        let mut frames = Frames(&message);
        let mut first = frames.next()?;
        let message_type = first.int()?;
        let call_id = u64::from_le_bytes(first.field()?);
        if !first.has(EVENT) {
            return Ok(Self::Reply {
                call_id,
                reply: Reply {
                    message_type,
                    message,
                },
            });
        }
        let _partition = first.int()?;
        Ok(match message_type {
            MEMBERS_EVENT => Self::Members {
                version: first.int()?,
                members: members(frames)?,
            },
            PARTITIONS_EVENT => Self::Partitions {
                version: first.int()?,
                owners: owners(frames)?,
            },
            _ => Self::OtherEvent,
        })
    }
}

fn members(mut frames: Frames<'_>) -> Result<Vec<Member>, Malformed> {
    let mut list = frames.nested()?;
    let mut members = Vec::new();
    while !list.is_empty() {
        let mut member = list.nested()?;
        let id = member.next()?.uuid()?;
        let mut address = member.nested()?;
        let (port, host) = (address.next()?.int()?, address.text()?);
        let is_ipv6 = host.contains(':') && !host.starts_with('[');
        let address = if is_ipv6 {
            format!("[{host}]:{port}")
        } else {
            format!("{host}:{port}")
        };
        members.push(Member { id, address });
    }
    Ok(members)
}

fn owners(mut frames: Frames<'_>) -> Result<Vec<(u32, MemberId)>, Malformed> {
    let mut lists = frames.nested()?;
    let mut member_ids = frames.next()?;
    let mut owners = Vec::new();
    while !lists.is_empty() {
        let (mut partitions, owner) = (lists.next()?, member_ids.uuid()?);
        while !partitions.payload.is_empty() {
            if owners.len() == MAX_PARTITIONS as usize {
                return Err(Malformed("the partition table is too large"));
            }
            owners.push((partitions.int()?.cast_unsigned(), owner));
        }
    }
    Ok(owners)
}

/// The answer to one call.
#[derive(Debug)]
pub(crate) struct Reply {
    message_type: i32,
    message: Bytes,
}

impl Reply {
    /// Passes the reply to a request of this type, and turns anything else into an error.
    pub(crate) fn answering(self, request_type: i32) -> Result<Self, Error> {
        match self.message_type {
            ERROR => Err(self.exception()?),
            reply_type if reply_type == request_type + 1 => Ok(self),
            _ => Err(Malformed("it answers another kind of request").into()),
        }
    }

    /// The fixed-size fields, and the frames that follow them.
    fn body(&self) -> Result<(Frame<'_>, Frames<'_>), Malformed> {
        let mut frames = Frames(&self.message);
        let mut first = frames.next()?;
        let _type_call_id_and_backup_count = first.field::<13>()?;
        Ok((first, frames))
    }

    fn exception(&self) -> Result<Error, Malformed> {
        let mut exception = self.body()?.1.nested()?.nested()?;
        let (code, class, text) = (
            exception.next()?.int()?,
            exception.text()?,
            exception.text()?,
        );
        let kind = match code {
            SERIALIZATION if text.contains("No DataSerializerFactory registered") => {
                ErrorKind::Refused(Refusal::MissingFactory)
            }
            SERIALIZATION => ErrorKind::Refused(Refusal::UnreadableProcessor),
            OVERLOAD | SPLIT_BRAIN_PROTECTION | NO_DATA_MEMBER => {
                ErrorKind::Refused(Refusal::Other)
            }
            // This includes "wrong target", "partition migrating" and the like. A member passes
            // those on only when its own retries are used up, and an earlier try may have run.
            _ => ErrorKind::Unknown,
        };
        Ok(Error::new(
            kind,
            format_args!("Hazelcast answered {class}: {text}"),
        ))
    }

    pub(crate) fn welcome(&self, cluster_name: &str) -> Result<Welcome, Error> {
        let (mut fields, _) = self.body()?;
        let refused = |why, text: &str| Err(Error::new(ErrorKind::Refused(why), text));
        match fields.field()? {
            [0] => {}
            [1] => {
                let text = format!("its cluster is not named {cluster_name:?}, or needs a login");
                return refused(Refusal::ClusterName, &text);
            }
            [2] => return refused(Refusal::Other, "it uses another serialization version"),
            _ => return refused(Refusal::Other, "its cluster does not allow this client"),
        }
        let member = fields.uuid()?;
        let [_serialization_version] = fields.field()?;
        let partition_count = fields.int()?.cast_unsigned();
        if !(1..=MAX_PARTITIONS).contains(&partition_count) {
            return Err(Malformed("the partition count is out of range").into());
        }
        Ok(Welcome {
            member,
            partition_count,
        })
    }

    /// The bytes that a processor returned.
    pub(crate) fn result(&self) -> Result<Bytes, Malformed> {
        let result = self.body()?.1.next()?;
        if result.has(NULL) {
            return Err(Malformed("the processor was skipped, or returned null"));
        }
        Ok(self.message.slice_ref(data::byte_array(result.payload)?))
    }
}
