//! `kill -9` at random moments under load takes back nothing that was acknowledged.
//!
//! `STRESS_KILLS` says how often. The page cache outlives a kill, so this shows the order of the writes and
//! not that they would survive a power cut.

use std::{
    collections::HashSet,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use breakgate_test_support::{keyed::Key, process::Process, *};

const CONFIG: &str =
    "audit.file_bytes = 100000\nroles.busy = { extends = 'debugger', calls_per_minute = 100000000 }";

/// What the gate, or a command, has said is done.
enum Promise {
    Enrolled { key: Key, client_id: String },
    Revoked { token: String },
}

impl Promise {
    fn check(self, gate: &Gate) {
        match self {
            Self::Enrolled { key, client_id } => {
                let answer = KeyedAgent::registered(gate, key, &client_id).ask_for_token();
                assert_eq!(answer.status, 200, "an enrolment was lost: {answer:?}");
            }
            Self::Revoked { token } => {
                gate.with_token(&token).ask("ping", json!({})).is_oauth_error(401, "invalid_token", "revoked")
            }
        }
    }
}

/// Each job returns `None` if the gate died before it answered.
struct Load<'a> {
    home: &'a Home,
    agent: Mcp,
    /// Makes each name and each unsafe call different from all others.
    serial: &'a AtomicU64,
}

type Job = fn(&Load) -> Option<Option<Promise>>;
const JOBS: [Job; 6] = [unsafe_call, unsafe_call, long_read, enrol, revoke_by_command, give_token_back];

fn answer(request: RequestBuilder, status: u16) -> Option<String> {
    let response = request.send().ok()?;
    let (actual, body) = (response.status(), response.text().ok()?);
    assert_eq!(actual, status, "{body}");
    Some(body)
}

impl Load<'_> {
    fn call(&self, tool: &str, arguments: Value) -> Option<Option<Promise>> {
        let body = answer(self.agent.post(http::call(tool, arguments).to_string()), 200)?;
        assert_has(body, &format!("ran {tool}"));
        Some(None)
    }

    fn post(&self, path: &str) -> RequestBuilder {
        self.agent.client.post(self.agent.at(path).url)
    }

    fn new_name(&self) -> String {
        format!("a{}", self.serial.fetch_add(1, SeqCst))
    }
}

fn unsafe_call(load: &Load) -> Option<Option<Promise>> {
    load.call("SetBreakpoint", json!({"target": load.serial.fetch_add(1, SeqCst)}))
}

/// Its records are written unhurried, and fill the files so that some kills meet a rotation.
fn long_read(load: &Load) -> Option<Option<Promise>> {
    load.call("Echo", json!({"message": "x".repeat(1000)}))
}

fn enrol(load: &Load) -> Option<Option<Promise>> {
    let (code, key) = (load.home.text(&["invite", &load.new_name()], "code"), Key::default());
    let body = answer(load.post("/register").bearer_auth(code).json(&key.registration()), 201)?;
    let client_id = serde_json::from_str::<Value>(&body).unwrap()["client_id"].as_str().unwrap().to_owned();
    Some(Some(Promise::Enrolled { key, client_id }))
}

/// A command has to succeed even if the gate dies under it.
fn revoke_by_command(load: &Load) -> Option<Option<Promise>> {
    let name = load.new_name();
    let token = load.home.text(&["token", "issue", &name], "access_token");
    load.home.run(&["token", "revoke", &name]).ok();
    Some(Some(Promise::Revoked { token }))
}

/// Here it is the gate that writes the revocation.
fn give_token_back(load: &Load) -> Option<Option<Promise>> {
    let token = load.home.text(&["token", "issue", &load.new_name()], "access_token");
    answer(load.post("/revoke").form(&[("token", &token)]), 200)?;
    Some(Some(Promise::Revoked { token }))
}

fn sleep_up_to(longest: Duration) {
    let fraction = f64::from(getrandom::u32().unwrap()) / f64::from(u32::MAX);
    thread::sleep(longest.mul_f64(fraction));
}

/// Kills the gate some time after each job has been done once, so that no round is empty.
fn kill_under_load(gate: &mut Gate, token: &str, serial: &AtomicU64) -> Vec<Promise> {
    let load = Load { agent: gate.with_token(token), home: &gate.home, serial };
    let (is_doomed, has_answer) = (AtomicBool::new(false), JOBS.map(|_| AtomicBool::new(false)));
    let start = Instant::now();
    let work = |job: Job, has_answer: &AtomicBool| {
        let mut promises = Vec::new();
        while !is_doomed.load(SeqCst) && start.elapsed() < PATIENCE {
            let answered = job(&load);
            assert!(answered.is_some() || is_doomed.load(SeqCst), "a request failed before the kill");
            promises.extend(answered.flatten());
            has_answer.store(true, SeqCst);
        }
        promises
    };
    thread::scope(|scope| {
        let workers: Vec<_> = JOBS
            .into_iter()
            .zip(&has_answer)
            .map(|(job, flag)| scope.spawn(move || work(job, flag)))
            .collect();
        wait_until("each job to be done once", || has_answer.iter().all(|flag| flag.load(SeqCst)));
        sleep_up_to(Duration::from_millis(150));
        is_doomed.store(true, SeqCst);
        gate.process.kill();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    })
}

#[test]
fn kills_under_load_lose_no_enrolment_revocation_or_record_of_an_unsafe_call() {
    let (kills, debugger) = (size_from("STRESS_KILLS", 4), Double::like("x64dbg"));
    let mut gate = Gate::before(&debugger, CONFIG);
    let token = gate.text(&["token", "issue", "load", "--role", "busy", "--ttl", "24h"], "access_token");
    let (serial, mut promises, mut ran) = (AtomicU64::new(0), Vec::new(), Vec::new());
    let (mut head, mut start_time) = (gate.text(&["audit", "verify"], "head"), Duration::ZERO);
    let mut verify = |gate: &Gate| head = gate.text(&["audit", "verify", "--head", &head], "head");
    let targets = |requests: Vec<double::Request>| {
        requests.into_iter().filter_map(|request| request.json["params"]["arguments"]["target"].as_u64())
    };
    for round in 0..kills {
        promises.extend(kill_under_load(&mut gate, &token, &serial));
        verify(&gate);
        // The recovery may be cut short too.
        if round % 4 == 3 {
            let mut starting = Process::start(&mut gate.command(&["serve", "--listen", "127.0.0.1:0"]));
            sleep_up_to(start_time);
            starting.kill();
            verify(&gate);
        }
        let start = Instant::now();
        gate.restart();
        start_time = start.elapsed();
        ran.extend(targets(debugger.take_requests()));
    }

    let records = gate.run(&["audit", "show", "--json", "--tool", "SetBreakpoint"]).ok();
    let target = |line| serde_json::from_str::<Value>(line).unwrap()["arguments"]["target"].as_u64();
    let recorded: HashSet<_> = records.lines().filter_map(target).collect();
    let lost: Vec<_> = ran.iter().filter(|target| !recorded.contains(target)).collect();
    assert!(lost.is_empty() && ran.len() >= kills, "of {} calls, these have no record: {lost:?}", ran.len());
    assert_eq!(ran.iter().collect::<HashSet<_>>().len(), ran.len(), "a call ran twice");
    let enrolments = promises.iter().filter(|promise| matches!(promise, Promise::Enrolled { .. })).count();
    let revocations = promises.len() - enrolments;
    promises.into_iter().for_each(|promise| promise.check(&gate));
    println!(
        "{kills} kills under load and {} during a start: the chain verified after each. Kept: all {enrolments} \
         enrolments, all {revocations} revocations, and the records of all {} unsafe calls that ran. {} more \
         were recorded and never sent.",
        kills / 4,
        ran.len(),
        recorded.len() - ran.len()
    );
}
