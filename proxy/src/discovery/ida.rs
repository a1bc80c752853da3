//! IDA's two MCP servers: ida-pro-mcp, which writes a file for each instance, and ida-mcp-server.

use std::{net::SocketAddr, path::PathBuf};

use serde::Deserialize;
use sysinfo::{Pid, ProcessesToUpdate};

use super::{Found, IDA_SERVER_TOKEN, Program, program_name, programs};
use crate::{
    config::{HttpEndpoint, TokenSource},
    sockets::{self, Listening},
    text::{cut, read_file},
};

/// Such a file can be stale, and anyone can write one. It counts only if its process owns its port.
#[derive(Clone, PartialEq, Deserialize)]
pub struct Instance {
    port: u16,
    pid: u32,
    binary: Option<String>,
    backend: Option<String>,
}

fn user_folder() -> Option<PathBuf> {
    if cfg!(windows) {
        Some(PathBuf::from(std::env::var_os("APPDATA")?).join(r"Hex-Rays\IDA Pro"))
    } else {
        Some(dirs::home_dir()?.join(".idapro"))
    }
}

pub fn instances() -> Vec<Instance> {
    let files = user_folder().and_then(|folder| std::fs::read_dir(folder.join("mcp").join("instances")).ok());
    let read = |entry: std::fs::DirEntry| {
        entry.metadata().ok().filter(|about| about.is_file() && about.len() < 64 * 1024)?;
        serde_json::from_str::<Instance>(&read_file(&entry.path()).ok()?).ok()
    };
    let mut all: Vec<_> = files.into_iter().flatten().flatten().filter_map(read).collect();
    all.sort_by_key(|instance| instance.port);
    all
}

fn is_python(program: &Program) -> bool {
    program_name(&program.path).starts_with("python")
}

impl Instance {
    pub(super) fn run_by(&self, program: &Program, sockets: &[Listening]) -> Option<Found> {
        let is_ida = ["ida", "ida64", "idat", "idat64"].contains(&program_name(&program.path).as_str());
        (program.id == self.pid && (is_ida || is_python(program))).then_some(())?;
        let socket =
            Listening::of_process(sockets, self.pid).into_iter().find(|socket| socket.port() == self.port)?;
        let kind = if self.backend.as_deref() == Some("worker") { "idalib" } else { "ida" };
        let target = self.binary.as_deref().map(|binary| cut(binary, 200).to_owned());
        Some(Found { target, ..Found::new(kind, self.pid, socket, "/mcp", TokenSource::None) })
    }
}

/// The idalib worker at this port, if one is listed there and is alive.
pub async fn worker_at(port: u16) -> Option<HttpEndpoint> {
    let instance = instances()
        .into_iter()
        .find(|instance| instance.port == port && instance.backend.as_deref() == Some("worker"))?;
    let programs = programs(ProcessesToUpdate::Some(&[Pid::from_u32(instance.pid)]));
    let sockets = sockets::listening().await.ok()?;
    Some(programs.iter().find_map(|program| instance.run_by(program, &sockets))?.endpoint)
}

/// ida-mcp-server, by the script or module that Python runs.
pub(super) fn server(program: &Program, sockets: &[Listening]) -> Option<Found> {
    let names_it = |argument: &String| {
        let mut parts = argument.split(['/', '\\', '.', ':']);
        parts.any(|part| part.replace('_', "-").eq_ignore_ascii_case("ida-mcp-server"))
    };
    let is_it = program_name(&program.path) == "ida-mcp-server"
        || (is_python(program) && program.arguments.iter().take(4).any(names_it));
    let socket = is_it
        .then(|| Listening::of_process(sockets, program.id))?
        .into_iter()
        .min_by_key(SocketAddr::port)?;
    let token = std::env::var_os(IDA_SERVER_TOKEN)
        .map_or(TokenSource::None, |_| TokenSource::Variable(IDA_SERVER_TOKEN.into()));
    Some(Found::new("ida-server", program.id, socket, "/sse", token))
}
