//! The gate's side of the operator's commands.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use breakgate_policy::DEFAULT_ROLE;

use super::Gate;
use crate::{
    audit::Metrics,
    clock,
    control::{AgentStatus, Command, Reply, Status, UpstreamStatus},
    secret::sha256,
    store::{Act, Agent},
};

impl Gate {
    pub(super) fn obey(&self, command: Command) -> Reply {
        match command {
            Command::Status => return Ok(Some(self.status())),
            Command::Reload => self.reload_state().map_err(|error| format!("{error:#}"))?,
            Command::Answer { id, is_yes, allow_for } => {
                // A revocation that is stored and not yet announced comes first.
                self.reload_state().map_err(|error| format!("{error:#}"))?;
                self.approvals.answer(&id, is_yes, allow_for)?;
            }
        }
        Ok(None)
    }

    fn status(&self) -> Status {
        let (settings, registry) = (self.settings(), self.identity.registry());
        let upstreams = settings.upstreams.iter().map(|upstream| {
            let (view, outage) = (upstream.view(), upstream.outage());
            let state = match &outage {
                Some(failure) => failure.to_string(),
                None if view.listing.is_none() => "is starting".into(),
                None => view.summary(&settings.role(DEFAULT_ROLE)),
            };
            UpstreamStatus { name: view.label(), is_up: outage.is_none() && view.listing.is_some(), state }
        });
        let describe = |agent: &Agent| {
            let (last_seen, requests_underway) = self.presences.of(agent).activity();
            let (name, role) = (agent.name.clone(), agent.role.clone());
            AgentStatus { name, role, is_key_bound: agent.binding.is_some(), last_seen, requests_underway }
        };
        let mut agents: Vec<_> = registry
            .agents()
            .filter(|agent| agent.is_active(clock::now()))
            .map(|agent| describe(agent))
            .collect();
        agents.sort_by(|a, b| (&a.name, &a.role, a.last_seen).cmp(&(&b.name, &b.role, b.last_seen)));
        let inspected = self.inspected.load().as_deref().cloned();
        Status {
            url: self.urls.first().resource.clone(),
            is_paused: self.is_paused.load(Relaxed),
            fault: inspected.or(self.audit.check().err().map(|unwritable| unwritable.to_string())),
            upstreams: upstreams.collect(),
            pending: self.approvals.pending(),
            agents,
        }
    }

    pub(super) fn measure(&self, metrics: &Metrics) {
        let status = self.status();
        let up = status.upstreams.iter().filter(|upstream| upstream.is_up).count();
        metrics.upstreams_up.set(up as i64);
        metrics.upstreams_down.set((status.upstreams.len() - up) as i64);
        metrics.pending_approvals.set(status.pending.len() as i64);
        metrics.audit_failing.set(self.audit.check().is_err().into());
    }

    pub(super) fn record_policy(&self) {
        let source = &self.settings().config.source;
        let digest = hex::encode(sha256(&source.text));
        self.audit.policy(&format!("{} is in force, with the SHA-256 {digest}", source.path.display()));
    }

    /// The log has one writer, so commands leave their records in the state for the gate to copy.
    /// They are read before the state that they changed, so no record comes before its act is in force.
    pub(super) fn unrecorded_acts(&self) -> Result<Vec<(i64, Act)>> {
        self.store.acts_after(self.last_act.load(Relaxed))
    }

    pub(super) fn record_acts(&self, acts: &[(i64, Act)]) {
        let Some((last, _)) = acts.iter().take_while(|(_, act)| self.audit.act(act).is_ok()).last() else {
            return;
        };
        self.last_act.store(*last, Relaxed);
        let (audit, store, last) = (self.audit.clone(), self.store.clone(), *last);
        // Only once they are on disk: a crash may repeat a record, and never loses one.
        tokio::spawn(async move { audit.flush().await.ok().map(|()| store.forget_acts_through(last)) });
    }
}
