//! Resources, prompts, completions and subscriptions. What a profile does not know is hidden.

use breakgate_policy::{Json, Profile};
use futures_util::future::join_all;

use super::{
    LIST_PATIENCE, Visit,
    bridge::Errand,
    catalog::{Catalog, Family, Member},
    message::{Carried, Subject, unknown_method},
    presence::MOST_KEPT,
};
use crate::{
    audit::Event,
    upstream::{Failure, Query, View, tree},
    wire::{Outcome, RpcError, code},
};

impl Subject {
    fn name(&self) -> &str {
        let (Self::Resource(name) | Self::Template(name) | Self::Prompt(name)) = self;
        name
    }

    fn is_known_to(&self, profile: &Profile) -> bool {
        match self {
            Self::Resource(uri) => profile.knows_resource(uri),
            Self::Template(template) => profile.resources.contains(template),
            Self::Prompt(name) => profile.prompts.contains(name),
        }
    }
}

impl Visit {
    pub(super) fn offers(&self, query: Query) -> bool {
        self.catalog().served().any(|member| self.offered_by(&member.view, query))
    }

    fn offered_by(&self, view: &View, query: Query) -> bool {
        let Some(profile) = view.profile() else { return false };
        let has = |names: &[String], capability| {
            view.may_offer(capability) && names.iter().any(|name| self.role.may_read(name))
        };
        let (resources, prompts) =
            (has(&profile.resources, &["resources"]), has(&profile.prompts, &["prompts"]));
        // These two are rare, so they are offered only once the server has said that it has them.
        let confirms = |capability| view.listing.is_some() && view.may_offer(capability);
        match query {
            Query::ListResources | Query::ListTemplates | Query::ReadResource => resources,
            Query::Subscribe | Query::Unsubscribe => resources && confirms(&["resources", "subscribe"]),
            Query::ListPrompts | Query::GetPrompt => prompts,
            Query::Complete => (resources || prompts) && confirms(&["completions"]),
            _ => false,
        }
    }

    /// The first family that has the subject. Where two have, it is always the same one.
    fn keeper<'a>(&self, catalog: &'a Catalog, query: Query, subject: &Subject) -> Option<&'a Family> {
        let has_it = |member: &Member| {
            self.offered_by(&member.view, query)
                && member.view.profile().is_some_and(|profile| subject.is_known_to(profile))
        };
        catalog
            .families
            .iter()
            .find(|family| family.served().any(has_it))
            .filter(|_| self.role.may_read(subject.name()))
    }

    pub(super) async fn list_content(&self, query: Query) -> Outcome {
        self.settle().await;
        let (list, key, subject): (_, _, fn(String) -> Subject) = match query {
            Query::ListResources => ("resources", "uri", Subject::Resource),
            Query::ListTemplates => ("resourceTemplates", "uriTemplate", Subject::Template),
            _ => ("prompts", "name", Subject::Prompt),
        };
        let catalog = self.catalog();
        let sources = catalog.families.iter().filter_map(|family| {
            // No VM speaks for the others.
            let local = family.live().chain(family.served()).find(|member| !member.view.config.is_gate());
            Some((family, local.or(self.choose(family, None).ok())?))
        });
        let sources: Vec<_> = sources.filter(|(_, member)| self.offered_by(&member.view, query)).collect();
        let patience = if sources.len() > 1 { LIST_PATIENCE } else { std::time::Duration::MAX };
        let visible = async |family: &Family, member: &Member| {
            let pages = async {
                member.upstream.noting(
                    member.upstream.session(Some(&self.tenant())).await?.pages(query, &member.view).await,
                )
            };
            let mut entries = Vec::new();
            for page in tokio::time::timeout(patience, pages).await.map_err(|_| Failure::busy())?? {
                entries.extend_from_slice(tree(&page)?.get(list).map_or(&[], Json::items));
            }
            let keeper =
                |entry: &Json| self.keeper(&catalog, query, &subject(entry.get(key)?.as_str()?.to_owned()));
            entries.retain(|entry| keeper(entry).is_some_and(|keeper| keeper.name == family.name));
            Ok::<_, Failure>(entries)
        };
        let answers = join_all(sources.iter().map(|(family, member)| visible(family, member))).await;
        match answers.first() {
            None => Err(unknown_method(query.method())),
            Some(Err(failure)) if answers.iter().all(Result::is_err) => {
                Err(failure.for_agent(sources[0].1.view.name()))
            }
            _ => Ok(Json::object([(list, Json::Array(answers.into_iter().flatten().flatten().collect()))])
                .to_vec()
                .into()),
        }
    }

    pub(super) async fn content(
        &self,
        query: Query,
        subject: &Subject,
        params: &Json,
        carried: &Carried,
    ) -> Outcome {
        let (method, name) = (query.method(), subject.name());
        self.throttle(Event::Read, method, params)?;
        self.settle().await;
        let catalog = self.catalog();
        let record =
            |outcome| self.gate.audit.asked(Event::Read, &self.caller.agent, method, params, outcome);
        let Some(family) = self.keeper(&catalog, query, subject) else {
            let _ = record(Err("no profile knows it, or the role may not read it"));
            return Err(match subject {
                _ if !self.offers(query) => unknown_method(method),
                Subject::Resource(uri) => RpcError {
                    data: Some(serde_json::json!({"uri": crate::text::cut(uri, 1024)})),
                    ..RpcError::new(code::RESOURCE_NOT_FOUND, "Resource not found")
                },
                _ => RpcError::new(code::INVALID_PARAMS, format!("Unknown prompt or template: {name:.256}")),
            });
        };
        let member = self.choose(family, None).map_err(|_| {
            let reason = "It is not clear which instance is meant, and this request can't name one. Use a tool, or the URL /mcp/NAME.";
            let _ = record(Err(reason));
            RpcError::new(code::INVALID_PARAMS, reason)
        })?;
        record(Ok(member.view.name()))?;
        self.note_use(family, member);
        let is_legacy = !self.client.revision.is_modern();
        match query {
            // The upstream is not told, since other clients may share the session.
            Query::Unsubscribe => {
                self.presence.sessions.change(&self.session, |state| state.subscriptions.remove(name));
                return Ok("{}".into());
            }
            Query::Subscribe if is_legacy => {
                let has_room = self.presence.sessions.change(&self.session, |state| {
                    let has_room = state.subscriptions.len() < MOST_KEPT;
                    state.subscriptions.extend(has_room.then(|| name.to_owned()));
                    has_room
                });
                has_room.then_some(()).ok_or_else(|| {
                    RpcError::new(code::REFUSED, format!("a session can have {MOST_KEPT} subscriptions"))
                })?;
            }
            _ => {}
        }
        self.query(member, query, name, params, carried).await
    }

    /// A request that has been judged and recorded, and runs no tool.
    pub(super) async fn query(
        &self,
        member: &Member,
        query: Query,
        subject: &str,
        params: &Json,
        carried: &Carried,
    ) -> Outcome {
        let Member { upstream, view, .. } = member;
        let tenant = self.tenant();
        let mut meant = upstream.last_session(&tenant);
        let mut ask = async || {
            let session = match query {
                Query::ReadResource | Query::GetPrompt => upstream.ready(&tenant, &mut meant).await?.0,
                _ => upstream.session(Some(&tenant)).await?,
            };
            upstream
                .noting(self.bridged(&session, view, subject, carried, Errand::Query(query, params)).await)
        };
        let answer = match ask().await {
            Err(Failure::SessionGone) => ask().await,
            answer => answer,
        };
        answer.map_err(|failure| failure.for_agent(view.name()))?
    }
}
