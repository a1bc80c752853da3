//! Tasks. An agent reaches only those that its own calls started.

use breakgate_policy::Json;

use super::{
    Visit,
    catalog::Member,
    message::{Carried, unknown_method},
    presence::MOST_KEPT,
};
use crate::{
    audit::Event,
    protocol::key,
    upstream::{Failure, Query, tree},
    wire::{Outcome, RpcError, code},
};

impl Visit {
    fn check_tasks_offered(&self, query: Query) -> Result<(), RpcError> {
        if !self.catalog().served().any(|member| self.offers_tasks(&member.view)) {
            return Err(unknown_method(query.method()));
        }
        if !self.client.takes_tasks {
            let data = serde_json::json!({"requiredCapabilities": {"extensions": {key::TASKS: {}}}});
            return Err(RpcError {
                data: Some(data),
                ..RpcError::new(code::MISSING_CAPABILITY, "the client has not declared the tasks extension")
            });
        }
        Ok(())
    }

    pub(super) fn owns_task(&self, task: &Json, upstream: &str) -> bool {
        let id = task.get("taskId").and_then(Json::as_str);
        id.and_then(|id| self.presence.tasks.read(id, |keeper| keeper == upstream)) == Some(true)
    }

    pub(super) async fn task(&self, query: Query, id: &str, carried: &Carried) -> Outcome {
        self.settle().await;
        self.check_tasks_offered(query)?;
        let (params, catalog) = (Json::object([("taskId", id.into())]), self.catalog());
        self.throttle(Event::Read, query.method(), &params)?;
        let member = catalog.served().find(|member| self.owns_task(&params, member.view.name()));
        let recorded = self.gate.audit.asked(
            Event::Read,
            &self.caller.agent,
            query.method(),
            &params,
            member.map(|member| member.view.name()).ok_or("it has no such task"),
        );
        let member = member.ok_or_else(|| RpcError::new(code::INVALID_PARAMS, "Unknown task"))?;
        recorded?;
        self.query(member, query, id, &params, carried).await
    }

    /// Has the upstreams tell of those of these tasks that are the agent's, and returns them.
    pub(super) async fn watch_tasks<'a>(&self, wanted: &'a [Json]) -> Vec<&'a str> {
        let mut watched = Vec::new();
        for Member { upstream, view, .. } in self.catalog().served().filter(|_| self.client.takes_tasks) {
            let is_kept_here =
                |id: &&str| self.presence.tasks.read(id, |keeper| keeper == view.name()) == Some(true);
            let own: Vec<_> =
                wanted.iter().take(MOST_KEPT).filter_map(Json::as_str).filter(is_kept_here).collect();
            if !own.is_empty()
                && let Ok(session) = upstream.session(Some(&self.tenant())).await
            {
                session.watch_tasks(&own, view).await;
                watched.extend(own);
            }
        }
        watched
    }

    pub(super) async fn list_tasks(&self) -> Outcome {
        self.check_tasks_offered(Query::ListTasks)?;
        let mut own = Vec::new();
        for member in self.catalog().served().filter(|member| self.offers_tasks(&member.view)) {
            let list = async {
                for page in member
                    .upstream
                    .session(Some(&self.tenant()))
                    .await?
                    .pages(Query::ListTasks, &member.view)
                    .await?
                {
                    let page = tree(&page)?;
                    own.extend(
                        page.get("tasks")
                            .map_or(&[][..], Json::items)
                            .iter()
                            .filter(|task| self.owns_task(task, member.view.name()))
                            .cloned(),
                    );
                }
                Ok(())
            };
            list.await.map_err(|failure: Failure| failure.for_agent(member.view.name()))?;
        }
        Ok(Json::object([("tasks", Json::Array(own))]).to_vec().into())
    }
}
