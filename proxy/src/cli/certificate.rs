//! `certificate`.

use std::{io::Write, path::PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::{
    operator::{Access, Operator},
    output::{Output, shell_word},
};
use crate::{
    audit::Event,
    clock::{self, Seconds},
    home::{Home, create_private},
    identity::Binding,
    store::{Invite, Kind},
    text::read_file,
};

#[derive(clap::Args)]
pub struct Certificate {
    #[command(flatten)]
    access: Access,
    /// A PEM signing request, so that the key never leaves the agent's machine [default: make a key here]
    #[arg(long, value_name = "FILE")]
    csr: Option<PathBuf>,
    /// It must not exist yet [default: NAME.pem]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// How long the enrolment lasts [default: 30d]
    #[arg(long = "for", value_name = "DURATION", value_parser = clock::parse_span)]
    lifetime: Option<Seconds>,
}

impl Certificate {
    pub async fn run(self, home: Home, out: Output) -> Result<()> {
        let operator = Operator::open(home)?;
        let terms = Invite { lifetime: self.lifetime, ..self.access.terms(Kind::Certificate) };
        operator.check(&terms)?;
        ensure!(terms.lifetime != Some(0), "an enrolment lasts at least a second");
        let (origin, name, role) = (operator.certificate_origin()?, &terms.name, &terms.role);
        let request = self.csr.as_deref().map(read_file).transpose()?;
        let issued = operator
            .store
            .authority()?
            .issue_to_client(name, request.as_deref())
            .context("no certificate was issued")?;
        let path = self.output.unwrap_or_else(|| format!("{name}.pem").into());
        let written = create_private(&path).and_then(|mut file| file.write_all(issued.pem.as_bytes()));
        written
            .with_context(|| format!("{} can't be written; name a new file with --output", path.display()))?;
        let agent =
            operator.store.enrol_certificate(&terms, &Binding::to_certificate(&issued.der), clock::now())?;
        operator
            .done(Event::Grant, Some(name), &format!("issued a client certificate with the role {role}"))
            .await?;
        let [file, authority] =
            [path.clone(), operator.home.authority_file()?].map(|path| shell_word(&path.to_string_lossy()));
        let (what, key) = if request.is_some() {
            ("certificate", " --key KEY")
        } else {
            ("certificate and its private key", "")
        };
        let words = format!(
            "Wrote the {what} to {file}. For {}, its holder is {name} with the role {role}.\nTo get a token:\n\n  \
             curl --cacert {authority} --cert {file}{key} {origin}/token -d grant_type=client_credentials\n\n\
             Send that to {origin}/mcp as `Authorization: Bearer TOKEN`, with the same certificate.",
            clock::roughly(agent.lifetime)
        );
        let data = json!({"name": name, "role": role, "client_id": agent.id, "file": path, "url": format!("{origin}/mcp"),
            "token_endpoint": format!("{origin}/token"), "expires_at": agent.expires_at});
        out.either(&data, &words);
        Ok(())
    }
}
