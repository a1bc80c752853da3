//! A call's wait for the operator, as its client sees it.

use std::{sync::Arc, time::Duration};

use breakgate_policy::{Json, Refused};

use super::{RequestKey, Visit, message::Carried};
use crate::{approvals::LIFETIME, upstream::Upstream, wire};

const PROGRESS_PERIOD: Duration = Duration::from_secs(5);

impl Visit {
    /// The error is for the agent.
    pub(super) async fn wait_for_operator(
        &self,
        upstream: &Arc<Upstream>,
        behind_gate: Option<&str>,
        id: &Json,
        asked: Refused,
        carried: &Carried,
    ) -> Result<(), String> {
        let about = format!("This `{}` call needs the operator's approval ({})", asked.class, asked.rule);
        let mut ticket = self.gate.approvals.ask(&self.caller.agent, upstream, behind_gate, asked)?;
        let patience = self.gate.settings().config.approval_wait;
        let answer = tokio::select! {
            biased;
            answer = &mut ticket.answer => Some(answer),
            () = tokio::time::sleep(patience) => None,
            () = self.gate.stopping.cancelled() => return Err(format!("{about}, and the gate is stopping.")),
            // With nobody to hear the result, the approval is kept for the retry.
            () = self.keep_client_waiting(carried) => None,
        };
        match answer {
            Some(Ok(true)) => Ok(()),
            Some(Ok(false)) => Err(format!("{about}, and the operator denied it. Do not try it again.")),
            Some(Err(_)) => Err(format!("{about}, and got no answer in time. It has not run.")),
            None => {
                ticket.leave_for_retry(RequestKey { session: self.session.clone(), id: id.clone() });
                Err(format!(
                    "{about}, which is pending. It has not run. Tell the user, and make exactly the same call \
                     again: it runs if it has been approved by then. The request lapses {LIFETIME} s after it was made."
                ))
            }
        }
    }

    /// Ends when the client is known to have gone.
    async fn keep_client_waiting(&self, carried: &Carried) {
        let Some(line) = &self.line else { return std::future::pending().await };
        for beat in 1.. {
            if let (Some(sink), Some(token)) = (&self.sink, &carried.progress_token) {
                // Progress has to rise, and the debugger's own may follow, so this stays next to nothing.
                let progress = Json::parse(&format!("{beat}e-9")).unwrap_or_default();
                let message = "Waiting for the operator's approval".into();
                let params = Json::object([
                    ("progressToken", token.clone()),
                    ("progress", progress),
                    ("message", message),
                ]);
                let _ = sink.try_send(wire::notification("notifications/progress", &params));
            }
            if tokio::time::timeout(PROGRESS_PERIOD, line.closed()).await.is_ok() {
                return;
            }
        }
    }
}
