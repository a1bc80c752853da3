//! Roles: the five built-in ones and those from the config.

use std::{collections::HashMap, num::NonZeroU32, sync::Arc};

use indexmap::IndexMap;
use serde::Deserialize;
use toml::Spanned;

use crate::{
    Class, Classifier, Problem, Scope, Verdict, did_you_mean,
    idle::why_idle,
    rule::{NamePattern, Rule, RuleSpec, Selector},
};

pub const DEFAULT_ROLE: &str = "analyst";
pub const DEFAULT_CALLS_PER_MINUTE: NonZeroU32 = NonZeroU32::new(60_000).expect("not zero");

/// Each has its own rule and those of the ones before it.
const BUILT_IN: [(&str, Verdict, Class); 5] = [
    ("viewer", Verdict::Allow, Class::Read),
    ("analyst", Verdict::Allow, Class::Annotate),
    ("debugger", Verdict::Allow, Class::Control),
    ("patcher", Verdict::Allow, Class::Mutate),
    ("admin", Verdict::Ask, Class::Host),
];

/// A role as it is written under `[roles.NAME]`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RoleSpec {
    extends: Option<Spanned<String>>,
    allow: Vec<Spanned<RuleSpec>>,
    ask: Vec<Spanned<RuleSpec>>,
    deny: Vec<Spanned<RuleSpec>>,
    calls_per_minute: Option<NonZeroU32>,
}

#[derive(Clone, Debug)]
pub struct Role {
    pub name: String,
    pub calls_per_minute: NonZeroU32,
    /// Rules that name one tool, so that a thousand of them cost what one does.
    by_tool: Arc<HashMap<String, Vec<Arc<Rule>>>>,
    by_class_or_glob: Arc<Vec<Arc<Rule>>>,
    pub(crate) scopes: Arc<[Scope]>,
}

impl Role {
    /// A role that may do nothing.
    pub fn empty(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            calls_per_minute: DEFAULT_CALLS_PER_MINUTE,
            by_tool: Arc::default(),
            by_class_or_glob: Arc::default(),
            scopes: Arc::default(),
        }
    }

    /// The same rules, for calls that are within every one of these scopes.
    pub fn within(&self, scopes: &Arc<[Scope]>) -> Self {
        let scopes =
            if self.scopes.is_empty() { scopes.clone() } else { [&*self.scopes, scopes].concat().into() };
        Self { scopes, ..self.clone() }
    }

    fn add(&mut self, rule: Arc<Rule>) {
        match &rule.selector {
            Selector::Tools(NamePattern::Exact(tool)) => {
                Arc::make_mut(&mut self.by_tool).entry(tool.clone()).or_default().push(rule)
            }
            _ => Arc::make_mut(&mut self.by_class_or_glob).push(rule),
        }
    }

    /// The rules that select a call of this tool and class.
    pub(crate) fn rules<'a>(
        &'a self,
        tool: &'a str,
        prefixes: &'a [String],
        class: Class,
    ) -> impl Iterator<Item = &'a Arc<Rule>> {
        let prefixed = move || prefixes.iter().map(move |prefix| format!("{prefix}_{tool}"));
        let general = self.by_class_or_glob.iter().filter(move |rule| match &rule.selector {
            Selector::Class(selected) => *selected == class,
            // `allow = ["ida_*"]` must not reach every tool of an upstream that happens to be named `ida`.
            Selector::Tools(glob) => {
                glob.matches(tool)
                    || (rule.verdict != Verdict::Allow && prefixed().any(|name| glob.matches(&name)))
            }
        });
        let by_prefix = (!self.by_tool.is_empty())
            .then(prefixed)
            .into_iter()
            .flatten()
            .filter_map(|name| self.by_tool.get(&name));
        self.by_tool.get(tool).into_iter().chain(by_prefix).flatten().chain(general)
    }
}

#[derive(Debug)]
pub struct Roles {
    roles: IndexMap<String, Arc<Role>>,
    /// The rules from the config, each with the role that it stands in.
    written: Vec<(String, Arc<Rule>)>,
}

impl Roles {
    pub fn new(specs: &IndexMap<Spanned<String>, RoleSpec>) -> Result<Self, Problem> {
        let mut all = Self { roles: IndexMap::new(), written: Vec::new() };
        let mut role = Role::empty("");
        for (name, verdict, class) in BUILT_IN {
            role.name = name.to_owned();
            role.add(Arc::new(Rule::for_class(name, verdict, class)));
            all.roles.insert(name.to_owned(), Arc::new(role.clone()));
        }
        if let Some(name) = specs.keys().find(|name| all.roles.contains_key(name.get_ref())) {
            let advice =
                format!("`{name}` is a built-in role; give yours another name and `extends = \"{name}\"`");
            return Err(Problem::new(name.span(), advice));
        }
        for (name, spec) in specs {
            all.define(name.get_ref(), spec, specs, 0)?;
        }
        Ok(all)
    }

    fn define(
        &mut self,
        name: &str,
        spec: &RoleSpec,
        specs: &IndexMap<Spanned<String>, RoleSpec>,
        depth: usize,
    ) -> Result<(), Problem> {
        if self.roles.contains_key(name) {
            return Ok(());
        }
        let mut role = Role::empty(name);
        if let Some(base) = &spec.extends {
            if depth > specs.len() {
                return Err(Problem::new(base.span(), format!("role `{name}` ends up extending itself")));
            }
            if let Some(base_spec) = specs.get(base) {
                self.define(base.get_ref(), base_spec, specs, depth + 1)?;
            }
            let base = self.roles.get(base.get_ref()).ok_or_else(|| {
                let names = BUILT_IN
                    .iter()
                    .map(|role| role.0)
                    .chain(specs.keys().map(|name| name.get_ref().as_str()));
                Problem::new(base.span(), no_such_role(base.get_ref(), names))
            })?;
            role = Role { name: role.name, ..Role::clone(base) };
        }
        role.calls_per_minute = spec.calls_per_minute.unwrap_or(role.calls_per_minute);
        for (verdict, rules) in
            [(Verdict::Allow, &spec.allow), (Verdict::Ask, &spec.ask), (Verdict::Deny, &spec.deny)]
        {
            for rule in rules {
                let rule = Arc::new(Rule::new(name, verdict, rule)?);
                self.written.push((name.to_owned(), rule.clone()));
                role.add(rule);
            }
        }
        self.roles.insert(name.to_owned(), Arc::new(role));
        Ok(())
    }

    pub fn get(&self, name: &str) -> Result<&Arc<Role>, String> {
        self.roles.get(name).ok_or_else(|| no_such_role(name, self.roles.keys().map(String::as_str)))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Role>> {
        self.roles.values()
    }

    /// The rules that can match no call to these upstreams, each given with its tools' names.
    pub fn idle_rules(&self, upstreams: &[(Classifier, Vec<&str>)]) -> Vec<Problem> {
        let idle = |(role, rule): &(String, Arc<Rule>)| {
            Some(Problem::new(rule.span.clone(), why_idle(&self.roles[role], rule, upstreams)?))
        };
        self.written.iter().filter_map(idle).collect()
    }
}

fn no_such_role<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> String {
    format!("there is no role `{name}`; {}", did_you_mean(name, known))
}
