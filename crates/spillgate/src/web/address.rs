//! An IP address as one number.

use std::fmt;
use std::net::{AddrParseError, IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use crate::key::mapped;

/// The bits of an IPv6 address, or of an IPv4 address mapped into IPv6, so each address has one
/// form. Every request passes one along, and an `IpAddr` is slow to copy: its bytes are unaligned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Address(pub u128);

impl Address {
    #[inline(always)]
    pub fn ipv4(self) -> Option<Ipv4Addr> {
        let last_bits = Ipv4Addr::from_bits(self.0 as u32);
        (self.0 == mapped(last_bits)).then_some(last_bits)
    }

    /// How many bits it has in its own family.
    #[inline(always)]
    pub fn width(self) -> u8 {
        if self.ipv4().is_some() { 32 } else { 128 }
    }

    pub fn ip(self) -> IpAddr {
        Ipv6Addr::from_bits(self.0).to_canonical()
    }

    /// Whether it is on a network of one's own, and not on the internet.
    #[inline(always)]
    pub fn is_private(self) -> bool {
        let Some(v4) = self.ipv4() else {
            let v6 = Ipv6Addr::from_bits(self.0);
            return v6.is_loopback() || v6.is_unique_local() || v6.is_unicast_link_local();
        };
        // Carrier-grade NAT space, which cloud balancers and overlay networks use too.
        let is_shared = matches!(v4.octets(), [100, 64..128, ..]);
        v4.is_private() || v4.is_loopback() || v4.is_link_local() || is_shared
    }
}

impl From<Ipv4Addr> for Address {
    #[inline(always)]
    fn from(address: Ipv4Addr) -> Self {
        Self(mapped(address))
    }
}

impl From<IpAddr> for Address {
    #[inline(always)]
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(v4) => v4.into(),
            IpAddr::V6(v6) => Self(v6.to_bits()),
        }
    }
}

impl FromStr for Address {
    type Err = AddrParseError;

    fn from_str(text: &str) -> Result<Self, AddrParseError> {
        text.parse::<IpAddr>().map(Self::from)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ip().fmt(f)
    }
}
