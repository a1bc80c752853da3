//! A DPoP proof: it passes only for its own request, once, and as it was signed.
//!
//! The input is a header, a line break and claims. They are signed here, so that the checks behind the
//! signature are reached. `$ED25519` and `$P256` stand for the signer's JWK, and `$NONCE` for the gate's.

use std::{collections::HashMap, sync::LazyLock};

use aws_lc_rs::{
    rand::SystemRandom,
    signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, Ed25519KeyPair, KeyPair},
};
use http::{HeaderMap, HeaderValue, Method};
use serde::de::DeserializeOwned;
use serde_json::{Value, json, value::RawValue};
use url::Url;

use super::choice;
use crate::{
    identity::{CLOCK_LEEWAY, Nonces, PROOF_HEADER, Proof, Target},
    secret::base64,
};

const URL: &str = "https://gate.test/mcp";
const TOKEN_HASH: &str = "hash";
const NOW: i64 = 1000;

static ED25519: LazyLock<Ed25519KeyPair> =
    LazyLock::new(|| Ed25519KeyPair::from_seed_unchecked(&[7; 32]).expect("any 32 bytes are a seed"));
static P256: LazyLock<EcdsaKeyPair> =
    LazyLock::new(|| EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).expect("the curve is known"));

pub fn check(input: &[u8]) -> bool {
    assert!(verify(input).is_none(), "a proof passed that nobody signed");

    let nonces = Nonces::default();
    let nonce = String::from_utf8_lossy(nonces.header_value().as_bytes()).into_owned();
    let text = String::from_utf8_lossy(input);
    let is_p256 = text.contains("$P256");
    let jwk = signers_jwk(is_p256);
    let text = text.replace(if is_p256 { "$P256" } else { "$ED25519" }, &jwk.to_string());
    let text = text.replace("$NONCE", &nonce);
    let Some((header, claims)) = text.split_once('\n') else { return false };
    let mut jwt = sign(header, claims, is_p256).into_bytes();
    let Some(proof) = verify(&jwt) else { return false };

    let says = |object, name| member::<String>(object, name).unwrap_or_default();
    let algorithms: &[_] = if is_p256 { &["ES256"] } else { &["EdDSA", "Ed25519"] };
    assert!(algorithms.contains(&says(header, "alg").as_str()));
    assert_eq!(proof.key.jwk(), jwk);
    assert_eq!(
        [says(header, "typ"), says(claims, "htm"), says(claims, "ath")],
        ["dpop+jwt", "POST", TOKEN_HASH]
    );
    let url = Url::parse(&says(claims, "htu")).expect("htu is a URL");
    assert_eq!(url.origin().ascii_serialization(), "https://gate.test");
    assert!(percent_encoding::percent_decode_str(url.path()).eq(*b"/mcp"));

    let is_timely =
        member::<f64>(claims, "iat").is_some_and(|at| (at - NOW as f64).abs() <= CLOCK_LEEWAY as f64);
    assert_eq!(nonces.spend(&proof, NOW).is_ok(), is_timely && says(claims, "nonce") == nonce);
    assert!(nonces.spend(&proof, NOW).is_err(), "a proof passed twice");

    let bit = choice(input) % (jwt.len() * 7);
    jwt[bit / 7] ^= 1 << (bit % 7);
    assert!(verify(&jwt).is_none(), "a proof passed with bit {bit} changed");
    true
}

fn signers_jwk(is_p256: bool) -> Value {
    if is_p256 {
        let (x, y) = P256.public_key().as_ref()[1..].split_at(32);
        json!({"kty": "EC", "crv": "P-256", "x": base64(x), "y": base64(y)})
    } else {
        json!({"kty": "OKP", "crv": "Ed25519", "x": base64(ED25519.public_key())})
    }
}

fn sign(header: &str, claims: &str, is_p256: bool) -> String {
    let signed = format!("{}.{}", base64(header), base64(claims));
    let signature = if is_p256 {
        P256.sign(&SystemRandom::new(), signed.as_bytes()).expect("the key is valid")
    } else {
        ED25519.sign(signed.as_bytes())
    };
    format!("{signed}.{}", base64(signature))
}

fn verify(jwt: &[u8]) -> Option<Proof> {
    let headers = HeaderMap::from_iter([(PROOF_HEADER, HeaderValue::from_bytes(jwt).ok()?)]);
    Proof::verify(&headers, &Target { method: &Method::POST, url: URL, token_hash: Some(TOKEN_HASH) }).ok()
}

fn member<T: DeserializeOwned>(object: &str, name: &str) -> Option<T> {
    serde_json::from_str(serde_json::from_str::<HashMap<String, &RawValue>>(object).ok()?.get(name)?.get())
        .ok()
}
