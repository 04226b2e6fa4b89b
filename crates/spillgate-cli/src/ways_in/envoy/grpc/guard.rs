//! Who may use the gRPC port.

use std::io;
use std::net::SocketAddr;

use anyhow::ensure;
use http::HeaderMap;
use rustls::client::verify_server_name;
use rustls::pki_types::ServerName;
use rustls::server::ParsedCertificate;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::call::{Failure, UNAUTHENTICATED};
use crate::runtime::listener::Socket;
use crate::runtime::tls::{self, IdentityFiles};
use crate::settings::{EnvoySettings, Settings, Token};
use crate::ways_in::access::{Access, check_token};

/// The port's address, and what a caller must show.
pub struct Guard {
    pub(super) address: SocketAddr,
    pub(super) tls: Option<Tls>,
    token: Option<Token>,
    is_mutual: bool,
}

pub(super) struct Tls {
    acceptor: TlsAcceptor,
    client_name: Option<ServerName<'static>>,
}

impl Guard {
    /// `None` if there is to be no port. Fails if it would be open to the network by accident.
    pub fn new(all: &Settings) -> anyhow::Result<Option<Self>> {
        let settings = &all.envoy;
        let identity = identity(settings)?;
        let Some(address) = settings.grpc else {
            return Ok(None);
        };
        let authorities = settings.grpc_client_ca.as_deref();
        if authorities.is_none() {
            Access::check_exposure(address, &all.api)?;
        }
        let acceptor = identity.map(|files| tls::acceptor(files, &[tls::HTTP_2], authorities));
        Ok(Some(Self {
            address,
            tls: acceptor.transpose()?.map(|acceptor| Tls {
                acceptor,
                client_name: settings.grpc_client_name.clone(),
            }),
            token: all.api.token.clone(),
            is_mutual: authorities.is_some(),
        }))
    }

    pub(super) fn scheme(&self) -> &'static str {
        if self.tls.is_some() { "grpcs" } else { "grpc" }
    }

    /// For the line that announces the port.
    pub(super) fn note(&self) -> &'static str {
        match (self.token.is_some(), self.is_mutual) {
            (true, true) => " (needs a client certificate and the token)",
            (true, false) => " (needs the token, in Envoy's `initial_metadata`)",
            (false, true) => " (needs a client certificate)",
            (false, false) if self.address.ip().is_loopback() => "",
            (false, false) => " (open to whoever can connect)",
        }
    }

    pub(super) fn admit(&self, metadata: &HeaderMap) -> Result<(), Failure> {
        let Some(token) = &self.token else {
            return Ok(());
        };
        check_token(token, metadata).map_err(|problem| {
            let advice = "Envoy takes it in the `initial_metadata` of its `grpc_service`";
            Failure::new(UNAUTHENTICATED, format!("{}; {advice}", problem.detail))
        })
    }
}

fn identity(settings: &EnvoySettings) -> anyhow::Result<Option<IdentityFiles>> {
    const FLAGS: [&str; 2] = ["--grpc-tls-cert", "--grpc-tls-key"];
    let identity = IdentityFiles::new(&settings.grpc_tls_cert, &settings.grpc_tls_key, FLAGS)?;
    let chain = [
        ("--grpc", settings.grpc.is_some()),
        (FLAGS[0], identity.is_some()),
        ("--grpc-client-ca", settings.grpc_client_ca.is_some()),
        ("--grpc-client-name", settings.grpc_client_name.is_some()),
    ];
    // Each flag needs the one before it.
    for ((needed, is_there), (flag, is_given)) in chain.into_iter().zip(&chain[1..]) {
        ensure!(!is_given || is_there, "{flag} needs {needed}");
    }
    Ok(identity)
}

impl Tls {
    /// `None` if the peer only connected and left, as a port check does.
    pub async fn accept(&self, socket: Socket) -> Result<Option<TlsStream<Socket>>, String> {
        let stream = match self.acceptor.accept(socket).await {
            Ok(stream) => stream,
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                return Err(format!("TLS failed: {error}"));
            }
            Err(_) => return Ok(None),
        };
        if let Some(name) = &self.client_name {
            let chain = stream.get_ref().1.peer_certificates().unwrap_or_default();
            let own = chain
                .first()
                .and_then(|it| ParsedCertificate::try_from(it).ok());
            if own.is_none_or(|own| verify_server_name(&own, name).is_err()) {
                return Err(format!("its certificate is not for {}", name.to_str()));
            }
        }
        Ok(Some(stream))
    }
}
