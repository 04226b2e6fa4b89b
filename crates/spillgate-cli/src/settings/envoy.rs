//! The flags of Envoy's service, and what becomes of envoyproxy/ratelimit's own variables.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{bail, ensure};
use clap::Args;
use rustls::pki_types::ServerName;

use super::listen_address;

/// Upstream's switches that would change its answers, and that we do not have.
const UNSUPPORTED: [&str; 7] = [
    "QUOTA_MODE",
    "RESPONSE_DYNAMIC_METADATA",
    "LIMIT_REQUEST_HEADERS_ENABLED",
    "LIMIT_PER_UNIT_HEADERS_ENABLED",
    "USE_CALENDAR_MONTH_RATE_LIMIT",
    "USE_CALENDAR_YEAR_RATE_LIMIT",
    "REDIS_PERSECOND",
];

/// Envoy's rate limit service.
#[derive(Args)]
pub struct EnvoySettings {
    /// Address for Envoy's gRPC calls, such as 127.0.0.1:8081; keep it private
    #[arg(long, value_name = "ADDR", value_parser = listen_address)]
    pub grpc: Option<SocketAddr>,

    /// envoyproxy/ratelimit's YAML: a file or a folder; may be repeated; reloaded when it changes
    #[arg(long, value_name = "PATH")]
    pub envoy_config: Vec<PathBuf>,

    /// Let several files declare one domain
    #[arg(long)]
    envoy_merge_domains: bool,

    /// Count and report as usual, but tell Envoy to let every request pass
    #[arg(long)]
    envoy_shadow: bool,

    /// Have Envoy add RateLimit-Limit, -Remaining and -Reset, and Retry-After, to its responses
    #[arg(long)]
    envoy_headers: bool,

    /// Serve gRPC over TLS with this certificate chain (PEM); reloaded when it changes
    #[arg(long, value_name = "FILE")]
    pub grpc_tls_cert: Option<PathBuf>,

    /// The certificate's private key (PEM)
    #[arg(long, value_name = "FILE")]
    pub grpc_tls_key: Option<PathBuf>,

    /// Mutual TLS: callers need a certificate that one of these (PEM) vouches for
    #[arg(long, value_name = "FILE")]
    pub grpc_client_ca: Option<PathBuf>,

    /// The DNS name or address that a caller's certificate must be for [default: any]
    #[arg(long, value_name = "NAME", value_parser = |text: &str| ServerName::try_from(text.to_owned()))]
    pub grpc_client_name: Option<ServerName<'static>>,
}

impl EnvoySettings {
    pub fn merges_domains(&self) -> bool {
        self.envoy_merge_domains || is_on("MERGE_DOMAIN_CONFIG")
    }

    pub fn is_shadow(&self) -> bool {
        self.envoy_shadow || is_on("SHADOW_MODE")
    }

    pub fn header_names(&self) -> Option<[String; 3]> {
        (self.envoy_headers || is_on("LIMIT_RESPONSE_HEADERS_ENABLED")).then(|| {
            ["Limit", "Remaining", "Reset"].map(|part| {
                let renamed = variable(&format!("LIMIT_{}_HEADER", part.to_uppercase()));
                renamed.unwrap_or_else(|| format!("RateLimit-{part}"))
            })
        })
    }

    /// A deployment that was upstream's must not lose its shared limits or its TLS in silence.
    pub fn check_upstream_variables(&self, is_store_given: bool) -> anyhow::Result<()> {
        if self.grpc.is_none() && self.envoy_config.is_empty() {
            return Ok(());
        }
        for name in ["REDIS_URL", "MEMCACHE_HOST_PORT", "MEMCACHE_SRV"] {
            if variable(name).is_some() && !is_store_given {
                bail!(
                    "{name} is set but --store is not, so each replica would limit alone: set \
                     SPILLGATE_STORE=redis://HOST:PORT, or give --store memory if that is meant"
                );
            }
        }
        if self.grpc.is_some() && is_on("GRPC_SERVER_USE_TLS") {
            ensure!(
                self.grpc_tls_cert.is_some(),
                "GRPC_SERVER_USE_TLS is set, but it takes --grpc-tls-cert and --grpc-tls-key here"
            );
            ensure!(
                variable("GRPC_CLIENT_TLS_CACERT").is_none() || self.grpc_client_ca.is_some(),
                "GRPC_CLIENT_TLS_CACERT is set, but it takes --grpc-client-ca here"
            );
            ensure!(
                variable("GRPC_CLIENT_TLS_SAN").is_none() || self.grpc_client_name.is_some(),
                "GRPC_CLIENT_TLS_SAN is set, but it takes --grpc-client-name here"
            );
        }
        for name in UNSUPPORTED.into_iter().filter(|name| is_on(name)) {
            tracing::warn!("{name} is set, but has no effect here");
        }
        Ok(())
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// As Go reads a boolean.
fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| matches!(&*value.to_lowercase(), "1" | "t" | "true"))
}
