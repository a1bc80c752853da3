//! The operator's side, where it takes a real terminal, a real full disk, another clock or an open port.

use std::{fs, process::Command};

use breakgate_test_support::*;

use crate::{clock::gate_off_by, in_own_network, shell};

/// `watch`, in a tmux server of its own.
struct Screen<'a>(&'a Gate);

impl<'a> Screen<'a> {
    fn open(gate: &'a Gate) -> Self {
        let (screen, program) = (Self(gate), process::breakgate());
        let home = format!("BREAKGATE_HOME={}", gate.path().display());
        screen.tmux(&[
            "new-session",
            "-d",
            "-x",
            "80",
            "-y",
            "24",
            "env",
            &home,
            program.to_str().unwrap(),
            "watch",
        ]);
        screen
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut tmux = Command::new("tmux");
        tmux.args(["-u", "-f", "/dev/null", "-S"]).arg(self.0.path().join("tmux")).args(arguments);
        tmux
    }

    fn tmux(&self, arguments: &[&str]) -> String {
        process::run(&mut self.command(arguments)).ok()
    }

    fn press(&self, keys: &[&str]) -> &Self {
        self.tmux(&[&["send-keys"], keys].concat());
        self
    }

    #[track_caller]
    fn shows(&self, part: &str) -> String {
        let look = || Some(self.tmux(&["capture-pane", "-p"])).filter(|screen| screen.contains(part));
        let screen = wait_for(part, look);
        println!("{screen}");
        screen
    }
}

impl Drop for Screen<'_> {
    fn drop(&mut self) {
        let _ = self.command(&["kill-server"]).output();
    }
}

#[test]
fn watch_approves_only_the_call_that_was_read_however_the_list_moves() {
    let debugger = Double::like("x64dbg");
    let gate = Gate::before(&debugger, "");
    let (agent, screen) = (gate.bearer("alice", "admin"), Screen::open(&gate));
    let load = |path: &str| agent.call("LoadBinary", json!({"filePath": path}));
    agent.call("\u{1b}[2J\u{202e}", json!({})).is_unknown_tool();
    agent.call("Echo", json!({})).text();
    assert_has(screen.shows(" ms, "), r"\u001b[2J\u202e");

    load("first").is_tool_error("pending");
    let first = gate.waiting_call();
    let long = format!("{}the end", "x".repeat(3000));
    load(&long).is_tool_error("pending");
    screen.shows("Waiting for you (2)");
    screen.press(&["Down"]).shows("\n> ");
    gate.run(&["deny", &first]).ok();
    screen.shows("Waiting for you (1)");
    screen.press(&["a", "y", "a"]).shows("First choose a waiting call");

    assert_lacks(screen.press(&["Down", "a", "y"]).shows("below.  Space reads on"), "the end");
    assert_eq!(gate.json(&["approvals"]).as_array().unwrap().len(), 1);
    screen.press(&["Space", "Space"]).shows("the end");
    load("latecomer").is_tool_error("pending");
    screen.press(&["y"]).shows("Approved");
    load("latecomer").is_tool_error("pending");
    assert_eq!(load(&long).text(), "ran LoadBinary");

    screen.press(&["Down", "d"]).shows("Denied");
    load("latecomer").is_tool_error("denied");
    screen.press(&["p"]).shows("PAUSED");
    agent.call("Echo", json!({})).is_tool_error("paused");
    screen.press(&["Down", "r"]).shows("Revoke alice for good?");
    screen.press(&["y"]).shows("Agents (0)");
    assert_eq!((agent.call("Echo", json!({})).status, debugger.calls().len()), (401, 2));
}

#[test]
fn a_request_an_unused_approval_and_an_allowance_each_lapse() {
    let debugger = Double::like("x64dbg");
    let gate = gate_off_by("+0", &debugger);
    gate.edit_config(|config| {
        format!("approval_wait = \"0s\"\nroles.careful.ask = [\"class:control\"]\n{config}")
    });
    let agent = gate.bearer("a", "careful");
    let step = |tool| agent.call(tool, json!({}));
    for (tool, flags) in [("StepInto", &[][..]), ("StepOut", &["--for", "5m"])] {
        step(tool).is_tool_error("pending");
        gate.run(&[&["approve", &gate.waiting_call(), "--yes"], flags].concat()).ok();
    }
    step("StepOver").is_tool_error("pending");
    gate.write("offset", "+100");
    let unanswered = gate.waiting_call();
    gate.write("offset", "+125");
    gate.run(&["approve", &unanswered, "--yes"]).fails_with("lapsed");
    step("StepInto").is_tool_error("pending");
    step("StepOut").text();
    gate.write("offset", "+305");
    step("StepOut").is_tool_error("pending");
    assert_eq!(debugger.calls(), ["StepOut"]);
    gate.audited(json!({"event": "approval", "reason": "it lapsed without an answer"}));

    gate.write("offset", "-3d");
    gate.run(&["doctor"]).fails_with("If the clock is behind");
}

#[test]
fn a_full_disk_refuses_calls_until_there_is_room_and_the_chain_holds() {
    if !in_own_network() {
        return;
    }
    let debugger = Double::like("x64dbg");
    let home = Home::with_config(&debugger.table("d"));
    shell(home.path(), "mkdir gate; mount -t tmpfs -o size=1m none gate");
    let gate = Gate::start(home, &[]);
    let (agent, ballast) = (gate.bearer("a", "debugger"), gate.path().join("gate/ballast"));
    agent.call("Echo", json!({})).text();
    fs::write(&ballast, vec![1; 1 << 20]).unwrap_err();
    let step = || agent.call("StepInto", json!({}));
    wait_until("the disk to be full", || step().json().get("error").is_some());
    let ran = debugger.calls().len();
    agent.call("Echo", json!({})).is_rpc_error(-32603, "can't write its audit log");
    gate.run(&["doctor"]).fails_with("can't write its audit log");
    assert_eq!(debugger.calls().len(), ran);

    fs::remove_file(ballast).unwrap();
    wait_until("calls to pass again", || step().json().get("result").is_some());
    gate.audited(json!({"outcome": "not_sent"}));
    gate.run(&["audit", "verify"]).ok();
    shell(gate.path(), "umount -l gate");
}

#[test]
fn doctor_finds_a_plugin_port_that_leads_around_the_gate() {
    if !in_own_network() {
        return;
    }
    let ghidra = Double::like("ghidramcp");
    let home = Home::with_config(&ghidra.table("ghidra"));
    assert_lacks(home.run(&["doctor"]).ok(), "side door");
    let _plugin = std::net::TcpListener::bind("0.0.0.0:8080").unwrap();
    home.run(&["doctor"]).fails_with("0.0.0.0:8080 leads to ghidra around the gate");
}

#[test]
fn a_long_log_is_read_with_a_progress_bar_on_a_terminal_and_without_one_elsewhere() {
    let debugger = Double::like("x64dbg");
    let mut gate = Gate::before(&debugger, "");
    gate.bearer("a", "viewer").call("Echo", json!({})).text();
    gate.process.terminate().ok();
    let log = gate.read("gate/audit.jsonl");
    gate.write("gate/audit.jsonl", log.repeat((10 << 20) / log.len()));
    let (home, program) = (gate.path().display(), process::breakgate());
    let show = format!("BREAKGATE_HOME={home} TERM=xterm {} audit show >shown", program.display());
    let drawn = shell(gate.path(), &format!("script -qec 'stty cols 80; {show}' /dev/null </dev/null"));
    ["Reading the log", "40%", "80%"].iter().for_each(|part| assert_has(&drawn, part));
    let shown = gate.read("shown");
    assert_eq!(shell(gate.path(), &format!("exec 2>&1; {show}")), "");
    assert_eq!(gate.read("shown"), shown);
}
