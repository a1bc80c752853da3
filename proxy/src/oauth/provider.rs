//! The gate as a client of a company's OpenID provider.

use std::io;

use futures_util::future::BoxFuture;

use http::{Request, header};
use oauth2::{
    AsyncHttpClient, AuthType, AuthUrl, AuthorizationCode, ClientId, ClientSecret, CsrfToken, EndpointNotSet,
    EndpointSet, ExtraTokenFields, HttpRequest, HttpResponse, PkceCodeChallenge, PkceCodeVerifier,
    RedirectUrl, RequestTokenError, Scope, StandardRevocableToken, StandardTokenResponse, TokenResponse,
    TokenUrl,
    basic::{
        BasicErrorResponse, BasicRevocationErrorResponse, BasicTokenIntrospectionResponse, BasicTokenType,
    },
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    IssuerKeys,
    fetch::{self, fetch_with, send},
    vouched::{OneTime, Vouched},
};
use crate::{
    config::{Issuer, IssuerProof, SignIn},
    identity::Jwt,
};

#[derive(Debug, Serialize, Deserialize)]
struct IdToken {
    id_token: String,
}

impl ExtraTokenFields for IdToken {}

type Client = oauth2::Client<
    BasicErrorResponse,
    StandardTokenResponse<IdToken, BasicTokenType>,
    BasicTokenIntrospectionResponse,
    StandardRevocableToken,
    BasicRevocationErrorResponse,
    EndpointSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointSet,
>;

impl<'c> AsyncHttpClient<'c> for fetch::IssuerNetwork {
    type Error = io::Error;
    type Future = BoxFuture<'c, io::Result<HttpResponse>>;

    fn call(&'c self, request: HttpRequest) -> Self::Future {
        Box::pin(async { send(self, request).await.map_err(io::Error::other) })
    }
}

/// One sign-in at a provider. The secrets come from the OS's random source, and not from the crate's own.
pub struct Trip {
    pub state: String,
    pub nonce: String,
    pub verifier: String,
    pub returns_to: String,
}

/// Each error is for the person in front of the browser, and for the log.
pub struct Provider<'a> {
    issuer: &'a Issuer,
    settings: &'a SignIn,
    keys: &'a IssuerKeys,
    metadata: Value,
}

impl<'a> Provider<'a> {
    pub async fn find(issuers: &'a [Issuer], name: &str) -> Result<Self, String> {
        let issuer = issuers.iter().find(|issuer| issuer.name == name);
        let Some(issuer @ Issuer { sign_in: Some(settings), proof: IssuerProof::Jwt(keys), .. }) = issuer
        else {
            return Err("it is no longer in the gate's config".into());
        };
        Ok(Self { issuer, settings, keys, metadata: keys.discovered().await?.metadata.clone() })
    }

    fn client(&self, trip: &Trip) -> Result<Client, String> {
        let endpoint = |name: &str| {
            let url = self.metadata[name].as_str().and_then(|url| url::Url::parse(url).ok());
            url.filter(|url| url.scheme() == "https").ok_or(format!("its {name} is not an https URL"))
        };
        Ok(oauth2::Client::new(ClientId::new(self.settings.client_id.clone()))
            .set_auth_uri(AuthUrl::from_url(endpoint("authorization_endpoint")?))
            .set_token_uri(TokenUrl::from_url(endpoint("token_endpoint")?))
            .set_redirect_uri(RedirectUrl::new(trip.returns_to.clone()).map_err(|error| error.to_string())?))
    }

    /// Where the browser goes.
    pub fn address(&self, trip: &Trip) -> Result<String, String> {
        let scopes = ["openid"]
            .into_iter()
            .chain(self.settings.scopes.iter().map(String::as_str).filter(|scope| *scope != "openid"));
        let challenge =
            PkceCodeChallenge::from_code_verifier_sha256(&PkceCodeVerifier::new(trip.verifier.clone()));
        let (url, _) = (self.client(trip)?.authorize_url(|| CsrfToken::new(trip.state.clone())))
            .add_scopes(scopes.map(|scope| Scope::new(scope.into())))
            .add_extra_param("nonce", &trip.nonce)
            .set_pkce_challenge(challenge)
            .url();
        Ok(url.into())
    }

    /// Exchanges the code that the browser brought back. `named` is who it says gave that (RFC 9207).
    pub async fn redeem(
        &self,
        trip: &Trip,
        code: &str,
        named: Option<&str>,
    ) -> Result<(Vouched<'a>, OneTime), String> {
        let must_name = self.metadata["authorization_response_iss_parameter_supported"] == true;
        if named.map_or(must_name, |named| named != self.issuer.url) {
            return Err("the answer is not from it".into());
        }
        let mut client = self.client(trip)?;
        if let Some(secret) = self.settings.secret.read("the gate's client secret")? {
            let methods = self.metadata["token_endpoint_auth_methods_supported"].as_array();
            let takes_basic = methods.is_none_or(|methods| methods.contains(&"client_secret_basic".into()));
            client = client.set_client_secret(ClientSecret::new(secret)).set_auth_type(if takes_basic {
                AuthType::BasicAuth
            } else {
                AuthType::RequestBody
            });
        }

        let exchange = client.exchange_code(AuthorizationCode::new(code.into()));
        let tokens = exchange
            .set_pkce_verifier(PkceCodeVerifier::new(trip.verifier.clone()))
            .request_async(&self.keys.network);
        let tokens = tokens.await.map_err(|error| match error {
            RequestTokenError::ServerResponse(refusal) => {
                format!("it refused the code: {:.200}", refusal.to_string())
            }
            RequestTokenError::Request(cause) => cause.to_string(),
            // The parser's error could quote a token.
            _ => "its answer has no ID token".into(),
        })?;
        let (mut vouched, one_time) = self.check_id_token(&tokens.extra_fields().id_token, trip).await?;
        self.complete(&mut vouched, tokens.access_token().secret()).await?;
        Ok((vouched, one_time))
    }

    async fn check_id_token(&self, text: &str, trip: &Trip) -> Result<(Vouched<'a>, OneTime), String> {
        let jwt = Jwt::<Value>::parse(text)
            .filter(|jwt| matches!(jwt.header.typ.as_deref(), None | Some("JWT" | "jwt")));
        let (jwt, id) =
            (jwt.ok_or("its ID token is another kind of token")?, self.settings.client_id.as_str());
        let party = jwt.unverified()["azp"].as_str().map(String::from);
        let is_ours = |audiences: &[&str]| {
            audiences.contains(&id) && party.as_ref().map_or(audiences.len() == 1, |party| party == id)
        };
        let (vouched, one_time) =
            self.issuer.verify(jwt, is_ours).await.map_err(|refusal| refusal.to_string())?;
        if vouched.claims["iss"] != *self.issuer.url || vouched.claims["nonce"] != *trip.nonce {
            return Err("its ID token is from another issuer, or for another sign-in".into());
        }
        Ok((vouched, one_time))
    }

    /// Many providers keep groups and addresses out of the ID token.
    async fn complete(&self, vouched: &mut Vouched<'_>, access_token: &str) -> Result<(), String> {
        let lacks_some = !vouched.claims["email"].is_string()
            || self.issuer.rules.iter().any(|rule| !rule.claims.are_all_in(&vouched.claims));
        let Some(place) = self.metadata["userinfo_endpoint"].as_str().filter(|_| lacks_some) else {
            return Ok(());
        };
        let request = Request::get(place).header(header::AUTHORIZATION, format!("Bearer {access_token}"));
        let more = fetch_with(&self.keys.network, request)
            .await
            .map_err(|cause| format!("of its userinfo, {cause}"))?
            .json;
        if more["sub"] != *vouched.subject {
            return Err("its userinfo is about someone else".into());
        }
        // An address, and whether it is verified, have to come from one place.
        if !vouched.claims["email"].is_string() {
            vouched.claims["email_verified"] = more["email_verified"].clone();
        }
        let has_address = vouched.claims.get("email").is_some_and(|own| *own != more["email"]);
        for (name, value) in more.as_object().into_iter().flatten() {
            if vouched.claims.get(name).is_none() && !(has_address && name == "email_verified") {
                vouched.claims[name] = value.clone();
            }
        }
        Ok(())
    }
}
