//! What a running gate keeps up with: the operator's changes, edits of the config, and the clock.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;

use super::Gate;
use crate::{
    clock,
    config::{Config, Source},
    text::printable,
    tunnel::inspector,
};

const TICK: Duration = Duration::from_millis(250);
const INSPECTOR_CHECK: Duration = Duration::from_secs(2);
const DAY: Duration = Duration::from_secs(clock::DAY as u64);

impl Gate {
    /// Puts in force what the operator's commands have stored.
    pub(super) fn reload_state(&self) -> Result<()> {
        let acts = self.unrecorded_acts()?;
        self.identity.reload()?;
        self.is_paused.store(self.store.is_paused()?, std::sync::atomic::Ordering::Relaxed);
        if self.certificates.set_authority(self.store.authority()?)? {
            super::export_authority(&self.home, &self.store)?;
        }
        for upstream in &self.settings().upstreams {
            let before = upstream.view();
            upstream.reconsider(before.config.clone())?;
            let after = upstream.view();
            if after.tools().any(|(tool, _)| after.has_changed(tool) != before.has_changed(tool)) {
                self.announce_change();
            }
        }
        // A command that names a role has just read it from the file, and relies on our having it too.
        if let Ok(source) = Config::read(&self.home, &self.flags)
            && self.settings().config.differs_from(&source)
        {
            let _ = self.reload_config(source);
        }
        self.tend();
        self.record_acts(&acts);
        Ok(())
    }

    /// Loads the whole config before any of it replaces the old.
    fn reload_config(&self, source: Source) -> Result<()> {
        let config = Arc::new(Config::parse(source, &self.flags)?);
        if !self.discovers(&config) {
            config.require_upstream()?;
        }
        if config.listening != self.settings().config.listening {
            tracing::warn!(
                "the new listen, public_url, metrics, [audit], [client_certificates], [tls] or [acme] takes effect when the gate is restarted"
            );
        }
        self.put_in_force(config.clone())?;
        self.record_policy();
        tracing::info!("the edited config {} is in force", config.source.path.display());
        self.settings().warn_of_idle_settings();
        Ok(())
    }

    pub(super) fn tend(&self) {
        let (registry, now) = (self.identity.registry(), clock::now());
        let is_enrolled = |agent: &str| registry.active_agent(agent, now).is_ok();
        self.presences.retain(is_enrolled);
        self.approvals.drop_lapsed(is_enrolled);
        self.settings().upstreams.iter().for_each(|upstream| upstream.tend(is_enrolled));
    }

    pub(super) async fn keep_up(&self) -> ! {
        let mut edits = Edits::default();
        let mut state_version = None;
        let mut warned = HashMap::new();
        let mut last_sweep: Option<Instant> = None;
        for tick in (0..4).cycle() {
            tokio::time::sleep(TICK).await;
            edits.follow(self);
            if tick != 0 {
                continue;
            }
            let store = &self.store;
            let mut is_stale = false;
            if last_sweep.is_none_or(|at| at.elapsed() > DAY / 24) {
                last_sweep = Some(Instant::now());
                self.oauth.forget_spent_assertions();
                is_stale = store.drop_spent_signing_keys(clock::now()).unwrap_or(false);
            }
            // Some may have had to wait while the log was failing.
            is_stale |= self.unrecorded_acts().is_ok_and(|acts| !acts.is_empty());
            // In case a command was killed between storing its change and telling us.
            let version = store.outside_version().ok();
            if (std::mem::replace(&mut state_version, version) != version || is_stale)
                && let Err(error) = self.reload_state()
            {
                tracing::error!("the state can't be read again: {error:#}");
            }
            if let Some(Err(error)) = self.certificates.own.as_ref().map(|own| own.refresh()) {
                tracing::warn!("the old certificate stays in use: {error}");
            }
            self.tend();
            self.identity.note_time();
            crate::wire::release_spare_buffers();
            self.warn_of_endings(&mut warned);
            self.warn_of_unused_tokens();
        }
        unreachable!("the ticks have no end")
    }

    pub(super) async fn look_for_inspector(&self) {
        let ports: Vec<_> =
            self.settings().config.ngrok_api_ports.iter().copied().chain(self.ngrok_api_port).collect();
        let complaint = inspector::complaint(&ports, self.address).await.map(Arc::new);
        match (self.inspected.swap(complaint.clone()), complaint) {
            (None, Some(cause)) => tracing::error!("nothing is served while {cause}"),
            (Some(_), None) => tracing::warn!(
                "ngrok no longer inspects the traffic. If it saw tokens, void them: breakgate keys rotate --now"
            ),
            _ => {}
        }
    }

    pub(super) async fn watch_for_inspector(&self) -> ! {
        loop {
            tokio::time::sleep(INSPECTOR_CHECK).await;
            self.look_for_inspector().await;
        }
    }

    fn warn_of_unused_tokens(&self) {
        for agent in self.identity.take_absent() {
            tracing::warn!(
                "at the MCP step: {} got a token and never used it. Check that the client's URL ends in /mcp, \
                 and that no bot rule in front of the gate, such as Cloudflare's for AI crawlers, blocks it",
                agent.name
            );
        }
    }

    /// Once a day for each enrolment that is about to end.
    fn warn_of_endings(&self, warned: &mut HashMap<String, Instant>) {
        warned.retain(|_, at| at.elapsed() < DAY);
        for agent in self.identity.registry().agents() {
            if !warned.contains_key(&agent.id)
                && let Some(notice) = agent.ending_notice(clock::now())
            {
                tracing::warn!("{notice}");
                warned.insert(agent.id.clone(), Instant::now());
            }
        }
    }
}

/// The file is read and compared, since change events do not come from a VM's shared folders.
#[derive(Default)]
struct Edits {
    last_read: Option<Result<Source, String>>,
    is_handled: bool,
}

impl Edits {
    fn follow(&mut self, gate: &Gate) {
        let read = Config::read(&gate.home, &gate.flags).map_err(|error| error.to_string());
        if self.last_read.as_ref() != Some(&read) {
            // An editor may be halfway through saving, so the text has to stand for one tick.
            *self = Self { last_read: Some(read), is_handled: false };
        } else if !std::mem::replace(&mut self.is_handled, true) {
            let outcome = read.and_then(|source| {
                let is_new = gate.settings().config.differs_from(&source);
                if is_new { gate.reload_config(source).map_err(|error| format!("{error:#}")) } else { Ok(()) }
            });
            if let Err(cause) = outcome {
                tracing::error!(
                    "the edit was not applied, and the old policy stays in force: {}",
                    printable(&cause)
                );
            }
        }
    }
}
