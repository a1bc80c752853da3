//! A client of the code flow: registered, pinned in the config, or described by a document at its URL.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::redirect;
use crate::{
    gate::Gate,
    identity::{PublicKey, Refusal, Registry},
    listener::PublicUrl,
    secret::{base64, from_base64, random},
    text::cut,
};

const LONGEST_ID: usize = 4096;
const MOST_REDIRECTS: usize = 10;

/// What a client says of itself (RFC 7591). What is not known here is ignored.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Metadata {
    pub client_id: Option<String>,
    pub client_name: Option<String>,
    pub redirect_uris: Option<Vec<String>>,
    pub token_endpoint_auth_method: Option<String>,
    pub token_endpoint_auth_methods_supported: Option<Vec<String>>,
    pub grant_types: Option<Vec<String>>,
    pub jwks: Option<Value>,
    pub jwks_uri: Option<String>,
    pub dpop_bound_access_tokens: Option<bool>,
}

/// Field names are short, because a registered client's id is this, sealed.
#[derive(Clone, Serialize, Deserialize)]
pub struct Client {
    #[serde(rename = "n")]
    pub name: String,
    #[serde(rename = "r")]
    pub redirect_uris: Vec<String>,
    #[serde(rename = "a")]
    pub proof: Proof,
    #[serde(rename = "k", default, skip_serializing_if = "Option::is_none")]
    pub keys: Option<Keys>,
    #[serde(rename = "d", default, skip_serializing_if = "std::ops::Not::not")]
    pub needs_dpop: bool,
}

/// What it has to show at the token endpoint. An assertion that it sends is checked in any case.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Proof {
    None,
    Secret,
    Jwt,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Keys {
    At(String),
    Given(Vec<Value>),
}

impl Client {
    /// Redirect URIs that are not acceptable are dropped, since some clients register several and use one.
    pub fn from_metadata(metadata: &Metadata) -> Result<Self, Refusal> {
        let usable = metadata.redirect_uris.iter().flatten().filter(|uri| redirect::parse(uri).is_some());
        let redirect_uris: Vec<_> = usable.take(MOST_REDIRECTS).cloned().collect();
        // A client that only redeems ID-JAGs has no browser to return from.
        let needs_none = metadata.grant_types.iter().flatten().any(|grant| grant == super::JWT_BEARER);
        if redirect_uris.is_empty() && !needs_none {
            return Err(Refusal::BadRedirect);
        }
        let usable_keys = |jwks: &Value| {
            let keys = jwks["keys"]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(|jwk| PublicKey::of_any_kind(jwk).ok());
            Some(keys.map(|key| key.jwk()).collect::<Vec<_>>()).filter(|keys| !keys.is_empty())
        };
        let keys = metadata
            .jwks
            .as_ref()
            .and_then(usable_keys)
            .map(Keys::Given)
            .or_else(|| metadata.jwks_uri.clone().map(Keys::At));
        let also_public =
            metadata.token_endpoint_auth_methods_supported.iter().flatten().any(|method| method == "none");
        let proof = match metadata.token_endpoint_auth_method.as_deref() {
            None | Some("none") => Proof::None,
            Some(_) if also_public => Proof::None,
            Some("client_secret_basic" | "client_secret_post") => Proof::Secret,
            Some("private_key_jwt") if keys.is_some() => Proof::Jwt,
            Some("private_key_jwt") => {
                return Err(Refusal::BadMetadata(
                    "private_key_jwt needs jwks with a public key, or jwks_uri",
                ));
            }
            Some(_) => {
                return Err(Refusal::BadMetadata(
                    "token_endpoint_auth_method must be none, client_secret_basic, client_secret_post or private_key_jwt",
                ));
            }
        };
        let name = cut(metadata.client_name.as_deref().unwrap_or_default().trim(), 100).to_owned();
        Ok(Self {
            name,
            redirect_uris,
            proof,
            keys,
            needs_dpop: metadata.dpop_bound_access_tokens == Some(true),
        })
    }

    /// A client that nobody gave a secret: one from a document or from the config.
    pub fn without_secret(metadata: &Metadata) -> Result<Self, Refusal> {
        let client = Self::from_metadata(metadata)?;
        if client.proof == Proof::Secret {
            Err(Refusal::BadMetadata("this kind of client can't have a secret"))
        } else {
            Ok(client)
        }
    }

    /// The id of a newly registered client. It holds the registration, so the gate stores nothing for a
    /// stranger, has no table to fill, and forgets no client in a restart or a snapshot revert.
    pub fn seal(&self, registry: &Registry) -> Result<String, Refusal> {
        let body = base64([&random::<6>()[..], &serde_json::to_vec(self).unwrap_or_default()].concat());
        let id = format!("{body}.{}", registry.seal("client", &[&body]));
        if id.len() <= LONGEST_ID {
            Ok(id)
        } else {
            Err(Refusal::BadMetadata("the registration is too large; send fewer redirect URIs or keys"))
        }
    }

    pub fn unseal(id: &str, registry: &Registry) -> Option<Self> {
        let (body, _) =
            id.split_once('.').filter(|(body, seal)| registry.is_seal(seal, "client", &[body]))?;
        serde_json::from_slice(from_base64(body)?.get(6..)?).ok()
    }

    /// The error is for the person in front of the browser.
    pub async fn find(gate: &Gate, url: &PublicUrl, id: &str) -> Result<Self, String> {
        let settings = gate.settings();
        if let Some(client) = settings
            .config
            .oauth
            .clients
            .get(id)
            .cloned()
            .or_else(|| Self::unseal(id, &gate.identity.registry()))
        {
            return Ok(client);
        }
        if !id.starts_with("https://") {
            return Err("This gate does not know the client, perhaps because its keys were reset. Remove the server from the \
                        client, and add it again."
                .into());
        }
        let pin_it = "The gate's operator can pin that client under [oauth.clients] in the config, or set client_documents = \
                      \"off\" so that clients register instead.";
        if !settings.config.oauth.client_documents.fetches(url) {
            return Err(format!(
                "The client names itself by the document {}, which this gate does not fetch. {pin_it}",
                cut(id, 200)
            ));
        }
        gate.oauth.documents.client(id).await.map_err(|cause| {
            format!("The client's document {} can't be used: {cause}. {pin_it}", cut(id, 200))
        })
    }
}
