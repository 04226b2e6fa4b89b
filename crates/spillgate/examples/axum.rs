//! An axum service behind a policy.
//!
//! ```sh
//! cargo run -p spillgate --features tower --example axum
//! curl -i -X POST http://127.0.0.1:3000/login    # the fourth gets 429
//! ```

use std::net::SocketAddr;

use axum::Router;
use axum::routing::{get, post};
use spillgate::http::RateLimitLayer;
use spillgate::policy::Policy;
use tokio::net::TcpListener;

const POLICY: &str = r#"
[[rule]]
name = "login"
match = { method = "POST", path = "/login" }
limit = "3/min"

[[rule]]
name = "site"
limit = ["10/s", "1000/h"]
"#;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    // The layer reports a wrong set-up through `tracing`.
    tracing_subscriber::fmt::init();

    let policy: Policy = POLICY.parse()?;
    println!("{policy}");
    let app = Router::new()
        .route("/", get(async || "hello\n"))
        .route("/login", post(async || "welcome\n"))
        .layer(RateLimitLayer::new(policy));

    let address = std::env::args().nth(1);
    let listener = TcpListener::bind(address.as_deref().unwrap_or("127.0.0.1:3000")).await?;
    println!(
        "Try: curl -i -X POST http://{}/login",
        listener.local_addr()?
    );
    // This is what tells the layer who each client is.
    let app = app.into_make_service_with_connect_info::<SocketAddr>();
    Ok(axum::serve(listener, app).await?)
}
