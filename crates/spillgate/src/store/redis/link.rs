//! One connection, from dialling to login. Nothing sent on it is ever sent again from here.

use std::collections::HashMap;
use std::error::Error as _;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, RedisConnectionInfo, RedisError, Value, cmd};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::tls::{self, Tls};
use super::url::{Address, Login};
use crate::Error;
use crate::store::shared::Failure;

/// A background task that ends with its owner.
pub(super) struct Task(JoinHandle<()>);

impl Task {
    pub fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(work))
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// How to connect to a server.
#[derive(Clone)]
pub(super) struct Dialler {
    pub login: Login,
    pub tls: Option<Tls>,
    /// The first host in the URL.
    pub url_host: String,
    /// Added to the message when the login is refused.
    pub login_hint: &'static str,
    /// How long a server may stay silent before its connection is given up.
    pub patience: Duration,
}

pub(super) struct Link {
    connection: MultiplexedConnection,
    /// What the server calls itself: "standalone", "cluster" or "sentinel". Empty for a proxy.
    pub mode: String,
    is_retired: Arc<watch::Sender<bool>>,
    _driver: Task,
}

impl Dialler {
    pub async fn dial(&self, address: &Address) -> Result<Link, Failure> {
        let mut link =
            self.connect(address)
                .await
                .map_err(|error| match tls::is_refusal(&error) {
                    true => refused(address, format_args!("TLS: {error}")),
                    false => unavailable(address, error),
                })?;
        let login = &self.login;
        let mut connection = link.connection();
        if login.user.is_some() || login.password.is_some() {
            let mut auth = cmd("AUTH");
            auth.arg(&login.user)
                .arg(login.password.as_deref().unwrap_or_default());
            // An answer to AUTH is not quoted, since it may repeat what was sent.
            match auth.exec_async(&mut connection).await {
                Err(error) if error.code() == Some("WRONGPASS") => {
                    return Err(refused(
                        address,
                        format_args!("wrong user or password{}", self.login_hint),
                    ));
                }
                Err(error) if says(&error, "AUTH") => {
                    return Err(refused(
                        address,
                        "it takes no password, but the URL has one",
                    ));
                }
                other => other.map_err(|error| failure(address, &error))?,
            }
        }
        let hello = cmd("HELLO")
            .arg(2)
            .query_async::<HashMap<String, Value>>(&mut connection)
            .await;
        match hello.map(|mut fields| fields.remove("mode")) {
            Ok(Some(Value::BulkString(mode))) => link.mode = String::from_utf8_lossy(&mode).into(),
            Err(error) if error.code() == Some("NOAUTH") => {
                return Err(refused(
                    address,
                    format_args!("it needs a password{}", self.login_hint),
                ));
            }
            Err(error) if !says(&error, "command") => return Err(failure(address, &error)),
            _ => {}
        }
        if login.database != 0 {
            let selected = cmd("SELECT")
                .arg(login.database)
                .exec_async(&mut connection)
                .await;
            selected.map_err(|error| match (error.code(), error.detail()) {
                (Some("ERR"), Some(detail)) => refused(address, detail),
                _ => failure(address, &error),
            })?;
        }
        Ok(link)
    }

    async fn connect(&self, address: &Address) -> io::Result<Link> {
        let tcp = async || {
            let stream = TcpStream::connect((&*address.host, address.port)).await?;
            stream.set_nodelay(true).map(|()| stream)
        };
        let Some(tls) = &self.tls else {
            return Link::over(tcp().await?).await;
        };
        let stream = match tls.connect(&address.host, tcp().await?).await {
            // Clusters and Sentinels often name a node by its address, which its certificate lacks.
            Err(error) if tls::is_wrong_name(&error) && address.host != self.url_host => {
                tls.connect(&self.url_host, tcp().await?).await?
            }
            other => other?,
        };
        Link::over(stream).await
    }
}

impl Link {
    /// The stream is ours, and not the crate's, so that we learn at once when it closes.
    async fn over(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> io::Result<Self> {
        let no_login = RedisConnectionInfo::default().set_skip_set_lib_name();
        let config = AsyncConnectionConfig::new().set_response_timeout(None);
        let (connection, driver) =
            MultiplexedConnection::new_with_config(&no_login, stream, config)
                .await
                .map_err(io::Error::other)?;
        let is_retired = Arc::new(watch::Sender::new(false));
        let retire = is_retired.clone();
        Ok(Self {
            connection,
            mode: String::new(),
            is_retired,
            _driver: Task::spawn(async move {
                driver.await;
                retire.send_replace(true);
            }),
        })
    }

    pub fn connection(&self) -> MultiplexedConnection {
        self.connection.clone()
    }

    /// Has the connection replaced. Calls that are on it can still finish.
    pub fn retire(&self) {
        self.is_retired.send_replace(true);
    }

    pub fn is_retired(&self) -> bool {
        *self.is_retired.borrow()
    }

    pub async fn retired(&self) {
        let _ = self
            .is_retired
            .subscribe()
            .wait_for(|is_retired| *is_retired)
            .await;
    }
}

fn says(error: &RedisError, words: &str) -> bool {
    error.code() == Some("ERR") && error.detail().is_some_and(|detail| detail.contains(words))
}

pub(super) fn unavailable(address: &Address, cause: impl fmt::Display) -> Failure {
    Failure::Unavailable(Error::store(format!("Redis at {address}: {cause}")))
}

pub(super) fn refused(address: &Address, cause: impl fmt::Display) -> Failure {
    Failure::Misconfigured(Error::store(format!(
        "cannot use Redis at {address}: {cause}"
    )))
}

pub(super) fn failure(address: &Address, error: &RedisError) -> Failure {
    let (Some(code), detail) = (error.code(), error.detail().unwrap_or_default()) else {
        // In TLS 1.3 a server refuses our certificate only after the handshake.
        let io = error.source().and_then(|source| source.downcast_ref());
        return match io.is_some_and(tls::is_refusal) {
            true => refused(address, format_args!("TLS: {error}")),
            false => unavailable(address, error),
        };
    };
    // Within a script, a missing permission is a plain ERR, whose words depend on the version.
    let is_refusal = matches!(code, "NOAUTH" | "NOPERM" | "DENIED")
        || [
            "ACL failure",
            "user executing the script",
            "unknown command",
        ]
        .iter()
        .any(|words| says(error, words));
    match is_refusal {
        true => refused(address, format_args!("{code} {detail}")),
        false => unavailable(address, format_args!("{code} {detail}")),
    }
}
