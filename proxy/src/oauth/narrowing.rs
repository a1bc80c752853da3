//! Whether a scope or an upstream that is asked for is within what a caller has.

use std::sync::Arc;

use breakgate_policy::{Role, Scope};

use super::SCOPE;
use crate::{
    gate::{Gate, Settings},
    identity::Refusal,
    store::{Agent, Invite},
    upstream::View,
};

const LONGEST_SCOPE: usize = 4096;

/// `None` if it narrows nothing. An issuer's grant may also have words that are for other servers.
pub fn read_scope(text: &str, skips_unknown: bool) -> Result<Option<Scope>, Refusal> {
    let (mut scope, mut is_whole) = (Scope::default(), false);
    for word in text.split_ascii_whitespace() {
        is_whole |= word == SCOPE;
        if !(matches!(word, SCOPE | "offline_access") || scope.add(word) || skips_unknown)
            || text.len() > LONGEST_SCOPE
        {
            return Err(Refusal::BadScope(
                "a scope has class names, such as read, and tools as tool:NAME, in 4 KiB at most",
            ));
        }
    }
    match (scope.is_empty(), is_whole) {
        (false, _) => Ok(Some(scope)),
        (true, true) => Ok(None),
        (true, false) => {
            Err(Refusal::BadScope("the scope grants nothing here; it needs mcp, a class name or tool:NAME"))
        }
    }
}

pub struct Narrowing {
    settings: Arc<Settings>,
    role: Arc<Role>,
    only: Vec<String>,
    granted: Option<Scope>,
}

impl Narrowing {
    pub fn of_agent(gate: &Gate, agent: &Agent) -> Self {
        let settings = gate.settings();
        Self { role: settings.role_of(agent), only: agent.only.clone(), granted: None, settings }
    }

    pub fn of_terms(gate: &Gate, terms: &Invite) -> Self {
        let settings = gate.settings();
        Self { role: settings.role(&terms.role), only: terms.only.clone(), granted: None, settings }
    }

    /// An issuer's own limit.
    pub fn within(self, granted: Option<Scope>) -> Self {
        Self { role: self.role.within(&granted.iter().cloned().collect()).into(), granted, ..self }
    }

    fn views(&self) -> impl Iterator<Item = Arc<View>> {
        self.settings.views().filter(|view| self.only.iter().all(|name| view.goes_by(name)))
    }

    pub fn confine(&mut self, upstream: &str) -> Result<(), Refusal> {
        self.only.push(upstream.to_owned());
        self.views().next().map(drop).ok_or(Refusal::NoSuchUpstream)
    }

    /// What to lay on the role. The answer for a hidden tool is the same as for one that there is not.
    pub fn scope(&self, asked: Option<&str>) -> Result<Option<Scope>, Refusal> {
        let Some(asked) = asked.map(|text| read_scope(text, false)).transpose()?.flatten() else {
            return Ok(self.granted.clone());
        };
        let views: Vec<_> = self.views().collect();
        let known: Vec<_> = views.iter().map(|view| (&view.classifier, view.known_tools())).collect();
        // An enrolment has one scope of its own, which has to hold the issuer's limit too.
        let is_granted = self.granted.as_ref().is_none_or(|granted| granted.contains(&asked));
        (is_granted && self.role.covers(&asked, &known))
            .then_some(Some(asked))
            .ok_or(Refusal::BadScope("the scope names a class or a tool that the caller does not have"))
    }
}
