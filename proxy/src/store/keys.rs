//! The gate's own keys: those that sign tokens, and the certificate authority.

use anyhow::{Context, Result};
use breakgate_certs::Authority;
use rusqlite::{Connection, OptionalExtension, params};

use super::{Store, agents, select};
use crate::{clock::Seconds, identity::LONGEST_TOKEN, secret::random};

impl Store {
    /// The seeds of the keys that verify tokens. The first also signs.
    pub fn signing_seeds(&self) -> Result<Vec<[u8; 32]>> {
        select(&self.0.lock(), "SELECT seed FROM signing_keys ORDER BY retired_at IS NOT NULL", [], |row| {
            row.get(0)
        })
    }

    pub fn sealing_key(&self) -> Result<[u8; 32]> {
        Ok(self.0.lock().query_row("SELECT key FROM sealing_key", [], |row| row.get(0))?)
    }

    /// Starts signing with a new key. The old ones verify until their tokens have run out, if `keep_old`.
    pub fn rotate_signing_key(&self, keep_old: bool, now: Seconds) -> Result<()> {
        self.write(|db| {
            db.execute("UPDATE signing_keys SET retired_at = ? WHERE retired_at IS NULL", [now])?;
            db.execute(
                "DELETE FROM signing_keys WHERE NOT ? OR retired_at < ?",
                params![keep_old, now - LONGEST_TOKEN],
            )?;
            if !keep_old {
                agents::end_keys_from_bearers(db, None, now)?;
            }
            add_signing_key(db)
        })
    }

    /// Forgets the keys whose tokens have all run out. Returns whether there were any.
    pub fn drop_spent_signing_keys(&self, now: Seconds) -> Result<bool> {
        self.write(|db| {
            Ok(db.execute("DELETE FROM signing_keys WHERE retired_at < ?", [now - LONGEST_TOKEN])? > 0)
        })
    }

    /// The authority as it stands, made now if this is the first use.
    pub fn authority(&self) -> Result<Authority> {
        self.write(|db| match load_authority(db)? {
            Some((key, names, certificate)) => Authority::load(&key, &names, certificate).context(
                "the authority in gate/state.db is damaged. Restore that file from a backup, or end every \
                 enrolment and make a new authority with: breakgate keys reset",
            ),
            None => issue_authority(db, &Authority::new_key()?, &[]),
        })
    }

    /// Makes the authority's certificate cover these names. Returns whether an earlier one was replaced.
    pub fn set_authority_names(&self, names: &[String]) -> Result<bool> {
        self.write(|db| match load_authority(db)? {
            Some((_, covered, _)) if covered == Authority::all_names(names) => Ok(false),
            Some((key, ..)) => issue_authority(db, &key, names).map(|_| true),
            None => issue_authority(db, &Authority::new_key()?, names).map(|_| false),
        })
    }

    /// Gives the gate a new identity, and ends every enrolment made with the old one.
    pub fn reset_keys(&self, now: Seconds) -> Result<(usize, usize)> {
        self.write(|db| {
            let names = load_authority(db)?.map(|(_, names, _)| names).unwrap_or_default();
            issue_authority(db, &Authority::new_key()?, &names)?;
            db.execute("DELETE FROM signing_keys", [])?;
            add_signing_key(db)?;
            set_sealing_key(db)?;
            agents::revoke(db, None, now)
        })
    }
}

pub(super) fn add_signing_key(db: &Connection) -> Result<()> {
    db.execute("INSERT INTO signing_keys (seed) VALUES (?)", [random::<32>()])?;
    Ok(())
}

pub(super) fn set_sealing_key(db: &Connection) -> Result<()> {
    db.execute("INSERT OR REPLACE INTO sealing_key VALUES (1, ?)", [random::<32>()])?;
    Ok(())
}

/// The key, the names and the certificate.
type StoredAuthority = (Vec<u8>, Vec<String>, String);

fn load_authority(db: &Connection) -> Result<Option<StoredAuthority>> {
    let read = |row: &rusqlite::Row<'_>| {
        let names = row.get::<_, String>(1)?.split(' ').map(String::from).collect();
        Ok((row.get(0)?, names, row.get(2)?))
    };
    Ok(db.query_row("SELECT private_key, names, certificate FROM authority", [], read).optional()?)
}

fn issue_authority(db: &Connection, key: &[u8], names: &[String]) -> Result<Authority> {
    let authority = Authority::issue(key, names)?;
    let row = params![key, Authority::all_names(names).join(" "), authority.certificate_pem()];
    db.execute("INSERT OR REPLACE INTO authority VALUES (1, ?, ?, ?)", row)?;
    Ok(authority)
}
