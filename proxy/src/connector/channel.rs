//! HTTPS to one gate.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use breakgate_certs::Pin;
use bytes::Bytes;
use http::{HeaderMap, Method, Request, header};
use http_body_util::Full;
use rustls::pki_types::ServerName;
use serde_json::Value;
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::{
    listener::PublicUrl,
    text::{cut, printable},
    wire::{Dial, Pool, Repeatable, Reply, RpcError, SendError},
};

const CONNECT_TIME: Duration = Duration::from_secs(10);
/// A gate starts each answer within seconds, and then keeps it alive every fifteen.
const LONGEST_SILENCE: Duration = Duration::from_secs(60);
const LARGEST_DOCUMENT: usize = 64 * 1024;

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error(
        "the gate at {0} is not reachable: {1}. Check that it is running, and that this machine can reach that address"
    )]
    Unreachable(String, String),
    #[error(
        "the server at {0} is not the gate that the link names: {1}. If its operator ran `keys reset` or changed \
         its address, ask for a new invite"
    )]
    NotTheGate(String, String),
    #[error("the gate's answer was lost: {0}. The request may have run, and was not sent again")]
    Lost(String),
    #[error("{0}")]
    NoGrant(String),
    #[error("the gate refused: {description}")]
    Refused { code: String, description: String, rpc: Option<Box<RpcError>> },
}

impl ClientError {
    pub(super) fn is(&self, oauth_error: &str) -> bool {
        matches!(self, Self::Refused { code, .. } if code == oauth_error)
    }
}

struct Tls {
    url: PublicUrl,
    name: ServerName<'static>,
    connector: TlsConnector,
    pin: Option<Pin>,
    /// How long to keep knocking at a gate that may be restarting.
    patience: Duration,
}

impl Dial for Tls {
    type Stream = TlsStream<TcpStream>;
    type Error = ClientError;

    async fn dial(&self) -> Result<Self::Stream, ClientError> {
        let start = Instant::now();
        loop {
            let connect = async {
                let stream = TcpStream::connect((self.url.host.as_str(), self.url.port)).await?;
                stream.set_nodelay(true)?;
                self.connector.connect(self.name.clone(), stream).await
            };
            let error = match timeout(CONNECT_TIME, connect)
                .await
                .unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
            {
                Ok(stream) => return Ok(stream),
                Err(error) => error,
            };
            let origin = self.url.origin.clone();
            if let Some(rustls::Error::InvalidCertificate(cause)) =
                error.get_ref().and_then(|inner| inner.downcast_ref())
            {
                let cause = match cause {
                    rustls::CertificateError::UnknownIssuer => {
                        let trusted = self
                            .pin
                            .map_or("an authority that this machine trusts", |_| "the pinned authority");
                        format!("its certificate is not from {trusted}")
                    }
                    other => printable(&other.to_string()),
                };
                return Err(ClientError::NotTheGate(origin, cause));
            }
            if start.elapsed() >= self.patience {
                return Err(ClientError::Unreachable(origin, error.to_string()));
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }
}

pub struct Channel(Pool<Tls>);

impl Channel {
    /// With no pin, the system's roots are trusted.
    pub fn new(url: PublicUrl, pin: Option<Pin>, patience: Duration) -> anyhow::Result<Self> {
        let trust = pin.map_or_else(breakgate_certs::public_client_config, Pin::client_config)?;
        let (name, connector) = (url.host.clone().try_into()?, Arc::new(trust).into());
        Ok(Self(Pool::new(Tls { url, name, connector, pin, patience }, true)))
    }

    pub fn url(&self) -> &PublicUrl {
        &self.0.dialer.url
    }

    pub(super) fn pin(&self) -> Option<Pin> {
        self.0.dialer.pin
    }

    pub fn close_idle(&self) {
        self.0.close_idle();
    }

    pub async fn send(
        &self,
        method: Method,
        path: &str,
        headers: HeaderMap,
        body: Bytes,
    ) -> Result<Reply, ClientError> {
        let path = path.parse().map_err(|_| ClientError::NoGrant("the path is not valid".into()))?;
        let mut request = Request::new(Full::new(body));
        (*request.method_mut(), *request.uri_mut(), *request.headers_mut()) = (method, path, headers);
        request.headers_mut().extend(self.url().authority().parse().ok().map(|host| (header::HOST, host)));
        let sent = timeout(
            self.0.dialer.patience + CONNECT_TIME + LONGEST_SILENCE,
            self.0.send(request, Repeatable::No),
        )
        .await;
        let mut reply = sent.map_err(|_| ClientError::Lost("the gate fell silent".into()))?.map_err(
            |error| match error {
                SendError::NotSent(error) => error,
                SendError::Lost(error) => ClientError::Lost(error.to_string()),
            },
        )?;
        reply.patience = Some(LONGEST_SILENCE);
        Ok(reply)
    }
}

/// The JSON of a successful reply.
pub async fn document(mut reply: Reply) -> Result<Value, ClientError> {
    if !reply.head.status.is_success() {
        return Err(refusal(reply).await);
    }
    let body = reply.bytes(LARGEST_DOCUMENT).await.map_err(ClientError::Lost)?;
    serde_json::from_slice(&body).map_err(|_| ClientError::Lost("it is not JSON".into()))
}

/// What a failed reply says: an OAuth error, a JSON-RPC error or plain text.
pub async fn refusal(mut reply: Reply) -> ClientError {
    let status = reply.head.status;
    let body = reply.bytes(LARGEST_DOCUMENT).await.unwrap_or_default();
    let json: Value = serde_json::from_slice(&body).unwrap_or_default();
    let description = match json["error_description"].as_str().or(json["error"]["message"].as_str()) {
        _ if status.is_redirection() => format!("it answered {status}, and breakgate follows no redirect"),
        Some(description) => description.to_owned(),
        None => format!("{status} {}", String::from_utf8_lossy(&body).trim()),
    };
    let code = json["error"].as_str().map_or_else(|| json["error"]["code"].to_string(), String::from);
    let rpc = serde_json::from_value(json["error"].clone()).ok();
    ClientError::Refused { code, description: printable(cut(&description, 500)), rpc }
}
