//! A certificate of the user's own, read again when its files change.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::SystemTime,
};

use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};

use crate::{Error, lock};

#[derive(Debug)]
pub struct OwnCertificate {
    chain_file: PathBuf,
    key_file: PathBuf,
    loaded: Mutex<(Stamps, Arc<CertifiedKey>)>,
}

type Stamps = [Option<SystemTime>; 2];

impl OwnCertificate {
    pub fn load(chain_file: PathBuf, key_file: PathBuf) -> Result<Self, Error> {
        let loaded = Mutex::new((stamps(&chain_file, &key_file), read(&chain_file, &key_file)?));
        Ok(Self { chain_file, key_file, loaded })
    }

    pub(crate) fn current(&self) -> Arc<CertifiedKey> {
        lock(&self.loaded).1.clone()
    }

    /// Reads the files again if they changed. On an error the old certificate stays in use.
    pub fn refresh(&self) -> Result<(), Error> {
        let now = stamps(&self.chain_file, &self.key_file);
        let mut loaded = lock(&self.loaded);
        if loaded.0 != now {
            loaded.0 = now;
            loaded.1 = read(&self.chain_file, &self.key_file)?;
        }
        Ok(())
    }
}

fn stamps(chain_file: &Path, key_file: &Path) -> Stamps {
    [chain_file, key_file].map(|file| fs::metadata(file).and_then(|about| about.modified()).ok())
}

fn text(file: &Path) -> Result<String, Error> {
    match fs::read_to_string(file) {
        Ok(text) => Ok(text.trim_start_matches('\u{feff}').to_owned()),
        Err(error) if error.kind() == std::io::ErrorKind::InvalidData => Err(Error::Own(format!(
            "{} can't be read as PEM text; export it as Base-64, and save it as UTF-8",
            file.display()
        ))),
        Err(error) => Err(Error::Own(format!("{} can't be read as PEM text: {error}", file.display()))),
    }
}

fn read_certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    let all = CertificateDer::pem_slice_iter(text(file)?.as_bytes()).collect::<Result<Vec<_>, _>>().ok();
    all.filter(|all| !all.is_empty())
        .ok_or_else(|| Error::Own(format!("{} holds no PEM certificate", file.display())))
}

pub(crate) fn read_roots(file: &Path) -> Result<RootCertStore, Error> {
    let mut roots = RootCertStore::empty();
    let added = read_certificates(file)?.into_iter().try_for_each(|root| roots.add(root));
    added.map(|()| roots).map_err(|error| {
        Error::Own(format!("{} holds a certificate that can't be used: {error}", file.display()))
    })
}

fn read(chain_file: &Path, key_file: &Path) -> Result<Arc<CertifiedKey>, Error> {
    let (chain, chain_name, key_name) =
        (read_certificates(chain_file)?, chain_file.display(), key_file.display());
    // The parser's own error could quote the key.
    let key = PrivateKeyDer::from_pem_slice(text(key_file)?.as_bytes())
        .map_err(|_| Error::Own(format!("{key_name} holds no unencrypted PEM private key")))?;
    CertifiedKey::from_der(chain, key, &crate::provider()).map(Arc::new).map_err(|error| {
        Error::Own(format!(
            "{key_name} is not a usable key for the first certificate in {chain_name}: {error}"
        ))
    })
}
