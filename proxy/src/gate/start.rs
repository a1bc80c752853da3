//! Putting a gate together, running it, and stopping it.

use std::{io, net::SocketAddr, sync::Arc};

use anyhow::{Context, Result, anyhow, ensure};
use arc_swap::ArcSwap;
use breakgate_certs::{OwnCertificate, Resolver};
use futures_util::future::try_join_all;
use tokio::{net::TcpSocket, sync::broadcast};
use tokio_util::sync::CancellationToken;

use super::{Gate, GateRef, Served, Settings, export_authority};
use crate::{
    approvals::Approvals,
    audit::{self, Audit},
    config::{Config, ConfigFlags, ListenFlags},
    control,
    home::Home,
    identity::Identity,
    listener::{self, CertificatePort, PublicUrl, Urls},
    store::Store,
    tunnel::{acme, ngrok::Ngrok},
    upstream::{self, Surroundings, Upstream},
};

/// A gate whose port is open.
pub struct Started {
    pub gate: GateRef,
    /// Clients that trust the authority's certificate as a file need it anew.
    pub authority_was_reissued: bool,
    pub audits_to_stdout: bool,
    socket: tokio::net::TcpListener,
    certificate_socket: Option<tokio::net::TcpListener>,
    control: control::Channel,
    pub metrics: Option<tokio::net::TcpListener>,
    ngrok: Option<Ngrok>,
}

impl Gate {
    pub async fn start(home: Home, flags: ConfigFlags, listen: ListenFlags) -> Result<Started> {
        let config = Arc::new(Config::load(&home, &flags)?);
        if config.discover == Some(false) {
            config.require_upstream()?;
        }
        let control = control::Channel::open(&home).await?;
        let store = Arc::new(Store::open(&home)?);
        let listening = &config.listening;
        let mut metrics = None;
        if let Some(address) = listen.metrics.or(listening.metrics) {
            let listener = bind(address).and_then(|socket| socket.listen(16));
            metrics =
                Some(listener.with_context(|| {
                    format!("the metrics can't be served on {address}; choose another port")
                })?);
        }
        let copies_to_stdout = listen.audit_stdout || listening.audit.copies_to_stdout;
        let audit = Arc::new(Audit::open(
            &home,
            audit::Options { copies_to_stdout, ..listening.audit },
            metrics.is_some(),
        )?);
        let own =
            listening.tls.clone().map(|tls| OwnCertificate::load(tls.certificate, tls.key)).transpose()?;
        ensure!(
            !listen.ngrok || (own.is_none() && listening.acme.is_none()),
            "ngrok brings its own certificate; with --ngrok, leave out [tls] and [acme]"
        );

        // Bound now, to learn the port, but closed to clients until the gate can answer.
        let wanted = listen.listen.unwrap_or(listening.listen);
        let cannot_listen = |error: io::Error| {
            anyhow!("the gate can't listen on {wanted}: {error}; choose another address with --listen")
        };
        let socket = bind(wanted).map_err(cannot_listen)?;
        let address = socket.local_addr()?;

        let (mut certificate_socket, mut certificate_port) = (None, listening.certificate_port.clone());
        if let Some(CertificatePort { listen, .. }) = &mut certificate_port {
            let socket = bind(*listen).with_context(|| {
                format!(
                    "the gate can't listen on {listen}; choose another address under [client_certificates]"
                )
            })?;
            (*listen, certificate_socket) = (socket.local_addr()?, Some(socket));
        }

        let notices = broadcast::Sender::new(256);
        let around = Arc::new(Surroundings {
            store: store.clone(),
            audit: Some(audit.clone()),
            notices: notices.clone(),
            own_listener: Some(address),
        });
        let settings = Settings::assemble(config.clone(), None, &[], &around)?;
        if config.discover != Some(true) {
            refuse_if_all_exposed(&settings.upstreams).await?;
        }

        let mut public_urls =
            if listen.public_url.is_empty() { listening.public_urls.clone() } else { listen.public_url };
        let names = match Urls::new(address, &public_urls, certificate_port.as_ref()) {
            // ngrok ends TLS, so its name is not needed here, and it is not known until ngrok has the authority's file.
            Err(_) if listen.ngrok => Vec::new(),
            urls => urls?.hosts(),
        };
        let authority_was_reissued = store.set_authority_names(&names)?;
        export_authority(&home, &store)?;
        let mut ngrok = None;
        if listen.ngrok {
            let (agent, url) =
                Ngrok::start(address, &home.authority_file()?, public_urls.first(), &config.secret_variables)
                    .await?;
            public_urls.splice(..public_urls.len().min(1), [PublicUrl { is_forwarded: true, ..url }]);
            ngrok = Some(agent);
        }
        let urls = Urls::new(address, &public_urls, certificate_port.as_ref())?;
        ensure!(
            listening.acme.is_none() || !urls.domains().is_empty(),
            "[acme] needs a public_url with the gate's domain name"
        );

        let url = urls.first();
        let is_publicly_trusted = url.is_public_tunnel() || listening.acme.is_some() || own.is_some();
        store.set_setting(
            Served::SETTING,
            &Served {
                url: url.origin.clone(),
                is_forwarded: url.is_forwarded,
                is_publicly_trusted,
                certificate_origin: urls.for_certificates().map(|url| url.origin.clone()),
                flags: flags.clone(),
            },
        )?;
        let acts = store.acts_after(0)?;
        let gate = Arc::new(Gate {
            certificates: Resolver::new(store.authority()?, own)?,
            identity: Identity::new(store.clone())?,
            oauth: Default::default(),
            presences: Default::default(),
            approvals: Approvals::new(audit.clone()),
            is_paused: store.is_paused()?.into(),
            last_act: 0.into(),
            inspected: Default::default(),
            stopping: CancellationToken::new(),
            settings: ArcSwap::from_pointee(settings),
            discovers_by_default: config.upstreams.is_empty(),
            found: Default::default(),
            ngrok_api_port: ngrok.as_ref().and_then(|ngrok| ngrok.api_port),
            home,
            store,
            address,
            urls,
            audit,
            notices,
            around,
            flags,
        });
        gate.look_for_inspector().await;
        gate.put_in_force(config.clone())?;
        gate.record_acts(&acts);
        gate.record_policy();
        gate.discover(&mut Default::default()).await;
        let socket = socket.listen(1024).map_err(cannot_listen)?;
        Ok(Started {
            gate,
            audits_to_stdout: copies_to_stdout,
            authority_was_reissued,
            socket,
            certificate_socket: certificate_socket.map(|socket| socket.listen(1024)).transpose()?,
            control,
            metrics,
            ngrok,
        })
    }

    /// Ends only if the gate has no metrics.
    async fn serve_metrics(
        &self,
        listener: Option<tokio::net::TcpListener>,
    ) -> Option<std::convert::Infallible> {
        self.audit.metrics.as_ref()?.serve(listener?, |metrics| self.measure(metrics)).await
    }

    /// Ends only if the gate has no use for ACME.
    async fn keep_certificate_current(&self) -> Option<std::convert::Infallible> {
        let settings = self.settings().config.listening.acme.clone()?;
        acme::keep_current(&settings, &self.urls.domains(), &self.store, &self.certificates).await
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // On Unix this only lets a restart have its port back. On Windows it would let others share it.
    socket.set_reuseaddr(cfg!(unix))?;
    socket.bind(address)?;
    Ok(socket)
}

/// With nothing left to serve, stopping is the surest way to be heard.
async fn refuse_if_all_exposed(upstreams: &[Arc<Upstream>]) -> Result<()> {
    let mut complaints = Vec::new();
    for upstream in upstreams {
        let Some(failure) = upstream.exposure().await else { return Ok(()) };
        complaints.push(format!("the debugger {} {failure}", upstream.view().name()));
    }
    ensure!(complaints.is_empty(), "{}", complaints.join("\n"));
    Ok(())
}

impl Started {
    /// Serves until Ctrl-C or SIGTERM, or until `alongside` fails.
    pub async fn run(mut self, alongside: impl Future<Output = Result<()>>) -> Result<()> {
        let gate = self.gate;
        let mut stop_signals = StopSignals::new().context("the gate can't listen for Ctrl-C")?;
        let serving = tokio::spawn(try_join_all(
            [(Some(self.socket), false), (self.certificate_socket, true)]
                .into_iter()
                .filter_map(|(socket, asks)| Some(listener::serve(gate.clone(), socket?, asks))),
        ));
        let outcome = tokio::select! {
            () = stop_signals.next() => Ok(()),
            Err(error) = alongside => Err(error),
            never = self.control.serve(|command| gate.obey(command)) => never,
            Some(error) = async { Some(self.ngrok.as_mut()?.ended().await) } => Err(error),
            never = gate.keep_up() => never,
            never = gate.follow_debuggers() => never,
            never = gate.watch_for_inspector() => never,
            Some(never) = gate.keep_certificate_current() => match never {},
            Some(never) = gate.serve_metrics(self.metrics) => match never {},
        };
        gate.stopping.cancel();
        let served = tokio::select! {
            served = serving => served?.map(drop),
            () = stop_signals.next() => Ok(()),
            never = self.control.serve(|command| gate.obey(command)) => never,
        };
        gate.presences.abandon_requests();
        gate.approvals.withdraw(|_, _| true, "the gate stopped");
        // Those requests write their last records.
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        let has_children =
            gate.settings().upstreams.iter().fold(false, |any, upstream| upstream.close() | any);
        let flushed = gate.audit.flush().await.context("the last audit records may be missing");
        if flushed.is_ok() {
            tracing::info!("the audit log's head is {}", gate.audit.head());
        }
        if has_children {
            tokio::time::sleep(upstream::EXIT_TIME / 5).await;
        }
        outcome.and(served).and(flushed)
    }
}

#[cfg(unix)]
struct StopSignals([tokio::signal::unix::Signal; 3]);
#[cfg(windows)]
struct StopSignals(tokio::signal::windows::CtrlC, tokio::signal::windows::CtrlClose);

impl StopSignals {
    #[cfg(unix)]
    fn new() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self([
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
            signal(SignalKind::quit())?,
        ]))
    }

    #[cfg(unix)]
    async fn next(&mut self) {
        futures_util::future::select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }

    #[cfg(windows)]
    fn new() -> io::Result<Self> {
        Ok(Self(tokio::signal::windows::ctrl_c()?, tokio::signal::windows::ctrl_close()?))
    }

    #[cfg(windows)]
    async fn next(&mut self) {
        tokio::select! { _ = self.0.recv() => {}, _ = self.1.recv() => {} }
    }
}
