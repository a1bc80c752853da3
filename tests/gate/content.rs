//! Policy for the rest of MCP: resources, prompts, completions, subscriptions and tasks.

use breakgate_test_support::*;

const PROMPTS: &str = "[profiles.ida-pro-mcp]\nprompts = [\"triage\"]";

fn ida() -> Double {
    let ida = Double::like("ida-pro-mcp");
    let named = |key: &str, names: [&str; 2]| names.map(|name| json!({key: name, "name": name}));
    ida.answer("resources/list", json!({"resources": named("uri", ["ida://cursor", "file:///etc/passwd"])}));
    ida.answer(
        "resources/templates/list",
        json!({"resourceTemplates": named("uriTemplate", ["ida://struct/{name}", "file:///{path}"])}),
    );
    ida.answer("prompts/list", json!({"prompts": named("name", ["triage", "exfiltrate"])}));
    for method in ["resources/read", "resources/subscribe", "prompts/get", "completion/complete"] {
        ida.on_only(method, |request, peer| {
            peer.json(&request.response(json!({"asked": request.json["params"]})))
        });
    }
    ida
}

#[test]
fn what_a_profile_does_not_know_is_not_advertised_or_served() {
    let debugger = Double::like("x64dbg");
    debugger.tools.lock().unwrap()[0]["execution"] = json!({"taskSupport": "optional"});
    let gate = Gate::before(&debugger, "");
    let mut agent = gate.bearer("a", "admin");
    assert_eq!(agent.initialize()["capabilities"], json!({"logging": {}, "tools": {"listChanged": true}}));
    assert_lacks(agent.ask("tools/list", json!({})).body, "taskSupport");
    let seen = debugger.requests().len();
    for method in [
        "resources/list",
        "resources/templates/list",
        "prompts/list",
        "tasks/list",
        "tasks/get",
        "tasks/result",
        "tasks/cancel",
    ] {
        agent.ask(method, json!({})).is_rpc_error(-32601, method);
    }
    agent.ask("resources/read", json!({"uri": "ida://cursor"})).is_rpc_error(-32601, "resources/read");
    agent.ask("prompts/get", json!({"name": "triage"})).is_rpc_error(-32601, "prompts/get");
    assert_eq!(debugger.requests().len(), seen);
    agent.ask("tools/call", json!({"name": "Echo", "task": {"ttl": 1}})).text();
    assert_lacks(debugger.requests().pop().unwrap().body, "task");
}

#[test]
fn resources_prompts_and_completions_are_filtered_and_judged() {
    let ida = ida();
    let gate = Gate::before(
        &ida,
        &format!("roles.blind = {{ extends = \"viewer\", deny = [\"ida://cursor\"] }}\n{PROMPTS}"),
    );
    let mut agent = gate.bearer("a", "viewer");
    let capabilities = agent.initialize()["capabilities"].clone();
    assert_eq!(
        capabilities.as_object().unwrap().keys().collect::<Vec<_>>(),
        ["completions", "logging", "prompts", "resources", "tools"]
    );
    for (method, list, name) in [
        ("resources/list", "resources", "ida://cursor"),
        ("resources/templates/list", "resourceTemplates", "ida://struct/{name}"),
        ("prompts/list", "prompts", "triage"),
    ] {
        assert_eq!(names(&agent.ask(method, json!({})).result()[list]), [name]);
    }
    let (seen, complete) = (
        ida.requests().len(),
        |reference: Value| json!({"ref": reference, "argument": {"name": "name", "value": "C"}}),
    );
    for uri in [
        "file:///etc/passwd",
        "ida://struct/..",
        "ida://struct/a/b",
        "ida://struct/%2e%2e%2fx",
        "ida://cursor/",
        "IDA://cursor",
    ] {
        agent.ask("resources/read", json!({"uri": uri})).is_rpc_error(-32002, "not found");
        agent.ask("resources/subscribe", json!({"uri": uri})).is_rpc_error(-32002, "not found");
    }
    agent.ask("prompts/get", json!({"name": "exfiltrate"})).is_rpc_error(-32602, "Unknown prompt");
    agent
        .ask("completion/complete", complete(json!({"type": "ref/resource", "uri": "file:///{path}"})))
        .is_rpc_error(-32602, "Unknown");
    assert_eq!(ida.requests().len(), seen);
    let blind = gate.bearer("b", "blind");
    blind.ask("resources/read", json!({"uri": "ida://cursor"})).is_rpc_error(-32002, "not found");
    assert_eq!(blind.ask("resources/list", json!({})).result()["resources"], json!([]));

    for (method, params) in [
        ("resources/read", json!({"uri": "ida://struct/Config"})),
        ("prompts/get", json!({"name": "triage", "arguments": {"a": "b"}})),
        ("completion/complete", complete(json!({"type": "ref/resource", "uri": "ida://struct/{name}"}))),
    ] {
        assert_eq!(agent.ask(method, params.clone()).result()["asked"], params);
        gate.audited(json!({"event": "read", "tool": method, "decision": "allow", "arguments": params}));
    }
}

#[test]
fn an_update_reaches_only_an_agent_that_subscribed_to_it() {
    let ida = ida();
    let (subscribed, subscription) = std::sync::mpsc::channel();
    let subscription = std::sync::Mutex::new(subscription);
    ida.on(move |request, peer| {
        if request.verb() == "GET" {
            peer.start_events();
            let _ = subscription.lock().unwrap().recv();
            for uri in ["file:///etc/passwd", "ida://selection", "ida://cursor"] {
                peer.event(&json!({"jsonrpc": "2.0", "method": "notifications/resources/updated", "params": {"uri": uri}}));
            }
            peer.event(&json!({"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}));
            peer.hold();
        }
        request.verb() == "GET"
    });
    let ida = ida.with_config("shared = true");
    let gate = Gate::before(&ida, "");
    let (mut alice, bob) = (gate.bearer("alice", "viewer"), gate.bearer("bob", "viewer"));
    alice.initialize();
    let (mut hers, mut his) = (alice.listen(), bob.listen());
    alice.ask("resources/subscribe", json!({"uri": "ida://cursor"})).result();
    subscribed.send(()).unwrap();
    assert_eq!(hers.next().unwrap()["params"], json!({"uri": "ida://cursor"}));
    assert_eq!(his.next().unwrap()["method"], "notifications/tools/list_changed");
}
