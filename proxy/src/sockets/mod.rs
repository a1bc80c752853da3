//! This machine's table of listening TCP sockets, and the programs that own them.

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(windows, path = "windows.rs")]
#[cfg_attr(not(any(target_os = "linux", windows)), path = "other.rs")]
mod platform;

use std::{io, net::SocketAddr};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Listening {
    pub address: SocketAddr,
    /// What leads to its owner: a process id, or on Linux an inode.
    handle: u64,
}

impl Listening {
    pub fn is_owned_by(&self, process: u32) -> bool {
        platform::handles(process).any(|handle| handle == self.handle)
    }

    /// The sockets of one process.
    pub fn of_process(table: &[Self], process: u32) -> Vec<SocketAddr> {
        let handles: Vec<_> = platform::handles(process).collect();
        table.iter().filter(|socket| handles.contains(&socket.handle)).map(|socket| socket.address).collect()
    }
}

/// Off the thread that serves calls, where it takes milliseconds.
pub async fn listening() -> io::Result<Vec<Listening>> {
    #[cfg(target_os = "linux")]
    if let Ok(table) = platform::from_sock_diag() {
        return Ok(table);
    }
    tokio::task::spawn_blocking(platform::listening).await?
}
