//! Takes what an upstream sends, over any transport, to whoever it is for.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use breakgate_policy::Json;
use bytes::Bytes;
use memchr::memmem;
use parking_lot::Mutex;
use tokio::sync::{Notify, broadcast, mpsc, oneshot};

use super::Failure;
use crate::{
    protocol::{Asks, Level},
    secret::random_id,
    wire::{self, Outcome, PeerMessage, RpcError, code},
};

/// Something that belongs to no request, for agents with an open stream.
#[derive(Clone)]
pub struct Notice {
    /// The enrolment that it is for, or `None` for all.
    pub agent: Option<String>,
    /// `None` if it is the gate's own.
    pub upstream: Option<String>,
    pub method: &'static str,
    pub params: Json,
}

impl Notice {
    pub const TOOLS_CHANGED: &str = "notifications/tools/list_changed";
    pub const RESOURCES_CHANGED: &str = "notifications/resources/list_changed";
    pub const PROMPTS_CHANGED: &str = "notifications/prompts/list_changed";
    pub const RESOURCE_UPDATED: &str = "notifications/resources/updated";
    pub const LOG: &str = "notifications/message";
    pub const LEGACY_TASK: &str = "notifications/tasks/status";
    pub const MODERN_TASK: &str = "notifications/tasks";
    /// All that is ever passed on, besides progress.
    pub const METHODS: [&str; 7] = [
        Self::TOOLS_CHANGED,
        Self::RESOURCES_CHANGED,
        Self::PROMPTS_CHANGED,
        Self::RESOURCE_UPDATED,
        Self::LOG,
        Self::LEGACY_TASK,
        Self::MODERN_TASK,
    ];

    pub fn for_all(method: &'static str) -> Self {
        Self { agent: None, upstream: None, method, params: Json::Null }
    }
}

/// The questions that wait for one agent's answer, by the ids that the gate gave them.
pub type Questions = Mutex<HashMap<String, oneshot::Sender<Outcome>>>;
const MOST_QUESTIONS: usize = 64;

/// What the client of a request wants to hear while it waits, and the way to it.
#[derive(Clone)]
pub struct Watch {
    pub sink: mpsc::Sender<Bytes>,
    pub progress_token: Option<Json>,
    pub log_level: Option<Level>,
    pub asks: Asks,
    pub questions: Arc<Questions>,
}

/// The requests whose responses come apart from the sending.
#[derive(Default)]
pub struct Waiting(HashMap<u64, oneshot::Sender<Result<Outcome, Failure>>>);

impl Waiting {
    pub fn fail(self, cause: &str) {
        self.0.into_values().for_each(|waiter| drop(waiter.send(Err(Failure::Lost(cause.into())))));
    }
}

pub struct Inbox {
    pub upstream: String,
    is_gate: bool,
    notices: broadcast::Sender<Notice>,
    /// Set when the upstream says that its tools have changed.
    tools_are_stale: Arc<AtomicBool>,
    /// Takes our answers to the upstream's requests.
    outbox: mpsc::Sender<Bytes>,
    /// The enrolment that has the session to itself. Empty for a hub's own session, of which agents hear only
    /// that a list has changed.
    pub owner: OnceLock<String>,
    /// `None` once no response can come any more.
    waiting: Mutex<Option<Waiting>>,
    /// By the id of our request, which is also the progress token that the upstream was given.
    watches: Mutex<BTreeMap<u64, Watch>>,
    /// A modern upstream has begun to listen.
    pub acknowledged: Notify,
}

impl Inbox {
    pub fn new(
        upstream: &str,
        is_gate: bool,
        notices: broadcast::Sender<Notice>,
        tools_are_stale: Arc<AtomicBool>,
    ) -> (Arc<Self>, mpsc::Receiver<Bytes>) {
        let (outbox, answers) = mpsc::channel(MOST_QUESTIONS);
        let inbox = Self {
            upstream: upstream.to_owned(),
            is_gate,
            notices,
            tools_are_stale,
            outbox,
            owner: OnceLock::new(),
            waiting: Mutex::new(Some(Waiting::default())),
            watches: Mutex::default(),
            acknowledged: Notify::new(),
        };
        (Arc::new(inbox), answers)
    }

    pub fn is_open(&self) -> bool {
        self.waiting.lock().is_some()
    }

    pub fn close(&self) -> Waiting {
        self.waiting.lock().take().unwrap_or_default()
    }

    pub fn take_waiting(&self) -> Waiting {
        self.waiting.lock().as_mut().map(std::mem::take).unwrap_or_default()
    }

    pub fn await_response(&self, id: u64) -> Result<oneshot::Receiver<Result<Outcome, Failure>>, Failure> {
        let (sender, response) = oneshot::channel();
        self.waiting.lock().as_mut().ok_or(Failure::SessionGone)?.0.insert(id, sender);
        Ok(response)
    }

    pub fn watch(&self, id: u64, watch: Watch) {
        self.watches.lock().insert(id, watch);
    }

    pub fn forget(&self, id: u64) {
        self.watches.lock().remove(&id);
        self.waiting.lock().as_mut().map(|waiting| waiting.0.remove(&id));
    }

    /// For a stream that many requests share, which a broken message must not end.
    pub async fn receive_text(&self, text: &Bytes) {
        match read_tolerantly(text) {
            Ok(message) => self.receive(message, None).await,
            Err(cause) => {
                // Servers print banners, and their targets' output, among their messages.
                tracing::debug!("{} sent what is no JSON-RPC: {cause}", self.upstream);
                // If it was meant as a response, its caller must not wait for another.
                let broken = Failure::Lost(format!("its reply is not valid JSON ({cause})"));
                self.answer(apparent_id(text), Err(broken));
            }
        }
    }

    /// `related` is the request on whose own stream the message came.
    pub async fn receive(&self, message: PeerMessage, related: Option<u64>) {
        match message {
            PeerMessage::Response { id, outcome } => {
                self.answer(id.as_integer().and_then(|id| u64::try_from(id).ok()), Ok(outcome))
            }
            PeerMessage::Request { id, method, .. } if method == "ping" => {
                drop(self.outbox.try_send(wire::response(&id, &Ok("{}".into()))))
            }
            PeerMessage::Request { id, method, params } => self.asked(id, &method, &params, related),
            PeerMessage::Notification { method, params } => {
                self.notified(&method, params, related);
                // Listeners get their turn, so that a burst overflows no queue.
                tokio::task::yield_now().await;
            }
        }
    }

    fn answer(&self, id: Option<u64>, answer: Result<Outcome, Failure>) {
        if let Some(waiter) = id.and_then(|id| self.waiting.lock().as_mut()?.0.remove(&id)) {
            let _ = waiter.send(answer);
        }
    }

    /// The client that a message is for. One that names no request goes to the newest that wants it, and only
    /// if all requests here are one agent's.
    fn watcher(&self, related: Option<u64>, wants: impl Fn(&Watch) -> bool) -> Option<Watch> {
        let watches = self.watches.lock();
        match related {
            Some(id) => watches.get(&id).filter(|watch| wants(watch)).cloned(),
            None => self.owner.get().and_then(|_| watches.values().rev().find(|watch| wants(watch)).cloned()),
        }
    }

    fn asked(&self, id: Json, method: &str, params: &Json, related: Option<u64>) {
        let (sender, answer) = oneshot::channel();
        let asked = self.watcher(related, |watch| watch.asks.admit(method, Some(params))).filter(|watch| {
            let (ours, mut questions) = (random_id(), watch.questions.lock());
            questions.retain(|_, sender| !sender.is_closed());
            let question = wire::request(&ours.as_str().into(), method, |out| params.write(out));
            questions.len() < MOST_QUESTIONS
                && watch.sink.try_send(question).is_ok()
                && questions.insert(ours, sender).is_none()
        });
        let refusal =
            || Err(RpcError::new(code::METHOD_NOT_FOUND, "the gate passes this request to no client"));
        // With no task, so that a server that asks and never reads ties up nothing.
        let Some(asked) = asked else { return drop(self.outbox.try_send(wire::response(&id, &refusal()))) };
        let outbox = self.outbox.clone();
        tokio::spawn(async move {
            let answer = tokio::select! { answer = answer => answer.ok(), () = asked.sink.closed() => None };
            outbox.try_send(wire::response(&id, &answer.unwrap_or_else(refusal)))
        });
    }

    /// A slow reader loses some progress and logs, and holds up nobody.
    fn notified(&self, method: &str, mut params: Json, related: Option<u64>) -> Option<()> {
        // It may hold the id of the gate's own subscription.
        params.take("_meta");
        if self.is_gate && method == Notice::LOG {
            // So that one VM's event can't pass for another's.
            let own =
                params.get("logger").and_then(Json::as_str).map(|own| format!("/{own}")).unwrap_or_default();
            params.set("logger", format!("{}{own}", self.upstream).into());
        }
        match method {
            "notifications/progress" => {
                let id = u64::try_from(params.get("progressToken")?.as_integer()?)
                    .ok()
                    .filter(|id| related.is_none_or(|own| own == *id))?;
                let watch = self.watcher(Some(id), |_| true)?;
                params.set("progressToken", watch.progress_token?);
                return watch.sink.try_send(wire::notification(method, &params)).ok();
            }
            "notifications/subscriptions/acknowledged" => self.acknowledged.notify_waiters(),
            Notice::LOG => match self.watcher(related, |watch| watch.log_level.is_some()) {
                Some(watch) => {
                    return watch
                        .log_level?
                        .admits(&params)
                        .then(|| watch.sink.try_send(wire::notification(method, &params)).ok())?;
                }
                None if related.is_some() => return None,
                None => {}
            },
            Notice::TOOLS_CHANGED => self.tools_are_stale.store(true, Relaxed),
            _ => {}
        }
        let method = Notice::METHODS.into_iter().find(|known| *known == method)?;
        let agent = self.owner.get().filter(|owner| !(owner.is_empty() && method.ends_with("/list_changed")));
        let notice = Notice { agent: agent.cloned(), upstream: Some(self.upstream.clone()), method, params };
        self.notices.send(notice).ok().map(drop)
    }
}

/// What a server or its target prints without a line break ends up in front of the next message.
fn read_tolerantly(line: &Bytes) -> Result<PeerMessage, String> {
    PeerMessage::parse(line).or_else(|cause| {
        let start = memmem::find(line, br#"{"jsonrpc""#).or_else(|| memmem::find(line, br#"{""#));
        PeerMessage::parse(&line.slice(start.ok_or(cause)?..))
    })
}

/// The id in what can't be parsed.
fn apparent_id(line: &[u8]) -> Option<u64> {
    const KEY: &[u8] = br#""id":"#;
    let after_key = line[memmem::find(line, KEY)? + KEY.len()..].trim_ascii_start();
    std::str::from_utf8(after_key.split(|byte| !byte.is_ascii_digit()).next()?).ok()?.parse().ok()
}
