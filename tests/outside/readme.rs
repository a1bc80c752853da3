//! The README's commands, read from it and run as they are written. x64dbg and ngrok are doubles, and a relay
//! stands for a hypervisor's or SSH's forwarded port.

use std::{
    net::{TcpListener, TcpStream},
    process::Command,
};

use breakgate_test_support::{
    process::{Process, breakgate},
    x64dbg::X64dbg,
    *,
};

use crate::{
    discovery::{X64DBG_PORT, machine, stand_in},
    in_own_network, path_with, shell,
};

/// The commands in one section's `sh` blocks, and the rest of its text.
fn section(heading: &str) -> (Vec<String>, String) {
    let readme = std::fs::read_to_string(repo("README.md")).unwrap();
    let text = readme.split_once(&format!("# {heading}\n")).unwrap().1.split("\n## ").next().unwrap();
    let blocks = text.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    (blocks.flat_map(str::lines).map(String::from).collect(), text.to_owned())
}

fn typed(machine: &Home, line: &str) -> Command {
    let folders = std::env::join_paths([breakgate().parent().unwrap(), machine.path()]).unwrap();
    let mut command = Command::new("sh");
    command
        .args(["-c", &format!("exec {line}")])
        .current_dir(machine.path())
        .envs(machine.env.iter().cloned());
    command.env("BREAKGATE_HOME", machine.path()).envs([path_with(folders.as_ref())]);
    command
}

fn serve(vm: &Home, line: &str) -> Process {
    let gate = Process::start(&mut typed(vm, line));
    gate.wait_for_line("Next, ");
    gate
}

fn run(machine: &Home, line: &str) -> String {
    process::run(&mut typed(machine, line)).ok()
}

/// Until the test's process ends.
fn forward(from: &str, to: std::sync::Arc<std::sync::Mutex<&'static str>>) {
    let listener = TcpListener::bind(from).unwrap();
    let pour = |mut from: TcpStream, mut to: TcpStream| {
        std::thread::spawn(move || std::io::copy(&mut from, &mut to))
    };
    std::thread::spawn(move || {
        for near in listener.incoming().flatten().take(100) {
            let far = TcpStream::connect(*to.lock().unwrap()).unwrap();
            pour(near.try_clone().unwrap(), far.try_clone().unwrap());
            pour(far, near);
        }
    });
}

#[test]
fn the_first_screen_runs_the_demo() {
    if !in_own_network() {
        return;
    }
    let (lines, _) = section("breakgate");
    // `.ci/run` runs the second as it stands, and `tests/outside/installs` builds and installs from nothing.
    assert!(
        lines[1].starts_with("cargo test --workspace ")
            && lines[2].starts_with("cargo install --locked --path proxy ")
    );
    let (user, line) = (machine(), lines[0].replace("cargo run --release --", "breakgate"));
    let mut demo = Process::start(&mut typed(&user, &line));
    run(&user, &format!("breakgate join {}", demo.wait_for_line("breakgate join ")));
    assert_has(run(&user, "breakgate call Disassemble"), "xor");
    demo.terminate().ok();
}

#[test]
fn a_vms_debugger_reaches_an_agent_on_each_kind_of_network_and_its_tokens_rotate() {
    if !in_own_network() {
        return;
    }
    let (lines, text) = section("Give a VM's debugger to a remote agent");
    let [first, invite, join, on_agent @ ..] = &lines[..] else { panic!("{lines:?}") };
    let by_network = text.lines().filter_map(|row| row.strip_prefix("| ")?.split('`').nth(1));
    let serves: Vec<_> = [first.as_str()].into_iter().chain(by_network).collect();
    assert_eq!(serves.len(), 6);
    let (x64dbg, target) = (X64dbg::default(), std::sync::Arc::new(std::sync::Mutex::new("")));
    let folder = machine();
    shell(
        folder.path(),
        "for address in 192.168.56.10 10.0.2.15 172.20.0.1; do ip address add $address dev lo; done",
    );
    let _debugger = stand_in(&folder, "x64/x64dbg.exe", X64DBG_PORT, &x64dbg);
    forward("127.0.0.1:18443", target.clone());
    for line in serves {
        *target.lock().unwrap() =
            if line.contains("10.0.2.15") { "10.0.2.15:8443" } else { "127.0.0.1:8443" };
        let (vm, agent) = (machine(), machine());
        let _gate = serve(&vm, line);
        let link =
            run(&vm, invite).split_whitespace().find(|word| word.contains("/join#")).unwrap().to_owned();
        run(&agent, &join.replace("LINK", &link));
        let printed: String = on_agent.iter().map(|line| run(&agent, line)).collect();
        assert!(printed.contains("SetBreakpoint") && printed.contains("ran ReadMemory"), "{line}: {printed}");

        let printed: String = section("Rotate a token").0.iter().map(|line| run(&vm, line)).collect();
        assert!(printed.contains("Revoked 1 enrolment") && printed.contains("The chain holds"), "{printed}");
        process::run(&mut typed(&agent, &on_agent[0])).fails_with("revoked");
    }
}

#[test]
fn ngrok_is_started_and_an_invite_names_its_url() {
    if !in_own_network() {
        return;
    }
    let (vm, (lines, _)) = (machine(), section("Connect claude.ai or ChatGPT through ngrok"));
    vm.write("script", "#!/bin/sh\necho '{\"msg\":\"started tunnel\",\"url\":\"https://abc.ngrok-free.dev\"}'; exec sleep 60\n");
    shell(vm.path(), "install -m 755 script ngrok");
    let _gate = serve(&vm, &lines[0]);
    assert_has(run(&vm, &lines[1]), "Add custom connector, with the URL https://abc.ngrok-free.dev/mcp");
}
