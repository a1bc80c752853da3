//! A secure-by-default gateway in front of debuggers' MCP servers.
//!
//! A request goes one way: Host and Origin (`listener`), identity (`identity`), parse (`mcp`), policy
//! (the `breakgate-policy` crate), audit (`audit`), upstream (`upstream`), filter. Each station hands the
//! next a value that only it can make. `connector` is the agent's side.

mod approvals;
mod audit;
mod cli;
mod clock;
mod config;
mod connector;
mod control;
mod discovery;
#[cfg(any(test, feature = "fuzzing"))]
#[path = "../../tests/fuzz/targets/mod.rs"]
pub mod fuzzing;
mod gate;
mod home;
mod identity;
mod listener;
mod mcp;
mod oauth;
mod process;
mod protocol;
mod sample;
mod secret;
mod sockets;
mod store;
mod text;
mod tunnel;
mod upstream;
mod wire;

pub use cli::run;

const USER_AGENT: &str = concat!("breakgate/", env!("CARGO_PKG_VERSION"));
