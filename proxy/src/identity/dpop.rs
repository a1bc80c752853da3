//! Proofs of possession (RFC 9449), with server nonces and a replay check.

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use foldhash::HashSet;
use http::{HeaderMap, HeaderName, HeaderValue, Method};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;
use url::Url;

use super::{
    CLOCK_LEEWAY, Refusal,
    jose::{Jwt, PublicKey},
};
use crate::{
    clock::Seconds,
    secret::{base64, random_id, sha256},
};

pub const PROOF_HEADER: HeaderName = HeaderName::from_static("dpop");
pub const NONCE_HEADER: HeaderName = HeaderName::from_static("dpop-nonce");

/// A nonce is handed out for this long, and accepted for twice as long.
const NONCE_PERIOD: Duration = Duration::from_secs(120);
/// When a nonce has had this many proofs it is replaced early, which bounds the memory.
const PROOFS_PER_NONCE: usize = 200_000;

#[derive(Deserialize)]
struct Claims {
    jti: String,
    htm: String,
    htu: String,
    iat: f64,
    ath: Option<String>,
    nonce: Option<String>,
    /// Our own claim, since RFC 9449 does not cover the body.
    body_sha256: Option<String>,
}

/// What a proof said of the body, if anything.
#[derive(Clone, Default)]
pub struct SignedBody(Option<String>);

impl SignedBody {
    pub fn hash(body: &[u8]) -> String {
        base64(sha256(body))
    }

    pub fn check(&self, body: &[u8]) -> Result<(), Refusal> {
        let is_same = self.0.as_ref().is_none_or(|signed| *signed == Self::hash(body));
        if is_same { Ok(()) } else { Err(Refusal::BadProof("the body is not the one that the proof signed")) }
    }
}

/// The request that a proof has to be for.
pub struct Target<'a> {
    pub method: &'a Method,
    pub url: &'a str,
    /// The hash of the access token, at the resource.
    pub token_hash: Option<&'a str>,
}

/// A proof that is well formed, signed by its key and made for this request. It is not yet known to be fresh.
pub struct Proof {
    pub key: Arc<PublicKey>,
    claims: Claims,
    /// As it was sent, unless it was known.
    jwk: Option<Value>,
}

/// The key of a token's first good proof, with its JWK as that had it.
pub type KnownKey = OnceLock<(Value, Arc<PublicKey>)>;

impl Proof {
    pub fn verify(headers: &HeaderMap, target: &Target<'_>) -> Result<Self, Refusal> {
        Self::verify_knowing(headers, target, &KnownKey::new())
    }

    pub(super) fn verify_knowing(
        headers: &HeaderMap,
        target: &Target<'_>,
        known: &KnownKey,
    ) -> Result<Self, Refusal> {
        let ensure = |holds: bool, cause| if holds { Ok(()) } else { Err(Refusal::BadProof(cause)) };
        let mut values = headers.get_all(PROOF_HEADER).iter();
        let (Some(value), None) = (values.next(), values.next()) else {
            return Err(Refusal::BadProof("exactly one DPoP header is needed"));
        };
        let jwt = value.to_str().ok().and_then(Jwt::<Claims>::parse);
        let mut jwt = jwt.ok_or(Refusal::BadProof("the proof is not a JWT with jti, htm, htu and iat"))?;
        ensure(jwt.header.typ.as_deref() == Some("dpop+jwt"), "the proof's typ must be dpop+jwt")?;
        let jwk = jwt.header.jwk.take().ok_or(Refusal::BadProof("the proof has no jwk"))?;
        let (key, jwk) = match known.get().filter(|(same, _)| *same == jwk) {
            Some((_, key)) => (key.clone(), None),
            None => (PublicKey::from_jwk(&jwk).map_err(Refusal::BadProof)?.into(), Some(jwk)),
        };
        let claims =
            jwt.verify(&key).ok_or(Refusal::BadProof("the proof's signature or algorithm is wrong"))?;
        ensure(!claims.jti.is_empty(), "the proof's jti is empty")?;
        ensure(claims.htm == target.method.as_str(), "the proof is for another method")?;
        ensure(is_same_url(&claims.htu, target.url), "the proof is for another URL")?;
        let is_for_token = target.token_hash.is_none_or(|hash| claims.ath.as_deref() == Some(hash));
        ensure(is_for_token, "the proof is for another token")?;
        Ok(Self { key, claims, jwk })
    }

    pub(super) fn remember_key(&mut self, known: &KnownKey) {
        if let Some(jwk) = self.jwk.take().filter(|jwk| known.get().is_none() && jwk.to_string().len() <= 512)
        {
            let _ = known.set((jwk, self.key.clone()));
        }
    }

    pub fn into_body(self) -> SignedBody {
        SignedBody(self.claims.body_sha256)
    }
}

fn is_same_url(claimed: &str, ours: &str) -> bool {
    let normal = |mut url: Url| {
        url.set_query(None);
        url.set_fragment(None);
        percent_encoding::percent_decode_str(url.as_str()).eq(ours.bytes())
            && !url.path().to_lowercase().contains("%2f")
    };
    claimed == ours || Url::parse(claimed).is_ok_and(normal)
}

/// Nonces live only in memory, and each remembers what was used under it. So what is forgotten, by
/// time or by a restart, can no longer be presented.
#[derive(Default)]
pub struct Nonces(Mutex<Generations>);

#[derive(Default)]
struct Generations {
    current: Option<Generation>,
    previous: Option<Generation>,
}

struct Generation {
    nonce: String,
    since: Instant,
    used: HashSet<[u8; 16]>,
}

impl Generations {
    fn current(&mut self, now: Instant) -> &mut Generation {
        let is_spent =
            |old: &mut Generation| now - old.since >= NONCE_PERIOD || old.used.len() >= PROOFS_PER_NONCE;
        if let Some(spent) = self.current.take_if(is_spent) {
            self.previous = Some(spent);
        }
        self.previous.take_if(|old| now - old.since >= NONCE_PERIOD * 2);
        self.current.get_or_insert_with(|| Generation {
            nonce: random_id(),
            since: now,
            used: HashSet::default(),
        })
    }

    /// Notes a one-time id, and returns whether it is new.
    fn first_use(&mut self, key: &PublicKey, id: &str, now: Instant) -> bool {
        let mut mark = [0; 16];
        mark.copy_from_slice(&sha256([key.thumbprint.as_str(), id].concat())[..16]);
        !self.previous.as_ref().is_some_and(|old| old.used.contains(&mark))
            && self.current(now).used.insert(mark)
    }
}

impl Nonces {
    pub fn header_value(&self) -> HeaderValue {
        HeaderValue::from_str(&self.0.lock().current(Instant::now()).nonce).expect("base64 is a header value")
    }

    /// Accepts a proof once. The check and the record are one step under one lock.
    pub fn spend(&self, proof: &Proof, now: Seconds) -> Result<(), Refusal> {
        self.spend_at(proof, now, Instant::now())
    }

    fn spend_at(&self, proof: &Proof, now: Seconds, instant: Instant) -> Result<(), Refusal> {
        let mut generations = self.0.lock();
        generations.current(instant);
        let mut live = generations.current.iter().chain(&generations.previous);
        // The nonce comes first: its refusal also tells the client the gate's time.
        if !live.any(|generation| proof.claims.nonce.as_ref() == Some(&generation.nonce)) {
            return Err(Refusal::NonceNeeded);
        }
        if (proof.claims.iat - now as f64).abs() > CLOCK_LEEWAY as f64 {
            return Err(Refusal::BadProof("the proof's iat is more than 5 minutes from the gate's clock"));
        }
        let is_new = generations.first_use(&proof.key, &proof.claims.jti, instant);
        if is_new { Ok(()) } else { Err(Refusal::BadProof("the proof was used before")) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::identity::SigningKey;

    #[test]
    fn a_proof_is_remembered_for_as_long_as_its_nonce_is_accepted() {
        let (nonces, start) = (Nonces::default(), Instant::now());
        let nonce = nonces.0.lock().current(start).nonce.clone();
        let proof = |jti: &str| Proof {
            key: SigningKey::from_seed(&[1; 32]).public.into(),
            jwk: None,
            claims: Claims {
                jti: jti.into(),
                htm: String::new(),
                htu: String::new(),
                iat: 0.0,
                ath: None,
                body_sha256: None,
                nonce: Some(nonce.clone()),
            },
        };
        let spend = |jti, age| nonces.spend_at(&proof(jti), 0, start + age);
        let replayed = Err(Refusal::BadProof("the proof was used before"));
        assert_eq!(spend("a", Duration::ZERO), Ok(()));
        assert_eq!(spend("a", NONCE_PERIOD / 2), replayed);
        assert_eq!(spend("a", NONCE_PERIOD * 3 / 2), replayed);
        assert_eq!(spend("b", NONCE_PERIOD * 3 / 2), Ok(()));
        assert_eq!(spend("b", NONCE_PERIOD * 7 / 4), replayed);
        assert_eq!(spend("a", NONCE_PERIOD * 2), Err(Refusal::NonceNeeded));
    }
}
