//! `invite`.

use anyhow::{Result, ensure};

use serde_json::json;

use super::{
    operator::{Access, Operator},
    output::{Output, note},
    set_up,
};
use crate::{
    audit::Event,
    clock::{self, Seconds},
    config::parse_token_lifetime,
    connector::Link,
    home::Home,
    identity::Code,
    store::{self, INVITE_LIFETIME, Kind, usual_lifetime},
};

#[derive(clap::Args)]
pub struct Invite {
    #[command(flatten)]
    access: Access,
    /// A code for the sign-in page, for clients such as claude.ai. Most of those get Bearer tokens
    #[arg(long)]
    browser: bool,
    /// Give no Bearer token: the client has to prove a key
    #[arg(long, requires = "browser")]
    require_dpop: bool,
    /// How long the enrolment lasts [default: 30d if it is bound to a key, else 7d]
    #[arg(long = "for", value_name = "DURATION", value_parser = clock::parse_span)]
    lifetime: Option<Seconds>,
    /// How long each access token lasts, for a client that is slow to refresh [default: 15m]
    #[arg(long, value_name = "DURATION", value_parser = parse_token_lifetime)]
    token_lifetime: Option<Seconds>,
}

pub fn make_link(operator: &Operator, terms: &store::Invite, now: Seconds) -> Result<Link> {
    operator.check(terms)?;
    ensure!(terms.lifetime != Some(0), "an enrolment lasts at least a second");
    let link =
        Link { url: operator.url()?, code: Code::generate(), pin: Some(operator.store.authority()?.pin()) };
    operator.store.add_invite(&link.code, terms, now)?;
    Ok(link)
}

impl Invite {
    pub async fn run(self, home: Home, out: Output) -> Result<()> {
        let (operator, now) = (Operator::open(home)?, clock::now());

        let kind = if self.browser { Kind::Browser } else { Kind::Key };
        let terms = store::Invite {
            lifetime: self.lifetime,
            token_lifetime: self.token_lifetime,
            needs_dpop: self.require_dpop,
            ..self.access.terms(kind)
        };
        let (name, role) = (&terms.name, &terms.role);
        let link = make_link(&operator, &terms, now)?;
        operator.done(Event::Grant, Some(name), &format!("made an invite with the role {role}")).await?;

        let (code, within) = (link.code.reveal(), clock::roughly(INVITE_LIFETIME));
        let lasts =
            clock::roughly(self.lifetime.unwrap_or(usual_lifetime(!self.browser || self.require_dpop)));
        let (address, words) = if self.browser {
            let authority = operator.home.authority_file()?;
            let clients = set_up::for_browser_clients(
                &link.url,
                Some(&*authority).filter(|_| !operator.is_publicly_trusted()),
            );
            let words = format!(
                "Add the gate to your client:\n\n{clients}\n\nWhen the sign-in page opens, within {within}, type this code:\n\n  \
                 {code}\n\nIt works once. It signs in {name} with the role {role}, for {lasts}."
            );
            (link.url.resource.clone(), words)
        } else {
            let words = format!(
                "On the agent's machine, within {within}, run:\n\n  breakgate join {}\n\nThe link works once. It enrols {name} with \
                 the role {role}, for {lasts}. `join` prints the set-up for\nClaude Code, Codex, Cursor, VS Code and Gemini CLI. For \
                 claude.ai or ChatGPT, invite with --browser.",
                link.reveal()
            );
            (link.reveal(), words)
        };
        out.either(&json!({"name": name, "role": role, "code": code, "link": address, "expires_at": now + INVITE_LIFETIME}), &words);
        if link.url.is_loopback() {
            note(&format!(
                "Only this machine can reach {}. For another, start the gate with --listen, --public-url or --ngrok.",
                link.url.origin
            ));
        }
        if operator.store.agents()?.iter().any(|agent| agent.name == *name && agent.is_active(now)) {
            note(&format!(
                "{name} has access already, and keeps it. To end that, and this invite: breakgate token revoke {name}"
            ));
        }
        Ok(())
    }
}
