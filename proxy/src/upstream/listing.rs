//! An upstream's tools as it defines them.

use std::sync::Arc;

use arc_swap::ArcSwapOption;
use breakgate_policy::Json;
use bytes::Bytes;
use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::{
    Failure, View,
    session::{ServerInfo, Session, tree},
    vetting::vetted,
};
use crate::{protocol::mirror::Marked, secret::sha256};

/// An upstream's answer to `tools/list`.
pub struct Listing {
    pub server: Arc<ServerInfo>,
    /// The same server as the modern lane meets it, once a client has gone that way.
    pub(super) in_modern_lane: Arc<ArcSwapOption<ServerInfo>>,
    /// As they came, to see at a glance that nothing has changed.
    pub pages: Vec<Bytes>,
    pub tools: IndexMap<String, Tool, RandomState>,
}

pub struct Tool {
    pub definition: Json,
    pub serialised: Vec<u8>,
    /// Of the form that is pinned.
    pub digest: [u8; 32],
    /// The arguments that a modern request repeats in headers.
    pub marked: Vec<Marked>,
    /// It has members that not every client can take.
    pub depends_on_client: bool,
}

impl Listing {
    pub fn parse(
        session: &Session,
        in_modern_lane: Arc<ArcSwapOption<ServerInfo>>,
        pages: Vec<Bytes>,
        view: &View,
    ) -> Result<Self, Failure> {
        let mut tools = IndexMap::default();
        for page in &pages {
            let Some(Json::Array(definitions)) = tree(page)?.take("tools") else {
                return Err(Failure::Declined("sent a tool list without `tools`".into()));
            };
            for mut definition in definitions {
                let Some(name) = definition.get("name").and_then(Json::as_str).map(String::from) else {
                    continue;
                };
                if view.config.is_gate() {
                    // A VM gets no name that the profile lacks, so it can't take one that another's tool will need.
                    let is_known = view.profile().is_some_and(|profile| profile.knows(&name));
                    let Some(kept) = vetted(definition).filter(|_| is_known) else { continue };
                    definition = kept;
                }
                let Some(marked) = Marked::in_tool(&definition) else { continue };
                let mut tool = Tool {
                    serialised: definition.to_vec(),
                    digest: [0; 32],
                    marked,
                    depends_on_client: false,
                    definition,
                };
                tool.digest = sha256(tool.canonical());
                tool.depends_on_client =
                    tool.definition.get("execution").is_some() || !tool.has_object_output();
                // A second definition of one name would escape its pin.
                tools.entry(name).or_insert(tool);
            }
        }
        Ok(Self { server: session.server.clone(), in_modern_lane, pages, tools })
    }
}

impl Tool {
    /// Before the modern revision, structured output could only be an object.
    pub fn has_object_output(&self) -> bool {
        self.definition
            .get("outputSchema")
            .is_none_or(|schema| schema.get("type").and_then(Json::as_str) == Some("object"))
    }

    /// The form that is pinned, in which the order of keys makes no difference.
    pub fn canonical(&self) -> String {
        let mut definition = self.definition.clone();
        // A gate that has several instances open adds this to a tool without arguments.
        if let Some(schema) = definition
            .get_mut("inputSchema")
            .filter(|schema| schema.get("properties") == Some(&Json::object([])))
        {
            schema.take("properties");
        }
        definition.sort_keys();
        definition.to_string()
    }
}
