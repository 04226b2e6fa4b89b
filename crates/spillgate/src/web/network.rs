//! Address ranges.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use foldhash::HashMap;

use super::translated::{Translated, ipv4_behind, translated};
use crate::{Error, Key, KeySink};

/// A range of addresses, written `10.0.0.0/8` or `2001:db8::/32`. A bare address is a range of one.
///
/// An IPv4 address mapped into IPv6 (`::ffff:192.0.2.1`) is that IPv4 address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Network {
    first: IpAddr,
    prefix: u8,
}

impl Network {
    /// Whether `address` lies in this range.
    pub fn contains(&self, address: IpAddr) -> bool {
        Self::around(address.to_canonical(), self.prefix).first == self.first
    }

    /// The addresses that count as one client: an IPv4 address, or an IPv6 prefix. An address of
    /// NAT64, 6to4 or Teredo counts as the IPv4 client behind it.
    #[inline]
    pub fn of_client(address: IpAddr, ipv6_prefix: u8) -> Self {
        match address.to_canonical() {
            first @ IpAddr::V4(_) => Self { first, prefix: 32 },
            IpAddr::V6(address) => match translated(address) {
                None => Self::around(address.into(), ipv6_prefix),
                Some(Translated::Public(ipv4)) => Self::around(ipv4.into(), 32),
                Some(Translated::Other(first, prefix)) => Self::around(first.into(), prefix),
            },
        }
    }

    /// The client that a key written as this network means, if it means one.
    pub(crate) fn as_client(&self, ipv6_prefix: u8) -> Option<Self> {
        let client = Self::of_client(self.first, ipv6_prefix);
        let is_within_6to4_site =
            matches!(self.first, IpAddr::V6(it) if it.segments()[0] == 0x2002) && self.prefix >= 48;
        (client == *self || is_within_6to4_site).then_some(client)
    }

    fn around(address: IpAddr, prefix: u8) -> Self {
        let prefix = prefix.min(width(address));
        let host_bits = u32::from(width(address) - prefix);
        let first = match address {
            IpAddr::V4(v4) => {
                Ipv4Addr::from_bits(v4.to_bits() & u32::MAX.unbounded_shl(host_bits)).into()
            }
            IpAddr::V6(v6) => {
                Ipv6Addr::from_bits(v6.to_bits() & u128::MAX.unbounded_shl(host_bits)).into()
            }
        };
        Self { first, prefix }
    }

    pub(crate) fn first(&self) -> IpAddr {
        self.first
    }

    pub(crate) fn prefix(&self) -> u8 {
        self.prefix
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.contains(other.first) || other.contains(self.first)
    }
}

fn width(address: IpAddr) -> u8 {
    if address.is_ipv4() { 32 } else { 128 }
}

/// The key is the network's first address, which is what a rule counts a client under. So a limiter
/// that is given [`Network::of_client`] shares a client's usage with a rule of the same name.
impl Key for Network {
    #[inline]
    fn write_to(&self, sink: &mut impl KeySink) {
        self.first.write_to(sink);
    }
}

impl From<IpAddr> for Network {
    fn from(address: IpAddr) -> Self {
        Self::around(address.to_canonical(), 128)
    }
}

impl FromStr for Network {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (address, prefix) = match text.split_once('/') {
            Some((address, prefix)) => (address, Some(prefix)),
            None => (text, None),
        };
        let not_a_network = || {
            Error::invalid(format!(
                "{text:?} is not an address or a network such as 10.0.0.0/8"
            ))
        };
        let address: IpAddr = address.trim().parse().map_err(|_| not_a_network())?;
        let Some(prefix) = prefix else {
            return Ok(address.into());
        };
        let prefix: u32 = prefix.trim().parse().map_err(|_| not_a_network())?;
        let most = width(address);
        let Some(prefix) = u8::try_from(prefix).ok().filter(|&prefix| prefix <= most) else {
            return Err(Error::invalid(format!(
                "the prefix of {text:?} is longer than the address, which has {most} bits"
            )));
        };
        Ok(match (address, address.to_canonical()) {
            (IpAddr::V6(_), mapped @ IpAddr::V4(_)) if prefix >= 96 => {
                Self::around(mapped, prefix - 96)
            }
            _ => Self::around(address, prefix),
        })
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.prefix == width(self.first) {
            write!(f, "{}", self.first)
        } else {
            write!(f, "{}/{}", self.first, self.prefix)
        }
    }
}

/// Values filed by network. A search costs one probe per prefix length in use.
#[derive(Clone, Debug, Default)]
pub(crate) struct NetworkMap<T> {
    /// Each prefix length in use, and whether it is IPv4's.
    lengths: Vec<(bool, u8)>,
    values: HashMap<Network, T>,
}

impl<T: Default> NetworkMap<T> {
    pub(crate) fn entry(&mut self, network: Network) -> &mut T {
        let length = (network.first.is_ipv4(), network.prefix);
        if !self.lengths.contains(&length) {
            self.lengths.push(length);
        }
        self.values.entry(network).or_default()
    }

    pub(crate) fn get(&self, network: &Network) -> Option<&T> {
        self.values.get(network)
    }

    /// The values of the networks that hold `address`, which must be in canonical form.
    #[inline]
    pub(crate) fn covering(&self, address: IpAddr) -> impl Iterator<Item = &T> {
        self.lengths
            .iter()
            .filter(move |(is_ipv4, _)| *is_ipv4 == address.is_ipv4())
            .filter_map(move |&(_, prefix)| self.values.get(&Network::around(address, prefix)))
    }
}

/// Networks in the order written, searchable however many there are.
#[derive(Clone, Debug, Default)]
pub(crate) struct NetworkSet {
    list: Vec<Network>,
    map: NetworkMap<()>,
}

impl NetworkSet {
    #[inline]
    pub(crate) fn contains(&self, address: IpAddr) -> bool {
        !self.list.is_empty() && self.map.covering(address.to_canonical()).next().is_some()
    }

    /// As [`contains`](Self::contains), but an IPv4 client is found however it arrives. That is for
    /// limiting it: trust and exemption go only to addresses as they are listed.
    #[inline]
    pub(crate) fn matches_client(&self, client: IpAddr) -> bool {
        let Some(ipv4) = ipv4_behind(client) else {
            return self.contains(client);
        };
        // `::/0` is for IPv6 clients. Beside a rule for `0.0.0.0/0`, it must not take these too.
        let lengths = self.map.lengths.iter().filter(|it| !it.0 && it.1 >= 16);
        let mut around = lengths.map(|&(_, prefix)| Network::around(client, prefix));
        self.contains(ipv4) || around.any(|network| self.map.values.contains_key(&network))
    }

    pub(crate) fn list(&self) -> &[Network] {
        &self.list
    }
}

impl FromIterator<Network> for NetworkSet {
    fn from_iter<I: IntoIterator<Item = Network>>(networks: I) -> Self {
        let list = Vec::from_iter(networks);
        let mut map = NetworkMap::default();
        for &network in &list {
            map.entry(network);
        }
        Self { list, map }
    }
}
