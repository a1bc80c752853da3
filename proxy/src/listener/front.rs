//! What every request meets first: the checks of Host and Origin, and CORS.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::SystemTime,
};

use axum::{
    Router,
    body::Body,
    response::{IntoResponse, Response},
};
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode, header};
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;
use tower::ServiceExt;

use super::{
    PublicUrl,
    lobby::{Lobby, Place},
};
use crate::{
    audit::Event,
    clock::{self, Seconds},
    gate::{Gate, GateRef},
    identity::{Binding, Refusal},
    mcp::transport::streamable,
    store::Agent,
    text::cut,
};

/// Where a request that passed these checks came from, and which public URL it is for.
#[derive(Clone)]
pub struct Arrival {
    pub url: Arc<PublicUrl>,
    pub peer: Peer,
    connection: Arc<Connection>,
}

/// From the gate's own TLS connection, and never from a header.
pub struct ClientCertificate {
    pub binding: Binding,
    pub chain: Vec<CertificateDer<'static>>,
}

/// What all of a connection's requests have in common.
pub struct Connection {
    pub peer: SocketAddr,
    pub asks_for_certificates: bool,
    pub certificate: Option<Arc<ClientCertificate>>,
    /// Among the strangers, until an agent has used it.
    pub place: Mutex<Place>,
    pub agents: Arc<Lobby>,
}

impl Arrival {
    /// No crowd of strangers closes the connection after this. It grants nothing.
    pub fn note_agent(&self, agent: &Agent) {
        self.connection.place.lock().move_to(&self.connection.agents, &agent.account);
    }

    pub fn certificate(&self) -> Option<&Arc<ClientCertificate>> {
        self.connection.certificate.as_ref()
    }

    pub fn check_certificate(&self, wanted: &Binding) -> Result<(), Refusal> {
        self.certificate().filter(|shown| shown.binding == *wanted).map(drop).ok_or(Refusal::OtherCertificate)
    }
}

/// For the record only. A tunnel and the debugged program both come from loopback, and either can write any header.
#[derive(Clone, Copy)]
pub struct Peer {
    socket: SocketAddr,
    /// Where a tunnel says that the request came from.
    beyond: Option<IpAddr>,
}

impl Peer {
    pub(super) fn address(self) -> IpAddr {
        self.beyond.unwrap_or(self.socket.ip())
    }
}

impl From<SocketAddr> for Peer {
    fn from(socket: SocketAddr) -> Self {
        Self { socket, beyond: None }
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.beyond {
            Some(beyond) => write!(f, "{beyond} via {}", self.socket),
            None => self.socket.fmt(f),
        }
    }
}

/// Some hosted clients name themselves as the Origin of their servers' requests.
const HOSTED_ORIGINS: [&str; 3] = ["https://claude.ai", "https://claude.com", "https://chatgpt.com"];

pub async fn admit(
    gate: &GateRef,
    routes: &Router,
    connection: Arc<Connection>,
    mut request: Request<Body>,
) -> Response {
    let peer = connection.peer;
    let refuse = |status, cause: String| {
        gate.audit.turned_away(Event::Request, None, &cause, peer.into());
        (status, [(header::X_CONTENT_TYPE_OPTIONS, "nosniff")], cause + "\n").into_response()
    };
    if let Some(cause) = &*gate.inspected.load() {
        return refuse(StatusCode::SERVICE_UNAVAILABLE, cause.to_string());
    }
    let (url, cors_origin) = match check(gate, &connection, &request) {
        Ok(passed) => passed,
        Err(cause) => return refuse(StatusCode::FORBIDDEN, cause),
    };
    let mut response = if cors_origin.is_some() && request.method() == Method::OPTIONS {
        preflight(request.headers())
    } else {
        let peer =
            Peer { socket: peer, beyond: if url.is_forwarded { last_hop(request.headers()) } else { None } };
        let (arrival, path) = (Arrival { url, peer, connection }, request.uri().path());
        // Nearly every request is one of these, and they are spared the router's allocations.
        if path == "/mcp" || path.starts_with("/mcp/") {
            streamable::endpoint(gate.clone(), arrival, request).await
        } else {
            request.extensions_mut().insert(arrival);
            // Boxed, since each connection keeps room for this function's future.
            Box::pin(routes.clone().oneshot(request)).await.into_response()
        }
    };
    response.headers_mut().extend(date().map(|date| (header::DATE, date)));
    if let Some(origin) = cors_origin {
        let exposed = HeaderValue::from_static("www-authenticate, dpop-nonce, mcp-session-id");
        let headers = response.headers_mut();
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, exposed);
        headers.insert(header::VARY, HeaderValue::from_static("origin"));
    }
    response
}

/// A tunnel appends to what the client sent, so only the last value is the tunnel's.
fn last_hop(headers: &HeaderMap) -> Option<IpAddr> {
    let hops = headers.get_all("x-forwarded-for").iter().next_back()?.to_str().ok()?;
    hops.rsplit(',').next()?.trim().parse().ok()
}

/// Agents set their proofs' time by this. hyper's own stops when the clock goes back, as a VM's does.
fn date() -> Option<HeaderValue> {
    static LAST: Mutex<(Seconds, Option<HeaderValue>)> = Mutex::new((-1, None));
    let (now, mut last) = (SystemTime::now(), LAST.lock());
    if last.0 != clock::from_system(now) {
        *last = (clock::from_system(now), httpdate::fmt_http_date(now).try_into().ok());
    }
    last.1.clone()
}

/// The public URL that the request is for, and its `Origin` if that one is configured for CORS.
fn check(
    gate: &Gate,
    connection: &Connection,
    request: &Request<Body>,
) -> Result<(Arc<PublicUrl>, Option<HeaderValue>), String> {
    let text = |value| HeaderValue::to_str(value).unwrap_or("?");
    let in_target = request.uri().authority().map(|authority| authority.as_str());
    let mut hosts = in_target.into_iter().chain(request.headers().get_all(header::HOST).iter().map(text));
    let host = hosts.next().ok_or("the request has no Host")?;
    if hosts.any(|other| !other.eq_ignore_ascii_case(host)) {
        return Err("the request names more than one Host".into());
    }
    let url = gate.urls.of_listener(connection.asks_for_certificates).by_authority(host).cloned().ok_or_else(|| {
        format!(
            "the Host {} is not a name of this gate; if it should be, start the gate with that --public-url",
            cut(host, 100)
        )
    })?;

    let mut origins = request.headers().get_all(header::ORIGIN).iter();
    let Some(origin) = origins.next() else { return Ok((url, None)) };
    let name = if origins.next().is_none() { text(origin) } else { "(several)" };
    let is_sign_in = matches!(request.uri().path(), "/authorize" | "/callback");
    if gate.settings().config.allowed_origins.iter().any(|allowed| allowed.eq_ignore_ascii_case(name)) {
        return Ok((url, Some(origin.clone()).filter(|_| !is_sign_in)));
    }
    let is_own =
        name.strip_prefix("https://").is_some_and(|authority| gate.urls.by_authority(authority).is_some());
    // A browser that hides referrers sends our own form so. That form still needs its cookie and its token.
    let is_own_form = is_sign_in
        && name == "null"
        && request.headers().get("sec-fetch-site").is_some_and(|site| site == "same-origin");
    if is_own || is_own_form || (url.is_public_tunnel() && HOSTED_ORIGINS.contains(&name)) {
        return Ok((url, None));
    }
    Err(format!("the Origin {} is not allowed; if it should be, add it to allowed_origins", cut(name, 100)))
}

fn preflight(request: &HeaderMap) -> Response {
    let fixed = [
        (header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, DELETE"),
        (header::ACCESS_CONTROL_MAX_AGE, "600"),
    ];
    let asked = request.get(header::ACCESS_CONTROL_REQUEST_HEADERS);
    let allowed = asked.map(|names| [(header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone())]);
    (StatusCode::NO_CONTENT, fixed, allowed, ()).into_response()
}
