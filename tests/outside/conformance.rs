//! The server scenarios of the MCP conformance suite: suite, relay, gate, and a fixture of one era.

use std::{collections::BTreeMap, fs, process::Command};

use breakgate_test_support::{process::Process, *};

use crate::{installed, peer};

const LEGACY: &str = "2025-11-25";
const MODERN: &str = "2026-07-28";

const CONFIG: &str = r#"
[profiles.fixture]
tasks = true
resources = [
  "test://static-text", "test://static-binary", "test://watched-resource", "test://template/{id}/data",
  "test://nonexistent-resource-for-conformance-testing",
]
prompts = [
  "test_simple_prompt", "test_prompt_with_arguments", "test_prompt_with_embedded_resource",
  "test_prompt_with_image", "test_input_required_result_prompt",
]

[upstreams.fixture]
profile = "fixture"
"#;
const EVERY_TOOL: &str = "classes.read = ['*']";
/// Leaves out the tools for tasks, which are not scored. Called plainly, some of them take a minute.
const SCORED_TOOLS: &str = "classes.read = ['test_*']";
const EVERY_REQUEST: &str = "client_requests = ['sampling', 'roots', 'elicitation']";
const HEADER_SCENARIOS: [&str; 2] = ["http-header-validation", "http-custom-header-server-validation"];

/// Each waits for a request from the server in the middle of a call. A modern server sends none.
const NEED_A_LEGACY_SERVER: [&str; 4] = [
    "elicitation-sep1034-defaults",
    "elicitation-sep1330-enums",
    "tools-call-elicitation",
    "tools-call-sampling",
];
/// Each waits for an `input_required` result, to call again with the answers. A legacy server gives none.
const NEED_A_MODERN_SERVER: [&str; 13] = [
    "input-required-result-basic-elicitation",
    "input-required-result-basic-list-roots",
    "input-required-result-basic-sampling",
    "input-required-result-capability-check",
    "input-required-result-ignore-extra-params",
    "input-required-result-missing-input-response",
    "input-required-result-multi-round",
    "input-required-result-multiple-input-requests",
    "input-required-result-non-tool-request",
    "input-required-result-request-state",
    "input-required-result-result-type",
    "input-required-result-tampered-state",
    // Only for the checks that the test names.
    "server-stateless",
];

struct Chain {
    gate: Gate,
    url: String,
    _servers: [Process; 2],
}

/// What the suite made of one scenario.
#[derive(Debug, Default)]
struct Verdict {
    is_scored: bool,
    passed: usize,
    /// The checks that failed or warned, each with the suite's words.
    faults: BTreeMap<String, String>,
}

type Verdicts = BTreeMap<String, Verdict>;

fn node() -> Command {
    Command::new(installed("node/bin/node"))
}

impl Chain {
    /// `settings` are more lines for the upstream's table.
    fn to_fixture(era: &str, settings: &[&str]) -> Self {
        let origin = |server: &Process| format!("http://127.0.0.1:{}", server.wait_for_line("listening on "));
        let fixture = Process::start(node().arg(peer("conformance_fixture.mjs")).arg(era));
        let home =
            Home::with_config(&format!("{CONFIG}url = '{}/mcp'\n{}", origin(&fixture), settings.join("\n")));
        let gate = Gate::start(home, &[]);
        let mut relay = Process::start(
            node()
                .arg(peer("conformance_relay.mjs"))
                .env("NODE_EXTRA_CA_CERTS", gate.path().join("gate/ca.pem")),
        );
        gate.edit_config(|config| format!("allowed_origins = ['{}']\n{config}", origin(&relay)));
        let token = gate.text(&["token", "issue", "suite", "--role", "viewer"], "access_token");
        relay.write(format!("{} {token}\n", gate.url).as_bytes());
        Self { gate, url: format!("{}/mcp", origin(&relay)), _servers: [fixture, relay] }
    }

    /// Runs every scenario of a revision, scored or not.
    fn run(&self, revision: &str) -> Verdicts {
        let folder = self.gate.path().join("results");
        let mut suite = node();
        suite.arg(installed("node_modules/.bin/conformance")).args(["server", "--url", &self.url]);
        let report = process::run(suite.args(["--requirements", revision, "-o"]).arg(&folder)).stdout;
        let (_, unscored) = report.split_once("Not scored for").unwrap_or_else(|| panic!("{report}"));
        let read = |entry: std::io::Result<fs::DirEntry>| {
            let entry = entry.unwrap();
            let name = entry.file_name().into_string().unwrap();
            let name = &name["server-".len()..name.len() - "-YYYY-MM-DDThh-mm-ss-mmmZ".len()];
            let checks: Vec<Value> =
                serde_json::from_slice(&fs::read(entry.path().join("checks.json")).unwrap()).unwrap();
            let mut verdict =
                Verdict { is_scored: !unscored.contains(&format!(" {name} (")), ..Verdict::default() };
            for check in checks {
                match check["status"].as_str().unwrap() {
                    "SUCCESS" => verdict.passed += 1,
                    "INFO" | "SKIPPED" => {}
                    _ => drop(
                        verdict
                            .faults
                            .insert(check["id"].as_str().unwrap().into(), check["errorMessage"].to_string()),
                    ),
                }
            }
            (name.to_owned(), verdict)
        };
        fs::read_dir(folder).unwrap().map(read).collect()
    }
}

/// Of so many scored scenarios, all but these pass, without even a warning.
#[track_caller]
fn assert_scored(verdicts: &Verdicts, count: usize, unbridged: &[&str]) {
    let scored: Vec<_> = verdicts.iter().filter(|(_, verdict)| verdict.is_scored).collect();
    assert_eq!(scored.len(), count);
    let failed: Vec<_> =
        scored.into_iter().filter(|(_, verdict)| verdict.passed == 0 || !verdict.faults.is_empty()).collect();
    assert_eq!(failed.iter().map(|(name, _)| *name).collect::<Vec<_>>(), unbridged, "{failed:#?}");
}

/// The unscored scenarios have no fault either.
#[track_caller]
fn assert_faultless(verdicts: &Verdicts, scenarios: usize, checks: usize) {
    let faults: Vec<_> = verdicts.values().flat_map(|verdict| &verdict.faults).collect();
    assert!(faults.is_empty(), "{faults:#?}");
    assert_eq!((verdicts.len(), verdicts.values().map(|verdict| verdict.passed).sum()), (scenarios, checks));
}

#[track_caller]
fn assert_headers_are_checked(verdicts: &Verdicts) {
    let outcomes = HEADER_SCENARIOS.map(|name| (verdicts[name].passed, verdicts[name].faults.len()));
    assert_eq!(outcomes, [(14, 0), (10, 0)]);
}

#[test]
fn every_legacy_scenario_passes_before_a_legacy_server() {
    let verdicts = Chain::to_fixture("legacy", &[EVERY_TOOL, EVERY_REQUEST]).run(LEGACY);
    assert_scored(&verdicts, 30, &[]);
    assert_faultless(&verdicts, 33, 80);
}

#[test]
fn every_modern_scenario_passes_before_a_modern_server() {
    let verdicts = Chain::to_fixture("modern", &[EVERY_TOOL, EVERY_REQUEST]).run(MODERN);
    assert_scored(&verdicts, 37, &[]);
    assert_headers_are_checked(&verdicts);
    assert_faultless(&verdicts, 50, 196);
}

#[test]
fn a_legacy_client_of_a_modern_server_lacks_only_its_questions() {
    let verdicts = Chain::to_fixture("modern", &[SCORED_TOOLS, EVERY_REQUEST]).run(LEGACY);
    assert_scored(&verdicts, 30, &NEED_A_LEGACY_SERVER);
    for name in NEED_A_LEGACY_SERVER {
        assert_has(format!("{:?}", verdicts[name].faults), "Missing client capability");
    }
}

#[test]
fn a_modern_client_of_a_legacy_server_lacks_only_its_questions() {
    // This one needs a tool that elicits.
    let eliciting = "sep-2575-http-server-no-independent-requests-on-stream";
    for requests in ["", EVERY_REQUEST] {
        let verdicts = Chain::to_fixture("legacy", &[SCORED_TOOLS, requests]).run(MODERN);
        assert_scored(&verdicts, 37, &NEED_A_MODERN_SERVER);
        assert_eq!(verdicts["server-stateless"].faults.keys().collect::<Vec<_>>(), [eliciting]);
        assert_headers_are_checked(&verdicts);
    }
}

#[test]
fn a_modern_tasks_changes_reach_the_agent_that_started_it_and_no_other() {
    let chain = Chain::to_fixture("modern", &[EVERY_TOOL, EVERY_REQUEST]);
    let [alice, bob] = ["alice", "bob"].map(|name| chain.gate.bearer(name, "viewer"));
    let ask = |agent: &Mcp, method, params| {
        let capabilities = json!({"elicitation": {}, "extensions": {"io.modelcontextprotocol/tasks": {}}});
        http::modern(agent, method, params, capabilities)
    };
    // It waits for an answer, so it can't end before anyone listens.
    let call = json!({"name": "confirm_delete", "arguments": {"filename": "a"}});
    let id = Answer::of(ask(&alice, "tools/call", call)).result()["taskId"].clone();
    let [(mut hers, granted), (_his, refused)] = [&alice, &bob].map(|agent| {
        let filter = json!({"notifications": {"taskIds": [id]}});
        let mut events = http::Events::of(ask(agent, "subscriptions/listen", filter));
        let granted = events.next().unwrap()["params"]["notifications"].clone();
        (events, granted)
    });
    assert_eq!((granted, refused), (json!({"taskIds": [id]}), json!({})));

    let answers = json!({"confirm": {"action": "accept", "content": {"confirm": true}}});
    Answer::of(ask(&alice, "tasks/update", json!({"taskId": id, "inputResponses": answers}))).result();
    let last = hers.find(|news| news["params"]["status"] == "completed").unwrap();
    assert_eq!((&last["method"], &last["params"]["taskId"]), (&json!("notifications/tasks"), &id));
    assert_has(&last["params"]["result"]["content"], "accept");
}
