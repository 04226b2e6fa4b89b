//! The same pacing for reqwest, whose requests are not those of the `http` crate.

use http::Extensions;
use http::request::Parts;
use reqwest_middleware::reqwest::{Request, Response};
use reqwest_middleware::{Error, Middleware, Next, Result};

use super::PacingLayer;

/// A request that gets no turn fails with an `Error::Middleware` that holds a
/// [`NoTurn`](super::NoTurn).
#[async_trait::async_trait]
impl Middleware for PacingLayer {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response> {
        let head = head_of(&request, extensions)?;
        let (key, cost) = (self.key_of(&head), self.cost_of(&head));
        let turn = self.wait_for_turn(&key, cost).await;
        turn.map_err(Error::middleware)?
            .map_err(Error::middleware)?;
        let response = next.run(request, extensions).await?;
        let obeyed = self.obey(&key, response.status(), response.headers()).await;
        obeyed.map(|()| response).map_err(Error::middleware)
    }
}

/// The request as `with_key` and `with_cost` take it.
fn head_of(request: &Request, extensions: &Extensions) -> Result<Parts> {
    let (mut head, ()) = http::Request::new(()).into_parts();
    head.method = request.method().clone();
    head.uri = request.url().as_str().parse().map_err(Error::middleware)?;
    head.version = request.version();
    head.headers = request.headers().clone();
    head.extensions = extensions.clone();
    Ok(head)
}
