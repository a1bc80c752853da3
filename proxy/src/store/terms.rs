//! What an enrolment is: its terms, and its row in the state.

use std::sync::Arc;

use breakgate_policy::Scope;
use rusqlite::Row;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    clock::{self, DAY, Seconds},
    identity::Binding,
};

/// How long before an enrolment ends both sides are told.
pub const WARNING_PERIOD: Seconds = 3 * DAY;
/// The name of a delegate that is the same agent with fewer rights, and no sub-agent.
pub const ITSELF: &str = "self";

pub fn usual_lifetime(is_key_bound: bool) -> Seconds {
    if is_key_bound { 30 * DAY } else { 7 * DAY }
}

/// How an agent gets its tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Kind {
    /// With the key that it enrolled.
    #[default]
    Key,
    /// With refresh tokens, after a sign-in.
    Browser,
    /// From the operator, one at a time.
    Token,
    /// With a client certificate.
    Certificate,
    /// For its parent's token.
    Exchange,
    /// For a JWT from its platform.
    Workload,
    /// For a grant from its company's identity provider.
    IdJag,
}

impl Kind {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// Someone who can come back without the operator: a subject of an outside issuer, or a parent's delegate.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Subject {
    pub issuer: String,
    pub name: String,
}

/// The terms of an enrolment to come.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Invite {
    /// A delegate's is `PARENT/NAME`, and an outside caller's `ISSUER:SUBJECT`. No other has `/` or `:`.
    pub name: String,
    pub role: String,
    pub kind: Kind,
    pub only: Vec<String>,
    pub scope: Option<Scope>,
    pub on_behalf_of: Option<String>,
    pub parent: Option<String>,
    pub subject: Option<Subject>,
    /// It comes from a Bearer token, whatever key it has itself.
    pub counts_as_bearer: bool,
    pub lifetime: Option<Seconds>,
    pub latest_end: Option<Seconds>,
    pub token_lifetime: Option<Seconds>,
    pub needs_dpop: bool,
}

impl Invite {
    pub fn new(name: &str, role: &str, kind: Kind) -> Self {
        Self { name: name.into(), role: role.into(), kind, ..Self::default() }
    }
}

/// One enrolment. Several can have the same name.
#[derive(Clone, Debug)]
pub struct Agent {
    pub id: String,
    pub name: String,
    pub role: String,
    pub kind: Kind,
    /// The names that an upstream has to go by, as an upstream or as a profile.
    pub only: Vec<String>,
    /// Its ancestors', then its own.
    pub scopes: Arc<[Scope]>,
    /// The person who answers for it.
    pub on_behalf_of: Option<String>,
    pub parent: Option<String>,
    /// The `iss` that vouched for it, or for its first ancestor.
    pub vouched_by: Option<String>,
    /// Enrolments with the same account share their rate and approval limits.
    pub account: String,
    /// The enrolment whose sessions with upstreams it uses.
    pub session_owner: String,
    /// The enrolled key, as a JWK.
    pub public_key: Option<String>,
    /// What its tokens are bound to. An agent without this has Bearer tokens.
    pub binding: Option<Binding>,
    pub counts_as_bearer: bool,
    pub series: String,
    /// The series before the last rotation, and the end of its grace.
    pub previous_series: Option<(String, Seconds)>,
    /// 0 for a sign-in that does not know yet whether it will be bound to a key.
    pub lifetime: Seconds,
    pub token_lifetime: Option<Seconds>,
    pub created_at: Seconds,
    pub expires_at: Seconds,
    pub revoked_at: Option<Seconds>,
}

/// A column of text that names a value, as JSON would in quotes.
fn named<T: DeserializeOwned>(row: &Row<'_>, column: &str) -> rusqlite::Result<T> {
    let text: Option<String> = row.get(column)?;
    serde_json::from_value(text.into()).map_err(|_| rusqlite::Error::InvalidColumnName(column.into()))
}

impl Agent {
    /// Without what it inherits.
    pub(super) fn read(row: &Row<'_>) -> rusqlite::Result<Self> {
        let (id, only): (String, String) = (row.get("id")?, row.get("confined_to")?);
        let subject: Option<(String, String)> = Option::zip(row.get("issuer")?, row.get("subject")?);
        Ok(Self {
            name: row.get("name")?,
            role: row.get("role")?,
            kind: named(row, "kind")?,
            only: only.split_whitespace().map(String::from).collect(),
            scopes: named::<Option<Scope>>(row, "scope")?.into_iter().collect(),
            on_behalf_of: row.get("on_behalf_of")?,
            parent: row.get("parent")?,
            vouched_by: row.get("issuer")?,
            account: subject.map_or_else(|| id.clone(), |(issuer, name)| format!("{issuer} {name}")),
            session_owner: id.clone(),
            public_key: row.get("public_key")?,
            binding: row.get("binding")?,
            counts_as_bearer: row.get("counts_as_bearer")?,
            series: row.get("series")?,
            previous_series: Option::zip(row.get("previous_series")?, row.get("previous_until")?),
            lifetime: row.get("lifetime")?,
            token_lifetime: row.get("token_lifetime")?,
            created_at: row.get("created_at")?,
            expires_at: row.get("expires_at")?,
            revoked_at: row.get("revoked_at")?,
            id,
        })
    }

    /// A delegate has no more than its parent, and ends with it.
    pub(super) fn inherit(&mut self, parent: &Self) {
        self.only = [&parent.only[..], &self.only].concat();
        self.scopes = parent.scopes.iter().chain(&*self.scopes).cloned().collect();
        self.account.clone_from(&parent.account);
        self.vouched_by.clone_from(&parent.vouched_by);
        self.expires_at = self.expires_at.min(parent.expires_at);
        self.revoked_at = self.revoked_at.or(parent.revoked_at);
        if self.name.rsplit('/').next() == Some(ITSELF) {
            self.session_owner.clone_from(&parent.session_owner);
        }
    }

    pub fn is_active(&self, now: Seconds) -> bool {
        self.revoked_at.is_none() && now < self.expires_at
    }

    /// How many delegations lie between it and an enrolment that has no parent.
    pub fn depth(&self) -> usize {
        self.name.matches('/').count()
    }

    /// The name of its session's owner.
    pub fn session_name(&self) -> &str {
        self.name.trim_end_matches(&format!("/{ITSELF}"))
    }

    /// The `[issuers.NAME]` that vouched for it, or for its first ancestor.
    pub fn issuer(&self) -> Option<&str> {
        self.name.split('/').next()?.split_once(':').map(|(issuer, _)| issuer)
    }

    /// Whether its end is the operator's to set, and no parent's or issuer's.
    pub fn is_operators(&self) -> bool {
        self.parent.is_none() && self.issuer().is_none()
    }

    /// Whether it fetches its own tokens. A sign-in does, once it has exchanged its code.
    pub(super) fn renews_itself(&self) -> bool {
        self.kind != Kind::Token && self.lifetime > 0 && self.expires_at - self.created_at >= self.lifetime
    }

    /// What to tell either side, once the enrolment is near its end.
    pub fn ending_notice(&self, now: Seconds) -> Option<String> {
        let left = self.expires_at - now;
        (self.is_operators() && self.renews_itself() && self.is_active(now) && left <= WARNING_PERIOD).then(|| {
            let (name, left) = (&self.name, clock::roughly(left));
            format!("The enrolment of {name} ends in {left}. The gate's operator can run: breakgate token extend {name}")
        })
    }
}
