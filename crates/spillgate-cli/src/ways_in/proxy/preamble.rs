//! The PROXY protocol, versions 1 and 2: a TCP balancer's word on who its client is.

use std::io;
use std::net::IpAddr;

use ppp::{v1, v2};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};

/// Enough to take most headers in one read.
pub const USUAL_BYTES: usize = 256;
const V1_MAX_BYTES: u64 = 107;
/// Version 1 is at least "PROXY UNKNOWN\r\n", so this much can be read before knowing which it is.
const SIGNATURE_BYTES: usize = v2::PROTOCOL_PREFIX.len();
const V2_FIXED_BYTES: usize = 16;

/// Consumes the header and nothing more. `None` is the balancer itself, as in a health check.
pub async fn read(stream: &mut (impl AsyncBufRead + Unpin)) -> io::Result<Option<IpAddr>> {
    let mut header = vec![0; SIGNATURE_BYTES];
    stream.read_exact(&mut header).await?;
    if header == v2::PROTOCOL_PREFIX {
        read_up_to(V2_FIXED_BYTES, stream, &mut header).await?;
        let rest = usize::from(u16::from_be_bytes([header[14], header[15]]));
        read_up_to(V2_FIXED_BYTES + rest, stream, &mut header).await?;
        let header = v2::Header::try_from(&header[..]).map_err(invalid)?;
        Ok(match (header.command, header.addresses) {
            (v2::Command::Proxy, v2::Addresses::IPv4(ends)) => Some(ends.source_address.into()),
            (v2::Command::Proxy, v2::Addresses::IPv6(ends)) => Some(ends.source_address.into()),
            _ => None,
        })
    } else if header.starts_with(b"PROXY ") {
        let mut line = stream.take(V1_MAX_BYTES - SIGNATURE_BYTES as u64);
        line.read_until(b'\n', &mut header).await?;
        let header = v1::Header::try_from(&header[..]).map_err(invalid)?;
        Ok(match header.addresses {
            v1::Addresses::Tcp4(ends) => Some(ends.source_address.into()),
            v1::Addresses::Tcp6(ends) => Some(ends.source_address.into()),
            v1::Addresses::Unknown => None,
        })
    } else {
        Err(invalid("there is none"))
    }
}

async fn read_up_to(
    length: usize,
    stream: &mut (impl AsyncBufRead + Unpin),
    header: &mut Vec<u8>,
) -> io::Result<usize> {
    let known = header.len();
    header.resize(length, 0);
    stream.read_exact(&mut header[known..]).await
}

fn invalid(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}
