//! Picks the certificate for each handshake, and renews the authority's leaf.

use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, Mutex},
    time::SystemTime,
};

use rustls::{
    ServerConfig,
    server::{ClientHello, NoClientAuth, ResolvesServerCert, danger::ClientCertVerifier},
    sign::CertifiedKey,
};

use crate::{
    Authority, Error, OwnCertificate, PIN_HOLDER, PublicCertificate, authority::LEAF_LIFETIME,
    client::Possession, lock, public,
};

/// The ALPN protocol of an authority that checks a challenge. Nothing is served over it.
pub const ACME_PROTOCOL: &[u8] = b"acme-tls/1";

type ByName = Mutex<HashMap<String, Arc<CertifiedKey>>>;

pub struct Resolver {
    public: ByName,
    challenges: ByName,
    issued: Mutex<Issued>,
    pub own: Option<OwnCertificate>,
}

struct Issued {
    authority: Authority,
    leaf: Arc<CertifiedKey>,
    at: SystemTime,
}

impl Issued {
    fn new(authority: Authority) -> Result<Self, Error> {
        let at = SystemTime::now();
        Ok(Self { leaf: Arc::new(authority.leaf(at)?), authority, at })
    }
}

impl Resolver {
    pub fn new(authority: Authority, own: Option<OwnCertificate>) -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self {
            issued: Mutex::new(Issued::new(authority)?),
            own,
            public: ByName::default(),
            challenges: ByName::default(),
        }))
    }

    /// Serves another authority's leaves from now on. Returns whether it differs from the last.
    pub fn set_authority(&self, authority: Authority) -> Result<bool, Error> {
        let mut issued = lock(&self.issued);
        let differs = issued.authority.certificate_pem() != authority.certificate_pem();
        if differs {
            *issued = Issued::new(authority)?;
        }
        Ok(differs)
    }

    /// Shows a public authority's certificate to clients that ask for one of these names.
    pub fn serve_public(&self, certificate: &PublicCertificate, names: &[String]) {
        *lock(&self.public) =
            names.iter().map(|name| (name.clone(), certificate.certified.clone())).collect();
    }

    pub fn answer_challenge(&self, name: &str, digest: &[u8]) -> Result<(), Error> {
        lock(&self.challenges)
            .insert(name.to_owned(), Arc::new(public::challenge_certificate(name, digest)?));
        Ok(())
    }

    pub fn end_challenges(&self) {
        lock(&self.challenges).clear();
    }

    pub fn server_config(self: &Arc<Self>) -> Result<ServerConfig, Error> {
        self.config_with(Arc::new(NoClientAuth))
    }

    /// For a port of its own, since a browser that is asked for a certificate prompts its user.
    pub fn config_that_asks_clients(self: &Arc<Self>) -> Result<ServerConfig, Error> {
        self.config_with(Arc::new(Possession(crate::provider().signature_verification_algorithms)))
    }

    fn config_with(self: &Arc<Self>, clients: Arc<dyn ClientCertVerifier>) -> Result<ServerConfig, Error> {
        let builder =
            ServerConfig::builder_with_provider(crate::provider()).with_safe_default_protocol_versions()?;
        let mut config = builder.with_client_cert_verifier(clients).with_cert_resolver(self.clone());
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec(), ACME_PROTOCOL.to_vec()];
        Ok(config)
    }

    /// Renews on use and not on a timer, because a VM's clock jumps, in both directions.
    fn leaf(&self, now: SystemTime) -> Arc<CertifiedKey> {
        let mut issued = lock(&self.issued);
        let is_fresh = now.duration_since(issued.at).is_ok_and(|age| age < LEAF_LIFETIME / 2);
        if !is_fresh && let Ok(leaf) = issued.authority.leaf(now) {
            (issued.leaf, issued.at) = (Arc::new(leaf), now);
        }
        issued.leaf.clone()
    }
}

impl ResolvesServerCert for Resolver {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let offers = |wanted: &[u8]| {
            hello.alpn().is_some_and(|mut offered| offered.any(|protocol| protocol == wanted))
        };
        let named = |certificates: &ByName| lock(certificates).get(hello.server_name()?).cloned();
        if offers(ACME_PROTOCOL) {
            return named(&self.challenges);
        }
        let foreign = || named(&self.public).or_else(|| self.own.as_ref().map(OwnCertificate::current));
        Some(
            if offers(PIN_HOLDER) { None } else { foreign() }.unwrap_or_else(|| self.leaf(SystemTime::now())),
        )
    }
}

impl fmt::Debug for Resolver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Resolver")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_leaf_is_renewed_when_it_is_old_and_when_the_clock_goes_back() {
        let resolver =
            Resolver::new(Authority::issue(&Authority::new_key().unwrap(), &[]).unwrap(), None).unwrap();
        let now = SystemTime::now();
        let leaf = |at| resolver.leaf(at).cert[0].clone();
        let first = leaf(now);
        assert_eq!(leaf(now + LEAF_LIFETIME / 3), first);
        let renewed = leaf(now + LEAF_LIFETIME * 2 / 3);
        assert_ne!(renewed, first);
        assert_ne!(leaf(now), renewed);
    }
}
