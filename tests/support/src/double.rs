//! A scriptable HTTP server that stands in for a debugger, or for a gate that has fallen.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
};

use crate::{Value, json, keyed};

#[derive(Clone, Debug)]
pub struct Request {
    pub head: String,
    pub body: String,
    pub json: Value,
}

impl Request {
    pub fn verb(&self) -> &str {
        self.head.split(' ').next().unwrap()
    }

    pub fn target(&self) -> &str {
        self.head.split(' ').nth(1).unwrap()
    }

    pub fn headers(&self) -> impl Iterator<Item = (&str, &str)> {
        self.head.lines().skip(1).filter_map(|line| line.split_once(": "))
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers().find(|(other, _)| other.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    }

    pub fn method(&self) -> &str {
        self.json["method"].as_str().unwrap_or_default()
    }

    pub fn tool(&self) -> &str {
        self.json["params"]["name"].as_str().filter(|_| self.method() == "tools/call").unwrap_or_default()
    }

    pub fn response(&self, result: Value) -> Value {
        json!({"jsonrpc": "2.0", "id": self.json["id"], "result": result})
    }
}

pub fn text_result(text: &str) -> Value {
    json!({"content": [{"type": "text", "text": text}]})
}

trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

/// The double's end of a connection.
pub struct Peer {
    stream: BufReader<Box<dyn Stream>>,
    pub close: bool,
}

impl Peer {
    pub fn raw(&mut self, bytes: impl AsRef<[u8]>) {
        self.try_raw(bytes);
    }

    /// False once the connection has gone.
    pub fn try_raw(&mut self, bytes: impl AsRef<[u8]>) -> bool {
        self.stream.get_mut().write_all(bytes.as_ref()).and_then(|()| self.stream.get_mut().flush()).is_ok()
    }

    /// `headers` are whole lines.
    pub fn reply(&mut self, status: u16, headers: &str, body: impl AsRef<[u8]>) {
        let head = format!("HTTP/1.1 {status} X\r\n{headers}Content-Length: {}\r\n\r\n", body.as_ref().len());
        self.raw([head.as_bytes(), body.as_ref()].concat());
    }

    pub fn json(&mut self, message: &Value) {
        self.reply(200, "Content-Type: application/json\r\n", message.to_string());
    }

    /// Starts a stream of events, which ends with the connection.
    pub fn start_events(&mut self) {
        self.raw("HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n");
        self.close = true;
    }

    pub fn event(&mut self, message: &Value) {
        self.raw(format!("event: message\r\ndata: {message}\r\n\r\n"));
    }

    /// Waits for the other side, or the double's end, to close the connection.
    pub fn hold(&mut self) {
        let _ = self.stream.read_to_end(&mut Vec::new());
        self.close = true;
    }

    fn next_request(&mut self) -> Option<Request> {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            self.stream.read_line(&mut head).ok().filter(|length| *length > 0)?;
        }
        let mut request = Request { head, body: String::new(), json: Value::Null };
        let length = request.header("content-length").map_or(0, |length| length.parse().unwrap());
        (&mut self.stream).take(length).read_to_string(&mut request.body).ok()?;
        request.json = serde_json::from_str(&request.body).unwrap_or_default();
        Some(request)
    }
}

/// Answers a request and returns true, or leaves it to the handler below.
pub type Handler = Arc<dyn Fn(&Request, &mut Peer) -> bool + Send + Sync>;

#[derive(Default)]
struct Shared {
    handlers: Mutex<Vec<Handler>>,
    requests: Mutex<Vec<Request>>,
    /// One for each connection there has been, and `None` once that has ended.
    sockets: Mutex<Vec<Option<TcpStream>>>,
    stopped: AtomicBool,
    tls: Option<Arc<rustls::ServerConfig>>,
}

pub struct Double {
    pub address: SocketAddr,
    /// What `tools/list` gives.
    pub tools: Arc<Mutex<Vec<Value>>>,
    /// More lines for the gate's table of this upstream.
    pub config: String,
    shared: Arc<Shared>,
    acceptor: Option<JoinHandle<()>>,
}

pub fn tool(name: &str) -> Value {
    json!({"name": name, "description": format!("Does {name}."), "inputSchema": {"type": "object"}})
}

impl Double {
    /// A server that answers 404 until it is given handlers.
    pub fn blank(tls: Option<rustls::ServerConfig>) -> Self {
        let shared = Arc::new(Shared { tls: tls.map(Arc::new), ..Shared::default() });
        let mut double = Self {
            address: ([127, 0, 0, 1], 0).into(),
            tools: Arc::default(),
            config: String::new(),
            shared,
            acceptor: None,
        };
        double.start();
        double
    }

    /// A well-behaved MCP server with sessions. A call answers "ran TOOL".
    pub fn mcp(name: &str, tools: &[&str]) -> Self {
        let double = Self::blank(None);
        *double.tools.lock().unwrap() = tools.iter().map(|name| tool(name)).collect();
        let (name, tools) = (name.to_owned(), double.tools.clone());
        double.on(move |request, peer| {
            match request.method() {
                _ if request.verb() != "POST" => peer.reply(405, "", ""),
                _ if request.json.get("id").is_none() || request.method().is_empty() => peer.reply(202, "", ""),
                "initialize" => {
                    let capabilities = json!({"tools": {}, "resources": {"subscribe": true}, "prompts": {}, "completions": {}, "logging": {}, "tasks": {"list": {}}});
                    let hello = json!({"protocolVersion": "2025-06-18", "capabilities": capabilities, "serverInfo": {"name": name, "version": "1"}});
                    peer.reply(200, &format!("Mcp-Session-Id: {}\r\n", keyed::random()), request.response(hello).to_string());
                }
                "tools/list" => peer.json(&request.response(json!({"tools": *tools.lock().unwrap()}))),
                "tools/call" => peer.json(&request.response(text_result(&format!("ran {}", request.tool())))),
                "ping" => peer.json(&request.response(json!({}))),
                _ => peer.json(&json!({"jsonrpc": "2.0", "id": request.json["id"], "error": {"code": -32601, "message": "no"}})),
            }
            true
        });
        double
    }

    /// The same, with the name and the tools that a built-in profile expects.
    pub fn like(profile: &str) -> Self {
        let profile = breakgate_policy::Profiles::new(&Default::default()).unwrap().get(profile).unwrap();
        Self::mcp(&profile.server_names[0], &profile.tool_names().collect::<Vec<_>>())
    }

    pub fn with_config(mut self, lines: &str) -> Self {
        self.config = format!("{}{lines}\n", self.config);
        self
    }

    /// Adds a handler above the others.
    pub fn on(&self, handler: impl Fn(&Request, &mut Peer) -> bool + Send + Sync + 'static) {
        self.shared.handlers.lock().unwrap().insert(0, Arc::new(handler));
    }

    /// Answers one MCP method, or calls of one tool.
    pub fn on_only(&self, name: &'static str, handler: impl Fn(&Request, &mut Peer) + Send + Sync + 'static) {
        self.on(move |request, peer| {
            (request.method() == name || request.tool() == name).then(|| handler(request, peer)).is_some()
        });
    }

    pub fn answer(&self, name: &'static str, result: Value) {
        self.on_only(name, move |request, peer| peer.json(&request.response(result.clone())));
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}/mcp", self.address.port())
    }

    pub fn table(&self, name: &str) -> String {
        format!("[upstreams.{name}]\nurl = \"{}\"\n{}", self.url(), self.config)
    }

    pub fn requests(&self) -> Vec<Request> {
        self.shared.requests.lock().unwrap().clone()
    }

    /// The same, and forgets them, so that a long run does not fill the memory.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.shared.requests.lock().unwrap())
    }

    pub fn requests_of(&self, method: &str) -> Vec<Request> {
        self.requests().into_iter().filter(|request| request.method() == method).collect()
    }

    /// The tools of the calls that have arrived.
    pub fn calls(&self) -> Vec<String> {
        self.requests_of("tools/call").iter().map(|request| request.tool().to_owned()).collect()
    }

    #[track_caller]
    pub fn ran_nothing(&self) {
        assert_eq!(self.calls(), [""; 0]);
    }

    pub fn connections(&self) -> usize {
        self.shared.sockets.lock().unwrap().len()
    }

    /// Listens at `address`, which after a stop is the same as before.
    pub fn start(&mut self) {
        let (listener, shared) = (TcpListener::bind(self.address).unwrap(), self.shared.clone());
        self.address = listener.local_addr().unwrap();
        shared.stopped.store(false, SeqCst);
        self.acceptor = Some(thread::spawn(move || {
            for socket in listener.incoming().flatten().take_while(|_| !shared.stopped.load(SeqCst)) {
                let mut sockets = shared.sockets.lock().unwrap();
                let (shared, place) = (shared.clone(), sockets.len());
                sockets.push(Some(socket.try_clone().unwrap()));
                thread::spawn(move || {
                    shared.serve(socket);
                    shared.sockets.lock().unwrap()[place] = None;
                });
            }
        }));
    }

    pub fn stop(&mut self) {
        let Some(acceptor) = self.acceptor.take() else { return };
        self.shared.stopped.store(true, SeqCst);
        let _ = TcpStream::connect(("127.0.0.1", self.address.port()));
        acceptor.join().unwrap();
        self.shared
            .sockets
            .lock()
            .unwrap()
            .iter_mut()
            .filter_map(Option::take)
            .for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }
}

impl Shared {
    fn serve(&self, socket: TcpStream) {
        let _ = socket.set_nodelay(true);
        let plain = socket.try_clone().unwrap();
        let stream: Box<dyn Stream> = match &self.tls {
            Some(tls) => {
                Box::new(rustls::StreamOwned::new(rustls::ServerConnection::new(tls.clone()).unwrap(), plain))
            }
            None => Box::new(plain),
        };
        let mut peer = Peer { stream: BufReader::new(stream), close: false };
        while !peer.close
            && let Some(request) = peer.next_request()
        {
            self.requests.lock().unwrap().push(request.clone());
            let handlers = self.handlers.lock().unwrap().clone();
            if !handlers.iter().any(|handler| handler(&request, &mut peer)) {
                peer.reply(404, "", "");
            }
        }
        let _ = socket.shutdown(Shutdown::Both);
    }
}

impl Drop for Double {
    fn drop(&mut self) {
        self.stop();
    }
}
