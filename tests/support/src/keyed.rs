//! A key-bound agent that makes its own ES256 proofs, so that a test can get each part wrong.

use aws_lc_rs::{
    digest::{SHA256, digest},
    rand::SystemRandom,
    signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair},
};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};

use crate::{Answer, Gate, Mcp, Value, http, json, now};

pub fn base64(bytes: impl AsRef<[u8]>) -> String {
    URL_SAFE_NO_PAD.encode(bytes)
}

pub fn hash(text: &str) -> String {
    base64(digest(&SHA256, text.as_bytes()))
}

pub fn random() -> String {
    let mut bytes = [0; 32];
    aws_lc_rs::rand::fill(&mut bytes).unwrap();
    base64(bytes)
}

pub struct Key(EcdsaKeyPair);

impl Default for Key {
    fn default() -> Self {
        Self(EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap())
    }
}

impl Key {
    pub fn point(&self) -> &[u8] {
        self.0.public_key().as_ref()
    }

    pub fn jwk(&self) -> Value {
        let point = self.point();
        json!({"crv": "P-256", "kty": "EC", "x": base64(&point[1..33]), "y": base64(&point[33..])})
    }

    pub fn thumbprint(&self) -> String {
        hash(&self.jwk().to_string())
    }

    pub fn sign(&self, jwt: &Jwt) -> String {
        let signed = format!("{}.{}", base64(jwt.header.to_string()), base64(jwt.claims.to_string()));
        format!("{signed}.{}", base64(self.0.sign(&SystemRandom::new(), signed.as_bytes()).unwrap()))
    }

    pub fn proof(&self, url: &str, nonce: &str) -> Jwt {
        let claims = json!({"jti": random(), "htm": "POST", "htu": url, "iat": now(), "nonce": nonce});
        Jwt { header: json!({"typ": "dpop+jwt", "alg": "ES256", "jwk": self.jwk()}), claims }
    }

    pub fn registration(&self) -> Value {
        json!({"token_endpoint_auth_method": "private_key_jwt", "grant_types": ["client_credentials"], "jwks": {"keys": [self.jwk()]}})
    }
}

#[derive(Clone)]
pub struct Jwt {
    pub header: Value,
    pub claims: Value,
}

impl Jwt {
    pub fn decode(text: &str) -> Self {
        let part = |index| {
            serde_json::from_slice(&URL_SAFE_NO_PAD.decode(text.split('.').nth(index).unwrap()).unwrap())
                .unwrap()
        };
        Self { header: part(0), claims: part(1) }
    }

    pub fn assertion(client_id: &str, issuer: &str) -> Self {
        let claims =
            json!({"iss": client_id, "sub": client_id, "aud": issuer, "exp": now() + 60, "jti": random()});
        Self { header: json!({"alg": "ES256"}), claims }
    }

    pub fn with(mut self, claim: &str, value: impl Into<Value>) -> Self {
        self.claims[claim] = value.into();
        self
    }

    pub fn with_header(mut self, member: &str, value: impl Into<Value>) -> Self {
        self.header[member] = value.into();
        self
    }
}

pub const ASSERTION_TYPE: &str = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer";

pub fn register(gate: &Gate, code: &str, metadata: &Value) -> Answer {
    Answer::of(gate.client.post(format!("{}/register", gate.url)).bearer_auth(code).json(metadata))
}

pub fn fresh_nonce(gate: &Gate) -> String {
    let form = [("grant_type", "none")];
    Answer::of(gate.client.post(format!("{}/token", gate.url)).form(&form)).header("dpop-nonce").to_owned()
}

/// A request to `/token`, with a proof if there is a key.
pub fn grant(gate: &Gate, key: Option<&Key>, fields: &[(&str, &str)]) -> Answer {
    let (url, mut form) =
        (format!("{}/token", gate.url), std::collections::BTreeMap::from_iter(fields.iter().copied()));
    form.retain(|_, value| !value.is_empty());
    let proof = key.map(|key| key.sign(&key.proof(&url, &fresh_nonce(gate))));
    Answer::of(
        proof
            .into_iter()
            .fold(gate.client.post(&url).form(&form), |request, proof| request.header("dpop", proof)),
    )
}

/// An MCP request with a token that is bound to this key.
pub fn send_bound(gate: &Gate, key: &Key, token: &str, message: &Value) -> Answer {
    let agent = Mcp::new(gate.client.clone(), format!("{}/mcp", gate.url), format!("DPoP {token}"));
    let proof = key.proof(&agent.url, &fresh_nonce(gate)).with("ath", hash(token));
    Answer::of(agent.post(message.to_string()).header("dpop", key.sign(&proof)))
}

pub struct KeyedAgent {
    pub key: Key,
    pub client_id: String,
    pub issuer: String,
    pub nonce: String,
    pub token: String,
    client: reqwest::blocking::Client,
}

impl KeyedAgent {
    pub fn enrol(gate: &Gate, name: &str, role: &str) -> Self {
        let key = Key::default();
        let answer =
            register(gate, &gate.text(&["invite", name, "--role", role], "code"), &key.registration());
        assert_eq!(answer.status, 201, "{answer:?}");
        let mut agent = Self::registered(gate, key, answer.json()["client_id"].as_str().unwrap());
        agent.renew(gate);
        agent
    }

    /// One that has no token yet.
    pub fn registered(gate: &Gate, key: Key, client_id: &str) -> Self {
        Self {
            key,
            client_id: client_id.to_owned(),
            issuer: gate.url.clone(),
            nonce: fresh_nonce(gate),
            token: String::new(),
            client: gate.client.clone(),
        }
    }

    #[track_caller]
    pub fn renew(&mut self, gate: &Gate) {
        (self.client, self.nonce) = (gate.client.clone(), fresh_nonce(gate));
        let answer = self.ask_for_token();
        self.token =
            answer.json()["access_token"].as_str().unwrap_or_else(|| panic!("{answer:?}")).to_owned();
    }

    pub fn assertion(&self) -> Jwt {
        Jwt::assertion(&self.client_id, &self.issuer)
    }

    pub fn token_proof(&self) -> Jwt {
        self.key.proof(&format!("{}/token", self.issuer), &self.nonce)
    }

    pub fn ask_for_token(&self) -> Answer {
        self.token_request(&self.key.sign(&self.assertion()), Some(&self.key.sign(&self.token_proof())), &[])
    }

    pub fn token_request(&self, assertion: &str, proof: Option<&str>, more: &[(&str, &str)]) -> Answer {
        let form = [
            ("grant_type", "client_credentials"),
            ("client_assertion_type", ASSERTION_TYPE),
            ("client_assertion", assertion),
        ];
        let request = self.client.post(format!("{}/token", self.issuer)).form(&[&form, more].concat());
        Answer::of(proof.into_iter().fold(request, |request, proof| request.header("dpop", proof)))
    }

    pub fn proof(&self) -> Jwt {
        self.key.proof(&format!("{}/mcp", self.issuer), &self.nonce).with("ath", hash(&self.token))
    }

    /// A client that sends the token, and as yet no proof.
    pub fn unproved(&self) -> Mcp {
        Mcp::new(self.client.clone(), format!("{}/mcp", self.issuer), format!("DPoP {}", self.token))
    }

    pub fn send_with(&self, proof: &str, message: &Value) -> Answer {
        Answer::of(self.unproved().post(message.to_string()).header("dpop", proof))
    }

    pub fn send(&self, message: &Value) -> Answer {
        self.send_with(&self.key.sign(&self.proof()), message)
    }

    pub fn call(&self, tool: &str, arguments: Value) -> Answer {
        self.send(&http::call(tool, arguments))
    }
}
