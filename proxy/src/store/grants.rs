//! Sign-ins with a browser: their codes and refresh tokens, each stored only as a hash.

use anyhow::Result;
use aws_lc_rs::hmac;
use rusqlite::{Connection, OptionalExtension, params};
use serde::{Deserialize, Serialize};

use super::{
    Agent, Invite, Kind, Store,
    agents::{self, Credential},
    subjects, usual_lifetime,
};
use crate::{
    clock::{MINUTE, Seconds},
    identity::{Binding, Code},
    oauth::Client,
    secret::{base64, from_base64, random, random_id, sha256},
};

const CODE_LIFETIME: Seconds = 5 * MINUTE;

/// What a code is bound to.
#[derive(Serialize, Deserialize)]
pub struct Terms {
    pub client_id: String,
    /// As it was at the sign-in, so that a refresh needs no document.
    pub client: Client,
    pub redirect_uri: String,
    pub challenge: String,
    /// The `dpop_jkt` of the request.
    pub wanted_key: Option<String>,
    pub scope: String,
    /// The one upstream whose path the tokens are for.
    pub upstream: Option<String>,
}

pub struct Grant {
    pub agent: String,
    pub terms: Terms,
    pub needs_dpop: bool,
    pub binding: Option<Binding>,
}

/// The family is the same for all of a grant's tokens. It tells an old token from a guess, so that only
/// someone who once held a token can end the grant by reusing one.
#[derive(Clone)]
pub struct RefreshToken {
    family: [u8; 16],
    secret: [u8; 32],
}

impl RefreshToken {
    pub fn parse(text: &str) -> Option<Self> {
        let bytes = from_base64(text)?;
        let (family, secret) = bytes.split_first_chunk()?;
        Some(Self { family: *family, secret: secret.try_into().ok()? })
    }

    pub fn reveal(&self) -> String {
        base64([&self.family[..], &self.secret].concat())
    }

    /// It takes both this token and the stored salt, so neither a thief nor the database alone has it.
    fn successor(&self, salt: &[u8]) -> Self {
        let mut secret = [0; 32];
        secret.copy_from_slice(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &self.secret), salt).as_ref());
        Self { family: self.family, secret }
    }
}

pub enum SignedIn {
    Now(Box<Agent>),
    /// The same form was sent before, and its code is still unused.
    Already,
    InviteIsForJoin,
    NoSuchInvite,
}

pub enum Exchanged {
    First(RefreshToken),
    /// The grant has been revoked for it.
    Again,
    TooLate,
}

pub enum Refreshed {
    Rotated(RefreshToken),
    /// The previous token, within the grace period, while its successor is unused.
    Repeated(RefreshToken),
    /// An older token of a grant that is bound to a key, which a thief could not have presented.
    Stale,
    /// An older token of a Bearer grant. The grant has been revoked for it.
    Stolen,
}

impl Store {
    /// Uses a browser invite up. The enrolment lasts only as long as its code, until that is exchanged.
    pub fn sign_in(&self, invite: &Code, code: &str, terms: &Terms, now: Seconds) -> Result<SignedIn> {
        self.write(|db| {
            let Some(invite) = agents::take_invite(db, invite, Kind::Browser, now)? else {
                let exists = |query, hash: [u8; 32]| db.prepare(query)?.exists([hash]);
                return Ok(match () {
                    () if exists(
                        "SELECT 1 FROM grants WHERE code_hash = ? AND family_hash IS NULL",
                        sha256(code),
                    )? =>
                    {
                        SignedIn::Already
                    }
                    () if exists(
                        "SELECT 1 FROM invites WHERE code_hash = ? AND kind = 'key'",
                        invite.hash(),
                    )? =>
                    {
                        SignedIn::InviteIsForJoin
                    }
                    () => SignedIn::NoSuchInvite,
                });
            };
            Ok(SignedIn::Now(Box::new(begin(db, &invite, code, terms, now)?)))
        })
    }

    /// The same for someone whom an identity provider vouches for. `None` if they are blocked.
    pub fn sign_in_as(
        &self,
        person: &Invite,
        code: &str,
        terms: &Terms,
        now: Seconds,
    ) -> Result<Option<Agent>> {
        self.write(|db| {
            (!subjects::is_blocked(db, person)?).then(|| begin(db, person, code, terms, now)).transpose()
        })
    }

    pub fn grant_by_code(&self, code: &str) -> Result<Option<Grant>> {
        grant_where(&self.0.lock(), "code_hash", sha256(code))
    }

    pub fn grant_by_refresh_token(&self, token: &RefreshToken) -> Result<Option<Grant>> {
        grant_where(&self.0.lock(), "family_hash", sha256(token.family))
    }

    pub fn grant_of(&self, agent: &str) -> Result<Option<Grant>> {
        grant_where(&self.0.lock(), "agent", agent)
    }

    /// Starts the enrolment proper, bound to what the client proved.
    pub fn exchange_code(&self, agent: &str, binding: Option<&Binding>, now: Seconds) -> Result<Exchanged> {
        self.write(|db| {
            let state = "SELECT family_hash IS NOT NULL, code_until, revoked_at IS NOT NULL, lifetime
                         FROM grants JOIN agents ON id = agent WHERE agent = ?";
            let (was_used, until, is_revoked, lifetime): (bool, Seconds, bool, Seconds) =
                db.query_row(state, [agent], |row| row.try_into())?;
            if was_used {
                agents::end(db, agent, now)?;
                return Ok(Exchanged::Again);
            }
            if is_revoked || !(until - 2 * CODE_LIFETIME..until).contains(&now) {
                return Ok(Exchanged::TooLate);
            }
            let token = RefreshToken { family: random(), secret: random() };
            let hashes = params![sha256(token.family), sha256(token.secret), agent];
            db.execute("UPDATE grants SET family_hash = ?, current_hash = ? WHERE agent = ?", hashes)?;
            let lifetime = if lifetime > 0 { lifetime } else { usual_lifetime(binding.is_some()) };
            db.execute(
                "UPDATE agents SET binding = ?, lifetime = ?, expires_at = ? WHERE id = ?",
                params![binding, lifetime, now + lifetime, agent],
            )?;
            Ok(Exchanged::First(token))
        })
    }

    pub fn refresh(&self, token: &RefreshToken, grace: Seconds, now: Seconds) -> Result<Refreshed> {
        self.write(|db| {
            let state = "SELECT agent, binding IS NOT NULL, current_hash = ?2, salt, rotated_at
                         FROM grants JOIN agents ON id = agent WHERE family_hash = ?1";
            let (agent, is_bound, is_current, salt, rotated_at): (
                String,
                bool,
                bool,
                Option<[u8; 16]>,
                Option<Seconds>,
            ) = db.query_row(state, [sha256(token.family), sha256(token.secret)], |row| row.try_into())?;
            if is_current {
                let salt = random::<16>();
                let next = token.successor(&salt);
                let rotate = "UPDATE grants SET current_hash = ?, salt = ?, rotated_at = ? WHERE agent = ?";
                db.execute(rotate, params![sha256(next.secret), salt, now, agent])?;
                return Ok(Refreshed::Rotated(next));
            }
            // It is the previous token exactly if its successor is the current one.
            let next = salt
                .filter(|_| rotated_at.is_some_and(|at| (now - at).abs() < grace))
                .map(|salt| token.successor(&salt));
            let mut is_newest = db.prepare("SELECT 1 FROM grants WHERE agent = ? AND current_hash = ?")?;
            match next {
                Some(next) if is_newest.exists(params![agent, sha256(next.secret)])? => {
                    Ok(Refreshed::Repeated(next))
                }
                _ if is_bound => Ok(Refreshed::Stale),
                _ => agents::end(db, &agent, now).map(|()| Refreshed::Stolen),
            }
        })
    }
}

fn begin(db: &Connection, invite: &Invite, code: &str, terms: &Terms, now: Seconds) -> Result<Agent> {
    let until = now + CODE_LIFETIME;
    let agent = agents::enrol(db, &random_id(), invite, Credential::None, now, until)?;
    let row = params![agent.id, serde_json::to_string(terms)?, invite.needs_dpop, sha256(code), until];
    db.execute(
        "INSERT INTO grants (agent, terms, needs_dpop, code_hash, code_until) VALUES (?, ?, ?, ?, ?)",
        row,
    )?;
    Ok(agent)
}

fn grant_where(db: &Connection, column: &'static str, value: impl rusqlite::ToSql) -> Result<Option<Grant>> {
    let query = format!(
        "SELECT agent, terms, needs_dpop, binding FROM grants JOIN agents ON id = agent WHERE {column} = ?"
    );
    let row: Option<(String, String, bool, Option<Binding>)> =
        db.query_row(&query, [value], |row| row.try_into()).optional()?;
    row.map(|(agent, terms, needs_dpop, binding)| {
        Ok(Grant { agent, terms: serde_json::from_str(&terms)?, needs_dpop, binding })
    })
    .transpose()
}
