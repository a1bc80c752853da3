//! Fetches a small JSON document from a URL that a stranger chose, without becoming their way into the
//! machine or its network.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::Path,
    sync::{Arc, OnceLock},
    time::Duration,
};

use http::{Request, Response, StatusCode, header, request};
use rustls::ClientConfig;
use serde_json::Value;
use tokio::net::TcpStream;
use url::Url;

use crate::wire;

const NOT_PLAIN: &str = "it is not a plain https URL";
/// Hosted clients wait ten seconds for the whole of our answer.
const FETCH_TIME: Duration = Duration::from_secs(5);

/// The special-purpose ranges of IANA's registry, and Azure's host service.
const NOT_PUBLIC_V4: [([u8; 4], u32); 15] = [
    ([0, 0, 0, 0], 8),
    ([10, 0, 0, 0], 8),
    ([100, 64, 0, 0], 10),
    ([127, 0, 0, 0], 8),
    ([168, 63, 129, 16], 32),
    ([169, 254, 0, 0], 16),
    ([172, 16, 0, 0], 12),
    ([192, 0, 0, 0], 24),
    ([192, 0, 2, 0], 24),
    ([192, 88, 99, 0], 24),
    ([192, 168, 0, 0], 16),
    ([198, 18, 0, 0], 15),
    ([198, 51, 100, 0], 24),
    ([203, 0, 113, 0], 24),
    ([224, 0, 0, 0], 3),
];
/// Within 2000::/3: protocol assignments such as Teredo, documentation, and 6to4. Mapped and NAT64
/// addresses are outside it.
const NOT_PUBLIC_V6: [([u16; 2], u32); 4] =
    [([0x2001, 0], 23), ([0x2001, 0xdb8], 32), ([0x2002, 0], 16), ([0x3fff, 0], 20)];

fn is_public(address: IpAddr) -> bool {
    let v4_in = |address: Ipv4Addr, (start, bits): ([u8; 4], u32)| {
        (address.to_bits() ^ u32::from_be_bytes(start)) >> (32 - bits) == 0
    };
    let v6_in = |address: Ipv6Addr, ([a, b], bits): ([u16; 2], u32)| {
        (address.to_bits() ^ Ipv6Addr::new(a, b, 0, 0, 0, 0, 0, 0).to_bits()) >> (128 - bits) == 0
    };
    match address {
        IpAddr::V4(address) => !NOT_PUBLIC_V4.into_iter().any(|range| v4_in(address, range)),
        IpAddr::V6(address) => {
            v6_in(address, ([0x2000, 0], 3)) && !NOT_PUBLIC_V6.into_iter().any(|range| v6_in(address, range))
        }
    }
}

/// What a fetch needs of the outside world.
pub trait Network: Sync {
    const LARGEST_DOCUMENT: usize = 16 * 1024;

    fn resolve(&self, host: &str, port: u16) -> impl Future<Output = io::Result<Vec<SocketAddr>>> + Send {
        async move { Ok(tokio::net::lookup_host((host, port)).await?.collect()) }
    }

    fn connect(&self, addresses: &[SocketAddr]) -> impl Future<Output = io::Result<TcpStream>> + Send {
        TcpStream::connect(addresses)
    }

    fn may_be_private(&self, _host: &str) -> bool {
        false
    }

    fn trust(&self) -> io::Result<Arc<ClientConfig>>;
}

#[derive(Default)]
pub struct Internet(OnceLock<Arc<ClientConfig>>);

impl Network for Internet {
    fn trust(&self) -> io::Result<Arc<ClientConfig>> {
        if let Some(config) = self.0.get() {
            return Ok(config.clone());
        }
        let config = breakgate_certs::public_client_config().map_err(io::Error::other)?;
        Ok(self.0.get_or_init(|| Arc::new(config)).clone())
    }
}

/// An issuer that the operator has named. Its own host may be on a private network, and nothing else that its
/// documents point to may.
pub struct IssuerNetwork {
    host: String,
    internet: Internet,
}

impl IssuerNetwork {
    /// With a file, its authorities are trusted beside the system's.
    pub fn new(host: &str, ca_file: Option<&Path>) -> Result<Self, String> {
        let trust = ca_file
            .map(breakgate_certs::client_config_with)
            .transpose()
            .map_err(|error| error.to_string())?;
        let internet = Internet(trust.map(Arc::new).map_or_else(OnceLock::new, OnceLock::from));
        Ok(Self { host: host.trim_matches(['[', ']']).to_owned(), internet })
    }
}

impl Network for IssuerNetwork {
    const LARGEST_DOCUMENT: usize = 256 * 1024;

    fn may_be_private(&self, host: &str) -> bool {
        host == self.host
    }

    fn trust(&self) -> io::Result<Arc<ClientConfig>> {
        self.internet.trust()
    }
}

pub struct Fetched {
    pub json: Value,
    /// What its `Cache-Control` allows, in seconds.
    pub max_age: Option<u64>,
}

pub async fn fetch(network: &impl Network, url: &str) -> Result<Fetched, String> {
    fetch_with(network, Request::get(url)).await
}

pub async fn fetch_with(network: &impl Network, request: request::Builder) -> Result<Fetched, String> {
    let request =
        request.header(header::ACCEPT, "application/json").body(Vec::new()).map_err(|_| NOT_PLAIN)?;
    let reply = send(network, request).await?;
    if reply.status() != StatusCode::OK {
        return Err(format!("its server answered {}, and only 200 counts", reply.status().as_u16()));
    }
    let caching =
        reply.headers().get(header::CACHE_CONTROL).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let max_age = caching.split(',').map(str::trim).find_map(|rule| match rule {
        "no-store" | "no-cache" => Some(0),
        _ => rule.strip_prefix("max-age=")?.parse().ok(),
    });
    Ok(Fetched { json: serde_json::from_slice(reply.body()).map_err(|_| "it is not JSON")?, max_age })
}

/// One request to a whole URL. It follows no redirect.
pub async fn send(network: &impl Network, request: Request<Vec<u8>>) -> Result<Response<Vec<u8>>, String> {
    tokio::time::timeout(FETCH_TIME, send_now(network, request))
        .await
        .unwrap_or_else(|_| Err("its server did not answer in time".into()))
}

async fn send_now<N: Network>(network: &N, request: Request<Vec<u8>>) -> Result<Response<Vec<u8>>, String> {
    let url = Url::parse(&request.uri().to_string())
        .ok()
        .filter(|url| url.scheme() == "https" && url.username().is_empty() && url.password().is_none());
    let url = url.ok_or(NOT_PLAIN)?;
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    // One answer for both, so that a stranger can't map the names of the gate's network.
    let addresses = network.resolve(host, url.port().unwrap_or(443)).await.unwrap_or_default();
    if !network.may_be_private(host)
        && (addresses.is_empty() || !addresses.iter().all(|address| is_public(address.ip())))
    {
        return Err("its host has no public address that this gate can find".into());
    }
    let exchange = async {
        // To the addresses that were checked. The name is not looked up again.
        let stream = network.connect(&addresses).await?;
        wire::send_once_over_tls(stream, network.trust()?, &url, request.map(Into::into)).await
    };
    let mut reply = exchange.await.map_err(|error| format!("its server can't be reached ({error})"))?;
    let body = reply.bytes(N::LARGEST_DOCUMENT).await;
    let body = body.map_err(|_| format!("it is over {} KiB, or broke off", N::LARGEST_DOCUMENT / 1024))?;
    Ok(Response::from_parts(reply.head, body.into()))
}

#[cfg(test)]
mod tests {
    use super::is_public;

    #[test]
    fn only_public_addresses_pass() {
        let special = "0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.1 127.255.0.1 168.63.129.16 169.254.169.254 172.31.255.255 192.0.0.8 \
                       192.168.56.1 198.19.0.1 203.0.113.9 224.0.0.1 255.255.255.255 :: ::1 ::127.0.0.1 ::ffff:127.0.0.1 \
                       ::ffff:8.8.8.8 64:ff9b::7f00:1 64:ff9b:1::a00:1 2002:7f00:1:: 2001::1 2001:db8::1 fc00::1 \
                       fd00:ec2::254 fe80::1 fec0::1 ff02::1";
        for address in special.split_whitespace() {
            assert!(!is_public(address.parse().unwrap()), "{address}");
        }
        for address in
            ["1.1.1.1", "100.128.0.1", "172.32.0.1", "223.255.255.254", "2606:4700::1", "2001:4860::1"]
        {
            assert!(is_public(address.parse().unwrap()), "{address}");
        }
    }
}
