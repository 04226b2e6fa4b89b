//! What surrounds the records: a header, blocks and a checksum.

use std::io::{self, BufReader, ErrorKind, Read, Seek, SeekFrom, Write};

use crc32fast::Hasher;

use super::damaged;

/// Every version starts with this and its number, and ends with the same checksum. So a later
/// version can be told from damage.
const MAGIC: &[u8; 16] = b"spillgate state\n";
const VERSION: u32 = 2;

pub(super) struct Header {
    pub seed: [u64; 8],
    pub saved_at: u64,
    /// Version 2 adds only those. A file without them is of version 1, which more releases open.
    pub has_marks: bool,
}

pub(super) struct Writer<W> {
    out: W,
    checksum: Hasher,
    bytes: u64,
}

impl<W: Write> Writer<W> {
    pub fn start(out: W, header: &Header) -> io::Result<Self> {
        let version = if header.has_marks { VERSION } else { 1 };
        let mut start = [MAGIC, &version.to_le_bytes()[..]].concat();
        start.extend(header.seed.iter().flat_map(|word| word.to_le_bytes()));
        start.extend(header.saved_at.to_le_bytes());
        let mut writer = Self {
            out,
            checksum: Hasher::new(),
            bytes: 0,
        };
        writer.write(&start)?;
        Ok(writer)
    }

    /// Writes whole records, of which there must be some.
    pub fn block(&mut self, records: &[u8]) -> io::Result<()> {
        self.write(&(records.len() as u64).to_le_bytes())?;
        self.write(records)
    }

    /// Returns the number of bytes written.
    pub fn finish(mut self) -> io::Result<u64> {
        self.write(&0u64.to_le_bytes())?;
        self.write(&self.checksum.clone().finalize().to_le_bytes())?;
        self.out.flush()?;
        Ok(self.bytes)
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.checksum.update(bytes);
        self.bytes += bytes.len() as u64;
        self.out.write_all(bytes)
    }
}

/// Saved state whose checksum is right, and whose version is ours.
pub(super) struct Reader<R> {
    input: R,
    first_block: u64,
    pub header: Header,
}

impl<R: Read + Seek> Reader<R> {
    pub fn open(mut input: R) -> io::Result<Self> {
        verify(&mut input)?;
        input.seek(SeekFrom::Start(MAGIC.len() as u64))?;
        let version = u32::from_le_bytes(array(&mut input)?);
        if !(1..=VERSION).contains(&version) {
            return Err(io::Error::new(
                ErrorKind::Unsupported,
                format!(
                    "it is in format {version}, of a newer Spillgate; this one reads {VERSION}"
                ),
            ));
        }
        let mut seed = [0; 8];
        for word in &mut seed {
            *word = u64::from_le_bytes(array(&mut input)?);
        }
        let saved_at = u64::from_le_bytes(array(&mut input)?);
        Ok(Self {
            first_block: input.stream_position()?,
            input,
            header: Header {
                seed,
                saved_at,
                has_marks: version > 1,
            },
        })
    }

    /// Reads every block, from the first.
    pub fn blocks(&mut self, mut visit: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        self.input.seek(SeekFrom::Start(self.first_block))?;
        let mut block = Vec::new();
        while let length @ 1.. = u64::from_le_bytes(array(&mut self.input)?) {
            block.clear();
            // If it runs past the end, so does the next length.
            self.input.by_ref().take(length).read_to_end(&mut block)?;
            visit(&block)?;
        }
        Ok(())
    }
}

/// Whether this is saved state, however damaged. Anything else is somebody's file.
pub(super) fn is_state(input: &mut (impl Read + Seek)) -> io::Result<bool> {
    let mut start = Vec::new();
    (input.by_ref().take(MAGIC.len() as u64)).read_to_end(&mut start)?;
    if MAGIC.starts_with(&start) {
        return Ok(true);
    }
    // A power cut can leave zeros in place of the bytes.
    input.rewind()?;
    let mut bytes = BufReader::new(&mut *input).bytes();
    if (bytes.find(|byte| !matches!(byte, Ok(0))).transpose()?).is_none() {
        return Ok(true);
    }
    // If only the start is damaged, the checksum still tells.
    match verify_checksum(input) {
        Err(error) if error.kind() == ErrorKind::InvalidData => Ok(false),
        other => other.map(|()| true),
    }
}

fn verify(input: &mut (impl Read + Seek)) -> io::Result<()> {
    input.rewind()?;
    if array(input)? != *MAGIC {
        return Err(damaged("it is damaged, or not a Spillgate state file"));
    }
    verify_checksum(input)
}

/// Takes the first bytes to be [`MAGIC`], whatever they are.
fn verify_checksum(input: &mut (impl Read + Seek)) -> io::Result<()> {
    let length = input.seek(SeekFrom::End(0))?;
    input.seek(SeekFrom::Start(MAGIC.len() as u64))?;
    let (mut checksum, mut buffer) = (Hasher::new(), vec![0; 64 << 10]);
    checksum.update(MAGIC);
    let mut left = length.saturating_sub((MAGIC.len() + size_of::<u32>()) as u64);
    while left > 0 {
        let size = left.min(buffer.len() as u64);
        let part = &mut buffer[..size as usize];
        input.read_exact(part)?;
        checksum.update(part);
        left -= size;
    }
    if checksum.finalize().to_le_bytes() != array(input)? {
        return Err(damaged("it is damaged: its checksum does not match"));
    }
    Ok(())
}

fn array<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    match input.read_exact(&mut bytes) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
            Err(damaged("it is damaged: it ends too soon"))
        }
        other => other.map(|()| bytes),
    }
}
