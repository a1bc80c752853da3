//! Certificates from a public authority: ordering one, proving a name, and trusting others'.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use rcgen::{CertificateParams, CustomExtension, DistinguishedName, KeyPair};
use rustls::{
    ClientConfig, RootCertStore,
    client::verify_server_name,
    pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, pem::PemObject},
    server::ParsedCertificate,
    sign::CertifiedKey,
};

use crate::{Authority, Error};

/// A new key, and the request for its certificate.
pub struct Order {
    pub key: Vec<u8>,
    pub request: Vec<u8>,
}

impl Order {
    pub fn new(names: &[String]) -> Result<Self, Error> {
        let (key, mut params) = (Authority::new_key()?, CertificateParams::new(names)?);
        params.distinguished_name = DistinguishedName::new();
        Ok(Self { request: params.serialize_request(&KeyPair::try_from(&key[..])?)?.der().to_vec(), key })
    }
}

pub struct PublicCertificate {
    pub(crate) certified: Arc<CertifiedKey>,
    pub renew_at: SystemTime,
}

impl PublicCertificate {
    pub fn new(chain_pem: &str, key: &[u8]) -> Result<Self, Error> {
        let unreadable = || Error::Own("the authority's certificate can't be read".into());
        let chain: Vec<_> = CertificateDer::pem_slice_iter(chain_pem.as_bytes())
            .collect::<Result<_, _>>()
            .map_err(|_| unreadable())?;
        let (_, leaf) = x509_parser::parse_x509_certificate(chain.first().ok_or_else(unreadable)?)
            .map_err(|_| unreadable())?;
        let (start, end) = (leaf.validity().not_before.timestamp(), leaf.validity().not_after.timestamp());
        let renew_at =
            SystemTime::UNIX_EPOCH + Duration::from_secs((end - (end - start) / 3).try_into().unwrap_or(0));
        let certified =
            CertifiedKey::from_der(chain, PrivatePkcs8KeyDer::from(key.to_vec()).into(), &crate::provider())?;
        Ok(Self { certified: Arc::new(certified), renew_at })
    }

    pub fn covers(&self, names: &[String]) -> bool {
        let Ok(leaf) = self.certified.end_entity_cert().and_then(ParsedCertificate::try_from) else {
            return false;
        };
        names.iter().all(|name| {
            ServerName::try_from(name.as_str()).is_ok_and(|name| verify_server_name(&leaf, &name).is_ok())
        })
    }
}

/// The certificate that answers a tls-alpn-01 challenge.
pub(crate) fn challenge_certificate(name: &str, digest: &[u8]) -> Result<CertifiedKey, Error> {
    let key = PrivatePkcs8KeyDer::from(Authority::new_key()?);
    let mut params = CertificateParams::new([name.to_owned()])?;
    params.custom_extensions.push(CustomExtension::new_acme_identifier(digest));
    let certificate = params.self_signed(&KeyPair::try_from(&key)?)?;
    // Not `from_der`, whose check stops at the critical extension.
    Ok(CertifiedKey::new(
        vec![certificate.into()],
        crate::provider().key_provider.load_private_key(key.into())?,
    ))
}

/// A client that trusts the system's roots, or those that `SSL_CERT_FILE` names.
pub fn public_client_config() -> Result<ClientConfig, Error> {
    with_system_roots(RootCertStore::empty())
}

/// The same, and the authorities in a PEM file.
pub fn client_config_with(file: &std::path::Path) -> Result<ClientConfig, Error> {
    with_system_roots(crate::own::read_roots(file)?)
}

fn with_system_roots(mut roots: RootCertStore) -> Result<ClientConfig, Error> {
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    let builder =
        ClientConfig::builder_with_provider(crate::provider()).with_safe_default_protocol_versions()?;
    let mut config = builder.with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(config)
}
