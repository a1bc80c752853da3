//! `breakgate.toml`, read and checked whole before any of it is used.

mod flags;
mod issuers;
mod lab;
mod oauth;
mod secret;
mod source;
mod upstream;

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, anyhow, ensure};
use breakgate_policy::{Problem, ProfileSpec, Profiles, RoleSpec, Roles};
pub use flags::{ConfigFlags, ListenFlags};
use indexmap::IndexMap;
use issuers::IssuerTable;
pub use issuers::{Issuer, IssuerKind, IssuerProof, SignIn};
pub use lab::GateEndpoint;
use lab::Lab;
pub use secret::TokenSource;
use serde::Deserialize;
pub use source::Source;
use toml::Spanned;
use upstream::UpstreamTable;
pub use upstream::{ChildEndpoint, HttpEndpoint, ProfileChoice, Transport, UpstreamConfig};

use crate::{
    clock::{self, MINUTE, Seconds},
    discovery::Found,
    home::Home,
    identity::LONGEST_TOKEN,
    listener::{CertificatePort, PublicUrl, Urls},
    text::read_file,
};

const FORMAT_VERSION: u32 = 1;
pub const DEFAULT_LISTEN: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 8443);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    version: Option<Spanned<u32>>,
    listen: Option<Spanned<String>>,
    public_url: Option<Spanned<OneOrMore>>,
    allowed_origins: Vec<Spanned<String>>,
    access_token_lifetime: Option<Spanned<String>>,
    discover: Option<bool>,
    approval_wait: Option<Spanned<String>>,
    metrics: Option<Spanned<String>>,
    audit: AuditTable,
    tls: Option<OwnTls>,
    acme: Option<Spanned<Acme>>,
    ngrok_api_ports: Option<Vec<u16>>,
    oauth: oauth::OAuthTable,
    client_certificates: Option<CertificateTable>,
    issuers: IndexMap<Spanned<String>, IssuerTable>,
    upstreams: IndexMap<Spanned<String>, UpstreamTable>,
    roles: IndexMap<Spanned<String>, RoleSpec>,
    profiles: IndexMap<Spanned<String>, ProfileSpec>,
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

#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OwnTls {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Acme {
    #[serde(default)]
    accept_terms: bool,
    #[serde(default = "lets_encrypt")]
    pub directory: String,
    pub email: Option<String>,
}

fn lets_encrypt() -> String {
    instant_acme::LetsEncrypt::Production.url().into()
}

/// The settings that are fixed while the gate runs.
#[derive(Clone, PartialEq)]
pub struct Listening {
    pub listen: SocketAddr,
    pub public_urls: Vec<PublicUrl>,
    pub tls: Option<OwnTls>,
    pub acme: Option<Acme>,
    pub metrics: Option<SocketAddr>,
    pub audit: crate::audit::Options,
    pub certificate_port: Option<CertificatePort>,
}

impl Listening {
    /// As they would be with no flag given.
    pub fn urls(&self) -> Result<Urls> {
        Urls::new(self.listen, &self.public_urls, self.certificate_port.as_ref())
    }
}

pub struct Config {
    pub source: Source,
    pub listening: Listening,
    pub allowed_origins: Vec<String>,
    pub access_token_lifetime: Seconds,
    /// How long a call waits for the operator before its client is told that it is pending.
    pub approval_wait: Duration,
    pub oauth: oauth::OAuthConfig,
    pub issuers: Vec<Issuer>,
    /// Where ngrok agents have their local API.
    pub ngrok_api_ports: Vec<u16>,
    pub upstreams: Vec<Arc<UpstreamConfig>>,
    pub secret_variables: Vec<String>,
    pub discover: Option<bool>,
    /// For the debuggers that are discovered.
    pub allow_exposed: bool,
    pub profiles: Arc<Profiles>,
    pub roles: Roles,
    /// Tools with a proposed class that the operator has not confirmed.
    pub proposed_tools: Vec<String>,
    pub unused_profiles: Vec<Problem>,
}

impl Config {
    pub fn load(home: &Home, flags: &ConfigFlags) -> Result<Self> {
        Self::parse(Self::read(home, flags)?, flags)
    }

    pub fn read(home: &Home, flags: &ConfigFlags) -> Result<Source> {
        let path =
            flags.config.as_ref().map_or_else(|| home.config_file(), |path| flags.working_dir.join(path));
        let is_left_out = flags.config.is_none() && !path.try_exists()?;
        let text = if is_left_out { String::new() } else { read_file(&path)? };
        Ok(Source { text, path, joined: Some((home.clone(), home.last_join())) })
    }

    /// Whether that would load as another config than this.
    pub fn differs_from(&self, source: &Source) -> bool {
        let is_hub = self.upstreams.iter().any(|upstream| upstream.is_gate());
        (&source.path, &source.text) != (&self.source.path, &self.source.text)
            || (is_hub && source.joined != self.source.joined)
    }

    pub fn parse(source: Source, flags: &ConfigFlags) -> Result<Self> {
        let from_flags = flags.upstream_table();
        ensure!(
            flags.profile.is_none() || from_flags.is_some(),
            "--profile goes with --upstream or a command; in the config, set `profile` in the upstream's table"
        );
        let explain = |problem| source.explain(&problem);
        let base_dir = source.path.parent().unwrap_or(Path::new("."));
        let mut file: File = source.parse().map_err(explain)?;
        let own_profiles =
            file.profiles.iter().map(|(name, spec)| (name.get_ref().clone(), spec.clone())).collect();
        let profiles = Arc::new(Profiles::new(&own_profiles).map_err(explain)?);

        let (mut upstreams, mut lab) = (Vec::new(), Lab::new(source.joined.as_ref().map(|(home, _)| home)));
        for (name, table) in &mut file.upstreams {
            table.unsafe_allow_exposed |= flags.unsafe_allow_exposed;
            upstreams.push(table.check(name, &profiles, &mut lab, base_dir, base_dir).map_err(explain)?);
        }
        if let Some((name, mut table)) = from_flags {
            table.unsafe_allow_exposed = flags.unsafe_allow_exposed;
            upstreams = vec![
                table
                    .check(&name, &profiles, &mut lab, base_dir, &flags.working_dir)
                    .map_err(|p| anyhow!(p.message))?,
            ];
        }
        let in_tables = file.upstreams.values().filter_map(|table| table.token_env.clone());
        let secret_variables: Vec<_> = in_tables
            .chain(file.issuers.values().filter_map(|table| table.client_secret_env.clone()))
            .chain(flags.upstream_token_env.clone())
            .chain([crate::discovery::IDA_SERVER_TOKEN.into()])
            .collect();
        upstreams.iter_mut().for_each(|upstream| upstream.secret_variables = secret_variables.clone());

        let roles = Roles::new(&file.roles).map_err(explain)?;
        Ok(Self {
            issuers: file.issuers(&roles, base_dir).map_err(explain)?,
            unused_profiles: file.unused_profiles(flags, &profiles),
            listening: file.listening(base_dir).map_err(explain)?,
            allowed_origins: file
                .allowed_origins
                .iter()
                .map(|origin| read(origin, parse_origin))
                .collect::<Result<_, _>>()
                .map_err(explain)?,
            access_token_lifetime: file.token_lifetime().map_err(explain)?,
            approval_wait: file
                .approval_wait
                .as_ref()
                .map_or(Ok(Duration::from_secs(45)), |text| read(text, parse_approval_wait))
                .map_err(explain)?,
            upstreams: upstreams.into_iter().map(Arc::new).collect(),
            roles,
            proposed_tools: file
                .profiles
                .values()
                .flat_map(ProfileSpec::proposed_tools)
                .map(String::from)
                .collect(),
            ngrok_api_ports: file.ngrok_api_ports.unwrap_or_else(|| (4040..4050).collect()),
            oauth: file.oauth.check().map_err(explain)?,
            secret_variables,
            discover: file.discover,
            allow_exposed: flags.unsafe_allow_exposed,
            profiles,
            source: source.clone(),
        })
    }

    /// Those of the config, then those that were found and that it does not name.
    pub fn upstreams_with(&self, found: &[Found]) -> Vec<Arc<UpstreamConfig>> {
        let is_configured = |found: &&Found| {
            self.upstreams.iter().any(|upstream| upstream.port() == Some(found.endpoint.addresses[0].port()))
        };
        let discovered = found.iter().filter(|found| !is_configured(found)).map(|found| {
            let endpoint = HttpEndpoint { allow_exposed: self.allow_exposed, ..found.endpoint.clone() };
            Arc::new(UpstreamConfig {
                target: found.target.clone(),
                ..UpstreamConfig::discovered(found.name(), found.kind, endpoint, &self.profiles)
            })
        });
        self.upstreams.iter().cloned().chain(discovered).collect()
    }

    pub fn require_upstream(&self) -> Result<()> {
        ensure!(
            !self.upstreams.is_empty(),
            "no debugger is named. Give --upstream http://127.0.0.1:PORT/PATH, or a command after `--`, or an \
             [upstreams.NAME] table in {}, or set `discover = true` there",
            self.source.path.display()
        );
        Ok(())
    }
}

impl File {
    fn listening(&self, base_dir: &Path) -> Result<Listening, Problem> {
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

    fn issuers(&self, roles: &Roles, base_dir: &Path) -> Result<Vec<Issuer>, Problem> {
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
    fn unused_profiles(&self, flags: &ConfigFlags, all: &Profiles) -> Vec<Problem> {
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

    fn token_lifetime(&self) -> Result<Seconds, Problem> {
        self.access_token_lifetime.as_ref().map_or(Ok(15 * MINUTE), |text| read(text, parse_token_lifetime))
    }
}

fn read<T>(text: &Spanned<String>, parse: fn(&str) -> Result<T, String>) -> Result<T, Problem> {
    parse(text.get_ref()).map_err(|cause| Problem::new(text.span(), cause))
}

pub fn parse_token_lifetime(text: &str) -> Result<Seconds, String> {
    let span = clock::parse_span(text)?;
    (1..=LONGEST_TOKEN).contains(&span).then_some(span).ok_or_else(|| {
        "a token lasts from one second to 24 hours; for longer, enrol a key with: breakgate invite".into()
    })
}

pub fn parse_listen(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim().replacen("localhost:", "127.0.0.1:", 1);
    text.parse().map_err(|_| {
        "write the listen address as an IP address and a port, such as 192.168.56.10:8443".into()
    })
}

fn parse_metrics(text: &str) -> Result<SocketAddr, String> {
    let address = parse_listen(text).ok().filter(|address| address.ip().is_loopback());
    address.ok_or_else(|| {
        "metrics have no sign-in, so they are served on loopback only, such as 127.0.0.1:9464".into()
    })
}

fn parse_approval_wait(text: &str) -> Result<Duration, String> {
    let span = Some(clock::parse_span(text)?).filter(|span| *span <= crate::approvals::LIFETIME);
    span.map(|span| Duration::from_secs(span.unsigned_abs()))
        .ok_or_else(|| "a request for approval lapses after 2m, so that is the most".into())
}

fn parse_origin(text: &str) -> Result<String, String> {
    let url = url::Url::parse(text)
        .ok()
        .filter(|url| url.has_host() && matches!(url.path(), "" | "/") && !text.contains('*'));
    let url = url.ok_or(
        "an origin is a scheme and a host, such as http://localhost:6274; `*` and `null` are not taken",
    )?;
    Ok(url[..url::Position::BeforePath].to_owned())
}
