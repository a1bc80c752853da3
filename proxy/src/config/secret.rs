//! A secret that the config points to. It is read at each use, so a change needs no restart.

use std::path::PathBuf;

use crate::text::read_file;

#[derive(Clone, PartialEq)]
pub enum TokenSource {
    None,
    File(PathBuf),
    Variable(String),
}

impl TokenSource {
    /// `None` if both are given.
    pub(super) fn new(file: Option<PathBuf>, variable: &Option<String>) -> Option<Self> {
        match (file, variable) {
            (None, None) => Some(Self::None),
            (Some(file), None) => Some(Self::File(file)),
            (None, Some(variable)) => Some(Self::Variable(variable.clone())),
            (Some(_), Some(_)) => None,
        }
    }

    /// It is fit for a header. The error calls it `what`, and quotes nothing that was read.
    pub fn read(&self, what: &str) -> Result<Option<String>, String> {
        let (text, place) = match self {
            Self::None => return Ok(None),
            Self::File(path) => (read_file(path).map_err(|error| format!("{what} file {error}"))?, "file"),
            Self::Variable(name) => {
                let unset = |_| format!("the variable {name}, which should hold {what}, is not set");
                (std::env::var(name).map_err(unset)?, "variable")
            }
        };
        token_in(text.trim()).map(Some).map_err(|cause| format!("{what} {place} {cause}"))
    }
}

fn token_in(text: &str) -> Result<String, &'static str> {
    let config: serde_json::Value;
    let token = if text.starts_with('{') {
        config = serde_json::from_str(text)
            .map_err(|_| "starts like x64dbg's mcp_config.json, but is not valid JSON")?;
        config["AuthToken"]
            .as_str()
            .ok_or("is JSON without an AuthToken; start x64dbg once, so that it makes one")?
    } else {
        text.strip_prefix("Bearer ").unwrap_or(text)
    };
    if token.is_empty() {
        return Err("is empty");
    }
    if !token.bytes().all(|byte| byte.is_ascii_graphic()) || token.starts_with(['"', '\'']) {
        return Err("must hold the token alone, on one line and without quotes");
    }
    Ok(token.to_owned())
}
