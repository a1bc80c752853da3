//! The client-side adapter: makes a request and its result fit the revisions at both ends.
//!
//! What a server asks of a client, and tasks, pass only within one era. Across eras they are not offered.

use std::sync::Arc;

use breakgate_policy::Json;
use bytes::Bytes;

use super::{Visit, message::Carried};
use crate::{
    audit::Recorded,
    protocol::{Asks, Revision, Shallow, key},
    upstream::{Extras, Failure, Query, Session, Turn, Upstream, View, Watch, tree},
    wire::{Outcome, RpcError, code},
};

/// How often a legacy client's request is continued for a modern upstream that only hands back its state.
const MOST_ROUNDS: usize = 8;

/// What is asked of an upstream.
pub(super) enum Errand<'a> {
    Call(&'a Arc<Upstream>, &'a Arc<Recorded>, &'a Turn, Option<&'a str>),
    Query(Query, &'a Json),
}

impl Visit {
    pub(super) fn offers_tasks(&self, view: &View) -> bool {
        let capability: &[&str] =
            if self.client.revision.is_modern() { &["extensions", key::TASKS] } else { &["tasks"] };
        let is_known = view.profile().is_some_and(|profile| profile.has_tasks) && view.listing.is_some();
        is_known && self.client.revision >= Revision::Nov2025 && view.may_offer(capability)
    }

    /// Makes a request of an upstream on the client's behalf. `subject` is the tool, prompt, URI or task.
    pub(super) async fn bridged(
        &self,
        session: &Arc<Session>,
        view: &Arc<View>,
        subject: &str,
        carried: &Carried,
        errand: Errand<'_>,
    ) -> Result<Outcome, Failure> {
        let mut extras = match self.extras(session, view, subject, carried) {
            Ok(extras) => extras,
            Err(error) => return Ok(Err(error)),
        };
        let is_plain =
            !session.server.is_modern() && !self.client.revision.is_modern() && extras.members.is_empty();
        for round in 0..MOST_ROUNDS {
            let outcome = match errand {
                Errand::Call(upstream, recorded, turn, behind_gate) => {
                    extras.instance = behind_gate.map(String::from);
                    let answer = upstream.call(session, view, recorded, turn, &extras).await;
                    answer.map_err(|failure| if round == 0 { failure } else { failure.after_a_call() })?
                }
                Errand::Query(query, params) => session.query(query, params, view, &extras).await?,
            };
            let result = match outcome {
                Ok(result) if !is_plain => result,
                outcome => return Ok(outcome),
            };
            let mut members = Shallow::parse(&result)
                .ok_or_else(|| Failure::Lost("its result is not one unambiguous object".into()))?;
            let state = members.text("requestState");
            let kind = members.text("resultType").filter(|_| session.server.is_modern());
            if !extras.asks.admit_all_in(&members) {
                return Ok(Err(RpcError::new(
                    code::REFUSED,
                    "The debugger asked the client for input that the gate does not pass on.",
                )));
            }
            match (kind.as_deref(), state) {
                (Some("input_required"), Some(state)) if !self.client.revision.is_modern() => {
                    extras.members = vec![("requestState", state.into())];
                    continue;
                }
                (Some("input_required"), Some(state)) => members.set(
                    "requestState",
                    &format!("{}.{state}", self.seal_state(view, subject, &state)).into(),
                ),
                (Some("input_required"), None) if self.client.revision.is_modern() => {}
                (Some("task"), _) if extras.takes_tasks => self.own_task(members.text("taskId"), view),
                (None | Some("complete"), _) => {
                    let task = members.tree("task").filter(|_| extras.takes_tasks);
                    self.own_task(task.and_then(|task| Some(task.get("taskId")?.as_str()?.to_owned())), view);
                    members.remove("resultType");
                    // A task's `ttlMs` is its lifetime, and no advice on caching.
                    if !members.has("taskId") {
                        members.remove("ttlMs");
                        members.remove("cacheScope");
                    }
                }
                (Some(other), _) => {
                    return Err(Failure::Lost(format!(
                        "its result is of the kind {other:.40}, which this client can't take"
                    )));
                }
            }
            if !self.client.revision.is_modern()
                && members.raw("structuredContent").is_some_and(|value| !value.starts_with(b"{"))
            {
                members.remove("structuredContent");
            }
            return Ok(Ok(members.to_bytes()));
        }
        Err(Failure::Lost("it kept asking to be called again".into()))
    }

    fn extras(
        &self,
        session: &Session,
        view: &View,
        subject: &str,
        carried: &Carried,
    ) -> Result<Extras, RpcError> {
        let is_one_era = session.server.is_modern() == self.client.revision.is_modern();
        let asks =
            if is_one_era { self.client.asks.and(view.config.endpoint.client_requests) } else { Asks::NONE };
        let watch = self.sink.clone().map(|sink| Watch {
            sink,
            progress_token: carried.progress_token.clone(),
            log_level: self.client.log_level,
            // A modern client is asked inside a result, and never on a stream.
            asks: if self.client.revision.is_modern() { Asks::NONE } else { asks },
            questions: self.presence.questions.clone(),
        });
        // A result that the gate has to edit must come back at once.
        let is_edited = view.profile().is_some_and(|profile| profile.edits_result_of(subject));
        let takes_tasks = is_one_era && self.client.takes_tasks && !is_edited && self.offers_tasks(view);
        let mut members = Vec::new();
        if !self.client.revision.is_modern() {
            members.extend(carried.task.clone().filter(|_| takes_tasks).map(|task| ("task", task)));
        } else if is_one_era {
            members.extend(
                carried
                    .input_responses
                    .clone()
                    .filter(|_| asks != Asks::NONE)
                    .map(|responses| ("inputResponses", responses)),
            );
        }
        if let Some(sealed) = &carried.request_state {
            let state = sealed.split_once('.').filter(|(seal, state)| {
                self.gate.identity.registry().is_seal(
                    seal,
                    "request state",
                    &[self.agent_id(), view.name(), subject, state],
                )
            });
            let (_, state) = state.ok_or_else(|| {
                RpcError::new(
                    code::INVALID_PARAMS,
                    "this `requestState` was not given to this agent for this request",
                )
            })?;
            members.push(("requestState", state.into()));
        }
        Ok(Extras { watch, asks, takes_tasks, members, instance: None })
    }

    /// To a modern upstream all agents are one client, so it can't tell whose state is whose.
    fn seal_state(&self, view: &View, subject: &str, state: &str) -> String {
        self.gate.identity.registry().seal("request state", &[self.agent_id(), view.name(), subject, state])
    }

    fn own_task(&self, id: Option<String>, view: &View) {
        if let Some(id) = id {
            self.presence.tasks.insert(&id, view.name().to_owned());
        }
    }

    /// The last step of every answer. `is_cacheable` is for lists and resources.
    pub(super) fn in_clients_revision(&self, outcome: Outcome, is_cacheable: bool) -> Outcome {
        let revision = self.client.revision;
        match outcome {
            Ok(result) if revision.is_modern() => {
                let mut members = Shallow::parse(&result).ok_or_else(|| {
                    RpcError::new(code::UNREACHABLE, "The debugger's result is not an object.")
                })?;
                if !members.has("resultType") {
                    members.set("resultType", &"complete".into());
                    if is_cacheable {
                        // What an agent sees depends on its role, and can change at any moment.
                        members.set("ttlMs", &0.into());
                        members.set("cacheScope", &"private".into());
                    }
                }
                Ok(members.to_bytes())
            }
            Ok(result) if revision < Revision::Jun2025 => {
                Ok(with_known_content(&result, revision).unwrap_or(result))
            }
            Err(error) if revision.is_modern() && error.code == code::RESOURCE_NOT_FOUND => {
                Err(RpcError { code: code::INVALID_PARAMS, ..error })
            }
            outcome => outcome,
        }
    }
}

/// Turns content that an old revision lacks into text, since its clients would drop the whole result.
fn with_known_content(result: &[u8], revision: Revision) -> Option<Bytes> {
    let unknown: &[&str] =
        if revision == Revision::Nov2024 { &["resource_link", "audio"] } else { &["resource_link"] };
    unknown.iter().find(|kind| memchr::memmem::find(result, format!("\"{kind}\"").as_bytes()).is_some())?;
    let as_text =
        |item: &Json| match item.get("type").and_then(Json::as_str).filter(|kind| unknown.contains(kind)) {
            Some(kind) => {
                let about =
                    item.get("uri").or(item.get("mimeType")).and_then(Json::as_str).unwrap_or_default();
                Json::object([("type", "text".into()), ("text", format!("[{kind}: {about}]").into())])
            }
            None => item.clone(),
        };
    let in_message = |message: &Json| {
        let mut message = message.clone();
        message.set("content", message.get("content").map(as_text).unwrap_or_default());
        message
    };
    let mut result = tree(result).ok()?;
    match (result.get("content"), result.get("messages")) {
        (Some(content), _) => {
            result.set("content", Json::Array(content.items().iter().map(as_text).collect()))
        }
        (_, messages) => {
            result.set("messages", Json::Array(messages?.items().iter().map(in_message).collect()))
        }
    }
    Some(result.to_vec().into())
}
