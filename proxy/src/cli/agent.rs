//! The commands of the agent's machine: `join`, `connect`, `tools` and `call`.

use std::{collections::BTreeMap, process::ExitCode, time::Duration};

use anyhow::{Context, Result, anyhow};
use breakgate_policy::{Json, ToolCall};
use serde_json::json;

use super::{
    choice::{Choice, Workload},
    output::{Output, note, program, shell_word, table},
};
use crate::{
    connector::{Conversation, Enrolment, KeyStore, Link, relay},
    home::Home,
    protocol::Ask,
    text::cut,
};

/// How long `connect` holds a request for a gate that may be restarting.
const RESTART_PATIENCE: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
pub struct Join {
    /// The link that `breakgate invite` printed, or - to read it from standard input
    link: String,
    /// Keep the key in a file that only this user can read, and not in the OS keyring
    #[arg(long, env = "BREAKGATE_NO_KEYRING", value_parser = clap::builder::FalseyValueParser::new())]
    no_keyring: bool,
}

#[derive(clap::Args)]
pub struct Connect {
    /// Which enrolment, if this machine has several: its label, agent name or host
    #[arg(conflicts_with = "token_file")]
    gate: Option<String>,
    /// What a debugger may ask of the client, if the gate allows that too [default: nothing]
    #[arg(long, value_delimiter = ',', value_name = "KINDS")]
    allow: Vec<Ask>,
    #[command(flatten)]
    workload: Workload,
}

#[derive(clap::Args)]
pub struct Tools {
    #[command(flatten)]
    choice: Choice,
}

#[derive(clap::Args)]
pub struct Call {
    tool: String,
    /// The arguments as a JSON object, or - to read them from standard input
    #[arg(value_name = "JSON", default_value = "{}")]
    arguments: String,
    #[command(flatten)]
    choice: Choice,
}

fn or_standard_input(argument: String) -> Result<String> {
    if argument != "-" {
        return Ok(argument);
    }
    let text = std::io::read_to_string(std::io::stdin()).context("standard input is not UTF-8 text")?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

pub fn parse_call(tool: String, arguments: String) -> Result<ToolCall> {
    let arguments = Json::parse(&or_standard_input(arguments)?).map_err(|error| {
        anyhow!(
            "the arguments are not valid JSON: {error}. If the shell eats the quotes, give - and pipe them in"
        )
    })?;
    ToolCall::new(tool, arguments).map_err(|cause| anyhow!(cause))
}

impl Join {
    pub async fn run(self, home: &Home, out: Output) -> Result<()> {
        let link = Link::parse(&or_standard_input(self.link)?)?;
        let store = if self.no_keyring { KeyStore::File } else { KeyStore::best() };
        let enrolment = Enrolment::join(home, &link, store).await?;

        // Clients start a server with few variables, and on another PATH.
        let (command, label) = (std::env::current_exe()?.to_string_lossy().into_owned(), enrolment.label());
        let needed = [Home::VARIABLE]
            .into_iter()
            .chain((store == KeyStore::Keyring).then_some("DBUS_SESSION_BUS_ADDRESS"));
        let mut env: BTreeMap<_, _> =
            needed.filter_map(|name| Some((name, std::env::var(name).ok()?))).collect();
        env.entry(Home::VARIABLE).and_modify(|path| *path = home.path().to_string_lossy().into_owned());
        let server = json!({"command": command, "args": ["connect", label], "env": env});
        let variables: String = env
            .iter()
            .map(|(name, value)| format!(" --env {}", shell_word(&format!("{name}={value}"))))
            .collect();
        let add = format!("mcp add debugger{variables} -- {} connect {label}", shell_word(&command));

        let key = match enrolment.key_file(home) {
            None => "The key is in the OS keyring.".to_owned(),
            Some(file) => {
                let why = if self.no_keyring {
                    "As asked, no keyring is used"
                } else {
                    "This machine has no keyring"
                };
                format!("{why}, so the key is in a file that only you can read: {}", file.display())
            }
        };
        let words = format!(
            "Joined {} as {}, with the role {}.\n{key}\n\n\
             Claude Code:\n  claude {add}\n\nCodex:\n  codex {add}\n\n\
             Cursor (~/.cursor/mcp.json), Gemini CLI (~/.gemini/settings.json) and Claude Desktop:\n  {}\n\n\
             VS Code (.vscode/mcp.json):\n  {}\n\n\
             To try it here: {} tools\n\
             On a hub, name it in an upstream's table: gate = \"{label}\"",
            enrolment.url,
            enrolment.agent,
            enrolment.role,
            json!({"mcpServers": {"debugger": server}}),
            json!({"servers": {"debugger": server}}),
            program()
        );
        let data = json!({"gate": label, "url": enrolment.url, "name": enrolment.agent, "role": enrolment.role, "key_store": store, "server": server});
        out.either(&data, &words);
        if out.json && store == KeyStore::File {
            note(&key);
        }
        Ok(())
    }
}

impl Connect {
    pub async fn run(self, home: &Home) -> Result<()> {
        let mut gate =
            Conversation::new(self.workload.or_enrolment(home, self.gate.as_deref(), RESTART_PATIENCE)?);
        gate.allowed = self.allow.into_iter().collect();
        relay(gate).await;
        Ok(())
    }
}

impl Tools {
    pub async fn run(self, home: &Home, out: Output) -> Result<()> {
        let gate = Conversation::new(self.choice.client(home)?);
        let tools = gate
            .ask("tools/list", &Json::object([]))
            .await?
            .take("tools")
            .context("the gate's answer has no tools")?;
        let row = |tool: &Json| {
            let text = |key| tool.get(key).and_then(Json::as_str).unwrap_or_default();
            [
                text("name").to_owned(),
                cut(text("description").trim().lines().next().unwrap_or_default(), 100).to_owned(),
            ]
        };
        out.either(&tools, &table(["TOOL", "DESCRIPTION"], tools.items().iter().map(row)));
        Ok(())
    }
}

/// A tool's result as text, and whether it is a failure.
pub fn result_text(result: &Json) -> (String, bool) {
    let content = result.get("content").map_or(&[][..], Json::items);
    let text =
        |item: &Json| item.get("text").and_then(Json::as_str).map_or_else(|| item.to_string(), String::from);
    let text = if content.is_empty() {
        result.to_string()
    } else {
        content.iter().map(text).collect::<Vec<_>>().join("\n")
    };
    (text, result.get("isError") == Some(&Json::Bool(true)))
}

pub async fn call(gate: &Conversation, call: &ToolCall) -> Result<Json> {
    gate.ask(
        "tools/call",
        &Json::object([("name", call.name().into()), ("arguments", call.arguments().clone())]),
    )
    .await
}

impl Call {
    pub async fn run(self, home: &Home, out: Output) -> Result<ExitCode> {
        let wanted = parse_call(self.tool, self.arguments)?;
        let result = call(&Conversation::new(self.choice.client(home)?), &wanted).await?;
        let (text, failed) = result_text(&result);
        if failed && !out.json {
            note(&text)
        } else {
            out.either(&result, &text)
        }
        Ok(if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }
}
