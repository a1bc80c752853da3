//! What one agent starts is its own: requests, progress, questions, tasks and large outputs.

use std::sync::{Arc, Barrier};

use breakgate_test_support::{
    double::text_result,
    http::{Events, call, modern},
    *,
};

#[test]
fn two_agents_with_the_same_ids_neither_see_nor_cancel_each_other() {
    for config in ["", "shared = true"] {
        let (debugger, finish) = (Double::like("x64dbg").with_config(config), Arc::new(Barrier::new(3)));
        let waiting = finish.clone();
        debugger.on_only("Echo", move |request, peer| {
            let params = &request.json["params"];
            let whose = params["arguments"]["message"].as_str().unwrap();
            let progress =
                json!({"progressToken": params["_meta"]["progressToken"], "progress": 1, "message": whose});
            peer.start_events();
            peer.event(&json!({"jsonrpc": "2.0", "method": "notifications/progress", "params": progress}));
            waiting.wait();
            peer.event(&request.response(text_result(whose)));
        });
        let gate = Gate::before(&debugger, "");
        let [(alice, mut hers), (_, mut his)] = ["alice", "bob"].map(|name| {
            let (agent, mut request) = (gate.bearer(name, "viewer"), call("Echo", json!({"message": name})));
            request["params"]["_meta"] = json!({"progressToken": 7});
            let mut events = Events::of(agent.post(request.to_string()));
            assert_eq!(
                events.next().unwrap()["params"],
                json!({"progressToken": 7, "progress": 1, "message": name})
            );
            (agent, events)
        });
        alice.send(
            &json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}),
        );
        assert_has(hers.next().unwrap(), "cancelled");
        let cancelled =
            wait_for("the cancellation", || debugger.requests_of("notifications/cancelled").pop());
        let calls = debugger.requests_of("tools/call");
        assert_eq!(cancelled.json["params"]["requestId"], calls[0].json["id"]);
        assert_eq!(cancelled.header("mcp-session-id"), calls[0].header("mcp-session-id"));
        assert_eq!(
            calls[0].header("mcp-session-id") == calls[1].header("mcp-session-id"),
            !config.is_empty()
        );
        finish.wait();
        assert_eq!(his.next().unwrap()["result"], text_result("bob"));
    }
}

#[test]
fn a_question_goes_to_the_caller_of_its_era_and_only_that_agent_can_answer() {
    let debugger = Double::like("x64dbg").with_config("client_requests = [\"elicitation\"]");
    debugger.on_only("Echo", |_, peer| {
        peer.start_events();
        peer.event(&json!({"jsonrpc": "2.0", "id": "s", "method": "sampling/createMessage", "params": {}}));
        peer.event(&json!({"jsonrpc": "2.0", "id": "e", "method": "elicitation/create", "params": {"message": "go?"}}));
        peer.hold();
    });
    let answers = |id: &str| -> Vec<_> {
        debugger.requests().into_iter().map(|request| request.json).filter(|json| json["id"] == id).collect()
    };
    let gate = Gate::before(&debugger, "");
    let (mut alice, bob) = (gate.bearer("alice", "viewer"), gate.bearer("bob", "viewer"));
    alice.initialize();
    let mut events = Events::of(alice.post(call("Echo", json!({})).to_string()));
    let question = events.next().unwrap();
    assert_eq!(question["method"], "elicitation/create");
    for (agent, action) in [(&bob, "accept"), (&alice, "decline")] {
        agent.send(&json!({"jsonrpc": "2.0", "id": question["id"], "result": {"action": action}}));
    }
    assert_eq!(wait_for("the answer", || answers("e").into_iter().next())["result"]["action"], "decline");
    assert_eq!(answers("s")[0]["error"]["code"], -32601);

    let other_era = modern(&bob, "tools/call", json!({"name": "Echo"}), json!({"elicitation": {}}));
    std::thread::spawn(move || other_era.send());
    assert_eq!(wait_for("the refusal", || answers("e").into_iter().nth(1))["error"]["code"], -32601);
    let offered = debugger.requests_of("initialize");
    assert_eq!(offered.last().unwrap().json["params"]["capabilities"], json!({}));
}

#[test]
fn a_task_belongs_to_the_agent_whose_call_started_it_whichever_token_it_has() {
    let debugger = Double::like("x64dbg").with_config("shared = true");
    let capabilities =
        json!({"tools": {}, "tasks": {"list": {}, "cancel": {}, "requests": {"tools": {"call": {}}}}});
    debugger.answer(
        "initialize",
        json!({"protocolVersion": "2025-11-25", "capabilities": capabilities, "serverInfo": {"name": "x64dbg-MCP Server"}}),
    );
    let task = json!({"taskId": "t1", "status": "working"});
    debugger.answer("Echo", json!({"task": task}));
    debugger.answer("tasks/list", json!({"tasks": [task]}));
    debugger.answer("tasks/result", text_result("finished"));
    let gate = Gate::before(&debugger, "[profiles.x64dbg]\ntasks = true");
    let (mut alice, mut bob) =
        (Connect::start(&gate.joined("alice", "viewer")), gate.bearer("bob", "viewer"));
    bob.initialize();
    assert_eq!(alice.ask("tools/call", json!({"name": "Echo", "task": {}}))["result"]["task"], task);
    for method in ["tasks/get", "tasks/result", "tasks/cancel"] {
        bob.ask(method, json!({"taskId": "t1"})).is_rpc_error(-32602, "Unknown task");
        assert!(debugger.requests_of(method).is_empty());
    }
    assert_eq!(bob.ask("tasks/list", json!({})).result()["tasks"], json!([]));
    gate.run(&["token", "rotate", "alice"]).ok();
    assert_eq!(alice.ask("tasks/list", json!({}))["result"]["tasks"], json!([task]));
    assert_eq!(alice.ask("tasks/result", json!({"taskId": "t1"}))["result"], text_result("finished"));
}

/// Has `server_health` cut its result short and link to `origin`. Returns the id for the rest.
fn cut_short(ida: &Double, agent: &Mcp, origin: std::net::SocketAddr) -> String {
    let link = format!("http://{origin}/output/3f2a-77.json");
    let mut result = text_result(&format!("Output truncated. Run: curl {link}"));
    result["_meta"] = json!({"ida_mcp": {"download_url": link}});
    ida.answer("server_health", result);
    let answer = agent.call("server_health", json!({}));
    assert_lacks(&answer.body, "/output/");
    answer.text().split('"').nth(1).unwrap().to_owned()
}

#[test]
fn a_large_output_is_paged_to_its_agent_alone_and_fetched_only_from_the_upstream() {
    let (ida, bystander, whole) =
        (Double::like("ida-pro-mcp"), Double::blank(None), "é sub_401000\n".repeat(9_001));
    let text = whole.clone();
    ida.on(move |request, peer| {
        (request.target() == "/output/3f2a-77.json").then(|| peer.reply(200, "", &text)).is_some()
    });
    let gate = Gate::before(&ida, "");
    let (alice, bob) = (gate.bearer("alice", "viewer"), gate.bearer("bob", "viewer"));
    let id = cut_short(&ida, &alice, ida.address);
    bob.call("gate_read_output", json!({"output_id": id})).is_tool_error("no such output");
    let (mut read, mut pages) = (String::new(), 0);
    while read.len() < whole.len() {
        read += &alice.call("gate_read_output", json!({"output_id": id, "offset": read.len()})).text();
        pages += 1;
    }
    assert_eq!((read == whole, pages), (true, 4));
    alice.call("gate_read_output", json!({"output_id": id, "offset": 1})).is_tool_error("`offset`");

    let id = cut_short(&ida, &alice, bystander.address);
    alice.call("gate_read_output", json!({"output_id": id})).is_tool_error("worker");
    assert_eq!(bystander.connections(), 0);
}

#[test]
fn a_session_outlives_its_agents_refresh_and_opens_to_no_other_agent() {
    let (debugger, gate) = crate::code_flow::setting("");
    let flow = browser::Flow::new(&gate);
    let tokens = flow.tokens(&["alice"]);
    let mut alice = flow.agent(&tokens);
    alice.initialize();
    let in_her_session = |tokens: &Value| Mcp { session: alice.session.clone(), ..flow.agent(tokens) };
    let bob = in_her_session(&flow.tokens(&["bob"]));
    for request in
        [bob.post(call("Echo", json!({})).to_string()), bob.bare(Method::GET), bob.bare(Method::DELETE)]
    {
        assert_eq!(Answer::of(request).status, 404);
    }
    debugger.ran_nothing();
    let refreshed = in_her_session(&Answer::of(flow.refresh(&tokens, &[])).json());
    assert_ne!(refreshed.authorization, alice.authorization);
    assert_eq!(refreshed.call("Echo", json!({})).text(), "ran Echo");
}
