//! Signed JWTs and the keys that sign them.

use std::sync::Arc;

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED, ED25519, Ed25519KeyPair, KeyPair, ParsedPublicKey};
use jsonwebtoken::{Algorithm, DecodingKey};
use serde::{Deserialize, Serialize, de::DeserializeOwned, de::IgnoredAny};
use serde_json::{Value, json};

use super::Binding;
use crate::secret::{base64, from_base64, sha256};

/// `Ed25519` is the name that RFC 9864 gives `EdDSA` on that curve.
pub const ALGORITHMS: [&str; 3] = ["ES256", "EdDSA", "Ed25519"];
/// An ID token can list hundreds of groups.
const LONGEST_JWT: usize = 24 * 1024;

#[derive(Clone)]
pub struct PublicKey {
    algorithm: Algorithm,
    key: DecodingKey,
    /// For the kinds that sign a proof for each call, so that the point is checked once and not each time.
    parsed: Option<Arc<ParsedPublicKey>>,
    /// The JWK's required members in the form that RFC 7638 hashes.
    pub canonical_jwk: String,
    pub thumbprint: String,
}

impl PublicKey {
    pub fn from_jwk(jwk: &Value) -> Result<Self, &'static str> {
        // A typed parser would drop these without a word.
        if ["d", "p", "q", "k"].iter().any(|member| jwk.get(member).is_some()) {
            return Err("the JWK holds a private key");
        }
        let coordinate = |name: &str| {
            let text =
                jwk[name].as_str().filter(|text| from_base64(text).is_some_and(|bytes| bytes.len() == 32));
            text.ok_or("a coordinate of the JWK is not 32 bytes in base64url")
        };
        let (algorithm, key, canonical_jwk) = match (jwk["kty"].as_str(), jwk["crv"].as_str()) {
            (Some("EC"), Some("P-256")) => {
                let (x, y) = (coordinate("x")?, coordinate("y")?);
                let jwk = format!(r#"{{"crv":"P-256","kty":"EC","x":"{x}","y":"{y}"}}"#);
                (Algorithm::ES256, DecodingKey::from_ec_components(x, y), jwk)
            }
            (Some("OKP"), Some("Ed25519")) => {
                let x = coordinate("x")?;
                (
                    Algorithm::EdDSA,
                    DecodingKey::from_ed_components(x),
                    format!(r#"{{"crv":"Ed25519","kty":"OKP","x":"{x}"}}"#),
                )
            }
            _ => return Err("the key must be a P-256 or Ed25519 JWK"),
        };
        Ok(Self::new(algorithm, key.map_err(|_| "the JWK is malformed")?, canonical_jwk))
    }

    /// The same, or an RSA or P-384 key, with which hosted clients and outside issuers sign.
    pub fn of_any_kind(jwk: &Value) -> Result<Self, &'static str> {
        let member = |name: &str| {
            jwk[name].as_str().filter(|text| from_base64(text).is_some() && jwk.get("d").is_none())
        };
        let (algorithm, key, canonical_jwk) =
            match (jwk["kty"].as_str(), member("n").zip(member("e")), member("x").zip(member("y"))) {
                (Some("RSA"), Some((n, e)), _) => (
                    Algorithm::RS256,
                    DecodingKey::from_rsa_components(n, e),
                    format!(r#"{{"e":"{e}","kty":"RSA","n":"{n}"}}"#),
                ),
                (Some("EC"), _, Some((x, y))) if jwk["crv"] == "P-384" => (
                    Algorithm::ES384,
                    DecodingKey::from_ec_components(x, y),
                    format!(r#"{{"crv":"P-384","kty":"EC","x":"{x}","y":"{y}"}}"#),
                ),
                _ => return Self::from_jwk(jwk),
            };
        Ok(Self::new(algorithm, key.map_err(|_| "the JWK is malformed")?, canonical_jwk))
    }

    pub fn binding(&self) -> Binding {
        Binding::Key(self.thumbprint.clone())
    }

    fn new(algorithm: Algorithm, key: DecodingKey, canonical_jwk: String) -> Self {
        let parsed = match algorithm {
            Algorithm::ES256 => {
                ParsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, key.try_get_as_bytes().unwrap_or_default())
                    .ok()
            }
            Algorithm::EdDSA => {
                ParsedPublicKey::new(&ED25519, key.try_get_as_bytes().unwrap_or_default()).ok()
            }
            _ => None,
        };
        Self {
            algorithm,
            key,
            parsed: parsed.map(Arc::new),
            thumbprint: base64(sha256(&canonical_jwk)),
            canonical_jwk,
        }
    }

    pub fn jwk(&self) -> Value {
        serde_json::from_str(&self.canonical_jwk).unwrap_or_default()
    }
}

/// An Ed25519 key. Its signatures use no random numbers, so a restored snapshot can't leak it.
pub struct SigningKey {
    pair: Ed25519KeyPair,
    pub public: PublicKey,
}

impl SigningKey {
    pub fn from_seed(seed: &[u8; 32]) -> Self {
        let pair = Ed25519KeyPair::from_seed_unchecked(seed).expect("any 32 bytes are a seed");
        let jwk = json!({"kty": "OKP", "crv": "Ed25519", "x": base64(pair.public_key())});
        Self { public: PublicKey::from_jwk(&jwk).expect("the JWK was made just above"), pair }
    }

    /// `header` is completed with the algorithm.
    pub fn sign(&self, mut header: Value, claims: &impl Serialize) -> String {
        header["alg"] = "EdDSA".into();
        let claims = serde_json::to_vec(claims).expect("claims are plain data");
        let signed = format!("{}.{}", base64(header.to_string()), base64(claims));
        format!("{signed}.{}", base64(self.pair.sign(signed.as_bytes())))
    }
}

#[derive(Deserialize)]
pub struct Header {
    pub alg: String,
    pub typ: Option<String>,
    pub kid: Option<String>,
    pub jwk: Option<Value>,
    crit: Option<IgnoredAny>,
}

/// A JWT whose claims are reached only through a key that verifies it.
pub struct Jwt<'a, Claims> {
    pub header: Header,
    claims: Claims,
    signed: &'a str,
    signature: &'a str,
}

impl<'a, Claims: DeserializeOwned> Jwt<'a, Claims> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let (signed, signature) = text.rsplit_once('.').filter(|_| text.len() <= LONGEST_JWT)?;
        let (header, claims) = signed.split_once('.')?;
        let header: Header = decode_object(header)?;
        // We know no extension, so we can honour none that is marked critical.
        header.crit.is_none().then_some(Self { header, claims: decode_object(claims)?, signed, signature })
    }

    /// Only for finding the key to verify with.
    pub fn unverified(&self) -> &Claims {
        &self.claims
    }

    /// Of what is signed. An ECDSA signature has a second spelling, so the whole text does not name a JWT.
    pub fn digest(&self) -> [u8; 32] {
        sha256(self.signed)
    }

    pub fn verify(self, key: &PublicKey) -> Option<Claims> {
        self.is_signed_by(key).then_some(self.claims)
    }

    /// The key decides the kind of algorithm; the header only has to agree.
    pub fn is_signed_by(&self, key: &PublicKey) -> bool {
        use Algorithm::*;
        let named = if self.header.alg == "Ed25519" { Ok(EdDSA) } else { self.header.alg.parse() };
        let algorithm = match (key.algorithm, named) {
            (RS256, Ok(named @ (RS256 | RS384 | RS512 | PS256 | PS384 | PS512))) => named,
            (own, Ok(named)) if own == named => own,
            _ => return false,
        };
        match &key.parsed {
            Some(parsed) => from_base64(self.signature)
                .is_some_and(|signature| parsed.verify_sig(self.signed.as_bytes(), &signature).is_ok()),
            None => jsonwebtoken::crypto::verify(self.signature, self.signed.as_bytes(), &key.key, algorithm)
                .unwrap_or(false),
        }
    }
}

impl Jwt<'_, Value> {
    /// Not verified.
    pub fn audiences(&self) -> Vec<&str> {
        breakgate_policy::one_or_more(&self.claims["aud"])
            .iter()
            .map(|one| one.as_str().unwrap_or_default())
            .collect()
    }
}

/// serde would also fill a struct from an array.
fn decode_object<T: DeserializeOwned>(part: &str) -> Option<T> {
    serde_json::from_slice(&from_base64(part).filter(|json| json.trim_ascii_start().starts_with(b"{"))?).ok()
}
