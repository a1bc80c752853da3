//! An MCP client over HTTPS that shares no code with the gate's own.

use std::io::{BufRead, BufReader};

use reqwest::{
    Method,
    blocking::{Client, ClientBuilder, RequestBuilder, Response},
    header::HeaderMap,
};

use crate::{PATIENCE, Value, assert_has, json, names};

pub fn client(authority_pem: &str) -> ClientBuilder {
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let root = reqwest::Certificate::from_pem(authority_pem.as_bytes()).unwrap();
    Client::builder()
        .tls_certs_only([root])
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .timeout(PATIENCE)
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
}

impl Answer {
    #[track_caller]
    pub fn of(request: RequestBuilder) -> Self {
        let response = request.send().unwrap();
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        Self { status, headers, body: String::from_utf8(response.bytes().unwrap().into()).unwrap() }
    }

    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    /// The body, or each event of a stream.
    #[track_caller]
    pub fn messages(&self) -> Vec<Value> {
        let parse = |text: &str| serde_json::from_str(text).unwrap_or_else(|_| panic!("not JSON: {self:?}"));
        match self.header("content-type") {
            "text/event-stream" => {
                self.body.lines().filter_map(|line| line.strip_prefix("data: ")).map(parse).collect()
            }
            _ => vec![parse(&self.body)],
        }
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        self.messages().pop().unwrap()
    }

    #[track_caller]
    pub fn result(&self) -> Value {
        let message = self.json();
        assert!(self.status == 200 && message.get("result").is_some(), "{self:?}");
        message["result"].clone()
    }

    #[track_caller]
    pub fn access_token(&self) -> String {
        self.json()["access_token"].as_str().unwrap_or_else(|| panic!("{self:?}")).to_owned()
    }

    /// The text of a call that succeeded.
    #[track_caller]
    pub fn text(&self) -> String {
        let result = self.result();
        assert_ne!(result["isError"], true, "{result}");
        result["content"][0]["text"].as_str().unwrap().to_owned()
    }

    #[track_caller]
    pub fn is_tool_error(&self, cause: &str) {
        assert_eq!(self.result()["isError"], true, "{self:?}");
        assert_has(self.result()["content"][0]["text"].as_str().unwrap(), cause);
    }

    #[track_caller]
    pub fn is_rpc_error(&self, code: i64, cause: &str) {
        assert_eq!(self.json()["error"]["code"], code, "{self:?}");
        assert_has(self.json()["error"]["message"].as_str().unwrap(), cause);
    }

    #[track_caller]
    pub fn is_unknown_tool(&self) {
        self.is_rpc_error(-32602, "Unknown tool");
    }

    #[track_caller]
    pub fn is_oauth_error(&self, status: u16, code: &str, cause: &str) {
        assert_eq!((self.status, self.json()["error"].as_str()), (status, Some(code)), "{self:?}");
        assert_has(&self.json()["error_description"], cause);
    }
}

pub fn request(method: &str, params: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
}

pub fn call(tool: &str, arguments: Value) -> Value {
    request("tools/call", json!({"name": tool, "arguments": arguments}))
}

pub fn hello(revision: &str) -> Value {
    json!({"protocolVersion": revision, "capabilities": {"sampling": {}, "roots": {}, "elicitation": {}}, "clientInfo": {"name": "test", "version": "1"}})
}

#[derive(Clone)]
pub struct Mcp {
    pub client: Client,
    pub url: String,
    pub authorization: String,
    pub session: Option<String>,
}

impl Mcp {
    pub fn new(client: Client, url: String, authorization: String) -> Self {
        Self { client, url, authorization, session: None }
    }

    /// A request with credentials and nothing else.
    pub fn bare(&self, method: Method) -> RequestBuilder {
        let request = self.client.request(method, &self.url).header("authorization", &self.authorization);
        self.session.iter().fold(request, |request, session| request.header("mcp-session-id", session))
    }

    pub fn post(&self, body: impl Into<Vec<u8>>) -> RequestBuilder {
        let request = self.bare(Method::POST).header("content-type", "application/json");
        request.header("accept", "application/json, text/event-stream").body(body.into())
    }

    #[track_caller]
    pub fn send(&self, message: &Value) -> Answer {
        Answer::of(self.post(message.to_string()))
    }

    #[track_caller]
    pub fn ask(&self, method: &str, params: Value) -> Answer {
        self.send(&request(method, params))
    }

    #[track_caller]
    pub fn call(&self, tool: &str, arguments: Value) -> Answer {
        self.send(&call(tool, arguments))
    }

    #[track_caller]
    pub fn tools(&self) -> Vec<String> {
        names(&self.ask("tools/list", json!({})).result()["tools"])
    }

    /// Opens a session, and returns the gate's greeting.
    #[track_caller]
    pub fn initialize(&mut self) -> Value {
        self.session = None;
        let answer = self.ask("initialize", hello("2025-11-25"));
        self.session = Some(answer.header("mcp-session-id").to_owned());
        answer.result()
    }

    /// The same client, at another path of the gate.
    pub fn at(&self, path: &str) -> Self {
        let origin = reqwest::Url::parse(&self.url).unwrap().origin().ascii_serialization();
        Self { url: origin + path, ..self.clone() }
    }

    /// Opens the transport of 2024. Returns the client that posts, and the stream with the answers.
    #[track_caller]
    pub fn over_sse(&self) -> (Self, Events) {
        let mut events = self.at("/sse").listen();
        let path = std::iter::from_fn(|| events.next_line())
            .find_map(|line| line.strip_prefix("data: ").map(String::from));
        (self.at(&path.unwrap()), events)
    }

    #[track_caller]
    pub fn listen(&self) -> Events {
        Events::of(self.bare(Method::GET).header("accept", "text/event-stream"))
    }
}

/// The messages of an open stream. It ends when the stream does, and fails the test if that hangs.
pub struct Events(std::io::Lines<BufReader<Response>>);

impl Events {
    #[track_caller]
    pub fn of(request: RequestBuilder) -> Self {
        let response = request.send().unwrap();
        assert_eq!(response.headers()["content-type"], "text/event-stream", "{response:?}");
        Self(BufReader::new(response).lines())
    }

    pub fn next_line(&mut self) -> Option<String> {
        self.0.next().map(Result::unwrap)
    }
}

impl Iterator for Events {
    type Item = Value;

    fn next(&mut self) -> Option<Value> {
        let start = std::time::Instant::now();
        std::iter::from_fn(|| self.next_line()).find_map(|line| {
            assert!(start.elapsed() < PATIENCE, "the stream stayed open with no message");
            Some(serde_json::from_str(line.strip_prefix("data: ")?).unwrap())
        })
    }
}

/// A request of the revision 2026-07-28, which has no session and says everything each time.
pub fn modern(agent: &Mcp, method: &str, mut params: Value, capabilities: Value) -> RequestBuilder {
    params["_meta"]["io.modelcontextprotocol/protocolVersion"] = "2026-07-28".into();
    params["_meta"]["io.modelcontextprotocol/clientCapabilities"] = capabilities;
    let name = ["name", "uri", "taskId"].iter().find_map(|key| params[key].as_str()).map(String::from);
    let post = agent.post(request(method, params).to_string());
    let post = post.header("mcp-protocol-version", "2026-07-28").header("mcp-method", method);
    name.into_iter().fold(post, |post, name| post.header("mcp-name", name))
}

/// The client, with the certificate and the key in this PEM text.
pub fn showing(client: ClientBuilder, pem: &str) -> ClientBuilder {
    client.identity(reqwest::Identity::from_pem(pem.as_bytes()).unwrap())
}

pub fn url_with(base: &str, query: &[(&str, &str)]) -> String {
    reqwest::Url::parse_with_params(base, query).unwrap().into()
}
