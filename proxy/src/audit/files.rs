//! The log's files, and reading them in order while the gate writes and rotates them.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Seek, SeekFrom},
    path::{Path, PathBuf},
};

/// Holds dozens of the longest records.
pub const TAIL: u64 = 1 << 20;

pub fn current(folder: &Path) -> PathBuf {
    folder.join("audit.jsonl")
}

/// A full file is named for its last record, so names sort in order and are never used twice.
pub fn finished(folder: &Path, last_seq: u64) -> PathBuf {
    folder.join(format!("audit-{last_seq:012}.jsonl"))
}

/// The numbers of the full files, oldest first.
pub fn finished_numbers(folder: &Path) -> io::Result<Vec<u64>> {
    let number = |entry: fs::DirEntry| {
        let number =
            entry.file_name().to_str()?.strip_prefix("audit-")?.strip_suffix(".jsonl")?.parse().ok()?;
        (entry.path() == finished(folder, number)).then_some(number)
    };
    let mut numbers: Vec<_> = fs::read_dir(folder)?.flatten().filter_map(number).collect();
    numbers.sort_unstable();
    Ok(numbers)
}

pub struct Lines {
    folder: PathBuf,
    /// The last full file that has been read to its end.
    done: u64,
    offset: u64,
    /// With its number, if it is full.
    open: Option<(BufReader<File>, Option<u64>)>,
    pub path: PathBuf,
    pub line_number: u64,
    /// The log ends in a line that is being written, or that a crash cut short.
    pub ends_unfinished: bool,
}

impl Lines {
    pub fn all(folder: PathBuf) -> Self {
        let path = current(&folder);
        Self { folder, done: 0, offset: 0, open: None, path, line_number: 0, ends_unfinished: false }
    }

    /// Starts near the end, perhaps in the middle of a line.
    pub fn recent(folder: PathBuf) -> io::Result<Self> {
        let done = finished_numbers(&folder)?.pop().unwrap_or(0);
        let offset = fs::metadata(current(&folder)).map_or(0, |about| about.len().saturating_sub(TAIL));
        Ok(Self { done, offset, ..Self::all(folder) })
    }

    /// Of all the log's files, in bytes.
    pub fn total_size(&self) -> u64 {
        let full =
            finished_numbers(&self.folder).into_iter().flatten().map(|number| finished(&self.folder, number));
        full.chain([current(&self.folder)]).filter_map(|path| Some(path.metadata().ok()?.len())).sum()
    }

    fn next_full(&self) -> io::Result<Option<u64>> {
        Ok(finished_numbers(&self.folder)?.into_iter().find(|number| *number > self.done))
    }

    fn reopen(&mut self) -> io::Result<()> {
        // Opened before the folder is listed, so that a rotation in between is seen.
        let newest = File::open(current(&self.folder));
        let number = self.next_full()?;
        self.path = number.map_or_else(|| current(&self.folder), |number| finished(&self.folder, number));
        let mut file = match if number.is_some() { File::open(&self.path) } else { newest } {
            Err(error) if error.kind() == io::ErrorKind::NotFound && number.is_none() => return Ok(()),
            file => file?,
        };
        file.seek(SeekFrom::Start(self.offset))?;
        self.open = Some((BufReader::with_capacity(64 << 10, file), number));
        Ok(())
    }

    /// `None` once it has caught up. It can be called again later.
    pub fn next_line(&mut self) -> io::Result<Option<Vec<u8>>> {
        loop {
            if self.open.is_none() {
                self.reopen()?;
            }
            let Some((file, number)) = &mut self.open else { return Ok(None) };
            let (mut line, number) = (Vec::new(), *number);
            let length = file.read_until(b'\n', &mut line)?;
            if line.ends_with(b"\n") || (length > 0 && number.is_some()) {
                (self.offset, self.line_number) = (self.offset + length as u64, self.line_number + 1);
                return Ok(Some(line));
            }
            (self.open, self.ends_unfinished) = (None, length > 0);
            match number {
                Some(number) => (self.done, self.offset, self.line_number) = (number, 0, 0),
                None => return Ok(None),
            }
        }
    }
}
