//! What lenient debuggers would run, the gate refuses.

use breakgate_test_support::*;

#[test]
fn an_ambiguous_message_is_refused_with_its_cause_and_the_upstream_sees_nothing() {
    let debugger = Double::like("x64dbg");
    let gate = Gate::before(&debugger, "");
    let agent = gate.bearer("a", "admin");
    assert!(agent.tools().contains(&"Echo".to_owned()));
    let seen = debugger.requests().len();
    let call =
        |params: &str| format!(r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{params}}}"#);
    let with_id =
        |id: &str| format!(r#"{{"jsonrpc":"2.0",{id}"method":"tools/call","params":{{"name":"Echo"}}}}"#);
    let good = call(r#"{"name":"Echo"}"#);
    let utf16: Vec<u8> = good.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        (call(r#"{"name":"Echo","name":"run"}"#), -32700, "duplicate key \"name\""),
        (call(r#"{"name":"Echo","n\u0061me":"run"}"#), -32700, "duplicate key \"name\""),
        (call(r#"{"name":"Echo","arguments":{"message":[{"a":1,"a":2}]}}"#), -32700, "duplicate key \"a\""),
        (call(r#"{"name":"Echo","name\u0000":"run"}"#), -32700, "NUL"),
        (call(r#"{"name":"Echo","arguments":{"message":[{"a":1,"\u0061":2}]}}"#), -32700, "duplicate key"),
        (call(r#"{"name":"Echo","arguments":{"message":[{"a\u0000":1}]}}"#), -32700, "NUL"),
        (call(r#"{"name":"Echo","Name":"run"}"#), -32602, "unknown key \"Name\""),
        (call(r#"{"name":"Echo","args":{}}"#), -32602, "unknown key \"args\""),
        (call(r#"{"name":"Echo","arguments":{"message":1,"meſſage":2}}"#), -32602, "only in case"),
        (good.replace("\"params\"", "\"paramſ\""), -32600, "unknown key"),
        (call(r#"["Echo",{}]"#), -32602, "positional"),
        (call(r#"{"name":"Echo","arguments":"{}"}"#), -32602, "`arguments` must be a JSON object"),
        (call(r#"{"name":"Echo","arguments":[]}"#), -32602, "`arguments` must be a JSON object"),
        (call(r#"{"name":["Echo"]}"#), -32602, "`name` must be a string"),
        (
            call(&format!(r#"{{"name":"Echo","arguments":{{"message":{}}}}}"#, "[".repeat(100))),
            -32700,
            "deeper than 64",
        ),
        (with_id(""), -32600, "has no id"),
        (with_id(r#""id":null,"#), -32600, "the id must be"),
        (with_id(r#""id":1.5,"#), -32600, "the id must be"),
        (with_id(r#""id":{},"#), -32600, "the id must be"),
        (format!("[{good}]"), -32600, "batch"),
        (format!("{good}{good}"), -32700, "trailing"),
        (good.replace("2.0", "1.0"), -32600, "`jsonrpc` must be"),
        (r#"{"jsonrpc":"2.0","method":"notifications/run"}"#.into(), -32601, "notifications/run"),
        (String::new(), -32700, "EOF"),
    ];
    let bytes = [(utf16, -32700, "UTF-8"), (b"{\"a\":\"\xff\"}".to_vec(), -32700, "not UTF-8")];
    for (body, code, cause) in
        texts.map(|(text, code, cause)| (text.into_bytes(), code, cause)).into_iter().chain(bytes)
    {
        let answer = Answer::of(agent.post(body));
        assert_eq!(answer.status, 400, "{answer:?}");
        answer.is_rpc_error(code, cause);
    }
    for method in ["Echo", "TOOLS/CALL", "tasks/list", "sampling/createMessage", "skills/list"] {
        agent.ask(method, json!({"name": "Echo"})).is_rpc_error(-32601, method);
    }
    let typed = |media_type| agent.bare(Method::POST).header("content-type", media_type).body(good.clone());
    for (request, status, cause) in [
        (agent.post(good.clone()).header("content-encoding", "gzip"), 415, "compressed"),
        (typed("text/plain"), 415, "application/json"),
        (typed("application/json; charset=utf-16"), 415, "UTF-8"),
    ] {
        let answer = Answer::of(request);
        assert_eq!(answer.status, status);
        answer.is_rpc_error(-32600, cause);
    }
    Answer::of(agent.post(good.clone()).header("mcp-protocol-version", "1999-01-01"))
        .is_rpc_error(-32602, "up to 2025-11-25");
    assert_eq!(debugger.requests().len(), seen);
    gate.audited(json!({"agent": "a", "decision": "deny", "reason": "a batch is not accepted; send one message at a time"}));
    assert_eq!(Answer::of(typed("Application/JSON; charset=\"UTF-8\"")).text(), "ran Echo");
}

#[test]
fn the_upstream_gets_the_judged_call_with_exact_numbers_and_nothing_of_the_clients() {
    let debugger = Double::like("x64dbg");
    debugger.on_only("Echo", |request, peer| {
        let body =
            format!("{{\n\"id\":{},\"result\":{{\r\n\"n\":18446744073709551617}}}}", request.json["id"]);
        peer.reply(200, "Access-Control-Allow-Origin: *\r\nSet-Cookie: a=b\r\n", body);
    });
    let gate = Gate::before(&debugger, "");
    let mut agent = gate.bearer("a", "viewer");
    agent.url += "?ext=dbg";
    let arguments =
        r#"{"message":[18446744073709551615,340282366920938463463374607431768211455,-0,1.10,1E+2,"é"]}"#;
    let body = format!(
        r#"{{ "jsonrpc":"2.0", "id":9007199254740993, "method":"tools/call", "params":{{"_meta":{{"x":1}}, "arguments": {arguments}, "name":"\u0045cho"}} }}"#
    );
    let answer = Answer::of(
        agent
            .post(body)
            .header("cookie", "a=b")
            .header("x-forwarded-for", "192.0.2.1")
            .header("origin", &gate.url),
    );
    assert_eq!(answer.body, r#"{"jsonrpc":"2.0","id":9007199254740993,"result":{"n":18446744073709551617}}"#);
    assert_eq!((answer.header("set-cookie"), answer.header("access-control-allow-origin")), ("", ""));

    let [sent] = &debugger.requests_of("tools/call")[..] else { panic!("not one call") };
    let id = &sent.json["id"];
    assert_eq!(
        sent.body,
        format!(
            r#"{{"jsonrpc":"2.0","id":{id},"method":"tools/call","params":{{"name":"Echo","arguments":{arguments}}}}}"#
        )
    );
    assert_eq!(sent.target(), "/mcp");
    let headers: Vec<_> = sent.headers().map(|(name, _)| name).collect();
    assert_eq!(
        headers,
        ["accept", "content-type", "mcp-session-id", "mcp-protocol-version", "host", "content-length"]
    );
}

#[test]
fn a_message_past_the_limit_is_refused_by_connect_which_goes_on() {
    let debugger = Double::like("x64dbg");
    let gate = Gate::before(&debugger, "");
    let mut client = Connect::start(&gate.joined("a", "viewer"));
    assert_has(client.call("Echo", json!({"message": "x".repeat(5 << 20)})), "longer than 4 MiB");
    client.process.write(b"{\"jsonrpc\":\"2.0\",\"id\":\"twice\",\"method\":\"tools/call\",\"params\":{\"name\":\"Echo\",\"name\":\"run\"}}\r\n");
    assert_has(client.wait_for("id", "twice"), "duplicate key");
    debugger.ran_nothing();
    assert_eq!(client.text("Echo", json!({})), "ran Echo");
}

#[test]
fn sessions_and_ids_belong_to_one_agent() {
    let debugger = Double::like("x64dbg");
    debugger.on_only("WaitForPause", |_, peer| peer.hold());
    let gate = Gate::before(&debugger, "");
    let (mut alice, mut bob) = (gate.bearer("alice", "viewer"), gate.bearer("bob", "viewer"));
    alice.initialize();
    let hijacker = Mcp { session: alice.session.clone(), ..bob.clone() };
    for method in [Method::POST, Method::GET, Method::DELETE] {
        assert_eq!(Answer::of(hijacker.bare(method)).status, 404);
    }
    bob.initialize();
    let mut other_window = alice.clone();
    other_window.initialize();
    let cancel = json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}});
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| alice.call("WaitForPause", json!({})));
        wait_until("the call to start", || !debugger.calls().is_empty());
        assert_eq!((bob.send(&cancel).status, other_window.send(&cancel).status), (202, 202));
        assert_eq!(alice.call("Echo", json!({})).text(), "ran Echo", "a repeated id is still served");
        assert!(!waiting.is_finished());
        alice.send(&cancel);
        waiting.join().unwrap().is_rpc_error(-31003, "cancelled");
    });
    let told = wait_for("the cancellation", || debugger.requests_of("notifications/cancelled").pop());
    assert_eq!(told.json["params"]["requestId"], debugger.requests_of("tools/call")[0].json["id"]);
}
