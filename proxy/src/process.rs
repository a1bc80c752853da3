//! Child processes that get none of the gate's secrets, and end with the gate.

use std::{ffi::OsStr, io, process::Stdio};

use process_wrap::tokio::{ChildWrapper, CommandWrap, KillOnDrop};
use tokio::process::{ChildStderr, ChildStdin, ChildStdout, Command};

/// Dropping it kills the child's whole process group or job.
pub struct Child(Box<dyn ChildWrapper>);

pub struct Pipes {
    pub stdin: ChildStdin,
    pub stdout: ChildStdout,
    pub stderr: ChildStderr,
}

impl Child {
    pub fn start(
        program: impl AsRef<OsStr>,
        secret_variables: &[String],
        prepare: impl Fn(&mut Command),
    ) -> io::Result<(Self, Pipes)> {
        #[cfg(windows)]
        let program = with_extension(program.as_ref(), &prepare);
        let mut command = CommandWrap::with_new(program, |command| {
            // Windows takes a variable's name in any case.
            let ours = std::env::vars_os()
                .map(|(name, _)| name)
                .filter(|name| name.to_ascii_uppercase().as_encoded_bytes().starts_with(b"BREAKGATE_"));
            for name in ours.chain(secret_variables.iter().map(Into::into)) {
                command.env_remove(name);
            }
            prepare(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()));
        });
        command.wrap(KillOnDrop);
        #[cfg(unix)]
        command.wrap(process_wrap::tokio::ProcessGroup::leader());
        #[cfg(target_os = "linux")]
        command.wrap(process_wrap::tokio::PropagateThreadDeath::default());
        #[cfg(windows)]
        command.wrap(process_wrap::tokio::JobObject);
        let mut child = Self(command.spawn()?);
        match (child.0.stdin().take(), child.0.stdout().take(), child.0.stderr().take()) {
            (Some(stdin), Some(stdout), Some(stderr)) => Ok((child, Pipes { stdin, stdout, stderr })),
            _ => Err(io::Error::other("its pipes could not be opened")),
        }
    }

    pub async fn wait(&mut self) -> io::Result<std::process::ExitStatus> {
        self.0.wait().await
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.0.start_kill();
    }
}

/// Finds `npx.cmd` for `npx`, by PATHEXT and the child's PATH; the standard library tries only `.exe`.
/// Given a batch file by its full name, that library quotes the arguments for cmd.exe, so they stay text.
#[cfg(windows)]
fn with_extension(program: &OsStr, prepare: impl Fn(&mut Command)) -> std::path::PathBuf {
    let mut draft = Command::new(program);
    prepare(&mut draft);
    let path = match draft.as_std().get_envs().find(|(name, _)| name.eq_ignore_ascii_case("PATH")) {
        Some((_, own)) => own.map(OsStr::to_owned),
        None => std::env::var_os("PATH"),
    };
    // PATHEXT also lists scripts, such as `.js`, that only a shell can start.
    let can_start = |extension: &OsStr| {
        ["exe", "com", "cmd", "bat"].iter().any(|known| extension.eq_ignore_ascii_case(known))
    };
    let mut found = which::which_in_global(program, path).into_iter().flatten();
    found
        .find(|file| file.is_absolute() && file.extension().is_some_and(can_start))
        .unwrap_or_else(|| program.into())
}
