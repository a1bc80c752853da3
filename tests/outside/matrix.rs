//! The real Python and TypeScript clients, in each era and on each transport, against every kind of upstream.

use std::{fs, process::Command};

use breakgate_test_support::{
    process::{Process, breakgate},
    x64dbg::X64dbg,
    *,
};

use crate::{installed, peer, shell, zeromcp};

const LEGACY: (&str, &str) = ("legacy", "2025-11-25");
const MODERN: (&str, &str) = ("modern", "2026-07-28");
/// HTTP+SSE has no modern form.
const WAYS: [((&str, &str), &str); 5] =
    [(LEGACY, "http"), (MODERN, "http"), (LEGACY, "sse"), (LEGACY, "stdio"), (MODERN, "stdio")];
const SLOW_TOOL: &str = "trigger-long-running-operation";

const IDALIB: &str = r#"on_start = [{ tool = "idb_open", arguments = { input_path = "a.exe", preferred_session_id = "sample" } }]"#;

fn ida_server_table(double: &Double) -> String {
    let url = ida_server::url(double);
    format!(
        "[upstreams.registry]\nurl = '{url}'\ntoken_file = 'ida-token'\nclasses.read = ['ida_decompile']\n"
    )
}

/// One gate before four real servers and three doubles.
struct Bench {
    gate: Gate,
    /// On Streamable HTTP, and on HTTP+SSE.
    zeromcp: [Process; 2],
    x64dbg: X64dbg,
    _doubles: [Double; 2],
}

impl Bench {
    fn start() -> Self {
        let [(streamable, streamable_origin), (sse, sse_origin)] = [zeromcp::start(), zeromcp::start()];
        let (x64dbg, idalib, registry) = (X64dbg::default(), idalib::double(true), ida_server::double());
        let real = format!(
            r#"[upstreams.streamable]
               url = "{streamable_origin}/mcp"
               [upstreams.sse]
               url = "{sse_origin}/sse"
               [upstreams.gdb]
               command = [{}]
               shared = true
               on_start = [{{ tool = "start_binary", arguments = {{ binary_path = "./target", load_init = false }} }}]
               [upstreams.everything]
               command = [{}, {}, "stdio"]
               classes.read = ["get-sum", "{SLOW_TOOL}"]
            "#,
            quoted(installed("gdb-mcp/bin/gdb-mcp")),
            quoted(installed("node/bin/node")),
            quoted(installed("node_modules/@modelcontextprotocol/server-everything/dist/index.js")),
        );
        // A profile of its own keeps the supervisor from being taken for one more IDA window.
        let supervisor = format!(
            "{}{IDALIB}\nprofile = 'idalib'\n[profiles.idalib]\nextends = 'ida-pro-mcp'\n",
            idalib.table("idalib")
        );
        let home = Home::with_config(
            &[real, x64dbg.table("x64dbg"), ida_server_table(&registry), supervisor].concat(),
        );
        home.write("mcp_config.json", x64dbg::config_file(x64dbg::TOKEN));
        home.write("ida-token", ida_server::TOKEN);
        home.write("target.c", fs::read(peer("target.c")).unwrap());
        shell(home.path(), "cc -g -o target target.c");
        Self {
            gate: Gate::start(home, &[]),
            zeromcp: [streamable, sse],
            x64dbg,
            _doubles: [idalib, registry],
        }
    }

    fn run_each_way(&self, client: impl Fn() -> Command) {
        let gate = &self.gate;
        let token = gate.text(&["token", "issue", "bearer", "--role", "debugger"], "access_token");
        let machine = gate.joined("keyed", "debugger");
        let sessions: Value = serde_json::from_str(&machine.run(&["call", "list_sessions"]).ok()).unwrap();
        // Each way has numbers of its own, so that no answer can be an earlier one's.
        for (n, ((era, revision), transport)) in (100..).zip(WAYS) {
            let gdb = json!({"session_id": sessions["sessions"][0]["id"], "command": format!("print {n} * sizeof(int)")});
            let cells = [
                ("decompile", json!({"addr": n, "gate_instance": "streamable"}), format!("function at {n}")),
                (
                    "decompile",
                    json!({"addr": n + 50, "gate_instance": "sse"}),
                    format!("function at {}", n + 50),
                ),
                ("gdb_command", gdb, format!("= {}", n * 4)),
                ("get-sum", json!({"a": n, "b": 1000}), (n + 1000).to_string()),
                (SLOW_TOOL, json!({"duration": 0.3, "steps": 3}), "completed".into()),
                ("SetBreakpoint", json!({"target": n.to_string()}), "queued".into()),
                ("disasm", json!({"addr": "main", "database": "sample"}), "ran disasm in sample".into()),
                ("ida_decompile", json!({"instance": "payload"}), "ran ida_decompile in payload".into()),
            ];
            let target = match transport {
                "http" => format!("{}/mcp", gate.url),
                "sse" => format!("{}/sse", gate.url),
                _ => breakgate().to_str().unwrap().into(),
            };
            let calls: Value = cells.iter().map(|(tool, arguments, _)| json!([tool, arguments])).collect();
            let mut command = client();
            command
                .args([era, transport, &target, &calls.to_string()])
                .env_clear()
                .envs(
                    ["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"]
                        .map(|name| (name, gate.path().join("gate/ca.pem"))),
                )
                .envs(machine.env.iter().cloned())
                .env("BREAKGATE_HOME", machine.path())
                .env("TOKEN", &token);
            let (report, way) = (process::run(&mut command).json(), format!("{era} over {transport}"));

            assert_eq!(report["revision"], revision, "{way}");
            let lists = |tool: &str| report["tools"].as_array().unwrap().contains(&tool.into());
            for (index, (tool, _, wanted)) in cells.iter().enumerate() {
                let result = &report["results"][index];
                assert!(lists(tool), "{way}: {tool} is not in {}", report["tools"]);
                assert!(
                    result["failed"] == false && result["text"].as_str().unwrap().contains(wanted),
                    "{way}: {tool}: {result}"
                );
                // A client may drop the last one, which comes together with the result.
                assert_eq!(
                    result["progress"].as_u64().unwrap() >= 2,
                    *tool == SLOW_TOOL,
                    "{way}: {tool}: {result}"
                );
            }
            for hidden in [
                "py_eval",
                "attach_to_pid",
                "get-env",
                "ExecuteDebuggerCommand",
                "idb_open",
                "ida_reload_plugin",
            ] {
                assert!(!lists(hidden), "{way}: {hidden} is listed");
            }
            self.zeromcp[0].wait_for_line(&format!("ran decompile {n}"));
            self.zeromcp[1].wait_for_line(&format!("ran decompile {}", n + 50));
            assert_eq!(self.x64dbg.state.commands.lock().unwrap().pop(), Some(format!("bp {n}")), "{way}");
        }
    }
}

#[test]
fn the_python_sdk_reaches_every_upstream_each_way() {
    Bench::start().run_each_way(|| {
        let mut python = Command::new(installed("sdk/bin/python"));
        python.arg(peer("matrix.py"));
        python
    });
}

#[test]
fn the_typescript_sdk_reaches_every_upstream_each_way() {
    Bench::start().run_each_way(|| {
        let mut node = Command::new(installed("node/bin/node"));
        node.arg(installed("matrix.mjs"));
        node
    });
}

#[test]
fn the_idalib_double_gets_its_database_and_a_context_for_each_agent() {
    let idalib = idalib::double(true).with_config(IDALIB);
    let gate = Gate::before(&idalib, "");
    let [first, second] = ["first", "second"].map(|name| gate.bearer(name, "debugger"));
    let disasm = |agent: &Mcp, database| agent.call("disasm", json!({"addr": "main", "database": database}));
    disasm(&first, "other").is_tool_error("other is not open");
    assert_has(first.call("dbg_regs", json!({"database": "sample"})).text(), "ran dbg_regs in sample");
    assert_has(disasm(&second, "sample").text(), "ran disasm in sample");

    first.call("idb_close", json!({"database": "sample"})).text();
    disasm(&first, "sample").is_tool_error("sample is not open");
    assert_has(disasm(&second, "sample").text(), "ran disasm in sample");
    assert_has(second.ask("resources/read", json!({"uri": "ida://databases"})).result(), "sample");
}

#[test]
fn the_ida_server_double_gets_its_instance_and_keeps_its_private_routes() {
    let registry = ida_server::double();
    let home = Home::with_config(&ida_server_table(&registry));
    home.write("ida-token", ida_server::TOKEN);
    let gate = Gate::start(home, &[]);
    let agent = gate.bearer("a", "admin");
    for instance in ida_server::INSTANCES {
        let answer = agent.call("ida_decompile", json!({"instance": instance}));
        assert_eq!(answer.text(), format!("ran ida_decompile in {instance}"));
    }

    for route in ida_server::PRIVATE_ROUTES {
        for (prefix, method) in ["", "/mcp", "/mcp/registry", "/sse"]
            .into_iter()
            .flat_map(|prefix| [(prefix, Method::GET), (prefix, Method::POST)])
        {
            let there = Mcp { url: format!("{}{prefix}{route}", gate.url), ..agent.clone() };
            assert_lacks(Answer::of(there.bare(method).json(&json!({}))).body, ida_server::PRIVATE_ANSWER);
        }
    }
    assert!(registry.requests().iter().all(|request| request.target() == "/sse"));
    // Asked directly, it does serve them.
    for route in ida_server::PRIVATE_ROUTES {
        let answer = Answer::of(gate.client.post(format!("http://{}{route}", registry.address)));
        assert_eq!(answer.body, ida_server::PRIVATE_ANSWER);
    }
}

#[test]
fn an_event_of_the_x64dbg_double_reaches_a_listening_client() {
    let x64dbg = X64dbg::default();
    let gate = x64dbg.gate("");
    let mut agent = gate.bearer("a", "viewer");
    assert!(agent.initialize()["capabilities"]["logging"].is_object());
    let mut events = agent.listen();
    x64dbg.state.announce("breakpoint at 401000");
    let event = events.find(|event| event["method"] == "notifications/message").unwrap();
    assert_eq!(event["params"], json!({"level": "info", "data": "breakpoint at 401000", "logger": "x64dbg"}));
}

#[test]
fn a_stdio_server_is_offered_elicitation_only_for_clients_of_its_era() {
    const ASKS: &str = "trigger-elicitation-request";
    let config = format!(
        "[upstreams.everything]\ncommand = [{}, {}, 'stdio']\nclasses.read = ['*']\nclient_requests = ['elicitation']",
        quoted(installed("node/bin/node")),
        quoted(installed("node_modules/@modelcontextprotocol/server-everything/dist/index.js")),
    );
    let gate = Gate::start(Home::with_config(&config), &[]);
    let mut agent = gate.bearer("a", "viewer");
    wait_until("the tool that asks", || agent.tools().contains(&ASKS.into()));

    // The server has this tool only in a session whose client can answer.
    let modern = http::modern(&agent, "tools/call", json!({"name": ASKS}), json!({"elicitation": {}}));
    Answer::of(modern).is_tool_error("not found");

    agent.initialize();
    let mut events = http::Events::of(agent.post(http::call(ASKS, json!({})).to_string()));
    assert!(events.any(|message| message["method"] == "elicitation/create"));
}
