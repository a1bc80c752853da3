//! How an agent gets its tokens, and those of the people or agents that it acts for.

use std::{
    sync::{Arc, Once},
    time::{Duration, Instant},
};

use http::{HeaderValue, Method, header};
use serde_json::{Value, json};

use super::{Client, ClientError, document, headers, workload::TokenFile};
use crate::{
    clock::{self, MINUTE},
    identity::LONGEST_TOKEN,
    oauth::{ACCESS_TOKEN, ASSERTION_TYPE, EXCHANGE, JWT_BEARER},
    secret::{base64, random_id, sha256},
    store::WARNING_PERIOD,
};

pub(super) enum Grant {
    Enrolled { client_id: String },
    Workload(TokenFile),
}

/// Someone that a hub acts for. To the gate, each is a delegate of the hub's.
pub struct Actor {
    name: String,
    /// Tells apart two of one name.
    id: String,
    held: Held,
}

impl Actor {
    pub fn new(name: String, id: String) -> Self {
        Self { name, id, held: Held::default() }
    }
}

pub struct AccessToken {
    pub authorization: HeaderValue,
    text: String,
    pub(super) hash: String,
    /// By our own steady clock, since the gate's says nothing about ours.
    renew_at: Instant,
}

/// Locked while a token is fetched, so that parallel calls share it.
#[derive(Default)]
pub(super) struct Held(tokio::sync::Mutex<Option<Arc<AccessToken>>>);

type Fields<'a> = Vec<(&'a str, String)>;

impl Held {
    /// A token that is good for now, and not `refused`.
    async fn get<F: Future<Output = Result<Value, ClientError>>>(
        &self,
        refused: Option<&Arc<AccessToken>>,
        fetch: impl FnOnce() -> F,
    ) -> Result<Arc<AccessToken>, ClientError> {
        let mut held = self.0.lock().await;
        let is_good = |token: &&Arc<AccessToken>| {
            Instant::now() < token.renew_at && !refused.is_some_and(|bad| Arc::ptr_eq(bad, token))
        };
        if let Some(token) = held.as_ref().filter(is_good) {
            return Ok(token.clone());
        }
        let answer = Box::pin(fetch()).await?;
        let text = answer["access_token"].as_str().unwrap_or_default();
        let authorization = HeaderValue::try_from(format!("DPoP {text}")).ok().filter(|_| !text.is_empty());
        let lifetime = answer["expires_in"].as_i64().unwrap_or(0).clamp(0, LONGEST_TOKEN);
        let token = AccessToken {
            authorization: authorization.ok_or_else(|| ClientError::Lost("it holds no token".into()))?,
            text: text.to_owned(),
            hash: base64(sha256(text)),
            renew_at: Instant::now() + Duration::from_secs(lifetime.unsigned_abs()) * 4 / 5,
        };
        Ok(held.insert(Arc::new(token)).clone())
    }
}

impl Client {
    pub async fn token(&self, refused: Option<&Arc<AccessToken>>) -> Result<Arc<AccessToken>, ClientError> {
        self.held.get(refused, || self.fetch_token()).await
    }

    pub(super) async fn token_for(
        &self,
        actor: &Actor,
        refused: Option<&Arc<AccessToken>>,
    ) -> Result<Arc<AccessToken>, ClientError> {
        let fields = || vec![("actor_name", actor.name.clone()), ("actor_id", actor.id.clone())];
        actor.held.get(refused, || self.exchange(fields())).await
    }

    pub fn holds_fresh_token(&self) -> bool {
        self.held
            .0
            .try_lock()
            .is_ok_and(|held| held.as_ref().is_some_and(|token| Instant::now() < token.renew_at))
    }

    async fn ask_for_token<'a>(&self, fields: impl Fn() -> Fields<'a>) -> Result<Value, ClientError> {
        let form =
            || url::form_urlencoded::Serializer::new(String::new()).extend_pairs(fields()).finish().into();
        let headers = headers([(header::CONTENT_TYPE, "application/x-www-form-urlencoded")]);
        document(self.send_proved(&Method::POST, "/token", &headers, None, form).await?).await
    }

    async fn fetch_token(&self) -> Result<Value, ClientError> {
        static WARNING: Once = Once::new();
        let url = self.channel.url();
        let id = match &self.grant {
            Grant::Enrolled { client_id } => client_id,
            Grant::Workload(file) => {
                let fields = vec![
                    ("grant_type", JWT_BEARER.into()),
                    ("assertion", file.read(url)?),
                    ("resource", url.resource.clone()),
                ];
                return self.ask_for_token(|| fields.clone()).await;
            }
        };
        let fields = || {
            let time = self.gate_time();
            let claims = json!({"iss": id, "sub": id, "aud": url.origin, "iat": time, "exp": time + MINUTE, "jti": random_id()});
            vec![
                ("grant_type", "client_credentials".into()),
                ("client_assertion_type", ASSERTION_TYPE.into()),
                ("client_assertion", self.key.sign(json!({"typ": "client-authentication+jwt"}), &claims)),
                ("resource", url.resource.clone()),
            ]
        };
        let answer = self.ask_for_token(fields).await?;
        if let Some(left) = answer["enrolment_expires_in"].as_i64().filter(|left| *left <= WARNING_PERIOD) {
            let (origin, left) = (&url.origin, clock::roughly(left));
            WARNING.call_once(|| {
                tracing::warn!("this enrolment ends in {left}; ask the operator of {origin} to run: breakgate token extend NAME");
            });
        }
        Ok(answer)
    }

    /// Exchanges this agent's token (RFC 8693), and returns the gate's answer.
    pub async fn exchange(&self, more: Fields<'_>) -> Result<Value, ClientError> {
        let mut refused = None;
        loop {
            let token = self.token(refused.as_ref()).await?;
            let usual = [
                ("grant_type", EXCHANGE),
                ("subject_token", &token.text),
                ("subject_token_type", ACCESS_TOKEN),
            ];
            let fields =
                || usual.iter().map(|(name, value)| (*name, value.to_string())).chain(more.clone()).collect();
            match self.ask_for_token(fields).await {
                // Our own token may have been voided since.
                Err(error) if error.is("invalid_request") && refused.is_none() => refused = Some(token),
                outcome => return outcome,
            }
        }
    }
}
