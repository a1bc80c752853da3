//! An agent with no enrolment, whose platform keeps a JWT for it in a file.

use std::{io::Write, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use breakgate_certs::Pin;
use serde_json::Value;

use super::{Channel, Client, ClientError, tokens::Grant};
use crate::{
    config::TokenSource,
    home::Home,
    identity::{Jwt, SigningKey},
    listener::PublicUrl,
    secret::{base64, from_base64, random},
    text::read_file,
};

pub(super) struct TokenFile(TokenSource);

impl TokenFile {
    /// Read at each renewal, since the platform replaces it.
    pub fn read(&self, gate: &PublicUrl) -> Result<String, ClientError> {
        let text = self.0.read("the token").map_err(ClientError::NoGrant)?.unwrap_or_default();
        let jwt = Jwt::<Value>::parse(&text)
            .ok_or_else(|| ClientError::NoGrant("the token file does not hold a JWT".into()))?;
        // A pod's usual token is for its cluster, and a gate that has fallen could use it there.
        if !jwt.audiences().iter().any(|audience| gate.is_named_by(audience)) {
            let advice = format!(
                "the JWT in the token file is not for this gate, so it was not sent; ask for one with the audience {}",
                gate.origin
            );
            return Err(ClientError::NoGrant(advice));
        }
        Ok(text)
    }
}

/// The gate ties a JWT to the first key that shows it, so all of a job's commands share one.
fn key(home: &Home) -> Result<SigningKey> {
    let path = home.agent_dir()?.join("workload.key");
    if !path.try_exists()? {
        let mut draft = tempfile::NamedTempFile::new_in(home.agent_dir()?)?;
        draft.write_all(base64(random::<32>()).as_bytes())?;
        // Of two commands that start together, one wins and both read its key.
        let _ = draft.persist_noclobber(&path);
    }
    let seed = from_base64(read_file(&path)?.trim()).and_then(|bytes| bytes.try_into().ok());
    Ok(SigningKey::from_seed(&seed.with_context(|| format!("{} is damaged; remove it", path.display()))?))
}

impl Client {
    /// With no pin, the system's roots are trusted.
    pub fn of_workload(
        home: &Home,
        url: PublicUrl,
        pin: Option<Pin>,
        token_file: PathBuf,
        patience: Duration,
    ) -> Result<Self> {
        let grant = Grant::Workload(TokenFile(TokenSource::File(token_file)));
        Ok(Self::new(Channel::new(url, pin, patience)?, grant, key(home)?))
    }
}
