//! `POST /token`. Every grant ends in the same kind of access token.

use std::sync::Arc;

use axum::{
    Extension,
    extract::{Request, State},
    response::Response,
};
use bytes::Bytes;
use http::{HeaderMap, Method};
use serde_json::{Value, json};

use super::{
    EXCHANGE, JWT_BEARER, change_state,
    client_auth::Presented,
    form::{Form, read_small_body},
};
use crate::{
    audit::Event,
    clock::{self, HOUR, Seconds},
    gate::GateRef,
    identity::{Binding, NONCE_HEADER, PROOF_HEADER, Proof, Refusal, Target},
    listener::{Arrival, json_response},
    secret::{base64, sha256},
    store::{Agent, Invite},
};

/// An enrolment that needs no invite outlasts its tokens by one to two of these, and so do its sessions.
const IDLE_STEP: Seconds = HOUR;

pub struct TokenRequest {
    pub gate: GateRef,
    pub arrival: Arrival,
    pub headers: HeaderMap,
    body: Bytes,
    pub form: Form,
    pub client: Presented,
    /// Whose grant it is, once that is known.
    pub agent: Option<Arc<Agent>>,
    /// More for the audit log, and not for the client.
    pub detail: Option<String>,
}

pub async fn token(
    State(gate): State<GateRef>,
    Extension(arrival): Extension<Arrival>,
    request: Request,
) -> Response {
    let peer = arrival.peer;
    let refuse = |refusal: Refusal, agent: Option<&Agent>, detail: Option<&str>| {
        if refusal != Refusal::NonceNeeded {
            let words = detail.map_or(refusal.to_string(), |detail| format!("{detail}; {refusal}"));
            gate.audit.turned_away(Event::Token, agent, &words, peer);
        }
        refusal.at_server()
    };
    let mut response = match TokenRequest::read(gate.clone(), arrival, request).await {
        Ok(mut request) => match request.grant().await {
            Ok(answer) => {
                request.agent.iter().for_each(|agent| request.arrival.note_agent(agent));
                json_response(&answer)
            }
            Err(refusal) => refuse(refusal, request.agent.as_deref(), request.detail.as_deref()),
        },
        Err(refusal) => refuse(refusal, None, None),
    };
    response.headers_mut().insert(NONCE_HEADER, gate.identity.nonces.header_value());
    response
}

impl TokenRequest {
    pub async fn read(gate: GateRef, arrival: Arrival, request: Request) -> Result<Self, Refusal> {
        let (head, body) = request.into_parts();
        let body = read_small_body(body).await?;
        let form = Form::parse(&body)?;
        Ok(Self {
            client: Presented::read(&head.headers, &form)?,
            gate,
            arrival,
            headers: head.headers,
            body,
            form,
            agent: None,
            detail: None,
        })
    }

    async fn grant(&mut self) -> Result<Value, Refusal> {
        match (self.form.get("grant_type"), self.arrival.certificate().cloned()) {
            (Some("client_credentials"), Some(certificate)) if !self.client.has_assertion() => {
                self.by_certificate(&certificate).await
            }
            (Some("client_credentials"), _) => self.client_credentials(),
            (Some("authorization_code"), _) => self.authorization_code().await,
            (Some("refresh_token"), _) => self.refresh().await,
            (Some(EXCHANGE), _) => self.exchange().await,
            (Some(JWT_BEARER), _) => self.jwt_bearer().await,
            (Some(_), _) => Err(Refusal::UnsupportedGrant),
            (None, _) => Err(Refusal::BadRequest("grant_type is missing; the body must be a form")),
        }
    }

    /// What the caller has shown that it holds, which has to be `wanted` if that is given. A proof is used up.
    pub fn possession(&self, wanted: Option<&Binding>) -> Result<Option<Binding>, Refusal> {
        match wanted {
            Some(certificate @ Binding::Certificate(_)) => {
                self.arrival.check_certificate(certificate).map_err(|_| {
                    Refusal::BadGrant(
                        "the grant is bound to a client certificate, and this connection has another or none",
                    )
                })?;
                return Ok(Some(certificate.clone()));
            }
            None if !self.headers.contains_key(PROOF_HEADER) => {
                return Ok(self.arrival.certificate().map(|certificate| certificate.binding.clone()));
            }
            _ => {}
        }
        let endpoint = format!("{}/token", self.arrival.url.origin);
        let proof = Proof::verify(
            &self.headers,
            &Target { method: &Method::POST, url: &endpoint, token_hash: None },
        )?;
        let binding = proof.key.binding();
        if wanted.is_some_and(|wanted| *wanted != binding) {
            return Err(Refusal::BadProof("the proof must be made with the enrolled key"));
        }
        self.gate.identity.nonces.spend(&proof, clock::now())?;
        proof.into_body().check(&self.body)?;
        Ok(Some(binding))
    }

    fn client_credentials(&mut self) -> Result<Value, Refusal> {
        let registry = self.gate.identity.registry();
        let id = self.client.client_id.as_deref().ok_or(Refusal::BadClient(
            "a client_assertion is needed, or a client certificate at the port for those",
        ))?;
        let agent = registry.agent(id).ok_or(Refusal::UnknownAgent)?;
        let (key, assertion) = self.client.by_enrolled_key(agent)?;
        self.agent = Some(agent.clone());
        registry.active_agent(id, clock::now())?;
        // The proof comes first, since its refusal tells the client the nonce and the gate's time.
        self.possession(Some(&key.binding()))?;
        // The issuer alone: another server could have coaxed out an assertion for our endpoint's URL.
        assertion.check(&[self.arrival.url.issuer()])?;
        let upstream = self.form.resource(&self.arrival.url)?;
        self.gate.oauth.assertions.spend(id, &assertion)?;
        self.issue(id, upstream.as_deref(), None)
    }

    fn token_lifetime(&self, own: Option<Seconds>) -> Seconds {
        own.unwrap_or(self.gate.settings().config.access_token_lifetime)
    }

    /// The enrolment of a caller that needs no invite. The same terms and key lead to the same one, so its
    /// sessions outlive its tokens, and most renewals write nothing.
    pub async fn admit(&self, terms: Invite, binding: Option<Binding>) -> Result<String, Refusal> {
        let id = base64(&sha256(json!([terms, binding, self.form.get("actor_id")]).to_string())[..16]);
        let (registry, now) = (self.gate.identity.registry(), clock::now());
        let parents_end =
            terms.parent.as_ref().and_then(|parent| registry.agent(parent)).map(|parent| parent.expires_at);
        let needed = now + self.token_lifetime(terms.token_lifetime) + IDLE_STEP;
        if registry
            .active_agent(&id, now)
            .is_ok_and(|agent| agent.expires_at >= parents_end.unwrap_or(needed).min(needed))
        {
            return Ok(id);
        }
        let admit = move |store: &crate::store::Store| {
            Ok(store.admit(&id, &terms, binding.as_ref(), now, needed + IDLE_STEP)?.then_some(id))
        };
        change_state(&self.gate, admit).await?.ok_or(Refusal::Blocked)
    }

    pub fn issue(
        &self,
        agent: &str,
        upstream: Option<&str>,
        latest_end: Option<Seconds>,
    ) -> Result<Value, Refusal> {
        let (registry, now) = (self.gate.identity.registry(), clock::now());
        let agent = registry.active_agent(agent, now)?;
        let end = agent.expires_at.min(now + self.token_lifetime(agent.token_lifetime));
        let end = latest_end.map_or(end, |latest| latest.min(end));
        self.gate.presences.of(agent).note_visit(end);
        self.gate.audit.admitted(Event::Token, agent, self.arrival.peer, self.detail.as_deref());
        let mut answer = json!({
            "access_token": registry.mint(agent, (&self.arrival.url, upstream), now, end),
            "token_type": if matches!(agent.binding, Some(Binding::Key(_))) { "DPoP" } else { "Bearer" },
            "expires_in": end - now,
        });
        if agent.is_operators() {
            answer["enrolment_expires_in"] = (agent.expires_at - now).into();
        }
        Ok(answer)
    }
}
