//! The folder that holds all state, and files in it that only their owner can read.

#[cfg(windows)]
mod windows;

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
#[cfg(windows)]
pub use windows::private_pipe;

#[derive(Clone, PartialEq)]
pub struct Home(PathBuf);

impl Home {
    pub const VARIABLE: &str = "BREAKGATE_HOME";

    pub fn locate() -> Result<Self> {
        let path = match std::env::var_os(Self::VARIABLE).filter(|path| !path.is_empty()) {
            Some(path) => std::path::absolute(path)?,
            None => dirs::data_local_dir()
                .context("this user has no data folder; set BREAKGATE_HOME")?
                .join("breakgate"),
        };
        Ok(Self(path))
    }

    pub fn at(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn config_file(&self) -> PathBuf {
        self.0.join("breakgate.toml")
    }

    /// The gate's state: database, audit log, lock.
    pub fn gate_dir(&self) -> Result<PathBuf> {
        self.private_dir("gate")
    }

    /// The certificate of the gate's authority, for clients that trust a file.
    pub fn authority_file(&self) -> Result<PathBuf> {
        Ok(self.gate_dir()?.join("ca.pem"))
    }

    /// The gates that this machine has joined.
    pub fn agent_dir(&self) -> Result<PathBuf> {
        self.private_dir("agent")
    }

    /// It changes with each `join`.
    pub fn last_join(&self) -> Option<std::time::SystemTime> {
        fs::metadata(self.0.join("agent")).and_then(|about| about.modified()).ok()
    }

    /// The home may be a folder that the user has other uses for, so only ours inside it are locked.
    fn private_dir(&self, name: &str) -> Result<PathBuf> {
        let path = self.0.join(name);
        make_private_dir(&path)
            .with_context(|| format!("{} can't be made private to this user", path.display()))?;
        Ok(path)
    }
}

#[cfg(unix)]
fn make_private_dir(path: &Path) -> io::Result<()> {
    use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
    fs::DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o700))
}

#[cfg(windows)]
fn make_private_dir(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path)?;
    windows::restrict_folder(path)
}

/// Options that create a file for its owner alone. On Windows it inherits that from its folder.
pub fn private_file() -> fs::OpenOptions {
    let mut options = fs::OpenOptions::new();
    options.create(true);
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options
}

/// Makes a new file for its owner alone, in a folder that need not be private.
pub fn create_private(path: &Path) -> io::Result<fs::File> {
    let mut options = private_file();
    // Unshared, so that nobody can open it before it has its access list.
    #[cfg(windows)]
    std::os::windows::fs::OpenOptionsExt::share_mode(&mut options, 0);
    let file = options.write(true).create_new(true).open(path)?;
    #[cfg(windows)]
    windows::restrict_file(path)?;
    Ok(file)
}

/// Replaces a file whole, so that a crash leaves the old contents or the new.
pub fn write_private(path: &Path, contents: &[u8]) -> Result<()> {
    let write = || -> io::Result<()> {
        let mut draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
        draft.write_all(contents)?;
        draft.as_file().sync_all()?;
        draft.persist(path).map(drop).map_err(|error| error.error)
    };
    write().with_context(|| format!("{} can't be written", path.display()))
}
