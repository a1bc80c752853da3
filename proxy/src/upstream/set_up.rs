//! Making a call, and the calls that the gate makes of its own accord: `on_start`, and a profile's set-up.

use std::{sync::Arc, time::Duration};

use breakgate_policy::{Class, Json, Permit, SetUp, ToolCall};

use super::{Extras, Failure, Session, Upstream, View, tree};
use crate::{
    audit::Recorded,
    text::{cut, printable},
    wire::Outcome,
};

/// How long a call and its set-up may hold up their session once the call is cancelled. Then the session ends.
const UNWATCHED_TIME: Duration = Duration::from_secs(10);

/// Held by a call that has set-up steps, so that no other call comes between it and them.
#[derive(Clone)]
pub struct Turn(Option<Arc<tokio::sync::OwnedMutexGuard<()>>>);

impl Session {
    /// Waits for a set-up that is under way. That can take long, so it comes before a call is judged.
    pub async fn turn(&self, view: &View, tool: &str) -> Turn {
        let guard = self.setting_up.clone().lock_owned().await;
        Turn(steps_after(view, tool).next().map(|_| Arc::new(guard)))
    }
}

impl Upstream {
    pub async fn call(
        self: &Arc<Self>,
        session: &Arc<Session>,
        view: &Arc<View>,
        recorded: &Arc<Recorded>,
        turn: &Turn,
        extras: &Extras,
    ) -> Result<Outcome, Failure> {
        if turn.0.is_none() {
            drop(session.setting_up.lock().await);
        }
        // The set-up that it waited for may have failed, and then the classes do not hold for this session.
        if !session.is_alive() {
            return Err(Failure::SessionGone);
        }
        let changed = Some(&session.history).filter(|_| recorded.permit().class() != Class::Read);
        changed.inspect(|history| history.note_change());
        let answer = if turn.0.is_none() {
            let answer = session.call(recorded, view, extras).await;
            if recorded.permit().class() == Class::Host && !view.config.is_gate() {
                self.recheck_tools(session.clone());
            }
            answer
        } else {
            let (upstream, own_session, view, recorded, extras) =
                (self.clone(), session.clone(), view.clone(), recorded.clone(), extras.clone());
            let work = async move { upstream.call_and_set_up(&own_session, &view, &recorded, &extras).await };
            see_through(session.clone(), turn.clone(), work).await
        };
        if answer.as_ref().is_err_and(|failure| !matches!(failure, Failure::Lost(_))) {
            changed.inspect(|history| history.take_back_change());
        }
        self.noting(answer)
    }

    async fn call_and_set_up(
        &self,
        session: &Session,
        view: &View,
        recorded: &Recorded,
        extras: &Extras,
    ) -> Result<Outcome, Failure> {
        let outcome = session.call(recorded, view, extras).await;
        // It may have started a debugger, which would then go without its set-up.
        if matches!(outcome, Err(Failure::Lost(_))) {
            session.abandon();
        }
        let outcome = outcome?;
        for step in steps_after(view, recorded.permit().call().name()) {
            let Some(carried) = outcome.as_ref().ok().and_then(|result| member(result, &step.carry)) else {
                break;
            };
            let mut arguments = step.arguments.clone();
            arguments.set(&step.carry, carried);
            let set_up = async {
                let call = ToolCall::new(step.tool.clone(), arguments).map_err(Failure::Unusable)?;
                let recorded = self.record_own(view, call, "the profile's set-up").await?;
                self.finish_own(&recorded, session.call(&recorded, view, &Extras::default())).await
            };
            // The classes no longer hold for this session.
            set_up.await.inspect_err(|_| session.abandon()).map_err(Failure::after_a_call)?;
        }
        Ok(outcome)
    }

    pub(super) async fn run_on_start(&self, session: &Session) -> Result<(), Failure> {
        let view = self.view();
        if view.config.on_start.is_empty() || self.around.audit.is_none() {
            return Ok(());
        }
        if let Some(sent) = self.start_sent.lock().clone() {
            let advice = "Its `on_start` is not sent again until you restart the debugger or edit the config";
            return sent.map_err(|cause| Failure::Unusable(format!("{cause}. {advice}")));
        }
        // Without sessions, a second try would reach the debugger that has had the first.
        let note = |outcome| *self.start_sent.lock() = Some(outcome).filter(|_| !session.can_be_private());
        for call in &view.config.on_start {
            let recorded = self.record_own(&view, call.get_ref().clone(), "on_start").await?;
            note(Err(format!("{} did not finish", call.get_ref().name())));
            let made = self
                .finish_own(&recorded, self.call_and_set_up(session, &view, &recorded, &Extras::default()))
                .await;
            if let Err(Failure::Unusable(cause)) = &made {
                note(Err(cause.clone()));
            }
            made?;
        }
        note(Ok(()));
        Ok(())
    }

    async fn finish_own(
        &self,
        recorded: &Recorded,
        call: impl Future<Output = Result<Outcome, Failure>>,
    ) -> Result<(), Failure> {
        let running = self.around.audit.as_ref().map(|audit| audit.running(None, recorded));
        let outcome = call.await;
        running.into_iter().for_each(|running| running.ends_with(&outcome));
        succeeded(recorded, outcome?)
    }

    async fn record_own(&self, view: &View, call: ToolCall, setting: &str) -> Result<Recorded, Failure> {
        let audit =
            self.around.audit.as_ref().ok_or_else(|| Failure::Unusable("no gate is running".into()))?;
        let permit = Permit::from_config(call, &view.classifier, setting);
        audit.permitted(None, view.name(), permit).await.map_err(|error| Failure::Unusable(error.to_string()))
    }
}

/// In a task of its own: cancelling the work would leave a debugger that is started and not set up.
async fn see_through(
    session: Arc<Session>,
    turn: Turn,
    work: impl Future<Output = Result<Outcome, Failure>> + Send + 'static,
) -> Result<Outcome, Failure> {
    let (_waits, caller) = tokio::sync::oneshot::channel::<()>();
    let task = tokio::spawn(async move {
        let _alone = turn;
        let overdue = async {
            let _ = caller.await;
            tokio::time::sleep(UNWATCHED_TIME).await;
            session.abandon();
        };
        tokio::select! {
            outcome = work => outcome,
            () = overdue => Err(Failure::Lost("it was cancelled".into())),
        }
    });
    task.await.unwrap_or_else(|_| Err(Failure::Lost("the gate is stopping".into())))
}

fn steps_after<'a>(view: &'a View, called: &'a str) -> impl Iterator<Item = &'a SetUp> {
    let steps = view.quirks().into_iter().flat_map(|profile| &profile.set_up);
    steps.filter(move |step| step.after.iter().any(|tool| tool == called))
}

fn first_text(result: &Json) -> Option<&str> {
    result.get("content")?.items().first()?.get("text")?.as_str()
}

/// A member of a tool's structured result, or of the JSON that it gives as text.
fn member(result: &[u8], name: &str) -> Option<Json> {
    let result = tree(result).ok()?;
    let structured = result.get("structuredContent").and_then(|content| content.get(name)).cloned();
    structured.or_else(|| Json::parse(first_text(&result)?).ok()?.take(name))
}

fn succeeded(recorded: &Recorded, outcome: Outcome) -> Result<(), Failure> {
    let complaint = match outcome {
        Ok(result) => {
            let result = tree(&result)?;
            if result.get("isError") != Some(&Json::Bool(true)) {
                return Ok(());
            }
            first_text(&result).unwrap_or("no reason was given").to_owned()
        }
        Err(error) => error.message,
    };
    let permit = recorded.permit();
    Err(Failure::Unusable(format!(
        "{} failed in {}: {}",
        permit.call().name(),
        permit.rule(),
        printable(cut(&complaint, 300))
    )))
}
