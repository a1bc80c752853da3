//! JSON-RPC messages from a server, and the envelopes that we write. A result stays the bytes it was.

use breakgate_policy::Json;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::repair::{may_hold_surrogate, repair};

/// Hundreds can wait for a slow reader.
const LARGEST_NOTIFICATION: usize = 256 << 10;

pub mod code {
    pub const PARSE_ERROR: i64 = -32700;
    pub const INVALID_REQUEST: i64 = -32600;
    pub const METHOD_NOT_FOUND: i64 = -32601;
    pub const INVALID_PARAMS: i64 = -32602;
    pub const INTERNAL_ERROR: i64 = -32603;
    pub const RESOURCE_NOT_FOUND: i64 = -32002;
    pub const HEADER_MISMATCH: i64 = -32020;
    pub const MISSING_CAPABILITY: i64 = -32021;
    pub const UNSUPPORTED_REVISION: i64 = -32022;
    /// Asks the client to open a URL.
    pub const URL_ELICITATION: i64 = -32042;
    // MCP keeps -32768 to -32000 for itself, so ours are outside.
    pub const UNREACHABLE: i64 = -31001;
    pub const REFUSED: i64 = -31002;
    pub const CANCELLED: i64 = -31003;
}

#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct RpcError {
    pub code: i64,
    #[serde(default)]
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data: Option<serde_json::Value>,
}

impl RpcError {
    pub fn new(code: i64, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), data: None }
    }
}

/// A result, as valid JSON on one line, or an error.
pub type Outcome = Result<Bytes, RpcError>;

pub enum PeerMessage {
    Response { id: Json, outcome: Outcome },
    Request { id: Json, method: String, params: Json },
    Notification { method: String, params: Json },
}

#[derive(Deserialize)]
struct Envelope<'a> {
    #[serde(borrow)]
    id: Option<&'a RawValue>,
    method: Option<String>,
    #[serde(borrow)]
    params: Option<&'a RawValue>,
    #[serde(borrow)]
    result: Option<&'a RawValue>,
    error: Option<RpcError>,
}

impl PeerMessage {
    /// Debuggers copy the target's bytes into their replies unescaped, so a second try mends those.
    pub fn parse(bytes: &Bytes) -> Result<Self, String> {
        let as_sent = if may_hold_surrogate(bytes) { None } else { Self::parse_valid(bytes).ok() };
        as_sent.map_or_else(|| Self::parse_valid(&repair(bytes).into()), Ok)
    }

    fn parse_valid(bytes: &Bytes) -> Result<Self, String> {
        let text = std::str::from_utf8(bytes).map_err(|error| error.to_string())?;
        if !text.trim_start().starts_with('{') {
            return Err("it is not a JSON object".into());
        }
        let envelope: Envelope<'_> = serde_json::from_str(text).map_err(|error| error.to_string())?;
        let tree = |raw: Option<&RawValue>| {
            raw.map_or(Ok(Json::Null), |raw| Json::parse(raw.get())).map_err(|e| e.to_string())
        };
        let id = tree(envelope.id)?;
        let outcome = match (envelope.method, envelope.result, envelope.error) {
            (Some(method), ..) if id == Json::Null => {
                let params = match envelope.params {
                    Some(raw) if raw.get().len() > LARGEST_NOTIFICATION => left_out(raw.get().len()),
                    params => tree(params)?,
                };
                return Ok(Self::Notification { method, params });
            }
            (Some(method), ..) => {
                return Ok(Self::Request {
                    id,
                    method,
                    params: envelope.params.map_or(Ok(Json::object([])), |_| tree(envelope.params))?,
                });
            }
            (None, _, Some(error)) if error.code == code::URL_ELICITATION => Err(RpcError::new(
                code::REFUSED,
                "the server asked to open a URL, which breakgate does not pass on",
            )),
            (None, _, Some(error)) => Err(error),
            (None, Some(result), None) => Ok(on_one_line(bytes.slice_ref(result.get().as_bytes()))),
            (None, None, None) => return Err("it has no method, result or error".into()),
        };
        Ok(Self::Response { id, outcome })
    }
}

/// Reads as a log message. Any other notification has then lost what names its recipient, or needs no params.
fn left_out(size: usize) -> Json {
    let words =
        format!("A message of {size} bytes was left out. The gate passes on up to {LARGEST_NOTIFICATION}.");
    Json::object([("level", "warning".into()), ("data", words.into())])
}

/// In valid JSON a line break can only be white space. Left in, it would end a stdio message or an event.
fn on_one_line(json: Bytes) -> Bytes {
    if memchr::memchr2(b'\n', b'\r', &json).is_none() {
        return json;
    }
    json.iter().copied().filter(|byte| !matches!(byte, b'\n' | b'\r')).collect()
}

fn envelope(id: Option<&Json>, capacity: usize) -> Vec<u8> {
    let mut out = Vec::with_capacity(capacity + 96);
    out.extend_from_slice(br#"{"jsonrpc":"2.0""#);
    if let Some(id) = id {
        out.extend_from_slice(br#","id":"#);
        id.write(&mut out);
    }
    out
}

fn message(id: Option<&Json>, method: &str, write_params: impl FnOnce(&mut Vec<u8>)) -> Bytes {
    let mut out = envelope(id, 160);
    out.extend_from_slice(br#","method":"#);
    Json::write_string(method, &mut out);
    out.extend_from_slice(br#","params":"#);
    write_params(&mut out);
    out.push(b'}');
    out.into()
}

pub fn request(id: &Json, method: &str, write_params: impl FnOnce(&mut Vec<u8>)) -> Bytes {
    message(Some(id), method, write_params)
}

pub fn notification(method: &str, params: &Json) -> Bytes {
    message(None, method, |out| {
        if *params == Json::Null { out.extend_from_slice(b"{}") } else { params.write(out) }
    })
}

/// The same as [`response`], in parts, so that a large result is not copied.
pub fn response_around(id: &Json, result: Bytes) -> [Bytes; 3] {
    let mut start = envelope(Some(id), 0);
    start.extend_from_slice(br#","result":"#);
    [start.into(), result, Bytes::from_static(b"}")]
}

pub fn response(id: &Json, outcome: &Outcome) -> Bytes {
    let mut out = envelope(Some(id), outcome.as_ref().map_or(0, Bytes::len));
    match outcome {
        Ok(result) => {
            out.extend_from_slice(br#","result":"#);
            out.extend_from_slice(result);
        }
        Err(error) => {
            out.extend_from_slice(br#","error":"#);
            serde_json::to_writer(&mut out, error).expect("a Vec takes every write");
        }
    }
    out.push(b'}');
    out.into()
}
