//! The trivial upstream: a double with x64dbg's name and tools. It keeps connections open except after
//! `GetThreads`, and answers `GetPEB` with an event.

use std::{
    io::{BufRead, BufReader, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::Arc,
    thread,
};

use breakgate_test_support::{Value, double::text_result, json};

pub const SMALL_TEXT: &str = "00401000  4D 5A 90 00 03 00 00 00  04 00 00 00 FF FF 00 00";

/// Reads an HTTP message, whose body has a length or comes in chunks. Returns its first line.
pub fn read_message(stream: &mut impl BufRead, body: &mut Vec<u8>) -> Option<String> {
    let line = |stream: &mut dyn BufRead| {
        let mut line = String::new();
        stream
            .read_line(&mut line)
            .ok()
            .filter(|length| *length > 0)
            .map(|_| line.trim_end().to_ascii_lowercase())
    };
    let (first, mut length, mut is_chunked) = (line(stream)?, 0, false);
    while let header = line(stream)?
        && !header.is_empty()
    {
        length = header.strip_prefix("content-length: ").map_or(Some(length), |text| text.parse().ok())?;
        is_chunked |= header == "transfer-encoding: chunked";
    }
    body.resize(length, 0);
    stream.read_exact(body).ok()?;
    while is_chunked {
        let (start, size) = (body.len(), usize::from_str_radix(&line(stream)?, 16).ok()?);
        body.resize(start + size, 0);
        stream.read_exact(&mut body[start..]).ok()?;
        is_chunked = line(stream).is_some() && size > 0;
    }
    Some(first)
}

pub fn start() -> SocketAddr {
    let profile = breakgate_policy::Profiles::new(&Default::default()).unwrap().get("x64dbg").unwrap();
    let property = json!({"type": "string", "description": "An address, a symbol or an expression."});
    let tool = |name| {
        json!({"name": name, "description": format!("{name}: {}", "Acts on the debugged process. ".repeat(5)),
        "inputSchema": {"type": "object", "properties": {"address": property, "size": property}, "required": ["address"]}})
    };
    let dump = |size: usize| text_result(&format!("{SMALL_TEXT}\n").repeat(size / (SMALL_TEXT.len() + 2)));
    let results = Arc::new(
        [
            json!({"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": profile.server_names[0]}}),
            json!({"tools": profile.tool_names().map(tool).collect::<Vec<_>>()}),
            dump(1 << 20), dump(10 << 20),
            text_result(SMALL_TEXT),
        ]
        .map(|result| result.to_string()),
    );
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let results = results.clone();
            thread::spawn(move || serve(socket, &results));
        }
    });
    address
}

fn serve(mut socket: TcpStream, [hello, tools, large, huge, small]: &[String; 5]) -> Option<()> {
    socket.set_nodelay(true).ok()?;
    let (mut requests, mut body) = (BufReader::new(socket.try_clone().ok()?), Vec::new());
    loop {
        read_message(&mut requests, &mut body)?;
        let request: Value = serde_json::from_slice(&body).unwrap_or_default();
        let result = match (request["method"].as_str(), request["params"]["name"].as_str()) {
            _ if request["id"].is_null() => {
                socket.write_all(b"HTTP/1.1 202 Accepted\r\nContent-Length: 0\r\n\r\n").ok()?;
                continue;
            }
            (Some("initialize"), _) => hello,
            (Some("tools/list"), _) => tools,
            (_, Some("GetMemoryMap")) => large,
            (_, Some("ListModules")) => huge,
            _ => small,
        };
        let start = format!(r#"{{"jsonrpc":"2.0","id":{},"result":"#, request["id"]);
        let closes = if request["params"]["name"] == "GetThreads" { "Connection: close\r\n" } else { "" };
        let (kind, before, after) = if request["params"]["name"] == "GetPEB" {
            ("text/event-stream", "data: ", "\n\n")
        } else {
            ("application/json", "", "")
        };
        let length = before.len() + start.len() + result.len() + 1 + after.len();
        let reply = format!(
            "HTTP/1.1 200 OK\r\n{closes}Content-Type: {kind}\r\nContent-Length: {length}\r\n\r\n{before}{start}{result}}}{after}"
        );
        socket.write_all(reply.as_bytes()).ok().filter(|()| closes.is_empty())?;
    }
}
