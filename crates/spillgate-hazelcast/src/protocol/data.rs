//! Hazelcast's serialized values, which unlike the framing are big-endian, and their partitions.

use super::Malformed;

const NO_PARTITION_HASH: [u8; 4] = [0; 4];
const BYTE_ARRAY: [u8; 4] = (-12_i32).to_be_bytes();
const DATA_SERIALIZABLE: [u8; 4] = (-2_i32).to_be_bytes();
const IDENTIFIED: [u8; 1] = [1];
const PAYLOAD_OFFSET: usize = 8;
const HASH_SEED: u32 = 0x0100_0193;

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

/// A map key, serialized as a Java `byte[]`.
pub(crate) struct Key(pub(super) Vec<u8>);

impl Key {
    pub(crate) fn new(key: &[u8]) -> Self {
        Self([&NO_PARTITION_HASH, &BYTE_ARRAY, &length(key), key].concat())
    }

    pub(crate) fn partition(&self, partition_count: u32) -> u32 {
        let hash = mur3::murmurhash3_x86_32(&self.0[PAYLOAD_OFFSET..], HASH_SEED).cast_signed();
        hash.checked_abs().unwrap_or(0).cast_unsigned() % partition_count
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
