//! MCP over HTTP to an upstream: Streamable HTTP, and the legacy transport with one stream for all
//! answers. Headers are built from nothing, and no client has a say in the URL.

use std::sync::{Arc, OnceLock};

use breakgate_policy::{Json, Profile};
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};

use super::{Failure, inbox::Inbox, loopback::Loopback, route::Route};
use crate::{
    config::TokenSource,
    protocol::{SESSION_HEADER, VERSION_HEADER},
    wire::{LARGEST_REPLY, Messages, Outcome, PeerMessage, Pool, Repeatable, Reply},
};

/// A message on its way to an upstream.
pub struct Outgoing<'a> {
    pub body: Bytes,
    /// What the modern revision repeats outside the body.
    pub headers: HeaderMap,
    pub repeatable: Repeatable,
    pub profile: Option<&'a Profile>,
}

impl<'a> Outgoing<'a> {
    pub fn harmless(body: Bytes, profile: Option<&'a Profile>) -> Self {
        Self { body, headers: HeaderMap::new(), repeatable: Repeatable::Yes, profile }
    }
}

/// One MCP session over HTTP.
pub struct HttpLink {
    route: Route,
    /// The path that a legacy stream named for posting to. Responses then come on that stream.
    pub mailbox: Option<String>,
    pub session_id: OnceLock<HeaderValue>,
    pub version: OnceLock<HeaderValue>,
}

impl HttpLink {
    pub fn new(route: Route) -> Self {
        Self { route, mailbox: None, session_id: OnceLock::new(), version: OnceLock::new() }
    }

    /// Opens the legacy transport, and returns its stream.
    pub async fn legacy(
        pool: Arc<Pool<Loopback>>,
        profile: Option<&Profile>,
    ) -> Result<(Self, Messages), Failure> {
        let mut link = Self::new(Route::Loopback(pool.clone()));
        let wrong_path = || {
            Failure::Declined(
                "answers neither Streamable HTTP nor HTTP+SSE there. Check the path in its URL".into(),
            )
        };
        let mut events = link.stream(None, profile).await?.ok_or_else(wrong_path)?;
        let (_, named) = events
            .next_event()
            .await
            .map_err(Failure::Lost)?
            .filter(|(kind, _)| kind == "endpoint")
            .ok_or_else(wrong_path)?;
        let endpoint = &pool.dialer.endpoint;
        let base = url::Url::parse(&format!("http://{}{}", endpoint.authority, endpoint.path_and_query))
            .map_err(|_| wrong_path())?;
        let mailbox = base
            .join(String::from_utf8_lossy(&named).trim())
            .ok()
            .filter(|mailbox| mailbox.origin() == base.origin());
        let mailbox = mailbox.ok_or_else(|| {
            Failure::Declined("names an endpoint on another origin, which the gate does not follow".into())
        })?;
        link.mailbox = Some(mailbox[url::Position::BeforePath..url::Position::AfterQuery].to_owned());
        Ok((link, events))
    }

    /// Sends a request. Returns its outcome, unless that is to come on the legacy stream.
    pub async fn exchange(
        &self,
        id: u64,
        request: Outgoing<'_>,
        inbox: &Inbox,
    ) -> Result<Option<Outcome>, Failure> {
        let reply = self.send(Method::POST, None, request).await?;
        let (status, mut messages) = (reply.head.status, Messages::new(reply));
        let ours = |message: PeerMessage| match message {
            // A server that can't read a request has no id to answer with.
            PeerMessage::Response { id: theirs, outcome }
                if theirs.as_integer() == Some(id.into()) || (theirs == Json::Null && outcome.is_err()) =>
            {
                Ok(outcome)
            }
            other => Err(other),
        };
        if self.mailbox.is_some() || !status.is_success() {
            // x64dbg sends some errors here and not on its stream, and the modern revision sends them with a 4xx.
            let message = messages.next().await.ok().flatten();
            let has_id = matches!(&message, Some(PeerMessage::Response { id, .. }) if *id != Json::Null);
            return match message.and_then(|message| ours(message).ok()) {
                None if status.is_success() => Ok(None),
                Some(Err(error)) if has_id && !error.message.to_lowercase().contains("session") => {
                    Ok(Some(Err(error)))
                }
                // Some servers say so of a session that they have forgotten.
                _ if status == StatusCode::BAD_REQUEST
                    && (self.session_id.get().is_some() || self.mailbox.is_some()) =>
                {
                    Err(Failure::BadRequest)
                }
                None => Err(Failure::Declined(format!("answered {status}. Check the path in its URL"))),
                outcome => Ok(outcome),
            };
        }
        while let Some(message) = messages.next().await.map_err(Failure::Lost)? {
            match ours(message) {
                Ok(outcome) => {
                    messages.finish();
                    return Ok(Some(outcome));
                }
                Err(other) => inbox.receive(other, Some(id)).await,
            }
        }
        Err(Failure::Lost("the reply ended without a result".into()))
    }

    /// The stream of messages that belong to no request, if the server has one. Some answer any GET with JSON.
    pub async fn stream(
        &self,
        path: Option<&str>,
        profile: Option<&Profile>,
    ) -> Result<Option<Messages>, Failure> {
        let reply = self.send(Method::GET, path, Outgoing::harmless(Bytes::new(), profile)).await?;
        Ok(reply.head.status.is_success().then(|| Messages::new(reply)).filter(Messages::is_stream))
    }

    /// Sends a notification or a response. Servers answer those with 200, 202 or 204, and any body.
    pub async fn tell(&self, message: Outgoing<'_>) -> Result<(), Failure> {
        let _ = self.send(Method::POST, None, message).await?.bytes(1024).await;
        Ok(())
    }

    pub async fn end_session(&self) {
        if self.session_id.get().is_some() {
            let _ = self.send(Method::DELETE, None, Outgoing::harmless(Bytes::new(), None)).await;
        }
    }

    pub async fn download(&self, path: &str) -> Result<Bytes, Failure> {
        let mut reply = self.send(Method::GET, Some(path), Outgoing::harmless(Bytes::new(), None)).await?;
        if !reply.head.status.is_success() {
            return Err(Failure::Declined("no longer has that output; make the call again".into()));
        }
        reply
            .bytes(LARGEST_REPLY)
            .await
            .map_err(|cause| Failure::Declined(format!("did not give the output: {cause}")))
    }

    /// What is returned has a 2xx, or a 400, 404 or 405 that the caller makes sense of.
    async fn send(
        &self,
        method: Method,
        path: Option<&str>,
        mut message: Outgoing<'_>,
    ) -> Result<Reply, Failure> {
        let (headers, is_post) = (&mut message.headers, method == Method::POST);
        headers.reserve(6);
        headers.insert(header::ACCEPT, HeaderValue::from_static("application/json, text/event-stream"));
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        let optional = [(SESSION_HEADER, &self.session_id), (VERSION_HEADER, &self.version)];
        headers.extend(optional.into_iter().filter_map(|(name, value)| Some((name, value.get()?.clone()))));
        let reply = self.route.send(method, path.or(self.mailbox.as_deref()), message).await?;
        let has_session = self.session_id.get().is_some() || self.mailbox.is_some();
        match reply.head.status {
            status if status.is_success() => {
                if let Some(id) = reply
                    .head
                    .headers
                    .get(SESSION_HEADER)
                    .filter(|_| !has_session && is_post && self.version.get().is_none())
                {
                    // Copied, since a header's value keeps the whole read buffer alive.
                    let _ = HeaderValue::from_bytes(id.as_bytes()).map(|id| self.session_id.set(id));
                }
                Ok(reply)
            }
            StatusCode::NOT_FOUND if has_session && is_post => Err(Failure::SessionGone),
            StatusCode::BAD_REQUEST | StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED => Ok(reply),
            StatusCode::UNAUTHORIZED => Err(Failure::Unusable(match &self.route {
                Route::Loopback(pool) if pool.dialer.endpoint.token == TokenSource::None => {
                    "it wants a token. Give the gate --upstream-token-file, or token_file in its config"
                        .into()
                }
                _ => {
                    "it refused the token that the gate has for it. Check the gate's token_file or token_env"
                        .into()
                }
            })),
            status if status.is_redirection() => Err(Failure::Declined(format!(
                "answered {status}, and the gate follows no redirect. Check the path in its URL, and its final slash"
            ))),
            status => Err(Failure::Lost(format!("it answered {status}"))),
        }
    }
}
