//! A progress bar for reading a long log. It is drawn only on a terminal, and gone when the work is.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Less than this is read too quickly to be worth a bar.
const STEP: u64 = 4 << 20;

pub struct Progress {
    bar: ProgressBar,
    unshown: u64,
}

impl Progress {
    pub fn over(bytes: u64) -> Self {
        let style = ProgressStyle::with_template("Reading the log {wide_bar} {percent}%")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = if bytes > STEP { ProgressBar::new(bytes) } else { ProgressBar::hidden() };
        Self { bar: bar.with_style(style).with_finish(ProgressFinish::AndClear), unshown: 0 }
    }

    pub fn add(&mut self, bytes: usize) {
        self.unshown += bytes as u64;
        if self.unshown >= STEP {
            self.bar.inc(std::mem::take(&mut self.unshown));
        }
    }
}
