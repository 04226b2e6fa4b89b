//! HTTP/2 on either side.

use bytes::Bytes;
use h2::client::{ResponseFuture, SendRequest};
use h2::server::SendResponse;
use h2::{Reason, RecvStream};
use http::{HeaderMap, Response};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use crate::support::*;

pub async fn connect(proxy: &Proxy) -> SendRequest<Bytes> {
    let stream = TcpStream::connect(proxy.address).await.unwrap();
    let (sender, connection) = h2::client::handshake(stream).await.unwrap();
    tokio::spawn(connection);
    sender
}

pub fn get(sender: &SendRequest<Bytes>, path: &str) -> ResponseFuture {
    let request = http::Request::get(format!("http://a.test{path}")).body(());
    let sent = sender.clone().send_request(request.unwrap(), true);
    sent.unwrap().0
}

pub async fn text(body: &mut RecvStream) -> String {
    let mut text = Vec::new();
    while let Some(piece) = body.data().await {
        let piece = piece.unwrap();
        body.flow_control().release_capacity(piece.len()).unwrap();
        text.extend(piece);
    }
    String::from_utf8(text).unwrap()
}

/// A stream that reached the upstream, and the number of its connection.
type Arrival = (http::Request<RecvStream>, SendResponse<Bytes>, usize);

fn behind_http2(policy: &str) -> (Proxy, mpsc::UnboundedReceiver<Arrival>) {
    let upstream = Upstream::new();
    let proxy = Proxy::start(policy, &upstream.url("h2c"), &[]);
    let listener = TcpListener::from_std(upstream.0).unwrap();
    let (arrived, arrivals) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        for number in 0.. {
            let (stream, arrived) = (listener.accept().await.unwrap().0, arrived.clone());
            tokio::spawn(async move {
                let mut connection = h2::server::handshake(stream).await.unwrap();
                while let Some(Ok((request, respond))) = connection.accept().await {
                    let _ = arrived.send((request, respond, number));
                }
            });
        }
    });
    (proxy, arrivals)
}

#[test]
fn an_http2_request_becomes_a_proper_http1_request() {
    let (proxy, upstream) = set_up(&[]);
    block_on(async {
        let request = http::Request::post("http://a.test/x?y")
            .header("cookie", "a=1")
            .header("cookie", "b=2");
        let sent = (connect(&proxy).await).send_request(request.body(()).unwrap(), false);
        let (response, mut body) = sent.unwrap();
        body.send_data("hi".into(), true).unwrap();
        let service = spawn_blocking(move || {
            let mut service = upstream.accept();
            let seen = Seen::read(&mut service);
            assert_eq!(seen.line, "POST /x?y HTTP/1.1");
            assert_eq!(seen.header("host"), "a.test");
            assert_eq!(seen.header("cookie"), "a=1; b=2");
            assert_eq!(service.read_chunk().unwrap(), b"hi");
            assert_eq!(service.read_chunk(), None);
            service.write(format!("{CHUNKED}2\r\nok\r\n0\r\n\r\n"));
        });
        service.await.unwrap();
        assert_eq!(text(response.await.unwrap().body_mut()).await, "ok");
    });
}

#[test]
fn grpc_keeps_its_trailers_and_is_rejected_in_its_own_terms() {
    block_on(async {
        let (proxy, mut arrivals) = behind_http2("rule = [{ name = 'r', limit = '1/day' }]");
        let mut sender = connect(&proxy).await;
        let call = http::Request::post("http://a.test/pkg.Service/Method")
            .header("content-type", "application/grpc")
            .header("te", "trailers");
        let call = call.body(()).unwrap();
        let (response, mut body) = sender.send_request(call.clone(), false).unwrap();
        body.send_data("ask".into(), true).unwrap();

        let (mut request, mut respond, _) = arrivals.recv().await.unwrap();
        assert_eq!(request.uri(), call.uri());
        assert_eq!(request.headers()["te"], "trailers");
        assert_eq!(text(request.body_mut()).await, "ask");
        let mut answer = respond.send_response(Response::new(()), false).unwrap();
        answer.send_data("tell".into(), false).unwrap();
        let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
        answer.send_trailers(trailers.clone()).unwrap();

        let mut body = response.await.unwrap().into_body();
        assert_eq!(text(&mut body).await, "tell");
        assert_eq!(body.trailers().await.unwrap(), Some(trailers));

        let rejected = sender.send_request(call, true).unwrap().0.await.unwrap();
        assert_eq!(rejected.headers()["grpc-status"], "8");
    });
}

#[test]
fn requests_share_connections_and_do_not_queue_behind_a_full_one() {
    block_on(async {
        let (proxy, mut arrivals) = behind_http2(GENEROUS);
        let senders = [connect(&proxy).await, connect(&proxy).await];
        let _waiting: Vec<_> = (0..150).map(|n| get(&senders[n % 2], "/")).collect();
        let mut open = Vec::new();
        while open.len() < 150 {
            open.push(arrivals.recv().await.unwrap());
        }
        assert_eq!(open.iter().map(|(_, _, number)| *number).max(), Some(1));
    });
}

#[test]
fn a_post_is_sent_again_only_if_the_upstream_refused_it() {
    block_on(async {
        let (proxy, mut arrivals) = behind_http2(GENEROUS);
        let mut client = proxy.begin(&Request::post("/").body("pay"));
        for reason in [Reason::REFUSED_STREAM, Reason::INTERNAL_ERROR] {
            let (mut request, mut respond, _) = arrivals.recv().await.unwrap();
            assert_eq!(text(request.body_mut()).await, "pay");
            respond.send_reset(reason);
        }
        let reply = spawn_blocking(move || client.read_reply()).await.unwrap();
        reply.assert_problem(502, "no valid response");
        assert!(arrivals.is_empty());
    });
}

#[test]
fn a_stream_that_is_never_read_frees_the_upstream() {
    let (proxy, upstream) = set_up(&["--client-timeout", "1s"]);
    block_on(async {
        let sender = connect(&proxy).await;
        let _unread = get(&sender, "/");
        let service =
            spawn_blocking(move || crate::clients::flood_until_dropped(upstream.accept()));
        service.await.unwrap();
    });
}

#[test]
fn streams_do_not_multiply_what_one_address_can_hold() {
    let (proxy, upstream) = set_up(&["--max-connections", "10"]);
    block_on(async {
        let sender = connect(&proxy).await;
        let _held: Vec<_> = (0..5).map(|_| get(&sender, "/")).collect();
        assert_eq!(get(&sender, "/").await.unwrap().status(), 503);
        let _services: Vec<_> = (0..5).map(|_| upstream.accept()).collect();
        let mut other = Client::connect_from("127.0.0.2", proxy.address);
        pass(&mut other, &upstream, Request::get("/").to_bytes());
    });
}

#[test]
fn our_answer_to_head_has_no_body() {
    let (address, _reserved) = reserve_port();
    let proxy = Proxy::start(GENEROUS, &format!("h2c://{address}"), &[]);
    block_on(async {
        let request = http::Request::head("http://a.test/").body(()).unwrap();
        let sent = connect(&proxy).await.send_request(request, true);
        let mut response = sent.unwrap().0.await.unwrap();
        assert_eq!(response.status(), 502);
        assert_eq!(text(response.body_mut()).await, "");
    });
}
