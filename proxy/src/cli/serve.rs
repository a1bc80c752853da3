//! `serve`.

use std::time::Duration;

use anyhow::Result;
use breakgate_policy::DEFAULT_ROLE;
use futures_util::future::join_all;

use super::output::{note, program, say};
use crate::{
    config::{ConfigFlags, ListenFlags},
    gate::{Gate, GateRef},
    home::Home,
    text::printable,
};

/// How long the first report waits for a debugger.
const REPORT_PATIENCE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Serve {
    #[command(flatten)]
    listen: ListenFlags,
    #[command(flatten)]
    config: ConfigFlags,
}

impl Serve {
    pub async fn run(self, home: Home, logs_json: bool) -> Result<()> {
        let started = Gate::start(home, self.config, self.listen).await?;
        let gate = started.gate.clone();
        let say: fn(&str) = match (logs_json, started.audits_to_stdout) {
            (true, _) => |line| tracing::info!("{}", printable(line.trim())),
            (false, true) => note,
            (false, false) => say,
        };
        say(&format!("breakgate listens on {}, with TLS", gate.address));
        for url in gate.urls.public() {
            let reach = if url.is_loopback() {
                " (only this machine can reach it; for others, use --listen, --public-url or --ngrok)"
            } else {
                ""
            };
            say(&format!("  MCP URL    {}{reach}", url.resource));
        }
        if let Some(url) = gate.urls.for_certificates() {
            say(&format!("  With client certificates  {}", url.resource));
        }
        if gate.settings().config.issuers.iter().any(|issuer| issuer.sign_in.is_some()) {
            say(&format!("  Company sign-in returns to  {}/callback", gate.urls.first().origin));
        }
        let renewed = if started.authority_was_reissued {
            " (reissued for new names: pins hold, but copies of the file are stale)"
        } else {
            ""
        };
        say(&format!("  Authority  {}{renewed}", gate.home.authority_file()?.display()));
        if let Some(listener) = &started.metrics {
            say(&format!("  Metrics    http://{}/metrics", listener.local_addr()?));
        }
        if gate.store.is_paused()? {
            say("  All agents are paused. To end that: breakgate resume");
        }
        let report = async {
            report_upstreams(&gate, say).await;
            if let Some(cause) = &*gate.inspected.load() {
                say(&format!("  Not serving while {cause}"));
            }
            let browser = if gate.urls.first().is_public_tunnel() { " --browser" } else { "" };
            say(&format!("Next, invite an agent: {} invite NAME{browser}", program()));
            Ok(())
        };
        started.run(report).await
    }
}

/// Starts each upstream's first session, and says what came of it.
pub async fn report_upstreams(gate: &GateRef, say: fn(&str)) {
    let settings = gate.settings();
    let report = settings.upstreams.iter().map(|upstream| {
        let starting = upstream.clone();
        let opened = tokio::spawn(async move { starting.session(None).await.map(drop) });
        async {
            let opened = tokio::time::timeout(REPORT_PATIENCE, opened).await;
            let view = upstream.view();
            let state = match opened {
                Ok(Ok(Ok(()))) => view.summary(&settings.role(DEFAULT_ROLE)),
                Ok(Ok(Err(failure))) => format!("it {failure}"),
                _ => "it is still starting".into(),
            };
            format!("  Guards     {} at {}: {state}", view.label(), view.config.endpoint.transport)
        }
    });
    join_all(report).await.iter().for_each(|line| say(line));
    if gate.discovers(&settings.config) {
        say(
            "  Looks for  this user's x64dbg, x32dbg, ida-pro-mcp and ida-mcp-server, as they open and close. To name another, use --upstream",
        );
    }
    settings.warn_of_idle_settings();
}
