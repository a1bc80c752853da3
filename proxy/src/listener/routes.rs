//! Every route that the gate's port serves besides `/mcp`. None of them is for administration.

use axum::{
    Extension, Router,
    extract::State,
    routing::{get, post},
};
use http::{Method, StatusCode};

use super::Arrival;

use crate::{
    audit::Event,
    gate::GateRef,
    mcp::transport::legacy,
    oauth::{authorize, company, metadata, register, revoke, token},
};

pub fn routes(gate: GateRef, asks_for_certificates: bool) -> Router {
    let on_both_ports = Router::new()
        .route("/sse", get(legacy::open))
        .route("/messages", post(legacy::post))
        .route("/token", post(token::token))
        .route("/revoke", post(revoke::revoke))
        .route("/.well-known/oauth-protected-resource", get(metadata::resource))
        .route("/.well-known/oauth-protected-resource/{*path}", get(metadata::resource))
        .fallback(nothing_here);
    if asks_for_certificates {
        return on_both_ports.with_state(gate);
    }
    on_both_ports
        .route("/authorize", get(authorize::show).post(authorize::submit))
        .route("/callback", get(company::callback))
        .route("/register", post(register::register))
        .route("/.well-known/oauth-authorization-server", get(metadata::server))
        .route("/.well-known/jwks.json", get(metadata::keys))
        .route("/join", get("This link is for the agent's machine. Run there: breakgate join LINK\n"))
        .with_state(gate)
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
