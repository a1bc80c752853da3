//! A double of an outside issuer: discovery and keys over HTTPS, and JWTs that a test can get wrong.

use std::sync::{Arc, Mutex};

use breakgate_certs::{Authority, Resolver};
use breakgate_test_support::{
    keyed::{Jwt, Key, base64, random},
    *,
};

pub const JWT_BEARER: &str = "urn:ietf:params:oauth:grant-type:jwt-bearer";

pub struct Issuer {
    pub server: Double,
    pub url: String,
    pub authority: String,
    key: Arc<Mutex<Key>>,
}

fn jwks(key: &Key) -> Value {
    let mut jwk = key.jwk();
    jwk["kid"] = key.thumbprint().into();
    json!({"keys": [jwk]})
}

impl Issuer {
    pub fn start() -> Self {
        let authority = Authority::issue(&Authority::new_key().unwrap(), &[]).unwrap();
        let pem = authority.certificate_pem().to_owned();
        let server = Double::blank(Some(Resolver::new(authority, None).unwrap().server_config().unwrap()));
        let (url, key) = (format!("https://{}", server.address), Arc::new(Mutex::new(Key::default())));
        let metadata = json!({"issuer": url, "jwks_uri": format!("{url}/keys"), "authorization_endpoint": format!("{url}/auth"),
            "token_endpoint": format!("{url}/token"), "authorization_response_iss_parameter_supported": true});
        let current = key.clone();
        server.on(move |request, peer| {
            match request.target() {
                "/.well-known/openid-configuration" => peer.json(&metadata),
                "/keys" => peer.json(&jwks(&current.lock().unwrap())),
                _ => return false,
            }
            true
        });
        Self { server, url, authority: pem, key }
    }

    pub fn jwks(&self) -> Value {
        jwks(&self.key.lock().unwrap())
    }

    /// Returns the old key.
    pub fn rotate(&self) -> Key {
        std::mem::take(&mut self.key.lock().unwrap())
    }

    /// A gate that trusts it as `[issuers.corp]`, with these further lines.
    pub fn gate(&self, debugger: &Double, lines: &str) -> Gate {
        let table = format!("[issuers.corp]\nurl = '{}'\nca_file = 'issuer.pem'\n{lines}", self.url);
        let home =
            Home::with_config(&format!("approval_wait = '0s'\n{table}\n{}", debugger.table("debugger")));
        home.write("issuer.pem", &self.authority);
        Gate::start(home, &[])
    }

    pub fn jwt(&self, subject: &str, audience: &str) -> Jwt {
        let claims = json!({"iss": self.url, "sub": subject, "aud": audience, "iat": now(), "exp": now() + 300, "jti": random()});
        Jwt { header: json!({"alg": "ES256", "typ": "JWT"}), claims }
    }

    pub fn sign(&self, jwt: &Jwt) -> String {
        self.key.lock().unwrap().sign(jwt)
    }

    /// A good JWT, spoilt in each way that every kind has to be refused for, with words of the refusal.
    pub fn spoilt(&self, good: &Jwt) -> Vec<(String, &'static str)> {
        let with = |claim: &str, value: Value| self.sign(&good.clone().with(claim, value));
        let unsigned = |algorithm: &str| good.clone().with_header("alg", algorithm);
        let signed_part =
            |jwt: Jwt| format!("{}.{}", base64(jwt.header.to_string()), base64(jwt.claims.to_string()));
        let (stranger, as_hmac) = (Key::default(), signed_part(unsigned("HS256")));
        let public_key =
            aws_lc_rs::hmac::Key::new(aws_lc_rs::hmac::HMAC_SHA256, self.key.lock().unwrap().point());
        vec![
            (with("iss", "https://other.test".into()), "issuer"),
            (with("aud", "https://other.test".into()), "aud"),
            (with("aud", Value::Null), "aud"),
            (with("sub", Value::Null), "needs sub"),
            (with("exp", Value::Null), "needs sub and exp"),
            (with("exp", (now() - 120).into()), "expired"),
            (with("exp", (now() + 90_000).into()), "over a day"),
            (with("nbf", (now() + 900).into()), "future"),
            (self.sign(&good.clone().with_header("typ", "at+jwt")), "another kind"),
            (self.sign(&good.clone().with_header("typ", "dpop+jwt")), "another kind"),
            (self.sign(&unsigned("RS256")), "algorithm"),
            (signed_part(unsigned("none")) + ".", "algorithm"),
            (
                format!("{as_hmac}.{}", base64(aws_lc_rs::hmac::sign(&public_key, as_hmac.as_bytes()))),
                "algorithm",
            ),
            (stranger.sign(good), "key is not the issuer's"),
            (stranger.sign(&good.clone().with_header("jwk", stranger.jwk())), "key is not the issuer's"),
        ]
    }
}
