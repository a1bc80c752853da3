//! The gate's state, in one SQLite file that the gate and the operator's commands share.

mod agents;
mod grants;
mod keys;
mod operator;
mod pins;
mod subjects;
mod terms;

use std::{path::Path, time::Duration};

pub use agents::INVITE_LIFETIME;
use anyhow::{Context, Result, bail, ensure};
pub use grants::{Exchanged, Grant, RefreshToken, Refreshed, SignedIn, Terms};
pub use operator::Act;
use parking_lot::Mutex;
pub use pins::Pin;
use rusqlite::{Connection, OptionalExtension, Transaction, TransactionBehavior};
use serde::{Serialize, de::DeserializeOwned};
pub use subjects::Block;
pub use terms::{Agent, ITSELF, Invite, Kind, Subject, WARNING_PERIOD, usual_lifetime};

use crate::home::Home;

/// The file's `user_version` counts how many of these it has had. Add to the end only.
const MIGRATIONS: [&str; 1] = [include_str!("schema-1.sql")];

pub struct Store(Mutex<Connection>);

impl Store {
    pub fn open(home: &Home) -> Result<Self> {
        let folder = home.gate_dir()?;
        let path = folder.join("state.db");
        if !path.try_exists()? {
            // Made whole under another name, so that an empty file can only mean damage.
            let draft = tempfile::NamedTempFile::new_in(&folder)?.into_temp_path();
            Self::connect(&draft, 0)?;
            if let Err(lost) = draft.persist_noclobber(&path) {
                ensure!(path.exists(), "{} can't be created: {}", path.display(), lost.error);
            }
        }
        Self::connect(&path, 1).with_context(|| {
            format!(
                "the state file {} can't be used. It was left as it is: restore it from a backup, or move it \
                 away to start over with no agents",
                path.display()
            )
        })
    }

    fn connect(path: &Path, least_version: usize) -> Result<Self> {
        let connection = Connection::open(path)?;
        connection.busy_timeout(Duration::from_secs(10))?;
        // No write-ahead log, so that a copy of the one file is the whole state.
        connection.execute_batch(
            "PRAGMA synchronous = EXTRA; PRAGMA secure_delete = ON; PRAGMA foreign_keys = ON;",
        )?;
        // Unlike the quick check, this compares rows with their indexes, which hold a copy of each signing key.
        let health: String = connection.query_row("PRAGMA integrity_check(1)", [], |row| row.get(0))?;
        ensure!(health == "ok", "it is damaged: {health}");
        let store = Self(Mutex::new(connection));
        store.write(|db| {
            let version = db.query_row("PRAGMA user_version", [], |row| row.get::<_, u32>(0))? as usize;
            ensure!(version >= least_version, "it is empty or damaged");
            // SQLite reads what a last page lacks as zeros.
            let page_size: u32 = db.query_row("PRAGMA page_size", [], |row| row.get(0))?;
            ensure!(path.metadata()?.len().is_multiple_of(page_size.into()), "it is cut short");
            let Some(missing) = MIGRATIONS.get(version..) else { bail!("a newer breakgate wrote it") };
            if !missing.is_empty() {
                missing.iter().try_for_each(|migration| db.execute_batch(migration))?;
                db.pragma_update(None, "user_version", MIGRATIONS.len() as u32)?;
            }
            if version == 0 {
                keys::add_signing_key(db)?;
                keys::set_sealing_key(db)?;
            }
            Ok(())
        })?;
        Ok(store)
    }

    /// Runs `change` as one transaction, which is on disk when this returns.
    fn write<T>(&self, change: impl FnOnce(&Transaction<'_>) -> Result<T>) -> Result<T> {
        let mut connection = self.0.lock();
        let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let outcome = change(&transaction)?;
        transaction.commit()?;
        Ok(outcome)
    }

    /// A number that changes when this process has written.
    pub fn own_changes(&self) -> u64 {
        self.0.lock().total_changes()
    }

    /// A number that changes when another process has written.
    pub fn outside_version(&self) -> Result<i64> {
        Ok(self.0.lock().query_row("PRAGMA data_version", [], |row| row.get(0))?)
    }

    pub fn setting<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let query = "SELECT value FROM settings WHERE name = ?";
        let value: Option<String> = self.0.lock().query_row(query, [name], |row| row.get(0)).optional()?;
        Ok(value.map(|value| serde_json::from_str(&value)).transpose()?)
    }

    pub fn set_setting(&self, name: &str, value: &impl Serialize) -> Result<()> {
        let value = serde_json::to_string(value)?;
        let upsert =
            "INSERT INTO settings VALUES (?1, ?2) ON CONFLICT DO UPDATE SET value = ?2 WHERE value != ?2";
        self.write(|db| Ok(db.execute(upsert, [name, &value]).map(drop)?))
    }
}

fn select<T>(
    db: &Connection,
    query: &str,
    parameters: impl rusqlite::Params,
    read: impl FnMut(&rusqlite::Row<'_>) -> rusqlite::Result<T>,
) -> Result<Vec<T>> {
    Ok(db.prepare(query)?.query_map(parameters, read)?.collect::<Result<_, _>>()?)
}
