//! The two grants of a client that signed in with a browser: its code, and then its refresh tokens.

use serde_json::Value;

use super::{change_state, client_auth::Assertion, token::TokenRequest};
use crate::{
    clock,
    identity::{Binding, PROOF_HEADER, Refusal},
    secret::{base64, sha256},
    store::{Exchanged, Grant, RefreshToken, Refreshed, Store},
};

const ENDED: Refusal =
    Refusal::BadGrant("the grant was revoked or has ended; sign in again, with a new invite");

impl TokenRequest {
    pub async fn authorization_code(&mut self) -> Result<Value, Refusal> {
        let code = self.form.get("code").ok_or(Refusal::BadRequest("code is missing"))?.to_owned();
        let grant = self
            .find_grant(move |store| store.grant_by_code(&code), "the code is not known; sign in again")
            .await?;
        let assertion = self.check_client(&grant).await?;
        let terms = &grant.terms;
        let verifier = self.form.get("code_verifier").filter(|verifier| (43..=128).contains(&verifier.len()));
        if verifier.is_none_or(|verifier| base64(sha256(verifier)) != terms.challenge) {
            return Err(Refusal::BadGrant("the code_verifier is missing, or does not fit the challenge"));
        }
        if self.form.get("redirect_uri").is_some_and(|uri| uri != terms.redirect_uri) {
            return Err(Refusal::BadGrant("the redirect_uri is not the one that was authorized"));
        }
        let must_prove = (grant.needs_dpop && self.arrival.certificate().is_none())
            || terms.client.needs_dpop
            || terms.wanted_key.is_some();
        if must_prove && !self.headers.contains_key(PROOF_HEADER) {
            return Err(Refusal::BadProof(
                "this sign-in needs a DPoP proof; for a client without DPoP, invite without --require-dpop",
            ));
        }
        let binding = self.possession(terms.wanted_key.clone().map(Binding::Key).as_ref())?;
        self.spend_assertion(&grant, assertion)?;

        let agent = grant.agent.clone();
        match change_state(&self.gate, move |store| {
            store.exchange_code(&agent, binding.as_ref(), clock::now())
        })
        .await?
        {
            Exchanged::First(refresh_token) => {
                self.gate.identity.await_first_use(&grant.agent);
                self.answer(&grant, &refresh_token)
            }
            Exchanged::Again => Err(self.report_theft(Refusal::BadGrant(
                "the code was used before, so its grant is revoked; sign in again",
            ))),
            Exchanged::TooLate => Err(Refusal::BadGrant(
                "the code has expired or was revoked; sign in again, with a new invite",
            )),
        }
    }

    pub async fn refresh(&mut self) -> Result<Value, Refusal> {
        const UNKNOWN: &str = "the refresh token is not known; sign in again";
        let token =
            self.form.get("refresh_token").and_then(RefreshToken::parse).ok_or(Refusal::BadGrant(UNKNOWN))?;
        let lookup = token.clone();
        let grant = self.find_grant(move |store| store.grant_by_refresh_token(&lookup), UNKNOWN).await?;
        let assertion = self.check_client(&grant).await?;
        let is_vouched_for = |agent: &&_| self.gate.settings().has_issuer_of(agent);
        self.gate
            .identity
            .registry()
            .active_agent(&grant.agent, clock::now())
            .ok()
            .map(|agent| &**agent)
            .filter(is_vouched_for)
            .ok_or(ENDED)?;
        // A Bearer grant stays one. Otherwise whoever stole its token could bind it to a key of theirs.
        grant.binding.as_ref().map(|binding| self.possession(Some(binding))).transpose()?;
        self.spend_assertion(&grant, assertion)?;

        let grace = self.gate.settings().config.oauth.refresh_grace;
        let next =
            match change_state(&self.gate, move |store| store.refresh(&token, grace, clock::now())).await? {
                Refreshed::Rotated(next) => next,
                Refreshed::Repeated(next) => {
                    self.detail =
                        Some("the previous refresh token was used again, and got the same successor".into());
                    next
                }
                Refreshed::Stale => {
                    return Err(Refusal::BadGrant("the refresh token was replaced; use the newest"));
                }
                Refreshed::Stolen => {
                    return Err(self.report_theft(Refusal::BadGrant(
                        "a replaced refresh token was used again, so the grant is revoked; sign in again",
                    )));
                }
            };
        self.answer(&grant, &next)
    }

    async fn find_grant(
        &mut self,
        find: impl FnOnce(&Store) -> anyhow::Result<Option<Grant>> + Send + 'static,
        unknown: &'static str,
    ) -> Result<Grant, Refusal> {
        let grant = change_state(&self.gate, find).await?.ok_or(Refusal::BadGrant(unknown))?;
        self.agent = self.gate.identity.registry().agent(&grant.agent).cloned();
        Ok(grant)
    }

    async fn check_client(&self, grant: &Grant) -> Result<Option<Assertion>, Refusal> {
        let (url, terms) = (&self.arrival.url, &grant.terms);
        // The operator's pin is newer than the copy that was made at sign-in.
        let pinned = self.gate.settings().config.oauth.clients.get(&terms.client_id).cloned();
        let assertion = self
            .client
            .by_client(&self.gate, url, &terms.client_id, pinned.as_ref().unwrap_or(&terms.client))
            .await?;
        // A client may name the whole gate by habit, and still gets no more than was authorized.
        if self
            .form
            .resource(url)?
            .zip(terms.upstream.as_ref())
            .is_some_and(|(asked, granted)| asked != *granted)
        {
            return Err(Refusal::BadTarget);
        }
        Ok(assertion)
    }

    fn spend_assertion(&self, grant: &Grant, assertion: Option<Assertion>) -> Result<(), Refusal> {
        assertion.map_or(Ok(()), |assertion| self.gate.oauth.assertions.spend(&grant.agent, &assertion))
    }

    fn answer(&self, grant: &Grant, refresh_token: &RefreshToken) -> Result<Value, Refusal> {
        let upstream = grant.terms.upstream.clone().or(self.form.resource(&self.arrival.url)?);
        let mut answer = self.issue(&grant.agent, upstream.as_deref(), None).map_err(|_| ENDED)?;
        (answer["refresh_token"], answer["scope"]) =
            (refresh_token.reveal().into(), grant.terms.scope.as_str().into());
        Ok(answer)
    }

    /// Not left to the record of refusals, which a flood can crowd.
    fn report_theft(&self, refusal: Refusal) -> Refusal {
        if let Some(agent) = &self.agent {
            tracing::warn!("the credentials of {} may have been stolen: {refusal}", agent.name);
            self.gate.audit.ended(agent, self.arrival.peer, &refusal.to_string());
        }
        refusal
    }
}
