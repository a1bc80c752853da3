//! The config file: as users save it, with mistakes in it, and edited while the gate runs.

use breakgate_test_support::*;

use crate::upstreams::sample_table;

const ROLE: &str = "[roles.mine]\nextends = \"debugger\"\n";

#[test]
fn an_edit_applies_with_no_restart_and_no_dropped_call() {
    static RELEASED: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
    let (debugger, order) = (Double::like("x64dbg"), std::sync::atomic::Ordering::SeqCst);
    debugger.on(move |request, _| {
        wait_until("the release", || request.tool() != "run" || RELEASED.load(order));
        false
    });
    let gate = Gate::before(&debugger, ROLE);
    let mut client = Connect::start(&gate.joined("a", "mine"));
    let long_call = client.begin("tools/call", json!({"name": "run"}));
    wait_until("the call to start", || !debugger.calls().is_empty());

    gate.edit_config(|config| config.replace(ROLE, &format!("{ROLE}deny = [\"run\", \"Step*\"]\n")));
    client.wait_for("method", "notifications/tools/list_changed");
    assert_has(client.call("StepInto", json!({})), "Unknown tool");
    RELEASED.store(true, order);
    assert_has(client.wait_for("id", long_call), "ran run");
    assert_eq!((debugger.calls(), debugger.requests_of("initialize").len()), (vec!["run".to_owned()], 1));

    gate.edit_config(|_| debugger.table("debugger"));
    assert_eq!(client.ask("tools/list", json!({}))["result"]["tools"], json!([]), "its role is gone");
}

#[test]
fn a_broken_edit_is_reported_and_the_old_policy_stays() {
    let gate = Gate::start(Home::with_config(&format!("{ROLE}deny = [\"run\"]\n{}", sample_table(""))), &[]);
    let (agent, good) = (gate.bearer("a", "mine"), gate.read("breakgate.toml"));
    agent.call("StepInto", json!({})).text();
    for (broken, cause) in [
        (good.replace("deny", "denny"), "breakgate.toml:3: unknown key `denny`; did you mean `deny`?"),
        (String::new(), "no debugger is named"),
    ] {
        gate.write("breakgate.toml", broken);
        gate.process.wait_for_line(cause);
        agent.call("run", json!({})).is_unknown_tool();
    }
    assert_has(gate.process.stderr(), "the old policy stays in force");
    gate.run(&["token", "revoke", "--all"]).ok();
    assert_eq!(agent.call("StepInto", json!({})).status, 401);
}

#[test]
fn an_edit_keeps_a_child_unless_its_command_changes() {
    let gate = Gate::start(Home::with_config(&sample_table("")), &[]);
    let agent = gate.bearer("a", "debugger");
    agent.call("StepInto", json!({})).text();
    // A role can be used as soon as it is saved.
    gate.write("breakgate.toml", format!("{ROLE}{}", sample_table("")));
    assert!(gate.bearer("b", "mine").tools().contains(&"run".to_owned()));
    assert_has(agent.call("GetAllRegisters", json!({})).text(), "pc=0x1004");
    gate.edit_config(|config| config + "env = { A = 'b' }");
    agent.call("StepInto", json!({})).is_tool_error("started afresh");
    assert_has(agent.call("GetAllRegisters", json!({})).text(), "pc=0x1000");
}

#[test]
fn a_file_as_windows_saves_it_loads_the_same() {
    let clean = format!(
        "{ROLE}allow = [\"DumpModule\"]\n[upstreams.x]\nurl = \"http://127.0.0.1:9094/\"\nprofile = \"x64dbg\"\ntoken_file = 'C:\\tools\\new.json'\n"
    );
    let explain = |config: &[u8]| {
        let home = Home::default();
        home.write("breakgate.toml", config);
        home.run(&["policy", "explain", "--role", "mine"])
    };
    assert_eq!(
        explain(format!("\u{feff}{}", clean.replace('\n', "\r\n")).as_bytes()).ok(),
        explain(clean.as_bytes()).ok()
    );
    explain(&format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>())
        .fails_with("save it as UTF-8");
    for path in [r"C:\tools\new.json", r"C:\Users\me\mcp_config.json", r"C:\x64dbg\t.json", r"conf\token.txt"]
    {
        let complaint = explain(clean.replace(r"'C:\tools\new.json'", &format!("\"{path}\"")).as_bytes())
            .fails_with("write a Windows path in single quotes");
        assert_has(complaint, "breakgate.toml:7:");
    }
    explain(clean.replace(r"'C:\tools\new.json'", r#""C:\\tools\\new.json""#).as_bytes()).ok();
}

#[test]
fn a_mistake_stops_the_gate_with_its_line_and_its_fix() {
    let upstream = "[upstreams.x]\nurl = \"http://127.0.0.1:9094/\"\n";
    for (config, complaint) in [
        ("\nlisen = \"127.0.0.1:1\"".to_owned(), ":2: unknown key `lisen`; did you mean `listen`?"),
        ("version = 2".into(), ":1: this breakgate reads config version 1"),
        ("listen = \"8443\"".into(), ":1: write the listen address as"),
        ("allowed_origins = [\"*\"]".into(), ":1: an origin is a scheme and a host"),
        (format!("{upstream}profile = \"x64db\""), ":3: there is no profile `x64db`; did you mean `x64dbg`?"),
        (
            format!("{upstream}token = \"hunter2\""),
            ":3: unknown key `token`; keep the secret out of this file",
        ),
        (
            format!("{upstream}classes = {{ raed = [] }}"),
            ":3: `raed` is not known here; did you mean `read`?",
        ),
        (format!("{upstream}command = [\"x\"]"), ":1: upstream `x`: give either `url`"),
        ("[roles.admin]".into(), ":1: `admin` is a built-in role"),
        (
            "[roles.a]\nallow = [\n\"x\",\n{ tool = \"y\", wher = {} }]".into(),
            ":4: unknown key `wher`; did you mean `where`?",
        ),
        (
            "[profiles.p.tools.read]\nt = { a = \"intger\" }".into(),
            ":2: tool `t`: no shape `intger` is defined above this point; did you mean `integer`?",
        ),
        ("[profiles.p.shapes]\ns = { pattern = \"(\" }".into(), ":2: shape `s`: the pattern is not a valid"),
    ] {
        let home = Home::with_config(&config);
        assert_lacks(home.run(&["serve"]).fails_with(complaint), "hunter2");
        home.run(&["policy", "check"]).fails_with(complaint);
    }
}
