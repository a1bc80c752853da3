//! A gate whose clock is wrong, by libfaketime.

use breakgate_test_support::*;

/// A gate whose clock follows the offset in the file `offset`, also while it runs.
pub fn gate_off_by(offset: &str, debugger: &Double) -> Gate {
    Gate::start(off_by(offset, Home::with_config(&debugger.table("d")), false), &[])
}

fn off_by(offset: &str, mut home: Home, moves_timers: bool) -> Home {
    let library = format!("/usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", std::env::consts::ARCH);
    let file = home.write("offset", offset).display().to_string();
    let env = [
        ("LD_PRELOAD", library.as_str()),
        ("FAKETIME_TIMESTAMP_FILE", &file),
        ("FAKETIME_NO_CACHE", "1"),
        ("FAKETIME_DONT_FAKE_MONOTONIC", if moves_timers { "0" } else { "1" }),
    ];
    home.env.extend(env.map(|(name, value)| (name.to_owned(), value.to_owned())));
    home
}

#[test]
fn connect_works_when_the_gates_clock_is_years_off() {
    for (offset, years) in [("-7y", -7), ("+7y", 7)] {
        let debugger = Double::like("x64dbg");
        let gate = gate_off_by(offset, &debugger);
        let mut client = Connect::start(&gate.joined("alice", "viewer"));
        assert_eq!(client.text("Echo", json!({})), "ran Echo");
        let enrolled_at = gate.json(&["token", "list"])[0]["created_at"].as_i64().unwrap();
        assert_eq!(((enrolled_at - now()) as f64 / (365.0 * 86_400.0)).round(), f64::from(years));
    }
}

#[test]
fn a_clock_that_jumps_back_keeps_agents_and_does_not_prolong_tokens_or_invites() {
    let debugger = Double::like("x64dbg");
    let gate = gate_off_by("+0", &debugger);
    let (machine, bearer, link) = (
        gate.joined("alice", "viewer"),
        gate.bearer("bob", "viewer"),
        gate.text(&["invite", "carol"], "link"),
    );
    let mut client = Connect::start(&machine);
    client.text("Echo", json!({}));
    bearer.call("Echo", json!({})).text();

    gate.write("offset", "-3y");
    bearer.call("Echo", json!({})).is_oauth_error(401, "invalid_token", "from the future");
    Home::default().run(&["join", &link]).fails_with("expired");
    assert_eq!(client.text("Echo", json!({})), "ran Echo");
}

#[test]
fn an_invite_lasts_ten_minutes_and_an_enrolment_thirty_days() {
    let debugger = Double::like("x64dbg");
    let gate = gate_off_by("+0", &debugger);
    let (early, late, machine) =
        (gate.text(&["invite", "a"], "link"), gate.text(&["invite", "b"], "link"), Home::default());
    gate.write("offset", "+9m");
    machine.run(&["join", &early]).ok();
    gate.write("offset", "+11m");
    Home::default().run(&["join", &late]).fails_with("expired");
    gate.write("offset", "+29d");
    assert_has(machine.run(&["call", "Echo"]).stderr, "this enrolment ends in");
    gate.write("offset", "+31d");
    machine.run(&["call", "Echo"]).fails_with("the enrolment has ended");
    assert_eq!(debugger.calls().len(), 1);
}

#[test]
fn when_delegates_have_all_their_children_the_idlest_gives_way_after_ten_minutes() {
    let program = process::breakgate();
    let gate = Gate::start(
        off_by("+0", Home::default(), true),
        &["--", program.to_str().unwrap(), "sample-debugger"],
    );
    let token = gate.text(&["token", "issue", "alice", "--role", "debugger"], "access_token");
    let delegate = |number: usize| {
        let form = [
            ("grant_type", "urn:ietf:params:oauth:grant-type:token-exchange"),
            ("subject_token_type", "urn:ietf:params:oauth:token-type:access_token"),
            ("subject_token", &token),
            ("actor_name", &format!("d{number}")),
            ("lifetime", "3000"),
        ];
        gate.with_token(&keyed::grant(&gate, None, &form).access_token())
    };
    let (parent, delegates) = (gate.with_token(&token), (0..25).map(delegate).collect::<Vec<_>>());
    let step = |agent: &Mcp| agent.call("StepInto", json!({}));
    let place = |agent: &Mcp| agent.call("GetAllRegisters", json!({})).text();
    [&parent].into_iter().chain(&delegates[..24]).for_each(|agent| drop(step(agent).text()));
    step(&delegates[24]).is_tool_error("24 processes for delegates");

    gate.write("offset", "+11m");
    step(&delegates[24]).text();
    [&parent, &delegates[1]].iter().for_each(|agent| assert_has(place(agent), "pc=0x1004"));
    step(&delegates[0]).is_tool_error("started afresh");
    assert_has(place(&delegates[0]), "pc=0x1000");
}
