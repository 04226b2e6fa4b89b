//! Certificates: ours, kept current, and those that vouch for an upstream or a client.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use arc_swap::ArcSwap;
use rustls::crypto::CryptoProvider;
use rustls::server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use spillgate::pem::{certificates, private_key, trusting};
use tokio_rustls::TlsAcceptor;

use super::reload::WatchedFiles;

pub const HTTP_1: &[u8] = b"http/1.1";
pub const HTTP_2: &[u8] = b"h2";
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// Where our certificate chain and its key are.
pub struct IdentityFiles {
    chain: PathBuf,
    key: PathBuf,
    /// The two flags that named them.
    flags: [&'static str; 2],
}

#[derive(Debug)]
struct Identity(ArcSwap<CertifiedKey>);

impl ResolvesServerCert for Identity {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.load_full())
    }
}

/// Accepts clients with the certificate in `files`, whatever it is at the time. With
/// `client_authorities`, only clients that those vouch for.
pub fn acceptor(
    files: IdentityFiles,
    protocols: &[&[u8]],
    client_authorities: Option<&Path>,
) -> anyhow::Result<TlsAcceptor> {
    let verifier = match client_authorities {
        Some(path) => {
            let roots = client_roots(path)?.into();
            WebPkiClientVerifier::builder_with_provider(roots, provider()).build()?
        }
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let paths = vec![files.chain.clone(), files.key.clone()];
    let watched = WatchedFiles::new(move || paths.clone());
    let identity = Arc::new(Identity(files.load()?.into()));
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(identity.clone());
    config.alpn_protocols = protocols.iter().map(|name| name.to_vec()).collect();
    // Unlike the default cache, tickets let any number of clients resume.
    config.ticketer = rustls::crypto::ring::Ticketer::new()?;
    thread::Builder::new()
        .name("spillgate-certificate".into())
        .spawn(move || files.follow(watched, &identity))?;
    Ok(Arc::new(config).into())
}

/// Trusts the certificates in `authorities`, or else the system's.
pub fn client_config(authorities: Option<&Path>) -> anyhow::Result<ClientConfig> {
    let read =
        |path: &Path| certificates(path).context(format!("--upstream-ca {}", path.display()));
    let config = trusting(authorities.map(read).transpose()?).context("--upstream-ca")?;
    Ok(config.with_no_client_auth())
}

fn client_roots(path: &Path) -> anyhow::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    let context = || format!("--grpc-client-ca {}", path.display());
    for certificate in certificates(path).with_context(context)? {
        roots.add(certificate).with_context(context)?;
    }
    Ok(roots)
}

#[allow(
    deprecated,
    reason = "ring has no post-quantum key exchange, but is far lighter to build"
)]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

impl IdentityFiles {
    /// From two `flags`, which must be given together or not at all.
    pub fn new(
        chain: &Option<PathBuf>,
        key: &Option<PathBuf>,
        flags: [&'static str; 2],
    ) -> anyhow::Result<Option<Self>> {
        match (chain.clone(), key.clone()) {
            (Some(chain), Some(key)) => Ok(Some(Self { chain, key, flags })),
            (None, None) => Ok(None),
            _ => bail!(
                "{} go together; they may name the same file",
                flags.join(" and ")
            ),
        }
    }

    fn load(&self) -> anyhow::Result<Arc<CertifiedKey>> {
        let (chain_name, key_name) = (self.chain.display(), self.key.display());
        let [chain_flag, key_flag] = self.flags;
        let chain = certificates(&self.chain).context(format!("{chain_flag} {chain_name}"))?;
        let key = private_key(&self.key).context(format!("{key_flag} {key_name}"))?;
        let identity = CertifiedKey::from_der(chain, key, &provider());
        identity.map(Arc::new).map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => {
                anyhow!("{key_name} is not the key of the first certificate in {chain_name}")
            }
            other => anyhow!("cannot use {chain_name} with {key_name}: {other}"),
        })
    }

    fn follow(&self, mut watched: WatchedFiles, identity: &Identity) {
        loop {
            thread::sleep(LOOK_EVERY);
            let Some(loaded) = watched.read_if_due(false, || self.load()) else {
                continue;
            };
            crate::monitor::events::CERTIFICATE_RELOADS.record(loaded.is_ok());
            match loaded {
                Ok(new) => {
                    identity.0.store(new);
                    tracing::info!("serving the new certificate");
                }
                Err(error) => tracing::warn!("keeping the old certificate: {error:#}"),
            }
        }
    }
}
