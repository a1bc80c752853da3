//! Reading a request's body, within limits of size and time.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use axum::body::Body;
use bytes::{Bytes, BytesMut};
use futures_util::FutureExt;
use http::StatusCode;
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body as _, Frame, Incoming, SizeHint};

/// How much of a refused request's body is still taken, and for how long.
const LARGEST_REST: usize = 64 << 10;
const REST_TIME: Duration = Duration::from_secs(1);

/// A body that is read to its end even if its request is refused first. Otherwise an HTTP/1.1 connection closes
/// unannounced, and an HTTP/2 stream is reset, which curl reports in place of the refusal.
pub(super) struct Drained(pub Option<Incoming>);

impl hyper::body::Body for Drained {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, hyper::Error>>> {
        self.0.as_mut().map_or(Poll::Ready(None), |body| Pin::new(body).poll_frame(context))
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(Incoming::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.0.as_ref().map(Incoming::size_hint).unwrap_or_default()
    }
}

impl Drop for Drained {
    fn drop(&mut self) {
        if let Some(body) = self.0.take().filter(|body| !body.is_end_stream())
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let mut rest = Limited::new(body, LARGEST_REST);
            let drain = async move { while let Some(Ok(_)) = rest.frame().await {} };
            runtime.spawn(tokio::time::timeout(REST_TIME, drain));
        }
    }
}

/// `has_room` is asked about each part as it comes.
pub async fn read_body(
    mut body: Body,
    limit: usize,
    time: Duration,
    mut has_room: impl FnMut(usize) -> bool,
) -> Result<Bytes, StatusCode> {
    if body.size_hint().lower() > limit as u64 {
        return Err(StatusCode::PAYLOAD_TOO_LARGE);
    }
    let read = async {
        let mut whole = BytesMut::new();
        while !body.is_end_stream()
            && let Some(frame) = body.frame().await
        {
            let part = frame.map_err(|_| StatusCode::BAD_REQUEST)?.into_data().unwrap_or_default();
            if whole.len() + part.len() > limit {
                return Err(StatusCode::PAYLOAD_TOO_LARGE);
            }
            if !has_room(part.len()) {
                return Err(StatusCode::TOO_MANY_REQUESTS);
            }
            if whole.is_empty() && body.is_end_stream() {
                return Ok(part);
            }
            whole.extend_from_slice(&part);
        }
        Ok(whole.freeze())
    };
    let mut read = std::pin::pin!(read);
    // Most bodies come with their head, and need no timer.
    if let Some(whole) = read.as_mut().now_or_never() {
        return whole;
    }
    tokio::time::timeout(time, read).await.unwrap_or(Err(StatusCode::REQUEST_TIMEOUT))
}
