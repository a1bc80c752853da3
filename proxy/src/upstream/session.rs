//! One MCP session with an upstream.

use std::{
    borrow::Cow,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use breakgate_policy::{Json, Profile};
use bytes::Bytes;
use indexmap::IndexSet;
use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    Failure, View,
    adapter::{Extras, Link, Request, Wire, in_passing},
    tenancy::Lane,
};
use crate::{
    audit::Recorded,
    protocol::{INSTANCE_ARGUMENT, Level, OUTPUT_TOOL, Revision, mirror::Marked},
    wire::Outcome,
};

const MOST_PAGES: usize = 1000;
/// Past this many resources or tasks, the one that was asked for longest ago is no longer watched.
const MOST_WATCHED: usize = 4096;
const LARGEST_LIST: usize = 8 << 20;
const REOPENING_PAUSE: Duration = Duration::from_secs(1);

/// The requests that run no tool. There is no other way to an upstream than these and [`Session::call`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Query {
    ListTools,
    ListResources,
    ListTemplates,
    ListPrompts,
    ListTasks,
    ReadResource,
    Subscribe,
    Unsubscribe,
    GetPrompt,
    Complete,
    GetTask,
    TaskResult,
    CancelTask,
    UpdateTask,
}

impl Query {
    const METHODS: [(Self, &str); 14] = [
        (Self::ListTools, "tools/list"),
        (Self::ListResources, "resources/list"),
        (Self::ListTemplates, "resources/templates/list"),
        (Self::ListPrompts, "prompts/list"),
        (Self::ListTasks, "tasks/list"),
        (Self::ReadResource, "resources/read"),
        (Self::Subscribe, "resources/subscribe"),
        (Self::Unsubscribe, "resources/unsubscribe"),
        (Self::GetPrompt, "prompts/get"),
        (Self::Complete, "completion/complete"),
        (Self::GetTask, "tasks/get"),
        (Self::TaskResult, "tasks/result"),
        (Self::CancelTask, "tasks/cancel"),
        (Self::UpdateTask, "tasks/update"),
    ];

    pub fn method(self) -> &'static str {
        Self::METHODS[self as usize].1
    }

    pub fn named(method: &str) -> Option<Self> {
        Self::METHODS.into_iter().find(|(_, name)| *name == method).map(|(query, _)| query)
    }
}

/// What a server says of itself.
#[derive(Default, PartialEq)]
pub struct ServerInfo {
    pub name: String,
    pub capabilities: Json,
    pub instructions: String,
    pub revision: Option<Revision>,
}

impl ServerInfo {
    pub fn has(&self, capability: &[&str]) -> bool {
        let offered = capability.iter().try_fold(&self.capabilities, |within, key| within.get(key));
        offered.is_some_and(|value| !matches!(value, Json::Null | Json::Bool(false)))
    }

    pub fn is_modern(&self) -> bool {
        self.revision.is_some_and(Revision::is_modern)
    }
}

pub struct Session {
    pub(super) wire: Arc<Wire>,
    pub server: Arc<ServerInfo>,
    pub(super) lane: Lane,
    has_failed: AtomicBool,
    /// Stops the session's tasks.
    ending: CancellationToken,
    listening: Mutex<Listening>,
    /// Held while a call's set-up is still to follow, so that no other call gets in before it.
    pub setting_up: Arc<tokio::sync::Mutex<()>>,
}

/// What a modern upstream is asked to tell of.
#[derive(Default)]
struct Listening {
    uris: IndexSet<String>,
    tasks: IndexSet<String>,
    /// Stops the request that asks.
    request: Option<DropGuard>,
}

/// Returns whether it is new.
fn add_watched(watched: &mut IndexSet<String>, name: &str) -> bool {
    let is_new = !watched.shift_remove(name);
    if watched.len() >= MOST_WATCHED {
        watched.shift_remove_index(0);
    }
    watched.insert(name.to_owned());
    is_new
}

impl Drop for Session {
    fn drop(&mut self) {
        self.ending.cancel();
        if matches!(self.wire.link, Link::Http(_)) && !self.has_failed.load(Relaxed) {
            let wire = self.wire.clone();
            in_passing(async move {
                if let Link::Http(http) = &wire.link {
                    http.end_session().await;
                }
            });
        }
    }
}

impl Session {
    pub(super) fn new(wire: Arc<Wire>, server: ServerInfo, lane: Lane) -> Self {
        Self {
            wire,
            server: Arc::new(server),
            lane,
            has_failed: false.into(),
            ending: CancellationToken::new(),
            listening: Mutex::default(),
            setting_up: Default::default(),
        }
    }

    pub(super) fn run_alongside(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.ending.clone().run_until_cancelled_owned(task));
    }

    pub fn is_alive(&self) -> bool {
        !self.has_failed.load(Relaxed) && self.wire.inbox.is_open()
    }

    /// No further call is given this session.
    pub fn abandon(&self) {
        self.has_failed.store(true, Relaxed);
    }

    /// A server that hands out no session can't tell its clients apart, so a second session gains nothing.
    pub fn can_be_private(&self) -> bool {
        !matches!(&self.wire.link, Link::Http(http) if http.session_id.get().is_none() && http.mailbox.is_none())
    }

    pub fn give_to(&self, agent: &str) {
        let _ = self.wire.inbox.owner.set(agent.to_owned());
    }

    /// Sends a fresh serialisation of the call that was judged and recorded.
    pub async fn call(&self, recorded: &Recorded, view: &View, extras: &Extras) -> Result<Outcome, Failure> {
        let call = recorded.permit().call();
        let marked = view.tool(call.name()).map_or(&[][..], |tool| &tool.marked);
        let mut arguments = Cow::Borrowed(call.arguments());
        extras
            .instance
            .iter()
            .for_each(|name| arguments.to_mut().set(INSTANCE_ARGUMENT, name.as_str().into()));
        self.exchange(
            "tools/call",
            &[("name", &call.name().into()), ("arguments", &arguments)],
            extras,
            marked,
            view.quirks(),
        )
        .await
    }

    /// Calls another gate's own tool for large outputs, which reaches no debugger's tool.
    pub async fn read_output(&self, id: &str, offset: u64) -> Result<Outcome, Failure> {
        let arguments = Json::object([("output_id", id.into()), ("offset", offset.into())]);
        self.exchange(
            "tools/call",
            &[("name", &OUTPUT_TOOL.into()), ("arguments", &arguments)],
            &Extras::default(),
            &[],
            None,
        )
        .await
    }

    pub async fn query(
        &self,
        query: Query,
        params: &Json,
        view: &View,
        extras: &Extras,
    ) -> Result<Outcome, Failure> {
        if query == Query::Subscribe && self.server.is_modern() {
            let uri = params.get("uri").and_then(Json::as_str).unwrap_or_default();
            if add_watched(&mut self.listening.lock().uris, uri) {
                self.subscribe_anew(view.quirks()).await;
            }
            return Ok(Ok("{}".into()));
        }
        let params: Vec<_> = params.members().iter().map(|(name, value)| (name.as_str(), value)).collect();
        self.exchange(query.method(), &params, extras, &[], view.quirks()).await
    }

    /// Has a modern upstream tell of these tasks' changes.
    pub async fn watch_tasks(&self, ids: &[&str], view: &View) {
        let added = ids.iter().filter(|id| add_watched(&mut self.listening.lock().tasks, id)).count();
        if added > 0 && self.server.is_modern() {
            self.subscribe_anew(view.quirks()).await;
        }
    }

    /// Every page of a list, as it came.
    pub async fn pages(&self, query: Query, view: &View) -> Result<Vec<Bytes>, Failure> {
        let mut pages = Vec::new();
        // ida-pro-mcp refuses a `cursor` key, even a null one.
        let mut params = Json::object([]);
        while pages.len() < MOST_PAGES {
            let refused = |error| Failure::Declined(format!("refused {}: {error}", query.method()));
            let page = self.query(query, &params, view, &Extras::default()).await?.map_err(refused)?;
            if page.len() + pages.iter().map(Bytes::len).sum::<usize>() > LARGEST_LIST {
                return Err(Failure::Declined(format!(
                    "has over {} MiB in its {}",
                    LARGEST_LIST >> 20,
                    query.method()
                )));
            }
            let may_go_on = memchr::memmem::find(&page, b"\"nextCursor\"").is_some();
            let cursor = if may_go_on { tree(&page)?.take("nextCursor") } else { None };
            pages.push(page);
            match cursor.filter(|cursor| cursor.as_str().is_some_and(|text| !text.is_empty())) {
                Some(cursor) => params.set("cursor", cursor),
                None => return Ok(pages),
            }
        }
        Err(Failure::Declined(format!("has no end to its {}", query.method())))
    }

    /// Starts to hear what belongs to no request, if the server has anything of the kind to say. Not
    /// otherwise: an open stream blocks a server that takes one connection at a time.
    pub(super) async fn start_listening(&self, profile: Option<&Arc<Profile>>) {
        let (server, path) = (&self.server, profile.and_then(|profile| profile.event_stream.clone()));
        let has_news =
            ["tools", "prompts", "resources"].into_iter().any(|list| server.has(&[list, "listChanged"]))
                || server.has(&["resources", "subscribe"]);
        if server.is_modern() {
            if has_news {
                self.subscribe_anew(profile).await;
            }
            return;
        }
        if server.has(&["logging"]) {
            // Each client's own level is applied at the gate.
            let _ = self
                .exchange(
                    "logging/setLevel",
                    &[("level", &Level::LEAST.name().into())],
                    &Extras::default(),
                    &[],
                    profile,
                )
                .await;
        }
        let is_streamable = matches!(&self.wire.link, Link::Http(http) if http.mailbox.is_none());
        if !is_streamable || !(has_news || path.is_some() || server.has(&["logging"])) {
            return;
        }
        let (wire, profile, (opened, is_open)) =
            (self.wire.clone(), profile.cloned(), tokio::sync::oneshot::channel::<()>());
        self.run_alongside(async move {
            let (Link::Http(http), mut opened) = (&wire.link, Some(opened)) else { return };
            while let Ok(Some(mut messages)) =
                http.stream(path.as_deref(), profile.as_deref().filter(|_| path.is_none())).await
            {
                opened.take();
                let not_before = tokio::time::Instant::now() + REOPENING_PAUSE;
                while let Ok(Some(message)) = messages.next().await {
                    wire.inbox.receive(message, None);
                    // Listeners get their turn, so that a burst from one upstream does not crowd out another's notices.
                    tokio::task::yield_now().await;
                }
                tokio::time::sleep_until(not_before).await;
            }
            // It had a stream and has none now, so it has restarted or gone.
            if opened.is_none() {
                wire.inbox.close();
            }
        });
        let _ = tokio::time::timeout(REOPENING_PAUSE, is_open).await;
    }

    /// Replaces the standing request to a modern upstream, once the new one is acknowledged.
    async fn subscribe_anew(&self, profile: Option<&Arc<Profile>>) {
        let mut filter = Json::object(
            ["toolsListChanged", "promptsListChanged", "resourcesListChanged"]
                .map(|list| (list, Json::Bool(true))),
        );
        let names = |watched: &IndexSet<String>| {
            Json::Array(watched.iter().map(|name| name.as_str().into()).collect())
        };
        filter.set("resourceSubscriptions", names(&self.listening.lock().uris));
        let tasks = names(&self.listening.lock().tasks);
        let takes_tasks = !tasks.items().is_empty();
        if takes_tasks {
            filter.set("taskIds", tasks);
        }
        let (wire, profile, stop) = (self.wire.clone(), profile.cloned(), self.ending.child_token());
        let acknowledged = self.wire.inbox.acknowledged.notified();
        tokio::spawn(stop.clone().run_until_cancelled_owned(async move {
            let (params, extras) =
                ([("notifications", &filter)], Extras { takes_tasks, ..Extras::default() });
            let listen = || Request {
                method: "subscriptions/listen",
                params: &params,
                extras: &extras,
                is_modern: true,
                marked: &[],
                profile: profile.as_ref(),
            };
            while wire.inbox.is_open() && !matches!(wire.exchange(listen()).await, Ok(Err(_))) {
                tokio::time::sleep(REOPENING_PAUSE).await;
            }
        }));
        let _ = tokio::time::timeout(REOPENING_PAUSE, acknowledged).await;
        self.listening.lock().request = Some(stop.drop_guard());
    }

    async fn exchange(
        &self,
        method: &'static str,
        params: &[(&str, &Json)],
        extras: &Extras,
        marked: &[Marked],
        profile: Option<&Arc<Profile>>,
    ) -> Result<Outcome, Failure> {
        let answer = self
            .wire
            .exchange(Request { method, params, extras, is_modern: self.server.is_modern(), marked, profile })
            .await;
        if answer.as_ref().is_err_and(|failure| failure.is_outage() || *failure == Failure::SessionGone) {
            self.abandon();
        }
        answer
    }
}

/// A result that the gate has to look into.
pub fn tree(result: &[u8]) -> Result<Json, Failure> {
    Json::parse(&String::from_utf8_lossy(result))
        .map_err(|error| Failure::Declined(format!("sent ambiguous JSON: {error}")))
}
