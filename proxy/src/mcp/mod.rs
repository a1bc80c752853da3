//! The MCP server that agents see. The gate answers for itself, and forwards only what it has judged.
//!
//! A transport turns bytes into a `message::Request`, and `Visit::answer` answers that, in whichever
//! revision. `bridge` fits it to the client's; the upstream's is the business of `upstream::adapter`.

mod account;
mod approval;
mod bridge;
mod call;
mod catalog;
mod content;
mod greeting;
mod instances;
mod list;
pub(crate) mod message;
mod notify;
mod output;
mod presence;
mod redact;
mod tasks;
pub mod transport;

use std::{sync::Arc, time::Duration};

use breakgate_policy::{Json, Role};
use bytes::Bytes;
pub use catalog::{Catalog, Catalogs};
use futures_util::future::join_all;
use message::{Carried, Client, Method};
use presence::Presence;
pub use presence::{Presences, RequestKey};
use tokio::sync::mpsc;

use crate::{
    audit::Event,
    gate::GateRef,
    identity::Caller,
    protocol::{Asks, Revision},
    upstream::{Failure, Query, Tenant, View},
    wire::{Outcome, RpcError, code},
};

/// How long a list waits for a busy upstream when it has something else to show.
const LIST_PATIENCE: Duration = Duration::from_secs(3);

/// One request of one agent.
#[derive(Clone)]
struct Visit {
    gate: GateRef,
    caller: Caller,
    /// As it was when the request came.
    role: Arc<Role>,
    presence: Arc<Presence>,
    /// The names that an upstream must go by to be reached: from the path, and from the invite.
    scope: Vec<String>,
    client: Client,
    /// Empty for a client that has none.
    session: String,
    /// The way to the client while it waits, if it takes a stream.
    sink: Option<mpsc::Sender<Bytes>>,
    /// Closes when the client hangs up, whether or not it takes a stream.
    line: Option<mpsc::Sender<Bytes>>,
    /// A modern request's headers, which repeat some arguments.
    mirrored: Option<http::HeaderMap>,
    held: Arc<account::Held>,
}

impl Visit {
    fn new(
        gate: GateRef,
        caller: Caller,
        presence: Arc<Presence>,
        held: account::Held,
        path_name: Option<&str>,
    ) -> Self {
        presence.note_visit(caller.token_end());
        Self {
            role: gate.settings().role_of(&caller.agent),
            scope: path_name.map(String::from).into_iter().chain(caller.agent.only.iter().cloned()).collect(),
            // What the protocol says to assume of a client that does not tell.
            client: Client::legacy(Revision::Mar2025, Asks::NONE),
            session: String::new(),
            sink: None,
            line: None,
            mirrored: None,
            held: held.into(),
            gate,
            caller,
            presence,
        }
    }

    /// The same visit, under the role as it is now.
    fn renewed(&self) -> Self {
        Self { role: self.gate.settings().role_of(&self.caller.agent), ..self.clone() }
    }

    /// Cancels one request of this session, or all, also if it is only waiting for a retry.
    fn cancel(&self, id: Option<&Json>) {
        let is_meant = |key: &RequestKey| key.session == self.session && id.is_none_or(|id| key.id == *id);
        self.presence.cancel(is_meant);
        self.gate
            .approvals
            .withdraw(|agent, key| agent == self.agent_id() && is_meant(key), "the call was cancelled");
    }

    fn agent_id(&self) -> &str {
        &self.caller.agent.id
    }

    fn tenant(&self) -> Tenant {
        Tenant { agent: self.caller.agent.clone(), is_modern: self.client.revision.is_modern() }
    }

    /// Whether anything goes by the name in the path. A profile does while none of its debuggers is open.
    fn reaches(&self, path_name: &str) -> bool {
        !self.catalog().families.is_empty()
            || self.gate.settings().config.profiles.iter().any(|profile| profile.name == path_name)
    }

    fn catalog(&self) -> Arc<Catalog> {
        self.gate.settings().catalog(&self.scope)
    }

    async fn answer(&self, id: &Json, method: Method, carried: &Carried) -> Outcome {
        let is_cacheable = matches!(
            method,
            Method::List(_) | Method::Discover | Method::Content { query: Query::ReadResource, .. }
        );
        // The rarer ones are boxed, to keep the future of a plain call small.
        let outcome = match method {
            Method::CallTool(call) => self.call(id, call, carried).await,
            Method::Ping => Ok("{}".into()),
            Method::Initialize(_) | Method::Discover => Box::pin(self.greet()).await,
            Method::SetLevel(level) => {
                self.presence.sessions.change(&self.session, |state| {
                    state.client = Some(Client { log_level: Some(level), ..self.client })
                });
                Ok("{}".into())
            }
            Method::Listen(filter) => Box::pin(self.listen(id, &filter)).await,
            Method::List(Query::ListTools) => Box::pin(self.list_tools()).await,
            Method::List(Query::ListTasks) => Box::pin(self.list_tasks()).await,
            Method::List(query) => Box::pin(self.list_content(query)).await,
            Method::Content { query, subject, params } => {
                Box::pin(self.content(query, &subject, &params, carried)).await
            }
            Method::Task { query, id } => Box::pin(self.task(query, &id, carried)).await,
        };
        self.in_clients_revision(outcome, is_cacheable)
    }

    /// Asks some upstreams for their tools again, side by side. Returns the failures by upstream name.
    async fn refresh(&self, is_wanted: impl Fn(&View) -> bool) -> Vec<(String, Failure)> {
        let catalog = self.catalog();
        let is_alone = catalog.members().count() == 1;
        let refresh = |member: &catalog::Member| {
            let (view, upstream, tenant) = (member.view.clone(), member.upstream.clone(), self.tenant());
            let patience = if is_alone && view.listing.is_none() { Duration::MAX } else { LIST_PATIENCE };
            // One that was slow the last time is not waited for again while it still is.
            let is_skipped = upstream.is_lagging() && patience == LIST_PATIENCE;
            // A task of its own, so that an upstream that we stop waiting for still finishes starting.
            let task =
                (!is_skipped).then(|| tokio::spawn(async move { upstream.refresh(Some(&tenant)).await }));
            let upstream = member.upstream.clone();
            async move {
                let failure = match async { tokio::time::timeout(patience, task?).await.ok()?.ok() }.await {
                    Some(refreshed) => refreshed.err()?,
                    None => upstream.note_lag(),
                };
                Some((view.name().to_owned(), failure))
            }
        };
        join_all(catalog.members().filter(|member| is_wanted(&member.view)).map(refresh))
            .await
            .into_iter()
            .flatten()
            .collect()
    }

    /// Waits for the upstreams that have not answered yet.
    async fn settle(&self) {
        self.refresh(|view| !view.has_answered(self.client.revision.is_modern())).await;
    }

    fn refuse_if_paused(&self, event: Event, name: &str, params: &Json) -> Result<(), RpcError> {
        if !self.gate.is_paused.load(std::sync::atomic::Ordering::Relaxed) {
            return Ok(());
        }
        let reason = "The operator has paused all agents. Nothing ran. Tell the user, and wait.";
        let _ = self.gate.audit.asked(event, &self.caller.agent, name, params, Err(reason));
        Err(RpcError::new(code::REFUSED, reason))
    }

    /// Counts a request against the role's rate, and refuses it while all agents are paused.
    fn throttle(&self, event: Event, name: &str, params: &Json) -> Result<(), RpcError> {
        let limit = self.role.calls_per_minute;
        let Err(wait) = self.presence.account.count_call(limit) else {
            return self.refuse_if_paused(event, name, params);
        };
        let seconds = wait.as_secs_f64().ceil().max(1.0);
        let reason = format!("The rate limit of {limit} calls a minute is reached. Retry in {seconds} s.");
        let _ = self.gate.audit.asked(event, &self.caller.agent, name, params, Err(&reason));
        Err(RpcError {
            data: Some(serde_json::json!({"retryAfterSeconds": seconds as u64})),
            ..RpcError::new(code::REFUSED, reason)
        })
    }
}

/// A result of the gate's own. A failure is given so that the model reads it, where a JSON-RPC error might
/// be kept from it.
fn text_result(text: &str, is_error: bool) -> Bytes {
    let content = Json::Array(vec![Json::object([("type", "text".into()), ("text", text.into())])]);
    Json::object([("content", content), ("isError", Json::Bool(is_error))]).to_vec().into()
}
