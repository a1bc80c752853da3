//! `/mcp` and `/mcp/NAME`: Streamable HTTP, in both eras.

use std::time::Duration;

use axum::{
    extract::Request,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, HeaderValue, Method, StatusCode, header, request::Parts};
use tokio_util::sync::CancellationToken;

use super::{
    Rejection, admit, body, receive, reject,
    underway::{Heard, Underway},
};
use crate::{
    gate::GateRef,
    listener::Arrival,
    mcp::{
        Visit,
        account::REQUEST_COST,
        message::{self, Client},
        presence::SessionState,
    },
    protocol::{Asks, Revision, SESSION_HEADER, VERSION_HEADER},
    secret::{base64, random_id, sha256},
    wire::{self, code},
};

/// An answer that takes longer than this is sent as a stream, which can be kept alive.
const QUICK_ANSWER: Duration = Duration::from_millis(500);

pub async fn endpoint(gate: GateRef, arrival: Arrival, request: Request) -> Response {
    let name = request
        .uri()
        .path()
        .strip_prefix("/mcp/")
        .map(|name| name.trim_end_matches('/'))
        .filter(|name| !name.is_empty())
        .map(String::from);
    admit(gate, arrival, name.as_deref(), request, serve).await
}

async fn serve(mut visit: Visit, head: Parts, body: Bytes) -> Result<Response, Rejection> {
    let named = head
        .headers
        .get(VERSION_HEADER)
        .map(|name| name.to_str().ok().and_then(Revision::parse).filter(|revision| !revision.is_modern()));
    let claims_modern = named == Some(None);
    visit.client = Client::legacy(named.flatten().unwrap_or(visit.client.revision), Asks::NONE);
    if let Some(id) = head.headers.get(SESSION_HEADER).filter(|_| !claims_modern) {
        visit
            .resume(id)
            .ok_or_else(|| reject(StatusCode::NOT_FOUND, "there is no such session; initialize again"))?;
    }
    match head.method {
        Method::POST => match receive(&visit, &head.headers, &body, claims_modern)? {
            Some(request) => {
                let (takes_stream, mirrored) =
                    (takes_stream(&request, &head.headers), request.client.map(|_| head.headers));
                // They are parts of the connection's buffer, which can then be used again.
                drop((head.uri, body));
                Ok(respond(visit, request, takes_stream, mirrored).await)
            }
            None => Ok(StatusCode::ACCEPTED.into_response()),
        },
        Method::GET if !claims_modern => Ok(notifications(visit)),
        Method::DELETE if !visit.session.is_empty() => {
            visit.cancel(None);
            visit
                .presence
                .sessions
                .insert(&visit.session, SessionState { has_ended: true, ..SessionState::default() });
            Ok(StatusCode::NO_CONTENT.into_response())
        }
        _ => Ok((StatusCode::METHOD_NOT_ALLOWED, [(header::ALLOW, "GET, POST")]).into_response()),
    }
}

/// A session grants nothing. Its id says whose it is and what its client can do, so it outlives a restart.
fn session_id(agent: &str, facts: &str) -> String {
    format!("{facts}.{}", base64(&sha256([agent, facts].concat())[..12]))
}

impl Visit {
    fn resume(&mut self, id: &HeaderValue) -> Option<()> {
        let (facts, _) = id.to_str().ok()?.split_once('.').filter(|(facts, _)| facts.len() < 64)?;
        self.session = Some(session_id(self.agent_id(), facts)).filter(|own| own == id)?;
        let digit = |index: usize| facts.as_bytes().get(index)?.checked_sub(b'0');
        let revision = Revision::ALL.get(usize::from(digit(0)?)).filter(|revision| !revision.is_modern())?;
        let (has_ended, changed) = self
            .presence
            .sessions
            .read(&self.session, |state| (state.has_ended, state.client))
            .unwrap_or_default();
        self.client = changed.unwrap_or(Client::legacy(*revision, Asks(digit(1)?)));
        (!has_ended).then_some(())
    }
}

/// The stream of what belongs to no request. A session's new stream replaces its old one, which a tunnel
/// may have dropped without a word.
fn notifications(visit: Visit) -> Response {
    let (notices, replaced) = (visit.gate.notices.subscribe(), CancellationToken::new());
    if !visit.session.is_empty() {
        visit
            .presence
            .sessions
            .change(&visit.session, |state| state.stream = Some(replaced.clone().drop_guard()));
    }
    body::message_stream(stream::unfold((visit, notices, replaced), |(visit, mut notices, replaced)| async {
        let message = tokio::select! {
            biased;
            _ = visit.gate.identity.taken_back(&visit.caller) => None,
            () = visit.lapse() => None,
            () = replaced.cancelled() => None,
            message = visit.next_for_session(&mut notices) => Some(message),
        };
        Some((message?, (visit, notices, replaced)))
    }))
}

fn takes_stream(request: &message::Request, headers: &HeaderMap) -> bool {
    let accepts_events = headers
        .get_all(header::ACCEPT)
        .iter()
        .any(|types| types.to_str().is_ok_and(|types| types.contains("text/event-stream")));
    accepts_events || matches!(request.method, message::Method::Listen(_))
}

/// `mirrored` has a modern request's headers.
async fn respond(
    mut visit: Visit,
    request: message::Request,
    takes_stream: bool,
    mirrored: Option<HeaderMap>,
) -> Response {
    let mut new_session = None;
    if let message::Method::Initialize(client) = request.method {
        visit.client = client;
        new_session = session_id(
            visit.agent_id(),
            &format!("{}{}{}", client.revision as u8, client.asks.0, random_id()),
        )
        .parse()
        .ok();
    }
    if let Some(client) = request.client {
        (visit.client, visit.mirrored) = (client, mirrored);
    }
    let is_modern = visit.client.revision.is_modern();
    let mut underway = Underway::start(visit, request, takes_stream);
    let mut response = match tokio::time::timeout(QUICK_ANSWER, underway.next()).await {
        Ok(Some(Heard::Response(Ok(result)))) if result.len() >= REQUEST_COST => {
            body::json_in_parts(wire::response_around(&underway.id, underway.account.until_read(result)))
        }
        Ok(Some(Heard::Response(outcome))) => {
            let mut response = body::json(wire::response(&underway.id, &outcome));
            *response.status_mut() = match outcome.err().map(|error| error.code).filter(|_| is_modern) {
                Some(code::METHOD_NOT_FOUND) => StatusCode::NOT_FOUND,
                Some(code::HEADER_MISMATCH | code::MISSING_CAPABILITY) => StatusCode::BAD_REQUEST,
                _ => StatusCode::OK,
            };
            response
        }
        first => {
            let messages = stream::iter(first.ok().flatten().map(|heard| underway.message(heard)))
                .chain(underway.into_stream());
            if takes_stream { body::message_stream(messages) } else { body::padded_json(messages) }
        }
    };
    response.headers_mut().extend(new_session.map(|id: HeaderValue| (SESSION_HEADER, id)));
    response
}
