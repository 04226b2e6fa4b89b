//! Who sent a request.

use std::net::IpAddr;

use http::header::{FORWARDED, HeaderName};

use super::network::NetworkSet;
use super::request::{HttpRequest, before};

static FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
static REAL_IP: HeaderName = HeaderName::from_static("x-real-ip");

/// The peer's address or, behind trusted proxies, the rightmost untrusted `X-Forwarded-For` entry.
#[inline]
pub(crate) fn client_address(request: &HttpRequest<'_>, trusted: &NetworkSet) -> Option<IpAddr> {
    let peer = request.peer?.to_canonical();
    if request.is_described || trusted.contains(peer) {
        Some(forwarded_client(request, peer, trusted))
    } else {
        Some(peer)
    }
}

/// The entries of `X-Forwarded-For`, from the right.
fn forwarded_for<'a>(request: &HttpRequest<'a>) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    request
        .header(&FORWARDED_FOR)
        .rev()
        .flat_map(|line| line.rsplit(|&b| b == b','))
        .map(<[u8]>::trim_ascii)
        .filter(|entry| !entry.is_empty())
}

fn forwarded_client(request: &HttpRequest<'_>, peer: IpAddr, trusted: &NetworkSet) -> IpAddr {
    let mut client = peer;
    for entry in forwarded_for(request) {
        // Whatever lies left of an unreadable entry may be the client's own invention.
        let Some(address) = parse_entry(entry) else {
            break;
        };
        client = address;
        if !trusted.contains(address) {
            break;
        }
    }
    client
}

/// An address as proxies write it: bare, or with brackets, a port or a zone.
fn parse_entry(entry: &[u8]) -> Option<IpAddr> {
    let address = match entry {
        [b'[', rest @ ..] => before(b']', rest),
        _ if entry.iter().filter(|&&b| b == b':').count() == 1 => before(b':', entry),
        _ => entry,
    };
    let address: IpAddr = str::from_utf8(before(b'%', address)).ok()?.parse().ok()?;
    Some(address.to_canonical())
}

/// Whether the request says that it came through a proxy, from a peer that plausibly is one.
#[inline]
pub(crate) fn looks_proxied(request: &HttpRequest<'_>, peer: IpAddr) -> bool {
    let is_forwarding = |name| name == FORWARDED_FOR || name == FORWARDED || name == REAL_IP;
    let mut names = request.headers.into_iter().flat_map(|map| map.keys());
    is_private(peer) && names.any(is_forwarding)
}

#[inline]
pub(crate) fn is_private(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(v4) => {
            // Carrier-grade NAT space, which cloud balancers and overlay networks use too.
            let is_shared = matches!(v4.octets(), [100, 64..128, ..]);
            v4.is_private() || v4.is_loopback() || v4.is_link_local() || is_shared
        }
        IpAddr::V6(v6) => v6.is_loopback() || v6.is_unique_local() || v6.is_unicast_link_local(),
    }
}

/// Whether the request has the one forwarding header that is read, with an address at its end.
pub(crate) fn names_client(request: &HttpRequest<'_>) -> bool {
    forwarded_for(request)
        .next()
        .and_then(parse_entry)
        .is_some()
}
