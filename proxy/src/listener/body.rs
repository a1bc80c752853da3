//! Reading a request's body, within limits of size and time.

use std::time::Duration;

use axum::body::Body;
use bytes::{Bytes, BytesMut};
use http::StatusCode;
use http_body_util::BodyExt;
use hyper::body::Body as _;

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
    tokio::time::timeout(time, read).await.unwrap_or(Err(StatusCode::REQUEST_TIMEOUT))
}
