//! Callers that need no invite: their enrolments, the assertions that they have used, and the operator's blocks.

use anyhow::{Result, bail};
use rusqlite::{Connection, OptionalExtension, params};

use super::{
    Invite, Store, Subject,
    agents::{Credential, enrol},
    select,
};
use crate::{
    clock::{DAY, Seconds},
    identity::{Binding, Refusal},
};

/// Of one account. Past it, the newcomer's sibling that would end first makes room.
const MOST_ENROLMENTS: usize = 1024;
/// So long the operator can still revoke, by its name, a subject that has left.
const ENDED_ARE_KEPT: Seconds = 30 * DAY;

pub struct Block {
    pub name: String,
    pub subject: Subject,
    pub since: Seconds,
}

impl Store {
    /// Makes the enrolment with this id, or moves its end. Returns false if its subject is blocked.
    pub fn admit(
        &self,
        id: &str,
        terms: &Invite,
        binding: Option<&Binding>,
        now: Seconds,
        end: Seconds,
    ) -> Result<bool> {
        self.write(|db| {
            if is_blocked(db, terms)? {
                return Ok(false);
            }
            let renew = "UPDATE agents SET expires_at = max(expires_at, ?3)
                WHERE id = ?1 AND revoked_at IS NULL AND ?2 < expires_at";
            if db.execute(renew, params![id, now, end])? == 0 {
                db.execute("DELETE FROM agents WHERE id = ?", [id])?;
                enrol(db, id, terms, binding.map_or(Credential::None, Credential::Bound), now, end)?;
            }
            Ok(true)
        })
    }

    /// Notes the use of an outside issuer's JWT. Returns false if it was used before, unless by this holder.
    pub fn spend(&self, digest: [u8; 32], holder: Option<&str>, now: Seconds, end: Seconds) -> Result<bool> {
        self.write(|db| {
            let query = "SELECT holder FROM spent WHERE digest = ?";
            if let Some(first) =
                db.query_row(query, [digest], |row| row.get::<_, Option<String>>(0)).optional()?
            {
                return Ok(holder.is_some() && first.as_deref() == holder);
            }
            db.execute("DELETE FROM spent WHERE until < ?", [now])?;
            db.execute("INSERT INTO spent VALUES (?, ?, ?)", params![digest, holder, end])?;
            Ok(true)
        })
    }

    pub fn blocks(&self) -> Result<Vec<Block>> {
        select(&self.0.lock(), "SELECT name, issuer, subject, since FROM blocks ORDER BY since", [], |row| {
            let (name, issuer, subject, since) = row.try_into()?;
            Ok(Block { name, subject: Subject { issuer, name: subject }, since })
        })
    }

    /// One name, or all. Returns how many subjects that was.
    pub fn unblock(&self, name: Option<&str>) -> Result<usize> {
        let lifted =
            self.write(|db| Ok(db.execute("DELETE FROM blocks WHERE ?1 IS NULL OR name = ?1", [name])?))?;
        match (name, lifted) {
            (Some(name), 0) => bail!("{name} is not blocked; `breakgate token list` shows who is"),
            _ => Ok(lifted),
        }
    }
}

pub(super) fn is_blocked(db: &Connection, terms: &Invite) -> Result<bool> {
    let Some(Subject { issuer, name }) = &terms.subject else { return Ok(false) };
    Ok(db.prepare("SELECT 1 FROM blocks WHERE issuer = ? AND subject = ?")?.exists([issuer, name])?)
}

/// Blocks the subjects of one name, or every outside one, and revokes them under whatever other names they have.
pub(super) fn block(db: &Connection, name: Option<&str>, now: Seconds) -> Result<()> {
    let block = "INSERT OR IGNORE INTO blocks SELECT issuer, subject, name, ?2 FROM agents
        WHERE issuer IS NOT NULL AND (name = ?1 OR (?1 IS NULL AND parent IS NULL))";
    db.execute(block, params![name, now])?;
    let revoke = "UPDATE agents SET revoked_at = ?
        WHERE revoked_at IS NULL AND (issuer, subject) IN (SELECT issuer, subject FROM blocks)";
    Ok(db.execute(revoke, [now]).map(drop)?)
}

/// Bounds what agents and issuers can add to the state, before one more enrolment on these terms.
pub(super) fn make_room(db: &Connection, terms: &Invite, now: Seconds) -> Result<()> {
    let (issuer, subject) = terms.subject.as_ref().map(|subject| (&subject.issuer, &subject.name)).unzip();
    let of_account = "WITH RECURSIVE
        line(id, parent, issuer, subject) AS (
            VALUES (NULL, ?1, ?2, ?3)
            UNION SELECT agents.id, agents.parent, agents.issuer, agents.subject
                FROM agents JOIN line ON agents.id = line.parent),
        account(id) AS (
            SELECT id FROM line WHERE parent IS NULL
            UNION SELECT agents.id FROM agents JOIN line USING (issuer, subject) WHERE line.parent IS NULL
            UNION SELECT agents.id FROM agents JOIN account ON agents.parent = account.id)
        SELECT id, parent IS ?1, revoked_at IS NOT NULL OR expires_at <= ?4 FROM agents
        WHERE id IN account AND id NOT IN (SELECT id FROM line WHERE id IS NOT NULL) ORDER BY expires_at, rowid";
    let rows: Vec<(String, bool, bool)> =
        select(db, of_account, params![terms.parent, issuer, subject, now], |row| row.try_into())?;
    let (mut going, live): (Vec<_>, Vec<_>) = rows.iter().partition(|(_, _, has_ended)| *has_ended);
    if live.len() >= MOST_ENROLMENTS {
        let full = Refusal::BadRequest(
            "this agent and its relatives have 1024 delegates; wait until some have ended",
        );
        going.push(live.into_iter().find(|(_, is_sibling, _)| *is_sibling).ok_or(full)?);
    }
    for (id, ..) in going {
        db.execute("DELETE FROM agents WHERE id = ?", [id])?;
    }
    let forget = "DELETE FROM agents WHERE issuer IS NOT NULL AND expires_at < ?";
    Ok(db.execute(forget, [now - ENDED_ARE_KEPT]).map(drop)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{home::Home, store::Kind};

    #[test]
    fn a_full_account_loses_the_newcomers_oldest_sibling_and_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(&Home::at(folder.path().into())).unwrap();
        store.0.lock().execute_batch("PRAGMA synchronous = OFF").unwrap();
        let admit = |id: &str, parent: Option<&str>| {
            let subject = Some(Subject { issuer: "i".into(), name: id.into() });
            let terms = Invite {
                parent: parent.map(String::from),
                subject,
                ..Invite::new(id, "viewer", Kind::Exchange)
            };
            store.admit(id, &terms, None, 0, 100)
        };
        for (id, parent) in
            [("root", None), ("stranger", None), ("worker", Some("root")), ("reader", Some("root"))]
        {
            assert!(admit(id, parent).unwrap());
        }
        (0..MOST_ENROLMENTS + 1).for_each(|n| assert!(admit(&n.to_string(), Some("reader")).unwrap()));
        let kept: Vec<_> = store.agents().unwrap().into_iter().map(|agent| agent.id).collect();
        assert_eq!(kept[..5], ["root", "stranger", "worker", "reader", "2"]);
        assert!(admit("more", Some("worker")).unwrap_err().to_string().contains("1024 delegates"));
    }
}
