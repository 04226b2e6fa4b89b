//! Where usage is kept.

use std::convert::Infallible;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use clap::Args;
use spillgate::{OnStoreError, Store};

use super::positive_duration;

/// The store, and what to do without it.
#[derive(Args)]
pub struct StoreSettings {
    /// memory, redis://HOST:PORT, rediss://…, redis+sentinel://… or hazelcast://…. With a password, prefer SPILLGATE_STORE
    #[arg(long, value_name = "URL", default_value = "memory")]
    pub store: StoreUrl,

    /// Keeps services that share a store apart
    #[arg(long, value_name = "NAME", default_value = "default")]
    pub namespace: String,

    /// While the store is away: local (each node enforces the limit by itself), share (each keeps to 10% of it, or as in share:25%), allow or deny
    #[arg(long, value_name = "POLICY", default_value = "local")]
    pub on_store_error: OnStoreError,

    /// How long the store may take to answer before it counts as away
    #[arg(long, value_name = "TIME", default_value = "500ms", value_parser = positive_duration)]
    pub store_timeout: Duration,

    /// Keys the digests in a shared store; the same on every node. Prefer SPILLGATE_STORE_SECRET
    #[arg(long, value_name = "SECRET")]
    pub store_secret: Option<String>,
}

impl StoreSettings {
    pub fn is_memory(&self) -> bool {
        self.store.0 == "memory"
    }

    /// Opens the store, whose background work then runs on the current runtime.
    pub async fn open(&self, max_memory: ByteSize) -> anyhow::Result<Store> {
        let builder = Store::builder()
            .namespace(&self.namespace)
            .on_store_error(self.on_store_error)
            .timeout(self.store_timeout)
            // A secret made from a file ends in a line break, and nodes must agree all the same.
            .secret(self.store_secret.as_deref().unwrap_or_default().trim())
            .max_bytes(max_memory.as_u64().try_into()?);
        Ok(builder.connect(&self.store.0).await?)
    }
}

/// It is displayed without credentials. Parsing cannot fail, because clap would quote the text.
#[derive(Clone)]
pub struct StoreUrl(String);

impl FromStr for StoreUrl {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(Self(text.trim().to_owned()))
    }
}

impl fmt::Display for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((scheme, rest)) = self.0.split_once("://") else {
            return Ok(());
        };
        let start = rest.rfind('@').map_or(0, |at| at + 1);
        let end = rest.find(['?', '#']).unwrap_or(rest.len());
        write!(f, "{scheme}://{}", rest.get(start..end).unwrap_or("…"))
    }
}
