//! Talking to a server that is not trusted: a debugger, for the gate; the gate, for an agent.

mod events;
mod lines;
mod pool;
pub(crate) mod repair;
mod rpc;
mod spare;

pub use events::Messages;
pub use lines::{Lines, TooLong};
pub use pool::{Dial, Pool, Repeatable, Reply, SendError, send_once, send_once_over_tls};
pub use rpc::{Outcome, PeerMessage, RpcError, code, notification, request, response, response_around};
pub use spare::release_spare_buffers;

/// The largest reply or event that is read.
pub const LARGEST_REPLY: usize = 64 << 20;
