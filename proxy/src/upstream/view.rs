//! All that the gate knows of an upstream's tools at one moment.

use std::sync::Arc;

use breakgate_policy::{Classifier, Detection, Paths, Problem, Profile, Role, ToolCall, did_you_mean};
use foldhash::HashMap;
use futures_util::FutureExt;
use toml::Spanned;

use super::{
    Failure,
    listing::{Listing, Tool},
    paths::paths,
};
use crate::{
    clock,
    config::{Config, ProfileChoice, UpstreamConfig},
    protocol::Asks,
    secret::sha256,
    store::{Pin, Store},
};

pub struct View {
    pub config: Arc<UpstreamConfig>,
    /// `None` until the upstream has answered once.
    pub listing: Option<Arc<Listing>>,
    pub classifier: Classifier,
    pub paths: Paths,
    /// The profiles that could be meant, if none is clearly right.
    pub rival_profiles: Vec<String>,
    pins: HashMap<String, PinState>,
}

pub struct PinState {
    /// Among all upstreams' tools.
    pub seen_order: i64,
    pub digest: [u8; 32],
    has_changed: bool,
}

impl View {
    pub fn new(
        config: Arc<UpstreamConfig>,
        listing: Option<Arc<Listing>>,
        store: &Store,
    ) -> anyhow::Result<Self> {
        let pins = store.pins(Some(&config.pin_key))?;
        let detection = match (&config.profile, &listing) {
            (ProfileChoice::Named(profile), _) => Detection::Found(profile.clone()),
            (ProfileChoice::Detect(profiles), Some(listing)) => profiles
                .detect(&listing.server.name, &listing.tools.keys().map(String::as_str).collect::<Vec<_>>()),
            // Until it answers, it is taken for what it was, so that no tool's name changes when it comes.
            (ProfileChoice::Detect(profiles), None) => {
                let last = store.setting::<Option<String>>(&profile_setting(&config))?.flatten();
                last.as_deref()
                    .or(config.expected_profile)
                    .and_then(|name| profiles.get(name).ok())
                    .map_or(Detection::NoMatch, Detection::Found)
            }
            (ProfileChoice::None, _) => Detection::NoMatch,
        };
        let (profile, rival_profiles) = match detection {
            Detection::Found(profile) => (Some(profile), Vec::new()),
            Detection::Ambiguous(rivals) => (None, rivals),
            Detection::NoMatch => (None, Vec::new()),
        };
        let state = |pin: Pin| {
            let listed = listing.as_ref().and_then(|listing| listing.tools.get(&pin.tool));
            let digest = sha256(&pin.definition);
            let has_changed =
                listed.map_or(pin.changed_to.is_some() && listing.is_none(), |tool| tool.digest != digest);
            (pin.tool, PinState { seen_order: pin.seen_order, digest, has_changed })
        };
        Ok(Self {
            pins: pins.into_iter().map(state).collect(),
            paths: paths(&config, profile.as_deref()),
            classifier: Classifier {
                prefixes: [&config.name]
                    .into_iter()
                    .chain(profile.as_ref().map(|profile| &profile.prefix))
                    .cloned()
                    .collect(),
                profile,
                classes: config.classes.clone(),
            },
            config,
            listing,
            rival_profiles,
        })
    }

    /// Gives up on a request after the config's `call_timeout`, which also cancels it.
    pub fn in_time<T>(
        &self,
        request: impl Future<Output = Result<T, Failure>>,
    ) -> impl Future<Output = Result<T, Failure>> {
        let limit = self.config.call_timeout;
        let too_slow = move |_| {
            let span = clock::roughly(limit.as_secs().cast_signed());
            Err(Failure::Lost(format!("none came in {span}, which is the gate's `call_timeout`")))
        };
        tokio::time::timeout(limit, request).map(move |answer| answer.unwrap_or_else(too_slow))
    }

    /// Notes the profile that it turned out to have.
    pub fn remember_profile(&self, store: &Store) -> anyhow::Result<()> {
        store.set_setting(&profile_setting(&self.config), &self.profile().map(|profile| &profile.name))
    }

    /// Instances of one profile are served as one.
    pub fn family(&self) -> &str {
        self.profile().map_or(self.name(), |profile| &profile.name)
    }

    /// What goes before a tool's name that another family had first.
    pub fn prefix(&self) -> &str {
        self.profile().map_or(self.name(), |profile| &profile.prefix)
    }

    pub fn goes_by(&self, name: &str) -> bool {
        self.name() == name || self.family() == name
    }

    /// Its name, with what it has open.
    pub fn label(&self) -> String {
        self.config
            .target
            .as_ref()
            .map_or_else(|| self.name().to_owned(), |target| format!("{} ({target})", self.name()))
    }

    pub fn name(&self) -> &str {
        &self.config.name
    }

    pub fn profile(&self) -> Option<&Arc<Profile>> {
        self.classifier.profile.as_ref()
    }

    /// The profile, for how its debugger is spoken to and set up. Behind another gate, that gate sees to this.
    pub fn quirks(&self) -> Option<&Arc<Profile>> {
        self.profile().filter(|_| !self.config.is_gate())
    }

    pub fn tools(&self) -> impl Iterator<Item = (&str, &Tool)> {
        self.listing.iter().flat_map(|listing| &listing.tools).map(|(name, tool)| (name.as_str(), tool))
    }

    pub fn tool(&self, name: &str) -> Option<&Tool> {
        self.listing.as_ref()?.tools.get(name)
    }

    /// The listed tools, then those that the profile knows or that were seen before.
    pub fn known_tools(&self) -> Vec<&str> {
        let mut seen: Vec<_> = self.pins.iter().collect();
        seen.sort_by_key(|(_, pin)| pin.seen_order);
        let listed = self.tools().map(|(name, _)| name);
        let profiled = self.profile().into_iter().flat_map(|profile| profile.tool_names());
        let names: indexmap::IndexSet<_> =
            listed.chain(profiled).chain(seen.into_iter().map(|(name, _)| name.as_str())).collect();
        names.into_iter().collect()
    }

    pub fn pin(&self, tool: &str) -> Option<&PinState> {
        self.pins.get(tool)
    }

    /// Each tool that it has ever listed, with its pin.
    pub fn pinned_tools(&self) -> impl Iterator<Item = (&str, &PinState)> {
        self.pins.iter().map(|(tool, pin)| (tool.as_str(), pin))
    }

    /// Whether the tool's definition differs from its pin.
    pub fn has_changed(&self, tool: &str) -> bool {
        self.pins.get(tool).is_some_and(|pin| pin.has_changed)
    }

    /// Whether agents of this role may know of the tool.
    pub fn shows(&self, role: &Role, tool: &str) -> bool {
        !self.has_changed(tool) && role.lists(tool, &self.classifier)
    }

    pub(super) fn has_modern_lane(&self) -> bool {
        self.config.endpoint.client_requests != Asks::NONE
    }

    /// Whether it has said what it offers to clients of that era.
    pub fn has_answered(&self, is_modern: bool) -> bool {
        self.listing.as_ref().is_some_and(|listing| {
            !(is_modern && self.has_modern_lane()) || listing.in_modern_lane.load().is_some()
        })
    }

    /// Whether the server has a capability, or may turn out to.
    pub fn may_offer(&self, capability: &[&str]) -> bool {
        self.listing.as_ref().is_none_or(|listing| {
            [Some(&listing.server), listing.in_modern_lane.load().as_ref()]
                .into_iter()
                .flatten()
                .any(|server| server.has(capability))
        })
    }

    /// The entries of this upstream's table that name no tool of it.
    fn idle_entries(&self) -> Vec<Problem> {
        let known = self.known_tools();
        let unknown = self.config.on_start.iter().filter(|call| !known.contains(&call.get_ref().name()));
        let problem = |call: &Spanned<ToolCall>| {
            let name = call.get_ref().name();
            Problem::new(
                call.span(),
                format!(
                    "`{name}` is no tool of {}; {}",
                    self.name(),
                    did_you_mean(name, known.iter().copied())
                ),
            )
        };
        unknown.map(problem).chain(self.classifier.idle_entries(&known)).collect()
    }

    /// Whether there is anything to hold the config's names against.
    pub fn is_known(&self) -> bool {
        self.profile().is_some() || self.listing.is_some()
    }

    /// One line for the operator.
    pub fn summary(&self, role: &Role) -> String {
        let profile = match (self.profile(), &self.rival_profiles[..]) {
            (Some(profile), _) => format!("profile {}", profile.name),
            (None, []) if !self.classifier.classes.is_empty() => "classed by the config".into(),
            (None, []) => "no profile knows it (for one, run: breakgate policy draft)".into(),
            (None, rivals) => format!(
                "its profile is ambiguous (set `profile` or --profile; it might be {})",
                rivals.join(" or ")
            ),
        };
        let count =
            |is_counted: &dyn Fn(&str) -> bool| self.tools().filter(|(name, _)| is_counted(name)).count();
        let (all, hidden, changed) =
            (count(&|_| true), count(&|tool| !self.shows(role, tool)), count(&|tool| self.has_changed(tool)));
        let mut summary = format!("{profile}, {all} tools, {hidden} hidden from the role {}", role.name);
        if self.quirks().is_some_and(|profile| profile.needs_target) && self.config.on_start.is_empty() {
            summary += ". Loading a program is a `host` call: put it in `on_start`, or allow it in a role";
        }
        if changed > 0 {
            summary += &format!(
                ", {changed} of them for a changed definition (to review, run: breakgate policy pin)"
            );
        }
        summary
    }
}

/// What in the config has no effect on these upstreams, each with its line. Rules are judged only if all are known.
pub fn idle_settings(config: &Config, views: &[Arc<View>]) -> Vec<String> {
    let mut idle: Vec<_> =
        views.iter().filter(|view| view.is_known()).flat_map(|view| view.idle_entries()).collect();
    if !views.is_empty() && views.iter().all(|view| view.is_known()) {
        idle.extend(config.roles.idle_rules(
            &views.iter().map(|view| (view.classifier.clone(), view.known_tools())).collect::<Vec<_>>(),
        ));
    }
    idle.extend_from_slice(&config.unused_profiles);
    idle.sort_by_key(|problem| problem.span.start);
    idle.iter().map(|problem| config.source.explain(problem).to_string()).collect()
}

fn profile_setting(config: &UpstreamConfig) -> String {
    format!("profile of {}", config.pin_key)
}
