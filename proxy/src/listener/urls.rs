//! The names by which the gate is reached.

use std::{
    net::{IpAddr, SocketAddr},
    str::FromStr,
    sync::Arc,
};

use anyhow::{Result, ensure};
use url::{Host, Url};

/// An `https` origin that clients use. It is the issuer of the tokens for it.
#[derive(Clone, Debug)]
pub struct PublicUrl {
    pub origin: String,
    /// The MCP endpoint, which is the audience of tokens.
    pub resource: String,
    /// A name, or an address without brackets.
    pub host: String,
    pub port: u16,
    /// Something on this machine carries its traffic to the gate, and may end TLS on the way.
    pub is_forwarded: bool,
    pub is_for_certificates: bool,
    /// The origin of the port for client certificates; and for that port, the gate's first.
    pub other_origin: Option<String>,
}

/// Where clients show certificates.
#[derive(Clone, PartialEq)]
pub struct CertificatePort {
    pub listen: SocketAddr,
    pub public_url: Option<PublicUrl>,
}

impl PartialEq for PublicUrl {
    fn eq(&self, other: &Self) -> bool {
        self.origin == other.origin
    }
}

impl FromStr for PublicUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let example = "write it as https://NAME or https://ADDRESS:PORT";
        let url = Url::parse(text.trim()).map_err(|error| format!("{error}; {example}"))?;
        if url.scheme() != "https" {
            return Err(format!("the gate speaks only TLS; {example}"));
        }
        // People paste the URL that they give their client.
        let is_bare =
            matches!(url.path(), "/" | "/mcp" | "/mcp/") && url.query().is_none() && url.fragment().is_none();
        if !is_bare || !url.username().is_empty() || url.password().is_some() {
            return Err(format!("a public URL has no path, query or user; {example}"));
        }
        let host = match url.host() {
            Some(Host::Domain(name))
                if name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c)) =>
            {
                name.to_owned()
            }
            Some(Host::Ipv4(address)) if !address.is_unspecified() => address.to_string(),
            Some(Host::Ipv6(address)) if !address.is_unspecified() => address.to_string(),
            _ => return Err(format!("no client can connect to that host; {example}")),
        };
        let origin = url.origin().ascii_serialization();
        Ok(Self {
            resource: format!("{origin}/mcp"),
            origin,
            host,
            port: url.port().unwrap_or(443),
            is_forwarded: false,
            is_for_certificates: false,
            other_origin: None,
        })
    }
}

impl PublicUrl {
    pub fn issuer(&self) -> &str {
        self.other_origin.as_ref().filter(|_| self.is_for_certificates).unwrap_or(&self.origin)
    }

    /// The host, and the port unless it is 443.
    pub fn authority(&self) -> &str {
        &self.origin["https://".len()..]
    }

    pub fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
    }

    /// Whether the host is a name that the whole internet can look up.
    pub fn has_public_name(&self) -> bool {
        const PRIVATE_ENDINGS: [&str; 10] = [
            "localhost",
            "local",
            "localdomain",
            "internal",
            "lan",
            "home",
            "arpa",
            "test",
            "invalid",
            "example",
        ];
        let ending = self.host.trim_end_matches('.').rsplit_once('.').map(|(_, ending)| ending);
        self.host.parse::<IpAddr>().is_err()
            && ending.is_some_and(|ending| !PRIVATE_ENDINGS.contains(&ending))
    }

    pub fn is_public_tunnel(&self) -> bool {
        self.is_forwarded && self.has_public_name()
    }

    pub fn resource_of(&self, upstream: Option<&str>) -> String {
        upstream.map_or_else(|| self.resource.clone(), |name| format!("{}/{name}", self.resource))
    }

    /// The URL that a client was given, if it makes MCP requests at this path.
    pub fn resource_at(&self, path: &str) -> Option<String> {
        match path {
            "/sse" | "/messages" => Some(format!("{}/sse", self.origin)),
            _ => Some(self.resource_of(upstream_in(path)?.as_deref())),
        }
    }

    /// Whether a workload's JWT with this audience is for the gate. Drafts differ on which URL that is.
    pub fn is_named_by(&self, audience: &str) -> bool {
        audience.strip_suffix("/token") == Some(self.issuer()) || self.read_resource(audience) == Some(None)
    }

    /// What a client's `resource` parameter means, in any of the spellings that clients use: this whole gate,
    /// or one upstream of it. `None` if it is something else.
    pub fn read_resource(&self, named: &str) -> Option<Option<String>> {
        let is_ours = |origin: String| origin == self.origin || Some(origin) == self.other_origin;
        let url = Url::parse(named)
            .ok()
            .filter(|url| is_ours(url.origin().ascii_serialization()) && url.fragment().is_none())?;
        upstream_in(url.path())
    }
}

fn upstream_in(path: &str) -> Option<Option<String>> {
    match path.trim_end_matches('/') {
        "" | "/mcp" | "/sse" => Some(None),
        other => crate::text::parse_name(other.strip_prefix("/mcp/")?).ok().map(Some),
    }
}

pub struct Urls {
    /// Never empty.
    public: Vec<Arc<PublicUrl>>,
    /// The listen address and the loopback names. They lead to the first public URL.
    aliases: Vec<PublicUrl>,
    for_certificates: Option<Box<Self>>,
}

impl Urls {
    pub fn new(
        listen: SocketAddr,
        public: &[PublicUrl],
        certificates: Option<&CertificatePort>,
    ) -> Result<Self> {
        let mut urls = Self::of_port(listen, public)?;
        let Some(port) = certificates else { return Ok(urls) };
        let (first, ip) = (urls.first(), port.listen.ip());
        let beside_first = || {
            let mut url = Url::parse(&first.origin)
                .ok()
                .filter(|_| !first.is_forwarded && (ip.is_unspecified() || ip == listen.ip()))?;
            url.set_port(Some(port.listen.port())).ok()?;
            url.as_str().parse().ok()
        };
        let mut second =
            Self::of_port(port.listen, port.public_url.clone().or_else(beside_first).as_slice())?;
        let own = Arc::make_mut(&mut second.public[0]);
        (own.is_for_certificates, own.other_origin) = (true, Some(first.origin.clone()));
        urls.public.iter_mut().for_each(|url| Arc::make_mut(url).other_origin = Some(own.origin.clone()));
        Ok(Self { for_certificates: Some(second.into()), ..urls })
    }

    fn of_port(listen: SocketAddr, public: &[PublicUrl]) -> Result<Self> {
        let at = |host: &str| format!("https://{host}:{}", listen.port()).parse::<PublicUrl>().ok();
        let own = format!("https://{listen}").parse::<PublicUrl>().ok();
        let mut public: Vec<_> =
            if public.is_empty() { own.iter().cloned().collect() } else { public.to_vec() };
        ensure!(
            !public.is_empty(),
            "{listen} does not tell clients where to connect; add --public-url https://ADDRESS:{} with this \
             machine's address, or listen on that address alone",
            listen.port()
        );
        let aliases: Vec<_> =
            own.into_iter().chain(["localhost", "127.0.0.1", "[::1]"].into_iter().filter_map(at)).collect();
        for url in &mut public {
            url.is_forwarded |= listen.ip().is_loopback() && !aliases.contains(url);
        }
        Ok(Self { public: public.into_iter().map(Arc::new).collect(), aliases, for_certificates: None })
    }

    pub fn first(&self) -> &Arc<PublicUrl> {
        &self.public[0]
    }

    pub fn public(&self) -> &[Arc<PublicUrl>] {
        &self.public
    }

    /// The names that the certificate needs.
    pub fn hosts(&self) -> Vec<String> {
        let own = self.public.iter().map(|url| &**url).chain(&self.aliases).map(|url| url.host.clone());
        own.chain(self.for_certificates.iter().flat_map(|second| second.hosts())).collect()
    }

    pub fn for_certificates(&self) -> Option<&Arc<PublicUrl>> {
        self.for_certificates.as_ref().map(|second| second.first())
    }

    /// The names of the port that asks for client certificates, or of the one that does not.
    pub fn of_listener(&self, asks_for_certificates: bool) -> &Self {
        self.for_certificates.as_deref().filter(|_| asks_for_certificates).unwrap_or(self)
    }

    /// The names for which a public authority could issue a certificate.
    pub fn domains(&self) -> Vec<String> {
        let named =
            self.public.iter().filter(|url| url.host.parse::<IpAddr>().is_err() && !url.is_loopback());
        named.map(|url| url.host.clone()).collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }

    /// The public URL that a `Host` picks. The header never adds one.
    pub fn by_authority(&self, authority: &str) -> Option<&Arc<PublicUrl>> {
        let authority = authority.strip_suffix(":443").unwrap_or(authority);
        let is_named = |url: &PublicUrl| url.authority().eq_ignore_ascii_case(authority);
        self.public
            .iter()
            .find(|url| is_named(url))
            .or_else(|| self.aliases.iter().any(is_named).then(|| self.first()))
    }

    /// A token for the whole gate is good at each upstream's path. One for an upstream is good only there.
    pub fn is_audience(&self, audience: &str, upstream: Option<&str>) -> bool {
        self.upstream_of(audience).is_some_and(|named| named.is_none() || named == upstream)
    }

    /// The one upstream that a token's audience names, if any. `None` if it is not this gate's.
    pub fn upstream_of<'a>(&self, audience: &'a str) -> Option<Option<&'a str>> {
        self.public.iter().chain(self.for_certificates()).find_map(|url| {
            match audience.strip_prefix(&url.resource)? {
                "" => Some(None),
                rest => rest.strip_prefix('/').map(Some),
            }
        })
    }
}
