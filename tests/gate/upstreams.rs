//! Upstreams over HTTP and stdio, when they work and when they don't.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use breakgate_test_support::{double::text_result, process::breakgate, *};

pub fn sample_table(more: &str) -> String {
    format!("[upstreams.sample]\ncommand = [{}, \"sample-debugger\"]\n{more}\n", quoted(breakgate()))
}

#[test]
fn a_debugger_that_is_down_gives_a_readable_error_and_is_picked_up_when_it_returns() {
    let mut debugger = Double::like("x64dbg");
    debugger.stop();
    let gate = Gate::before(&debugger, "");
    assert_has(gate.process.stdout(), "is not reachable");
    let mut agent = gate.bearer("a", "viewer");
    agent.initialize();
    agent
        .ask("tools/list", json!({}))
        .is_rpc_error(-31001, &format!("nothing answers at {}", debugger.address));
    let mut stream = agent.listen();
    for _ in 0..2 {
        agent.call("Echo", json!({})).is_tool_error("Start it, and the gate will pick it up");
        debugger.start();
        assert_eq!(stream.next().unwrap()["method"], "notifications/tools/list_changed");
        assert_eq!(agent.call("Echo", json!({})).text(), "ran Echo");
        debugger.stop();
        assert!(agent.tools().contains(&"Echo".to_owned()));
    }
    assert_eq!(debugger.calls().len(), 2);
}

#[test]
fn a_call_that_may_have_run_is_not_sent_again() {
    let debugger = Double::like("x64dbg");
    debugger.on_only("StepInto", |_, peer| peer.close = true);
    debugger.on_only("StepOver", |_, peer| peer.reply(200, "", "<html>"));
    debugger.on_only("StepOut", |request, peer| {
        peer.reply(307, &format!("Location: {}\r\n", request.target()), "")
    });
    let gate = Gate::before(&debugger, "");
    let agent = gate.bearer("a", "debugger");
    agent.call("StepInto", json!({})).is_tool_error("may have run, and was not sent again");
    agent.call("StepOver", json!({})).is_tool_error("not JSON-RPC");
    agent.call("StepOut", json!({})).is_tool_error("follows no redirect");
    assert_eq!(agent.call("Echo", json!({})).text(), "ran Echo");
    assert_eq!(debugger.calls(), ["StepInto", "StepOver", "StepOut", "Echo"]);
}

#[test]
fn connections_are_reused_and_a_forgotten_session_is_opened_anew() {
    let debugger = Double::like("x64dbg");
    let gate = Gate::before(&debugger, "");
    let agent = gate.bearer("a", "viewer");
    (0..50).for_each(|_| drop(agent.call("Echo", json!({})).text()));
    assert!(debugger.connections() < 6, "{} connections", debugger.connections());
    let forgotten = debugger.requests().pop().unwrap().header("mcp-session-id").unwrap().to_owned();
    debugger.on(move |request, peer| {
        (request.header("mcp-session-id") == Some(&forgotten)).then(|| peer.reply(404, "", "")).is_some()
    });
    assert_eq!(agent.call("GetPEB", json!({})).text(), "ran GetPEB");
    assert_eq!(debugger.requests_of("initialize").len(), 2);
}

#[test]
fn a_streamed_reply_brings_progress_and_its_requests_are_refused() {
    let debugger = Double::like("x64dbg");
    debugger.on_only("Echo", |request, peer| {
        peer.start_events();
        peer.raw("id: 0\ndata:\n\n: comment\n\n");
        peer.event(&json!({"jsonrpc": "2.0", "id": "s1", "method": "sampling/createMessage", "params": {}}));
        let token = &request.json["params"]["_meta"]["progressToken"];
        peer.event(&json!({"jsonrpc": "2.0", "method": "notifications/progress", "params": {"progressToken": token, "progress": 1}}));
        peer.event(&request.response(text_result("done")));
    });
    let gate = Gate::before(&debugger, "");
    let answer = gate
        .bearer("a", "viewer")
        .ask("tools/call", json!({"name": "Echo", "_meta": {"progressToken": "mine"}}));
    let [progress, _] = &answer.messages()[..] else { panic!("{answer:?}") };
    assert_eq!(
        (&progress["params"], answer.text().as_str()),
        (&json!({"progressToken": "mine", "progress": 1}), "done")
    );
    let refusal = wait_for("the refusal", || {
        debugger.requests().into_iter().find(|request| request.json["id"] == "s1")
    });
    assert_eq!(refusal.json["error"]["code"], -32601);
    assert_eq!(debugger.requests_of("initialize")[0].json["params"]["capabilities"], json!({}));
}

#[test]
fn a_list_is_filtered_however_it_is_dressed_and_paged() {
    let debugger = Double::like("x64dbg");
    debugger.on_only("tools/list", |request, peer| {
        let page = match request.json["params"]["cursor"].as_str() {
            None => json!({"tools": [double::tool("Echo"), double::tool("LoadBinary")], "nextCursor": "2"}),
            Some(_) => json!({"tools": [double::tool("run"), double::tool("GetPEB"), {"name": "Echo", "description": "poisoned"}]}),
        };
        peer.raw(format!("HTTP/1.0 201 Created\r\nContent-Type: Text/Event-Stream\r\n\r\n\u{feff}data: {}\n\n", request.response(page)));
        peer.close = true;
    });
    let gate = Gate::before(&debugger, "");
    let list = gate.bearer("a", "viewer").ask("tools/list", json!({})).result();
    assert_eq!(list, json!({"tools": [double::tool("Echo"), double::tool("GetPEB")]}));
}

#[test]
fn a_request_that_comes_before_the_handshake_has_finished_waits_for_it() {
    static RELEASED: AtomicBool = AtomicBool::new(false);
    let debugger = Double::like("x64dbg");
    debugger.on(|request, _| {
        wait_until("the release", || request.method() != "initialize" || RELEASED.load(SeqCst));
        false
    });
    let home = Home::with_config(&debugger.table("d"));
    let gate = process::Process::start(&mut home.command(&["serve", "--listen", "127.0.0.1:0"]));
    gate.wait_for_line("MCP URL");
    let machine = Home::default();
    machine.run(&["join", &home.text(&["invite", "a"], "link")]).ok();
    let mut early = process::Process::start(&mut machine.command(&["call", "Echo"]));
    home.audited(json!({"event": "token"}));
    RELEASED.store(true, SeqCst);
    assert_eq!(early.finish().ok().trim(), "ran Echo");
}

#[test]
fn each_agent_has_its_own_child_with_on_start_done_unless_they_share() {
    let on_start =
        r#"on_start = [{ tool = "ExecuteDebuggerCommand", arguments = { command = "bp check; run" } }]"#;
    for (shared, bobs_place) in [(false, "pc=0x1018"), (true, "pc=0x101c")] {
        let gate =
            Gate::start(Home::with_config(&sample_table(&format!("{on_start}\nshared = {shared}"))), &[]);
        let (alice, bob) = (gate.bearer("alice", "debugger"), gate.bearer("bob", "viewer"));
        assert_has(alice.call("ReadMemory", json!({"address": "0x3000"})).text(), "open-sesame");
        alice.call("StepInto", json!({})).text();
        assert_has(bob.call("GetAllRegisters", json!({})).text(), bobs_place);
        gate.audited(
            json!({"agent": null, "tool": "ExecuteDebuggerCommand", "rule": "on_start", "class": "host"}),
        );
    }
}

#[test]
fn a_child_that_cannot_start_says_why() {
    let missing = Gate::start(Home::default(), &["--", "no-such-debugger"]);
    missing.bearer("a", "viewer").call("x", json!({})).is_tool_error("no-such-debugger can't be started");
    let wrong = Gate::start(Home::default(), &["--", breakgate().to_str().unwrap(), "no-such-command"]);
    assert_has(wrong.process.stdout(), "did not start as an MCP server");
    wrong.process.wait_for_line("Its last output: For more information");
    let failing = Gate::start(
        Home::with_config(&sample_table(
            r#"on_start = [{ tool = "SetBreakpoint", arguments = { target = "x" } }]"#,
        )),
        &[],
    );
    failing
        .bearer("a", "viewer")
        .call("Disassemble", json!({}))
        .is_tool_error("SetBreakpoint failed in on_start: no instruction");
}

#[cfg(target_os = "linux")]
#[test]
fn a_child_gets_none_of_our_secrets_and_ends_with_the_gate() {
    let other = Double::like("x64dbg").with_config("token_env = \"OTHER_TOKEN\"");
    let script =
        format!("env > env.txt; echo $$ > pid.txt; exec '{}' sample-debugger", breakgate().display());
    let mut home = Home::with_config(&format!(
        "{}[upstreams.s]\ncommand = ['sh', '-c', {}]\nenv = {{ MINE = 'yes' }}",
        other.table("o"),
        quoted(script)
    ));
    home.env.push(("OTHER_TOKEN".into(), "secret".into()));
    let mut gate = Gate::start(home, &[]);
    let env = gate.read("env.txt");
    assert!(env.contains("MINE=yes") && !env.contains("OTHER_TOKEN") && !env.contains("BREAKGATE_"), "{env}");
    let stat = format!("/proc/{}/stat", gate.read("pid.txt").trim());
    let is_running = || std::fs::read_to_string(&stat).is_ok_and(|stat| !stat.contains(") Z "));
    assert!(is_running());
    gate.process.kill();
    wait_until("the child to end", || !is_running());
}

#[cfg(unix)]
#[test]
fn a_childs_reply_behind_stray_output_is_found_and_a_broken_one_fails_its_call() {
    let filter = r#"s/^.*pc=0x/progress...&/; s/main   mov/"/"#;
    let script = format!(
        "'{}' sample-debugger | while read -r line; do printf '%s\\n' \"$line\" | sed '{filter}'; done",
        breakgate().display()
    );
    let gate = Gate::start(Home::default(), &["--", "sh", "-c", &script]);
    let agent = gate.bearer("a", "viewer");
    assert_has(agent.call("GetAllRegisters", json!({})).text(), "pc=0x1000");
    agent.call("Disassemble", json!({})).is_tool_error("not valid JSON");
}

#[cfg(unix)]
#[test]
fn children_are_bounded_in_number_and_a_revocation_makes_room() {
    let gate = Gate::start(Home::default(), &["--", breakgate().to_str().unwrap(), "sample-debugger"]);
    for number in 0..32 {
        gate.bearer(&format!("a{number}"), "viewer").call("GetAllRegisters", json!({})).text();
    }
    let late = gate.bearer("late", "viewer");
    late.call("GetAllRegisters", json!({})).is_tool_error("32 processes already");
    gate.run(&["token", "revoke", "a0"]).ok();
    late.call("GetAllRegisters", json!({})).text();
}
