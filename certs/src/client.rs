//! Client certificates: asking for one, and what the user's authority says of its holder.

use std::{path::Path, sync::Arc};

use rustls::{
    DigitallySignedStruct, DistinguishedName, SignatureScheme,
    client::danger::HandshakeSignatureValid,
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, UnixTime},
    server::{
        WebPkiClientVerifier,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
};
use x509_parser::{
    certification_request::X509CertificationRequest, extensions::GeneralName, prelude::FromDer,
};

use crate::{Error, own::read_roots};

/// Takes any certificate whose key signed the handshake. It grants nothing: whose it is gets judged when a
/// token is asked for, so a connection that stays open outlasts no expiry or revocation.
#[derive(Debug)]
pub(crate) struct Possession(pub WebPkiSupportedAlgorithms);

impl ClientCertVerifier for Possession {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}

/// The key of a PEM signing request that it has signed. Windows adds extensions, which are not read.
pub(crate) fn requested_key(pem: &str) -> Result<rcgen::SubjectPublicKeyInfo, Error> {
    let unusable = |what: &str| Error::Own(format!("the signing request {what}"));
    let (_, pem) =
        x509_parser::pem::parse_x509_pem(pem.trim().as_bytes()).map_err(|_| unusable("is not PEM text"))?;
    let (_, request) = X509CertificationRequest::from_der(&pem.contents)
        .map_err(|_| unusable("is another kind of PEM file"))?;
    request.verify_signature().map_err(|_| unusable("is not signed by its own key"))?;
    rcgen::SubjectPublicKeyInfo::from_der(request.certification_request_info.subject_pki.raw)
        .map_err(|_| unusable("has a key that is not RSA, P-256, P-384 or Ed25519"))
}

/// An authority of the user's that issues client certificates.
pub struct ClientAuthority(Arc<dyn ClientCertVerifier>);

/// The names in a certificate.
pub struct Holder {
    pub distinguished_name: String,
    /// Each with its kind: `cn`, `ou`, `o`, `dns`, `uri` or `email`.
    pub names: Vec<(&'static str, String)>,
}

impl ClientAuthority {
    pub fn load(file: &Path) -> Result<Self, Error> {
        let verifier =
            WebPkiClientVerifier::builder_with_provider(read_roots(file)?.into(), crate::provider());
        verifier.build().map(Self).map_err(|error| Error::Own(format!("{}: {error}", file.display())))
    }

    /// `None` if this is not the chain's authority.
    pub fn holder(&self, chain: &[CertificateDer<'_>]) -> Option<Result<Holder, Error>> {
        let (leaf, others) = chain.split_first()?;
        match self.0.verify_client_cert(leaf, others, UnixTime::now()) {
            Ok(_) => Holder::of(leaf).map(Ok),
            Err(rustls::Error::InvalidCertificate(rustls::CertificateError::UnknownIssuer)) => None,
            Err(error) => Some(Err(error.into())),
        }
    }
}

impl Holder {
    fn of(leaf: &[u8]) -> Option<Self> {
        let (_, leaf) = x509_parser::parse_x509_certificate(leaf).ok()?;
        let subject = leaf.subject();
        let parts = (subject.iter_common_name().map(|part| ("cn", part)))
            .chain(subject.iter_organizational_unit().map(|part| ("ou", part)))
            .chain(subject.iter_organization().map(|part| ("o", part)))
            .filter_map(|(kind, part)| Some((kind, part.as_str().ok()?)));
        let alternatives = leaf.subject_alternative_name().ok()?;
        let alternatives = alternatives.iter().flat_map(|extension| &extension.value.general_names);
        let alternatives = alternatives.filter_map(|name| match name {
            GeneralName::DNSName(name) => Some(("dns", *name)),
            GeneralName::URI(name) => Some(("uri", *name)),
            GeneralName::RFC822Name(name) => Some(("email", *name)),
            _ => None,
        });
        let names = parts.chain(alternatives).map(|(kind, name)| (kind, name.to_owned())).collect();
        Some(Self { distinguished_name: subject.to_string(), names })
    }
}
