//! Whether to believe a server's certificate, and in plain words why not.

use std::sync::Arc;
use std::{error, fmt, io};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WantsClientCert, verify_server_cert_signed_by_trust_anchor};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    AlertDescription, CertificateError, ClientConfig, ConfigBuilder, DigitallySignedStruct,
    RootCertStore, SignatureScheme,
};
use tokio_rustls::rustls;

use crate::Error;

/// rustls gives these two faults only by name.
const IS_A_CA: &str = "CaUsedAsEndEntity";
const IS_VERSION_1: &str = "UnsupportedCertVersion";

/// A client that trusts the certificates `given`, as CAs or as the server's own. With none given,
/// it trusts the system's CAs.
pub fn trusting(
    given: Option<Vec<CertificateDer<'static>>>,
) -> Result<ConfigBuilder<ClientConfig, WantsClientCert>, Error> {
    let mut roots = RootCertStore::empty();
    let system = || rustls_native_certs::load_native_certs().certs;
    roots.add_parsable_certificates(given.clone().unwrap_or_else(system));
    if roots.is_empty() {
        return Err(Error::invalid(match given {
            Some(_) => "none of its certificates can be read",
            None => "none is given, and this system has no CA certificates",
        }));
    }
    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, but is far lighter to build"
    )]
    let provider = crypto::ring::default_provider();
    let trust = Trust {
        roots,
        pinned: given.unwrap_or_default(),
        algorithms: provider.signature_verification_algorithms,
    };
    Ok(ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .map_err(|error| Error::invalid(error.to_string()))?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(trust)))
}

#[derive(Debug)]
struct Trust {
    roots: RootCertStore,
    /// A server that shows one of these, byte for byte, needs nobody to vouch for it.
    pinned: Vec<CertificateDer<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        use CertificateError::{NotValidForNameContext, Other, UnknownIssuer};
        use rustls::Error::InvalidCertificate;

        let parsed = ParsedCertificate::try_from(shown)?;
        let verify = |roots, chain| {
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                roots,
                chain,
                now,
                self.algorithms.all,
            )
        };
        let named = rustls::client::verify_server_name(&parsed, name);
        if !self.pinned.contains(shown) {
            return (verify(&self.roots, chain).and(named))
                .map(|()| ServerCertVerified::assertion());
        }
        // Either fault is found only after the dates have passed their check. `openssl req -x509`
        // marks what it makes as a CA.
        match verify(&RootCertStore::empty(), &[]) {
            Err(InvalidCertificate(UnknownIssuer)) => {}
            Err(InvalidCertificate(Other(fault))) if fault.to_string() == IS_A_CA => {}
            other => other?,
        }
        match named {
            // By default it lists no host either. Only the holder of its key can show it.
            Err(InvalidCertificate(NotValidForNameContext { presented, .. }))
                if presented.is_empty() => {}
            other => other?,
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, shown, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, shown, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// One side will not accept the other's certificate, or its lack of one.
#[derive(Debug)]
pub struct Refusal {
    words: String,
    /// The server's certificate is sound, but for another name.
    pub(crate) is_wrong_name: bool,
}

impl Refusal {
    /// `None` if a connection's error is about something else.
    pub fn of(error: &io::Error) -> Option<Self> {
        use AlertDescription::{
            BadCertificate, CertificateExpired, CertificateRequired, UnknownCA,
        };
        use rustls::Error::{AlertReceived, InvalidCertificate};

        let cause = error.get_ref()?.downcast_ref()?;
        let words = match cause {
            InvalidCertificate(fault) => format!("its certificate {}", describe(fault)),
            AlertReceived(CertificateRequired) => "it wants a client certificate".into(),
            AlertReceived(CertificateExpired) => "it says our certificate has expired".into(),
            AlertReceived(UnknownCA) => "it does not trust the CA of our certificate".into(),
            AlertReceived(BadCertificate) => "it refuses our certificate".into(),
            _ => return None,
        };
        let is_wrong_name = matches!(
            cause,
            InvalidCertificate(CertificateError::NotValidForNameContext { .. })
        );
        Some(Self {
            words,
            is_wrong_name,
        })
    }
}

/// What follows "its certificate".
fn describe(fault: &CertificateError) -> String {
    use CertificateError::*;

    let between = |a: &UnixTime, b: &UnixTime| match a.as_secs().abs_diff(b.as_secs()) {
        seconds @ ..7200 => format!("{seconds} seconds"),
        seconds @ ..172_800 => format!("{} hours", seconds / 3600),
        seconds => format!("{} days", seconds / 86_400),
    };
    const GIVE: &str = "give its CA's certificate, or this one itself, as the CA file";
    match fault {
        UnknownIssuer => format!("is not signed by a trusted CA: {GIVE}"),
        Other(fault) if fault.to_string() == IS_A_CA => {
            "is self-signed or a CA's, and is not in the CA file: add it there".into()
        }
        Other(fault) if fault.to_string() == IS_VERSION_1 => {
            "is of the old X.509 version 1: make it again with a subjectAltName".into()
        }
        ExpiredContext { time, not_after } => {
            format!("or its CA's expired {} ago", between(time, not_after))
        }
        NotValidYetContext { time, not_before } => format!(
            "is not valid for another {}: check this machine's clock",
            between(time, not_before)
        ),
        NotValidForNameContext {
            expected,
            presented,
        } => {
            // Each comes as `DnsName("host")` or `IpAddress(address)`.
            let names = presented.iter().filter_map(|it| it.split_once('('));
            let names = Vec::from_iter(names.map(|(_, name)| name.trim_matches(['"', ')'])));
            let listed = match names.is_empty() {
                true => "no host".into(),
                false => names.join(", "),
            };
            let expected = expected.to_str();
            format!("is not valid for name {expected}: its subjectAltName lists {listed}")
        }
        BadSignature => format!(
            "has a wrong signature, as when the CA was made again under the same name, or the \
             server lacks its key: {GIVE}"
        ),
        InvalidPurposeContext { .. } => {
            "is not for servers: its extendedKeyUsage lacks serverAuth".into()
        }
        UnsupportedSignatureAlgorithmContext { .. }
        | UnsupportedSignatureAlgorithmForPublicKeyContext { .. } => {
            "uses a signature or a key that is too weak or not supported: use SHA-256, with P-256 \
             or RSA of 2048 bits"
                .into()
        }
        BadEncoding | Expired => "is damaged".into(),
        Other(fault) => format!("or its chain breaks a rule of X.509 ({fault})"),
        other => format!("cannot be used ({other})"),
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.words)
    }
}

impl error::Error for Refusal {}
