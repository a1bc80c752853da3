//! The authorization server: enrolment by key, the code flow for clients that have a browser, delegation, and
//! the grants of callers that an outside issuer vouches for.

pub mod authorize;
mod client;
mod client_auth;
mod code_flow;
pub mod company;
mod documents;
mod exchange;
mod fetch;
mod form;
mod issuer_keys;
pub mod metadata;
mod narrowing;
mod outsider;
mod page;
mod provider;
mod redirect;
pub mod register;
pub mod revoke;
mod throttle;
pub mod token;
mod vouched;

use std::sync::Arc;

pub use client::{Client, Metadata};
pub use client_auth::ASSERTION_TYPE;
pub use exchange::{ACCESS_TOKEN, EXCHANGE, INVITE_CODE};
pub use issuer_keys::IssuerKeys;
pub use outsider::JWT_BEARER;

use crate::{gate::GateRef, identity::Refusal, store::Store};

/// All that the caller's role has. Only a delegate or an outside caller can ask for less.
pub const SCOPE: &str = "mcp";

/// What the server keeps in memory. Nothing that a stranger starts is kept: a registration lives in its
/// client id, and a sign-in in its form.
#[derive(Default)]
pub struct OAuth {
    /// Requests wait here for the state, so that one whose client has gone leaves no work behind.
    state_turn: Arc<tokio::sync::Mutex<()>>,
    documents: documents::Documents,
    assertions: client_auth::UsedAssertions,
    throttle: throttle::Throttle,
}

impl OAuth {
    pub fn forget_spent_assertions(&self) {
        self.assertions.forget_spent();
    }
}

/// Changes the state away from the thread that serves calls, and puts the change in force.
async fn change_state<T: Send + 'static>(
    gate: &GateRef,
    change: impl FnOnce(&Store) -> anyhow::Result<T> + Send + 'static,
) -> Result<T, Refusal> {
    let (gate, turn) = (gate.clone(), gate.oauth.state_turn.clone().lock_owned().await);
    let work = move || {
        let _turn = turn;
        let before = gate.store.own_changes();
        let outcome = change(&gate.store)?;
        if gate.store.own_changes() != before {
            gate.identity.reload()?;
        }
        anyhow::Ok(outcome)
    };
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|lost| Err(lost.into())).map_err(|error| {
        error.downcast().unwrap_or_else(|error| {
            tracing::error!("the state file failed: {error:#}");
            Refusal::StateFailure
        })
    })
}
