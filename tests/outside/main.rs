//! The real binary against outside programs. `tests/outside/run` installs them and runs this.
#![cfg(all(test, target_os = "linux"))]

mod acme;
mod authorization_suite;
mod browser;
mod certificates;
mod clock;
mod conformance;
mod discovery;
mod exposure;
mod gdb;
mod hosted_clients;
mod identity;
mod keyring;
mod lab;
mod matrix;
mod nginx;
mod oauth4webapi;
mod operator;
mod readme;
mod service;
mod zeromcp;

use std::path::PathBuf;

use breakgate_test_support::{process, repo};

/// A path under the folder that `tests/outside/install` fills.
fn installed(path: &str) -> PathBuf {
    let path = repo("target/outside").join(path);
    assert!(path.exists(), "{path:?} is missing; run tests/outside/run");
    path
}

fn peer(name: &str) -> PathBuf {
    repo("tests/outside/peers").join(name)
}

/// The `PATH` with one more folder at its start.
fn path_with(folder: &std::path::Path) -> (String, String) {
    ("PATH".into(), format!("{}:{}", folder.display(), std::env::var("PATH").unwrap()))
}

/// For a server that can't be asked to pick its own.
fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// Root of the machine, who can start a program as another user. A user namespace's root can't.
fn is_root() -> bool {
    let mut as_nobody = std::process::Command::new("setpriv");
    as_nobody.args(["--ruid=65534", "true"]).output().is_ok_and(|output| output.status.success())
}

/// Runs the calling test again in a network namespace of its own, where loopback is the only interface.
/// Its mounts are its own too. Returns true in that second run.
fn in_own_network() -> bool {
    const MARK: &str = "IN_OWN_NETWORK";
    if std::env::var_os(MARK).is_some() {
        return true;
    }
    let mut again = std::process::Command::new("unshare");
    again.args((!is_root()).then_some("--map-root-user")).args([
        "--net",
        "--mount",
        "sh",
        "-c",
        r#"ip link set lo up && exec "$@""#,
        "sh",
    ]);
    again
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap()])
        .env(MARK, "1");
    let output = again.output().unwrap();
    let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(report.contains("1 passed"), "{report}");
    false
}

fn shell(folder: &std::path::Path, script: &str) -> String {
    process::run(std::process::Command::new("sh").args(["-ec", script]).current_dir(folder)).ok()
}
