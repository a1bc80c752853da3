//! `/sse` and `/messages`: the HTTP+SSE transport of 2024, with one stream for all that the server says.

use axum::{
    Extension,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{StatusCode, request::Parts};
use tokio::sync::mpsc;

use super::{Rejection, admit, body, receive, reject, underway::Underway};
use crate::{
    gate::GateRef,
    listener::Arrival,
    mcp::{Visit, message::Method, presence::SessionState},
    secret::random_id,
    wire,
};

pub async fn open(
    State(gate): State<GateRef>,
    Extension(arrival): Extension<Arrival>,
    request: Request,
) -> Response {
    admit(gate, arrival, None, request, async |visit, _, _| Ok(start_session(visit))).await
}

pub async fn post(
    State(gate): State<GateRef>,
    Extension(arrival): Extension<Arrival>,
    request: Request,
) -> Response {
    admit(gate, arrival, None, request, deliver).await
}

/// The stream is the session, so it stays while the client is between two tokens. Nothing new is sent then:
/// answers need a request, and notifications a live token.
fn start_session(mut visit: Visit) -> Response {
    let ((mailbox, answers), notices) = (mpsc::channel(64), visit.gate.notices.subscribe());
    visit.session = random_id();
    visit
        .presence
        .sessions
        .insert(&visit.session, SessionState { mailbox: Some(mailbox), ..SessionState::default() });
    let endpoint = body::event("endpoint", format!("/messages?session={}", visit.session).as_bytes());
    let messages = stream::unfold((visit, answers, notices), |(visit, mut answers, mut notices)| async {
        let message = tokio::select! {
            biased;
            _ = visit.gate.identity.taken_back(&visit.caller) => None,
            answer = answers.recv() => answer.map(|(message, _)| message),
            () = visit.gate.stopping.cancelled() => {
                // Each request under way has a sender of its own, so the stream ends with the last answer.
                visit.presence.sessions.change(&visit.session, |state| state.mailbox = None);
                answers.recv().await.map(|(message, _)| message)
            }
            message = visit.next_for_session(&mut notices) => Some(message),
        };
        Some((message?, (visit, answers, notices)))
    });
    body::event_stream(stream::iter([endpoint]).chain(messages.flat_map(body::as_event)))
}

async fn deliver(mut visit: Visit, head: Parts, body: Bytes) -> Result<Response, Rejection> {
    visit.session =
        head.uri.query().and_then(|query| query.strip_prefix("session=")).unwrap_or_default().to_owned();
    let (mailbox, client) = visit
        .presence
        .sessions
        .read(&visit.session, |state| (state.mailbox.clone(), state.client))
        .unwrap_or_default();
    let mailbox = mailbox
        .filter(|mailbox| !mailbox.is_closed())
        .ok_or_else(|| reject(StatusCode::NOT_FOUND, "there is no such session; open /sse again"))?;
    visit.client = client.unwrap_or(visit.client);
    let request = match receive(&visit, &head.headers, &body, false) {
        // Its client looks for the answer on the stream.
        Err(Rejection(StatusCode::OK, unknown)) => {
            let _ = mailbox.try_send((wire::response(&unknown.id, &Err(unknown.error)), visit.held.clone()));
            None
        }
        received => received?,
    };
    if let Some(request) = request {
        if request.client.is_some() {
            return Err(reject(
                StatusCode::BAD_REQUEST,
                "this transport is for revisions up to 2025-11-25; use /mcp",
            ));
        }
        if let Method::Initialize(client) = request.method {
            visit.client = client;
            visit.presence.sessions.change(&visit.session, |state| state.client = Some(client));
        }
        let held = visit.held.clone();
        let messages = Underway::start(visit, request, true).into_stream();
        tokio::spawn(async move {
            let mut messages = std::pin::pin!(messages.take_until(mailbox.closed()));
            while let Some(message) = messages.next().await
                && mailbox.send((message, held.clone())).await.is_ok()
            {}
        });
    }
    Ok(StatusCode::ACCEPTED.into_response())
}
