//! What the gate costs, beside nginx and HAProxy. docs/performance.md has the method.
//!
//! An argument picks the rows whose names contain it.
#![expect(clippy::unwrap_used, reason = "as in a test, any failure ends the run")]

mod commands;
mod goals;
mod hub;
mod load;
mod report;
mod rivals;
mod upstream;
mod ways;

use std::{net::SocketAddr, process::Command};

use breakgate_test_support::{keyed::Key, *};
use load::{Target, Work};

/// Only the rate limit is raised. It is still counted.
const ROLE: &str = "[roles.bench]\nextends = \"debugger\"\ncalls_per_minute = 100000000\n";
const IN_OWN_NETWORK: &str = "IN_OWN_NETWORK";

/// A gate, and the header of an agent of it.
struct Gated {
    gate: Gate,
    target: Target,
    bearer: String,
}

impl Gated {
    /// `more` goes on from the role's table.
    fn before(upstream: SocketAddr, more: &str) -> Self {
        Self::of(Gate::start(
            Home::with_config(&format!("{ROLE}{more}\n[upstreams.d]\nurl = \"http://{upstream}/\"")),
            &[],
        ))
    }

    fn of(gate: Gate) -> Self {
        let target = Target::new(gate.process.id(), gate.port, &gate.read("gate/ca.pem"));
        Self {
            bearer: format!("Authorization: {}\r\n", gate.bearer("a", "bench").authorization),
            target,
            gate,
        }
    }

    fn load(&self, work: &Work) -> load::Round {
        self.target.load(work, load::CONNECTIONS, || self.bearer.clone())
    }
}

fn call(tool: &str, arguments: Value, least_bytes: usize, calls: usize) -> Work {
    Work { request: http::call(tool, arguments), expected: (upstream::SMALL_TEXT, least_bytes), calls }
}

fn small_read(calls: usize) -> Work {
    call("ReadMemory", json!({"address": "kernel32.CreateFileW+0x10", "size": 16}), 0, calls)
}

fn main() {
    if std::env::current_exe().unwrap().ends_with("x64dbg") {
        return ways::stand_in_for_x64dbg();
    }
    // One row has the gate look for debuggers, and it must find none but ours.
    if std::env::var_os(IN_OWN_NETWORK).is_none() {
        let mut again = Command::new("unshare");
        again.args(["--map-root-user", "--net", "sh", "-c", r#"ip link set lo up && exec "$@""#, "sh"]);
        return assert!(again.args(std::env::args()).env(IN_OWN_NETWORK, "1").status().unwrap().success());
    }
    let (upstream, signer) = (upstream::start(), Key::default());
    let folder = rivals::folder(&signer);
    let rivals = [rivals::nginx(&folder, upstream), rivals::haproxy(&folder, upstream)];
    let [nginx, haproxy] =
        rivals.each_ref().map(|rival| Target::new(rival.process.id(), rival.port, &folder.read("root.pem")));
    goals::run(upstream, &nginx, &haproxy, &signer);
    ways::run(upstream, &nginx);
    commands::run(upstream);
    hub::run(upstream);
}
