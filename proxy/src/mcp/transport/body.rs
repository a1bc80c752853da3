//! Response bodies.

use std::{
    convert::Infallible,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http::{HeaderValue, header};
use hyper::body::{Frame, SizeHint};

use crate::mcp::account::REQUEST_COST;

/// Tunnels drop a stream that is silent for long, and some hold the headers until the body starts.
const KEEP_ALIVE_PERIOD: Duration = Duration::from_secs(15);

pub fn json(body: impl Into<Body>) -> Response {
    let mut response = Response::new(body.into());
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

/// A body of known length whose parts are sent as they are.
struct Parts(std::array::IntoIter<Bytes, 3>);

impl hyper::body::Body for Parts {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready(self.0.next().map(|part| Ok(Frame::data(part))))
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.0.as_slice().iter().map(|part| part.len() as u64).sum())
    }
}

pub fn json_in_parts(parts: [Bytes; 3]) -> Response {
    json(Body::new(Parts(parts.into_iter())))
}

pub fn event(name: &str, data: &[u8]) -> Bytes {
    [b"event: ", name.as_bytes(), b"\ndata: ", data, b"\n\n"].concat().into()
}

/// A large message stays the bytes that it is, which count against its agent until they are sent.
pub fn as_event(message: Bytes) -> impl Stream<Item = Bytes> {
    stream::iter(match message.len() {
        0..REQUEST_COST => vec![event("message", &message)],
        _ => vec!["event: message\ndata: ".into(), message, "\n\n".into()],
    })
}

pub fn event_stream(events: impl Stream<Item = Bytes> + Send + 'static) -> Response {
    kept_alive("text/event-stream", ": keep-alive\n\n", events)
}

pub fn message_stream(messages: impl Stream<Item = Bytes> + Send + 'static) -> Response {
    event_stream(messages.flat_map(as_event))
}

/// For a client that takes no events. White space before a JSON value is no part of it.
pub fn padded_json(response: impl Stream<Item = Bytes> + Send + 'static) -> Response {
    kept_alive("application/json", " ", response)
}

fn kept_alive(
    media_type: &'static str,
    filler: &'static str,
    chunks: impl Stream<Item = Bytes> + Send + 'static,
) -> Response {
    let chunks = stream::unfold(Box::pin(chunks), move |mut chunks| async move {
        let chunk = tokio::time::timeout(KEEP_ALIVE_PERIOD, chunks.next())
            .await
            .unwrap_or_else(|_| Some(filler.into()))?;
        Some((chunk, chunks))
    });
    let headers = [
        (header::CONTENT_TYPE, media_type),
        (header::CACHE_CONTROL, "no-store"),
        (header::HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    (headers, Body::from_stream(stream::iter([filler.into()]).chain(chunks).map(Ok::<_, Infallible>)))
        .into_response()
}
