//! Start-up, reload and the commands, at one size and at ten times that.

use std::{net::SocketAddr, process::Stdio, time::Instant};

use breakgate_test_support::{process::Process, *};

use crate::{
    Gated,
    goals::rules,
    report::{is_wanted, median, row},
    small_read,
};

fn milliseconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64() * 1e3
}

fn time(home: &Home, arguments: &[&str]) -> f64 {
    let mut command = home.command(arguments);
    command.stdout(Stdio::null()).stderr(Stdio::null());
    milliseconds(|| assert!(command.status().unwrap().success(), "{arguments:?}"))
}

fn table(columns: &'static str, [small, large]: [Vec<(String, f64)>; 2]) {
    for ((name, small), (_, large)) in small.into_iter().zip(large) {
        row(columns, &format!("{name} | {small:.0} | {large:.0}"));
    }
}

pub fn run(upstream: SocketAddr) {
    if is_wanted("Commands") {
        table(
            "Command | 100 agents and rules, ms | 1,000, ms",
            [100, 1000].map(|size| with_agents(upstream, size)),
        );
    }
    if is_wanted("Audit") {
        table(
            "Command | 100,000 records, ms | 1,000,000, ms",
            [100_000, 1_000_000].map(|size| with_records(upstream, size)),
        );
    }
}

fn with_agents(upstream: SocketAddr, size: usize) -> Vec<(String, f64)> {
    let Gated { mut gate, .. } =
        Gated::before(upstream, &format!("{}\n[client_certificates]\nlisten = '127.0.0.1:0'", rules(size)));
    (0..size).for_each(|n| _ = time(&gate, &["token", "issue", &format!("a{n}")]));
    let (machine, mut rows) = (gate.joined("b", "bench"), Vec::new());
    let mut add =
        |name: &str, once: &dyn Fn(usize) -> f64| rows.push((name.to_owned(), median((0..5).map(once))));
    let at_gate = [
        "invite c",
        "token issue c --role bench",
        "certificate c -o N",
        "token list",
        "token rotate a0",
        "token extend b",
        "token revoke aN",
        "keys rotate",
        "ca",
        "approvals",
        "pause",
        "resume",
        "policy check",
        "policy explain --role bench",
        "doctor",
    ];
    let at_agent = ["tools", "call Echo", "delegate d"];
    for (home, line) in
        at_gate.map(|line| (&gate.home, line)).into_iter().chain(at_agent.map(|line| (&machine, line)))
    {
        let name: Vec<_> =
            line.split(' ').take(if matches!(&line[..2], "to" | "ke" | "po") { 2 } else { 1 }).collect();
        add(&format!("`{}`", name.join(" ")), &|n| {
            time(home, &line.replace('N', &(n + 1).to_string()).split(' ').collect::<Vec<_>>())
        });
    }
    add("`join`", &|_| time(&Home::default(), &["join", &gate.text(&["invite", "e"], "link")]));
    // A command waits until the edit is in force, and the gate's own look at the file would add its pause.
    add("`resume`, with an edited config to reload", &|n| {
        gate.write("breakgate.toml", format!("{}\n# {n}", gate.read("breakgate.toml")));
        time(&gate, &["resume"])
    });
    gate.process.kill();
    add("`serve`, until it has listed the tools", &|_| {
        let mut serve = gate.command(&["serve", "--listen", "127.0.0.1:0"]);
        let start = Instant::now();
        let process = Process::start(&mut serve);
        while !process.stdout().contains("Next, ") {
            assert!(start.elapsed() < PATIENCE, "{}", process.output());
            std::thread::yield_now();
        }
        start.elapsed().as_secs_f64() * 1e3
    });
    rows
}

fn with_records(upstream: SocketAddr, size: usize) -> Vec<(String, f64)> {
    let ours = Gated::before(upstream, "");
    // A call and its result are two records.
    (0..size / 50_000).for_each(|_| drop(ours.load(&small_read(25_008))));
    let lines = ["audit verify", "audit show", "audit show --json", "audit show --decision deny"];
    let once = |line: &str| time(&ours.gate, &line.split(' ').collect::<Vec<_>>());
    lines.map(|line| (format!("`{line}`"), median((0..3).map(|_| once(line))))).into()
}
