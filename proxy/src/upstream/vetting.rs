//! What a hub takes of a VM's tool definition. Clients drop a whole list for one malformed tool, and with it every
//! other VM's tools.

use std::collections::BTreeMap;

use breakgate_policy::Json;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::protocol::INSTANCE_ARGUMENT;

/// Not `outputSchema`, which clients compile as they list, nor `icons`, which they fetch.
const KEPT: [&str; 6] = ["name", "title", "description", "inputSchema", "annotations", "execution"];
const LARGEST: usize = 32 << 10;
const DEEPEST: usize = 24;

/// Read only for its types. A member may be absent, and may not be null.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Tool {
    #[serde(rename = "title")]
    _title: String,
    #[serde(rename = "description")]
    _description: String,
    #[serde(rename = "inputSchema")]
    input: Schema,
    annotations: Map<String, Value>,
    execution: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Schema {
    #[serde(rename = "type")]
    kind: String,
    #[serde(rename = "$schema")]
    _dialect: String,
    #[serde(rename = "properties")]
    _properties: BTreeMap<String, Map<String, Value>>,
    #[serde(rename = "required")]
    _required: Vec<String>,
}

fn depth(value: &Json) -> usize {
    let inner = value.items().iter().chain(value.members().iter().map(|(_, member)| member));
    1 + inner.map(depth).max().unwrap_or(0)
}

/// `None` if the tool is not to be listed.
pub fn vetted(definition: Json) -> Option<Json> {
    let Json::Object(mut members) = definition else { return None };
    members.retain(|(name, value)| KEPT.contains(&name.as_str()) && *value != Json::Null);
    let mut definition = Json::Object(members);
    let Json::Object(_) = definition.get("inputSchema")? else { return None };
    // The hub adds its own.
    definition
        .get_mut("inputSchema")?
        .get_mut("properties")
        .map(|properties| properties.take(INSTANCE_ARGUMENT));
    let text =
        Some(definition.to_vec()).filter(|text| text.len() <= LARGEST && depth(&definition) <= DEEPEST)?;
    let tool: Tool = serde_json::from_value(serde_json::from_slice(&text).ok()?).ok()?;
    let is_hint = |(name, value): (&String, &Value)| {
        if name == "title" { value.is_string() } else { value.is_boolean() }
    };
    let is_support = |word: &String| matches!(word.as_str(), "forbidden" | "optional" | "required");
    (tool.input.kind == "object"
        && tool.annotations.iter().all(is_hint)
        && tool.execution.values().all(is_support))
    .then_some(definition)
}
