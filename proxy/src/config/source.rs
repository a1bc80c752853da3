//! A config file's text, and messages that point into it.

use std::{ops::Range, path::PathBuf, time::SystemTime};

use anyhow::{Error, anyhow};
use breakgate_policy::{Problem, did_you_mean};
use serde::de::DeserializeOwned;
use toml::de::{DeTable, DeValue};

use crate::home::Home;

const BACKSLASHES: &str = "in double quotes a backslash starts an escape; write a Windows path in single quotes, \
                           as 'C:\\tools\\x64dbg'";
const PATH_KEYS: [&str; 8] =
    ["token_file", "jwks_file", "ca_file", "client_secret_file", "certificate", "key", "command", "within"];

#[derive(Clone, Default, PartialEq)]
pub struct Source {
    pub path: PathBuf,
    pub text: String,
    /// Where the gates that it names were joined, and when the last was.
    pub joined: Option<(Home, Option<SystemTime>)>,
}

impl Source {
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Problem> {
        let table = DeTable::parse(&self.text).map_err(|error| {
            let span = error.span().unwrap_or_default();
            let line = self.text.lines().nth(self.line_of(&span) - 1).unwrap_or_default();
            let advice = if line.contains(|c: char| c.is_whitespace() && !c.is_ascii()) {
                "; this line has a no-break or other special space, so type it again".to_owned()
            } else if line.contains('"') && line.contains('\\') && !line.contains('\r') {
                format!("; {BACKSLASHES}")
            } else {
                String::new()
            };
            Problem::new(span, format!("{}{advice}", error.message()))
        })?;
        for (key, value) in table.get_ref() {
            self.check_paths(key.get_ref(), value)?;
        }
        T::deserialize(toml::Deserializer::from(table))
            .map_err(|error| Problem::new(error.span().unwrap_or_default(), with_suggestion(error.message())))
    }

    /// `"C:\temp\new"` is valid TOML, with a tab and a line break in it.
    fn check_paths(&self, key: &str, value: &toml::Spanned<DeValue<'_>>) -> Result<(), Problem> {
        match value.get_ref() {
            DeValue::Table(table) => {
                table.iter().try_for_each(|(key, value)| self.check_paths(key.get_ref(), value))
            }
            DeValue::Array(items) => items.iter().try_for_each(|item| self.check_paths(key, item)),
            DeValue::String(text) => {
                let written = self.text.get(value.span()).unwrap_or_default().as_bytes();
                let lost_its_root = matches!(written, [b'"', drive, b':', b'\\', next, ..] if drive.is_ascii_alphabetic() && *next != b'\\');
                let lost_a_separator =
                    PATH_KEYS.contains(&key) && written.contains(&b'\\') && text.contains(char::is_control);
                if lost_its_root || lost_a_separator {
                    Err(Problem::new(value.span(), BACKSLASHES))
                } else {
                    Ok(())
                }
            }
            _ => Ok(()),
        }
    }

    pub fn line_of(&self, span: &Range<usize>) -> usize {
        1 + self.text.bytes().take(span.start).filter(|byte| *byte == b'\n').count()
    }

    /// The file and line, then the message. The line itself is not quoted: it might hold a pasted secret.
    pub fn explain(&self, problem: &Problem) -> Error {
        anyhow!("{}:{}: {}", self.path.display(), self.line_of(&problem.span), problem.message)
    }
}

/// Turns serde's "unknown field `x`, expected one of `a`, `b`" into a suggestion.
fn with_suggestion(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    match (message.split_once(" `"), quoted.next()) {
        (Some(("unknown field", _)), Some("token")) => {
            "unknown key `token`; keep the secret out of this file, with token_file or token_env".into()
        }
        (Some(("unknown field", _)), Some("client_secret")) => "unknown key `client_secret`; keep the secret out of this file, with client_secret_file or client_secret_env".into(),
(Some(("unknown field", _)), Some(typed)) => {
            format!("unknown key `{typed}`; {}", did_you_mean(typed, quoted))
        }
        (Some(("unknown variant", _)), Some(typed)) => {
            format!("`{typed}` is not known here; {}", did_you_mean(typed, quoted))
        }
        // The value is not repeated, since it might be a pasted secret.
        _ if message.starts_with("invalid type: string") && message.ends_with("expected a sequence") => {
            "this takes a list, as in [\"one\", \"two\"]".into()
        }
        _ => message.to_owned(),
    }
}
