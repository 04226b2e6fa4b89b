//! The response to a request that is turned away.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::body::{Body, to_bytes};
use axum::response::{IntoResponse, IntoResponseParts, ResponseParts};
use bytes::Bytes;
use http::request::Parts;
use http::{Response, StatusCode};

use crate::policy::{ActiveRule, Rule};
use crate::web::{RateLimitHeaders, Rejection, grpc};

pub(super) type Hook =
    Arc<dyn Fn(&Rejection, &Parts, Option<&Rule>) -> Response<Body> + Send + Sync>;

pub(super) enum Reply {
    Ready(Response<Bytes>),
    /// The hook has yet to see the request, which was borrowed while it was decided.
    ForHook(Hook, Rejection, Option<Arc<ActiveRule>>),
    /// The hook's body is read whole, since its errors could not pass as those of the service's.
    Reading(Pin<Box<dyn Future<Output = Response<Bytes>> + Send>>),
}

impl Reply {
    pub fn show_to_hook(&mut self, request: Parts) {
        let Self::ForHook(hook, rejection, rule) = self else {
            return;
        };
        let rule = rule.as_deref().map(ActiveRule::rule);
        let (mut head, body) = hook(rejection, &request, rule).into_parts();
        // 200 is what a response has when nobody set its status. gRPC alone sends errors with it.
        if head.status == StatusCode::OK && !grpc::is_answer(&head.headers) {
            head.status = rejection.status();
        }
        rejection.headers().apply(&mut head.headers);
        let rejection = rejection.clone();
        *self = Self::Reading(Box::pin(async move {
            match to_bytes(body, usize::MAX).await {
                Ok(body) => Response::from_parts(head, body),
                Err(_) => rejection.into_response_to(&request.headers),
            }
        }));
    }

    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Response<Bytes>> {
        match self {
            Self::Ready(response) => Poll::Ready(std::mem::take(response)),
            Self::Reading(response) => response.as_mut().poll(cx),
            Self::ForHook(..) => unreachable!("the hook has seen the request by now"),
        }
    }
}

/// An axum handler can return a rejection.
impl IntoResponse for Rejection {
    fn into_response(self) -> Response<Body> {
        Rejection::into_response(self).map(Body::from)
    }
}

/// An axum handler can return `(headers, body)`.
impl IntoResponseParts for RateLimitHeaders {
    type Error = std::convert::Infallible;

    fn into_response_parts(self, mut parts: ResponseParts) -> Result<ResponseParts, Self::Error> {
        self.apply(parts.headers_mut());
        Ok(parts)
    }
}
