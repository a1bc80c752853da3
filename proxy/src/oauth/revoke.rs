//! `POST /revoke` (RFC 7009). An unknown token gets the same 200 as a known one.

use axum::{
    Extension,
    extract::{Request, State},
    response::Response,
};
use serde_json::json;

use super::{change_state, token::TokenRequest};
use crate::{
    audit::Event,
    clock,
    gate::GateRef,
    identity::{Binding, Refusal, Token},
    listener::{Arrival, json_response},
    store::{Kind, RefreshToken},
};

pub async fn revoke(
    State(gate): State<GateRef>,
    Extension(arrival): Extension<Arrival>,
    request: Request,
) -> Response {
    let peer = arrival.peer;
    match async { give_back(TokenRequest::read(gate.clone(), arrival, request).await?).await }.await {
        Ok(()) => json_response(&json!({})),
        Err(refusal) => {
            gate.audit.rejected(Event::Revoke, &refusal.into(), peer);
            refusal.at_server()
        }
    }
}

/// A refresh token, or a token from `token issue`, ends its enrolment. Another access token ends only the
/// access tokens that are out.
async fn give_back(request: TokenRequest) -> Result<(), Refusal> {
    let TokenRequest { gate, arrival, form, client, .. } = &request;
    let (text, registry) =
        (form.get("token").ok_or(Refusal::BadRequest("token is missing"))?, gate.identity.registry());
    let is_shown_rightly = |token: &Token| match &token.claims.cnf {
        Some(certificate @ Binding::Certificate(_)) => arrival.check_certificate(certificate).is_ok(),
        _ => true,
    };
    let holder = registry
        .verify(text)
        .filter(|token| is_shown_rightly(token) && token.check_time(clock::now()).is_ok())
        .and_then(|token| Some(registry.standing(&token, clock::now()).ok()?.id.clone()));
    let (refresh_token, id) = (RefreshToken::parse(text), holder.clone());
    let grant = change_state(gate, move |store| match (id, refresh_token) {
        (Some(agent), _) => store.grant_of(&agent),
        (None, Some(token)) => store.grant_by_refresh_token(&token),
        (None, None) => Ok(None),
    });
    let grant = grant.await?;
    let id = holder.as_ref().or(grant.as_ref().map(|grant| &grant.agent));
    let Some(agent) = id.and_then(|id| registry.active_agent(id, clock::now()).ok()).cloned() else {
        return Ok(());
    };
    match (&grant, agent.kind) {
        (Some(grant), _) => {
            drop(client.by_client(gate, &arrival.url, &grant.terms.client_id, &grant.terms.client).await?)
        }
        (None, Kind::Key) => client.by_enrolled_key(&agent)?.1.check(&[arrival.url.issuer()])?,
        // These are no client that could sign an assertion, so the token itself is what they show.
        (None, _) => {}
    }
    let (id, ends_enrolment) = (agent.id.clone(), holder.is_none() || agent.kind == Kind::Token);
    change_state(gate, move |store| {
        if ends_enrolment { store.end_enrolment(&id, clock::now()) } else { store.void_tokens(&id) }
    })
    .await?;
    gate.audit.ended(
        &agent,
        arrival.peer,
        if ends_enrolment {
            "the client gave its grant back"
        } else {
            "the client gave its access token back"
        },
    );
    Ok(())
}
