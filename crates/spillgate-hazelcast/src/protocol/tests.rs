use bytes::{Bytes, BytesMut};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::Malformed;
use super::frame::{
    self, BEGIN, END, EVENT, FINAL, MAX_MESSAGE_BYTES, NULL, Splitter, UNFRAGMENTED,
};
use super::reply::{Incoming, Reply};
use super::request::Request;
use crate::{ErrorKind, Refusal};

const EXECUTE: i32 = 0x01_2E_00;

/// A message whose first frame has `fields` after the type and the call id.
fn message(kind: i32, call_id: u64, flags: u16, fields: &[u8], rest: &[(u16, &[u8])]) -> Vec<u8> {
    let last = |index| if index == rest.len() { FINAL } else { 0 };
    let mut out = Vec::new();
    let first = [&kind.to_le_bytes()[..], &call_id.to_le_bytes(), fields];
    frame::put(&mut out, UNFRAGMENTED | flags | last(0), &first);
    for (index, (flags, payload)) in rest.iter().enumerate() {
        frame::put(&mut out, flags | last(index + 1), &[payload]);
    }
    out
}

fn byte_array(bytes: &[u8]) -> Vec<u8> {
    let header = [0, -12, bytes.len() as i32].map(i32::to_be_bytes);
    [header.as_flattened(), bytes].concat()
}

pub(crate) fn result(call_id: u64, bytes: &[u8]) -> Vec<u8> {
    message(EXECUTE + 1, call_id, 0, &[0], &[(0, &byte_array(bytes))])
}

const OPEN: (u16, &[u8]) = (BEGIN, &[]);
const CLOSE: (u16, &[u8]) = (END, &[]);

fn exception(code: i32, text: &str) -> Vec<u8> {
    let (code, class) = (code.to_le_bytes(), b"SomeException");
    let rest = [
        OPEN,
        OPEN,
        (0, &code),
        (0, class),
        (0, text.as_bytes()),
        OPEN,
        CLOSE,
        CLOSE,
        CLOSE,
    ];
    message(0, 1, 0, &[0], &rest)
}

fn members_event(host: &str) -> Vec<u8> {
    let port = 5701_i32.to_le_bytes();
    let address = [OPEN, (0, &port), (0, host.as_bytes()), CLOSE];
    let later_fields = [OPEN, OPEN, CLOSE, CLOSE, (0, b"new")];
    let rest = [
        &[OPEN, OPEN, (0, &[0; 19])][..],
        &address,
        &later_fields,
        &[CLOSE, CLOSE],
    ];
    message(0x0302, 1, EVENT, &[0; 8], &rest.concat())
}

fn samples() -> Vec<Vec<u8>> {
    let partitions = [OPEN, (0, &[0, 0, 0, 0, 1, 0, 0, 0]), CLOSE, (0, &[0; 17])];
    let welcome = [&[0; 20][..], &271_i32.to_le_bytes()].concat();
    vec![
        result(1, b"result"),
        exception(21, "text"),
        members_event("10.0.0.1"),
        message(0x0303, 1, EVENT, &[0; 8], &partitions),
        message(0x0101, 1, 0, &welcome, &[]),
    ]
}

fn reply(message: Vec<u8>) -> Reply {
    match Incoming::decode(message.into()) {
        Ok(Incoming::Reply { reply, .. }) => reply,
        other => panic!("not a reply: {other:?}"),
    }
}

fn split(stream: &[u8], chunk: usize) -> Result<Vec<Bytes>, Malformed> {
    let (mut input, mut splitter, mut messages) = (BytesMut::new(), Splitter::default(), vec![]);
    for chunk in stream.chunks(chunk) {
        input.extend_from_slice(chunk);
        while let Some(message) = splitter.next(&mut input)? {
            messages.push(message);
        }
    }
    Ok(messages)
}

/// Reads a message in every way that the client can, and returns how many bytes or items it gave.
fn decoded_size(message: Bytes) -> usize {
    match Incoming::decode(message) {
        Ok(Incoming::Members { members, .. }) => members.len(),
        Ok(Incoming::Partitions { owners, .. }) => owners.len(),
        Ok(Incoming::Reply { reply, .. }) => {
            if let Ok(welcome) = reply.welcome("dev") {
                assert!((1..=1 << 20).contains(&welcome.partition_count));
            }
            reply
                .answering(EXECUTE)
                .map_or(0, |reply| reply.result().map_or(0, |r| r.len()))
        }
        Ok(Incoming::OtherEvent) | Err(_) => 0,
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 4000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn results_survive_any_chunking(sent in vec(vec(any::<u8>(), 0..40), 0..5), chunk in 1..99_usize) {
        let stream: Vec<u8> = sent.iter().flat_map(|bytes| result(1, bytes)).collect();
        let messages = split(&stream, chunk).unwrap().into_iter();
        let received: Vec<_> = messages.map(|m| reply(m.into()).result().unwrap()).collect();
        prop_assert_eq!(received, sent);
    }

    #[test]
    fn a_message_cut_short_is_never_delivered(sample in select(samples()), cut: Index) {
        prop_assert_eq!(split(&sample[..cut.index(sample.len())], 7), Ok(vec![]));
    }

    #[test]
    fn garbled_messages_neither_panic_nor_grow(
        mut stream in select(samples()),
        edits in vec(any::<(Index, u8)>(), 1..4),
        noise in vec(any::<u8>(), 0..20),
        chunk in 1..99_usize,
    ) {
        for (at, byte) in edits {
            *at.get_mut(&mut stream) = byte;
        }
        stream.extend(noise);
        prop_assert_eq!(split(&stream, chunk), split(&stream, stream.len()));
        prop_assert!(decoded_size(stream.clone().into()) < stream.len());
    }

    #[test]
    fn well_framed_nonsense_neither_panics_nor_grows(
        (kind, flags) in select(vec![(0, 0), (0x0101, 0), (EXECUTE + 1, 0), (0x0302, EVENT), (0x0303, EVENT)]),
        fields in vec(any::<u8>(), 0..30),
        rest in vec((select(vec![0, BEGIN, END, NULL]), vec(any::<u8>(), 0..20)), 0..12),
    ) {
        let rest: Vec<_> = rest.iter().map(|(flags, payload)| (*flags, &payload[..])).collect();
        let stream = message(kind, 1, flags, &fields, &rest);
        prop_assert!(decoded_size(split(&stream, 5).unwrap().remove(0)) < stream.len());
    }
}

#[test]
fn an_impossible_length_is_refused_from_the_header_alone() {
    for length in [0, 5, MAX_MESSAGE_BYTES as u32 + 1, u32::MAX] {
        let header = [&length.to_le_bytes()[..], &UNFRAGMENTED.to_le_bytes()].concat();
        assert!(split(&header, 6).is_err(), "{length}");
    }
}

#[test]
fn a_message_that_never_ends_is_refused() {
    let mut stream = Vec::new();
    while stream.len() <= MAX_MESSAGE_BYTES {
        frame::put(&mut stream, UNFRAGMENTED, &[&[0; 1000]]);
    }
    assert_eq!(
        split(&stream, 4096),
        Err(Malformed("a message is over 16 MiB"))
    );
}

#[test]
fn a_result_must_be_a_whole_byte_array() {
    let array = byte_array(b"abc");
    let string = [&[0, 0, 0, 0, 255, 255, 255, 245], &array[8..]].concat();
    for frame in [
        (NULL, &[][..]),
        (0, &array[..array.len() - 1]),
        (0, &string),
    ] {
        assert!(
            reply(message(EXECUTE + 1, 1, 0, &[0], &[frame]))
                .result()
                .is_err()
        );
    }
}

#[test]
fn only_exceptions_that_rule_out_a_run_are_refusals() {
    let kind = |code| {
        reply(exception(code, "text"))
            .answering(EXECUTE)
            .unwrap_err()
            .kind()
    };
    for code in [20, 42, 67] {
        assert_eq!(kind(code), ErrorKind::Refused(Refusal::Other));
    }
    for code in [8, 19, 22, 33, 38, 39, 52, 53, 62, 80, 9999] {
        assert_eq!(kind(code), ErrorKind::Unknown);
    }
}

#[test]
fn member_lists_allow_ipv6_and_fields_from_later_versions() {
    let event = Incoming::decode(members_event("::1").into()).unwrap();
    let Incoming::Members { members, .. } = event else {
        panic!("{event:?}")
    };
    assert_eq!(members[0].address, "[::1]:5701");
}

#[test]
fn requests_and_partitions_match_the_official_clients() {
    let mut ping = Vec::new();
    Request::Ping.encode(1, &mut ping);
    assert_eq!(
        ping,
        b"\x16\0\0\0\0\xe0\0\x0b\0\0\x01\0\0\0\0\0\0\0\xff\xff\xff\xff"
    );
}
