//! The upstream-side adapter: one way to make a request, whatever the transport and the revision.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use breakgate_policy::{Json, Profile};
use bytes::Bytes;
use http::HeaderMap;

use super::{
    Failure, Watch,
    http::{HttpLink, Outgoing},
    inbox::Inbox,
    lines::LineLink,
};
use crate::{
    protocol::{
        self, Asks, Revision, key,
        mirror::{Marked, Mirrored},
    },
    wire::{self, Outcome, Repeatable},
};

/// Unique across sessions too: ida-pro-mcp cancels by id alone, whoever made the request.
static NEXT_ID: AtomicU64 = AtomicU64::new(1);

pub enum Link {
    Http(HttpLink),
    Lines(LineLink),
}

pub struct Wire {
    pub link: Link,
    pub inbox: Arc<Inbox>,
}

/// What goes along with a request on its client's behalf.
#[derive(Clone, Default)]
pub struct Extras {
    pub watch: Option<Watch>,
    /// What a modern upstream is told that the client can do.
    pub asks: Asks,
    pub takes_tasks: bool,
    /// Which of another gate's instances a call is for.
    pub instance: Option<String>,
    /// More members of `params`: `task`, `inputResponses`, `requestState`.
    pub members: Vec<(&'static str, Json)>,
}

pub struct Request<'a> {
    pub method: &'static str,
    /// The members of `params`.
    pub params: &'a [(&'a str, &'a Json)],
    pub extras: &'a Extras,
    pub is_modern: bool,
    pub marked: &'a [Marked],
    pub profile: Option<&'a Arc<Profile>>,
}

impl Request<'_> {
    fn param(&self, key: &str) -> Option<&Json> {
        self.params.iter().find(|(name, _)| *name == key).map(|(_, value)| *value)
    }

    fn meta(&self, id: u64) -> Json {
        let (mut meta, watch) = (Json::object([]), self.extras.watch.as_ref());
        if watch.is_some_and(|watch| watch.progress_token.is_some()) {
            meta.set("progressToken", id.into());
        }
        if self.is_modern {
            let mut capabilities = self.extras.asks.as_capabilities();
            if self.extras.takes_tasks {
                capabilities.set("extensions", Json::object([(key::TASKS, Json::object([]))]));
            }
            meta.set(key::VERSION, Revision::Jul2026.name().into());
            meta.set(key::CAPABILITIES, capabilities);
            meta.set(key::CLIENT, protocol::implementation());
            if let Some(level) = watch.and_then(|watch| watch.log_level) {
                meta.set(key::LOG_LEVEL, level.name().into());
            }
        }
        meta
    }

    fn body(&self, id: u64) -> Bytes {
        let meta = Some(self.meta(id)).filter(|meta| !meta.members().is_empty());
        let more = self
            .extras
            .members
            .iter()
            .map(|(name, value)| (*name, value))
            .chain(meta.iter().map(|meta| ("_meta", meta)));
        wire::request(&id.into(), self.method, |out| {
            Json::write_members(self.params.iter().copied().chain(more), out)
        })
    }

    fn headers(&self) -> HeaderMap {
        let mut headers = HeaderMap::new();
        if self.is_modern {
            let name = Mirrored::name_key(self.method).and_then(|key| self.param(key)?.as_str());
            let mirrored = Mirrored::of_request(Revision::Jul2026.name(), self.method, name);
            mirrored
                .with_arguments(self.marked, self.param("arguments").unwrap_or(&Json::Null))
                .write(&mut headers);
        }
        headers
    }
}

impl Wire {
    pub async fn exchange(self: &Arc<Self>, request: Request<'_>) -> Result<Outcome, Failure> {
        let id = NEXT_ID.fetch_add(1, Relaxed);
        let acts = matches!(request.method, "tools/call" | "tasks/update");
        // Over modern HTTP, closing the connection is what cancels.
        let needs_word = !(request.is_modern && matches!(self.link, Link::Http(_)));
        let mut underway = Underway {
            wire: self,
            id,
            profile: request.profile,
            cancel: needs_word && !matches!(request.method, "initialize" | "server/discover"),
        };
        if let Some(watch) = &request.extras.watch {
            self.inbox.watch(id, watch.clone());
        }
        let comes_apart = !matches!(&self.link, Link::Http(http) if http.mailbox.is_none());
        let response = comes_apart.then(|| self.inbox.await_response(id)).transpose()?;
        let repeatable = if acts { Repeatable::No } else { Repeatable::Yes };
        let outgoing = Outgoing {
            body: request.body(id),
            headers: request.headers(),
            repeatable,
            profile: request.profile.map(|p| &**p),
        };
        let direct = match &self.link {
            Link::Http(http) => http.exchange(id, outgoing, &self.inbox).await,
            Link::Lines(lines) => lines.tell(outgoing.body).await.map(|()| None),
        };
        let answer = match (direct.transpose(), response) {
            (Some(answer), _) => answer,
            (None, Some(response)) => {
                response.await.unwrap_or_else(|_| Err(Failure::Lost("its connection ended".into())))
            }
            (None, None) => Err(Failure::Lost("it gave no response".into())),
        };
        underway.cancel = false;
        answer
    }

    /// Sends a notification or a response.
    pub async fn tell(&self, body: Bytes, profile: Option<&Arc<Profile>>) -> Result<(), Failure> {
        match &self.link {
            Link::Http(http) => http.tell(Outgoing::harmless(body, profile.map(|p| &**p))).await,
            Link::Lines(lines) => lines.tell(body).await,
        }
    }
}

/// Runs a last word to an upstream in the background, unless the gate is already shutting down.
pub fn in_passing(word: impl Future<Output = ()> + Send + 'static) {
    if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        runtime.spawn(tokio::time::timeout(Duration::from_secs(10), word));
    }
}

/// Cleans up after a request, and tells the upstream if it was dropped before its answer came.
struct Underway<'a> {
    wire: &'a Arc<Wire>,
    id: u64,
    profile: Option<&'a Arc<Profile>>,
    cancel: bool,
}

impl Drop for Underway<'_> {
    fn drop(&mut self) {
        self.wire.inbox.forget(self.id);
        if self.cancel {
            let (wire, profile) = (self.wire.clone(), self.profile.cloned());
            let cancelled =
                wire::notification("notifications/cancelled", &Json::object([("requestId", self.id.into())]));
            in_passing(async move { drop(wire.tell(cancelled, profile.as_ref()).await) });
        }
    }
}
