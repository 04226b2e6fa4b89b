//! Which keys are the same key.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use spillgate::Algorithm::FixedWindow;
use spillgate::{Key, Limiter, ManualClock, Parts};

use crate::limit;

fn same(a: impl Key, b: impl Key) -> bool {
    let limiter = Limiter::with_clock(limit(FixedWindow, "1/s"), &ManualClock::new());
    limiter.check(a).is_allowed() && !limiter.check(b).is_allowed()
}

#[test]
fn numbers_and_addresses_equal_their_text() {
    let mut random = fastrand::Rng::with_seed(1);
    for bits in 0..128 {
        let number = random.u128(..) >> bits;
        assert!(same(number, number.to_string()), "{number}");
        assert!(
            same(-(number as i64), (-(number as i64)).to_string()),
            "{number}"
        );
        let v4 = Ipv4Addr::from_bits(random.u32(..) & random.u32(..) & random.u32(..));
        assert!(same(v4, v4.to_string()), "{v4}");
        for v6 in [number, number << bits].map(Ipv6Addr::from_bits) {
            assert!(same(IpAddr::V6(v6), v6.to_string().to_uppercase()), "{v6}");
        }
    }
    assert!(same(u64::MAX, "18446744073709551615"));
    assert!(same("::ffff:c000:201", Ipv4Addr::new(192, 0, 2, 1)));
}

#[test]
fn a_new_connection_is_the_same_key() {
    let peer = |text: &str| text.parse::<SocketAddr>().unwrap();
    assert!(same(peer("192.0.2.1:50000"), peer("192.0.2.1:50001")));
    assert!(same(peer("[::ffff:192.0.2.1]:80"), "192.0.2.1"));
    assert!(!same(peer("192.0.2.1:80"), peer("192.0.2.2:80")));
}

#[test]
#[cfg(feature = "policy")]
fn a_header_value_equals_its_text() {
    let value = |bytes: &[u8]| http::HeaderValue::from_bytes(bytes).unwrap();
    assert!(same(value(b"alice"), "alice"));
    assert!(same(value(b"42"), 42));
    assert!(!same(value(b"\xfe"), value(b"\xff")));
}

#[test]
fn other_spellings_are_other_keys() {
    for text in [
        "042",
        "+42",
        "42 ",
        "42.0",
        "4_2",
        "0.0.0.42",
        "18446744073709551658",
    ] {
        assert!(!same(42, text), "{text}");
    }
    for text in [
        "1.2.3.04",
        "1.2.3.4.",
        "1.2.3",
        "1.2.3.260",
        "1.2.3.4:80",
        "1..2.3.4",
    ] {
        assert!(!same(Ipv4Addr::new(1, 2, 3, 4), text), "{text}");
    }
    assert!(!same(42, 42u64.to_le_bytes()));
    assert!(!same("Alice", "alice"));
}

#[test]
fn parts_keep_their_boundaries_and_order() {
    assert!(same(("a", 1), Parts(&["a", "1"])));
    assert!(same("a", Parts(&[b"a"])));
    assert!(!same(("a", "b"), ("b", "a")));
    assert!(!same(("a", ""), "a"));
    assert!(!same((), ""));
}
