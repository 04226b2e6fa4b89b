//! The layer in real axum, hyper and tonic servers, over loopback.

use std::convert::Infallible;
use std::net::SocketAddr;

use axum::Router;
use axum::routing::get;
use http::Response;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use spillgate::http::RateLimitLayer;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tonic::Code;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Endpoint, Server};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower::{Layer, service_fn};

use crate::support::*;

async fn set_up() -> (Site, RateLimitLayer, TcpListener, SocketAddr) {
    let site = Site::with_rule("limit = '2/min'");
    let layer = RateLimitLayer::from(site.gate.clone());
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (site, layer, listener, address)
}

/// Each request comes from a new port.
async fn assert_third_is_rejected(site: &Site, address: SocketAddr) {
    let mut answers = [const { String::new() }; 3];
    for answer in &mut answers {
        let mut stream = TcpStream::connect(address).await.unwrap();
        let request = b"GET / HTTP/1.1\r\nhost: a.test\r\nconnection: close\r\n\r\n";
        stream.write_all(request).await.unwrap();
        stream.read_to_string(answer).await.unwrap();
    }
    assert_has(&answers[0], "ratelimit: \"r\";a=1;");
    assert_has(&answers[1], "content-length: 5\r\n");
    assert!(answers[1].starts_with("HTTP/1.1 200") && answers[1].ends_with("hello"));
    for part in [
        "HTTP/1.1 429",
        "retry-after: 60\r\n",
        "content-length: ",
        "[\"r\"]}",
    ] {
        assert_has(&answers[2], part);
    }
    assert_eq!(site.remaining("r", "127.0.0.1"), 0);
}

#[tokio::test]
async fn axum() {
    let (site, layer, listener, address) = set_up().await;
    let app = Router::new().route("/", get(async || "hello")).layer(layer);
    let app = app.into_make_service_with_connect_info::<SocketAddr>();
    tokio::spawn(axum::serve(listener, app).into_future());
    assert_third_is_rejected(&site, address).await;
}

#[tokio::test]
async fn hyper() {
    let (site, layer, listener, address) = set_up().await;
    tokio::spawn(async move {
        loop {
            let (stream, peer) = listener.accept().await.unwrap();
            let hello =
                service_fn(|_| async { Ok::<_, Infallible>(Response::new("hello".to_owned())) });
            let service = TowerToHyperService::new(layer.for_peer(peer.ip()).layer(hello));
            let http = hyper::server::conn::http1::Builder::new();
            tokio::spawn(http.serve_connection(TokioIo::new(stream), service));
        }
    });
    assert_third_is_rejected(&site, address).await;
}

#[tokio::test]
async fn tonic() {
    let (site, layer, listener, address) = set_up().await;
    let (_reporter, health) = tonic_health::server::health_reporter();
    let server = Server::builder().layer(layer).add_service(health);
    tokio::spawn(server.serve_with_incoming(TcpIncoming::from(listener)));

    let endpoint = Endpoint::from_shared(format!("http://{address}")).unwrap();
    let mut client = HealthClient::new(endpoint.connect().await.unwrap());
    for _ in 0..2 {
        let reply = client.check(HealthCheckRequest::default()).await.unwrap();
        assert!(reply.metadata().contains_key("ratelimit"));
    }
    let status = client
        .check(HealthCheckRequest::default())
        .await
        .unwrap_err();
    assert_eq!(status.code(), Code::ResourceExhausted);
    assert_has(status.message(), "The rate limit is used up");
    assert_eq!(
        status.metadata().get("grpc-retry-pushback-ms").unwrap(),
        "60000"
    );
    assert_eq!(status.metadata().get("retry-after").unwrap(), "60");
    assert_eq!(site.remaining("r", "127.0.0.1"), 0);
}
