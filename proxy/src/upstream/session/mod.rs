//! One MCP session with an upstream.

mod listening;

use std::{
    borrow::Cow,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use breakgate_policy::{Json, Profile};
use bytes::Bytes;
use listening::Listening;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{
    Failure, History, Query, View,
    adapter::{Extras, Link, Request, Wire, in_passing},
    tenancy::Lane,
};
use crate::{
    audit::Recorded,
    protocol::{INSTANCE_ARGUMENT, OUTPUT_TOOL, Revision, mirror::Marked},
    wire::Outcome,
};

const MOST_PAGES: usize = 1000;
const LARGEST_LIST: usize = 8 << 20;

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
    pub(super) history: History,
    /// Stops the session's tasks.
    ending: CancellationToken,
    listening: Mutex<Listening>,
    /// Held while a call's set-up is still to follow, so that no other call gets in before it.
    pub setting_up: Arc<tokio::sync::Mutex<()>>,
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
            history: History::default(),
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
        let params = [("name", &call.name().into()), ("arguments", &*arguments)];
        view.in_time(self.exchange("tools/call", &params, extras, marked, view.quirks())).await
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
            self.watch_resource(uri, view).await;
            return Ok(Ok("{}".into()));
        }
        let params: Vec<_> = params.members().iter().map(|(name, value)| (name.as_str(), value)).collect();
        view.in_time(self.exchange(query.method(), &params, extras, &[], view.quirks())).await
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
        if answer.as_ref().is_err_and(Failure::ends_session) {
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
