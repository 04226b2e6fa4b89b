//! Address ranges.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use foldhash::HashMap;

use super::translated::{Translated, ipv4_behind, translated};
use super::{Address, seldom};
use crate::{Error, Key, KeySink};

/// A range of addresses, written `10.0.0.0/8` or `2001:db8::/32`. A bare address is a range of one.
///
/// An IPv4 address mapped into IPv6 (`::ffff:192.0.2.1`) is that IPv4 address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Network {
    first: Address,
    prefix: u8,
}

impl Network {
    /// Whether `address` lies in this range.
    pub fn contains(&self, address: IpAddr) -> bool {
        Self::around(address.into(), self.prefix).first == self.first
    }

    /// The addresses that count as one client: an IPv4 address, or an IPv6 prefix. An address of
    /// NAT64, 6to4 or Teredo counts as the IPv4 client behind it.
    #[inline]
    pub fn of_client(address: IpAddr, ipv6_prefix: u8) -> Self {
        Self::of_client_at(address.into(), ipv6_prefix)
    }

    #[inline(always)]
    pub(crate) fn of_client_at(address: Address, ipv6_prefix: u8) -> Self {
        match address.ipv4() {
            Some(_) => Self {
                first: address,
                prefix: 32,
            },
            None => Self::of_ipv6_client(address, ipv6_prefix),
        }
    }

    #[cold]
    #[inline(never)]
    fn of_ipv6_client(address: Address, ipv6_prefix: u8) -> Self {
        match translated(address) {
            None => Self::around(address, ipv6_prefix),
            Some(Translated::Public(ipv4)) => Self::around(ipv4, 32),
            Some(Translated::Other(first, prefix)) => Self::around(first, prefix),
        }
    }

    /// The client that a key written as this network means, if it means one.
    pub(crate) fn as_client(&self, ipv6_prefix: u8) -> Option<Self> {
        let client = Self::of_client_at(self.first, ipv6_prefix);
        let is_within_6to4_site = self.first.0 >> 112 == 0x2002 && self.prefix >= 48;
        (client == *self || is_within_6to4_site).then_some(client)
    }

    #[inline(always)]
    fn around(address: Address, prefix: u8) -> Self {
        let prefix = prefix.min(address.width());
        let mask = u128::MAX.unbounded_shl((address.width() - prefix).into());
        let first = Address(address.0 & mask);
        Self { first, prefix }
    }

    #[inline(always)]
    pub(crate) fn first(&self) -> Address {
        self.first
    }

    pub(crate) fn prefix(&self) -> u8 {
        self.prefix
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.contains(other.first.ip()) || other.contains(self.first.ip())
    }
}

/// The key is the network's first address, which is what a rule counts a client under. So a limiter
/// that is given [`Network::of_client`] shares a client's usage with a rule of the same name.
impl Key for Network {
    #[inline]
    fn write_to(&self, sink: &mut impl KeySink) {
        sink.address(self.first.0);
    }
}

impl From<IpAddr> for Network {
    fn from(address: IpAddr) -> Self {
        Self::around(address.into(), 128)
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
        let most = if address.is_ipv4() { 32 } else { 128 };
        let Some(prefix) = u8::try_from(prefix).ok().filter(|&prefix| prefix <= most) else {
            return Err(Error::invalid(format!(
                "the prefix of {text:?} is longer than the address, which has {most} bits"
            )));
        };
        let is_mapped = address != address.to_canonical();
        Ok(match prefix.checked_sub(96) {
            Some(prefix) if is_mapped => Self::around(address.into(), prefix),
            // Wider than IPv4's part of IPv6, so it is a network of IPv6.
            None if is_mapped => {
                Self::around(Address(Address::from(address).0 >> 33 << 33), prefix)
            }
            _ => Self::around(address.into(), prefix),
        })
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.prefix == self.first.width() {
            write!(f, "{}", self.first)
        } else {
            write!(f, "{}/{}", self.first, self.prefix)
        }
    }
}

/// Values filed by network. A search costs one probe per prefix length in use.
#[derive(Clone, Debug, Default)]
pub(crate) struct NetworkMap<T> {
    /// Each prefix length in use, after the width of its family.
    lengths: Vec<(u8, u8)>,
    values: HashMap<Network, T>,
}

impl<T: Default> NetworkMap<T> {
    pub(crate) fn entry(&mut self, network: Network) -> &mut T {
        let length = (network.first.width(), network.prefix);
        if !self.lengths.contains(&length) {
            self.lengths.push(length);
        }
        self.values.entry(network).or_default()
    }

    pub(crate) fn get(&self, network: &Network) -> Option<&T> {
        self.values.get(network)
    }

    /// The values of the networks that contain `address`.
    #[inline]
    pub(crate) fn covering(&self, address: Address) -> impl Iterator<Item = &T> {
        self.lengths
            .iter()
            .filter(move |(width, _)| *width == address.width())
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
    #[inline(always)]
    pub(crate) fn contains(&self, address: Address) -> bool {
        !self.list.is_empty() && seldom(move || self.map.covering(address).next().is_some())
    }

    /// As [`contains`](Self::contains), but an IPv4 client is found however it arrives. That is for
    /// limiting it: trust and exemption go only to addresses as they are listed.
    #[inline]
    pub(crate) fn matches_client(&self, client: Address) -> bool {
        let Some(ipv4) = ipv4_behind(client) else {
            return self.contains(client);
        };
        // `::/0` is for IPv6 clients. Beside a rule for `0.0.0.0/0`, it must not take these too.
        let lengths = self
            .map
            .lengths
            .iter()
            .filter(|it| it.0 == 128 && it.1 >= 16);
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
