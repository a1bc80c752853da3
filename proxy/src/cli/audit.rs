//! `audit`.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    io::{self, BufRead, BufReader, BufWriter, IsTerminal, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use askama::Template;
use serde_json::json;

use super::{
    output::{Output, note, say},
    progress::Progress,
};
use crate::{
    audit::{Entry, Head, Lines},
    clock::{self, Seconds},
    home::{Home, create_private},
    text::printable,
};

const UNFINISHED: &str = "The last line is unfinished: it is being written, or a crash cut it short.";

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

#[derive(Default, clap::Args)]
pub struct Verify {
    /// Copies of the log, oldest first [default: this gate's log]
    files: Vec<PathBuf>,
    /// A head that was printed before and kept elsewhere. The log must still have it
    #[arg(long, value_name = "HEAD")]
    head: Option<Head>,
    /// The head of older files that were moved away
    #[arg(long, value_name = "HEAD")]
    after: Option<Head>,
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

impl Verify {
    pub fn run(&self, home: &Home) -> Result<Head> {
        let start = self.after.unwrap_or(Head::START);
        let (mut head, mut has_kept) = (start, self.head.is_none_or(|kept| kept == start));
        let sizes = self.files.iter().filter_map(|path| Some(path.metadata().ok()?.len()));
        let mut progress = Progress::over(if self.files.is_empty() {
            Lines::all(home.gate_dir()?).total_size()
        } else {
            sizes.sum()
        });
        let mut check = |line: &[u8], path: &Path, number: u64| {
            progress.add(line.len());
            let place = || format!("{}:{number}", path.display());
            head.check(line).map_err(|cause| match head == Head::START && cause.contains("removed") {
                true => anyhow!(
                    "{}: {cause}. If older files were moved away, give their head with --after",
                    place()
                ),
                false => anyhow!("{}: {cause}", place()),
            })?;
            if let Some(kept) = self.head.filter(|kept| kept.seq == head.seq) {
                ensure!(
                    kept == head,
                    "{}: this is not the record that the head was taken from, so the log was rewritten",
                    place()
                );
                has_kept = true;
            }
            Ok(())
        };
        for path in &self.files {
            let file = File::open(path).with_context(|| format!("{} can't be read", path.display()))?;
            let (mut file, mut line) = (BufReader::new(file), Vec::new());
            for number in 1.. {
                line.clear();
                if file.read_until(b'\n', &mut line)? == 0 {
                    break;
                }
                if !line.ends_with(b"\n") && Head::claimed_by(&line).is_none() && number > 1 {
                    note(UNFINISHED);
                    break;
                }
                check(line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line), path, number)?;
            }
        }
        if self.files.is_empty() {
            let mut log = Lines::all(home.gate_dir()?);
            while let Some(line) = log.next_line()? {
                check(&line, &log.path, log.line_number)?;
            }
            if log.ends_unfinished {
                note(UNFINISHED);
            }
        }
        match self.head {
            Some(kept) if !has_kept => bail!(
                "the log runs from record {} to {}, and lacks record {} of that head",
                start.seq + 1,
                head.seq,
                kept.seq
            ),
            _ if head == start => bail!("there are no records to verify"),
            _ => Ok(head),
        }
    }
}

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

fn report(home: &Home, filter: &Filter, output: &Path) -> Result<()> {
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
