//! Keys and enrolments as of one moment, in memory, so that no request waits for the database.

use std::sync::Arc;

use anyhow::{Context, Result};
use aws_lc_rs::{constant_time, hmac};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    Binding, CLOCK_LEEWAY, Refusal,
    dpop::KnownKey,
    jose::{Jwt, SigningKey},
};
use crate::{
    clock::Seconds,
    listener::PublicUrl,
    secret::{base64, random_id, sha256},
    store::{Agent, Store},
};

const TOKEN_TYPE: &str = "at+jwt";

/// An access token's claims (RFC 9068). The role is not among them: it is looked up on each request.
#[derive(Serialize, Deserialize)]
pub struct Claims {
    iss: String,
    sub: String,
    pub aud: String,
    pub client_id: String,
    iat: Seconds,
    pub exp: Seconds,
    jti: String,
    series: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cnf: Option<Binding>,
    /// These two are for whoever reads the token. The gate goes by the enrolment.
    #[serde(skip_serializing_if = "Option::is_none")]
    scope: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    act: Option<Value>,
}

/// A token whose signature was good. Whether it still counts is for [`Registry::standing`].
pub struct Token {
    pub claims: Claims,
    key_id: String,
    /// What a proof's `ath` must be.
    pub hash: String,
    pub(super) key: KnownKey,
}

pub struct Registry {
    /// The first signs.
    keys: Vec<SigningKey>,
    sealing_key: hmac::Key,
    agents: HashMap<String, Arc<Agent>>,
}

impl Registry {
    pub fn load(store: &Store) -> Result<Self> {
        let keys: Vec<_> = store.signing_seeds()?.iter().map(SigningKey::from_seed).collect();
        keys.first().context("the state file has no signing key; make one with: breakgate keys rotate")?;
        let agents = store.agents()?.into_iter().map(|agent| (agent.id.clone(), Arc::new(agent))).collect();
        Ok(Self { keys, sealing_key: hmac::Key::new(hmac::HMAC_SHA256, &store.sealing_key()?), agents })
    }

    pub fn agents(&self) -> impl Iterator<Item = &Arc<Agent>> {
        self.agents.values()
    }

    pub fn agent(&self, id: &str) -> Option<&Arc<Agent>> {
        self.agents.get(id)
    }

    pub fn active_agent(&self, id: &str, now: Seconds) -> Result<&Arc<Agent>, Refusal> {
        match self.agent(id) {
            None => Err(Refusal::UnknownAgent),
            Some(agent) if agent.revoked_at.is_some() => Err(Refusal::Revoked),
            Some(agent) if !agent.is_active(now) => Err(Refusal::EnrolmentEnded),
            Some(agent) => Ok(agent),
        }
    }

    /// With an upstream's name, the token is for that one's path alone.
    pub fn mint(
        &self,
        agent: &Agent,
        (url, upstream): (&PublicUrl, Option<&str>),
        now: Seconds,
        end: Seconds,
    ) -> String {
        let mut chain = agent.name.split('/');
        let claims = Claims {
            iss: url.issuer().into(),
            sub: chain.next().unwrap_or_default().into(),
            // RFC 8693: the outermost is the one that acts now.
            act: chain.fold(None, |earlier, name| {
                Some(match earlier {
                    Some(earlier) => json!({"sub": name, "act": earlier}),
                    None => json!({"sub": name}),
                })
            }),
            scope: agent.scopes.last().map(ToString::to_string),
            aud: url.resource_of(upstream),
            client_id: agent.id.clone(),
            iat: now,
            exp: end,
            jti: random_id(),
            series: agent.series.clone(),
            cnf: agent.binding.clone(),
        };
        let key = &self.keys[0];
        key.sign(json!({"typ": TOKEN_TYPE, "kid": key.public.thumbprint}), &claims)
    }

    pub fn verify(&self, text: &str) -> Option<Token> {
        let jwt = Jwt::<Claims>::parse(text).filter(|jwt| jwt.header.typ.as_deref() == Some(TOKEN_TYPE))?;
        let key = self.key(jwt.header.kid.as_deref()?)?;
        Some(Token {
            claims: jwt.verify(&key.public)?,
            key_id: key.public.thumbprint.clone(),
            hash: base64(sha256(text)),
            key: KnownKey::new(),
        })
    }

    fn key(&self, id: &str) -> Option<&SigningKey> {
        self.keys.iter().find(|key| key.public.thumbprint == id)
    }

    /// The token's agent, unless the operator has taken the token back in one of the ways there are.
    pub fn standing(&self, token: &Token, now: Seconds) -> Result<&Arc<Agent>, Refusal> {
        self.key(&token.key_id).ok_or(Refusal::TokenNotOurs)?;
        let agent = self.active_agent(&token.claims.client_id, now)?;
        let series = &token.claims.series;
        let is_in_grace =
            agent.previous_series.as_ref().is_some_and(|(old, until)| old == series && now < *until);
        if *series == agent.series || is_in_grace { Ok(agent) } else { Err(Refusal::TokenRotated) }
    }

    /// When a token that stands now runs out, or its grace does.
    pub fn end_of(&self, token: &Token, agent: &Agent) -> Seconds {
        let grace = agent.previous_series.as_ref().filter(|_| token.claims.series != agent.series);
        grace.map_or(token.claims.exp, |(_, until)| token.claims.exp.min(*until))
    }

    /// A value that only this gate can make for these parts. `purpose` keeps one kind from passing as another.
    pub fn seal(&self, purpose: &str, parts: &[&str]) -> String {
        base64(&hmac::sign(&self.sealing_key, json!([purpose, parts]).to_string().as_bytes()).as_ref()[..24])
    }

    pub fn is_seal(&self, presented: &str, purpose: &str, parts: &[&str]) -> bool {
        constant_time::verify_slices_are_equal(presented.as_bytes(), self.seal(purpose, parts).as_bytes())
            .is_ok()
    }

    pub fn jwks(&self) -> Value {
        let describe = |key: &SigningKey| {
            let mut jwk = key.public.jwk();
            (jwk["kid"], jwk["use"], jwk["alg"]) =
                (key.public.thumbprint.as_str().into(), "sig".into(), "EdDSA".into());
            jwk
        };
        json!({"keys": self.keys.iter().map(describe).collect::<Vec<_>>()})
    }
}

impl Token {
    pub fn check_time(&self, now: Seconds) -> Result<(), Refusal> {
        if now >= self.claims.exp {
            return Err(Refusal::TokenExpired);
        }
        // Otherwise it would last for as long as the clock has gone back.
        if self.claims.iat > now + CLOCK_LEEWAY { Err(Refusal::TokenFromFuture) } else { Ok(()) }
    }
}
