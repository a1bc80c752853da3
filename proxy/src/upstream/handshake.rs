//! Finds out which transport and which revision an upstream speaks, with requests that run nothing.

use std::sync::Arc;

use breakgate_policy::{Json, Profile};

use super::{
    Failure, Session, Upstream, View,
    adapter::{Extras, Link, Request, Wire},
    http::HttpLink,
    inbox::Inbox,
    lines::LineLink,
    route::Route,
    session::ServerInfo,
    tenancy::Lane,
    tree,
};
use crate::{
    config::Transport,
    protocol::{self, Asks, Revision, key},
    store::Agent,
    wire::{self, Dial, Messages},
};

/// A link that has not said anything yet.
struct Opened {
    lane: Lane,
    wire: Arc<Wire>,
    answers: tokio::sync::mpsc::Receiver<bytes::Bytes>,
    legacy_stream: Option<Messages>,
}

impl Upstream {
    /// Debuggers are of the legacy era, so that is tried first, then the modern one, then the old transport.
    ///
    /// The modern lane has a modern session if it can, and else one in which nothing can be asked.
    pub(super) async fn shake_hands(
        &self,
        view: &View,
        lane: Lane,
        agent: Option<&Agent>,
    ) -> Result<Session, Failure> {
        let (profile, mut asks) = (view.quirks(), view.config.endpoint.client_requests);
        let mut opened = self.open_link(view, lane, agent, false).await?;
        if lane == Lane::Modern {
            asks = Asks::NONE;
            match discover(&opened.wire, profile).await {
                Ok(server) => return Ok(opened.into_session(server, profile)),
                Err(Failure::Declined(_)) => {}
                // Some servers end at a request that comes before `initialize`.
                Err(_) => opened = self.open_link(view, lane, agent, false).await?,
            }
        }
        let refusal = match initialize(&opened.wire, asks, profile).await {
            Ok(server) => return Ok(opened.into_session(server, profile)),
            Err(refusal @ Failure::Declined(_)) => refusal,
            Err(failure) => return Err(failure),
        };
        if view.config.is_gate() {
            return Err(refusal);
        }
        if let Ok(server) = discover(&opened.wire, profile).await {
            return Ok(opened.into_session(server, profile));
        }
        if !matches!(view.config.endpoint.transport, Transport::Http(_)) {
            return Err(refusal);
        }
        let mut opened = self.open_link(view, lane, agent, true).await?;
        let (Some(mut events), inbox) = (opened.legacy_stream.take(), opened.wire.inbox.clone()) else {
            return Err(refusal);
        };
        let reader = async move {
            while let Ok(Some(text)) = events.next_text().await {
                inbox.receive_text(&text).await;
            }
            inbox.close().fail("its stream ended");
        };
        let mut session = opened.into_session(ServerInfo::default(), profile);
        session.run_alongside(reader);
        session.server = Arc::new(initialize(&session.wire, asks, profile).await?);
        Ok(session)
    }

    async fn open_link(
        &self,
        view: &View,
        lane: Lane,
        agent: Option<&Agent>,
        legacy_transport: bool,
    ) -> Result<Opened, Failure> {
        let (inbox, answers) = Inbox::new(
            view.name(),
            view.config.is_gate(),
            self.around.notices.clone(),
            self.tools_are_stale.clone(),
        );
        let mut legacy_stream = None;
        let link = match (&view.config.endpoint.transport, self.pool.clone()) {
            (Transport::Child(endpoint), _) => {
                Link::Lines(LineLink::child(endpoint, &view.config.secret_variables, inbox.clone())?)
            }
            (Transport::Gate(gate), _) => Link::Http(HttpLink::new(self.membership.route(gate, agent)?)),
            (Transport::Socket(_), Some(pool)) => {
                Link::Lines(LineLink::socket(pool.dialer.dial().await?, inbox.clone()))
            }
            (_, Some(pool)) if legacy_transport => {
                let (link, events) = HttpLink::legacy(pool, view.profile().map(|profile| &**profile)).await?;
                legacy_stream = Some(events);
                Link::Http(link)
            }
            (_, pool) => {
                Link::Http(HttpLink::new(Route::Loopback(pool.expect("every address has its pool"))))
            }
        };
        Ok(Opened { lane, wire: Arc::new(Wire { link, inbox }), answers, legacy_stream })
    }
}

impl Opened {
    fn into_session(self, server: ServerInfo, profile: Option<&Arc<Profile>>) -> Session {
        let (Self { wire, mut answers, lane, .. }, profile) = (self, profile.cloned());
        let session = Session::new(wire.clone(), server, lane);
        session.run_alongside(async move {
            while let Some(answer) = answers.recv().await {
                let _ = wire.tell(answer, profile.as_ref()).await;
            }
        });
        session
    }
}

async fn ask(
    wire: &Arc<Wire>,
    method: &'static str,
    params: &[(&str, &Json)],
    profile: Option<&Arc<Profile>>,
) -> Result<Json, Failure> {
    let request = Request {
        method,
        params,
        extras: &Extras::default(),
        is_modern: method == "server/discover",
        marked: &[],
        profile,
    };
    tree(
        &wire
            .exchange(request)
            .await?
            .map_err(|error| Failure::Declined(format!("refused the handshake: {error}")))?,
    )
}

fn describe(mut answer: Json, about: Option<&Json>, revision: Revision) -> ServerInfo {
    let text = |value: Option<&Json>| value.and_then(Json::as_str).unwrap_or_default().to_owned();
    ServerInfo {
        name: text(about.and_then(|about| about.get("name"))),
        instructions: text(answer.get("instructions")),
        capabilities: answer.take("capabilities").unwrap_or_default(),
        revision: Some(revision),
    }
}

async fn initialize(
    wire: &Arc<Wire>,
    asks: Asks,
    profile: Option<&Arc<Profile>>,
) -> Result<ServerInfo, Failure> {
    let hello = [
        ("protocolVersion", &Revision::Nov2025.name().into()),
        ("capabilities", &asks.as_capabilities()),
        ("clientInfo", &protocol::implementation()),
    ];
    let mut answer = ask(wire, "initialize", &hello, profile).await?;
    let named = answer.get("protocolVersion").and_then(Json::as_str).unwrap_or_default();
    // One that we don't know is taken for the oldest, which has the fewest features to get wrong.
    let revision =
        Revision::parse(named).filter(|revision| !revision.is_modern()).unwrap_or(Revision::Nov2024);
    if let (Link::Http(http), Ok(version)) = (&wire.link, named.parse()) {
        let _ = http.version.set(version);
    }
    // A server that dislikes this notification still serves; one that is gone fails the next step.
    let _ = wire.tell(wire::notification("notifications/initialized", &Json::Null), profile).await;
    let about = answer.take("serverInfo");
    Ok(describe(answer, about.as_ref(), revision))
}

async fn discover(wire: &Arc<Wire>, profile: Option<&Arc<Profile>>) -> Result<ServerInfo, Failure> {
    let mut answer = ask(wire, "server/discover", &[], profile).await?;
    if !answer
        .get("supportedVersions")
        .is_some_and(|versions| versions.items().contains(&Revision::Jul2026.name().into()))
    {
        return Err(Failure::Declined("speaks no revision that the gate knows".into()));
    }
    let meta = answer.take("_meta").unwrap_or_default();
    Ok(describe(answer, meta.get(key::SERVER), Revision::Jul2026))
}
