//! A tonic service that answers OK to everything, put together as tonic's generated code does it.

use std::convert::Infallible;
use std::future::ready;
use std::net::SocketAddr;

use anyhow::Result;
use tonic::body::Body;
use tonic::server::Grpc;
use tonic_prost::ProstCodec;
use tower::service_fn;

use super::METHOD;
use super::messages::{Code, Request, Response};

pub fn serve(address: SocketAddr) -> Result<()> {
    let service = service_fn(|request: http::Request<Body>| async {
        assert_eq!(request.uri().path(), METHOD);
        let method = service_fn(|_: tonic::Request<Request>| {
            ready(Ok(tonic::Response::new(Response {
                overall_code: Code::Ok.into(),
                ..Response::default()
            })))
        });
        let mut grpc = Grpc::new(ProstCodec::<Response, Request>::default());
        Ok::<_, Infallible>(grpc.unary(method, request).await)
    });
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let serving = tonic::transport::Server::builder().serve(address, service);
    Ok(runtime.enable_all().build()?.block_on(serving)?)
}
