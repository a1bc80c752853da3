//! A hub before many gates, each of them the real program.

use std::net::SocketAddr;

use breakgate_test_support::*;

use crate::{
    Gated, ROLE,
    goals::tool_list,
    load::{Work, memory},
    report::{is_wanted, latency, row},
    small_read,
};

pub fn run(upstream: SocketAddr) {
    for count in [10, 100].into_iter().filter(|_| is_wanted("Hub")) {
        let (vms, home): (Vec<_>, _) =
            ((0..count).map(|_| Gated::before(upstream, "").gate).collect(), Home::default());
        let table = |(n, vm): (usize, &Gate)| {
            let label = home.text(&["join", &vm.text(&["invite", "hub", "--role", "bench"], "link")], "gate");
            format!("[upstreams.vm{n}]\ngate = '{label}'\nprofile = 'x64dbg'\n")
        };
        let tables: String = vms.iter().enumerate().map(table).collect();
        home.write("breakgate.toml", format!("{ROLE}{tables}"));
        let hub = Gated::of(Gate::start(home, &[]));
        assert_eq!(hub.gate.process.stdout().matches(" tools, ").count(), count);
        let one_by_one = |work: &Work| hub.target.load(work, 1, || hub.bearer.clone());
        let at = |n: usize, calls| {
            let mut work = small_read(calls);
            work.request["params"]["arguments"]["gate_instance"] = format!("vm{n}").into();
            work
        };
        let lists = one_by_one(&tool_list(30));
        let (before, agent) = (memory(hub.target.process, "VmRSS"), hub.gate.bearer("b", "bench"));
        (0..count).for_each(|n| drop(agent.send(&at(n, 1).request).text()));
        let (after, calls) = (memory(hub.target.process, "VmRSS"), hub.load(&at(count - 1, 4_000)));
        row(
            "Gates | Hub, MiB | With an analyst at each, MiB | `tools/list`, p50 ms | Small call, µs of the hub's CPU",
            &format!(
                "{count} | {:.0} | {:.0} | {:.1} | {:.0}",
                before / 1024.0,
                after / 1024.0,
                latency(&[lists], 50) / 1e3,
                calls.cpu
            ),
        );
    }
}
