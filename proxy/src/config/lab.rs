//! Upstreams that are gates themselves, which this one has joined as an agent.

use breakgate_policy::Problem;
use toml::Spanned;

use crate::{connector::Enrolment, home::Home};

#[derive(Clone, PartialEq)]
pub struct GateEndpoint {
    pub home: Home,
    pub enrolment: Enrolment,
    /// The upstream or profile of that gate's that is used.
    pub serves: String,
}

/// The gates that the config has named so far.
pub struct Lab<'a> {
    home: Option<&'a Home>,
    /// Read when the first is named.
    joined: Vec<Enrolment>,
    named: Vec<Enrolment>,
}

impl<'a> Lab<'a> {
    pub fn new(home: Option<&'a Home>) -> Self {
        Self { home, joined: Vec::new(), named: Vec::new() }
    }

    pub fn gate(&mut self, label: &Spanned<String>, serves: String) -> Result<GateEndpoint, Problem> {
        let problem = |cause: String| Problem::new(label.span(), cause);
        let home =
            self.home.ok_or_else(|| problem("this config has no state folder to find the gate in".into()))?;
        let explain = |error: anyhow::Error| problem(format!("{error:#}"));
        if self.joined.is_empty() {
            self.joined = Enrolment::all(home).map_err(explain)?;
        }
        let enrolment = Enrolment::pick(&self.joined, Some(label.get_ref())).map_err(explain)?.clone();
        if let Some(twin) = self.named.iter().find(|other| other.is_clone_of(&enrolment)) {
            return Err(problem(format!(
                "the gates at {} and {} have one authority, so they are clones and each could pass for the other. On one of \
                 them, run `breakgate keys reset`, and join it again",
                twin.url, enrolment.url
            )));
        }
        self.named.push(enrolment.clone());
        Ok(GateEndpoint { home: home.clone(), enrolment, serves })
    }
}
