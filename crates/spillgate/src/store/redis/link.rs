//! One connection, from dialling to login. Nothing sent on it is ever sent again from here.

use std::collections::HashMap;
use std::error::Error as _;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use std::{fmt, io};

use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, FromRedisValue, RedisConnectionInfo, RedisError, Value, cmd};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::names::Names;
use super::reach::Reach;
use super::script::SCRIPT;
use super::tls::Tls;
use super::url::{Address, Login};
use crate::Error;
use crate::pem::Refusal;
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
    pub names: Arc<Names>,
}

pub(super) struct Link {
    connection: MultiplexedConnection,
    /// What the server calls itself: "standalone", "cluster" or "sentinel". Empty for a proxy.
    pub mode: String,
    /// It does not answer `HELLO` as Redis and Valkey do.
    pub is_proxy: bool,
    reach: Mutex<Reach>,
    has_module: AtomicBool,
    has_warned_of_module: AtomicBool,
    is_retired: Arc<watch::Sender<bool>>,
    _driver: Task,
}

impl Dialler {
    pub async fn dial(&self, address: &Address) -> Result<Link, Failure> {
        let mut link = self
            .connect(address)
            .await
            .map_err(|error| match Refusal::of(&error) {
                Some(refusal) => refused(address, refusal),
                None => unavailable(address, error),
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
        match link.hello().await {
            Ok(fields) => {
                link.mode = field(&fields, "mode");
                link.is_proxy = !matches!(&*field::<String>(&fields, "server"), "redis" | "valkey");
            }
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
        if !matches!(&*link.mode, "cluster" | "sentinel")
            && let Err(error) = link.measure_reach(&self.names).await
            // A Redis that takes no writes just now will say so to the first call.
            && link.is_proxy
        {
            return Err(failure(address, &error));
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
            Err(error)
                if Refusal::of(&error).is_some_and(|it| it.is_wrong_name)
                    && address.host != self.url_host =>
            {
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
            is_proxy: true,
            reach: Mutex::new(Reach::All),
            has_module: AtomicBool::new(false),
            has_warned_of_module: AtomicBool::new(false),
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

    /// Asks the server about itself, which needs no permission, and notes whether it has our module.
    pub async fn hello(&self) -> Result<Fields, RedisError> {
        let fields = cmd("HELLO")
            .arg(2)
            .query_async(&mut self.connection())
            .await?;
        let modules: Vec<Fields> = field(&fields, "modules");
        let ours = modules
            .iter()
            .find(|it| field::<String>(it, "name") == "spillgate");
        let fits = ours.map(|it| field::<i64>(it, "ver") == SCRIPT.version());
        if fits == Some(false) {
            self.warn_of_module("it is of another version of Spillgate");
        }
        self.has_module.store(fits == Some(true), Relaxed);
        Ok(fields)
    }

    pub fn has_module(&self) -> bool {
        self.has_module.load(Relaxed) && !self.is_proxy
    }

    /// Whether this answer to the module's command says that it did not run, and the script should.
    pub fn loses_module(&self, error: &RedisError) -> bool {
        match error.code() {
            Some("NOPERM") => self.warn_of_module("this user needs +spillgate.run"),
            Some("NOSCRIPT") => {}
            _ if says(error, "unknown command") => {}
            _ => return false,
        }
        self.has_module.store(false, Relaxed);
        true
    }

    fn warn_of_module(&self, why: &str) {
        if !self.has_warned_of_module.swap(true, Relaxed) {
            tracing::warn!("Redis has the spillgate module, but the script is used instead: {why}");
        }
    }

    pub fn reach(&self) -> Reach {
        *self.reach.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The reach never widens again, since a proxy may only have lost some servers for a while.
    pub async fn measure_reach(&self, names: &Names) -> Result<(), RedisError> {
        let found = Reach::of(self.connection(), names).await?;
        let mut reach = self.reach.lock().unwrap_or_else(PoisonError::into_inner);
        if found < *reach && found == Reach::OneKey {
            tracing::warn!(
                "the store is a proxy that spreads keys with no regard to their hash tags, so each \
                 key takes a call of its own. Turn on its hash tagging to make fewer"
            );
        }
        *reach = found.min(*reach);
        Ok(())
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

type Fields = HashMap<String, Value>;

/// Empty if it is missing, or of another type.
fn field<T: FromRedisValue + Default>(fields: &Fields, name: &str) -> T {
    let value = fields.get(name).map(T::from_redis_value_ref);
    value.and_then(Result::ok).unwrap_or_default()
}

fn says(error: &RedisError, words: &str) -> bool {
    error.code() == Some("ERR") && error.detail().is_some_and(|detail| detail.contains(words))
}

/// Whether the script did not run because its keys are on several servers. Some proxies say so in
/// a plain `ERR`.
pub(super) fn is_cross_slot(error: &RedisError) -> bool {
    error.code() == Some("CROSSSLOT") || says(error, "CROSSSLOT")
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
        return match io.and_then(Refusal::of) {
            Some(refusal) => refused(address, refusal),
            None => unavailable(address, error),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cross_slot_error_is_known_in_both_spellings() {
        for (reply, expected) in [
            (
                "-CROSSSLOT Keys in request don't hash to the same slot",
                true,
            ),
            (
                "-ERR CROSSSLOT Keys in request don't hash to the same slot",
                true,
            ),
            ("-ERR no upstream host", false),
        ] {
            let reply = redis::parse_redis_value(format!("{reply}\r\n").as_bytes());
            let error = reply.unwrap().extract_error().unwrap_err();
            assert_eq!(is_cross_slot(&error), expected, "{error}");
        }
    }
}
