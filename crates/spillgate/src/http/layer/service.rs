//! The service that the layer makes, and its future.

use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use axum::extract::OriginalUri;
use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, Request, Response};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::{RateLimitLayer, ResponseBody, Shared, grpc};
use crate::Error;
use crate::http::request::CustomKey;
use crate::http::{HttpRequest, RateLimitHeaders, Rejection};
use crate::policy::{Mode, Verdict};

/// A service behind a [`RateLimitLayer`].
#[derive(Clone, Debug)]
pub struct RateLimit<S> {
    inner: S,
    layer: RateLimitLayer,
}

impl<S> RateLimit<S> {
    pub(super) fn new(inner: S, layer: RateLimitLayer) -> Self {
        Self { inner, layer }
    }
}

/// The headers for the service's response, or the response to send in its place.
type Answer = Result<RateLimitHeaders, Response<Bytes>>;

impl<S, B, R> Service<Request<B>> for RateLimit<S>
where
    S: Service<Request<B>, Response = Response<R>> + Clone,
{
    type Response = Response<ResponseBody<R>>;
    type Error = S::Error;
    type Future = ResponseFuture<S, B>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let shared = &self.layer.shared;
        let (head, body) = request.into_parts();
        let caller = Caller {
            peer: self.layer.peer_of(&head.extensions),
            key: shared.key.as_ref().map(|key| key(&head)),
            plan: shared.plan.as_ref().and_then(|plan| plan(&head)),
        };
        let state = match shared.decide_at_once(&head, &caller) {
            Some(answer) => State::after(answer, &mut self.inner, head, body),
            None => {
                // This instance is the one that was polled ready, so it goes with the request.
                let spare = self.inner.clone();
                let ready = std::mem::replace(&mut self.inner, spare);
                State::Deciding {
                    decision: Box::pin(Arc::clone(shared).decide(head, caller)),
                    waiting: Some((ready, body)),
                }
            }
        };
        ResponseFuture { state }
    }
}

/// What the program knows of a request beyond its head.
struct Caller {
    peer: Option<IpAddr>,
    /// The outer `None` means that there is no custom key function.
    key: Option<Option<String>>,
    plan: Option<String>,
}

impl Caller {
    #[inline]
    fn view<'a>(&'a self, head: &'a Parts, reads_path: bool) -> HttpRequest<'a> {
        let mut request = HttpRequest::from_parts(head, self.peer);
        // A nested router strips its prefix, but rules are written for the path that clients send.
        if reads_path && let Some(OriginalUri(uri)) = head.extensions.get() {
            request.path = uri.path().as_bytes();
        }
        request.custom_key = match self.key.as_ref().map(Option::as_deref) {
            None => CustomKey::NotUsed,
            Some(None | Some("")) => CustomKey::Missing,
            Some(Some(key)) => CustomKey::Found(key),
        };
        request.custom_plan = self.plan.as_deref();
        request
    }
}

impl Shared {
    /// Decides with no allocation of a future, if there is nothing to wait for.
    #[inline]
    fn decide_at_once(&self, head: &Parts, caller: &Caller) -> Option<Answer> {
        if !self.is_in_memory {
            return None;
        }
        let enforcer = self.gate.current();
        let request = caller.view(head, enforcer.policy().matches_paths());
        enforcer.decide_unless_held(&request, |verdict| self.answer(verdict, &head.headers))
    }

    async fn decide(self: Arc<Self>, head: Parts, caller: Caller) -> (Answer, Parts) {
        let enforcer = self.gate.current();
        let request = caller.view(&head, enforcer.policy().matches_paths());
        let verdict = enforcer.decide_request(&request, Mode::Wait).await;
        (self.answer(verdict.as_ref(), &head.headers), head)
    }

    #[inline]
    #[expect(
        clippy::result_large_err,
        reason = "both sides are about the same size"
    )]
    fn answer(&self, verdict: Result<&Verdict<'_>, &Error>, request: &HeaderMap) -> Answer {
        let rejection = match verdict {
            Ok(verdict) => match verdict.rejection() {
                None => return Ok(verdict.headers()),
                Some(rejection) => rejection,
            },
            Err(error) => error.clone().into(),
        };
        Err(self.response_to(rejection, request))
    }

    fn response_to(&self, rejection: Rejection, request: &HeaderMap) -> Response<Bytes> {
        let mut response = match (&self.reject, grpc::content_type(request)) {
            (Some(reject), _) => reject(&rejection),
            (None, Some(content_type)) => grpc::response(&rejection, content_type),
            (None, None) => return rejection.into_response(),
        };
        rejection.headers().apply(response.headers_mut());
        response
    }
}

pin_project! {
    /// The future of a [`RateLimit`] service. Dropping it while the request is held gives the
    /// request's turn back.
    pub struct ResponseFuture<S, B>
    where
        S: Service<Request<B>>,
    {
        #[pin]
        state: State<S, B>,
    }
}

pin_project! {
    #[project = Projected]
    enum State<S, B>
    where
        S: Service<Request<B>>,
    {
        Deciding {
            decision: Pin<Box<dyn Future<Output = (Answer, Parts)> + Send>>,
            waiting: Option<(S, B)>,
        },
        Admitted {
            #[pin]
            response: S::Future,
            headers: RateLimitHeaders,
        },
        Rejected {
            response: Response<Bytes>,
        },
    }
}

impl<S: Service<Request<B>>, B> State<S, B> {
    #[inline]
    fn after(answer: Answer, service: &mut S, head: Parts, body: B) -> Self {
        match answer {
            Ok(headers) => Self::Admitted {
                response: service.call(Request::from_parts(head, body)),
                headers,
            },
            Err(response) => Self::Rejected { response },
        }
    }
}

impl<S, B, R> Future for ResponseFuture<S, B>
where
    S: Service<Request<B>, Response = Response<R>>,
{
    type Output = Result<Response<ResponseBody<R>>, S::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = self.project().state;
        loop {
            match state.as_mut().project() {
                Projected::Deciding { decision, waiting } => {
                    let (answer, head) = ready!(decision.as_mut().poll(cx));
                    let (mut service, body) = waiting.take().expect("a decision comes once");
                    state.set(State::after(answer, &mut service, head, body));
                }
                Projected::Admitted { response, headers } => {
                    let mut response = ready!(response.poll(cx))?;
                    std::mem::take(headers).apply(response.headers_mut());
                    return Poll::Ready(Ok(response.map(ResponseBody::passed)));
                }
                Projected::Rejected { response } => {
                    return Poll::Ready(Ok(std::mem::take(response).map(ResponseBody::rejected)));
                }
            }
        }
    }
}
