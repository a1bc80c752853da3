//! Where the paths in an upstream's arguments lead.

use std::{fs, path::Path, sync::Arc};

use breakgate_policy::{Disk, Paths, Platform, Profile};

use crate::config::{Transport, UpstreamConfig};

pub fn paths(config: &UpstreamConfig, profile: Option<&Profile>) -> Paths {
    let platform =
        config.platform.or(profile.and_then(|profile| profile.platform)).unwrap_or(Platform::LOCAL);
    if platform != Platform::LOCAL || config.is_gate() {
        return Paths::lexical(platform);
    }
    let working_dir = match &config.endpoint.transport {
        Transport::Child(child) => child.working_dir.to_str().map(String::from),
        Transport::Http(_) | Transport::Socket(_) | Transport::Gate(_) => None,
    };
    Paths {
        platform,
        config_dir: config.base_dir.to_str().map(String::from),
        working_dir,
        disk: Some(Arc::new(LocalDisk)),
    }
}

struct LocalDisk;

impl Disk for LocalDisk {
    fn resolve(&self, path: &str) -> Option<String> {
        let path = Path::new(path);
        // A link that leads nowhere exists, and fails below: writing through it would create its target.
        let existing = path.ancestors().find(|part| {
            !fs::symlink_metadata(part).is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound)
        })?;
        let real = fs::canonicalize(existing).ok()?.join(path.strip_prefix(existing).ok()?);
        let real = real.to_str()?;
        // Windows answers in its extended form.
        Some(match real.strip_prefix(r"\\?\") {
            Some(rest) => rest.strip_prefix("UNC").map_or(rest.to_owned(), |share| format!(r"\{share}")),
            None => real.to_owned(),
        })
    }
}
