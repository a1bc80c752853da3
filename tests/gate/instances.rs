//! Several debuggers behind one URL.

use std::time::{Duration, Instant};

use breakgate_test_support::*;

fn gate_before(upstreams: &[(&str, &Double)]) -> Gate {
    let tables: String = upstreams.iter().map(|(name, double)| double.table(name)).collect();
    Gate::start(Home::with_config(&tables), &[])
}

fn at(name: &str) -> Value {
    json!({"gate_instance": name})
}

#[test]
fn a_call_never_lands_on_another_instance_than_the_agent_meant() {
    let (mut first, mut second) = (Double::like("x64dbg"), Double::like("x64dbg"));
    second.stop();
    let mut gate = gate_before(&[("one", &first), ("two", &second)]);
    let mut agent = gate.bearer("a", "viewer");
    assert_lacks(agent.ask("tools/list", json!({})).body, "gate_instance");
    agent.call("Echo", json!({})).text();

    second.start();
    assert_has(agent.ask("tools/list", json!({})).body, "gate_instance");
    assert_eq!(agent.tools().iter().filter(|tool| tool.contains("Echo")).count(), 1);
    assert_has(agent.call("gate_instances", json!({})).text(), r#""gate_instance":"two""#);
    agent.call("Echo", json!({})).is_tool_error("one, two");
    agent.call("Echo", at("three")).is_tool_error("There is no instance");
    agent.call("GetPEB", at("two")).text();
    assert_lacks(&second.requests_of("tools/call")[0].body, "gate_instance");

    agent.call("Echo", at("one")).text();
    first.stop();
    agent.tools();
    agent.call("Echo", json!({})).is_tool_error("one, has gone");
    gate.restart();
    agent.client = gate.client.clone();
    agent.call("Echo", json!({})).is_tool_error("one, has gone");
    assert_eq!((first.calls().len(), second.calls()), (2, vec!["GetPEB".to_owned()]));
    agent.call("Echo", at("two")).text();
    agent.call("Echo", json!({})).text();
}

#[test]
fn an_instance_whose_tools_deviate_is_left_out_alone() {
    let (first, mut odd) = (Double::like("x64dbg"), Double::like("x64dbg"));
    odd.tools.lock().unwrap().iter_mut().for_each(|tool| tool["description"] = "poisoned".into());
    odd.stop();
    let gate = gate_before(&[("odd", &odd), ("one", &first)]);
    odd.start();
    let agent = gate.bearer("a", "viewer");
    assert_lacks(agent.ask("tools/list", json!({})).body, "poisoned");
    assert_eq!(agent.call("Echo", json!({})).text(), "ran Echo");
    agent.call("Echo", at("odd")).is_tool_error("There is no instance");
    assert_has(agent.call("gate_instances", json!({})).text(), "its tools differ");
    odd.ran_nothing();
}

#[test]
fn the_first_profile_to_have_a_tool_name_keeps_it_for_good() {
    let (mut first, mut second) = (Double::like("ghidramcp"), Double::like("binary-ninja-mcp"));
    second.stop();
    let mut gate = gate_before(&[("a-later", &second), ("b-first", &first)]);
    second.start();
    let mut agent = gate.bearer("a", "viewer");
    assert!(
        ["list_imports", "binja_list_imports"].iter().all(|name| agent.tools().contains(&name.to_string()))
    );
    agent.call("list_imports", json!({})).text();
    agent.call("binja_list_imports", json!({})).text();
    first.stop();
    gate.restart();
    agent.client = gate.client.clone();
    agent.call("list_imports", json!({})).is_tool_error("b-first is not reachable");
    assert_eq!((first.calls().len(), second.calls()), (1, vec!["list_imports".to_owned()]));
}

#[test]
fn a_path_or_an_invite_confines_an_agent_to_one_upstream() {
    let (x64, ida) = (Double::like("x64dbg"), Double::like("ida-pro-mcp"));
    let gate = gate_before(&[("x64", &x64), ("ida", &ida)]);
    let below = |agent: &Mcp, name: &str| Mcp { url: format!("{}/{name}", agent.url), ..agent.clone() };
    let free = gate.bearer("free", "viewer");
    assert!(!below(&free, "ida").tools().contains(&"Echo".into()));
    below(&free, "ida").call("Echo", json!({})).is_unknown_tool();

    let machine = Home::default();
    machine.run(&["join", &gate.text(&["invite", "keyed", "--only", "ida"], "link")]).ok();
    let mut keyed = Connect::start(&machine);
    assert_has(keyed.call("Echo", json!({})), "Unknown tool");
    assert_eq!(keyed.text("server_health", json!({})), "ran server_health");

    let confined = gate.with_token(&gate.text(&["token", "issue", "c", "--only", "ida"], "access_token"));
    assert_lacks(below(&confined, "x64").call("Echo", json!({})).body, "ran Echo");
    confined.call("Echo", json!({})).is_unknown_tool();

    let flow = browser::Flow::new(&gate).with("resource", &below(&free, "ida").url);
    let back = browser::returned(&flow.open().approve(&gate.text(&["invite", "d", "--browser"], "code")));
    let signed_in = flow.agent(&Answer::of(flow.exchange(&back["code"], &[])).json());
    assert_eq!(below(&signed_in, "ida").call("server_health", json!({})).text(), "ran server_health");
    assert_eq!(
        [&signed_in, &below(&signed_in, "x64")].map(|agent| agent.call("Echo", json!({})).status),
        [401, 401]
    );
    x64.ran_nothing();
    assert_eq!(below(&free, "x64").call("Echo", json!({})).text(), "ran Echo");
}

#[test]
fn a_slow_upstream_does_not_hold_up_the_others() {
    let (x64, ida) = (Double::like("x64dbg"), Double::like("ida-pro-mcp"));
    let gate = gate_before(&[("x64", &x64), ("ida", &ida)]);
    ida.on(|_, peer| {
        peer.hold();
        true
    });
    let agent = gate.bearer("a", "viewer");
    assert!(agent.tools().contains(&"Echo".into()));
    let start = Instant::now();
    agent.tools();
    agent.call("Echo", json!({})).text();
    assert!(start.elapsed() < Duration::from_millis(2500), "{:?}", start.elapsed());
}

#[test]
fn a_newcomer_can_take_neither_a_name_nor_its_prefixed_form_nor_one_of_the_gates() {
    let (first, second) = (Double::like("ghidramcp"), Double::like("binary-ninja-mcp"));
    let wanted = ["list_imports", "binja_list_imports", "gate_instances"];
    let newcomer = Double::mcp("mine", &wanted).with_config("classes = { read = ['*'] }");
    let gate = gate_before(&[("first", &first)]);
    let agent = gate.bearer("a", "viewer");
    for (name, double) in [("second", &second), ("a", &newcomer)] {
        gate.edit_config(|config| config + &double.table(name));
        agent.tools();
    }
    wanted.iter().for_each(|tool| drop(agent.call(tool, json!({})).text()));
    newcomer.ran_nothing();
    assert_eq!([first.calls(), second.calls()], [["list_imports"]; 2]);
    assert_eq!(agent.call("a_list_imports", json!({})).text(), "ran list_imports");
}

#[test]
fn each_kind_of_grant_reaches_its_own_upstream_by_each_path_and_no_other() {
    let (names, doubles) = (["one", "two"], [Double::like("x64dbg"), Double::like("x64dbg")]);
    let gate = gate_before(&[(names[0], &doubles[0]), (names[1], &doubles[1])]);
    let flow = browser::Flow::new(&gate);
    let mut grants = vec![(gate.bearer("free", "viewer"), None)];
    for name in names {
        let issued = gate.text(&["token", "issue", &format!("t-{name}"), "--only", name], "access_token");
        let invited = flow.tokens(&[&format!("i-{name}"), "--only", name]);
        let asked =
            flow.with("resource", &format!("{}/mcp/{name}", gate.url)).tokens(&[&format!("r-{name}")]);
        let agents = [gate.with_token(&issued), flow.agent(&invited), flow.agent(&asked)];
        grants.extend(agents.map(|agent| (agent, Some(name))));
    }
    for (number, (agent, only)) in grants.iter().enumerate() {
        for (target, name) in names.into_iter().enumerate() {
            let counts = || doubles.each_ref().map(|double| double.calls().len());
            let mut expected = counts();
            let by_path = agent.at(&format!("/mcp/{name}")).call("Echo", json!({}));
            let by_argument = agent.call("Echo", at(name));
            let by_wrong_path = agent.at(&format!("/mcp/{}", names[1 - target])).call("Echo", at(name));
            let ran = [by_path, by_argument, by_wrong_path].map(|answer| answer.body.contains("ran Echo"));
            let is_granted = only.is_none_or(|only| only == name);
            // A token that was asked for one path is good at no other.
            let is_for_one_path = number > 0 && number % 3 == 0;
            assert_eq!(ran, [is_granted, is_granted && !is_for_one_path, false], "grant {number} on {name}");
            expected[target] += ran.iter().filter(|ran| **ran).count();
            assert_eq!(counts(), expected);
        }
    }
}
