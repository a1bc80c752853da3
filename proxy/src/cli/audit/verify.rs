//! `audit verify`.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::{
    audit::{Head, Lines},
    cli::{output::note, progress::Progress},
    home::Home,
};

const UNFINISHED: &str = "The last line is unfinished: it is being written, or a crash cut it short.";

#[derive(Default, clap::Args)]
pub struct Verify {
    /// Copies of the log, oldest first [default: this gate's log]
    files: Vec<PathBuf>,
    /// A head that was printed before and kept elsewhere. The log must still have it
    #[arg(long, value_name = "HEAD")]
    pub head: Option<Head>,
    /// The head of older files that were moved away
    #[arg(long, value_name = "HEAD")]
    after: Option<Head>,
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
