//! A certificate authority that can vouch for the gate's own names and no others.

use std::{
    net::IpAddr,
    time::{Duration, SystemTime},
};

use aws_lc_rs::{
    agreement,
    encoding::{AsDer, Pkcs8V1Der},
};
use rcgen::{
    BasicConstraints, CertificateParams, CidrSubnet, DnType, ExtendedKeyUsagePurpose, GeneralSubtree, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, NameConstraints, PublicKeyData, SerialNumber,
};
use rustls::{
    pki_types::{CertificateDer, PrivatePkcs8KeyDer, pem::PemObject},
    sign::CertifiedKey,
};

use crate::{Error, Pin};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
pub(crate) const LEAF_LIFETIME: Duration = DAY.saturating_mul(90);
/// For clients whose clocks are a little behind.
const BACKDATING: Duration = DAY.saturating_mul(2);

/// Always among the names. With one of each kind, neither kind is left unconstrained.
const LOOPBACK_NAMES: [&str; 3] = ["127.0.0.1", "::1", "localhost"];

pub struct Authority {
    key: KeyPair,
    names: Vec<String>,
    certificate_pem: String,
}

pub struct IssuedToClient {
    pub der: Vec<u8>,
    /// The certificate, then its key if that was made here.
    pub pem: String,
}

impl Authority {
    /// A new private key, as PKCS #8.
    pub fn new_key() -> Result<Vec<u8>, Error> {
        // The scalar comes from the OS, not from aws-lc's generator, which a snapshot would restore.
        loop {
            let mut scalar = [0; 32];
            getrandom::fill(&mut scalar)?;
            // One draw in 2^32 is not below the curve's order.
            if let Ok(key) = agreement::PrivateKey::from_private_key(&agreement::ECDH_P256, &scalar) {
                let der: Pkcs8V1Der<'_> = key.as_der().map_err(|_| Error::Key)?;
                return Ok(der.as_ref().to_vec());
            }
        }
    }

    /// Issues the authority's certificate for these host names and addresses, and the loopback ones.
    pub fn issue(key: &[u8], names: &[String]) -> Result<Self, Error> {
        let mut authority = Self::from_parts(key, names, String::new())?;
        let mut params = authority.params();
        params.serial_number = Some(serial_number()?);
        authority.certificate_pem = params.self_signed(&authority.key)?.pem();
        Ok(authority)
    }

    /// An authority whose certificate was issued earlier, for the same key and names.
    pub fn load(key: &[u8], names: &[String], certificate_pem: String) -> Result<Self, Error> {
        CertificateDer::from_pem_slice(certificate_pem.as_bytes()).map_err(|_| Error::Key)?;
        Self::from_parts(key, names, certificate_pem)
    }

    fn from_parts(key: &[u8], names: &[String], certificate_pem: String) -> Result<Self, Error> {
        let key = KeyPair::try_from(key).map_err(|_| Error::Key)?;
        Ok(Self { key, names: Self::all_names(names), certificate_pem })
    }

    /// The names that a certificate issued for `names` covers, in a fixed order.
    pub fn all_names(names: &[String]) -> Vec<String> {
        let mut all: Vec<_> = names.iter().cloned().chain(LOOPBACK_NAMES.map(String::from)).collect();
        all.sort();
        all.dedup();
        all
    }

    pub fn certificate_pem(&self) -> &str {
        &self.certificate_pem
    }

    pub fn pin(&self) -> Pin {
        Pin::of_public_key(&self.key.subject_public_key_info())
    }

    fn params(&self) -> CertificateParams {
        let subtree = |name: &String| match name.parse::<IpAddr>() {
            Ok(address) => GeneralSubtree::IpAddress(CidrSubnet::from_addr_prefix(
                address,
                if address.is_ipv4() { 32 } else { 128 },
            )),
            Err(_) => GeneralSubtree::DnsName(name.clone()),
        };
        let mut params = CertificateParams::default();
        params
            .distinguished_name
            .push(DnType::CommonName, format!("breakgate CA {:.12}", self.pin().to_string()));
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        params.name_constraints = Some(NameConstraints {
            permitted_subtrees: self.names.iter().map(subtree).collect(),
            excluded_subtrees: Vec::new(),
        });
        // Fixed dates, since the clock that makes this certificate may be years off.
        params.not_before = rcgen::date_time_ymd(1990, 1, 1);
        params.not_after = rcgen::date_time_ymd(2099, 12, 31);
        params
    }

    /// A client certificate, for the key of a PEM signing request or else for a new one. Nothing else of a
    /// request is used. It has the authority's dates, since its enrolment says how long it counts.
    pub fn issue_to_client(&self, name: &str, request: Option<&str>) -> Result<IssuedToClient, Error> {
        let (mut params, own) = (CertificateParams::default(), self.params());
        // Not as the common name, which OpenSSL would hold against the authority's constraints on host names.
        params.distinguished_name.push(DnType::CommonName, "breakgate agent");
        params.distinguished_name.push(DnType::OrganizationalUnitName, name);
        params.serial_number = Some(serial_number()?);
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        params.use_authority_key_identifier_extension = true;
        (params.not_before, params.not_after) = (own.not_before, own.not_after);
        let issuer = Issuer::new(own, &self.key);
        let (certificate, key) = match request {
            Some(request) => {
                (params.signed_by(&crate::client::requested_key(request)?, &issuer)?, String::new())
            }
            None => {
                let key = KeyPair::try_from(&Self::new_key()?[..])?;
                (params.signed_by(&key, &issuer)?, key.serialize_pem())
            }
        };
        Ok(IssuedToClient { der: certificate.der().to_vec(), pem: certificate.pem() + &key })
    }

    /// A leaf for all of the authority's names, on a new key that is never stored.
    pub(crate) fn leaf(&self, now: SystemTime) -> Result<CertifiedKey, Error> {
        self.leaf_for(self.names.clone(), now)
    }

    pub(crate) fn leaf_for(&self, names: Vec<String>, now: SystemTime) -> Result<CertifiedKey, Error> {
        let key_der = PrivatePkcs8KeyDer::from(Self::new_key()?);
        let mut params = CertificateParams::new(names)?;
        params.distinguished_name.push(DnType::CommonName, "breakgate gate");
        params.serial_number = Some(serial_number()?);
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        params.not_before = (now - BACKDATING).into();
        params.not_after = (now + LEAF_LIFETIME).into();
        let leaf = params.signed_by(&KeyPair::try_from(&key_der)?, &Issuer::new(self.params(), &self.key))?;
        // The authority goes along, since an agent has only its fingerprint.
        let own = CertificateDer::from_pem_slice(self.certificate_pem.as_bytes()).map_err(|_| Error::Key)?;
        Ok(CertifiedKey::from_der(vec![leaf.into(), own], key_der.into(), &crate::provider())?)
    }
}

fn serial_number() -> Result<SerialNumber, Error> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes)?;
    Ok(SerialNumber::from_slice(&bytes))
}
