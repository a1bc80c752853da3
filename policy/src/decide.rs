//! The decision on one call.

use std::{
    collections::HashSet,
    fmt,
    sync::{Arc, LazyLock},
};

use serde::{Deserialize, Serialize};

use crate::{
    Class, Classed, Classifier, Json, Paths, Role,
    condition::{Condition, Holds},
    rule::Rule,
};

static NO_RULE: LazyLock<Arc<str>> = LazyLock::new(|| "no rule allows it".into());
static SCOPE_RULE: LazyLock<Arc<str>> = LazyLock::new(|| "it is outside the token's scope".into());
static BEARER_RULE: LazyLock<Arc<str>> =
    LazyLock::new(|| "a Bearer caller's host calls always wait for the operator".into());

/// A later one beats an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Allow,
    Ask,
    Deny,
}

impl Verdict {
    pub fn name(self) -> &'static str {
        match self {
            Verdict::Allow => "allow",
            Verdict::Ask => "ask",
            Verdict::Deny => "deny",
        }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToolCall {
    name: String,
    arguments: Arc<Json>,
}

impl ToolCall {
    pub fn new(name: String, arguments: Json) -> Result<Self, String> {
        let Json::Object(members) = &arguments else {
            return Err("`arguments` must be a JSON object".into());
        };
        // Some parsers match keys in any case, Unicode folds included, and would take the other value.
        let might_collide = members.len() > 1
            && members.iter().any(|(key, _)| !key.is_ascii() || key.contains(char::is_uppercase));
        if might_collide {
            let mut seen = HashSet::new();
            if let Some((key, _)) =
                members.iter().find(|(key, _)| !seen.insert(key.to_uppercase().to_lowercase()))
            {
                return Err(format!(
                    "duplicate key \"{key:.64}\": another argument differs from it only in case"
                ));
            }
        }
        Ok(Self { name, arguments: arguments.into() })
    }

    /// Removes an argument that is meant for the gate.
    pub fn take_argument(&mut self, name: &str) -> Option<Json> {
        Arc::make_mut(&mut self.arguments).take(name)
    }

    /// The same arguments for a tool of another name.
    pub fn renamed(&self, name: &str) -> Self {
        Self { name: name.to_owned(), arguments: self.arguments.clone() }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn arguments(&self) -> &Json {
        &self.arguments
    }
}

/// What a decision depends on, besides the role and the call.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub classifier: &'a Classifier,
    pub paths: &'a Paths,
    /// The caller has a token that anyone who copies it can use.
    pub bearer: bool,
}

/// Leave to make one call. It has no public constructor and can't be copied.
#[must_use]
#[derive(Debug)]
pub struct Permit {
    call: ToolCall,
    class: Class,
    rule: Arc<str>,
}

impl Permit {
    /// For a call that the operator or a profile wrote down, and that no agent had a hand in.
    pub fn from_config(call: ToolCall, classifier: &Classifier, setting: &str) -> Self {
        Self { class: classifier.classify(&call).class, call, rule: setting.into() }
    }

    pub fn call(&self) -> &ToolCall {
        &self.call
    }

    pub fn class(&self) -> Class {
        self.class
    }

    pub fn rule(&self) -> &str {
        &self.rule
    }
}

#[derive(Debug)]
pub struct Refused {
    pub call: ToolCall,
    pub class: Class,
    pub rule: Arc<str>,
    pub reason: Reason,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Reason {
    /// The role has no form of this tool, so for its agents the tool does not exist.
    Hidden,
    /// The role has other forms of this tool. The text says what would pass.
    Form(String),
    NeedsApproval,
}

impl Refused {
    /// The permit for a call that lacked only the operator's yes. Any other refusal stands.
    pub fn approved(self, rule: &str) -> Decision {
        if self.reason != Reason::NeedsApproval {
            return Err(self);
        }
        Ok(Permit { call: self.call, class: self.class, rule: rule.into() })
    }

    pub fn verdict(&self) -> Verdict {
        if self.reason == Reason::NeedsApproval { Verdict::Ask } else { Verdict::Deny }
    }
}

pub type Decision = Result<Permit, Refused>;

impl Role {
    pub fn decide(&self, call: ToolCall, context: Context<'_>) -> Decision {
        let classed = context.classifier.classify(&call);
        let strings = context.classifier.json_in_strings();
        let holds = |rule: &Rule| {
            let each = rule
                .conditions
                .iter()
                .map(|condition| condition.check(&call.arguments, strings, context.paths));
            each.min().unwrap_or(Holds::Yes)
        };
        let (verdict, rule) =
            self.weigh(&call.name, &context.classifier.prefixes, classed, context.bearer, holds);
        let (class, rule) = (classed.class, rule.clone());
        let reason = match verdict {
            Verdict::Allow => return Ok(Permit { call, class, rule }),
            Verdict::Ask => Reason::NeedsApproval,
            Verdict::Deny if self.lists(&call.name, context.classifier) => {
                Reason::Form(self.advice(&call, classed, context.classifier))
            }
            Verdict::Deny => Reason::Hidden,
        };
        Err(Refused { call, class, rule, reason })
    }

    /// Whether the role may call, or ask for, some form of the tool.
    pub fn lists(&self, tool: &str, classifier: &Classifier) -> bool {
        classifier.outcomes(tool).any(|outcome| self.is_open(tool, classifier, outcome))
    }

    pub(crate) fn is_open(&self, tool: &str, classifier: &Classifier, classed: Classed) -> bool {
        self.at_best(tool, classifier, classed, false).0 != Verdict::Deny
    }

    /// The verdict and the deciding rule for a call that is classed so and meets every `where`.
    pub fn at_best<'a>(
        &'a self,
        tool: &'a str,
        classifier: &'a Classifier,
        classed: Classed,
        bearer: bool,
    ) -> (Verdict, &'a str) {
        let (verdict, rule) = self.weigh(tool, &classifier.prefixes, classed, bearer, |_| Holds::Yes);
        (verdict, rule)
    }

    /// Whether the role may read what a profile knows besides tools: a resource by its URI, or a
    /// prompt by its name. Both are of the class `read`, and rules select them as they do tools.
    pub fn may_read(&self, name: &str) -> bool {
        let classed = Classed { class: Class::Read, guarded: true };
        let holds = |rule: &Rule| if rule.conditions.is_empty() { Holds::Yes } else { Holds::Unclear };
        self.weigh(name, &[], classed, false, holds).0 == Verdict::Allow
    }

    fn weigh<'a>(
        &'a self,
        tool: &'a str,
        prefixes: &'a [String],
        classed: Classed,
        bearer: bool,
        holds: impl Fn(&Rule) -> Holds,
    ) -> (Verdict, &'a Arc<str>) {
        if !self.scopes.iter().all(|scope| scope.admits(tool, prefixes, classed)) {
            return (Verdict::Deny, &SCOPE_RULE);
        }
        let (mut granted_by, mut asked_by) = (None, None);
        for rule in self.rules(tool, prefixes, classed.class) {
            if rule.verdict == Verdict::Deny {
                return (Verdict::Deny, &rule.label);
            }
            let holds = if classed.guarded { holds(rule) } else { Holds::Unclear };
            if rule.reaches(classed) && (holds == Holds::Yes || rule.conditions.is_empty()) {
                granted_by.get_or_insert(&**rule);
            }
            // An `ask` also holds back what another rule grants, so an odd spelling can't slip past it.
            if rule.verdict == Verdict::Ask && holds != Holds::No {
                asked_by.get_or_insert(&**rule);
            }
        }
        match (granted_by, asked_by) {
            (None, _) => (Verdict::Deny, &NO_RULE),
            (_, Some(rule)) => (Verdict::Ask, &rule.label),
            _ if bearer && classed.class == Class::Host => (Verdict::Ask, &BEARER_RULE),
            (Some(rule), None) => (Verdict::Allow, &rule.label),
        }
    }

    /// Tells an agent why a tool that it can see was refused, and what would pass.
    fn advice(&self, call: &ToolCall, classed: Classed, classifier: &Classifier) -> String {
        let role = if self.scopes.is_empty() {
            format!("`{}`", self.name)
        } else {
            format!("`{}`, within this token's scope,", self.name)
        };
        let (tool, class) = (&call.name, classed.class);
        let conditional =
            self.rules(tool, &classifier.prefixes, class).filter(|rule| !rule.conditions.is_empty());
        let conditions: Vec<_> = conditional.map(|rule| Condition::describe(&rule.conditions)).collect();
        let only_when = format!("The role {role} may call it when {}.", conditions.join(", or when "));
        if self.is_open(tool, classifier, classed) {
            return format!("{tool} was refused for its arguments. {only_when}");
        }
        let mut open: Vec<_> = classifier
            .outcomes(tool)
            .filter(|o| self.is_open(tool, classifier, *o))
            .map(|o| o.class.name())
            .collect();
        open.dedup();
        let form = if classed.guarded { "" } else { " outside the tool's guarded forms" };
        let mut words = format!(
            "{tool} was refused: with these arguments it is a `{class}` call{form}, which the role {role} may \
             not make. The role has the guarded {} forms.",
            open.join(", ")
        );
        if let Some(change) = classifier.advice(tool, &call.arguments) {
            words = format!("{words} To pass, {change}.");
        }
        if conditions.is_empty() { words } else { format!("{words} {only_when}") }
    }
}
