//! The life of one link to a member: dial, authenticate, pass on what the member says, and end.

use std::convert::Infallible;
use std::future::pending;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;

use crate::connection::Connection;
use crate::protocol::reply::{Incoming, Welcome};
use crate::protocol::request::Request;
use crate::{Error, ErrorKind};

/// A host that drops packets is dialled afresh this soon, not at TCP's ever longer intervals.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(750);
const LOGIN_TIMEOUT: Duration = Duration::from_secs(15);

/// Who we are to the cluster.
pub(crate) struct Identity {
    pub(crate) client_id: u128,
    pub(crate) cluster_name: String,
}

pub(crate) enum Report {
    Accepted(Arc<Connection>, Welcome),
    Event(Incoming),
    /// Always the last. It holds the error for calls that find no connection.
    Ended(Error),
}

pub(crate) async fn run(address: &str, identity: &Identity, report: impl Fn(Report)) {
    let cause = match dial(address).await {
        Err(cause) => unusable(address, Error::new(ErrorKind::NotRun, cause)),
        Ok(mut stream) => {
            let (reader, writer) = stream.split();
            let connection = Arc::new(Connection::new(address));
            tokio::select! {
                biased;
                cause = connection.run(reader, writer, |event| report(Report::Event(event))) => {
                    cause.with_kind(ErrorKind::NotRun)
                }
                Err(cause) = log_in(&connection, identity, &report) => unusable(address, cause),
            }
        }
    };
    report(Report::Ended(cause));
}

async fn dial(address: &str) -> io::Result<TcpStream> {
    let mut failure = io::Error::other("the name has no address");
    for address in lookup_host(address).await? {
        match timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await {
            Ok(Ok(stream)) => return stream.set_nodelay(true).map(|()| stream),
            Ok(Err(cause)) => failure = cause,
            Err(elapsed) => failure = elapsed.into(),
        }
    }
    Err(failure)
}

async fn log_in(
    connection: &Arc<Connection>,
    Identity {
        client_id,
        cluster_name,
    }: &Identity,
    report: impl Fn(Report),
) -> Result<Infallible, Error> {
    let login = connection.call(Request::Authenticate {
        client_id: *client_id,
        cluster_name,
    });
    let reply = timeout(LOGIN_TIMEOUT, login)
        .await
        .map_err(|_| Error::new(ErrorKind::NotRun, "no answer to the login"))??;
    report(Report::Accepted(
        connection.clone(),
        reply.welcome(cluster_name)?,
    ));
    connection.call(Request::WatchCluster).await?;
    // If this fails, the first call assigns the partitions, or reports why it cannot.
    _ = connection.call(Request::AssignPartitions).await;
    pending().await
}

fn unusable(address: &str, cause: Error) -> Error {
    let kind = match cause.kind() {
        refused @ ErrorKind::Refused(_) => refused,
        _ => ErrorKind::NotRun,
    };
    Error::new(
        kind,
        format_args!("cannot connect to Hazelcast member {address}: {cause}"),
    )
}
