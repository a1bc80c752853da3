//! `completions`.

use std::io::Write;

use clap::CommandFactory;
use clap_complete::Shell;

#[derive(clap::Args)]
pub struct Completions {
    shell: Shell,
}

impl Completions {
    pub fn run(self) {
        // The generator panics if its reader has had enough, so it writes to memory.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut super::Cli::command(), "breakgate", &mut script);
        let _ = std::io::stdout().write_all(&script);
    }
}
