//! Crates for this fetch every connection too, and x64dbg leaves thousands waiting to close.
#![expect(unsafe_code, reason = "Windows gives its socket table only through this call")]

use std::{
    io,
    net::{IpAddr, SocketAddr},
};

use windows_sys::Win32::{
    Foundation::{ERROR_INSUFFICIENT_BUFFER, NO_ERROR},
    NetworkManagement::IpHelper::{GetExtendedTcpTable, TCP_TABLE_OWNER_PID_LISTENER},
    Networking::WinSock::{AF_INET, AF_INET6},
};

use super::Listening;

pub fn listening() -> io::Result<Vec<Listening>> {
    let row = |address: IpAddr, port: u32, process: u32| Listening {
        address: SocketAddr::new(address, u16::from_be(port as u16)),
        handle: process.into(),
    };
    // The layouts are those of MIB_TCPROW_OWNER_PID and MIB_TCP6ROW_OWNER_PID.
    let v4 = rows::<6>(AF_INET)?
        .into_iter()
        .map(|[_, address, port, .., process]| row(address.to_ne_bytes().into(), port, process));
    let v6 = rows::<14>(AF_INET6)?.into_iter().map(|words| {
        let address: [u8; 16] = std::array::from_fn(|index| words[index / 4].to_ne_bytes()[index % 4]);
        row(address.into(), words[5], words[13])
    });
    Ok(v4.chain(v6).collect())
}

/// The table is a count, then rows of `WORDS` 32-bit words.
fn rows<const WORDS: usize>(family: u16) -> io::Result<Vec<[u32; WORDS]>> {
    let mut table = vec![0u32; 4096];
    loop {
        let mut size = size_of_val(&table[..]) as u32;
        // SAFETY: the buffer is live, aligned for the table, and has the size that is passed.
        let status = unsafe {
            GetExtendedTcpTable(
                table.as_mut_ptr().cast(),
                &mut size,
                0,
                family.into(),
                TCP_TABLE_OWNER_PID_LISTENER,
                0,
            )
        };
        match status {
            NO_ERROR => {
                return Ok(table[1..].as_chunks().0.iter().copied().take(table[0] as usize).collect());
            }
            ERROR_INSUFFICIENT_BUFFER => table.resize(size as usize, 0),
            _ => return Err(io::Error::from_raw_os_error(status as i32)),
        }
    }
}

pub fn handles(process: u32) -> impl Iterator<Item = u64> {
    std::iter::once(process.into())
}
