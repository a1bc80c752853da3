//! Tells an agent when its session has been replaced. A new one has the target of `on_start`, or none, and
//! not what agents had made of the old one.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::{Failure, Session, Tenant, Upstream, View};

/// Stands for a session, also after its end, and counts the agents' calls that may have changed its state.
#[derive(Clone, Default)]
pub struct History(Arc<AtomicUsize>);

/// By lane, the session of each enrolment's last call.
#[derive(Default)]
pub struct LastCalled([Mutex<HashMap<String, History>>; 2]);

impl History {
    /// It counts from before it is sent, since it may be cancelled and still run.
    pub fn note_change(&self) {
        self.0.fetch_add(1, Relaxed);
    }

    pub fn take_back_change(&self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl LastCalled {
    pub fn retain(&self, is_enrolled: impl Fn(&str) -> bool) {
        self.0.iter().for_each(|lane| lane.lock().retain(|agent, _| is_enrolled(agent)));
    }
}

impl Upstream {
    /// To be read when a request comes, so that all that are under way when a session ends are told.
    pub fn last_session(&self, tenant: &Tenant) -> Option<History> {
        self.last_called_by(tenant).lock().get(&tenant.agent.session_owner).cloned()
    }

    /// The agent's session, and a view that is no older than the upstream's last word of a change. `meant` is
    /// the session that the request was made for.
    pub async fn ready(
        self: &Arc<Self>,
        tenant: &Tenant,
        meant: &mut Option<History>,
    ) -> Result<(Arc<Session>, Arc<View>), Failure> {
        if self.tools_are_stale.load(Relaxed) {
            Box::pin(self.refresh(Some(tenant))).await?;
        }
        let session = self.session(Some(tenant)).await?;
        if meant.as_ref().is_none_or(|meant| !Arc::ptr_eq(&meant.0, &session.history.0)) {
            let owner = tenant.agent.session_owner.clone();
            self.last_called_by(tenant).lock().insert(owner, session.history.clone());
            if meant.replace(session.history.clone()).is_some_and(|old| old.0.load(Relaxed) > 0) {
                return Err(Failure::Declined(
                    "has started afresh since your last call, so its target or its state may differ. \
                     Nothing ran. Check what is loaded, then call again"
                        .into(),
                ));
            }
        }
        Ok((session, self.view()))
    }

    /// For an upstream that takes another's name after an edit of the config.
    pub fn follow(&self, earlier: &Self) {
        for (own, theirs) in self.last_called.0.iter().zip(&earlier.last_called.0) {
            own.lock().clone_from(&theirs.lock());
        }
    }

    fn last_called_by(&self, tenant: &Tenant) -> &Mutex<HashMap<String, History>> {
        &self.last_called.0[self.lane(Some(tenant)) as usize]
    }
}
