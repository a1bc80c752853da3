//! The debuggers behind the gate. Only this module holds a client for one.

mod adapter;
mod continuity;
mod failure;
mod handshake;
mod http;
mod inbox;
mod lines;
mod listing;
mod loopback;
mod paths;
mod query;
mod route;
mod session;
mod set_up;
mod tenancy;
mod vetting;
mod view;

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

pub use adapter::Extras;
use anyhow::Result;
use arc_swap::{ArcSwap, ArcSwapOption};
use breakgate_policy::Detection;
pub use continuity::History;
pub use failure::Failure;
pub use inbox::{Notice, Questions, Watch};
pub use lines::EXIT_TIME;
use listing::Listing;
pub use listing::Tool;
use loopback::Loopback;
use parking_lot::Mutex;
pub use query::Query;
pub use session::{Session, tree};
pub use set_up::Turn;
pub use tenancy::Tenant;
use tenancy::{Lane, Sessions};
use tokio::sync::broadcast;
pub use view::{View, idle_settings};

use crate::{
    audit::Audit,
    config::{ProfileChoice, Transport, UpstreamConfig},
    store::Store,
    text::printable,
    wire::{Dial, Pool},
};

/// For the handshake, the tool list and `on_start` together.
const OPENING_TIME: Duration = Duration::from_secs(55);

/// What upstreams need of the rest of the gate.
pub struct Surroundings {
    pub store: Arc<Store>,
    /// `None` outside a running gate. No tool is called or pinned then.
    pub audit: Option<Arc<Audit>>,
    pub notices: broadcast::Sender<Notice>,
    pub own_listener: Option<SocketAddr>,
}

pub struct Upstream {
    around: Arc<Surroundings>,
    pool: Option<Arc<Pool<Loopback>>>,
    membership: route::Membership,
    view: ArcSwap<View>,
    tools_are_stale: Arc<AtomicBool>,
    /// A list that was given up on is still under way.
    is_lagging: AtomicBool,
    /// By lane.
    sessions: [Sessions; 2],
    in_modern_lane: Arc<ArcSwapOption<session::ServerInfo>>,
    /// Why it is out of service, and when that was last found.
    outage: Mutex<Option<(Failure, Instant)>>,
    last_called: continuity::LastCalled,
    /// For a server without sessions that has had `on_start`, how that went.
    start_sent: Mutex<Option<Result<(), String>>>,
}

impl Upstream {
    pub fn new(config: Arc<UpstreamConfig>, around: Arc<Surroundings>) -> Result<Arc<Self>> {
        let pool = match &config.endpoint.transport {
            Transport::Http(endpoint) | Transport::Socket(endpoint) => {
                Some(Loopback::pool(endpoint.clone(), around.own_listener))
            }
            Transport::Child(_) | Transport::Gate(_) => None,
        };
        Ok(Arc::new(Self {
            view: ArcSwap::from_pointee(View::new(config, None, &around.store)?),
            around,
            pool,
            membership: Default::default(),
            is_lagging: false.into(),
            tools_are_stale: Arc::default(),
            sessions: Default::default(),
            in_modern_lane: Arc::default(),
            outage: Mutex::default(),
            last_called: Default::default(),
            start_sent: Mutex::default(),
        }))
    }

    pub fn view(&self) -> Arc<View> {
        self.view.load_full()
    }

    pub fn has_view(&self, view: &Arc<View>) -> bool {
        Arc::ptr_eq(&self.view.load(), view)
    }

    pub fn outage(&self) -> Option<Failure> {
        self.outage.lock().as_ref().map(|(failure, _)| failure.clone())
    }

    pub fn is_lagging(&self) -> bool {
        self.is_lagging.load(Relaxed)
    }

    pub fn note_lag(&self) -> Failure {
        self.is_lagging.store(true, Relaxed);
        Failure::busy()
    }

    /// Fetches a path from this upstream, or from an idalib worker that is listed on this machine.
    pub async fn download(&self, port: u16, path: &str) -> Result<bytes::Bytes, Failure> {
        let own = self.pool.clone().filter(|pool| pool.dialer.endpoint.addresses[0].port() == port);
        let pool = match own {
            Some(pool) => pool,
            None => {
                let worker = crate::discovery::ida::worker_at(port).await;
                let worker = worker.ok_or_else(|| {
                    Failure::Declined(format!(
                        "points to port {port}, which is neither its own nor a listed worker's"
                    ))
                })?;
                Loopback::pool(worker, self.around.own_listener)
            }
        };
        http::HttpLink::new(route::Route::Loopback(pool)).download(path).await
    }

    /// Applies a new config for the same endpoint, or pins that the operator has changed.
    pub fn reconsider(&self, config: Arc<UpstreamConfig>) -> Result<()> {
        self.start_sent
            .lock()
            .take_if(|sent| sent.is_err() && !Arc::ptr_eq(&config, &self.view.load().config));
        self.view.store(Arc::new(View::new(config, self.view().listing.clone(), &self.around.store)?));
        Ok(())
    }

    /// Fails if the upstream is there and can be reached around the gate. Sends nothing.
    pub async fn exposure(&self) -> Option<Failure> {
        self.pool.as_ref()?.dialer.dial().await.err().filter(|failure| matches!(failure, Failure::Exposed(_)))
    }

    /// Asks for the tool list again.
    pub async fn refresh(self: &Arc<Self>, tenant: Option<&Tenant>) -> Result<(), Failure> {
        // A hub opens an agent's session with a gate only for a call, since it may have a hundred gates.
        let tenant =
            tenant.filter(|_| !self.view.load().config.is_gate() || self.lane(tenant) == Lane::Modern);
        // There is one list for all, so it always comes by the same lane.
        let lister = tenant.filter(|_| self.lane(tenant) == Lane::Usual);
        let listed = async {
            self.noting(self.list_tools(&*self.session(lister).await?).await)?;
            self.session(tenant).await.map(drop)
        };
        let listed =
            match tokio::time::timeout(OPENING_TIME, listed).await.unwrap_or_else(|_| Err(Failure::busy())) {
                // Opening a session lists the tools.
                Err(Failure::SessionGone) => self.session(lister).await.map(drop),
                listed => listed,
            };
        self.is_lagging.store(false, Relaxed);
        listed
    }

    async fn list_tools(&self, session: &Session) -> Result<(), Failure> {
        let query = |view: &View| view.quirks().and_then(|profile| profile.url_query.clone());
        // Twice at most: a profile that is found from the first list can change what the URL asks for.
        for _ in 0..2 {
            let before = self.view();
            let was_stale = self.tools_are_stale.swap(false, Relaxed);
            let pages = session.pages(Query::ListTools, &before).await;
            let pages = pages.inspect_err(|_| _ = self.tools_are_stale.fetch_or(was_stale, Relaxed))?;
            if before
                .listing
                .as_ref()
                .is_some_and(|known| known.pages == pages && known.server == session.server)
            {
                break;
            }
            let listing = Listing::parse(session, self.in_modern_lane.clone(), pages, &before)?;
            // Before anything is pinned: what has a debugger's name and port need not be one.
            if let (Some(expected), ProfileChoice::Detect(profiles)) =
                (before.config.expected_profile, &before.config.profile)
            {
                let tools: Vec<_> = listing.tools.keys().map(String::as_str).collect();
                if !matches!(profiles.detect(&listing.server.name, &tools), Detection::Found(profile) if profile.name == expected)
                {
                    return Err(Failure::Unusable(format!(
                        "it does not answer as {expected} does, so it is not adopted"
                    )));
                }
            }
            self.adopt(listing).map_err(|error| {
                tracing::error!("the tools of {} can't be pinned: {error:#}", before.name());
                Failure::Unusable("the gate can't record its tools; the gate's log says why".into())
            })?;
            if query(&before) == query(&self.view()) {
                break;
            }
        }
        Ok(())
    }

    fn adopt(&self, listing: Listing) -> Result<()> {
        let (store, old) = (&self.around.store, self.view());
        let definitions: Vec<_> =
            listing.tools.iter().map(|(name, tool)| (name.as_str(), tool.canonical())).collect();
        if self.around.audit.is_some() {
            store.record_tools(
                &old.config.pin_key,
                old.config.expected_profile.is_some(),
                definitions.iter().map(|(name, text)| (*name, text.as_str())),
            )?;
        }
        let new = View::new(old.config.clone(), Some(Arc::new(listing)), store)?;
        if self.around.audit.is_some() {
            new.remember_profile(store)?;
        }
        for (tool, _) in new.tools().filter(|(tool, _)| new.has_changed(tool) && !old.has_changed(tool)) {
            let (upstream, tool) = (new.name(), printable(tool));
            tracing::warn!(
                "{upstream} changed its tool {tool}, which is hidden until you accept that: breakgate policy pin"
            );
        }
        if !new.rival_profiles.is_empty() && new.rival_profiles != old.rival_profiles {
            let rivals = new.rival_profiles.join(" or ");
            tracing::warn!(
                "the profile of {} is ambiguous, so its tools are hidden; set `profile` to {rivals} or another",
                new.name()
            );
        }
        self.view.store(Arc::new(new));
        Ok(())
    }

    /// Passes a result through, and reports an outage when it begins.
    pub fn noting<T>(&self, result: Result<T, Failure>) -> Result<T, Failure> {
        if let Err(failure) = &result
            && failure.is_outage()
        {
            // Whatever listens there next has had no `on_start`.
            self.start_sent.lock().take_if(|_| matches!(failure, Failure::Down(_)));
            let before = self.outage.lock().replace((failure.clone(), Instant::now()));
            if before.is_none_or(|(before, _)| before != *failure) {
                tracing::warn!("{} {}", self.view().name(), printable(&failure.to_string()));
            }
        }
        result
    }

    fn announce_change(&self) {
        let _ = self.around.notices.send(Notice::for_all(Notice::TOOLS_CHANGED));
    }

    /// x64dbg 1.0 lists more tools once a target is loaded, and does not say so. So after a call that may have
    /// loaded or closed one, the list is read again.
    pub fn recheck_tools(self: &Arc<Self>, session: Arc<Session>) {
        let upstream = self.clone();
        tokio::spawn(async move {
            let before = upstream.view();
            let listed = match session.lane {
                Lane::Usual => upstream.list_tools(&session).await,
                Lane::Modern => upstream.refresh(None).await,
            };
            if listed.is_ok() && !upstream.has_view(&before) {
                upstream.announce_change();
            }
        });
    }
}
