//! Ways around the decision: another revision, a batch, a chained command, or text that leaves the body.

use breakgate_test_support::{
    http::{call, modern},
    *,
};

#[test]
fn a_denial_is_the_same_in_every_revision_and_transport_and_in_none() {
    let debugger = Double::like("x64dbg");
    let gate = Gate::before(&debugger, "");
    let agent = gate.bearer("a", "debugger");
    let (poster, mut events) = agent.over_sse();
    let mut each_way = |tool: &str, arguments: Value| {
        let message = call(tool, arguments);
        let mut answers = vec![agent.send(&message).json()];
        for revision in ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25"] {
            let mut in_session = agent.clone();
            in_session.session =
                Some(agent.ask("initialize", http::hello(revision)).header("mcp-session-id").into());
            for client in [&agent, &in_session, &agent.at("/mcp/debugger")] {
                let request = client.post(message.to_string()).header("mcp-protocol-version", revision);
                answers.push(Answer::of(request).json());
            }
        }
        answers.push(Answer::of(modern(&agent, "tools/call", message["params"].clone(), json!({}))).json());
        poster.send(&message);
        answers.extend(events.find(|answer| answer["id"] == 1));
        let words = |answer: &Value| json!([answer["error"], answer["result"]["content"]]).to_string();
        let words: Vec<_> = answers.iter().map(words).collect();
        assert_eq!(words, vec![words[0].clone(); 15]);
        words[0].clone()
    };
    assert_has(each_way("LoadBinary", json!({})), "Unknown tool");
    assert_has(each_way("SetBreakpoint", json!({"target": "1;run"})), "must be an address");
    debugger.ran_nothing();
    assert_has(each_way("StepInto", json!({})), "ran StepInto");
}

#[test]
fn a_batch_is_refused_under_every_media_type_on_both_transports() {
    let debugger = Double::like("x64dbg");
    let gate = Gate::before(&debugger, "");
    let agent = gate.bearer("a", "viewer");
    let (poster, _events) = agent.over_sse();
    let batch = format!(" [{}]", call("Echo", json!({})));
    for client in [&agent, &poster] {
        for (media_type, status) in [
            (Some("application/json"), 400),
            (Some("Application/JSON; charset=utf-8"), 400),
            (Some("application/json-rpc"), 415),
            (Some("text/plain"), 415),
            (Some("application/x-www-form-urlencoded"), 415),
            (None, 415),
        ] {
            let request = client.bare(Method::POST).body(batch.clone());
            let answer = Answer::of(
                media_type.iter().fold(request, |request, name| request.header("content-type", *name)),
            );
            assert_eq!(answer.status, status, "{media_type:?}");
            answer.is_rpc_error(-32600, if status == 400 { "batch" } else { "application/json" });
        }
    }
    debugger.ran_nothing();
}

#[test]
fn an_allowed_command_with_another_behind_it_is_refused() {
    let debugger = Double::like("gdb-mcp");
    let gate = Gate::before(&debugger, "");
    let agent = gate.bearer("a", "viewer");
    let run = |command: &str| agent.call("gdb_command", json!({"session_id": "1", "command": command}));
    for separator in [";", " ; ", "\n", "\r"] {
        run(&format!("x/s $rsi{separator}shell id")).is_tool_error("`command` must be");
    }
    agent
        .call("batch_commands", json!({"session_id": "1", "commands": ["x/s $rsi", "shell id"]}))
        .is_tool_error("`commands` must be");
    debugger.ran_nothing();
    assert_eq!(run("x/s $rsi").text(), "ran gdb_command");
}

#[test]
fn no_text_or_header_of_a_clients_reaches_the_head_of_an_upstream_request() {
    const TEXT: &str = "/../planted?planted#\r\nPlanted: planted";
    let debugger = Double::like("x64dbg");
    let gate = Gate::before(&debugger, "");
    let mut agent = gate.bearer("planted", "viewer").at("/mcp/debugger?planted=planted");
    let mut hello = http::hello("2025-11-25");
    hello["clientInfo"]["name"] = TEXT.into();
    agent.session = Some(agent.ask("initialize", hello).header("mcp-session-id").into());
    let mut message = call("Echo", json!({"message": TEXT}));
    (message["id"], message["params"]["_meta"]) = (TEXT.into(), json!({"progressToken": TEXT}));
    let headers = [
        "mcp_session_id",
        "x_forwarded_for",
        "x-original-url",
        "x-http-method-override",
        "proxy-authorization",
        "last-event-id",
        "mcp-param-message",
        "user-agent",
    ];
    let request = agent.post(message.to_string()).header("connection", "mcp-session-id, content-type");
    let request = headers.iter().fold(request, |request, name| request.header(*name, "planted"));
    assert_eq!(Answer::of(request).text(), "ran Echo");
    agent.call("Echo", json!({})).text();

    let [dressed, plain] = &debugger.requests_of("tools/call")[..] else { panic!("not two calls") };
    assert_eq!(dressed.json["params"]["arguments"]["message"], TEXT);
    let head =
        |request: &double::Request| request.head.replace(&format!("length: {}", request.body.len()), "");
    assert_eq!(head(dressed), head(plain));
    for request in debugger.requests() {
        for own in ["planted", &agent.authorization, agent.session.as_ref().unwrap()] {
            assert_lacks(&request.head, own);
        }
    }
}

/// The revision 2026-07-28 lets a server ask for an argument in a header.
#[test]
fn an_argument_that_an_upstream_wants_in_a_header_stays_inside_that_header() {
    let debugger = Double::mcp("mine", &["find"]).with_config("classes = { read = ['find'] }");
    debugger.tools.lock().unwrap()[0]["inputSchema"]["properties"] =
        json!({"place": {"type": "string", "x-mcp-header": "Place"}});
    debugger.on_only("initialize", |_, peer| peer.reply(400, "", ""));
    debugger.answer(
        "server/discover",
        json!({"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}),
    );
    let gate = Gate::before(&debugger, "");
    gate.bearer("a", "viewer").call("find", json!({"place": "a\r\nPlanted: 1"})).text();
    let sent = debugger.requests_of("tools/call").pop().unwrap();
    assert_eq!(
        (sent.header("mcp-param-place"), sent.header("planted")),
        (Some("=?base64?YQ0KUGxhbnRlZDogMQ==?="), None)
    );
}
