//! What the operator's commands have in common: the state, and the config that the gate uses.

use anyhow::{Context, Result, anyhow};
use breakgate_policy::DEFAULT_ROLE;

use crate::{
    audit::Event,
    clock,
    config::{Config, ConfigFlags},
    control,
    gate::Served,
    home::Home,
    listener::PublicUrl,
    store::{Act, Invite, Kind, Store},
    text::{cut, parse_name},
};

/// Who gets access, and to what.
#[derive(clap::Args)]
pub struct Access {
    /// The agent's name, in the audit log and in other commands
    #[arg(value_parser = parse_name)]
    name: String,
    /// viewer, analyst, debugger, patcher, admin, or a role from the config
    #[arg(long, default_value = DEFAULT_ROLE)]
    role: String,
    /// Confine the agent to one upstream, or to the instances of one profile
    #[arg(long, value_name = "NAME", value_parser = parse_name)]
    only: Option<String>,
    /// The person who answers for the agent, for the audit log [default: this account's name]
    #[arg(long, value_name = "PERSON")]
    on_behalf_of: Option<String>,
}

impl Access {
    pub fn terms(&self, kind: Kind) -> Invite {
        let account = || std::env::var(if cfg!(windows) { "USERNAME" } else { "USER" }).ok();
        Invite {
            only: self.only.iter().cloned().collect(),
            on_behalf_of: self
                .on_behalf_of
                .clone()
                .or_else(account)
                .map(|person| cut(&person, 128).to_owned()),
            ..Invite::new(&self.name, &self.role, kind)
        }
    }
}

pub struct Operator {
    pub home: Home,
    pub store: Store,
    served: Option<Served>,
}

impl Operator {
    pub fn open(home: Home) -> Result<Self> {
        let store = Store::open(&home)?;
        Ok(Self { served: Served::last(&store)?, home, store })
    }

    /// The flags that the gate was last started with.
    pub fn flags(&self) -> ConfigFlags {
        self.served.as_ref().map(|served| served.flags.clone()).unwrap_or_default()
    }

    pub fn config(&self) -> Result<Config> {
        Config::load(&self.home, &self.flags())
    }

    /// The URL last served, or else the one that the gate would serve.
    pub fn url(&self) -> Result<PublicUrl> {
        if let Some(served) = &self.served {
            let url = served.url.parse().map_err(|cause: String| anyhow!(cause))?;
            return Ok(PublicUrl { is_forwarded: served.is_forwarded, ..url });
        }
        Ok(PublicUrl::clone(self.config()?.listening.urls()?.first()))
    }

    pub fn certificate_origin(&self) -> Result<String> {
        if let Some(origin) = self.served.as_ref().and_then(|served| served.certificate_origin.clone()) {
            return Ok(origin);
        }
        let urls = self.config()?.listening.urls()?;
        let advice = "the gate has no port for client certificates; add [client_certificates] with listen = \"ADDRESS:8444\" to its config, and restart it";
        Ok(urls.for_certificates().context(advice)?.origin.clone())
    }

    /// Whether clients need no file to trust the gate's URL.
    pub fn is_publicly_trusted(&self) -> bool {
        self.served.as_ref().is_some_and(|served| served.is_publicly_trusted)
    }

    /// Whether the role, and the upstream that the agent is confined to, exist.
    pub fn check(&self, terms: &Invite) -> Result<()> {
        let role = &terms.role;
        for only in &terms.only {
            let config = self.config()?;
            let names: Vec<_> = config
                .upstreams
                .iter()
                .map(|upstream| upstream.name.as_str())
                .chain(config.profiles.iter().map(|profile| profile.name.as_str()))
                .collect();
            let is_discovered = crate::discovery::KINDS
                .iter()
                .any(|(kind, _)| only.strip_prefix(kind).is_some_and(|rest| rest.starts_with('-')));
            anyhow::ensure!(
                names.contains(&only.as_str()) || is_discovered,
                "no upstream or profile is named {only}; {}",
                breakgate_policy::did_you_mean(only, names)
            );
        }
        // A built-in role needs no config, so a broken one does not stand in its way.
        if breakgate_policy::Roles::new(&Default::default()).is_ok_and(|built_in| built_in.get(role).is_ok())
        {
            return Ok(());
        }
        self.config()?.roles.get(role).map(drop).map_err(|cause| anyhow!(cause))
    }

    /// Ends every change: has it recorded, and returns once it is in force.
    pub async fn done(&self, event: Event, agent: Option<&str>, words: &str) -> Result<()> {
        let words = format!("the operator {words}");
        let recorded =
            self.store.add_act(&Act { time: clock::now(), event, agent: agent.map(String::from), words });
        control::put_in_force(&self.home).await?;
        recorded.context("the change is in force, but it can't be recorded for the audit log")
    }
}
