//! `keys` and `ca`.

use anyhow::Result;
use serde_json::json;

use super::{
    operator::Operator,
    output::{Output, count, note},
    token::SNAPSHOT_REMINDER,
};
use crate::{audit::Event, clock, gate::Served, home::Home};

#[derive(clap::Subcommand)]
pub enum Keys {
    /// Sign tokens with a new key. Those that are out stay good until they run out
    Rotate {
        /// Void every token that the old keys signed. Key-bound agents fetch new ones by themselves
        #[arg(long)]
        now: bool,
    },
    /// Give this gate a new identity, as a cloned VM needs. Every agent has to join again
    Reset,
}

#[derive(clap::Args)]
pub struct Ca {}

impl Keys {
    pub async fn run(self, home: Home, out: Output) -> Result<()> {
        let operator = Operator::open(home)?;
        let (data, words) = match self {
            Keys::Rotate { now: at_once } => {
                operator.store.rotate_signing_key(!at_once, clock::now())?;
                let old = if at_once { "are void" } else { "stay good until they run out" };
                (
                    json!({"old_tokens_void": at_once}),
                    format!("A new key signs tokens. Those that the old one signed {old}."),
                )
            }
            Keys::Reset => {
                let (agents, invites) = operator.store.reset_keys(clock::now())?;
                let pin = operator.store.authority()?.pin().to_string();
                let words = format!(
                    "This gate has a new authority and a new signing key. Revoked {} and {}; invite the agents again.",
                    count(agents, "enrolment"),
                    count(invites, "unused invite")
                );
                (json!({"fingerprint": pin, "revoked": agents, "invites_voided": invites}), words)
            }
        };
        let act = match self {
            Keys::Rotate { now: false } => "replaced the signing key",
            Keys::Rotate { now: true } => "replaced the signing key, and voided all tokens",
            Keys::Reset => "replaced all keys, and revoked every agent",
        };
        operator.done(Event::Keys, None, act).await?;
        out.either(&data, &words);
        if !matches!(self, Keys::Rotate { now: false }) {
            note(SNAPSHOT_REMINDER);
        }
        Ok(())
    }
}

impl Ca {
    pub fn run(self, home: Home, out: Output) -> Result<()> {
        let operator = Operator::open(home)?;
        if Served::last(&operator.store)?.is_none() {
            // So that the first start finds it right for its names, and has no need to reissue it.
            if let Ok(urls) = operator.config()?.listening.urls() {
                operator.store.set_authority_names(&urls.hosts())?;
            }
        }
        let authority = operator.store.authority()?;
        let pem = authority.certificate_pem();
        out.either(&json!({"certificate": pem, "fingerprint": authority.pin().to_string()}), pem.trim_end());
        Ok(())
    }
}
