//! The files of examples/service. No service manager runs them here.

use std::{fs, os::unix::fs::symlink, process::Command};

use breakgate_test_support::{
    process::{Process, breakgate, run},
    *,
};

/// A user's home, with the program where `cargo install` puts it.
fn user() -> Home {
    let user = Home::default();
    fs::create_dir_all(user.path().join(".cargo/bin")).unwrap();
    symlink(breakgate(), user.path().join(".cargo/bin/breakgate")).unwrap();
    user
}

#[test]
fn systemd_finds_no_fault_in_the_unit() {
    let user = user();
    let verified = run(Command::new("systemd-analyze")
        .args(["--user", "verify"])
        .arg(repo("examples/service/breakgate.service"))
        .envs([("HOME", user.path()), ("XDG_RUNTIME_DIR", user.path())]));
    // A misspelt key is only a warning.
    assert_lacks(&verified.stderr, "breakgate.service");
    verified.ok();
}

#[test]
fn the_launchd_agents_command_runs_a_gate_that_logs_and_stops_cleanly() {
    let read = "import json, plistlib, sys; print(json.dumps(plistlib.load(open(sys.argv[1], 'rb'))))";
    let agent =
        run(Command::new("python3").args(["-c", read]).arg(repo("examples/service/breakgate.plist"))).json();
    let words: Vec<String> = serde_json::from_value(agent["ProgramArguments"].clone()).unwrap();

    let (user, debugger) = (user(), Double::like("x64dbg"));
    user.write("breakgate.toml", format!("listen = '127.0.0.1:0'\n{}", debugger.table("debugger")));
    user.write("Library/Logs/breakgate.log", "");
    let mut gate = Process::start(
        Command::new(&words[0])
            .args(&words[1..])
            .envs([("HOME", user.path()), ("BREAKGATE_HOME", user.path())]),
    );
    wait_until("the gate's report", || user.read("Library/Logs/breakgate.log").contains("Next, "));
    gate.terminate().ok();
}
