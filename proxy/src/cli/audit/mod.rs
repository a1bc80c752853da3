//! `audit`.

mod report;
mod verify;

use std::{
    collections::HashSet,
    io::{self, BufWriter, IsTerminal, Write},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result};
use report::report;
use serde_json::json;
use verify::Verify;

use super::{
    output::{Output, note},
    progress::Progress,
};
use crate::{
    audit::{Entry, Lines},
    clock::{self, Seconds},
    home::Home,
    text::printable,
};

#[derive(clap::Subcommand)]
pub enum Audit {
    /// Print the records, oldest first; with --json, one a line
    Show {
        #[command(flatten)]
        filter: Filter,
        /// Keep printing records as they come
        #[arg(long, short)]
        follow: bool,
    },
    /// Check that no record was edited, removed or moved, and print the head to keep elsewhere
    Verify(Verify),
    /// Write a timeline as one HTML file that needs nothing else
    Report {
        #[command(flatten)]
        filter: Filter,
        /// It must not exist yet
        #[arg(long, short, value_name = "FILE")]
        output: PathBuf,
    },
}

#[derive(clap::Args)]
pub struct Filter {
    /// With its delegates
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    #[arg(long, value_name = "NAME")]
    tool: Option<String>,
    #[arg(long, value_parser = ["allow", "deny", "ask"])]
    decision: Option<String>,
    #[arg(long, value_parser = ["read", "annotate", "control", "mutate", "host", "unknown"])]
    class: Option<String>,
    /// A span such as 2h, or a UTC time such as 2027-01-02T15:00:00Z
    #[arg(long, value_name = "WHEN", value_parser = parse_since)]
    since: Option<String>,
}

/// As the start of a record's time, so that text compares as time does.
fn parse_since(text: &str) -> Result<String, String> {
    let time: Seconds = match humantime::parse_rfc3339_weak(text) {
        Ok(time) => clock::from_system(time),
        Err(_) => {
            clock::now()
                - clock::parse_span(text).map_err(|_| "write it as 2h, or as 2027-01-02T15:00:00Z")?
        }
    };
    Ok(clock::date(time).trim_end_matches('Z').to_owned())
}

impl Filter {
    fn admits(&self, entry: &Entry) -> bool {
        let pairs =
            [(&self.tool, &entry.tool), (&self.decision, &entry.decision), (&self.class, &entry.class)];
        let is_in_family = |wanted: &String| {
            entry
                .agent
                .as_ref()
                .and_then(|name| name.strip_prefix(wanted))
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        self.agent.as_ref().is_none_or(is_in_family)
            && pairs.iter().all(|(wanted, actual)| wanted.is_none() || wanted == actual)
            && self.since.as_ref().is_none_or(|since| entry.time >= *since)
    }
}

fn next_entry(log: &mut Lines) -> Result<Option<(Entry, Vec<u8>)>> {
    while let Some(line) = log.next_line().with_context(|| format!("{} can't be read", log.path.display()))? {
        match Entry::parse(&line) {
            Some(entry) => return Ok(Some((entry, line))),
            None => note(&format!("{}:{}: this line is not a record", log.path.display(), log.line_number)),
        }
    }
    Ok(None)
}

impl Audit {
    pub fn run(self, home: &Home, out: Output) -> Result<()> {
        match self {
            Audit::Show { filter, follow } => show(home, &filter, follow, out),
            Audit::Report { filter, output } => report(home, &filter, &output),
            Audit::Verify(verify) => {
                let head = verify.run(home)?;
                let advice = match verify.head {
                    Some(kept) => format!("Records up to {} are as they were when you kept that head.", kept.seq),
                    None => "Whoever controls this machine could have rewritten it whole. Keep this head elsewhere, and \
                             pass it later with --head."
                        .into(),
                };
                out.either(
                    &json!({"head": head.to_string()}),
                    &format!("The chain holds, up to {head}\n{advice}"),
                );
                Ok(())
            }
        }
    }
}

fn show(home: &Home, filter: &Filter, follow: bool, out: Output) -> Result<()> {
    let (mut log, mut stdout) = (Lines::all(home.gate_dir()?), BufWriter::new(io::stdout().lock()));
    // On a terminal the records themselves show the progress.
    let mut progress =
        Progress::over(if follow || io::stdout().is_terminal() { 0 } else { log.total_size() });
    // Calls that were shown, and whose answer or result is still to come.
    let mut open = HashSet::new();
    loop {
        while let Some((entry, line)) = next_entry(&mut log)? {
            progress.add(line.len());
            if entry.call.is_some_and(|call| open.remove(&call)) || filter.admits(&entry) {
                if entry.event == "call" && entry.decision.as_deref() != Some("deny") {
                    open.insert(entry.seq);
                }
                let text = if out.json { String::from_utf8_lossy(&line).into_owned() } else { entry.words() };
                if writeln!(stdout, "{}", printable(text.trim_end())).is_err() {
                    return Ok(());
                }
            }
        }
        if !follow || stdout.flush().is_err() {
            if !log.path.exists() {
                note("No gate has run on this state yet, so there are no records.");
            }
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(200));
    }
}
