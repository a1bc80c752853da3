//! Invites and enrolments.

use anyhow::{Result, bail, ensure};
use indexmap::IndexMap;
use rusqlite::{Connection, OptionalExtension, params};

use super::{Agent, Invite, Kind, Store, select, subjects, usual_lifetime};
use crate::{
    clock::{MINUTE, Seconds},
    identity::{Binding, CLOCK_LEEWAY, Code, PublicKey},
    secret::random_id,
};

pub const INVITE_LIFETIME: Seconds = 10 * MINUTE;
/// Of one parent, unused. Past it the oldest goes.
const MOST_LINKS: u32 = 256;

/// What a new enrolment's tokens are bound to.
pub(super) enum Credential<'a> {
    None,
    Bound(&'a Binding),
    /// It also signs client assertions.
    Key(&'a PublicKey),
}

impl Store {
    pub fn add_invite(&self, code: &Code, invite: &Invite, now: Seconds) -> Result<()> {
        self.write(|db| {
            db.execute("DELETE FROM invites WHERE expires_at <= ?", [now])?;
            let crowded = "DELETE FROM invites WHERE rowid IN (
                SELECT rowid FROM invites WHERE parent = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?)";
            db.execute(crowded, params![invite.parent, MOST_LINKS - 1])?;
            let (Invite { name, kind, parent, .. }, terms) = (invite, serde_json::to_string(invite)?);
            let row = params![code.hash(), name, kind.name(), parent, terms, now, now + INVITE_LIFETIME];
            Ok(db.execute("INSERT INTO invites VALUES (?, ?, ?, ?, ?, ?, ?)", row).map(drop)?)
        })
    }

    /// Uses an invite up and enrols its holder's key, in one step: of two racing requests, one wins.
    pub fn enrol_key(&self, code: &Code, key: &PublicKey, now: Seconds) -> Result<Option<Agent>> {
        self.write(|db| {
            let Some(mut invite) = take_invite(db, code, Kind::Key, now)? else { return Ok(None) };
            let lifetime = *invite.lifetime.get_or_insert(usual_lifetime(true));
            enrol(db, &random_id(), &invite, Credential::Key(key), now, now + lifetime).map(Some)
        })
    }

    pub fn enrol_certificate(&self, terms: &Invite, certificate: &Binding, now: Seconds) -> Result<Agent> {
        let lifetime = terms.lifetime.unwrap_or(usual_lifetime(true));
        let terms = Invite { lifetime: Some(lifetime), ..terms.clone() };
        self.write(|db| enrol(db, &random_id(), &terms, Credential::Bound(certificate), now, now + lifetime))
    }

    pub fn add_bearer(&self, terms: Invite, lifetime: Seconds, now: Seconds) -> Result<Agent> {
        self.write(|db| {
            let name = &terms.name;
            ensure!(
                !named(db, name)?.iter().any(|agent| agent.binding.is_some() && agent.is_active(now)),
                "{name} is bound to a key, and a Bearer token under that name would undo that; choose another name"
            );
            let terms = Invite { lifetime: Some(lifetime), ..terms };
            enrol(db, &random_id(), &terms, Credential::None, now, now + lifetime)
        })
    }

    /// Each with what it inherits. A parent comes before its delegates.
    pub fn agents(&self) -> Result<Vec<Agent>> {
        let mut agents: IndexMap<String, Agent> = IndexMap::new();
        for mut agent in select(&self.0.lock(), "SELECT * FROM agents ORDER BY rowid", [], Agent::read)? {
            match agent.parent.as_ref().map(|id| agents.get(id)) {
                Some(Some(parent)) => agent.inherit(parent),
                Some(None) => continue,
                None => {}
            }
            agents.insert(agent.id.clone(), agent);
        }
        Ok(agents.into_values().collect())
    }

    /// Ends the enrolments and invites of one name, or of all, and blocks those that could come back by
    /// themselves. Returns how many enrolments and invites that was.
    pub fn revoke(&self, name: Option<&str>, now: Seconds) -> Result<(usize, usize)> {
        self.write(|db| {
            let counts = revoke(db, name, now)?;
            if let (Some(name), (0, 0)) = (name, counts) {
                known(db, name)?;
            }
            subjects::block(db, name, now)?;
            let lent = "UPDATE agents SET revoked_at = ?2 WHERE revoked_at IS NULL AND kind = 'exchange'
                AND binding IN (SELECT binding FROM agents WHERE name = ?1 AND kind != 'exchange')";
            // What others have delegated to its key ends too.
            db.execute(lent, params![name, now])?;
            Ok(counts)
        })
    }

    /// By family.
    pub fn instances_in_use(&self, agent: &str) -> Result<Vec<(String, String)>> {
        let query = "SELECT family, instance FROM instances_in_use WHERE agent = ?";
        select(&self.0.lock(), query, [agent], |row| row.try_into())
    }

    pub fn set_instance_in_use(&self, agent: &str, family: &str, instance: &str) -> Result<()> {
        let set = "INSERT OR REPLACE INTO instances_in_use VALUES (?, ?, ?)";
        self.write(|db| Ok(db.execute(set, [agent, family, instance]).map(drop)?))
    }

    pub fn end_enrolment(&self, id: &str, now: Seconds) -> Result<()> {
        self.write(|db| end(db, id, now))
    }

    /// Voids the access tokens of one enrolment, which can still fetch new ones.
    pub fn void_tokens(&self, id: &str) -> Result<()> {
        self.write(|db| next_series(db, id, 0))
    }

    /// Voids a name's tokens after `grace`. Agents that can fetch new ones do so. If the name has none of
    /// those, its newest Bearer token starts over, and its enrolment is returned for a new one.
    pub fn rotate(
        &self,
        name: &str,
        grace: Seconds,
        lifetime: Option<Seconds>,
        now: Seconds,
    ) -> Result<Option<Agent>> {
        self.write(|db| {
            let agents: Vec<_> =
                known(db, name)?.into_iter().filter(|agent| agent.revoked_at.is_none()).collect();
            let Some(newest) = agents.last() else {
                bail!("{name} was revoked; invite it again, or issue a new token")
            };
            agents
                .iter()
                .try_for_each(|agent| next_series(db, &agent.id, if grace > 0 { now + grace } else { 0 }))?;
            let is_key_bound = |agent: &Agent| agent.binding.is_some() && agent.is_active(now);
            let renewed =
                Some(newest).filter(|newest| newest.kind == Kind::Token && !agents.iter().any(is_key_bound));
            let end_others =
                "UPDATE agents SET expires_at = min(expires_at, ?) WHERE name = ? AND kind = 'token'";
            db.execute(end_others, params![now + grace, name])?;
            let Some(renewed) = renewed else { return Ok(None) };
            let lifetime = lifetime.unwrap_or(renewed.lifetime);
            let renew = "UPDATE agents SET lifetime = ?, expires_at = ? WHERE id = ? RETURNING *";
            Ok(Some(db.query_row(renew, params![lifetime, now + lifetime, renewed.id], Agent::read)?))
        })
    }

    /// Adds to a name's running enrolments, or else revives its newest. Returns the last end.
    pub fn extend(&self, name: &str, by: Option<Seconds>, now: Seconds) -> Result<Seconds> {
        self.write(|db| {
            let mut agents = known(db, name)?;
            agents.retain(|agent| agent.revoked_at.is_none());
            ensure!(!agents.is_empty(), "{name} was revoked, which is final; invite it again");
            ensure!(
                agents.iter().all(Agent::is_operators),
                "{name} has its access from a parent or an issuer, and renews it there"
            );
            ensure!(
                agents.iter().any(|agent| agent.kind != Kind::Token),
                "a Bearer token carries its own end; get a new one with: breakgate token rotate {name}"
            );
            agents.retain(Agent::renews_itself);
            let Some(newest) = agents.last() else {
                bail!("{name} has not finished signing in; invite it again")
            };
            let running: Vec<_> = agents.iter().filter(|agent| agent.is_active(now)).collect();
            let mut last_end = now;
            for agent in if running.is_empty() { vec![newest] } else { running } {
                let end = agent.expires_at.max(now) + by.unwrap_or(agent.lifetime);
                db.execute("UPDATE agents SET expires_at = ? WHERE id = ?", params![end, agent.id])?;
                last_end = last_end.max(end);
            }
            Ok(last_end)
        })
    }
}

pub(super) fn take_invite(db: &Connection, code: &Code, kind: Kind, now: Seconds) -> Result<Option<Invite>> {
    // One from the future would last for as long as the clock has gone back.
    let take = "DELETE FROM invites
        WHERE code_hash = ?1 AND kind = ?2 AND ?3 < expires_at AND created_at <= ?3 + ?4 RETURNING terms";
    let terms: Option<String> = db
        .query_row(take, params![code.hash(), kind.name(), now, CLOCK_LEEWAY], |row| row.get(0))
        .optional()?;
    Ok(terms.map(|terms| serde_json::from_str(&terms)).transpose()?)
}

pub(super) fn enrol(
    db: &Connection,
    id: &str,
    terms: &Invite,
    credential: Credential<'_>,
    now: Seconds,
    end: Seconds,
) -> Result<Agent> {
    if terms.parent.is_some() || terms.subject.is_some() {
        subjects::make_room(db, terms, now)?;
    }
    let insert =
        "INSERT INTO agents (id, name, role, kind, confined_to, scope, on_behalf_of, parent, issuer, subject,
            counts_as_bearer, public_key, binding, series, lifetime, token_lifetime, created_at, expires_at)
        VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) RETURNING *";
    let (jwk, binding) = match credential {
        Credential::None => (None, None),
        Credential::Bound(binding) => (None, Some(binding.clone())),
        Credential::Key(key) => (Some(&key.canonical_jwk), Some(key.binding())),
    };
    let Invite { name, role, kind, only, on_behalf_of, parent, counts_as_bearer, token_lifetime, .. } = terms;
    let (issuer, subject) = terms.subject.as_ref().map(|subject| (&subject.issuer, &subject.name)).unzip();
    let (scope, lifetime) = (terms.scope.clone().map(String::from), terms.lifetime.unwrap_or(0));
    let end = terms.latest_end.map_or(end, |latest| latest.min(end));
    let row = params![
        id,
        name,
        role,
        kind.name(),
        only.join(" "),
        scope,
        on_behalf_of,
        parent,
        issuer,
        subject,
        counts_as_bearer,
        jwk,
        binding,
        random_id(),
        lifetime,
        token_lifetime,
        now,
        end
    ];
    Ok(db.query_row(insert, row, Agent::read)?)
}

pub(super) fn revoke(db: &Connection, name: Option<&str>, now: Seconds) -> Result<(usize, usize)> {
    let end = "UPDATE agents SET revoked_at = ?2 WHERE revoked_at IS NULL AND (?1 IS NULL OR name = ?1)";
    let void =
        "DELETE FROM invites WHERE ?1 IS NULL OR name = ?1 OR substr(name, 1, length(?1) + 1) = ?1 || '/'";
    Ok((db.execute(end, params![name, now])?, db.execute(void, [name])?))
}

pub(super) fn end(db: &Connection, id: &str, now: Seconds) -> Result<()> {
    Ok(db
        .execute("UPDATE agents SET revoked_at = ? WHERE id = ? AND revoked_at IS NULL", params![now, id])
        .map(drop)?)
}

/// The tokens that are out, its delegates' too, count until `grace_end`.
fn next_series(db: &Connection, id: &str, grace_end: Seconds) -> Result<()> {
    let family = "WITH RECURSIVE family(id) AS (
        VALUES (?) UNION SELECT agents.id FROM agents JOIN family ON parent = family.id) SELECT id FROM family";
    for member in select(db, family, [id], |row| row.get::<_, String>(0))? {
        let next = "UPDATE agents SET previous_series = series, previous_until = ?, series = ? WHERE id = ?";
        db.execute(next, params![grace_end, random_id(), member])?;
        end_keys_from_bearers(db, Some(&member), grace_end)?;
    }
    Ok(())
}

/// Whoever stole a Bearer token could have had a key enrolled for it. That key must not outlast the token.
pub(super) fn end_keys_from_bearers(db: &Connection, parent: Option<&str>, end: Seconds) -> Result<()> {
    let keys = "UPDATE agents SET expires_at = min(expires_at, ?2)
        WHERE kind = 'key' AND counts_as_bearer AND (?1 IS NULL OR parent = ?1)";
    db.execute(keys, params![parent, end])?;
    let links = "DELETE FROM invites WHERE terms ->> 'counts_as_bearer' AND (?1 IS NULL OR parent = ?1)";
    Ok(db.execute(links, [parent]).map(drop)?)
}

fn named(db: &Connection, name: &str) -> Result<Vec<Agent>> {
    select(db, "SELECT * FROM agents WHERE name = ? ORDER BY rowid", [name], Agent::read)
}

/// A name's enrolments, or an error that helps with a typo.
fn known(db: &Connection, name: &str) -> Result<Vec<Agent>> {
    let agents = named(db, name)?;
    if agents.is_empty() {
        let names: Vec<String> = select(db, "SELECT DISTINCT name FROM agents", [], |row| row.get(0))?;
        ensure!(!names.is_empty(), "no agent is named {name}; nobody has enrolled yet");
        bail!(
            "no agent is named {name}; {}",
            breakgate_policy::did_you_mean(name, names.iter().map(String::as_str))
        );
    }
    Ok(agents)
}
