//! An outside issuer's signing keys: from OpenID discovery, or from a file.

use std::{
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use arc_swap::ArcSwapOption;
use serde_json::Value;

use super::fetch::{IssuerNetwork, fetch};
use crate::{
    identity::{Jwt, PublicKey},
    text::read_file,
};

const FRESH_FOR: Duration = Duration::from_secs(10 * 60);
/// While the issuer is down. A key that it has withdrawn counts no longer than this.
const STALE_FOR: Duration = Duration::from_secs(60 * 60);
/// Anyone can name an unknown key, so the issuer is asked no more often than this.
const PAUSE: Duration = Duration::from_secs(5);

pub struct IssuerKeys {
    url: String,
    file: Option<PathBuf>,
    /// So that the operator is told once.
    file_is_broken: AtomicBool,
    pub network: IssuerNetwork,
    copy: ArcSwapOption<Discovered>,
    /// When it was last asked, and what came of that. Held while it is asked.
    last_try: tokio::sync::Mutex<Option<(Instant, Outcome)>>,
}

type Outcome = Result<Arc<Discovered>, String>;

pub struct Discovered {
    pub metadata: Value,
    keys: KeySet,
    at: Instant,
}

/// Each key, with the JWK that it came from.
struct KeySet(Vec<(PublicKey, Value)>);

impl KeySet {
    fn new(jwks: &Value) -> Option<Self> {
        // A SPIFFE bundle marks its keys for JWTs so.
        let signs = |jwk: &&Value| matches!(jwk["use"].as_str(), None | Some("sig" | "jwt-svid"));
        let usable = jwks["keys"].as_array()?.iter().filter(signs);
        let keys: Vec<_> =
            usable.filter_map(|jwk| Some((PublicKey::of_any_kind(jwk).ok()?, jwk.clone()))).collect();
        (!keys.is_empty()).then_some(Self(keys))
    }

    fn read(file: &Path) -> Result<Self, String> {
        let text = read_file(file).map_err(|error| error.to_string())?;
        let keys = serde_json::from_str(&text).ok().as_ref().and_then(Self::new);
        keys.ok_or_else(|| format!("{} is not a JSON key set with a public signing key", file.display()))
    }

    fn has_signed(&self, jwt: &Jwt<'_, Value>) -> bool {
        let header = &jwt.header;
        let fits = |(_, jwk): &&(PublicKey, Value)| {
            header.kid.as_deref().zip(jwk["kid"].as_str()).is_none_or(|(named, own)| named == own)
                && jwk["alg"].as_str().is_none_or(|own| own == header.alg)
        };
        self.0.iter().filter(fits).take(16).any(|(key, _)| jwt.is_signed_by(key))
    }
}

impl IssuerKeys {
    /// Asks nobody yet. A file is read to check it, and again at each use.
    pub fn new(url: &str, file: Option<PathBuf>, ca_file: Option<&Path>) -> Result<Self, String> {
        let parsed =
            url::Url::parse(url).ok().filter(|parsed| parsed.scheme() == "https" && url.trim() == url);
        match &file {
            Some(file) => drop(KeySet::read(file)?),
            None if parsed.is_none() => {
                return Err(
                    "its keys are fetched only from an https URL; for another, give a `jwks_file`".into()
                );
            }
            None => {}
        }
        let network =
            IssuerNetwork::new(parsed.as_ref().and_then(url::Url::host_str).unwrap_or_default(), ca_file)?;
        Ok(Self {
            url: url.to_owned(),
            file,
            file_is_broken: false.into(),
            network,
            copy: Default::default(),
            last_try: Default::default(),
        })
    }

    /// Only this issuer's keys count, whatever the JWT's header points to. An error has been logged.
    pub async fn have_signed(&self, jwt: &Jwt<'_, Value>) -> Result<bool, String> {
        match &self.file {
            Some(file) => {
                let keys = KeySet::read(file);
                let was_broken = self.file_is_broken.swap(keys.is_err(), Relaxed);
                if let (Err(cause), false) = (&keys, was_broken) {
                    tracing::warn!("the keys of the issuer {} can't be used: {cause}", self.url);
                }
                Ok(keys?.has_signed(jwt))
            }
            None => Ok(self.discovered().await?.keys.has_signed(jwt)
                || self.discover_again().await?.keys.has_signed(jwt)),
        }
    }

    pub async fn discovered(&self) -> Outcome {
        match self.copy.load_full().filter(|copy| copy.at.elapsed() < FRESH_FOR) {
            Some(copy) => Ok(copy),
            None => self.discover_again().await,
        }
    }

    async fn discover_again(&self) -> Outcome {
        let mut last_try = self.last_try.lock().await;
        if let Some((_, outcome)) = last_try.as_ref().filter(|(at, _)| at.elapsed() < PAUSE) {
            return outcome.clone();
        }
        // First as a failure, so that a caller who hangs up does not cut the pause short.
        let stale = || self.copy.load_full().filter(|copy| copy.at.elapsed() < STALE_FOR);
        *last_try = Some((Instant::now(), stale().ok_or_else(|| "it is being asked; try again".into())));
        let outcome = match self.fetch().await {
            Ok(fresh) => Ok(Arc::new(fresh)).inspect(|fresh| self.copy.store(Some(fresh.clone()))),
            Err(cause) => {
                tracing::warn!("the keys of the issuer {} can't be fetched: {cause}", self.url);
                stale().ok_or(cause)
            }
        };
        last_try.insert((Instant::now(), outcome)).1.clone()
    }

    async fn fetch(&self) -> Result<Discovered, String> {
        let place = format!("{}/.well-known/openid-configuration", self.url.trim_end_matches('/'));
        let metadata = fetch(&self.network, &place).await?.json;
        if metadata["issuer"] != *self.url {
            return Err("its discovery document names another issuer; write `url` exactly as it does".into());
        }
        let jwks = fetch(&self.network, metadata["jwks_uri"].as_str().ok_or("it has no jwks_uri")?).await;
        let keys = KeySet::new(&jwks.map_err(|cause| format!("of its jwks_uri, {cause}"))?.json);
        Ok(Discovered {
            keys: keys.ok_or("it has no key that the gate can use")?,
            metadata,
            at: Instant::now(),
        })
    }
}
