//! Notifications that belong to no request: who hears which, and for how long.

use std::{collections::HashSet, time::Duration};

use breakgate_policy::Json;
use bytes::Bytes;
use tokio::sync::broadcast::{Receiver, error::RecvError};

use super::{
    Visit,
    message::{Carried, Subject},
    presence::MOST_KEPT,
};
use crate::{
    clock,
    protocol::{Level, key},
    upstream::{Notice, Query},
    wire::{self, Outcome},
};

const LISTS: [(&str, &str, Query); 3] = [
    (Notice::TOOLS_CHANGED, "toolsListChanged", Query::ListTools),
    (Notice::PROMPTS_CHANGED, "promptsListChanged", Query::ListPrompts),
    (Notice::RESOURCES_CHANGED, "resourcesListChanged", Query::ListResources),
];

impl Visit {
    /// Ends once the agent has no token left, or the gate stops.
    pub(super) async fn lapse(&self) {
        let run_out = async {
            while let Ok(left @ 1..) = u64::try_from(self.presence.tokens_end() - clock::now()) {
                tokio::time::sleep(Duration::from_secs(left)).await;
            }
        };
        self.gate.stopping.run_until_cancelled(run_out).await;
    }

    /// The next notice that this agent may hear, under the policy of that moment.
    async fn next_notice(&self, notices: &mut Receiver<Notice>) -> Notice {
        loop {
            let notice = match notices.recv().await {
                Ok(notice)
                    if notice
                        .agent
                        .as_ref()
                        .is_some_and(|agent| *agent != self.caller.agent.session_owner) =>
                {
                    continue;
                }
                Ok(notice) => notice,
                // It may have missed just that.
                Err(RecvError::Lagged(_)) => Notice::for_all(Notice::TOOLS_CHANGED),
                Err(RecvError::Closed) => std::future::pending().await,
            };
            if self.renewed().may_hear(&notice) {
                return notice;
            }
        }
    }

    fn may_hear(&self, notice: &Notice) -> bool {
        let catalog = self.catalog();
        let source = catalog
            .served()
            .map(|member| &member.view)
            .find(|view| notice.upstream.as_deref() == Some(view.name()));
        if let Some((.., list)) = LISTS.into_iter().find(|(method, ..)| *method == notice.method) {
            return (notice.upstream.is_none() || source.is_some())
                && (list == Query::ListTools || self.offers(list));
        }
        let Some(view) = source.filter(|_| self.presence.tokens_end() > clock::now()) else { return false };
        match notice.method {
            Notice::LOG => view.tools().any(|(tool, _)| view.shows(&self.role, tool)),
            Notice::RESOURCE_UPDATED => uri(notice).is_some_and(|uri| {
                self.role.may_read(uri) && view.profile().is_some_and(|profile| profile.knows_resource(uri))
            }),
            // A task's status can carry requests.
            _ => {
                self.owns_task(&notice.params, view.name())
                    && self
                        .client
                        .asks
                        .and(view.config.endpoint.client_requests)
                        .admit_all(notice.params.get("inputRequests"))
            }
        }
    }

    /// For a legacy session's stream.
    pub(super) async fn next_for_session(&self, notices: &mut Receiver<Notice>) -> Bytes {
        loop {
            let mut notice = self.next_notice(notices).await;
            let state = |read: &dyn Fn(&super::presence::SessionState) -> Option<bool>| {
                self.presence.sessions.read(&self.session, read).flatten()
            };
            let is_wanted = match notice.method {
                Notice::LOG => state(&|state| Some(state.client?.log_level?.admits(&notice.params)))
                    .unwrap_or(Level::LEAST.admits(&notice.params)),
                Notice::RESOURCE_UPDATED => {
                    state(&|state| Some(state.subscriptions.contains(uri(&notice)?))) == Some(true)
                }
                method => method != Notice::MODERN_TASK,
            };
            if let (Notice::LOG, Some(upstream), None) =
                (notice.method, &notice.upstream, notice.params.get("logger"))
            {
                // With several debuggers, an event has to say whose it is.
                notice.params.set("logger", upstream.as_str().into());
            }
            if is_wanted {
                return wire::notification(notice.method, &notice.params);
            }
        }
    }

    /// A modern client's `subscriptions/listen`. It is acknowledged only once the upstreams are listening.
    pub(super) async fn listen(&self, id: &Json, filter: &Json) -> Outcome {
        let (mut notices, mut granted, mut methods) =
            (self.gate.notices.subscribe(), Json::object([]), Vec::new());
        self.refresh(|_| true).await;
        for (method, name, list) in LISTS {
            if filter.get(name) == Some(&Json::Bool(true)) && (list == Query::ListTools || self.offers(list))
            {
                granted.set(name, Json::Bool(true));
                methods.push(method);
            }
        }
        let mut uris = HashSet::new();
        for uri in filter
            .get("resourceSubscriptions")
            .map_or(&[][..], Json::items)
            .iter()
            .filter_map(Json::as_str)
            .take(MOST_KEPT)
        {
            let (subject, params) = (Subject::Resource(uri.to_owned()), Json::object([("uri", uri.into())]));
            if self.content(Query::Subscribe, &subject, &params, &Carried::default()).await.is_ok() {
                uris.insert(uri);
            }
        }
        if !uris.is_empty() {
            granted.set("resourceSubscriptions", Json::Array(uris.iter().map(|uri| (*uri).into()).collect()));
        }

        let tasks = self.watch_tasks(filter.get("taskIds").map_or(&[], Json::items)).await;
        if !tasks.is_empty() {
            granted.set("taskIds", Json::Array(tasks.iter().map(|id| (*id).into()).collect()));
        }
        let meta = Json::object([(key::SUBSCRIPTION, id.clone())]);
        let send = async |method: &str, params: Json| {
            let mut params = if params == Json::Null { Json::object([]) } else { params };
            params.set("_meta", meta.clone());
            self.sink.as_ref()?.send(wire::notification(method, &params)).await.ok()
        };
        let relay = async {
            send("notifications/subscriptions/acknowledged", Json::object([("notifications", granted)]))
                .await?;
            loop {
                let notice = self.next_notice(&mut notices).await;
                let is_wanted = match notice.method {
                    Notice::RESOURCE_UPDATED => uri(&notice).is_some_and(|uri| uris.contains(uri)),
                    Notice::MODERN_TASK => notice
                        .params
                        .get("taskId")
                        .and_then(Json::as_str)
                        .is_some_and(|id| tasks.contains(&id)),
                    method => methods.contains(&method),
                };
                if is_wanted {
                    send(notice.method, notice.params).await?;
                }
            }
        };
        tokio::select! { () = self.lapse() => {}, None::<()> = relay => {} }
        Ok(Json::object([("_meta", meta)]).to_vec().into())
    }
}

fn uri(notice: &Notice) -> Option<&str> {
    notice.params.get("uri")?.as_str()
}
