//! What a real member cannot be made to do on cue, played over an in-memory pipe on paused time.

use std::sync::Arc;

use tokio::io::{DuplexStream, duplex, split};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use super::*;
use crate::protocol::tests::result;

const PING_BYTES: usize = 22;

fn connect(pipe_bytes: usize) -> (Arc<Connection>, DuplexStream, JoinHandle<Error>) {
    let (ours, member) = duplex(pipe_bytes);
    let connection = Arc::new(Connection::new("member:5701"));
    let (running, (reader, writer)) = (connection.clone(), split(ours));
    (
        connection,
        member,
        tokio::spawn(async move { running.run(reader, writer, drop).await }),
    )
}

#[tokio::test(start_paused = true)]
async fn replies_in_any_order_reach_their_callers() {
    let (connection, mut member, _) = connect(1024);
    let [first, abandoned, third] = [(); 3].map(|()| connection.send(Request::Ping).unwrap());
    drop(abandoned);
    let replies = [
        result(3, b"three"),
        result(2, b"two"),
        result(9, b"stray"),
        result(1, b"one"),
    ];
    member.write_all(&replies.concat()).await.unwrap();
    assert_eq!(first.await.unwrap().unwrap().result().unwrap(), "one");
    assert_eq!(third.await.unwrap().unwrap().result().unwrap(), "three");
}

#[tokio::test(start_paused = true)]
async fn only_calls_that_reached_the_socket_have_an_unknown_outcome() {
    let (connection, mut member, _) = connect(1);
    let sent = connection.send(Request::Ping).unwrap();
    member.read_u8().await.unwrap();
    let queued = connection.send(Request::Ping).unwrap();
    drop(member);
    assert_eq!(sent.await.unwrap().unwrap_err().kind(), ErrorKind::Unknown);
    assert_eq!(queued.await.unwrap().unwrap_err().kind(), ErrorKind::NotRun);
    assert_eq!(
        connection.call(Request::Ping).await.unwrap_err().kind(),
        ErrorKind::NotRun
    );
}

#[tokio::test(start_paused = true)]
async fn a_garbled_reply_closes_the_connection() {
    let (connection, mut member, _) = connect(1024);
    let call = connection.send(Request::Ping).unwrap();
    member
        .write_all(b"HTTP/1.1 400 Bad Request\r\n")
        .await
        .unwrap();
    let error = call.await.unwrap().unwrap_err();
    assert!(
        error
            .to_string()
            .contains("member:5701: not a valid Hazelcast reply"),
        "{error}"
    );
    assert!(connection.is_closed());
}

#[tokio::test(start_paused = true)]
async fn heartbeats_keep_an_idle_connection_until_the_member_falls_silent() {
    let (connection, mut member, ended) = connect(1024);
    let early = timeout(3 * HEARTBEAT, member.read_u8()).await;
    assert!(early.is_err(), "pinged before the member spoke");
    member.write_all(&result(0, b"")).await.unwrap();
    member.read_exact(&mut [0; PREAMBLE.len()]).await.unwrap();
    for call_id in 1..=3 * u64::from(MAX_MISSED_HEARTBEATS) {
        member.read_exact(&mut [0; PING_BYTES]).await.unwrap();
        member.write_all(&result(call_id, b"")).await.unwrap();
    }
    assert!(!connection.is_closed());
    let silent_since = Instant::now();
    assert_eq!(
        ended.await.unwrap().to_string(),
        "lost Hazelcast member member:5701: silent for 10s"
    );
    assert_eq!(silent_since.elapsed().as_secs(), 10);
}

#[tokio::test(start_paused = true)]
async fn a_stalled_member_ties_up_a_bounded_number_of_calls() {
    let (connection, _member, _) = connect(1);
    for _ in 0..MAX_CALLS_IN_FLIGHT {
        connection.send(Request::Ping).unwrap();
    }
    assert_eq!(
        connection.send(Request::Ping).unwrap_err().kind(),
        ErrorKind::NotRun
    );
}

#[tokio::test(start_paused = true)]
async fn cancelling_the_io_answers_waiting_calls() {
    let (connection, _member, io) = connect(1024);
    let call = connection.send(Request::Ping).unwrap();
    sleep(HEARTBEAT / 2).await;
    io.abort();
    assert_eq!(call.await.unwrap().unwrap_err().kind(), ErrorKind::Unknown);
}
