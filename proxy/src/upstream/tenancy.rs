//! Who has which session with an upstream: opening one, handing it over, and ending it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::{Failure, OPENING_TIME, Session, Upstream};
use crate::{config::Transport, store::Agent, text::printable};

const MOST_CHILDREN: usize = 32;
/// Delegates and outside callers come without the operator, so they may have only some of the children.
const MOST_FOR_GUESTS: usize = 24;
/// With one VM, so that one analyst's delegates can't take all of its children.
const MOST_FOR_ONE_FAMILY: usize = 12;
/// When there is no room, a guest's session that has been idle for this long makes some.
const GUESTS_PATIENCE: Duration = Duration::from_secs(10 * 60);

/// An agent, and the era of the client that it uses.
#[derive(Clone)]
pub struct Tenant {
    pub agent: Arc<Agent>,
    pub is_modern: bool,
}

/// What a server may ask of a client is settled when a session opens, and passes only within one era. So
/// where it may ask anything, modern clients have sessions of their own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    Usual,
    Modern,
}

#[derive(Default)]
pub struct Sessions {
    /// The session that all share, or else one that waits for the next agent. Held while one is opened.
    common: Arc<tokio::sync::Mutex<Option<Arc<Session>>>>,
    /// By enrolment.
    private: Mutex<HashMap<String, Seat>>,
}

struct Seat {
    session: Arc<Session>,
    account: String,
    is_guest: bool,
    last_used: Instant,
}

fn is_guest(agent: &Agent) -> bool {
    agent.session_name().contains(['/', ':'])
}

impl Seat {
    fn is_abandoned(&self) -> bool {
        self.is_guest && self.last_used.elapsed() >= GUESTS_PATIENCE && Arc::strong_count(&self.session) == 1
    }
}

impl Upstream {
    pub(super) fn lane(&self, tenant: Option<&Tenant>) -> Lane {
        let is_apart = tenant.is_some_and(|tenant| tenant.is_modern) && self.view.load().has_modern_lane();
        if is_apart { Lane::Modern } else { Lane::Usual }
    }

    /// The tenant's session, opened now if need be. With no tenant, the one that waits for the next.
    pub async fn session(self: &Arc<Self>, tenant: Option<&Tenant>) -> Result<Arc<Session>, Failure> {
        let (lane, agent) = (self.lane(tenant), tenant.map(|tenant| &tenant.agent));
        let common = &self.sessions[lane as usize].common;
        let own = || self.own_session(lane, agent?);
        let shared = || {
            common.try_lock().ok()?.clone().filter(|session| session.is_alive() && self.is_shared(session))
        };
        if let Some(session) = own().or_else(shared) {
            return Ok(session);
        }
        // Others' openings come first, and their time is no sign that the upstream is down.
        let turn = Box::pin(tokio::time::timeout(OPENING_TIME, common.clone().lock_owned())).await;
        let mut common = turn.map_err(|_| Failure::busy())?;
        if let Some(session) = own() {
            return Ok(session);
        }
        // In a task of its own, since a caller that goes away must not leave `on_start` half done.
        let (upstream, agent) = (self.clone(), agent.cloned());
        let opening = tokio::spawn(async move {
            let seated =
                tokio::time::timeout(OPENING_TIME, upstream.seat(lane, agent.as_deref(), &mut common));
            let too_slow = |_| {
                Err(Failure::Unusable(format!("it did not finish starting in {} s", OPENING_TIME.as_secs())))
            };
            upstream.noting(seated.await.unwrap_or_else(too_slow))
        });
        opening.await.unwrap_or_else(|_| Err(Failure::busy()))
    }

    fn own_session(&self, lane: Lane, agent: &Agent) -> Option<Arc<Session>> {
        let mut seats = self.sessions[lane as usize].private.lock();
        let seat = seats.get_mut(&agent.session_owner).filter(|seat| seat.session.is_alive())?;
        seat.last_used = Instant::now();
        Some(seat.session.clone())
    }

    /// Gives the agent the session that waits, or a new one.
    async fn seat(
        &self,
        lane: Lane,
        agent: Option<&Agent>,
        common: &mut Option<Arc<Session>>,
    ) -> Result<Arc<Session>, Failure> {
        agent.map_or(Ok(()), |agent| self.make_room(agent))?;
        // A session with a gate is opened in one agent's name, and can't be handed over.
        let spare = if self.view().config.is_gate() && agent.is_some() { None } else { common.take() };
        let session = match spare.filter(|session| session.is_alive()) {
            Some(session) => session,
            None => self.open(lane, agent).await?,
        };
        match agent.filter(|_| !self.is_shared(&session)) {
            Some(agent) => {
                session.give_to(&agent.session_owner);
                let seat = Seat {
                    session: session.clone(),
                    account: agent.account.clone(),
                    is_guest: is_guest(agent),
                    last_used: Instant::now(),
                };
                self.sessions[lane as usize].private.lock().insert(agent.session_owner.clone(), seat);
            }
            None => *common = Some(session.clone()),
        }
        Ok(session)
    }

    fn is_shared(&self, session: &Session) -> bool {
        let config = &self.view.load().config;
        config.endpoint.shared || !(session.can_be_private() || config.is_gate())
    }

    fn has_children(&self) -> bool {
        matches!(self.view.load().config.endpoint.transport, Transport::Child(_))
    }

    fn make_room(&self, agent: &Agent) -> Result<(), Failure> {
        if self.view().config.is_gate() {
            return self.keep_below(
                MOST_FOR_ONE_FAMILY,
                "sessions of this agent and its delegates",
                |seat| seat.account == agent.account,
            );
        }
        if !self.has_children() {
            return Ok(());
        }
        if is_guest(agent) {
            self.keep_below(MOST_FOR_GUESTS, "processes for delegates and outside callers", |seat| {
                seat.is_guest
            })?;
        }
        self.keep_below(MOST_CHILDREN, "processes", |_| true)
    }

    fn keep_below(&self, most: usize, what: &str, counts: impl Fn(&Seat) -> bool) -> Result<(), Failure> {
        let mut lanes = self.sessions.each_ref().map(|sessions| sessions.private.lock());
        let counted = || {
            lanes
                .iter()
                .flat_map(|seats| seats.values())
                .filter(|seat| seat.session.is_alive() && counts(seat))
        };
        if counted().count() < most {
            return Ok(());
        }
        let idlest = counted()
            .filter(|seat| seat.is_abandoned())
            .min_by_key(|seat| seat.last_used)
            .map(|seat| Arc::as_ptr(&seat.session));
        let idlest = idlest.ok_or_else(|| Failure::Declined(format!("has {most} {what} already, one for each agent. Try again later; its operator can revoke some agents, or set `shared = true` for a command")))?;
        lanes.iter_mut().for_each(|seats| seats.retain(|_, seat| Arc::as_ptr(&seat.session) != idlest));
        Ok(())
    }

    async fn open(&self, lane: Lane, agent: Option<&Agent>) -> Result<Arc<Session>, Failure> {
        let view = self.view();
        let is_hubs_own = view.config.is_gate() && agent.is_none();
        let start = async {
            let session = self.shake_hands(&view, lane, agent).await?;
            if is_hubs_own {
                session.give_to("");
            }
            match lane {
                Lane::Usual => self.list_tools(&session).await?,
                Lane::Modern => self.in_modern_lane.store(Some(session.server.clone())),
            }
            if self.around.audit.is_some() {
                session.start_listening(self.view().quirks()).await;
            }
            // Without sessions, both lanes lead to one debugger, which has had these calls.
            if !is_hubs_own && (lane == Lane::Usual || session.can_be_private()) {
                self.run_on_start(&session).await?;
            }
            Ok(Arc::new(session))
        };
        // Whatever goes wrong this early keeps every agent out, and no call of theirs has run.
        let session = start.await.map_err(|failure: Failure| match failure {
            Failure::Lost(cause) => Failure::Unusable(format!("it did not start as an MCP server: {cause}")),
            Failure::Declined(_) | Failure::BadRequest => Failure::Unusable(format!("it {failure}")),
            Failure::SessionGone => Failure::Unusable("it ended while it was starting".into()),
            outage => outage,
        })?;
        let was_out = self.outage.lock().take().is_some();
        if was_out || (view.listing.is_none() && view.config.expected_profile.is_some()) {
            tracing::info!("{} is reachable", printable(&view.label()));
            self.announce_change();
        }
        Ok(session)
    }

    /// Housekeeping: ends the sessions of agents that have gone, and looks for an upstream that is out.
    pub fn tend(self: &Arc<Self>, is_enrolled: impl Fn(&str) -> bool) {
        for sessions in &self.sessions {
            sessions.private.lock().retain(|agent, seat| is_enrolled(agent) && seat.session.is_alive());
        }
        self.last_called.retain(is_enrolled);
        self.pool.iter().for_each(|pool| pool.close_idle());
        self.membership.close_idle();
        // Starting a process or a target costs more than knocking at a port, and a gate records each knock that it refuses.
        let repeats_calls = !self.view.load().config.on_start.is_empty() && self.start_sent.lock().is_none();
        let pause = |failure: &Failure| match failure {
            _ if self.has_children() => 30,
            Failure::Unusable(_) if self.pool.is_none() || repeats_calls => 30,
            _ => 1,
        };
        let is_due = self
            .outage
            .lock()
            .as_ref()
            .is_some_and(|(failure, since)| since.elapsed() >= Duration::from_secs(pause(failure)));
        let is_new = self.view.load().listing.is_none() && self.outage().is_none();
        if let Ok(mut common) = self.sessions[Lane::Usual as usize].common.try_lock()
            && (is_due
                || is_new
                || (!self.has_children() && common.as_ref().is_some_and(|session| !session.is_alive())))
        {
            *common = None;
            let upstream = self.clone();
            tokio::spawn(async move { upstream.session(None).await.map(drop) });
        }
    }

    /// Ends every session. Returns whether a child process may still be winding down.
    pub fn close(&self) -> bool {
        for Sessions { common, private } in &self.sessions {
            private.lock().clear();
            let _ = common.try_lock().map(|mut common| common.take());
        }
        self.has_children()
    }
}
