//! The control channel as a Unix socket.

use std::{fs, io, os::unix::fs::PermissionsExt, path::Path};

use tempfile::{TempDir, TempPath};
use tokio::net::{UnixListener, UnixStream};

pub struct Listener {
    socket: UnixListener,
    _file: TempPath,
    _elsewhere: Option<TempDir>,
}

impl Listener {
    pub fn bind(folder: &Path) -> io::Result<(Self, String)> {
        const LONGEST_FOLDER: usize = 88;
        // A socket's whole path must fit about a hundred bytes.
        let is_too_long = folder.to_str().is_none_or(|path| path.len() > LONGEST_FOLDER);
        let private = fs::Permissions::from_mode(0o700);
        let elsewhere = is_too_long
            .then(|| tempfile::Builder::new().permissions(private).tempdir_in("/tmp"))
            .transpose()?;
        let path = elsewhere.as_ref().map_or(folder, TempDir::path).join("control.sock");
        let _ = fs::remove_file(&path);
        let socket = UnixListener::bind(&path)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;
        let address = path.to_string_lossy().into_owned();
        Ok((Self { socket, _file: TempPath::try_from_path(path)?, _elsewhere: elsewhere }, address))
    }

    pub async fn accept(&mut self) -> io::Result<UnixStream> {
        Ok(self.socket.accept().await?.0)
    }
}

pub async fn connect(address: &str) -> io::Result<UnixStream> {
    UnixStream::connect(address).await
}
