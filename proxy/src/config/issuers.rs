//! An `[issuers.NAME]` table, checked: someone outside whose word gets a caller a role.

use std::path::{Path, PathBuf};

use breakgate_certs::ClientAuthority;
use breakgate_policy::{Claims, Problem, Roles};
use serde::Deserialize;
use toml::Spanned;

use super::{TokenSource, parse_token_lifetime, read};
use crate::{
    clock::{self, HOUR, Seconds},
    oauth::IssuerKeys,
    text::parse_name,
};

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum IssuerKind {
    Workload,
    IdJag,
    SignIn,
    Certificates,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct IssuerTable {
    kind: IssuerKind,
    url: Option<Spanned<String>>,
    jwks_file: Option<PathBuf>,
    ca_file: Option<PathBuf>,
    #[serde(default)]
    rules: Vec<Spanned<ClaimRule>>,
    bearer: Option<bool>,
    reusable: Option<bool>,
    token_lifetime: Option<Spanned<String>>,
    lifetime: Option<Spanned<String>>,
    client_id: Option<String>,
    client_secret_file: Option<PathBuf>,
    pub client_secret_env: Option<String>,
    scopes: Option<Vec<String>>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClaimRule {
    pub claims: Claims,
    pub role: String,
    pub only: Option<String>,
}

pub struct Issuer {
    pub name: String,
    pub kind: IssuerKind,
    /// Its `iss`, which with a subject is a caller's identity.
    pub url: String,
    pub proof: IssuerProof,
    /// The first that matches counts.
    pub rules: Vec<ClaimRule>,
    pub allows_bearer: bool,
    /// One JWT may be shown by several holders.
    pub is_reusable: bool,
    pub token_lifetime: Option<Seconds>,
    pub sign_in: Option<SignIn>,
}

pub enum IssuerProof {
    Jwt(Box<IssuerKeys>),
    Certificate(ClientAuthority),
}

/// The gate as a client of an OpenID provider.
pub struct SignIn {
    pub client_id: String,
    pub secret: TokenSource,
    pub scopes: Vec<String>,
    pub lifetime: Seconds,
}

impl IssuerTable {
    /// The first key that is set, and that this kind has no use for.
    fn stray_key(&self) -> Option<&'static str> {
        use IssuerKind::*;
        let keys: [(_, _, &[_]); 9] = [
            ("url", self.url.is_some(), &[Workload, IdJag, SignIn]),
            ("bearer", self.bearer.is_some(), &[Workload, IdJag, SignIn]),
            ("jwks_file", self.jwks_file.is_some(), &[Workload, IdJag]),
            ("reusable", self.reusable.is_some(), &[Workload, IdJag]),
            ("lifetime", self.lifetime.is_some(), &[SignIn]),
            ("client_id", self.client_id.is_some(), &[SignIn]),
            ("client_secret_file", self.client_secret_file.is_some(), &[SignIn]),
            ("client_secret_env", self.client_secret_env.is_some(), &[SignIn]),
            ("scopes", self.scopes.is_some(), &[SignIn]),
        ];
        keys.into_iter()
            .find(|(_, is_set, kinds)| *is_set && !kinds.contains(&self.kind))
            .map(|(key, ..)| key)
    }

    pub fn check(&self, name: &Spanned<String>, roles: &Roles, base_dir: &Path) -> Result<Issuer, Problem> {
        let problem = |cause: &str| Problem::new(name.span(), format!("issuer `{name}`: {cause}"));
        if let Some(key) = self.stray_key() {
            return Err(problem(&format!("`{key}` is not for an issuer of this kind")));
        }
        if self.rules.is_empty() {
            return Err(problem(
                "it needs `rules` that say who gets which role, as in rules = [{ claims = { sub = \"…\" }, role = \"analyst\" }]",
            ));
        }
        for rule in &self.rules {
            let ClaimRule { role, only, .. } = rule.get_ref();
            let named = roles.get(role).map(drop).and(only.as_deref().map(parse_name).transpose());
            named.map_err(|cause| Problem::new(rule.span(), cause))?;
        }
        let file = |path: &Option<PathBuf>| path.as_ref().map(|path| base_dir.join(path));
        let (url, proof) = match (&self.url, file(&self.ca_file)) {
            (None, Some(ca_file)) if self.kind == IssuerKind::Certificates => {
                let authority =
                    ClientAuthority::load(&ca_file).map_err(|error| problem(&error.to_string()))?;
                // The same for every table, so that renaming one or renewing its authority lifts no block.
                ("a certificate".into(), IssuerProof::Certificate(authority))
            }
            (None, _) if self.kind == IssuerKind::Certificates => {
                return Err(problem("it needs a `ca_file`"));
            }
            (None, _) => return Err(problem("it needs a `url`, written exactly as the `iss` of its tokens")),
            (Some(url), ca_file) => {
                let keys = IssuerKeys::new(url.get_ref(), file(&self.jwks_file), ca_file.as_deref());
                let keys =
                    keys.map_err(|cause| Problem::new(url.span(), format!("issuer `{name}`: {cause}")))?;
                (url.get_ref().clone(), IssuerProof::Jwt(keys.into()))
            }
        };
        let sign_in = match (&self.client_id, self.kind) {
            (None, IssuerKind::SignIn) => {
                return Err(problem("it needs the `client_id` that the provider gave the gate"));
            }
            (None, _) => None,
            (Some(client_id), _) => Some(SignIn {
                client_id: client_id.clone(),
                secret: TokenSource::new(file(&self.client_secret_file), &self.client_secret_env)
                    .ok_or_else(|| problem("give client_secret_file or client_secret_env, not both"))?,
                scopes: self.scopes.clone().unwrap_or_else(|| vec!["email".into(), "profile".into()]),
                lifetime: self
                    .lifetime
                    .as_ref()
                    .map_or(Ok(12 * HOUR), |text| read(text, clock::parse_span))?
                    .max(1),
            }),
        };
        Ok(Issuer {
            name: parse_name(name.get_ref()).map_err(|cause| problem(&cause))?,
            kind: self.kind,
            rules: self.rules.iter().map(|rule| rule.get_ref().clone()).collect(),
            // As with `invite --browser`, few clients that sign in can prove a key.
            allows_bearer: self.bearer.unwrap_or(self.kind == IssuerKind::SignIn),
            is_reusable: self.reusable.unwrap_or(false),
            token_lifetime: self
                .token_lifetime
                .as_ref()
                .map(|text| read(text, parse_token_lifetime))
                .transpose()?,
            url,
            proof,
            sign_in,
        })
    }
}
