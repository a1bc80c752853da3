//! Many calls, while the config is reloaded and keys, tokens and the log rotate: no error, and flat memory.
//!
//! `STRESS_CALLS` says how many at least.

use std::{
    fs,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
    time::Instant,
};

use breakgate_test_support::{http::modern, *};

const CALLERS: usize = 4;
const CALLS_PER_ROUND: usize = 5000;
const LEAST_ROUNDS: usize = 4;
/// The allocator moves by this much, and the table of used proofs grows by a part of it before it turns over.
/// Over a million calls, a leak of ten bytes a call is more.
const SLACK_KIB: usize = 4096;

/// Makes its share of calls, and goes on until the operator has finished. Returns how many it made.
fn make_calls(bearer: &Mcp, keyed: &KeyedAgent, share: usize, is_over: impl Fn() -> bool) -> usize {
    let (mut in_session, mut calls) = (bearer.clone(), 0);
    while calls < share || !is_over() {
        if calls % 100 == 0 {
            in_session.initialize();
            assert!(in_session.tools().contains(&"StepInto".to_owned()));
        }
        let arguments = json!({"message": calls});
        let (answer, expected) = match calls % 20 {
            0 => (keyed.call("Echo", arguments), "ran Echo"),
            1 | 11 => (in_session.call("StepInto", json!({})), "ran StepInto"),
            2..=6 => {
                let params = json!({"name": "Echo", "arguments": arguments});
                (Answer::of(modern(bearer, "tools/call", params, json!({}))), "ran Echo")
            }
            _ => (in_session.call("Echo", arguments), "ran Echo"),
        };
        assert_eq!(answer.text(), expected);
        calls += 1;
    }
    calls
}

/// One of each change. Returns the Bearer agent's next token.
fn operate(gate: &Gate, round: usize) -> String {
    // Moved into place, so that no reload meets half a file.
    let config = format!("roles.extra{round}.extends = 'viewer'\n{}", gate.read("base.toml"));
    fs::rename(gate.write("draft.toml", config), gate.path().join("breakgate.toml")).unwrap();
    assert_eq!(gate.bearer("guest", &format!("extra{round}")).call("GetPEB", json!({})).text(), "ran GetPEB");
    gate.run(&["token", "revoke", "guest"]).ok();
    gate.run(&["keys", "rotate"]).ok();
    gate.run(&["token", "rotate", "keyed", "--grace", "10m"]).ok();
    gate.text(&["token", "rotate", "bearer", "--grace", "10m"], "access_token")
}

/// Verifies the log's files and removes them, as an operator who ships them would.
#[derive(Default)]
struct Archive {
    head: Option<String>,
    files: usize,
    calls: usize,
}

impl Archive {
    fn take(&mut self, gate: &Gate, prefix: &str) {
        let mut files = files_under(&gate.path().join("gate"));
        files.retain(|file| file.file_name().unwrap().to_str().unwrap().starts_with(prefix));
        files.sort();
        for file in files {
            let mut verify = vec!["audit", "verify", file.to_str().unwrap()];
            verify.extend(self.head.iter().flat_map(|head| ["--after", head]));
            self.head = Some(gate.text(&verify, "head"));
            self.calls += fs::read_to_string(&file).unwrap().matches(r#""event":"call""#).count();
            self.files += 1;
            fs::remove_file(file).unwrap();
        }
    }
}

/// Its memory in KiB, without the pages of its binary, and its open files.
fn footprint(process: u32) -> [usize; 2] {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let memory = status.split_once("RssAnon:").unwrap().1.split_whitespace().next().unwrap();
    [memory.parse().unwrap(), fs::read_dir(format!("/proc/{process}/fd")).unwrap().count()]
}

/// The median of each quarter of the run.
fn by_quarter(samples: &[[usize; 2]], part: usize) -> [usize; 4] {
    [0, 1, 2, 3].map(|quarter| {
        let range = samples.len() * quarter / 4..samples.len() * (quarter + 1) / 4;
        let mut values: Vec<_> = samples[range].iter().map(|sample| sample[part]).collect();
        values.sort_unstable();
        values[values.len() / 2]
    })
}

#[test]
fn a_soak_with_reloads_and_rotations_has_no_error_and_flat_memory() {
    let wanted = size_from("STRESS_CALLS", 2000);
    let rounds = wanted.div_ceil(CALLS_PER_ROUND).max(LEAST_ROUNDS);
    let (share, debugger) = (wanted.div_ceil(rounds * CALLERS), Double::like("x64dbg"));
    let role = "roles.busy = { extends = 'debugger', calls_per_minute = 100000000 }";
    let mut gate = Gate::before(&debugger, &format!("audit.file_bytes = {}\n{role}", share * CALLERS * 200));
    gate.write("base.toml", gate.read("breakgate.toml"));
    let (mut bearer, mut keyed) = (gate.bearer("bearer", "busy"), KeyedAgent::enrol(&gate, "keyed", "busy"));
    let (mut made, mut arrived, mut archive, mut samples) = (0, 0, Archive::default(), Vec::new());
    let start = Instant::now();
    for round in 0..rounds {
        let (has_operated, round_start) = (AtomicBool::new(false), Instant::now());
        let is_over = || has_operated.load(SeqCst) || round_start.elapsed() > PATIENCE;
        let token = thread::scope(|scope| {
            let callers = [(); CALLERS].map(|()| scope.spawn(|| make_calls(&bearer, &keyed, share, is_over)));
            let token = operate(&gate, round);
            has_operated.store(true, SeqCst);
            made += 1 + callers.into_iter().map(|caller| caller.join().unwrap()).sum::<usize>();
            token
        });
        samples.push(footprint(gate.process.id()));
        bearer = gate.with_token(&token);
        keyed.renew(&gate);
        arrived += debugger.take_requests().iter().filter(|request| request.method() == "tools/call").count();
        archive.take(&gate, "audit-");
    }
    let (seconds, stopped) = (start.elapsed().as_secs(), gate.process.terminate());
    archive.take(&gate, "audit");
    let (memory, open_files) = (by_quarter(&samples, 0), by_quarter(&samples, 1));
    println!(
        "{made} calls in {seconds} s, with {rounds} each of reloads, key rotations, token rotations and \
         revocations, and {} files of the log. By quarter: {memory:?} KiB of memory, {open_files:?} open files.",
        archive.files
    );
    assert_eq!((arrived, archive.calls), (made, made));
    assert_eq!(stopped.stderr.matches("is in force").count(), rounds);
    assert!(archive.files > 1, "the log never rotated");
    ["WARN", "ERROR", "panicked"].iter().for_each(|word| assert_lacks(&stopped.stderr, word));
    stopped.ok();
    // The first quarter is for warming up.
    assert!(memory[3] <= memory[1] + SLACK_KIB, "the memory grew");
    assert!(open_files[3] <= open_files[1] + 4 * CALLERS, "files were left open");
}
