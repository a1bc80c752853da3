//! Which gate a command on the agent's machine talks to, and as whom.

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use breakgate_certs::Pin;

use crate::{
    connector::{Client, Enrolment},
    home::Home,
    listener::PublicUrl,
};

/// For a CI job or a pod, which needs no invite.
#[derive(clap::Args)]
#[command(next_help_heading = "As a workload")]
pub struct Workload {
    /// A file with a JWT from an issuer that the gate trusts. It is read again at each renewal
    #[arg(long, env = "BREAKGATE_TOKEN_FILE", value_name = "FILE", requires = "url")]
    token_file: Option<PathBuf>,
    /// The gate's URL, which is also the JWT's audience
    #[arg(long, env = "BREAKGATE_URL", requires = "token_file")]
    url: Option<PublicUrl>,
    /// The fingerprint from `breakgate ca --json` [default: trust this machine's authorities]
    #[arg(long, env = "BREAKGATE_PIN", value_name = "FINGERPRINT", requires = "token_file", value_parser = parse_pin)]
    pin: Option<Pin>,
}

#[derive(clap::Args)]
pub struct Choice {
    /// Which enrolment, if this machine has several: its label, agent name or host
    #[arg(long, env = "BREAKGATE_GATE", conflicts_with = "token_file")]
    gate: Option<String>,
    #[command(flatten)]
    workload: Workload,
}

fn parse_pin(text: &str) -> Result<Pin, &'static str> {
    text.trim().parse().map_err(|_| "a fingerprint has 64 hex digits, as `breakgate ca --json` prints it")
}

impl Workload {
    /// `patience` is how long a request waits for a gate that is not listening.
    pub fn or_enrolment(self, home: &Home, enrolment: Option<&str>, patience: Duration) -> Result<Client> {
        match self.url.zip(self.token_file) {
            Some((url, token_file)) => Client::of_workload(home, url, self.pin, token_file, patience),
            None => Enrolment::find(home, enrolment)?.client(home, patience),
        }
    }
}

impl Choice {
    pub fn client(self, home: &Home) -> Result<Client> {
        self.workload.or_enrolment(home, self.gate.as_deref(), Duration::ZERO)
    }
}
