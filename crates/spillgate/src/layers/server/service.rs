//! The service that the layer makes, and its future.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use axum::extract::OriginalUri;
use bytes::Bytes;
use http::request::Parts;
use http::{Extensions, HeaderMap, Request, Response};
use http_body::Body;
use pin_project_lite::pin_project;
use tower_service::Service;

use super::reply::Reply;
use super::{RateLimitLayer, Readers, ResponseBody, Shared};
use crate::Error;
use crate::policy::{Mode, Pending, Policy, Verdict};
use crate::web::{Address, HttpRequest, RateLimitHeaders, Rejection};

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

/// What to do with the service's response, or the response to send in its place.
type Answer = Result<Report, Box<Reply>>;

impl<S, B, R> Service<Request<B>> for RateLimit<S>
where
    S: Service<Request<B>, Response = Response<R>> + Clone,
    R: Body<Data = Bytes> + Send + 'static,
{
    type Response = Response<ResponseBody<R>>;
    type Error = S::Error;
    type Future = ResponseFuture<S, B>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    #[inline]
    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let shared = &self.layer.shared;
        let mut caller = Caller {
            peer: self.layer.peer_of(request.extensions()),
            said: None,
        };
        let policy = match &shared.readers {
            None => shared.gate.current(),
            Some(readers) => {
                let (head, body) = request.into_parts();
                let limit = readers.limit.as_ref().and_then(|limit| limit(&head));
                caller.said = Some(Said::by(readers, &head));
                request = Request::from_parts(head, body);
                match shared.gate.current_with(limit) {
                    Ok(policy) => policy,
                    Err(error) => {
                        let reply = shared.reply(error.into(), None, request.headers());
                        let state = State::after(Err(reply), &mut self.inner, request);
                        return ResponseFuture { state };
                    }
                }
            }
        };
        if policy.is_immediate {
            let mut verdict = policy.blank_verdict();
            let view = caller.view(&request, policy.policy());
            let decided = policy.enforce_now(&view, Mode::Serve, &mut verdict);
            let answer = shared.answer(decided, &mut verdict, &mut request);
            let state = State::after(answer, &mut self.inner, request);
            return ResponseFuture { state };
        }
        let (head, body) = request.into_parts();
        let (mut head, shared) = (Request::from_parts(head, ()), Arc::clone(shared));
        // This instance is the one that was polled ready, so it goes with the request.
        let spare = self.inner.clone();
        let state = State::Deciding {
            decision: Box::pin(async move {
                let mut verdict = policy.blank_verdict();
                let view = caller.view(&head, policy.policy());
                let decided = policy.enforce(&view, Mode::Serve, &mut verdict).await;
                (shared.answer(decided, &mut verdict, &mut head), head)
            }),
            waiting: Some((std::mem::replace(&mut self.inner, spare), body)),
        };
        ResponseFuture { state }
    }
}

/// What the program knows of a request beyond its head.
struct Caller {
    peer: Option<Address>,
    said: Option<Said>,
}

/// What the layer's [`Readers`] returned.
struct Said {
    /// The outer `None` means that there is no custom key function.
    key: Option<Option<String>>,
    plan: Option<String>,
    cost: Option<u64>,
}

impl Said {
    #[inline]
    fn by(readers: &Readers, head: &Parts) -> Self {
        Self {
            key: readers.key.as_ref().map(|key| key(head)),
            plan: readers.plan.as_ref().and_then(|plan| plan(head)),
            cost: readers.cost.as_ref().map(|cost| cost(head)),
        }
    }
}

impl Caller {
    #[inline(always)]
    fn view<'a, B>(&'a self, request: &'a Request<B>, policy: &Policy) -> HttpRequest<'a> {
        let mut view = HttpRequest::from_http(request, None);
        view.peer = self.peer;
        // A nested router strips its prefix, but rules are written for the path that clients send.
        if policy.matches_paths
            && let Some(OriginalUri(uri)) = request.extensions().get()
        {
            view.path = uri.path().as_bytes();
        }
        if let Some(said) = &self.said {
            if let Some(key) = &said.key {
                view = view.key(key.as_deref());
            }
            (view.custom_plan, view.custom_cost) = (said.plan.as_deref(), said.cost);
        }
        view
    }
}

impl Shared {
    #[inline(always)]
    fn answer<B>(
        &self,
        decided: Result<(), Error>,
        verdict: &mut Verdict<'_>,
        request: &mut Request<B>,
    ) -> Answer {
        if decided.is_err() || !verdict.is_allowed() {
            return Err(self.reject(decided, verdict, request.headers()));
        }
        if self.shows_decision {
            show_decision(verdict, request.extensions_mut());
        }
        Ok(match verdict.pending.take() {
            None => Report::Headers(verdict.headers()),
            pending => Report::Pending(pending),
        })
    }

    #[inline(never)]
    fn reject(
        &self,
        decided: Result<(), Error>,
        verdict: &Verdict<'_>,
        request: &HeaderMap,
    ) -> Box<Reply> {
        match decided {
            Ok(()) => {
                let rejection = verdict.rejection().expect("the request was not allowed");
                self.reply(rejection, Some(verdict), request)
            }
            Err(error) => self.reply(error.into(), None, request),
        }
    }

    fn reply(
        &self,
        rejection: Rejection,
        verdict: Option<&Verdict<'_>>,
        request: &HeaderMap,
    ) -> Box<Reply> {
        Box::new(match &self.reject {
            None => Reply::Ready(rejection.into_response_to(request)),
            Some(hook) => {
                let rule = verdict.and_then(Verdict::rejecting_rule);
                Reply::ForHook(Arc::clone(hook), rejection, rule.cloned())
            }
        })
    }
}

#[inline(never)]
fn show_decision(verdict: &Verdict<'_>, extensions: &mut Extensions) {
    if let Some(decision) = verdict.decision() {
        extensions.insert(decision);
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
            decision: Pin<Box<dyn Future<Output = (Answer, Request<()>)> + Send>>,
            waiting: Option<(S, B)>,
        },
        Admitted {
            #[pin]
            response: S::Future,
            report: Report,
        },
        Settling {
            work: Pin<Box<dyn Future<Output = (HeaderMap, Option<Pending>)> + Send>>,
            response: Option<Box<S::Response>>,
        },
        Rejected {
            reply: Box<Reply>,
        },
    }
}

/// What to tell an admitted client.
enum Report {
    Headers(RateLimitHeaders),
    /// It gives the headers once it has seen the response.
    Pending(Option<Box<Pending>>),
}

impl<S: Service<Request<B>>, B> State<S, B> {
    #[inline(always)]
    fn after(answer: Answer, service: &mut S, request: Request<B>) -> Self {
        match answer {
            Ok(report) => Self::Admitted {
                response: service.call(request),
                report,
            },
            Err(mut reply) => {
                if matches!(*reply, Reply::ForHook(..)) {
                    reply.show_to_hook(request.into_parts().0);
                }
                Self::Rejected { reply }
            }
        }
    }

    #[inline(never)]
    fn poll_decision(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if let Projected::Deciding { decision, waiting } = self.as_mut().project() {
            let (answer, head) = ready!(decision.as_mut().poll(cx));
            let (mut service, body) = waiting.take().expect("a decision comes once");
            self.set(Self::after(answer, &mut service, head.map(|()| body)));
        }
        Poll::Ready(())
    }
}

impl<S, B, R> Future for ResponseFuture<S, B>
where
    S: Service<Request<B>, Response = Response<R>>,
    R: Body<Data = Bytes> + Send + 'static,
{
    type Output = Result<Response<ResponseBody<R>>, S::Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = self.project().state;
        if matches!(*state, State::Deciding { .. }) {
            ready!(state.as_mut().poll_decision(cx));
        }
        if let Projected::Admitted { response, report } = state.as_mut().project() {
            let mut response = ready!(response.poll(cx))?;
            let headers = response.headers_mut();
            match report {
                Report::Headers(own) => std::mem::take(own).apply(headers),
                Report::Pending(pending) => {
                    let settling =
                        State::settling(pending.take().expect("it is shown once"), response);
                    state.set(settling);
                    return state.poll_own_answer(cx);
                }
            }
            return Poll::Ready(Ok(response.map(|body| ResponseBody::passed(body, None))));
        }
        state.poll_own_answer(cx)
    }
}

impl<S, B, R> State<S, B>
where
    S: Service<Request<B>, Response = Response<R>>,
    R: Body<Data = Bytes> + Send + 'static,
{
    #[inline(never)]
    fn settling(pending: Box<Pending>, mut response: Response<R>) -> Self {
        let (status, has_body) = (response.status(), !response.body().is_end_stream());
        let mut headers = std::mem::take(response.headers_mut());
        Self::Settling {
            work: Box::pin(async move {
                let pending = pending.answered(status, &mut headers, has_body).await;
                (headers, pending)
            }),
            response: Some(Box::new(response)),
        }
    }

    /// Polls a state in which the service has no more part.
    #[inline]
    fn poll_own_answer(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Response<ResponseBody<R>>, S::Error>> {
        match self.project() {
            Projected::Settling { work, response } => {
                let (headers, pending) = ready!(work.as_mut().poll(cx));
                let mut response = *response.take().expect("a response comes once");
                *response.headers_mut() = headers;
                Poll::Ready(Ok(
                    response.map(|body| ResponseBody::answered(body, pending))
                ))
            }
            Projected::Rejected { reply } => {
                Poll::Ready(Ok(ready!(reply.poll(cx)).map(ResponseBody::rejected)))
            }
            _ => unreachable!("the decision and the service's response have come"),
        }
    }
}
