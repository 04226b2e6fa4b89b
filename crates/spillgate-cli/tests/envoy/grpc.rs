//! The gRPC port, frame by frame.

use std::io::Write;
use std::net::TcpStream;

use bytes::{Buf, Bytes};
use h2::client::{ResponseFuture, SendRequest};
use h2::{RecvStream, SendStream};
use prost::Message;
use prost_types::FileDescriptorProto;

use crate::messages::{self, Code, Descriptor, Entry, Response};
use crate::support::*;

const LIMITS: &str = "- { key: user, <100, name: each, algorithm: sliding-log> }";
const SHOULD_RATE_LIMIT: &str = "envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
const CHECK: &str = "grpc.health.v1.Health/Check";

#[derive(Clone)]
struct Channel {
    sender: SendRequest<Bytes>,
    token: Option<&'static str>,
}

/// The messages of a call, or its status and message.
type Outcome = Result<Vec<Bytes>, (u16, String)>;

impl Channel {
    async fn to(server: &Server) -> Self {
        let socket = tokio::net::TcpStream::connect(server.address_of(GRPC)).await;
        let mut builder = h2::client::Builder::new();
        let handshake = builder
            .initial_connection_window_size(1 << 20)
            .handshake(socket.unwrap());
        let (sender, connection) = handshake.await.unwrap();
        tokio::spawn(connection);
        Self {
            sender,
            token: None,
        }
    }

    async fn open(&self, method: &str) -> (ResponseFuture, SendStream<Bytes>) {
        let mut request = http::Request::post(format!("http://spillgate/{method}"))
            .header("content-type", "application/grpc");
        if let Some(token) = self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let mut sender = self.sender.clone().ready().await.unwrap();
        sender
            .send_request(request.body(()).unwrap(), false)
            .unwrap()
    }

    /// Sends each piece in a frame of its own.
    async fn call(&self, method: &str, pieces: impl IntoIterator<Item = &[u8]>) -> Outcome {
        let (response, mut body) = self.open(method).await;
        // The server may have answered already.
        for piece in pieces {
            let _ = body.send_data(Bytes::copy_from_slice(piece), false);
        }
        let _ = body.send_data(Bytes::new(), true);
        outcome(response).await
    }

    async fn unary<M: Message + Default>(&self, method: &str, request: &impl Message) -> M {
        let replies = self
            .call(method, [&*framed(&request.encode_to_vec())])
            .await;
        M::decode(replies.unwrap().remove(0)).unwrap()
    }

    async fn remaining(&self, value: &[u8]) -> u32 {
        let response: Response = self.unary(SHOULD_RATE_LIMIT, &request(value)).await;
        response.statuses[0].limit_remaining
    }
}

async fn outcome(response: ResponseFuture) -> Outcome {
    let (head, body) = response.await.unwrap().into_parts();
    assert_eq!(head.headers["content-type"], "application/grpc");
    if let Some(status) = head.headers.get("grpc-status") {
        let message = head.headers["grpc-message"].to_str().unwrap();
        return Err((status.to_str().unwrap().parse().unwrap(), message.into()));
    }
    Ok(replies(body).await)
}

async fn replies(mut body: RecvStream) -> Vec<Bytes> {
    let mut all = Vec::new();
    while let Some(data) = body.data().await {
        all.extend(data.unwrap());
    }
    assert_eq!(body.trailers().await.unwrap().unwrap()["grpc-status"], "0");
    let (mut all, mut messages) = (Bytes::from(all), Vec::new());
    while !all.is_empty() {
        let length = all.get_uint(5) as usize;
        messages.push(all.split_to(length));
    }
    messages
}

fn framed(message: &[u8]) -> Vec<u8> {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat()
}

fn request(value: &[u8]) -> messages::Request {
    let entries = vec![Entry {
        key: "user".into(),
        value: value.to_vec().into(),
    }];
    messages::Request {
        domain: "d".into(),
        descriptors: vec![Descriptor {
            entries,
            ..Descriptor::default()
        }],
        hits_addend: 0,
    }
}

#[tokio::test]
async fn calls_are_counted_and_timed() {
    let server = serve(LIMITS, &[]);
    assert_eq!(Channel::to(&server).await.remaining(b"a").await, 99);
    let metrics = server.get("/metrics").body;
    for line in [
        r#"spillgate_decisions_total{rule="envoy/d/each",outcome="allowed"} 1"#,
        r#"spillgate_decision_duration_seconds_count{way="envoy_grpc"} 1"#,
    ] {
        assert!(metrics.lines().any(|it| it == line), "{metrics}");
    }
}

/// Spelled out, since the other tests share their message types with the server.
#[tokio::test]
async fn the_bytes_on_the_wire_are_envoys() {
    let server = serve(LIMITS, &[]);
    let channel = Channel::to(&server).await;
    let request = framed(
        &[
            &b"\x0a\x01d\x18\x03"[..],
            b"\x12\x0b\x0a\x09\x0a\x04user\x12\x01a",
            // Gives back 1 of nothing, then a field that we do not know.
            b"\x12\x11\x0a\x09\x0a\x04user\x12\x01b\x1a\x02\x08\x01\x20\x01\x78\x01",
        ]
        .concat(),
    );
    let limit = b"\x08\x01\x12\x0a\x08\x64\x10\x06\x1a\x04each";
    let expected = [
        &b"\x08\x01\x12\x17"[..],
        limit,
        b"\x18\x61\x22\x05\x08\x80\xe7\x84\x0f\x12\x12",
        limit,
        b"\x18\x64\x22\x00",
    ];
    let replies = channel.call(SHOULD_RATE_LIMIT, request.chunks(1)).await;
    assert_eq!(replies.unwrap(), [expected.concat()]);
}

#[tokio::test]
async fn concurrent_calls_on_one_connection_get_exactly_the_limit() {
    let server = serve(LIMITS, &[]);
    let channel = Channel::to(&server).await;
    let mut calls = tokio::task::JoinSet::new();
    for _ in 0..300 {
        let channel = channel.clone();
        calls.spawn(async move {
            channel
                .unary::<Response>(SHOULD_RATE_LIMIT, &request(b"a"))
                .await
        });
    }
    let all = calls.join_all().await;
    assert_eq!(
        all.iter()
            .filter(|it| it.overall_code() == Code::Ok)
            .count(),
        100
    );
}

#[tokio::test]
async fn a_value_that_is_long_or_not_text_is_limited_like_any_other() {
    let server = serve(LIMITS, &[]);
    let channel = Channel::to(&server).await;
    for value in [&b"\xff\xfe"[..], &[b'x'; 1_000_000]] {
        for left in (95..100).rev() {
            assert_eq!(channel.remaining(value).await, left);
        }
    }
}

#[tokio::test]
async fn a_malformed_call_gets_an_error_and_charges_nothing() {
    let mut server = serve(LIMITS, &[]);
    let channel = Channel::to(&server).await;
    let message = request(b"a").encode_to_vec();
    let good = framed(&message);
    for (bytes, code, cause) in [
        (framed(&[&message[..], b"\x12\x09"].concat()), 3, "decode"),
        (good[..good.len() - 1].to_vec(), 3, "cut short"),
        (good.repeat(2), 3, "exactly one message"),
        (Vec::new(), 3, "exactly one message"),
        (framed(b""), 3, "no domain"),
        ([&[1], &good[1..]].concat(), 12, "compressed"),
        (vec![0, 0, 0x10, 0, 1], 8, "larger than 1024 KiB"),
    ] {
        let (status, text) = channel
            .call(SHOULD_RATE_LIMIT, [&*bytes])
            .await
            .unwrap_err();
        assert!(
            status == code && text.contains(cause),
            "{cause}: {status} {text}"
        );
    }
    let old = SHOULD_RATE_LIMIT.replace("v3", "v2");
    assert_eq!(channel.call(&old, [&*good]).await.unwrap_err().0, 12);
    assert_eq!(channel.remaining(b"a").await, 99);
    server.process.await_output("refused a gRPC call", 1);
}

#[tokio::test]
async fn a_call_that_never_ends_is_ended() {
    let server = serve(LIMITS, &["--client-timeout", "1s"]);
    let (response, mut body) = Channel::to(&server).await.open(SHOULD_RATE_LIMIT).await;
    body.send_data(framed(&request(b"a").encode_to_vec()).into(), false)
        .unwrap();
    assert_eq!(outcome(response).await.unwrap_err().0, 4);
    assert_eq!(ask(&server, "user=a:0"), "200 ok:100/100");
}

#[test]
fn a_caller_without_http_2_is_reported() {
    let mut server = serve(LIMITS, &[]);
    let mut socket = TcpStream::connect(server.address_of(GRPC)).unwrap();
    socket.write_all(&Request::post("/").to_bytes()).unwrap();
    server.process.await_output("http2_protocol_options", 1);
}

#[tokio::test]
async fn a_decision_needs_the_token_and_health_does_not() {
    let mut server = serve(LIMITS, &["--token", "sesame"]);
    let mut channel = Channel::to(&server).await;
    let good = framed(&request(b"a").encode_to_vec());
    for token in [Some("hunter2"), None] {
        channel.token = token;
        assert_eq!(
            channel
                .call(SHOULD_RATE_LIMIT, [&*good])
                .await
                .unwrap_err()
                .0,
            16
        );
    }
    assert_eq!(channel.unary::<i32>(CHECK, &String::new()).await, 1);
    channel.token = Some("sesame");
    assert_eq!(channel.remaining(b"a").await, 99);
    server.process.await_output("the token is wrong", 1);
    assert!(!server.process.output().contains("hunter2"));
}

#[tokio::test]
async fn health_is_reported_until_shutdown_and_does_not_hold_it_up() {
    let mut server = serve(LIMITS, &["--drain-timeout", "1h"]);
    let channel = Channel::to(&server).await;
    assert_eq!(
        channel.unary::<i32>(CHECK, &"ratelimit".to_owned()).await,
        1
    );
    assert_eq!(
        channel
            .call(CHECK, [&*framed(b"\x0a\x01x")])
            .await
            .unwrap_err()
            .0,
        5
    );

    let (response, mut body) = channel.open("grpc.health.v1.Health/Watch").await;
    body.send_data(framed(b"").into(), true).unwrap();
    let statuses = response.await.unwrap().into_body();
    server.process.signal("TERM");
    assert_eq!(replies(statuses).await, [&b"\x08\x01"[..], b"\x08\x02"]);
    let exit = tokio::task::spawn_blocking(move || server.process.await_exit());
    assert!(exit.await.unwrap().success());
}

#[derive(Message)]
struct Reflected {
    #[prost(message, optional, tag = "4")]
    files: Option<Files>,
    #[prost(message, optional, tag = "6")]
    services: Option<Services>,
    #[prost(message, optional, tag = "7")]
    error: Option<i32>,
}

#[derive(Message)]
struct Files {
    #[prost(message, repeated, tag = "1")]
    all: Vec<FileDescriptorProto>,
}

#[derive(Message)]
struct Services {
    #[prost(message, repeated, tag = "1")]
    names: Vec<String>,
}

#[tokio::test]
async fn reflection_describes_each_service_with_every_type_that_it_uses() {
    let server = serve(LIMITS, &[]);
    let channel = Channel::to(&server).await;
    for version in ["v1", "v1alpha"] {
        let method = format!("grpc.reflection.{version}.ServerReflection/ServerReflectionInfo");
        let questions = [framed(b"\x3a\x00"), framed(b"\x22\x01x")];
        let replies = channel.call(&method, [&*questions.concat()]).await.unwrap();
        let [listed, unknown] = [0, 1].map(|at| Reflected::decode(&*replies[at]).unwrap());
        assert_eq!(unknown.error, Some(5));
        let services = listed.services.unwrap().names;
        assert_eq!(
            services,
            [SHOULD_RATE_LIMIT, CHECK].map(|it| it.split('/').next().unwrap())
        );

        for service in services {
            let question = framed(&[&[0x22, service.len() as u8], service.as_bytes()].concat());
            let replies = channel.call(&method, [&*question]).await.unwrap();
            let files = Reflected::decode(&*replies[0]).unwrap().files.unwrap().all;
            let method = &files[0].service[0].method[0];
            let (mut declared, mut used) =
                (Vec::new(), vec![method.input_type(), method.output_type()]);
            for file in &files {
                for message in &file.message_type {
                    let name = format!(".{}.{}", file.package(), message.name());
                    declared.extend(
                        message
                            .enum_type
                            .iter()
                            .map(|it| format!("{name}.{}", it.name())),
                    );
                    declared.push(name);
                    used.extend(
                        message
                            .field
                            .iter()
                            .filter_map(|it| it.type_name.as_deref()),
                    );
                }
            }
            used.retain(|name| !declared.iter().any(|it| it == name));
            assert!(used.is_empty(), "{used:?} are not declared");
        }
    }
}

#[tokio::test]
async fn a_caller_that_takes_no_answers_gives_way_and_others_are_served() {
    let server = serve(LIMITS, &["--max-memory", "16MiB", "--client-timeout", "1h"]);
    let call = Bytes::from(framed(&request(b"deaf").encode_to_vec()));
    let (mut unread, mut connections) = (Vec::new(), tokio::task::JoinSet::new());
    for _ in 0..20 {
        let socket = tokio::net::TcpStream::connect(server.address_of(GRPC)).await;
        let mut builder = h2::client::Builder::new();
        let handshake = builder.initial_window_size(0).handshake(socket.unwrap());
        let (sender, connection) = handshake.await.unwrap();
        connections.spawn(connection);
        let token = None;
        let deaf = Channel { sender, token };
        for _ in 0..1000 {
            let (response, mut body) = deaf.open(SHOULD_RATE_LIMIT).await;
            body.send_data(call.clone(), true).unwrap();
            unread.push(response);
        }
    }
    let closed = tokio::time::timeout(PATIENCE, connections.join_next()).await;
    assert!(closed.is_ok(), "20 MiB of answers were kept");
    assert_eq!(Channel::to(&server).await.remaining(b"honest").await, 99);
}

#[tokio::test]
async fn methods_that_need_no_token_take_only_small_messages() {
    let server = serve(LIMITS, &[]);
    let name = framed(&"x".repeat(5000).encode_to_vec());
    let outcome = Channel::to(&server).await.call(CHECK, [&*name]).await;
    assert_eq!(outcome.unwrap_err().0, 8);
}
