//! Facts of MCP that the gate, its upstream side and the connector all need.

pub mod mirror;
mod shallow;

use breakgate_policy::Json;
use http::HeaderName;
use serde::Deserialize;
pub use shallow::Shallow;

pub const SESSION_HEADER: HeaderName = HeaderName::from_static("mcp-session-id");
pub const VERSION_HEADER: HeaderName = HeaderName::from_static("mcp-protocol-version");

/// The argument by which a call to a gate names one of several debuggers.
pub const INSTANCE_ARGUMENT: &str = "gate_instance";

/// Keys of `_meta`, and the name of the tasks extension.
pub mod key {
    pub const VERSION: &str = "io.modelcontextprotocol/protocolVersion";
    pub const CAPABILITIES: &str = "io.modelcontextprotocol/clientCapabilities";
    pub const CLIENT: &str = "io.modelcontextprotocol/clientInfo";
    pub const SERVER: &str = "io.modelcontextprotocol/serverInfo";
    pub const LOG_LEVEL: &str = "io.modelcontextprotocol/logLevel";
    pub const SUBSCRIPTION: &str = "io.modelcontextprotocol/subscriptionId";
    /// Our own: the id by which the whole of a result that was cut short is read.
    pub const OUTPUT: &str = "breakgate/outputId";
    pub const TASKS: &str = "io.modelcontextprotocol/tasks";
}

/// The tool that reads it.
pub const OUTPUT_TOOL: &str = "gate_read_output";

/// The name and version that breakgate gives, as a client and as a server.
pub fn implementation() -> Json {
    Json::object([("name", "breakgate".into()), ("version", env!("CARGO_PKG_VERSION").into())])
}

/// A revision of MCP. Up to 2025 they have a handshake and sessions, and are called legacy. The modern
/// one has neither, and each request says all there is to know of its client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Revision {
    Nov2024,
    Mar2025,
    Jun2025,
    Nov2025,
    Jul2026,
}

impl Revision {
    pub const ALL: [Self; 5] = [Self::Nov2024, Self::Mar2025, Self::Jun2025, Self::Nov2025, Self::Jul2026];

    pub fn name(self) -> &'static str {
        ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25", "2026-07-28"][self as usize]
    }

    pub fn parse(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|revision| revision.name() == name)
    }

    pub fn is_modern(self) -> bool {
        self == Self::Jul2026
    }

    /// Newest first.
    pub fn names() -> impl Iterator<Item = &'static str> {
        Self::ALL.into_iter().rev().map(Self::name)
    }
}

/// How important a log message is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Level(u8);

impl Level {
    pub const LEAST: Self = Self(0);
    const NAMES: [&str; 8] =
        ["debug", "info", "notice", "warning", "error", "critical", "alert", "emergency"];

    pub fn parse(value: Option<&Json>) -> Option<Self> {
        Self::NAMES
            .iter()
            .position(|name| Some(*name) == value.and_then(Json::as_str))
            .map(|rank| Self(rank as u8))
    }

    pub fn name(self) -> &'static str {
        Self::NAMES[usize::from(self.0)]
    }

    /// Whether someone who wants this level and above is to get a log with these params.
    pub fn admits(self, params: &Json) -> bool {
        Self::parse(params.get("level")).is_some_and(|level| level >= self)
    }
}

/// Something that a server can ask of a client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Ask {
    Sampling,
    Roots,
    Elicitation,
}

impl Ask {
    const ALL: [(Self, &str, &str); 3] = [
        (Self::Sampling, "sampling", "sampling/createMessage"),
        (Self::Roots, "roots", "roots/list"),
        (Self::Elicitation, "elicitation", "elicitation/create"),
    ];
}

/// A set of [`Ask`]s.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Asks(pub u8);

impl FromIterator<Ask> for Asks {
    fn from_iter<I: IntoIterator<Item = Ask>>(asks: I) -> Self {
        Self(asks.into_iter().fold(0, |set, ask| set | 1 << ask as u8))
    }
}

impl Asks {
    pub const NONE: Self = Self(0);

    pub fn declared_in(capabilities: &Json) -> Self {
        Ask::ALL
            .into_iter()
            .filter(|(_, name, _)| matches!(capabilities.get(name), Some(Json::Object(_))))
            .map(|(ask, ..)| ask)
            .collect()
    }

    pub fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    fn members(self) -> impl Iterator<Item = (Ask, &'static str, &'static str)> {
        Ask::ALL.into_iter().filter(move |(ask, ..)| self.0 & 1 << *ask as u8 != 0)
    }

    /// An empty `elicitation` stands for forms alone.
    pub fn as_capabilities(self) -> Json {
        Json::Object(self.members().map(|(_, name, _)| (name.to_owned(), Json::object([]))).collect())
    }

    /// An elicitation that has the client open a URL never passes.
    pub fn admit(self, method: &str, params: Option<&Json>) -> bool {
        let opens_url =
            params.and_then(|params| params.get("mode")).is_some_and(|mode| mode.as_str() != Some("form"));
        !opens_url && self.members().any(|(.., asked)| asked == method)
    }

    /// The same for the requests inside a modern result.
    pub fn admit_all_in(self, result: &Shallow<'_>) -> bool {
        !result.has("inputRequests")
            || result.tree("inputRequests").is_some_and(|requests| self.admit_all(Some(&requests)))
    }

    pub fn admit_all(self, input_requests: Option<&Json>) -> bool {
        let is_admitted = |(_, request): &(String, Json)| {
            request
                .get("method")
                .and_then(Json::as_str)
                .is_some_and(|method| self.admit(method, request.get("params")))
        };
        input_requests
            .is_none_or(|requests| matches!(requests, Json::Object(each) if each.iter().all(is_admitted)))
    }
}
