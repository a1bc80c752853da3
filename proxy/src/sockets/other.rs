//! Without root, this shows only the user's own programs. A port that is not found is not served.

use std::io;

use listeners::{Protocol, SocketState};

use super::Listening;

pub fn listening() -> io::Result<Vec<Listening>> {
    let all = listeners::get_all().map_err(|error| io::Error::other(error.to_string()))?;
    let tcp = all
        .into_iter()
        .filter(|socket| socket.protocol == Protocol::TCP && socket.state == SocketState::Listen);
    Ok(tcp.map(|socket| Listening { address: socket.socket, handle: socket.process.pid.into() }).collect())
}

pub fn handles(process: u32) -> impl Iterator<Item = u64> {
    std::iter::once(process.into())
}
