//! Keys: who or what a limit is kept for. You need this module only to make a key of your own type.

use std::borrow::Cow;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;

/// Who or what a limit is kept for: text, bytes, an integer, an address, `()`, or a tuple of keys.
///
/// A key is a list of parts. A number or address is the same part as its text, so `42` and `"42"`
/// are one key, as they must be for a program and the HTTP API to agree. Stores keep a digest of
/// the parts, never the key.
///
/// A `SocketAddr` counts as its IP address alone, so that a new connection gets no new quota. With
/// the feature `policy`, an `http::HeaderValue` is the same key as its text.
///
/// To use your own type, pass its parts on:
///
/// ```
/// use spillgate::key::{Key, KeySink};
///
/// struct UserId(u64);
///
/// impl Key for UserId {
///     fn write_to(&self, sink: &mut impl KeySink) {
///         self.0.write_to(sink);
///     }
/// }
/// ```
pub trait Key {
    /// Hands each part of the key to `sink`, in order.
    fn write_to(&self, sink: &mut impl KeySink);
}

/// Takes in the parts of a [`Key`]. Only the stores implement it.
pub trait KeySink: sealed::Sink {}

impl<S: sealed::Sink> KeySink for S {}

pub(crate) mod sealed {
    /// Every part has one form: text that spells a number or an address arrives as that.
    pub trait Sink {
        fn number(&mut self, number: u64);
        /// IPv4 addresses are in their IPv6-mapped form.
        fn address(&mut self, address: u128);
        fn bytes(&mut self, bytes: &[u8]);
    }
}

/// A key whose number of parts is known only at run time. It equals the tuple of the same parts.
#[derive(Clone, Copy, Debug)]
pub struct Parts<'a, K>(pub &'a [K]);

impl<K: Key> Key for Parts<'_, K> {
    #[inline]
    fn write_to(&self, sink: &mut impl KeySink) {
        self.0.iter().for_each(|part| part.write_to(sink));
    }
}

impl Key for [u8] {
    #[inline(always)]
    fn write_to(&self, sink: &mut impl KeySink) {
        if may_spell_value(self) {
            match spelled_value(self) {
                Some(Value::Number(number)) => return sink.number(number),
                Some(Value::Address(address)) => return address.write_to(sink),
                None => {}
            }
        }
        sink.bytes(self);
    }
}

enum Value {
    Number(u64),
    Address(IpAddr),
}

/// Rules out most text by its first bytes, with a branch that random tokens do not mislead.
#[inline(always)]
fn may_spell_value(text: &[u8]) -> bool {
    const ONES: u64 = u64::MAX / 255;
    let Some(head) = text.first_chunk().map(|head| u64::from_le_bytes(*head)) else {
        return true;
    };
    // Digits and dots have 001 as their top bits. IPv6 has a colon within five bytes.
    let no_letters = head & (ONES * 0xe0) == ONES * 0x20;
    let colons_zeroed = head ^ (ONES * u64::from(b':'));
    let colons = colons_zeroed.wrapping_sub(ONES) & !colons_zeroed & (ONES * 0x80);
    no_letters | (colons << 24 != 0)
}

fn spelled_value(text: &[u8]) -> Option<Value> {
    const LONGEST_ADDRESS: usize = 45;
    if text.len() > LONGEST_ADDRESS {
        return None;
    }
    let digits = text.iter().take_while(|byte| byte.is_ascii_digit()).count();
    match text.get(digits) {
        None => decimal(text).map(Value::Number),
        Some(b'.') => dotted_quad(text).map(|address| Value::Address(address.into())),
        Some(_) => {
            let first_group = text
                .iter()
                .take_while(|byte| byte.is_ascii_hexdigit())
                .count();
            text.get(first_group).filter(|byte| **byte == b':')?;
            str::from_utf8(text)
                .ok()?
                .parse()
                .ok()
                .map(|address| Value::Address(IpAddr::V6(address)))
        }
    }
}

/// Only a number's own spelling: `007` is text.
#[inline]
fn decimal(text: &[u8]) -> Option<u64> {
    if matches!(text, [] | [b'0', _, ..]) {
        return None;
    }
    text.iter().try_fold(0u64, |number, byte| {
        let digit = char::from(*byte).to_digit(10)?;
        number.checked_mul(10)?.checked_add(digit.into())
    })
}

/// As the standard parser, in a third of the time and straight from bytes.
fn dotted_quad(text: &[u8]) -> Option<Ipv4Addr> {
    let mut fields = text.split(|byte| *byte == b'.');
    let mut octet = || u8::try_from(decimal(fields.next()?)?).ok();
    let address = Ipv4Addr::new(octet()?, octet()?, octet()?, octet()?);
    fields.next().is_none().then_some(address)
}

/// The bits of an IPv4 address mapped into IPv6, as in `::ffff:192.0.2.1`.
#[inline(always)]
pub(crate) fn mapped(address: Ipv4Addr) -> u128 {
    0xffff << 32 | u128::from(address.to_bits())
}

macro_rules! integer_keys {
    ($($integer:ty)*) => {$(
        impl Key for $integer {
            #[inline(always)]
            fn write_to(&self, sink: &mut impl KeySink) {
                match TryInto::<u64>::try_into(*self).ok() {
                    Some(number) => sink.number(number),
                    None => sink.bytes(itoa::Buffer::new().format(*self).as_bytes()),
                }
            }
        }
    )*};
}

integer_keys!(u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize);

macro_rules! keys {
    ($($(<$($generic:ident),*>)? for $type:ty => |$key:pat_param, $sink:pat_param| $write:expr;)*) => {$(
        impl$(<$($generic: Key + ?Sized),*>)? Key for $type {
            #[inline(always)]
            fn write_to(&self, $sink: &mut impl KeySink) {
                let $key = self;
                $write
            }
        }
    )*};
}

keys! {
    for () => |_, _| ();
    for str => |text, sink| text.as_bytes().write_to(sink);
    for String => |text, sink| text.as_bytes().write_to(sink);
    for Cow<'_, str> => |text, sink| text.as_bytes().write_to(sink);
    for Vec<u8> => |bytes, sink| bytes[..].write_to(sink);
    for Ipv4Addr => |address, sink| sink.address(mapped(*address));
    for Ipv6Addr => |address, sink| sink.address(address.to_bits());
    for IpAddr => |address, sink| match address {
        IpAddr::V4(address) => address.write_to(sink),
        IpAddr::V6(address) => address.write_to(sink),
    };
    // A client gets a new port with each connection, and so would get a new quota.
    for SocketAddr => |address, sink| address.ip().write_to(sink);
    <K> for &K => |key, sink| K::write_to(key, sink);
    <K> for Box<K> => |key, sink| K::write_to(key, sink);
    <K> for Rc<K> => |key, sink| K::write_to(key, sink);
    <K> for Arc<K> => |key, sink| K::write_to(key, sink);
}

#[cfg(feature = "policy")]
keys! {
    for http::HeaderValue => |value, sink| value.as_bytes().write_to(sink);
}

impl<const N: usize> Key for [u8; N] {
    #[inline(always)]
    fn write_to(&self, sink: &mut impl KeySink) {
        self[..].write_to(sink);
    }
}

macro_rules! tuple_keys {
    ($(($($part:ident $index:tt),*))*) => {$(
        impl<$($part: Key),*> Key for ($($part,)*) {
            #[inline(always)]
            fn write_to(&self, sink: &mut impl KeySink) {
                $(self.$index.write_to(sink);)*
            }
        }
    )*};
}

tuple_keys!((A 0) (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4));
