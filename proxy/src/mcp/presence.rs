//! What the gate keeps for each agent between requests. It outlives the agent's tokens.

use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicI64, Ordering::Relaxed},
    },
};

use breakgate_policy::Json;
use bytes::Bytes;
use indexmap::IndexMap;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::DropGuard;

use super::{
    account::{Account, Held},
    message::Client,
    output::Output,
};
use crate::{clock::Seconds, store::Agent, upstream::Questions};

const MOST_REQUESTS_UNDERWAY: usize = 1024;
/// Of sessions, subscriptions, tasks and outputs each.
pub const MOST_KEPT: usize = 1024;

#[derive(Default)]
pub struct Presences {
    by_enrolment: Mutex<foldhash::HashMap<String, Arc<Presence>>>,
    by_account: Mutex<HashMap<String, Arc<Account>>>,
}

#[derive(Default)]
pub struct Presence {
    pub account: Arc<Account>,
    underway: Mutex<Vec<(RequestKey, oneshot::Sender<()>)>>,
    /// When the last of its tokens runs out. Its streams last until then, whichever token opened them.
    tokens_end: AtomicI64,
    last_seen: AtomicI64,
    pub sessions: Recent<SessionState>,
    pub questions: Arc<Questions>,
    /// For each family of instances, the one that it last called. Read from the store at first use.
    pub using: OnceLock<Mutex<HashMap<String, String>>>,
    /// The upstream of each task that it started.
    pub tasks: Recent<String>,
    pub outputs: Recent<Output>,
    /// Keeps the text of the output that it is paging through.
    pub last_output: Mutex<Option<Arc<tokio::sync::OnceCell<String>>>>,
}

/// What a legacy client has set up.
#[derive(Default)]
pub struct SessionState {
    /// Known here only for the legacy transport, and once the log level has been set.
    pub client: Option<Client>,
    pub subscriptions: HashSet<String>,
    /// Ends the stream of notifications, so that a new one can replace it.
    pub stream: Option<DropGuard>,
    /// On the legacy transport, the stream that carries every answer. Its request counts until it is taken.
    pub mailbox: Option<mpsc::Sender<(Bytes, Arc<Held>)>>,
    pub has_ended: bool,
}

/// A table that forgets what was used longest ago.
pub struct Recent<T>(Mutex<IndexMap<String, T>>);

impl<T> Default for Recent<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Recent<T> {
    pub fn read<R>(&self, key: &str, read: impl FnOnce(&T) -> R) -> Option<R> {
        self.0.lock().get(key).map(read)
    }

    pub fn insert(&self, key: &str, value: T) {
        let mut table = self.0.lock();
        if table.shift_remove(key).is_none() && table.len() >= MOST_KEPT {
            table.shift_remove_index(0);
        }
        table.insert(key.to_owned(), value);
    }

    pub fn change<R>(&self, key: &str, change: impl FnOnce(&mut T) -> R) -> R
    where
        T: Default,
    {
        let mut value = self.0.lock().shift_remove(key).unwrap_or_default();
        let outcome = change(&mut value);
        self.insert(key, value);
        outcome
    }
}

/// Each of an agent's clients counts its ids from one, so the client's session is part of the key.
#[derive(PartialEq)]
pub struct RequestKey {
    pub session: String,
    pub id: Json,
}

impl Presences {
    pub fn of(&self, agent: &Agent) -> Arc<Presence> {
        let mut all = self.by_enrolment.lock();
        all.get(&agent.id).cloned().unwrap_or_else(|| {
            let account = self.by_account.lock().entry(agent.account.clone()).or_default().clone();
            all.entry(agent.id.clone()).or_insert(Presence { account, ..Presence::default() }.into()).clone()
        })
    }

    /// Ends every request under way.
    pub fn abandon_requests(&self) {
        self.by_enrolment.lock().values().for_each(|presence| presence.underway.lock().clear());
    }

    pub fn retain(&self, is_enrolled: impl Fn(&str) -> bool) {
        self.by_enrolment.lock().retain(|agent, _| is_enrolled(agent));
        self.by_account.lock().retain(|_, account| Arc::strong_count(account) > 1);
    }
}

impl Presence {
    pub fn note_visit(&self, token_end: Seconds) {
        self.tokens_end.fetch_max(token_end, Relaxed);
        self.last_seen.store(crate::clock::now(), Relaxed);
    }

    /// When it last made a request, and how many are under way.
    pub fn activity(&self) -> (Option<Seconds>, usize) {
        let underway = self.underway.lock().iter().filter(|(_, cancel)| !cancel.is_closed()).count();
        (Some(self.last_seen.load(Relaxed)).filter(|seen| *seen > 0), underway)
    }

    pub fn tokens_end(&self) -> Seconds {
        self.tokens_end.load(Relaxed)
    }

    /// Notes a request, and returns what tells of its cancellation. It is forgotten once that is dropped.
    pub fn begin(&self, key: RequestKey) -> Result<oneshot::Receiver<()>, String> {
        let mut underway = self.underway.lock();
        underway.retain(|(_, cancel)| !cancel.is_closed());
        if underway.len() >= MOST_REQUESTS_UNDERWAY {
            return Err(format!(
                "this agent has {MOST_REQUESTS_UNDERWAY} requests under way; wait for some to end"
            ));
        }
        let (cancel, cancelled) = oneshot::channel();
        underway.push((key, cancel));
        Ok(cancelled)
    }

    pub fn cancel(&self, is_meant: impl Fn(&RequestKey) -> bool) {
        for (_, cancel) in self.underway.lock().extract_if(.., |(key, _)| is_meant(key)) {
            let _ = cancel.send(());
        }
    }
}
