//! A session with an upstream that is lost or fails to start: no call runs twice, or on another target.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use breakgate_test_support::*;

/// Has the double answer `status` to the session of its last call from now on.
fn forget_last_session(debugger: &Double, status: u16) {
    let forgotten = debugger.requests_of("tools/call").pop().unwrap();
    debugger.on(move |request, peer| {
        let is_it = request.header("mcp-session-id") == forgotten.header("mcp-session-id");
        let error = json!({"code": -32000, "message": "No valid session ID"});
        let body = json!({"jsonrpc": "2.0", "id": request.json["id"], "error": error});
        is_it.then(|| peer.reply(status, "", body.to_string())).is_some()
    });
}

#[test]
fn each_agent_is_told_once_that_a_session_that_was_changed_has_started_afresh() {
    for (config, is_bob_told) in [("", false), ("shared = true", true)] {
        let debugger = Double::like("x64dbg").with_config(config);
        let gate = Gate::before(&debugger, "");
        let (alice, bob) = (gate.bearer("alice", "debugger"), gate.bearer("bob", "viewer"));
        bob.call("Echo", json!({})).text();
        alice.call("StepInto", json!({})).text();
        forget_last_session(&debugger, 404);
        alice.call("StepOver", json!({})).is_tool_error("started afresh");
        assert_eq!(bob.call("GetPEB", json!({})).body.contains("started afresh"), is_bob_told);
        alice.call("StepOut", json!({})).text();
        bob.call("Echo", json!({})).text();
        let steps: Vec<_> = debugger.calls().into_iter().filter(|tool| tool.starts_with("Step")).collect();
        assert_eq!(steps, ["StepInto", "StepOver", "StepOut"]);
    }
}

#[test]
fn a_call_that_was_approved_for_one_session_does_not_run_in_the_next() {
    let debugger = Double::like("x64dbg");
    let roles = "approval_wait = '20s'\nroles.careful = { extends = 'debugger', ask = ['StepOver'] }";
    let gate = Gate::before(&debugger, roles);
    let agent = gate.bearer("a", "careful");
    agent.call("StepInto", json!({})).text();
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| agent.call("StepOver", json!({})));
        let id = gate.waiting_call();
        forget_last_session(&debugger, 404);
        agent.call("Echo", json!({})).is_tool_error("started afresh");
        gate.run(&["approve", &id, "--yes"]).ok();
        waiting.join().unwrap().is_tool_error("started afresh");
    });
    assert_eq!(debugger.calls(), ["StepInto", "Echo"]);
}

#[test]
fn an_edit_that_ends_the_sessions_is_told_of_also_to_a_reader_of_resources() {
    let ida = Double::like("ida-pro-mcp").with_config("classes.annotate = ['touch']");
    ida.tools.lock().unwrap().push(double::tool("touch"));
    let gate = Gate::before(&ida, "");
    let agent = gate.bearer("a", "analyst");
    agent.call("touch", json!({})).text();
    gate.edit_config(|config| config.replace("classes.", "shared = true\nclasses."));
    gate.process.wait_for_line("is in force");
    agent.ask("resources/read", json!({"uri": "ida://cursor"})).is_rpc_error(-31001, "started afresh");
    assert!(ida.requests_of("resources/read").is_empty());
}

#[test]
fn a_400_ends_only_a_session_that_it_may_be_about_and_is_no_outage() {
    let [one, two] = [(); 2].map(|()| Double::like("x64dbg"));
    one.on_only("GetPEB", |request, peer| {
        let error = json!({"code": -32602, "message": "bad address"});
        peer.reply(400, "", json!({"jsonrpc": "2.0", "id": request.json["id"], "error": error}).to_string());
    });
    let gate = Gate::start(Home::with_config(&(one.table("one") + &two.table("two"))), &[]);
    let (alice, bob) = (gate.bearer("alice", "viewer"), gate.bearer("bob", "viewer"));
    let at_one = |tool| alice.call(tool, json!({"gate_instance": "one"}));
    at_one("GetPEB").is_rpc_error(-32602, "bad address");
    at_one("Echo").text();
    assert_eq!(one.requests_of("initialize").len(), 1);

    forget_last_session(&one, 400);
    at_one("Echo").is_tool_error("in a new session");
    bob.call("Echo", json!({})).is_tool_error("Several instances");
    at_one("Echo").text();
    two.ran_nothing();

    // What a restarted server of the TypeScript SDK says.
    let error = json!({"code": -32000, "message": "Bad Request: Server not initialized"});
    one.on_only("Echo", move |_, peer| peer.reply(400, "", json!({"id": null, "error": error}).to_string()));
    at_one("Echo").is_tool_error("in a new session");
}

#[test]
fn a_call_is_not_sent_again_when_its_session_ends_before_its_set_up() {
    let debugger = Double::like("gdb-mcp");
    debugger.answer("attach_to_pid", double::text_result(r#"{"session_id": "s"}"#));
    debugger.on_only("gdb_command", |_, peer| peer.reply(404, "", ""));
    let gate = Gate::before(&debugger, "roles.attacher.allow = ['attach_to_pid']");
    let attach = ["call", "attach_to_pid", r#"{"pid": 1, "load_init": false}"#];
    gate.joined("a", "attacher").run(&attach).fails_with("may have run");
    assert_eq!(debugger.calls(), ["attach_to_pid", "gdb_command"]);
}

#[test]
fn on_start_is_not_sent_again_to_the_same_debugger() {
    let mut debugger =
        Double::like("x64dbg").with_config("on_start = [{ tool = 'LoadBinary' }, { tool = 'run' }]");
    // It hands out no sessions, as the real one does not.
    let about = json!({"name": "x64dbg-MCP Server"});
    debugger.answer("initialize", json!({"protocolVersion": "2024-11-05", "serverInfo": about}));
    let is_mended = Arc::new(AtomicBool::new(false));
    let runs = is_mended.clone();
    debugger.on_only("run", move |request, peer| {
        peer.json(&request.response(json!({"content": [], "isError": !runs.load(SeqCst)})));
    });
    let gate = Gate::before(&debugger, "");
    let agent = gate.bearer("a", "viewer");
    let is_held_back = |rounds| {
        agent.call("Echo", json!({})).is_tool_error("is not sent again");
        assert_eq!(debugger.calls(), ["LoadBinary", "run"].repeat(rounds));
    };
    is_held_back(1);
    gate.edit_config(|config| config + "\n");
    wait_until("a second try", || !agent.call("Echo", json!({})).body.contains("is not sent again"));
    is_held_back(2);

    debugger.stop();
    agent.call("Echo", json!({})).is_tool_error("not reachable");
    is_mended.store(true, SeqCst);
    debugger.start();
    agent.call("Echo", json!({})).text();
    assert_eq!(debugger.calls().len(), 7);

    // The gate's session ends, and the debugger goes on.
    debugger.on_only("GetPEB", |_, peer| peer.reply(401, "", ""));
    agent.call("GetPEB", json!({})).is_tool_error("wants a token");
    agent.call("Echo", json!({})).text();
    assert_eq!(debugger.calls()[7..], ["GetPEB", "Echo"]);
}
