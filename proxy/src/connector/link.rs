//! What `invite` prints and `join` reads: `https://HOST:PORT/join#CODE.FINGERPRINT`.
//!
//! For a gate behind a tunnel it ends in `.tunnel`, which lets public roots stand in for the fingerprint.
//! No shell needs it quoted, and a browser that opens it by mistake does not send the code.

use anyhow::{Context, Result, anyhow};
use breakgate_certs::Pin;

use super::Channel;
use crate::{identity::Code, listener::PublicUrl};

const TUNNEL: &str = ".tunnel";

pub struct Link {
    pub url: PublicUrl,
    pub code: Code,
    /// `None` only behind a tunnel.
    pub pin: Option<Pin>,
}

impl Link {
    /// No error quotes the text, which holds the code.
    pub fn parse(text: &str) -> Result<Self> {
        // Terminals wrap it, and chat programs put it in brackets.
        let text: String = text.split_whitespace().collect();
        let text = text.trim_matches(['<', '>', '"', '\'', '`']);
        let damaged = |part| {
            format!("the link's {part} is missing or damaged; copy the whole link from `breakgate invite`")
        };
        let (url, secrets) = text.split_once("/join#").with_context(|| damaged("code"))?;
        let (secrets, is_forwarded) =
            secrets.strip_suffix(TUNNEL).map_or((secrets, false), |rest| (rest, true));
        let (code, pin) = match secrets.split_once('.') {
            None if is_forwarded => (secrets, None),
            parts => parts
                .and_then(|(code, pin)| Some((code, Some(pin.parse().ok()?))))
                .with_context(|| damaged("fingerprint"))?,
        };
        let url = url.parse().map_err(|cause| anyhow!("the link's address is not usable: {cause}"))?;
        Ok(Self {
            url: PublicUrl { is_forwarded, ..url },
            code: Code::parse(code).with_context(|| damaged("code"))?,
            pin,
        })
    }

    /// To the same gate, and with the same trust, as this channel has.
    pub fn beside(channel: &Channel, code: Code) -> Self {
        let pin = channel.pin();
        Self { url: PublicUrl { is_forwarded: pin.is_none(), ..channel.url().clone() }, code, pin }
    }

    pub fn reveal(&self) -> String {
        let pin = self.pin.map(|pin| format!(".{pin}")).unwrap_or_default();
        format!(
            "{}/join#{}{pin}{}",
            self.url.origin,
            self.code.reveal(),
            if self.url.is_forwarded { TUNNEL } else { "" }
        )
    }
}
