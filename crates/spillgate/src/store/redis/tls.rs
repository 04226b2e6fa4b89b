//! TLS to Redis.

use std::io;
use std::path::Path;
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};

use super::url::TlsFiles;
use crate::{Error, pem};

#[derive(Clone)]
pub(super) struct Tls(TlsConnector);

impl Tls {
    pub fn new(files: &TlsFiles) -> Result<Self, Error> {
        let given = files.ca.as_deref().map(certificates).transpose()?;
        let config = pem::trusting(given).map_err(|cause| {
            Error::invalid(format!("the Redis URL needs a usable ?ca=FILE: {cause}"))
        })?;
        let unusable = |error| Error::invalid(format!("cannot set up TLS to Redis: {error}"));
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

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    pem::certificates(path).map_err(|cause| unreadable("certificates", path, &cause))
}

fn unreadable(what: &str, path: &Path, cause: &Error) -> Error {
    let path = path.display();
    Error::invalid(format!("cannot read {what} from {path}: {cause}"))
}
