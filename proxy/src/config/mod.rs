//! `breakgate.toml`, read and checked whole before any of it is used.

mod file;
mod flags;
mod issuers;
mod lab;
mod oauth;
mod secret;
mod source;
mod upstream;
mod values;

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, anyhow, ensure};
use breakgate_policy::{Problem, ProfileSpec, Profiles, Roles};
use file::File;
pub use flags::{ConfigFlags, ListenFlags};
pub use issuers::{Issuer, IssuerKind, IssuerProof, SignIn};
pub use lab::GateEndpoint;
use lab::Lab;
pub use secret::TokenSource;
use serde::Deserialize;
pub use source::Source;
pub use upstream::{ChildEndpoint, HttpEndpoint, ProfileChoice, Transport, UpstreamConfig};
use values::{parse_approval_wait, parse_call_timeout, parse_metrics, parse_origin, read};
pub use values::{parse_listen, parse_token_lifetime};

use crate::{
    clock::Seconds,
    discovery::Found,
    home::Home,
    listener::{CertificatePort, PublicUrl, Urls},
    text::read_file,
};

pub const DEFAULT_LISTEN: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 8443);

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
    call_timeout: Duration,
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
        let call_timeout = file.call_timeout.as_ref().map(|text| read(text, parse_call_timeout));
        let call_timeout = call_timeout.unwrap_or(Ok(upstream::CALL_TIMEOUT)).map_err(explain)?;
        for upstream in &mut upstreams {
            (upstream.secret_variables, upstream.call_timeout) = (secret_variables.clone(), call_timeout);
        }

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
            call_timeout,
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
                call_timeout: self.call_timeout,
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
