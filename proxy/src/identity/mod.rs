//! Who is calling: enrolment, tokens and proofs of possession.

mod binding;
mod code;
mod dpop;
mod jose;
mod refusal;
mod registry;

use std::sync::Arc;

use anyhow::Result;
pub use binding::Binding;
pub use code::Code;
pub use dpop::{NONCE_HEADER, Nonces, PROOF_HEADER, Proof, SignedBody, Target};
use foldhash::HashMap;
use http::{HeaderMap, header};
pub use jose::{ALGORITHMS, Jwt, PublicKey, SigningKey};
use parking_lot::Mutex;
pub use refusal::Refusal;
pub use registry::{Registry, Token};
use tokio::sync::watch;

use crate::{
    clock::{self, HOUR, MINUTE, Seconds},
    listener::{Arrival, Urls},
    store::{Agent, Store},
};

pub const LONGEST_TOKEN: Seconds = 24 * HOUR;
/// How far a client's clock may be from the gate's.
pub const CLOCK_LEEWAY: Seconds = 5 * MINUTE;
const MOST_CACHED_TOKENS: usize = 10_000;

pub struct Identity {
    store: Arc<Store>,
    registry: watch::Sender<Arc<Registry>>,
    /// Held from reading the state to publishing it, so that an older reading never replaces a newer.
    reloading: Mutex<()>,
    /// Saves checking a signature twice. All else about a token is checked on each request.
    verified: Mutex<HashMap<Box<str>, Arc<Token>>>,
    /// Agents that have signed in and not yet come to `/mcp`, and since when.
    awaited: Mutex<HashMap<String, Seconds>>,
    pub nonces: Nonces,
}

/// An agent that has proved who it is. Only [`Identity::authenticate`] makes one.
#[derive(Clone)]
pub struct Caller {
    pub agent: Arc<Agent>,
    token: Arc<Token>,
    pub body: SignedBody,
}

impl Caller {
    pub fn is_bearer(&self) -> bool {
        self.token.claims.cnf.is_none() || self.agent.counts_as_bearer
    }

    pub fn token_end(&self) -> Seconds {
        self.token.claims.exp
    }
}

/// A refusal, and whose token it was if the signature shows that.
pub struct Rejected {
    pub refusal: Refusal,
    pub agent: Option<Arc<Agent>>,
}

impl From<Refusal> for Rejected {
    fn from(refusal: Refusal) -> Self {
        Self { refusal, agent: None }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scheme {
    Bearer,
    Dpop,
}

/// The scheme and the token of the one `Authorization` header.
pub fn credentials(headers: &HeaderMap) -> Result<(Scheme, &str), Refusal> {
    let mut values = headers.get_all(header::AUTHORIZATION).iter();
    let value = values.next().ok_or(Refusal::NoToken)?;
    if values.next().is_some() {
        return Err(Refusal::BadRequest("only one Authorization header may be sent"));
    }
    let value = value.to_str().map_err(|_| Refusal::TokenNotOurs)?;
    let (scheme, token) = value.split_once(' ').unwrap_or((value, ""));
    let schemes = [("Bearer", Scheme::Bearer), ("DPoP", Scheme::Dpop)];
    let (_, scheme) =
        schemes.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(scheme)).ok_or(Refusal::NoToken)?;
    Ok((scheme, token.trim()))
}

impl Identity {
    pub fn new(store: Arc<Store>) -> Result<Self> {
        let registry = watch::Sender::new(Arc::new(Registry::load(&store)?));
        Ok(Self {
            store,
            registry,
            reloading: Mutex::default(),
            verified: Mutex::default(),
            awaited: Mutex::default(),
            nonces: Default::default(),
        })
    }

    pub fn registry(&self) -> Arc<Registry> {
        self.registry.borrow().clone()
    }

    /// Puts the stored state in force.
    pub fn reload(&self) -> Result<()> {
        let _in_order = self.reloading.lock();
        self.registry.send_replace(Arc::new(Registry::load(&self.store)?));
        Ok(())
    }

    /// Checks the token, and the proof if it is bound to a key, of an MCP request. `upstream` is
    /// the name in its path.
    pub fn authenticate(
        &self,
        request: &http::Request<impl Sized>,
        arrival: &Arrival,
        upstream: Option<&str>,
        urls: &Urls,
    ) -> Result<Caller, Rejected> {
        let (method, headers) = (request.method(), request.headers());
        let (scheme, text) = credentials(headers)?;
        let registry = self.registry();
        let token = self.verify(text, &registry)?;
        let now = clock::now();
        let check = || {
            token.check_time(now)?;
            let agent = registry.standing(&token, now)?;
            if !urls.is_audience(&token.claims.aud, upstream) {
                return Err(Refusal::TokenForOtherResource);
            }
            let body = match (&token.claims.cnf, scheme) {
                (None, Scheme::Bearer) => SignedBody::default(),
                (Some(bound_to @ Binding::Certificate(_)), Scheme::Bearer) => {
                    arrival.check_certificate(bound_to)?;
                    SignedBody::default()
                }
                (None | Some(Binding::Certificate(_)), Scheme::Dpop) => {
                    return Err(Refusal::BearerTokenAsDpop);
                }
                (Some(Binding::Key(_)), Scheme::Bearer) => return Err(Refusal::BoundTokenAsBearer),
                (Some(Binding::Key(bound_to)), Scheme::Dpop) => {
                    let address = [&arrival.url.origin, request.uri().path()].concat();
                    let target = dpop::Target { method, url: &address, token_hash: Some(&token.hash) };
                    let mut proof = Proof::verify_knowing(headers, &target, &token.key)?;
                    if proof.key.thumbprint != *bound_to {
                        return Err(Refusal::ProofByOtherKey);
                    }
                    proof.remember_key(&token.key);
                    self.nonces.spend(&proof, now)?;
                    proof.into_body()
                }
            };
            Ok((agent.clone(), body))
        };
        match check() {
            Ok((agent, body)) => Ok(Caller { agent, token, body }),
            Err(refusal) => {
                Err(Rejected { refusal, agent: registry.agent(&token.claims.client_id).cloned() })
            }
        }
    }

    fn verify(&self, text: &str, registry: &Registry) -> Result<Arc<Token>, Refusal> {
        if let Some(token) = self.verified.lock().get(text) {
            return Ok(token.clone());
        }
        let token = Arc::new(registry.verify(text).ok_or(Refusal::TokenNotOurs)?);
        self.awaited.lock().remove(&token.claims.client_id);
        let mut verified = self.verified.lock();
        if verified.len() >= MOST_CACHED_TOKENS {
            verified.clear();
        }
        verified.insert(text.into(), token.clone());
        Ok(token)
    }

    pub fn await_first_use(&self, agent: &str) {
        self.awaited.lock().insert(agent.to_owned(), clock::now());
    }

    /// Those that got a token a minute ago and have not shown it. Each is told of once.
    pub fn take_absent(&self) -> Vec<Arc<Agent>> {
        let (registry, now, mut awaited) = (self.registry(), clock::now(), self.awaited.lock());
        let absent = awaited.extract_if(|_, since| now - *since >= MINUTE);
        absent.filter_map(|(id, _)| registry.agent(&id).cloned()).collect()
    }

    /// Whether the caller's enrolment and token have not been taken back. A token that has merely run
    /// out does not end a call that it started.
    pub fn standing(&self, caller: &Caller) -> Result<(), Refusal> {
        self.registry.borrow().standing(&caller.token, clock::now()).map(drop)
    }

    /// The end of an enrolment or of a grace period comes with no change of state. One timer for all who wait
    /// costs less than one for each call. Tokens that no longer count leave the cache.
    pub fn note_time(&self) {
        self.registry.send_modify(|_| {});
        let (registry, now) = (self.registry(), clock::now());
        self.verified
            .lock()
            .retain(|_, token| token.check_time(now).is_ok() && registry.standing(token, now).is_ok());
    }

    /// Waits until [`Self::standing`] fails.
    pub async fn taken_back(&self, caller: &Caller) -> Refusal {
        let mut changes = self.registry.subscribe();
        loop {
            if let Err(refusal) = self.standing(caller) {
                return refusal;
            }
            let _ = changes.changed().await;
        }
    }
}
