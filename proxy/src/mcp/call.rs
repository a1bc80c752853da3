//! A tool call, from the decision to the filtered result.

use std::{borrow::Cow, sync::Arc};

use breakgate_policy::{Class, Context, Json, Reason, Refused, ToolCall};

use super::{
    Visit,
    bridge::Errand,
    catalog::{Family, Member, Named},
    instances,
    message::Carried,
    redact, text_result,
};
use crate::{
    audit::Event,
    protocol::{INSTANCE_ARGUMENT, OUTPUT_TOOL, mirror::Mirrored},
    upstream::{Failure, History, View},
    wire::{Outcome, RpcError, code},
};

/// Why a call has no outcome yet.
enum Stop {
    Failed(Failure),
    NeedsApproval(Box<Refused>),
}

/// Where a call goes.
#[derive(Clone, Copy)]
struct Target<'a> {
    family: &'a Family,
    member: &'a Member,
    /// The upstream's name for it.
    tool: &'a str,
    /// One of several instances behind another gate.
    behind_gate: Option<&'a str>,
}

impl From<Failure> for Stop {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

impl Visit {
    pub(super) async fn call(&self, id: &Json, mut call: ToolCall, carried: &Carried) -> Outcome {
        if let Err(limit) = self.throttle(Event::Call, call.name(), call.arguments()) {
            return Ok(text_result(&limit.message, true));
        }
        match call.name() {
            OUTPUT_TOOL => return Ok(Box::pin(self.answer_output(&call)).await),
            instances::TOOL => {
                Box::pin(self.refresh(|_| true)).await;
                self.gate.audit.asked(
                    Event::Call,
                    &self.caller.agent,
                    call.name(),
                    call.arguments(),
                    Ok("gate"),
                )?;
                return Ok(self.list_instances(&self.catalog()));
            }
            _ => {}
        }
        let instance = call.take_argument(INSTANCE_ARGUMENT);
        // A tool that the agent can't see takes the same path as one that does not exist.
        let is_clear = |family: &Family, named: &Named| {
            self.showing(family, named).is_some()
                && self
                    .choose(family, instance.as_ref())
                    .is_ok_and(|member| member.view.tool(&named.tool).is_some())
        };
        let (mut catalog, mut failure) = (self.catalog(), None);
        if !catalog.route(call.name()).is_some_and(|(family, tool)| is_clear(family, tool)) {
            failure = Box::pin(self.look_again(call.name())).await;
            catalog = self.catalog();
        }
        let Some((family, named)) =
            catalog.route(call.name()).filter(|(family, named)| self.showing(family, named).is_some())
        else {
            return match failure {
                Some((upstream, failure)) => self.not_sent(&call, &failure.for_agent(&upstream).message),
                None => Err(self.no_such_tool(&call)),
            };
        };
        let member = match self.choose(family, instance.as_ref()) {
            Ok(member) => member,
            Err(choices) => return self.not_sent(&call, &choices),
        };
        if !named.fits(&member.view) {
            let (instance, name) =
                (member.view.name(), catalog.name_at(&member.view, named).unwrap_or("none"));
            return self.not_sent(
                &call,
                &format!("{instance} defines this tool differently. Its version has the name {name}."),
            );
        }
        let target = Target {
            family,
            member,
            tool: &named.tool,
            behind_gate: instances::behind_gate(instance.as_ref()),
        };
        let (mut visit, mut approved, mut may_repeat) = (Cow::Borrowed(self), None, true);
        let mut meant = member.upstream.last_session(&self.tenant());
        loop {
            match visit.forward(target, &call, carried, approved, &mut meant).await {
                Ok(outcome) => return outcome,
                // Nothing ran. It is judged anew, since another program may be answering now.
                Err(Stop::Failed(Failure::SessionGone)) if std::mem::take(&mut may_repeat) => {}
                Err(Stop::Failed(failure)) => {
                    return Ok(text_result(&failure.for_agent(member.view.name()).message, true));
                }
                Err(Stop::NeedsApproval(asked)) => {
                    approved = Some(asked.class);
                    if let Err(words) = Box::pin(self.wait_for_operator(
                        &member.upstream,
                        target.behind_gate,
                        id,
                        *asked,
                        carried,
                    ))
                    .await
                    {
                        return Ok(text_result(&words, true));
                    }
                    // The wait was long enough for the policy and the upstream to change.
                    visit = Cow::Owned(self.renewed());
                    if !self.catalog().served().any(|now| Arc::ptr_eq(&now.upstream, &member.upstream)) {
                        return self.not_sent(&call, "The instance that the call was approved for has gone.");
                    }
                }
            }
        }
    }

    /// Policy, audit, upstream, filter. `approved` is the class as which the operator has approved it.
    async fn forward(
        &self,
        Target { family, member, tool, behind_gate }: Target<'_>,
        asked: &ToolCall,
        carried: &Carried,
        approved: Option<Class>,
        meant: &mut Option<History>,
    ) -> Result<Outcome, Stop> {
        let (audit, agent) = (&self.gate.audit, &*self.caller.agent);
        let (session, view) = match member.upstream.ready(&self.tenant(), meant).await {
            Ok(ready) => ready,
            Err(failure) => return Ok(self.not_sent(asked, &failure.for_agent(member.view.name()).message)),
        };
        let Some(definition) = view.tool(tool).filter(|_| view.shows(&self.role, tool)) else {
            return Ok(Err(self.no_such_tool(asked)));
        };
        if let Some(Err(cause)) = self.mirrored.as_ref().map(|headers| {
            Mirrored::default().with_arguments(&definition.marked, asked.arguments()).check(headers)
        }) {
            audit.malformed(agent, &cause);
            return Ok(Err(RpcError::new(code::HEADER_MISMATCH, cause)));
        }
        let turn = session.turn(&view, tool).await;
        if let Err(paused) = self.refuse_if_paused(Event::Call, asked.name(), asked.arguments()) {
            return Ok(Ok(text_result(&paused.message, true)));
        }
        let decision =
            self.role.decide(asked.renamed(tool), self.context(&view)).or_else(|refused| match approved {
                Some(class) if class == refused.class => refused.approved("the operator approved it"),
                _ if behind_gate.is_none()
                    && self.gate.approvals.allows(agent, &member.upstream, &refused) =>
                {
                    refused.approved("the operator allowed the tool for a while")
                }
                _ => Err(refused),
            });
        let permit = match decision {
            Ok(permit) => permit,
            Err(refused) if refused.reason == Reason::NeedsApproval => {
                return Err(Stop::NeedsApproval(refused.into()));
            }
            Err(refused) => {
                let words = match &refused.reason {
                    Reason::Form(advice) => advice,
                    _ => "The tool is hidden from this role.",
                };
                audit.refused(agent, Some(view.name()), &refused, words);
                return Ok(Ok(text_result(words, true)));
            }
        };
        let place =
            behind_gate.map_or(view.name().into(), |inner| Cow::Owned(format!("{}/{inner}", view.name())));
        let recorded = match audit.permitted(Some(agent), &place, permit).await {
            Ok(recorded) => Arc::new(recorded),
            Err(unwritable) => return Ok(Err(unwritable.into())),
        };
        self.note_use(family, member);
        let errand = Errand::Call(&member.upstream, &recorded, &turn, behind_gate);
        let running = audit.running(Some(agent), &recorded);
        let outcome = self.bridged(&session, &view, tool, carried, errand).await;
        running.ends_with(&outcome);
        Ok(match (outcome?, view.profile()) {
            (Ok(result), Some(profile)) if profile.catalogues.iter().any(|name| name == tool) => {
                Ok(redact::catalogue(&result, &view, &self.role)?)
            }
            (Ok(result), Some(profile)) if profile.has_large_outputs => {
                Ok(self.keep_output(result, &view, tool)?)
            }
            (outcome, _) => outcome,
        })
    }

    fn context<'a>(&self, view: &'a View) -> Context<'a> {
        Context { classifier: &view.classifier, paths: &view.paths, bearer: self.caller.is_bearer() }
    }

    /// Lists again where the tool may have turned up: a list can grow once a target is loaded.
    async fn look_again(&self, public: &str) -> Option<(String, Failure)> {
        let might_have_it = |view: &View| {
            let is_unknown_server = view.listing.is_none() && view.profile().is_none();
            let unprefixed = public.strip_prefix(view.prefix()).and_then(|rest| rest.strip_prefix('_'));
            is_unknown_server
                || [Some(public), unprefixed].into_iter().flatten().any(|tool| view.shows(&self.role, tool))
        };
        self.refresh(might_have_it).await.into_iter().next()
    }

    fn not_sent(&self, call: &ToolCall, reason: &str) -> Outcome {
        let _ = self.gate.audit.asked(
            Event::Call,
            &self.caller.agent,
            call.name(),
            call.arguments(),
            Err(reason),
        );
        Ok(text_result(reason, true))
    }

    /// The agent learns nothing of a hidden tool. The log says why it is hidden.
    fn no_such_tool(&self, call: &ToolCall) -> RpcError {
        let (audit, agent, catalog) = (&self.gate.audit, &*self.caller.agent, self.catalog());
        let absent =
            |call, class| Refused { call, class, rule: "no rule applies".into(), reason: Reason::Hidden };
        let listed = catalog
            .route(call.name())
            .and_then(|(family, tool)| Some((family.served().next()?, &*tool.tool)));
        let profiled = || {
            catalog
                .served()
                .find(|member| member.view.profile().is_some_and(|profile| profile.knows(call.name())))
                .map(|member| (member, call.name()))
        };
        match listed.or_else(profiled) {
            None => {
                audit.refused(agent, None, &absent(call.clone(), Class::Unknown), "no upstream has this tool")
            }
            Some((Member { view, .. }, tool)) => {
                let (refused, reason) = match self.role.decide(call.renamed(tool), self.context(view)) {
                    Err(refused) if refused.reason == Reason::Hidden => {
                        (refused, "the tool is hidden from this role")
                    }
                    decision => {
                        let class = decision.map_or_else(|refused| refused.class, |permit| permit.class());
                        let changed =
                            "the tool's definition has changed; to review that, run: breakgate policy pin";
                        (
                            absent(call.renamed(tool), class),
                            if view.has_changed(tool) {
                                changed
                            } else {
                                "the upstream does not list this tool"
                            },
                        )
                    }
                };
                audit.refused(agent, Some(view.name()), &refused, reason);
            }
        }
        RpcError::new(code::INVALID_PARAMS, format!("Unknown tool: {:.128}", call.name()))
    }
}
