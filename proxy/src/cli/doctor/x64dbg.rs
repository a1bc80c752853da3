//! The `mcp_config.json` of x64dbg's plugin.

use std::{
    fs,
    io::{ErrorKind, Write},
    net::Ipv4Addr,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::debuggers::token_files;
use crate::{config::Config, home::create_private, secret::random, text::read_file};

/// The plugin searches the text for these keys, and writes them compactly in this order.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Settings {
    #[serde(default)]
    ip_address: String,
    port: u16,
    auto_start: Option<bool>,
    #[serde(default)]
    auth_token: String,
}

pub fn config_files(config: &Config, named: &[PathBuf]) -> Vec<PathBuf> {
    let used =
        token_files(config).filter(|path| path.file_name().is_some_and(|name| name == "mcp_config.json"));
    let all = used.map(PathBuf::from).chain(named.iter().cloned());
    let mut all: Vec<_> = all.map(|path| path.canonicalize().unwrap_or(path)).collect();
    all.sort();
    all.dedup();
    all
}

fn read(path: &Path) -> Result<Settings> {
    // The parser's own message could quote the token.
    serde_json::from_str(&read_file(path)?).ok().with_context(|| {
        format!(
            "{} is not the plugin's JSON with a Port; delete it, and x64dbg makes a new one",
            path.display()
        )
    })
}

pub fn check(path: &Path) -> Result<String> {
    let (settings, path) = (read(path)?, path.display());
    // The plugin takes anything but a dotted quad, `localhost` too, to mean every interface.
    let is_loopback = settings.ip_address.parse().is_ok_and(|address: Ipv4Addr| address.is_loopback());
    ensure!(is_loopback, "{path} has the plugin listen beyond loopback; run: breakgate doctor --fix");
    ensure!(settings.auth_token.len() >= 16, "{path} has a short token or none; run: breakgate doctor --fix");
    Ok(format!("{path} binds the plugin to loopback"))
}

pub fn fix(path: &Path) -> Result<String> {
    let old = read(path)?;
    let new = Settings {
        ip_address: Ipv4Addr::LOCALHOST.to_string(),
        auto_start: old.auto_start.or(Some(true)),
        auth_token: hex::encode(random::<16>()),
        ..old
    };
    let backup = back_up(path)
        .with_context(|| format!("no backup can be made beside {}, so it is unchanged", path.display()))?;
    // In place, so that it keeps its owner.
    fs::write(path, serde_json::to_vec(&new)?)
        .with_context(|| format!("{} can't be written", path.display()))?;
    #[cfg(unix)]
    fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
    Ok(format!(
        "{} now has 127.0.0.1 and a new token. Restart x64dbg; the gate follows by itself. The old file is {}",
        path.display(),
        backup.display()
    ))
}

/// Never over an earlier one.
fn back_up(path: &Path) -> std::io::Result<PathBuf> {
    for number in 1.. {
        let backup = path.with_added_extension(format!("{number}.bak"));
        match create_private(&backup) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            file => {
                let mut file = file?;
                return file.write_all(&fs::read(path)?).and_then(|()| file.sync_all()).map(|()| backup);
            }
        }
    }
    unreachable!("the numbers have no end")
}
