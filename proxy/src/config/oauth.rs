//! The `[oauth]` table.

use std::collections::HashMap;

use breakgate_policy::Problem;
use indexmap::IndexMap;
use serde::Deserialize;
use toml::Spanned;

use crate::{
    clock::{self, MINUTE, Seconds},
    listener::PublicUrl,
    oauth::{Client, Metadata},
};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OAuthTable {
    client_documents: ClientDocuments,
    advertise_iss: Option<bool>,
    refresh_grace: Option<Spanned<String>>,
    clients: IndexMap<Spanned<String>, PinnedClient>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PinnedClient {
    client_name: String,
    #[serde(default)]
    redirect_uris: Vec<String>,
    token_endpoint_auth_method: Option<String>,
    jwks: Option<serde_json::Value>,
    jwks_uri: Option<String>,
}

/// Clients switch to metadata documents as soon as those are advertised, and an offline VM can't fetch one.
#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ClientDocuments {
    /// As `Fetch` behind a public tunnel, and else as `Off`.
    #[default]
    Auto,
    Fetch,
    /// Advertised, and never fetched.
    Pinned,
    Off,
}

impl ClientDocuments {
    pub fn fetches(self, url: &PublicUrl) -> bool {
        self == Self::Fetch || (self == Self::Auto && url.is_public_tunnel())
    }

    pub fn is_advertised(self, url: &PublicUrl) -> bool {
        self == Self::Pinned || self.fetches(url)
    }
}

pub struct OAuthConfig {
    pub client_documents: ClientDocuments,
    pub advertise_iss: bool,
    pub refresh_grace: Seconds,
    /// By client id.
    pub clients: HashMap<String, Client>,
}

impl OAuthTable {
    pub fn check(self) -> Result<OAuthConfig, Problem> {
        let client = |(id, pinned): (Spanned<String>, PinnedClient)| {
            let written = pinned.redirect_uris.len();
            let metadata = Metadata {
                client_name: Some(pinned.client_name),
                redirect_uris: Some(pinned.redirect_uris),
                token_endpoint_auth_method: pinned.token_endpoint_auth_method,
                grant_types: Some(vec![crate::oauth::JWT_BEARER.into()]),
                jwks: pinned.jwks,
                jwks_uri: pinned.jwks_uri,
                ..Metadata::default()
            };
            let whole = |client: Client| {
                if client.redirect_uris.len() == written {
                    Ok(client)
                } else {
                    Err(crate::identity::Refusal::BadRedirect)
                }
            };
            let client = Client::without_secret(&metadata)
                .and_then(whole)
                .map_err(|refusal| Problem::new(id.span(), refusal.to_string()))?;
            Ok((id.into_inner(), client))
        };
        Ok(OAuthConfig {
            client_documents: self.client_documents,
            advertise_iss: self.advertise_iss.unwrap_or(true),
            refresh_grace: self
                .refresh_grace
                .map_or(Ok(10 * MINUTE), |text| super::read(&text, clock::parse_span))?,
            clients: self.clients.into_iter().map(client).collect::<Result<_, _>>()?,
        })
    }
}
