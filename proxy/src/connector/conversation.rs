//! One MCP client's talk with a gate, in either era.

use std::collections::HashMap;

use breakgate_policy::Json;
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, header};
use parking_lot::Mutex;

use super::{Client, ClientError, refusal};
use crate::{
    protocol::{
        Asks, Revision, SESSION_HEADER, Shallow, VERSION_HEADER, key,
        mirror::{Marked, Mirrored},
    },
    wire::{self, Messages, Outcome, PeerMessage, RpcError, code},
};

pub struct Conversation {
    pub client: Client,
    /// What the gate may ask of the client.
    pub allowed: Asks,
    session: Mutex<Option<HeaderValue>>,
    /// By tool, the arguments that a modern request repeats in headers.
    marked: Mutex<HashMap<String, Vec<Marked>>>,
}

/// The revision that a modern message names.
pub fn modern_version(message: &Json) -> Option<&str> {
    message.get("params")?.get("_meta")?.get(key::VERSION)?.as_str()
}

impl Conversation {
    pub fn new(client: Client) -> Self {
        Self { client, allowed: Asks::NONE, session: Mutex::default(), marked: Mutex::default() }
    }

    /// Posts `body`, which reads as `message`. With `GET`, opens the stream of notifications.
    pub async fn send(&self, method: Method, message: &Json, body: Bytes) -> Result<Messages, ClientError> {
        let mut headers = HeaderMap::with_capacity(12);
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(header::ACCEPT, HeaderValue::from_static("application/json, text/event-stream"));
        match (modern_version(message), message.get("method").and_then(Json::as_str), message.get("params")) {
            (Some(version), Some(method), Some(params)) => {
                let name = Mirrored::name_key(method).and_then(|key| params.get(key)?.as_str());
                let marked = name
                    .filter(|_| method == "tools/call")
                    .and_then(|tool| self.marked.lock().get(tool).cloned());
                let arguments = params.get("arguments").unwrap_or(&Json::Null);
                Mirrored::of_request(version, method, name)
                    .with_arguments(&marked.unwrap_or_default(), arguments)
                    .write(&mut headers);
            }
            _ => match self.session.lock().clone() {
                Some(session) => drop(headers.insert(SESSION_HEADER, session)),
                None => {
                    drop(headers.insert(VERSION_HEADER, HeaderValue::from_static(Revision::Nov2025.name())))
                }
            },
        }
        let reply = self.client.send(None, method, "/mcp", headers, body).await?;
        if !reply.head.status.is_success() {
            return Err(refusal(reply).await);
        }
        if let Some(session) = reply.head.headers.get(SESSION_HEADER) {
            *self.session.lock() = Some(session.clone());
        }
        Ok(Messages::new(reply))
    }

    /// Sends a request and returns its outcome. What else the gate sends meanwhile goes to `other`.
    pub async fn exchange(
        &self,
        request: &Json,
        body: Bytes,
        mut other: impl FnMut(PeerMessage),
    ) -> Result<Outcome, ClientError> {
        let outcome = self.exchange_once(request, body.clone(), &mut other).await?;
        let lacks_headers = outcome.as_ref().is_err_and(|error| error.code == code::HEADER_MISMATCH);
        // Such a call did not run. A stdio client knows of no headers, so they are worked out here.
        if lacks_headers && Box::pin(self.learn_marked(request)).await.is_some() {
            self.exchange_once(request, body, &mut other).await
        } else {
            Ok(outcome)
        }
    }

    async fn exchange_once(
        &self,
        request: &Json,
        body: Bytes,
        other: &mut impl FnMut(PeerMessage),
    ) -> Result<Outcome, ClientError> {
        let mut messages = match self.send(Method::POST, request, body).await {
            Err(ClientError::Refused { rpc: Some(error), .. }) if error.code != code::URL_ELICITATION => {
                return Ok(Err(*error));
            }
            sent => sent?,
        };
        while let Some(message) = messages.next().await.map_err(ClientError::Lost)? {
            match message {
                PeerMessage::Response { id, outcome } if Some(&id) == request.get("id") => {
                    messages.finish();
                    return Ok(outcome.and_then(|result| self.vetted(result)));
                }
                message => other(message),
            }
        }
        Err(ClientError::Lost("the stream ended before the response".into()))
    }

    async fn learn_marked(&self, call: &Json) -> Option<()> {
        let mut list = call.clone();
        list.set("method", "tools/list".into());
        list.set("params", Json::object([("_meta", call.get("params")?.get("_meta")?.clone())]));
        let result = self.exchange_once(&list, list.to_vec().into(), &mut drop).await.ok()?.ok()?;
        let tools = Shallow::parse(&result)?.tree("tools")?;
        let marked = |tool: &Json| Some((tool.get("name")?.as_str()?.to_owned(), Marked::in_tool(tool)?));
        *self.marked.lock() = tools.items().iter().filter_map(marked).collect();
        Some(())
    }

    /// In the modern revision, a request for sampling, roots or elicitation rides inside a result.
    fn vetted(&self, result: Bytes) -> Outcome {
        match Shallow::parse(&result).is_some_and(|members| self.allowed.admit_all_in(&members)) {
            true => Ok(result),
            false => Err(RpcError::new(
                code::REFUSED,
                "the gate asked this client for input, which breakgate connect does not pass on without --allow",
            )),
        }
    }

    /// A request of our own.
    pub async fn ask(&self, method: &str, params: &Json) -> anyhow::Result<Json> {
        let id = Json::from(1);
        let body = wire::request(&id, method, |out| params.write(out));
        let result = self.exchange(&Json::object([("id", id)]), body, drop).await??;
        Ok(Json::parse(&String::from_utf8_lossy(&result))?)
    }
}
