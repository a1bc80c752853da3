//! A bare `breakgate serve`, which looks for debuggers. Each test has a network of its own, so that the gate can
//! find nothing but what the test starts: the real zeromcp, and stand-in processes before doubles.

use std::{fs, net::TcpListener, path::Path, process::Command};

use breakgate_test_support::{process::Process, x64dbg::X64dbg, *};

use crate::{in_own_network, installed, is_root, peer, shell, zeromcp};

/// The one in the double's `mcp_config.json`.
pub const X64DBG_PORT: u16 = 9094;

/// The folder is also the user's home.
pub fn machine() -> Home {
    let mut home = Home::default();
    home.env.push(("HOME".into(), home.path().to_str().unwrap().into()));
    home
}

fn listening(command: &mut Command, port: u16, double: &Double) -> Process {
    let process = Process::start(command.args([port, double.address.port()].map(|port| port.to_string())));
    process.wait_for_line("listening");
    process
}

/// A copy of Python at `program`, with the plugin's config beside it.
pub fn stand_in(home: &Home, program: &str, port: u16, double: &Double) -> Process {
    let python = fs::canonicalize(installed("sdk/bin/python")).unwrap();
    let config = Path::new(program).with_file_name("mcp_config.json");
    home.write(config.to_str().unwrap(), x64dbg::config_file(x64dbg::TOKEN));
    shell(home.path(), &format!("cp -n {} {program} || test -x {program}", quoted(&python)));
    let mut command = Command::new(home.path().join(program));
    command.env("PYTHONHOME", python.ancestors().nth(2).unwrap()).arg(peer("stand_in.py"));
    listening(&mut command, port, double)
}

fn python(script: &Path, port: u16, double: &Double) -> Process {
    listening(Command::new(installed("sdk/bin/python")).arg(script), port, double)
}

fn instance_file(home: &Home, port: u16, process: u32, binary: &str, backend: &str) {
    let about =
        json!({"host": "127.0.0.1", "port": port, "pid": process, "binary": binary, "backend": backend});
    home.write(&format!(".idapro/mcp/instances/instance_{port}.json"), about.to_string());
}

fn ida(home: &Home, binary: &str, backend: &str) -> Process {
    let (server, origin) = zeromcp::start();
    instance_file(home, origin.rsplit(':').next().unwrap().parse().unwrap(), server.id(), binary, backend);
    server
}

fn name(kind: &str, process: &Process) -> String {
    format!("{kind}-{}", process.id())
}

fn ida_name(kind: &str, process: &Process, binary: &str) -> String {
    let mark = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, binary.as_bytes());
    format!("{}-{}", name(kind, process), hex::encode(&mark.as_ref()[..2]))
}

fn instances(agent: &Mcp) -> Vec<Value> {
    serde_json::from_str(&agent.call("gate_instances", json!({})).text()).unwrap()
}

/// Waits until the gate knows these and no others, and each is open.
#[track_caller]
fn wait_for_instances(agent: &Mcp, names: &[&str]) {
    wait_until(&format!("the instances {names:?}"), || {
        let all = instances(agent);
        let is_open =
            |name: &&str| all.iter().any(|one| one["gate_instance"] == *name && one["state"] == "open");
        all.len() == names.len() && names.iter().all(is_open)
    });
}

#[test]
fn debuggers_that_are_open_at_the_start_are_found() {
    if !in_own_network() {
        return;
    }
    let (mut home, plugin, registry) = (machine(), X64dbg::default(), ida_server::double());
    home.env.push(("IDA_MCP_TOKEN".into(), ida_server::TOKEN.into()));
    let x64dbg = stand_in(&home, "x64/x64dbg.exe", X64DBG_PORT, &plugin);
    let ida = ida(&home, "dropper.exe", "gui");
    let server =
        python(&home.write("ida_mcp_server.py", fs::read(peer("stand_in.py")).unwrap()), 8888, &registry);

    let gate = Gate::start(home, &[]);
    let (x64dbg, ida, server) =
        (name("x64dbg", &x64dbg), ida_name("ida", &ida, "dropper.exe"), name("ida-server", &server));
    assert_has(gate.process.wait_for_line(&format!("Guards     {x64dbg} ")), "profile x64dbg");
    assert_has(gate.process.wait_for_line(&format!("Guards     {ida} (dropper.exe)")), "profile ida-pro-mcp");
    assert_has(gate.process.wait_for_line(&format!("Guards     {server} ")), "profile ida-mcp-server");
    let agent = gate.bearer("a", "viewer");
    assert_eq!(agent.call("Echo", json!({})).text(), "ran Echo");
    assert_has(agent.call("decompile", json!({"addr": 7})).text(), "function at 7");
    assert_eq!(agent.call("ida_list_instances", json!({})).text(), ida_server::INSTANCES.join(", "));
    assert!(!agent.tools().contains(&"gate_instances".into()));
}

#[test]
fn x64dbg_is_followed_as_it_opens_and_closes() {
    if !in_own_network() {
        return;
    }
    let (gate, plugins) = (Gate::start(machine(), &[]), [(); 2].map(|()| X64dbg::default()));
    let mut agent = gate.bearer("a", "viewer");
    agent.initialize();
    assert_eq!(agent.tools(), [""; 0]);
    let mut events = agent.listen();

    let mut first = stand_in(&gate, "x64/x64dbg.exe", X64DBG_PORT, &plugins[0]);
    let first_name = name("x64dbg", &first);
    assert_eq!(events.next().unwrap()["method"], "notifications/tools/list_changed");
    wait_for_instances(&agent, &[&first_name]);
    let tools = agent.tools();
    assert_eq!(agent.call("Echo", json!({})).text(), "ran Echo");

    // Its port is taken, so the plugin moves to the next without saving that.
    let mut second = stand_in(&gate, "x32/x32dbg.exe", X64DBG_PORT + 1, &plugins[1]);
    let second_name = name("x32dbg", &second);
    wait_for_instances(&agent, &[&first_name, &second_name]);
    assert_eq!(agent.tools(), [&tools[..], &["gate_instances".into()]].concat());
    agent.call("Echo", json!({})).is_tool_error(&format!("{first_name}, {second_name}"));

    first.kill();
    wait_for_instances(&agent, &[&second_name]);
    agent.call("Echo", json!({})).is_tool_error(&format!("{first_name}, has gone"));
    plugins[1].ran_nothing();
    agent.call("GetDebugState", json!({"gate_instance": second_name})).text();
    assert_eq!(plugins.each_ref().map(|plugin| plugin.calls()), [["Echo"], ["GetDebugState"]]);

    second.kill();
    wait_for_instances(&agent, &[]);
    assert_eq!(agent.tools(), [""; 0]);
}

#[test]
fn ida_windows_and_workers_are_followed_by_their_files() {
    if !in_own_network() {
        return;
    }
    let gate = Gate::start(machine(), &[]);
    let agent = gate.bearer("a", "viewer");
    let (mut window, worker) = (ida(&gate, "dropper.exe", "gui"), ida(&gate, "payload.dll", "worker"));
    let (window_name, worker_name) =
        (ida_name("ida", &window, "dropper.exe"), ida_name("idalib", &worker, "payload.dll"));
    wait_for_instances(&agent, &[&window_name, &worker_name]);
    agent.call("decompile", json!({"addr": 1})).is_tool_error(&format!("{worker_name} (payload.dll)"));
    agent.call("decompile", json!({"addr": 2, "gate_instance": window_name})).text();
    window.wait_for_line("ran decompile 2");

    let own_path = Mcp { url: format!("{}/mcp/{worker_name}", gate.url), ..agent.clone() };
    own_path.call("decompile", json!({"addr": 3})).text();
    worker.wait_for_line("ran decompile 3");
    assert_eq!([&window, &worker].map(|server| server.stdout().matches("ran ").count()), [1, 1]);

    // It leaves its file behind.
    window.kill();
    wait_for_instances(&agent, &[&worker_name]);
    // At `/mcp` the agent still means the window.
    agent.call("decompile", json!({"addr": 4})).is_tool_error(&format!("{window_name}, has gone"));
}

#[test]
fn an_ida_that_opens_another_binary_is_another_instance() {
    if !in_own_network() {
        return;
    }
    let (gate, (window, origin)) = (Gate::start(machine(), &[]), zeromcp::start());
    let (agent, port) = (gate.bearer("a", "viewer"), origin.rsplit(':').next().unwrap().parse().unwrap());
    let open = |binary| {
        instance_file(&gate, port, window.id(), binary, "gui");
        let name = ida_name("ida", &window, binary);
        wait_for_instances(&agent, &[&name]);
        name
    };
    let first = open("dropper.exe");
    agent.call("decompile", json!({"addr": 1})).text();
    let second = open("payload.dll");
    agent.call("decompile", json!({"addr": 2})).is_tool_error("has gone");
    agent.call("decompile", json!({"addr": 3, "gate_instance": first})).is_tool_error("no instance");
    agent.call("decompile", json!({"addr": 4, "gate_instance": second})).text();
}

#[test]
fn a_large_output_is_fetched_from_a_listed_worker_that_is_older_than_the_gate() {
    if !in_own_network() {
        return;
    }
    let (home, supervisor, outputs) = (machine(), Double::like("ida-pro-mcp"), Double::blank(None));
    outputs.on(|_, peer| {
        peer.reply(200, "", "the whole");
        true
    });
    let worker = python(&peer("stand_in.py"), 13337, &outputs);
    instance_file(&home, 13337, worker.id(), "a.exe", "worker");
    let link = "http://127.0.0.1:13337/output/1.json";
    let mut result = double::text_result(link);
    result["_meta"] = json!({"ida_mcp": {"download_url": link}});
    supervisor.answer("server_health", result);
    home.write("breakgate.toml", supervisor.table("idalib"));
    let gate = Gate::start(home, &[]);
    let agent = gate.bearer("a", "viewer");
    let read = json!({"output_id": agent.call("server_health", json!({})).text().split('"').nth(1).unwrap()});
    assert_eq!(agent.call("gate_read_output", read).text(), "the whole");
}

#[test]
fn another_program_on_the_port_of_x64dbg_is_neither_adopted_nor_sent_the_token() {
    if !in_own_network() {
        return;
    }
    let (home, plugin, impostor) = (machine(), X64dbg::default(), X64dbg::default());
    let _early = stand_in(&home, "x64/sample.exe", X64DBG_PORT, &impostor);
    let mut x64dbg = stand_in(&home, "x64/x64dbg.exe", X64DBG_PORT + 1, &plugin);
    let gate = Gate::start(home, &[]);
    let agent = gate.bearer("a", "viewer");
    wait_for_instances(&agent, &[&name("x64dbg", &x64dbg)]);
    assert_eq!(agent.call("Echo", json!({})).text(), "ran Echo");
    assert_eq!(impostor.connections(), 0);

    // The plugin stops and x64dbg lives on. Another program takes the port before the gate's next search.
    x64dbg.write(b"\n");
    x64dbg.wait_for_line("closed");
    let late = TcpListener::bind(("127.0.0.1", X64DBG_PORT + 1)).unwrap();
    let answer = agent.call("Echo", json!({})).json();
    assert!(answer["result"]["isError"] == true || answer["error"].is_object(), "{answer}");
    wait_for_instances(&agent, &[]);
    late.set_nonblocking(true).unwrap();
    for connection in late.incoming().map_while(Result::ok) {
        assert_eq!(std::io::read_to_string(connection).unwrap(), "");
    }
    assert_eq!((plugin.calls().len(), impostor.connections()), (1, 0));
}

#[test]
fn a_stale_or_false_instance_file_is_ignored() {
    if !in_own_network() {
        return;
    }
    let (home, other) = (machine(), Double::like("ida-pro-mcp"));
    let (live, mut ended) = (ida(&home, "live.exe", "gui"), ida(&home, "ended.exe", "gui"));
    ended.kill();
    // Its process has ended, and its port has passed to another.
    let _heir = python(&peer("stand_in.py"), 13337, &other);
    instance_file(&home, 13337, ended.id(), "old.exe", "gui");
    // Its process lives, and does not own the port.
    instance_file(&home, other.address.port(), live.id(), "false.exe", "gui");
    // Its process owns the port, and is neither IDA nor Python.
    let sample = stand_in(&home, "sample.exe", 13338, &other);
    instance_file(&home, 13338, sample.id(), "sample.exe", "gui");
    home.write(".idapro/mcp/instances/instance_13339.json", "{\"port\":");

    let gate = Gate::start(home, &[]);
    let agent = gate.bearer("a", "viewer");
    wait_for_instances(&agent, &[&ida_name("ida", &live, "live.exe")]);
    assert_eq!(instances(&agent)[0]["target"], "live.exe");
    assert_eq!(other.connections(), 0);
}

#[test]
fn a_server_without_a_profile_is_not_adopted() {
    if !in_own_network() {
        return;
    }
    let (home, stranger) = (machine(), Double::mcp("stranger", &["frobnicate"]));
    let _listed_as_x64dbg = stand_in(&home, "x64/x64dbg.exe", X64DBG_PORT, &stranger);
    let listed_as_ida = python(&peer("stand_in.py"), 13337, &stranger);
    instance_file(&home, 13337, listed_as_ida.id(), "a.exe", "gui");
    let real = ida(&home, "b.exe", "gui");

    let gate = Gate::start(home, &[]);
    assert_eq!(gate.process.stdout().matches("so it is not adopted").count(), 2);
    let agent = gate.bearer("a", "admin");
    assert_eq!(agent.tools(), ["decompile", "py_eval", "gate_read_output"]);
    agent.call("frobnicate", json!({})).is_unknown_tool();
    agent.call("Echo", json!({})).is_tool_error("not adopted");
    let by_name = json!({"addr": 1, "gate_instance": ida_name("ida", &listed_as_ida, "a.exe")});
    agent.call("decompile", by_name).is_tool_error("not adopted");
    agent.call("decompile", json!({"addr": 2})).text();
    real.wait_for_line("ran decompile 2");
    stranger.ran_nothing();
}

#[test]
fn a_program_of_another_user_is_neither_adopted_nor_sent_a_token() {
    // Only root can stage this, and only a gate run by root sees another user's programs at all.
    if !is_root() || !in_own_network() {
        return;
    }
    let (mut home, ours, theirs) = (machine(), ida_server::double(), ida_server::double());
    home.env.push(("IDA_MCP_TOKEN".into(), ida_server::TOKEN.into()));
    let script = home.write("ida_mcp_server.py", fs::read(peer("stand_in.py")).unwrap());
    let mut as_nobody = Command::new("setpriv");
    as_nobody.arg("--ruid=65534").arg(installed("sdk/bin/python")).arg(&script);
    let (_impostor, server) = (listening(&mut as_nobody, 8887, &theirs), python(&script, 8888, &ours));
    let gate = Gate::start(home, &[]);
    wait_for_instances(&gate.bearer("a", "viewer"), &[&name("ida-server", &server)]);
    assert_eq!(theirs.connections(), 0);
}
