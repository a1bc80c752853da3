//! `delegate`.

use anyhow::{Context, Result};
use breakgate_policy::Scope;
use serde_json::json;

use super::{choice::Choice, output::Output};
use crate::{
    clock::{self, Seconds},
    connector::Link,
    home::Home,
    identity::Code,
    oauth::INVITE_CODE,
    text::parse_name,
};

#[derive(clap::Args)]
pub struct Delegate {
    /// The sub-agent's name. The gate puts this agent's before it
    #[arg(value_parser = parse_name)]
    name: String,
    /// Class names and tool:NAME, such as read,tool:SetBreakpoint [default: all that this agent has]
    #[arg(long, value_parser = |text: &str| text.replace(',', " ").parse::<Scope>())]
    scope: Option<Scope>,
    /// Confine it to one upstream, or to the instances of one profile
    #[arg(long, value_name = "NAME")]
    only: Option<String>,
    /// How long it lasts, though no longer than this agent does [default: 1d]
    #[arg(long = "for", value_name = "DURATION", value_parser = clock::parse_span)]
    lifetime: Option<Seconds>,
    #[command(flatten)]
    choice: Choice,
}

impl Delegate {
    pub async fn run(self, home: &Home, out: Output) -> Result<()> {
        let (client, name) = (self.choice.client(home)?, self.name);
        let fields = [
            ("requested_token_type", Some(INVITE_CODE.into())),
            ("actor_name", Some(name.clone())),
            ("scope", self.scope.map(String::from)),
            ("audience", self.only),
            ("lifetime", self.lifetime.map(|span| span.to_string())),
        ];
        let answer = client
            .exchange(fields.into_iter().filter_map(|(key, value)| Some((key, value?))).collect())
            .await?;
        let code =
            answer["access_token"].as_str().and_then(Code::parse).context("the gate's answer has no code")?;
        // The address and the pin are this machine's own, since the gate may have fallen.
        let link = Link::beside(&client.channel, code).reveal();
        let [within, lasts] = ["expires_in", "enrolment_expires_in"]
            .map(|key| answer[key].as_i64().unwrap_or(0).clamp(0, i32::MAX.into()));
        let scope = answer["scope"].as_str().unwrap_or_default();
        let words = format!(
            "On the sub-agent's machine, within {}, run:\n\n  breakgate join {link}\n\nThe link works once. It enrols {name} \
             with {}, for {}. Revoking this agent ends it too.",
            clock::roughly(within),
            if scope == crate::oauth::SCOPE {
                "this agent's rights".into()
            } else {
                format!("the scope `{}`", crate::text::printable(scope))
            },
            clock::roughly(lasts),
        );
        out.either(&json!({"name": name, "link": link, "scope": scope, "expires_at": clock::now() + within, "lifetime": lasts}), &words);
        Ok(())
    }
}
