//! `token`.

use anyhow::Result;

use serde_json::{Value, json};

use super::{
    operator::{Access, Operator},
    output::{Output, count, note, say, table},
};
use crate::{
    audit::Event,
    clock::{self, Seconds},
    config::parse_token_lifetime,
    home::Home,
    identity::{Binding, Registry},
    listener::PublicUrl,
    store::{Agent, Block, Kind},
};

pub const SNAPSHOT_REMINDER: &str = "An older snapshot or clone of this machine still holds the old state. After reverting \
                                     to one, run this command again.";

#[derive(clap::Subcommand)]
pub enum Token {
    /// Print a Bearer token, for a client that can only send a header
    Issue {
        #[command(flatten)]
        access: Access,
        /// How long it lasts, 24 hours at most
        #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = parse_token_lifetime)]
        ttl: Seconds,
    },
    /// List who has access
    List {
        /// Also those whose access has ended
        #[arg(long)]
        all: bool,
    },
    /// Void an agent's tokens. A Bearer agent gets a new one here; a key-bound agent fetches its own
    Rotate {
        name: String,
        /// How long the old tokens still work
        #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = clock::parse_span)]
        grace: Seconds,
        /// How long a new Bearer token lasts [default: as long as the last]
        #[arg(long, value_name = "DURATION", value_parser = parse_token_lifetime)]
        ttl: Option<Seconds>,
    },
    /// Move the end of an agent's enrolment
    Extend {
        name: String,
        /// How much to add [default: as long as it first had]
        #[arg(long = "for", value_name = "DURATION", value_parser = clock::parse_span)]
        by: Option<Seconds>,
    },
    /// End an agent's access and its delegates' at once, and void its unused invites. One that came by an issuer stays blocked
    Revoke {
        #[arg(required_unless_present = "all")]
        name: Option<String>,
        /// Every agent and every invite
        #[arg(long, conflicts_with = "name")]
        all: bool,
    },
    /// Let a revoked workload, person or delegate come back
    Unblock {
        #[arg(required_unless_present = "all")]
        name: Option<String>,
        /// Everyone who is blocked
        #[arg(long, conflicts_with = "name")]
        all: bool,
    },
}

impl Token {
    pub async fn run(self, home: Home, out: Output) -> Result<()> {
        let (operator, now) = (Operator::open(home)?, clock::now());
        let store = &operator.store;
        match self {
            Token::Issue { access, ttl } => {
                let terms = access.terms(Kind::Token);
                let (name, role) = (terms.name.clone(), terms.role.clone());
                operator.check(&terms)?;
                let url = operator.url()?;
                let agent = store.add_bearer(terms, ttl, now)?;
                operator
                    .done(Event::Grant, Some(&name), &format!("issued a Bearer token with the role {role}"))
                    .await?;
                hand_out(&operator, &agent, &url, now, out)?;
            }
            Token::List { all } => list(store.agents()?, &store.blocks()?, all, now, out),
            Token::Rotate { name, grace, ttl } => {
                let url = operator.url()?;
                let bearer = store.rotate(&name, grace, ttl, now)?;
                operator.done(Event::Token, Some(&name), "rotated its tokens").await?;
                if let Some(bearer) = bearer {
                    return hand_out(&operator, &bearer, &url, now, out);
                }
                let words = format!(
                    "The tokens of {name} are void{}. It fetches new ones by itself. If its key or refresh token \
                     may have leaked, run: breakgate token revoke {name}",
                    if grace > 0 { format!(" in {}", clock::roughly(grace)) } else { String::new() }
                );
                out.either(&json!({"name": name}), &words);
            }
            Token::Extend { name, by } => {
                let end = store.extend(&name, by, now)?;
                operator
                    .done(Event::Grant, Some(&name), &format!("extended its access to {}", clock::date(end)))
                    .await?;
                let words = format!(
                    "The enrolment of {name} now ends in {}, at {}.",
                    clock::roughly(end - now),
                    clock::date(end)
                );
                out.either(&json!({"name": name, "expires_at": end}), &words);
            }
            Token::Unblock { name, all: _ } => {
                let lifted = store.unblock(name.as_deref())?;
                operator
                    .done(
                        Event::Grant,
                        name.as_deref(),
                        if name.is_some() { "unblocked it" } else { "unblocked everyone" },
                    )
                    .await?;
                out.either(
                    &json!({"unblocked": lifted}),
                    &format!("Unblocked {}. Old tokens stay void.", count(lifted, "caller")),
                );
            }
            Token::Revoke { name, all: _ } => {
                let before = store.blocks()?.len();
                let (agents, invites) = revoke(&operator, name.as_deref()).await?;
                let blocked = store.blocks()?.len().saturating_sub(before);
                let mut words = format!(
                    "Revoked {} and {}.",
                    count(agents, "enrolment"),
                    count(invites, "unused invite")
                );
                if blocked > 0 {
                    words += &format!(
                        " Blocked {}, until you run: breakgate token unblock {}",
                        count(blocked, "caller"),
                        name.as_deref().unwrap_or("NAME")
                    );
                }
                out.either(
                    &json!({"revoked": agents, "invites_voided": invites, "blocked": blocked}),
                    &words,
                );
                if out.json { note(SNAPSHOT_REMINDER) } else { say(SNAPSHOT_REMINDER) }
            }
        }
        Ok(())
    }
}

/// One name, or all. Returns how many enrolments and invites that was.
pub async fn revoke(operator: &Operator, name: Option<&str>) -> Result<(usize, usize)> {
    let counts = operator.store.revoke(name, clock::now())?;
    operator
        .done(Event::Revoke, name, if name.is_some() { "revoked it" } else { "revoked every agent" })
        .await?;
    Ok(counts)
}

/// The token alone goes to standard output, so that a script can take it.
fn hand_out(operator: &Operator, agent: &Agent, url: &PublicUrl, now: Seconds, out: Output) -> Result<()> {
    let token = Registry::load(&operator.store)?.mint(agent, (url, None), now, agent.expires_at);
    let data = json!({"name": agent.name, "role": agent.role, "access_token": token, "token_type": "Bearer", "expires_at": agent.expires_at, "url": url.resource});
    out.either(&data, &token);
    if !out.json {
        note(&format!(
            "Send it to {} as `Authorization: Bearer TOKEN`. For {}, anyone who holds it is {} with the role {}.",
            url.resource,
            clock::roughly(agent.lifetime),
            agent.name,
            agent.role
        ));
    }
    Ok(())
}

fn list(mut agents: Vec<Agent>, blocks: &[Block], all: bool, now: Seconds, out: Output) {
    agents.retain(|agent| all || agent.is_active(now));
    let kind = |agent: &Agent| match agent.binding {
        Some(Binding::Key(_)) => "key",
        Some(Binding::Certificate(_)) => "certificate",
        None => "bearer",
    };
    let scope = |agent: &Agent| agent.scopes.last().map(ToString::to_string);
    let status = |agent: &Agent| match agent.revoked_at {
        Some(_) => "revoked",
        None if agent.is_active(now) => "active",
        None => "ended",
    };
    let describe = |agent: &Agent| {
        json!({
            "name": agent.name, "id": agent.id, "role": agent.role, "only": agent.only.last(),
            "scope": scope(agent), "parent": agent.parent, "kind": kind(agent), "by": agent.kind.name(),
            "status": status(agent), "created_at": agent.created_at, "expires_at": agent.expires_at,
        })
    };
    let row = |agent: &Agent| {
        let left = if agent.is_active(now) {
            format!("ends in {}", clock::roughly(agent.expires_at - now))
        } else {
            status(agent).into()
        };
        [
            agent.name.clone(),
            [
                Some(agent.role.clone()),
                scope(agent).map(|scope| format!(" ({scope})")),
                agent.only.last().map(|only| format!(" on {only}")),
            ]
            .into_iter()
            .flatten()
            .collect(),
            match agent.kind {
                Kind::Key | Kind::Token | Kind::Certificate => kind(agent).into(),
                other => format!("{}, by {}", kind(agent), other.name()),
            },
            clock::date(agent.created_at),
            left,
        ]
    };
    let describe_block = |Block { name, subject, since }: &Block| json!({"name": name, "status": "blocked", "issuer": subject.issuer, "subject": subject.name, "since": since});
    let block_row = |block: &Block| {
        [block.name.clone(), "-".into(), "-".into(), clock::date(block.since), "blocked".into()]
    };
    let words = match agents.is_empty() && blocks.is_empty() {
        true => "Nobody has access. To let an agent in, run: breakgate invite NAME".into(),
        false => table(
            ["NAME", "ROLE", "KIND", "SINCE", "STATUS"],
            agents.iter().map(row).chain(blocks.iter().map(block_row)),
        ),
    };
    out.either(
        &agents.iter().map(describe).chain(blocks.iter().map(describe_block)).collect::<Value>(),
        &words,
    );
    agents.iter().filter_map(|agent| agent.ending_notice(now)).for_each(|notice| note(&notice));
}
