//! Why an upstream gave no answer.

use crate::wire::{RpcError, code};

/// Each message reads on from the upstream's name, and goes to agents as well as to the operator.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("is not reachable: {0}")]
    Down(String),
    #[error("is not served: {0}")]
    Exposed(String),
    #[error("can't be used: {0}")]
    Unusable(String),
    /// The server has forgotten our session, and ran nothing.
    #[error("has ended the gate's session; try again")]
    SessionGone,
    #[error("gave no usable answer: {0}. The call may have run, and was not sent again")]
    Lost(String),
    /// It may have forgotten our session, or dislike the request.
    #[error("answered 400; try again, in a new session")]
    BadRequest,
    /// This one request was turned down before it ran.
    #[error("{0}")]
    Declined(String),
    /// Another gate turned away the agent that this hub acts for.
    #[error("has a gate that refuses this agent: {0}")]
    Refused(String),
}

impl Failure {
    pub fn busy() -> Self {
        Self::Declined("is busy or still starting; try again".into())
    }

    /// For a later step of a call that has run, which must not be taken for one that never did.
    pub fn after_a_call(self) -> Self {
        match self {
            Self::Lost(_) => self,
            Self::SessionGone => Self::Lost("its session ended halfway".into()),
            other => Self::Lost(format!("halfway, it {other}")),
        }
    }

    pub fn ends_session(&self) -> bool {
        self.is_outage() || matches!(self, Self::SessionGone | Self::BadRequest)
    }

    /// Whether the upstream as a whole is out of service, and not just one request.
    pub fn is_outage(&self) -> bool {
        matches!(self, Self::Down(_) | Self::Exposed(_) | Self::Unusable(_))
    }

    pub fn for_agent(&self, upstream: &str) -> RpcError {
        RpcError::new(code::UNREACHABLE, format!("The debugger {upstream} {self}."))
    }
}
