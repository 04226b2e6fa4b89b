//! Who sent a request.

use http::header::{FORWARDED, HeaderMap, HeaderName};

use super::network::NetworkSet;
use super::request::{HttpRequest, before};
use super::{Address, seldom};

static FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
static REAL_IP: HeaderName = HeaderName::from_static("x-real-ip");

/// The peer's address or, behind trusted proxies, the rightmost untrusted `X-Forwarded-For` entry.
#[inline(always)]
pub(crate) fn client_address(request: &HttpRequest<'_>, trusted: &NetworkSet) -> Option<Address> {
    let peer = request.peer?;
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

#[cold]
fn forwarded_client(request: &HttpRequest<'_>, peer: Address, trusted: &NetworkSet) -> Address {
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
fn parse_entry(entry: &[u8]) -> Option<Address> {
    let address = match entry {
        [b'[', rest @ ..] => before(b']', rest),
        _ if entry.iter().filter(|&&b| b == b':').count() == 1 => before(b':', entry),
        _ => entry,
    };
    str::from_utf8(before(b'%', address)).ok()?.parse().ok()
}

/// Whether the request says that it came through a proxy, from a peer that plausibly is one.
#[inline(always)]
pub(crate) fn looks_proxied(request: &HttpRequest<'_>, peer: Address) -> bool {
    let is_forwarding =
        |name: &HeaderName| name == FORWARDED_FOR || name == FORWARDED || name == REAL_IP;
    let has_header = |map: &HeaderMap| seldom(move || map.keys().any(is_forwarding));
    peer.is_private() && request.headers.is_some_and(has_header)
}

/// Whether the request has the one forwarding header that is read, with an address at its end.
#[cold]
pub(crate) fn names_client(request: &HttpRequest<'_>) -> bool {
    forwarded_for(request)
        .next()
        .and_then(parse_entry)
        .is_some()
}
