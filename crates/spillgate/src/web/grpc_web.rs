//! Finding gRPC-Web's trailers, which it sends as the last frame of the body.

use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};

/// The flags of the frame, unless it is compressed.
const TRAILERS: u8 = 0x80;
/// Flags and a length.
const PREFIX_BYTES: usize = 5;
const MAX_BYTES: usize = 16 * 1024;

/// Watches a body go by, and keeps only its trailers.
#[derive(Default)]
pub(crate) struct WebTrailers {
    /// If the body is base64: what has come of the next four characters.
    undecoded: Option<Vec<u8>>,
    /// What is left of a message.
    to_skip: usize,
    /// The start of the next frame, or the whole of the trailers'.
    frame: Vec<u8>,
}

impl WebTrailers {
    /// `None` unless these are the headers of a gRPC-Web response.
    pub(crate) fn of(response: &HeaderMap) -> Option<Self> {
        let content_type = response.get(CONTENT_TYPE)?.as_bytes();
        let variant = content_type.strip_prefix(b"application/grpc-web")?;
        Some(Self {
            undecoded: variant.starts_with(b"-text").then(Vec::new),
            ..Self::default()
        })
    }

    pub(crate) fn see(&mut self, data: &[u8]) {
        let Some(mut text) = self.undecoded.take() else {
            return self.see_decoded(data);
        };
        text.extend_from_slice(data);
        // Each frame may be padded, so the body is not one piece of base64.
        let (groups, rest) = text.as_chunks::<4>();
        for group in groups {
            let mut decoded = [0; 3];
            let length = BASE64_STANDARD.decode_slice(group, &mut decoded);
            self.see_decoded(&decoded[..length.unwrap_or(0)]);
        }
        self.undecoded = Some(rest.to_vec());
    }

    fn see_decoded(&mut self, mut data: &[u8]) {
        while self.frame.len() < MAX_BYTES {
            let skipped = self.to_skip.min(data.len());
            self.to_skip -= skipped;
            let Some((&byte, rest)) = data[skipped..].split_first() else {
                return;
            };
            data = rest;
            self.frame.push(byte);
            if let [flags, a, b, c, d] = self.frame[..]
                && flags != TRAILERS
            {
                self.to_skip = u32::from_be_bytes([a, b, c, d]) as usize;
                self.frame.clear();
            }
        }
    }

    /// The trailers, once the body has ended.
    pub(crate) fn fields(&self) -> impl Iterator<Item = (HeaderName, HeaderValue)> {
        let text = self.frame.get(PREFIX_BYTES..).unwrap_or_default();
        text.split(|&b| b == b'\n').filter_map(|line| {
            let (name, value) = line.split_at(line.iter().position(|&b| b == b':')?);
            let value = HeaderValue::from_bytes(value[1..].trim_ascii()).ok()?;
            Some((HeaderName::from_bytes(name).ok()?, value))
        })
    }
}
