//! Makes the settings that are in force out of the config and what discovery has found.

use std::{net::Ipv4Addr, sync::Arc, time::Duration};

use anyhow::Result;

use super::{Gate, Settings};
use crate::{
    config::{Config, HttpEndpoint, UpstreamConfig},
    discovery::{Found, KINDS, Search},
    upstream::{Surroundings, Upstream, View},
};

const SEARCH_PERIOD: Duration = Duration::from_secs(1);

impl Settings {
    /// `found` is `None` if discovery is off. An upstream of `old` whose endpoint is the same keeps its sessions.
    pub(super) fn assemble(
        config: Arc<Config>,
        found: Option<&[Found]>,
        old: &[Arc<Upstream>],
        around: &Arc<Surroundings>,
    ) -> Result<Self> {
        let wanted = config.upstreams_with(found.unwrap_or_default());
        let mut upstreams = Vec::new();
        for wanted in &wanted {
            let namesake = old.iter().find(|upstream| upstream.view().name() == wanted.name);
            upstreams.push(match namesake {
                Some(kept) if kept.view().config.endpoint == wanted.endpoint => kept.clone(),
                _ => {
                    let new = Upstream::new(wanted.clone(), around.clone())?;
                    namesake.inspect(|earlier| new.follow(earlier));
                    new
                }
            });
        }
        let absent = KINDS.into_iter().filter(|_| found.is_some()).map(|(kind, _)| {
            let nowhere = HttpEndpoint::at((Ipv4Addr::LOCALHOST, 0).into(), "/");
            View::new(
                Arc::new(UpstreamConfig::discovered(kind.into(), kind, nowhere, &config.profiles)),
                None,
                &around.store,
            )
            .map(Arc::new)
        });
        let absent = absent.collect::<Result<_>>()?;
        // Last, since it changes what is in force.
        upstreams.iter().zip(wanted).try_for_each(|(upstream, wanted)| upstream.reconsider(wanted))?;
        Ok(Self { config, upstreams, absent, catalogs: Default::default() })
    }
}

impl Gate {
    pub fn discovers(&self, config: &Config) -> bool {
        config.discover.unwrap_or(self.discovers_by_default && config.upstreams.is_empty())
    }

    /// Calls under way finish as they began.
    pub(super) fn put_in_force(&self, config: Arc<Config>) -> Result<()> {
        let found = self.discovers(&config).then(|| self.found.lock().clone());
        self.settings.store(Arc::new(Settings::assemble(
            config,
            found.as_deref(),
            &self.settings().upstreams,
            &self.around,
        )?));
        self.announce_change();
        Ok(())
    }

    pub(super) async fn discover(&self, search: &mut Search) {
        if !self.discovers(&self.settings().config) {
            return;
        }
        let now = search.run().await;
        let before = std::mem::replace(&mut *self.found.lock(), now.to_vec());
        if before != now {
            before
                .iter()
                .filter(|old| !now.contains(old))
                .for_each(|old| tracing::info!("{} has closed", old.name()));
            if let Err(error) = self.put_in_force(self.settings().config.clone()) {
                tracing::error!("the debuggers that were found can't be served: {error:#}");
            }
            self.tend();
        }
    }

    pub(super) async fn follow_debuggers(&self) -> ! {
        let mut search = Search::default();
        loop {
            tokio::time::sleep(SEARCH_PERIOD).await;
            self.discover(&mut search).await;
        }
    }
}
