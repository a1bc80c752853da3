//! `examples/lab`, with one of its gates killed and rolled back under load.

use std::{
    process::Command,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
};

use breakgate_test_support::{
    process::{Process, breakgate},
    *,
};

use crate::{in_own_network, path_with, shell};

/// Ends the script by its trap, which a kill would skip.
struct Lab(Process);

impl Drop for Lab {
    fn drop(&mut self) {
        self.0.terminate();
    }
}

#[test]
fn the_others_lose_no_call_while_one_gate_is_killed_and_rolled_back() {
    if !in_own_network() {
        return;
    }
    let (folder, path) = (Home::default(), path_with(breakgate().parent().unwrap()));
    let lab = Lab(Process::start(
        Command::new(repo("examples/lab/run")).arg(folder.path().join("lab")).envs([path.clone()]),
    ));
    lab.0.wait_for_line("The lab is up");
    let on = |gate: &str, arguments: &[&str]| {
        let mut command = folder.command(arguments);
        command.env("BREAKGATE_HOME", folder.path().join("lab").join(gate)).envs([path.clone()]);
        command
    };
    let joined = |link: &str| {
        let machine = Home::default();
        machine.run(&["join", link]).ok();
        machine
    };
    let analyst = joined(&lab.0.wait_for_line("breakgate join "));
    let dismissed = joined(
        process::run(&mut on("hub", &["--json", "invite", "dismissed"])).json()["link"].as_str().unwrap(),
    );
    shell(folder.path(), "cp lab/vm2/gate/state.db snapshot.db");
    dismissed.run(&["call", "Disassemble", r#"{"gate_instance": "vm2"}"#]).ok();

    let (is_over, answered) = (AtomicBool::new(false), [0; 3].map(AtomicUsize::new));
    let load = |index: usize| {
        let (mut client, mut failures) = (Connect::start(&analyst), Vec::new());
        for _ in (0..3_000).take_while(|_| !is_over.load(SeqCst)) {
            let answer = client.call("RestartDebug", json!({"gate_instance": format!("vm{}", index + 1)}));
            match answer["result"]["isError"] == true || answer.get("error").is_some() {
                true => failures.push(answer),
                false => _ = answered[index].fetch_add(1, SeqCst),
            }
        }
        failures
    };
    let more_answers = |indexes: &[usize]| {
        let before = answered.each_ref().map(|count| count.load(SeqCst));
        wait_until("more answers", || {
            indexes.iter().all(|index| answered[*index].load(SeqCst) >= before[*index] + 25)
        });
    };
    let (failures, _restarted) = std::thread::scope(|scope| {
        let loads = [0, 1, 2].map(|index| scope.spawn(move || load(index)));
        more_answers(&[0, 1, 2]);
        process::run(&mut on("hub", &["token", "revoke", "dismissed"])).ok();
        shell(folder.path(), "kill -9 $(cat lab/vm2.pid)");
        more_answers(&[0, 2]);
        shell(folder.path(), "rm lab/vm2/gate/* && cp snapshot.db lab/vm2/gate/state.db");
        let restarted = Process::start(&mut on(
            "vm2",
            &["serve", "--listen", "127.0.0.1:8452", "--", "breakgate", "sample-debugger"],
        ));
        more_answers(&[0, 1, 2]);
        is_over.store(true, SeqCst);
        (loads.map(|load| load.join().unwrap()), restarted)
    });
    assert_eq!((&failures[0], &failures[2]), (&vec![], &vec![]));
    assert_has(&failures[1][0], "The debugger vm2");

    // What the VM forgot, the hub still has.
    dismissed.run(&["call", "Disassemble", r#"{"gate_instance": "vm2"}"#]).fails_with("revoked");
    let log = |gate| process::run(&mut on(gate, &["audit", "show", "--json"])).ok();
    assert_lacks(log("vm2"), "dismissed");
    assert_has(log("vm2"), "hub-of-vm2/for:analyst");
    let allowed =
        log("hub").lines().filter(|line| line.contains("RestartDebug") && line.contains("\"allow\"")).count();
    assert!(allowed >= answered.iter().map(|count| count.load(SeqCst)).sum());
}
