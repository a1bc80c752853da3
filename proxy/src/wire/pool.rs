//! An HTTP/1.1 client for one server, which never sends a call twice and follows no redirect.
//!
//! Some servers close after each reply without saying so. A call sent into such a connection would be
//! lost with no telling whether it ran. So calls reuse a connection only once a harmless request has
//! shown that the server keeps them open.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{Request, Response, response::Parts};
use http_body_util::{BodyExt, Full};
use hyper::{
    body::{Body, Incoming},
    client::conn::http1::{self, SendRequest},
};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};

use super::{TooLong, spare};

/// Well under the five seconds after which common servers close an idle connection.
const LONGEST_IDLE: Duration = Duration::from_secs(2);

/// Each connection keeps a buffer that has grown to this.
const LARGEST_READ: usize = 64 << 10;

type Connection = SendRequest<Full<Bytes>>;
type Idle = Mutex<Vec<(Connection, Instant)>>;

pub trait Dial {
    type Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static;
    type Error;

    fn dial(&self) -> impl Future<Output = Result<Self::Stream, Self::Error>> + Send;
}

pub struct Pool<D> {
    pub dialer: D,
    idle: Arc<Idle>,
    known_to_keep_alive: bool,
    keeps_alive: AtomicBool,
}

/// Whether it would do no harm for the server to get a request twice.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Repeatable {
    Yes,
    No,
}

pub enum SendError<E> {
    NotSent(E),
    /// The request may have run.
    Lost(hyper::Error),
}

impl<D: Dial> Pool<D> {
    pub fn new(dialer: D, known_to_keep_alive: bool) -> Self {
        Self { dialer, idle: Arc::default(), known_to_keep_alive, keeps_alive: false.into() }
    }

    pub async fn send(
        &self,
        mut request: Request<Full<Bytes>>,
        repeatable: Repeatable,
    ) -> Result<Reply, SendError<D::Error>> {
        let may_reuse =
            repeatable == Repeatable::Yes || self.known_to_keep_alive || self.keeps_alive.load(Relaxed);
        while may_reuse && let Some(mut connection) = self.take_idle() {
            if connection.ready().await.is_err() {
                continue;
            }
            let spare = (repeatable == Repeatable::Yes).then(|| request.clone());
            match connection.try_send_request(request).await {
                Ok(response) => {
                    self.keeps_alive.store(true, Relaxed);
                    return Ok(self.reply(response, connection));
                }
                Err(mut failure) => match failure.take_message() {
                    Some(unsent) => request = unsent,
                    None => {
                        self.keeps_alive.store(false, Relaxed);
                        request = spare.ok_or(SendError::Lost(failure.into_error()))?;
                    }
                },
            }
        }
        let stream = Box::pin(self.dialer.dial()).await.map_err(SendError::NotSent)?;
        let (response, connection) = first_exchange(stream, request).await.map_err(SendError::Lost)?;
        Ok(self.reply(response, connection))
    }

    fn reply(&self, response: Response<Incoming>, connection: Connection) -> Reply {
        let (head, body) = response.into_parts();
        Reply { head, body, home: Some((connection, self.idle.clone())), patience: None }
    }

    fn take_idle(&self) -> Option<Connection> {
        let mut idle = self.idle.lock();
        let newest = idle.pop().filter(|(_, since)| since.elapsed() < LONGEST_IDLE);
        if newest.is_none() {
            idle.clear();
        }
        newest.map(|(connection, _)| connection)
    }

    /// Closes connections that have stood idle. One of them can block a server that takes one at a time.
    pub fn close_idle(&self) {
        self.idle
            .lock()
            .retain(|(connection, since)| since.elapsed() < LONGEST_IDLE && !connection.is_closed());
    }

    /// For when another program may be behind the address now.
    pub fn forget_server(&self) {
        self.keeps_alive.store(false, Relaxed);
        self.idle.lock().clear();
    }
}

async fn first_exchange(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request<Full<Bytes>>,
) -> hyper::Result<(Response<Incoming>, Connection)> {
    // Joining head and body costs less than the system's longer way for a `writev`.
    let mut options = http1::Builder::new();
    options.max_buf_size(LARGEST_READ).writev(false);
    let (mut connection, driver) = options.handshake(TokioIo::new(stream)).await?;
    tokio::spawn(driver);
    Ok((connection.send_request(request).await?, connection))
}

/// One request on a connection that serves no other.
pub async fn send_once(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request<Full<Bytes>>,
) -> hyper::Result<Reply> {
    let (head, body) = first_exchange(stream, request).await?.0.into_parts();
    Ok(Reply { head, body, home: None, patience: None })
}

/// The same for a whole https URL, on a connection to its host.
pub async fn send_once_over_tls(
    stream: tokio::net::TcpStream,
    trust: Arc<rustls::ClientConfig>,
    url: &url::Url,
    mut request: Request<Full<Bytes>>,
) -> anyhow::Result<Reply> {
    use url::Position::{AfterPort, AfterQuery, BeforeHost, BeforePath};
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']).to_owned();
    let stream = tokio_rustls::TlsConnector::from(trust).connect(host.try_into()?, stream).await?;
    *request.uri_mut() = url[BeforePath..AfterQuery].parse()?;
    request.headers_mut().insert(http::header::HOST, url[BeforeHost..AfterPort].parse()?);
    request.headers_mut().insert(http::header::USER_AGENT, crate::USER_AGENT.parse()?);
    Ok(send_once(stream, request).await?)
}

pub struct Reply {
    pub head: Parts,
    body: Incoming,
    home: Option<(Connection, Arc<Idle>)>,
    /// How long the body may be silent.
    pub patience: Option<Duration>,
}

impl Reply {
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, String> {
        while !self.body.is_end_stream() {
            let frame = match self.patience {
                Some(limit) => tokio::time::timeout(limit, self.body.frame())
                    .await
                    .map_err(|_| "the server fell silent")?,
                None => self.body.frame().await,
            };
            let Some(frame) = frame else { break };
            if let Ok(data) = frame.map_err(|error| format!("the reply broke off: {error}"))?.into_data() {
                return Ok(Some(data));
            }
        }
        if let Some((connection, idle)) = self.home.take() {
            idle.lock().push((connection, Instant::now()));
        }
        Ok(None)
    }

    /// The rest of the body.
    pub async fn bytes(&mut self, limit: usize) -> Result<Bytes, String> {
        let too_long = || TooLong(limit).to_string();
        let announced = usize::try_from(self.body.size_hint().lower())
            .ok()
            .filter(|size| *size <= limit)
            .ok_or_else(too_long)?;
        let mut whole = Vec::new();
        while let Some(chunk) = self.chunk().await? {
            if whole.is_empty() && chunk.len() == announced && self.chunk().await?.is_none() {
                return Ok(chunk);
            }
            if whole.len() + chunk.len() > limit {
                return Err(too_long());
            }
            if whole.is_empty() {
                whole = spare::take(announced);
            }
            whole.extend_from_slice(&chunk);
        }
        Ok(spare::lend(whole))
    }
}
