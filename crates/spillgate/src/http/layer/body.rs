//! A body that is the service's or a rejection's, so that the layer fits any body type.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};

pin_project_lite::pin_project! {
    /// The body of a response from [`RateLimit`](super::RateLimit).
    #[derive(Debug)]
    pub struct ResponseBody<B> {
        #[pin]
        inner: Option<B>,
        // What is left to send of a rejection.
        rejection: Option<Bytes>,
    }
}

impl<B> ResponseBody<B> {
    #[inline]
    pub(super) fn passed(body: B) -> Self {
        Self {
            inner: Some(body),
            rejection: None,
        }
    }

    pub(super) fn rejected(body: Bytes) -> Self {
        Self {
            inner: None,
            rejection: (!body.is_empty()).then_some(body),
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
        let this = self.project();
        match this.inner.as_pin_mut() {
            Some(body) => body.poll_frame(cx),
            None => Poll::Ready(this.rejection.take().map(|body| Ok(Frame::data(body)))),
        }
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        self.inner
            .as_ref()
            .map_or(self.rejection.is_none(), B::is_end_stream)
    }

    #[inline]
    fn size_hint(&self) -> SizeHint {
        match (&self.inner, &self.rejection) {
            (Some(body), _) => body.size_hint(),
            (None, rest) => SizeHint::with_exact(rest.as_ref().map_or(0, |rest| rest.len() as u64)),
        }
    }
}
