//! A narrowing of a role: some classes, and some tools.

use std::{collections::BTreeSet, fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Class, Classed, Classifier, Role};

const TOOL: &str = "tool:";

/// It grants nothing. A call needs its role's leave, and has to be within each scope that is laid on that.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Scope {
    classes: BTreeSet<Class>,
    tools: BTreeSet<String>,
}

impl Scope {
    /// Adds a class name or `tool:NAME`. Returns false for any other word.
    pub fn add(&mut self, word: &str) -> bool {
        match (word.strip_prefix(TOOL), word.parse()) {
            (Some(tool), _) if !tool.is_empty() => drop(self.tools.insert(tool.to_owned())),
            (_, Ok(class)) => drop(self.classes.insert(class)),
            _ => return false,
        }
        true
    }

    pub fn is_empty(&self) -> bool {
        self.classes.is_empty() && self.tools.is_empty()
    }

    /// Word for word.
    pub fn contains(&self, other: &Self) -> bool {
        other.classes.is_subset(&self.classes) && other.tools.is_subset(&self.tools)
    }

    /// As in a role, a tool's name reaches its guarded forms only.
    pub(crate) fn admits(&self, tool: &str, prefixes: &[String], call: Classed) -> bool {
        let is_named = |name: &String| own_names(name, prefixes).any(|own| own == tool);
        self.classes.contains(&call.class) || (call.guarded && self.tools.iter().any(is_named))
    }
}

/// What an upstream may call the tool that agents know by this name.
fn own_names<'a>(name: &'a str, prefixes: &'a [String]) -> impl Iterator<Item = &'a str> {
    let unprefixed = prefixes.iter().filter_map(|prefix| name.strip_prefix(prefix)?.strip_prefix('_'));
    [name].into_iter().chain(unprefixed)
}

impl Role {
    /// Whether the scope names only what this role has, before upstreams with these tools.
    pub fn covers(&self, scope: &Scope, upstreams: &[(&Classifier, Vec<&str>)]) -> bool {
        let has_tool = |name: &String| {
            upstreams.iter().any(|(classifier, tools)| {
                own_names(name, &classifier.prefixes)
                    .any(|tool| tools.contains(&tool) && self.lists(tool, classifier))
            })
        };
        let has_class = |class: &Class| {
            let by_some_tool = |(classifier, tools): &(&Classifier, Vec<&str>)| {
                tools.iter().any(|tool| {
                    classifier
                        .outcomes(tool)
                        .any(|form| form.class == *class && self.is_open(tool, classifier, form))
                })
            };
            let any_call = Classed { class: *class, guarded: false };
            self.scopes.iter().all(|scope| scope.classes.contains(class))
                && (self.is_open("", &Classifier::default(), any_call) || upstreams.iter().any(by_some_tool))
        };
        scope.tools.iter().all(has_tool) && scope.classes.iter().all(has_class)
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tools = self.tools.iter().map(|tool| format!("{TOOL}{tool}"));
        f.write_str(&self.classes.iter().map(Class::to_string).chain(tools).collect::<Vec<_>>().join(" "))
    }
}

impl FromStr for Scope {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut scope = Self::default();
        let is_known = text.split_ascii_whitespace().all(|word| scope.add(word)) && !scope.is_empty();
        is_known.then_some(scope).ok_or("a scope has class names, such as read, and tools as tool:NAME")
    }
}

impl TryFrom<String> for Scope {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Scope> for String {
    fn from(scope: Scope) -> Self {
        scope.to_string()
    }
}
