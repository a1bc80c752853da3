//! The agent's side. The VM may have fallen, so nothing here trusts the gate: it goes to fixed paths
//! at the link's address, follows no redirect, and opens or runs nothing that the gate names.

mod channel;
mod client;
mod conversation;
mod enrolment;
mod link;
mod relay;
mod tokens;
mod workload;

pub use channel::{Channel, ClientError, document, refusal};
pub use client::{Client, headers};
pub use conversation::Conversation;
pub use enrolment::{Enrolment, KeyStore};
pub use link::Link;
pub use relay::relay;
pub use tokens::Actor;
