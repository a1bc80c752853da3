//! The two ways in which an HTTP request reaches an upstream: over loopback, or as an agent of another gate.

use std::{sync::Arc, time::Duration};

use breakgate_policy::Profile;
use http::{HeaderValue, Method, Request, header};
use http_body_util::Full;
use parking_lot::Mutex;

use super::{Failure, http::Outgoing, loopback::Loopback};
use crate::{
    config::GateEndpoint,
    connector::{Actor, Client, ClientError},
    store::Agent,
    text::cut,
    wire::{Pool, Reply, SendError},
};

pub enum Route {
    Loopback(Arc<Pool<Loopback>>),
    Gate {
        client: Arc<Client>,
        path: String,
        /// `None` for the hub's own session.
        actor: Option<Box<Actor>>,
    },
}

/// This hub as an agent of one gate. Its key is read at first use, since a keyring may be locked until then.
#[derive(Default)]
pub struct Membership(Mutex<Option<Arc<Client>>>);

impl Membership {
    pub fn route(&self, gate: &GateEndpoint, agent: Option<&Agent>) -> Result<Route, Failure> {
        let mut kept = self.0.lock();
        let client = match kept.clone() {
            Some(client) => client,
            None => {
                let client = gate.enrolment.client(&gate.home, Duration::ZERO);
                kept.insert(client.map_err(|error| Failure::Unusable(format!("{error:#}")))?.into()).clone()
            }
        };
        let actor = agent.map(|agent| {
            let name = agent.session_name().replace('/', "+");
            // With a word before it, no name reads as the hub's own.
            Actor::new(cut(&format!("for:{name}"), 256).to_owned(), agent.session_owner.clone()).into()
        });
        Ok(Route::Gate { client, path: format!("/mcp/{}", gate.serves), actor })
    }

    pub fn close_idle(&self) {
        self.0.lock().iter().for_each(|client| client.channel.close_idle());
    }
}

impl Route {
    pub async fn send(
        &self,
        method: Method,
        path: Option<&str>,
        message: Outgoing<'_>,
    ) -> Result<Reply, Failure> {
        match self {
            Self::Loopback(pool) => {
                let repeatable = message.repeatable;
                pool.send(request(&pool.dialer, method, path, message)?, repeatable).await.map_err(|error| {
                    match error {
                        SendError::NotSent(failure) => {
                            pool.forget_server();
                            failure
                        }
                        SendError::Lost(error) => Failure::Lost(error.to_string()),
                    }
                })
            }
            Self::Gate { client, path, actor } => {
                let sent =
                    Box::pin(client.send(actor.as_deref(), method, path, message.headers, message.body));
                sent.await.map_err(|error| match error {
                    ClientError::Unreachable(origin, cause) => {
                        Failure::Down(format!("its gate at {origin} does not answer ({cause})"))
                    }
                    ClientError::Lost(cause) => Failure::Lost(cause),
                    // It may be this one analyst that the gate refuses.
                    ClientError::Refused { description, .. } if actor.is_some() => {
                        Failure::Refused(description)
                    }
                    other => Failure::Unusable(other.to_string()),
                })
            }
        }
    }
}

fn request(
    debugger: &Loopback,
    method: Method,
    path: Option<&str>,
    message: Outgoing<'_>,
) -> Result<Request<Full<bytes::Bytes>>, Failure> {
    let (endpoint, Outgoing { body, mut headers, profile, .. }) = (&debugger.endpoint, message);
    if let Some(limit) =
        profile.and_then(|profile: &Profile| profile.max_request_bytes).filter(|limit| body.len() > *limit)
    {
        return Err(Failure::Declined(format!(
            "takes requests of at most {limit} bytes, and this one has {}",
            body.len()
        )));
    }
    let path = path.unwrap_or(&endpoint.path_and_query);
    let uri = match profile.and_then(|profile| profile.url_query.as_deref()) {
        Some(query) if !path.contains(query) => {
            format!("{path}{}{query}", if path.contains('?') { '&' } else { '?' }).parse()
        }
        _ => path.parse(),
    };
    let bad_url = || Failure::Unusable("its URL is not valid".into());
    headers.insert(header::HOST, endpoint.authority.parse().map_err(|_| bad_url())?);
    let token = endpoint.token.read("its token").map_err(Failure::Unusable)?;
    if let Some(mut value) = token.and_then(|token| HeaderValue::try_from(format!("Bearer {token}")).ok()) {
        value.set_sensitive(true);
        headers.insert(header::AUTHORIZATION, value);
    }
    let mut request = Request::new(Full::new(body));
    (*request.method_mut(), *request.uri_mut(), *request.headers_mut()) =
        (method, uri.map_err(|_| bad_url())?, headers);
    Ok(request)
}
