//! The file as it is written, and the checks of its top-level keys.

use std::path::Path;

use breakgate_policy::{Problem, ProfileSpec, Profiles, RoleSpec, Roles};
use indexmap::IndexMap;
use serde::Deserialize;
use toml::Spanned;

use super::{
    Acme, ConfigFlags, DEFAULT_LISTEN, Issuer, IssuerKind, Listening, OwnTls,
    issuers::IssuerTable,
    oauth,
    upstream::UpstreamTable,
    values::{parse_listen, parse_metrics, parse_token_lifetime, read},
};
use crate::{
    clock::{MINUTE, Seconds},
    listener::CertificatePort,
};

const FORMAT_VERSION: u32 = 1;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct File {
    version: Option<Spanned<u32>>,
    listen: Option<Spanned<String>>,
    public_url: Option<Spanned<OneOrMore>>,
    pub allowed_origins: Vec<Spanned<String>>,
    access_token_lifetime: Option<Spanned<String>>,
    pub discover: Option<bool>,
    pub approval_wait: Option<Spanned<String>>,
    pub call_timeout: Option<Spanned<String>>,
    metrics: Option<Spanned<String>>,
    audit: AuditTable,
    tls: Option<OwnTls>,
    acme: Option<Spanned<Acme>>,
    pub ngrok_api_ports: Option<Vec<u16>>,
    pub oauth: oauth::OAuthTable,
    client_certificates: Option<CertificateTable>,
    pub issuers: IndexMap<Spanned<String>, IssuerTable>,
    pub upstreams: IndexMap<Spanned<String>, UpstreamTable>,
    pub roles: IndexMap<Spanned<String>, RoleSpec>,
    pub profiles: IndexMap<Spanned<String>, ProfileSpec>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct AuditTable {
    file_bytes: Option<std::num::NonZeroU64>,
    stdout: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CertificateTable {
    listen: Spanned<String>,
    public_url: Option<Spanned<String>>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a URL, or a list of URLs")]
enum OneOrMore {
    One(String),
    More(Vec<String>),
}

impl File {
    pub fn listening(&self, base_dir: &Path) -> Result<Listening, Problem> {
        if let Some(version) = self.version.as_ref().filter(|version| *version.get_ref() != FORMAT_VERSION) {
            let cause = format!(
                "this breakgate reads config version {FORMAT_VERSION}; a newer one reads later versions"
            );
            return Err(Problem::new(version.span(), cause));
        }
        let urls = |written: &Spanned<OneOrMore>| {
            let texts = match written.get_ref() {
                OneOrMore::One(text) => std::slice::from_ref(text),
                OneOrMore::More(texts) => texts,
            };
            texts
                .iter()
                .map(|text| text.parse().map_err(|cause: String| Problem::new(written.span(), cause)))
                .collect()
        };
        if let Some(acme) =
            self.acme.as_ref().filter(|acme| !acme.get_ref().accept_terms || self.tls.is_some())
        {
            return Err(Problem::new(
                acme.span(),
                "[acme] needs `accept_terms = true`, which accepts the authority's terms of service, and no [tls]",
            ));
        }
        let certificate_port = |table: &CertificateTable| {
            Ok(CertificatePort {
                listen: read(&table.listen, parse_listen)?,
                public_url: table.public_url.as_ref().map(|text| read(text, str::parse)).transpose()?,
            })
        };
        Ok(Listening {
            certificate_port: self.client_certificates.as_ref().map(certificate_port).transpose()?,
            metrics: self.metrics.as_ref().map(|text| read(text, parse_metrics)).transpose()?,
            audit: crate::audit::Options {
                file_size: self.audit.file_bytes.map_or(64 << 20, Into::into),
                copies_to_stdout: self.audit.stdout,
            },
            acme: self.acme.clone().map(Spanned::into_inner),
            listen: self.listen.as_ref().map_or(Ok(DEFAULT_LISTEN), |text| read(text, parse_listen))?,
            public_urls: self.public_url.as_ref().map_or(Ok(Vec::new()), urls)?,
            tls: self.tls.as_ref().map(|tls| OwnTls {
                certificate: base_dir.join(&tls.certificate),
                key: base_dir.join(&tls.key),
            }),
        })
    }

    pub fn issuers(&self, roles: &Roles, base_dir: &Path) -> Result<Vec<Issuer>, Problem> {
        let mut issuers: Vec<Issuer> = Vec::new();
        for (name, table) in &self.issuers {
            let issuer = table.check(name, roles, base_dir)?;
            if let Some(twin) = issuers.iter().find(|other| {
                (other.kind, &other.url) == (issuer.kind, &issuer.url)
                    && issuer.kind != IssuerKind::Certificates
            }) {
                return Err(Problem::new(
                    name.span(),
                    format!("the issuer `{}` has the same kind and url; put these rules there", twin.name),
                ));
            }
            if issuer.kind == IssuerKind::Certificates && self.client_certificates.is_none() {
                return Err(Problem::new(
                    name.span(),
                    "certificates are shown at a port of their own; add [client_certificates] with a `listen`",
                ));
            }
            issuers.push(issuer);
        }
        Ok(issuers)
    }

    /// Most often a built-in profile's name, mistyped.
    pub fn unused_profiles(&self, flags: &ConfigFlags, all: &Profiles) -> Vec<Problem> {
        let chosen =
            self.upstreams.values().filter_map(|table| Some(table.profile.as_ref()?.get_ref().as_str()));
        let used: Vec<_> = chosen
            .chain(flags.profile.as_deref())
            .chain(self.profiles.values().filter_map(ProfileSpec::base))
            .collect();
        let is_unused = |name: &str, spec: &ProfileSpec| {
            !Profiles::is_built_in(name) && !spec.names_a_server() && !used.contains(&name)
        };
        let problem = |name: &Spanned<String>| {
            let others =
                all.iter().map(|profile| profile.name.as_str()).filter(|other| other != name.get_ref());
            Problem::new(
                name.span(),
                format!(
                    "no upstream uses the profile `{name}`; {}",
                    breakgate_policy::did_you_mean(name.get_ref(), others)
                ),
            )
        };
        self.profiles
            .iter()
            .filter(|(name, spec)| is_unused(name.get_ref(), spec))
            .map(|(name, _)| problem(name))
            .collect()
    }

    pub fn token_lifetime(&self) -> Result<Seconds, Problem> {
        self.access_token_lifetime.as_ref().map_or(Ok(15 * MINUTE), |text| read(text, parse_token_lifetime))
    }
}
