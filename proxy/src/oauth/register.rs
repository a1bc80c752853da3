//! `POST /register` (RFC 7591). With an invite, a public key becomes an enrolment. Without one, a client
//! gets an id for the code flow, which grants nothing.

use axum::{
    Extension,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Client, Metadata, SCOPE, change_state, client::Proof, client_auth::client_secret, form::read_small_body,
};
use crate::{
    audit::Event,
    clock,
    gate::GateRef,
    identity::{Code, PublicKey, Refusal, Scheme, credentials},
    listener::{Arrival, json_response},
};

pub async fn register(
    State(gate): State<GateRef>,
    Extension(arrival): Extension<Arrival>,
    request: Request,
) -> Response {
    let (head, body) = request.into_parts();
    let answer = async {
        let metadata: Value = serde_json::from_slice(&read_small_body(body).await?).unwrap_or_default();
        if !metadata.is_object() {
            return Err(Refusal::BadMetadata("the body must be a JSON object"));
        }
        // Some clients send their last access token along.
        let invite = credentials(&head.headers)
            .ok()
            .filter(|(scheme, _)| *scheme == Scheme::Bearer)
            .and_then(|(_, text)| Code::parse(text));
        match invite {
            Some(invite) => enrol(&gate, &arrival, invite, &metadata).await,
            None if wants_enrolment(&metadata) && metadata["redirect_uris"][0].is_null() => {
                Err(Refusal::BadInvite)
            }
            None => register_client(&gate, &metadata),
        }
    };
    match answer.await {
        Ok(answer) => (StatusCode::CREATED, json_response(&answer)).into_response(),
        Err(refusal) => {
            gate.audit.rejected(Event::Enrol, &refusal.into(), arrival.peer);
            refusal.at_server()
        }
    }
}

fn wants_enrolment(metadata: &Value) -> bool {
    metadata["grant_types"].as_array().is_some_and(|grants| grants.contains(&"client_credentials".into()))
}

async fn enrol(gate: &GateRef, arrival: &Arrival, invite: Code, metadata: &Value) -> Result<Value, Refusal> {
    // Before the invite is touched, so that a mistake here does not use it up.
    let key = enrolled_key(metadata).map_err(Refusal::BadMetadata)?;
    let enrolled = key.clone();
    let Some(agent) =
        change_state(gate, move |store| store.enrol_key(&invite, &enrolled, clock::now())).await?
    else {
        gate.oauth.throttle.wrong_guess(None).await;
        return Err(Refusal::BadInvite);
    };
    // A link's parent may have ended since.
    gate.identity.registry().active_agent(&agent.id, clock::now()).map_err(|_| Refusal::BadInvite)?;
    gate.audit.admitted(Event::Enrol, &agent, arrival.peer, None);
    tracing::info!("{} enrolled from {} with the role {}", agent.name, arrival.peer, agent.role);
    Ok(json!({
        "client_id": agent.id,
        "client_id_issued_at": agent.created_at,
        "client_name": agent.name,
        "token_endpoint_auth_method": "private_key_jwt",
        "grant_types": ["client_credentials"],
        "response_types": [],
        "jwks": {"keys": [key.jwk()]},
        "dpop_bound_access_tokens": true,
        "role": agent.role,
        "enrolment_expires_in": agent.expires_at - agent.created_at,
    }))
}

fn enrolled_key(metadata: &Value) -> Result<PublicKey, &'static str> {
    if metadata["token_endpoint_auth_method"] != "private_key_jwt" {
        return Err("token_endpoint_auth_method must be private_key_jwt");
    }
    if !wants_enrolment(metadata) {
        return Err("grant_types must hold client_credentials");
    }
    match metadata["jwks"]["keys"].as_array().map(Vec::as_slice) {
        Some([jwk]) => PublicKey::from_jwk(jwk),
        _ => Err("jwks must hold exactly one public key"),
    }
}

fn register_client(gate: &GateRef, sent: &Value) -> Result<Value, Refusal> {
    let metadata = Metadata::deserialize(sent)
        .map_err(|_| Refusal::BadMetadata("a member of the registration has the wrong type"))?;
    let (client, registry) = (Client::from_metadata(&metadata)?, gate.identity.registry());
    let id = client.seal(&registry)?;
    let method = metadata.token_endpoint_auth_method.filter(|_| client.proof != Proof::None);
    let mut answer = json!({
        "client_id": id,
        "client_id_issued_at": clock::now(),
        "client_name": client.name,
        "redirect_uris": client.redirect_uris,
        "token_endpoint_auth_method": method.as_deref().unwrap_or("none"),
        "grant_types": ["authorization_code", "refresh_token"],
        "response_types": ["code"],
        "scope": SCOPE,
    });
    if client.redirect_uris.is_empty() {
        (answer["grant_types"], answer["response_types"]) = (json!([super::JWT_BEARER]), json!([]));
    }
    if client.proof == Proof::Secret {
        (answer["client_secret"], answer["client_secret_expires_at"]) =
            (client_secret(&registry, &id).into(), 0.into());
    }
    Ok(answer)
}
