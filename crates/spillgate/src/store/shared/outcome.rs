//! What a caller gets back for a job.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::time::sleep_until;

use super::Failure;
use super::timeout::runtime_stopped;
use super::wire::{Answers, DAMAGED};
use crate::Error;
use crate::clock::Clock;
use crate::rate::micros;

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
pub(super) struct Pending {
    receiver: Option<oneshot::Receiver<Outcome>>,
    /// Boxed, so that a caller with no deadline carries no timer.
    deadline: Option<Timer>,
}

type Timer = Pin<Box<dyn Future<Output = ()> + Send + Sync>>;

fn timer(at: Instant) -> Timer {
    if Handle::try_current().is_ok() {
        return Box::pin(sleep_until(at.into()));
    }
    let delay = at.saturating_duration_since(Instant::now());
    Box::pin(Clock::system().sleep(micros(delay)))
}

impl Pending {
    #[inline]
    pub fn channel(deadline: Option<Instant>) -> (oneshot::Sender<Outcome>, Self) {
        let (sender, receiver) = oneshot::channel();
        let deadline = deadline.map(timer);
        let receiver = Some(receiver);
        (sender, Self { receiver, deadline })
    }
}

impl Future for Pending {
    type Output = Outcome;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Outcome> {
        let receiver = self.receiver.as_mut().expect("it has not ended");
        match Pin::new(receiver).poll(cx) {
            Poll::Ready(Ok(outcome)) => return Poll::Ready(outcome),
            Poll::Ready(Err(_)) => {
                let lost_in_flight = Failure::InDoubt(runtime_stopped().into());
                return Poll::Ready(Err(NoAnswer::Failed(lost_in_flight)));
            }
            Poll::Pending => {}
        }
        let Some(deadline) = &mut self.deadline else {
            return Poll::Pending;
        };
        ready!(deadline.as_mut().poll(cx));
        let answer = Self {
            receiver: self.receiver.take(),
            deadline: None,
        };
        Poll::Ready(Err(NoAnswer::Late {
            answer,
            timed_out: None,
        }))
    }
}
