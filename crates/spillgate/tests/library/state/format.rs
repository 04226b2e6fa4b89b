//! The bytes. What these tests pin has been released, so it must not be changed to suit the code.

use std::io::ErrorKind;
use std::time::Duration;

use spillgate::Algorithm::*;
use spillgate::{Limiter, ManualClock, MemoryStore};

use super::{HOUR, clock, every_kind_of_limit, load, remaining, saved, store_on};
use crate::limit;

const VERSION_1: &[u8] = include_bytes!("version-1.state");
const HEADER_BYTES: usize = 92;

/// The usage in `version-1.state`: every kind of limit, of key and of record.
fn history(store: &MemoryStore, clock: &ManualClock) {
    let slow = store.limiter("slow", limit(SlidingLog, "1/10min"));
    for limit in every_kind_of_limit() {
        let limiter = store.limiter("api", limit);
        let tenth = limit.capacity().div_ceil(10);
        let _ = limiter.charge("alice", 3 * tenth);
        let _ = limiter.charge(("bob", 42, "192.0.2.1"), tenth);
        for _ in 0..3 {
            clock.advance(Duration::from_millis(100));
            let _ = limiter.charge(
                "a key long enough for a hash's other path, ".repeat(3),
                tenth,
            );
            let both = [&limiter, &slow].map(|it| it.request("carol").max_wait(24 * HOUR));
            assert!(Limiter::check_all(&both).unwrap().is_allowed());
        }
    }
}

#[test]
fn a_file_of_version_1_opens() {
    let clock = clock();
    let expected = store_on(&clock);
    history(&expected, &clock);
    if std::env::var_os("SPILLGATE_WRITE_FIXTURE").is_some() {
        std::fs::write("tests/library/state/version-1.state", saved(&expected)).unwrap();
    }
    let (loaded, restored) = load(VERSION_1, &clock).unwrap();
    assert_eq!(restored.keys, expected.stats().keys);

    let answers = |store: &MemoryStore| {
        let limiters = every_kind_of_limit().into_iter();
        Vec::from_iter(limiters.map(|limit| {
            let limiter = store.limiter("api", limit);
            let long = "a key long enough for a hash's other path, ".repeat(3);
            let bob = limiter.peek(("bob", 42, "192.0.2.1"));
            (bob, ["alice", "carol", &long].map(|key| limiter.peek(key)))
        }))
    };
    for _ in 0..500 {
        assert_eq!(answers(&loaded), answers(&expected), "{:?}", clock.now());
        clock.advance(Duration::from_secs(31));
    }
}

fn sealed(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

/// Sound state, but for `change`, with a checksum to match.
pub fn altered(change: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut bytes = VERSION_1[..VERSION_1.len() - 4].to_vec();
    change(&mut bytes);
    sealed(bytes)
}

#[test]
fn the_bytes_are_as_documented() {
    let file = |saved_at: u64, records: &[u8]| {
        let mut bytes = b"spillgate state\n\x01\0\0\0".to_vec();
        bytes.extend((1..=64).map(|byte: u8| byte.wrapping_mul(167)));
        bytes.extend(saved_at.to_le_bytes());
        if !records.is_empty() {
            bytes.extend((records.len() as u64).to_le_bytes());
            bytes.extend(records);
        }
        bytes.extend([0; 8]);
        sealed(bytes)
    };
    #[rustfmt::skip]
    let cases: [(_, &[u8]); 2] = [
        (TokenBucket, &[
            1, 3, 5, 0xc0, 0x84, 0x3d, 5, 60, 0,        // a limit: 5 per 1,000,000 µs
            2, 95, 51, 34, 8, 12, 157, 202, 207,        // a meter, and its digest
            14, 1,                                      // charged 7 µs ago, under limit 1
            0x80, 0x89, 0x7a, 0, 0,                     // level 2,000,000, nothing held
        ]),
        (SlidingLog, &[
            1, 1, 5, 0xc0, 0x84, 0x3d, 5, 60, 0,
            3, 6, 125, 105, 114, 98, 142, 164, 68,      // a ledger
            14, 1,
            1, 0xc0, 0x84, 0x3d, 2,                     // one entry: 2 units, for 1,000,000 µs
        ]),
    ];
    for (algorithm, records) in cases {
        let clock = ManualClock::at(Duration::from_micros(1000));
        let (store, _) = load(&file(0, &[]), &clock).unwrap();
        let _ = (store.limiter("api", limit(algorithm, "5/s"))).charge("alice", 2);
        clock.advance(Duration::from_micros(7));
        assert_eq!(saved(&store), file(1007, records));

        let (store, _) = load(&file(1007, records), &clock).unwrap();
        let limiter = store.limiter("api", limit(algorithm, "5/s"));
        assert_eq!(remaining(&limiter, "alice"), 3);
    }
}

#[test]
fn a_buckets_marks_are_saved_in_version_2() {
    let clock = ManualClock::at(Duration::from_micros(1000));
    let store = store_on(&clock);
    let tokens = store.limiter("api", limit(TokenBucket, "5/s"));
    let _ = tokens.reserve("alice", 2);
    clock.advance(Duration::from_micros(7));
    let _ = (tokens.reserve("alice", 1), tokens.reserve("alice", 1));
    #[rustfmt::skip]
    let after_the_digest = [
        0, 0, 3, 5, 0xc0, 0x84, 0x3d, 5, 60, 0,     // charged just now, under its own limit
        0xdd, 0x91, 0xf4, 0x01, 0, 0,               // level 3,999,965, nothing held
        4, 2,                                       // two marks
        0xe8, 0x07, 0xdd, 0x88, 0x7a, 0, 1,         // at 1,000 µs: 1,999,965, for one estimate
        7, 0x80, 0x89, 0x7a, 0, 2,                  // 7 µs later: 2,000,000 more, for two
    ];
    let bytes = saved(&store);
    assert_eq!(bytes[16], 2);
    assert_eq!(bytes[HEADER_BYTES + 17..bytes.len() - 12], after_the_digest);
    assert_eq!(saved(&load(&bytes, &clock).unwrap().0), bytes);
}

#[test]
fn no_key_or_name_is_saved() {
    let contains = |text: &str| (VERSION_1.windows(text.len())).any(|part| part == text.as_bytes());
    assert!(contains("spillgate"));
    for text in ["alice", "carol", "192.0.2.1", "long enough", "slow"] {
        assert!(!contains(text), "{text}");
    }
}

#[test]
fn any_flipped_bit_cut_or_addition_is_damage() {
    let clock = clock();
    let refusal = |bytes: &[u8]| load(bytes, &clock).map(|_| ()).map_err(|it| it.kind());
    for index in 0..VERSION_1.len() {
        let mut flipped = VERSION_1.to_vec();
        flipped[index] ^= 1 << (index % 8);
        assert_eq!(refusal(&flipped), Err(ErrorKind::InvalidData), "{index}");
        assert_eq!(refusal(&VERSION_1[..index]), Err(ErrorKind::InvalidData));
    }
    let longer = [VERSION_1, b"\n"].concat();
    assert_eq!(refusal(&longer), Err(ErrorKind::InvalidData));
}

#[test]
fn a_newer_version_is_not_called_damage() {
    let error = load(&altered(|bytes| bytes[16] = 3), &clock()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(
        error.to_string().contains("format 3, of a newer"),
        "{error}"
    );
}

#[test]
fn nonsense_under_a_right_checksum_is_refused_or_harmless() {
    let (mut random, mut refused) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..1500 {
        let bytes = altered(|bytes| {
            let at = random.usize(HEADER_BYTES - 8..bytes.len());
            match random.bool() {
                true => bytes[at] = random.u8(..),
                false => _ = bytes.splice(at..at, vec![0xff; random.usize(1..10)]),
            }
        });
        let clock = clock();
        let Ok((store, _)) = load(&bytes, &clock) else {
            refused += 1;
            continue;
        };
        for limit in every_kind_of_limit() {
            let limiter = store.limiter("api", limit);
            let _ = ["alice", "carol"].map(|key| limiter.check(key));
        }
        clock.advance(HOUR);
        load(&saved(&store), &clock).unwrap();
    }
    assert!((1..1500).contains(&refused));
}
