//! What this machine keeps of a gate that it has joined: a file of public facts, and a key.

use std::{fs, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use http::{Method, header};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Channel, Client, ClientError, Link, channel::document, client::headers, tokens::Grant};
use crate::{
    home::{Home, write_private},
    identity::SigningKey,
    listener::PublicUrl,
    secret::{base64, from_base64, random},
    text::{parse_name, read_file},
};

const FORMAT_VERSION: u32 = 1;
const KEYRING_SERVICE: &str = "breakgate";

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum KeyStore {
    Keyring,
    File,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Enrolment {
    version: u32,
    pub url: String,
    /// `None` behind a tunnel that ends TLS, whose certificate is checked against the system's roots.
    pin: Option<String>,
    client_id: String,
    pub agent: String,
    pub role: String,
    key: KeyPlace,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct KeyPlace {
    store: KeyStore,
    thumbprint: String,
}

impl KeyStore {
    /// The keyring, if this machine has one.
    pub fn best() -> Self {
        if keyring::Entry::store_status().is_ok() { Self::Keyring } else { Self::File }
    }
}

impl KeyPlace {
    fn file(&self, home: &Home) -> Result<PathBuf> {
        Ok(home.agent_dir()?.join(format!("{}.key", self.thumbprint)))
    }

    fn entry(&self) -> keyring::Result<keyring::Entry> {
        // By default a credential roams, with a domain user's profile, to each machine that the user signs in to.
        #[cfg(windows)]
        if keyring::Entry::store_status().is_ok() {
            let local = [("persistence", "Local")].into();
            return keyring_core::Entry::new_with_modifiers(KEYRING_SERVICE, &self.thumbprint, &local)
                .map(|inner| keyring::Entry { inner });
        }
        keyring::Entry::new(KEYRING_SERVICE, &self.thumbprint)
    }

    fn save(&self, home: &Home, seed: &[u8; 32]) -> Result<()> {
        match self.store {
            KeyStore::File => write_private(&self.file(home)?, base64(seed).as_bytes()),
            KeyStore::Keyring => self.entry().and_then(|entry| entry.set_password(&base64(seed))).map_err(|error| {
                anyhow!("the keyring did not take the key: {error}. Unlock it, or keep the key in a file with --no-keyring")
            }),
        }
    }

    fn load(&self, home: &Home) -> Result<SigningKey> {
        let text = match self.store {
            KeyStore::File => read_file(&self.file(home)?)?,
            KeyStore::Keyring => self.entry().and_then(|entry| entry.get_password()).map_err(|error| {
                anyhow!(
                    "this agent's key is in the OS keyring, which did not give it: {error}. Unlock the keyring; on \
                     Linux, an MCP client must also pass DBUS_SESSION_BUS_ADDRESS to `breakgate connect`"
                )
            })?,
        };
        let key = from_base64(text.trim())
            .and_then(|bytes| bytes.try_into().ok())
            .map(|seed| SigningKey::from_seed(&seed));
        key.filter(|key| key.public.thumbprint == self.thumbprint)
            .context("this agent's key is damaged; join again with a new invite")
    }

    fn remove(&self, home: &Home) {
        match self.store {
            KeyStore::File => drop(self.file(home).map(fs::remove_file)),
            KeyStore::Keyring => drop(self.entry().and_then(|entry| entry.delete_credential())),
        }
    }
}

impl Enrolment {
    /// Makes a key and enrols it. The key is stored first, so that a keyring that fails wastes no invite.
    pub async fn join(home: &Home, link: &Link, store: KeyStore) -> Result<Self> {
        let seed = random();
        let key = SigningKey::from_seed(&seed);
        let place = || KeyPlace { store, thumbprint: key.public.thumbprint.clone() };
        place().save(home, &seed)?;
        let enrolment = Self::register(link, &key, place()).await.inspect_err(|_| place().remove(home))?;

        let path = home.agent_dir()?.join(format!("{}.json", enrolment.label()));
        let replaced = Self::read(&path).ok();
        write_private(&path, &serde_json::to_vec_pretty(&enrolment)?)?;
        replaced.inspect(|old| old.key.remove(home));
        Ok(enrolment)
    }

    async fn register(link: &Link, key: &SigningKey, place: KeyPlace) -> Result<Self> {
        let metadata = json!({
            "client_name": "breakgate join",
            "token_endpoint_auth_method": "private_key_jwt",
            "grant_types": ["client_credentials"],
            "jwks": {"keys": [key.public.jwk()]},
        });
        let invite = format!("Bearer {}", link.code.reveal());
        let headers = headers([(header::AUTHORIZATION, &invite), (header::CONTENT_TYPE, "application/json")]);
        let send = async |pin| {
            let channel = Channel::new(link.url.clone(), pin, Duration::ZERO)?;
            anyhow::Ok((
                pin,
                channel.send(Method::POST, "/register", headers.clone(), metadata.to_string().into()).await?,
            ))
        };
        // A forwarded port may pass TLS through, as SSH does, or end it, as ngrok does. Later requests trust what this one did.
        let (pin, reply) = match send(link.pin).await {
            Err(error)
                if link.url.is_forwarded
                    && matches!(error.downcast_ref(), Some(ClientError::NotTheGate(..))) =>
            {
                send(None).await?
            }
            sent => sent?,
        };
        let answer = document(reply).await?;
        let text = |name: &str| {
            answer[name]
                .as_str()
                .filter(|text| text.len() <= 256)
                .with_context(|| format!("the gate's answer has no {name}"))
        };
        Ok(Self {
            version: FORMAT_VERSION,
            url: link.url.origin.clone(),
            pin: pin.map(|pin| pin.to_string()),
            client_id: text("client_id")?.to_owned(),
            // It goes into a file's name and into commands that we print.
            // A delegate's has its parents' names before it.
            agent: parse_name(crate::text::cut(
                &text("client_name")?.replace(['/', ':', '@', '=', '+', '~'], "."),
                64,
            ))
            .map_err(|cause| anyhow!("the gate gave this agent a bad name: {cause}"))?,
            role: text("role").unwrap_or("unknown").to_owned(),
            key: place,
        })
    }

    /// How the user names this enrolment, such as `alice@192.168.56.10-8443`.
    pub fn label(&self) -> String {
        format!(
            "{}@{}",
            self.agent,
            self.url.trim_start_matches("https://").replace(['[', ']'], "").replace(':', "-")
        )
    }

    /// Whether two addresses have one authority.
    pub fn is_clone_of(&self, other: &Self) -> bool {
        self.pin.is_some() && self.pin == other.pin && self.url != other.url
    }

    pub fn key_file(&self, home: &Home) -> Option<PathBuf> {
        self.key.file(home).ok().filter(|_| self.key.store == KeyStore::File)
    }

    fn read(path: &std::path::Path) -> Result<Self> {
        let unreadable = || format!("{} is damaged; remove it, and join again", path.display());
        let json: serde_json::Value = serde_json::from_str(&read_file(path)?).with_context(unreadable)?;
        ensure!(
            json["version"].as_u64() <= Some(FORMAT_VERSION.into()),
            "{} was written by a newer breakgate",
            path.display()
        );
        serde_json::from_value(json).with_context(unreadable)
    }

    fn files(home: &Home) -> Result<Vec<PathBuf>> {
        let mut paths: Vec<_> =
            fs::read_dir(home.agent_dir()?)?.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?;
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "json"));
        paths.sort();
        Ok(paths)
    }

    pub fn all(home: &Home) -> Result<Vec<Self>> {
        Self::files(home)?.iter().map(|path| Self::read(path)).collect()
    }

    /// The enrolment with this label, agent, URL or host; or the only one.
    pub fn find(home: &Home, wanted: Option<&str>) -> Result<Self> {
        let paths = Self::files(home)?;
        if let Some(exact) =
            paths.iter().find(|path| wanted.is_some_and(|wanted| path.file_stem() == Some(wanted.as_ref())))
        {
            return Self::read(exact);
        }
        Self::pick(&Self::all(home)?, wanted).cloned()
    }

    pub fn pick<'a>(all: &'a [Self], wanted: Option<&str>) -> Result<&'a Self> {
        let labels = || all.iter().map(Self::label).collect::<Vec<_>>().join(", ");
        ensure!(
            !all.is_empty(),
            "this machine has joined no gate. Run `breakgate invite NAME` at the gate, then `breakgate join LINK` here"
        );
        let mut fitting =
            all.iter().filter(|enrolment| wanted.is_none_or(|wanted| enrolment.is_called(wanted)));
        match (fitting.next(), fitting.next()) {
            (Some(only), None) => Ok(only),
            (Some(_), Some(_)) => bail!("more than one enrolment fits; name one of: {}", labels()),
            (None, _) => {
                bail!("no enrolment is called {}; there are: {}", wanted.unwrap_or_default(), labels())
            }
        }
    }

    fn is_called(&self, name: &str) -> bool {
        let is_url =
            |url: PublicUrl| url.host == name || url.authority() == name || url.read_resource(name).is_some();
        self.agent == name || self.label() == name || self.url.parse().is_ok_and(is_url)
    }

    /// `patience` is how long a request waits for a gate that is not listening.
    pub fn client(&self, home: &Home, patience: Duration) -> Result<Client> {
        let url = self.url.parse().map_err(|cause| anyhow!("the enrolment's URL is damaged: {cause}"))?;
        let pin =
            self.pin.as_deref().map(str::parse).transpose().context("the enrolment's pin is damaged")?;
        Ok(Client::new(
            Channel::new(url, pin, patience)?,
            Grant::Enrolled { client_id: self.client_id.clone() },
            self.key.load(home)?,
        ))
    }
}
