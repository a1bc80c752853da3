//! Bodies and tables have an end, and a message with a part missing harms nothing.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use breakgate_test_support::{
    http::{Events, call, request},
    *,
};

use crate::code_flow::setting;

/// By hand, so that nothing is sent past the point of refusal: unread bytes could reset the connection.
fn post(gate: &Gate, path: &str, headers: &str, body: &str) -> String {
    let pin: breakgate_certs::Pin = gate.text(&["ca"], "fingerprint").parse().unwrap();
    let mut config = pin.client_config().unwrap();
    config.alpn_protocols.clear();
    let tls = rustls::ClientConnection::new(config.into(), "localhost".try_into().unwrap()).unwrap();
    let socket = TcpStream::connect(("127.0.0.1", gate.port)).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let (mut stream, mut answer) = (rustls::StreamOwned::new(tls, socket), String::new());
    let usual =
        format!("Host: 127.0.0.1:{}\r\nConnection: close\r\nContent-Type: application/json", gate.port);
    stream
        .write_all(format!("POST {path} HTTP/1.1\r\n{usual}\r\n{headers}\r\n\r\n{body}").as_bytes())
        .unwrap();
    let _ = stream.read_to_string(&mut answer);
    answer
}

#[test]
fn a_body_past_its_limit_is_refused_whether_or_not_its_length_is_announced() {
    let (debugger, gate) = setting("");
    let agent = gate.bearer("a", "viewer");
    let message = call("Echo", json!({})).to_string();
    let padded = |size: usize| message.clone() + &" ".repeat(size - message.len());
    for (path, limit, status, cause) in [
        ("/mcp", 4 << 20, 413, "4 MiB"),
        ("/token", 32 << 10, 400, "32 KiB"),
        ("/register", 32 << 10, 400, "32 KiB"),
        ("/revoke", 32 << 10, 400, "32 KiB"),
    ] {
        let size = limit + 1;
        for (framing, body) in [
            (format!("Content-Length: {size}"), String::new()),
            ("Transfer-Encoding: chunked".into(), format!("{size:x}\r\n{}", padded(size))),
        ] {
            let answer =
                post(&gate, path, &format!("Authorization: {}\r\n{framing}", agent.authorization), &body);
            assert!(
                answer.starts_with(&format!("HTTP/1.1 {status}")) && answer.contains(cause),
                "{path}: {answer}"
            );
        }
    }
    debugger.ran_nothing();
    assert_eq!(Answer::of(agent.post(padded(4 << 20))).text(), "ran Echo");
}

#[test]
fn an_agents_sessions_and_requests_under_way_are_bounded_and_take_no_room_from_another() {
    let debugger = Double::mcp("x64dbg-MCP Server", &["Echo"]);
    let gate = Gate::before(&debugger, "");
    let (mut greedy, other) = (gate.bearer("a", "viewer"), gate.bearer("b", "viewer"));
    greedy.client = http::client(&gate.read("gate/ca.pem")).build().unwrap();
    let (others_session, _others_stream) = other.over_sse();
    let ping = |client: &Mcp| client.ask("ping", json!({}));

    let (oldest, mut stream) = greedy.over_sse();
    (0..1023).for_each(|_| drop(greedy.over_sse()));
    assert_eq!(ping(&oldest).status, 202);
    drop(greedy.over_sse());
    assert_eq!((ping(&oldest).status, ping(&others_session).status), (404, 202));
    assert_eq!(stream.find(|message| message["id"] != 1), None);

    // HTTP/2 has only so many streams on one connection.
    let clients = [(); 8]
        .map(|()| Mcp { client: http::client(&gate.read("gate/ca.pem")).build().unwrap(), ..greedy.clone() });
    let listen = |client: &Mcp| {
        let filter = json!({"notifications": {"toolsListChanged": true}});
        Events::of(http::modern(client, "subscriptions/listen", filter, json!({})))
    };
    let mut open: Vec<_> = clients.iter().cycle().take(1024).map(listen).collect();
    ping(&greedy).is_rpc_error(-31002, "1024 requests under way");
    ping(&other).result();
    open.pop();
    wait_until("room", || ping(&greedy).json().get("result").is_some());
}

/// The value with one member, at any depth, left out or of another type.
fn variants(value: &Value) -> Vec<Value> {
    let mut all = Vec::new();
    for (key, member) in value.as_object().into_iter().flatten() {
        let mut without = value.clone();
        without.as_object_mut().unwrap().remove(key);
        let others = [json!(null), json!(-1), json!(""), json!([]), json!({})];
        for other in others.into_iter().chain(variants(member)) {
            let mut changed = value.clone();
            changed[key] = other;
            all.push(changed);
        }
        all.push(without);
    }
    all
}

#[test]
fn a_member_that_is_missing_or_of_the_wrong_type_gets_an_answer_and_no_panic() {
    let (_debugger, gate) = setting("");
    let agent = gate.bearer("a", "viewer");
    let completion =
        json!({"ref": {"type": "ref/prompt", "name": "a"}, "argument": {"name": "a", "value": ""}});
    let messages = [
        request("initialize", http::hello("2025-11-25")),
        request(
            "tools/call",
            json!({"name": "Echo", "arguments": {"message": ""}, "_meta": {"progressToken": 1}}),
        ),
        call("gate_read_output", json!({"output_id": "a", "offset": 0})),
        request("tools/list", json!({"cursor": "a"})),
        request("resources/read", json!({"uri": "a://b"})),
        request("prompts/get", json!({"name": "a", "arguments": {"a": "b"}})),
        request("completion/complete", completion),
        request("logging/setLevel", json!({"level": "info"})),
        request("tasks/get", json!({"taskId": "a"})),
        json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}),
        json!({"jsonrpc": "2.0", "id": "a", "error": {"code": 1, "message": "a"}}),
    ];
    for message in messages.iter().flat_map(variants) {
        let answer = agent.send(&message);
        assert!([200, 202, 400].contains(&answer.status), "{message}: {answer:?}");
        assert!(answer.status == 202 || answer.json()["error"]["code"] != -32603, "{message}: {answer:?}");
    }
    let mut registration = keyed::Key::default().registration();
    (registration["redirect_uris"], registration["client_name"]) = (json!([browser::CALLBACK]), json!("a"));
    for metadata in variants(&registration) {
        let answer = browser::register(&gate, metadata.clone());
        assert!([201, 400, 401].contains(&answer.status), "{metadata}: {answer:?}");
    }
    assert_lacks(gate.process.stderr(), "panicked");
}
