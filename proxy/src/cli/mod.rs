//! The command line.

mod agent;
mod approve;
mod audit;
mod certificate;
mod choice;
mod completions;
mod delegate;
mod demo;
mod doctor;
mod draft;
mod invite;
mod keys;
mod operator;
mod output;
mod policy;
mod progress;
mod serve;
mod set_up;
mod token;
mod watch;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use output::Output;

use crate::{home::Home, text::printable_lines};

/// A secure-by-default gateway between AI agents and debuggers' MCP servers.
///
/// State lives in BREAKGATE_HOME, or else in this user's data folder.
#[derive(Parser)]
#[command(name = "breakgate", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print data as JSON
    #[arg(long, global = true)]
    json: bool,
    /// The least important messages to log: error, warn, info or debug
    #[arg(long, global = true, env = "BREAKGATE_LOG", default_value = "info", value_name = "LEVEL")]
    log: tracing::Level,
    /// Log as lines of text, or of JSON
    #[arg(long, global = true, env = "BREAKGATE_LOG_FORMAT", default_value = "text", value_parser = ["text", "json"])]
    log_format: String,
}

#[derive(Subcommand)]
enum Command {
    /// Run the gate in front of a debugger
    Serve(serve::Serve),
    /// Show a gate at work before a built-in sample debugger, on throwaway state
    Demo(demo::Demo),
    /// Make a single-use link by which an agent enrols
    Invite(invite::Invite),
    /// On the agent's machine: make a key, and enrol it with a link
    Join(agent::Join),
    /// On the agent's machine: be a stdio MCP server that relays to a joined gate
    Connect(agent::Connect),
    /// On the agent's machine: list the tools that this agent may use
    Tools(agent::Tools),
    /// On the agent's machine: call a tool
    Call(agent::Call),
    /// On the agent's machine: make a link by which a sub-agent joins, with no more rights than this agent has
    Delegate(delegate::Delegate),
    /// Issue a client certificate, to which an agent's tokens are then bound
    Certificate(certificate::Certificate),
    /// Issue, list, rotate, extend and revoke agents' access
    #[command(subcommand)]
    Token(token::Token),
    /// Replace the gate's own keys
    #[command(subcommand)]
    Keys(keys::Keys),
    /// Print the certificate of the gate's authority, as PEM
    Ca(keys::Ca),
    /// Check, explain, draft and pin the policy
    #[command(subcommand)]
    Policy(policy::Policy),
    /// See debuggers, agents and calls as they happen, and answer approvals
    Watch,
    /// List the calls that wait for approval
    Approvals,
    /// Show a waiting call, and let it run
    Approve(approve::Approve),
    /// Show a waiting call, and refuse it
    Deny(approve::Deny),
    /// Refuse every agent's calls until `resume`
    Pause,
    /// End a pause
    Resume,
    /// Read, verify and report on the audit log
    #[command(subcommand)]
    Audit(audit::Audit),
    /// Check each link between agent and debugger, and say what to do
    Doctor(doctor::Doctor),
    /// Print a script that completes these commands in a shell
    Completions(completions::Completions),
    /// Be the sample debugger that `demo` runs, on stdio
    #[command(hide = true)]
    SampleDebugger,
}

pub fn run() -> ExitCode {
    let cli = Cli::parse();
    // The demo tells its own story.
    let is_demo = matches!(cli.command, Command::Demo(_)) && cli.log == tracing::Level::INFO;
    let level = if is_demo { tracing::Level::WARN } else { cli.log };
    let logger =
        tracing_subscriber::fmt().with_writer(std::io::stderr).with_max_level(level).with_target(false);
    let logs_json = cli.log_format == "json";
    if logs_json {
        logger.json().flatten_event(true).init()
    } else {
        logger.init()
    }
    match start(cli) {
        Ok(status) => status,
        Err(error) if logs_json => {
            tracing::error!("{}", printable_lines(&format!("{error:#}")));
            ExitCode::FAILURE
        }
        Err(error) => {
            eprintln!("breakgate: {}", printable_lines(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

fn start(cli: Cli) -> Result<ExitCode> {
    // One thread: the work per call is small, and waking a second would cost more than it does.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome =
        runtime.block_on(dispatch(cli.command, Output { json: cli.json }, cli.log_format == "json"));
    // A read of standard input can't be interrupted, so it is not waited for.
    runtime.shutdown_background();
    outcome
}

async fn dispatch(command: Command, out: Output, logs_json: bool) -> Result<ExitCode> {
    let home = Home::locate;
    match command {
        Command::Call(call) => return call.run(&home()?, out).await,
        Command::Policy(policy) => return policy.run(home()?, out).await,
        Command::Doctor(doctor) => return doctor.run(home()?, out).await,
        Command::Serve(serve) => serve.run(home()?, logs_json).await?,
        Command::Demo(demo) => demo.run().await?,
        Command::Invite(invite) => invite.run(home()?, out).await?,
        Command::Join(join) => join.run(&home()?, out).await?,
        Command::Connect(connect) => connect.run(&home()?).await?,
        Command::Tools(tools) => tools.run(&home()?, out).await?,
        Command::Delegate(delegate) => delegate.run(&home()?, out).await?,
        Command::Certificate(certificate) => certificate.run(home()?, out).await?,
        Command::Token(token) => token.run(home()?, out).await?,
        Command::Keys(keys) => keys.run(home()?, out).await?,
        Command::Ca(ca) => ca.run(home()?, out)?,
        Command::Audit(audit) => audit.run(&home()?, out)?,
        Command::Watch => watch::run(home()?).await?,
        Command::Approvals => approve::list(&home()?, out).await?,
        Command::Approve(approve) => approve.run(&home()?, out).await?,
        Command::Deny(deny) => deny.run(&home()?, out).await?,
        Command::Pause | Command::Resume => {
            let is_paused = matches!(command, Command::Pause);
            let words = approve::set_paused(&operator::Operator::open(home()?)?, is_paused).await?;
            out.either(&serde_json::json!({"paused": is_paused}), words);
        }
        Command::Completions(completions) => completions.run(),
        Command::SampleDebugger => crate::sample::serve()?,
    }
    Ok(ExitCode::SUCCESS)
}
