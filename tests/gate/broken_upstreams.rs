//! An upstream that hangs, dies in mid-reply or sends garbage costs that call and no other.

use std::sync::{Arc, Barrier};

use breakgate_test_support::{
    double::{Peer, Request, text_result},
    http::{Events, call, modern},
    *,
};

const JSON: &str = "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n";

fn half(request: &Request) -> String {
    let whole = request.response(text_result("never whole")).to_string();
    whole[..whole.len() / 2].to_owned()
}

type Fault = fn(&Request, &mut Peer);

/// What the double does before it hangs up, and what the agent is told of that.
const FAULTS: [(Fault, &str); 13] = [
    (|_, _| {}, "connection closed"),
    (|_, peer| peer.raw("HTTP/1.1 200 OK\r\nContent-"), "connection closed"),
    (|request, peer| peer.raw(format!("{JSON}Content-Length: 999\r\n\r\n{}", half(request))), "broke off"),
    (
        |request, peer| peer.raw(format!("{JSON}Transfer-Encoding: chunked\r\n\r\nfff\r\n{}", half(request))),
        "broke off",
    ),
    (|request, peer| peer.raw(format!("{JSON}\r\n{}", half(request))), "not JSON-RPC"),
    (
        |request, peer| {
            peer.start_events();
            peer.raw(format!("data: {}", half(request)));
        },
        "ended without a result",
    ),
    (|_, peer| peer.raw(b"\0\xff\xfe MZ\x90\r\n\r\n"), "invalid HTTP"),
    (|_, peer| peer.reply(200, "", b"\0\xff\xfe MZ\x90"), "not JSON-RPC"),
    (|_, peer| peer.reply(200, "", "[".repeat(100_000)), "not JSON-RPC"),
    (|_, peer| peer.reply(200, "", ""), "ended without a result"),
    (|_, peer| peer.reply(500, "", "Traceback"), "answered 500"),
    // An answer to another request.
    (
        |request, peer| {
            let other = request.json["id"].as_u64().unwrap() - 1;
            peer.json(&json!({"jsonrpc": "2.0", "id": other, "result": text_result("stray")}));
        },
        "ended without a result",
    ),
    (|_, peer| peer.raw(format!("{JSON}Content-Length: {}\r\n\r\n", (64 << 20) + 1)), "64 MiB"),
];

#[test]
fn a_reply_that_breaks_off_or_is_garbage_fails_that_call_alone() {
    for config in ["", "shared = true"] {
        let (debugger, finish) = (Double::like("x64dbg").with_config(config), Arc::new(Barrier::new(2)));
        let waiting = finish.clone();
        debugger.on_only("WaitForPause", move |request, peer| {
            waiting.wait();
            peer.json(&request.response(text_result("paused")));
        });
        debugger.on_only("SetBreakpoint", |request, peer| {
            FAULTS[request.json["params"]["arguments"]["target"].as_u64().unwrap() as usize].0(request, peer);
            peer.close = true;
        });
        let gate = Gate::before(&debugger, "");
        let (alice, bob) = (gate.bearer("alice", "debugger"), gate.bearer("bob", "viewer"));
        let mut bystander = Events::of(bob.post(call("WaitForPause", json!({})).to_string()));
        for (target, (_, cause)) in FAULTS.into_iter().enumerate() {
            let answer = alice.call("SetBreakpoint", json!({"target": target}));
            [cause, "may have run"].iter().for_each(|part| answer.is_tool_error(part));
            // The double's hang-up may still be on its way, and a harmless request finds that out.
            alice.tools();
            assert_eq!(alice.call("Echo", json!({})).text(), "ran Echo");
        }
        finish.wait();
        assert_eq!(bystander.next().unwrap()["result"], text_result("paused"));
        assert_eq!(debugger.calls()[1..], ["SetBreakpoint", "Echo"].repeat(FAULTS.len()));
        assert_eq!(debugger.requests_of("initialize").len(), if config.is_empty() { 2 } else { 1 });
    }
}

#[test]
fn a_call_that_hangs_holds_up_no_other_and_ends_when_it_is_cancelled_in_either_era() {
    let stalls: [Fault; 3] = [
        |_, _| {},
        |request, peer| peer.raw(format!("{JSON}Content-Length: 999\r\n\r\n{}", half(request))),
        |_, peer| peer.start_events(),
    ];
    let (debugger, (hung_up, hang_ups)) =
        (Double::like("x64dbg").with_config("shared = true"), std::sync::mpsc::channel());
    debugger.on_only("SetBreakpoint", move |request, peer| {
        stalls[request.json["params"]["arguments"]["target"].as_u64().unwrap() as usize](request, peer);
        peer.hold();
        let _ = hung_up.send(());
    });
    let gate = Gate::before(&debugger, "");
    let (alice, bob) = (gate.bearer("alice", "debugger"), gate.bearer("bob", "viewer"));
    let others_are_served = || {
        for agent in [&alice, &bob] {
            assert!(agent.tools().contains(&"Echo".to_owned()));
            assert_eq!(agent.call("Echo", json!({})).text(), "ran Echo");
        }
    };
    for target in 0..stalls.len() {
        let message = call("SetBreakpoint", json!({"target": target}));
        let mut hanging = Events::of(alice.post(message.to_string()));
        others_are_served();
        alice.send(
            &json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}),
        );
        assert_eq!(hanging.next().unwrap()["error"]["code"], -31003);
        hang_ups.recv_timeout(PATIENCE).expect("the gate kept its connection to the double");

        let hanging = Events::of(modern(&alice, "tools/call", message["params"].clone(), json!({})));
        others_are_served();
        drop(hanging);
        hang_ups.recv_timeout(PATIENCE).expect("the gate kept its connection to the double");
    }
    wait_until("each cancellation to be passed on and recorded", || {
        let recorded = gate.audit().iter().filter(|record| record["outcome"] == "cancelled").count();
        (recorded, debugger.requests_of("notifications/cancelled").len()) == (6, 6)
    });
}

#[cfg(unix)]
#[test]
fn a_child_that_hangs_or_dies_in_mid_reply_fails_that_call_alone() {
    // The sample debugger, behind a filter that swallows one tool's reply and dies in another's.
    let filter = r#"case $line in *'main   mov'*) ;; *'no instruction'*) printf %.5s "$line"; kill $$; exit;; *) printf '%s\n' "$line";; esac"#;
    let script = format!(
        "'{}' sample-debugger | while read -r line; do {filter}; done",
        process::breakgate().display()
    );
    let gate = Gate::start(Home::default(), &["--", "sh", "-c", &script]);
    let (alice, bob) = (gate.bearer("alice", "debugger"), gate.bearer("bob", "debugger"));
    let place = |agent: &Mcp| agent.call("GetAllRegisters", json!({})).text();
    [&alice, &bob].iter().for_each(|agent| drop(agent.call("StepInto", json!({})).text()));

    let mut hanging = Events::of(alice.post(call("Disassemble", json!({})).to_string()));
    assert_has(place(&alice), "pc=0x1004");
    alice.send(&json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}));
    assert_eq!(hanging.next().unwrap()["error"]["code"], -31003);

    alice.call("SetBreakpoint", json!({"target": "x"})).is_tool_error("its process ended");
    alice.call("StepInto", json!({})).is_tool_error("started afresh");
    assert_has(place(&alice), "pc=0x1000");
    assert_has(place(&bob), "pc=0x1004");
}

#[test]
fn a_list_in_a_broken_stream_is_filtered_or_fails() {
    let dressings = [
        ("no field\n: comment\nretry: x\ndata: LIST\n\n", true),
        ("event: other\ndata: LIST\n\ndata: LIST\r\n\r\n", true),
        ("data: {\"broken\n\ndata: LIST\n\n", false),
        ("data: LIST\ndata: LIST\n\n", false),
        ("LIST\n\n", false),
    ];
    for (dressing, is_readable) in dressings {
        let debugger = Double::like("x64dbg");
        debugger.on_only("tools/list", move |request, peer| {
            let list = request.response(json!({"tools": [double::tool("Echo"), double::tool("LoadBinary")]}));
            peer.start_events();
            peer.raw(dressing.replace("LIST", &list.to_string()));
        });
        let answer = Gate::before(&debugger, "").bearer("a", "viewer").ask("tools/list", json!({}));
        assert_lacks(&answer.body, "LoadBinary");
        match is_readable {
            true => assert_eq!(names(&answer.result()["tools"]), ["Echo"]),
            false => answer.is_rpc_error(-31001, "did not start as an MCP server"),
        }
    }
}

#[track_caller]
fn is_told_and_gets_a_new_session(client: &mut Connect, debugger: &Double) {
    assert_has(client.call("list_sessions", json!({})), "started afresh");
    client.text("list_sessions", json!({}));
    let calls = debugger.requests_of("tools/call");
    assert_ne!(calls[0].header("mcp-session-id"), calls[1].header("mcp-session-id"));
}

#[test]
fn a_cancelled_call_that_hangs_before_its_set_up_ends_its_session_and_the_next_call_gets_a_new_one() {
    let debugger = Double::like("gdb-mcp");
    debugger.on_only("attach_to_pid", |_, peer| peer.hold());
    let gate = Gate::before(&debugger, "roles.attacher.allow = ['attach_to_pid', 'list_sessions']");
    let mut client = Connect::start(&gate.joined("a", "attacher"));
    let hung = client
        .begin("tools/call", json!({"name": "attach_to_pid", "arguments": {"pid": 1, "load_init": false}}));
    wait_until("the call", || debugger.calls().len() == 1);
    client
        .send(&json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": hung}}));
    is_told_and_gets_a_new_session(&mut client, &debugger);
}

#[test]
fn a_request_that_hangs_fails_after_the_call_timeout_and_is_cancelled() {
    let ida = Double::like("ida-pro-mcp");
    ["decompile", "resources/read"].iter().for_each(|subject| ida.on_only(subject, |_, peer| peer.hold()));
    let gate = Gate::before(&ida, "call_timeout = '2s'");
    let agent = gate.bearer("a", "viewer");
    let answer = agent.call("decompile", json!({"addr": "main"}));
    ["none came in 2 seconds", "may have run"].iter().for_each(|part| answer.is_tool_error(part));
    gate.audited(json!({"outcome": "lost"}));
    wait_until("the cancellation", || ida.requests_of("notifications/cancelled").len() == 1);
    agent.ask("resources/read", json!({"uri": "ida://cursor"})).is_rpc_error(-31001, "`call_timeout`");
    wait_until("the cancellation", || ida.requests_of("notifications/cancelled").len() == 2);
    agent.call("server_health", json!({})).text();
    assert_eq!(ida.calls(), ["decompile", "server_health"]);
    Home::with_config("call_timeout = '0s'").run(&["policy", "check"]).fails_with("at least 1s");
}

#[test]
fn a_call_that_gets_no_answer_before_its_set_up_ends_its_session() {
    let faults: [Fault; 2] = [|_, peer| peer.hold(), |_, peer| peer.reply(200, "", "garbage")];
    for fault in faults {
        let debugger = Double::like("gdb-mcp");
        debugger.on_only("attach_to_pid", fault);
        let config = "call_timeout = '2s'\nroles.attacher.allow = ['attach_to_pid', 'list_sessions']";
        let gate = Gate::before(&debugger, config);
        let mut client = Connect::start(&gate.joined("a", "attacher"));
        let attach = json!({"name": "attach_to_pid", "arguments": {"pid": 1, "load_init": false}});
        assert_has(client.ask("tools/call", attach).to_string(), "may have run");
        is_told_and_gets_a_new_session(&mut client, &debugger);
    }
}

#[test]
fn a_broken_event_on_a_legacy_stream_fails_its_call_alone() {
    let debugger = Double::mcp("old", &["slow", "broken"]).with_config("classes.read = ['slow', 'broken']");
    let (events, queued) = std::sync::mpsc::channel::<String>();
    let (queued, slow) = (std::sync::Mutex::new(queued), std::sync::Mutex::new(String::new()));
    debugger.on(move |request, peer| {
        if request.verb() == "GET" {
            peer.start_events();
            peer.raw("event: endpoint\ndata: /messages\n\n");
            while let Ok(event) = queued.lock().unwrap().recv_timeout(PATIENCE) {
                peer.raw(format!("data: {event}\n\n"));
            }
            return true;
        }
        let answer = |result| request.response(result).to_string();
        let said = match (request.target(), request.method(), request.tool()) {
            ("/messages", "initialize", _) => vec![answer(json!({"protocolVersion": "2024-11-05"}))],
            ("/messages", "tools/list", _) => {
                vec![answer(json!({"tools": [double::tool("slow"), double::tool("broken")]}))]
            }
            (.., "slow") => {
                *slow.lock().unwrap() = answer(text_result("whole"));
                vec![]
            }
            (.., "broken") => vec![half(request), slow.lock().unwrap().clone()],
            _ => vec![],
        };
        said.into_iter().for_each(|event| drop(events.send(event)));
        peer.reply(if request.target() == "/messages" { 202 } else { 405 }, "", "");
        true
    });
    let gate = Gate::before(&debugger, "");
    let agent = gate.bearer("a", "viewer");
    let mut bystander = Events::of(agent.post(call("slow", json!({})).to_string()));
    agent.call("broken", json!({})).is_tool_error("may have run");
    assert_eq!(bystander.next().unwrap()["result"], text_result("whole"));
}

#[test]
fn a_burst_of_events_arrives_whole_and_a_huge_one_is_left_out() {
    let debugger = Double::like("x64dbg");
    debugger.on_only("Echo", |request, peer| {
        let log = |data: Value| {
            let params = json!({"level": "info", "data": data});
            format!(
                "data: {}\n\n",
                json!({"jsonrpc": "2.0", "method": "notifications/message", "params": params})
            )
        };
        peer.start_events();
        peer.raw((0..1000).map(|number| log(number.into())).collect::<String>());
        peer.raw(log("x".repeat(300_000).into()));
        peer.event(&request.response(text_result("done")));
    });
    let messages = Gate::before(&debugger, "").bearer("a", "viewer").call("Echo", json!({})).messages();
    assert_eq!(messages.len(), 1002);
    assert_has(&messages[1000]["params"]["data"], "was left out");
}
