//! Hazelcast's serialized values, which unlike the framing are big-endian, and their partitions.

use super::Malformed;

const NO_PARTITION_HASH: [u8; 4] = [0; 4];
const BYTE_ARRAY: [u8; 4] = (-12_i32).to_be_bytes();
const DATA_SERIALIZABLE: [u8; 4] = (-2_i32).to_be_bytes();
const IDENTIFIED: [u8; 1] = [1];

/// A Java class on the members: an `EntryProcessor` that is `IdentifiedDataSerializable`, reads its
/// request with one `readByteArray()`, and returns a `byte[]` that is never null.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Processor {
    /// The id of the `DataSerializableFactory` that creates it.
    pub factory_id: i32,
    /// Its id within that factory.
    pub class_id: i32,
}

impl Processor {
    /// Hands `write` the parts of this processor's serialized form.
    pub(super) fn serialize(self, request: &[u8], write: impl FnOnce(&[&[u8]])) {
        write(&[
            &NO_PARTITION_HASH,
            &DATA_SERIALIZABLE,
            &IDENTIFIED,
            &self.factory_id.to_be_bytes(),
            &self.class_id.to_be_bytes(),
            &length(request),
            request,
        ]);
    }
}

/// A map key: a Java `byte[]` that names its own partition, as a `PartitionAware` key does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key<'a> {
    /// Keys of one group share a partition. Groups fill the partitions in turn.
    pub group: u16,
    /// The key itself. Always give the same bytes the same group.
    pub bytes: &'a [u8],
}

impl Key<'_> {
    /// A hash of 0 would tell members to hash the bytes instead.
    fn partition_hash(self) -> u32 {
        u32::from(self.group) + 1
    }

    pub(crate) fn partition(self, partition_count: u32) -> u32 {
        self.partition_hash() % partition_count
    }

    /// Hands `write` the parts of this key's serialized form.
    pub(super) fn serialize(self, write: impl FnOnce(&[&[u8]])) {
        let hash = self.partition_hash().to_be_bytes();
        write(&[&hash, &BYTE_ARRAY, &length(self.bytes), self.bytes]);
    }
}

fn length(bytes: &[u8]) -> [u8; 4] {
    (bytes.len() as u32).to_be_bytes()
}

/// The contents of a serialized `byte[]`.
pub(super) fn byte_array(data: &[u8]) -> Result<&[u8], Malformed> {
    data.get(NO_PARTITION_HASH.len()..)
        .and_then(|data| data.strip_prefix(&BYTE_ARRAY)?.split_first_chunk())
        .filter(|(count, bytes)| **count == length(bytes))
        .map(|(_, bytes)| bytes)
        .ok_or(Malformed("the processor's result is not a byte array"))
}
