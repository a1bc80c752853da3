//! Each transport, revision and grant, and larger messages.

use std::{io::Read, net::SocketAddr, process::Command};

use breakgate_test_support::{
    keyed::{Jwt, Key},
    process::{Process, breakgate},
    *,
};

use crate::{
    Gated, ROLE, call,
    load::{CONNECTIONS, Target, Work, repeat},
    report::{alone, compare, is_wanted},
    small_read, upstream,
};

pub fn run(upstream: SocketAddr, nginx: &Target) {
    let ours = Gated::before(upstream, "");
    let plain = |work: &Work| nginx.load(work, CONNECTIONS, || ours.bearer.clone());
    let closing = call("GetThreads", json!({}), 0, 1_600);
    for (name, work) in [
        ("Upstream closes after each call", &closing),
        ("Upstream answers with an event", &call("GetPEB", json!({}), 0, 4_800)),
        ("60 KiB request", &call("Echo", json!({"message": "4D 5A 90 00 ".repeat(5_120)}), 0, 1_600)),
        ("10 MiB reply", &call("ListModules", json!({}), 10_000_000, 32)),
    ] {
        compare(name, || ours.load(work), "nginx", || plain(work));
    }
    let mut modern = small_read(4_800);
    modern.request["params"]["_meta"] = json!({"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}});
    for (name, work, headers) in [
        ("Revision 2026-07-28", &modern, "2026-07-28\r\nMcp-Method: tools/call\r\nMcp-Name: ReadMemory"),
        ("Revision 2024-11-05", &small_read(4_800), "2024-11-05"),
    ] {
        let load = |target: &Target| {
            target.load(work, CONNECTIONS, || format!("{}MCP-Protocol-Version: {headers}\r\n", ours.bearer))
        };
        compare(name, || load(&ours.target), "nginx", || load(nginx));
    }
    let connecting = |target: &Target| target.load_with_new_connections(&small_read(200), &ours.bearer);
    compare("A new TLS connection for each call", || connecting(&ours.target), "nginx", || connecting(nginx));
    let name = "Discovered, with a token file, and closes after each call";
    if is_wanted(name) {
        let folder = Home::default();
        std::fs::copy(std::env::current_exe().unwrap(), folder.path().join("x64dbg")).unwrap();
        let x64dbg = Process::start(Command::new(folder.path().join("x64dbg")).current_dir(folder.path()));
        x64dbg.wait_for_line("ready");
        let finder = Gated::of(Gate::start(Home::with_config(ROLE), &[]));
        compare(name, || finder.load(&closing), "nginx", || plain(&closing));
    }
    transports(&ours.gate);
    grants(upstream);
}

/// This program under x64dbg's name, until its input ends.
pub fn stand_in_for_x64dbg() {
    let config = json!({"Port": upstream::start().port(), "AuthToken": keyed::random()});
    std::fs::write("mcp_config.json", config.to_string()).unwrap();
    println!("ready");
    let _ = std::io::stdin().read(&mut [0]);
}

fn transports(gate: &Gate) {
    let (agent, request) = (gate.bearer("b", "bench"), &small_read(0).request);
    let over_http2 =
        Mcp { client: http::client(&gate.read("gate/ca.pem")).build().unwrap(), ..agent.clone() };
    alone("HTTP/2, on one connection", || {
        repeat(gate.process.id(), CONNECTIONS, 4_000, |_| {
            || assert_eq!(over_http2.send(request).text(), upstream::SMALL_TEXT)
        })
    });
    alone("HTTP+SSE", || {
        repeat(gate.process.id(), CONNECTIONS, 4_000, |_| {
            let (session, mut events) = agent.over_sse();
            move || {
                session.send(request);
                assert_has(events.next().unwrap(), upstream::SMALL_TEXT);
            }
        })
    });
    let config = format!("{ROLE}[upstreams.d]\ncommand = [{}, 'sample-debugger']", quoted(breakgate()));
    let before_child = Gated::of(Gate::start(Home::with_config(&config), &[]));
    let work =
        Work { expected: ("352a3f34", 0), ..call("ReadMemory", json!({"address": "0x2000"}), 0, 4_800) };
    alone("A stdio upstream", || before_child.load(&work));
}

fn grants(upstream: SocketAddr) {
    let issuer = Key::default();
    let table = "[issuers.ci]\nkind = 'workload'\nurl = 'ci'\njwks_file = 'keys'\nbearer = true\nrules = [{ claims = { sub = 'ci' }, role = 'bench' }]";
    let home = Home::with_config(&format!("{ROLE}{table}\n[upstreams.d]\nurl = 'http://{upstream}/'"));
    home.write("keys", json!({"keys": [issuer.jwk()]}).to_string());
    let gate = &Gate::start(home, &[]);
    let (process, mut keyed) = (gate.process.id(), KeyedAgent::enrol(gate, "c", "bench"));
    alone("Token by an enrolled key", || {
        keyed.renew(gate);
        repeat(process, 4, 1_000, |_| || drop(keyed.ask_for_token().access_token()))
    });
    let parent = gate.text(&["token", "issue", "parent"], "access_token");
    let exchange = [
        ("grant_type", "urn:ietf:params:oauth:grant-type:token-exchange"),
        ("subject_token_type", "urn:ietf:params:oauth:token-type:access_token"),
        ("subject_token", &parent),
        ("scope", "read"),
    ];
    alone("Token by exchange", || {
        repeat(process, 4, 1_000, |_| || drop(keyed::grant(gate, None, &exchange).access_token()))
    });
    let by_workload = || {
        let assertion = issuer.sign(&Jwt::assertion("ci", &gate.url));
        keyed::grant(
            gate,
            None,
            &[("grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer"), ("assertion", &assertion)],
        )
    };
    alone("Token for a workload's JWT, on disk first", || {
        repeat(process, 4, 200, |_| || drop(by_workload().access_token()))
    });
    let flow = &browser::Flow::new(gate);
    alone("Token by refresh, on disk first", || {
        repeat(process, 4, 200, |_| {
            let mut tokens = flow.tokens(&["d"]);
            move || tokens = Answer::of(flow.refresh(&tokens, &[])).json()
        })
    });
}
