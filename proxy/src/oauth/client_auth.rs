//! How a client shows who it is at `/token` and `/revoke`.

use std::collections::HashMap;

use base64::{Engine, engine::general_purpose::STANDARD};
use http::{HeaderMap, header};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Client,
    client::{Keys, Proof},
    form::Form,
};
use crate::{
    clock::{self, HOUR, Seconds},
    gate::Gate,
    identity::{CLOCK_LEEWAY, Jwt, PublicKey, Refusal, Registry},
    listener::PublicUrl,
    secret::sha256,
    store::Agent,
};

pub const ASSERTION_TYPE: &str = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer";
const LONGEST_ASSERTION: Seconds = HOUR;
const EXPIRY_LEEWAY: Seconds = 30;
const MOST_LIVE_ASSERTIONS: usize = 100_000;

/// Derived from the id, and so stored nowhere.
pub fn client_secret(registry: &Registry, client_id: &str) -> String {
    registry.seal("client secret", &[client_id])
}

/// What a request claims and shows. None of it is checked yet.
pub struct Presented {
    pub client_id: Option<String>,
    secret: Option<String>,
    assertion: Option<String>,
}

/// RFC 7523.
#[derive(Deserialize)]
pub struct Assertion {
    iss: String,
    sub: String,
    aud: Value,
    exp: f64,
    nbf: Option<f64>,
    jti: String,
}

impl Presented {
    pub fn read(headers: &HeaderMap, form: &Form) -> Result<Self, Refusal> {
        let (basic_id, basic_secret) = basic_credentials(headers).unzip();
        let assertion = form.get("client_assertion");
        if assertion.is_some() && form.get("client_assertion_type") != Some(ASSERTION_TYPE) {
            return Err(Refusal::BadClient("client_assertion_type must be the URN of jwt-bearer"));
        }
        let claimed = assertion.map(parse_assertion).transpose()?;
        let claimed = claimed.iter().flat_map(|jwt| [jwt.unverified().iss.as_str(), &jwt.unverified().sub]);
        let mut ids = claimed.chain(form.get("client_id")).chain(basic_id.as_deref());
        let client_id = ids.next();
        if ids.any(|other| Some(other) != client_id) {
            return Err(Refusal::BadClient("iss, sub and client_id must be the same"));
        }
        let secret =
            basic_secret.filter(|secret| !secret.is_empty()).or(form.get("client_secret").map(String::from));
        Ok(Self { client_id: client_id.map(String::from), secret, assertion: assertion.map(String::from) })
    }

    pub fn has_assertion(&self) -> bool {
        self.assertion.is_some()
    }

    /// For an agent that enrolled a key: that key, and the assertion that it signed.
    pub fn by_enrolled_key(&self, agent: &Agent) -> Result<(PublicKey, Assertion), Refusal> {
        let jwk = agent
            .public_key
            .as_deref()
            .and_then(|jwk| serde_json::from_str(jwk).ok())
            .ok_or(Refusal::UnknownAgent)?;
        let key = PublicKey::from_jwk(&jwk).map_err(Refusal::BadClient)?;
        let assertion = parse_assertion(self.assertion.as_deref().ok_or(NEEDS_ASSERTION)?)?
            .verify(&key)
            .ok_or(BAD_SIGNATURE)?;
        Ok((key, assertion))
    }

    /// For a client of the code flow. An assertion is returned, to be spent if the request succeeds.
    pub async fn by_client(
        &self,
        gate: &Gate,
        url: &PublicUrl,
        id: &str,
        client: &Client,
    ) -> Result<Option<Assertion>, Refusal> {
        // A public client has nothing to prove, and some leave out their id when they refresh.
        if self.client_id.as_deref().map_or(client.proof != Proof::None, |named| named != id) {
            return Err(Refusal::BadGrant("the grant is another client's"));
        }
        let is_right = |secret: &String| gate.identity.registry().is_seal(secret, "client secret", &[id]);
        if client.proof == Proof::Secret && !self.secret.as_ref().is_some_and(is_right) {
            return Err(Refusal::BadSecret);
        }
        let Some(text) = &self.assertion else {
            return if client.proof == Proof::Jwt { Err(NEEDS_ASSERTION) } else { Ok(None) };
        };
        let verify = |keys: &[Value]| {
            let mut keys = keys.iter().filter_map(|jwk| PublicKey::of_any_kind(jwk).ok()).take(16);
            keys.find_map(|key| parse_assertion(text).ok()?.verify(&key))
        };
        let assertion = match &client.keys {
            None => None,
            Some(Keys::Given(keys)) => verify(keys),
            Some(Keys::At(place)) => {
                let fetch = async |lacks_key| {
                    let fetched = gate.oauth.documents.keys(place, lacks_key).await;
                    let fetched = fetched
                        .inspect_err(|cause| tracing::warn!("a client's jwks_uri can't be used: {cause}"));
                    fetched.map_err(|_| {
                        Refusal::BadClient("the client's jwks_uri can't be fetched; the gate's log says why")
                    })
                };
                match verify(&fetch(false).await?) {
                    None => verify(&fetch(true).await?),
                    verified => verified,
                }
            }
        };
        let assertion = assertion.ok_or(BAD_SIGNATURE)?;
        // Hosted clients still name the endpoint. Here the assertion alone buys nothing, so that does no harm.
        assertion.check(&[url.issuer(), &format!("{}/token", url.origin)])?;
        Ok(Some(assertion))
    }
}

const NEEDS_ASSERTION: Refusal = Refusal::BadClient("a client_assertion is needed");
const BAD_SIGNATURE: Refusal = Refusal::BadClient("the client assertion's signature or algorithm is wrong");

fn basic_credentials(headers: &HeaderMap) -> Option<(String, String)> {
    let (scheme, encoded) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let pair = String::from_utf8(
        STANDARD.decode(encoded.trim()).ok().filter(|_| scheme.eq_ignore_ascii_case("basic"))?,
    )
    .ok()?;
    // From the right, since an id that is a URL has a colon, and not every client encodes it.
    let (id, secret) = pair.rsplit_once(':')?;
    let decode = |part| percent_encoding::percent_decode_str(part).decode_utf8_lossy().into_owned();
    Some((decode(id), decode(secret)))
}

fn parse_assertion(text: &str) -> Result<Jwt<'_, Assertion>, Refusal> {
    let jwt = Jwt::parse(text)
        .ok_or(Refusal::BadClient("the client assertion is not a JWT with iss, sub, aud, exp and jti"))?;
    match jwt.header.typ.as_deref() {
        None | Some("JWT" | "jwt" | "client-authentication+jwt") => Ok(jwt),
        Some(_) => Err(Refusal::BadClient("the client assertion's typ is that of another kind of JWT")),
    }
}

impl Assertion {
    pub fn check(&self, audiences: &[&str]) -> Result<(), Refusal> {
        let time = |offset: Seconds| (clock::now() + offset) as f64;
        let cause = if !audiences.iter().any(|ours| self.aud == *ours || self.aud == json!([ours])) {
            "the client assertion's aud must be the issuer"
        } else if self.exp < time(-EXPIRY_LEEWAY) {
            "the client assertion has expired by the gate's clock"
        } else if self.exp > time(LONGEST_ASSERTION + CLOCK_LEEWAY)
            || self.nbf.is_some_and(|nbf| nbf > time(CLOCK_LEEWAY))
        {
            "the client assertion is for the future of the gate's clock, or lasts over an hour"
        } else {
            return Ok(());
        };
        Err(Refusal::BadClient(cause))
    }
}

/// For each enrolment, the assertions that have been used and have not run out.
#[derive(Default)]
pub struct UsedAssertions(Mutex<HashMap<String, HashMap<[u8; 32], Seconds>>>);

impl UsedAssertions {
    pub fn forget_spent(&self) {
        let now = clock::now();
        self.0.lock().retain(|_, used| used.values().any(|end| *end >= now));
    }

    pub fn spend(&self, agent: &str, assertion: &Assertion) -> Result<(), Refusal> {
        let (mut all, now) = (self.0.lock(), clock::now());
        let used = all.entry(agent.to_owned()).or_default();
        // Just before the table would grow, which keeps the cost of a request constant.
        if used.len() == used.capacity() || used.len() >= MOST_LIVE_ASSERTIONS {
            used.retain(|_, end| *end >= now);
        }
        if used.len() >= MOST_LIVE_ASSERTIONS {
            return Err(Refusal::BadClient(
                "this client has made too many assertions; wait until some have run out",
            ));
        }
        match used.insert(sha256(&assertion.jti), assertion.exp as Seconds + EXPIRY_LEEWAY) {
            None => Ok(()),
            Some(_) => Err(Refusal::BadClient("the client assertion was used before")),
        }
    }
}
