//! Redis and Valkey.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use futures_util::future::BoxFuture;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, RedisError, Script};
use tokio::sync::Mutex;

use super::shared::wire::Call;
use super::shared::{Backend, Failure};
use crate::Error;

const MACHINES: &str = include_str!("machines.lua");

pub(super) struct Redis {
    client: Client,
    connection: Mutex<Option<MultiplexedConnection>>,
    script: Script,
    prefix: String,
}

impl Redis {
    pub fn open(url: &str, namespace: &str) -> Result<Self, Error> {
        Ok(Self {
            client: Client::open(url)
                .map_err(|error| Error::invalid(format!("invalid Redis URL: {error}")))?,
            connection: Mutex::new(None),
            script: Script::new(MACHINES),
            prefix: format!("spillgate:{namespace}:"),
        })
    }

    async fn run(&self, call: &Call) -> Result<Vec<u8>, RedisError> {
        let mut connection = {
            let mut slot = self.connection.lock().await;
            let config = AsyncConnectionConfig::new().set_response_timeout(None);
            match &*slot {
                Some(connection) => connection.clone(),
                None => slot
                    .insert(
                        self.client
                            .get_multiplexed_async_connection_with_config(&config)
                            .await?,
                    )
                    .clone(),
            }
        };
        let mut invocation = self.script.prepare_invoke();
        for key in &call.keys {
            let mut name = self.prefix.clone();
            URL_SAFE_NO_PAD.encode_string(key.key.to_be_bytes(), &mut name);
            URL_SAFE_NO_PAD.encode_string(key.identity.to_be_bytes(), &mut name);
            invocation.key(name);
        }
        invocation
            .arg(&call.request[..])
            .invoke_async(&mut connection)
            .await
    }
}

impl Backend for Redis {
    fn is_one_server(&self) -> bool {
        true
    }

    fn call<'a>(&'a self, _: usize, call: &'a Call) -> BoxFuture<'a, Result<Vec<u8>, Failure>> {
        Box::pin(async move {
            let error = match self.run(call).await {
                Ok(reply) => return Ok(reply),
                Err(error) => error,
            };
            *self.connection.lock().await = None;
            Err(match error.kind() {
                redis::ErrorKind::AuthenticationFailed => {
                    Failure::Misconfigured(Error::store(error))
                }
                _ => Failure::Unavailable(Error::store(error)),
            })
        })
    }
}
