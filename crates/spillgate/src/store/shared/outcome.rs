//! What a caller gets back for a job.

use std::time::Instant;

use tokio::sync::oneshot;

use super::Failure;
use super::gather::runtime_stopped;
use super::wire::{Answers, DAMAGED};
use crate::Error;

pub(super) type Outcome = Result<Answers, NoAnswer>;

/// Why a caller must do without the store's answer.
pub(super) enum NoAnswer {
    Failed(Failure),
    /// The job is still on its way. Either the store has `timed_out`, or the caller's own deadline
    /// has come.
    Late {
        answer: Pending,
        timed_out: Option<Error>,
    },
    /// It was not sent: its caller has a deadline, and too many such jobs are late already.
    Backlog,
    /// One of its keys holds a value that cannot be read.
    Damaged,
}

impl NoAnswer {
    /// As opposed to a store that is only too slow for this caller.
    pub fn is_outage(&self) -> bool {
        !matches!(
            self,
            Self::Backlog
                | Self::Late {
                    timed_out: None,
                    ..
                }
        )
    }

    pub fn has_not_run(&self) -> bool {
        match self {
            Self::Failed(failure) => !matches!(failure, Failure::InDoubt(_)),
            Self::Backlog => true,
            Self::Late { .. } | Self::Damaged => false,
        }
    }
}

impl From<NoAnswer> for Error {
    fn from(why: NoAnswer) -> Self {
        match why {
            NoAnswer::Failed(failure) => failure.into(),
            NoAnswer::Late {
                timed_out: Some(cause),
                ..
            } => cause,
            NoAnswer::Late { .. } | NoAnswer::Backlog => Self::store("no answer by the deadline"),
            NoAnswer::Damaged => Self::store(DAMAGED),
        }
    }
}

/// An outcome that is yet to come.
pub(super) struct Pending(oneshot::Receiver<Outcome>);

impl Pending {
    #[inline]
    pub fn channel() -> (oneshot::Sender<Outcome>, Self) {
        let (sender, receiver) = oneshot::channel();
        (sender, Self(receiver))
    }

    #[inline]
    pub async fn outcome(&mut self) -> Outcome {
        let outcome = (&mut self.0).await;
        outcome.unwrap_or_else(|_| Err(NoAnswer::Failed(runtime_stopped())))
    }

    #[inline]
    pub async fn by(mut self, deadline: Option<Instant>) -> Outcome {
        let Some(deadline) = deadline else {
            return self.outcome().await;
        };
        // Boxed, so that a caller with no deadline carries no timer.
        let timed = Box::pin(tokio::time::timeout_at(deadline.into(), self.outcome())).await;
        timed.unwrap_or(Err(NoAnswer::Late {
            answer: self,
            timed_out: None,
        }))
    }
}
