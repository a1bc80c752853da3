//! How a session hears what belongs to no request.

use std::{sync::Arc, time::Duration};

use breakgate_policy::{Json, Profile};
use indexmap::IndexSet;
use tokio_util::sync::DropGuard;

use super::Session;
use crate::{
    protocol::Level,
    upstream::{
        View,
        adapter::{Extras, Link, Request},
    },
};

/// Past this many resources or tasks, the one that was asked for longest ago is no longer watched.
const MOST_WATCHED: usize = 4096;
const REOPENING_PAUSE: Duration = Duration::from_secs(1);

/// What a modern upstream is asked to tell of.
#[derive(Default)]
pub struct Listening {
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

impl Session {
    /// Has a modern upstream tell of this resource's changes.
    pub(super) async fn watch_resource(&self, uri: &str, view: &View) {
        if add_watched(&mut self.listening.lock().uris, uri) {
            self.subscribe_anew(view.quirks()).await;
        }
    }

    /// Has a modern upstream tell of these tasks' changes.
    pub async fn watch_tasks(&self, ids: &[&str], view: &View) {
        let added = ids.iter().filter(|id| add_watched(&mut self.listening.lock().tasks, id)).count();
        if added > 0 && self.server.is_modern() {
            self.subscribe_anew(view.quirks()).await;
        }
    }

    /// Starts to hear what belongs to no request, if the server has anything of the kind to say. Not
    /// otherwise: an open stream blocks a server that takes one connection at a time.
    pub(in crate::upstream) async fn start_listening(&self, profile: Option<&Arc<Profile>>) {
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
                while let Ok(Some(text)) = messages.next_text().await {
                    wire.inbox.receive_text(&text).await;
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
}
