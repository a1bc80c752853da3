//! A request that is being answered: what its client hears meanwhile, and then its response.

use std::{pin::Pin, sync::Arc};

use breakgate_policy::Json;
use bytes::Bytes;
use futures_util::{Stream, stream};
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    mcp::{Visit, account::Account, message::Request, presence::RequestKey},
    wire::{self, Outcome, RpcError, code},
};

const MOST_UNREAD_EVENTS: usize = 256;

pub enum Heard {
    Event(Bytes),
    Response(Outcome),
}

pub struct Underway {
    /// `None` once it has been given.
    answer: Option<Pin<Box<dyn Future<Output = Outcome> + Send>>>,
    events: mpsc::Receiver<Bytes>,
    /// In the modern revision, hanging up cancels. Before it, a lost connection is no cancellation, and a
    /// debugger that is stopped mid-command is in no known state.
    ends_with_connection: bool,
    pub id: Json,
    pub account: Arc<Account>,
}

impl Underway {
    pub fn start(mut visit: Visit, request: Request, takes_stream: bool) -> Self {
        let Request { id, method, carried, .. } = request;
        let (sink, events) = mpsc::channel(MOST_UNREAD_EVENTS);
        (visit.sink, visit.line) = (takes_stream.then(|| sink.clone()), Some(sink));
        let ends_with_connection = visit.client.revision.is_modern();
        let (own_id, account) = (id.clone(), visit.presence.account.clone());
        let answer = async move {
            match visit.presence.begin(RequestKey { session: visit.session.clone(), id: id.clone() }) {
                Ok(cancelled) => tokio::select! {
                    biased;
                    refusal = visit.gate.identity.taken_back(&visit.caller) => Err(RpcError::new(code::REFUSED, refusal.to_string())),
                    cause = cancellation(cancelled, ends_with_connection) => Err(RpcError::new(code::CANCELLED, cause)),
                    outcome = visit.answer(&id, method, &carried) => outcome,
                },
                Err(too_many) => Err(RpcError::new(code::REFUSED, too_many)),
            }
        };
        Self { answer: Some(Box::pin(answer)), events, ends_with_connection, id: own_id, account }
    }

    pub fn message(&self, heard: Heard) -> Bytes {
        match heard {
            Heard::Event(event) => event,
            Heard::Response(outcome) => self.account.until_read(wire::response(&self.id, &outcome)),
        }
    }

    pub async fn next(&mut self) -> Option<Heard> {
        let answer = self.answer.as_mut()?;
        let answer = tokio::select! {
            biased;
            Some(event) = self.events.recv() => return Some(Heard::Event(event)),
            answer = answer => answer,
        };
        // What came just before the response still goes first.
        if let Ok(event) = self.events.try_recv() {
            self.answer = Some(Box::pin(std::future::ready(answer)));
            return Some(Heard::Event(event));
        }
        self.answer = None;
        Some(Heard::Response(answer))
    }

    /// The request goes on in a task of its own. Otherwise a client could stop reading, and so choose the moment
    /// at which an approved call runs.
    pub fn into_stream(mut self) -> impl Stream<Item = Bytes> {
        if let Some(answer) = self.answer.take() {
            let account = self.account.clone();
            let task = AbortOnDropHandle::new(tokio::spawn(async move {
                answer.await.map(|result| account.until_read(result))
            }));
            let failed = || Err(RpcError::new(code::INTERNAL_ERROR, "the gate failed"));
            self.answer = Some(Box::pin(async move { task.await.unwrap_or_else(|_| failed()) }));
        }
        stream::unfold(self, |mut underway| async {
            let heard = underway.next().await?;
            Some((underway.message(heard), underway))
        })
    }
}

async fn cancellation(cancelled: oneshot::Receiver<()>, is_modern: bool) -> &'static str {
    match cancelled.await {
        Err(_) => "the gate is stopping; the request may have run",
        // A modern client has no session to keep its ids apart from its other windows'.
        Ok(()) if is_modern => std::future::pending().await,
        Ok(()) => "the request was cancelled",
    }
}

impl Drop for Underway {
    fn drop(&mut self) {
        if let Some(answer) = self.answer.take().filter(|_| !self.ends_with_connection)
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(answer);
        }
    }
}
