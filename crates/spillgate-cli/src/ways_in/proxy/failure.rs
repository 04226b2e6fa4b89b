//! Why an admitted request got no response, in words for the client and for the log.

use std::io;

use http::StatusCode;

use crate::runtime::problem::Problem;

#[derive(Debug)]
pub enum Failure {
    Unreachable(anyhow::Error),
    ConnectTimeout,
    Silent,
    Broken(anyhow::Error),
    /// The response is one that cannot be passed on.
    Unfit(&'static str),
    ClientStalled,
    ClientBrokeOff,
}

impl Failure {
    #[cold]
    pub fn broken(error: impl Into<anyhow::Error>) -> Self {
        Self::Broken(error.into())
    }

    pub fn closed(when: &str) -> Self {
        Self::Broken(anyhow::anyhow!("closed the connection {when}"))
    }

    /// The public reads this, so it does not name the upstream.
    pub fn problem(&self) -> Problem {
        use StatusCode as Status;
        let (status, detail) = match self {
            Self::Unreachable(_) => (Status::BAD_GATEWAY, "The service cannot be reached."),
            Self::Broken(_) | Self::Unfit(_) => {
                (Status::BAD_GATEWAY, "The service gave no valid response.")
            }
            Self::ConnectTimeout | Self::Silent => (
                Status::GATEWAY_TIMEOUT,
                "The service did not respond in time.",
            ),
            Self::ClientStalled => (
                Status::REQUEST_TIMEOUT,
                "The request's body stopped arriving.",
            ),
            Self::ClientBrokeOff => (
                Status::BAD_REQUEST,
                "The request's body is malformed or cut short.",
            ),
        };
        Problem::new(status, detail)
    }

    /// Whether the service may have seen the request.
    pub fn may_have_arrived(&self) -> bool {
        !matches!(self, Self::Unreachable(_) | Self::ConnectTimeout)
    }

    /// What the upstream did wrong. `None` if the fault is the client's.
    pub fn cause(&self) -> Option<String> {
        Some(match self {
            Self::Unreachable(error) => format!("cannot connect: {error:#}"),
            Self::ConnectTimeout => "no connection within --connect-timeout".into(),
            Self::Silent => "silent for longer than --upstream-timeout".into(),
            Self::Broken(error) => format!("{error:#}"),
            Self::Unfit(cause) => (*cause).into(),
            Self::ClientStalled | Self::ClientBrokeOff => return None,
        })
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::TimedOut => Self::ConnectTimeout,
            _ => Self::Unreachable(error.into()),
        }
    }
}
