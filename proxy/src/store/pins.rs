//! Tool definitions as they were first seen.

use anyhow::{Result, ensure};

use super::{Store, select};

/// Of one upstream, over all the lists that it has ever given.
const MOST_TOOLS: u32 = 4096;
const MOST_BYTES: u32 = 32 << 20;

pub struct Pin {
    pub upstream: String,
    pub tool: String,
    pub seen_order: i64,
    pub definition: String,
    /// The definition that was last seen, if it is another.
    pub changed_to: Option<String>,
}

impl Store {
    /// Pins the tools that are new, and notes those that differ from their pins. Where instances share their
    /// pins, one that agrees says nothing about another that does not.
    pub fn record_tools<'a>(
        &self,
        upstream: &str,
        is_shared: bool,
        tools: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<()> {
        let record = "INSERT INTO pins (upstream, tool, definition) VALUES (?1, ?2, ?3)
            ON CONFLICT DO UPDATE SET changed_to = nullif(?3, definition)
            WHERE changed_to IS NOT nullif(?3, definition) AND NOT (?4 AND ?3 = definition)";
        let fits = "SELECT count(*) <= ? AND total(length(definition)) + total(length(changed_to)) <= ?
            FROM pins WHERE upstream = ?";
        self.write(|db| {
            let mut record = db.prepare(record)?;
            for (tool, definition) in tools {
                record.execute(rusqlite::params![upstream, tool, definition, is_shared])?;
            }
            let limits = rusqlite::params![MOST_TOOLS, MOST_BYTES, upstream];
            ensure!(
                db.query_row(fits, limits, |row| row.get::<_, bool>(0))?,
                "it has listed over {MOST_TOOLS} tools, or {} MiB of them, in all; give it another name in \
                 the config to start over",
                MOST_BYTES >> 20
            );
            Ok(())
        })
    }

    /// The pins of one upstream, or of all.
    pub fn pins(&self, upstream: Option<&str>) -> Result<Vec<Pin>> {
        let query = "SELECT upstream, tool, seen_order, definition, changed_to FROM pins
                     WHERE ?1 IS NULL OR upstream = ?1 ORDER BY seen_order";
        select(&self.0.lock(), query, [upstream], |row| {
            let (upstream, tool, seen_order, definition, changed_to) = row.try_into()?;
            Ok(Pin { upstream, tool, seen_order, definition, changed_to })
        })
    }

    /// Accepts the definition that the operator was shown, and not one that has come since. If it is a VM's, and
    /// another still has the old one, the old one keeps the tool's name.
    pub fn accept_change(&self, shown: &Pin, is_gate: bool) -> Result<()> {
        let accept = "UPDATE pins SET definition = ?2, changed_to = nullif(changed_to, ?2),
                seen_order = iif(?3 AND (SELECT count(*) FROM pins WHERE definition = ?4) > 1,
                    (SELECT max(seen_order) + 1 FROM pins), seen_order)
            WHERE seen_order = ?1";
        let row = rusqlite::params![shown.seen_order, shown.changed_to, is_gate, shown.definition];
        self.write(|db| Ok(db.execute(accept, row).map(drop)?))
    }
}
