//! The main kinds of call, and the gate's memory.

use std::{
    io::{BufRead, Write},
    net::SocketAddr,
};

use breakgate_test_support::{
    keyed::{Jwt, Key},
    *,
};

use crate::{
    Gated, call,
    load::{CONNECTIONS, Target, Work, memory, through_connect},
    report::{compare, is_wanted, row},
    small_read,
};

pub fn rules(count: usize) -> String {
    let rule = |n| format!(r#"{{ tool = "DumpModule", where = {{ module = {{ equals = "m{n}" }} }} }}"#);
    format!("allow = [{}]", (0..count).map(rule).collect::<Vec<_>>().join(",\n"))
}

pub fn tool_list(calls: usize) -> Work {
    Work { request: http::request("tools/list", json!({})), expected: ("\"tools\":[{", 20_000), calls }
}

pub fn run(upstream: SocketAddr, nginx: &Target, haproxy: &Target, signer: &Key) {
    let ours = Gated::before(upstream, "[client_certificates]\nlisten = '127.0.0.1:0'");
    let (gate, process) = (&ours.gate, ours.target.process);
    let idle = memory(process, "VmRSS");
    let plain = |work: &Work| nginx.load(work, CONNECTIONS, || ours.bearer.clone());
    for (name, work) in [
        ("Small read call, Bearer", small_read(12_000)),
        ("Unsafe call, on disk first", call("StepInto", json!({}), 0, 4_000)),
        ("List of 80 tools", tool_list(4_000)),
        ("1 MiB reply", call("GetMemoryMap", json!({}), 1_000_000, 160)),
    ] {
        compare(name, || ours.load(&work), "nginx", || plain(&work));
    }

    let (work, (target, bound)) = (small_read(12_000), with_certificate(gate));
    compare(
        "Small read call, certificate-bound",
        || target.load(&work, CONNECTIONS, || bound.clone()),
        "nginx",
        || plain(&work),
    );

    let (work, machine, mut keyed) =
        (small_read(4_800), gate.joined("b", "bench"), KeyedAgent::enrol(gate, "c", "bench"));
    let jwt = format!("Authorization: Bearer {}\r\n", signer.sign(&Jwt::assertion("a", "b")));
    let verifying = || haproxy.load(&work, CONNECTIONS, || jwt.clone());
    compare(
        "Small call, DPoP by `connect`",
        || through_connect(&machine, process, &work, CONNECTIONS),
        "HAProxy",
        verifying,
    );
    let with_proofs = || {
        keyed.renew(gate);
        ours.target.load(&work, CONNECTIONS, || {
            format!("Authorization: DPoP {}\r\nDPoP: {}\r\n", keyed.token, keyed.key.sign(&keyed.proof()))
        })
    };
    compare("Small call, DPoP with ES256", with_proofs, "HAProxy", verifying);
    let work = small_read(2_000);
    compare(
        "One at a time, through `connect`",
        || through_connect(&machine, process, &work, 1),
        "nginx",
        || nginx.load(&work, 1, String::new),
    );
    let peak = memory(process, "VmHWM");

    let name = "1,000 agents and 1,000 rules";
    if is_wanted(name) {
        let crowded = Gated::before(upstream, &rules(1000));
        let header = |n| {
            format!("Authorization: {}\r\n", crowded.gate.bearer(&format!("a{n}"), "bench").authorization)
        };
        let tokens: Vec<_> = (0..1000).map(header).collect();
        let (work, turns) = (small_read(12_000), std::cell::RefCell::new(tokens.iter().cycle()));
        let crowd = || crowded.target.load(&work, CONNECTIONS, || turns.borrow_mut().next().unwrap().clone());
        compare(name, crowd, "one of each", || ours.load(&work));
    }
    if is_wanted("Memory") {
        let cells = format!("{:.1} | {:.1} | {:.1}", idle / 1024.0, peak / 1024.0, per_idle_stream(upstream));
        row(
            "Memory when idle, MiB | At the peak of the rows above, MiB | For each of 5,000 idle streams, KiB",
            &cells,
        );
    }
}

/// The port for client certificates, and a header with a token that is bound to one.
fn with_certificate(gate: &Gate) -> (Target, String) {
    let endpoint = gate.text(&["certificate", "holder", "--role", "bench"], "token_endpoint");
    let (authority, pem) = (gate.read("gate/ca.pem"), gate.read("holder.pem"));
    let client = http::showing(http::client(&authority), &pem).build().unwrap();
    let token =
        Answer::of(client.post(&endpoint).form(&[("grant_type", "client_credentials")])).access_token();
    let port = endpoint.split([':', '/']).nth(4).unwrap().parse().unwrap();
    (
        Target::showing(gate.process.id(), port, &authority, Some(pem.as_bytes())),
        format!("Authorization: Bearer {token}\r\n"),
    )
}

fn per_idle_stream(upstream: SocketAddr) -> f64 {
    const STREAMS: u32 = 5000;
    let Gated { gate: _gate, target, bearer } = Gated::before(upstream, "");
    let before = memory(target.process, "VmRSS");
    let open = |_| {
        let (mut stream, mut status) = (target.connect(), String::new());
        stream.get_mut().write_all(target.request("GET", &bearer, "").as_bytes()).unwrap();
        stream.read_line(&mut status).unwrap();
        assert_has(status, "200");
        stream
    };
    let _streams: Vec<_> = (0..STREAMS).map(open).collect();
    (memory(target.process, "VmRSS") - before) / f64::from(STREAMS)
}
