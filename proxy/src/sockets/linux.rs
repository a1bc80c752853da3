//! Crates for this go through `/proc/PID`, and so miss the sockets of other users' programs.

use std::{
    fs::File,
    io::{self, BufRead, BufReader},
    net::{IpAddr, SocketAddr},
};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use super::Listening;

const LISTEN: &str = "0A";

/// Sandboxes and small kernels lack sock_diag. The files say the same, but take milliseconds to read.
pub use from_proc as listening;

/// The layouts are those of `nlmsghdr`, `inet_diag_req_v2` and `inet_diag_msg`, in sock_diag(7).
pub fn from_sock_diag() -> io::Result<Vec<Listening>> {
    const BY_FAMILY: u16 = 20;
    const DONE: u16 = 3;
    const REQUEST_A_DUMP: u16 = 0x301;
    const TCP: u8 = 6;
    const LISTENING: u32 = 1 << 10;
    let kernel = net::socket_with(
        AddressFamily::NETLINK,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        Some(net::netlink::SOCK_DIAG),
    )?;
    let (mut sockets, mut buffer) = (Vec::new(), vec![0; 32 << 10]);
    for family in [AddressFamily::INET, AddressFamily::INET6] {
        let head =
            [&72u32.to_ne_bytes()[..], &BY_FAMILY.to_ne_bytes(), &REQUEST_A_DUMP.to_ne_bytes(), &[0; 8]]
                .concat();
        let request =
            [&head[..], &[family.as_raw() as u8, TCP, 0, 0], &LISTENING.to_ne_bytes(), &[0; 48]].concat();
        rustix::io::write(&kernel, &request)?;
        'dump: loop {
            let length = rustix::io::read(&kernel, &mut buffer[..])?;
            let mut rest = &buffer[..length];
            while !rest.is_empty() {
                match u16::from_ne_bytes(field(rest, 4)?) {
                    DONE if field(rest, 16)? == [0; 4] => break 'dump,
                    BY_FAMILY => {}
                    _ => return Err(io::ErrorKind::Unsupported.into()),
                }
                let host = if family == AddressFamily::INET {
                    IpAddr::from(field::<4>(rest, 24)?)
                } else {
                    IpAddr::from(field::<16>(rest, 24)?)
                };
                let address = SocketAddr::new(host, u16::from_be_bytes(field(rest, 20)?));
                sockets.push(Listening { address, handle: u32::from_ne_bytes(field(rest, 84)?).into() });
                rest = rest
                    .get(u32::from_ne_bytes(field(rest, 0)?).next_multiple_of(4).max(16) as usize..)
                    .unwrap_or_default();
            }
        }
    }
    Ok(sockets)
}

fn field<const N: usize>(message: &[u8], at: usize) -> io::Result<[u8; N]> {
    message.get(at..).and_then(<[u8]>::first_chunk).copied().ok_or(io::ErrorKind::InvalidData.into())
}

pub fn from_proc() -> io::Result<Vec<Listening>> {
    let mut sockets = Vec::new();
    for path in ["/proc/net/tcp", "/proc/net/tcp6"] {
        let table = match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && path.ends_with('6') => continue,
            table => BufReader::new(table?),
        };
        for line in table.lines().skip(1) {
            let line = line?;
            let [_, local, _, LISTEN, _, _, _, _, _, inode, ..] =
                line.split_whitespace().collect::<Vec<_>>()[..]
            else {
                continue;
            };
            let address = parse(local)
                .ok_or_else(|| io::Error::other(format!("{path} has a row of an unknown form")))?;
            sockets.push(Listening { address, handle: inode.parse().unwrap_or(0) });
        }
    }
    Ok(sockets)
}

/// The address is written as 32-bit words in the machine's byte order.
fn parse(text: &str) -> Option<SocketAddr> {
    let (address, port) = text.split_once(':')?;
    let words = hex::decode(address).ok()?;
    let bytes: Vec<u8> =
        words.as_chunks().0.iter().flat_map(|word| u32::from_be_bytes(*word).to_ne_bytes()).collect();
    let address = <[u8; 4]>::try_from(&bytes[..])
        .map(IpAddr::from)
        .or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from));
    Some(SocketAddr::new(address.ok()?, u16::from_str_radix(port, 16).ok()?))
}

pub fn handles(process: u32) -> impl Iterator<Item = u64> {
    let inode = |entry: io::Result<std::fs::DirEntry>| {
        let target = std::fs::read_link(entry.ok()?.path()).ok()?;
        target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
    };
    std::fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().filter_map(inode)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_sources_show_each_of_our_listeners_as_ours() {
        // Enough for several datagrams. A machine without IPv6 gives fewer.
        let ours: Vec<_> =
            ["127.0.0.1:0", "[::1]:0"].repeat(200).iter().flat_map(std::net::TcpListener::bind).collect();
        let own: Vec<_> = handles(std::process::id()).collect();
        for table in [from_sock_diag().unwrap(), from_proc().unwrap()] {
            let is_shown = |address| {
                table.iter().any(|socket| socket.address == address && own.contains(&socket.handle))
            };
            assert!(
                ours.len() >= 200 && ours.iter().all(|listener| is_shown(listener.local_addr().unwrap()))
            );
        }
    }
}
