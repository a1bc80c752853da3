//! The gate's port: TLS, HTTP/1.1 and HTTP/2.

mod body;
mod front;
mod lobby;
mod routes;
mod socket;
mod urls;

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use axum::{
    Router,
    response::{IntoResponse, Response},
};
pub use body::read_body;
pub use front::{Arrival, ClientCertificate, Peer};
use http::header;
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::{
        conn::auto,
        graceful::{GracefulShutdown, Watcher},
    },
};
use lobby::{Lobby, Source};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    time::timeout,
};
use tokio_rustls::TlsAcceptor;
pub use urls::{CertificatePort, PublicUrl, Urls};

use crate::{audit::Event, gate::GateRef, identity::Binding};

const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// Also how long an idle HTTP/1.1 connection is kept.
const HEADER_TIME: Duration = Duration::from_secs(120);

const DRAIN_TIME: Duration = Duration::from_secs(5);
const LARGEST_HEAD: u32 = 32 * 1024;
const MOST_STREAMS: u32 = 256;
/// On one port. Fewer, if the system allows too few open files.
const MOST_CONNECTIONS: u64 = 16_384;
/// Of those, the ones on which no agent has proved itself yet.
const MOST_STRANGERS: usize = 1024;

struct Server {
    gate: GateRef,
    tls: TlsAcceptor,
    http: auto::Builder<TokioExecutor>,
    routes: Router,
    agents: Arc<Lobby>,
    asks_for_certificates: bool,
}

/// Serves until the gate stops, then gives calls that are under way a moment to finish.
pub async fn serve(gate: GateRef, socket: TcpListener, asks_for_certificates: bool) -> anyhow::Result<()> {
    let mut http = auto::Builder::new(TokioExecutor::new());
    http.http1()
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_TIME)
        .max_buf_size(LARGEST_HEAD as usize);
    http.http2()
        .timer(TokioTimer::new())
        .max_header_list_size(LARGEST_HEAD)
        .max_concurrent_streams(MOST_STREAMS)
        .keep_alive_interval(HEADER_TIME);
    let tls = if asks_for_certificates {
        gate.certificates.config_that_asks_clients()
    } else {
        gate.certificates.server_config()
    };
    let (tls, routes) = (Arc::new(tls?).into(), routes::routes(gate.clone(), asks_for_certificates));
    // Each call under way also needs a connection to its debugger.
    let files = rlimit::increase_nofile_limit(2 * MOST_CONNECTIONS).unwrap_or(1024);
    let most = (files / 2).min(MOST_CONNECTIONS) as usize;
    let for_strangers = MOST_STRANGERS.min(most / 2);
    let (strangers, agents) = (Lobby::new(for_strangers), Lobby::new(most - for_strangers));
    let server = Arc::new(Server { gate, tls, http, routes, agents, asks_for_certificates });
    let connections = GracefulShutdown::new();
    while let Some(accepted) = server.gate.stopping.run_until_cancelled(socket.accept()).await {
        match accepted {
            Ok((stream, peer)) => {
                let (place, lost) = strangers.enter(peer.ip());
                let (server, watcher) = (server.clone(), connections.watcher());
                tokio::spawn(async move {
                    tokio::select! {
                        biased;
                        Ok(source) = lost => server.report_loss(&source, peer),
                        () = server.connection(stream, peer, place, watcher) => {}
                    }
                });
                // One that has lost its place is closed before the next is taken.
                tokio::task::yield_now().await;
            }
            Err(error) => {
                tracing::warn!("a connection could not be accepted: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
    drop(socket);
    let _ = timeout(DRAIN_TIME, connections.shutdown()).await;
    Ok(())
}

impl Server {
    fn report_loss(&self, source: &Source, peer: SocketAddr) {
        if let Source::Account(_) = source {
            let cause = "the port is full, and this connection was the oldest of the agent that has the most";
            self.gate.audit.turned_away(Event::Connect, None, cause, peer.into());
        }
    }

    async fn connection(
        self: &Arc<Self>,
        stream: TcpStream,
        peer: SocketAddr,
        place: lobby::Place,
        watcher: Watcher,
    ) {
        let _ = stream.set_nodelay(true);
        let handshake = self
            .gate
            .stopping
            .run_until_cancelled(timeout(HANDSHAKE_TIME, Box::pin(self.handshake(stream, peer))));
        let Some(Ok(Some(stream))) = handshake.await else { return };
        let certificate = stream.get_ref().1.peer_certificates().and_then(|chain| {
            Some(Arc::new(ClientCertificate {
                binding: Binding::to_certificate(chain.first()?),
                chain: chain.to_vec(),
            }))
        });
        let connection = Arc::new(front::Connection {
            peer,
            asks_for_certificates: self.asks_for_certificates,
            certificate,
            place: place.into(),
            agents: self.agents.clone(),
        });
        let service = hyper::service::service_fn(|request: http::Request<_>| {
            let (server, connection) = (self.clone(), connection.clone());
            let request = request.map(|body| axum::body::Body::new(body::Drained(Some(body))));
            async move {
                Ok::<_, Infallible>(front::admit(&server.gate, &server.routes, connection, request).await)
            }
        });
        if let Err(error) = watcher.watch(self.http.serve_connection(TokioIo::new(stream), service)).await {
            tracing::debug!("the connection from {peer} ended: {error}");
        }
    }

    async fn handshake(
        &self,
        mut stream: TcpStream,
        peer: SocketAddr,
    ) -> Option<tokio_rustls::server::TlsStream<socket::Socket>> {
        let mut first = [0];
        stream.peek(&mut first).await.ok()?;
        let report = |cause: &str| self.gate.audit.turned_away(Event::Connect, None, cause, peer.into());
        if first[0].is_ascii_uppercase() {
            report("it spoke plain HTTP; give the client, or the tunnel, a URL that starts with https://");
            let answer = "HTTP/1.1 400 Bad Request\r\nconnection: close\r\n\r\nThis gate speaks only TLS. Use https://\n";
            // Closing with the request unread would reset the connection before the answer is seen.
            let _ = stream.try_read(&mut vec![0; LARGEST_HEAD as usize]);
            let _ = stream.write_all(answer.as_bytes()).await;
            return None;
        }
        let stream = self.tls.accept(socket::Socket(stream)).await.inspect_err(|error| {
            if let Some(cause) = error.get_ref().and_then(|inner| inner.downcast_ref()) {
                report(&explain_handshake(cause));
            }
        });
        stream
            .ok()
            .filter(|stream| stream.get_ref().1.alpn_protocol() != Some(breakgate_certs::ACME_PROTOCOL))
    }
}

fn explain_handshake(error: &rustls::Error) -> String {
    use rustls::AlertDescription::{
        BadCertificate, CertificateExpired, CertificateUnknown, DecryptError, UnknownCA,
    };
    let advice = match error {
        rustls::Error::AlertReceived(UnknownCA | BadCertificate | CertificateUnknown | DecryptError) => {
            "it does not trust the gate's certificate; give it the output of `breakgate ca`, or let it join \
             with a new invite"
        }
        rustls::Error::AlertReceived(CertificateExpired) => {
            "by its clock the gate's certificate is not valid; set this machine's clock"
        }
        other => return other.to_string(),
    };
    advice.into()
}

/// JSON that no cache may keep.
pub fn json_response(value: &serde_json::Value) -> Response {
    ([(header::CONTENT_TYPE, "application/json"), (header::CACHE_CONTROL, "no-store")], value.to_string())
        .into_response()
}
