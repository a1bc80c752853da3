//! `connect`: an MCP server on stdio that relays to a gate.

use std::{
    collections::{HashMap, HashSet},
    io::Write,
    sync::Arc,
    time::{Duration, Instant},
};

use breakgate_policy::Json;
use bytes::Bytes;
use http::Method;
use parking_lot::Mutex;
use tokio::task::{AbortHandle, JoinSet};

use super::{ClientError, Conversation, conversation::modern_version};
use crate::{
    mcp::transport::LARGEST_MESSAGE,
    protocol::{Asks, key},
    upstream::Notice,
    wire::{self, Lines, Outcome, PeerMessage, RpcError, code},
};

const ACKNOWLEDGED: &str = "notifications/subscriptions/acknowledged";
/// How long answers may still come once the client has closed its end.
const PARTING_TIME: Duration = Duration::from_secs(30);

struct Relay {
    gate: Conversation,
    /// The ids of the gate's requests that the client was shown, and may answer.
    questions: Mutex<HashSet<String>>,
}

pub async fn relay(gate: Conversation) {
    let relay = Arc::new(Relay { gate, questions: Mutex::default() });
    // Well past the limit, so that the refusal can have the id that the client waits for.
    let mut lines = Lines::new(tokio::io::stdin(), wire::LARGEST_REPLY);
    let (mut tasks, mut streams) = (JoinSet::new(), JoinSet::new());
    let mut underway: HashMap<String, AbortHandle> = HashMap::new();
    while let Some(line) = lines.next().await {
        while tasks.try_join_next().is_some() {}
        underway.retain(|_, task| !task.is_finished());
        let (message, line) =
            match line.map_err(|too_long| too_long.to_string()).and_then(|line| relay.read(line)) {
                Ok(parsed) => parsed,
                Err(cause) => {
                    emit(&wire::response(&Json::Null, &Err(RpcError::new(code::PARSE_ERROR, cause))));
                    continue;
                }
            };
        if line.len() > LARGEST_MESSAGE {
            let too_long = RpcError::new(code::INVALID_REQUEST, wire::TooLong(LARGEST_MESSAGE).to_string());
            respond(&message, Ok(Err(too_long)));
            continue;
        }
        let relay = relay.clone();
        match (message.get("method").and_then(Json::as_str), message.get("id").map(Json::to_string)) {
            // Later messages need the session that this one opens.
            (Some("initialize"), Some(_)) => relay.request(message, line).await,
            (Some("subscriptions/listen"), Some(id)) => {
                drop(underway.insert(id, streams.spawn(relay.subscribe(message, line))))
            }
            (None, Some(id)) if message.get("result").or(message.get("error")).is_some() => {
                if relay.questions.lock().remove(&id) {
                    tasks.spawn(relay.notify(line));
                }
            }
            (_, Some(id)) => drop(underway.insert(id, tasks.spawn(relay.request(message, line)))),
            (method, None) => {
                if method == Some("notifications/initialized") && streams.is_empty() {
                    streams.spawn(relay.clone().listen());
                }
                // Hanging up is what cancels in the modern revision. In the others, the notification is.
                let cancelled = message
                    .get("params")
                    .and_then(|params| params.get("requestId"))
                    .filter(|_| method == Some("notifications/cancelled"));
                cancelled.and_then(|id| underway.remove(&id.to_string())).inspect(AbortHandle::abort);
                tasks.spawn(relay.notify(line));
            }
        }
    }
    let _ = tokio::time::timeout(PARTING_TIME, async { while tasks.join_next().await.is_some() {} }).await;
}

/// A blocking write, so that a client that does not read holds up only its own relay.
fn emit(message: &[u8]) {
    let _ = std::io::stdout().lock().write_all(&[message, b"\n"].concat());
}

fn respond(request: &Json, outcome: Result<Outcome, ClientError>) {
    let outcome = outcome.unwrap_or_else(|error| {
        let code =
            if matches!(error, ClientError::Refused { .. }) { code::REFUSED } else { code::UNREACHABLE };
        Err(RpcError::new(code, error.to_string()))
    });
    emit(&wire::response(request.get("id").unwrap_or(&Json::Null), &outcome));
}

/// Waits longer after each try that ends at once.
#[derive(Default)]
struct Backoff(Duration);

impl Backoff {
    async fn after(&mut self, started: Instant) {
        let longer = (self.0 * 2).clamp(Duration::from_millis(250), Duration::from_secs(30));
        self.0 = if started.elapsed() > Duration::from_secs(1) { Duration::ZERO } else { longer };
        tokio::time::sleep(self.0).await;
    }
}

impl Relay {
    /// Enough to route a message, and what to send for it. The gate judges it.
    fn read(&self, line: Bytes) -> Result<(Json, Bytes), String> {
        #[derive(serde::Deserialize)]
        struct WithId<'a> {
            #[serde(borrow)]
            id: &'a serde_json::value::RawValue,
        }
        let text = std::str::from_utf8(&line).map_err(|_| "the message is not UTF-8")?;
        match Json::parse(text) {
            Ok(Json::Array(_)) => Err("a batch is not accepted; send one message at a time".into()),
            Ok(mut message) => Ok(match self.hold_back_capabilities(&mut message) {
                Some(()) => (message.clone(), message.to_vec().into()),
                None => (message, line),
            }),
            // If it has an id, the gate's refusal can reach whoever waits for it.
            Err(error) => {
                let id = serde_json::from_str::<WithId<'_>>(text)
                    .ok()
                    .and_then(|message| Json::parse(message.id.get()).ok());
                Ok((
                    Json::object([(
                        "id",
                        id.ok_or_else(|| format!("the message is not unambiguous JSON: {error}"))?,
                    )]),
                    line,
                ))
            }
        }
    }

    /// The gate is not told that the client can do what would not be passed on. `None` if nothing changed.
    fn hold_back_capabilities(&self, message: &mut Json) -> Option<()> {
        let (is_modern, is_opening) =
            (modern_version(message).is_some(), message.get("method")?.as_str()? == "initialize");
        let params = message.get_mut("params")?;
        let declared = if is_modern {
            params.get_mut("_meta")?.get_mut(key::CAPABILITIES)?
        } else {
            params.get_mut("capabilities").filter(|_| is_opening)?
        };
        let mut told = Asks::declared_in(declared).and(self.gate.allowed).as_capabilities();
        told.set("extensions", declared.take("extensions").unwrap_or(Json::object([])));
        *declared = told;
        Some(())
    }

    async fn request(self: Arc<Self>, request: Json, body: Bytes) {
        respond(&request, self.gate.exchange(&request, body, |message| self.pass_on(message)).await);
    }

    async fn notify(self: Arc<Self>, body: Bytes) {
        if let Err(error) = self.gate.send(Method::POST, &Json::Null, body).await {
            tracing::warn!("a notification was not delivered: {error}");
        }
    }

    /// Only what merely informs, and what the user has allowed.
    fn pass_on(self: &Arc<Self>, message: PeerMessage) {
        match message {
            // A task's status can carry requests too.
            PeerMessage::Notification { params, .. }
                if !self.gate.allowed.admit_all(params.get("inputRequests")) => {}
            PeerMessage::Notification { method, params }
                if Notice::METHODS.contains(&&*method)
                    || ["notifications/progress", ACKNOWLEDGED].contains(&&*method) =>
            {
                emit(&wire::notification(&method, &params));
            }
            PeerMessage::Request { id, method, params }
                if self.gate.allowed.admit(&method, Some(&params)) =>
            {
                self.questions.lock().insert(id.to_string());
                emit(&wire::request(&id, &method, |out| params.write(out)));
            }
            PeerMessage::Request { id, method, .. } => {
                let refusal = RpcError::new(
                    code::METHOD_NOT_FOUND,
                    "breakgate connect does not pass this request on to its client",
                );
                tokio::spawn(self.clone().notify(wire::response(
                    &id,
                    &if method == "ping" { Ok("{}".into()) } else { Err(refusal) },
                )));
            }
            _ => {}
        }
    }

    /// Holds a modern client's subscription, across token renewals and restarts.
    async fn subscribe(self: Arc<Self>, request: Json, body: Bytes) {
        let (mut backoff, mut is_acknowledged, mut has_missed_news) = (Backoff::default(), false, false);
        loop {
            let started = Instant::now();
            let hear = |message| match message {
                PeerMessage::Notification { method, mut params }
                    if method == ACKNOWLEDGED && std::mem::replace(&mut is_acknowledged, true) =>
                {
                    if has_missed_news
                        && params
                            .take("notifications")
                            .is_some_and(|granted| granted.get("toolsListChanged").is_some())
                    {
                        emit(&wire::notification(Notice::TOOLS_CHANGED, &params));
                    }
                }
                message => self.pass_on(message),
            };
            match self.gate.exchange(&request, body.clone(), hear).await {
                refused @ (Ok(Err(_)) | Err(ClientError::Refused { .. })) if !is_acknowledged => {
                    return respond(&request, refused);
                }
                ended => has_missed_news = ended.is_err() || self.gate.client.holds_fresh_token(),
            }
            backoff.after(started).await;
        }
    }

    /// Holds a legacy client's stream of notifications open, across token renewals and restarts.
    async fn listen(self: Arc<Self>) {
        let (mut backoff, mut has_missed_news) = (Backoff::default(), false);
        loop {
            let started = Instant::now();
            match self.gate.send(Method::GET, &Json::Null, Bytes::new()).await {
                Ok(mut messages) => {
                    if std::mem::take(&mut has_missed_news) {
                        emit(&wire::notification(Notice::TOOLS_CHANGED, &Json::Null));
                    }
                    while let Ok(Some(message)) = messages.next().await {
                        self.pass_on(message);
                    }
                    // A stream ends with the last token. If it ends sooner, the gate may come back changed.
                    has_missed_news = self.gate.client.holds_fresh_token();
                }
                Err(error) if !std::mem::replace(&mut has_missed_news, true) => tracing::warn!("{error}"),
                Err(_) => {}
            }
            backoff.after(started).await;
        }
    }
}
