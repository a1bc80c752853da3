//! The requests that run no tool. There is no other way to an upstream than these and a judged call.

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Query {
    ListTools,
    ListResources,
    ListTemplates,
    ListPrompts,
    ListTasks,
    ReadResource,
    Subscribe,
    Unsubscribe,
    GetPrompt,
    Complete,
    GetTask,
    TaskResult,
    CancelTask,
    UpdateTask,
}

impl Query {
    const METHODS: [(Self, &str); 14] = [
        (Self::ListTools, "tools/list"),
        (Self::ListResources, "resources/list"),
        (Self::ListTemplates, "resources/templates/list"),
        (Self::ListPrompts, "prompts/list"),
        (Self::ListTasks, "tasks/list"),
        (Self::ReadResource, "resources/read"),
        (Self::Subscribe, "resources/subscribe"),
        (Self::Unsubscribe, "resources/unsubscribe"),
        (Self::GetPrompt, "prompts/get"),
        (Self::Complete, "completion/complete"),
        (Self::GetTask, "tasks/get"),
        (Self::TaskResult, "tasks/result"),
        (Self::CancelTask, "tasks/cancel"),
        (Self::UpdateTask, "tasks/update"),
    ];

    pub fn method(self) -> &'static str {
        Self::METHODS[self as usize].1
    }

    pub fn named(method: &str) -> Option<Self> {
        Self::METHODS.into_iter().find(|(_, name)| *name == method).map(|(query, _)| query)
    }
}
