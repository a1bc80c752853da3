//! The one model of what a client sends, whatever its revision and transport. Parsing is strict, and only
//! what is understood here can reach an upstream.

use breakgate_policy::{Json, ToolCall};

use crate::{
    protocol::{Asks, Level, Revision, key, mirror::Mirrored},
    upstream::Query,
    wire::{Outcome, RpcError, code},
};

const LONGEST_ID: usize = 256;
/// Notifications that need nothing from the gate.
const HARMLESS_NOTIFICATIONS: [&str; 4] = [
    "notifications/initialized",
    "notifications/progress",
    "notifications/roots/list_changed",
    "notifications/tasks/status",
];
const LEGACY_ONLY: [&str; 7] = [
    "initialize",
    "ping",
    "logging/setLevel",
    "resources/subscribe",
    "resources/unsubscribe",
    "tasks/result",
    "tasks/list",
];
const MODERN_ONLY: [&str; 3] = ["server/discover", "subscriptions/listen", "tasks/update"];

pub enum Message {
    Request(Request),
    Cancel(Json),
    /// The answer to a question that an upstream asked through the gate.
    Answer {
        id: Json,
        outcome: Outcome,
    },
    Other,
}

pub struct Request {
    pub id: Json,
    pub method: Method,
    /// What a modern request says of its client. A legacy client said it in its handshake.
    pub client: Option<Client>,
    pub carried: Carried,
    /// How many JSON values its params have.
    pub values: usize,
}

/// What is known of the program at the other end.
#[derive(Clone, Copy)]
pub struct Client {
    pub revision: Revision,
    pub asks: Asks,
    pub takes_tasks: bool,
    pub log_level: Option<Level>,
}

impl Client {
    pub fn legacy(revision: Revision, asks: Asks) -> Self {
        Self { revision, asks, takes_tasks: revision == Revision::Nov2025, log_level: Some(Level::LEAST) }
    }
}

/// The parts of a request that are not about what it asks for.
#[derive(Default)]
pub struct Carried {
    pub progress_token: Option<Json>,
    pub task: Option<Json>,
    pub input_responses: Option<Json>,
    pub request_state: Option<String>,
}

pub enum Method {
    Initialize(Client),
    Discover,
    Ping,
    SetLevel(Level),
    Listen(Json),
    CallTool(ToolCall),
    List(Query),
    /// A request about one resource or prompt. `params` has only members that were checked.
    Content {
        query: Query,
        subject: Subject,
        params: Json,
    },
    Task {
        query: Query,
        id: String,
    },
}

pub enum Subject {
    Resource(String),
    Template(String),
    Prompt(String),
}

/// A message that was refused. With an id, the error is a JSON-RPC answer to it.
pub struct Malformed {
    pub id: Json,
    pub error: RpcError,
    pub is_modern: bool,
}

/// What the transport knows besides the body.
pub struct Envelope<'a> {
    /// It names a revision that is not a legacy one.
    pub claims_modern: bool,
    /// Checks what a modern request repeats outside its body.
    pub check_mirrored: &'a dyn Fn(&Mirrored) -> Result<(), String>,
}

pub fn parse(body: &[u8], envelope: &Envelope<'_>) -> Result<Message, Malformed> {
    let anonymous = |code, cause: String| Malformed {
        id: Json::Null,
        error: RpcError::new(code, cause),
        is_modern: envelope.claims_modern,
    };
    let text = std::str::from_utf8(body)
        .map_err(|_| anonymous(code::PARSE_ERROR, "the message is not UTF-8".into()))?;
    let mut message = Json::parse(text).map_err(|error| {
        anonymous(code::PARSE_ERROR, format!("the message is not unambiguous JSON in UTF-8: {error}"))
    })?;
    let id = match &message {
        Json::Object(_) => message.take("id"),
        Json::Array(_) => {
            return Err(anonymous(
                code::INVALID_REQUEST,
                "a batch is not accepted; send one message at a time".into(),
            ));
        }
        _ => return Err(anonymous(code::INVALID_REQUEST, "the message must be one JSON-RPC object".into())),
    };
    if id.as_ref().is_some_and(|id| !is_id(id)) {
        return Err(anonymous(
            code::INVALID_REQUEST,
            format!("the id must be an integer, or a string of up to {LONGEST_ID} bytes"),
        ));
    }
    let has_version =
        message.get("params").and_then(|params| params.get("_meta")?.get(key::VERSION)).is_some();
    // A legacy client may name any revision when it opens, and is offered one of ours.
    let is_opening = message.get("method").and_then(Json::as_str) == Some("initialize");
    let is_modern = has_version || (envelope.claims_modern && !is_opening);
    read(id.clone(), message, is_modern.then_some(envelope)).map_err(|error| Malformed {
        id: id.unwrap_or_default(),
        error,
        is_modern,
    })
}

fn is_id(value: &Json) -> bool {
    value.as_integer().is_some() || value.as_str().is_some_and(|text| text.len() <= LONGEST_ID)
}

fn read(id: Option<Json>, mut message: Json, modern: Option<&Envelope<'_>>) -> Result<Message, RpcError> {
    let invalid = |cause: String| RpcError::new(code::INVALID_REQUEST, cause);
    if message.take("jsonrpc").as_ref().and_then(Json::as_str) != Some("2.0") {
        return Err(invalid("`jsonrpc` must be \"2.0\"".into()));
    }
    let (method, params) = match (message.take("method"), message.take("params"), message.members(), &id) {
        (None, None, [(only, value)], Some(id)) if only == "result" || only == "error" => {
            let failed = || {
                serde_json::from_slice(&value.to_vec())
                    .unwrap_or_else(|_| invalid("the client's error is malformed".into()))
            };
            return Ok(Message::Answer {
                id: id.clone(),
                outcome: if only == "result" { Ok(value.to_vec().into()) } else { Err(failed()) },
            });
        }
        (_, _, [(extra, _), ..], _) => {
            return Err(invalid(format!("the message has an unknown key \"{extra:.64}\"")));
        }
        (Some(Json::String(method)), params, [], _) => (method, params),
        _ => return Err(invalid("`method` must be a string".into())),
    };
    let mut params = match params {
        None | Some(Json::Null) => Params(Json::object([])),
        Some(object @ Json::Object(_)) => Params(object),
        Some(_) => {
            return Err(bad_params("`params` must be an object; positional params are not accepted".into()));
        }
    };
    let Some(id) = id else {
        return match method.as_str() {
            "notifications/cancelled" => {
                Ok(params.0.take("requestId").map_or(Message::Other, Message::Cancel))
            }
            known if HARMLESS_NOTIFICATIONS.contains(&known) => Ok(Message::Other),
            other if other.starts_with("notifications/") => Err(unknown_method(other)),
            other => Err(invalid(format!("the request \"{other:.64}\" has no id"))),
        };
    };
    let values = params.0.count_values();
    let mut meta = params.0.take("_meta").unwrap_or_default();
    let client = modern.map(|envelope| modern_client(&meta, &method, &params.0, envelope)).transpose()?;
    if if client.is_some() { &LEGACY_ONLY[..] } else { &MODERN_ONLY }.contains(&method.as_str()) {
        return Err(unknown_method(&method));
    }
    let carried = Carried {
        progress_token: meta.take("progressToken").filter(is_id),
        // A server that has not offered tasks runs the call as if none had been asked for.
        task: params.0.take("task").map(|mut task| {
            Json::Object(
                task.take("ttl")
                    .filter(|ttl| ttl.as_integer().is_some())
                    .map(|ttl| ("ttl".into(), ttl))
                    .into_iter()
                    .collect(),
            )
        }),
        input_responses: client.and_then(|_| params.0.take("inputResponses")),
        request_state: client
            .filter(|_| params.0.get("requestState").is_some())
            .map(|_| params.text("requestState"))
            .transpose()?,
    };
    Ok(Message::Request(Request { id, method: params.for_method(&method)?, client, carried, values }))
}

fn modern_client(
    meta: &Json,
    method: &str,
    params: &Json,
    envelope: &Envelope<'_>,
) -> Result<Client, RpcError> {
    let (Some(Json::String(version)), Some(capabilities @ Json::Object(_))) =
        (meta.get(key::VERSION), meta.get(key::CAPABILITIES))
    else {
        return Err(bad_params(format!(
            "`_meta` needs {} and {}, unless MCP-Protocol-Version names a revision up to 2025-11-25",
            key::VERSION,
            key::CAPABILITIES
        )));
    };
    let name = Mirrored::name_key(method).and_then(|key| params.get(key)?.as_str());
    (envelope.check_mirrored)(&Mirrored::of_request(version, method, name))
        .map_err(|cause| RpcError::new(code::HEADER_MISMATCH, cause))?;
    let revision = Revision::parse(version)
        .filter(|revision| revision.is_modern())
        .ok_or_else(|| unsupported_revision(version))?;
    Ok(Client {
        revision,
        asks: Asks::declared_in(capabilities),
        takes_tasks: capabilities
            .get("extensions")
            .is_some_and(|extensions| extensions.get(key::TASKS).is_some()),
        log_level: Level::parse(meta.get(key::LOG_LEVEL)),
    })
}

fn unsupported_revision(requested: &str) -> RpcError {
    let data = serde_json::json!({"supported": Revision::names().collect::<Vec<_>>(), "requested": crate::text::cut(requested, 64)});
    RpcError {
        data: Some(data),
        ..RpcError::new(code::UNSUPPORTED_REVISION, "this revision of MCP is not supported")
    }
}

fn bad_params(cause: String) -> RpcError {
    RpcError::new(code::INVALID_PARAMS, cause)
}

pub fn unknown_method(method: &str) -> RpcError {
    RpcError::new(code::METHOD_NOT_FOUND, format!("Method not found: {method:.64}"))
}

struct Params(Json);

impl Params {
    fn for_method(mut self, method: &str) -> Result<Method, RpcError> {
        let method = match (method, Query::named(method)) {
            ("tools/call", _) => Method::CallTool(
                ToolCall::new(self.text("name")?, self.object("arguments")?).map_err(bad_params)?,
            ),
            // Nothing else of these is used, so what newer clients add does no harm.
            ("initialize", _) => {
                let wanted = self.text("protocolVersion").ok().and_then(|name| Revision::parse(&name));
                let revision = wanted.filter(|revision| !revision.is_modern()).unwrap_or(Revision::Nov2025);
                return Ok(Method::Initialize(Client::legacy(
                    revision,
                    Asks::declared_in(&self.object("capabilities")?),
                )));
            }
            ("server/discover", _) => return Ok(Method::Discover),
            ("ping", _) => return Ok(Method::Ping),
            ("logging/setLevel", _) => Method::SetLevel(
                Level::parse(self.0.take("level").as_ref())
                    .ok_or_else(|| bad_params("`level` is not a log level".into()))?,
            ),
            ("subscriptions/listen", _) => Method::Listen(self.object("notifications")?),
            (_, None) => return Err(unknown_method(method)),
            (_, Some(query @ Query::GetPrompt)) => {
                let name = self.text("name")?;
                let params =
                    Json::object([("name", name.as_str().into()), ("arguments", self.texts("arguments")?)]);
                Method::Content { query, subject: Subject::Prompt(name), params }
            }
            (_, Some(Query::Complete)) => self.completion()?,
            (_, Some(query @ (Query::ReadResource | Query::Subscribe | Query::Unsubscribe))) => {
                let uri = self.text("uri")?;
                Method::Content {
                    query,
                    params: Json::object([("uri", uri.as_str().into())]),
                    subject: Subject::Resource(uri),
                }
            }
            (
                _,
                Some(query @ (Query::GetTask | Query::TaskResult | Query::CancelTask | Query::UpdateTask)),
            ) => Method::Task { query, id: self.text("taskId").unwrap_or_default() },
            // The gate's lists have one page, so it never handed out a cursor.
            (_, Some(list)) => return Ok(Method::List(list)),
        };
        match self.0.members().first() {
            Some((extra, _)) => Err(bad_params(format!("`params` has an unknown key \"{extra:.64}\""))),
            None => Ok(method),
        }
    }

    fn completion(&mut self) -> Result<Method, RpcError> {
        let (mut reference, mut argument) = (Params(self.object("ref")?), Params(self.object("argument")?));
        let kind = reference.text("type")?;
        let (key, subject): (_, fn(String) -> Subject) = match kind.as_str() {
            "ref/prompt" => ("name", Subject::Prompt),
            "ref/resource" => ("uri", Subject::Template),
            _ => return Err(bad_params("`ref.type` must be ref/prompt or ref/resource".into())),
        };
        let name = reference.text(key)?;
        let mut params = Json::object([
            ("ref", Json::object([("type", kind.into()), (key, name.as_str().into())])),
            (
                "argument",
                Json::object([
                    ("name", argument.text("name")?.into()),
                    ("value", argument.text("value")?.into()),
                ]),
            ),
        ]);
        let earlier = Params(self.object("context")?).texts("arguments")?;
        if !earlier.members().is_empty() {
            params.set("context", Json::object([("arguments", earlier)]));
        }
        Ok(Method::Content { query: Query::Complete, subject: subject(name), params })
    }

    fn text(&mut self, key: &str) -> Result<String, RpcError> {
        match self.0.take(key) {
            Some(Json::String(text)) => Ok(text),
            _ => Err(bad_params(format!("`{key}` must be a string"))),
        }
    }

    /// An object that may be left out. Some clients write null for that.
    fn object(&mut self, key: &str) -> Result<Json, RpcError> {
        match self.0.take(key) {
            None | Some(Json::Null) => Ok(Json::object([])),
            Some(object @ Json::Object(_)) => Ok(object),
            Some(_) => Err(bad_params(format!("`{key}` must be a JSON object"))),
        }
    }

    fn texts(&mut self, key: &str) -> Result<Json, RpcError> {
        let object = self.object(key)?;
        let all_text = object.members().iter().all(|(_, value)| value.as_str().is_some());
        all_text.then_some(object).ok_or_else(|| bad_params(format!("the values of `{key}` must be strings")))
    }
}
