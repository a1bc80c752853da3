//! `policy draft`: a profile for a server that has none, with classes that are only proposals.

use std::io::Write;

use anyhow::{Context, Result, anyhow, bail};
use breakgate_policy::{Class, Proposal};
use serde_json::json;

use super::{
    operator::Operator,
    output::{Output, note},
    policy::{load, upstreams},
};
use crate::{
    config::{Config, ConfigFlags, Source},
    text::{parse_name, printable},
    upstream::View,
};

#[derive(clap::Args)]
pub struct Draft {
    /// Which upstream of the config, if it has several
    name: Option<String>,
    /// Add the draft to the end of the config file
    #[arg(long)]
    write: bool,
    #[command(flatten)]
    config: ConfigFlags,
}

impl Draft {
    pub async fn run(self, operator: &Operator, out: Output) -> Result<()> {
        let config = load(operator, &self.config)?;
        config.require_upstream()?;
        let mut all = upstreams(&operator.home, &config)?;
        let names =
            config.upstreams.iter().map(|upstream| upstream.name.as_str()).collect::<Vec<_>>().join(", ");
        all.retain(|upstream| self.name.as_ref().is_none_or(|name| upstream.view().name() == name));
        let [upstream] = &all[..] else { bail!("name one of the upstreams: {names}") };
        upstream.session(None).await.map_err(|failure| anyhow!("{} {failure}", upstream.view().name()))?;

        let view = upstream.view();
        let is_new = |tool: &str| {
            !view.profile().is_some_and(|profile| profile.knows(tool))
                && !config.proposed_tools.iter().any(|known| known == tool)
        };
        let new_tools = view.tools().filter(|(name, _)| is_new(name));
        let proposals: Vec<_> = new_tools.map(|(name, tool)| Proposal::new(name, &tool.definition)).collect();
        if proposals.is_empty() {
            out.either(
                &json!({"profile": null, "proposed": []}),
                "Every tool of this server has a class or a proposal already.",
            );
            return Ok(());
        }
        let text = render(&view, &proposals);
        let proposed: Vec<_> =
            proposals.iter().map(|p| json!({"tool": p.tool, "class": p.class, "why": p.why})).collect();
        out.either(&json!({"profile": text, "proposed": proposed}), &text);
        if self.write {
            append(&config.source, &text)?;
            note(&format!(
                "The draft is at the end of {}. Its tools stay hidden until you confirm their classes there.",
                config.source.path.display()
            ));
        }
        Ok(())
    }
}

/// Names come from the server, so each is written as a TOML string, with what is invisible escaped.
fn render(view: &View, proposals: &[Proposal]) -> String {
    let quote = |text: &str| {
        let escape = |c: char| match c {
            '"' | '\\' => format!("\\{c}"),
            ' '..='~' => c.to_string(),
            _ => format!("\\U{:08x}", u32::from(c)),
        };
        format!("\"{}\"", text.chars().map(escape).collect::<String>())
    };
    let key = |text: &str| {
        if parse_name(text).is_ok() && !text.contains('.') { text.to_owned() } else { quote(text) }
    };
    let profile = key(view.profile().map_or(view.name(), |profile| &profile.name));
    let mut text = String::from(
        "# Proposed from the tools' names and arguments alone. A proposal classes nothing, and its tool stays\n\
         # hidden. Check each against what the tool does: one that pastes an argument into a command is `host`\n\
         # unless that argument has a shape. To confirm a table, change `proposed` in its header to `tools`.\n",
    );
    if let (None, Some(listing)) = (view.profile(), &view.listing) {
        text += &format!(
            "[profiles.{profile}]\nserver_names = [{}]\njson_in_strings = \"decoded\"\n",
            quote(&listing.server.name)
        );
    }
    for class in
        Class::ALL.into_iter().filter(|class| proposals.iter().any(|proposal| proposal.class == *class))
    {
        text += &format!("\n[profiles.{profile}.proposed.{class}]\n");
        for proposal in proposals.iter().filter(|proposal| proposal.class == class) {
            let arguments: Vec<_> = proposal
                .arguments
                .iter()
                .map(|(name, shape)| format!(" {} = \"{shape}\"", key(name)))
                .collect();
            let end = if arguments.is_empty() { "" } else { " " };
            text += &format!(
                "{} = {{{}{end}}}  # {}\n",
                key(&proposal.tool),
                arguments.join(","),
                printable(&proposal.why)
            );
        }
    }
    text.trim_end().to_owned()
}

/// Writes only if the config will still load.
fn append(source: &Source, draft: &str) -> Result<()> {
    let addition = format!("\n{draft}\n");
    let whole = Source { text: source.text.clone() + &addition, ..source.clone() };
    Config::parse(whole, &ConfigFlags::default())
        .context("the draft does not fit the config as it is, so merge it by hand")?;
    let mut file = crate::home::private_file().append(true).open(&source.path)?;
    Ok(file.write_all(addition.as_bytes())?)
}
