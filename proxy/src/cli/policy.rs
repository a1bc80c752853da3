//! `policy check`, `explain` and `pin`.

use std::{process::ExitCode, sync::Arc, time::Duration};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use breakgate_policy::{Classed, Context, DEFAULT_ROLE, Reason, Role, ToolCall, Verdict};
use futures_util::future::join_all;
use serde_json::{Value, json};

use super::{
    agent::parse_call,
    draft::Draft,
    operator::Operator,
    output::{Output, confirm, count, say, table},
};
use crate::{
    config::{Config, ConfigFlags, ProfileChoice},
    home::Home,
    store::{Pin, Store},
    upstream::{Surroundings, Upstream, View, idle_settings},
};

/// How long an upstream that has never been seen gets to list its tools.
const SURVEY_TIME: Duration = Duration::from_secs(20);

#[derive(clap::Subcommand)]
pub enum Policy {
    /// Find mistakes in the config, and rules that match nothing
    Check(ConfigFlags),
    /// Show a role's tools, or one call's class, verdict and deciding rule
    Explain(Explain),
    /// Propose a profile for a server that has none, from its live tool list
    Draft(Draft),
    /// Show how tools' definitions have changed, and accept the changes
    Pin(Accept),
}

#[derive(clap::Args)]
pub struct Explain {
    /// The tool of one call to explain
    tool: Option<String>,
    /// That call's arguments as a JSON object, or - to read them from standard input
    #[arg(value_name = "JSON", default_value = "{}")]
    arguments: String,
    #[arg(long, default_value = DEFAULT_ROLE)]
    role: String,
    /// For a caller with a Bearer token
    #[arg(long)]
    bearer: bool,
    #[command(flatten)]
    config: ConfigFlags,
}

#[derive(clap::Args)]
pub struct Accept {
    /// Only these tools
    tools: Vec<String>,
    /// Accept what is shown without being asked
    #[arg(long, short)]
    yes: bool,
}

/// The config that the flags name, or else the gate's. `--profile` alone stands for a server with that profile.
pub fn load(operator: &Operator, flags: &ConfigFlags) -> Result<Config> {
    if flags.names_a_source() {
        return Config::load(&operator.home, flags);
    }
    let mut served = operator.flags();
    if flags.profile.is_some() {
        (served.profile, served.upstream, served.command) =
            (flags.profile.clone(), None, flags.profile.iter().cloned().collect());
        (served.upstream_token_file, served.upstream_token_env) = (None, None);
    }
    Config::load(&operator.home, &served)
}

/// The config's upstreams, outside a gate. They call no tool and pin nothing.
pub fn upstreams(home: &Home, config: &Config) -> Result<Vec<Arc<Upstream>>> {
    let around = Surroundings {
        store: Arc::new(Store::open(home)?),
        audit: None,
        notices: tokio::sync::broadcast::Sender::new(1),
        own_listener: None,
    };
    let around = Arc::new(around);
    config.upstreams.iter().map(|config| Upstream::new(config.clone(), around.clone())).collect()
}

/// What is known of each upstream. One is asked only if its config names no profile.
async fn survey(home: &Home, config: &Config) -> Result<Vec<Arc<View>>> {
    let ask = async |upstream: Arc<Upstream>| {
        if !matches!(upstream.view().config.profile, ProfileChoice::Named(_)) {
            let _ = tokio::time::timeout(SURVEY_TIME, upstream.session(None)).await;
        }
        upstream.view()
    };
    Ok(join_all(upstreams(home, config)?.into_iter().map(ask)).await)
}

impl Policy {
    pub async fn run(self, home: Home, out: Output) -> Result<ExitCode> {
        let operator = Operator::open(home)?;
        match self {
            Policy::Check(flags) => return check(&operator, &flags, out).await,
            Policy::Explain(explain) => explain.run(&operator, out).await?,
            Policy::Draft(draft) => draft.run(&operator, out).await?,
            Policy::Pin(accept) => accept.run(&operator, out).await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

async fn check(operator: &Operator, flags: &ConfigFlags, out: Output) -> Result<ExitCode> {
    let (mut problems, mut notes) = (Vec::new(), Vec::new());
    match load(operator, flags) {
        Err(error) => problems.push(format!("{error:#}")),
        Ok(config) => {
            let views = survey(&operator.home, &config).await?;
            let ambiguous = views.iter().filter(|view| !view.rival_profiles.is_empty());
            problems.extend(
                ambiguous
                    .map(|view| format!("{}: {}", view.name(), view.summary(&Role::empty(DEFAULT_ROLE)))),
            );
            problems.extend(idle_settings(&config, &views));
            if views.is_empty() || !views.iter().all(|view| view.is_known()) {
                notes.push("Tool names in rules were not checked: each upstream needs a `profile`, or has to be running.".to_owned());
            }
            if !config.proposed_tools.is_empty() {
                notes.push(format!(
                    "These have only a proposed class, and stay hidden: {}",
                    config.proposed_tools.join(", ")
                ));
            }
        }
    }
    let verdict = if problems.is_empty() {
        "No problems were found.".into()
    } else {
        format!("{} found.", count(problems.len(), "problem"))
    };
    let words = [&problems[..], &notes, &[verdict]].concat().join("\n");
    out.either(&json!({"ok": problems.is_empty(), "problems": problems, "notes": notes}), &words);
    Ok(if problems.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Explain {
    async fn run(self, operator: &Operator, out: Output) -> Result<()> {
        let config = load(operator, &self.config)?;
        let role = config.roles.get(&self.role).map_err(|cause| anyhow!(cause))?;
        let mut views = survey(&operator.home, &config).await?;
        views.retain(|view| !view.known_tools().is_empty());
        ensure!(
            !views.is_empty(),
            "no debugger's tools are known; start the debugger, or name its profile with --profile"
        );
        let Some(tool) = self.tool else {
            explain_role(role, &views, self.bearer, out);
            return Ok(());
        };
        let call = parse_call(tool, self.arguments)?;
        let in_view = |view: &'_ Arc<View>| {
            let unprefixed = view
                .classifier
                .prefixes
                .iter()
                .filter_map(|prefix| call.name().strip_prefix(prefix)?.strip_prefix('_'));
            let tool =
                [call.name()].into_iter().chain(unprefixed).find(|tool| view.known_tools().contains(tool))?;
            Some((view.clone(), call.renamed(tool)))
        };
        let (view, call) = views.iter().find_map(in_view).unwrap_or_else(|| (views[0].clone(), call.clone()));
        explain_call(role, &view, call, self.bearer, out);
        Ok(())
    }
}

const CHANGED: &str = "its definition has changed; run: breakgate policy pin";

fn explain_call(role: &Role, view: &View, call: ToolCall, bearer: bool, out: Output) {
    let (tool, known) = (call.name().to_owned(), view.known_tools());
    let (class, verdict, rule, advice) = match role
        .decide(call, Context { classifier: &view.classifier, paths: &view.paths, bearer })
    {
        Ok(permit) => (permit.class(), Verdict::Allow, permit.rule().to_owned(), None),
        Err(refused) => {
            let advice = match &refused.reason {
                Reason::Form(advice) => Some(advice.clone()),
                Reason::Hidden if known.contains(&tool.as_str()) => {
                    Some("The tool is hidden from this role.".into())
                }
                Reason::Hidden => {
                    Some(format!("No such tool is known; {}", breakgate_policy::did_you_mean(&tool, known)))
                }
                Reason::NeedsApproval => None,
            };
            (refused.class, refused.verdict(), refused.rule.to_string(), advice)
        }
    };
    let (verdict, rule) =
        if view.has_changed(&tool) { (Verdict::Deny, CHANGED.into()) } else { (verdict, rule) };
    let data = json!({"upstream": view.name(), "tool": tool, "role": role.name, "class": class, "verdict": verdict, "rule": rule, "advice": advice});
    let words =
        format!("class    {class}\nverdict  {verdict}\nrule     {rule}\n{}", advice.unwrap_or_default());
    out.either(&data, words.trim_end());
}

fn explain_role(role: &Role, views: &[Arc<View>], bearer: bool, out: Output) {
    let mut rows = Vec::new();
    for view in views {
        for tool in view.known_tools() {
            let listed = view.shows(role, tool);
            // What leaves the guarded forms is shown only where the role may do more with it than be refused.
            let is_telling = |form: &Classed| {
                form.guarded || role.at_best(tool, &view.classifier, *form, bearer).0 != Verdict::Deny
            };
            for form in view.classifier.outcomes(tool).filter(is_telling) {
                let (verdict, rule) = if view.has_changed(tool) {
                    (Verdict::Deny, CHANGED)
                } else {
                    role.at_best(tool, &view.classifier, form, bearer)
                };
                rows.push(json!({"upstream": view.name(), "tool": tool, "listed": listed, "class": form.class, "guarded": form.guarded, "verdict": verdict, "rule": rule}));
            }
        }
    }
    let cells = |row: &Value| {
        let text = |key: &str| row[key].as_str().unwrap_or_default().to_owned();
        let class = text("class") + if row["guarded"] == true { "" } else { " (unguarded)" };
        [
            text("upstream"),
            text("tool"),
            class,
            if row["listed"] == true { text("verdict") } else { "hidden".into() },
            text("rule"),
        ]
    };
    let words = table(["UPSTREAM", "TOOL", "CLASS", "VERDICT", "RULE"], rows.iter().map(cells));
    out.either(&Value::Array(rows), &words);
}

impl Accept {
    async fn run(self, operator: &Operator, out: Output) -> Result<()> {
        let mut changed = operator.store.pins(None)?;
        changed.retain(|pin| {
            pin.changed_to.is_some() && (self.tools.is_empty() || self.tools.contains(&pin.tool))
        });
        if let Some(stray) = self.tools.iter().find(|tool| !changed.iter().any(|pin| pin.tool == **tool)) {
            bail!("the gate has seen no change to a tool named {stray}");
        }
        let (mut report, upstreams) =
            (Vec::new(), operator.config().map(|config| config.upstreams).unwrap_or_default());
        for pin in &changed {
            let difference = difference(pin)?;
            if !out.json {
                say(&format!("{} of {} has changed:\n{difference}", pin.tool, pin.upstream));
            }
            let accepted = self.yes || (!out.json && confirm("Accept the new definition? [y/N]"));
            if accepted {
                operator.store.accept_change(
                    pin,
                    upstreams.iter().any(|upstream| upstream.name == pin.upstream && upstream.is_gate()),
                )?;
                operator
                    .done(
                        crate::audit::Event::Policy,
                        None,
                        &format!("accepted the new definition of {} on {}", pin.tool, pin.upstream),
                    )
                    .await?;
            }
            report.push(json!({"upstream": pin.upstream, "tool": pin.tool, "difference": difference, "accepted": accepted}));
        }
        let accepted = report.iter().filter(|change| change["accepted"] == true).count();
        let words = match changed.len() - accepted {
            0 if accepted == 0 => "The gate has seen no changed definition.".to_owned(),
            0 => format!("Accepted {}.", count(accepted, "change")),
            left => format!(
                "Accepted {}; {} still hidden. To accept without being asked, add --yes.",
                count(accepted, "change"),
                count(left, "tool")
            ),
        };
        out.either(&Value::Array(report), &words);
        Ok(())
    }
}

fn difference(pin: &Pin) -> Result<String> {
    let pretty = |text: &str| {
        serde_json::from_str::<Value>(text).map(|value| format!("{value:#}\n")).context("a pin is damaged")
    };
    let (old, new) = (pin.definition.as_str(), pin.changed_to.as_deref().unwrap_or_default());
    let (mut before, mut after) = (pretty(old)?, pretty(new)?);
    // Only the spelling of a number differs, which the pretty form loses.
    if before == after {
        (before, after) = (format!("{old}\n"), format!("{new}\n"));
    }
    Ok(diffy::DiffOptions::new()
        .set_original_filename("pinned")
        .set_modified_filename("now")
        .create_patch(&before, &after)
        .to_string())
}
