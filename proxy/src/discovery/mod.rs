//! Finds the debuggers on this machine.
//!
//! The debugged program runs here too, and can open any port. So the search starts from a process, never
//! from a port, and each connection is checked again to be that process's. Any program can take a debugger's
//! name, so only those of the gate's own user count: whatever token they are sent, they could read anyway.

pub mod ida;

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
};

use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System, UpdateKind};

use crate::{
    config::{HttpEndpoint, TokenSource},
    secret::sha256,
    sockets::{self, Listening},
    text::read_file,
};

/// The programs that are looked for, each with its profile. All instances of one program share their pins.
pub const KINDS: [(&str, &str); 5] = [
    ("x64dbg", "x64dbg"),
    ("x32dbg", "x64dbg"),
    ("ida", "ida-pro-mcp"),
    ("idalib", "ida-pro-mcp"),
    ("ida-server", "ida-mcp-server"),
];
pub const IDA_SERVER_TOKEN: &str = "IDA_MCP_TOKEN";

#[derive(Clone, PartialEq)]
pub struct Found {
    pub kind: &'static str,
    pub process: u32,
    pub endpoint: HttpEndpoint,
    /// What it has open, if that is known.
    pub target: Option<String>,
}

impl Found {
    fn new(kind: &'static str, process: u32, socket: SocketAddr, path: &str, token: TokenSource) -> Self {
        // One that listens beyond loopback is found too, so that the operator is told what to change.
        let address =
            if socket.ip().is_loopback() { socket } else { (Ipv4Addr::LOCALHOST, socket.port()).into() };
        let endpoint = HttpEndpoint { owner: Some(process), token, ..HttpEndpoint::at(address, path) };
        Self { kind, process, endpoint, target: None }
    }

    /// With the process id and a mark of what it has open, so that a name never passes to another target.
    pub fn name(&self) -> String {
        let mark = self.target.as_ref().map(|target| format!("-{}", hex::encode(&sha256(target)[..2])));
        format!("{}-{}{}", self.kind, self.process, mark.unwrap_or_default())
    }
}

/// Remembers the last search, since a new one is needed only when a listener has come or gone.
#[derive(Default)]
pub struct Search {
    sockets: Vec<Listening>,
    instances: Vec<ida::Instance>,
    found: Vec<Found>,
}

impl Search {
    pub async fn run(&mut self) -> &[Found] {
        let (Ok(sockets), instances) = (sockets::listening().await, ida::instances()) else {
            return &self.found;
        };
        if sockets != self.sockets || instances != self.instances {
            (self.sockets, self.instances) = (sockets.clone(), instances.clone());
            self.found =
                tokio::task::spawn_blocking(move || search(&sockets, &instances)).await.unwrap_or_default();
        }
        &self.found
    }
}

struct Program {
    id: u32,
    path: PathBuf,
    arguments: Vec<String>,
}

/// In lower case, and without `.exe`.
fn program_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase().trim_end_matches(".exe").to_owned()
}

/// Those that run as the gate's user, and the gate itself.
fn programs(which: ProcessesToUpdate<'_>) -> Vec<Program> {
    let Ok(mut system) = System::new() else { return Vec::new() };
    let details = ProcessRefreshKind::nothing()
        .without_tasks()
        .with_user(UpdateKind::Always)
        .with_exe(UpdateKind::Always)
        .with_cmd(UpdateKind::Always);
    let gate = Pid::from_u32(std::process::id());
    for processes in [ProcessesToUpdate::Some(&[gate]), which] {
        system.refresh_processes_specifics(processes, true, details);
    }
    let Some(user) = system.process(gate).and_then(sysinfo::Process::user_id) else { return Vec::new() };
    let describe = |(id, process): (&Pid, &sysinfo::Process)| {
        let arguments =
            process.cmd().iter().map(|argument| argument.to_string_lossy().into_owned()).collect();
        Some(Program { id: id.as_u32(), path: process.exe()?.to_owned(), arguments })
    };
    let own = system.processes().iter().filter(|(_, process)| process.user_id() == Some(user));
    let mut all: Vec<_> = own.filter_map(describe).collect();
    all.sort_by_key(|program| program.id);
    all
}

fn search(sockets: &[Listening], instances: &[ida::Instance]) -> Vec<Found> {
    let identify = |program: &Program| {
        x64dbg(program, sockets)
            .or_else(|| instances.iter().find_map(|instance| instance.run_by(program, sockets)))
            .or_else(|| ida::server(program, sockets))
    };
    programs(ProcessesToUpdate::All).iter().filter_map(identify).collect()
}

fn x64dbg(program: &Program, sockets: &[Listening]) -> Option<Found> {
    /// When its port is taken, the plugin tries this many, and does not save the one that it got.
    const PORTS_TRIED: u64 = 32;
    let name = program_name(&program.path);
    let kind = ["x64dbg", "x32dbg"].into_iter().find(|kind| name.trim_end_matches("-unsigned") == *kind)?;
    let config_file = program.path.with_file_name("mcp_config.json");
    let config: serde_json::Value = serde_json::from_str(&read_file(&config_file).ok()?).ok()?;
    let first_port = config["Port"].as_u64()?;
    let own = Listening::of_process(sockets, program.id).into_iter();
    let socket = own
        .filter(|socket| {
            u64::from(socket.port()).checked_sub(first_port).is_some_and(|step| step < PORTS_TRIED)
        })
        .min_by_key(SocketAddr::port)?;
    Some(Found::new(kind, program.id, socket, "/", TokenSource::File(config_file)))
}
