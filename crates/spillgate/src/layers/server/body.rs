//! A body that is the service's or a rejection's, so that the layer fits any body type.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::departure::Followed;
use crate::policy::{Pending, PendingBody};

pin_project! {
    /// The body of a response from [`RateLimit`](super::RateLimit).
    #[derive(Debug)]
    pub struct ResponseBody<B> {
        #[pin]
        source: Source<B>,
    }
}

pin_project! {
    #[project = Projected]
    #[derive(Debug)]
    enum Source<B> {
        Service {
            #[pin]
            body: PendingBody<B>,
        },
        Followed {
            followed: Box<Followed<B>>,
        },
        Rejection {
            // Boxed, so that an allowed request's response is no larger for the wrapping.
            unsent: Option<Box<Bytes>>,
        },
    }
}

impl<B> ResponseBody<B> {
    #[inline]
    pub(super) fn passed(body: B, pending: Option<Pending>) -> Self {
        let body = PendingBody::new(body, pending);
        Self {
            source: Source::Service { body },
        }
    }

    /// As [`passed`](Self::passed), but a cost that is yet to come outlasts the client.
    pub(super) fn answered(body: B, pending: Option<Pending>) -> Self
    where
        B: Body<Data = Bytes> + Send + 'static,
    {
        match pending {
            Some(pending) if pending.awaits_cost() => Self {
                source: Source::Followed {
                    followed: Box::new(Followed::new(body, pending)),
                },
            },
            pending => Self::passed(body, pending),
        }
    }

    pub(super) fn rejected(body: Bytes) -> Self {
        let unsent = (!body.is_empty()).then(|| Box::new(body));
        Self {
            source: Source::Rejection { unsent },
        }
    }
}

impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self::rejected(Bytes::new())
    }
}

impl<B: Body<Data = Bytes>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    #[inline]
    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        match self.project().source.project() {
            Projected::Service { body } => body.poll_frame(cx),
            Projected::Followed { followed } => followed.body_mut().poll_frame(cx),
            Projected::Rejection { unsent } => {
                Poll::Ready(unsent.take().map(|body| Ok(Frame::data(*body))))
            }
        }
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        match &self.source {
            Source::Service { body } => body.is_end_stream(),
            Source::Followed { followed } => followed.body().is_end_stream(),
            Source::Rejection { unsent } => unsent.is_none(),
        }
    }

    #[inline]
    fn size_hint(&self) -> SizeHint {
        match &self.source {
            Source::Service { body } => body.size_hint(),
            Source::Followed { followed } => followed.body().size_hint(),
            Source::Rejection { unsent } => {
                SizeHint::with_exact(unsent.as_ref().map_or(0, |body| body.len() as u64))
            }
        }
    }
}
