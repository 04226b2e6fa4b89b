//! The load: just enough HTTP/2 to keep calls in flight. A full client takes more CPU for a call
//! than the servers do, and would measure itself.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use foldhash::HashMap;
use prost::Message;

use super::METHOD;
use super::messages::{Code, Descriptor, Entry, Request};

const CONNECTIONS: usize = 4;
const STREAMS: usize = 16;
const KEYS: usize = 100_000;
const RUN_FOR: Duration = Duration::from_secs(1);

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;
const END_STREAM: u8 = 1;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;

/// As Envoy sends them.
const REQUEST_HEADERS: [(&str, &str); 10] = [
    (":method", "POST"),
    (":scheme", "http"),
    (":path", METHOD),
    (":authority", "spillgate"),
    ("te", "trailers"),
    ("grpc-timeout", "10S"),
    ("content-type", "application/grpc"),
    ("x-envoy-internal", "true"),
    ("x-forwarded-for", "192.0.2.1"),
    ("x-envoy-expected-rq-timeout-ms", "10000"),
];

/// Prints the number of calls, the seconds that they took, and the 99th percentile in microseconds.
pub fn load(address: SocketAddr, descriptors: usize) -> Result<()> {
    let messages = (0..KEYS).map(|key| {
        let user = ("user", &*format!("user-{key:015}"));
        message(&[&[user][..], &[("route", "/api/items"), user]][..descriptors])
    });
    let mut calls = call(address, &Vec::from_iter(messages))?;
    let count = calls.latencies.len();
    ensure!(calls.admitted == count, "some calls were not admitted");
    calls.latencies.sort_unstable();
    let tail = calls.latencies[count * 99 / 100];
    println!("{count} {} {}", calls.seconds, tail.as_micros());
    Ok(())
}

/// What came of a run.
pub struct Calls {
    pub latencies: Vec<Duration>,
    pub admitted: usize,
    pub seconds: f64,
}

/// Sends messages, drawn at random, for a second.
pub fn call(address: SocketAddr, messages: &[Vec<u8>]) -> Result<Calls> {
    let start = Instant::now();
    let each: Result<(Vec<_>, Vec<_>)> = thread::scope(|scope| {
        let threads = [(); CONNECTIONS].map(|()| scope.spawn(|| converse(address, messages)));
        threads
            .into_iter()
            .map(|it| it.join().expect("a load thread panicked"))
            .collect()
    });
    let seconds = start.elapsed().as_secs_f64();
    let (latencies, admitted) = each?;
    Ok(Calls {
        latencies: latencies.concat(),
        admitted: admitted.into_iter().sum(),
        seconds,
    })
}

/// A call in the domain `bench`, with the keys and values of each descriptor.
pub fn message(descriptors: &[&[(&str, &str)]]) -> Vec<u8> {
    let entry = |&(key, value): &(&str, &str)| Entry {
        key: key.to_owned().into(),
        value: value.to_owned().into(),
    };
    let descriptors = descriptors.iter().map(|entries| Descriptor {
        entries: entries.iter().map(entry).collect(),
        ..Descriptor::default()
    });
    let request = Request {
        domain: "bench".into(),
        descriptors: descriptors.collect(),
        hits_addend: 0,
    };
    let body = request.encode_to_vec();
    [&[0][..], &(body.len() as u32).to_be_bytes(), &body].concat()
}

fn frame(out: &mut Vec<u8>, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
    out.extend_from_slice(&(payload.len() as u32).to_be_bytes()[1..]);
    out.extend([kind, flags]);
    out.extend(stream.to_be_bytes());
    out.extend_from_slice(payload);
}

/// The first call's headers, which fill HPACK's table, and those of the rest, which refer to it.
fn header_blocks() -> (Vec<u8>, Vec<u8>) {
    let mut first = Vec::new();
    for (name, value) in REQUEST_HEADERS {
        first.push(0x40);
        for text in [name, value] {
            first.push(text.len() as u8);
            first.extend(text.bytes());
        }
    }
    let places = (0..REQUEST_HEADERS.len() as u8).rev();
    (first, places.map(|place| 0x80 | (62 + place)).collect())
}

/// Keeps one connection busy, and returns how long each call took and how many were admitted.
fn converse(address: SocketAddr, messages: &[Vec<u8>]) -> Result<(Vec<Duration>, usize)> {
    let mut socket = TcpStream::connect(address)?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(Duration::from_secs(10)))?;
    let mut out = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec();
    frame(&mut out, SETTINGS, 0, 0, &[]);
    // More than a run's answers. Both servers renew our own window as they read.
    frame(&mut out, WINDOW_UPDATE, 0, 0, &(1u32 << 30).to_be_bytes());

    let (first, later) = header_blocks();
    let (mut sent_at, mut latencies) = (HashMap::default(), Vec::new());
    let (mut decided, mut admitted) = (0, 0);
    let (mut buffer, mut filled, mut stream) = (vec![0; 1 << 16], 0, 1);
    let start = Instant::now();
    loop {
        let now = Instant::now();
        while sent_at.len() < STREAMS && now - start < RUN_FOR {
            let headers = if stream == 1 { &first } else { &later };
            frame(&mut out, HEADERS, END_HEADERS, stream, headers);
            frame(
                &mut out,
                DATA,
                END_STREAM,
                stream,
                &messages[fastrand::usize(..messages.len())],
            );
            sent_at.insert(stream, now);
            stream += 2;
        }
        if sent_at.is_empty() {
            ensure!(decided == latencies.len(), "some calls got an error");
            return Ok((latencies, admitted));
        }
        socket.write_all(&out)?;
        out.clear();
        match socket.read(&mut buffer[filled..])? {
            0 => bail!("the server closed the connection"),
            count => filled += count,
        }

        let (mut rest, now) = (&buffer[..filled], Instant::now());
        while let Some((&[a, b, c, kind, flags, id @ ..], after)) = rest.split_first_chunk::<9>()
            && let Some((payload, after)) =
                after.split_at_checked(u32::from_be_bytes([0, a, b, c]) as usize)
        {
            match kind {
                // After gRPC's prefix comes field 1, the overall code.
                DATA if !payload.is_empty() => {
                    admitted += usize::from(payload.get(5..7) == Some(&[8, Code::Ok as u8]));
                    decided += 1;
                }
                HEADERS if flags & END_STREAM != 0 => {
                    latencies.extend(
                        sent_at
                            .remove(&u32::from_be_bytes(id))
                            .map(|sent| now - sent),
                    );
                }
                SETTINGS if flags & ACK == 0 => frame(&mut out, SETTINGS, ACK, 0, &[]),
                RST_STREAM | GOAWAY => bail!("the server broke off: {payload:?}"),
                _ => {}
            }
            rest = after;
        }
        let used = filled - rest.len();
        buffer.copy_within(used..filled, 0);
        filled -= used;
    }
}
