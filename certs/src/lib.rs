//! The gate's certificate authority, the leaves that it serves, and the pin that agents hold.

mod authority;
mod client;
mod own;
mod pin;
mod public;
mod resolver;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use authority::{Authority, IssuedToClient};
pub use client::{ClientAuthority, Holder};
pub use own::OwnCertificate;
pub use pin::Pin;
pub use public::{Order, PublicCertificate, client_config_with, public_client_config};
pub use resolver::{ACME_PROTOCOL, Resolver};
use rustls::crypto::{CryptoProvider, GetRandomFailed, SecureRandom};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the operating system gave no random bytes: {0}")]
    Random(#[from] getrandom::Error),
    #[error("the certificate authority's key or certificate is unusable")]
    Key,
    #[error("a certificate could not be made: {0}")]
    Issue(#[from] rcgen::Error),
    #[error(transparent)]
    Tls(#[from] rustls::Error),
    #[error("{0}")]
    Own(String),
}

/// A client that offers this among its ALPN protocols holds a pin, and is shown a leaf of the gate's
/// own authority even where others get the user's certificate. So renewing that breaks no pin.
const PIN_HOLDER: &[u8] = b"breakgate-pin";

/// aws-lc, with the handshake's random values drawn from the OS: a VM snapshot restores a process's
/// own generator.
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(CryptoProvider { secure_random: &OsRandom, ..rustls::crypto::aws_lc_rs::default_provider() })
}

/// What these locks guard is replaced whole, so a panic elsewhere leaves nothing half done.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Debug)]
struct OsRandom;

impl SecureRandom for OsRandom {
    fn fill(&self, bytes: &mut [u8]) -> Result<(), GetRandomFailed> {
        getrandom::fill(bytes).map_err(|_| GetRandomFailed)
    }
}
