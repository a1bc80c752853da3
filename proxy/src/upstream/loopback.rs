//! Connections to a debugger on loopback, each checked against this machine's socket table.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::net::TcpStream;

use super::Failure;
use crate::{
    config::HttpEndpoint,
    sockets::{self, Listening},
    wire::{Dial, Pool},
};

const CONNECT_TIME: Duration = Duration::from_secs(5);
/// A restart between two calls leaves no other trace, so each new connection is checked. Where a
/// server needs a connection for every call, one reading of the socket table serves for this long.
const CHECK_LASTS: Duration = Duration::from_millis(50);
const OVERRIDE: &str = "To accept the risk, start the gate with --unsafe-allow-exposed";

pub struct Loopback {
    pub endpoint: HttpEndpoint,
    /// The gate's listener, which may have the same port on another address.
    own_listener: Option<SocketAddr>,
    /// When it began.
    last_clean_check: Mutex<Option<Instant>>,
    /// The listeners that have been found to be the owner's. A socket does not change hands.
    owned: Mutex<Vec<Listening>>,
}

impl Loopback {
    pub fn pool(endpoint: HttpEndpoint, own_listener: Option<SocketAddr>) -> Arc<Pool<Self>> {
        Arc::new(Pool::new(
            Self { endpoint, own_listener, last_clean_check: Mutex::default(), owned: Mutex::default() },
            false,
        ))
    }

    async fn connect(&self) -> Result<TcpStream, Failure> {
        let down = |cause: String| {
            let address = &self.endpoint.authority;
            Failure::Down(format!(
                "nothing answers at {address} ({cause}). Start it, and the gate will pick it up"
            ))
        };
        let connecting = tokio::time::timeout(CONNECT_TIME, TcpStream::connect(&self.endpoint.addresses[..]));
        let stream = connecting
            .await
            .map_err(|_| down("timed out".into()))?
            .map_err(|error| down(error.kind().to_string()))?;
        let _ = stream.set_nodelay(true);
        Ok(stream)
    }

    /// For a port that has just taken a connection.
    async fn check(&self) -> Result<(), Failure> {
        let port = self.endpoint.addresses[0].port();
        let mut table = sockets::listening().await.map_err(|error| {
            Failure::Exposed(format!(
                "the socket table can't be read, to see whether it is on loopback only: {error}. {OVERRIDE}"
            ))
        })?;
        table.retain(|socket| socket.address.port() == port && Some(socket.address) != self.own_listener);
        // Every one: on Windows a second program can bind x64dbg's port beside it, and would get the token.
        if let Some(owner) = self.endpoint.owner
            && (table.is_empty() || *self.owned.lock() != table)
        {
            if table.is_empty() || !table.iter().all(|socket| socket.is_owned_by(owner)) {
                return Err(Failure::Exposed(format!(
                    "another program than process {owner} listens on its port {port}, so nothing is sent there"
                )));
            }
            self.owned.lock().clone_from(&table);
        }
        match table.iter().find(|socket| !socket.address.ip().to_canonical().is_loopback()) {
            _ if self.endpoint.allow_exposed => Ok(()),
            Some(socket) => Err(Failure::Exposed(format!(
                "it listens on {}, where it can be reached around the gate. Bind it to 127.0.0.1 and restart it. \
                 For x64dbg, set \"IpAddress\":\"127.0.0.1\" in mcp_config.json (\"localhost\" there means every \
                 interface); for others, pass 127.0.0.1 as the host. {OVERRIDE}",
                socket.address
            ))),
            None if table.is_empty() => Err(Failure::Exposed(format!(
                "port {port} answers, but no program on this machine listens there, so it is forwarded from \
                 somewhere that the gate can't check. Run the gate beside the debugger. {OVERRIDE}"
            ))),
            None => Ok(()),
        }
    }
}

impl Dial for Loopback {
    type Stream = TcpStream;
    type Error = Failure;

    async fn dial(&self) -> Result<TcpStream, Failure> {
        let stream = self.connect().await.inspect_err(|_| *self.last_clean_check.lock() = None)?;
        let (connected, has_owner) = (Instant::now(), self.endpoint.owner.is_some());
        if has_owner {
            // Connections that are made together can then share one check.
            tokio::task::yield_now().await;
        }
        // A port can change hands in less time than a check lasts, and its new owner would get the token.
        let is_checked = self
            .last_clean_check
            .lock()
            .is_some_and(|at| if has_owner { at > connected } else { at.elapsed() < CHECK_LASTS });
        if !is_checked && (!self.endpoint.allow_exposed || has_owner) {
            let begun = Instant::now();
            if let Err(exposed) = self.check().await {
                // It may just have closed, and then it is down and not forwarded from elsewhere.
                self.connect().await?;
                return Err(exposed);
            }
            *self.last_clean_check.lock() = Some(begun);
        }
        Ok(stream)
    }
}
