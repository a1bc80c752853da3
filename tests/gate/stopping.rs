//! Ctrl-C lets the calls that are under way finish.

use std::{
    net::TcpStream,
    sync::{Arc, Barrier},
};

use breakgate_test_support::{
    double::text_result,
    http::{Events, call},
    *,
};

/// A gate before a double whose `run` answers once the test has reached the barrier.
fn setting() -> (Double, Gate, Arc<Barrier>) {
    let (debugger, finish) = (Double::like("x64dbg"), Arc::new(Barrier::new(2)));
    let waiting = finish.clone();
    debugger.on_only("run", move |request, peer| {
        waiting.wait();
        peer.json(&request.response(text_result("finished")));
    });
    let gate = Gate::before(&debugger, "");
    (debugger, gate, finish)
}

fn interrupt_during_call(gate: &Gate, debugger: &Double) {
    wait_until("the call to start", || debugger.calls() == ["run"]);
    gate.process.signal("INT");
    wait_until("the port to close", || TcpStream::connect(("127.0.0.1", gate.port)).is_err());
}

fn ends_with_outcome(mut gate: Gate, outcome: &str) {
    gate.process.finish().ok();
    assert_eq!(gate.audit().pop().unwrap()["outcome"], outcome);
    gate.run(&["audit", "verify"]).ok();
}

#[test]
fn ctrl_c_closes_the_port_and_lets_a_call_finish() {
    for has_http2 in [false, true] {
        let (debugger, gate, finish) = setting();
        let mut agent = gate.bearer("a", "debugger");
        if has_http2 {
            agent.client = http::client(&gate.read("gate/ca.pem")).build().unwrap();
        }
        let mut idle = agent.listen();
        let mut running = Events::of(agent.post(call("run", json!({})).to_string()));
        interrupt_during_call(&gate, &debugger);
        assert_eq!(idle.next(), None);
        finish.wait();
        assert_eq!(running.next().unwrap()["result"], text_result("finished"));
        ends_with_outcome(gate, "ok");
    }
}

#[test]
fn ctrl_c_lets_a_call_finish_through_connect() {
    let (debugger, gate, finish) = setting();
    let mut client = Connect::start(&gate.joined("a", "debugger"));
    let id = client.begin("tools/call", json!({"name": "run"}));
    interrupt_during_call(&gate, &debugger);
    finish.wait();
    assert_eq!(client.wait_for("id", id)["result"], text_result("finished"));
    ends_with_outcome(gate, "ok");
}

#[test]
fn a_call_that_outlasts_the_drain_is_told_that_it_may_have_run() {
    let (debugger, gate, _never) = setting();
    let mut running = Events::of(gate.bearer("a", "debugger").post(call("run", json!({})).to_string()));
    interrupt_during_call(&gate, &debugger);
    assert_has(running.next().unwrap(), "the gate is stopping; the request may have run");
    ends_with_outcome(gate, "cancelled");
}

#[test]
fn ctrl_c_lets_a_call_finish_on_the_legacy_transport() {
    let (debugger, gate, finish) = setting();
    let agent = gate.bearer("a", "debugger");
    let ((poster, mut answers), (_, mut idle)) = (agent.over_sse(), agent.over_sse());
    poster.call("run", json!({}));
    interrupt_during_call(&gate, &debugger);
    assert_eq!(idle.next(), None);
    finish.wait();
    assert_eq!(answers.next().unwrap()["result"], text_result("finished"));
    assert_eq!(answers.next(), None);
    ends_with_outcome(gate, "ok");
}
