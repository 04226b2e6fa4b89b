//! TLS to Redis. The provider is named here, so the program need not install one.

use std::io;
use std::path::Path;
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};
use tokio_rustls::rustls::{self, AlertDescription, CertificateError, ClientConfig, RootCertStore};

use super::url::TlsFiles;
use crate::{Error, pem};

#[derive(Clone)]
pub(super) struct Tls(TlsConnector);

impl Tls {
    pub fn new(files: &TlsFiles) -> Result<Self, Error> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &files.ca {
            Some(path) => certificates(path)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        if roots.is_empty() {
            return Err(Error::invalid(
                "no CA certificate to check Redis against: install the system's, or add ?ca=FILE to the URL",
            ));
        }
        let unusable = |error| Error::invalid(format!("cannot set up TLS to Redis: {error}"));
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but is far lighter to build"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let config = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(unusable)?
            .with_root_certificates(roots);
        let config = match (&files.cert, &files.key) {
            (None, None) => config.with_no_client_auth(),
            (Some(cert), key) => {
                let path = key.as_ref().unwrap_or(cert);
                let key = pem::private_key(path)
                    .map_err(|error| unreadable("a private key", path, &error))?;
                (config.with_client_auth_cert(certificates(cert)?, key)).map_err(unusable)?
            }
            (None, Some(_)) => return Err(Error::invalid("the Redis URL has a key but no cert")),
        };
        Ok(Self(Arc::new(config).into()))
    }

    pub async fn connect(&self, host: &str, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        self.0.connect(name, stream).await
    }
}

fn cause(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

/// Whether the server's certificate is sound, but for another name.
pub(super) fn is_wrong_name(error: &io::Error) -> bool {
    use CertificateError::{NotValidForName, NotValidForNameContext};
    matches!(
        cause(error),
        Some(rustls::Error::InvalidCertificate(
            NotValidForName | NotValidForNameContext { .. }
        ))
    )
}

/// Whether one side will not accept the other's certificate, or its lack of one.
pub(super) fn is_refusal(error: &io::Error) -> bool {
    use AlertDescription::{BadCertificate, CertificateExpired, CertificateRequired, UnknownCA};
    matches!(
        cause(error),
        Some(
            rustls::Error::InvalidCertificate(_)
                | rustls::Error::AlertReceived(
                    BadCertificate | CertificateExpired | CertificateRequired | UnknownCA
                )
        )
    )
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    pem::certificates(path).map_err(|cause| unreadable("certificates", path, &cause))
}

fn unreadable(what: &str, path: &Path, cause: &Error) -> Error {
    let path = path.display();
    Error::invalid(format!("cannot read {what} from {path}: {cause}"))
}
