//! An agent's requests to a gate, each with a fresh proof.

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, header};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    channel::{Channel, ClientError, refusal},
    tokens::{Actor, Grant, Held},
};
use crate::{
    clock::{self, MINUTE, Seconds},
    identity::{NONCE_HEADER, PROOF_HEADER, SignedBody, SigningKey},
    secret::random_id,
    wire::Reply,
};

/// A stale nonce, a moved clock and a voided token each cost one try.
const TRIES: usize = 4;

pub struct Client {
    pub channel: Channel,
    pub(super) grant: Grant,
    pub(super) key: SigningKey,
    pub(super) held: Held,
    proof_header: Value,
    heard: Mutex<Heard>,
}

/// What the gate's last reply said.
#[derive(Default)]
struct Heard {
    nonce: Option<String>,
    /// The gate's clock minus ours. It may be years.
    clock_offset: Seconds,
}

#[derive(Serialize)]
struct Proof<'a> {
    jti: String,
    htm: &'a str,
    htu: String,
    iat: Seconds,
    #[serde(skip_serializing_if = "Option::is_none")]
    ath: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    nonce: Option<String>,
    /// A tunnel ends TLS, and could otherwise put another call under this proof.
    body_sha256: String,
}

pub fn headers<const N: usize>(pairs: [(HeaderName, &str); N]) -> HeaderMap {
    pairs.into_iter().filter_map(|(name, value)| Some((name, value.parse().ok()?))).collect()
}

impl Client {
    pub(super) fn new(channel: Channel, grant: Grant, key: SigningKey) -> Self {
        let proof_header = json!({"typ": "dpop+jwt", "jwk": key.public.jwk()});
        Self { channel, grant, key, proof_header, heard: Mutex::default(), held: Held::default() }
    }

    pub(super) fn gate_time(&self) -> Seconds {
        clock::now() + self.heard.lock().clock_offset
    }

    /// Sends a request with a proof, again if the gate turned it down for a nonce or its clock. Such a
    /// refusal comes before anything runs. A refusal of the caller is an error, and any other reply is not.
    pub(super) async fn send_proved(
        &self,
        method: &Method,
        path: &str,
        headers: &HeaderMap,
        token_hash: Option<&str>,
        body: impl Fn() -> Bytes,
    ) -> Result<Reply, ClientError> {
        let refused = if token_hash.is_some() { StatusCode::UNAUTHORIZED } else { StatusCode::BAD_REQUEST };
        let mut tries = 1..TRIES;
        loop {
            let (time, body) = (self.gate_time(), body());
            let proof = Proof {
                jti: random_id(),
                htm: method.as_str(),
                htu: [&self.channel.url().origin, path].concat(),
                iat: time,
                ath: token_hash,
                nonce: self.heard.lock().nonce.clone(),
                body_sha256: SignedBody::hash(&body),
            };
            let (proof, mut headers) = (self.key.sign(self.proof_header.clone(), &proof), headers.clone());
            headers.extend(HeaderValue::try_from(proof).ok().map(|proof| (PROOF_HEADER, proof)));
            let reply = self.channel.send(method.clone(), path, headers, body).await?;
            self.hear(&reply.head.headers);
            if reply.head.status != refused {
                return Ok(reply);
            }
            let error = refusal(reply).await;
            let is_curable = error.is("use_dpop_nonce")
                || (error.is("invalid_dpop_proof") && (self.gate_time() - time).abs() > MINUTE);
            if !is_curable || tries.next().is_none() {
                return Err(error);
            }
        }
    }

    fn hear(&self, headers: &HeaderMap) {
        let text = |name| headers.get(name).and_then(|value: &HeaderValue| value.to_str().ok());
        let mut heard = self.heard.lock();
        if let Some(nonce) = text(NONCE_HEADER).filter(|nonce| nonce.len() <= 256) {
            heard.nonce = Some(nonce.to_owned());
        }
        if let Some(time) = text(header::DATE).and_then(|date| httpdate::parse_http_date(date).ok()) {
            heard.clock_offset = clock::from_system(time) - clock::now();
        }
    }

    /// An MCP request, as this agent or for an `actor`. Tokens renew unseen.
    pub async fn send(
        &self,
        actor: Option<&Actor>,
        method: Method,
        path: &str,
        mut headers: HeaderMap,
        body: Bytes,
    ) -> Result<Reply, ClientError> {
        let (mut refused, mut tries) = (None, 1..TRIES);
        loop {
            let token = match actor {
                Some(actor) => self.token_for(actor, refused.as_ref()).await?,
                None => self.token(refused.as_ref()).await?,
            };
            headers.insert(header::AUTHORIZATION, token.authorization.clone());
            match self.send_proved(&method, path, &headers, Some(&token.hash), || body.clone()).await {
                // Its key was rotated, or the gate was rolled back to before it had that key.
                Err(error) if error.is("invalid_token") && tries.next().is_some() => refused = Some(token),
                outcome => return outcome,
            }
        }
    }
}
