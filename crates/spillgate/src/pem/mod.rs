//! PEM files, and whom they trust. Public only so that the server treats its own in the same way.
//!
//! The caller names the file. The parser's errors are never passed on, as they can quote a key.

mod trust;

use std::fs;
use std::path::Path;

use tokio_rustls::rustls::pki_types::pem::{self, PemObject};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

pub use self::trust::{Refusal, trusting};
use crate::Error;

pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&read(path)?).collect();
    match chain {
        Ok(chain) if chain.is_empty() => Err(Error::invalid("it holds no certificate in PEM form")),
        chain => chain.map_err(|_| Error::invalid("its PEM text is damaged")),
    }
}

pub fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>, Error> {
    PrivateKeyDer::from_pem_slice(&read(path)?).map_err(|error| {
        Error::invalid(match error {
            pem::Error::NoItemsFound => "it holds no unencrypted private key in PEM form",
            _ => "its PEM text is damaged or encrypted",
        })
    })
}

/// A byte-order mark or indentation, as pasting leaves them, would hide a section from the parser.
fn read(path: &Path) -> Result<Vec<u8>, Error> {
    let bytes = fs::read(path).map_err(|error| Error::invalid(error.to_string()))?;
    let text = str::from_utf8(&bytes).map_err(|_| Error::invalid("it is not PEM text in UTF-8"))?;
    let lines = text
        .lines()
        .map(|line| line.trim_matches('\u{feff}').trim());
    Ok(Vec::from_iter(lines).join("\n").into_bytes())
}
