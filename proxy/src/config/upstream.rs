//! An `[upstreams.NAME]` table, checked.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use breakgate_policy::{Class, ClassGlobs, Json, Platform, Problem, Profile, Profiles, ToolCall};
use indexmap::IndexMap;
use serde::Deserialize;
use toml::Spanned;
use url::{Host, Position, Url};

use super::{GateEndpoint, Lab, TokenSource};
use crate::{
    protocol::{Ask, Asks},
    text::parse_name,
};

/// Long, since a call may wait for the target to reach a breakpoint.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(60 * 60);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct UpstreamTable {
    pub url: Option<Spanned<String>>,
    pub command: Option<Vec<String>>,
    pub gate: Option<Spanned<String>>,
    pub only: Option<String>,
    pub env: BTreeMap<String, String>,
    pub profile: Option<Spanned<String>>,
    pub token_file: Option<PathBuf>,
    pub token_env: Option<String>,
    pub classes: IndexMap<Class, Vec<Spanned<String>>>,
    pub on_start: Vec<Spanned<StartCall>>,
    pub platform: Option<Platform>,
    pub shared: bool,
    pub client_requests: Vec<Ask>,
    pub unsafe_allow_exposed: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StartCall {
    tool: String,
    arguments: Option<Json>,
}

pub struct UpstreamConfig {
    pub name: String,
    /// The name under which its tools are pinned. The instances of one discovered program share it.
    pub pin_key: String,
    /// What it has open, if discovery knows that.
    pub target: Option<String>,
    /// For one that was discovered, the profile that it has to turn out to have.
    pub expected_profile: Option<&'static str>,
    /// When this changes, the upstream's sessions end. The rest applies to them as they are.
    pub endpoint: Endpoint,
    pub profile: ProfileChoice,
    pub classes: Arc<ClassGlobs>,
    pub on_start: Vec<Spanned<ToolCall>>,
    pub platform: Option<Platform>,
    /// Where the config's relative paths start.
    pub base_dir: PathBuf,
    /// The variables that hold upstreams' tokens, which no child may see.
    pub secret_variables: Vec<String>,
    pub call_timeout: Duration,
}

pub enum ProfileChoice {
    Named(Arc<Profile>),
    Detect(Arc<Profiles>),
    None,
}

#[derive(Clone, PartialEq)]
pub struct Endpoint {
    pub transport: Transport,
    /// All agents use one session or child.
    pub shared: bool,
    /// What it may ask of clients.
    pub client_requests: Asks,
}

#[derive(Clone, PartialEq)]
pub enum Transport {
    Http(HttpEndpoint),
    /// A message a line, as LLDB has it.
    Socket(HttpEndpoint),
    Child(ChildEndpoint),
    Gate(Box<GateEndpoint>),
}

#[derive(Clone, PartialEq)]
pub struct HttpEndpoint {
    /// All on loopback, with one port.
    pub addresses: Vec<SocketAddr>,
    pub authority: String,
    pub path_and_query: String,
    pub token: TokenSource,
    pub allow_exposed: bool,
    /// The process that has to own the port.
    pub owner: Option<u32>,
}

impl HttpEndpoint {
    pub fn at(address: SocketAddr, path: &str) -> Self {
        Self {
            addresses: vec![address],
            authority: address.to_string(),
            path_and_query: path.into(),
            token: TokenSource::None,
            allow_exposed: false,
            owner: None,
        }
    }
}

impl UpstreamConfig {
    pub fn port(&self) -> Option<u16> {
        match &self.endpoint.transport {
            Transport::Http(endpoint) | Transport::Socket(endpoint) => Some(endpoint.addresses[0].port()),
            Transport::Child(_) | Transport::Gate(_) => None,
        }
    }

    pub fn is_gate(&self) -> bool {
        matches!(self.endpoint.transport, Transport::Gate(_))
    }

    /// For a debugger that discovery found, or with no endpoint of use, for a kind that it may find.
    pub fn discovered(name: String, kind: &str, endpoint: HttpEndpoint, profiles: &Arc<Profiles>) -> Self {
        Self {
            name,
            // No name in a config has a space.
            pin_key: format!("any {kind}"),
            target: None,
            expected_profile: crate::discovery::KINDS
                .into_iter()
                .find(|(known, _)| *known == kind)
                .map(|(_, profile)| profile),
            endpoint: Endpoint {
                transport: Transport::Http(endpoint),
                shared: false,
                client_requests: Asks::NONE,
            },
            profile: ProfileChoice::Detect(profiles.clone()),
            classes: Arc::default(),
            on_start: Vec::new(),
            platform: None,
            base_dir: PathBuf::new(),
            secret_variables: Vec::new(),
            call_timeout: CALL_TIMEOUT,
        }
    }
}

#[derive(Clone, PartialEq)]
pub struct ChildEndpoint {
    pub program: PathBuf,
    pub arguments: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub working_dir: PathBuf,
}

impl std::fmt::Display for Transport {
    /// Without a query or arguments, which can hold secrets.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Http(http) => {
                write!(f, "http://{}{}", http.authority, http.path_and_query.split('?').next().unwrap_or("/"))
            }
            Self::Socket(socket) => write!(f, "tcp://{}", socket.authority),
            Self::Gate(gate) => write!(f, "{}/mcp/{}", gate.enrolment.url, gate.serves),
            Self::Child(child) => write!(f, "{}", child.program.display()),
        }
    }
}

impl UpstreamTable {
    /// `working_dir` is where this table's own relative paths start.
    pub fn check(
        &self,
        name: &Spanned<String>,
        profiles: &Arc<Profiles>,
        lab: &mut Lab<'_>,
        base_dir: &Path,
        working_dir: &Path,
    ) -> Result<UpstreamConfig, Problem> {
        let problem = |cause: &str| Problem::new(name.span(), format!("upstream `{name}`: {cause}"));
        let token =
            TokenSource::new(self.token_file.as_ref().map(|file| working_dir.join(file)), &self.token_env);
        let token = token.ok_or_else(|| problem("give token_file or token_env, not both"))?;
        let transport = match (&self.url, self.command.as_deref()) {
            (None, None) if let Some(label) = &self.gate => {
                if token != TokenSource::None || self.shared || !self.env.is_empty() {
                    return Err(problem(
                        "a gate takes no token, `env` or `shared`: each agent has its own session there, by the key that joined",
                    ));
                }
                // What a VM says of itself must not choose how its calls are classed.
                let profile = self.profile.as_ref().filter(|profile| profile.get_ref() != "none");
                let profile = profile.ok_or_else(|| {
                    problem("a gate needs the `profile` of its debugger, such as \"x64dbg\"")
                })?;
                let serves = parse_name(self.only.as_ref().unwrap_or(profile.get_ref()))
                    .map_err(|cause| problem(&cause))?;
                Transport::Gate(lab.gate(label, serves)?.into())
            }
            _ if self.gate.is_some() || self.only.is_some() => {
                return Err(problem("`gate` and `only` go with no `url` or `command`"));
            }
            (Some(_), None) if !self.env.is_empty() => {
                return Err(problem("`env` is for a command, not a url"));
            }
            (Some(url), None) => {
                let http = http_endpoint(url.get_ref(), token, self.unsafe_allow_exposed);
                let kind = if url.get_ref().trim().starts_with("tcp:") {
                    Transport::Socket
                } else {
                    Transport::Http
                };
                kind(http.map_err(|cause| Problem::new(url.span(), cause))?)
            }
            (None, Some(_)) if token != TokenSource::None => {
                return Err(problem("a token is for a url, not a command"));
            }
            (None, Some([program, arguments @ ..])) => Transport::Child(ChildEndpoint {
                // A bare name is looked up on the PATH.
                program: if program.contains(std::path::is_separator) {
                    working_dir.join(program)
                } else {
                    program.into()
                },
                arguments: arguments.to_vec(),
                env: self.env.clone(),
                working_dir: working_dir.to_owned(),
            }),
            _ => {
                return Err(problem(
                    "give either `url`, or `command` as a list such as [\"gdb-mcp\"], or `gate`",
                ));
            }
        };
        let profile = match &self.profile {
            None => ProfileChoice::Detect(profiles.clone()),
            Some(name) if name.get_ref() == "none" => ProfileChoice::None,
            Some(name) => ProfileChoice::Named(
                profiles.get(name.get_ref()).map_err(|cause| Problem::new(name.span(), cause))?,
            ),
        };
        let start_call = |written: &Spanned<StartCall>| {
            let StartCall { tool, arguments } = written.get_ref();
            let arguments = arguments.clone().unwrap_or(Json::object([]));
            let call = ToolCall::new(tool.clone(), arguments)
                .map_err(|cause| Problem::new(written.span(), cause))?;
            Ok(Spanned::new(written.span(), call))
        };
        if self.shared && !self.client_requests.is_empty() && !matches!(transport, Transport::Http(_)) {
            return Err(problem(
                "over stdio or a socket, a server that all agents share can't say whom it asks; leave out `shared` or `client_requests`",
            ));
        }
        Ok(UpstreamConfig {
            name: parse_name(name.get_ref()).map_err(|cause| problem(&cause))?,
            endpoint: Endpoint {
                transport,
                shared: self.shared,
                client_requests: self.client_requests.iter().copied().collect(),
            },
            pin_key: name.get_ref().clone(),
            target: None,
            expected_profile: None,
            profile,
            classes: Arc::new(ClassGlobs::new(&self.classes)?),
            on_start: self.on_start.iter().map(start_call).collect::<Result<_, _>>()?,
            platform: self.platform,
            base_dir: base_dir.to_owned(),
            secret_variables: Vec::new(),
            call_timeout: CALL_TIMEOUT,
        })
    }
}

fn http_endpoint(text: &str, token: TokenSource, allow_exposed: bool) -> Result<HttpEndpoint, String> {
    let example = "write it as http://127.0.0.1:PORT/PATH";
    let url = Url::parse(text.trim())
        .map_err(|error| format!("the upstream's URL is not valid: {error}; {example}"))?;
    if !matches!(url.scheme(), "http" | "tcp") {
        return Err(format!(
            "an upstream speaks plain HTTP on loopback; {example}, or for LLDB as tcp://127.0.0.1:PORT"
        ));
    }
    if !url.username().is_empty() || url.password().is_some() {
        return Err("the upstream's URL holds a user or password; use token_file or token_env".into());
    }
    // The address is judged as parsed, and no resolver is asked.
    let addresses: Vec<IpAddr> = match url.host_str().and_then(|host| Host::parse(host).ok()) {
        Some(Host::Domain(name)) if name == "localhost" => {
            vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]
        }
        Some(Host::Ipv4(address)) if address.is_loopback() => vec![address.into()],
        Some(Host::Ipv6(address)) if address.is_loopback() => vec![address.into()],
        _ => {
            return Err(format!(
                "{} is not a loopback address, and plain HTTP to it could be read and forged; run the gate on the \
                 debugger's machine, and {example}",
                url.host_str().unwrap_or_default()
            ));
        }
    };
    let port = url.port().unwrap_or(80);
    Ok(HttpEndpoint {
        addresses: addresses.into_iter().map(|address| SocketAddr::new(address, port)).collect(),
        authority: format!("{}:{port}", url.host_str().unwrap_or_default()),
        path_and_query: url[Position::BeforePath..Position::AfterQuery].to_owned(),
        token,
        allow_exposed,
        owner: None,
    })
}
