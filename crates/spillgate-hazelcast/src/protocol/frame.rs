//! Framing. A message is a run of frames, each a little-endian length, flags and a payload.

use bytes::{BufMut, Bytes, BytesMut};

use super::Malformed;

/// The most that one message may hold, in either direction.
pub(crate) const MAX_MESSAGE_BYTES: usize = 16 << 20;

const HEADER_BYTES: usize = 6;

pub(super) const UNFRAGMENTED: u16 = 0xC000;
pub(super) const FINAL: u16 = 0x2000;
pub(super) const BEGIN: u16 = 0x1000;
pub(super) const END: u16 = 0x0800;
pub(super) const NULL: u16 = 0x0400;
pub(super) const EVENT: u16 = 0x0200;

/// Appends a frame whose payload is `parts`, one after another.
pub(super) fn put(out: &mut Vec<u8>, flags: u16, parts: &[&[u8]]) {
    let length = HEADER_BYTES + parts.iter().map(|part| part.len()).sum::<usize>();
    out.put_u32_le(length as u32);
    out.put_u16_le(flags);
    for part in parts {
        out.put_slice(part);
    }
}

/// The length and flags at the start of `bytes`, if they have arrived.
fn header(bytes: &[u8]) -> Option<(usize, u16)> {
    let &[a, b, c, d, e, f] = bytes.first_chunk()?;
    Some((
        u32::from_le_bytes([a, b, c, d]) as usize,
        u16::from_le_bytes([e, f]),
    ))
}

/// Cuts a stream into messages. It allocates nothing, whatever length a frame claims.
#[derive(Default)]
pub(crate) struct Splitter {
    /// Where the next frame starts, so that a message that trickles in is scanned only once.
    scanned: usize,
}

impl Splitter {
    /// Takes the first message off `input`, if all of it is there.
    pub(crate) fn next(&mut self, input: &mut BytesMut) -> Result<Option<Bytes>, Malformed> {
        while let Some((length, flags)) = header(&input[self.scanned..]) {
            if length < HEADER_BYTES {
                return Err(Malformed("a frame is shorter than its header"));
            }
            if length > MAX_MESSAGE_BYTES - self.scanned {
                return Err(Malformed("a message is over 16 MiB"));
            }
            // The protocol allows fragments, but members never send them.
            if self.scanned == 0 && flags & UNFRAGMENTED != UNFRAGMENTED {
                return Err(Malformed("a message starts without its flags"));
            }
            if input.len() - self.scanned < length {
                break;
            }
            self.scanned += length;
            if flags & FINAL != 0 {
                return Ok(Some(
                    input.split_to(std::mem::take(&mut self.scanned)).freeze(),
                ));
            }
        }
        Ok(None)
    }
}

/// One frame. Its payload is consumed as fixed-size fields are read.
pub(super) struct Frame<'a> {
    flags: u16,
    pub(super) payload: &'a [u8],
}

impl Frame<'_> {
    pub(super) fn has(&self, flag: u16) -> bool {
        self.flags & flag != 0
    }

    pub(super) fn field<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (field, rest) = self
            .payload
            .split_first_chunk()
            .ok_or(Malformed("a field is cut short"))?;
        self.payload = rest;
        Ok(*field)
    }

    pub(super) fn int(&mut self) -> Result<i32, Malformed> {
        self.field().map(i32::from_le_bytes)
    }

    pub(super) fn uuid(&mut self) -> Result<[u8; 16], Malformed> {
        let [_is_null] = self.field()?;
        self.field()
    }
}

/// The unread frames of one message.
#[derive(Clone, Copy)]
pub(super) struct Frames<'a>(pub(super) &'a [u8]);

impl<'a> Frames<'a> {
    pub(super) fn next(&mut self) -> Result<Frame<'a>, Malformed> {
        let frame = header(self.0).and_then(|(length, flags)| {
            let payload = self.0.get(HEADER_BYTES..length)?;
            self.0 = &self.0[length..];
            Some(Frame { flags, payload })
        });
        frame.ok_or(Malformed("a frame is missing"))
    }

    /// A null reads as the empty string.
    pub(super) fn text(&mut self) -> Result<&'a str, Malformed> {
        str::from_utf8(self.next()?.payload).map_err(|_| Malformed("a string is not UTF-8"))
    }

    /// Steps over a struct or list and returns its inside, so that the reader can ignore the fields
    /// that later versions of the protocol add.
    pub(super) fn nested(&mut self) -> Result<Frames<'a>, Malformed> {
        if !self.next()?.has(BEGIN) {
            return Err(Malformed("a structure is missing"));
        }
        let inside = self.0;
        let mut depth = 1_usize;
        loop {
            let length = inside.len() - self.0.len();
            let frame = self.next()?;
            if frame.has(BEGIN) {
                depth += 1;
            } else if frame.has(END) {
                depth -= 1;
                if depth == 0 {
                    return Ok(Frames(&inside[..length]));
                }
            }
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
