//! The service that the layer makes, and its future.

use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use axum::extract::OriginalUri;
use bytes::Bytes;

use http::{HeaderMap, Request, Response};
use http_body::Body;
use pin_project_lite::pin_project;
use tower_service::Service;

use super::{RateLimitLayer, ResponseBody, Shared};
use crate::Error;
use crate::http::headers::Quota;
use crate::http::request::CustomKey;
use crate::http::{HttpRequest, RateLimitHeaders, Rejection};
use crate::policy::{Current, Enforcer, Mode, Policy, Tab, Verdict};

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

    #[inline(never)]
    fn decide<B>(&mut self, enforcer: Current, mut request: Request<B>) -> State<S, B>
    where
        S: Service<Request<B>> + Clone,
    {
        let shared = &self.layer.shared;
        let mut caller = Caller {
            peer: self.layer.peer_of(request.extensions()),
            key: None,
            plan: None,
        };
        if shared.key.is_some() || shared.plan.is_some() {
            let (head, body) = request.into_parts();
            caller.key = shared.key.as_ref().map(|key| key(&head));
            caller.plan = shared.plan.as_ref().and_then(|plan| plan(&head));
            request = Request::from_parts(head, body);
        }
        if let Some(answer) = shared.decide_at_once(&enforcer, &request, &caller) {
            return State::after(answer, &mut self.inner, request);
        }
        let (head, body) = request.into_parts();
        let head = Request::from_parts(head, ());
        // This instance is the one that was polled ready, so it goes with the request.
        let spare = self.inner.clone();
        let ready = std::mem::replace(&mut self.inner, spare);
        State::Deciding {
            decision: Box::pin(Arc::clone(shared).decide_later(enforcer, head, caller)),
            waiting: Some((ready, body)),
        }
    }
}

/// What to do with the service's response, or the response to send in its place.
type Answer = Result<Report, Box<Response<Bytes>>>;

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
    fn call(&mut self, request: Request<B>) -> Self::Future {
        let shared = &*self.layer.shared;
        let enforcer = shared.gate.current();
        let peer = self.layer.peer_of(request.extensions());
        let lone = match peer {
            Some(peer) if shared.key.is_none() => enforcer.check_lone(peer, request.headers()),
            _ => None,
        };
        match lone {
            Some(decision) if decision.is_allowed() => ResponseFuture {
                state: State::Admitted {
                    report: Report::Lone(enforcer, (&decision).into()),
                    response: self.inner.call(request),
                },
            },
            Some(decision) => {
                let answer = shared.answer(Ok(&enforcer.lone_verdict(decision)), request.headers());
                ResponseFuture {
                    state: State::after(answer, &mut self.inner, request),
                }
            }
            None => ResponseFuture {
                state: self.decide(enforcer, request),
            },
        }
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
    #[inline(always)]
    fn view<'a, B>(&'a self, request: &'a Request<B>, policy: &Policy) -> HttpRequest<'a> {
        let mut view = HttpRequest::from_http(request, self.peer);
        // A nested router strips its prefix, but rules are written for the path that clients send.
        if policy.matches_paths()
            && let Some(OriginalUri(uri)) = request.extensions().get()
        {
            view.path = uri.path().as_bytes();
        }
        view.custom_key = match self.key.as_ref().map(Option::as_deref) {
            None => CustomKey::NotUsed,
            Some(None | Some("")) => CustomKey::Missing,
            Some(Some(key)) => CustomKey::Found(key),
        };
        view.custom_plan = self.plan.as_deref();
        view
    }
}

impl Shared {
    /// Decides with no allocation of a future, if there is nothing to wait for.
    #[inline]
    fn decide_at_once<B>(
        &self,
        enforcer: &Enforcer,
        request: &Request<B>,
        caller: &Caller,
    ) -> Option<Answer> {
        if !self.is_in_memory {
            return None;
        }
        let mut verdict = Verdict::new(enforcer);
        let decided =
            enforcer.decide_at_once(&caller.view(request, enforcer.policy()), &mut verdict)?;
        Some(self.answer(decided.as_ref().map(|()| &verdict), request.headers()))
    }

    async fn decide_later(
        self: Arc<Self>,
        enforcer: Current,
        head: Request<()>,
        caller: Caller,
    ) -> (Answer, Request<()>) {
        let view = caller.view(&head, enforcer.policy());
        let mut verdict = enforcer.decide_request(&view, Mode::Serve).await;
        let answer = match verdict.as_mut().ok().and_then(Verdict::take_tab) {
            Some(tab) => Ok(Report::Tab(Some(tab))),
            None => self.answer(verdict.as_ref(), head.headers()),
        };
        (answer, head)
    }

    #[inline(always)]
    fn answer(&self, verdict: Result<&Verdict<'_>, &Error>, request: &HeaderMap) -> Answer {
        let rejection = match verdict {
            Ok(verdict) => match verdict.rejection() {
                None => return Ok(Report::Headers(verdict.headers())),
                Some(rejection) => rejection,
            },
            Err(error) => error.clone().into(),
        };
        Err(Box::new(self.response_to(rejection, request)))
    }

    fn response_to(&self, rejection: Rejection, request: &HeaderMap) -> Response<Bytes> {
        let Some(reject) = &self.reject else {
            return rejection.into_response_to(request);
        };
        let mut response = reject(&rejection);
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
            decision: Pin<Box<dyn Future<Output = (Answer, Request<()>)> + Send>>,
            waiting: Option<(S, B)>,
        },
        Admitted {
            #[pin]
            response: S::Future,
            report: Report,
        },
        Settling {
            work: Pin<Box<dyn Future<Output = (HeaderMap, Option<Tab>)> + Send>>,
            response: Option<Box<S::Response>>,
        },
        Rejected {
            response: Box<Response<Bytes>>,
        },
    }
}

/// What to tell an admitted client.
enum Report {
    Lone(Current, Quota),
    Headers(RateLimitHeaders),
    /// It gives the headers once it has seen the response.
    Tab(Option<Tab>),
}

impl<S: Service<Request<B>>, B> State<S, B> {
    #[inline(always)]
    fn after(answer: Answer, service: &mut S, request: Request<B>) -> Self {
        match answer {
            Ok(report) => Self::Admitted {
                response: service.call(request),
                report,
            },
            Err(response) => Self::Rejected { response },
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
                Report::Lone(enforcer, quota) => enforcer.report_lone(*quota, headers),
                Report::Headers(own) => std::mem::take(own).apply(headers),
                Report::Tab(tab) => {
                    let settling = State::settling(tab.take().expect("it is shown once"), response);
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
    fn settling(tab: Tab, mut response: Response<R>) -> Self {
        let (status, has_body) = (response.status(), !response.body().is_end_stream());
        let mut headers = std::mem::take(response.headers_mut());
        Self::Settling {
            work: Box::pin(async move {
                let tab = tab.answered(status, &mut headers, has_body).await;
                (headers, tab)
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
                let (headers, tab) = ready!(work.as_mut().poll(cx));
                let mut response = *response.take().expect("a response comes once");
                *response.headers_mut() = headers;
                Poll::Ready(Ok(response.map(|body| ResponseBody::answered(body, tab))))
            }
            Projected::Rejected { response } => Poll::Ready(Ok(
                std::mem::take(&mut **response).map(ResponseBody::rejected)
            )),
            _ => unreachable!("the decision and the service's response have come"),
        }
    }
}
