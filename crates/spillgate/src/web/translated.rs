//! IPv6 addresses that stand for an IPv4 client. Grouped by /64 like the rest, all of a
//! translator's clients would share one quota, and one 6to4 client would have 65,536.
//!
//! ISATAP is left out: its mark is in the half of an address that any host may choose.

use std::net::{Ipv4Addr, Ipv6Addr};

use super::Address;

/// The IPv4 client behind an IPv6 address.
pub(super) enum Translated {
    /// Replies go to this address, so the client is whoever has it.
    Public(Address),
    /// Its address is unknown, or not the one of that number on our own network. This network,
    /// given as its first address and prefix, is the client.
    Other(Address, u8),
}

/// `None` for an IPv4 address, or an ordinary one of IPv6.
pub(super) fn translated(address: Address) -> Option<Translated> {
    let bits = address.0;
    let (ipv4, own, prefix) = match Ipv6Addr::from_bits(bits).segments() {
        // `::1` and its neighbours.
        [0, 0, 0, 0, 0, 0, 0..0x100, _] => return None,
        // NAT64 (RFC 6052), IPv4-compatible (RFC 4291) and IPv4-translated (RFC 2765).
        [0x64, 0xff9b, 0, 0, 0, 0, ..] | [0, 0, 0, 0, 0 | 0xffff, 0, ..] => {
            (bits as u32, bits, 128)
        }
        // Local-use NAT64 (RFC 8215). Each operator decides where in it the IPv4 address lies.
        [0x64, 0xff9b, 1, ..] => return Some(Translated::Other(address, 128)),
        // 6to4 (RFC 3056).
        [0x2002, ..] => ((bits >> 80) as u32, bits >> 80 << 80, 48),
        // Teredo (RFC 4380). The client chooses the server, flags and port in the middle.
        [0x2001, 0, ..] => (!bits as u32, bits & !(u128::from(u64::MAX) << 32), 128),
        _ => return None,
    };
    let ipv4 = Ipv4Addr::from_bits(ipv4);
    let is_public = matches!(ipv4.octets()[0], 1..224) && !Address::from(ipv4).is_private();
    Some(match is_public {
        true => Translated::Public(ipv4.into()),
        false => Translated::Other(Address(own), prefix),
    })
}

/// The public IPv4 address that `client` stands for, if it is written as IPv6.
#[inline]
pub(crate) fn ipv4_behind(client: Address) -> Option<Address> {
    match translated(client)? {
        Translated::Public(ipv4) => Some(ipv4),
        Translated::Other(..) => None,
    }
}
