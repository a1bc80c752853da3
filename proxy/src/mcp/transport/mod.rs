//! How clients reach the gate over HTTP, and what the two transports have in common.

mod body;
pub mod legacy;
pub mod streamable;
mod underway;

use axum::{
    extract::Request,
    response::{IntoResponse, Response},
};
use breakgate_policy::Json;
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, StatusCode, header, request::Parts};

use super::{
    Visit,
    account::{MOST_HELD, REQUEST_COST, VALUE_COST},
    message::{self, Envelope, Malformed, Message},
};
use crate::{
    audit::Event,
    gate::GateRef,
    identity::{NONCE_HEADER, Rejected, Scheme, credentials},
    listener::{Arrival, read_body},
    wire::{self, RpcError, code},
};

pub const LARGEST_MESSAGE: usize = 4 << 20;
const BODY_TIME: std::time::Duration = std::time::Duration::from_secs(60);

struct Rejection(StatusCode, Box<Malformed>);

fn reject(status: StatusCode, cause: impl Into<String>) -> Rejection {
    Rejection(
        status,
        Box::new(Malformed {
            id: Json::Null,
            error: RpcError::new(code::INVALID_REQUEST, cause),
            is_modern: false,
        }),
    )
}

fn over_budget() -> Rejection {
    let most = MOST_HELD >> 20;
    let cause =
        format!("this agent has {most} MiB of requests, streams and unread replies; read or close some");
    reject(StatusCode::TOO_MANY_REQUESTS, cause)
}

/// Identity first, then the transport's own work. Host and Origin have been checked.
async fn admit(
    gate: GateRef,
    arrival: Arrival,
    name: Option<&str>,
    request: Request,
    serve: impl AsyncFnOnce(Visit, Parts, Bytes) -> Result<Response, Rejection>,
) -> Response {
    let used_dpop = matches!(credentials(request.headers()), Ok((Scheme::Dpop, _)));
    let nonce = used_dpop.then(|| gate.identity.nonces.header_value());
    let caller = gate.identity.authenticate(&request, &arrival, name, &gate.urls);
    let (head, body) = request.into_parts();
    let refuse = |rejected: Rejected| {
        gate.audit.rejected(Event::Request, &rejected, arrival.peer);
        rejected.refusal.at_resource(&arrival.url, head.uri.path(), used_dpop)
    };
    let mut response = match caller {
        Ok(caller) => {
            arrival.note_agent(&caller.agent);
            let presence = gate.presences.of(&caller.agent);
            let held = presence.account.hold(0);
            let body = match held.add(REQUEST_COST) {
                true => read_body(body, LARGEST_MESSAGE, BODY_TIME, |size| held.add(size)).await,
                false => Err(StatusCode::TOO_MANY_REQUESTS),
            };
            match body {
                Ok(body) if let Err(refusal) = caller.body.check(&body) => {
                    refuse(Rejected { refusal, agent: Some(caller.agent) })
                }
                body => {
                    let (agent, visit) =
                        (caller.agent.clone(), Visit::new(gate.clone(), caller, presence, held, name));
                    let served = match body {
                        // The same for a name that the agent is kept from as for one that there is not.
                        _ if name.is_some_and(|name| !visit.reaches(name)) => Err(reject(
                            StatusCode::NOT_FOUND,
                            "no debugger of that name is open to this agent; the URL for all is /mcp",
                        )),
                        Ok(body) => serve(visit, head, body).await,
                        Err(status @ StatusCode::PAYLOAD_TOO_LARGE) => Err(reject(
                            status,
                            format!("a message can be {} MiB at most", LARGEST_MESSAGE >> 20),
                        )),
                        Err(StatusCode::TOO_MANY_REQUESTS) => Err(over_budget()),
                        Err(status) => Err(reject(
                            status,
                            format!("the body did not arrive whole within {} s", BODY_TIME.as_secs()),
                        )),
                    };
                    served.unwrap_or_else(|Rejection(status, malformed)| {
                        gate.audit.malformed(&agent, &malformed.error.message);
                        (status, body::json(wire::response(&malformed.id, &Err(malformed.error))))
                            .into_response()
                    })
                }
            }
        }
        Err(rejected) => refuse(rejected),
    };
    response.headers_mut().extend(nonce.map(|nonce| (NONCE_HEADER, nonce)));
    response
}

/// Reads a posted message. What is no request is dealt with here, and gives `None`.
fn receive(
    visit: &Visit,
    headers: &HeaderMap,
    body: &[u8],
    claims_modern: bool,
) -> Result<Option<message::Request>, Rejection> {
    check_body_headers(headers)?;
    let message = message::parse(
        body,
        &Envelope { claims_modern, check_mirrored: &|mirrored| mirrored.check(headers) },
    );
    let message = message.map_err(|malformed| {
        let status = match (malformed.error.code, malformed.is_modern) {
            (code::METHOD_NOT_FOUND, _) if malformed.id == Json::Null => StatusCode::BAD_REQUEST,
            (code::METHOD_NOT_FOUND, true) => StatusCode::NOT_FOUND,
            // A legacy client takes any 4xx for a broken transport, and this request was sound.
            (code::METHOD_NOT_FOUND, false) => StatusCode::OK,
            _ => StatusCode::BAD_REQUEST,
        };
        Rejection(status, Box::new(malformed))
    })?;
    match message {
        Message::Request(request) if !visit.held.add(request.values * VALUE_COST) => {
            return Err(over_budget());
        }
        Message::Request(request) => return Ok(Some(request)),
        Message::Cancel(id) => visit.cancel(Some(&id)),
        Message::Answer { id, outcome } => {
            if let Some(asker) = id.as_str().and_then(|id| visit.presence.questions.lock().remove(id)) {
                let _ = asker.send(outcome);
            }
        }
        Message::Other => {}
    }
    Ok(None)
}

fn check_body_headers(headers: &HeaderMap) -> Result<(), Rejection> {
    let unsupported = |cause| Err(reject(StatusCode::UNSUPPORTED_MEDIA_TYPE, cause));
    let codings =
        headers.get_all(header::CONTENT_ENCODING).iter().chain(headers.get_all(header::TRANSFER_ENCODING));
    if codings
        .map(HeaderValue::as_bytes)
        .any(|coding| !coding.eq_ignore_ascii_case(b"identity") && !coding.eq_ignore_ascii_case(b"chunked"))
    {
        return unsupported("a compressed body is not accepted; send it without Content-Encoding");
    }
    let mut parts = headers
        .get(header::CONTENT_TYPE)
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default()
        .split(';');
    if !parts.next().is_some_and(|media_type| media_type.trim().eq_ignore_ascii_case("application/json")) {
        return unsupported("Content-Type must be application/json");
    }
    let mut charsets = parts
        .filter_map(|part| part.split_once('='))
        .filter(|(name, _)| name.trim().eq_ignore_ascii_case("charset"));
    if charsets.any(|(_, charset)| !charset.trim_matches([' ', '"']).eq_ignore_ascii_case("utf-8")) {
        return unsupported("the charset must be UTF-8");
    }
    Ok(())
}
