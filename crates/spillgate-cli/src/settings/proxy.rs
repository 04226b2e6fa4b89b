//! The proxy's flags.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::bail;
use clap::Args;
use http::uri::Authority;

use super::{Target, listen_address, positive_duration};

/// The public port and the service behind it.
#[derive(Args)]
pub struct ProxySettings {
    /// Address on which to take the public's requests, such as 0.0.0.0:8000
    #[arg(long, value_name = "ADDR", value_parser = listen_address)]
    pub proxy: Option<SocketAddr>,

    /// The service to protect: http://HOST:PORT, https://… or, for HTTP/2 without TLS, h2c://…
    #[arg(long, value_name = "URL")]
    upstream: Option<Target>,

    /// Host header to send to the upstream [default: the client's]
    #[arg(long, value_name = "NAME")]
    pub upstream_host: Option<Authority>,

    /// Certificates (PEM) that vouch for an https upstream [default: the system's]
    #[arg(long, value_name = "FILE")]
    pub upstream_ca: Option<PathBuf>,

    /// Serve HTTPS with this certificate chain (PEM); reloaded when it changes
    #[arg(long, value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,

    /// The certificate's private key (PEM)
    #[arg(long, value_name = "FILE")]
    pub tls_key: Option<PathBuf>,

    /// Every connection comes from one of --trusted-proxies and starts with a PROXY protocol header
    #[arg(long)]
    pub proxy_protocol: bool,

    /// How long connecting to the upstream may take
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = positive_duration)]
    pub connect_timeout: Duration,

    /// How long the upstream may be silent, before or within a response
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = positive_duration)]
    pub upstream_timeout: Duration,

    /// How long a WebSocket, an event stream or a gRPC stream may be silent
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = positive_duration)]
    pub stream_timeout: Duration,
}

impl ProxySettings {
    /// Where to listen and where to pass requests, if there is to be a proxy.
    pub fn route(&self) -> anyhow::Result<Option<(SocketAddr, &Target)>> {
        match (self.proxy, &self.upstream) {
            (Some(address), Some(target)) => return Ok(Some((address, target))),
            (Some(_), None) => bail!("--proxy needs --upstream, such as http://127.0.0.1:3000"),
            (None, _) => {}
        }
        let options = [
            ("upstream", self.upstream.is_some()),
            ("upstream-host", self.upstream_host.is_some()),
            ("upstream-ca", self.upstream_ca.is_some()),
            ("tls-cert", self.tls_cert.is_some()),
            ("tls-key", self.tls_key.is_some()),
            ("proxy-protocol", self.proxy_protocol),
        ];
        match options.iter().find(|(_, given)| *given) {
            Some((name, _)) => bail!("--{name} needs --proxy, such as 0.0.0.0:8000"),
            None => Ok(None),
        }
    }
}
