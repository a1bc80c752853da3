//! A running gate and its stations.

mod assemble;
mod commands;
mod start;
mod upkeep;

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicI64},
    },
};

use anyhow::Result;
use arc_swap::{ArcSwap, ArcSwapOption};
use breakgate_certs::Resolver;
use breakgate_policy::Role;
use serde::{Deserialize, Serialize};
use tokio::sync::broadcast;
use tokio_util::sync::CancellationToken;

use crate::{
    approvals::Approvals,
    audit::Audit,
    config::{Config, ConfigFlags},
    home::{Home, write_private},
    identity::Identity,
    listener::Urls,
    mcp::{Catalog, Catalogs, Presences},
    oauth::OAuth,
    store::{Agent, Store},
    text::printable,
    upstream::{Notice, Surroundings, Upstream, View, idle_settings},
};

pub type GateRef = Arc<Gate>;

pub struct Gate {
    pub home: Home,
    pub store: Arc<Store>,
    pub address: SocketAddr,
    pub urls: Urls,
    pub certificates: Arc<Resolver>,
    pub identity: Identity,
    pub oauth: OAuth,
    pub audit: Arc<Audit>,
    pub approvals: Approvals,
    pub is_paused: AtomicBool,
    /// The last of the operator's acts that has gone to the audit log.
    last_act: AtomicI64,
    pub presences: Presences,
    pub notices: broadcast::Sender<Notice>,
    pub stopping: CancellationToken,
    /// Why nothing is served, while an ngrok agent inspects the traffic.
    pub inspected: ArcSwapOption<String>,
    ngrok_api_port: Option<u16>,
    around: Arc<Surroundings>,
    flags: ConfigFlags,
    /// It was started with no upstream named. An edit that leaves none does not turn discovery on.
    discovers_by_default: bool,
    found: parking_lot::Mutex<Vec<crate::discovery::Found>>,
    settings: ArcSwap<Settings>,
}

/// What an edit of the config replaces, all at once.
pub struct Settings {
    pub config: Arc<Config>,
    /// Those of the config, then those that were discovered.
    pub upstreams: Vec<Arc<Upstream>>,
    /// The kinds of debugger that discovery looks for, which keep their tools' names while none is open.
    absent: Vec<Arc<View>>,
    catalogs: Catalogs,
}

impl Settings {
    pub fn catalog(&self, scope: &[String]) -> Arc<Catalog> {
        self.catalogs.get(scope, &self.upstreams, &self.absent)
    }

    /// Also of the debuggers that discovery may yet find.
    pub fn views(&self) -> impl Iterator<Item = Arc<View>> {
        self.upstreams.iter().map(|upstream| upstream.view()).chain(self.absent.clone())
    }

    /// A mistyped `deny` denies nothing, so the operator hears of it without asking.
    pub fn warn_of_idle_settings(&self) {
        idle_settings(&self.config, &self.views().collect::<Vec<_>>())
            .iter()
            .for_each(|problem| tracing::warn!("{}", printable(problem)));
    }

    /// A role that has been removed from the config may do nothing.
    pub fn role(&self, name: &str) -> Arc<Role> {
        self.config.roles.get(name).cloned().unwrap_or_else(|_| Arc::new(Role::empty(name)))
    }

    /// What the agent may do: its role, within its scopes. Nothing, once its issuer has left the config.
    pub fn role_of(&self, agent: &Agent) -> Arc<Role> {
        let role =
            if self.has_issuer_of(agent) { self.role(&agent.role) } else { Role::empty(&agent.role).into() };
        if agent.scopes.is_empty() { role } else { role.within(&agent.scopes).into() }
    }

    pub fn has_issuer_of(&self, agent: &Agent) -> bool {
        agent.issuer().is_none_or(|name| {
            self.config
                .issuers
                .iter()
                .any(|issuer| issuer.name == name && agent.vouched_by.as_ref() == Some(&issuer.url))
        })
    }
}

/// How the gate was last started, for the operator's commands.
#[derive(Serialize, Deserialize)]
pub struct Served {
    pub url: String,
    pub is_forwarded: bool,
    pub is_publicly_trusted: bool,
    pub certificate_origin: Option<String>,
    pub flags: ConfigFlags,
}

impl Served {
    const SETTING: &str = "served";

    pub fn last(store: &Store) -> Result<Option<Self>> {
        store.setting(Self::SETTING)
    }
}

impl Gate {
    pub fn settings(&self) -> Arc<Settings> {
        self.settings.load_full()
    }

    fn announce_change(&self) {
        for method in [Notice::TOOLS_CHANGED, Notice::RESOURCES_CHANGED, Notice::PROMPTS_CHANGED] {
            let _ = self.notices.send(Notice::for_all(method));
        }
    }
}

fn export_authority(home: &Home, store: &Store) -> Result<()> {
    write_private(&home.authority_file()?, store.authority()?.certificate_pem().as_bytes())
}
