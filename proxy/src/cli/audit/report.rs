//! `audit report`.

use std::{
    collections::HashMap,
    io::{self, BufWriter, Write},
    path::Path,
};

use anyhow::{Context, Result, anyhow, ensure};
use askama::Template;

use super::{Filter, Verify, next_entry};
use crate::{
    audit::{Entry, Head, Lines},
    cli::output::say,
    clock,
    home::{Home, create_private},
    text::printable,
};

#[derive(Template)]
#[template(path = "report.html")]
struct Report {
    subject: String,
    made: String,
    chain: Result<Head, String>,
    rows: Vec<Row>,
}

struct Row {
    entry: Entry,
    /// What came of it: the operator's answer, or the result.
    sequels: Vec<String>,
}

impl Report {
    /// The template escapes HTML. This also defuses what reorders or hides text.
    fn text(&self, text: &str) -> String {
        printable(text)
    }

    fn maybe(&self, text: Option<&str>) -> String {
        printable(text.unwrap_or_default())
    }

    fn count(&self, decision: &str) -> usize {
        let is_counted =
            |row: &&Row| row.entry.event == "call" && row.entry.decision.as_deref() == Some(decision);
        self.rows.iter().filter(is_counted).count()
    }
}

pub fn report(home: &Home, filter: &Filter, output: &Path) -> Result<()> {
    let (mut log, mut rows, mut places) = (Lines::all(home.gate_dir()?), Vec::<Row>::new(), HashMap::new());
    while let Some((entry, _)) = next_entry(&mut log)? {
        match entry.call.map(|call| places.get(&call).copied()) {
            Some(Some(place)) => {
                let row: &mut Row = &mut rows[place];
                row.sequels.extend(entry.ending().or(entry.reason));
            }
            None if filter.admits(&entry) => {
                places.insert(entry.seq, rows.len());
                rows.push(Row { entry, sequels: Vec::new() });
            }
            _ => {}
        }
    }
    ensure!(!rows.is_empty(), "no record fits; `breakgate audit show` lists them all");
    let Filter { agent, tool, decision, class, since } = filter;
    let named =
        [("agent", agent), ("tool", tool), ("decision", decision), ("class", class), ("since", since)];
    let parts: Vec<_> =
        named.iter().filter_map(|(name, value)| Some(format!("{name} {}", value.as_ref()?))).collect();
    let page = Report {
        subject: if parts.is_empty() { "all agents".into() } else { parts.join(", ") },
        made: clock::date(clock::now()),
        chain: Verify::default().run(home).map_err(|error| format!("{error:#}")),
        rows,
    };
    let write = || -> io::Result<()> {
        let mut file = BufWriter::new(create_private(output)?);
        page.write_into(&mut file)?;
        file.flush()
    };
    write().with_context(|| format!("{} can't be written; name a new file", output.display()))?;
    say(&format!("Wrote {} records to {}.", page.rows.len(), output.display()));
    page.chain.map(drop).map_err(|cause| anyhow!("the log does not verify, and the report says so: {cause}"))
}
