//! Every route that the gate's port serves besides `/mcp`. None of them is for administration.

use std::sync::Arc;

use axum::{
    Extension, Router,
    extract::{Request, State},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use http::{Method, StatusCode, header};

use super::{Arrival, Lobby};
use crate::{
    audit::Event,
    gate::GateRef,
    mcp::transport::legacy,
    oauth::{authorize, company, metadata, register, revoke, token},
};

/// Under way at the routes that need no token.
const MOST_OPEN_REQUESTS: usize = 1024;

pub fn routes(gate: GateRef, asks_for_certificates: bool) -> Router {
    let mut open = Router::new()
        .route("/token", post(token::token))
        .route("/revoke", post(revoke::revoke))
        .route("/.well-known/oauth-protected-resource", get(metadata::resource))
        .route("/.well-known/oauth-protected-resource/{*path}", get(metadata::resource));
    if !asks_for_certificates {
        open = open
            .route("/authorize", get(authorize::show).post(authorize::submit))
            .route("/callback", get(company::callback))
            .route("/register", post(register::register))
            .route("/.well-known/oauth-authorization-server", get(metadata::server))
            .route("/.well-known/jwks.json", get(metadata::keys))
            .route("/join", get("This link is for the agent's machine. Run there: breakgate join LINK\n"));
    }
    open.layer(from_fn_with_state(Lobby::new(MOST_OPEN_REQUESTS), among_strangers))
        .route("/sse", get(legacy::open))
        .route("/messages", post(legacy::post))
        .fallback(nothing_here)
        .with_state(gate)
}

/// One HTTP/2 connection can hold hundreds of requests that never finish.
async fn among_strangers(
    State(lobby): State<Arc<Lobby>>,
    Extension(arrival): Extension<Arrival>,
    request: Request,
    next: Next,
) -> Response {
    let (_place, lost) = lobby.enter(arrival.peer.address());
    let crowded = || {
        (
            StatusCode::SERVICE_UNAVAILABLE,
            [(header::RETRY_AFTER, "1")],
            "the gate has too many unfinished requests; try again\n",
        )
            .into_response()
    };
    tokio::select! { response = next.run(request) => response, _ = lost => crowded() }
}

async fn nothing_here(
    State(gate): State<GateRef>,
    Extension(arrival): Extension<Arrival>,
    method: Method,
) -> (StatusCode, String) {
    let advice = format!("nothing is served at this path; the MCP URL is {}", arrival.url.resource);
    // Clients probe for metadata and icons with GET. A POST is a client that was given a wrong URL.
    if method == Method::POST {
        gate.audit.turned_away(Event::Request, None, &advice, arrival.peer);
    }
    (StatusCode::NOT_FOUND, advice + "\n")
}
