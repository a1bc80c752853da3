//! The control channel as a named pipe.

use std::{io, path::Path};

use tokio::net::windows::named_pipe::{ClientOptions, NamedPipeClient, NamedPipeServer, ServerOptions};

use crate::home::private_pipe;

/// Remote clients are refused, which is tokio's default.
pub struct Listener {
    name: String,
    next: NamedPipeServer,
}

impl Listener {
    pub fn bind(_folder: &Path) -> io::Result<(Self, String)> {
        // Random, so that no other program can have taken the name first.
        let name = format!(r"\\.\pipe\breakgate-{}", crate::secret::random_id());
        let next = private_pipe(ServerOptions::new().first_pipe_instance(true), &name)?;
        Ok((Self { name: name.clone(), next }, name))
    }

    pub async fn accept(&mut self) -> io::Result<NamedPipeServer> {
        let connected = self.next.connect().await;
        let stream = std::mem::replace(&mut self.next, private_pipe(&ServerOptions::new(), &self.name)?);
        connected.map(|()| stream)
    }
}

pub async fn connect(address: &str) -> io::Result<NamedPipeClient> {
    const PIPE_BUSY: i32 = 231;
    loop {
        match ClientOptions::new().open(address) {
            Err(error) if error.raw_os_error() == Some(PIPE_BUSY) => {
                tokio::time::sleep(super::RETRY_PAUSE).await
            }
            opened => return opened,
        }
    }
}
