//! `tools/list`.

use std::sync::Arc;

use breakgate_policy::Json;

use super::{
    Visit,
    catalog::{Family, Member, Named},
    instances, output,
};
use crate::{
    upstream::{Failure, Tool},
    wire::Outcome,
};

impl Visit {
    /// An instance that shows the tool to this agent. One that is merely down keeps its last list, since its
    /// calls say what is wrong.
    pub(super) fn showing<'a>(&self, family: &'a Family, named: &Named) -> Option<(&'a Member, &'a Tool)> {
        let shown = |member: &'a Member| {
            let (view, tool) = (&member.view, &named.tool);
            Some((member, view.tool(tool).filter(|_| named.fits(view) && view.shows(&self.role, tool))?))
        };
        family.served().find_map(shown)
    }

    pub(super) async fn list_tools(&self) -> Outcome {
        let failures = self.refresh(|_| true).await;
        let catalog = self.catalog();
        let is_exposed = |member: &Member| matches!(member.upstream.outage(), Some(Failure::Exposed(_)));
        if let Some((upstream, failure)) = failures
            .first()
            .filter(|_| catalog.served().all(|member| member.view.listing.is_none() || is_exposed(member)))
        {
            return Err(failure.for_agent(upstream));
        }
        let needs_instance: Vec<_> =
            catalog.families.iter().map(|family| self.must_name_instance(family)).collect();
        let (mut list, mut own) = (br#"{"tools":["#.to_vec(), [false; 2]);
        for (public, named @ Named { family: index, tool: name, .. }) in &catalog.names {
            let family = &catalog.families[*index];
            let Some((member, tool)) =
                self.showing(family, named).filter(|_| !family.served().all(is_exposed))
            else {
                continue;
            };
            own[0] |= needs_instance[*index];
            own[1] |= member.view.profile().is_some_and(|profile| profile.has_large_outputs);
            if public == name && !needs_instance[*index] && !tool.depends_on_client {
                list.extend_from_slice(&tool.serialised);
            } else {
                self.adapted(tool, public, needs_instance[*index], &member.view).write(&mut list);
            }
            list.push(b',');
        }
        for (_, definition) in own
            .into_iter()
            .zip([instances::definition, output::definition])
            .filter(|(is_needed, _)| *is_needed)
        {
            definition().write(&mut list);
            list.push(b',');
        }
        list.pop_if(|last| *last == b',');
        list.extend_from_slice(b"]}");
        Ok(list.into())
    }

    fn adapted(
        &self,
        tool: &Tool,
        public: &str,
        needs_instance: bool,
        view: &Arc<crate::upstream::View>,
    ) -> Json {
        let mut definition = tool.definition.clone();
        definition.set("name", public.into());
        if needs_instance {
            instances::add_argument(&mut definition);
        }
        if self.client.revision.is_modern() || !self.offers_tasks(view) {
            definition.take("execution");
        }
        if !self.client.revision.is_modern() && !tool.has_object_output() {
            definition.take("outputSchema");
        }
        definition
    }
}
