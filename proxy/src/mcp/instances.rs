//! Which instance of a debugger a call goes to. It never lands on another target than the agent meant.

use std::collections::HashMap;

use breakgate_policy::Json;
use parking_lot::{Mutex, MutexGuard};

use super::{
    Visit,
    catalog::{Catalog, Family, Member},
    text_result,
};
use crate::protocol::INSTANCE_ARGUMENT as ARGUMENT;

pub const TOOL: &str = "gate_instances";

impl Visit {
    fn using(&self) -> MutexGuard<'_, HashMap<String, String>> {
        let stored = || self.gate.store.instances_in_use(self.agent_id()).into_iter().flatten().collect();
        self.presence.using.get_or_init(|| Mutex::new(stored())).lock()
    }

    fn last_used(&self, family: &Family) -> Option<String> {
        self.using().get(&family.name).cloned()
    }

    /// Whether the path or the invite names the instance. A profile's name can pass from one to another.
    fn is_confined_to_one(&self, family: &Family) -> bool {
        matches!(&family.members[..], [only] if self.scope.iter().any(|name| name == only.view.name() && *name != family.name))
    }

    /// The error lists the choices.
    pub(super) fn choose<'a>(&self, family: &'a Family, named: Option<&Json>) -> Result<&'a Member, String> {
        let choices = |why: String| {
            let all: Vec<_> = family.live().map(|member| member.view.label()).collect();
            let all = if all.is_empty() { "none is open".into() } else { all.join(", ") };
            format!("{why} Pass `{ARGUMENT}` with one of these names: {all}.")
        };
        let called = |name: &str| family.served().find(|member| member.view.name() == name);
        if let Some(named) = named.filter(|named| **named != Json::Null) {
            let behind_gate = |name: &str| {
                let (gate, inner) = name.split_once('/')?;
                called(gate)
                    .filter(|member| member.view.config.is_gate() && crate::text::parse_name(inner).is_ok())
            };
            return named
                .as_str()
                .and_then(|name| called(name).or_else(|| behind_gate(name)))
                .ok_or_else(|| choices(format!("There is no instance {:.80}.", named.to_string())));
        }
        if self.is_confined_to_one(family) {
            return Ok(&family.members[0]);
        }
        let (mut live, using) = (family.live(), self.using());
        match (live.next(), live.next(), using.get(&family.name)) {
            (Some(_), Some(_), _) => Err(choices("Several instances of this debugger are open.".into())),
            (Some(only), None, used) if used.is_none_or(|used| used == only.view.name()) => Ok(only),
            // Trying it gives the better error, or finds it back.
            (None, _, used)
                if let Some(member) = used.map_or(family.served().next(), |used| called(used)) =>
            {
                Ok(member)
            }
            (.., used) => Err(choices(format!(
                "The instance that you were using, {}, has gone.",
                used.map_or("", String::as_str)
            ))),
        }
    }

    pub(super) fn note_use(&self, family: &Family, member: &Member) {
        // What it does at an instance's own path says nothing of what it means at `/mcp`.
        if self.is_confined_to_one(family) {
            return;
        }
        let mut using = self.using();
        if using.get(&family.name).is_none_or(|used| used != member.view.name()) {
            using.insert(family.name.clone(), member.view.name().to_owned());
            if let Err(error) =
                self.gate.store.set_instance_in_use(self.agent_id(), &family.name, member.view.name())
            {
                tracing::warn!("after a restart the gate won't know which instance was in use: {error:#}");
            }
        }
    }

    /// Whether this agent has to name an instance. If not, its tools don't mention that there are any.
    pub(super) fn must_name_instance(&self, family: &Family) -> bool {
        // One gate can have several behind it.
        self.choose(family, None).ok().is_none_or(|member| member.view.config.is_gate())
    }

    pub(super) fn list_instances(&self, catalog: &Catalog) -> bytes::Bytes {
        let describe = |family: &Family, member: &Member| {
            let state = match member.upstream.outage() {
                _ if member.deviates => "left out, because its tools differ from the others'".into(),
                Some(failure) => failure.to_string(),
                None => "open".into(),
            };
            Json::object([
                (ARGUMENT, member.view.name().into()),
                ("debugger", family.name.as_str().into()),
                ("target", member.view.config.target.as_deref().map_or(Json::Null, Json::from)),
                ("state", state.into()),
                ("last_used", Json::Bool(self.last_used(family).as_deref() == Some(member.view.name()))),
            ])
        };
        let all = catalog
            .families
            .iter()
            .flat_map(|family| family.members.iter().map(move |member| (family, member)));
        text_result(
            &Json::Array(all.map(|(family, member)| describe(family, member)).collect()).to_string(),
            false,
        )
    }
}

/// Of `GATE/INSTANCE`, the part that is for that gate.
pub fn behind_gate(named: Option<&Json>) -> Option<&str> {
    Some(named?.as_str()?.split_once('/')?.1)
}

pub fn definition() -> Json {
    Json::object([
        ("name", TOOL.into()),
        (
            "description",
            format!("Lists the open debugger instances, with the names that `{ARGUMENT}` takes. Where one is a VM with several open, pass VM/NAME.").into(),
        ),
        ("inputSchema", Json::object([("type", "object".into()), ("properties", Json::object([]))])),
    ])
}

pub fn add_argument(tool: &mut Json) {
    let mut schema = tool.take("inputSchema").unwrap_or(Json::object([("type", "object".into())]));
    let mut properties = schema.take("properties").unwrap_or(Json::object([]));
    let about = format!("Which debugger instance to use; {TOOL} lists them.");
    properties.set(ARGUMENT, Json::object([("type", "string".into()), ("description", about.into())]));
    schema.set("properties", properties);
    tool.set("inputSchema", schema);
}
